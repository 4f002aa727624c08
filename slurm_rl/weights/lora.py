"""The tensors of a LoRA adapter, whole and with their rows as Megatron stacks them."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from slurm_rl.config.schema import Lora
from slurm_rl.models.lora import Adapter, weight_id
from slurm_rl.models.peft import TENSORS
from slurm_rl.models.spec import Weight


def initial_halves(lora: Lora) -> Callable[[Adapter], tuple[Tensor, Tensor]]:
    """A function that gives an adapter's A and B at step 0, in FP32."""
    if not lora.adapter:
        return _new_halves
    return functools.partial(_stored_halves, safe_open(Path(lora.adapter, TENSORS), "pt"))


def gain(adapter: Adapter) -> float | Tensor:
    """What B is multiplied by: one scale, or else each pair's scale in its own block and 0 outside."""
    weight, spans = adapter.weight, adapter.spans
    if len(spans) == 1 and (spans[0][0].rank, len(spans[0][0].parts)) == (adapter.rank, len(weight.parts)):
        return spans[0][0].scale
    blocks = {name: torch.zeros(shape[0], adapter.rank) for name, shape in weight.parts.items()}
    for pair, span in spans:
        for name in pair.parts:
            blocks[name][:, span] = pair.scale
    return _stacked(weight, blocks)


def merged(matrix: Tensor, a: Tensor, b: Tensor, gain: float | Tensor) -> Tensor:
    """A weight with its adapter added in, or a stack of weights with theirs."""
    b, scale = (b.float() * gain, 1.0) if isinstance(gain, Tensor) else (b.float(), gain)
    # In BF16, a GPU's addmm rounds the product before it adds.
    return torch.add(matrix, b @ a.float(), alpha=scale, out=torch.empty_like(matrix))


def _new_halves(adapter: Adapter) -> tuple[Tensor, Tensor]:
    """B is zero. A is random, and the same under every layout."""
    a, b = adapter.halves
    seed, bound = torch.Generator().manual_seed(zlib.crc32(weight_id(a).encode())), a.shape[1] ** -0.5
    return torch.empty(a.shape).uniform_(-bound, bound, generator=seed), torch.zeros(b.shape)


def _stored_halves(file: safe_open, adapter: Adapter) -> tuple[Tensor, Tensor]:
    weight = adapter.weight
    a = torch.zeros(adapter.rank, weight.shape[1])
    blocks = {name: torch.zeros(shape[0], adapter.rank) for name, shape in weight.parts.items()}
    for pair, span in adapter.spans:
        stored_a, stored_b = (file.get_slice(f"{pair.key}.lora_{half}.weight") for half in "AB")
        # Of all experts in one module, A has each expert's rows together. In B, the experts' columns take turns.
        index, experts = pair.expert or 0, stored_a.get_shape()[0] // pair.rank
        a[span] = stored_a[index * pair.rank : (index + 1) * pair.rank]
        b, count = stored_b[:][:, index::experts], len(pair.parts)
        for number, name in enumerate(pair.parts):
            blocks[name][:, span] = b[number::count] if pair.interleaved else b.chunk(count)[number]
    return a, _stacked(weight, blocks)


def _stacked(weight: Weight, parts: dict[str, Tensor]) -> Tensor:
    return torch.cat([parts[name][first : first + count] for name, first, count in weight.rows])
