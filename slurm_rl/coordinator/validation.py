"""The held-out prompts' reward, before any shaping. Every validation uses the same seeds."""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

from slurm_rl.algorithms.rewards import pass_at
from slurm_rl.config.schema import Validation
from slurm_rl.coordinator.episodes import RolloutRunner
from slurm_rl.coordinator.images import ImageProcessor
from slurm_rl.coordinator.summary import check_rewards, lowest, reward_figures, scored, show
from slurm_rl.data.prompts import Prompts
from slurm_rl.data.tasks import Task
from slurm_rl.rundir.metrics import SETUP, Row
from slurm_rl.runtime.concurrency import together
from slurm_rl.types import Group, Rollout

GROUPS_WITH_IMAGES = 512  # at a time, since their pixels take far more memory than their files

Sampled = list[tuple[Task, list[int], Group]]  # each task with its prompt and its episodes


class Validates(Protocol):
    async def validate(self) -> tuple[Row, list[Rollout]]:
        """The validation's metrics, and some of its episodes."""


@dataclass(frozen=True)
class Validator:
    runner: RolloutRunner
    sources: list[Prompts]
    settings: Validation
    rollout_temperature: float
    own: Mapping[str, Validation] = field(default_factory=dict)  # of the sources that are sampled otherwise
    images: ImageProcessor | None = None

    async def sample(self) -> Sampled:
        """Generates and scores the replies to all validation prompts."""
        drawn = []
        for prompts in self.sources:
            limit = self.settings_of(prompts[0][0].source).max_prompts
            drawn += [prompts[at] for at in range(len(prompts))[:limit]]
        room = asyncio.Semaphore(GROUPS_WITH_IMAGES if self.images else len(drawn))

        async def play(number: int, task: Task, prompt: list[int]) -> Group:
            temperature, samples, others = self._sampling(self.settings_of(task.source))
            async with room:
                group = await self.runner.group(task, prompt, samples, temperature, f"validation/{number}", **others)
            if self.images:
                self.images.forget(group)
            return group

        groups = await together(play(number, *one) for number, one in enumerate(drawn))
        check_rewards([episode for group in groups for episode in group], "a validation")
        return [(*task, group) for task, group in zip(drawn, groups, strict=True)]

    def settings_of(self, source: str) -> Validation:
        return self.own.get(source, self.settings)

    async def validate(self) -> tuple[Row, list[Rollout]]:
        sampled = await self.sample()
        episodes = [episode for *_, group in sampled for episode in group]
        by_source, by_column = defaultdict(list), defaultdict(list)
        for task, _, group in sampled:
            by_source[task.source].append(group)
            if (origin := task.columns.get("data_source")) is not None:
                by_column[task.source, str(origin)].append(group)
        several = len(by_source) > 1
        parts = [(source, source, part) for source, part in by_source.items() if several]
        parts += [(source, f"{source}/{name}" if several else name, part) for (source, name), part in by_column.items()]

        floor = lowest(episode.reward for episode in scored(episodes))
        overall = self.settings if several else self.settings_of(sampled[0][0].source)
        row = _scores([group for *_, group in sampled], floor, sorted({*overall.pass_at, *self.settings.pass_at}))
        for source, name, part in parts:
            row |= {f"{key}/{name}": one for key, one in _scores(part, floor, self.settings_of(source).pass_at).items()}
        figures = reward_figures(episodes, count_failed=True)
        row |= {f"val_{key}": value for key, value in figures.items() if value or "/" in key}
        how = *self._sampling(self.settings), [(prompt, task.answer_text, *task.images) for task, prompt, _ in sampled]
        row[SETUP] = zlib.crc32(repr((*how, *map(self._sampling, self.own.values()))).encode())
        shown = (([one for group in part for one in group], len(part[0])) for part in by_source.values())
        return row, [one for part, size in shown for one in show("validation", part, size, self.settings.rollouts)]

    def _sampling(self, settings: Validation) -> tuple[float, int, dict[str, Any]]:
        temperature = self.rollout_temperature if settings.temperature is None else settings.temperature
        others = settings.model_dump(include={"max_new_tokens", "top_p", "top_k"}, exclude_none=True)
        return temperature, settings.samples_per_prompt, others


def rewards_of(groups: list[Group], floor: float) -> list[list[float]]:
    """Each group's rewards. A reply whose reward failed counts as `floor`."""
    return [[floor if one.failure else one.reward for one in group] for group in groups]


def passes(groups: list[Group], k: int) -> list[float]:
    """Each prompt's pass@k."""
    return [pass_at(k, len(group), sum(one.passed for one in group)) for group in groups]


def _scores(groups: list[Group], floor: float, ks: list[int]) -> Row:
    rewards, sizes = rewards_of(groups, floor), set(map(len, groups))
    row = {"val_reward": (mean := fmean(map(fmean, rewards)))}
    row |= {f"val_mean@{size}": mean for size in sizes if size > 1 and len(sizes) == 1}
    return row | {f"val_pass@{k}": fmean(passes(groups, k)) for k in ks}
