"""Qwen3 with experts, such as Qwen3-30B-A3B and Qwen3-235B-A22B."""

from collections.abc import Iterable
from typing import Any

from slurm_rl.models.blocks import Layer, Settings, decoder, mixture
from slurm_rl.models.spec import ModelSpec, Weight

MODEL_TYPES = ["qwen3_moe"]


def describe(hf: Settings, **others: Any) -> ModelSpec:
    experts = hf.get("num_local_experts") or hf["num_experts"]  # transformers 5, transformers 4

    def sparse(number: int) -> bool:
        return number not in (hf.get("mlp_only_layers") or []) and (number + 1) % hf.get("decoder_sparse_step", 1) == 0

    def mlp(layer: Layer) -> Iterable[Weight]:
        if sparse(layer.number):
            return [layer.router(experts), *layer.experts(experts)]
        return layer.mlp(hf["intermediate_size"])

    transformer = mixture(hf, experts, sparse, normalised=hf.get("norm_topk_prob", False))
    return decoder(hf, lambda layer: layer.attention(head_norms=True), mlp, transformer, **others)
