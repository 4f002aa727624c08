"""Images on their way through the chat template: from marks to parts, and from placeholders to tokens."""

import itertools

from slurm_rl.data.image_files import size_of
from slurm_rl.data.images import MARK
from slurm_rl.data.rows import Row
from slurm_rl.data.tasks import Chat
from slurm_rl.models.vision import Vision
from slurm_rl.types import Image, Placed


def as_parts(message: Row) -> Row:
    """A message whose content is a list of texts and images, as the templates of vision models take it."""
    if not isinstance(message["content"], str):
        return message
    images = list(map(Image, message.get("image_urls", [])))
    parts: list[Row] = []
    for text, image in itertools.zip_longest(message["content"].split(MARK, len(images)), images):
        parts += [{"type": "text", "text": text}] if text or not images else []
        parts += [{"type": "image", "image": image}] if image else []
    return {key: value for key, value in message.items() if key != "image_urls"} | {"content": parts}


def expanded(text: str, chat: Chat, vision: Vision | None) -> str:
    """The rendered chat, with each image's tokens in place of its placeholder."""
    if not (images := _images(chat)):
        return text
    if not vision:
        raise ValueError("a message has an image, but the run began without any; set data.images: true")
    first, *rest = text.split(vision.placeholder)
    if len(rest) != len(images):
        roles = " and ".join(dict.fromkeys(one["role"] for one in chat if _images([one])))
        raise ValueError(f"the model's chat template shows {len(rest)} of {len(images)} images in messages of {roles}")
    return first + "".join(_text(image, vision) + after for image, after in zip(images, rest, strict=True))


def placed(chat: Chat, tokens: list[int], vision: Vision, token: int | None, offset: int) -> list[Placed]:
    """Deals the places of the image token to the chat's images."""
    images = _images(list(map(as_parts, chat)))
    counts = [_text(image, vision).count(vision.token) for image in images]
    places = [at for at, one in enumerate(tokens, offset) if one == token]
    if len(places) != sum(counts):
        raise ValueError(f"its images need {sum(counts)} of {vision.token}, and the tokenizer made {len(places)}")
    ends = itertools.accumulate(counts)
    return [
        Placed(one, places[end - count], places[end - 1] + 1)
        for one, count, end in zip(images, counts, ends, strict=True)
    ]


def _text(image: Image, vision: Vision) -> str:
    return vision.expand(*size_of(image.url))


def _images(chat: Chat) -> list[Image]:
    parts = (part for one in chat if isinstance(one["content"], list) for part in one["content"])
    return [part["image"] for part in parts if "image" in part]
