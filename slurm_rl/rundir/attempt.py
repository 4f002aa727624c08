"""attempts/K: all that is transient. Each start of the programs takes a new K, so no marker is ever stale."""

import os
import secrets
import signal
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from slurm_rl.errors import PeerLost
from slurm_rl.rundir import files
from slurm_rl.rundir.barrier import Barrier
from slurm_rl.rundir.reserve import Reserve

# Why an attempt ends before its last step. Where there are several, the earliest in this list counts.
Cause = Literal["stopped", "failed", "preempted", "warned", "lost", "time limit"]


@dataclass(frozen=True)
class Failure:
    program: str
    message: str
    secondary: bool  # probably the echo of another program's failure
    time: float
    final: bool = False  # another attempt would meet it again


@dataclass(frozen=True)
class Ending:
    """A request to save and end the attempt."""

    cause: Cause
    message: str
    by: float = 0.0  # seconds since the epoch; 0 is at once


# Slurm may send these to every process of a step. Programs start with them blocked, so that none dies before the save.
WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def warned_by(number: int) -> Ending:
    return Ending("preempted" if number == signal.SIGTERM else "warned", f"got {signal.Signals(number).name}")


@dataclass(frozen=True)
class Outcome:
    ok: bool
    message: str
    cause: Cause | None = None
    continues: bool = False  # in another attempt, with nobody's help


@dataclass(frozen=True)
class Attempt:
    path: Path

    @classmethod
    def create(cls, folder: Path, job: dict[str, Any]) -> "Attempt":
        folder.mkdir(exist_ok=True)
        Reserve(folder / ".reserve").fill()
        path = folder / str(max((int(name) for name in files.names(folder) if name.isdigit()), default=0) + 1)
        path.mkdir(mode=0o700)
        for name in ("barriers", "ranks", "batches", "failures", "losses", "endings", "agents"):
            (path / name).mkdir()
        files.write(path / "secret", secrets.token_urlsafe(32), mode=0o600)
        files.write_json(path / "job.json", job)
        return cls(path)

    @property
    def secret(self) -> str:
        return files.read(self.path / "secret").decode()

    @property
    def job(self) -> dict[str, Any]:
        """Who runs this attempt, the step that it starts from, and the addresses of its nodes."""
        return files.read_json(self.path / "job.json")

    @property
    def reserve(self) -> Reserve:
        return Reserve(self.path.parent / ".reserve")

    @property
    def rewound_path(self) -> Path:
        """The metrics of the steps that this attempt does again."""
        return self.path / "rewound-metrics.jsonl"

    def barrier(self, name: str, step: int = 0) -> Barrier:
        return Barrier(self.path / "barriers", name, step, self._check_peers)

    def roll_call(self, name: str = "ranks") -> Barrier:
        """The barrier of all trainer ranks, or of all nodes.

        It has its own folder, or each of them would list them all at its next barrier.
        """
        return Barrier(self.path / "ranks", name, 0, self._check_peers)

    def abort(self, sync_group: int) -> None:
        """Tell the members of a weight-sync group to stop waiting for each other."""
        self.barrier("abort", sync_group).arrive("coordinator")

    def is_aborted(self, sync_group: int) -> bool:
        return bool(self.barrier("abort", sync_group).present())

    def batch_path(self, action: str, step: int, rank: int, part: int = 0) -> Path:
        return self.path / "batches" / f"{action}_{step}.part_{part}.rank_{rank}.safetensors"

    def fail(self, program: str, message: str, *, secondary: bool = False, final: bool = False) -> None:
        failure = Failure(program, message, secondary, time.time(), final)
        self.reserve.write_json(self.path / "failures" / f"{program}.{os.getpid()}.json", asdict(failure))

    def failures(self) -> list[Failure]:
        """The failures that programs have reported, with the likeliest cause first."""
        folder = self.path / "failures"
        failures = [Failure(**files.read_json(folder / name)) for name in files.names(folder)]
        return sorted(failures, key=lambda failure: (failure.secondary, failure.time))

    def _check_peers(self) -> None:
        if failures := self.failures():
            raise PeerLost(f"{failures[0].program} failed: {failures[0].message}")

    def lose(self, replica: str, life: int, message: str, *, secondary: bool = False) -> None:
        """Records the loss of a replica.

        The attempt goes on without this start of the replica. The first explanation stays, unless it is an echo.
        """
        known = self.loss(replica, life)
        if known is None or (known.secondary and not secondary):
            loss = Failure(replica, message, secondary, known.time if known else time.time())
            self.reserve.write_json(self.path / "losses" / f"{replica}.{life}.json", asdict(loss))

    def loss(self, replica: str, life: int) -> Failure | None:
        stored = self._read(f"losses/{replica}.{life}.json")
        return stored and Failure(**stored)

    def losses(self) -> set[tuple[str, int]]:
        names = (name.rsplit(".", 2) for name in files.names(self.path / "losses"))
        return {(replica, int(life)) for replica, life, _ in names}

    def ask_to_end(self, ending: Ending) -> None:
        self.reserve.write_json(self.path / "endings" / ending.cause, asdict(ending))

    @property
    def ending(self) -> Ending | None:
        asked = files.names(self.path / "endings")
        cause = next((cause for cause in get_args(Cause) if cause in asked), None)
        return Ending(**files.read_json(self.path / "endings" / cause)) if cause else None

    def pause(self) -> None:
        """The coordinator's answer to an ending: all that was trained is saved."""
        files.write(self.path / "paused", "")

    @property
    def paused(self) -> bool:
        return "paused" in files.names(self.path)

    def beat(self, agent: str) -> None:
        self.reserve.write_json(self.path / "agents" / agent, time.time())

    def beats(self) -> dict[str, float]:
        """The last heartbeat of each node agent, by its own clock."""
        return {agent: files.read_json(self.path / "agents" / agent) for agent in files.names(self.path / "agents")}

    def show(self, step: int, doing: dict[str, str], serving: list[str]) -> None:
        status = {"time": time.time(), "step": step, "programs": doing, "serving": serving}
        files.write_json(self.path / "status.json", status)

    @property
    def status(self) -> dict[str, Any]:
        """The coordinator's last word on the steps that are trained, and on what each program is doing."""
        return self._read("status.json") or {"step": self.job.get("step", 0), "programs": {}}

    def finish(self) -> None:
        """Marks the run as complete. Exit statuses do not prove success: srun can return 0 when its node goes down."""
        files.write(self.path / "finished", "")

    @property
    def finished(self) -> bool:
        return "finished" in files.names(self.path)

    def end(self, outcome: Outcome) -> None:
        """Record how the attempt went. Every node stops its programs when it sees this."""
        self.reserve.write_json(self.path / "outcome.json", asdict(outcome))

    @property
    def outcome(self) -> Outcome | None:
        stored = self._read("outcome.json")
        return stored and Outcome(**stored)

    def check_current(self) -> None:
        """Raises if the attempt is over. A host that froze, or was cut off, returns with its programs still at work."""
        if self.outcome or files.exists(self.path.with_name(str(int(self.path.name) + 1))):
            raise PeerLost(f"attempt {self.path.name} is over, and the run may have gone on without this node")

    def _read(self, name: str) -> Any:
        path = self.path / name
        return files.read_json(path) if files.exists(path) else None
