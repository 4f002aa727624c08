"""Runs the model's image processor, once for each image, for the replicas and the trainer alike."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import safetensors.numpy

from slurm_rl.data.image_files import decoded
from slurm_rl.errors import RunError
from slurm_rl.models.vision import Vision
from slurm_rl.types import Episode, Image, Pixels

THREADS = 8


class ImageProcessor:
    def __init__(self, model: Path, vision: Vision) -> None:
        from transformers import AutoImageProcessor

        self._processor = AutoImageProcessor.from_pretrained(model, **vision.processor)
        self._threads, self._lock = ThreadPoolExecutor(THREADS), threading.Lock()
        self._known = WeakKeyDictionary[Image, Future[Pixels]]()  # for as long as a sample has the image

    def submit(self, image: Image) -> Future[Pixels]:
        with self._lock:
            if image not in self._known:
                self._known[image] = self._threads.submit(self._process, image.url)
            return self._known[image]

    def submit_all(self, episodes: Iterable[Episode]) -> dict[Image, Future[Pixels]]:
        return {image: self.submit(image) for image in _images(episodes)}

    def forget(self, episodes: Iterable[Episode]) -> None:
        """Drops the pixels of episodes that are kept for their scores alone."""
        with self._lock:
            for image in _images(episodes):
                self._known.pop(image, None)

    def _process(self, url: str) -> Pixels:
        processor = self._processor
        try:
            made = processor(images=[decoded(url)], do_rescale=False, do_normalize=False, return_tensors="np")
        except ValueError as error:
            raise RunError(f"the model's image processor failed: {error}") from None
        values, scale = made["pixel_values"], processor.rescale_factor if processor.do_rescale else 1
        moments = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        mean, std = (np.broadcast_to(np.float32(one), 3)[:, None] * np.float32(1 / scale) for one in moments)
        arrays = {"pixel_values": values[0] if values.ndim == 5 else values, "mean": mean, "std": std}
        arrays["pixel_values"] = np.ascontiguousarray(arrays["pixel_values"], np.uint8)
        if (grid := made.get("image_grid_thw")) is None:
            return Pixels(safetensors.numpy.save(arrays))
        return Pixels(
            safetensors.numpy.save(arrays | {"image_grid_thw": grid}), int(grid[0, 2]) // processor.merge_size
        )


def _images(episodes: Iterable[Episode]) -> list[Image]:
    return [one.image for episode in episodes for sample in episode.samples for one in sample.images]
