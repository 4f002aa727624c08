"""Rotary frequencies. Megatron fixes three of Llama 3's four constants, and has tied YaRN to the run's length."""

import math
from typing import Any


def settings(hf: dict[str, Any]) -> dict[str, Any]:
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}  # transformers 4, transformers 5
    beside = {key: hf[key] for key in ("rope_theta", "partial_rotary_factor") if hf.get(key)}
    return {"rope_theta": 10000.0, "rope_type": rope.get("type", "default")} | beside | rope


def frequencies(rope: dict[str, Any], size: int) -> tuple[float, ...]:
    """RoPE's frequencies for the `size` dimensions of a head that are rotated."""
    plain = [rope["rope_theta"] ** (-index / size) for index in range(0, size, 2)]
    match rope["rope_type"]:
        case "default":
            return tuple(plain)
        case "proportional":  # the slower pairs stand still
            turning = int(rope.get("partial_rotary_factor", 1) * size // 2)
            return tuple(one / rope.get("factor", 1) * (index < turning) for index, one in enumerate(plain))
        case "linear":
            kept = [0.0] * len(plain)
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            turns = [rope["original_max_position_embeddings"] * frequency / math.tau for frequency in plain]
            kept = [(one - low) / (high - low) for one in turns]
        case "yarn":
            first, last = yarn_blend(rope, size)
            kept = [1 - (index - first) / (last - first or 0.001) for index in range(len(plain))]
        case kind:
            raise ValueError(
                f"RoPE scaling of type {kind!r} is not supported; choose a model with linear, llama3, yarn or none"
            )
    kept = [min(max(fraction, 0.0), 1.0) for fraction in kept]
    return tuple(one * (fraction + (1 - fraction) / rope["factor"]) for one, fraction in zip(plain, kept, strict=True))


def yarn_blend(rope: dict[str, Any], size: int) -> tuple[float, float]:
    """The last frequency that YaRN keeps, and the first that it slows down in full."""

    def index(turns: float) -> float:
        return size / 2 * math.log(rope["original_max_position_embeddings"] / turns / math.tau, rope["rope_theta"])

    first, last = index(rope.get("beta_fast") or 32), index(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, size - 1)


def amplitude(rope: dict[str, Any]) -> float:
    """The factor by which YaRN multiplies the rotated dimensions of queries and keys."""
    if rope["rope_type"] != "yarn":
        return 1.0
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = yarn_gain(rope, rope["mscale"]) / yarn_gain(rope, rope["mscale_all_dim"])
    else:
        usual = yarn_gain(rope, 1)
    return rope.get("attention_factor") or usual


def yarn_gain(rope: dict[str, Any], weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(rope["factor"], 1)) if rope["rope_type"] == "yarn" else 1.0
