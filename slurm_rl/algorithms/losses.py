"""The policy loss of one micro-batch. Tensors hold its V valid tokens only, so nothing here needs a mask."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from slurm_rl.algorithms import distillation, offline_losses, policy_losses
from slurm_rl.algorithms.calls import call, parameters
from slurm_rl.config.algorithm import OFFLINE_LOSSES, Algorithm
from slurm_rl.config.data import Kind
from slurm_rl.errors import RunError

# What policy_loss sums for the metrics, in this order. Each is to be divided by the number of valid tokens.
STATISTICS = (
    *("loss", "kl", "clip_fraction", "clip_low_fraction", "clip_high_fraction", "mismatch_fraction"),
    *("token_mult_prob_error", "gen_kl_error", "policy_kl_error", "approx_entropy"),
)
_OFFERED = (
    *("logprobs", "old_logprobs", "generator_logprobs", "ref_logprobs"),
    *("entropy", "advantages", "sequences", "settings", "scores"),
)


@dataclass(frozen=True)
class Logprobs:
    gen_V: Tensor  # reported by the generator
    old_V: Tensor  # the trainer's, before this step's updates
    cur_V: Tensor  # the trainer's now, with gradient
    ref_V: Tensor | None  # the initial model's; None without a KL penalty
    entropy_V: Tensor | None = None  # of the trainer's distribution now, with gradient, if the loss asks for it
    unfiltered_V: Tensor | None = None  # with top-p or top-k: `cur_V` without them, as `ref_V` is
    top_VK: Tensor | None = None  # the trainer's logits of the teacher's K likeliest tokens, with gradient
    teacher_VK: Tensor | None = None  # the teacher's log-probs of the sampled token, and then of those


@dataclass(frozen=True)
class Sequences:
    """Which of the micro-batch's `count` sequences each token belongs to."""

    index_V: Tensor
    count: int

    def mean(self, values_V: Tensor) -> Tensor:
        """For each token, the mean over its sequence."""
        return self._sums(values_V)[self.index_V] / self.lengths(values_V)

    def lengths(self, like_V: Tensor) -> Tensor:
        return self._sums(torch.ones_like(like_V))[self.index_V]

    def pair_sums(self, values_V: Tensor) -> tuple[Tensor, Tensor]:
        """For each token, the sum over its pair's chosen reply, and that over the rejected one, which comes next."""
        sums_S = self._sums(values_V)
        return sums_S[self.index_V & ~1], sums_S[self.index_V | 1]

    def _sums(self, values_V: Tensor) -> Tensor:
        return values_V.new_zeros(self.count).index_add(0, self.index_V, values_V)


@dataclass(frozen=True)
class Totals:
    """The counts of the whole update, so that the parts of all micro-batches and ranks add up to the loss."""

    tokens: int
    episodes: float
    max_reply_length: int

    def divisor(self, settings: Algorithm) -> float:
        """What the update's sum is divided by."""
        if settings.reduction == "token":
            return max(self.tokens, 1)
        return (self.episodes or 1) * (self.max_reply_length if settings.reduction == "constant" else 1)


