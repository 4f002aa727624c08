"""The batches of this step and of up to `rollout.max_age` steps after it, which are generated meanwhile."""

import asyncio
import itertools
from collections import deque
from collections.abc import Sequence

from slurm_rl.config import Config
from slurm_rl.coordinator.arrivals import Arrivals
from slurm_rl.coordinator.batches import Batch, BatchSource, RolloutSource
from slurm_rl.hooks import run_hook


class Prefetcher:
    def __init__(
        self, config: Config, source: BatchSource, ready: Sequence[Batch] = (), *, streams: bool = False
    ) -> None:
        """`ready` has the batches that the last checkpoint kept. If it `streams`, the others have `arrivals`."""
        self._streams, self._arrivals = streams, dict[int, Arrivals]()  # by step
        self._config, self._source, self._hook = config, source, run_hook(config)
        self._batches = deque(asyncio.Future[Batch]() for _ in ready)
        for future, batch in zip(self._batches, ready, strict=True):
            future.set_result(batch)
        self.prompts_drawn = 0  # by the steps that are trained

    def get(self, step: int) -> asyncio.Future[Batch]:
        """The batch of this step. Starts those of the later steps that the present weights may generate."""
        max_age = 1 if self._config.offline else self._config.rollout.max_age
        ahead = max_age if self._hook.generates_to_the_end else min(max_age, self._config.steps - step)
        while len(self._batches) <= ahead:
            if self._streams and isinstance(self._source, RolloutSource):
                arrivals = self._arrivals[step + len(self._batches)] = Arrivals(self._config)
                self._batches.append(asyncio.create_task(self._source.next(arrivals)))
            else:
                self._batches.append(asyncio.create_task(self._source.next()))
        return self._batches[0]

    def take_arrivals(self, step: int) -> Arrivals | None:
        """Where the groups of a batch that `get` has started appear as they end."""
        return self._arrivals.pop(step, None)

    def mark_trained(self) -> None:
        self.prompts_drawn = self._batches.popleft().result().prompts_drawn

    def must_drain(self, *, validating: bool) -> bool:
        """Whether running requests have to end before the next weight sync."""
        drains = self._config.rollout.weight_update == "drain" or (validating and self._hook.validates_alone)
        return drains and bool(self._batches) and not self._config.offline

    async def drain(self) -> None:
        await asyncio.wait(self._batches)

    def ready(self) -> list[Batch]:
        """The batches that a checkpoint can keep. The others are generated again from the same prompts."""
        done = itertools.takewhile(
            lambda one: one.done() and not one.cancelled() and not one.exception(), self._batches
        )
        return [] if self._config.offline else [batch.result() for batch in done]

    def cancel(self) -> None:
        while self._batches:
            self._batches.pop().cancel()
