"""OLMo 3: norms after attention and MLP, one norm over all heads, and YaRN only in the layers without a window."""

from collections.abc import Iterator

from slurm_rl.models import rope
from slurm_rl.models.blocks import Layer, Settings, decoder, heads, require
from slurm_rl.models.spec import ModelSpec, Norm, Weight

MODEL_TYPES = ["olmo3"]


def describe(hf: Settings) -> ModelSpec:
    count, groups, size = heads(hf)
    if not (ropes := hf.get("rope_parameters")):  # transformers 4
        require(hf, rope_theta=500000)  # transformers 5 would keep that for the layers with a window
        ropes = {"full_attention": hf.get("rope_scaling") or {}, "sliding_attention": {}}
    if "full_attention" not in ropes:
        raise ValueError("transformers now ignores rope_parameters of this form; move them under full_attention")
    full, local = (
        {"rope_theta": 500000, "rope_scaling": None, "rope_parameters": ropes.get(f"{kind}_attention")}
        for kind in ("full", "sliding")
    )
    kinds = hf.get("layer_types") or ["sliding_attention"] * 3 + ["full_attention"]
    sliding = [number for number in range(hf["num_hidden_layers"]) if kinds[number % len(kinds)] != "full_attention"]
    scale = rope.amplitude(rope.settings(local)) ** 2 / size**0.5

    def attention(layer: Layer) -> Iterator[Weight]:
        yield from layer.attention()
        yield layer.module("self_attention.q_wide_norm", {"self_attn.q_norm": (count * size,)})
        yield layer.module("self_attention.k_wide_norm", {"self_attn.k_norm": (groups * size,)})

    return decoder(
        {"rms_norm_eps": 1e-5} | hf | full,
        attention,
        norm=Norm(sandwich=True, before=False),
        window=lambda layer: hf.get("sliding_window", 4096) if layer.number in sliding else None,
        window_rope_frequencies=rope.frequencies(rope.settings(local), size),
        by_layer={number: {"softmax_scale": scale} for number in sliding},
    )
