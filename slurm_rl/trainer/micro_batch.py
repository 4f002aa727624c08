"""What one forward pass works on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slurm_rl.algorithms.losses import Sequences
from slurm_rl.rundir.batch import Pack
from slurm_rl.trainer.packing import to_device


@dataclass(frozen=True)
class MicroBatch:
    """A pack, and on the device what the loss needs of its V valid tokens."""

    pack: Pack
    tokens_V: Tensor
    positions_V: Tensor
    sequences: Sequences
    gen_V: Tensor
    advantages_V: Tensor
    episode_fraction_V: Tensor | None = None  # as in the pack
    old_V: Tensor | None = None  # the trainer's log-probs before the step, once a pass has computed them
    ref_V: Tensor | None = None  # and the reference model's
    teacher_VK: Tensor | None = None  # the teacher's, of the sampled token and then of its likeliest
    top_ids_VK: Tensor | None = None  # and which those likeliest are
    values_V: Tensor | None = None  # the critic's, before the step
    returns_V: Tensor | None = None
    together: int = 1  # so many neighbouring sequences belong together

    @classmethod
    def of(cls, pack: Pack, device: torch.device, together: int = 1) -> "MicroBatch":
        positions, count = pack.loss_mask_T.nonzero()[0], len(pack.lengths_S)
        fraction_T, teacher_TK, ids_TK = pack.episode_fraction_T, pack.teacher_logprobs_TK, pack.teacher_ids_TK

        def valid(values_T: np.ndarray, dtype: torch.dtype) -> Tensor:
            return to_device(values_T[positions], dtype, device)

        return cls(
            pack=pack,
            tokens_V=valid(pack.tokens_T, torch.int64),
            positions_V=valid(np.arange(len(pack.tokens_T)), torch.int64),
            sequences=Sequences(valid(np.arange(count).repeat(pack.lengths_S), torch.int64), count),
            gen_V=valid(pack.logprobs_T, torch.float32),
            advantages_V=valid(pack.advantages_T, torch.float32),
            episode_fraction_V=None if fraction_T is None else valid(fraction_T, torch.float32),
            teacher_VK=None if teacher_TK is None else valid(teacher_TK, torch.float32),
            top_ids_VK=None if ids_TK is None or ids_TK.shape[1] == 1 else valid(ids_TK[:, 1:], torch.int64),
            together=together,
        )

    @classmethod
    def joined(cls, batches: Sequence["MicroBatch"]) -> "MicroBatch":
        """One micro-batch for a log-prob pass over all of these."""
        if len(batches) == 1:
            return batches[0]
        columns, tokens, count = [], 0, 0
        for one in batches:
            places = one.positions_V + tokens, one.sequences.index_V + count
            columns.append((one.tokens_V, *places, one.gen_V, one.advantages_V))
            tokens, count = tokens + len(one.pack.tokens_T), count + one.sequences.count
        tokens_V, positions_V, index_V, gen_V, advantages_V = map(torch.cat, zip(*columns, strict=True))
        pack = Pack.joined([one.pack for one in batches])
        return cls(pack, tokens_V, positions_V, Sequences(index_V, count), gen_V, advantages_V)

    def episodes(self) -> float:
        """How many episodes have a valid token here. One of several samples counts by its part of the tokens."""
        if self.episode_fraction_V is None:
            return len(self.sequences.index_V.unique())
        return float((self.episode_fraction_V.double() / self.sequences.lengths(self.episode_fraction_V)).sum())

    def only(self, kept_V: Tensor) -> "MicroBatch":
        """The same pack, with fewer valid tokens."""
        columns = {name: values[kept_V] for name, values in vars(self).items() if isinstance(values, Tensor)}
        return replace(self, sequences=Sequences(self.sequences.index_V[kept_V], self.sequences.count), **columns)  # type: ignore[arg-type]

    def split(self, max_tokens: int) -> list["MicroBatch"]:
        """The same sequences in the same order, in micro-batches of at most `max_tokens`."""
        starts, cuts = np.append(0, self.pack.lengths_S.cumsum()).tolist(), [0]
        for index in range(self.together, self.sequences.count, self.together):
            if starts[index + self.together] - starts[cuts[-1]] > max_tokens:
                cuts.append(index)
        pieces, index_V = [], self.sequences.index_V
        for first, end in itertools.pairwise([*cuts, self.sequences.count]):
            piece = self.only((index_V >= first) & (index_V < end))
            sequences = Sequences(piece.sequences.index_V - first, end - first)
            pack, positions_V = self.pack.part(first, end), piece.positions_V - starts[first]
            pieces.append(replace(piece, pack=pack, positions_V=positions_V, sequences=sequences))
        return pieces

    def filler(self) -> "MicroBatch":
        """A micro-batch with the same columns and no valid token, which keeps a rank in step with the others."""
        empty = self.only(torch.zeros_like(self.tokens_V, dtype=torch.bool))
        blank: dict[str, Any] = {
            name: np.zeros((2, *one.shape[1:]), one.dtype) for name, one in self.pack.columns.items()
        }
        blank |= {"experts_TLK": blank["experts_TLK"] - 1} if "experts_TLK" in blank else {}
        blank["lengths_S"] = np.array([2])
        return replace(empty, pack=Pack(**blank), sequences=Sequences(empty.sequences.index_V, 1))
