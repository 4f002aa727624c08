"""The two ends of a sync. Each holds two buckets at a time: one in flight, and one being filled or loaded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from slurm_rl.weights.plan import Bucket
from slurm_rl.weights.sync_group import Checksum, SyncGroup


class Source(Protocol):
    """Where a worker's buckets come from: a sync group, or a handover."""

    def broadcast(self, flat_N: Tensor) -> Any:
        """Starts to fill the tensor, and returns what to wait for."""

    def wait(self, work: Any) -> None: ...

    def close(self) -> None: ...


def send(sync_group: SyncGroup, buckets: Iterable[Tensor]) -> str:
    """Broadcasts the buckets, and returns their checksum."""
    return send_each([sync_group], ([flat_N] for flat_N in buckets))[0]


def send_each(sync_groups: list[SyncGroup], rounds: Iterable[Sequence[Tensor | None]]) -> list[str]:
    """Broadcasts on all sync groups at once. A round has a bucket, or None, for each sync group."""
    checksums, in_flight = [Checksum() for _ in sync_groups], dict[SyncGroup, torch.distributed.Work]()
    for buckets in rounds:
        for sync_group, checksum, flat_N in zip(sync_groups, checksums, buckets, strict=True):
            if flat_N is not None:
                checksum.add(flat_N)
                if sync_group in in_flight:
                    sync_group.wait(in_flight[sync_group])
                in_flight[sync_group] = sync_group.broadcast(flat_N)
    for sync_group, work in in_flight.items():
        sync_group.wait(work)
    return [checksum.digest() for checksum in checksums]


def receive(
    sources: Sequence[Source], plan: list[Bucket], allocate: Callable[[int], Tensor], checksums: list[Checksum]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the buckets' `stacks` by name. `sources` and `checksums` have one entry for each trainer stage."""

    def start(bucket: Bucket) -> tuple[Tensor, Any]:
        flat_N = allocate(sum(bucket.sizes))  # never reused: vLLM holds a tensor until its layer is complete
        flat_N = flat_N.float() if bucket.fp32 else flat_N
        return flat_N, sources[bucket.stage].broadcast(flat_N)

    coming = start(plan[0])
    for index, bucket in enumerate(plan):
        flat_N, work = coming
        sources[bucket.stage].wait(work)
        if index + 1 < len(plan):
            coming = start(plan[index + 1])
        checksums[bucket.stage].add(flat_N)
        sizes = bucket.sizes[: len(bucket.stacks)]
        for (name, shape), piece in zip(
            bucket.stacks.items(), flat_N.view(-1, sum(sizes)).split(sizes, 1), strict=True
        ):
            yield name, piece.view(shape)
