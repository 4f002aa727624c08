"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

import math
from collections.abc import Iterator
from typing import Any

from slurm_rl.models.spec import ModelSpec, Weight

_REQUIRED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "quantization_config": None}


def describe(hf: dict[str, Any]) -> ModelSpec:
    for key, value in _REQUIRED.items():
        if hf.get(key, value) != value:
            raise ValueError(f"{key} = {hf[key]!r} is not supported; choose a model in which it is {value!r}")
    hidden, width, vocab = hf["hidden_size"], hf["intermediate_size"], hf["vocab_size"]
    heads, layers = hf["num_attention_heads"], hf["num_hidden_layers"]
    groups, head = hf.get("num_key_value_heads") or heads, hf.get("head_dim") or hidden // heads
    tied = hf.get("tie_word_embeddings", False)

    def layer(number: int) -> Iterator[Weight]:
        def weight(name: str, split: int | None, parts: dict[str, tuple[int, ...]], turns: int | None = None) -> Weight:
            named = {f"model.layers.{number}.{part}.weight": shape for part, shape in parts.items()}
            return Weight(f"{name}.weight", named, number, split, turns)

        q, kv = (heads * head, hidden), (groups * head, hidden)
        qkv: dict[str, tuple[int, ...]] = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        yield weight("input_layernorm", None, {"input_layernorm": (hidden,)})
        yield weight("self_attention.linear_qkv", 0, qkv, groups)
        yield weight("self_attention.linear_proj", 1, {"self_attn.o_proj": (hidden, heads * head)})
        yield weight("pre_mlp_layernorm", None, {"post_attention_layernorm": (hidden,)})
        yield weight("mlp.linear_fc1", 0, {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden)})
        yield weight("mlp.linear_fc2", 1, {"mlp.down_proj": (hidden, width)})

    weights = [
        Weight("embedding.word_embeddings.weight", {"model.embed_tokens.weight": (vocab, hidden)}, "first", 0),
        *(weight for number in range(layers) for weight in layer(number)),
        Weight("decoder.final_layernorm.weight", {"model.norm.weight": (hidden,)}, "last"),
    ]
    if not tied:
        weights.append(Weight("output_layer.weight", {"lm_head.weight": (vocab, hidden)}, "last", 0))
    transformer = {
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": width,
        "num_attention_heads": heads,
        "num_query_groups": groups,
        "kv_channels": head,
        "layernorm_epsilon": hf.get("rms_norm_eps", 1e-6),
    }
    return ModelSpec(transformer, vocab, hf["max_position_embeddings"], tied, _rope(hf, head), tuple(weights))


def _rope(hf: dict[str, Any], head: int) -> tuple[float, ...]:
    """Computed here because Megatron fixes three of Llama 3's four scaling constants."""
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}  # transformers 4, transformers 5
    base = rope.get("rope_theta") or hf.get("rope_theta", 10000.0)
    frequencies = [base ** (-index / head) for index in range(0, head, 2)]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return tuple(frequencies)
    if kind != "llama3":
        raise ValueError(f"RoPE scaling of type {kind!r} is not supported; choose a model with none, or with llama3")

    def scaled(frequency: float) -> float:
        turns = rope["original_max_position_embeddings"] * frequency / math.tau
        kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        kept = min(max(kept, 0.0), 1.0)
        return frequency * (kept + (1 - kept) / rope["factor"])

    return tuple(map(scaled, frequencies))
