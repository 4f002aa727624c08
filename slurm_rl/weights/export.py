"""From a checkpoint to a Hugging Face model folder, one output file at a time."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from slurm_rl.config.schema import Trainer
from slurm_rl.errors import InputError, RunError
from slurm_rl.models import trained_spec
from slurm_rl.models.folder import SCALES, digest, load_tokenizer, padding_token, read_json
from slurm_rl.models.spec import ModelSpec
from slurm_rl.rundir.run import RunDir
from slurm_rl.rundir.steps import choose_step
from slurm_rl.weights.checkpoint_reader import CheckpointReader, trained_tensors
from slurm_rl.weights.experts import fused
from slurm_rl.weights.integrity import find_damage
from slurm_rl.weights.peft import export_adapter
from slurm_rl.weights.tensors import ModelFiles

FILE_BYTES = 4 * 2**30
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_WEIGHTS = re.compile(
    r"(\.(safetensors|pt|pth|ckpt|distcp|gguf|h5|msgpack|onnx|onnx_data)|(model|optimizer).*\.bin)(\.index\.json)?$"
)


def export_run(
    run: RunDir, out: Path, wish: str | None, precision: str | None, model: Path | None, adapter: bool = False
) -> tuple[int, str]:
    """Checks and exports the step that is wished for. Returns that step, and the precision."""
    config, step = run.config(), choose_step(run, wish)
    model = (model or Path(run.inputs().model)).expanduser()
    if not model.is_dir() or digest(model) != run.inputs().model_digest:  # what is frozen comes from there
        raise InputError(f"{model}: does not hold the model that the run began with; name its folder in --model")
    if changed := [name for name in run.changed_files(config, model) if not name.startswith("repair.")]:
        raise InputError(f"{model}: {changed[0]} is not the one that the run had; name that folder in --model")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: is in use; name a folder that is new or empty")
    checkpoint = run.checkpoints.trainer_path(step)
    if why := run.checkpoints.damage(step) or find_damage(checkpoint):
        remedy = "choose another with --step, or delete this one and launch again to repeat its steps"
        raise InputError(f"{checkpoint.parent}: this checkpoint cannot be read: {why}; {remedy}")
    spec = trained_spec(model, config)
    was_fp32 = ModelFiles(model).stored[next(iter(spec.tensors))].dtype == "F32" and config.trainer.precision == "auto"
    precision = precision or ("fp32" if was_fp32 or config.trainer.precision == "fp32" else "bf16")
    if adapter:
        export_adapter(model, spec, config, checkpoint, out, _DTYPES[precision])
    else:
        export(model, spec, config.trainer, checkpoint, out, _DTYPES[precision], config.model.chat_template)
    return step, precision


def export(
    model: Path,
    spec: ModelSpec,
    settings: Trainer,
    checkpoint: Path,
    out: Path,
    dtype: torch.dtype,
    template: str | None = None,
) -> None:
    """Writes a checkpoint as a Hugging Face folder. `out` appears whole or not at all."""
    try:
        others = list(_other_files(model))
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
            (draft := Path(scratch, out.name)).mkdir()
            _write(_tensors(ModelFiles(model), spec, settings, CheckpointReader(checkpoint), dtype), draft)
            for file in others:
                (copy := draft / file.relative_to(model)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            if template:  # transformers prefers this file to the one in tokenizer_config.json
                (draft / "chat_template.jinja").write_text(Path(template).read_text("utf-8-sig"), "utf-8")
            described = read_json(model / "config.json")
            described.pop("quantization_config", None)
            for part in described, described.get("text_config", {}):
                part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, str(dtype).removeprefix("torch."))
            if not any(file.suffix == ".py" for file in others):  # it would name code that is not there
                described.pop("auto_map", None)
            if spec.scores:
                _describe_as_classifier(described, model, draft)
            (draft / "config.json").write_text(json.dumps(described, indent=2))
            draft.rename(out)
    except (OSError, SafetensorError) as error:
        raise RunError(f"{out}: nothing was exported: {error}") from None


def _describe_as_classifier(described: dict[str, Any], model: Path, draft: Path) -> None:
    """Changes a config.json so that transformers loads a reward model, and scores the token that was trained."""
    classes = described.get("architectures") or []
    described["architectures"] = [re.sub(r"For[A-Z]\w+$", "ForSequenceClassification", name) for name in classes]
    described |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "tie_word_embeddings": False}
    for part in described, described.get("text_config", {}):
        part["pad_token_id"] = padding_token(model)
    if (padding := described["pad_token_id"]) is not None and (path := draft / "tokenizer_config.json").exists():
        path.write_text(
            json.dumps(read_json(path) | {"pad_token": load_tokenizer(model).id_to_token(padding)}, indent=2)
        )


def _other_files(model: Path) -> Iterator[Path]:
    """The files to carry along: all but the weights, what is hidden (such as .git and .env), and runs that were kept in
    the model's folder.
    """
    for folder, below, names in os.walk(model, followlinks=True):
        below[:] = [name for name in below if not (name.startswith(".") or RunDir(Path(folder, name)).started)]
        shown = (name for name in names if name == ".gitattributes" or not name.startswith("."))
        yield from filter(Path.is_file, (Path(folder, name) for name in shown if not _WEIGHTS.search(name)))


def _tensors(
    files: ModelFiles, spec: ModelSpec, settings: Trainer, checkpoint: CheckpointReader, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    yield from fused(trained_tensors(files, spec, settings, checkpoint, dtype), spec)
    for name, stored in files.stored.items():
        if spec.spare and re.search(spec.spare, name) and not name.endswith(SCALES):  # such as a vision tower
            yield name, files.tensor(name).to(dtype) if stored.dtype.startswith("F8") else files.tensor(name).clone()


def _write(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    index: dict[str, str] = {}
    held: dict[str, Tensor] = {}
    total = written = 0

    def flush() -> None:
        file = f"model-{len(set(index.values())) + 1:05}.safetensors"
        save_file(held, folder / file, {"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read
        index.update(dict.fromkeys(held, file))
        held.clear()

    for name, tensor in tensors:
        if held and total + tensor.nbytes - written > FILE_BYTES:
            flush()
            written = total
        held[name], total = tensor, total + tensor.nbytes
    flush()
    listing = {"metadata": {"total_size": total}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))
