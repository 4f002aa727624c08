"""Which tensors travel together, and from where."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from slurm_rl.errors import RunError
from slurm_rl.models.spec import ModelSpec, Shape


@dataclass(frozen=True)
class Bucket:
    """One broadcast."""

    stage: int  # the trainer's pipeline stage that sends it
    tensors: dict[str, Shape]  # by Hugging Face name, in order

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.tensors.values()]


def plan_buckets(spec: ModelSpec, stages: int, bucket_elements: float) -> list[Bucket]:
    """A parameter is never cut, so one that exceeds `bucket_elements` has a bucket to itself."""
    buckets: list[Bucket] = []
    filled = 0
    for weight in spec.weights:
        stage, size = spec.stage_of(weight, stages), sum(map(math.prod, weight.parts.values()))
        if not buckets or buckets[-1].stage != stage or filled + size > bucket_elements:
            buckets.append(Bucket(stage, {}))
            filled = 0
        buckets[-1].tensors.update(weight.parts)
        filled += size
    return buckets


def check_offer(offered: Iterable[tuple[str, Shape]], expected: dict[str, Shape]) -> None:
    """vLLM only warns about a tensor that never comes, and goes on with the old one."""
    missing = dict(expected)
    for name, shape in offered:
        if name not in missing:
            raise RunError(f"weight sync: the trainer offers {name}, which the replica's model does not have")
        if (wanted := missing.pop(name)) != tuple(shape):
            raise RunError(f"weight sync: the trainer offers {name} as {tuple(shape)}, and the replica needs {wanted}")
    if missing:
        raise RunError(f"weight sync: the trainer never sends {', '.join(list(missing)[:8])}")
