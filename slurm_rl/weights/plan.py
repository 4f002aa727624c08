"""Which tensors travel together, and from where."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from slurm_rl.errors import RunError
from slurm_rl.models.spec import ModelSpec, Shape, Weight


@dataclass(frozen=True)
class Bucket:
    """One broadcast: dense tensors, or experts of one layer."""

    stage: int  # the trainer's pipeline stage that sends it
    tensors: dict[str, Shape]  # by Hugging Face name, in order
    fp32: bool = False  # otherwise it has the trainer's precision
    per_expert: int = 0  # how many of the tensors each expert has

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.tensors.values()]

    @cached_property
    def stacks(self) -> dict[str, Shape]:
        """The same as it is unpacked: a tensor of all its experts is one stack, under the first expert's name."""
        if not self.per_expert:
            return self.tensors
        count = len(self.tensors) // self.per_expert
        return {name: (count, *shape) for name, shape in islice(self.tensors.items(), self.per_expert)}


def plan_buckets(
    spec: ModelSpec, stages: int, bucket_elements: float, chunks: Sequence[int] = (), spread: int = 1
) -> list[Bucket]:
    """Divides the model's tensors into broadcasts.

    A parameter or an expert is never cut, so one that exceeds `bucket_elements` has a bucket to itself. Buckets of
    experts are `spread` times as large, where no process holds more than that part of one.
    """
    layers = defaultdict[int | str, dict[int, list[Weight]]](dict)
    for weight in spec.weights:
        if weight.expert is not None:
            layers[weight.place].setdefault(weight.expert, []).append(weight)
    buckets: list[Bucket] = []
    dense, filled = None, 0
    for weight in spec.weights:
        if weight.expert is None:
            stage, size = spec.stage_of(weight, stages, chunks), math.prod(weight.shape)
            if not dense or (dense.stage, dense.fp32) != (stage, weight.fp32) or filled + size > bucket_elements:
                buckets.append(dense := Bucket(stage, {}, weight.fp32))
                filled = 0
            dense.tensors.update(weight.parts)
            filled += size
        elif experts := layers.pop(weight.place, None):
            stage = spec.stage_of(weight, stages, chunks)
            buckets += _of_experts(stage, list(experts.values()), spread * bucket_elements)
    return buckets


def _of_experts(stage: int, experts: list[list[Weight]], elements: float) -> Iterator[Bucket]:
    """A layer's buckets. They take the experts in turn, so that each has some of every expert-parallel rank's."""
    shapes = [shape for weight in experts[0] for shape in weight.parts.values()]
    count = math.ceil(len(experts) / max(elements // sum(map(math.prod, shapes)), 1))
    for first in range(count):
        tensors = {name: shape for one in experts[first::count] for own in one for name, shape in own.parts.items()}
        yield Bucket(stage, tensors, per_expert=len(shapes))


def check_offer(offered: Iterable[tuple[str, Shape]], expected: dict[str, Shape]) -> None:
    """Raises unless the trainer offers just the tensors that the replica needs.

    vLLM only warns about a tensor that never comes, and goes on with the old one.
    """
    missing = dict(expected)
    for name, shape in offered:
        if name not in missing:
            raise RunError(f"weight sync: the trainer offers {name}, which the replica's model does not have")
        if (wanted := missing.pop(name)) != tuple(shape):
            raise RunError(f"weight sync: the trainer offers {name} as {tuple(shape)}, and the replica needs {wanted}")
    if missing:
        raise RunError(f"weight sync: the trainer never sends {', '.join(list(missing)[:8])}")
