"""The gated delta rule (arXiv 2412.06464) over a pack, each sequence from a state of zeros.

For each token: S *= exp(decay), then S += write k (v - k S), and the output is q S / sqrt(K).

flash-linear-attention has kernels for it. Triton has compiled some of them wrongly on some cards, so they are taken
only once they have agreed with the form in plain torch, which also serves CPUs and FP32.

T tokens, G key heads, H value heads, head sizes K and V of a key and a value; N chunks of C tokens.
"""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from torch.utils.checkpoint import checkpoint

log = logging.getLogger(__name__)

CHUNK = 64
TOLERANCE = 0.02  # of a trial's output and gradients, by their norms

Starts = tuple[Tensor, Tensor]  # where each sequence begins and the last one ends: on the device, and on the host
Rule = Callable[..., Tensor]  # with the arguments of `in_torch`


def in_torch(q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, decay_TH: Tensor, write_TH: Tensor, starts: Starts) -> Tensor:
    """Computes in FP32, and again in the backward pass, so that it holds no more between passes than the kernels."""
    sequences = zip(
        *(one.split(starts[1].diff().tolist()) for one in (q_TGK, k_TGK, v_THV, decay_TH, write_TH)), strict=True
    )
    return torch.cat([checkpoint(_sequence, *one, use_reentrant=False, preserve_rng_state=False) for one in sequences])


def in_kernels(
    q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, decay_TH: Tensor, write_TH: Tensor, starts: Starts
) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    batched = (one[None] for one in (q_TGK, k_TGK, v_THV, decay_TH, write_TH))
    return chunk_gated_delta_rule(*batched, cu_seqlens=starts[0], cu_seqlens_cpu=starts[1])[0].squeeze(0)


@functools.cache
def fastest(groups: int, heads: int, key: int, value: int) -> Rule:
    """The fastest form for BF16 that passes its trial. The kernels tune themselves in it, for these sizes."""
    if not torch.cuda.is_available():
        return in_torch
    log.info("trying flash-linear-attention's kernels, which take minutes to compile the first time")
    try:
        for ours, theirs in zip(
            *(_trial(one, groups, heads, key, value) for one in (in_kernels, in_torch)), strict=True
        ):
            if not (error := (ours - theirs).norm() / theirs.norm()) < TOLERANCE:
                raise ArithmeticError(f"a result is off by {error:.1%}")
    except Exception as error:
        log.warning("the DeltaNet is slower than it could be: flash-linear-attention failed its trial: %r", error)
        return in_torch
    return in_kernels


@torch.enable_grad()
def _trial(rule: Rule, groups: int, heads: int, key: int, value: int) -> list[Tensor]:
    """The output and the gradients for four sequences, with heads that remember from one token to a thousand."""
    seeded, on_host = torch.Generator("cuda").manual_seed(0), torch.tensor([0, 1500, 1501, 1565, 2500])
    q, k, v, grad, decay, write = (
        torch.randn(int(on_host[-1]), *shape, generator=seeded, device="cuda")
        for shape in [(groups, key)] * 2 + [(heads, value)] * 2 + [(heads,)] * 2
    )
    decay = -decay.sigmoid() * torch.logspace(-3, 0, heads, device="cuda")
    inputs = [normalize(q, dim=-1).bfloat16(), normalize(k, dim=-1).bfloat16(), v.bfloat16(), decay, write.sigmoid()]
    output = rule(*(one.requires_grad_() for one in inputs), (on_host.cuda(), on_host)).float()
    return [output, *(one.float() for one in torch.autograd.grad(output, inputs, grad))]


def _sequence(q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, decay_TH: Tensor, write_TH: Tensor) -> Tensor:
    """Within a chunk, what each token writes depends linearly on what the earlier ones wrote: a triangular system."""
    (length, groups, size), heads = q_TGK.shape, v_THV.shape[1]
    q_THK, k_THK = (x.float().repeat_interleave(heads // groups, dim=1) for x in (q_TGK, k_TGK))
    q, k, v, decay, write = (
        pad(x, (0, 0, 0, 0, 0, -length % CHUNK)).unflatten(0, (-1, CHUNK)).transpose(1, 2)  # N, H, C, dimensions
        for x in (q_THK / size**0.5, k_THK, v_THV.float(), decay_TH[..., None], write_TH[..., None])
    )
    elapsed = decay.cumsum(2)
    later_CC = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=q.device).triu(1)
    faded_NHCC = (elapsed - elapsed.mT).masked_fill(later_CC, -torch.inf).exp()
    wanted = write * torch.cat([v, k * elapsed.exp()], dim=-1)
    solved = torch.linalg.solve_triangular(write * (k @ k.mT) * faded_NHCC, wanted, upper=False, unitriangular=True)
    fresh, recalled = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    total = elapsed[:, :, -1:]
    chunks = fresh, recalled, q * elapsed.exp(), (q @ k.mT) * faded_NHCC, k * (total - elapsed).exp(), total.exp()

    state_HKV, outputs = q.new_zeros(k.shape[1], k.shape[-1], v.shape[-1]), []
    for fresh_HCV, recalled_HCK, q_HCK, scores_HCC, k_HCK, kept in zip(*chunks, strict=True):
        written_HCV = fresh_HCV - recalled_HCK @ state_HKV
        outputs.append(q_HCK @ state_HKV + scores_HCC @ written_HCV)
        state_HKV = kept * state_HKV + k_HCK.mT @ written_HCV
    return torch.cat(outputs, dim=1).transpose(0, 1)[:length].to(v_THV.dtype)
