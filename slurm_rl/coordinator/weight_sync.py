"""The coordinator's part of a weight sync: it forms the sync groups, starts both ends, and compares checksums."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from itertools import cycle, islice, pairwise
from typing import Any

from slurm_rl.config import Config
from slurm_rl.config.placement import place
from slurm_rl.coordinator.monitor import ReplicaMonitor
from slurm_rl.coordinator.pool import Replica, why_broken
from slurm_rl.coordinator.trainer_client import TrainerClient
from slurm_rl.errors import PeerLost, Transient
from slurm_rl.rundir.attempt import Attempt
from slurm_rl.rundir.trainer_commands import TrainerCommand

log = logging.getLogger(__name__)

MAX_BREAKS = 3  # within one sync, with no replica to blame


class WeightSync:
    def __init__(self, attempt: Attempt, config: Config, trainer: TrainerClient, monitor: ReplicaMonitor) -> None:
        self._attempt, self._trainer, self._monitor = attempt, trainer, monitor
        self._workers, self._timeout_s = place(config).gpus_per_replica, config.timeouts.sync_s
        self._number, self._members = 0, list[Replica]()  # of the present sync groups
        self.weight_update, self._colocated = config.rollout.weight_update, place(config).colocated

    async def run(self, version: int) -> None:
        """Gives the trainer's weights to every replica. If one is lost meanwhile, the others start over."""
        breaks = 0
        while members := self._monitor.update():
            try:
                return await self._sync(version, members)
            except _Broken as broken:
                log.warning("weight sync %d starts over: %s", version, broken)
                self._members = []
                breaks += not any(replica.lost for replica in members)
                if breaks >= MAX_BREAKS - 1 and (
                    extra := [one for one in members if one.name not in self._monitor.own]
                ):
                    for replica in extra:  # the trainer may be unable to reach their nodes
                        replica.drop(f"the weight-sync group broke while it was a member: {broken}")
                elif breaks >= MAX_BREAKS:
                    raise Transient(f"weight sync {version} failed {breaks} times: {broken}") from None

    async def _sync(self, version: int, members: list[Replica]) -> None:
        times = [time.monotonic()]
        await asyncio.gather(*(replica.wake(cache=False) for replica in members))
        times.append(time.monotonic())
        if members != self._members:
            await self._connect(version, members)
        command = TrainerCommand("sync", version)
        answers, *received = await self._together(
            command, members, lambda one: one.receive(version, self.weight_update)
        )
        times.append(time.monotonic())
        await asyncio.gather(*(replica.wake(cache=True) for replica in members))  # the trainer's weights have left
        if self._colocated:
            seconds = (later - earlier for earlier, later in pairwise([*times, time.monotonic()]))
            log.info("sync=%d wake_weights_s=%.3f transfer_s=%.3f wake_cache_s=%.3f", version, *seconds)
        # The stages answer for each position or for each worker, and with weights.whole all workers have one position.
        expected = cycle(list(stages) for stages in zip(*(stage.split() for stage in answers), strict=True))
        for replica, checksums in zip(members, received, strict=True):
            if checksums != (sent := list(islice(expected, self._workers))):
                replica.drop(f"weight sync {version}: {replica.name} has checksums {checksums}, the trainer {sent}")
                if replica.name in self._monitor.own:
                    raise Transient(replica.lost)
            if not (replica.serving or replica.lost):
                replica.serving = True
                log.info("%s serves from version %d on", replica.name, version)

    async def _connect(self, version: int, members: list[Replica]) -> None:
        self._number += 1
        receivers, offers = self._workers * len(members), self._trainer.offers
        first_ranks = {replica: 1 + index * self._workers for index, replica in enumerate(members)}
        command = TrainerCommand("connect", version, self._number, receivers)
        await self._together(
            command, members, lambda one: one.connect(offers, first_ranks[one], 1 + receivers, self._number)
        )
        self._members = members

    async def _together(
        self, command: TrainerCommand, members: list[Replica], call: Callable[[Replica], Awaitable[list[Any]]]
    ) -> list[list[Any]]:
        """The trainer's answers and each replica's, for an action in which each waits for the others.

        A sync group has a time-out of its own, so whoever outlasts that is the one who hangs.
        """

        async def of_replica(replica: Replica) -> list[Any]:
            try:
                return await asyncio.wait_for(call(replica), 1.5 * self._timeout_s)
            except (PeerLost, TimeoutError) as error:
                replica.drop(str(error) or f"{command.action} of step {command.step} outlasted timeouts.sync_s")
                return [{"broken": f"{replica.name} was lost"}]

        async def aborting(answering: Awaitable[list[Any]]) -> list[Any]:
            if (why := why_broken(answers := await answering)) and not reasons:
                reasons.append(why)
                self._attempt.abort(self._number)
            return answers

        reasons: list[str] = []
        self._monitor.syncing = True
        calls = [self._trainer.send(command, 2 * self._timeout_s), *map(of_replica, members)]
        answers = await asyncio.gather(*map(aborting, calls))
        self._monitor.syncing = False
        if reasons:
            raise _Broken(reasons[0])
        return answers


class _Broken(Exception):
    """A sync group broke, and all of its members that still answer have left it."""
