"""From tokens to their experts' rows, and back.

Megatron's dispatcher needs Transformer Engine to be fast. Without, it sorts a mask of all experts, moves each peer's
rows for each expert by a copy of their own, and adds a token's rows up by atomic operations, which come in any order
and round after each. This one takes a fixed number of kernels, and adds in FP32.

T tokens of hidden size D, each with K of the R rows; P ranks, with L of the E experts each.
"""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor

from slurm_rl.trainer.kernels import fused, is_recomputing, unread


def install(layer: Any, options: Collection[str], *, only_added: bool) -> None:
    """Gives a layer of experts our dispatcher, unless `options` from trainer.megatron may choose another.

    If its output is `only_added` to the hidden state, no gradient depends on it, and a recomputation leaves it out.
    """
    if not any(re.search("moe_|cuda_graph|batch_invariant", name) for name in options):
        layer.experts.only_added = only_added and not any(name.startswith("recompute_") for name in options)
        layer.token_dispatcher = Dispatcher(layer.config, layer.ep_group, layer.experts.only_added)
        layer.router.dense = False


class Dispatcher(MoETokenDispatcher):
    """Megatron's layer calls these methods in turn."""

    def __init__(self, config: Any, group: Any, only_added: bool) -> None:
        self.config, self._group, self._only_added = config, group, only_added
        self._all_E = torch.arange(config.num_moe_experts + 1, dtype=torch.int16, device=torch.cuda.current_device())

    def dispatch_preprocess(self, hidden: Tensor, chosen_TK: Tensor, weights_TK: Tensor) -> tuple[Tensor, Tensor]:
        expert_R, choice_R = chosen_TK.flatten().short().sort(stable=True)
        self._exchange = _Exchange(torch.searchsorted(expert_R, self._all_E).diff(), self._group, self._all_E)
        rows_TK, self._shape = _inverse(choice_R).view_as(chosen_TK), hidden.shape
        self._way = choice_R // chosen_TK.shape[1], rows_TK, self._exchange
        rows_RD = _Move.apply(hidden.flatten(0, 1), self._way, True, False)
        return rows_RD, _Move.apply(weights_TK.flatten(), (choice_R, rows_TK.view(-1, 1), self._exchange), True, False)

    def token_dispatch(self, rows_RD: Tensor, weights_R: Tensor) -> tuple[Tensor, Tensor]:
        return rows_RD, weights_R

    def dispatch_postprocess(self, rows_RD: Tensor, weights_R: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return rows_RD, self._exchange.counts_PL.sum(0), weights_R

    def combine_preprocess(self, rows_RD: Tensor) -> Tensor:
        return rows_RD

    token_combine = combine_preprocess

    def combine_postprocess(self, rows_RD: Tensor) -> Tensor:
        way = self._way
        del self._way, self._exchange  # or every layer would keep its indices, even while the trainer rests
        return _Move.apply(rows_RD, way, False, self._only_added and is_recomputing()).view(self._shape)


class _Exchange:
    """Takes rows that are sorted by expert to the ranks that have those experts, and sorts them there again.

    With all experts on one rank, the host never waits for the GPU. Otherwise it waits once, for the sizes that NCCL's
    all-to-all must be told, while the GPU gathers the rows.
    """

    def __init__(self, counts_E: Tensor, group: Any, all_E: Tensor) -> None:
        self._group, self._alone, self._all_E = group, group.size() == 1, all_E
        self.counts_PL = own_PL = counts_E.view(group.size(), -1)  # what each rank has for this one's experts
        if not self._alone:
            self.counts_PL = torch.empty_like(own_PL)
            dist.all_to_all_single(self.counts_PL, own_PL, group=group)
            self._sizes_2P = torch.stack([own_PL, self.counts_PL]).sum(2).to("cpu", non_blocking=True)
            self._copied = torch.cuda.Event()
            self._copied.record()

    def there(self, rows_R: Tensor) -> Tensor:
        return rows_R if self._alone else self._swap(rows_R, *self._sizes).index_select(0, self._orders[0])

    def back(self, rows_R: Tensor) -> Tensor:
        return rows_R if self._alone else self._swap(rows_R.index_select(0, self._orders[1]), *self._sizes[::-1])

    def _swap(self, rows_R: Tensor, sent_P: list[int], received_P: list[int]) -> Tensor:
        dist.all_to_all_single(
            arrived_R := rows_R.new_empty(sum(received_P), *rows_R.shape[1:]), rows_R, received_P, sent_P, self._group
        )
        return arrived_R

    @cached_property
    def _sizes(self) -> list[list[int]]:
        self._copied.synchronize()
        return self._sizes_2P.tolist()

    @cached_property
    def _orders(self) -> tuple[Tensor, Tensor]:
        """From the order by rank to that by expert, and back."""
        expert_PL = self._all_E[: self.counts_PL.shape[1]].expand_as(self.counts_PL)
        expert_R = expert_PL.flatten().repeat_interleave(self.counts_PL.flatten(), output_size=sum(self._sizes[1]))
        return (order_R := expert_R.argsort(stable=True)), _inverse(order_R)


def _inverse(order_R: Tensor) -> Tensor:
    return torch.empty_like(order_R).scatter_(0, order_R, torch.arange(len(order_R), device=order_R.device))


class _Move(torch.autograd.Function):
    """Moves tokens to their experts' rows, or back. Each way is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, way: tuple[Tensor, Tensor, _Exchange], outwards: bool, skipped: bool) -> Tensor:
        (token_R, rows_TK, exchange), ctx.back = way, (way, not outwards, False)
        if skipped:
            return unread(x, len(rows_TK), x.shape[1])
        if outwards:
            return exchange.there(x.index_select(0, token_R))
        rows_RD = exchange.back(x.detach())
        return rows_RD.index_select(0, rows_TK[:, 0]) if rows_TK.shape[1] == 1 else _sums(rows_RD, rows_TK)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _Move.apply(grads[0], *ctx.back), None, None, None


@fused
def _sums(rows_RD: Tensor, rows_TK: Tensor) -> Tensor:
    return sum(rows_RD[rows_T].float() for rows_T in rows_TK.unbind(1)).to(rows_RD.dtype)  # type: ignore[union-attr]