@dataclass(frozen=True)
class Loss:
    """The function that gives each token's policy term: a shipped one, or a user's."""

    function: Callable[..., Any]
    kind: Kind = "prompts"  # of the data
    metrics: tuple[str, ...] = ()  # that it returns beside `clipped`
    prefix: str = ""  # of their names in a step's metrics
    distilled: bool = False

    @classmethod
    def shipped(cls, settings: Algorithm) -> "Loss":
        if kind := OFFLINE_LOSSES.get(settings.loss):
            return replace(cls.of(getattr(offline_losses, settings.loss), settings, kind), prefix="")
        return cls(getattr(policy_losses, settings.loss), distilled=bool(settings.distillation))

    @classmethod
    def of(cls, function: Callable[..., Any], settings: Algorithm, kind: Kind = "prompts") -> Self:
        """Wraps a user's function, and calls it once to see that it has a gradient and to learn its metrics."""
        cur_V, entropy_V = (torch.linspace(*ends, 5, requires_grad=True) for ends in [(-3, -0.1), (2, 0.1)])
        old_V, advantages_V = cur_V.detach() - 0.05, torch.tensor([1.0, 1.0, -0.5, -0.5, 0.0])
        logprobs = Logprobs(old_V - 0.01, old_V, cur_V, old_V + 0.2, entropy_V)
        sequences = Sequences(torch.tensor([0, 0, 1, 2, 3]), 4)
        sampled_only = {"generator_logprobs", "advantages"}.intersection(parameters(function, _OFFERED))
        if kind != "prompts" and sampled_only:
            raise RunError(f"it takes {min(sampled_only)}, which {kind} do not have; remove that parameter")
        loss_V, metrics = cls(function)(logprobs, advantages_V, sequences, settings)
        if not loss_V.requires_grad:
            raise RunError("its result has no gradient; compute it from logprobs or entropy, without detach()")
        if not loss_V.isfinite().all():
            raise RunError(f"it returned {loss_V.tolist()} for ordinary tokens; every value must be finite")
        reported = tuple(name for name in metrics if name != "clipped")
        return cls(function, kind, reported, "loss/", bool(settings.distillation))

    @property
    def needs_reference(self) -> bool:
        return "ref_logprobs" in parameters(self.function, _OFFERED)

    @property
    def needs_entropy(self) -> bool:
        return "entropy" in parameters(self.function, _OFFERED)

    @property
    def statistics(self) -> tuple[str, ...]:
        usual = (*STATISTICS, *["teacher_kl"] * self.distilled) if self.kind == "prompts" else ("loss",)
        return (*usual, *(self.prefix + name for name in self.metrics))

    def __call__(
        self, logprobs: Logprobs, advantages_V: Tensor, sequences: Sequences, settings: Algorithm
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if not len(cur_V := logprobs.cur_V):  # a micro-batch that only keeps a rank in step
            return cur_V, dict.fromkeys(self.metrics, cur_V)
        given = cur_V, logprobs.old_V, logprobs.gen_V, logprobs.ref_V, logprobs.entropy_V, advantages_V
        result = call(self.function, **dict(zip(_OFFERED, (*given, sequences, settings, cur_V), strict=True)))
        loss_V, metrics = result if isinstance(result, tuple) else (result, {})
        for name, values_V in {"its loss": loss_V, **metrics}.items():
            if getattr(values_V, "shape", None) != cur_V.shape:
                raise RunError(f"{name} must be a tensor with one value for each token; do not sum or average it")
        return loss_V, metrics


def policy_loss(
    logprobs: Logprobs,
    advantages_V: Tensor,
    sequences: Sequences,
    totals: Totals,
    settings: Algorithm,
    loss: Loss | None = None,
    episode_fraction_V: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """This micro-batch's part of the loss, and its sums of `loss.statistics`. By default it is a shipped one."""
    gap_V, loss = logprobs.old_V - logprobs.gen_V, loss or Loss.shipped(settings)
    teacher_VK, teaching = logprobs.teacher_VK, settings.distillation
    if teaching and teacher_VK is not None:
        advantages_V = distillation.with_teacher(advantages_V, logprobs.old_V, teacher_VK, teaching)
    policy_V, metrics = loss(logprobs, advantages_V, sequences, settings)
    if teaching and teacher_VK is not None and logprobs.top_VK is not None:
        policy_V = policy_V + teaching.weight * distillation.divergence(logprobs.top_VK, teacher_VK[:, 1:], teaching)
    clip_V = metrics.get("clipped", torch.zeros_like(policy_V))
    weight_V, outside_V = mismatch_weight(gap_V, sequences, settings)
    kl_V = kl_penalty(logprobs, settings) if settings.kl_coef else torch.zeros_like(policy_V)
    loss_V = weight_V * policy_V + settings.kl_coef * kl_V
    if settings.entropy_coef and logprobs.entropy_V is not None:  # which a pass without a gradient lacks
        loss_V = loss_V - settings.entropy_coef * logprobs.entropy_V

    def reduced(values_V: Tensor) -> Tensor:
        """Each token's part of the whole update's mean."""
        if settings.reduction != "sequence":
            return values_V / totals.divisor(settings)
        values_V = values_V if episode_fraction_V is None else values_V * episode_fraction_V  # each episode counts once
        return values_V / sequences.lengths(values_V) / totals.divisor(settings)

    loss_V = reduced(loss_V)
    with torch.no_grad():
        columns, own = [loss_V * totals.tokens], [metrics[name].double() for name in loss.metrics]
        if loss.kind == "prompts":
            gap_V, entropy_V = gap_V.double(), -(logprobs.cur_V - logprobs.gen_V).exp() * logprobs.cur_V
            columns += [kl_V, clip_V != 0, clip_V < 0, clip_V > 0, outside_V]
            columns += [gap_V.abs().exp(), _k3(gap_V), _k3(-gap_V), entropy_V]
            if loss.distilled:  # episodes that all failed have no teacher's column, and no valid token
                columns.append(logprobs.old_V - (0 if teacher_VK is None else teacher_VK[:, 0]))
        else:  # so that an accuracy is one of pairs, and not of their tokens
            own = [reduced(values_V) * totals.tokens for values_V in own]
        sums = torch.stack([column_V.double() for column_V in (*columns, *own)]).sum(1)
    return loss_V.sum(), sums


def mismatch_weight(gap_V: Tensor, sequences: Sequences, settings: Algorithm) -> tuple[Tensor, Tensor]:
    """The correction for sampling from the generator and not the trainer, and whether its bounds took effect."""
    ratio_V = torch.ones_like(gap_V) if settings.mismatch == "none" else gap_V.exp()
    low, high = settings.mismatch_low or 0.0, settings.mismatch_high or torch.inf
    judged_V = sequences.mean(gap_V).exp() if settings.mismatch == "seq-mask-tis" else ratio_V
    inside_V = (judged_V >= low) & (judged_V <= high)
    weight_V = ratio_V.clamp(low, high) if settings.mismatch == "tis" else ratio_V.where(inside_V, 0)
    return weight_V.nan_to_num(nan=0.0, posinf=0.0), ~inside_V


def within_error(gen_V: Tensor, old_V: Tensor, sequences: Sequences, limit: float) -> Tensor:
    """The tokens of the sequences on which generator and trainer agree well enough to train."""
    return sequences.mean((old_V - gen_V).abs().exp()) <= limit


def kl_penalty(logprobs: Logprobs, settings: Algorithm) -> Tensor:
    assert logprobs.ref_V is not None
    own_V = logprobs.cur_V if logprobs.unfiltered_V is None else logprobs.unfiltered_V
    gap_V, unclamped_V = _clamp(logprobs.ref_V - own_V, settings.kl_input_clamp)
    estimate_V = {"k1": torch.neg, "k2": lambda x: x * x / 2, "k3": _k3}[settings.kl_estimator](gap_V)
    estimate_V, also_V = _clamp(estimate_V, settings.kl_output_clamp)
    # The tokens were sampled from the policy, so the gradient of the KL has a term for that. This factor adds it.
    sampled_V = logprobs.gen_V if settings.kl_on_policy else logprobs.cur_V.detach()
    kl_V = estimate_V * (logprobs.cur_V - sampled_V).exp()
    return torch.where(unclamped_V & also_V, kl_V, kl_V.detach())


def _k3(gap_V: Tensor) -> Tensor:
    return gap_V.expm1() - gap_V


def _clamp(values_V: Tensor, bound: float | None) -> tuple[Tensor, Tensor]:
    bound = bound or torch.inf
    return values_V.clamp(-bound, bound), values_V.abs() <= bound
