"""A model, reduced to the sizes that memory and time depend on."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import yaml

from slurm_rl.config.schema import TOWER, Trainer
from slurm_rl.models import FAMILIES
from slurm_rl.models.layout import fp8_fraction
from slurm_rl.models.spec import ModelSpec


@dataclass
class Part:
    """A layer, the embedding or the head. Its weights are counted by how they are divided."""

    whole: int = 0
    tower: int = 0  # of the whole ones, a vision tower's
    divided: int = 0  # by tensor parallelism
    experts: int = 0
    edges: int = 0  # rows and columns of its linear layers but the experts', for LoRA
    expert_edges: int = 0
    saved: int = 0  # bytes a token that wait for the backward pass, in BF16


@dataclass(frozen=True)
class Sizes:
    spec: ModelSpec
    parts: dict[int | str, Part]

    @classmethod
    def of(cls, spec: ModelSpec) -> "Sizes":
        parts = defaultdict[int | str, Part](Part)
        for weight in spec.weights:
            part, shape = parts[weight.place], weight.shape
            count, edges = math.prod(shape), sum(shape) * weight.linear
            part.tower += count * weight.name.startswith(TOWER)
            if weight.expert is not None:
                part.experts, part.expert_edges = part.experts + count, part.expert_edges + edges
            elif weight.split is not None:
                part.divided, part.edges = part.divided + count, part.edges + edges
            else:
                part.whole, part.edges = part.whole + count, part.edges + edges
        for number in range(spec.transformer["num_layers"]):
            parts[number].saved = _saved(spec, number, sparse=bool(parts[number].experts))
        return cls(spec, dict(parts))

    @property
    def layers(self) -> list[Part]:
        return [self.parts[number] for number in range(self.spec.transformer["num_layers"])]

    @property
    def weights(self) -> int:
        return sum(part.whole + part.divided + part.experts for part in self.parts.values())

    @cached_property
    def fp8_fraction(self) -> Callable[[int], float]:
        """The fraction of weights in FP8, as a cached function of `tp`: a search asks for it with every layout."""
        return cache(partial(fp8_fraction, self.spec))

    def stages(self, trainer: Trainer) -> list[list[Part]]:
        parallel, layers = trainer.parallel, iter(self.layers)
        stages: list[list[Part]] = [[] for _ in range(parallel.pp)]
        for chunk, count in enumerate(parallel.chunks(len(self.layers))):
            stages[chunk % parallel.pp] += [next(layers) for _ in range(count)]
        stages[0].append(self.parts["first"])
        stages[-1] += [self.parts["last"], *[self.parts["first"]] * (self.spec.tied and parallel.pp > 1)]
        return stages

    def cache_bytes(self, tp: int) -> int:
        """A token's keys and values in all layers, on one of `tp` GPUs."""
        shape = self.spec.transformer
        width = 2 * math.ceil(shape["num_query_groups"] / tp) * shape["kv_channels"]
        if shape.get("multi_latent_attention"):
            width = shape["kv_lora_rank"] + shape["qk_pos_emb_head_dim"]
        return 2 * width * (shape["num_layers"] - len(self.spec.recurrent))


def known_spec(name: str) -> ModelSpec | None:
    """The description of a published model, by its name on the hub.

    One whose name only begins so may have another context or shape.
    """
    known = yaml.safe_load(Path(__file__).with_name("models.yaml").read_text())
    settings = next((one for pattern, one in known.items() if re.fullmatch(pattern, name.rpartition("/")[2])), None)
    return settings and FAMILIES[settings["model_type"]](settings)


def _saved(spec: ModelSpec, number: int, *, sparse: bool) -> int:
    shape = spec.transformer
    hidden, heads, size = shape["hidden_size"], shape["num_attention_heads"], shape["kv_channels"]
    queries, keys = heads * size, shape["num_query_groups"] * size
    if number in spec.recurrent:  # many intermediate results of each head, in FP32
        mixing = 52 * shape["linear_num_value_heads"] * shape["linear_value_head_dim"]
    elif shape.get("multi_latent_attention"):  # values are padded to the size of keys
        mixing = 4 * heads * (shape["qk_head_dim"] + shape["qk_pos_emb_head_dim"]) + queries
        mixing += 2 * (shape["q_lora_rank"] + shape["kv_lora_rank"])
    else:
        mixing = (2 + shape.get("qk_layernorm", 0)) * (queries + keys) + 3 * queries * shape.get(
            "attention_output_gate", 0
        )
    mlp = 3 * shape["ffn_hidden_size"]
    if sparse:
        mlp = shape["moe_router_topk"] * (hidden + 3 * shape["moe_ffn_hidden_size"])
        mlp += 3 * (shape.get("moe_shared_expert_intermediate_size") or 0)
    return 2 * (4 * hidden + mixing + mlp)
