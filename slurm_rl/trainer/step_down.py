"""Repeats a pass that ran out of GPU memory, with smaller micro-batches or more recomputation.

Data-parallel ranks never wait for each other during a pass, so one of them can simply abandon it. Ranks that divide a
model wait for each other in every layer. There a rank that is close to its limit moves further activations to the host,
which lets all of them reach the end of the pass before they repeat it.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from slurm_rl.config.schema import Trainer
from slurm_rl.errors import Transient
from slurm_rl.planner.fit import describe
from slurm_rl.trainer.kernels import is_recomputing
from slurm_rl.trainer.micro_batch import MicroBatch
from slurm_rl.trainer.model import recomputation
from slurm_rl.trainer.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fallback:
    """What the trainer may do when memory runs out. By default it may do nothing."""

    smaller: Callable[[Trainer], Trainer | None] = lambda _: None  # the next settings to try, if there are any
    remember: Callable[[Trainer], None] = lambda _: None  # for the run's later attempts
    nearly_full: Callable[[], bool] = lambda: False


class StepDown:
    def __init__(self, models: list[Any], settings: Trainer, ranks: Ranks, fallback: Fallback) -> None:
        self.settings, self._models = settings, models
        self._config, self._ranks, self._fallback = models[0].config, ranks, fallback
        parallel = ranks.parallel
        self._in_lockstep = parallel.tp * parallel.cp * parallel.ep * parallel.pp > 1
        self._stepped_down = self._overflowed = False
        self._offloading: ExitStack | None = None
        for layer in (layer for model in models for layer in model.decoder.layers if self._in_lockstep):
            layer.register_forward_pre_hook(self._before_layer)

    def run(
        self,
        passes: Callable[[list[MicroBatch]], list[Tensor]],
        batches: list[MicroBatch],
        earlier: Sequence[MicroBatch] = (),
        settle: Callable[[], None] = lambda: None,
    ) -> list[Tensor]:
        """Calls `passes` on the micro-batches, or on pieces of them, until no rank has run out of memory in it.

        A repeat also has the `earlier` micro-batches, whose summed gradient is spoilt by then. Every rank calls
        `settle` after each try, whether it ran out or not.
        """
        everything = [*earlier, *batches]
        while True:
            smaller, pieces = self._fallback.smaller(self.settings), self._pieces(batches)
            self._overflowed, self._offloading = False, ExitStack() if smaller else None
            try:
                with self._offloading or ExitStack():
                    results = passes(pieces)
            except torch.OutOfMemoryError as error:
                if not smaller or self._in_lockstep:
                    raise self._gave_up(smaller) from error
                self._overflowed = True
            settle()
            if not (smaller and self._most(self._overflowed)):
                return results
            self._step_down(smaller)
            batches = everything

    def _before_layer(self, *_: Any) -> None:
        # A layer that is recomputed in the backward pass runs on another thread, and frees its activations at once.
        recording = torch.is_grad_enabled() and not is_recomputing()
        if recording and self._offloading and not self._overflowed and self._fallback.nearly_full():
            self._overflowed = True
            self._offloading.enter_context(torch.autograd.graph.save_on_cpu())

    def _pieces(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        """Splits micro-batches to the present size.

        Every rank gets equally many. Only a step that was packed before a step down has any to split.
        """
        if not (self._stepped_down and self.settings.micro_batch_tokens):
            return batches
        pieces = [piece for batch in batches for piece in batch.split(self.settings.micro_batch_tokens)]
        return pieces + [batches[0].filler()] * (self._most(len(pieces)) - len(pieces))

    def _step_down(self, smaller: Trainer) -> None:
        _drop_activations(self._models)
        gc.collect()
        torch.cuda.empty_cache()
        if dist.get_rank() == 0:
            log.warning("out of GPU memory with %s; repeating with %s", describe(self.settings), describe(smaller))
            log.info("between passes, torch holds %.2f GiB", torch.cuda.memory_reserved() / 2**30)
            self._fallback.remember(smaller)
        vars(self._config).update(recomputation(smaller))
        self.settings, self._stepped_down = smaller, True

    def _gave_up(self, smaller: Trainer | None) -> Transient:
        remedy = "leave both unset, set trainer.offload_optimizer, or add nodes; `slurm-rl plan` proposes a layout"
        if smaller:
            self._fallback.remember(smaller)
            remedy = f"the next attempt uses {describe(smaller)}"
        return Transient(f"the trainer ran out of GPU memory with {describe(self.settings)}; {remedy}")

    def _most(self, value: int) -> int:
        dist.all_reduce(most := torch.tensor(int(value)), dist.ReduceOp.MAX, group=self._ranks.control)
        return int(most)


def _drop_activations(models: list[Any]) -> None:
    """Frees the activations of an abandoned pass.

    Megatron's layers and their helpers keep some as attributes, and with them an abandoned pass's whole graph.
    """
    for module in (module for model in models for module in model.modules()):
        helpers = [one for one in vars(module).values() if type(one).__module__.startswith("megatron.")]
        for attributes in (getattr(owner, "__dict__", {}) for owner in (module, *helpers)):
            for name in [name for name, value in attributes.items() if isinstance(value, Tensor) and value.grad_fn]:
                attributes[name] = None
