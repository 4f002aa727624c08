"""Makes a config.json tiny. It keeps every layer, so that their pattern and their numbers stay those of the model."""

import copy
import re
from typing import Any

Settings = dict[str, Any]

VOCAB, SPECIAL = 256, 32  # the first ids are for special tokens
_AT_MOST = {
    r"vocab_size(_per_layer_input)?": VOCAB,
    r"num_experts|num_local_experts|n_routed_experts|moe_num_experts": 8,
    r"num_experts_per_tok|top_k_experts|moe_k": 3,
    r"q_lora_rank": 48,
    r"floor_scale": 32,
    r"kv_lora_rank|ssm_state_size|linear_(key|value)_head_dim|mamba_head_dim": 32,
    r"hidden_size_per_layer_input": 16,
    r"mamba_num_heads": 4,
    r"n_groups": 2,
}
_WIDTHS = r".*intermediate_size.*|ffn_hidden_size|ffn_dim"


def shrink(given: Settings, resolved: Settings) -> Settings:
    """`resolved` has transformers' defaults too. Only sizes are taken from there, so a family's own defaults count."""
    tiny = {key: copy.deepcopy(one) for key, one in given.items() if key not in ("auto_map", "quantization_config")}
    ids = [key for key, one in (resolved | given).items() if re.search("token_(id|index)$", key) and one is not None]
    tiny |= {key: number % SPECIAL for number, key in enumerate(ids)}
    if not isinstance(given.get("text_config"), dict):
        return _short(tiny) | _sizes(given, resolved | given)
    for key, tower in resolved.items():
        if (
            key.endswith("_config")
            and key != "text_config"
            and isinstance(tower, dict)
            and key != "quantization_config"
        ):
            tiny[key] = (given.get(key) or {}) | _one_layer(tower)
    return tiny | {"text_config": shrink(given["text_config"], resolved["text_config"])}


def _short(settings: Settings) -> Settings:
    """Brings the length beyond which a model scales its positions or its queries within the sequence that is tried."""
    return {
        key: _short(one) if isinstance(one, dict) else 32 if key == "original_max_position_embeddings" and one else one
        for key, one in settings.items()
    }


def _sizes(given: Settings, whole: Settings) -> Settings:
    numbers = {key: one for key, one in whole.items() if type(one) is int and one > 0}
    sizes = {
        key: min(one, most)
        for key, one in numbers.items()
        for name, most in _AT_MOST.items()
        if re.fullmatch(name, key)
    }
    widths = {key: one for key, one in numbers.items() if re.fullmatch(_WIDTHS, key)}
    sizes |= {key: 48 + 16 * sorted(set(widths.values())).index(one) for key, one in widths.items()}  # as distinct
    for key in numbers.keys() & {"sliding_window", "attention_chunk_size"}:
        sizes |= {key: 8} if numbers[key] < numbers.get("max_position_embeddings", numbers[key] + 1) else {}
    if (groups := numbers.get("n_group", 1)) > 1:  # of experts
        sizes["n_group"] = 2 if groups == 2 else 4
        sizes["topk_group"] = sizes["n_group"] // (1 if numbers.get("topk_group") == groups else 2)
    if keys := numbers.get("linear_num_key_heads"):
        sizes |= {
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4 if whole["linear_num_value_heads"] > keys else 2,
        }
    return sizes | (_attention(given, numbers) if {"hidden_size", "num_attention_heads"} <= numbers.keys() else {})


def _attention(given: Settings, numbers: dict[str, int]) -> Settings:
    """Four heads, grouped if the model's are. A head keeps its size, unless the heads make up the hidden size."""
    heads = numbers["num_attention_heads"]
    groups = numbers.get("num_key_value_heads", heads)

    def tiny(own: int) -> int:
        return 4 if own == heads else 2 if 1 < own >= groups else 1

    sizes: Settings = {"num_attention_heads": 4, "hidden_size": 96}
    if (size := numbers["hidden_size"] // heads) == numbers.get("head_dim", size):
        size = size if "mrope_section" in str(given) else 32  # its sections have to add up
        sizes |= {"hidden_size": 4 * size} | ({"head_dim": size} if "head_dim" in numbers else {})
    sizes |= {key: tiny(numbers[key]) for key in numbers.keys() & {"num_key_value_heads", "num_global_key_value_heads"}}
    if layers := given.get("per_layer_config"):
        sizes["per_layer_config"] = {
            number: own | {key: tiny(own[key]) for key in own.keys() & {"num_key_value_heads"}}
            for number, own in layers.items()
        }
    return sizes


def _one_layer(tower: Settings) -> Settings:
    """A tower has to be built, but is never run."""
    smaller: Settings = {key: 1 for key in tower.keys() & {"depth", "num_hidden_layers"}}
    smaller |= {key: 16 for key in tower.keys() & {"intermediate_size", "out_hidden_size"}}
    return smaller | {key: [] for key in tower.keys() & {"deepstack_visual_indexes"}}
