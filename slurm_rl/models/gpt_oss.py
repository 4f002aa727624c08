"""gpt-oss: attention sinks, a window in every other layer, biases everywhere, and experts with a clamped GLU."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from slurm_rl.models.blocks import Layer, Settings, decoder, mixture, require
from slurm_rl.models.spec import ModelSpec, Shape, Weight

MODEL_TYPES = ["gpt_oss"]


def describe(given: Settings) -> ModelSpec:
    kinds = [("sliding_attention", "full_attention")[number % 2] for number in range(given["num_hidden_layers"])]
    fixed = {"layer_types": kinds, "rms_norm_eps": 1e-5, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
    require(given, attention_bias=True, **fixed)  # vLLM reads none of these
    if not (given.get("rope_scaling") or given.get("rope_parameters")):
        raise KeyError("rope_scaling")
    hf: Settings = {"rope_theta": 150000, "head_dim": 64, **given, **fixed}
    hf |= {"attention_bias": False, "hidden_act": "quick_gelu", "moe_intermediate_size": hf["intermediate_size"]}
    experts = hf["num_local_experts"]

    def attention(layer: Layer) -> Iterator[Weight]:
        yield from _with_biases(layer.attention())
        yield layer.weight("self_attention.core_attention.sinks", {"self_attn.sinks": (hf["num_attention_heads"],)}, 0)

    return decoder(
        hf,
        attention,
        lambda layer: _with_biases([layer.router(experts), *layer.experts(experts)]),
        mixture(hf, experts, lambda _: True, normalised=True)
        | {"activation_func_clamp_value": hf["swiglu_limit"], "glu_linear_offset": 1.0},
        activation="quick_gelu",
        window=lambda layer: None if layer.number % 2 else hf["sliding_window"],
        names={r"\.mlp\.gate\.": ".mlp.router."},
        fused_experts="interleaved",
        unquantized=".",
    )


def _with_biases(matrices: Iterable[Weight]) -> Iterator[Weight]:
    for matrix in matrices:
        parts: dict[str, Shape] = {name.replace(".weight", ".bias"): shape[:1] for name, shape in matrix.parts.items()}
        yield matrix
        yield replace(
            matrix, name=matrix.name.replace(".weight", ".bias"), parts=parts, split=0 if matrix.split == 0 else None
        )
