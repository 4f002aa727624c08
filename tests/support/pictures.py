"""Tiny vision models with their processors, random pictures, and what transformers makes of a chat with some."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import tiny

FAMILIES = ["qwen3_vl", "qwen3_5", "gemma3", "idefics3", "qwen3_vl_moe"]
_QWEN = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
SPECIAL = {
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "gemma3": ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
    "idefics3": ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>", *_TILES],
}
_PLACEHOLDER = {"gemma3": "<start_of_image>", "idefics3": "<image>"}
# Like SmolVLM's, it shows nothing of a message that is not a list of parts.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %} <{{ message.role }}> {% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% if message.role == 'assistant' %} </s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %} <assistant>{% endif %}"
)
TEXT = dict(vocab_size=160, hidden_size=128, intermediate_size=256, num_hidden_layers=4, max_position_embeddings=512)
TEXT |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=64, initializer_range=0.05)
TEXT |= dict(bos_token_id=tiny.BOS, eos_token_id=tiny.EOS, pad_token_id=None)
SIGLIP = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
SIGLIP |= dict(image_size=32)
COLOURS = dict(image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.5, 0.4])  # unlike each other, to show a wrong axis


def tokenizer(family):
    words = tiny.tokenizer(TEMPLATE.replace("PLACEHOLDER", _PLACEHOLDER.get(family, "".join(_QWEN[:3]))))
    words.add_tokens(["\n" * count for count in range(1, 5)])
    words.add_tokens(SPECIAL[family], special_tokens=True)
    if family == "gemma3":
        words.add_special_tokens({"pad_token": "<unk>"})
        words._set_model_specific_special_tokens(
            dict(zip(["boi_token", "image_token", "eoi_token"], SPECIAL[family], strict=True))
        )
    return words


def _parts(family, words):
    """The model's config, and its processor."""
    ids = words.convert_tokens_to_ids(SPECIAL[family])
    common = {"tokenizer": words, "chat_template": words.chat_template}
    if family == "gemma3":
        text = TEXT | dict(sliding_window=24, layer_types=["sliding_attention", "full_attention"] * 2)
        config = dict(text_config=text, vision_config=SIGLIP | dict(vision_use_head=False), mm_tokens_per_image=16)
        config |= dict(zip(["boi_token_index", "image_token_index", "eoi_token_index"], ids, strict=True))
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32}, **COLOURS)
        return config, transformers.Gemma3Processor(images, image_seq_length=16, **common)
    if family == "idefics3":
        config = dict(text_config=TEXT | {"model_type": "llama"}, vision_config=SIGLIP, scale_factor=4)
        sizes = dict(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
        images = transformers.Idefics3ImageProcessor(**sizes, **COLOURS)
        config |= dict(image_token_id=ids[1], pad_token_id=None)
        return config, transformers.Idefics3Processor(images, image_seq_len=4, **common)
    tower = dict(depth=3, hidden_size=128, intermediate_size=128, num_heads=2, out_hidden_size=128, patch_size=4)
    tower |= dict(num_position_embeddings=16)
    rope = dict(rope_type="default", rope_theta=100.0, mrope_interleaved=True, mrope_section=[12, 10, 10])
    text = TEXT | dict(rope_parameters=rope)
    if family == "qwen3_5":
        text |= dict(head_dim=128, layer_types=["linear_attention", "full_attention"] * 2)
        text |= dict(linear_num_key_heads=4, linear_num_value_heads=8)
        text["rope_parameters"] = rope | dict(partial_rotary_factor=0.25, mrope_section=[6, 5, 5])
    else:
        tower["deepstack_visual_indexes"] = [0, 1]
    if family == "qwen3_vl_moe":
        text |= dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=96, norm_topk_prob=True)
    names = "vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"
    config = dict(text_config=text, vision_config=tower, **dict(zip(names, ids, strict=True)))
    sizes = dict(size={"shortest_edge": 4 * 64, "longest_edge": 30 * 64}, patch_size=4)
    images, videos = transformers.Qwen2VLImageProcessor(**sizes, **COLOURS), transformers.Qwen3VLVideoProcessor(**sizes)
    return config | {"tie_word_embeddings": family == "qwen3_vl"}, transformers.Qwen3VLProcessor(
        images, video_processor=videos, **common
    )


def save(folder, family):
    torch.manual_seed(0)
    config, processor = _parts(family, tokenizer(family))
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(config)))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, tensor in model.state_dict().items():  # ones and zeros would hide a tensor that is in the wrong place
        if tensor.ndim == 1:
            tensor += 0.4 * (torch.rand_like(tensor) - 0.5)
        elif "language_model" not in name and "text_model" not in name:  # so that the picture matters
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        if name.endswith("A_log"):
            tensor.uniform_(-4, 0)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    tensors = load_file(file := folder / "model.safetensors")  # as published; a new model has shorter names
    tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): one for name, one in tensors.items()}
    for name in (name for name in tensors if ".experts." in name):  # published with the hidden size first in gate_up
        if (tensors[name].shape[1] == TEXT["hidden_size"]) == name.endswith("down_proj"):
            tensors[name] = tensors[name].mT.contiguous()
    save_file(tensors, file, {"format": "pt"})
    return folder


def picture(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def content(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url(image):
    return "data:image/png;base64," + base64.b64encode(content(image)).decode()


def turn(role, *parts):
    """A message of texts and pictures, as transformers takes it."""
    parts = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts
    ]
    return {"role": role, "content": parts}


def inputs(processor, chat, **options):
    return processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt", **options)


def logprobs(model, given):
    """The independent answer: the log-prob of each token but the first."""
    tokens = given["input_ids"][0, 1:]
    return model(**given, use_cache=False).logits[0, :-1].float().log_softmax(-1)[range(len(tokens)), tokens]
