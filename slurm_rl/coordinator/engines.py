"""The trainer and the replicas as the loop uses them: one action at a time, with the GPUs free for it."""

import asyncio
import itertools
import time
from collections.abc import Sequence

import aiohttp

from slurm_rl.config.placement import place
from slurm_rl.coordinator.images import ImageProcessor
from slurm_rl.coordinator.monitor import ReplicaMonitor
from slurm_rl.coordinator.pool import Pool, Replica
from slurm_rl.coordinator.trainer_client import TrainerClient
from slurm_rl.coordinator.weight_sync import WeightSync
from slurm_rl.errors import PeerLost, Transient
from slurm_rl.rundir.trainer_commands import Action, TrainerCommand
from slurm_rl.runtime.program import Program
from slurm_rl.types import Episode


class Engines:
    def __init__(self, program: Program, images: ImageProcessor | None = None) -> None:
        attempt, config = program.attempt, program.config
        self._attempt, self._placement, self._timeouts = attempt, place(config), config.timeouts
        self._batch_size = config.batch_size
        self._turn = asyncio.Lock()  # the trainer does one thing at a time
        self.pool, self.trainer = Pool([], images), TrainerClient(attempt, config, images)
        self.monitor = ReplicaMonitor(attempt, config, self.pool)
        self.hosted = {model: Pool([]) for model in config.hosted}
        self._of_hosted = [ReplicaMonitor(attempt, config, pool, model) for model, pool in self.hosted.items()]
        self._hosted_names = [replica.name for replica in self._placement.hosted_replicas]
        self._rests_late = config.offline and self._placement.colocated  # the trainer stays until a sync is due
        self._weights = WeightSync(attempt, config, self.trainer, self.monitor)
        self.version: int = attempt.job["step"]  # of the trainer's weights

    @property
    def extra_gpus(self) -> int:
        """The GPUs of the replicas that `slurm-rl scale` has added."""
        extra = {one.name for one in self.pool.serving}.difference(self.monitor.own)
        return len(extra) * self._placement.gpus_per_replica

    @property
    def serving(self) -> list[str]:
        return [replica.name for pool in (self.pool, *self.hosted.values()) for replica in pool.serving]

    @property
    def trainer_is_busy(self) -> bool:
        return self.trainer.command is not None

    @property
    def tokens_at_once(self) -> int:
        """The tokens that fill one micro-batch on every data-parallel rank."""
        return self.trainer.micro_batch_tokens * self._placement.data_parallel

    def doing(self) -> dict[str, str]:
        """What each program is doing, for `slurm-rl status`."""
        if not self.monitor.started:
            ready, names = set(self._attempt.barrier("ready").present()), self._own()
            return {one: "waiting for the others" if one in ready else "starting" for one in names}
        command = self.trainer.command
        doing = {
            "trainer": f"on the command to {command.action}, step {command.step}" if command else "waiting for a batch"
        }
        doing = (doing if self.trainer.stages else {}) | dict.fromkeys(self.monitor.own, "starting again")
        for one in self.pool.replicas:
            busy = f"generating {one.groups} groups" if one.groups else "waiting for requests"
            doing[one.name] = busy if one.serving else "waiting for weights"
        serving = self.serving
        return doing | {name: "serving" if name in serving else "starting again" for name in self._hosted_names}

    async def connect(self, session: aiohttp.ClientSession) -> None:
        """Waits until the trainer and the job's own replicas have started."""
        await asyncio.to_thread(self._attempt.barrier("ready").wait, self._own(), self._timeouts.startup_s)
        self.trainer.connect()
        self.monitor.start(session, self.trainer.offers[0]["device"] if self.trainer.stages else None)
        for monitor in self._of_hosted:
            monitor.start(session, None)

    def stop_watching(self) -> None:
        for monitor in self.monitor, *self._of_hosted:
            monitor.stop()

    async def tend(self) -> None:
        """Watches the pool. A new replica joins at the next sync, and if none is serving this makes that sync."""
        alone_s = 0.0
        while True:
            await asyncio.sleep(0.5)
            for monitor in self.monitor, *self._of_hosted:
                monitor.update()
            alone_s = 0 if self.pool.serving or not (self.monitor.started and self.monitor.own) else alone_s + 0.5
            if alone_s > 1 and self.pool.replicas and not self._turn.locked():
                await (self.sync if self.trainer.stages else self.serve_checkpoint)(self.version)
            elif alone_s > self._timeouts.startup_s + self._timeouts.silence_s:
                raise Transient(f"every replica is lost, and none came back in {alone_s:g} s")

    async def train(self, step: int, episodes: Sequence[Episode]) -> dict[str, float]:
        return await self.train_rest(step, list(itertools.batched(episodes, self._batch_size)))

    async def train_early(self, step: int, action: Action, updates: Sequence[Sequence[Episode]]) -> None:
        """Has the trainer work on a part of a batch. That changes no weights, so a sync or a save may follow."""
        await asyncio.to_thread(self.trainer.write_batch, action, step, updates)
        async with self._turn:
            await self.trainer.train(step, action)

    async def train_rest(
        self, step: int, updates: Sequence[Sequence[Episode]], advantage_scale: float = 1.0
    ) -> dict[str, float]:
        """Makes the step's updates, with these episodes and those that `train_early` has had."""
        await asyncio.to_thread(self.trainer.write_batch, "train", step, updates)
        async with self._turn:
            sleep_s = await self._make_room()
            metrics = await self.trainer.train(step, "train", advantage_scale)
            self.version = step
        return metrics | ({"move_s": metrics["move_s"] + sleep_s} if "move_s" in metrics else {})

    async def measure(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """The loss of the present weights on these episodes, which are not trained on."""
        await asyncio.to_thread(self.trainer.write_batch, "validate", self.version, [episodes])
        async with self._turn:
            await self._make_room()
            return await self.trainer.validate(self.version)

    async def sync(self, version: int) -> None:
        async with self._turn:
            if self._rests_late:
                await self.trainer.send(TrainerCommand("rest", version), self._timeouts.step_s)
            await self._weights.run(version)

    async def save(self, step: int) -> None:
        """Starts a save. It returns once the trainer has its snapshot, which it writes while it goes on."""
        async with self._turn:
            await self.trainer.send(TrainerCommand("save", step), self._timeouts.step_s)

    async def until_saved(self, step: int) -> None:
        await asyncio.to_thread(self._attempt.barrier("saved", step).take, ["trainer"], self._timeouts.step_s)

    async def load(self, step: int) -> None:
        """Takes trainer and replicas back to that step's checkpoint. No save may be under way."""
        async with self._turn:
            await self._make_room()
            await self.trainer.send(TrainerCommand("load", step), self._timeouts.step_s)
            self.version = step
            self._weights.weight_update = "recompute"  # later weights may have cached under this version
        await self.sync(step)

    async def serve_checkpoint(self, step: int) -> None:
        """Has the replicas of an evaluation read a step's weights themselves. No request may be running."""

        async def load(replica: Replica) -> None:
            try:
                await replica.load(step)
            except PeerLost as error:
                replica.drop(str(error))

        async with self._turn:
            self.version, self.monitor.syncing = step, True
            await asyncio.gather(*map(load, self.monitor.update()))
            self.monitor.syncing = False

    async def stop(self, step: int) -> None:
        async with self._turn:
            await self.trainer.send(TrainerCommand("stop", step), self._timeouts.sync_s)

    def _own(self) -> list[str]:
        return self.trainer.stages + self.monitor.own + self._hosted_names

    async def _make_room(self) -> float:
        """Has colocated replicas leave the GPUs, and returns the seconds that it took."""
        began = time.monotonic()
        if self._placement.colocated:
            await asyncio.gather(*(replica.sleep() for replica in self.pool.replicas))
        return time.monotonic() - began
