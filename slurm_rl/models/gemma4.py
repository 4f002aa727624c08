"""The text model of Gemma 4. Layers without a window have wider heads, and may use their keys as values.

26B-A4B has experts beside each MLP. E2B and E4B have an embedding for each layer, and their later layers have no keys.
"""

from collections.abc import Iterator
from dataclasses import replace

from slurm_rl.models import rope
from slurm_rl.models.blocks import Layer, Settings, decoder, heads, mixture
from slurm_rl.models.spec import Head, ModelSpec, Norm, Shape, Weight
from slurm_rl.models.vision import TEXT_ONLY

MODEL_TYPES = ["gemma4", "gemma4_text", "gemma4_unified"]


def describe(whole: Settings) -> ModelSpec:
    towers, text = "text_config" in whole, whole.get("text_config", whole)
    usual = {"hidden_size_per_layer_input": 0 if whole["model_type"] == "gemma4_unified" else 256}
    hf = usual | text | {"tie_word_embeddings": whole.get("tie_word_embeddings", True)}
    usual_kinds = (["sliding_attention"] * 5 + ["full_attention"]) * hf["num_hidden_layers"]
    kinds = hf["layer_types"] = hf.get("layer_types") or usual_kinds[: hf["num_hidden_layers"]]
    prefix = "model.language_model." if towers else "model."
    if hf.get("use_bidirectional_attention") == "all" or kinds[-1] != "full_attention":
        raise ValueError("only causal attention whose last layer has no window is supported; choose another model")
    groups, size = _full_heads(hf)
    own = len(kinds) - (hf.get("num_kv_shared_layers") or 0)  # so many layers have keys
    keys_from = {at: max(one for one in range(own) if kinds[one] == kinds[at]) for at in range(own, len(kinds))}
    full = [number for number, kind in enumerate(kinds) if kind == "full_attention"]

    def attention(layer: Layer) -> Iterator[Weight]:
        wide = {"num_key_value_heads": groups, "head_dim": size} if layer.number in full else {}
        qkv, out, q_norm, k_norm = replace(layer, hf=hf | wide).attention(head_norms=True)
        count = 1 if layer.number in keys_from else 2 if wide and hf.get("attention_k_eq_v") else 3
        yield replace(qkv, parts=dict(list(qkv.parts.items())[:count]), groups=qkv.groups if count > 1 else None)
        yield from [out, q_norm, k_norm][: count + 1]

    def mlp(layer: Layer) -> Iterator[Weight]:
        doubled = hf.get("use_double_wide_mlp") and layer.number in keys_from
        yield from (
            _experts(layer) if hf.get("enable_moe_block") else layer.mlp(hf["intermediate_size"] << bool(doubled))
        )
        yield from _per_layer_input(layer, prefix) if hf["hidden_size_per_layer_input"] else ()
        yield layer.weight("layer_scalar", {"layer_scalar": (1,)})

    transformer: Settings = {"softmax_scale": 1.0}
    if hf.get("enable_moe_block"):
        if keys_from:
            raise ValueError("experts together with num_kv_shared_layers are not supported; choose another model")
        chosen = hf | {"num_experts_per_tok": hf["top_k_experts"]}
        transformer |= mixture(chosen, hf["num_experts"], lambda _: True, normalised=True)
        transformer |= {
            "moe_shared_expert_intermediate_size": hf["intermediate_size"],
            "moe_shared_expert_overlap": False,
        }
    unused = [rf"^{prefix}layers\.{number}\.self_attn\.[kv]_" for number in keys_from]
    # vLLM 0.26 reads these from where transformers no longer keeps them.
    told = {
        "allow_global_per_layer_attribute_access": True,
        "global_head_dim": size,
        "num_global_key_value_heads": groups,
    }
    options: Settings = TEXT_ONLY | {"hf_overrides": {"text_config": told}} if towers else {"hf_overrides": told}
    if keys_from:  # it would insist on the norms of keys that are never made, which transformers does not save
        options |= {"load_format": "dummy"}
    spec = decoder(
        hf | {"rope_parameters": hf["rope_parameters"]["sliding_attention"]},
        attention,
        mlp,
        transformer,
        norm=Norm(sandwich=True),
        activation=hf["hidden_activation"],
        window=lambda layer: None if layer.number in full else hf["sliding_window"],
        head=Head(softcap=hf.get("final_logit_softcapping")),
        embedding_scale=hf["hidden_size"] ** 0.5,
        prefix=prefix,
        by_layer={number: {"num_query_groups": groups, "kv_channels": size} for number in full},
        keys_from=keys_from,
        fused_experts="stacked",
        spare="|".join(unused + [r"^model\.(vision_|audio_|embed_vision|embed_audio)"] * towers) or None,
        unquantized=".",
        vllm=options,
    )
    ropes = [rope.settings({"rope_parameters": one}) for one in hf["rope_parameters"].values()]
    if any(one["rope_type"] not in ("default", "proportional") for one in ropes):
        raise ValueError("only RoPE of type default or proportional is supported for Gemma 4; choose another model")
    frequencies = rope.frequencies(rope.settings({"rope_parameters": hf["rope_parameters"]["full_attention"]}), size)
    return replace(spec, rope_frequencies=frequencies, window_rope_frequencies=spec.rope_frequencies)


