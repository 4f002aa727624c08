"""A process group from one trainer rank to every generator worker, apart from both sides' own groups."""

import hashlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Link:
    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout_s: float) -> None:
        """Rank 0 sends. Returns once all `size` members are connected."""
        self._timeout = timedelta(seconds=timeout_s)
        self._group: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            self._group = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, self._timeout)
        self.broadcast(torch.zeros(1, device=device)).wait(self._timeout)  # NCCL connects on first use

    def broadcast(self, flat_N: Tensor) -> dist.Work:
        return self._group.broadcast(flat_N, 0)

    def wait(self, work: dist.Work) -> None:
        work.wait(self._timeout)

    def close(self) -> None:
        """Both ends must do this before either exits, or NCCL's watchdog aborts the other."""
        self._group.shutdown()


class Checksum:
    """Of the bits of a series of buckets. Computed where they lie, and the same on a CPU and a GPU."""

    _ROW = 4096

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, flat_N: Tensor) -> None:
        # Row sums and column sums of the words, wrapping on overflow: a changed or moved word alters one of them.
        bytes_N = flat_N.view(torch.uint8)
        whole = len(bytes_N) // (8 * self._ROW) * 8 * self._ROW
        words_RC = bytes_N[:whole].view(torch.int64).view(-1, self._ROW)
        self._sums += [words_RC.sum(0), words_RC.sum(1), bytes_N[whole:].long()]

    def digest(self) -> str:
        return hashlib.sha256(torch.cat(self._sums).cpu().numpy().tobytes()).hexdigest()[:16]
