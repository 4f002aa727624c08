"""This rank's shards of Megatron's parameters: read from a model's files, and gathered into Hugging Face tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slurm_rl.config.schema import SCORE_HEAD
from slurm_rl.models.spec import EMBEDDING, ModelSpec, Shape, Weight
from slurm_rl.trainer.adapters import Adapters, with_adapter
from slurm_rl.trainer.ranks import Ranks
from slurm_rl.weights.plan import Bucket
from slurm_rl.weights.tensors import ModelFiles, unstack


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
        self._ranks, self._dtype, self._spec = ranks, models[0].config.params_dtype, spec
        self._experts_a_rank = spec.experts // ranks.parallel.ep
        self._weights = {next(iter(weight.parts)): weight for weight in spec.weights}
        self._own = {next(iter(shard.weight.parts)): shard for shard in self._find(models, spec)}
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

    def gather(self, plan: list[Bucket]) -> Iterator[Tensor]:
        """Each bucket's whole tensors, end to end, on the stage's first rank. All ranks must run it to its end."""
        return (torch.cat([tensor.flatten() for tensor in one.values()]) for one in self.wholes(plan, 1))

    @torch.no_grad()
    def wholes(self, plan: list[Bucket], senders: int) -> Iterator[dict[str, Tensor]]:
        """Each bucket's tensors, on the stage's first `senders` ranks. All ranks must run it to its end."""
        ranks = self._ranks
        index = dist.get_rank() % (dist.get_world_size() // ranks.parallel.pp)
        for bucket in plan:
            found: dict[str, Tensor] = {}
            for weight in (self._weights[name] for name in bucket.tensors if name in self._weights):
                # A group's ranks are neighbours, and it gathers only if its first one sends.
                if index - (ranks.tp if weight.expert is None else ranks.ep) < senders:
                    expert = weight.expert
                    whole = self._dense(weight) if expert is None else self._expert(weight, expert, senders)
                    found |= unstack(weight, whole, copy=False) if index < senders else {}
            if index < senders:
                yield found

    def _dense(self, weight: Weight) -> Tensor:
        ranks = self._ranks
        own = self._effective(weight)
        if weight.split is None or ranks.parallel.tp == 1:
            return own
        shards = [torch.empty_like(own) for _ in range(ranks.parallel.tp)]
        dist.all_gather(shards, own, group=parallel_state.get_tensor_model_parallel_group())
        sizes = [len(own) * section // sum(weight.sections) for section in weight.sections]
        sections = zip(*(shard.split(sizes) for shard in shards), strict=True)
        return torch.cat([block for section in sections for block in section], weight.split)

    def _expert(self, weight: Weight, expert: int, senders: int) -> Tensor:
        ranks, owner = self._ranks, expert // self._experts_a_rank
        if ranks.ep == owner:
            whole = self._effective(weight)
        else:
            whole = torch.empty(weight.shape, dtype=self._dtype, device=ranks.device)
        if owner or min(senders, ranks.parallel.ep) > 1:
            dist.broadcast(whole, group=parallel_state.get_expert_model_parallel_group(), group_src=owner)
        return whole

    def _effective(self, weight: Weight) -> Tensor:
        shard = self._own[next(iter(weight.parts))]
        adapted = weight.linear and hasattr(shard.module, "lora_a")
        return with_adapter(shard.module) if adapted else shard.parameter.detach()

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
