"""The key-value store through which the members of a process group find each other."""

import socket
from datetime import timedelta

import torch.distributed as dist

Address = tuple[str, int]


def host_store(host: str, timeout_s: float) -> tuple[dist.Store, Address]:
    """Left to itself torch listens on every interface, on a port that was chosen earlier and may be gone."""
    listener = socket.create_server((host, 0), backlog=4096)
    port, timeout = listener.getsockname()[1], timedelta(seconds=timeout_s)
    store = dist.TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, (host, port)


def join_store(address: Address, timeout_s: float) -> dist.Store:
    return dist.TCPStore(address[0], address[1], timeout=timedelta(seconds=timeout_s))
