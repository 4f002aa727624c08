"""The trainer, as the coordinator sees it through the run directory."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from slurm_rl.config import Config
from slurm_rl.config.placement import place
from slurm_rl.coordinator.images import ImageProcessor
from slurm_rl.coordinator.packing import for_router, pack_updates
from slurm_rl.rundir.attempt import Attempt
from slurm_rl.rundir.batch import write_batch
from slurm_rl.rundir.trainer_commands import Action, CommandChannel, TrainerCommand, stage_names
from slurm_rl.types import Episode


class TrainerClient:
    def __init__(self, attempt: Attempt, config: Config, images: ImageProcessor | None = None) -> None:
        self._images = images
        self._attempt, self._config, self._channel = attempt, config, CommandChannel(attempt)
        self._ranks, self._longest_train_s = range(place(config).data_parallel), 0.0
        self._parts, self._spent_s = 0, 0.0  # of the present step's batch: what the trainer has had, and its time
        self.micro_batch_tokens = config.micro_batch_tokens  # until the trainer has chosen
        self._filing = ThreadPoolExecutor(16)  # a file takes mostly waiting, and each data-parallel rank has one
        self.stages = [] if config.evaluation else stage_names(config.trainer.parallel.pp)
        self.offers: list[Any] = []  # what each stage tells the replicas, once it is ready
        self.command: TrainerCommand | None = None  # that it has not answered

    def connect(self) -> None:
        """Reads what the stages announced when they were ready."""
        self.offers = self._attempt.barrier("ready").take(self.stages, 0)
        if self.offers:
            self.micro_batch_tokens = self.offers[0]["micro_batch_tokens"]

    @property
    def has_own_gpus(self) -> bool:
        return all(offer.get("own_gpu") for offer in self.offers)

    async def send(self, command: TrainerCommand, timeout_s: float) -> list[Any]:
        """Has the trainer carry out a command, and returns each stage's answer."""
        self.command = command
        self._channel.send(command)
        barrier = self._attempt.barrier(command.action, command.step)
        answers = await asyncio.to_thread(barrier.take, self.stages, timeout_s)
        self.command = None
        return answers

    def write_batch(self, action: Action, step: int, updates: Sequence[Sequence[Episode]]) -> None:
        """Packs each update's episodes into one file for each data-parallel rank."""
        config, paths = self._config, self._paths(action, step)
        routed = [for_router(episodes, replay=config.trainer.router.replay) for episodes in updates]
        sizes = len(paths), self.micro_batch_tokens
        kinds = {"penalised": config.algorithm.trains_every_sample, "paired": config.sequences_together > 1}
        coming = self._images.submit_all(itertools.chain(*updates)) if self._images else {}
        pixels = {image: future.result() for image, future in coming.items()}
        list(self._filing.map(write_batch, paths, pack_updates(routed, *sizes, **kinds, pixels=pixels)))

    async def validate(self, step: int) -> dict[str, float]:
        """Has the trainer measure its loss on the files of `write_batch`."""
        *_, metrics = await self.send(TrainerCommand("validate", step), self._config.timeouts.step_s)
        paths = self._paths("validate", step)
        await asyncio.to_thread(list, self._filing.map(Path.unlink, paths))  # the next source has the same names
        return metrics

    async def train(self, step: int, action: Action, advantage_scale: float = 1.0) -> dict[str, float]:
        """Has the trainer work on the files of `write_batch`. The action `train` ends the step, and has its metrics."""
        timeouts, began = self._config.timeouts, time.monotonic()
        timeout_s = timeouts.step_s
        if self._longest_train_s:  # ranks that hang in a collective look alive, and cost money by the minute
            timeout_s = min(timeout_s, 10 * self._longest_train_s + 2 * timeouts.silence_s)
        command = TrainerCommand(action, step, part=self._parts, advantage_scale=advantage_scale)
        *_, metrics = await self.send(command, timeout_s)
        self.micro_batch_tokens = metrics["micro_batch_tokens"]  # it may have stepped down
        for path in self._paths(action, step):  # the answer follows a collective of all ranks, so none is still reading
            self._filing.submit(path.unlink)
        self._parts, self._spent_s = self._parts + 1, self._spent_s + time.monotonic() - began
        if action == "train":
            self._longest_train_s, self._parts, self._spent_s = max(self._longest_train_s, self._spent_s), 0, 0.0
        return metrics

    def _paths(self, action: Action, step: int) -> list[Path]:
        return [self._attempt.batch_path(action, step, rank, self._parts) for rank in self._ranks]
