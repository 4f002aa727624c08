"""What training and validation both tell about their episodes."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from slurm_rl.coordinator.episodes import Episode
from slurm_rl.errors import RunError, Transient
from slurm_rl.rundir.metrics import Rollout, Row
from slurm_rl.sandbox.box import cut

log = logging.getLogger(__name__)

SHOWN_CHARACTERS = 16_000  # of each text


def scored(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if not episode.failure]


def check_rewards(episodes: Sequence[Episode], what: str) -> None:
    failures = [episode.failure for episode in episodes if episode.failure]
    if len(failures) == len(episodes):
        passing = all(failure.startswith("sandbox:") for failure in failures)  # its server is started again
        raise (Transient if passing else RunError)(
            f"every reward failed in {what} of {len(episodes)} replies: {failures[0]}"
        )
    if len(episodes) >= 8 and not any(episode.graded for episode in episodes):  # a few replies can all be monsters
        raise RunError(f"the verifier gave up on all {len(episodes)} replies of {what}; raise env.timeout_s")
    if failures:
        gist = failures[0].splitlines()[-1]
        log.warning(
            "%d of %d replies in %s have no reward, and are left out: %s", len(failures), len(episodes), what, gist
        )


def reward_figures(episodes: Sequence[Episode]) -> Row:
    """Each function's mean over the replies that it scored, and the numbers of failures."""
    values = defaultdict(list)
    for episode in episodes:
        for name, value in episode.figures.items():
            values[name].append(value)
    played = len(values.get("episodes/turns", ()))  # a figure that an episode never touched is 0
    means = {name: sum(values.pop(name)) / played for name in sorted(values) if name.startswith("episodes/")}
    return means | {
        "ungraded": sum(not episode.graded for episode in episodes),
        "reward_failures": sum(bool(episode.failure) for episode in episodes),
        **{name: (fmean if name.startswith("rewards/") else len)(values[name]) for name in sorted(values)},
    }


def show(split: str, samples: Sequence[tuple[Episode, float | None]], group_size: int, count: int) -> list[Rollout]:
    """The best and the worst reply of each of the first groups, since it is their difference that is learnt."""
    groups = [samples[at : at + group_size] for at in range(0, len(samples), group_size)]
    ranked = [sorted(group, key=lambda one: (bool(one[0].failure), -one[0].reward)) for group in groups]
    ends = [one for group in ranked for one in [group[0], *group[1:][-1:]]]
    middles = [one for group in ranked for one in group[1:-1]]
    return [
        {
            "split": split,
            "source": episode.source,
            **{key: cut(text, SHOWN_CHARACTERS) for key, text in episode.text.items()},
            "reward": None if episode.failure else episode.reward,
            "advantage": advantage,
            "tokens": episode.length,
            "truncated": episode.truncated,
            "failure": episode.failure,
        }
        for episode, advantage in (ends + middles)[:count]
    ]
