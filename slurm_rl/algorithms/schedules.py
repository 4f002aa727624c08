"""Learning-rate schedules."""

import math

from slurm_rl.config.schema import Config, Trainer


def policy_rate(step: int, config: Config) -> float | None:
    """The policy's rate in a step, or None while only the critic is trained."""
    idle = config.algorithm.critic.warmup_steps if config.algorithm.critic else 0
    return learning_rate(step, config.trainer, idle) if step > idle else None


def learning_rate(step: int, settings: Trainer, idle: int = 0) -> float:
    """The rate of a step, counted from 1. It climbs from a tenth of `lr` during the warm-up, and then may decay.

    The warm-up follows the `idle` steps, which the schedule's length includes.
    """
    done, warmup = step - 1 - idle, settings.warmup_steps
    if done < warmup:
        return settings.lr * (0.1 + 0.9 * (done / warmup))
    if settings.lr_schedule == "constant" or not settings.schedule_steps:
        return settings.lr
    length = settings.schedule_steps - idle
    decay = length - warmup
    if settings.lr_schedule == "wsd":
        decay = min(settings.decay_steps or math.ceil(length / 10), decay)
    left = min(max((length - done) / max(decay, 1), 0.0), 1.0)
    if settings.lr_schedule == "cosine":
        left = (1 - math.cos(math.pi * left)) / 2
    return settings.min_lr + (settings.lr - settings.min_lr) * left
