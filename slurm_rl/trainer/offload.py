"""Takes the trainer's tensors off the GPU: all of them while a colocated generator has its turn, or Adam's for good."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim.adamw import adamw


class CpuOffloader:
    """Moves tensors to the host and back.

    It frees and refills the memory behind tensors, so that all of Megatron's views of it stay valid. A tensor may
    change only after a `fetch` of all, and a frozen parameter never: what has not changed is not copied again.
    """

    def __init__(self) -> None:
        self.resident = False  # then only what need not be kept leaves the GPU
        self.moved = 0  # bytes, in both directions
        self._copies: dict[UntypedStorage, Tensor] = {}  # kept, since pinning takes many times as long as copying
        self._sizes: dict[UntypedStorage, int] = {}  # of what is away
        self._fresh: dict[UntypedStorage, Any] = {}  # whose copy is up to date; on a GPU, once this event has passed
        self._frozen: set[UntypedStorage] = set()
        self._stream: Any = None

    def offload(self, tensors: Iterable[Tensor], *, keep: bool = True) -> None:
        """Frees the tensors' GPU memory. Without `keep`, they come back holding anything."""
        frozen: dict[UntypedStorage, bool] = {}
        for tensor in () if keep and self.resident else tensors:
            if (storage := tensor.untyped_storage()) not in self._sizes:
                own = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
                frozen[storage] = frozen.get(storage, True) and own
        for storage in frozen if keep else ():
            if storage not in self._copies:
                self._copies[storage] = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.is_cuda)
                self._frozen |= {storage} if frozen[storage] else set()
            self._start_copy(storage)
        for storage in frozen:
            if event := self._fresh.get(storage):
                event.synchronize()
            self._sizes[storage] = storage.nbytes()
            storage.resize_(0)
        torch.cuda.empty_cache()

    def copy_ahead(self) -> None:
        """Starts to copy to the host what has been there before. The GPU can go on reading it meanwhile."""
        for storage in self._copies:
            self._start_copy(storage)

    def fetch(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Brings these tensors back to the GPU to be read, or all of them to be trained."""
        wanted = self._sizes if tensors is None else {tensor.untyped_storage() for tensor in tensors}
        for storage in self._sizes.keys() & wanted:
            storage.resize_(self._sizes.pop(storage))
            if storage in self._copies:
                storage.copy_(self._copies[storage].untyped_storage(), non_blocking=True)
                self.moved += storage.nbytes()
        if self._stream:
            torch.cuda.current_stream().synchronize()
        if tensors is None:
            self._fresh = {storage: None for storage in self._frozen}
            if self._stream:
                self._stream.synchronize()

    def _start_copy(self, storage: UntypedStorage) -> None:
        if storage in self._fresh:
            return
        copy, event = self._copies[storage].untyped_storage(), None
        if storage.is_cuda:
            self._stream = self._stream or torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                copy.copy_(storage, non_blocking=True)
            event = self._stream.record_event()
        else:
            copy.copy_(storage)
        self._fresh[storage], self.moved = event, self.moved + storage.nbytes()

    def readable(self, tensor: Tensor) -> Tensor:
        """A tensor's values, wherever they are."""
        if (storage := tensor.untyped_storage()) not in self._sizes:
            return tensor.detach()
        view = torch.empty(0, dtype=tensor.dtype)
        return view.set_(
            self._copies[storage].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


@torch.no_grad()
def step_from_host(adam: Any) -> None:
    """Makes an Adam step, in place of `adam.step`, where its moments lie in host memory.

    The GPU holds one parameter's at a time.
    """
    for group in adam.param_groups:
        settings = {key: group[key] for key in ("lr", "eps", "weight_decay", "fused", "amsgrad", "maximize")}
        settings["beta1"], settings["beta2"] = group["betas"]
        for weights in group["params"]:
            state = adam.state[weights]
            stored = state["exp_avg"], state["exp_avg_sq"]
            first, second = (one.to(weights.device, non_blocking=True, copy=True) for one in stored)
            adamw([weights], [weights.grad], [first], [second], [], [state["step"]], **settings)
            for one, new in zip(stored, (first, second), strict=True):
                one.copy_(new, non_blocking=True)
    torch.cuda.synchronize()
