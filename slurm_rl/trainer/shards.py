"""This rank's shards of Megatron's parameters: read from a model's files, and given to the weight sync."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slurm_rl.config.schema import SCORE_HEAD
from slurm_rl.models.lora import weight_id
from slurm_rl.models.spec import EMBEDDING, ModelSpec, Shape, Weight
from slurm_rl.trainer.adapters import Adapters
from slurm_rl.trainer.ranks import Ranks
from slurm_rl.weights.lora import merged
from slurm_rl.weights.tensors import ModelFiles


@dataclass(frozen=True)
class Shard:
    weight: Weight
    parameter: Tensor  # larger than a fair share of the weight where the vocabulary is padded
    module: Any = None
    is_copy: bool = False  # a tied embedding, as the last stage's output head

    def blocks(self, ranks: Ranks) -> Iterator[tuple[int, Shape, Shape]]:
        """Each stretch of its rows that is one piece of the whole parameter: first row, corner there, and shape."""
        shape, split, sections = tuple(self.parameter.shape), self.weight.split, self.weight.sections
        first = 0
        for section in sections:
            size, corner = (shape[0] * section // sum(sections), *shape[1:]), [0] * len(shape)
            if split is not None:
                corner[split] = first * ranks.parallel.tp + ranks.tp * size[split]
            yield first, tuple(corner), size
            first += size[0]


class Shards:
    def __init__(self, models: list[Any], spec: ModelSpec, ranks: Ranks) -> None:
        self._ranks, self._spec = ranks, spec
        self._experts_a_rank = spec.experts // ranks.parallel.ep
        self._own = {weight_id(shard.weight): shard for shard in self._find(models, spec)}
        self.all = list(self._own.values())
        named = {id(shard.parameter) for shard in self.all}
        unnamed = [name for model in models for name, one in model.named_parameters() if id(one) not in named]
        assert not unnamed, f"parameters that the model's table lacks: {unnamed}"

    @torch.no_grad()
    def load(self, folder: Path, head_std: float = 0.0) -> None:
        """Reads only this rank's part of each tensor. A score head that the files lack starts with this spread."""
        files = ModelFiles(folder)
        for shard in self._own.values():
            if shard.weight.name == SCORE_HEAD and SCORE_HEAD not in files.stored:
                shard.parameter[:] = head_std * torch.randn(
                    shard.weight.shape, generator=torch.Generator().manual_seed(0)
                )
                continue
            for first, corner, shape in shard.blocks(self._ranks):
                block = files.block(shard.weight, corner, shape, shard.parameter.dtype)
                shard.parameter[first : first + shape[0]] = block

    def adapt(self, adapters: Adapters, config: Any) -> None:
        modules = {name: shard.module for name, shard in self._own.items()}
        self.all += [Shard(*one) for one in adapters.attach(self._spec, modules, config)]

    def stacker(self, weights: Sequence[Weight]) -> Callable[[], Tensor]:
        """A function that stacks this rank's shards of weights of one shape, with their adapters added in."""
        shards = [self._own[weight_id(weight)] for weight in weights]
        stack = partial(_stacked, [one.parameter for one in shards])
        adapted = [one.module for one in shards if hasattr(one.module, "lora_a")] if weights[0].linear else []
        if not adapted:
            return stack
        if len(adapted) < len(shards) or len({(one.lora_a.shape, id(one.lora_gain)) for one in adapted}) > 1:
            each = [self.stacker([weight]) for weight in weights]
            return lambda: torch.cat([one() for one in each])
        a, b = [one.lora_a for one in adapted], [one.lora_b for one in adapted]
        return lambda: merged(stack(), _stacked(a), _stacked(b), adapted[0].lora_gain)

    def _find(self, models: list[Any], spec: ModelSpec) -> Iterator[Shard]:
        ranks = self._ranks
        owners: dict[Any, Any] = {layer.layer_number - 1: layer for model in models for layer in model.decoder.layers}
        owners |= {"first": models[0]} if ranks.stage == 0 else {}
        owners |= {"last": models[-1]} if ranks.last_stage else {}
        for weight in spec.weights:
            owner, local = (ranks.ep, None) if weight.expert is None else divmod(weight.expert, self._experts_a_rank)
            if weight.place in owners and owner == ranks.ep:
                path, _, name = weight.name.format(local).rpartition(".")
                module = owners[weight.place].get_submodule(path)
                yield Shard(weight, module.get_parameter(name), module)
            elif weight.name == EMBEDDING and spec.tied and ranks.last_stage:
                yield Shard(weight, models[-1].output_layer.weight, is_copy=True)


def _stacked(parameters: list[Tensor]) -> Tensor:
    return torch.stack(parameters) if len(parameters) > 1 else parameters[0].detach()[None]
