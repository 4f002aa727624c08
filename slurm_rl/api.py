"""Runs from a notebook or a script. `slurm_rl` itself offers these names; docs/experiments.md has an example."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from slurm_rl import slurm
from slurm_rl.config import Config, load_config, yaml_text
from slurm_rl.control.branch import Origin
from slurm_rl.control.status import status
from slurm_rl.control.stop import stop
from slurm_rl.errors import InputError, RunError
from slurm_rl.report import rollouts
from slurm_rl.rewards.workers import start_code
from slurm_rl.rundir.run import RunDir
from slurm_rl.slurm import owner

# A process of its own, since the checks need an event loop and signals that a notebook's kernel has taken.
_COMMAND = [sys.executable, "-P", "-c", start_code("from slurm_rl.cli import main; sys.exit(main())")]


class Run:
    """A run directory, whether its run is queued, running or over. Any process that sees the directory can open it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._run = RunDir.open(Path(path))

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._run.path

    @property
    def config(self) -> Config:
        return self._run.config()

    def status(self) -> dict[str, Any]:
        """What `slurm-rl status --json` prints, such as `state`, `step`, `reward` and `findings`."""
        return status(self._run)

    def metrics(self) -> list[dict[str, float]]:
        """One dict for each finished step, as `pandas.DataFrame` takes them."""
        return self._run.metrics.read()

    def rollouts(
        self,
        step: int | None = None,
        *,
        split: Literal["train", "validation"] | None = None,
        source: str | None = None,
        min_reward: float | None = None,
        max_reward: float | None = None,
        text: str | None = None,
        failed: bool = False,
    ) -> list[dict[str, Any]]:
        """The episodes that the run has kept for reading, oldest first, that meet all of these conditions."""
        wanted = rollouts.Filter(split, source, min_reward, max_reward, text, failed)
        return wanted.select(self._run, rollouts.steps_of(self._run) if step is None else [step])

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Waits until the run has finished or was stopped, and returns its status.

        Raises RunError if it failed, and TimeoutError after so many seconds. Neither that nor Ctrl-C ends the run.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        pause_s = 60 if self.config.launcher.kind == "slurm" else 1  # centres want few questions to Slurm
        while (found := slurm.patiently(self.status))["state"] in ("queued", "running") or self._restarts(found):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self.path} is still {found['state']}, at step {found['step']}")
            asked, before = time.monotonic(), self._has_ended()
            while time.monotonic() < min(asked + pause_s, deadline) and self._has_ended() == before:
                time.sleep(1)
        if found["state"] not in ("finished", "stopped"):
            raise RunError(found["message"] or f"{self.path} is not running; see {self._run.logs}")
        return found

    def stop(self) -> None:
        """Saves the run and ends it. Submitting its config again continues it."""
        stop(self._run)

    def export(
        self,
        out: str | os.PathLike[str],
        step: int | Literal["best"] | None = None,
        precision: Literal["bf16", "fp32"] | None = None,
        *,
        adapter: bool = False,
    ) -> Path:
        """Writes a checkpoint, by default the newest, as a Hugging Face model folder, and returns that folder.

        With `adapter`, it writes a LoRA run's adapter alone, in PEFT's format.
        """
        options = [
            f"--{name}={value}" for name, value in [("step", step), ("precision", precision)] if value is not None
        ] + ["--adapter"] * adapter
        folder = Path(out).expanduser().resolve()
        done = subprocess.run([*_COMMAND, "export", self.path, folder, *options], capture_output=True, text=True)
        _raise_unless_ok(done.returncode, done.stderr)
        return folder

    def _has_ended(self) -> bool:
        return any(attempt.outcome for attempt in self._run.attempts_since_launch()[-1:])

    def _restarts(self, found: dict[str, Any]) -> bool:
        """Whether it is between a failed attempt and the next, on this machine."""
        last = self._run.attempts_since_launch()[-1:]
        return any(
            one.outcome and one.outcome.continues and not found["job"] and owner.process_lives(one.job) for one in last
        )


def submit(
    config: Config | str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    launcher: str | None = None,
    branch_from: str | None = None,
) -> Run:
    """Checks a run and starts it, or continues the one in its `run_dir`, as `slurm-rl launch` does.

    It returns once the job is queued, or under the local launcher has begun. A mistake raises InputError.
    `branch_from` is what `--from` takes.
    """
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(config, Config):
            (path := Path(folder, "submitted.yaml")).write_text(yaml_text.dump(config.model_dump()))
        else:
            path = Path(config)
        load = Origin.parse(branch_from).config if branch_from else load_config
        loaded, log = load(str(path), overrides, launcher), Path(folder, "output")
        options = [f"--{name}={value}" for name, value in [("launcher", launcher), ("from", branch_from)] if value]
        run, command = RunDir(Path(loaded.run_dir)), [*_COMMAND, "launch", str(path), *overrides, *options]
        attempts = len(run.attempts())
        with log.open("w") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        try:
            while process.poll() is None and (loaded.launcher.kind == "slurm" or len(run.attempts()) == attempts):
                time.sleep(0.2)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            raise
        threading.Thread(target=process.wait, daemon=True).start()
        _raise_unless_ok(process.returncode, said := log.read_text(errors="replace"))
    print(said, end="")
    return Run(run.path)


def _raise_unless_ok(status: int | None, said: str) -> None:
    if status:
        raise (InputError if status == 2 else RunError)(re.split(r"(?m)^error: ", said, maxsplit=1)[-1].strip())
