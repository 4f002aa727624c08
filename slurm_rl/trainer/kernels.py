"""What stands in for the fused kernels of Apex and Transformer Engine."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def fused[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A decorator for a function that is compiled on a GPU, once for any number of tokens: the first axis of each
    tensor.
    """
    if not torch.cuda.is_available():
        return function
    compiled = torch.compile(function)

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        for tensor in filter(torch.is_tensor, arguments):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*arguments, **named)

    return call


def add_weight_gradient(input_TI: Tensor, grad_TO: Tensor, total_OI: Tensor) -> None:
    """Adds a weight's gradient to its sum within the matrix product.

    A gradient of its own would be written, rounded and read again in every pack.
    """
    if total_OI.is_cuda and total_OI.dtype != input_TI.dtype and len(input_TI):
        torch.addmm(total_OI, grad_TO.T, input_TI, out_dtype=total_OI.dtype, out=total_OI)
    else:
        total_OI.addmm_(grad_TO.T.to(total_OI.dtype), input_TI.to(total_OI.dtype))


def is_recomputing() -> bool:
    """Whether this forward pass runs within a backward pass."""
    return torch._C._current_graph_task_id() != -1


def unread(like: Tensor, *shape: int) -> Tensor:
    """Stands in for a result that nothing depends on. Should something do so, it becomes NaN and not merely wrong."""
    return like.new_full((), torch.nan).expand(shape)
