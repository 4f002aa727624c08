"""A copy of the metrics in wandb. It works from a thread of its own, so it can neither stall nor end a run."""

import logging
import queue
import threading

from slurm_rl.config import Config
from slurm_rl.rundir.metrics import Row
from slurm_rl.rundir.run import RunDir

log = logging.getLogger(__name__)

CLOSE_S = 60


class WandbMirror:
    def __init__(self, run: RunDir, config: Config) -> None:
        self._rows: queue.Queue[Row | None] = queue.Queue()
        self._thread = threading.Thread(target=self._mirror, args=(run, config), daemon=True)
        self._thread.start()

    def log(self, row: Row) -> None:
        self._rows.put(row)

    def close(self) -> None:
        self._rows.put(None)
        self._thread.join(CLOSE_S)

    def _mirror(self, run: RunDir, config: Config) -> None:
        assert config.logging.wandb
        try:
            import wandb

            mirror = wandb.init(
                **config.logging.wandb.model_dump(),
                id=run.identity(),
                resume="allow",
                name=config.name,
                dir=run.path,
                config=config.model_dump(exclude={"launcher"}),  # its `env` may hold tokens
                settings=wandb.Settings(console="off"),
            )
            mirror.define_metric("*", step_metric="step")  # wandb's own step may not go back, and ours does on a resume
            for row in iter(self._rows.get, None):
                mirror.log(row)
            mirror.finish()
        except Exception:
            log.exception("wandb failed; the run goes on, and metrics.jsonl is complete")
