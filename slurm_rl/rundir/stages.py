"""A model that an earlier run trains, named as RUN, RUN:STEP or RUN:best."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from slurm_rl.config.section import split_step
from slurm_rl.errors import InputError
from slurm_rl.rundir.inputs import POLICY
from slurm_rl.rundir.run import RunDir
from slurm_rl.rundir.steps import choose_step


@dataclass(frozen=True)
class Stage:
    run: RunDir
    wish: str | None

    @classmethod
    def named(cls, name: str) -> Self | None:
        """None if the name is that of a model, and not of a run."""
        path, wish = split_step(name)
        run = RunDir(Path(path).expanduser().resolve())
        return cls(run, wish) if run.path.is_dir() and run.started else None

    @property
    def base(self) -> Path:
        """The model with which the run began. It has the shape and the tokenizer of what the run will export."""
        return Path(self.run.inputs().model)

    @property
    def template(self) -> str | None:
        """The file of the chat template that the export will have, if that is not the base's."""
        earlier = Stage.named(name) if (name := self.run.inputs().pending.get(POLICY)) else None
        return self.run.config().model.chat_template or (earlier.template if earlier else None)

    @property
    def digest(self) -> str:
        """Stands for the model's digest until it has been exported."""
        return hashlib.sha256(f"{self.run.identity()}:{self.wish}".encode()).hexdigest()

    def check(self, key: str, after: RunDir | None) -> None:
        """Refuses a stage whose weights do not exist, unless the job waits for a run that will leave them."""
        config, name = self.run.config(), f"{key} = {self.run.path}" + f":{self.wish}" * bool(self.wish)
        if self.run.has_finished or self.run not in upstream(after):
            if not (self.wish or self.run.has_finished):
                raise InputError(
                    f"{name}: that run has not finished; launch with --after {self.run.path}, or add :STEP"
                )
            try:
                step = choose_step(self.run, self.wish)
            except InputError as error:
                cause = str(error).removeprefix(f"--step {self.wish}: ").replace("--step ", "RUN:")
                raise InputError(f"{name}: {cause}") from None
            if why := self.run.checkpoints.damage(step):
                raise InputError(f"{name}: the checkpoint of step {step} is damaged: {why}; name another step")
        elif not config.checkpoint.every:
            raise InputError(f"{name}: that run will keep no weights, since its checkpoint.every is null")
        elif self.wish == "best" and not config.validates:
            raise InputError(f"{name}: that run does not validate, so no step will be best; remove :best")
        elif self.wish not in (None, "best", str(config.steps)):
            raise InputError(f"{name}: that run may delete this checkpoint; name it alone, or with :best")


def upstream(run: RunDir | None) -> Iterator[RunDir]:
    """A run, the one that it waits for, and so on."""
    seen = set()
    while run and run.started and run not in seen:
        seen.add(run)
        yield run
        run = RunDir(Path(path)) if (path := run.inputs().after) else None
