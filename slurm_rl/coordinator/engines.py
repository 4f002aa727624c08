"""The trainer and the replicas, driven together."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

import aiohttp

from slurm_rl.config.placement import place
from slurm_rl.coordinator.packing import Sample, pack_batch
from slurm_rl.coordinator.pool import Pool, Replica
from slurm_rl.errors import RunError
from slurm_rl.program import Program
from slurm_rl.rundir.batch import write_batch
from slurm_rl.rundir.orders import Action, Order, Orders, stage_names


class Engines:
    def __init__(self, program: Program) -> None:
        self._attempt, self._config, self._placement = program.attempt, program.config, place(program.config)
        self._orders, self._stages = Orders(program.attempt), stage_names(program.config.trainer.parallel.pp)
        self._timeouts = program.config.timeouts
        self.pool = Pool([])

    async def connect(self, session: aiohttp.ClientSession) -> None:
        names = [f"generator-{index}" for index in range(self._placement.replicas)]
        ready = await asyncio.to_thread(
            self._attempt.barrier("ready").take, self._stages + names, self._timeouts.startup_s
        )
        offers = ready[: len(self._stages)]
        for name, replica in zip(names, ready[len(self._stages) :], strict=True):
            if replica["device"] != offers[0]["device"]:
                raise RunError(
                    f"the trainer runs on {offers[0]['device']} and {name} on {replica['device']}; "
                    "check the nodes' GPUs, and that the matching build of vLLM is installed"
                )
            self.pool.replicas.append(Replica(name, replica["url"], session, self._timeouts.step_s))
        workers, size = self._placement.gpus_per_replica, 1 + self._placement.generator.gpus
        joining = (one.connect(offers, 1 + index * workers, size) for index, one in enumerate(self.pool.replicas))
        await self._together("connect", 0, joining)

    async def sync(self, version: int) -> None:
        """Give the trainer's weights to every replica."""
        receiving = (replica.receive(version, self._config.rollout.weight_update) for replica in self.pool.replicas)
        sent, received = await self._together("sync", version, receiving)
        for replica, workers in zip(self.pool.replicas, received, strict=True):
            if workers != [sent] * self._placement.gpus_per_replica:
                raise RunError(f"weight sync {version}: {replica.name} has checksums {workers}, the trainer {sent}")

    async def train(self, step: int, samples: Sequence[Sample]) -> dict[str, float]:
        paths = [self._attempt.batch_path(step, rank) for rank in range(self._placement.data_parallel)]

        def write() -> None:
            shares = pack_batch(samples, self._config.batch_size, len(paths), self._config.micro_batch_tokens)
            for path, share in zip(paths, shares, strict=True):
                write_batch(path, share)

        await asyncio.to_thread(write)
        answers = await self._order("train", step, self._timeouts.step_s)
        for path in paths:  # the answer follows a collective of all ranks, so none is still reading
            path.unlink()
        return answers[-1]

    async def save(self, step: int) -> None:
        await self._order("save", step, self._timeouts.step_s)

    async def stop(self, step: int) -> None:
        await self._together("stop", step, (replica.disconnect() for replica in self.pool.replicas))

    async def _order(self, action: Action, step: int, timeout_s: float) -> list[Any]:
        self._orders.give(Order(action, step))
        return await asyncio.to_thread(self._attempt.barrier(action, step).take, self._stages, timeout_s)

    async def _together(
        self, action: Action, step: int, calls: Iterable[Awaitable[Any]]
    ) -> tuple[list[Any], list[Any]]:
        """The trainer's answers and the replicas', for an action in which each waits for the other."""
        timeout_s = self._timeouts.sync_s
        tasks = [asyncio.ensure_future(one) for one in (self._order(action, step, 2 * timeout_s), *calls)]
        await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_EXCEPTION)
        results = [task.result() for task in tasks if task.done()]
        if len(results) < len(tasks):
            names = ["the trainer", *(replica.name for replica in self.pool.replicas)]
            missing = ", ".join(name for name, task in zip(names, tasks, strict=True) if not task.done())
            raise RunError(
                f"{action!r} of step {step} timed out after timeouts.sync_s = {timeout_s:g} s; missing: {missing}"
            )
        return results[0], results[1:]
