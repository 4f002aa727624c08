"""Model families. Each turns a Hugging Face config.json into a ModelSpec, without importing an engine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from slurm_rl.errors import InputError
from slurm_rl.models import llama
from slurm_rl.models.folder import read_json
from slurm_rl.models.spec import ModelSpec

FAMILIES: dict[str, Callable[[dict[str, Any]], ModelSpec]] = {"llama": llama.describe}


def load_spec(folder: str | Path) -> ModelSpec:
    path = Path(folder, "config.json")
    settings = read_json(path)
    family = settings.get("model_type")
    if family not in FAMILIES:
        raise InputError(f"{path}: model_type {family!r} is not supported; choose a model of: {', '.join(FAMILIES)}")
    try:
        return FAMILIES[family](settings)
    except KeyError as error:
        raise InputError(f"{path}: {error} is missing; restore the file from the model's source") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None
