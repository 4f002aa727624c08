"""The policy loss of one micro-batch. Tensors hold its V valid tokens only, so nothing here needs a mask."""

from dataclasses import dataclass

import torch
from torch import Tensor

from slurm_rl.config.schema import Algorithm

# What policy_loss sums for the metrics, in this order.
STATISTICS = (
    "loss",
    "kl",
    "clip_fraction",
    "token_mult_prob_error",
    "gen_kl_error",
    "policy_kl_error",
    "approx_entropy",
)


@dataclass(frozen=True)
class Logprobs:
    gen_V: Tensor  # reported by the generator
    old_V: Tensor  # the trainer's, before this step's updates
    cur_V: Tensor  # the trainer's now, with gradient
    ref_V: Tensor | None  # the initial model's; None without a KL penalty


def policy_loss(
    logprobs: Logprobs, advantages_V: Tensor, valid_tokens: int, settings: Algorithm
) -> tuple[Tensor, Tensor]:
    """This micro-batch's part of the loss, and its sums of STATISTICS.

    `valid_tokens` counts the whole update, so the parts of all micro-batches and ranks add up to the loss.
    """
    ratio_V = (logprobs.cur_V - logprobs.old_V).exp()
    free_V = -advantages_V * ratio_V
    clipped_V = -advantages_V * ratio_V.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    loss_V = torch.where(clipped_V > free_V, clipped_V, free_V)

    gap_V = logprobs.old_V - logprobs.gen_V
    if settings.mismatch == "plain":
        loss_V = loss_V * gap_V.exp().nan_to_num(nan=0.0, posinf=0.0)
    kl_V = kl_penalty(logprobs, settings) if settings.kl_coef else torch.zeros_like(loss_V)
    loss_V = loss_V + settings.kl_coef * kl_V

    with torch.no_grad():
        gap_V = gap_V.double()
        entropy_V = -(logprobs.cur_V - logprobs.gen_V).exp() * logprobs.cur_V
        columns = loss_V, kl_V, clipped_V > free_V, gap_V.abs().exp(), _k3(gap_V), _k3(-gap_V), entropy_V
        sums = torch.stack([column_V.double() for column_V in columns]).sum(1)
    return loss_V.sum() / max(valid_tokens, 1), sums


def kl_penalty(logprobs: Logprobs, settings: Algorithm) -> Tensor:
    assert logprobs.ref_V is not None
    gap_V, unclamped_V = _clamp(logprobs.ref_V - logprobs.cur_V, settings.kl_input_clamp)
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
