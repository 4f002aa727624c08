"""FP8 (E4M3) weights, with one FP32 scale for each square block."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from slurm_rl.models.folder import FP8_BLOCK, SCALES

LARGEST = torch.finfo(torch.float8_e4m3fn).max


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, and the scales by which to multiply them. `matrix` may be a stack of matrices."""
    rows, columns = matrix.shape[-2:]
    padded = pad(matrix.float(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
    blocks = padded.unflatten(-1, (-1, FP8_BLOCK)).unflatten(-3, (-1, FP8_BLOCK))
    largest = blocks.abs().amax((-3, -1), keepdim=True)
    scales = torch.where(largest == 0, 1, largest / LARGEST)
    small = (blocks / scales).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
    return small.view(padded.shape)[..., :rows, :columns].contiguous(), scales[..., 0, :, 0].contiguous()


def dequantize(part: Tensor, scales: Tensor, first_row: int = 0, first_column: int = 0) -> Tensor:
    """Multiplies FP8 weights by their scales. `part` may be any rectangle of the matrix that has these scales."""
    rows = torch.arange(first_row, first_row + part.shape[0]) // FP8_BLOCK
    columns = torch.arange(first_column, first_column + part.shape[1]) // FP8_BLOCK
    return part.float() * scales[rows][:, columns]


def with_scales(tensors: Iterable[tuple[str, Tensor]], names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """The tensors in FP8, with their scales, as an FP8 checkpoint would hold them."""
    for name, tensor in tensors:
        yield from zip((name, name + SCALES), quantize(tensor) if name in names else [tensor], strict=False)