def _full_heads(hf: Settings) -> tuple[int, int]:
    """The key-value heads of a layer without a window, and their size."""
    if "per_layer_config" not in hf:  # as published
        groups = hf.get("attention_k_eq_v") and hf.get("num_global_key_value_heads")
        return groups or heads(hf)[1], hf.get("global_head_dim", 512)
    own = {int(number): one for number, one in hf["per_layer_config"].items()}
    last = own.get(len(hf["layer_types"]) - 1, {})
    alike = all(
        own.get(at, {}) == (last if kind == "full_attention" else {}) for at, kind in enumerate(hf["layer_types"])
    )
    if not alike or last.keys() - {"head_dim", "num_key_value_heads"}:
        raise ValueError("per_layer_config may only give all full_attention layers other heads; choose another model")
    return heads(hf | last)[1:]


def _experts(layer: Layer) -> Iterator[Weight]:
    experts, hidden = layer.hf["num_experts"], layer.hidden
    yield from layer.mlp(layer.hf["intermediate_size"], "mlp.shared_experts")
    yield layer.module("dense_post_norm", {"post_feedforward_layernorm_1": (hidden,)})
    yield layer.module("experts_norm", {"pre_feedforward_layernorm_2": (hidden,)})
    yield layer.module("experts_post_norm", {"post_feedforward_layernorm_2": (hidden,)})
    yield layer.module("mlp.router", {"router.proj": (experts, hidden)})
    yield layer.weight("mlp.router.scale", {"router.scale": (hidden,)})
    yield layer.weight("mlp.router.per_expert_scale", {"router.per_expert_scale": (experts,)})
    yield from layer.experts(experts, "experts")


def _per_layer_input(layer: Layer, prefix: str) -> Iterator[Weight]:
    """The tensors of a layer's own input. The first layer makes those of all."""
    size, hidden = layer.hf["hidden_size_per_layer_input"], layer.hidden
    width = size * layer.hf["num_hidden_layers"]
    shared: list[tuple[str, str, Shape, int | None]] = [
        ("embedding", "embed_tokens_per_layer", (layer.hf["vocab_size_per_layer_input"], width), 0),
        ("source", "per_layer_model_projection", (width, hidden), None),
        ("source_norm", "per_layer_projection_norm", (size,), None),
    ]
    for ours, theirs, shape, split in shared if layer.number == 0 else ():
        yield replace(layer, prefix=prefix).module(f"per_layer_{ours}", {theirs: shape}, split)
    yield layer.module("per_layer_gate", {"per_layer_input_gate": (size, hidden)})
    yield layer.module("per_layer_projection", {"per_layer_projection": (hidden, size)})
    yield layer.module("per_layer_norm", {"post_per_layer_input_norm": (hidden,)})
