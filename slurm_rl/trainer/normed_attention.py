"""Attention that Megatron's cannot stand for: OLMo's norms over all heads, and Gemma 4's norm on values, its keys that
are also values, and its layers without keys.

R rows; G key-value heads and H query heads of size D, on this rank.
"""

import copy
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.nn.functional import rms_norm

from slurm_rl.models.spec import ModelSpec
from slurm_rl.trainer.layers import Norm
from slurm_rl.trainer.packing import Packing


class NormedAttention(torch.nn.Module):
    def __init__(
        self, config: Any, spec: ModelSpec, column: Any, row: Any, core: Any, layer_number: int, **others: Any
    ) -> None:
        super().__init__()
        table, own, eps = spec.layers[layer_number - 1], copy.copy(config), config.layernorm_epsilon
        vars(own).update(spec.by_layer.get(layer_number - 1, {}))
        qkv, size = table["self_attention.linear_qkv.weight"], own.kv_channels
        self._tp, self._size, self._groups, self._eps = others["pg_collection"].tp, size, own.num_query_groups, eps
        self._kinds = len(qkv.parts) - 1  # of rows after a group's queries: a key's and a value's, a key's, or none
        self._wide = "self_attention.q_wide_norm.weight" in table

        common = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}
        common |= {"skip_bias_add": True, "tp_group": self._tp}
        self.linear_qkv = column(config.hidden_size, qkv.shape[0], gather_output=False, **common)
        self.linear_proj = row(config.num_attention_heads * size, config.hidden_size, input_is_parallel=True, **common)
        self.core_attention = core(own, softmax_scale=own.softmax_scale)
        if self._wide:
            self.q_wide_norm = Norm(config, config.num_attention_heads * size, eps)
            self.k_wide_norm = Norm(config, self._groups * size, eps)
        else:
            self.q_layernorm = Norm(config, size, eps)
            self.k_layernorm = Norm(config, size, eps) if self._kinds else torch.nn.Identity()

    def forward(self, hidden_R1D: Tensor, *, packed_seq_params: Packing, **_: Any) -> tuple[Tensor, None]:
        return self.attend(packed_seq_params, *self.project(hidden_R1D)), None

    def project(self, hidden_R1D: Tensor) -> list[Tensor]:
        """The queries, and the keys and values if the layer has any, normed and not yet rotated."""
        mixed, ranks, rank = self.linear_qkv(hidden_R1D)[0].squeeze(1), self._tp.size(), self._tp.rank()
        if not self._kinds:
            return [self.q_layernorm(mixed.unflatten(1, (-1, self._size)))]
        if (sharing := max(ranks // self._groups, 1)) > 1:  # so many ranks have a part of one group's rows
            mixed = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(mixed, self._tp)
            mixed = mixed.chunk(self._groups, dim=1)[rank // sharing]
        mixed_RGHD = mixed.unflatten(1, (max(self._groups // ranks, 1), -1, self._size))
        q, kv = mixed_RGHD.split([mixed_RGHD.shape[2] - self._kinds, self._kinds], dim=2)
        q_RHD, k_RGD, v_RGD = q.flatten(1, 2).chunk(sharing, dim=1)[rank % sharing], kv[:, :, 0], kv[:, :, -1]
        if self._wide:
            return [self._over_heads(q_RHD, self.q_wide_norm), self._over_heads(k_RGD, self.k_wide_norm), v_RGD]
        return [self.q_layernorm(q_RHD), self.k_layernorm(k_RGD), rms_norm(v_RGD, [self._size], None, self._eps)]

    def attend(self, packing: Packing, q_RHD: Tensor, k_RGD: Tensor, v_RGD: Tensor) -> Tensor:
        mixed_RHD = self.core_attention(q_RHD, k_RGD, v_RGD, None, packed_seq_params=packing)
        return self.linear_proj(mixed_RHD.flatten(1)[:, None])[0]

    def _over_heads(self, x_RHD: Tensor, norm: Norm) -> Tensor:
        """An RMSNorm over the heads of all tensor-parallel ranks."""
        ranks, weights = self._tp.size(), norm.weight.view(-1, *x_RHD.shape[1:])
        if ranks == 1:
            return norm(x_RHD.flatten(1)).view(x_RHD.shape)
        squares_R = torch.linalg.vector_norm(x_RHD, dim=(1, 2), dtype=torch.float32).square()
        squares_R = tensor_parallel.reduce_from_tensor_model_parallel_region(squares_R, self._tp)
        squares_R = tensor_parallel.copy_to_tensor_model_parallel_region(squares_R, self._tp)  # adds up the gradients
        scale_R = (squares_R / (ranks * weights[0].numel()) + self._eps).rsqrt()
        return (x_RHD * scale_R[:, None, None]).to(x_RHD.dtype) * weights[self._tp.rank() * len(weights) // ranks]
