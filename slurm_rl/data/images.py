"""The images of a row or a message. Each becomes a data URL, with <image> in the text where it belongs.

Whatever is wrong with one is a ValueError.
"""

import base64
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurm_rl.config.data import Reading
from slurm_rl.data.rows import Row, column_name, parse_list
from slurm_rl.data.tasks import Chat

MARK = "<image>"  # as verl and LLaVA write it
MAX_BYTES = 32 * 2**20

_COLUMNS = "images", "image", "image_paths", "image_path", "file_name"  # the last is that of a folder's metadata.jsonl
_URL = "data:image/*;base64,"
_CHATS = "prompt", "question", "problem", "messages", "conversations", "conversation", "responses_create_params"
_PARTS = "image", "image_url", "input_image"
_BASE64 = re.compile(r"iVBORw0K|[/_]9j[/_]|R0lGOD|UklGR|Qk[\w+/-]{40}|SUkqA|TU0AK")  # how those formats begin
_FILE = re.compile(r"(?i).{1,500}\.(png|jpe?g|webp|gif|bmp|tiff?)(\?\S*)?\s*")


class ImageReader:
    """Takes the images out of rows. Without a `folder`, text never names a file."""

    def __init__(self, folder: str | None = None, settings: Reading | None = None, *, drops: bool = False) -> None:
        """If it `drops` them, rows are left with their text alone."""
        prompt_key, self._key = (settings.prompt_key, settings.image_key) if settings else (None, None)
        self._chats = *_CHATS, "instruction", "chosen", "rejected", (prompt_key or "").lower().split(".")[0]
        self._folder, self._drops, self.columns = folder, drops, (self._key.lower(),) if self._key else _COLUMNS
        self.folders: set[str] = set()  # from which it has read files

    def take(self, row: Row) -> tuple[Row, list[str]]:
        """The row with a mark for each image in its messages, and those images, or else the ones of its column."""
        parts: dict[str, list[Any]] = {name: [] for name in row if name.strip().lower() in self._chats}
        marked = row | {name: _marked(row[name], found) for name, found in parts.items()}
        if self._drops:
            return row | {name: _without_images(marked[name]) for name in parts}, []
        given, *others = [found for found in parts.values() if found] or [[]]
        if any(one != given for one in others):  # the two sides of a pair may both hold the whole chat
            raise ValueError("has different images in two of its columns; only a prompt may have images")
        listed = self._listed(row)
        if listed is None:
            listed = []
        elif not (listed or given) and any(MARK in str(row[name]) for name in parts):
            raise ValueError(f"has {MARK} in its text, but no image; add that, or remove the mark")
        if not given:
            return row, list(map(self.url, listed))
        if (wanted := given.count(None)) and wanted != len(listed):
            raise ValueError(f"its messages have places for {wanted} images, but it lists {len(listed)}")
        return marked, [self.url(listed.pop(0) if one is None else one) for one in given]

    def message(self, content: list[Any]) -> tuple[str, list[str]]:
        """The text and the images of a message's parts."""
        found: list[Any] = []
        return "".join(part["text"] for part in _marked(content, found)), list(map(self.url, found))

    def url(self, value: Any) -> str:
        if isinstance(value, str) and value.startswith(_URL) and len(value) < MAX_BYTES:  # as each turn brings it again
            return value
        content = self._bytes(value)
        if len(content) > MAX_BYTES:
            raise ValueError(f"an image's file has more than {MAX_BYTES // 2**20} MiB; scale it down")
        return _URL + base64.b64encode(content).decode()

    def _listed(self, row: Row) -> list[Any] | None:
        """What the row's column of images holds, if it has one. An `image` may also be a container's."""
        if self._key:
            column_name(row, self._key, (), "name the right one in data.image_key")
        cells = {name.strip().lower(): value for name, value in row.items()}
        found = [(name, cells[name]) for name in self.columns if name in cells]
        for name, value in (item for item in found if item[1]):
            value = parse_list(value) if isinstance(value, str) and value.startswith("[") else value
            if self._key or name == "images" or not isinstance(value, str) or looks_like_image(value):
                return list(value) if isinstance(value, list) else [value]
        return [] if found else None

    def _bytes(self, value: Any) -> bytes:
        if isinstance(value, dict):  # as the datasets library, OpenAI and Qwen's tools write it
            keys = "bytes", "image", "image_url", "url", "path", "base64"
            return self._bytes(next(filter(None, map(value.get, keys)), None))
        if isinstance(value, bytes):
            return value
        if is_picture(value):
            value.save(saved := io.BytesIO(), "PNG", compress_level=1)
            return saved.getvalue()
        if isinstance(value, str) and (value.startswith("data:") or _BASE64.match(value)) and "." not in value[-6:]:
            return base64.urlsafe_b64decode(value.rpartition(",")[2] + "==")  # it takes both alphabets
        if isinstance(value, str) and re.match(r"(?i)\s*(?!file:)\w+://", value):
            raise ValueError(f"an image is the URL {value[:100]!r}, which is never fetched; give its bytes or its file")
        if not (isinstance(value, Path) or (isinstance(value, str) and self._folder)):
            raise ValueError(f"{value!r:.100} is no image; give {'a path, ' * bool(self._folder)}bytes or a data URL")
        path = os.path.join(self._folder or "", os.path.expanduser(str(value).strip().removeprefix("file://")))
        if not os.path.isfile(path):
            raise ValueError(f"the image {path[:300]} does not exist; correct it, data.image_folder or data.image_key")
        self.folders |= {os.path.dirname(os.path.abspath(path)), os.path.dirname(os.path.realpath(path))}
        try:
            with open(path, "rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ValueError(f"the image {path} cannot be read: {error.strerror}") from None


def is_picture(value: Any) -> bool:
    """Whether it is one of Pillow's images. A run without any does not import Pillow to find that out."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def attached(chat: Chat, urls: Sequence[str]) -> Chat:
    """The chat with each message's `image_urls`. Without any mark, they stand before the user's first message."""
    if not urls:
        return chat
    counts = [one["content"].count(MARK) * (one["role"] != "assistant") for one in chat]
    if not any(counts) and (first := next((one for one in chat if one["role"] == "user"), None)):
        marked = first | {"content": MARK * len(urls) + first["content"]}
        return attached([marked if one is first else one for one in chat], urls)
    if sum(counts) != len(urls):
        raise ValueError(f"has {len(urls)} images, but {sum(counts)} of {MARK} outside the assistant's messages")
    rest = iter(urls)
    return [
        one | {"image_urls": [next(rest) for _ in range(count)]} if count else one
        for one, count in zip(chat, counts, strict=True)
    ]


def looks_like_image(value: Any) -> bool:
    """Whether a cell, or the first item of its list, is an image's content or ends like the name of its file."""
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
    text = base64.b64encode(value[:48]).decode() if isinstance(value, bytes) else value
    return isinstance(text, str) and bool(text.startswith("data:image") or _BASE64.match(text) or _FILE.fullmatch(text))


def _without_images(value: Any) -> Any:
    """A chat or a text without its marks."""
    if isinstance(value, dict):
        return {key: _without_images(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_without_images, value))
    return value.replace(MARK, "") if isinstance(value, str) else value


def _marked(value: Any, found: list[Any]) -> Any:
    """Replaces each image among the parts of messages by a mark, and adds it to `found`, or None for a mere place."""
    if isinstance(value, dict):
        return {key: _marked(one, found) for key, one in value.items()}
    if not isinstance(value, list):
        return value
    if not any(isinstance(one, dict) and one.get("type") in _PARTS for one in value):
        return [_marked(one, found) for one in value]
    parts = []
    for part in value:
        if isinstance(part, dict) and part.get("type") in _PARTS:
            keys = "image", "image_url", "url", "path", "base64", "bytes"
            found.append(next(filter(None, map(part.get, keys)), None))
            part = {"type": "text", "text": MARK}
        elif isinstance(part, dict) and isinstance(part.get("text"), str):  # converted data often has both
            part = part | {"text": part["text"].replace(MARK, "")}
        parts.append(part)
    return parts
