"""A colocated trainer's moves: it takes its GPU for a step, and gives it to the replicas in between."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from slurm_rl.config.placement import place
from slurm_rl.planner import fit, memory
from slurm_rl.planner.sizes import Sizes
from slurm_rl.runtime.program import Program
from slurm_rl.trainer.policy import Policy

log = logging.getLogger(__name__)


class Turns:
    """Every rank has one and makes the same calls. Unless the run is colocated, they do nothing."""

    def __init__(self, program: Program, policy: Policy) -> None:
        self._policy, self._colocated = policy, place(program.config).colocated
        self._seconds = 0.0  # of the moves since the turn began
        if self._colocated and policy.ranks.device.type == "cuda" and not program.shares_gpu:
            card = fit.real_card(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1] / memory.GIB)
            if gib := memory.resident_gib(program.config, Sizes.of(policy.spec), card):
                policy.offloader.resident = True
                log.info("%.1f GiB of weights and optimiser stay on the GPU while the replicas generate", gib)

    @property
    def offloads(self) -> bool:
        """Whether weights and optimiser lie in host memory between steps."""
        return self._colocated and not self._policy.offloader.resident

    def take(self) -> None:
        self._seconds = 0.0
        if self._colocated:
            with self._timed("take"):
                self._policy.offloader.fetch()

    def give(self, *, weights: bool) -> None:
        """Leaves the GPU to the replicas, but for the `weights` if a sync is to follow."""
        if self._colocated:
            with self._timed("keep_weights" if weights else "give"):
                self._policy.offloader.copy_ahead()
                self._policy.rest(weights=weights)
                dist.barrier(self._policy.ranks.control)  # the answer that follows lets the replicas take every GPU

    def metrics(self) -> dict[str, float]:
        return {"move_s": self._seconds} if self._colocated else {}

    @contextmanager
    def _timed(self, move: str) -> Iterator[None]:
        began, before = time.monotonic(), self._policy.offloader.moved
        yield
        self._seconds += (seconds := time.monotonic() - began)
        if dist.get_rank() == 0:
            moved, held = self._policy.offloader.moved - before, torch.cuda.memory_reserved() / memory.GIB
            log.info("move=%s seconds=%.3f bytes=%d held_gib=%.1f", move, seconds, moved, held)
