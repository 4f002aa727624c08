"""Loads a stack of experts with one copy.

vLLM's loaders take one expert's matrix at a time, and a third of a millisecond for each. So only a worker's first sync
goes through them, and shows where they copy each matrix. If those places are evenly spaced in one parameter, later
syncs copy the stack there. That needs no knowledge of a kernel's layout.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.model_loader.reload import layerwise

from slurm_rl.generator import compat
from slurm_rl.install import patches
from slurm_rl.models.folder import SCALES
from slurm_rl.weights.plan import Bucket
from slurm_rl.weights.shards import WorkerShard, slice_of, widened

log = logging.getLogger(__name__)

Tensors = Iterator[tuple[str, Tensor]]


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, start: int = 0) -> "_View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()) - start)

    def repeated(self, tensor: Tensor, count: int, step: int) -> Tensor:
        return tensor.as_strided((count, *self.shape), (step, *self.strides), tensor.storage_offset() + self.offset)


@dataclass(frozen=True)
class _Copy:
    """What a loader did with an expert's matrix."""

    layer: str
    parameter: str
    target: _View  # within the parameter
    source: _View  # within what the worker was sent of the matrix
    step: int = 0  # from one expert's target to the next one's


class StackLoader:
    def __init__(self, model: Any, plan: list[Bucket], shard: WorkerShard) -> None:
        self.plan, self._shard = plan, shard
        self._layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "w2_weight")}
        lists = ((list(bucket.tensors), bucket.per_expert) for bucket in plan)
        self._members = {names[at]: names[at::each] for names, each in lists for at in range(each)}  # of each stack
        self._copies: dict[str, _Copy | None] = {}  # None where a stack has to go through the loaders every time
        self.loaded: set[str] = set()  # the parameters that vLLM's loaders did not see in the latest sync

    def for_loaders(self, parts: Iterable[tuple[str, Tensor]], *, marked: bool) -> Tensors:
        """Loads the stacks that it can, and yields all else as `widened` does."""
        self.loaded.clear()
        first = not self._copies
        for name, part in parts:
            if copy := self._copies.get(name):
                self._load(copy, part)
            elif members := self._members.get(base := name.removesuffix(SCALES)):
                experts = zip((one + name.removeprefix(base) for one in members), part, strict=True)
                known = name in self._copies or not compat.applies(patches.STACKED_EXPERTS)
                yield from widened(experts, self._shard, marked=marked) if known else self._watch(name, experts, marked)
            else:
                yield from widened([(name, part)], self._shard, marked=marked)
        if first and (slow := [name for name, copy in self._copies.items() if not copy]):
            log.warning("%d stacks of experts will be loaded one expert at a time, such as %s", len(slow), slow[0])

    def _load(self, copy: _Copy, stack: Tensor) -> None:
        info = layerwise.LAYERWISE_INFO[layer := self._layers[copy.layer]]
        assert info.can_load(), f"{copy.layer} was complete before {copy.parameter} came"
        if getattr(layer, copy.parameter).is_meta:
            layerwise.materialize_layer(layer, info)
        target = copy.target.repeated(getattr(layer, copy.parameter).data, stack.shape[0], copy.step)
        target.copy_(copy.source.repeated(stack, stack.shape[0], stack.stride(0)))
        self.loaded.add(f"{copy.layer}.{copy.parameter}")
        info.load_numel += target.numel()
        if info.load_numel >= info.load_numel_total:
            layerwise._layerwise_process(layer, info)
            layerwise.LOADING_LAYERS.discard(layer)

    def _watch(self, stack: str, experts: Iterable[tuple[str, Tensor]], marked: bool) -> Tensors:
        """Gives a stack's experts to vLLM's loaders one by one, and remembers what those do if it is always alike."""
        writes, copies = list[tuple[Any, ...]](), list[_Copy | None]()

        def see(operation: Any, arguments: tuple[Any, ...]) -> None:
            infos = ((name, layerwise.LAYERWISE_INFO[layer]) for name, layer in self._layers.items())
            waiting = [(name, info.loaded_weights[-1][0]) for name, info in infos if info.loaded_weights]
            writes.append((operation, arguments, waiting))

        with compat.watching_loaders(see):
            for name, part in experts:
                ((_, whole),) = widened([(name, part)], self._shard, marked=marked)
                writes.clear()
                yield name, whole
                copies.append(self._plain_copy(name, part, whole, *writes[0]) if len(writes) == 1 else None)
        self._copies[stack] = _evenly_spaced(copies)

    def _plain_copy(
        self, name: str, part: Tensor, whole: Tensor, operation: Any, arguments: Any, waiting: list[tuple[str, str]]
    ) -> _Copy | None:
        """A loader's write, if it only copied values that the worker was sent into a layer of experts."""
        if operation is not torch.ops.aten.copy_.default or len(waiting) != 1:
            return None
        target, source = arguments[:2]
        if source.untyped_storage() is not whole.untyped_storage() or source.dtype != whole.dtype:
            return None
        view = _View.of(source, int(whole.storage_offset()))
        if whole is not part:
            if [view] != [_View.of(there) for there, _ in slice_of(name, self._shard).pairs(whole, part)]:
                return None
            view = _View(tuple(part.shape), part.stride(), 0)
        return _Copy(*waiting[0], _View.of(target), view) if target.shape == source.shape else None


def _evenly_spaced(copies: list[_Copy | None]) -> _Copy | None:
    if not ((first := copies[0]) and (last := copies[-1])):
        return None
    step = (last.target.offset - first.target.offset) // max(len(copies) - 1, 1)
    targets = (first.target._replace(offset=first.target.offset + at * step) for at in range(len(copies)))
    even = copies == [replace(first, target=target) for target in targets] and (step > 0 or len(copies) == 1)
    return replace(first, step=step) if even else None
