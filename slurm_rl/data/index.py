"""What the launch learnt about the data, stored in the run directory so that the job need not read them through."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from slurm_rl.config.data import Kind, Reading
from slurm_rl.data.images import ImageReader
from slurm_rl.data.layouts import Layout
from slurm_rl.data.shards import Shard
from slurm_rl.data.tasks import Task
from slurm_rl.errors import RunError
from slurm_rl.rundir import files

FORMAT = 1
_FILE = "data.npz"

Use = Literal["train", "validation"]


@dataclass(frozen=True)
class Part:
    """The rows that one source gives to training or to validation."""

    source: str
    use: Use
    shards: list[Shard]
    rows: np.ndarray  # of scan.ROW
    notes: list[str]
    answer_forms: list[str] | None = None  # which every row's answer has; None: each row is unwrapped on its own
    kind: Kind = "prompts"
    image_bases: list[str] | None = None  # for each shard, the folder from which paths count; None: no row has an image
    image_folders: list[str] = field(default_factory=list)  # in which its images' files lie
    drops_images: bool = False  # from the rows' messages, for a run on their text alone

    def describe(self) -> str:
        distinct = np.count_nonzero(np.diff(np.sort(self.rows["key"]))) + 1
        repeats = (
            f", of which {distinct:,} are distinct" if distinct < len(self.rows) and self.kind == "prompts" else ""
        )
        kind = self.kind + " with images" * bool(self.image_bases)
        return "; ".join([f"Data ({self.source}, {self.use}): {len(self.rows):,} {kind}{repeats}", *self.notes])

    def layout(self, settings: Reading) -> Layout:
        """The layout by which the job reads the rows.

        It demands neither prompt nor answer, since the launch saw to both.
        """
        return Layout(self.source, settings, needs_answer=False, needs_prompt=False, answer_forms=self.answer_forms)

    def images(self, shard: int, settings: Reading) -> ImageReader | None:
        """What takes the images out of that shard's rows, if any row has one."""
        if self.image_bases is None:
            return ImageReader(None, settings, drops=True) if self.drops_images else None
        return ImageReader(settings.image_folder or self.image_bases[shard], settings)

    def sample(self, settings: Reading, count: int) -> list[Task]:
        """Up to so many tasks, evenly spread."""
        return list(self.tasks(settings, -(-len(self.rows) // count)))

    def tasks(self, settings: Reading, stride: int = 1) -> Iterator[Task]:
        layout, rows = self.layout(settings), self.rows[::stride]
        opened = {shard: self.shards[shard].open(settings.prompt_key) for shard in set(rows["shard"].tolist())}
        for shard, start, end, _ in rows.tolist():
            yield layout.task(opened[shard].row(start, end), self.images(shard, settings))


def train_digest(parts: list[Part]) -> str:
    """A hash of the training data. For a single file, the SHA-256 of that file."""
    digests = [(part.source, shard.digest) for part in parts if part.use == "train" for shard in part.shards]
    return digests[0][1] if len(digests) == 1 else hashlib.sha256(json.dumps(digests).encode()).hexdigest()


def mounts(parts: list[Part]) -> list[str]:
    """What a container must see. A folder stands for its shards, of which there may be thousands."""
    paths = [[path for shard in part.shards for path in shard.paths] for part in parts]
    found = {path if len(some) == 1 else os.path.dirname(path) for some in paths for path in some}
    return sorted(found.union(*(part.image_folders for part in parts)))


def save(parts: list[Part], run: Path) -> None:
    described = [vars(part) | {"shards": list(map(asdict, part.shards)), "rows": None} for part in parts]
    content = io.BytesIO()
    np.savez(content, *(part.rows for part in parts), format=FORMAT, parts=json.dumps(described))
    files.write(run / _FILE, content.getvalue())


def exists(run: Path) -> bool:
    return _FILE in files.names(run)


def load(run: Path) -> list[Part]:
    stored = np.load(io.BytesIO(files.read(run / _FILE)))
    if stored["format"] != FORMAT:
        raise RunError(f"{run / _FILE} has format {stored['format']}, and this release reads {FORMAT}; launch again")
    return [
        Part(**part | {"shards": [Shard(**shard) for shard in part["shards"]], "rows": stored[f"arr_{number}"]})
        for number, part in enumerate(json.loads(stored["parts"].item()))
    ]
