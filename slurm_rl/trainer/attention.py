"""RoPE and causal attention within each sequence of a pack. Megatron's own refuses packs without Transformer Engine."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as attend

from slurm_rl.trainer import flash
from slurm_rl.trainer.kernels import fused
from slurm_rl.trainer.packing import Packing


class PackedAttention(torch.nn.Module):
    _tuned = True

    def __init__(self, config: Any, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale, self._cp, self._latent = softmax_scale, config.context_parallel_size, config.multi_latent_attention
        ranks = config.tensor_model_parallel_size * self._cp
        queries_a_key = config.num_attention_heads // math.lcm(config.num_query_groups, ranks)
        size = config.qk_head_dim + config.qk_pos_emb_head_dim if self._latent else config.kv_channels
        self._kernel = flash.fastest(size, max(queries_a_key, 1)) if self._tuned and config.bf16 else flash.version_2

    def forward(self, q_RHD: Tensor, k_RHD: Tensor, v_RHD: Tensor, mask: None, **others: Any) -> Tensor:
        packing: Packing = others["packed_seq_params"]
        if (copies := self._cp // math.gcd(self._cp, k_RHD.shape[1])) > 1:  # so that every rank gets whole heads
            k_RHD, v_RHD = (x_RHD.repeat_interleave(copies, dim=1) for x_RHD in (k_RHD, v_RHD))
        (q_UHD, k_UHD, v_UHD), (cos_UF, sin_UF) = map(packing.all_tokens, (q_RHD, k_RHD, v_RHD)), packing.turns_2UF
        q_UHD, kv_UHD = _turn(q_UHD, k_UHD, v_UHD, cos_UF, sin_UF, self._latent)
        return packing.all_heads(self._attend(packing, q_UHD, *packing.whole_sequences(kv_UHD).chunk(2, dim=1)))

    def _attend(self, packing: Packing, q_UHD: Tensor, k_PHD: Tensor, v_PHD: Tensor) -> Tensor:
        """A sequence's queries are those of its last keys."""
        if q_UHD.is_cuda and q_UHD.dtype == torch.bfloat16:
            bounds = packing.cu_seqlens_q, packing.cu_seqlens_kv, packing.max_seqlen_q, packing.max_seqlen_kv
            return self._kernel(q_UHD, k_PHD, v_PHD, bounds, self.scale)
        keys, values = (x_PHD.transpose(0, 1)[None].split(packing.lengths, dim=2) for x_PHD in (k_PHD, v_PHD))
        outputs = []
        for q, k, v in zip(q_UHD.transpose(0, 1)[None].split(packing.own_lengths, dim=2), keys, values, strict=True):
            shared = k.shape[2] - q.shape[2]
            seen = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(shared) if shared else None
            outputs.append(attend(q, k, v, seen, is_causal=not shared, scale=self.scale, enable_gqa=True))
        return torch.cat(outputs, dim=2)[0].transpose(0, 1).contiguous()


class TorchAttention(PackedAttention):
    _tuned = False


@fused
def _turn(q: Tensor, k: Tensor, v: Tensor, cos_UF: Tensor, sin_UF: Tensor, latent: bool) -> tuple[Tensor, Tensor]:
    """The queries, and the keys' heads followed by the values'. Latent attention pairs neighbours at a head's end,
    and all others pair the two halves of its beginning."""
    cos, sin, units = cos_UF[:, None], sin_UF[:, None], 2 * cos_UF.shape[1]

    def turned(x: Tensor) -> Tensor:
        if latent:
            a, b, rest = x[..., -units::2], x[..., 1 - units :: 2], x[..., :-units]
        else:
            a, b, rest = x[..., : units // 2], x[..., units // 2 : units], x[..., units:]
        return torch.cat([(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype), rest], dim=-1)

    return turned(q), torch.cat([turned(k), v], dim=1)
