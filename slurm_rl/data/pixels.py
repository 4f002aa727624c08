"""An image's pixels as a tower's input. The trainer and the replicas both make theirs here, from the same bytes."""

import safetensors.torch
import torch
from torch import Tensor


def tower_inputs(pixels: bytes, device: torch.device | str, dtype: torch.dtype) -> dict[str, Tensor]:
    """What transformers' image processor would have returned. Pixels travel as bytes, before they are normalised."""
    stored = {name: one.to(device) for name, one in safetensors.torch.load(pixels).items()}
    values, mean_C1, std_C1 = (stored.pop(name) for name in ("pixel_values", "mean", "std"))
    normalised = (values.view(len(values), len(mean_C1), -1) - mean_C1) / std_C1
    return {"pixel_values": normalised.view_as(values).to(dtype)} | stored
