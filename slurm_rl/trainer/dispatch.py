"""From tokens to their experts' rows, and back.

Megatron's dispatcher needs Transformer Engine to be fast. Without, it sorts a mask of all experts, moves each peer's
rows for each expert by a copy of their own, and adds a token's rows up by atomic operations, which come in any order
and round after each. This one takes a fixed number of kernels, and adds in FP32.

T tokens of hidden size D, each with K of the R rows; P ranks, with L of the E experts each.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor

from slurm_rl.trainer.kernels import fused


def install(layer: Any, options: Iterable[str]) -> None:
    """Gives a layer of experts our dispatcher, unless `options` from trainer.megatron may choose another."""
    if not any(re.search("moe_|cuda_graph|batch_invariant", name) for name in options):
        layer.token_dispatcher, layer.router.dense = Dispatcher(layer.config, layer.ep_group), False


class Dispatcher(MoETokenDispatcher):
    """Megatron's layer calls these methods in turn.

    With all experts on one rank, the host never waits for the GPU. Otherwise it waits once, for the sizes that NCCL's
    all-to-all must be told, while the GPU sorts the rows.
    """

    def __init__(self, config: Any, group: Any) -> None:
        self.config, self._group, self._ranks = config, group, group.size()
        self._experts_E = torch.arange(
            config.num_moe_experts + 1, dtype=torch.int16, device=torch.cuda.current_device()
        )

    def dispatch_preprocess(self, hidden: Tensor, chosen_TK: Tensor, weights_TK: Tensor) -> tuple[Tensor, Tensor]:
        expert_R, choice_R = chosen_TK.flatten().short().sort(stable=True)
        self._counts_E = torch.searchsorted(expert_R, self._experts_E).diff()
        if self._ranks > 1:
            self._coming_PL = all_to_all(self._group, self._counts_E).view(self._ranks, -1)
            sizes_2P = torch.stack([self._counts_E.view_as(self._coming_PL), self._coming_PL]).sum(2)
            self._sizes_2P, self._copied = sizes_2P.to("cpu", non_blocking=True), torch.cuda.Event()
            self._copied.record()
        self._shape, self._places = (
            hidden.shape,
            (choice_R // chosen_TK.shape[1], _inverse(choice_R).view_as(chosen_TK)),
        )
        return _Move.apply(hidden.flatten(0, 1), *self._places, True), weights_TK.flatten().gather(0, choice_R)

    def token_dispatch(self, rows_RD: Tensor, weights_R: Tensor) -> tuple[Tensor, Tensor]:
        if self._ranks == 1:
            return rows_RD, weights_R
        self._copied.synchronize()
        self._sent_P, self._received_P = self._sizes_2P.tolist()
        sizes = self._received_P, self._sent_P
        return all_to_all(self._group, rows_RD, *sizes), all_to_all(self._group, weights_R, *sizes)

    def dispatch_postprocess(self, rows_RD: Tensor, weights_R: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows arrive by rank, and are sorted by expert."""
        if self._ranks == 1:
            return rows_RD, self._counts_E, weights_R
        own_PL = self._experts_E[: self._coming_PL.shape[1]].expand_as(self._coming_PL)
        expert_R = own_PL.flatten().repeat_interleave(self._coming_PL.flatten(), output_size=len(rows_RD))
        order_R = expert_R.argsort(stable=True)
        self._order = order_R, _inverse(order_R)[:, None]
        return _Move.apply(rows_RD, *self._order, True), self._coming_PL.sum(0), weights_R.gather(0, order_R)

    def combine_preprocess(self, rows_RD: Tensor) -> Tensor:
        return rows_RD if self._ranks == 1 else _Move.apply(rows_RD, *self._order, False)

    def token_combine(self, rows_RD: Tensor) -> Tensor:
        return rows_RD if self._ranks == 1 else all_to_all(self._group, rows_RD, self._sent_P, self._received_P)

    def combine_postprocess(self, rows_RD: Tensor) -> Tensor:
        return _Move.apply(rows_RD, *self._places, False).view(self._shape)


def _inverse(order_R: Tensor) -> Tensor:
    return torch.empty_like(order_R).scatter_(0, order_R, torch.arange(len(order_R), device=order_R.device))


class _Move(torch.autograd.Function):
    """Moves tokens to their rows, or back. Each way is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token_R: Tensor, rows_TK: Tensor, outwards: bool) -> Tensor:
        ctx.back = token_R, rows_TK, not outwards
        if outwards or rows_TK.shape[1] == 1:
            return x.index_select(0, token_R if outwards else rows_TK[:, 0])
        return _sums(x.detach(), rows_TK)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _Move.apply(grads[0], *ctx.back), None, None, None


@fused
def _sums(rows_RD: Tensor, rows_TK: Tensor) -> Tensor:
    return sum(rows_RD[rows_T].float() for rows_T in rows_TK.unbind(1)).to(rows_RD.dtype)  # type: ignore[union-attr]
