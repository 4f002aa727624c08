"""What one forward pass works on."""

from collections.abc import Sequence
from dataclasses import dataclass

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

    @classmethod
    def of(cls, pack: Pack, device: torch.device) -> "MicroBatch":
        positions, count = pack.valid_T.nonzero()[0], len(pack.lengths_S)

        def valid(values_T: np.ndarray, dtype: torch.dtype) -> Tensor:
            return to_device(values_T[positions], dtype, device)

        return cls(
            pack=pack,
            tokens_V=valid(pack.tokens_T, torch.int64),
            positions_V=valid(np.arange(len(pack.tokens_T)), torch.int64),
            sequences=Sequences(valid(np.arange(count).repeat(pack.lengths_S), torch.int64), count),
            gen_V=valid(pack.logprobs_T, torch.float32),
            advantages_V=valid(pack.advantages_T, torch.float32),
        )

    @classmethod
    def joined(cls, batches: Sequence["MicroBatch"]) -> "MicroBatch":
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

    def only(self, kept_V: Tensor) -> "MicroBatch":
        """The same pack, with fewer valid tokens."""
        sequences = Sequences(self.sequences.index_V[kept_V], self.sequences.count)
        return MicroBatch(
            self.pack,
            self.tokens_V[kept_V],
            self.positions_V[kept_V],
            sequences,
            self.gen_V[kept_V],
            self.advantages_V[kept_V],
        )
