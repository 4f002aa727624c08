"""Starts a run from another run's checkpoint, with its weights, Adam's state and place in the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from slurm_rl.config import Config, load_config
from slurm_rl.config.load import run_dir_of
from slurm_rl.errors import InputError
from slurm_rl.rundir import files
from slurm_rl.rundir.inputs import POLICY, Inputs
from slurm_rl.rundir.run import RunDir
from slurm_rl.rundir.steps import choose_step


@dataclass(frozen=True)
class Origin:
    run: RunDir
    step: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads RUN, RUN:STEP or RUN:best."""
        path, colon, wish = text.rpartition(":")
        if not colon or Path(text).expanduser().is_dir():
            path, wish = text, ""
        run = RunDir.open(path)
        try:
            return cls(run, choose_step(run, wish or None))
        except InputError as error:
            raise InputError(str(error).replace("--step ", f"--from {path}:")) from None

    def config(self, path: str, overrides: Sequence[str], launcher: str | None) -> Config:
        """Loads the branch's config. If that names the origin's own directory, the branch gets one beside it."""
        if Path(run_dir_of(path, overrides)).resolve() == self.run.path:
            overrides = [*overrides, f"run_dir={self.run.path}-from-{self.step}"]
        config, exported = load_config(path, overrides, launcher), self.run.exported_path(POLICY)
        if exported.is_dir() and config.model.name == self.run.config().model.name:  # the very weights that it had
            config = load_config(path, [*overrides, f"model.name={exported}"], launcher)
        return config

    def check(self, config: Config, inputs: Inputs | None) -> None:
        """Refuses a config under which this checkpoint would mean something else."""
        here, before, what = RunDir(Path(config.run_dir)), self.run.config(), f"--from {self.run.path}:{self.step}"
        if here.started and here.checkpoints.steps() and not self._has_branched_into(here):
            raise InputError(f"run_dir: {here.path} holds a run that did not begin with {what}; choose another")
        if config.hook:
            raise InputError(f"{what}: a benchmark's run has to start from its model; remove that")
        if config.steps <= self.step and not config.trainer.epochs:
            raise InputError(f"steps = {config.steps}: {what} has trained that far; steps counts from 0, so raise it")
        if why := self.run.checkpoints.damage(self.step):
            raise InputError(f"{what}: this checkpoint is damaged: {why}; choose another step")
        pending = config.trainer.lora and config.trainer.lora.adapter and not inputs  # it has yet to be read
        trained = [
            (one.trainer.lora and one.trainer.lora.identity, one.trainer.router.frozen) for one in (before, config)
        ]
        if trained[0] != trained[1] and not pending:
            raise InputError(f"{what}: has another trainer.lora or trainer.router.frozen; restore that, or export it")
        if before.algorithm.trains_scores != config.algorithm.trains_scores or (
            config.algorithm.critic and not before.algorithm.critic
        ):
            raise InputError(f"{what}: has another head, or no critic; start from model.name={self.run.path} instead")
        if inputs and inputs.model_digest != self.run.inputs().model_digest:
            raise InputError(f"{what}: began with another model ({before.model.name}); keep that as model.name")

    def hand_over(self, run: RunDir) -> str:
        """Gives a prepared run this checkpoint and the history up to it, unless it has one. Returns what to say."""
        if run.checkpoints.steps():
            return f"It branched off {self.run.path} at step {self.step}, and continues."
        same_data = run.inputs().train_digest == self.run.inputs().train_digest
        files.write_json(
            run.path / "origin.json", {"run": str(self.run.path), "id": self.run.identity(), "step": self.step}
        )
        self.run.metrics.copy(run.metrics, self.step)
        self.run.pass_rates.copy(run.pass_rates, self.step)
        run.checkpoints.adopt(self.run.checkpoints, self.step, from_the_start=not same_data)  # last, as one rename
        data = "its place in the data" if same_data else "the beginning of the new data"
        return f"It starts from step {self.step} of {self.run.path}, with Adam's state, at {data}."

    def _has_branched_into(self, run: RunDir) -> bool:
        origin = run.origin or {}
        return (origin.get("id"), origin.get("step")) == (self.run.identity(), self.step)
