"""Whether a run has images, and whether its model and layout can take them."""

import os
from pathlib import Path

from slurm_rl.config import Config, rules
from slurm_rl.config.data import Source
from slurm_rl.data.image_scan import Sight
from slurm_rl.data.index import Part
from slurm_rl.data.shards import Shard
from slurm_rl.errors import InputError
from slurm_rl.models import load_vision, takes_images, trained_spec, trained_vision

MOST_MOUNTS = 16


def sight_of(config: Config, source: Source, shards: list[Shard], model: Path | None) -> Sight | None:
    """How to check a source's images, or None if the model is not to see any."""
    if config.data.images is False:
        return Sight(None, [""] * len(shards), drops=True)
    if model and not takes_images(model):
        return None
    files = (os.path.abspath(shard.name) if os.path.isfile(shard.name) else shard.paths[0] for shard in shards)
    bases = [source.image_folder or os.path.dirname(file) for file in files]
    try:
        return Sight(load_vision(model, config.data.max_image_tokens) if model else None, bases)
    except InputError as error:
        return Sight(None, bases, error)


def to_mount(folders: set[str]) -> list[str]:
    """The few folders that a container must see in order to read from all of these."""
    while len(folders) > MOST_MOUNTS:
        deepest = max(one.count("/") for one in folders)
        folders = {os.path.dirname(one) if one.count("/") == deepest else one for one in folders}
    return sorted(folders)


def with_images(config: Config, parts: list[Part], model: Path) -> Config:
    """The config with `data.images` set if a row has one. Refuses what does not go with that."""
    if config.data.images is None and any(part.image_bases for part in parts):
        config = config.model_copy(update={"data": config.data.model_copy(update={"images": True})})
        if found := list(rules.problems(config)):
            raise InputError("\n".join(f"{key}: {text}" for key, text in found))
    if not (vision := trained_vision(model, config)):
        for key, used in (
            ("trainer.train_tower", config.trainer.train_tower),
            ("data.max_image_tokens", config.data.max_image_tokens),
        ):
            if used and not config.evaluation:
                raise InputError(f"{key}: the model sees no image in any row; remove it, or set data.images: true")
        return config
    layers = config.trainer.parallel.chunks(trained_spec(model, config).transformer["num_layers"])[0]
    if layers < vision.deepstack:
        raise InputError(
            f"trainer.parallel: the model's first {vision.deepstack} layers need the vision tower, and the pipeline's "
            f"first piece has {layers}; raise trainer.parallel.first_stage_layers"
        )
    return config
