"""From the stream of data to each step's samples, with their advantages."""

import asyncio
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import Any, Protocol

from slurm_rl.algorithms.advantages import advantages_by, all_equal, batch_std, shipped_advantage, unscaled_advantages
from slurm_rl.algorithms.rewards import shape_reward
from slurm_rl.config import Config
from slurm_rl.config.algorithm import DynamicSampling
from slurm_rl.coordinator.arrivals import Arrivals
from slurm_rl.coordinator.episodes import RolloutRunner
from slurm_rl.coordinator.images import ImageProcessor
from slurm_rl.coordinator.skipping import Skipper, pass_rate
from slurm_rl.coordinator.summary import FailureWatch, check_rewards, reward_figures, scored, show, without_rewards
from slurm_rl.coordinator.teachers import Teachers
from slurm_rl.data.stream import Stream
from slurm_rl.data.tasks import Task
from slurm_rl.errors import RunError
from slurm_rl.rewards.code import describe
from slurm_rl.rundir.metrics import Row
from slurm_rl.rundir.pass_rates import PassRate
from slurm_rl.runtime.concurrency import together
from slurm_rl.types import Episode, Group, Rollout


@dataclasses.dataclass(frozen=True)
class Batch:
    """The episodes of one step, with their advantages."""

    episodes: list[Episode]
    version: int  # of the oldest weights that had a part in it
    prompts_drawn: int  # by this batch and all before it; a run that continues after it starts there
    metrics: Row
    rollouts: list[Rollout] = dataclasses.field(default_factory=list)  # a few, for people to read
    pass_rates: list[PassRate] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Draw:
    """What a batch has taken from the data so far."""

    arrivals: Arrivals | None = None
    end: int = 0  # the position after its last prompt
    skipped: int = 0
    pass_rates: list[PassRate] = dataclasses.field(default_factory=list)


class BatchSource(Protocol):
    """Where the loop gets its batches."""

    async def next(self) -> Batch:
        """The batch of the next step. Several calls may be under way."""


class DataSource:
    """Reads demonstrations or pairs."""

    def __init__(self, config: Config, rows: Stream, rows_drawn: int, images: ImageProcessor | None = None) -> None:
        self._images = images
        self._size, self._rows, self._drawn, self._turn = config.batch_size, rows, rows_drawn, asyncio.Lock()

    async def next(self) -> Batch:
        async with self._turn:
            places, self._drawn = range(self._drawn, self._drawn + self._size), self._drawn + self._size
            episodes = await asyncio.to_thread(lambda: [self._rows[at] for at in places])
        if self._images:  # while the step before is trained
            self._images.submit_all(episodes)
        tokens = sum(sample.tokens for episode in episodes for sample in episode.samples)
        return Batch(
            episodes, 0, places.stop, {"tokens": tokens, "trained_tokens": sum(one.length for one in episodes)}
        )


