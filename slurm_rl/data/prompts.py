"""The prompts or examples of one source, each read and tokenised when it is asked for."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from slurm_rl.config.data import Source
from slurm_rl.data.encoder import Encoder
from slurm_rl.data.examples import example_of
from slurm_rl.data.images import ImageReader
from slurm_rl.data.index import Part
from slurm_rl.data.rows import Row
from slurm_rl.data.tasks import Task
from slurm_rl.data.transcripts import Transcriber
from slurm_rl.errors import RunError
from slurm_rl.models.vision import Vision
from slurm_rl.types import Episode, TrainingSample


class _Rows:
    def __init__(self, part: Part, settings: Source, max_seq_len: int) -> None:
        for shard in part.shards:
            if not shard.unchanged():
                raise RunError(f"{shard.name} has changed since the launch, or this node cannot see it; launch again")
        self.source, self._rows, self._limit = part.source, part.rows, max_seq_len
        self._files = [shard.open(settings.prompt_key) for shard in part.shards]
        self._images = [part.images(shard, settings) for shard in range(len(part.shards))]

    def __len__(self) -> int:
        return len(self._rows)

    def _from[T](self, index: int, read: Callable[[Row, ImageReader | None], T]) -> Iterator[T]:
        """What `read` makes of the row, and then of those that may stand in for it.

        The launch counted tokens without transformers. Should the two differ, a row may turn out too long.
        """
        for later in range(index, index + len(self)):
            shard, start, end, _ = self._rows[index if later == index else later % len(self)].item()
            try:
                yield read(self._files[shard].row(start, end), self._images[shard])
            except ValueError as error:  # such as an image's file that has gone
                raise RunError(
                    f"a row of the source {self.source} could be read at the launch, but now: {error}"
                ) from None


class Prompts(_Rows):
    def __init__(
        self, part: Part, settings: Source, tokenizer: Any, max_seq_len: int, vision: Vision | None = None
    ) -> None:
        super().__init__(part, settings, max_seq_len)
        self._layout = part.layout(settings)
        self._encoder, self._prefill = Encoder(tokenizer, settings, vision), settings.prefill or ""

    def __getitem__(self, index: int) -> tuple[Task, list[int]]:
        for task, tokens in self._from(index, self._read):
            if len(tokens) < self._limit:
                return task, tokens
        raise RunError(f"no prompt of the source {self.source} leaves room for a reply; raise model.max_seq_len")

    def _read(self, row: Row, images: ImageReader | None) -> tuple[Task, list[int]]:
        task, encoder = self._layout.task(row, images), self._encoder
        tokens = encoder.encode(task) if task.prompt else []
        placed = encoder.placed(encoder.messages(task), tokens) if task.images else ()
        return replace(task, prefill=self._prefill, placed=placed), tokens


class Examples(_Rows):
    def __init__(self, part: Part, settings: Source, transcriber: Transcriber, max_seq_len: int) -> None:
        super().__init__(part, settings, max_seq_len)
        self._kind, self._settings, self._transcriber = part.kind, settings, transcriber

    def __getitem__(self, index: int) -> Episode:
        for samples in self._from(index, self._read):
            if all(sample.tokens <= self._limit for sample in samples):
                return Episode(samples, source=self.source)
        raise RunError(f"no row of the source {self.source} fits; raise model.max_seq_len")

    def _read(self, row: Row, images: ImageReader | None) -> list[TrainingSample]:
        return self._transcriber.samples(example_of(row, self._kind, self._settings, images))
