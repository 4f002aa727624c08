"""The run directory, and the rules for starting or continuing a run in it."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from slurm_rl.config import Config, load_config, yaml_text
from slurm_rl.config.redaction import redacted
from slurm_rl.errors import InputError, RunError
from slurm_rl.rundir import files
from slurm_rl.rundir.attempt import Attempt
from slurm_rl.rundir.checkpoints import Checkpoints
from slurm_rl.rundir.fingerprints import fingerprints
from slurm_rl.rundir.inputs import Inputs
from slurm_rl.rundir.metrics import Metrics, score
from slurm_rl.rundir.pass_rates import PassRates
from slurm_rl.rundir.results import Results
from slurm_rl.rundir.reward_history import RewardHistory

Request = Literal["stop", "scale"]

# What may differ when a run continues from a checkpoint: nothing that changes what is learnt.
_MAY_CHANGE = (
    *("name", "run_dir", "steps", "launcher", "placement", "generator", "weights", "checkpoint", "recovery"),
    *("timeouts", "logging", "validation", "data.validation", "data.validation_split", "data.overlap"),
    *("env.timeout_s", "env.concurrency", "env.check", "rollout.weight_update", "rollout.save_batches"),
    *("env.episode_timeout_s", "env.endpoint_host"),
    *("trainer.nodes", "trainer.gpus_per_node", "trainer.parallel", "trainer.micro_batch_tokens"),
    *("trainer.recompute_activations", "trainer.offload_optimizer", "algorithm.dynamic_sampling.max_batches"),
    *("trainer.attention", "trainer.transformer_engine", "trainer.epochs", "data.images", "data.image_folder"),
    *(
        f"{model}.{key}"
        for model in ("teacher", "data.teacher", "judge", "reward_model")
        for key in ("tp", "replicas", "vllm")
    ),
    *(
        "criteria",
        "model.family",
        "model.chat_template",
        "data.sampling",
        "sandbox",
        "repair.system_prompt",
        "repair.user_prompt",
    ),
    # These are compared by content, so that they can move.
    *("model.name", "trainer.lora.adapter", "data.train", "data.train_split", "data.subset"),
)


@dataclass(frozen=True)
class RunDir:
    path: Path
    writer: Attempt | None = None  # as a program of that attempt has it

    @classmethod
    def open(cls, path: str | Path) -> "RunDir":
        run = cls(Path(path).expanduser().resolve())
        if not run.started:
            raise InputError(f"{path}: is not a run directory; give the one that the launch printed")
        return run

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints", self.writer)

    @property
    def metrics(self) -> Metrics:
        return Metrics(self.path / "metrics.jsonl", self.writer)

    @property
    def pass_rates(self) -> PassRates:
        return PassRates(self.path / "pass_rates.jsonl")

    @property
    def results(self) -> Results:
        return Results(self.path / "results")

    @property
    def origin(self) -> dict[str, Any] | None:
        """The `run` and the `step` from which this run branched off, if it did."""
        return files.read_json(self.path / "origin.json") if (self.path / "origin.json").exists() else None

    def evaluated_path(self, step: int) -> Path:
        """Where an evaluation keeps its links to a checkpoint, which the other run may delete meanwhile."""
        return self.path / "evaluated" / f"step_{step}"

    @property
    def reward_history(self) -> RewardHistory:
        return RewardHistory(self.path)

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def slurm_folder(self) -> Path:
        """The batch script and the output of each job, and submitit's files."""
        return self.logs / "slurm"

    def batch_path(self, step: int) -> Path:
        return self.path / "batches" / f"step_{step}.json"

    def log(self, program: str) -> Path:
        return self.logs / f"{program}.log"

    def config(self, overrides: Sequence[str] = ()) -> Config:
        if files.exists(path := self.path / "config.yaml"):
            files.read(path)  # or NFS may show this node that of an earlier launch
        return load_config(path, overrides).model_copy(update={"run_dir": str(self.path)})

    def earlier_configs(self) -> list[dict[str, Any]]:
        """The values that earlier launches ran with. The logs may still quote their credentials."""
        return list(map(yaml_text.read, self.logs.glob("config-until-attempt-*.yaml")))

    def inputs(self) -> Inputs:
        return Inputs(**files.read_json(self.path / "run.json")["inputs"])

    def changed_files(self, config: Config, model: Path) -> list[str]:
        """Which of the chat template, the tokenizer and the prompt files differ from those of the last launch."""
        if not (before := files.read_json(self.path / "run.json").get("fingerprints")):
            return []
        now = fingerprints(config, model)
        return [name for name in before | now if before.get(name) != now.get(name)]

    def last_step(self, config: Config) -> int:
        """`steps`, or the step at which the run ended because it had met its target."""
        if config.evaluation:
            return 0
        rows = self.metrics.read() if config.validation.target and self.started else []
        return int(rows[-1]["step"]) if config.validation.reached(rows) else config.steps

    def awaiting_validation(self, config: Config) -> list[int]:
        """The checkpoints that `validation.after_run` has yet to look at, or the newest if it may meet the target."""
        if config.evaluation:
            return [step for step in config.evaluation.steps if step not in self.results.read()]
        settings, saved = config.validation, self.checkpoints.steps()
        if not (saved and (settings.after_run or settings.target)) or config.rollout.replay:
            return []
        if settings.reached(rows := self.metrics.read()):
            return []
        done = {row["step"] for row in rows if score(row) is not None}
        steps = saved if settings.after_run else saved[-1:]
        return [step for step in steps if settings.is_due(step, config.steps) and step not in done]

    def is_complete(self, config: Config) -> bool:
        step = self.checkpoints.progress().step
        if step < self.last_step(config) or self.awaiting_validation(config):
            return False
        return not (step and self.checkpoints.damage(step))

    @property
    def has_finished(self) -> bool:
        """Whether the last launch has run to its end, and was neither stopped nor failed."""
        outcomes = (attempt.outcome for attempt in self.attempts_since_launch()[-1:])
        return any(outcome and outcome.ok and not outcome.cause for outcome in outcomes)

    def exported_path(self, model: str) -> Path:
        """Where the run keeps its copy of a model that an earlier run has trained."""
        return self.path / "models" / model

    def note_inputs(self, inputs: Inputs) -> None:
        known = {"inputs": asdict(inputs), "fingerprints": fingerprints(self.config(), Path(inputs.model))}
        files.write_json(self.path / "run.json", files.read_json(self.path / "run.json") | known)

    def identity(self) -> str:
        """The run's id, which stays the same over all its launches."""
        return files.read_json(self.path / "run.json")["id"]

    def submitted_job(self) -> str | None:
        """The Slurm job that the last launch queued, or the successor that took over from it."""
        return files.read_json(self.path / "run.json").get("job") if self.started else None

    def note_job(self, job: str) -> None:
        files.write_json(self.path / "run.json", files.read_json(self.path / "run.json") | {"job": job})

    @property
    def started(self) -> bool:
        return files.exists(self.path / "run.json") and (self.path / "config.yaml").is_file()

    def attempts(self) -> list[Attempt]:
        folder = self.path / "attempts"
        numbers = sorted(int(name) for name in files.names(folder) if name.isdigit()) if files.exists(folder) else []
        return [Attempt(folder / str(n)) for n in numbers if "job.json" in files.names(folder / str(n))]

    def attempts_since_launch(self) -> list[Attempt]:
        return self.attempts()[files.read_json(self.path / "run.json")["earlier_attempts"] :]

    def new_attempt(self, job: dict[str, Any]) -> Attempt:
        self.checkpoints.drop_unfinished()  # first, so that a straggler of the last attempt cannot publish afterwards
        step = self.checkpoints.progress().step
        attempt = Attempt.create(self.path / "attempts", job | {"step": step})
        self.metrics.rewind(step, attempt.rewound_path)
        self.pass_rates.copy(self.pass_rates, step)
        return attempt

    def ask(self, request: Request, content: Any = True) -> None:
        """Leave word for whichever job works here. It holds until the next launch."""
        try:
            files.write(self.path / f"{request}.json", json.dumps(content), mode=0o600)  # it may hold launcher.env
        except OSError as error:
            raise RunError(f"cannot write in {self.path}: {error.strerror}; `scancel` needs no file") from None

    def asked(self, request: Request) -> Any:
        return files.read_json(self.path / f"{request}.json") if f"{request}.json" in files.names(self.path) else None

    def check(self, config: Config, inputs: Inputs | None) -> None:
        """Refuse a directory in which this config may not run. Changes nothing."""
        elsewhere = "choose another run_dir"
        if not self.started:
            if self.path.exists() and (not self.path.is_dir() or set(files.names(self.path)) - {"run.json"}):
                raise InputError(f"run_dir: {self.path} holds files that are not a slurm_rl run; {elsewhere}")
            return
        before = self.config()
        if inputs and inputs.model_digest != self.inputs().model_digest:
            raise InputError(
                f"run_dir: {self.path} holds a run of another model ({before.model.name}, as it was then) than "
                f"model.name = {config.model.name}; {elsewhere}"
            )
        if not self.checkpoints.progress().step:
            return
        old, new = dict(_flatten(before.model_dump())), dict(_flatten(config.model_dump()))
        changes = [
            f"{key}: {redacted(old.get(key), key)!r} -> {redacted(new.get(key), key)!r}"
            for key in sorted(old.keys() | new.keys())
            if old.get(key) != new.get(key) and not _may_change(key)
        ]
        if inputs and inputs.train_digest != self.inputs().train_digest:
            changes.append("data.train: the content differs")
        if inputs:
            changes += [f"{name} differs" for name in self.changed_files(config, Path(inputs.model))]
        if changes:
            raise InputError(
                f"run_dir: {self.path} has a checkpoint made with other settings ({'; '.join(changes)}); "
                f"restore them to continue that run, branch off it with --from, or {elsewhere}"
            )

    def record(self, config: Config, inputs: Inputs) -> None:
        identity = self.identity() if self.started else secrets.token_hex(8)
        try:
            self.checkpoints.drop_unfinished()  # first, since it may be what filled the disk
            self.path.mkdir(parents=True, exist_ok=True)
            for request in get_args(Request):
                (self.path / f"{request}.json").unlink(missing_ok=True)
            if not self.reward_history.versions():  # before this launch replaces the code
                self.reward_history.note(1)
            attempts = len(self.attempts())
            about = {"id": identity, "inputs": asdict(inputs), "earlier_attempts": attempts}
            files.write_json(self.path / "run.json", about | {"fingerprints": fingerprints(config, Path(inputs.model))})
            values = config.model_dump()
            is_private = redacted(values) != values or config.launcher.setup
            self.logs.mkdir(exist_ok=True)
            if attempts and not (earlier := self.logs / f"config-until-attempt-{attempts}.yaml").exists():
                files.write(earlier, (self.path / "config.yaml").read_text(), mode=0o600)
            files.write(self.path / "config.yaml", yaml_text.dump(values), mode=0o600 if is_private else 0o666)
        except OSError as error:
            remedy = "free some space there" if files.is_full(error) else "choose another"
            raise InputError(f"run_dir: cannot write in {self.path}: {error.strerror}; {remedy}") from None


def _may_change(key: str) -> bool:
    """Whether a key may differ when a run continues. A source's keys count as those of `data` and `env`."""
    key = re.sub(r"^data\.sources\.[^.]+\.(env\.)?", lambda match: match[1] or "data.", key)
    return any(f"{key}.".startswith(f"{free}.") for free in _MAY_CHANGE)


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
