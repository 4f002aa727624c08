"""Qwen3.5, dense or with experts: Gated DeltaNet layers between layers of gated attention."""

from collections.abc import Iterator

from slurm_rl.models import qwen3_vl, rope
from slurm_rl.models.blocks import Layer, Settings, decoder, heads, mixture
from slurm_rl.models.spec import ModelSpec, MultiTokenHead, Norm, Rows, Shape, Weight, taking_turns
from slurm_rl.models.vision import TEXT_ONLY, Vision

MODEL_TYPES = ["qwen3_5", "qwen3_5_moe"]


def describe(whole: Settings) -> ModelSpec:
    hf = whole["text_config"] | {"tie_word_embeddings": whole.get("tie_word_embeddings", False)}
    recurrent = frozenset(number for number, kind in enumerate(hf["layer_types"]) if kind == "linear_attention")
    experts = hf.get("num_experts", 0)

    def attention(layer: Layer) -> Iterator[Weight]:
        return _delta_net(layer) if layer.number in recurrent else _gated_attention(layer)

    def mlp(layer: Layer) -> Iterator[Weight]:
        if not experts:
            yield from layer.mlp(hf["intermediate_size"])
            return
        yield layer.router(experts)
        yield from layer.experts(experts)
        yield from layer.mlp(hf["shared_expert_intermediate_size"], "mlp.shared_experts", "mlp.shared_expert")
        yield layer.weight("mlp.shared_experts.gate_weight", {"mlp.shared_expert_gate.weight": (1, layer.hidden)})

    same_names = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
    transformer = {f"linear_{name}": hf[f"linear_{name}"] for name in same_names}
    transformer |= {"attention_output_gate": True}
    if experts:
        transformer |= mixture(hf, experts, lambda _: True, normalised=True) | {
            "moe_shared_expert_intermediate_size": hf["shared_expert_intermediate_size"],
            "moe_shared_expert_gate": True,
        }
    return decoder(
        hf,
        attention,
        mlp,
        transformer,
        norm=Norm(plus_one=True),
        rotated=int(heads(hf)[2] * rope.settings(hf).get("partial_rotary_factor", 0.25)),
        prefix="model.language_model.",
        recurrent=recurrent,
        spare=r"^(model\.visual|mtp)\.",
        unquantized=r"\.in_proj_[ab]\.",
        vllm=TEXT_ONLY,
        multi_token_head=_multi_token_head(hf["hidden_size"]) if hf.get("mtp_num_hidden_layers") == 1 else None,
    )


def _multi_token_head(hidden: int) -> MultiTokenHead:
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    tensors: dict[str, Shape] = {f"mtp.{name}.weight": (hidden,) for name in norms}
    return MultiTokenHead("mtp.layers.0.", tensors | {"mtp.fc.weight": (hidden, 2 * hidden)})


def vision(whole: Settings, processor: Settings, max_tokens: int | None) -> Vision:
    """That of Qwen3-VL, whose further outputs for the first layers it lacks."""
    scaling = {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]} | rope.settings(whole["text_config"])
    hf = whole["text_config"] | {"rope_parameters": scaling, "rope_scaling": None}
    tower = whole["vision_config"] | {"deepstack_visual_indexes": []}
    return qwen3_vl.vision({"text_config": hf, "vision_config": tower}, processor, max_tokens)


def _gated_attention(layer: Layer) -> Iterator[Weight]:
    """The tensors of a gated attention layer.

    Hugging Face has each head's gate after its query. Megatron has a group's gates after the group's queries.
    """
    count, groups, size = heads(layer.hf)
    plain, *others = layer.attention(head_norms=True)
    q, k, v = plain.parts
    order: list[Rows] = []
    for group in range(groups):
        own = range(group * count // groups, (group + 1) * count // groups)
        order += [(q, (2 * head + is_gate) * size, size) for is_gate in (0, 1) for head in own]
        order += [(k, group * size, size), (v, group * size, size)]
    yield Weight(plain.name, plain.parts | {q: (2 * count * size, layer.hidden)}, layer.number, 0, order=tuple(order))
    yield from others


def _delta_net(layer: Layer) -> Iterator[Weight]:
    """The tensors of a DeltaNet layer.

    Rows lie key head by key head, each with its value heads, so that any whole number of them can stand alone.
    """
    hf, hidden, prefix = layer.hf, layer.hidden, f"{layer.prefix}linear_attn."
    groups, count, size = hf["linear_num_key_heads"], hf["linear_num_value_heads"], hf["linear_value_head_dim"]
    keys, values = groups * hf["linear_key_head_dim"], count * size

    def qkv(name: str) -> list[Rows]:
        return [(name, 0, keys), (name, keys, keys), (name, 2 * keys, values)]

    rows = {"qkv": 2 * keys + values, "z": values, "b": count, "a": count}
    parts: dict[str, Shape] = {f"{prefix}in_proj_{part}.weight": (one, hidden) for part, one in rows.items()}
    first, *gates = parts
    order = taking_turns([*qkv(first), *((name, 0, parts[name][0]) for name in gates)], groups)
    yield Weight("self_attention.linear_in.weight", parts, layer.number, 0, order=order)
    conv, shape = "linear_attn.conv1d.weight", (rows["qkv"], 1, hf["linear_conv_kernel_dim"])
    yield layer.weight("self_attention.conv", {conv: shape}, 0, order=taking_turns(qkv(layer.prefix + conv), groups))
    yield layer.weight("self_attention.dt_bias", {"linear_attn.dt_bias": (count,)}, 0)
    # The published files hold these two in FP32.
    yield layer.weight("self_attention.A_log", {"linear_attn.A_log": (count,)}, 0, fp32=True)
    yield layer.module("self_attention.norm", {"linear_attn.norm": (size,)}, fp32=True)
    yield layer.module("self_attention.linear_out", {"linear_attn.out_proj": (hidden, values)}, 1)
