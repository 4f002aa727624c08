"""A pack as one rank computes it.

Tokens with which a sequence begins just as the one before it did, such as a group's prompt, are computed once: they
have one row for all. Context parallelism gives each rank a stretch of the rows. Around attention the ranks trade, so
that each has all rows, for some of the heads.

T tokens of the pack and P with padding; U rows, R = U / cp on this rank; L layers, and K experts a token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.nn.functional import embedding

from slurm_rl.rundir.batch import Pack
from slurm_rl.trainer.ranks import Ranks


def shared_lengths(pack: Pack) -> np.ndarray:
    """How many tokens each sequence takes over from the one before. Its last is always its own."""
    starts, shared_S = np.append(0, pack.lengths_S.cumsum()), np.zeros_like(pack.lengths_S)
    for index in range(1, len(shared_S)):
        count = min(pack.lengths_S[index - 1], pack.lengths_S[index] - 1)
        before, now = (slice(start, start + count) for start in starts[index - 1 : index + 1])
        differs = pack.tokens_T[before] != pack.tokens_T[now]
        if pack.experts_TLK is not None:
            differs |= (pack.experts_TLK[before] != pack.experts_TLK[now]).any((1, 2))
        if pack.image_T is not None:
            differs |= pack.image_T[before] != pack.image_T[now]
        shared_S[index] = np.append(differs, True).argmax()
    return shared_S


def _images(pack: Pack) -> list[list[int]]:
    """The first and the last token of each image."""
    if pack.image_T is None or pack.image_row_T is None or not len(places_N := np.flatnonzero(pack.image_T)):
        return []
    begins_N = pack.image_row_T[places_N] == 0
    return np.stack([places_N[begins_N], places_N[np.roll(begins_N, -1)]], axis=1).tolist()


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copies values to the device, without waiting for what the GPU is doing."""
    tensor = torch.tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@dataclass(kw_only=True)
class Packing(PackedSeqParams):
    """The layout of a micro-batch's tokens on this rank.

    Megatron hands this to every attention layer and router, also when it recomputes them.
    """

    lengths: list[int]  # with padding, which ends the last sequence and so is attended to by nothing
    own_lengths: list[int]  # without what is shared
    tokens_R: Tensor
    place_T: Tensor  # of each token among this rank's rows, or -1
    row_P: Tensor
    turns_2UF: list[Tensor]  # for each kind of RoPE, the cosine and sine by which it turns each of its F pairs
    experts_RLK: Tensor | None  # that the generator chose, or -1; only this tensor-parallel rank's shard of R
    pack: Pack
    source_R: np.ndarray  # each row's place among the pack's tokens
    # For each image: its first row, the first token of its sequence, and its own first and last token.
    image_spans: list[tuple[int, int, int, int]]
    deepstack: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # rows, and what each first layer adds to them

    @classmethod
    def of(
        cls, pack: Pack, ranks: Ranks, frequencies_F: list[Tensor], alignment: int = 1, axes_F: Sequence[int] = ()
    ) -> "Packing":
        """Lays out a micro-batch. Each tensor-parallel rank gets a multiple of `alignment` rows."""
        tp, cp, count = ranks.parallel.tp, ranks.parallel.cp, len(pack.tokens_T)
        shared_S, padded_S = shared_lengths(pack), pack.lengths_S.copy()
        padded_S[-1] += (shared_S.sum() - count) % (tp * cp * alignment)
        bounds, own_bounds = (np.append(0, one.cumsum()) for one in (padded_S, padded_S - shared_S))
        position_P = np.arange(bounds[-1]) - bounds[:-1].repeat(padded_S)
        own_P = position_P >= shared_S.repeat(padded_S)
        row_P = own_P.cumsum() - 1
        for before, start, shared in zip(bounds, bounds[1:], shared_S[1:], strict=False):
            row_P[start : start + shared] = row_P[before : before + shared]
        source_U = own_P.nonzero()[0].clip(max=count - 1)  # padding repeats the last token
        source_R = source_U.reshape(cp, -1)[ranks.cp]
        place_T = row_P[:count] - ranks.cp * len(source_R)

        def tensor(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
            return to_device(values, dtype, ranks.device)

        experts, position_UF = pack.experts_TLK, tensor(position_P[own_P], torch.float32)[:, None]
        if pack.position_T3 is not None:
            position_UF = tensor(pack.position_T3[source_U], torch.float32)[:, tensor(axes_F)]
        angles_UF = [position_UF * one for one in frequencies_F]
        spans = [
            (row_P[first], first - position_P[first], first, last) for first, last in _images(pack) if own_P[first]
        ]
        return cls(
            qkv_format="thd",
            cu_seqlens_q=tensor(own_bounds, torch.int32),
            cu_seqlens_kv=tensor(bounds, torch.int32),
            max_seqlen_q=int((padded_S - shared_S).max()),
            max_seqlen_kv=int(padded_S.max()),
            lengths=padded_S.tolist(),
            own_lengths=(padded_S - shared_S).tolist(),
            tokens_R=tensor(pack.tokens_T[source_R]),
            place_T=tensor(np.where((place_T >= 0) & (place_T < len(source_R)), place_T, -1)),
            row_P=tensor(row_P),
            turns_2UF=[torch.stack([one.cos(), one.sin()]) for one in angles_UF],
            experts_RLK=None if experts is None else tensor(experts[source_R.reshape(tp, -1)[ranks.tp]], torch.int16),
            pack=pack,
            source_R=source_R,
            image_spans=np.array(spans).tolist(),
        )

    def turns(self, window: int | None) -> Tensor:
        """The cosines and sines for a layer. Those with a window have the last kind of RoPE."""
        return self.turns_2UF[-1 if window else 0]

    def whole_sequences(self, x_UHD: Tensor) -> Tensor:
        """Each sequence's own rows, with shared rows repeated.

        Unlike indexing, an embedding adds their gradients up in FP32.
        """
        if len(x_UHD) == len(self.row_P):
            return x_UHD
        return embedding(self.row_P, x_UHD.flatten(1)).unflatten(1, x_UHD.shape[1:])

    def own_rows(self, x_PHD: Tensor) -> Tensor:
        """The U rows again: the inverse of `whole_sequences`."""
        return x_PHD if self.lengths == self.own_lengths else x_PHD.index_select(0, self._token_U)

    @cached_property
    def starts(self) -> tuple[Tensor, Tensor]:
        """Where each sequence begins among the P tokens, and the last one ends: on the device, and on the host."""
        return self.cu_seqlens_kv.long(), torch.tensor([0, *self.lengths]).cumsum(0)

    @cached_property
    def position_P(self) -> Tensor:
        return to_device(np.concatenate(list(map(np.arange, self.lengths))), torch.int64, self.row_P.device)

    @cached_property
    def _token_U(self) -> Tensor:
        own = map(np.arange, (ends := np.cumsum(self.lengths)) - self.own_lengths, ends)
        return to_device(np.concatenate(list(own)), torch.int64, self.row_P.device)

    def all_tokens(self, x_RHD: Tensor) -> Tensor:
        """All U rows, for H / cp of the heads."""
        group = parallel_state.get_context_parallel_group()
        if group.size() == 1:
            return x_RHD
        return all_to_all(group, x_RHD.unflatten(1, (group.size(), -1)).transpose(0, 1).flatten(0, 1))

    def all_heads(self, x_UHD: Tensor) -> Tensor:
        """This rank's R rows for all heads: the inverse of `all_tokens`."""
        group = parallel_state.get_context_parallel_group()
        if group.size() == 1:
            return x_UHD
        return all_to_all(group, x_UHD).unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(1, 2)
