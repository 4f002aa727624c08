"""Qwen3-VL: a Qwen3 whose RoPE counts an image's rows and columns, and whose first layers get more of it."""

import math

from slurm_rl.models import qwen3_moe, rope
from slurm_rl.models.blocks import Settings, decoder, heads, require
from slurm_rl.models.spec import ModelSpec
from slurm_rl.models.vision import TEXT_ONLY, Vision

MODEL_TYPES = ["qwen3_vl", "qwen3_vl_moe"]
TOWER_TENSORS = r"^model\.visual\."


def describe(whole: Settings) -> ModelSpec:
    hf = whole["text_config"] | {"tie_word_embeddings": whole.get("tie_word_embeddings", False)}
    others: Settings = {"prefix": "model.language_model.", "spare": TOWER_TENSORS, "vllm": TEXT_ONLY}
    if whole["model_type"] == "qwen3_vl_moe":
        require(hf, norm_topk_prob=True)  # transformers ignores the key, and vLLM does not
        return qwen3_moe.describe(hf | {"norm_topk_prob": True}, **others, fused_experts="transposed")
    return decoder(hf, lambda layer: layer.attention(head_norms=True), **others)


def vision(whole: Settings, processor: Settings, max_tokens: int | None) -> Vision:
    hf, tower, size = whole["text_config"], whole["vision_config"], processor.get("size") or {}
    side = tower["patch_size"] * tower["spatial_merge_size"]  # of the square that one token stands for
    least = processor.get("min_pixels") or size["shortest_edge"]
    most = max_tokens * side**2 if max_tokens else processor.get("max_pixels") or size["longest_edge"]
    least = min(least, most // 4) if max_tokens else least  # scaling up rounds up, and must not pass the limit

    def expand(width: int, height: int) -> str:
        if max(width, height) > 200 * min(width, height):
            raise ValueError("an image has one side more than 200 times as long as the other; crop it")
        rounded = round(width / side) * round(height / side)
        if least <= rounded * side**2 <= most:
            return "<|image_pad|>" * rounded
        if rounded * side**2 > most:
            shrink = math.sqrt(width * height / most)
            return "<|image_pad|>" * math.prod(max(math.floor(one / shrink / side), 1) for one in (width, height))
        grow = math.sqrt(least / (width * height))
        return "<|image_pad|>" * math.prod(math.ceil(one * grow / side) for one in (width, height))

    scaling = rope.settings(hf)
    sections, pairs = scaling["mrope_section"], int(heads(hf)[2] * scaling.get("partial_rotary_factor", 1)) // 2
    return Vision(
        TOWER_TENSORS,
        "<|image_pad|>",
        "<|image_pad|>",
        expand,
        {"size": {"shortest_edge": least, "longest_edge": most}} if max_tokens else {},
        rope_axes=tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)),
        deepstack=len(tower.get("deepstack_visual_indexes") or []),
    )
