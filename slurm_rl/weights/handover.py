"""The weights' way from a trainer rank to a vLLM worker on the same GPU: through memory that both have mapped.

A unix socket carries the memory's descriptor, and then one byte whenever the memory has been filled or emptied. Each
worker announces its socket in the trainer's store, and there learns whether all workers have a handover.
"""

import json
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from slurm_rl.weights.shared_memory import PAGE, SharedMemory, identity
from slurm_rl.weights.sync_group import SyncGroupBroken

_READY = b"."
_PATTERN = torch.arange(256, dtype=torch.uint8)  # by which a worker sees that it has mapped the trainer's memory


@dataclass(frozen=True)
class Patience:
    """How long one end waits for the other."""

    timeout_s: float
    is_aborted: Callable[[], bool] = lambda: False

    def until(self, done: Callable[[], Any], socket_: socket.socket | None = None) -> None:
        """Polls, and at once when the socket has something to read."""
        began = looked = time.monotonic()
        while not done():
            _readable(socket_, 0.05)
            if (now := time.monotonic()) - began > self.timeout_s:
                raise SyncGroupBroken(f"Timed out after {self.timeout_s:g} s")
            if now - looked > 1:
                looked = now
                if self.is_aborted():
                    raise SyncGroupBroken("the sync group was aborted")


class Handover:
    """One end. The trainer's calls `give`, and the worker's stands in for a sync group."""

    def __init__(self, peer: socket.socket, memory: SharedMemory, patience: Patience) -> None:
        self._peer, self._memory, self._patience = peer, memory, patience

    @classmethod
    def offer(cls, name: str, size: float, device: torch.device, patience: Patience) -> "Handover":
        """The trainer's end, with about `size` bytes. Raises OSError if the worker cannot share them."""
        with ExitStack() as undo:
            peer = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            peer.settimeout(patience.timeout_s)
            peer.connect(f"\0{name}")
            if not _same_user(peer):
                raise OSError("its socket belongs to another user")
            memory = SharedMemory(int(-(-size // PAGE) * PAGE), device)
            undo.callback(memory.close)
            memory.bytes_N[-len(_PATTERN) :] = _PATTERN
            _finish_copies(memory.bytes_N)
            socket.send_fds(peer, [str(len(memory.bytes_N)).encode()], [memory.descriptor])
            patience.until(lambda: _readable(peer), peer)
            if (answer := peer.recv(1024)) != _READY:
                raise OSError(answer.decode(errors="replace") or "it closed its socket")
            undo.pop_all()
        return cls(peer, memory, patience)

    @classmethod
    def accept(cls, peer: socket.socket, device: torch.device, patience: Patience) -> "Handover":
        """The worker's end. If it cannot share the memory, it tells the trainer why, and raises OSError."""
        with ExitStack() as undo:
            undo.enter_context(peer)
            if not _same_user(peer):
                raise OSError("the caller is another user")
            patience.until(lambda: _readable(peer), peer)
            try:
                size, (descriptor,), *_ = socket.recv_fds(peer, 32, 1)
                memory = SharedMemory(int(size), device, descriptor)
                undo.callback(memory.close)
                if not torch.equal(memory.bytes_N[-len(_PATTERN) :].cpu(), _PATTERN):
                    raise OSError("it does not see what the trainer wrote")
            except (OSError, RuntimeError, ValueError) as error:
                peer.send(str(error).encode()[:1024])
                raise OSError(str(error)) from error
            for _ in "mapped", "empty":
                peer.send(_READY)
            undo.pop_all()
        return cls(peer, memory, patience)

    def give(self, flat_N: Tensor) -> None:
        """Returns when the last of it is in the shared memory."""
        self._pass(flat_N, lambda own, shared: shared.copy_(own))

    def broadcast(self, flat_N: Tensor) -> Tensor:
        return flat_N

    def wait(self, work: Tensor) -> None:
        """Fills the tensor with what the trainer gives."""
        self._pass(work, Tensor.copy_)

    def close(self) -> None:
        self._peer.close()
        self._memory.close()

    def _pass(self, flat_N: Tensor, copy: Callable[[Tensor, Tensor], Any]) -> None:
        shared_N = self._memory.bytes_N
        for piece in flat_N.view(torch.uint8).split(shared_N.numel()):
            self._patience.until(lambda: _readable(self._peer), self._peer)
            try:
                if self._peer.recv(1) != _READY:
                    raise ConnectionError("its other end was closed")
                copy(piece, shared_N[: piece.numel()])
                _finish_copies(piece)
                self._peer.send(_READY)
            except OSError as error:
                raise SyncGroupBroken(f"a handover broke: {error}") from None


@dataclass(frozen=True)
class Worker:
    """What a worker announces."""

    device: str
    socket: str  # a name in Linux's abstract namespace


class Meeting:
    """Where all workers and the trainer's first rank agree whether the weights are handed over."""

    def __init__(self, store: Any, number: int, patience: Patience) -> None:
        self._store, self._patience = store, patience
        self._prefix = f"handover-{number}"

    def workers(self, count: int) -> list[Worker]:
        """Waits for all to announce themselves."""
        keys = [f"{self._prefix}/{index}" for index in range(count)]
        self._until(lambda: self._store.check(keys))
        return [Worker(**json.loads(one)) for one in self._store.multi_get(keys)]

    def decide(self, *, hands_over: bool) -> None:
        self._store.set(self._prefix, json.dumps(hands_over))

    def join(self, index: int, device: torch.device) -> Handover | None:
        """The end of the worker with this index among the receivers, or None if the weights are to be broadcast."""
        own, found = Worker(identity(device), f"slurm-rl-{secrets.token_hex(16)}"), list[Handover]()

        def decided() -> bool:
            if _readable(listener):
                try:
                    found.append(Handover.accept(listener.accept()[0], device, self._patience))
                except OSError:  # the trainer reports it
                    return False
                undo.callback(found[-1].close)
            return self._store.check([self._prefix])

        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, ExitStack() as undo:
            listener.bind(f"\0{own.socket}")
            listener.listen()
            self._store.set(f"{self._prefix}/{index}", json.dumps(asdict(own)))
            self._until(decided, listener)
            if not json.loads(self._store.get(self._prefix)):
                return None
            undo.pop_all()
        return found[-1]

    def _until(self, done: Callable[[], bool], listener: socket.socket | None = None) -> None:
        try:
            self._patience.until(done, listener)
        except torch.distributed.DistError as error:
            raise SyncGroupBroken(str(error)) from error


def _readable(socket_: socket.socket | None, within_s: float = 0) -> bool:
    poll = select.poll()
    if socket_:
        poll.register(socket_, select.POLLIN)
    return bool(poll.poll(1000 * within_s))


def _same_user(peer: socket.socket) -> bool:
    """Anyone on the node can call an abstract socket. The kernel translates the caller's id between containers."""
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()


def _finish_copies(tensor: Tensor) -> None:
    if tensor.is_cuda:  # only this stream's: on another, the weights may be leaving for the host
        torch.cuda.current_stream(tensor.device).synchronize()
