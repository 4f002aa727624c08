"""Memory that a trainer rank shares with a worker, and the trainer's moves to the host."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from slurm_rl.weights import handover
from slurm_rl.weights.handover import Handover, Meeting, Patience
from slurm_rl.weights.shared_memory import PAGE, identity
from slurm_rl.weights.store import host_store, join_store
from slurm_rl.weights.sync_group import SyncGroupBroken

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SIZES = [3, PAGE // 4, 2 * PAGE + 1]  # in words: little, all that is shared, and many times as much
CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--ipc", "--cgroup", "--mount-proc", "sh", "-c"]
CONTAINER += ['mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
WORKER = f"""
import os, sys, torch
from slurm_rl.weights.handover import Meeting, Patience
from slurm_rl.weights.store import join_store

store, device = join_store(("127.0.0.1", int(sys.argv[1]), os.environ["SECRET"]), 100), torch.device("{DEVICE}")
own = Meeting(store, 1, Patience(100)).join(0, device)
for size in {SIZES}:
    own.wait(own.broadcast(flat := torch.empty(size, dtype=torch.int32, device=device)))
    assert torch.equal(flat.cpu(), torch.arange(size, 2 * size, dtype=torch.int32))
own.close()
"""


@pytest.fixture
def meeting():
    store, address = host_store("127.0.0.1", 100)
    return Meeting(store, 1, Patience(100)), address


@pytest.mark.parametrize("apart", [pytest.param([], marks=pytest.mark.long), CONTAINER], ids=["process", "container"])
def test_a_worker_with_its_own_process_ids_shared_memory_and_allocator_is_handed_the_bytes(meeting, apart):
    if apart and subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs user namespaces")
    trainer, (_, port, secret) = meeting
    env = os.environ | {"SECRET": secret, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    env |= {"CUDA_VISIBLE_DEVICES": identity(DEVICE)} if DEVICE.type == "cuda" else {}
    with subprocess.Popen([*apart, sys.executable, "-c", WORKER, str(port)], env=env) as process:
        (worker,) = trainer.workers(1)
        assert worker.device == identity(DEVICE)
        own = Handover.offer(worker.socket, PAGE, DEVICE, Patience(100))
        trainer.decide(hands_over=True)
        for size in SIZES:
            own.give(torch.arange(size, 2 * size, dtype=torch.int32, device=DEVICE))
    assert process.returncode == 0
    with pytest.raises(SyncGroupBroken, match="a handover broke"):
        own.give(torch.zeros(1, device=DEVICE))
    own.close()


@pytest.mark.parametrize(("timeout_s", "aborted", "why"), [(0.2, False, "Timed out"), (60, True, "aborted")])
def test_a_worker_that_hangs_holds_the_trainer_until_the_time_out_or_an_abort(meeting, timeout_s, aborted, why):
    trainer, address = meeting
    with ThreadPoolExecutor() as threads:
        joining = threads.submit(Meeting(join_store(address, 99), 1, Patience(60)).join, 0, DEVICE)
        own = Handover.offer(trainer.workers(1)[0].socket, PAGE, DEVICE, Patience(60))
        trainer.decide(hands_over=True)
    own._patience = Patience(timeout_s, lambda: aborted)
    with pytest.raises(SyncGroupBroken, match=why):
        own.give(torch.zeros(PAGE, device=DEVICE))
    assert joining.result()


def test_no_memory_is_shared_with_another_user(monkeypatch):
    monkeypatch.setattr(handover.os, "geteuid", lambda: os.getuid() + 1)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{(name := f'slurm-rl-test-{os.getpid()}')}")
        listener.listen()
        with pytest.raises(OSError, match="belongs to another user"):
            Handover.offer(name, PAGE, DEVICE, Patience(5))
        with pytest.raises(OSError, match="caller is another user"):
            Handover.accept(listener.accept()[0], DEVICE, Patience(5))


@pytest.mark.engines
def test_the_offloader_copies_to_the_host_only_what_may_have_changed():
    from slurm_rl.trainer.offload import CpuOffloader

    values = torch.randn(3, 2**22)
    frozen, trained = (torch.nn.Parameter(values[at].to(DEVICE, copy=True), bool(at)) for at in range(2))
    offloader, tensors = CpuOffloader(), [frozen, trained, moment := values[2].to(DEVICE, copy=True)]
    for step in range(3):
        before = offloader.moved
        offloader.copy_ahead()
        offloader.offload(tensors)
        assert not any(one.untyped_storage().nbytes() for one in tensors)
        offloader.fetch([trained])  # as for a sync
        offloader.offload([trained])
        assert offloader.moved - before == (3 if step else 4) * moment.nbytes
        assert torch.equal(torch.stack(list(map(offloader.readable, tensors))), values)
        offloader.fetch()
        assert torch.equal(torch.stack(tensors).cpu(), values)
        for one in trained.data, moment, values[1:]:
            one += 1
    offloader.resident = True
    offloader.offload([trained])
    offloader.offload([moment], keep=False)
    assert trained.untyped_storage().nbytes() and not moment.untyped_storage().nbytes()
