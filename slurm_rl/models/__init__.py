"""Model families. Each turns a Hugging Face config.json into a ModelSpec, without importing an engine."""

import contextlib
import importlib
import pkgutil
import re
import runpy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_rl.config import Config
from slurm_rl.errors import InputError
from slurm_rl.models.checks import check_no_adapter, check_settings
from slurm_rl.models.folder import HEAD, locate, read_json
from slurm_rl.models.spec import ModelSpec
from slurm_rl.models.vision import Vision, processor_settings, with_tower

Describe = Callable[[dict[str, Any]], ModelSpec]

# A family is any file of this package that names its MODEL_TYPES.
_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Describe] = {name: one.describe for one in _MODULES for name in getattr(one, "MODEL_TYPES", [])}
_VISIONS = {name: one.vision for one in _MODULES if hasattr(one, "vision") for name in one.MODEL_TYPES}


def load_spec(folder: str | Path, family: str | None = None) -> ModelSpec:
    """The description of the model in this folder. `family` is the path of a user's own file."""
    path = Path(folder, "config.json")
    if not path.exists():
        check_no_adapter(Path(folder))
    settings = read_json(path)
    describe = _own(family) if family else FAMILIES.get(str(settings.get("model_type")))
    if not describe:
        raise InputError(
            f"{path}: model_type {settings.get('model_type')!r} is not supported; "
            f"choose a model of: {', '.join(FAMILIES)}; or describe yours in model.family"
        )
    stored = settings.get("quantization_config")
    in_fp8 = stored and stored.get("quant_method") == "fp8" and stored.get("weight_block_size") == [128, 128]
    in_mxfp4 = stored and stored.get("quant_method") == "mxfp4" and settings.get("model_type") == "gpt_oss"
    if stored and not (in_fp8 or in_mxfp4):
        raise InputError(
            f"{path}: its quantization_config is not supported; choose BF16, or FP8 in blocks of 128 x 128"
        )
    try:
        spec = describe(settings)
    except KeyError as error:
        raise InputError(f"{path}: {error} is missing; restore the file from the model's source") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}{f', as {family} describes it' if family else ''}: {error}") from None
    if family:
        check_settings(spec.transformer, family)
    with contextlib.suppress(InputError):  # a hub model's config is judged before its weights are fetched
        if spec.tied and HEAD in locate(Path(folder)):
            # vLLM would untie a head that it finds in the files, and no sync would reach it. So it reads no files.
            spec = replace(spec, vllm=spec.vllm | {"load_format": "dummy"})
    return spec


def trained_spec(folder: str | Path, config: Config) -> ModelSpec:
    """The description of the model in this folder, as the config trains it."""
    spec = load_spec(folder, config.model.family)
    if vision := trained_vision(folder, config):
        spec = with_tower(spec, vision, Path(folder))
    return spec.scoring() if config.algorithm.trains_scores else spec


def takes_images(folder: str | Path) -> bool:
    settings = read_json(Path(folder, "config.json"))
    return "vision_config" in settings and settings.get("model_type") in _VISIONS


def load_vision(folder: str | Path, max_tokens: int | None = None) -> Vision:
    """How the model in this folder sees an image, which is to take at most `max_tokens`."""
    if not takes_images(folder):
        kinds = ", ".join(name for name in _VISIONS if not name.endswith("_text"))
        raise InputError(f"{folder}: this model takes no images; choose one of {kinds}, or remove data.images")
    settings = read_json(Path(folder, "config.json"))
    try:
        return _VISIONS[settings["model_type"]](settings, processor_settings(Path(folder)), max_tokens)
    except KeyError as error:
        raise InputError(
            f"{folder}: {error} is missing from its configs; restore them from the model's source"
        ) from None
    except ValueError as error:
        raise InputError(f"{folder}: {error}") from None


def trained_vision(folder: str | Path, config: Config) -> Vision | None:
    """The same, if the run has images."""
    return load_vision(folder, config.data.max_image_tokens) if config.data.images else None


def _own(family: str) -> Describe:
    if re.search(r"\.py:\w+$", family):
        raise InputError(f"model.family = {family}: give the file alone, and call its function describe")
    try:
        return runpy.run_path(family)["describe"]
    except Exception as error:  # it is the user's code
        raise InputError(
            f"model.family = {family}: {type(error).__name__}: {error}; give a Python file with a function describe"
        ) from None
