"""Chooses each token's experts as the model's own code does, or as the generator did. No token is dropped.

Megatron's router scores a group of experts otherwise than DeepSeek, and replays through a queue that all share.

T tokens, E experts, K of them chosen, G groups.
"""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor
from torch.nn.functional import linear

from slurm_rl.trainer.packing import Packing


class Router(TopKRouter):
    dense = True  # whether it answers with a column for each expert, as Megatron's dispatchers want

    def __init__(self, config: Any, **others: Any) -> None:
        super().__init__(config, **others)
        self._sigmoid = config.moe_router_score_function == "sigmoid"
        if self._sigmoid:  # it sways the choice and not the weights, so it has no gradient
            self.choice_bias = torch.nn.Parameter(torch.empty(self.num_experts), requires_grad=False)

    def forward(self, hidden: Tensor, _mask: None, packed_seq_params: Packing, **_: Any) -> tuple[Tensor, Tensor]:
        """Each token's weights, and its experts."""
        logits_TE = self._logits(hidden.flatten(0, 1))
        scores_TE = logits_TE.sigmoid() if self._sigmoid else logits_TE.softmax(-1)
        chosen_TK = self._choose(scores_TE.detach())
        if (replayed := packed_seq_params.experts_RLK) is not None:
            theirs_TK = replayed[:, self.layer_number - 1].long()
            chosen_TK = theirs_TK.where(theirs_TK >= 0, chosen_TK)
        weights_TK = scores_TE.gather(1, chosen_TK)
        if not self.config.moe_router_pre_softmax:
            weights_TK = weights_TK / (weights_TK.sum(-1, keepdim=True) + 1e-20)
        weights_TK = self._scaled(weights_TK, chosen_TK).float()
        if not self.dense:
            return weights_TK, chosen_TK
        zeros_TE = torch.zeros_like(scores_TE, dtype=weights_TK.dtype)
        return zeros_TE.scatter(1, chosen_TK, weights_TK), zeros_TE.bool().scatter_(1, chosen_TK, True)

    def _logits(self, hidden_TD: Tensor) -> Tensor:
        if self.weight.requires_grad or self.bias is not None:
            return self.gating(hidden_TD)  # it always computes the weight's gradient
        dtype = torch.float64 if self.config.moe_router_dtype == "fp64" else torch.float32
        return linear(hidden_TD.to(dtype), self.weight.to(dtype))

    def _scaled(self, weights_TK: Tensor, _chosen_TK: Tensor) -> Tensor:
        return weights_TK * factor if (factor := self.config.moe_router_topk_scaling_factor) else weights_TK

    def _choose(self, scores_TE: Tensor) -> Tensor:
        if self._sigmoid:
            scores_TE = scores_TE + self.choice_bias
        if groups := self.config.moe_router_num_groups:
            grouped = scores_TE.unflatten(1, (groups, -1))
            merit_TG = grouped.topk(2).values.sum(-1)
            kept = merit_TG.topk(self.config.moe_router_group_topk).indices
            shut_TG = torch.ones_like(merit_TG, dtype=torch.bool).scatter_(1, kept, False)
            scores_TE = grouped.masked_fill(shut_TG[..., None], -torch.inf).flatten(1)
        return scores_TE.topk(self.topk).indices
