"""What is recorded of each step: its batch if that is asked for, its times, and its rates."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from slurm_rl.config import Config
from slurm_rl.config.placement import place
from slurm_rl.coordinator.batches import Batch
from slurm_rl.coordinator.engines import Engines
from slurm_rl.coordinator.stored import write_batches
from slurm_rl.loggers.reporter import Reporter
from slurm_rl.rundir.metrics import Row
from slurm_rl.rundir.run import RunDir


class StepRecorder:
    def __init__(self, config: Config, run: RunDir, gpus: int, engines: Engines, reporter: Reporter) -> None:
        self._config, self._run, self._gpus, self._engines, self._reporter = config, run, gpus, engines, reporter
        self._reward_changes = run.reward_history.changes()

    def new_row(self, step: int) -> Row:
        return {"step": step} | ({"reward_code_changed": 1} if step in self._reward_changes else {})

    async def add_batch(self, row: Row, batch: Batch) -> None:
        step = int(row["step"])
        row |= batch.metrics | ({} if self._config.offline else {"policy_age": step - 1 - batch.version})
        assert row.get("policy_age", 0) <= self._config.rollout.max_age
        if self._config.generator.draft:
            row |= await self._engines.pool.draft_metrics()
        if self._config.rollout.save_batches:
            await asyncio.to_thread(write_batches, self._run.batch_path(step), [batch])

    @contextmanager
    def trained(self, row: Row, batch: Batch) -> Iterator[None]:
        """Reports the step at the end of the block, however that ends: no checkpoint may lack its row."""
        pool = self._engines.pool
        row |= {"trained_at": time.time(), "groups_in_flight": sum(replica.groups for replica in pool.replicas)}
        try:
            yield
        finally:
            row |= self._rates(row) | {"replicas": len(pool.serving)}
            self._run.pass_rates.append(int(row["step"]), batch.pass_rates)
            self._reporter.report(row, batch.rollouts)

    def _rates(self, row: Row) -> Row:
        config, placement, extra = self._config, place(self._config), self._engines.extra_gpus
        gpu_s = {"tokens": row["step_s"] * (self._gpus + extra)}
        if not (config.rollout.max_age or config.rollout.replay or config.offline):  # or generate_s is only a wait
            gpu_s["generate_tokens"] = row["generate_s"] * (placement.generator.gpus + extra)
        if (
            config.algorithm.needs_reference
            or config.trainer.ppo_epochs > 1
            or config.batch_size < config.episodes_per_step
        ):
            gpu_s["logprob_tokens"] = row["logprob_s"] * placement.trainer.gpus
        return {f"{key}_per_s_per_gpu": row["tokens"] / seconds for key, seconds in gpu_s.items()}


@contextmanager
def timed(row: Row, *keys: str) -> Iterator[None]:
    """Adds the block's seconds to each of these metrics."""
    began = time.monotonic()
    try:
        yield
    finally:
        seconds = time.monotonic() - began
        row |= {key: row.get(key, 0.0) + seconds for key in keys}
