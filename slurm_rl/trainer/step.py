"""One training step: the log-prob passes, then the updates. Parts of its batch may come before the rest."""

import itertools
import math
import time
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from slurm_rl.algorithms.losses import Logprobs, Loss, Totals, policy_loss, within_error
from slurm_rl.config.algorithm import Algorithm
from slurm_rl.rundir.batch import Update
from slurm_rl.trainer import speed
from slurm_rl.trainer.critic import critic_step
from slurm_rl.trainer.micro_batch import MicroBatch
from slurm_rl.trainer.policy import LossFunction, Policy
from slurm_rl.trainer.ranks import Ranks


@dataclass(frozen=True)
class Part:
    """Micro-batches of one update that were packed together. Every rank has equally many."""

    update: int
    batches: list[MicroBatch]
    moving: int  # those after the first so many have no gradient, and are computed for the statistics alone
    summed: bool = False  # its gradient is in the policy's buffer


@dataclass
class EarlyWork:
    """What the trainer has done for a step before its batch was complete."""

    received: int = 0
    parts: list[Part] = field(default_factory=list)
    idle_sums: list[Tensor] = field(default_factory=list)  # the statistics of summed parts' other micro-batches
    logprob_s: float = 0.0
    train_s: float = 0.0
    advantage_scale: float = 1.0  # which only the whole batch tells. With summed parts, the loss is proportional to it.


def start_step(
    policy: Policy,
    updates: list[Update],
    algorithm: Algorithm,
    max_reply_length: int,
    term: Loss,
    early: EarlyWork,
    *,
    sums: bool,
) -> None:
    """Computes the log-probs of a part of a batch. With `sums` it is of the first update, and gets its gradient too."""
    began, parts = _now(policy), _scored(policy, updates, algorithm, term)
    scored = _now(policy)
    if sums:
        (part,), loss = parts, partial(_loss, algorithm, term, Totals(1, 1, max_reply_length), 1.0)
        assert part.update == 0 and policy.settings.ppo_epochs == 1
        policy.accumulate(part.batches[: part.moving], loss)
        early.idle_sums += _idle_sums(policy, part, loss)
    early.received += 1
    early.parts += [replace(part, summed=sums) for part in parts]
    early.logprob_s += scored - began
    early.train_s += _now(policy) - scored


def train_step(
    policy: Policy,
    updates: list[Update],
    algorithm: Algorithm,
    lr: float | None,
    max_reply_length: int,
    own: Loss | None = None,
    early: EarlyWork | None = None,
) -> dict[str, float]:
    """Trains on one batch, with the user's `own` loss or else a shipped one. Returns the step's metrics.

    After `early` work, `updates` has the rest of the batch. Without an `lr`, the policy's loss is only measured.
    """
    began, ranks, term, early = _now(policy), policy.ranks, own or Loss.shipped(algorithm), early or EarlyWork()
    parts = early.parts + _scored(policy, updates, algorithm, term, trains=lr is not None)
    whole = [[one for part in parts if part.update == at for one in part.batches] for at in range(len(updates))]
    counts = ranks.total(torch.tensor(list(map(_count, whole)), dtype=torch.float64, device=ranks.device))
    totals = [Totals(int(tokens), episodes, max_reply_length) for tokens, episodes in counts.tolist()]

    scored, of_critic = _now(policy), dict[str, float]()
    if policy.critic and algorithm.critic:
        whole, of_critic = critic_step(policy.critic, whole, totals, algorithm.critic)
        parts = [replace(part, batches=batches) for part, batches in zip(parts, whole, strict=True)]
    criticised = _now(policy) if of_critic else scored

    epochs, norms = policy.settings.ppo_epochs, []
    sums = torch.zeros(len(updates) * epochs, len(term.statistics), dtype=torch.float64, device=ranks.device)
    for number, (at, total) in enumerate(list(enumerate(totals)) * epochs):
        # A sum that began before the counts were known goes on in the same units, and is scaled at its end.
        begun = any(part.summed for part in parts if part.update == at)
        units = Totals(1, 1, max_reply_length) if begun else total
        loss = partial(_loss, algorithm, term, units, 1.0 if begun else early.advantage_scale)
        scale = early.advantage_scale * units.divisor(algorithm) / total.divisor(algorithm) if begun else 1.0
        left = [part for part in parts if part.update == at and not part.summed]
        results = [one for part in left for one in _idle_sums(policy, part, loss)] + early.idle_sums * begun
        moving = [one for part in left for one in part.batches[: part.moving]]
        moved, norm = ([], 0.0) if lr is None else policy.update(moving, loss, lr, scale)
        sums[number] = sum(moved + results)
        sums[number, term.statistics.index("loss")] *= scale * total.tokens if begun else 1
        norms.append(norm)
    ended = _now(policy)
    metrics = _statistics(term, ranks.total(sums).cpu(), torch.tensor(norms, dtype=torch.float64), totals * epochs)
    packs, moved_packs = [[one.pack for one in part.batches] for part in parts], [part.moving for part in parts]
    return {
        **metrics,
        **of_critic,
        "skipped_updates": metrics["skipped_updates"] + of_critic.get("skipped_updates", 0),
        "trained_sequences": math.ceil(round(counts[:, 1].sum().item(), 2)),
        "lr": lr or 0.0,
        "micro_batch_tokens": policy.settings.micro_batch_tokens or 0,
        "recomputed_layers": policy.recomputed_layers,
        "logprob_s": early.logprob_s + scored - began,
        "train_s": early.train_s + ended - scored,
        **({"critic_s": criticised - scored} if of_critic else {}),
        **speed.measure(policy, packs * epochs, early.train_s + ended - criticised, moved_packs * epochs),
    }


