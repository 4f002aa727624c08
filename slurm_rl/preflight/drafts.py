"""Finds and checks the draft for speculative decoding."""

import os
from pathlib import Path

from slurm_rl.config import Config
from slurm_rl.data.fetch import fetch_model, is_hub_name
from slurm_rl.errors import InputError
from slurm_rl.models import drafts
from slurm_rl.models import folder as model_folder
from slurm_rl.models.spec import ModelSpec

KEY = "generator.draft.name"
# The families whose hidden states vLLM hands to an EAGLE-3 head.
_EAGLE3 = "llama mistral qwen2 qwen3 qwen3_moe qwen3_5 qwen3_5_moe deepseek_v3 kimi_k2 gpt_oss"


def check_draft(config: Config, model: Path, spec: ModelSpec, *, fetch: bool) -> str | None:
    """Returns the folder of a named draft. One on the hub is passed over unless `fetch`."""
    if not (draft := config.generator.draft):
        return None
    if config.data.images:
        raise InputError("generator.draft: does not go with images in the prompts; remove it")
    if spec.recurrent:
        _check_recurrent(config, spec, draft.margin)
    if not draft.name:
        if not (wanted := drafts.own_head(spec)):
            raise InputError(f"generator.draft: {model} has no multi-token head; name an EAGLE-3 head in {KEY}")
        folder, remedy = model, f"use the files that hold its multi-token head, or name an EAGLE-3 head in {KEY}"
    else:
        if (family := model_folder.read_json(model / "config.json").get("model_type")) not in _EAGLE3.split():
            raise InputError(f"{KEY}: an EAGLE-3 head cannot draft for a {family} model; remove it")
        if is_hub_name(draft.name) and not fetch:
            return None
        folder, remedy = _folder(draft.name), "name a head that was made for the model"
        wanted = drafts.eagle3(folder, spec)
    stored = {name: one.shape for name, one in model_folder.locate(folder).items()}
    for name, shape in wanted.items():
        if stored.get(name) != shape:
            found = stored.get(name, "absent")
            raise InputError(f"generator.draft: tensor {name} is {found} in {folder}, and has to be {shape}; {remedy}")
    return str(folder) if draft.name else None


def _folder(name: str) -> Path:
    if not (is_hub_name(name) or os.path.isdir(name)):
        raise InputError(f"{KEY} = {name}: is no folder; give one, or a hub name of the form owner/name")
    folder = fetch_model(name, key=KEY).resolve()
    if not any(folder.glob("model.safetensors*")):
        raise InputError(f"{KEY} = {name}: has no model.safetensors; save its weights in that format, in a folder")
    if model_folder.read_json(folder / "config.json").get("quantization_config"):
        raise InputError(f"{KEY} = {name}: is quantised; name a head in BF16, FP16 or FP32")
    return folder


def _check_recurrent(config: Config, spec: ModelSpec, margin: int) -> None:
    """See `_draft_options` in generator/options.py for the reasons."""
    if config.generator.vllm.get("enable_prefix_caching"):
        raise InputError(
            "generator.vllm.enable_prefix_caching: does not go with generator.draft in a model with recurrent layers; "
            "remove one of them"
        )
    if config.model.max_seq_len + margin > spec.max_positions:
        most = spec.max_positions - margin
        raise InputError(f"model.max_seq_len: leaves this model no room for generator.draft; lower it to {most}")
