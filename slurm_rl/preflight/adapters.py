"""Finds the PEFT adapter from which a run starts, checks it against the model, and keeps a copy with the run."""

import glob
import os
import re
import shutil
import tempfile
from pathlib import Path

from slurm_rl.config import Config
from slurm_rl.config.schema import Lora
from slurm_rl.data.fetch import fetch_files, is_hub_name
from slurm_rl.errors import InputError
from slurm_rl.models import folder as model_folder
from slurm_rl.models.peft import CONFIG, TENSORS, PeftAdapter
from slurm_rl.models.spec import ModelSpec
from slurm_rl.preflight.models import Located
from slurm_rl.rundir.run import RunDir

_KEY = "trainer.lora.adapter"


def locate(config: Config, *, fetch: bool) -> Config:
    """The config with the adapter's folder, digest, rank and alpha. One on the hub is left there, unless `fetch`."""
    if not ((lora := config.trainer.lora) and lora.adapter):
        return config
    if is_hub_name(lora.adapter) and not fetch:
        return _with(config, before) if (before := _recorded(config)) and before.adapter else config
    folder = fetch_files(lora.adapter, [CONFIG, TENSORS], _KEY) if is_hub_name(lora.adapter) else Path(lora.adapter)
    if not folder.is_dir():
        kept = before.adapter if (before := _recorded(config)) else None
        remedy = f"this run has a copy in {kept}" if kept and os.path.isdir(kept) else "give one, or a hub name"
        raise InputError(f"{_KEY} = {lora.adapter}: is no folder, beside the config or in {Path.cwd()}; {remedy}")
    stored = PeftAdapter(folder)
    own = {"rank": stored.settings["r"], "alpha": float(stored.settings["lora_alpha"])}
    for key in sorted(own.keys() & lora.model_fields_set):
        if getattr(lora, key) != own[key]:
            raise stored.refusal(
                f"has {key} {own[key]:g}, but trainer.lora.{key} = {getattr(lora, key):g}; remove that"
            )
    if lora.digest not in (None, stored.digest):
        raise stored.refusal("is no longer the adapter that the run began with; restore that")
    return _with(config, lora.model_copy(update=own | {"adapter": str(folder), "digest": stored.digest}))


def check(config: Config, spec: ModelSpec, model: Located) -> None:
    """Refuses an adapter that does not fit the model, or that was trained on another."""
    if not ((lora := config.trainer.lora) and lora.adapter and lora.digest):
        return
    (stored := PeftAdapter(Path(lora.adapter))).pairs(spec)
    base, before = stored.settings.get("base_model_name_or_path"), _recorded(config)
    if not base or config.evaluation or config.rollout.replay or (before and before.digest == lora.digest):
        return  # a run that has begun knows its model by its digest, wherever that has moved
    if not model.stage and glob.glob(os.path.join(glob.escape(base), "model*.safetensors")):
        same = model_folder.digest(Path(base)) == model_folder.digest(model.folder)
    else:
        same = _short_name(base) == _short_name(config.model.name)
    if not same:
        raise stored.refusal(
            f"was trained on {base}, which is not model.name = {config.model.name}; name that model, or if both are "
            f"the same, set base_model_name_or_path in {CONFIG} to null"
        )


def with_copy(config: Config) -> Config:
    """The config as the run records it, which names the run's own copy of the adapter."""
    if not ((lora := config.trainer.lora) and lora.digest):
        return config
    copy = RunDir(Path(config.run_dir)).exported_path("adapter") / lora.digest
    return _with(config, lora.model_copy(update={"adapter": os.path.abspath(copy)}))


def keep(config: Config) -> None:
    """Makes that copy. Jobs and exports read it, so the original may change or go."""
    given, kept = config.trainer.lora, with_copy(config).trainer.lora
    if not (given and given.adapter and kept and kept.adapter) or given.adapter == kept.adapter:
        return
    copy = Path(kept.adapter)
    try:
        copy.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=copy) as scratch:
            for name in CONFIG, TENSORS:
                Path(shutil.copyfile(Path(given.adapter, name), Path(scratch, name))).rename(copy / name)
    except OSError as error:
        raise InputError(f"run_dir: cannot copy {_KEY} to {copy}: {error.strerror}; make room there") from None


def _recorded(config: Config) -> Lora | None:
    run = RunDir(Path(config.run_dir))
    return run.config().trainer.lora if run.started else None


def _with(config: Config, lora: Lora) -> Config:
    return config.model_copy(update={"trainer": config.trainer.model_copy(update={"lora": lora})})


def _short_name(model: str) -> str:
    """A model's name without its owner or its folder, which differ between copies. The hub's cache has both in one."""
    cached = re.search(r"models--.+?--([^/]+)/snapshots/", model)
    return (cached[1] if cached else Path(model).name).lower()
