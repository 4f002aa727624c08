"""RoPE and causal attention within each sequence of a pack. Megatron's own refuses packs without Transformer Engine."""

import math
from typing import Any

import torch
from megatron.core.parallel_state import get_context_parallel_rank
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor
from torch.nn.functional import pad, rms_norm
from torch.nn.functional import scaled_dot_product_attention as attend

from slurm_rl.trainer import flash
from slurm_rl.trainer.kernels import fused
from slurm_rl.trainer.layers import parameter
from slurm_rl.trainer.packing import Packing


class PackedAttention(torch.nn.Module):
    _tuned = True

    def __init__(
        self,
        config: Any,
        softmax_scale: float | None = None,
        window: int | None = None,
        rotates: bool = True,
        sinks: bool = False,
        **_: Any,
    ) -> None:
        super().__init__()
        self.window = window  # how many tokens a token sees, itself included; None: all before it
        self._rotates, heads = rotates, config.num_attention_heads // config.tensor_model_parallel_size
        self.sinks = parameter(config, heads, tensor_model_parallel=True) if sinks else None  # a logit without a value
        self.scale, self._cp, self._latent = softmax_scale, config.context_parallel_size, config.multi_latent_attention
        ranks = config.tensor_model_parallel_size * self._cp
        queries_a_key = config.num_attention_heads // math.lcm(config.num_query_groups, ranks)
        size = config.qk_head_dim + config.qk_pos_emb_head_dim if self._latent else config.kv_channels
        tuned = self._tuned and config.bf16
        self._kernel = flash.fastest(size, max(queries_a_key, 1), bool(window), sinks) if tuned else flash.version_2

    def forward(self, q_RHD: Tensor, k_RHD: Tensor, v_RHD: Tensor, mask: None, **others: Any) -> Tensor:
        packing: Packing = others["packed_seq_params"]
        if (copies := self._cp // math.gcd(self._cp, k_RHD.shape[1])) > 1:  # so that every rank gets whole heads
            k_RHD, v_RHD = (x_RHD.repeat_interleave(copies, dim=1) for x_RHD in (k_RHD, v_RHD))
        q_UHD, k_UHD, v_UHD = map(packing.all_tokens, (q_RHD, k_RHD, v_RHD))
        cos_UF, sin_UF = self.turns(packing)
        return self.of_turned(packing, *_turn(q_UHD, k_UHD, v_UHD, cos_UF, sin_UF, self._latent))

    def turns(self, packing: Packing) -> tuple[Any, ...]:
        """RoPE's cosines and sines, or None twice."""
        return tuple(packing.turns(self.window)) if self._rotates else (None, None)

    def of_turned(self, packing: Packing, q_UHD: Tensor, kv_UHD: Tensor) -> Tensor:
        return packing.all_heads(self._attend(packing, q_UHD, *packing.whole_sequences(kv_UHD).chunk(2, dim=1)))

    def _attend(self, packing: Packing, q_UHD: Tensor, k_PHD: Tensor, v_PHD: Tensor) -> Tensor:
        """Causal attention within each sequence. A sequence's queries are those of its last keys."""
        sinks_H = None if self.sinks is None else self.sinks.chunk(self._cp)[get_context_parallel_rank()]
        if q_UHD.is_cuda and q_UHD.dtype == torch.bfloat16:
            if q_UHD.shape[2] <= max(flash.HEAD_SIZES):
                bounds = packing.cu_seqlens_q, packing.cu_seqlens_kv, packing.max_seqlen_q, packing.max_seqlen_kv
                return self._kernel(q_UHD, k_PHD, v_PHD, bounds, self.scale, self.window, sinks_H)
            if not self.window and sinks_H is None:
                apart = q_UHD.split(packing.own_lengths), k_PHD.split(packing.lengths), v_PHD.split(packing.lengths)
                return torch.cat([flash.wide_heads(q, k, v, self.scale) for q, k, v in zip(*apart, strict=True)])
        keys, values = (x_PHD.transpose(0, 1)[None].split(packing.lengths, dim=2) for x_PHD in (k_PHD, v_PHD))
        outputs = []
        for q, k, v in zip(q_UHD.transpose(0, 1)[None].split(packing.own_lengths, dim=2), keys, values, strict=True):
            shared = k.shape[2] - q.shape[2]
            seen = None
            if shared or self.window or sinks_H is not None:
                seen = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(shared)
                seen = seen.triu(shared + 1 - self.window) if self.window else seen
                if sinks_H is not None:  # one more key and value, of zeros, and the sink as that key's bias
                    k, v = (pad(x, (0, 0, 0, 1)) for x in (k, v))
                    bias = seen.to(q.dtype).log().expand(len(sinks_H), -1, -1)
                    seen = torch.cat([bias, sinks_H[:, None, None].expand(-1, q.shape[2], 1)], dim=2)[None]
            outputs.append(attend(q, k, v, seen, is_causal=seen is None, scale=self.scale, enable_gqa=True))
        return torch.cat(outputs, dim=2)[0].transpose(0, 1).contiguous()


class TorchAttention(PackedAttention):
    _tuned = False


class OnePassAttention(SelfAttention):
    """Self-attention that splits, norms and rotates the projection's output in one kernel.

    Megatron passes over the projection's output to split it, again to norm it, and we again to turn it.
    """

    @staticmethod
    def suits(config: Any) -> bool:
        """Whether it can stand in for Megatron's.

        Heads must be whole on each rank from the start, and nothing may come between the passes.
        """
        divided = config.context_parallel_size > 1 or config.num_query_groups < config.tensor_model_parallel_size
        return not (
            divided
            or config.attention_output_gate
            or config.layernorm_zero_centered_gamma
            or config.recompute_granularity == "selective"
            or config.fine_grained_activation_offloading
        )

    def forward(self, hidden_R1D: Tensor, *, packed_seq_params: Packing, **_: Any) -> tuple[Tensor, Tensor | None]:
        heads = self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head
        mixed_RGHD = self.linear_qkv(hidden_R1D)[0].squeeze(1).unflatten(1, heads)
        norms = (self.q_layernorm.weight, self.k_layernorm.weight) if self.config.qk_layernorm else ()
        cos_RF, sin_RF = self.core_attention.turns(packed_seq_params)
        turned = _split_and_turn(mixed_RGHD, cos_RF, sin_RF, norms, self.config.layernorm_epsilon)
        return self.linear_proj(self.core_attention.of_turned(packed_seq_params, *turned).flatten(1)[:, None])


@fused
def _split_and_turn(
    mixed_RGHD: Tensor, cos_RF: Tensor | None, sin_RF: Tensor | None, norms: tuple[Tensor, ...], eps: float
) -> tuple[Tensor, Tensor]:
    """Splits the projection's output, and applies the norms and RoPE.

    Each of G groups has its queries' heads, then a key's and a value's.
    """
    q, k, v = mixed_RGHD.split([mixed_RGHD.shape[2] - 2, 1, 1], dim=2)
    if norms:
        q, k = (rms_norm(x, x.shape[-1:], weight, eps) for x, weight in zip((q, k), norms, strict=True))
    return _turned(q.flatten(1, 2), k.squeeze(2), v.squeeze(2), cos_RF, sin_RF, False)


def _turned(
    q: Tensor, k: Tensor, v: Tensor, cos_UF: Tensor | None, sin_UF: Tensor | None, latent: bool
) -> tuple[Tensor, Tensor]:
    """Applies RoPE.

    The queries, and the keys' heads followed by the values'. Latent attention pairs neighbours at a head's end, and all
    others pair the two halves of its beginning.
    """
    if cos_UF is None or sin_UF is None:
        return q.clone(memory_format=torch.contiguous_format), torch.cat([k, v], dim=1)
    cos, sin, width = cos_UF[:, None], sin_UF[:, None], 2 * cos_UF.shape[1]

    def turned(x: Tensor) -> Tensor:
        if latent:
            a, b, rest = x[..., -width::2], x[..., 1 - width :: 2], x[..., :-width]
        else:
            a, b, rest = x[..., : width // 2], x[..., width // 2 : width], x[..., width:]
        return torch.cat([(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype), rest], dim=-1)

    return turned(q), torch.cat([turned(k), v], dim=1)


_turn = fused(_turned)
