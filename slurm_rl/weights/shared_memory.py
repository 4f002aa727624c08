"""Memory on a GPU or on the host that two processes map, by passing a file descriptor.

Torch's CUDA IPC depends on its allocator's settings, and on both processes seeing the same /dev/shm and process ids.
The driver's own descriptors need none of that, so they also pass between job steps and containers.
"""

import ctypes
import mmap
import os
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import torch
from torch import Tensor

PAGE = 2**21  # the driver maps GPU memory in multiples of this
_PINNED = _BY_DESCRIPTOR = _ON_DEVICE = 1  # the driver's constants
_READ_WRITE = 3
_u64 = ctypes.c_uint64


def identity(device: torch.device) -> str:
    """The same for processes that compute on the same device, whichever number each knows it by."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else socket.gethostname()


class SharedMemory:
    """`size` bytes, a multiple of PAGE. They are freed once both processes have closed them or ended."""

    def __init__(self, size: int, device: torch.device, descriptor: int | None = None) -> None:
        """Maps the memory behind another process's `descriptor`, or else new memory."""
        with ExitStack() as self._exits:
            if descriptor is not None:
                self._exits.callback(os.close, descriptor)
            self.descriptor, self.bytes_N = (self._on_gpu if device.type == "cuda" else self._on_host)(
                size, device, descriptor
            )
            exits = self._exits.pop_all()
        self._exits = exits

    def close(self) -> None:
        self.bytes_N = torch.empty(0)
        self._exits.close()

    def _on_host(self, size: int, _device: torch.device, descriptor: int | None) -> tuple[int, Tensor]:
        if descriptor is None:
            self._exits.callback(os.close, descriptor := os.memfd_create("slurm-rl-weights"))
            os.ftruncate(descriptor, size)
        return descriptor, torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)

    def _on_gpu(self, size: int, device: torch.device, descriptor: int | None) -> tuple[int, Tensor]:
        torch.cuda.synchronize(device)  # gives this thread the device's context
        handle, address, length, zero = _u64(), _u64(), _u64(size), _u64(0)
        with ExitStack() as made:
            if descriptor is None:
                properties = (ctypes.c_int * 8)(_PINNED, _BY_DESCRIPTOR, _ON_DEVICE, device.index)
                _driver("cuMemCreate", ctypes.byref(handle), length, properties, zero)
                made.callback(_driver, "cuMemRelease", handle)  # a mapping keeps the memory
                exported = ctypes.c_int()
                _driver("cuMemExportToShareableHandle", ctypes.byref(exported), handle, _BY_DESCRIPTOR, zero)
                self._exits.callback(os.close, descriptor := exported.value)
            else:
                _driver("cuMemImportFromShareableHandle", ctypes.byref(handle), _u64(descriptor), _BY_DESCRIPTOR)
                made.callback(_driver, "cuMemRelease", handle)
            _driver("cuMemAddressReserve", ctypes.byref(address), length, zero, zero, zero)
            self._exits.callback(_driver, "cuMemAddressFree", address, length)
            _driver("cuMemMap", address, length, zero, handle, zero)
            self._exits.callback(_driver, "cuMemUnmap", address, length)
        _driver("cuMemSetAccess", address, length, (ctypes.c_int * 3)(_ON_DEVICE, device.index, _READ_WRITE), _u64(1))
        array = {"shape": (size,), "typestr": "|u1", "data": (address.value, False), "version": 2}
        bytes_N = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)
        if bytes_N.data_ptr() != address.value:
            raise OSError("torch made a copy of the shared GPU memory")
        return descriptor, bytes_N


def _driver(function: str, *arguments: object) -> None:
    library, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_char_p()
    if status := getattr(library, function)(*arguments):
        library.cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function}: {name.value.decode() if name.value else status}")
