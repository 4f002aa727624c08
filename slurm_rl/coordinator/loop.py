"""The training loop: get a batch, train, sync, validate, save. Step n turns version n - 1 of the weights into n."""

import asyncio
from dataclasses import dataclass

from slurm_rl.config import Config
from slurm_rl.config.placement import place
from slurm_rl.coordinator.clock import Clock, TimeIsUp
from slurm_rl.coordinator.engines import Engines
from slurm_rl.coordinator.health import HealthCheck, kl_limit
from slurm_rl.coordinator.prefetch import Prefetcher
from slurm_rl.coordinator.saves import Saves
from slurm_rl.coordinator.step_record import StepRecorder, timed
from slurm_rl.coordinator.streaming import Streamer
from slurm_rl.coordinator.validation import Validates
from slurm_rl.coordinator.validation_schedule import ValidationSchedule
from slurm_rl.errors import RunError
from slurm_rl.loggers.reporter import Reporter
from slurm_rl.rundir.metrics import Row
from slurm_rl.rundir.run import RunDir


@dataclass
class Loop:
    config: Config
    run_dir: RunDir
    engines: Engines
    batches: Prefetcher
    validators: list[Validates]
    reporter: Reporter
    clock: Clock  # raises TimeIsUp when the job has to save and end
    tasks: asyncio.TaskGroup  # in which checkpoints are written
    gpus: int = 1
    auto_is_fp32: bool = False  # what `precision: auto` has turned out to be, on both sides

    def __post_init__(self) -> None:
        config, run, engines, clock = self.config, self.run_dir, self.engines, self.clock
        self.validation = ValidationSchedule(config, run, self.validators, engines, self.reporter, clock)
        self.saves = Saves(run, engines, self.batches, clock, self.tasks)
        self.health = HealthCheck(run.metrics.read(), kl_limit(config, auto_is_fp32=self.auto_is_fp32))
        self.record = StepRecorder(config, run, self.gpus, engines, self.reporter)

    async def run(self, start: int) -> None:
        """Trains from the checkpoint of step `start` to the end. An interruption saves what was trained."""
        try:
            await self.engines.sync(start)
            self.reporter.start_clock()
            await self.validation.at_start(start)
            for step in range(start + 1, self.run_dir.last_step(self.config) + 1):
                self.clock.check("step")
                if self.config.validation.reached([await self.step(step)]):
                    break
            self.batches.cancel()
            await self.saves.finish()
            self.clock.all_saved()
            await self.validation.after_run()
        except (TimeIsUp, RunError) as error:
            await self.saves.rescue(error, self.health.last_healthy)
            raise

    async def step(self, step: int) -> Row:
        """Makes one step, and returns its metrics."""
        batches, clock, row = self.batches, self.clock, self.record.new_row(step)
        streamer = Streamer(self.config, self.engines, batches, clock, step)
        batch = await streamer.receive(row)  # the trainer may start on finished groups meanwhile
        if place(self.config).colocated:  # a checkpoint's files are written from the trainer's only copy
            with timed(row, "checkpoint_s"):
                await self.saves.finish()

        with timed(row, "step_s"):
            clock.check("train")
            await self.record.add_batch(row, batch)
            row |= await streamer.train(batch)
            batches.mark_trained()
        clock.took("train", row["step_s"] - row["generate_s"] + row.get("overlapped_s", 0))

        with self.record.trained(row, batch):
            self.health.check(row)
            if step == self.config.steps:
                batches.cancel()
            if batches.must_drain(validating=self.validation.is_due(step)):
                with timed(row, "step_s", "generate_s"):
                    await clock.wait(batches.drain(), "running requests, before the weight sync")
            clock.check()
            with timed(row, "step_s", "sync_s"):
                if not self.config.offline or self.validation.is_due(step):
                    await self.engines.sync(step)
            clock.took("step", row["step_s"])

            if self.validation.is_due(step):
                scores, rollouts = await self.validation.validate(step)
                row |= scores
                batch.rollouts.extend(rollouts)
            if self.saves.is_due(step, row):
                with timed(row, "checkpoint_s"):
                    await self.saves.begin()
        return row
