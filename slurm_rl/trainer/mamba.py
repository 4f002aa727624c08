"""Mamba-2 (arXiv 2405.21060) over a pack, each sequence from a state of zeros. Megatron's needs mamba-ssm and a GPU.

T tokens; G groups, each with H heads of size D and a state of size S; N chunks of C tokens.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus
from torch.utils.checkpoint import checkpoint

from slurm_rl.trainer.layers import parameter
from slurm_rl.trainer.packing import Packing

CHUNK = 64
STRETCH = 64 * CHUNK  # so many tokens are computed at once, and again in the backward pass


class Mamba(torch.nn.Module):
    def __init__(self, config: Any, column: Any, row: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        groups, heads, tp = config.mamba_num_groups, config.mamba_num_heads, pg_collection.tp.size()
        inner, state = heads // groups * config.mamba_head_dim, config.mamba_state_dim
        self._cp, self._eps, self._xbc = pg_collection.cp, config.layernorm_epsilon, [inner, state, state]
        self._widths = [inner, sum(self._xbc), heads // groups]  # of one group's rows

        common = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}
        common |= {"skip_bias_add": True, "tp_group": pg_collection.tp}
        self.linear_in = column(config.hidden_size, groups * sum(self._widths), gather_output=False, **common)
        self.linear_out = row(groups * inner, config.hidden_size, input_is_parallel=True, **common)
        channels, divided = groups // tp * sum(self._xbc), {"tensor_model_parallel": True}
        self.conv = parameter(config, channels, 1, config.linear_conv_kernel_dim, **divided)
        self.conv_bias = parameter(config, channels, **divided)
        self.A_log, self.D = (parameter(config, heads // tp, fp32=True, **divided) for _ in range(2))
        self.dt_bias = parameter(config, heads // tp, **divided)
        self.norm = parameter(config, groups // tp * inner, **divided)

    def forward(self, hidden: Tensor, packed_seq_params: Packing, **_: Any) -> tuple[Tensor, None]:
        packing, (inner, size, _size), heads = packed_seq_params, self._xbc, self._widths[2]
        rows = packing.all_tokens(self.linear_in(hidden)[0][:, 0].unflatten(1, (-1, sum(self._widths))))
        projected = packing.whole_sequences(rows)
        before = projected.new_zeros(self.conv.shape[-1] - 1, *projected.shape[1:])
        state, outputs = before.new_zeros(rows.shape[1], heads, inner // heads, size, dtype=torch.float32), []
        for piece, position_T in zip(projected.split(STRETCH), packing.position_P.split(STRETCH), strict=True):
            inputs = before, piece, position_T, state
            output, state = checkpoint(self._stretch, *inputs, use_reentrant=False, preserve_rng_state=False)
            before = piece[len(piece) - len(before) :]
            outputs.append(output)
        mixed = packing.own_rows(torch.cat(outputs))
        return self.linear_out(packing.all_heads(mixed).flatten(1)[:, None])

    def _stretch(self, before: Tensor, projected: Tensor, position_T: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of some tokens, and the state after them. The convolution also reads the rows `before`."""
        length, groups, _ = projected.shape
        conv, conv_bias, a_log, skip, dt_bias, norm = (
            one.chunk(self._cp.size())[self._cp.rank()].float().unflatten(0, (groups, -1))
            for one in (self.conv[:, 0], self.conv_bias, self.A_log, self.D, self.dt_bias, self.norm)
        )
        gate, xbc, dt_TGH = projected.split(self._widths, dim=-1)
        xbc, convolved = torch.cat([before.split(self._widths, dim=-1)[1], xbc]), conv_bias
        for tap in range(len(before) + 1):
            within_T11 = (position_T >= len(before) - tap)[:, None, None]
            convolved = torch.addcmul(convolved, xbc[tap : tap + length] * within_T11, conv[..., tap])
        x, b_TGS, c_TGS = silu(convolved).split(self._xbc, dim=-1)
        x_TGHD, dt_TGH = x.unflatten(2, (self._widths[2], -1)), softplus(dt_TGH + dt_bias)
        y_TGHD, state = scan(x_TGHD * dt_TGH[..., None], b_TGS, c_TGS, -a_log.exp() * dt_TGH, position_T, state)
        gated = (y_TGHD + skip[..., None] * x_TGHD).flatten(2) * silu(gate.float())
        return (rms_norm(gated, gated.shape[-1:], None, self._eps) * norm).to(projected.dtype), state


def scan(
    x_TGHD: Tensor, b_TGS: Tensor, c_TGS: Tensor, decay_TGH: Tensor, position_T: Tensor, state_GHDS: Tensor
) -> tuple[Tensor, Tensor]:
    """For each token: S = 0 at position 0, then S = exp(decay) S + x b, and the output is S c.

    Also returns the last S, which is right if T is a whole number of chunks.
    """
    length = len(position_T)
    x_NCGHD, b_NCGS, c_NCGS, decay_NCGH, position_NC = (
        pad(one, (*[0, 0] * (one.ndim - 1), 0, -length % CHUNK)).unflatten(0, (-1, CHUNK))
        for one in (x_TGHD, b_TGS, c_TGS, decay_TGH, position_T)
    )
    x_NGHCD, elapsed_NGHC = x_NCGHD.movedim(1, 3), decay_NCGH.movedim(1, 3).cumsum(3)
    index_C = torch.arange(CHUNK, device=position_T.device)
    gap_CC = index_C[:, None] - index_C
    unseen_N11CC = ((gap_CC < 0) | (gap_CC > position_NC[..., None]))[:, None, None]
    faded_NGHCC = (elapsed_NGHC[..., None] - elapsed_NGHC[..., None, :]).masked_fill(unseen_N11CC, -torch.inf).exp()
    within_NGHCD = (torch.einsum("ntgs,nugs->ngtu", c_NCGS, b_NCGS)[:, :, None] * faded_NGHCC) @ x_NGHCD
    added_NGHDS = torch.einsum("nghcd,ncgs->nghds", x_NGHCD * faded_NGHCC[..., -1, :, None], b_NCGS)

    # What is left of the state with which its chunk began: nothing, for a token whose sequence began later.
    left_NGHC = elapsed_NGHC.masked_fill((position_NC <= index_C)[:, None, None], -torch.inf)
    steps_GHN = pad(left_NGHC[..., -1].movedim(0, 2), (1, 0))
    kept_GHNN = steps_GHN[..., None].expand(*steps_GHN.shape, steps_GHN.shape[-1]).tril(-1).cumsum(2).exp().tril()
    states = torch.einsum("ghnm,mghds->nghds", kept_GHNN, torch.cat([state_GHDS[None], added_NGHDS]))
    recalled_NGHCD = torch.einsum("ncgs,nghds->nghcd", c_NCGS, states[:-1]) * left_NGHC.exp()[..., None]
    return (within_NGHCD + recalled_NGHCD).movedim(3, 1).flatten(0, 1)[:length], states[-1].clone()
