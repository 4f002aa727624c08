"""Mixtral: a Mistral whose every MLP is a mixture of experts."""

import math

from slurm_rl.models.blocks import Layer, Settings, decoder, mixture
from slurm_rl.models.spec import ModelSpec

MODEL_TYPES = ["mixtral"]


def describe(given: Settings) -> ModelSpec:
    hf: Settings = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, **given}
    hf |= {"moe_intermediate_size": hf["intermediate_size"]}
    experts = hf["num_local_experts"]
    slides = (hf.get("sliding_window") or math.inf) < hf["max_position_embeddings"]  # no published one does
    return decoder(
        hf,
        Layer.attention,
        lambda layer: [layer.router(experts), *layer.experts(experts)],
        mixture(hf, experts, lambda _: True, normalised=True),
        window=lambda _: hf.get("sliding_window"),
        names={r"\.mlp\.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
        vllm={"enforce_eager": True} if slides else {},  # in CUDA graphs, vLLM 0.26 then gives NaN
    )
