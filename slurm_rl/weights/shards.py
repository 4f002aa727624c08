"""Which part of each tensor a vLLM worker keeps. The receiver checks this against what vLLM's loaders read."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from slurm_rl.config.schema import GeneratorParallel
from slurm_rl.models.folder import FP8_BLOCK, SCALES
from slurm_rl.models.spec import ModelSpec, Shape, Weight
from slurm_rl.weights.plan import Bucket

_VOCAB_MULTIPLE = 64  # vLLM pads the vocabulary to this before it divides it

Spans = tuple[tuple[int, int], ...]  # each a first index and a count


@dataclass(frozen=True)
class Slice:
    """Some rows or columns of a tensor. Without spans, all of it."""

    whole: Shape
    axis: int = 0
    spans: Spans = ()

    @property
    def shape(self) -> Shape:
        size = sum(count for _, count in self.spans) or self.whole[self.axis]
        return *self.whole[: self.axis], size, *self.whole[self.axis + 1 :]

    def of_scales(self) -> "Slice":
        """The same slice of the tensor's FP8 scales. `check_layout` has made sure that no block lies across a cut."""
        spans = tuple((first // FP8_BLOCK, count // FP8_BLOCK) for first, count in self.spans)
        return Slice(tuple(math.ceil(size / FP8_BLOCK) for size in self.whole), self.axis, spans)

    def pairs(self, whole: Tensor, part: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same values in both, which may be stacks of such tensors."""
        spans, axis = self.spans or ((0, self.whole[self.axis]),), self.axis - len(self.whole)
        for span, piece in zip(spans, part.split([count for _, count in spans], axis), strict=True):
            yield whole.narrow(axis, *span), piece


WorkerShard = dict[str, Slice]  # by Hugging Face name; it lacks the tensors of which the worker needs nothing


def shard_of(
    spec: ModelSpec, parallel: GeneratorParallel, position: int, weights: Iterable[Weight] | None = None
) -> WorkerShard:
    """The slices that one vLLM worker keeps, of these weights or of all. `position` is its rank in its replica."""
    stage, rank = divmod(position, parallel.tp)
    each, over = divmod(spec.transformer["num_layers"], parallel.pp)
    counts = [each + (0 < parallel.pp - 1 - one <= over) for one in range(parallel.pp)]  # the last stage gets no more
    places: set[int | str] = set(range(sum(counts[:stage]), sum(counts[: stage + 1])))
    places |= {"first"} if stage == 0 else set()
    places |= {"last", "first" if spec.tied else "last"} if stage == parallel.pp - 1 else set()
    return {
        name: _slice(spec, weight, name, rank, parallel.tp if weight.expert is None else parallel.tp // parallel.ep)
        for weight in (spec.weights if weights is None else weights)
        if weight.place in places
        and (weight.expert is None or weight.expert * parallel.ep // spec.experts == rank % parallel.ep)
        for name in weight.parts
    }


def _slice(spec: ModelSpec, weight: Weight, name: str, rank: int, ranks: int) -> Slice:
    shape = weight.parts[name]
    axis = weight.split if weight.expert is None else int("linear_fc2" in weight.name)
    if ranks == 1 or axis is None or len(shape) != 2 or re.search(r"\.in_proj_[ab]\.", name):  # some kernels want all
        return Slice(shape)
    if not isinstance(weight.place, int) or "embedding" in weight.name:
        count = math.ceil(shape[0] / _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE // ranks
        first = min(rank * count, shape[0] - 1)  # a rank that has only padding gets a row too
        return Slice(shape, 0, ((first, min(count, shape[0] - first)),))
    settings = spec.settings_of(weight.place)
    if weight.place in spec.recurrent and weight.order:  # such a tensor's sections are divided one by one, as ours are
        own = weight.order[rank * len(weight.order) // ranks : (rank + 1) * len(weight.order) // ranks]
        return Slice(shape, 0, _joined(sorted((first, count) for part, first, count in own if part == name)))
    pieces = min(ranks, settings["num_query_groups"]) if re.search(r"\.[kv]_proj\.", name) else ranks
    count = shape[axis] // pieces
    return Slice(shape, axis, ((rank * pieces // ranks * count, count),))


def _joined(spans: list[tuple[int, int]]) -> Spans:
    """The same rows, with one span for those that follow each other."""
    joined = spans[:1]
    for first, count in spans[1:]:
        joined[-1:] = (
            [(joined[-1][0], joined[-1][1] + count)] if sum(joined[-1]) == first else [joined[-1], (first, count)]
        )
    return tuple(joined)


def narrowed(bucket: Bucket, shard: WorkerShard) -> Bucket:
    """What travels of a bucket to a worker, which may be nothing."""
    return replace(bucket, tensors={name: shard[name].shape for name in bucket.tensors if name in shard})


def pack(wholes: dict[str, Tensor], shard: WorkerShard) -> Tensor | None:
    """The shard's parts of these tensors, end to end. Stacks are packed expert by expert."""
    if not (slices := {name: shard[name] for name in wholes if name in shard}):
        return None
    sizes, first = [math.prod(kept.shape) for kept in slices.values()], next(iter(slices))
    flat_EN = wholes[first].new_empty(*wholes[first].shape[: -len(slices[first].whole)], sum(sizes))
    for (name, kept), part in zip(slices.items(), flat_EN.split(sizes, -1), strict=True):
        for there, here in kept.pairs(wholes[name], part.unflatten(-1, kept.shape)):
            here.copy_(there)
    return flat_EN.view(-1)


def slice_of(name: str, shard: WorkerShard) -> Slice:
    """What the worker keeps of a tensor, or of its FP8 scales."""
    return shard.get(name) or shard[name.removesuffix(SCALES)].of_scales()


def widened(parts: Iterable[tuple[str, Tensor]], shard: WorkerShard, *, marked: bool) -> Iterator[tuple[str, Tensor]]:
    """Puts each received slice into a whole tensor.

    vLLM's loaders take whole tensors. Around the part, these hold NaN if `marked`, and are otherwise not written.
    """
    for name, part in parts:
        kept, whole = slice_of(name, shard), part
        if kept.spans:
            whole = part.new_full(kept.whole, math.nan) if marked else part.new_empty(kept.whole)
            for there, here in kept.pairs(whole, part):
                there.copy_(here)
        yield name, whole
