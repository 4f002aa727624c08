"""Batches as files: those that a checkpoint holds for later steps, and those that are saved for a replay."""

import json
from array import array
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from slurm_rl.coordinator.batches import Batch
from slurm_rl.errors import InputError
from slurm_rl.rundir import files
from slurm_rl.rundir.run import RunDir
from slurm_rl.types import Image

FORMAT = 2


def write_batches(path: Path, batches: list[Batch]) -> None:
    path.parent.mkdir(exist_ok=True)
    images: dict[int, str] = {}  # a group's samples have the same ones

    def plain(value: Any) -> Any:
        if isinstance(value, array):
            return value.tolist()
        if not isinstance(value, Image):
            return vars(value)
        images[value.key] = value.url
        return str(value.key)

    written = json.dumps(batches, default=plain)
    files.write(path, f'{{"format": {FORMAT}, "batches": {written}, "images": {json.dumps(images)}}}')


def read_batches(path: Path) -> list[Batch]:
    stored = files.read_json(path)
    if stored["format"] > FORMAT:
        raise InputError(f"{path}: it has format {stored['format']} and this release reads {FORMAT}; upgrade slurm_rl")
    batches = list(map(_from_format_1, stored["batches"])) if stored["format"] == 1 else stored["batches"]
    images = {key: Image(url) for key, url in stored.get("images", {}).items()}
    samples = (sample for batch in batches for episode in batch["episodes"] for sample in episode["samples"])
    for placed in (one for sample in samples for one in sample.get("images", [])):
        placed["image"] = images[placed["image"]]
    return TypeAdapter(list[Batch]).validate_python(batches)


def _from_format_1(batch: dict[str, Any]) -> dict[str, Any]:
    """Converts a batch in which each episode was one sample, with its advantage beside it."""
    episodes = [
        one | {"advantage": advantage, "samples": [one | {"loss_mask": one.get("sampled")}]}
        for one, advantage in batch["samples"]
    ]
    return batch | {"episodes": episodes}


class ReplaySource:
    """Reads the batches that `source` trained on after `step`."""

    def __init__(self, source: RunDir, step: int) -> None:
        self._source, self._step = source, step

    async def next(self) -> Batch:
        self._step += 1
        return read_batches(self._source.batch_path(self._step))[0]
