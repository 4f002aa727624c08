"""A rank's experts, computed together. Megatron's grouped ones need Transformer Engine.

T rows, in the order of their E experts; I input and O output features.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor
from torch.nn.functional import embedding, grouped_mm

from slurm_rl.trainer.kernels import add_weight_gradient, fused
from slurm_rl.trainer.packing import to_device

# A matrix of at most this size takes less time to copy, for one grouped product, than a product takes to launch.
SMALL_EXPERT = 2**24


class Experts(SequentialMLP):
    def forward(self, hidden_TD: Tensor, counts_E: Tensor, scores_T: Tensor) -> tuple[Tensor, None]:
        counts, config = counts_E.tolist(), self.config
        ends_E = to_device(counts, torch.int32, hidden_TD.device).cumsum(0, dtype=torch.int32)
        wide = _Products.apply(hidden_TD, counts, ends_E, *(one.linear_fc1.weight for one in self.local_experts))
        if config.add_bias_linear:
            rows_T = torch.arange(len(wide), dtype=torch.int32, device=wide.device)
            expert_T = torch.searchsorted(ends_E, rows_T, right=True)
            wide = wide + embedding(expert_T, torch.stack([one.linear_fc1.bias for one in self.local_experts]))
        if config.bias_activation_fusion:
            narrow = weighted_bias_swiglu_impl(wide, None, scores_T[:, None])
        else:
            glu = config.gated_linear_unit, config.activation_func_clamp_value, config.glu_linear_offset
            narrow = _activated(wide, scores_T, config.activation_func, *glu)
        out = _Products.apply(narrow, counts, ends_E, *(one.linear_fc2.weight for one in self.local_experts))
        if config.add_bias_linear:
            biases = embedding(expert_T, torch.stack([one.linear_fc2.bias for one in self.local_experts]))
            out = torch.addcmul(out, biases, scores_T[:, None].to(out.dtype))
        return out, None


@fused
def _activated(
    wide: Tensor,
    scores_T: Tensor,
    function: Callable[[Tensor], Tensor],
    gated: bool,
    limit: float | None,
    offset: float,
) -> Tensor:
    if not gated:
        return (function(wide.float()) * scores_T[:, None]).to(wide.dtype)
    gate, up = wide.float().chunk(2, dim=1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (function(gate) * (up + offset) * scores_T[:, None]).to(wide.dtype)


class _Products(torch.autograd.Function):
    """Multiplies each expert's rows by its matrix.

    Keeps no stacked copy of the weights for the backward pass, and adds to Megatron's sums of their gradients.
    """

    @staticmethod
    def forward(ctx: Any, input_TI: Tensor, counts: list[int], ends_E: Tensor, *weights_OI: Tensor) -> Tensor:
        ctx.save_for_backward(input_TI, ends_E)
        ctx.counts, ctx.weights, first = counts, weights_OI, weights_OI[0]
        aligned = first.dtype == torch.bfloat16 and not any(size % 8 for size in first.shape)
        ctx.grouped = aligned and first.numel() <= SMALL_EXPERT and len(input_TI)
        if ctx.grouped:
            return grouped_mm(input_TI, torch.stack(weights_OI).mT, offs=ends_E)
        return _one_by_one(input_TI, counts, [one.T for one in weights_OI])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (input_TI, ends_E), grad_TO, counts = ctx.saved_tensors, grads[0].contiguous(), ctx.counts
        if ctx.grouped:
            for weight, count, grad_OI in zip(
                ctx.weights, counts, grouped_mm(grad_TO.T, input_TI, offs=ends_E), strict=True
            ):
                if count:
                    weight.main_grad.add_(grad_OI)
            grad_TI = grouped_mm(grad_TO, torch.stack(ctx.weights), offs=ends_E)
        else:
            for weight, rows, grad in zip(ctx.weights, input_TI.split(counts), grad_TO.split(counts), strict=True):
                add_weight_gradient(rows, grad, weight.main_grad)
            grad_TI = _one_by_one(grad_TO, counts, ctx.weights)
        return grad_TI, None, None, *[None] * len(counts)


def _one_by_one(left_TI: Tensor, counts: list[int], rights_IO: Sequence[Tensor]) -> Tensor:
    result_TO = left_TI.new_empty(len(left_TI), rights_IO[0].shape[1])
    for rows, right, out in zip(left_TI.split(counts), rights_IO, result_TO.split(counts), strict=True):
        torch.mm(rows, right, out=out)
    return result_TO
