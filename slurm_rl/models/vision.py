"""How a model sees images, as plain data. The tower and the image processor themselves are those of transformers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slurm_rl.config.schema import TOWER
from slurm_rl.errors import InputError
from slurm_rl.models.folder import locate, read_json
from slurm_rl.models.spec import ModelSpec, Weight

TEXT_ONLY = {"language_model_only": True}  # vLLM's option for a run without images


@dataclass(frozen=True)
class Vision:
    tower: str  # a pattern for the stored tensors of the tower and its projector
    placeholder: str  # what the chat template writes for an image
    token: str  # each of these takes one row of the tower's output in place of its embedding
    expand: Callable[[int, int], str]  # the text that replaces the placeholder, by the image's width and height
    processor: dict[str, Any] = field(default_factory=dict)  # the image processor's settings that the run changes
    rope_axes: tuple[int, ...] = ()  # for M-RoPE, what each frequency counts: 0 time, 1 rows, 2 columns
    deepstack: int = 0  # so many of the first layers add further outputs of the tower to their own
    bidirectional: bool = False  # the tokens of an image all see each other


def processor_settings(folder: Path) -> dict[str, Any]:
    """The image processor's settings. Since version 5, transformers saves them within the processor's."""
    whole = read_json(path) if (path := folder / "processor_config.json").exists() else {}
    return whole.get("image_processor") or read_json(folder / "preprocessor_config.json")


def with_tower(spec: ModelSpec, vision: Vision, folder: Path) -> ModelSpec:
    """The model with its tower's tensors, which the first pipeline stage holds whole."""
    stored = {name: one for name, one in locate(folder).items() if re.search(vision.tower, name)}
    if not any("patch_embed" in name for name in stored):
        raise InputError(
            f"{folder}: its weights have no vision tower under the published model's names; "
            "choose another model, or set data.images: false"
        )
    if quantized := next((name for name, one in stored.items() if one.dtype.startswith("F8")), None):
        raise InputError(f"{folder}: the tower's {quantized} is stored in FP8; choose the model in BF16")
    tower = (Weight(TOWER + name.replace(".", "/"), {name: stored[name].shape}, "first") for name in sorted(stored))
    # Requests bring their pixels ready, so vLLM needs its processor only to size its buffers.
    options = {"skip_tokenizer_init": False, "mm_processor_cache_gb": 0, "limit_mm_per_prompt": {"video": 0}}
    options |= {"language_model_only": False, "mm_processor_kwargs": vision.processor or None}
    options |= {"mm_device_do_normalize": False}  # or later releases normalise Qwen's pixels a second time
    return replace(
        spec,
        weights=(spec.weights[0], *tower, *spec.weights[1:]),
        spare=f"^(?!.*?(?:{vision.tower})).*?(?:{spec.spare})",
        vllm=spec.vllm | options,
    )
