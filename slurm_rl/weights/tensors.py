"""Between Hugging Face tensors and the whole parameters that Megatron stacks from them."""

import functools
from collections import defaultdict
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from slurm_rl.models.folder import SCALES, locate
from slurm_rl.models.spec import Shape, Weight
from slurm_rl.weights.experts import from_mxfp4
from slurm_rl.weights.fp8 import dequantize


class ModelFiles:
    """Reads from a model's folder just what is asked for. What is stored in FP8 or MXFP4 comes in FP32."""

    def __init__(self, folder: Path) -> None:
        self.stored = locate(folder)
        self._open = functools.lru_cache(4)(lambda path: safe_open(path, "pt"))

    def tensor(self, name: str) -> Tensor:
        stored = self.stored[name]
        if len(stored.shape) != 2 and stored.expert is None:
            return self._open(stored.path).get_tensor(stored.key)
        return self._rectangle(name, 0, stored.shape[0], *(slice(0, size) for size in stored.shape[1:]))

    def block(self, weight: Weight, corner: Shape, shape: Shape, dtype: torch.dtype) -> Tensor:
        """A rectangle of the whole parameter. Rows beyond its end are the vocabulary's padding, and zero."""
        block, at = torch.zeros(shape, dtype=dtype), -corner[0]
        columns = [slice(corner[1], corner[1] + shape[1])] if len(shape) > 1 else []
        for name, first, count in weight.rows:
            start, stop = max(at, 0), min(at + count, shape[0])
            if start < stop:
                block[start:stop] = self._rectangle(name, first + start - at, stop - start, *columns)
            at += count
        return block

    def _rectangle(self, name: str, first: int, count: int, *columns: slice) -> Tensor:
        stored = self.stored[name]
        expert = [] if stored.expert is None else [stored.expert]
        start, step = stored.first_row + first * stored.step, stored.step
        rows, file = slice(start, start + (count - 1) * step + 1), self._open(stored.path).get_slice(stored.key)
        if scales := stored.scales:
            exponents = self._open(scales.path).get_slice(scales.key)[*expert, rows]
            return from_mxfp4(file[*expert, rows][::step], exponents[::step])[:, *columns]
        values = (file[*expert, *columns, rows].T if stored.transposed else file[*expert, rows, *columns])[::step]
        if not stored.dtype.startswith("F8"):
            return values
        return dequantize(values, self.tensor(name + SCALES), first, columns[0].start)


def unstack(weight: Weight, whole: Tensor, *, copy: bool = True) -> dict[str, Tensor]:
    """A parameter's Hugging Face tensors, without the vocabulary's padding.

    Unless `copy`, they are views where they can be.
    """
    rows, stretches = weight.rows, defaultdict[str, dict[int, Tensor]](dict)
    for (name, first, _), one in zip(rows, whole[: weight.shape[0]].split([row[2] for row in rows]), strict=True):
        stretches[name][first] = one
    pieces = {name: [stretches[name][first] for first in sorted(stretches[name])] for name in weight.parts}
    return {name: torch.cat(own) if copy or len(own) > 1 else own[0] for name, own in pieces.items()}
