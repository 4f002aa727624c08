"""Small layers whose weights every tensor-parallel rank holds whole, and applies to its own tokens or heads."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.functional import layer_norm, linear, rms_norm


def parameter(config: Any, *shape: int, fp32: bool = False, **marks: Any) -> Parameter:
    """An uninitialised parameter.

    Megatron reads marks from it: `sequence_parallel` has the ranks' gradients added up.
    """
    dtype = torch.float32 if fp32 else config.params_dtype
    made = Parameter(torch.empty(shape, dtype=dtype, device=torch.cuda.current_device()))
    vars(made).update(marks)
    return made


class Norm(Module):
    """RMSNorm. Megatron's needs Transformer Engine for sequence parallelism, and for a weight that is added to 1."""

    def __init__(
        self, config: Any, hidden_size: int, eps: float, zero_centered: bool | None = None, fp32: bool = False
    ) -> None:
        super().__init__()
        self.weight, self._eps = parameter(config, hidden_size, fp32=fp32, sequence_parallel=True), eps
        self._zero_centered = config.layernorm_zero_centered_gamma if zero_centered is None else zero_centered

    def forward(self, x: Tensor) -> Tensor:
        if self._zero_centered:  # in BF16, the sum would lose most of the weight
            return rms_norm(x.float(), self.weight.shape, 1 + self.weight.float(), self._eps).to(x.dtype)
        return rms_norm(x, self.weight.shape, self.weight, self._eps)


class LayerNorm(Norm):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(config, hidden_size, eps)
        self.bias = parameter(config, hidden_size, sequence_parallel=True)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.float() + self._zero_centered
        return layer_norm(x.float(), weight.shape, weight, self.bias.float(), self._eps).to(x.dtype)


class WholeLinear(Module):
    """An undivided linear layer.

    Latent attention's down projections need it: with them divided, Megatron drops part of the rotary key's gradient.
    """

    def __init__(self, config: Any, rows: int, columns: int | None = None) -> None:
        super().__init__()
        self.weight = parameter(config, rows, columns or config.hidden_size, sequence_parallel=True)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return linear(x, self.weight), None


class ScoreHead(Module):
    """One number for a token. Every tensor-parallel rank applies it to all tokens, and so has the whole gradient."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.weight = parameter(config, 1, config.hidden_size)

    def forward(self, hidden_VD: Tensor) -> Tensor:
        return linear(hidden_VD.float(), self.weight.float())
