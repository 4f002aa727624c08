"""One training step: the log-prob passes, then an update for each part of the batch."""

import math
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from slurm_rl.algorithms.losses import STATISTICS, Logprobs, policy_loss
from slurm_rl.config.schema import Algorithm, Trainer
from slurm_rl.errors import RunError
from slurm_rl.rundir.batch import Update
from slurm_rl.trainer.policy import MicroBatch, Policy


def learning_rate(step: int, settings: Trainer) -> float:
    """Climbs from a tenth of `lr` at step 1, and then stays."""
    progress = min((step - 1) / settings.warmup_steps, 1.0) if settings.warmup_steps else 1.0
    return settings.lr * (0.1 + 0.9 * progress)


def train_step(policy: Policy, updates: list[Update], algorithm: Algorithm, lr: float) -> dict[str, float]:
    began, ranks = _now(policy), policy.ranks
    parts = [[MicroBatch.of(pack, ranks.device) for pack in update.packs] for update in updates]

    # The first update starts from the old weights, so its own forward pass gives their log-probs.
    old = [[], *(policy.logprobs(part) for part in parts[1:])]
    ref: list[list[Tensor]] = [[] for _ in parts]
    if algorithm.kl_coef:
        with policy.as_reference():
            ref = [policy.logprobs(part) for part in parts]
    scored = _now(policy)

    def loss(number: int, index: int, cur_V: Tensor) -> tuple[Tensor, Tensor]:
        batch = parts[number][index]
        old_V = old[number][index] if number else cur_V.detach()
        logprobs = Logprobs(batch.gen_V, old_V, cur_V, ref[number][index] if algorithm.kl_coef else None)
        return policy_loss(logprobs, batch.advantages_V, updates[number].valid_tokens, algorithm)

    totals, norms = torch.zeros(len(STATISTICS), dtype=torch.float64, device=ranks.device), []
    for number, part in enumerate(parts):
        sums, norm = policy.update(part, partial(loss, number), lr)
        if not math.isfinite(norm):
            raise RunError(f"the gradient's norm is {norm}, so the run stops before those weights are used or saved")
        norms.append(norm)
        if ranks.tp == 0:
            totals += sum(sums)
    dist.all_reduce(totals)
    means = (totals / max(sum(update.valid_tokens for update in updates), 1)).tolist()
    return dict(zip(STATISTICS, means, strict=True)) | {
        "grad_norm": sum(norms) / len(norms),
        "lr": lr,
        "logprob_s": scored - began,
        "train_s": _now(policy) - scored,
    }


def _now(policy: Policy) -> float:
    if policy.ranks.device.type == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()
