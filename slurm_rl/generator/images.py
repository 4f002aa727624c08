"""A replica's images. The coordinator sends the pixels of each once, and its requests name them by key."""

import base64
from collections import OrderedDict
from typing import Any

import torch
from transformers import BatchFeature
from vllm.inputs.engine import mm_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from slurm_rl.data.pixels import tower_inputs

KEPT_BYTES = 2**31

_kept = OrderedDict[int, tuple[Any, int]]()  # each image as vLLM takes it, and its size; the last used comes last


async def keep(engine: Any, pixels: list[tuple[int, str]], needed: int) -> None:
    """Keeps these pixels. To make room it drops what was not used for longest, but never the last `needed`."""
    torch.set_num_threads(1)  # this process only serves requests, and the engine needs the cores
    for key, content in pixels:
        inputs = tower_inputs(base64.b64decode(content), "cpu", engine.model_config.dtype)
        _kept[key] = _item(inputs), inputs["pixel_values"].nbytes
    excess = sum(size for _, size in _kept.values()) - KEPT_BYTES
    while excess > 0 and len(_kept) > needed:
        excess -= _kept.popitem(last=False)[1][1]


async def lacking(_engine: Any, keys: list[int]) -> list[int]:
    """Which of these images have to be sent. The others count as used."""
    for key in _kept.keys() & keys:
        _kept.move_to_end(key)
    return sorted(set(keys) - _kept.keys())


def prompt_input(prompt: list[int], images: list[list[int]], salt: str | None) -> Any:
    """The prompt for vLLM's engine, which neither tokenises nor processes it again.

    With the salt, a request never takes an image's features from an older tower.
    """
    spans = []
    for _, start, end in images:
        takes_N = torch.tensor(prompt[start:end]) == prompt[start]
        spans.append(PlaceholderRange(start, end - start, None if takes_N.all() else takes_N))
    items = MultiModalKwargsItems({"image": [_kept[key][0] for key, *_ in images]})
    return mm_input(
        prompt, items, {"image": [f"{salt}-{key}" for key, *_ in images]}, {"image": spans}, cache_salt=salt
    )


def _item(inputs: dict[str, torch.Tensor]) -> Any:
    """The arguments of vLLM's tower: an image's patches with their grid, or else its tiles with their number."""
    pixels = inputs["pixel_values"]
    count_1 = torch.tensor([len(pixels)])
    if "image_grid_thw" not in inputs:
        inputs = inputs | {
            "num_patches": count_1,
            "pixel_attention_mask": torch.ones_like(pixels[:, 0], dtype=torch.bool),
        }
    fields = {
        name: MultiModalFieldConfig.flat_from_sizes("image", count_1)
        if name.startswith("pixel")
        else MultiModalFieldConfig.batched("image", keep_on_cpu=True)
        for name in inputs
    }
    return MultiModalKwargsItems.from_hf_inputs(BatchFeature(inputs), fields)["image"][0]
