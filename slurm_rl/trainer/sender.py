"""The trainer's end of the weight sync. Each pipeline stage sends its own layers.

Workers at the same position in their replicas need the same shard, so a stage has a sync group for each position.
Its first ranks take these sync groups in turn. Where every worker shares its GPU with a rank, there are no sync groups:
that rank hands the shard over, and gets the other stages' layers from its peers in the pipeline.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import cache, partial
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from slurm_rl.config.schema import GeneratorParallel
from slurm_rl.trainer.packer import Flats, Packer
from slurm_rl.trainer.policy import Policy
from slurm_rl.weights import transfer
from slurm_rl.weights.handover import Handover, Meeting, Patience, Worker
from slurm_rl.weights.plan import plan_buckets
from slurm_rl.weights.shards import narrowed, shard_of
from slurm_rl.weights.shared_memory import identity
from slurm_rl.weights.store import host_store
from slurm_rl.weights.sync_group import Checksum, SyncGroup, SyncGroupBroken

log = logging.getLogger(__name__)


class Sender:
    """Sends the weights to the replicas.

    Every rank has one and makes the same calls. Without `replica`, every worker is sent the whole model. With `ipc`, it
    tries to hand the weights over before it forms sync groups.
    """

    def __init__(
        self,
        policy: Policy,
        bucket_mb: float,
        timeout_s: float,
        replica: GeneratorParallel | None = None,
        *,
        ipc: bool = False,
    ) -> None:
        self._policy, self._ranks, self._timeout_s = policy, policy.ranks, timeout_s
        self._replica, self._ipc, self._bucket_bytes = replica or GeneratorParallel(), ipc, bucket_mb * 2**20
        parallel, spec = self._ranks.parallel, policy.spec
        chunks, spread = parallel.chunks(spec.transformer["num_layers"]), min(self._replica.tp, parallel.ep)
        plan = plan_buckets(spec, parallel.pp, self._bucket_bytes / policy.dtype.itemsize, chunks, spread)
        self._all_stages = sorted(plan, key=lambda bucket: bucket.stage)  # as the workers take them
        self._plan = [bucket for bucket in plan if bucket.stage == self._ranks.stage]
        self._positions, self._size = self._replica.tp * self._replica.pp, dist.get_world_size() // parallel.pp
        self._index = dist.get_rank() % self._size
        self._in_turn = tuple(tuple(range(index, self._positions, self._size)) for index in range(self._size))
        members = self._size if ipc else min(self._positions, self._size)
        groups = [list(range(stage * self._size, stage * self._size + members)) for stage in range(parallel.pp)]
        # Ranks may finish loading far apart. It is the coordinator that gives up on one.
        self._group, _ = dist.new_subgroups_by_enumeration(groups, timedelta(days=1), "gloo")
        self._packer = cache(
            partial(Packer, policy.shards.stacker, spec, self._ranks, policy.dtype, self._plan, self._replica)
        )
        self._sizes = cache(self._bucket_sizes)
        self._sync_groups: list[SyncGroup] = []
        self._handovers: dict[int, Handover] = {}  # by the worker's index among the receivers
        self._givers: list[int] = []  # the rank on each worker's GPU, if the weights are handed over

    def offer(self, host: str) -> dict[str, Any] | None:
        """What a replica needs in order to connect."""
        self._stores = {position: host_store(host, self._timeout_s) for position in self._in_turn[self._index]}
        if not (addresses := self._of_stage(lambda: {at: address for at, (_, address) in self._stores.items()})):
            return None
        dtype = str(self._policy.dtype).removeprefix("torch.")
        offer = {"addresses": addresses, "device": self._ranks.device.type, "dtype": dtype, "ipc": self._ipc}
        return offer | {"buckets": [asdict(bucket) for bucket in self._plan]}

    def connect(
        self,
        receivers: int,
        number: int = 0,
        is_aborted: Callable[[], bool] = lambda: False,
        abort: Callable[[], None] = lambda: None,
    ) -> None:
        """Forms the handovers or the sync groups. If one breaks here or in `send`, `abort` releases the members of the
        others, and the stage's first rank raises SyncGroupBroken."""
        self.close()
        self._abort, size = abort, 1 + receivers // self._positions
        if self._ipc and self._pair(receivers, number, Patience(self._timeout_s, is_aborted)):
            return

        def sync_groups() -> dict[int, Any]:
            for store, _ in self._stores.values():
                self._sync_groups.append(
                    SyncGroup(store, 0, size, self._ranks.device, self._timeout_s, number, is_aborted)
                )
            return {}

        self._of_stage(sync_groups)

    def send(self) -> str | None:
        """Sends the weights. The stage's first rank gets the checksums, with spaces between: one for each position,
        or for each worker if the weights are handed over."""
        return " ".join(self._of_stage(self._hand_over if self._givers else self._broadcast)) or None

    def close(self) -> None:
        for sync_group in self._sync_groups:
            sync_group.close()
        for handover in self._handovers.values():
            handover.close()
        self._sync_groups, self._handovers, self._givers = [], {}, []

    def _broadcast(self) -> dict[int, str]:
        rounds = iter(self._packer(self._in_turn))
        try:
            return dict(zip(self._stores, transfer.send_each(self._sync_groups, rounds), strict=True))
        finally:
            deque(rounds, maxlen=0)  # every rank gathers to the end, whatever became of its sync groups

    def _pair(self, receivers: int, number: int, patience: Patience) -> bool:
        """Gives each worker a handover from a rank on its GPU, if that works for all of them."""
        meeting = Meeting(self._stores[0][0], number, patience) if dist.get_rank() == 0 else None
        workers: list[Worker] = self._of_all(lambda: meeting and meeting.workers(receivers))[0]
        devices: list[str] = self._of_all(lambda: identity(self._ranks.device))
        turns = {one: cycle(rank for rank, own in enumerate(devices) if own == one) for one in set(devices)}
        givers = [next(turns[one.device]) for one in workers if one.device in turns]

        def pair() -> str | None:
            if len(givers) < receivers:
                return "some worker has no trainer rank on its GPU"
            for index in (at for at, rank in enumerate(givers) if rank == dist.get_rank()):
                try:
                    name = workers[index].socket
                    self._handovers[index] = Handover.offer(name, self._bucket_bytes, self._ranks.device, patience)
                except OSError as error:
                    return f"rank {dist.get_rank()} cannot share memory with the worker on its GPU: {error}"
            return None

        if why_not := next(filter(None, self._of_all(pair)), None):
            self.close()
        else:
            self._givers = givers
        if meeting:
            meeting.decide(hands_over=not why_not)
            if why_not:
                log.warning("the weights are broadcast, which is slower within a GPU, because %s", why_not)
            else:
                log.info("the weights are handed over in shared memory, to %d workers", receivers)
        return not why_not

    def _hand_over(self) -> dict[int, str]:
        """Each rank packs its stage's layers for the workers beside itself and beside its peers in the pipeline."""
        ranks, peers = self._ranks, [set[int]() for _ in range(self._size)]
        for index, rank in enumerate(self._givers):
            peers[rank % self._size].add(index)
        served = tuple(tuple(sorted({index % self._positions for index in own})) for own in peers)
        positions, rounds, broken = served[self._index], iter(self._packer(served)), None
        checksums = {position: Checksum() for position in positions}
        for number, bucket in enumerate(self._all_stages if positions else ()):
            own, dtype = bucket.stage == ranks.stage, torch.float32 if bucket.fp32 else self._policy.dtype
            flats = next(rounds) if own else self._room(positions, number, dtype)
            for position, flat_N in zip(positions, flats, strict=True):
                if flat_N is None:
                    continue
                if own:
                    checksums[position].add(flat_N)
                if ranks.parallel.pp > 1:
                    group = parallel_state.get_pipeline_model_parallel_group()
                    dist.broadcast(flat_N, group=group, group_src=bucket.stage)
                try:
                    for index, handover in () if broken else self._handovers.items():
                        if index % self._positions == position:
                            handover.give(flat_N)
                except SyncGroupBroken as error:  # the other ranks still need this one
                    broken = error
                    self._abort()
        deque(rounds, maxlen=0)
        if broken:
            raise broken
        digests = {position: checksum.digest() for position, checksum in checksums.items()}
        return {index: digests[index % self._positions] for index in peers[self._index]}

    def _room(self, positions: Sequence[int], number: int, dtype: torch.dtype) -> Flats:
        """For another stage's bucket."""
        sizes = (self._sizes(position)[number] for position in positions)
        return [torch.empty(size, dtype=dtype, device=self._ranks.device) if size else None for size in sizes]

    def _bucket_sizes(self, position: int) -> list[int]:
        shard = shard_of(self._policy.spec, self._replica, position)
        return [sum(narrowed(bucket, shard).sizes) for bucket in self._all_stages]

    def _of_all(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `action`, on every rank. If it broke on one, all raise."""
        found: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(found, self._caught(action), group=self._ranks.control)
        return _unless_broken(found)

    def _of_stage(self, action: Callable[[], dict[int, Any]]) -> list[Any]:
        """Gathers the results of `action` on the stage's first rank, in the order of their keys."""
        own, found = self._caught(action), list[Any]()
        if self._group is not None:
            found = [None] * self._group.size() if self._ranks.leads_stage else []
            dist.gather_object(own, found or None, group=self._group, group_dst=0)
        return [value for _, value in sorted(item for one in _unless_broken(found) for item in one.items())]

    def _caught(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except SyncGroupBroken as error:
            self._abort()
            return SyncGroupBroken(str(error))


def _unless_broken(results: list[Any]) -> list[Any]:
    if error := next((one for one in results if isinstance(one, SyncGroupBroken)), None):
        raise error
    return results
