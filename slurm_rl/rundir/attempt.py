"""attempts/K: all that is transient. Each start of a job takes a new K, so no marker is ever stale."""

import os
import secrets
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from slurm_rl.errors import PeerLost
from slurm_rl.rundir import files
from slurm_rl.rundir.barrier import Barrier


@dataclass(frozen=True)
class Failure:
    program: str
    message: str
    secondary: bool  # probably the echo of another program's failure
    time: float


@dataclass(frozen=True)
class Outcome:
    ok: bool
    message: str


@dataclass(frozen=True)
class Attempt:
    path: Path

    @classmethod
    def create(cls, folder: Path, job: dict[str, Any]) -> "Attempt":
        folder.mkdir(exist_ok=True)
        path = folder / str(max((int(name) for name in files.names(folder) if name.isdigit()), default=0) + 1)
        path.mkdir(mode=0o700)
        for name in ("barriers", "batches", "failures"):
            (path / name).mkdir()
        files.write(path / "secret", secrets.token_urlsafe(32), mode=0o600)
        files.write_json(path / "job.json", job)
        return cls(path)

    @property
    def secret(self) -> str:
        return files.read(self.path / "secret").decode()

    @property
    def job(self) -> dict[str, Any]:
        """Who runs this attempt, and the addresses of its nodes."""
        return files.read_json(self.path / "job.json")

    def barrier(self, name: str, step: int = 0) -> Barrier:
        return Barrier(self.path / "barriers", name, step, self._check_peers)

    def batch_path(self, step: int, rank: int) -> Path:
        return self.path / "batches" / f"step_{step}.rank_{rank}.safetensors"

    def fail(self, program: str, message: str, *, secondary: bool = False) -> None:
        failure = Failure(program, message, secondary, time.time())
        files.write_json(self.path / "failures" / f"{program}.{os.getpid()}.json", asdict(failure))

    def failures(self) -> list[Failure]:
        """The likeliest cause first."""
        folder = self.path / "failures"
        failures = [Failure(**files.read_json(folder / name)) for name in files.names(folder)]
        return sorted(failures, key=lambda failure: (failure.secondary, failure.time))

    def _check_peers(self) -> None:
        if failures := self.failures():
            raise PeerLost(f"{failures[0].program} failed: {failures[0].message}")

    def finish(self) -> None:
        """Exit statuses do not prove success: srun can return 0 when its node goes down."""
        files.write(self.path / "finished", "")

    @property
    def finished(self) -> bool:
        return "finished" in files.names(self.path)

    def end(self, outcome: Outcome) -> None:
        """Record how the attempt went. Every node stops its programs when it sees this."""
        files.write_json(self.path / "outcome.json", asdict(outcome))

    @property
    def outcome(self) -> Outcome | None:
        ended = "outcome.json" in files.names(self.path)
        return Outcome(**files.read_json(self.path / "outcome.json")) if ended else None
