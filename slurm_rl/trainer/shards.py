"""Between Hugging Face tensors and this rank's shards of Megatron's parameters, in both directions."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from safetensors import safe_open
from torch import Tensor

from slurm_rl.models.folder import stored_tensors
from slurm_rl.models.spec import ModelSpec, Shape, Weight
from slurm_rl.trainer.ranks import Ranks
from slurm_rl.weights.plan import Bucket


@dataclasses.dataclass(frozen=True)
class _Shard:
    view: Tensor  # of the parameter; reshaped to `shape` it is this rank's block of the whole tensor
    shape: Shape  # larger than a fair share of the tensor where the vocabulary is padded
    split: int | None


class Shards:
    def __init__(self, model: Any, spec: ModelSpec, ranks: Ranks) -> None:
        self._model, self._spec, self._ranks = model, spec, ranks

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Reads only this rank's part of each tensor."""
        stored = stored_tensors(folder)
        for name, shard in self._shards():
            with safe_open(stored[name][0], "pt") as file:
                region = [slice(None)] * len(shard.shape)
                if shard.split is not None:
                    size, whole = shard.shape[shard.split], stored[name][1][shard.split]
                    region[shard.split] = slice(self._ranks.tp * size, min((self._ranks.tp + 1) * size, whole))
                block = torch.zeros(shard.shape, dtype=shard.view.dtype)
                if all(part.start is None or part.start < part.stop for part in region):
                    values = file.get_slice(name)[tuple(region)]
                    block[: len(values)] = values
            shard.view.copy_(block.view(shard.view.shape))

    def gather(self, plan: list[Bucket]) -> Iterator[Tensor]:
        """Each bucket's whole tensors, end to end. All tensor-parallel ranks of the stage must take part."""
        shards = dict(self._shards())
        for bucket in plan:
            wholes = [self._whole(shards[name])[: shape[0]] for name, shape in bucket.tensors.items()]
            yield torch.cat([whole.flatten() for whole in wholes])

    def _whole(self, shard: _Shard) -> Tensor:
        block = shard.view.reshape(shard.shape)
        if shard.split is None or self._ranks.parallel.tp == 1:
            return block
        blocks = [torch.empty_like(block) for _ in range(self._ranks.parallel.tp)]
        dist.all_gather(blocks, block.contiguous(), group=parallel_state.get_tensor_model_parallel_group())
        return torch.cat(blocks, shard.split)

    def _shards(self) -> Iterator[tuple[str, _Shard]]:
        unnamed = {id(parameter): name for name, parameter in self._model.named_parameters()}
        for weight, parameter in self._parameters():
            unnamed.pop(id(parameter))
            rows = [shape[0] for shape in weight.parts.values()]
            turns = weight.groups // self._ranks.parallel.tp if weight.groups else 1
            stacked = parameter.detach().unflatten(0, (turns, -1))
            views = stacked.split([stacked.shape[1] * count // sum(rows) for count in rows], dim=1)
            for name, view in zip(weight.parts, views, strict=True):
                yield name, _Shard(view, (turns * view.shape[1], *view.shape[2:]), weight.split)
        assert not unnamed, f"parameters that the model's table lacks: {sorted(unnamed.values())}"

    def _parameters(self) -> Iterator[tuple[Weight, Tensor]]:
        ranks, spec = self._ranks, self._spec
        layers = {layer.layer_number - 1: layer for layer in self._model.decoder.layers}
        for weight in spec.weights:
            if spec.stage_of(weight, ranks.parallel.pp) == ranks.stage:
                owner = layers[weight.place] if isinstance(weight.place, int) else self._model
                yield weight, owner.get_parameter(weight.name)
            elif weight.place == "first" and spec.tied and ranks.last_stage:  # holds a copy, as its output head
                yield weight, self._model.output_layer.weight
