"""What can be found wrong before the queue, without an engine. The run directory is written only if all holds."""

import hashlib
import importlib.util
import json
import os
import shutil
from pathlib import Path

from slurm_rl.config import Config
from slurm_rl.config.launcher import ROLES
from slurm_rl.data.tasks import TaskFile
from slurm_rl.errors import InputError, RunError
from slurm_rl.launch.fetch import fetch_data, fetch_model, is_hub_name
from slurm_rl.models import folder as model_folder
from slurm_rl.models import load_spec
from slurm_rl.rundir.run import Inputs, RunDir
from slurm_rl.supervisor.owner import check_unowned

_NEEDS = {"trainer": ("torch", "megatron", "transformers", "math_verify"), "generator": ("vllm",)}


def prepare(config: Config, own_job: str | None = None) -> RunDir | None:
    """The run directory, ready for a supervisor; None if its run is complete."""
    run = RunDir(Path(config.run_dir))
    check_offline(config)
    check_unowned(run, own_job)
    inputs = _resolve(config, run)
    run.check(config, inputs)
    if (done := run.checkpoints.progress().step) >= config.steps:
        print(f"{run.path} has reached step {done} already. To go on, set steps higher.")
        return None
    run.record(config, inputs)
    return run


def check_offline(config: Config) -> None:
    data = config.data
    for key, name in {
        "model.name": config.model.name,
        "data.train": data.train,
        "data.validation": data.validation,
    }.items():
        if name and not is_hub_name(name) and not os.path.exists(name):
            raise InputError(
                f"{key} = {name}: does not exist, beside the config or in {Path.cwd()}; "
                "give a path, or a hub name of the form owner/name"
            )
    if not is_hub_name(config.model.name):
        _check_layout(config, Path(config.model.name))
    RunDir(Path(config.run_dir)).check(config, None)


def check_engines(config: Config) -> None:
    """Only where the programs will run in this very Python."""
    for role in ROLES:
        resources = config.launcher.resources(role)
        if not (resources.container or resources.python):
            for module in _NEEDS[role]:
                if not importlib.util.find_spec(module):
                    raise RunError(
                        f"the {role} needs {module}, which this Python lacks; run scripts/install.sh, "
                        "or name another environment in launcher.python or launcher.container"
                    )
        elif resources.python and not resources.container and not shutil.which(os.path.expanduser(resources.python)):
            raise InputError(f"launcher.python = {resources.python}: no such program; give the path of a Python")


def _resolve(config: Config, run: RunDir) -> Inputs:
    name, data = config.model.name, config.data
    if run.started and run.config().model.name == name and os.path.isdir(run.inputs().model):
        model = Path(run.inputs().model)  # the hub may have a newer revision by now
    else:
        _check_layout(config, fetch_model(name, config_only=True))  # before gigabytes are fetched
        model = fetch_model(name)
    model_folder.check_tensors(model, load_spec(model))
    if not any((model / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError(f"model.name = {name}: has no tokenizer.json; save the tokenizer into the model's folder")

    train = fetch_data("data.train", data.train, data.train_split)
    validation = fetch_data("data.validation", data.validation, data.validation_split) if data.validation else None
    chats = [
        isinstance(task.prompt, list)
        for path in filter(None, (train, validation))
        for task in TaskFile(path, data).scan()
    ]
    if data.system_prompt is not None and data.chat_template is False:
        raise InputError("data.system_prompt needs a chat template; remove it, or data.chat_template: false")
    if (any(chats) or data.chat_template or data.system_prompt is not None) and not model_folder.has_chat_template(
        model
    ):
        raise InputError(
            f"model.name = {name}: has no chat template, which chat prompts, data.system_prompt and "
            "data.chat_template need; use an instruction-tuned model, or plain text with data.prompt_template"
        )
    with train.open("rb") as file:
        train_digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Inputs(str(model), str(train), str(validation) if validation else None, _model_digest(model), train_digest)


def _check_layout(config: Config, model: Path) -> None:
    spec, name = load_spec(model), config.model.name
    shape, trainer, generator = spec.transformer, config.trainer.parallel, config.generator.parallel
    if config.model.max_seq_len > spec.max_positions:
        raise InputError(
            f"model.max_seq_len = {config.model.max_seq_len}: {name} has {spec.max_positions} positions; lower it"
        )
    for key, size, count, what in [
        ("trainer.parallel.tp", trainer.tp, shape["num_query_groups"], "key-value heads"),
        ("trainer.parallel.tp", trainer.tp, shape["ffn_hidden_size"], "MLP units"),
        ("trainer.parallel.pp", trainer.pp, shape["num_layers"], "layers"),
        ("generator.parallel.tp", generator.tp, shape["num_attention_heads"], "attention heads"),
        ("generator.parallel.tp", generator.tp, shape["ffn_hidden_size"], "MLP units"),
    ]:
        if count % size:
            raise InputError(f"{key} = {size}: does not divide the {count} {what} of {name}; choose a size that does")
    if fixed := sorted(config.trainer.megatron.keys() & shape.keys()):
        raise InputError(f"trainer.megatron.{fixed[0]}: comes from the config.json of {name}; remove it")


def _model_digest(model: Path) -> str:
    """Tells models apart by their config and a sample of their weights; reading all would take minutes."""
    digest = hashlib.sha256(json.dumps(model_folder.read_json(model / "config.json"), sort_keys=True).encode())
    for path in sorted({path for path, _ in model_folder.stored_tensors(model).values()}):
        with path.open("rb") as file:
            for part in range(16):
                file.seek(path.stat().st_size * part // 16)
                digest.update(file.read(4096))
    return digest.hexdigest()