class RolloutSource:
    """Samples a group of episodes for each prompt, and scores them."""

    def __init__(
        self,
        config: Config,
        runner: RolloutRunner,
        prompts: Stream,
        prompts_drawn: int,
        advantage: Callable[..., Any] | None = None,
        pass_rates: Iterable[PassRate] = (),
        teachers: Teachers | None = None,
    ) -> None:
        self._skipper = Skipper(config, pass_rates)
        self._advantage, self._teachers = advantage or shipped_advantage(config.algorithm), teachers
        envs = {name: source.env or config.env for name, source in config.data.named().items() if source.train}
        self._weights = {
            name: {f"rewards/{one.title}": one.weight for one in env.rewards} for name, env in envs.items()
        }
        self._rewarded = any(env.name != "none" for env in envs.values())
        self._rollout, self._algorithm, self._shown = config.rollout, config.algorithm, config.logging.rollouts
        self._runner, self._prompts, self._drawn = runner, prompts, prompts_drawn
        self._mixed = sum(bool(source.train) for source in config.data.named().values()) > 1
        self._skips = config.data.skip_solved or config.data.skip_hopeless
        self._turn, self._failures = asyncio.Lock(), FailureWatch()

    async def next(self, arrivals: Arrivals | None = None) -> Batch:
        """Calls take their prompts in the order in which they were started. `arrivals` gets each group as it ends."""
        draw = _Draw(arrivals)
        if dynamic := self._algorithm.dynamic_sampling:
            async with self._turn:  # how many prompts a batch takes is known only when it is complete
                played, kept, rounds = await self._until_full(dynamic, draw)
            metrics = {"sampling_rounds": rounds, "kept_reward": fmean(map(self._reward, scored(_episodes(kept))))}
        else:
            played = kept = await self._play(self._rollout.prompts_per_step, draw)
            metrics = {}
        episodes = self._with_advantages(kept)
        if arrivals and self._algorithm.scales_by_batch:
            arrivals.advantage_scale = 1 / batch_std(list(map(self._reward, scored(episodes))), self._algorithm)
        version = min(episode.version for episode in episodes if episode.samples[0].reply)
        rollouts = show("train", episodes, self._rollout.samples_per_prompt, self._shown)
        episodes = [dataclasses.replace(episode, text={}) for episode in episodes]
        metrics |= self._describe(_episodes(played), episodes) | (
            {"skipped_prompts": draw.skipped} if self._skips else {}
        )
        if not (self._algorithm.critic or self._teachers):  # with those, a group of equal rewards teaches too
            metrics["zero_std_fraction"] = fmean(all_equal(list(map(self._reward, scored(one)))) for one in played)
        if not self._rewarded:
            metrics = {name: value for name, value in metrics.items() if "reward" not in name}
            rollouts = without_rewards(rollouts)
        return Batch(episodes, version, draw.end, metrics, rollouts, draw.pass_rates)

    async def _play(self, count: int, draw: _Draw) -> list[Group]:
        rollout, tasks = self._rollout, dict[int, tuple[Task, list[int]]]()
        while len(tasks) < count:
            if self._skipper.skips((task := self._prompts[self._drawn])[0], self._drawn):
                draw.skipped += 1
            else:
                tasks[self._drawn] = task
            draw.end = self._drawn = self._drawn + 1
        filters = rollout.model_dump(include={"top_p", "top_k"}, exclude_none=True)
        if draw.arrivals:
            draw.arrivals.groups |= dict.fromkeys(tasks)

        async def play(position: int) -> Group:
            size, name = rollout.samples_per_prompt, f"train/{position}"
            group = await self._runner.group(*tasks[position], size, rollout.temperature, name, **filters)
            group = await self._teachers.score(group) if self._teachers else group
            if draw.arrivals:
                draw.arrivals.groups[position] = self._on_its_own(group) if self._is_kept(group) else []
            return group

        groups = await together(map(play, tasks))
        check_rewards(_episodes(groups), "a batch")
        self._failures.check(groups)
        rates = list(filter(None, map(pass_rate, (task for task, _ in tasks.values()), groups)))
        self._skipper.note(rates)
        draw.pass_rates += rates
        return groups

    async def _until_full(self, settings: DynamicSampling, draw: _Draw) -> tuple[list[Group], list[Group], int]:
        """All groups that were played, the first ones whose rewards differ, and the number of rounds."""
        wanted, played = self._rollout.prompts_per_step, []
        for rounds in range(1, settings.max_batches + 1):
            played += await self._play(int(settings.batch_multiplier * wanted), draw)
            if len(kept := list(filter(self._is_kept, played))) >= wanted:
                return played, kept[:wanted], rounds
        flat = [rewarded for group in played if not self._is_kept(group) and len(rewarded := scored(group)) > 1]
        right, failed = sum(group[0].reward > 0 for group in flat), len(played) - len(kept) - len(flat)
        raise RunError(
            f"dynamic sampling found {len(kept)} of the {wanted} groups it needs in {settings.max_batches} rounds: "
            f"{right} others were all right and {len(flat) - right} all wrong"
            + (f", and in {failed} the rewards failed" if failed else "")
            + ". Use prompts that suit the model, or raise algorithm.dynamic_sampling.max_batches"
        )

    def _is_kept(self, group: Group) -> bool:
        """Whether a group may be trained on. Dynamic sampling demands that its rewards vary."""
        if not (dynamic := self._algorithm.dynamic_sampling):
            return True
        return not all_equal([self._reward(one) if dynamic.reward == "shaped" else one.reward for one in scored(group)])

    def _reward(self, episode: Episode) -> float:
        return shape_reward(episode.reward, episode.length, self._algorithm)

    def _with_advantages(self, groups: list[Group]) -> list[Episode]:
        def column[T](read: Callable[[Episode], T]) -> list[list[T]]:
            return [list(map(read, own)) for group in groups if (own := scored(group))]

        columns = column(self._reward), column(lambda one: one.figures), column(lambda one: one.length)
        try:
            weights = [self._weights.get(group[0].source, {}) for group in groups if scored(group)]
            advantages = iter(advantages_by(self._advantage, *columns, self._algorithm, weights))
        except Exception as error:  # another attempt would meet it again
            why = error if isinstance(error, RunError) else describe(error)
            raise RunError(f"algorithm.advantage = {self._algorithm.advantage}: {why}") from None
        return self._ready(_episodes(groups), advantages)

    def _on_its_own(self, group: Group) -> Group:
        """A group with the advantages that it has without the rest of its batch."""
        return self._ready(group, iter(unscaled_advantages(list(map(self._reward, scored(group))), self._algorithm)))

    def _ready(self, episodes: list[Episode], advantages: Iterator[float]) -> list[Episode]:
        """The episodes as they are trained on, given the advantages of those that have a reward."""
        return [
            dataclasses.replace(one, masked=self._is_masked(one), advantage=0.0 if one.failure else next(advantages))
            for one in episodes
        ]

    def _is_masked(self, episode: Episode) -> bool:
        return bool(episode.failure) or (self._algorithm.mask_truncated and episode.truncated)

    def _describe(self, played: list[Episode], trained: list[Episode]) -> Row:
        rewarded = scored(played)
        sources = sorted({episode.source for episode in rewarded}) if self._mixed else []
        return {
            "reward": fmean(map(self._reward, rewarded)),
            "raw_reward": fmean(episode.reward for episode in rewarded),
            "response_length": fmean(episode.length for episode in played),
            "truncated_fraction": fmean(episode.truncated for episode in played),
            "tokens": sum(sample.tokens for episode in trained for sample in episode.samples),
            "max_abs_advantage": max(abs(episode.advantage) for episode in trained),
            **reward_figures(played),
            **{f"raw_reward/{name}": fmean(one.reward for one in rewarded if one.source == name) for name in sources},
        }


def _episodes(groups: list[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group]
