"""A model, reduced to the sizes that memory and time depend on."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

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

    def cache_bytes(self, tp: int, length: float = 1, ahead: int = 0) -> float:
        """The keys and values of a sequence in all layers, on one of `tp` GPUs.

        A layer with a window holds only that, and the tokens `ahead` of it that are read in one step.
        """
        return sum(
            2 * width * math.ceil(heads / tp) * min(length, (window or length) + ahead)
            for (heads, window), width in self._cached.items()
        )

    @cached_property
    def _cached(self) -> Counter[tuple[int, int | None]]:
        """By the number of key-value heads and the window, what one head caches of a token in all such layers."""
        spec, widths = self.spec, Counter[tuple[int, int | None]]()
        for number in (one for one in spec.attending if one not in spec.keys_from):
            if (shape := spec.settings_of(number)).get("multi_latent_attention"):
                widths[1, None] += shape["kv_lora_rank"] + shape["qk_pos_emb_head_dim"]
            else:
                widths[shape["num_query_groups"], spec.windows.get(number)] += 2 * shape["kv_channels"]
        return widths

    @property
    def state_bytes(self) -> int:
        """A sequence's recurrent state in all layers, in FP32."""
        keys = "linear_num_value_heads", "linear_value_head_dim", "linear_key_head_dim"
        keys = ("mamba_num_heads", "mamba_head_dim", "mamba_state_dim") if self.spec.mamba else keys
        return 4 * len(self.spec.recurrent) * math.prod(self.spec.transformer.get(key, 0) for key in keys)


def known_spec(name: str) -> ModelSpec | None:
    """The description of a published model, by its name on the hub.

    One whose name only begins so may have another context or shape.
    """
    return FAMILIES[settings["model_type"]](settings) if (settings := known_settings(name)) else None


def known_settings(name: str) -> dict[str, Any]:
    """What the planner knows of a published model's config.json."""
    known = yaml.safe_load(Path(__file__).with_name("models.yaml").read_text())
    return next((one for pattern, one in known.items() if re.fullmatch(pattern, name.rpartition("/")[2])), {})


def _saved(spec: ModelSpec, number: int, *, sparse: bool) -> int:
    shape, table = spec.settings_of(number), spec.layers[number]
    hidden, heads, size = shape["hidden_size"], shape["num_attention_heads"], shape["kv_channels"]
    queries, keys = heads * size, shape["num_query_groups"] * size
    if number in spec.recurrent and spec.mamba:  # all between its projections is computed again
        mixing = table["self_attention.linear_in.weight"].shape[0] + table["self_attention.linear_out.weight"].shape[1]
    elif number in spec.recurrent:  # measured
        mixing = 11 * shape["linear_num_value_heads"] * shape["linear_value_head_dim"]
    elif number not in spec.attending:
        mixing = 0
    elif shape.get("multi_latent_attention"):  # values are padded to the size of keys
        mixing = 4 * heads * (shape["qk_head_dim"] + shape["qk_pos_emb_head_dim"]) + queries
        mixing += 2 * (shape["q_lora_rank"] + shape["kv_lora_rank"])
    else:
        normed = any(spec.has(number, f"self_attention.q_{kind}") for kind in ("layernorm", "wide_norm"))
        mixing = (2 + normed) * (queries + keys) + 3 * queries * shape.get("attention_output_gate", 0)
        mixing += 2 * (queries - keys) * (size > 256)  # their kernel needs a key and a value for each query
    mlp = 3 * table["mlp.linear_fc2.weight"].shape[1] if "mlp.linear_fc2.weight" in table else 0
    if sparse:
        mlp = shape["moe_router_topk"] * (hidden + 3 * shape["moe_ffn_hidden_size"])
        mlp += 3 * (shape.get("moe_shared_expert_intermediate_size") or 0)
    blocks = bool(mixing) + bool(mlp)
    return 2 * ((2 + (spec.norm.sandwich and spec.norm.before)) * blocks * hidden + mixing + mlp)
