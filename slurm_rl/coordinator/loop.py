"""The RL loop. Step n trains the weights of version n - 1 into version n."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

from slurm_rl.algorithms.advantages import group_advantages
from slurm_rl.config import Config
from slurm_rl.coordinator.engines import Engines
from slurm_rl.coordinator.episodes import Group, Player
from slurm_rl.coordinator.packing import Sample
from slurm_rl.data.prompts import Prompts
from slurm_rl.data.sampler import draw
from slurm_rl.reporting.reporter import Reporter
from slurm_rl.rundir.checkpoints import Checkpoints, Progress
from slurm_rl.rundir.metrics import Row


@dataclass(frozen=True)
class Loop:
    config: Config
    gpus: int
    engines: Engines
    player: Player
    train_prompts: Prompts
    validation_prompts: Prompts | None
    checkpoints: Checkpoints
    reporter: Reporter

    async def run(self, start: Progress) -> None:
        config, rollout = self.config, self.config.rollout

        def drawn_by(step: int) -> int:
            return start.prompts_drawn + (step - start.step) * rollout.prompts_per_step

        await self.engines.sync(start.step)
        if start.step == 0 and self.validation_prompts:
            self.reporter.report({"step": 0, "val_reward": await self.validate(self.validation_prompts)})

        batches: deque[asyncio.Task[list[Group]]] = deque()  # of this step, and of up to max_age steps after it
        for step in range(start.step + 1, config.steps + 1):
            row: Row = {"step": step}
            with _timed(row, "step_s"):
                for ahead in range(step + len(batches), min(step + rollout.max_age, config.steps) + 1):
                    batches.append(asyncio.create_task(self.generate(drawn_by(ahead - 1))))
                with _timed(row, "generate_s"):
                    groups = await batches.popleft()
                samples = self.with_advantages(groups)
                row |= _describe(samples, step)
                assert row["policy_age"] <= rollout.max_age
                row |= await self.engines.train(step, samples)
                with _timed(row, "generate_s"):
                    await asyncio.gather(*batches)  # no request may span a change of weights
                with _timed(row, "sync_s"):
                    await self.engines.sync(step)
            row["tokens_per_s_per_gpu"] = row["tokens"] / row["step_s"] / self.gpus

            if self.validation_prompts and self.is_due(step, config.validation.every):
                with _timed(row, "validate_s"):
                    row["val_reward"] = await self.validate(self.validation_prompts)
            if saving := self.is_due(step, config.checkpoint.every):
                with _timed(row, "checkpoint_s"):
                    self.checkpoints.begin(step)
                    await self.engines.save(step)
            self.reporter.report(row)
            if saving:  # only now, so that no checkpoint lacks its row
                self.checkpoints.publish(Progress(step, drawn_by(step)), config.checkpoint.keep)
        await self.engines.stop(config.steps)

    async def generate(self, position: int) -> list[Group]:
        rollout, prompts = self.config.rollout, self.train_prompts
        seed = self.config.seed if self.config.data.shuffle else None
        return await asyncio.gather(
            *(
                self.player.group(*prompts[index], rollout.samples_per_prompt, rollout.temperature, f"train/{number}")
                for number, index in enumerate(draw(position, rollout.prompts_per_step, len(prompts), seed), position)
            )
        )

    def with_advantages(self, groups: list[Group]) -> list[Sample]:
        return [
            sample
            for group in groups
            for sample in zip(
                group, group_advantages([one.reward for one in group], self.config.algorithm), strict=True
            )
        ]

    async def validate(self, prompts: Prompts) -> float:
        settings = self.config.validation
        temperature = self.config.rollout.temperature if settings.temperature is None else settings.temperature
        groups = await asyncio.gather(
            *(
                self.player.group(*prompts[index], settings.samples_per_prompt, temperature, f"validation/{index}")
                for index in range(len(prompts))[: settings.max_prompts]
            )
        )
        return fmean(episode.reward for group in groups for episode in group)

    def is_due(self, step: int, every: int | None) -> bool:
        return every is not None and (step % every == 0 or step == self.config.steps)


def _describe(samples: list[Sample], step: int) -> Row:
    episodes = [episode for episode, _ in samples]
    return {
        "reward": fmean(episode.reward for episode in episodes),
        "tokens": sum(len(episode.prompt) + len(episode.reply) for episode in episodes),
        "response_length": fmean(len(episode.reply) for episode in episodes),
        "truncated_fraction": fmean(episode.truncated for episode in episodes),
        "ungraded": sum(not episode.graded for episode in episodes),
        "max_abs_advantage": max(abs(advantage) for _, advantage in samples),
        "policy_age": step - 1 - min(episode.version for episode in episodes),
    }


@contextmanager
def _timed(row: Row, key: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    row[key] = row.get(key, 0.0) + time.monotonic() - began
