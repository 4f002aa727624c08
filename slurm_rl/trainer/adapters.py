"""LoRA in Megatron's linear layers. Only the r-wide activations between A and B pass between ranks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.nn.functional import linear

from slurm_rl.config.schema import Lora
from slurm_rl.models.lora import Adapter
from slurm_rl.models.peft import adapters_of
from slurm_rl.models.spec import ModelSpec, Weight
from slurm_rl.trainer.layers import parameter
from slurm_rl.trainer.ranks import Ranks
from slurm_rl.weights.lora import gain, initial_halves


class Adapters:
    def __init__(self, settings: Lora, ranks: Ranks) -> None:
        self._settings, self._initial, self._ranks = settings, initial_halves(settings), ranks
        self._gains: dict[Any, float | Tensor] = {}  # which most layers and experts have alike
        self.enabled = True

    def attach(self, spec: ModelSpec, modules: dict[str, Any], config: Any) -> Iterator[tuple[Weight, Tensor]]:
        """Adds adapters to this rank's linear layers, which are given by `weight_id`. Yields their parameters."""
        for name, adapter in adapters_of(spec, self._settings).items():
            if name in modules:
                yield from self._attach(adapter, modules[name], config)

    def _attach(self, adapter: Adapter, module: Any, config: Any) -> Iterator[tuple[Weight, Tensor]]:
        for one, whole in zip(adapter.halves, self._initial(adapter), strict=True):
            own = self._shard(one, whole)
            made = parameter(
                config,
                *own.shape,
                allreduce=getattr(module.weight, "allreduce", True),
                tensor_model_parallel=one.split is not None,
                sequence_parallel=one.split is None and one.expert is None,
            )
            made.data.copy_(own)
            module.register_parameter(one.name.rpartition(".")[2], made)
            yield one, made
        module.lora_gain = self._gain(adapter)
        module.register_forward_hook(partial(self._add, adapter.weight.split if self._ranks.parallel.tp > 1 else None))

    def _shard(self, weight: Weight, whole: Tensor) -> Tensor:
        if weight.split is None:
            return whole
        sections = whole.split(weight.sections)
        return torch.cat([one.chunk(self._ranks.parallel.tp, weight.split)[self._ranks.tp] for one in sections])

    def _gain(self, adapter: Adapter) -> float | Tensor:
        weight, places = adapter.weight, list(adapter.weight.parts)
        blocks = tuple((*map(places.index, pair.parts), pair.rank, pair.scale) for pair in adapter.pairs)
        if (key := (weight.name, *weight.parts.values(), blocks)) not in self._gains:
            whole = gain(adapter)
            self._gains[key] = (
                self._shard(adapter.halves[1], whole).to(self._ranks.device) if isinstance(whole, Tensor) else whole
            )
        return self._gains[key]

    def _add(self, split: int | None, module: Any, inputs: tuple[Tensor], outputs: tuple[Tensor, Any]) -> Any:
        if not self.enabled:
            return outputs
        narrow, b = linear(inputs[0], module.lora_a), module.lora_b
        if isinstance(module.lora_gain, Tensor):
            b = (b * module.lora_gain).to(b.dtype)
        else:
            narrow = narrow * module.lora_gain
        if split == 0:
            narrow = tensor_parallel.gather_from_sequence_parallel_region(narrow)
        elif split == 1:
            narrow = tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow)
        return outputs[0] + linear(narrow, b), outputs[1]
