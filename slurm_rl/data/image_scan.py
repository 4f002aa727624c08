"""The images of one piece of a file, as the scan before the queue meets them."""

from dataclasses import dataclass

from slurm_rl.config.data import Reading
from slurm_rl.data.image_files import size_of
from slurm_rl.data.images import ImageReader, looks_like_image
from slurm_rl.data.rows import Row
from slurm_rl.errors import InputError
from slurm_rl.models.vision import Vision


@dataclass(frozen=True)
class Sight:
    """What the scan of a source needs in order to check images."""

    vision: Vision | None  # None while the model is on the hub
    bases: list[str]  # for each shard, the folder from which paths count
    trouble: InputError | None = None  # with the model's processor, which matters only if there is an image
    drops: bool = False  # the run is to train on the text alone


class ImageScan(ImageReader):
    """Refuses an image that is broken, or that would by itself fill `limit` tokens."""

    def __init__(self, sight: Sight, shard: int, settings: Reading, limit: int) -> None:
        super().__init__(sight.bases[shard], settings, drops=sight.drops)
        self._sight, self._limit, self.found, self._first = sight, limit, False, not sight.drops

    def take(self, row: Row) -> tuple[Row, list[str]]:
        row, urls = super().take(row)
        first, self._first = self._first, False
        if first and not urls and (unread := [name for name, value in row.items() if looks_like_image(value)]):
            raise ValueError(
                f"its column {unread[0]} holds an image that the model would not see; name it in data.image_key, "
                "or set data.images: false"
            )
        if urls and self._sight.trouble:
            raise self._sight.trouble
        for url in urls:
            (width, height), vision, self.found = size_of(url, verify=True), self._sight.vision, True
            if vision and (count := vision.expand(width, height).count(vision.token)) >= self._limit:
                raise ValueError(
                    f"an image of {width} x {height} pixels takes {count:,} tokens, and model.max_seq_len is "
                    f"{self._limit:,}; set data.max_image_tokens, or raise model.max_seq_len"
                )
        return row, urls