def _scored(
    policy: Policy, updates: list[Update], algorithm: Algorithm, term: Loss, *, trains: bool = True
) -> list[Part]:
    """A part for each update that has packs, with its old and reference log-probs, and without masked tokens."""
    ranks, together = policy.ranks, 2 if term.kind == "pairs" else 1
    moving = _moving(updates, ranks, penalised=algorithm.trains_every_sample) if trains else [0] * len(updates)
    parts = {
        number: [MicroBatch.of(pack, ranks.device, together) for pack in update]
        for number, update in enumerate(updates)
        if update
    }

    # The first update starts from the old weights, so its own forward pass gives their log-probs, unless a mask
    # needs them earlier or another pass later.
    limit, epochs = algorithm.max_logprob_error, policy.settings.ppo_epochs
    for number, part in parts.items():
        for index, old_V in enumerate(policy.logprobs(part) if number or limit or epochs > 1 else []):
            batch = replace(part[index], old_V=old_V if number or epochs > 1 else None)
            part[index] = batch.only(within_error(batch.gen_V, old_V, batch.sequences, limit)) if limit else batch

    if parts and (algorithm.kl_coef or term.needs_reference):
        with policy.as_reference():
            for part in parts.values():
                for index, ref_V in enumerate(policy.logprobs(part)):
                    part[index] = replace(part[index], ref_V=ref_V)
    return [Part(number, part, moving[number]) for number, part in parts.items()]


def _loss(
    algorithm: Algorithm, term: Loss, totals: Totals, scale: float, batch: MicroBatch, cur_V: Tensor, *more: Tensor
) -> tuple[Tensor, Tensor]:
    """A micro-batch's loss and statistics, with its advantages multiplied by `scale`."""
    old_V = cur_V.detach() if batch.old_V is None else batch.old_V
    logprobs = replace(Logprobs(batch.gen_V, old_V, cur_V, batch.ref_V, *more), teacher_VK=batch.teacher_VK)
    advantages_V = batch.advantages_V if scale == 1 else batch.advantages_V * scale
    return policy_loss(logprobs, advantages_V, batch.sequences, totals, algorithm, term, batch.episode_fraction_V)


def _idle_sums(policy: Policy, part: Part, loss: LossFunction) -> list[Tensor]:
    """The statistics of a part's micro-batches without a gradient, under the weights that their update starts from."""
    idle = part.batches[part.moving :]
    return [loss(*one)[1] for one in zip(idle, policy.logprobs(idle) if idle else [], strict=False)]


def _statistics(term: Loss, sums_US: Tensor, norms_U: Tensor, totals: list[Totals]) -> dict[str, float]:
    """The step's metrics over U updates.

    One that was skipped counts only in those of the S statistics in which it is finite.
    """
    applied_U = norms_U.isfinite()
    counted_US = applied_U[:, None] | sums_US.isfinite()
    tokens_S = (counted_US * torch.tensor([[one.tokens] for one in totals])).sum(0)
    means_S = sums_US.where(counted_US, 0).sum(0) / tokens_S.clamp(min=1)
    return dict(zip(term.statistics, means_S.tolist(), strict=True)) | {
        "grad_norm": norms_U[applied_U].mean().item() if applied_U.any() else 0.0,
        "skipped_updates": int((~applied_U).sum()),
    }


def _moving(updates: list[Update], ranks: Ranks, *, penalised: bool) -> list[int]:
    """For each update, the number of micro-batches after which no rank has any more with a gradient."""
    moves = (
        [(pack.loss_mask_T & (penalised | (pack.advantages_T != 0))).any() for pack in update] for update in updates
    )
    counts = torch.tensor([max(itertools.compress(itertools.count(1), flags), default=1) for flags in moves])
    dist.all_reduce(counts, dist.ReduceOp.MAX, group=ranks.control)
    return counts.tolist()


def _count(part: list[MicroBatch]) -> tuple[int, float]:
    """The valid tokens, and the episodes that have any."""
    return sum(len(batch.gen_V) for batch in part), sum(batch.episodes() for batch in part)


def _now(policy: Policy) -> float:
    if policy.ranks.device.type == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()
