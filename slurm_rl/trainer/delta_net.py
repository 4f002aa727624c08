"""A layer of Gated DeltaNet: projections, a short convolution and gates around the delta rule.

Megatron's own takes packs only on a GPU, and computes a shared prompt for each of its sequences.

P tokens in U rows, G key heads with W features each, H value heads of size V; A taps of the convolution.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus

from slurm_rl.trainer import delta_rule
from slurm_rl.trainer.kernels import fused
from slurm_rl.trainer.layers import Norm, parameter
from slurm_rl.trainer.packing import Packing


class DeltaNet(torch.nn.Module):
    def __init__(self, config: Any, column: Any, row: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        groups, heads, tp = config.linear_num_key_heads, config.linear_num_value_heads, pg_collection.tp.size()
        key, value, ratio = config.linear_key_head_dim, config.linear_value_head_dim, heads // groups
        self._cp, self._key, self._eps = pg_collection.cp, key, config.layernorm_epsilon
        self._widths = [2 * key + ratio * value, ratio * value, ratio, ratio]  # of one key head's rows
        own = groups // tp // self._cp.size()
        self._rule = delta_rule.fastest(own, own * ratio, key, value) if config.bf16 else delta_rule.in_torch

        common = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}
        common |= {"skip_bias_add": True, "tp_group": pg_collection.tp}
        self.linear_in = column(config.hidden_size, groups * sum(self._widths), gather_output=False, **common)
        self.linear_out = row(heads * value, config.hidden_size, input_is_parallel=True, **common)
        channels, taps = groups // tp * self._widths[0], config.linear_conv_kernel_dim
        self.conv = parameter(config, channels, 1, taps, tensor_model_parallel=True)
        self.A_log = parameter(config, heads // tp, fp32=True, tensor_model_parallel=True)
        self.dt_bias = parameter(config, heads // tp, tensor_model_parallel=True)
        self.norm = Norm(config, value, config.layernorm_epsilon, zero_centered=False, fp32=True)

    def forward(self, hidden: Tensor, packed_seq_params: Packing, **_: Any) -> tuple[Tensor, None]:
        packing, cp = packed_seq_params, self._cp
        projected = packing.all_tokens(self.linear_in(hidden)[0].squeeze(1).unflatten(1, (-1, sum(self._widths))))
        qkv, gate, *gates = projected.split(self._widths, dim=-1)
        qkv, write, forget = map(packing.whole_sequences, (qkv, *gates))
        conv, a_log, dt_bias = (one.chunk(cp.size())[cp.rank()] for one in (self.conv, self.A_log, self.dt_bias))
        q, k, v = _convolved(qkv, packing.position_P, conv, self._key)
        decay_PH = -a_log.float().exp() * softplus(forget.flatten(1).float() + dt_bias)
        write_PH = write.flatten(1).float().sigmoid()
        out = self._rule(q, k, v.view(len(v), len(a_log), -1), decay_PH, write_PH, packing.starts)
        mixed = _gated(packing.own_rows(out), gate, self.norm.weight, self._eps)
        return self.linear_out(packing.all_heads(mixed).flatten(1)[:, None])


@fused
def _convolved(qkv_PGW: Tensor, position_P: Tensor, conv: Tensor, key: int) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys of length 1, and values, from a causal convolution within each sequence."""
    (length, groups, width), taps = qkv_PGW.shape, conv.shape[-1]
    padded, conv_GWA = pad(qkv_PGW, (0, 0, 0, 0, taps - 1, 0)).float(), conv.float().view(groups, width, taps)
    terms = [
        padded[tap : tap + length].where((position_P >= taps - 1 - tap)[:, None, None], 0) * conv_GWA[..., tap]
        for tap in range(taps)
    ]
    q, k, v = silu(sum(terms[1:], terms[0])).split([key, key, width - 2 * key], dim=-1)
    return _unit(q).to(qkv_PGW.dtype), _unit(k).to(qkv_PGW.dtype), v.to(qkv_PGW.dtype).contiguous()


@fused
def _gated(out_UHV: Tensor, gate: Tensor, weight_V: Tensor, eps: float) -> Tensor:
    normed_UHV = rms_norm(out_UHV.float(), weight_V.shape, weight_V, eps)
    return (normed_UHV * silu(gate.reshape_as(out_UHV).float())).to(out_UHV.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
