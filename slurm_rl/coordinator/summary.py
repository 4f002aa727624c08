"""What training and validation both tell about their episodes."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from slurm_rl.errors import RunError, Transient
from slurm_rl.rundir.metrics import Row
from slurm_rl.sandbox.box import cut
from slurm_rl.types import Episode, Group, Rollout

log = logging.getLogger(__name__)

SHOWN_CHARACTERS = 16_000  # of each text
FAILING_BATCHES, FAILING_GROUPS = 3, 32


def scored(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if not episode.failure]


def check_rewards(episodes: Sequence[Episode], what: str) -> None:
    failures = [episode.failure for episode in episodes if episode.failure]
    if len(failures) == len(episodes):
        raise _error(f"every reward failed in {what} of {len(episodes)} replies", episodes)
    if len(episodes) >= 8 and not any(episode.graded for episode in episodes):  # a few replies can all be monsters
        raise RunError(f"the verifier gave up on all {len(episodes)} replies of {what}; raise env.timeout_s")
    if failures:
        gist = failures[0].splitlines()[-1]
        log.warning("%d of %d replies in %s have no reward: %s", len(failures), len(episodes), what, gist)


def lowest(values: Iterable[float]) -> float:
    """What a reply without a reward counts as in validation, so that failing never raises a score."""
    return min([0.0, *values])


class FailureWatch:
    """Stops a run in which most replies keep failing, in all or from one source, since the rest would mislead it."""

    def __init__(self) -> None:
        self._batches = 0  # in a row
        self._groups = Counter[str]()  # of each source, in the batches in a row in which most of its replies failed

    def check(self, groups: Sequence[Group]) -> None:
        episodes = [episode for group in groups for episode in group]
        self._batches = self._batches + 1 if _mostly_failed(episodes) else 0
        if self._batches >= FAILING_BATCHES:
            raise _error(f"most rewards failed in {self._batches} batches in a row", episodes)
        for source, count in Counter(group[0].source for group in groups).items():
            own = [episode for episode in episodes if episode.source == source]
            self._groups[source] = self._groups[source] + count if _mostly_failed(own) else 0
            if self._groups[source] >= max(FAILING_GROUPS, FAILING_BATCHES * count):
                raise _error(f"most rewards failed in the last {self._groups[source]} groups from {source}", own)


def _mostly_failed(episodes: Sequence[Episode]) -> bool:
    return 2 * len(scored(episodes)) < len(episodes)


def _error(what: str, episodes: Sequence[Episode]) -> RunError:
    failures = [episode.failure for episode in episodes if episode.failure]
    passing = all(failure.startswith("sandbox:") for failure in failures)  # its server is started again
    return (Transient if passing else RunError)(f"{what}: {failures[0]}")


def reward_figures(episodes: Sequence[Episode], *, count_failed: bool = False) -> Row:
    """Each function's mean and number of failures. With `count_failed`, its failures count as its `lowest` value."""
    values = defaultdict(list)
    for episode in episodes:
        for name, value in episode.figures.items():
            values[name].append(value)
    for name in [name for name in values if name.startswith("rewards/") and count_failed]:
        values[name] += [lowest(values[name])] * len(values.get(f"reward_failures/{name.split('/')[1]}", ()))
    played = len(values.get("episodes/turns", ()))  # a figure that an episode never touched is 0
    means = {name: sum(values.pop(name)) / played for name in sorted(values) if name.startswith("episodes/")}
    return means | {
        "ungraded": sum(not episode.graded for episode in episodes),
        "reward_failures": sum(bool(episode.failure) for episode in episodes),
        **{name: (fmean if name.startswith("rewards/") else len)(values[name]) for name in sorted(values)},
    }


def show(split: str, episodes: Sequence[Episode], group_size: int, count: int) -> list[Rollout]:
    """The best and the worst reply of each of the first groups, since it is their difference that is learnt."""
    groups = itertools.batched(episodes, group_size)
    ranked = [sorted(group, key=lambda one: (bool(one.failure), -one.reward)) for group in groups]
    ends = [one for group in ranked for one in [group[0], *group[1:][-1:]]]
    middles = [one for group in ranked for one in group[1:-1]]
    return [as_rollout(split, episode) for episode in (ends + middles)[:count]]


def without_rewards(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """For a run that has no reward, and whose episodes would show a reward of 0."""
    return [one | {"reward": None, "advantage": None} for one in rollouts]


def as_rollout(split: str, episode: Episode, limit: int = SHOWN_CHARACTERS) -> Rollout:
    """An episode as it is stored for people to read, with its prompt, its reply and its turns cut to `limit` each."""
    text = {key: cut(one, limit) for key, one in episode.text.items() if key != "turns"}
    turns = episode.text.get("turns", [])
    each = limit if sum(len(turn["content"]) for turn in turns) <= limit else max(limit // len(turns), 200)
    return {
        "split": split,
        "source": episode.source,
        **text,
        "reward": None if episode.failure else episode.reward,
        "advantage": episode.advantage if split == "train" else None,
        "tokens": episode.length,
        "truncated": episode.truncated,
        "failure": episode.failure,
        **{name: value for name, value in episode.figures.items() if name.startswith("rewards/")},
        "turns": [turn | {"content": cut(turn["content"], each)} for turn in turns],
    }
