"""A run's data, as the coordinator reads it."""

import logging
from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from pathlib import Path
from typing import Any

from slurm_rl.config import Config
from slurm_rl.data import index
from slurm_rl.data.prompts import Examples, Prompts
from slurm_rl.data.sampler import draw
from slurm_rl.data.transcripts import Transcriber
from slurm_rl.models.vision import Vision
from slurm_rl.rundir.run import RunDir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stream:
    """The endless series of training prompts or examples. A position in it is the whole state of the data."""

    rows: Prompts | Examples
    seed: int | None
    fraction: Fraction = Fraction(1)  # of the positions, evenly spread, that draw from `rows`
    others: "Stream | None" = None  # fills the rest

    def __getitem__(self, position: int) -> Any:
        drawn = ceil(position * self.fraction)
        if self.others and ceil((position + 1) * self.fraction) == drawn:
            return self.others[position - drawn]
        return self.rows[draw(drawn, 1, len(self.rows), self.seed)[0]]


def open_data(
    run: RunDir, config: Config, tokenizer: Any, vision: Vision | None = None
) -> tuple[Stream | None, list[Prompts | Examples]]:
    """The training rows, which an evaluation lacks, and those of each validation source."""
    return open_parts(index.load(run.path), Path(run.inputs().model), config, tokenizer, vision)


def open_parts(
    parts: list[index.Part], model: Path, config: Config, tokenizer: Any, vision: Vision | None = None
) -> tuple[Stream | None, list[Prompts | Examples]]:
    sources, stream, total, validation = config.data.named(), None, Fraction(0), []
    for number, part in enumerate(parts):
        log.info("%s", part.describe())
        source, limit = sources[part.source], config.model.max_seq_len
        rows: Prompts | Examples
        if part.kind == "prompts":
            rows = Prompts(part, source, tokenizer, limit, vision)
        else:
            scores = config.algorithm.trains_scores
            rows = Examples(part, source, Transcriber(tokenizer, source, model, scores=scores, vision=vision), limit)
        if part.use == "validation":
            validation.append(rows)
        else:
            weight = Fraction(str(source.weight)) * (len(rows) if config.offline else 1)
            total += weight
            stream = Stream(rows, config.seed + number if config.data.shuffle else None, weight / total, stream)
    return stream, validation
