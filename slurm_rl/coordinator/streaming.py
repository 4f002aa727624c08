"""Has the trainer start on a batch's finished groups while the longest replies are still being generated."""

import asyncio
import itertools
import time

from slurm_rl.config import Config
from slurm_rl.config.streaming import Action, early_work
from slurm_rl.coordinator.arrivals import Arrivals
from slurm_rl.coordinator.batches import Batch
from slurm_rl.coordinator.clock import Clock
from slurm_rl.coordinator.engines import Engines
from slurm_rl.coordinator.prefetch import Prefetcher
from slurm_rl.rundir.metrics import Row
from slurm_rl.types import Episode

POLL_S = 0.05
# Of a batch's episodes. Each part fills the pipeline and loads the reference anew, and a save may have to wait for one.
LEAST_SHARE, MOST_SHARE = 1 / 16, 1 / 4
# The least in a part, in micro-batches for each rank and stage. One that only gets log-probs now is trained on in the
# same packing later, when everything waits for it, and so has to fill its micro-batches.
LEAST_MICRO_BATCHES = {"accumulate": 1 / 8, "score": 2}


def streams(config: Config, *, own_gpus: bool) -> bool:
    """Whether the run's trainer gets parts of batches."""
    return (own_gpus if config.trainer.streaming is None else config.trainer.streaming) and any(early_work(config))


class Streamer:
    """Waits for one step's batch, and has it trained. Unless the run streams, the trainer gets the batch whole."""

    def __init__(self, config: Config, engines: Engines, batches: Prefetcher, clock: Clock, step: int) -> None:
        self._config, self._engines, self._clock, self._step = config, engines, clock, step
        self._batch, self._arrivals = batches.get(step), batches.take_arrivals(step)
        self._actions, self._sent = early_work(config), 0

    async def receive(self, row: Row) -> Batch:
        """The complete batch. Notes in `row` how long that took, and for how much of the time the trainer worked."""
        batch, what = self._batch, f"the batch of step {self._step}"
        began, ended, busy_s = time.monotonic(), list[float](), 0.0
        batch.add_done_callback(lambda _: ended.append(time.monotonic()))
        while self._arrivals and not batch.done():
            if part := self._next_part(self._arrivals):
                self._clock.check("train")
                start = time.monotonic()
                await self._engines.train_early(self._step, *part)  # never cancelled: the trainer would go on
                busy_s += max(min([*ended, time.monotonic()]) - start, 0)
            else:
                await self._clock.wait(asyncio.wait([batch], timeout=POLL_S), what)
        complete = await self._clock.wait(batch, what)
        now = time.monotonic()
        row |= {"step_s": now - began, "generate_s": (ended[0] if self._sent else now) - began}
        row |= {"overlapped_s": busy_s} if self._arrivals else {}
        return complete

    async def train(self, batch: Batch) -> dict[str, float]:
        """Trains on what the trainer has not had, and returns the metrics of the whole batch."""
        if not (self._arrivals and self._sent):
            return await self._engines.train(self._step, batch.episodes)
        rest = self._arrivals.waiting()
        assert self._sent + sum(map(len, rest)) == len(batch.episodes)
        return await self._engines.train_rest(self._step, rest, self._arrivals.advantage_scale)

    def _next_part(self, arrivals: Arrivals) -> tuple[Action, list[list[Episode]]] | None:
        """Waiting episodes of the earliest update that has enough of them."""
        config, waiting = self._config, arrivals.waiting()
        for update, (action, episodes) in enumerate(zip(self._actions, waiting, strict=True)):
            if not action or len(episodes) < min(LEAST_SHARE * config.episodes_per_step, config.batch_size):
                continue
            least = LEAST_MICRO_BATCHES[action] * config.trainer.parallel.pp * self._engines.tokens_at_once
            tokens = itertools.accumulate(sum(sample.tokens for sample in one.samples) for one in episodes)
            if enough := next((count for count, total in enumerate(tokens, 1) if total >= least), 0):
                taken = arrivals.take(update, max(enough, int(MOST_SHARE * config.episodes_per_step)))
                self._sent += len(taken)
                return action, [taken if at == update else [] for at in range(len(waiting))]
        return None
