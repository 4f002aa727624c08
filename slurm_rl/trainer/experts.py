"""A rank's experts, computed together. Megatron's grouped ones need Transformer Engine.

T rows, in the order of their E experts; I input and O output features.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor
from torch.nn.functional import embedding, grouped_mm

from slurm_rl.trainer.kernels import add_weight_gradient, fused, is_recomputing, unread

# Up to this size, one grouped product is faster than a product for each matrix, which adds its gradient up by itself.
SMALL_EXPERT = 2**24


class Experts(SequentialMLP):
    only_added = False  # see `dispatch.install`

    def named_modules(self, *arguments: Any, **named: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """Lists the last expert first. Megatron fills its buffers backwards, so there they then lie in order."""
        return reversed(list(super().named_modules(*arguments, **named)))

    @functools.cached_property
    def _weights(self) -> list[list[Tensor]]:
        return [[getattr(one, name).weight for one in self.local_experts] for name in ("linear_fc1", "linear_fc2")]

    def forward(self, hidden_TD: Tensor, counts_E: Tensor, scores_T: Tensor) -> tuple[Tensor, None]:
        config, (first, second) = self.config, self._weights
        on_device_E = counts_E.to(hidden_TD.device, non_blocking=True)
        aligned = first[0].dtype == torch.bfloat16 and not any(size % 8 for size in first[0].shape + second[0].shape)
        ends_E = on_device_E.cumsum(0, dtype=torch.int32)
        sizes: Any
        if aligned and first[0].numel() <= SMALL_EXPERT and len(hidden_TD):
            product, sizes = _Grouped.apply, (ends_E, on_device_E)
        else:
            product, sizes = _OneByOne.apply, counts_E.tolist()
        wide = product(hidden_TD, sizes, False, *first)
        if config.add_bias_linear:
            rows_T = torch.arange(len(wide), dtype=torch.int32, device=wide.device)
            expert_T = torch.searchsorted(ends_E, rows_T, right=True)
            wide = wide + embedding(expert_T, torch.stack([one.linear_fc1.bias for one in self.local_experts]))
        if config.bias_activation_fusion:
            narrow = weighted_bias_swiglu_impl(wide, None, scores_T[:, None])
        else:
            glu = config.gated_linear_unit, config.activation_func_clamp_value, config.glu_linear_offset
            narrow = _activated(wide, scores_T, config.activation_func, *glu)
        out = product(narrow, sizes, self.only_added and is_recomputing(), *second)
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


class _Grouped(torch.autograd.Function):
    """Multiplies each expert's rows by its matrix, without the host knowing how many it has.

    Adds to Megatron's sums of the weights' gradients.
    """

    @staticmethod
    def forward(ctx: Any, input_TI: Tensor, sizes: tuple[Tensor, Tensor], skipped: bool, *weights_OI: Tensor) -> Tensor:
        ctx.save_for_backward(input_TI, *sizes)
        ctx.weights = weights_OI
        if skipped:
            return unread(input_TI, len(input_TI), len(weights_OI[0]))
        return grouped_mm(input_TI, _stacked(weights_OI).mT, offs=sizes[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (input_TI, ends_E, counts_E), grad_TO, weights = ctx.saved_tensors, grads[0].contiguous(), ctx.weights
        totals, grad_EOI = [one.main_grad for one in weights], grouped_mm(grad_TO.T, input_TI, offs=ends_E)
        _add_where_used(totals_EOI := _stacked(totals), grad_EOI, counts_E)
        if totals_EOI.data_ptr() != totals[0].data_ptr():
            torch._foreach_copy_(totals, totals_EOI.unbind())
        return grouped_mm(grad_TO, _stacked(weights), offs=ends_E), None, None, *[None] * len(weights)


def _stacked(matrices_OI: Sequence[Tensor]) -> Tensor:
    """A view of the matrices as one tensor where they lie evenly spaced in one buffer, and else a copy."""
    first, last, places = matrices_OI[0], matrices_OI[-1], [one.data_ptr() for one in matrices_OI]
    gap = places[1] - places[0] if places[1:] else first.nbytes
    shared = first.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
    if shared and gap > 0 and places == list(range(places[0], places[-1] + 1, gap)):
        return first.as_strided((len(places), *first.shape), (gap // first.itemsize, *first.stride()))
    return torch.stack(list(matrices_OI))


@fused
def _add_where_used(totals_EOI: Tensor, grad_EOI: Tensor, counts_E: Tensor) -> None:
    """The product leaves the gradient of an expert without rows unwritten."""
    totals_EOI += grad_EOI.where(counts_E[:, None, None] > 0, 0)


class _OneByOne(torch.autograd.Function):
    """The same by a product for each expert."""

    @staticmethod
    def forward(ctx: Any, input_TI: Tensor, counts: list[int], skipped: bool, *weights_OI: Tensor) -> Tensor:
        ctx.save_for_backward(input_TI)
        ctx.counts, ctx.weights = counts, weights_OI
        if skipped:
            return unread(input_TI, len(input_TI), len(weights_OI[0]))
        return _one_by_one(input_TI, counts, [one.T for one in weights_OI])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (input_TI,), grad_TO, counts = ctx.saved_tensors, grads[0].contiguous(), ctx.counts
        for weight, rows, grad in zip(ctx.weights, input_TI.split(counts), grad_TO.split(counts), strict=True):
            add_weight_gradient(rows, grad, weight.main_grad)
        return _one_by_one(grad_TO, counts, ctx.weights), None, None, *[None] * len(counts)


def _one_by_one(left_TI: Tensor, counts: list[int], rights_IO: Sequence[Tensor]) -> Tensor:
    result_TO = left_TI.new_empty(len(left_TI), rights_IO[0].shape[1])
    for rows, right, out in zip(left_TI.split(counts), rights_IO, result_TO.split(counts), strict=True):
        torch.mm(rows, right, out=out)
    return result_TO
