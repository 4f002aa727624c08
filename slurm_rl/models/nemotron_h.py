"""Nemotron-H, Nano 2 and 3 Nano: each layer is only one of Mamba-2, attention without RoPE, an MLP, or experts."""

from collections.abc import Iterable, Iterator

from slurm_rl.models.blocks import EXPERT, Layer, Settings, decoder, require, sigmoid_mixture
from slurm_rl.models.spec import ModelSpec, Norm, Shape, Weight, taking_turns

MODEL_TYPES = ["nemotron_h"]

_SIGNS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_NAMES = {"embed_tokens": "embeddings", r"^backbone\.norm\.": "backbone.norm_f.", r"\.(self_attn|mlp)\.": ".mixer."}
_NAMES |= {"(input|post_attention)_layernorm": "norm"}


def describe(given: Settings) -> ModelSpec:
    require(given, use_bias=False, mamba_proj_bias=False, use_conv_bias=True, mamba_hidden_act="silu")
    require(given, moe_latent_size=None, residual_in_fp32=False, sliding_window=None, n_shared_experts=1)
    signs = [_SIGNS.get(one, one) for one in given.get("layers_block_type") or given["hybrid_override_pattern"]]
    if unknown := set(signs) - set(_SIGNS.values()):
        raise ValueError(f"a layer of kind {min(unknown)!r} is not supported; choose another model")
    if not isinstance(given["intermediate_size"], int):
        raise ValueError("MLPs of several widths are not supported; choose another model")
    hf: Settings = {"head_dim": 128, "layer_norm_epsilon": 1e-5, **given, "num_hidden_layers": len(signs)}
    hf |= {"rms_norm_eps": hf["layer_norm_epsilon"], "hidden_act": hf["mlp_hidden_act"]}

    def mixer(layer: Layer) -> Iterable[Weight]:
        return {"M": _mamba(layer), "*": layer.attention()}.get(signs[layer.number], ())

    def mlp(layer: Layer) -> Iterable[Weight]:
        return {"-": layer.ungated_mlp(hf["intermediate_size"]), "E": _experts(layer)}.get(signs[layer.number], ())

    transformer = {"mamba_num_heads": hf["mamba_num_heads"], "mamba_head_dim": hf["mamba_head_dim"]}
    transformer |= {"mamba_num_groups": hf["n_groups"], "mamba_state_dim": hf["ssm_state_size"]}
    transformer |= {"linear_conv_kernel_dim": hf["conv_kernel"]}
    if "E" in signs:
        transformer |= sigmoid_mixture(hf, lambda at: signs[at] == "E", hf["moe_shared_expert_intermediate_size"])
    return decoder(
        hf,
        mixer,
        mlp,
        transformer,
        norm=Norm(),
        activation=hf["mlp_hidden_act"],
        rotates=lambda _: False,
        prefix="backbone.",
        names=_NAMES,
        recurrent=frozenset(number for number, sign in enumerate(signs) if sign == "M"),
        spare=r"^mtp\.",
        unquantized=".",
    )


def _experts(layer: Layer) -> Iterator[Weight]:
    hf, shared = layer.hf, "mlp.shared_experts"
    yield from layer.sigmoid_router(hf["n_routed_experts"])
    for expert in range(hf["n_routed_experts"]):
        up, down = (f"mlp.experts.{expert}.{part}_proj" for part in ("up", "down"))
        yield from layer.ungated_mlp(hf["moe_intermediate_size"], up, down, EXPERT, expert)
    width = hf["moe_shared_expert_intermediate_size"]
    yield from layer.ungated_mlp(width, f"{shared}.up_proj", f"{shared}.down_proj", shared)


def _mamba(layer: Layer) -> Iterator[Weight]:
    """The tensors of a Mamba-2 layer. Rows lie group by group, so that any whole number of groups can stand alone."""
    hf, groups, heads = layer.hf, layer.hf["n_groups"], layer.hf["mamba_num_heads"]
    inner, states = heads * hf["mamba_head_dim"], groups * hf["ssm_state_size"]

    def by_group(ours: str, theirs: str, counts: list[int], rest: Shape) -> Weight:
        sections = [(f"{layer.prefix}mixer.{theirs}", sum(counts[:at]), count) for at, count in enumerate(counts)]
        parts = {f"mixer.{theirs}": (sum(counts), *rest)}
        return layer.weight(f"self_attention.{ours}", parts, 0, order=taking_turns(sections, groups))

    yield by_group("linear_in.weight", "in_proj.weight", [inner, inner, states, states, heads], (layer.hidden,))
    yield by_group("conv", "conv1d.weight", [inner, states, states], (1, hf["conv_kernel"]))
    yield by_group("conv_bias", "conv1d.bias", [inner, states, states], ())
    for name in "A_log", "D", "dt_bias":  # Nemotron 3 Nano stores the first two in FP32
        yield layer.weight(f"self_attention.{name}", {f"mixer.{name}": (heads,)}, 0, fp32=name != "dt_bias")
    yield layer.weight("self_attention.norm", {"mixer.norm.weight": (inner,)}, 0)
    yield layer.module("self_attention.linear_out", {"mixer.out_proj": (layer.hidden, inner)}, 1)
