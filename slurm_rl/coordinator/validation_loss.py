"""Validation without a reward: the loss on held-out examples, or the distance from a teacher on held-out prompts."""

import asyncio
import zlib
from dataclasses import dataclass
from statistics import fmean

from slurm_rl.config import Config
from slurm_rl.coordinator.engines import Engines
from slurm_rl.coordinator.summary import show, without_rewards
from slurm_rl.coordinator.teachers import Teachers, sampled_kl
from slurm_rl.coordinator.validation import Validator
from slurm_rl.data.prompts import Examples
from slurm_rl.rundir.metrics import SETUP, Row
from slurm_rl.runtime.concurrency import together
from slurm_rl.types import Episode, Rollout

_OF_THE_LOSS = "loss", "accuracy", "chosen_reward", "rejected_reward"


class LossValidator:
    def __init__(self, config: Config, engines: Engines, sources: list[Examples]) -> None:
        self._config, self._engines, self._sources = config, engines, sources
        self._episodes: dict[str, list[Episode]] = {}

    async def validate(self) -> tuple[Row, list[Rollout]]:
        by_source = self._episodes = self._episodes or await asyncio.to_thread(self._read)
        found = {source: await self._engines.measure(episodes) for source, episodes in by_source.items()}
        by_token = self._config.algorithm.reduction == "token"
        sizes = [sum(one.length if by_token else 1 for one in episodes) for episodes in by_source.values()]
        row: Row = {SETUP: zlib.crc32(repr(by_source).encode())}
        for name in (name for name in next(iter(found.values())) if name in _OF_THE_LOSS or name.startswith("loss/")):
            row[f"val_{name}"] = fmean([metrics[name] for metrics in found.values()], sizes)
            row |= {f"val_{name}/{source}": metrics[name] for source, metrics in found.items() if len(found) > 1}
        return row, []

    def _read(self) -> dict[str, list[Episode]]:
        limits = (self._config.validation_of(rows.source).max_prompts for rows in self._sources)
        pairs = zip(self._sources, limits, strict=True)
        return {rows.source: [rows[at] for at in range(len(rows))[:limit]] for rows, limit in pairs}


@dataclass(frozen=True)
class TeacherValidator:
    sampler: Validator  # of the sources without a reward
    teachers: Teachers

    async def validate(self) -> tuple[Row, list[Rollout]]:
        sampled = await self.sampler.sample()
        episodes = [
            one for group in await together(self.teachers.score(group) for *_, group in sampled) for one in group
        ]
        row = {"val_loss": sampled_kl(episodes), SETUP: zlib.crc32(repr([prompt for _, prompt, _ in sampled]).encode())}
        return row, without_rewards(show("validation", episodes, 1, self.sampler.settings.rollouts))
