"""What every program of a job starts from: its run, its attempt, and one way to report a failure."""

import contextlib
import logging
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from slurm_rl.config import Config
from slurm_rl.errors import InputError, PeerLost, RunError
from slurm_rl.rundir.attempt import Attempt
from slurm_rl.rundir.run import Inputs, RunDir

# gloo and NCCL report a vanished peer as a plain RuntimeError.
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by|Broken pipe|ncclRemoteError|remote process exited|Failed to recv"
)


@dataclass(frozen=True)
class Program:
    """One process, as the node agent describes it in SLURM_RL_* variables."""

    name: str  # also of its log
    index: int  # the trainer node's or the replica's
    host: str  # the address at which the job's other nodes reach this one
    cpus: int  # granted to this role on this node
    gpus: int  # of the whole job
    shares_gpu: bool  # with another process of the job
    run: RunDir
    attempt: Attempt
    config: Config
    inputs: Inputs

    @classmethod
    def from_environment(cls) -> "Program":
        attempt = Attempt(Path(os.environ["SLURM_RL_ATTEMPT"]))
        run = RunDir(attempt.path.parent.parent)
        return cls(
            name=os.environ["SLURM_RL_PROGRAM"],
            index=int(os.environ["SLURM_RL_INDEX"]),
            host=os.environ["SLURM_RL_HOST"],
            cpus=int(os.environ["SLURM_RL_CPUS"]),
            gpus=int(os.environ["SLURM_RL_GPUS"]),
            shares_gpu=os.environ["SLURM_RL_SHARES_GPU"] == "1",
            run=run,
            attempt=attempt,
            config=run.config(),
            inputs=run.inputs(),
        )

    def report(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        message = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
        self.attempt.fail(self.name, message, secondary=isinstance(error, PeerLost) or bool(_PEER_GONE.search(message)))


def run_program(main: Callable[[Program], None]) -> NoReturn:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("slurm_rl").setLevel(logging.INFO)
    threading.Thread(target=_die_with_parents, daemon=True).start()
    program = Program.from_environment()
    try:
        main(program)
    except Exception as error:
        traceback.print_exc()
        program.report(error)
        sys.stdout.flush()
        os._exit(1)  # an orderly exit would wait for process groups whose other members are waiting for us
    sys.exit(0)


def _die_with_parents() -> None:
    """A node agent or a torchrun that was killed outright cannot end its children, so they watch for that."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parents = [psutil.Process(os.getppid()), psutil.Process(int(os.environ["SLURM_RL_AGENT"]))]
        while all(parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE for parent in parents):
            time.sleep(1)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    os.kill(os.getpid(), signal.SIGKILL)
