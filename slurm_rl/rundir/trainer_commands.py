"""How the coordinator tells the trainer what to do next: numbered commands, answered at a barrier named after each."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

from slurm_rl.rundir.attempt import Attempt

Action = Literal["connect", "sync", "score", "accumulate", "train", "validate", "rest", "save", "load", "stop"]


@dataclass(frozen=True)
class TrainerCommand:
    action: Action
    step: int
    sync_group: int = 0  # for connect: the number of the sync group to form
    receivers: int = 0  # and the generator workers on it
    part: int = 0  # for score, accumulate and train: how many parts of the step's batch the trainer has had before
    advantage_scale: float = 1.0  # for train: the factor that the advantages of all parts still lack


class CommandChannel:
    """The numbered files through which commands pass. The writer and the reader each hold one, and count along."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._numbers: Iterator[int] = itertools.count()
        self._step = 0

    def send(self, command: TrainerCommand) -> None:
        self._attempt.barrier(f"command-{next(self._numbers)}", self._step).arrive("coordinator", asdict(command))
        self._step = command.step

    def take(self, timeout_s: float) -> TrainerCommand:
        (content,) = self._attempt.barrier(f"command-{next(self._numbers)}", self._step).take(
            ["coordinator"], timeout_s
        )
        self._step = content["step"]
        return TrainerCommand(**content)


def stage_names(stages: int) -> list[str]:
    """Who answers a command: the first rank of each pipeline stage."""
    return [f"trainer-stage-{stage}" for stage in range(stages)]
