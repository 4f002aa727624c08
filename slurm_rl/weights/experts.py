"""The forms in which files hold all of a layer's experts in one tensor."""

import re
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding

from slurm_rl.models.spec import ModelSpec

EXPERT_TENSOR = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def from_mxfp4(bytes_RBN: Tensor, exponents_RB: Tensor) -> Tensor:
    """R rows in FP32. A byte holds two numbers, the first in its low half, and each of B blocks has a power of two."""
    pairs = torch.tensor([(low, high) for high in _E2M1 for low in _E2M1])
    return embedding(bytes_RBN.int(), pairs).mul_((exponents_RB - 127.0).exp2()[..., None, None]).flatten(1)


def fused(tensors: Iterable[tuple[str, Tensor]], spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """The same tensors, with each layer's experts joined if transformers loads them in no other form."""
    interleaved, filling, missing = spec.fused_experts == "interleaved", dict[str, Tensor](), dict[str, int]()
    transposed = interleaved or spec.fused_experts == "transposed"
    for name, tensor in tensors:
        if not (found := spec.fused_experts and EXPERT_TENSOR.fullmatch(name)):
            yield name, tensor
            continue
        module, expert, part, kind = found.groups()
        parts = ["down"] if part == "down" else ["gate", "up"]
        key = f"{module}.{'_'.join(parts)}_proj{'_bias' * (kind == 'bias')}"
        if key not in filling:
            shape = len(parts) * len(tensor), *tensor.shape[1:]
            filling[key] = tensor.new_empty(spec.experts, *(shape[::-1] if transposed else shape))
            missing[key] = spec.experts * len(parts)
        own, index = filling[key][int(expert)], parts.index(part)
        own = own.t() if transposed else own
        (own[index :: len(parts)] if interleaved else own.chunk(len(parts))[index]).copy_(tensor)
        missing[key] -= 1
        if not missing[key]:
            yield key, filling.pop(key)
