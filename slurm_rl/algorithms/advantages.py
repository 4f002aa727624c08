"""How much better each sample is than the rest of its group."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from slurm_rl.algorithms.calls import call
from slurm_rl.config.algorithm import Algorithm
from slurm_rl.errors import RunError

LEAST_STD = 0.1  # or a batch that is all wrong would be trained on a tiny term of the reward, such as length


def all_equal(rewards: Collection[float]) -> bool:
    """Whether the rewards are equal apart from rounding, by which a weighted sum of 0.1 and 0.2 is not 0.3."""
    return len(rewards) < 2 or math.isclose(min(rewards), max(rewards), rel_tol=1e-12, abs_tol=1e-12)


def advantages_by(
    function: Callable[..., Any],
    rewards: list[list[float]],
    figures: list[list[dict[str, float]]],
    lengths: list[list[int]],
    settings: Algorithm,
    weights: list[dict[str, float]] | None = None,
) -> list[float]:
    """Calls a shipped or a user's function with a batch's groups, and returns all samples' advantages."""
    weights = weights or [{}] * len(rewards)
    result = call(function, rewards=rewards, figures=figures, weights=weights, lengths=lengths, settings=settings)
    try:
        groups = [list(map(float, group)) for group in result]
    except (TypeError, ValueError):
        groups = []
    if list(map(len, groups)) != list(map(len, rewards)):
        raise RunError("it must return a list for each group, with one number for each of its rewards")
    for own, group in zip(rewards, groups, strict=True):
        if not all(map(math.isfinite, group)):
            raise RunError(f"it returned {group} for the rewards {own}; every advantage must be finite")
    return list(itertools.chain(*groups))


def shipped_advantage(settings: Algorithm) -> Callable[..., Any]:
    if settings.critic:  # the trainer turns these into advantages, once it has the critic's values
        return lambda rewards: rewards
    named: dict[str, Callable[..., Any]] = {"gdpo": gdpo, "reinforce_pp": reinforce_pp}
    return named.get(settings.advantage or "", batch_advantages)


def batch_advantages(rewards: Sequence[Sequence[float]], settings: Algorithm) -> list[list[float]]:
    """Each reward less its group's baseline, divided by the std of the batch's rewards or of the baseline's."""
    std = batch_std(list(itertools.chain(*rewards)), settings)
    return [[advantage / std for advantage in unscaled_advantages(group, settings)] for group in rewards]


def unscaled_advantages(rewards: Sequence[float], settings: Algorithm) -> list[float]:
    """A group's advantages as far as they follow from the group alone. They are yet to be divided by `batch_std`."""
    plain = settings.model_copy(update={"normalize_std": False}) if settings.divides_by_batch_std else settings
    return group_advantages(rewards, plain)


def batch_std(rewards: Sequence[float], settings: Algorithm) -> float:
    """The std of all the batch's rewards, or 1 if the settings do not divide by it."""
    if not settings.divides_by_batch_std:
        return 1.0
    return max(float(np.std(rewards, ddof=1)) if rewards[1:] else 0.0, LEAST_STD)


def group_advantages(rewards: Sequence[float], settings: Algorithm) -> list[float]:
    """The advantages of one group, normalised by its own std."""
    rewards_G = np.asarray(rewards, dtype=np.float64)
    if settings.baseline != "leave_one_out" and not all_equal(rewards):
        scale = rewards_G.std(ddof=1) + 1e-6 if settings.normalize_std else 1.0
        return ((rewards_G - rewards_G.mean()) / scale).tolist()
    advantages = []
    for index, reward in enumerate(rewards_G):
        peers = np.delete(rewards_G, index) if settings.baseline == "leave_one_out" else rewards_G
        if len(peers) == 0:
            advantages.append(0.0)
        elif all_equal(peers):  # their mean and std would carry rounding noise, to be divided by itself
            advantages.append(float(reward - peers[0]))
        else:
            scale = peers.std(ddof=1) + 1e-6 if settings.normalize_std else 1.0
            advantages.append(float((reward - peers.mean()) / scale))
    return advantages


def gdpo(
    rewards: list[list[float]], figures: list[list[dict[str, float]]], weights: list[dict[str, float]]
) -> list[list[float]]:
    """The weighted sum of each reward's own GRPO advantage, whitened over the batch."""
    return _whitened([gdpo_sums(*group) for group in zip(rewards, figures, weights, strict=True)])


def gdpo_sums(rewards: list[float], figures: list[dict[str, float]], weights: dict[str, float]) -> list[float]:
    """One group's weighted sums. A reward that does not apply to a sample adds nothing to it."""
    published = Algorithm(baseline="group", std="group")
    if not weights:  # the source has a single reward
        return group_advantages(rewards, published)
    sums = np.zeros(len(rewards))
    for name, weight in weights.items():
        given = [index for index, one in enumerate(figures) if name in one]
        sums[given] += weight * np.array(group_advantages([figures[index][name] for index in given], published))
    return sums.tolist()


def reinforce_pp(rewards: list[list[float]], lengths: list[list[int]]) -> list[list[float]]:
    """Each reward less its group's mean, whitened over the batch's tokens."""
    centred = Algorithm(baseline="group", normalize_std=False)
    return _whitened([group_advantages(group, centred) for group in rewards], list(itertools.chain(*lengths)))


def _whitened(groups: list[list[float]], counts: list[int] | None = None) -> list[list[float]]:
    """Shifts and scales the values to a mean of 0 and a std of 1. Each counts once, or `counts` times."""
    values = np.array(list(itertools.chain(*groups)))
    counts_N = np.ones(len(values)) if counts is None else np.array(counts)
    mean = values @ counts_N / max(counts_N.sum(), 1)
    std = math.sqrt((values - mean) ** 2 @ counts_N / max(counts_N.sum() - 1, 1))
    return [[float((value - mean) / (std + 1e-8)) for value in group] for group in groups]
