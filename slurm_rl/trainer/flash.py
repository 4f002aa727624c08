"""The GPU's kernel for causal attention over a pack in BF16. A sequence's queries are those of its last keys.

Torch has FlashAttention 2, which does not use Hopper's instructions. vLLM's GPU build brings a copy of version 4, which
does. vLLM never runs its backward pass, so it is taken only once it has agreed with torch's.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from slurm_rl.trainer.compat import VARLEN_GROUPED_QUERIES

log = logging.getLogger(__name__)

Bounds = tuple[Tensor, Tensor, int, int]  # where the sequences' queries and keys begin, and the most that one has
Kernel = Callable[..., Tensor]  # with the arguments of `version_2`

HEAD_SIZES = 64, 128, 192, 256


def version_2(
    q_UHD: Tensor,
    k_PHD: Tensor,
    v_PHD: Tensor,
    bounds: Bounds,
    scale: float | None,
    window: int | None,
    sinks_H: Tensor | None = None,
) -> Tensor:
    if sinks_H is not None:
        return _WithSinks.apply(q_UHD, k_PHD, v_PHD, sinks_H, bounds, scale, window)
    options = {"scale": scale, "window_size": ((window or 0) - 1, 0), **VARLEN_GROUPED_QUERIES}
    return cast(Tensor, varlen_attn(q_UHD, k_PHD, v_PHD, *bounds, **options))


def version_4(
    q_UHD: Tensor,
    k_PHD: Tensor,
    v_PHD: Tensor,
    bounds: Bounds,
    scale: float | None,
    window: int | None,
    sinks_H: Tensor | None = None,
) -> Tensor:
    from vllm.vllm_flash_attn.cute import flash_attn_varlen_func

    longest = (max(one, 256) for one in bounds[2:])  # or it compiles again for a pack of short sequences
    options = {"softmax_scale": scale, "causal": True, "window_size": (window - 1, 0) if window else (None, None)}
    out_UHD, lse_HU = flash_attn_varlen_func(
        q_UHD, k_PHD, v_PHD, None, *bounds[:2], *longest, return_lse=sinks_H is not None, **options
    )
    return out_UHD if sinks_H is None else _beside_sinks(out_UHD, lse_HU, sinks_H)


def wide_heads(q_QHD: Tensor, k_KHD: Tensor, v_KHD: Tensor, scale: float | None) -> Tensor:
    """Attention within one sequence whose heads are too wide for FlashAttention, by torch's memory-efficient kernel."""
    k, v = (one.repeat_interleave(q_QHD.shape[1] // one.shape[1], dim=1)[None] for one in (k_KHD, v_KHD))
    from_bottom_right, unused = 2, [None] * 5  # a bias, and the bounds of several sequences
    return torch.ops.aten._efficient_attention_forward(
        q_QHD[None], k, v, *unused, 0.0, from_bottom_right, compute_log_sumexp=True, scale=scale
    )[0][0]


def _beside_sinks(out_UHD: Tensor, lse_HU: Tensor, sinks_H: Tensor) -> Tensor:
    """The output if each softmax had one more term, whose value is zero. `lse_HU` is the log of its sum without."""
    return (out_UHD * (lse_HU.T - sinks_H).sigmoid()[..., None]).to(out_UHD.dtype)


class _WithSinks(torch.autograd.Function):
    """FlashAttention 2 with sinks.

    Its backward pass computes the softmax again from the output and the sum, so it is exact if both count the sink.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks_H: Tensor,
        bounds: Bounds,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        ctx.arguments = *bounds, 0.0, True  # no dropout; causal
        ctx.options = {"scale": scale, "window_size_left": (window or 0) - 1, "window_size_right": 0}
        out, lse_HU, *random, _ = torch.ops.aten._flash_attention_forward(q, k, v, *ctx.arguments, False, **ctx.options)
        out = _beside_sinks(out, lse_HU, sinks_H).contiguous()
        ctx.save_for_backward(q, k, v, out, lse_HU.logaddexp(sinks_H.float()[:, None]).contiguous(), sinks_H, *random)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, lse_HU, sinks_H, *random), grad = ctx.saved_tensors, grads[0].contiguous()
        qkv = torch.ops.aten._flash_attention_backward(
            grad, q, k, v, out, lse_HU, *ctx.arguments, *random, **ctx.options
        )
        of_sinks_H = -((sinks_H[:, None] - lse_HU).exp() * (grad.float() * out).sum(2).T).sum(1)
        return *qkv, of_sinks_H.to(sinks_H.dtype), None, None, None


@functools.cache
def fastest(head_size: int, queries_a_key: int, windowed: bool = False, sinks: bool = False) -> Kernel:
    """The fastest kernel that passes its trial. That compiles it too, in all of a pipeline's stages at once."""
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) and head_size in HEAD_SIZES):
        return version_2
    try:
        for ours, theirs in zip(
            *(_trial(one, head_size, queries_a_key, windowed, sinks) for one in (version_4, version_2)), strict=True
        ):
            torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0.03)
    except Exception as error:
        log.warning("attention is slower than it could be: FlashAttention 4, from vLLM, failed its trial: %r", error)
        return version_2
    return version_4


@torch.enable_grad()
def _trial(kernel: Kernel, head_size: int, queries_a_key: int, windowed: bool, sinks: bool) -> list[Tensor]:
    """The output and the gradients, for three sequences of which the last two share their beginnings."""
    seeded = torch.Generator("cuda").manual_seed(0)
    starts_q, starts_k = (torch.tensor(one).int().cuda() for one in ([0, 300, 301, 530], [0, 300, 350, 720]))
    q, kv, grad = (
        torch.randn(rows, heads, head_size, generator=seeded, dtype=torch.bfloat16, device="cuda").requires_grad_()
        for rows, heads in [(530, 2 * queries_a_key), (720, 4), (530, 2 * queries_a_key)]
    )
    (k, v), bounds = kv.chunk(2, dim=1), (starts_q, starts_k, 300, 370)
    tenths_H = torch.linspace(0, 50, q.shape[1], device="cuda", requires_grad=True)  # their gradient sums over all rows
    output = kernel(q, k, v, bounds, None, 40 if windowed else None, tenths_H / 10 if sinks else None)
    return [output, *torch.autograd.grad(output, [q, kv, tenths_H][: 2 + sinks], grad / queries_a_key**0.5)]
