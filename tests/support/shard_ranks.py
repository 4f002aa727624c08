"""Real trainer ranks send a model to threads, which compare it with its files: shard_ranks.py FOLDER [LAYOUT ...]"""

import itertools
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import slurm_rl.trainer  # noqa: F401  (adapts Megatron-Core, so it comes first)

# isort: split
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from slurm_rl.config.schema import GeneratorParallel, Trainer, TrainerParallel
from slurm_rl.trainer.policy import Policy
from slurm_rl.trainer.ranks import start_ranks
from slurm_rl.trainer.sender import Sender
from slurm_rl.weights import handover, transfer
from slurm_rl.weights.plan import Bucket
from slurm_rl.weights.shards import narrowed, pack, shard_of
from slurm_rl.weights.store import join_store
from slurm_rl.weights.sync_group import Checksum, SyncGroup, SyncGroupBroken

GPU = torch.cuda.is_available()
LAYOUTS = [dict(pp=2, ep=2), dict(tp=2, ep=4), dict(cp=2, ep=2), dict(tp=2)]  # of four ranks
# A replica's layout, and the number of all workers. There are fewer positions than a stage has ranks, and more.
REPLICAS = [(dict(), 2), (dict(tp=2, ep=2), 4), (dict(pp=3), 3), (dict(tp=4), 4), (dict(tp=4, pp=2), 8)]
START = "spawn" if GPU else "fork"
own = threading.local()


def faulty(name, fault, instead):
    real = getattr(handover, name)
    setattr(handover, name, lambda *given: instead() if getattr(own, "fault", None) == fault else real(*given))


def refuse():
    raise OSError("not permitted")


def worker(root, spec, device, offers, replica, receivers, number, cue, fault, index):
    """Returns how the weights came, and each stage's checksum. The last worker has the fault."""
    own.fault, positions = fault if index == receivers - 1 else None, replica.tp * replica.pp
    stores = [join_store(offer["addresses"][index % positions], 60) for offer in offers]
    meeting = handover.Meeting(join_store(offers[0]["addresses"][0], 60), number, handover.Patience(60, cue.exists))
    if handed := offers[0]["ipc"] and meeting.join(index, device):
        sources = [handed] * len(offers)
    else:
        place = 1 + index // positions, 1 + receivers // positions
        sources = [SyncGroup(store, *place, device, 60, number, cue.exists) for store in stores]
    if own.fault == "lost":
        return handed.close() if handed else cue.touch()
    shard, checksums = shard_of(spec, replica, index % positions), [Checksum() for _ in offers]
    plan = [mine for offer in offers for one in offer["buckets"] if (mine := narrowed(Bucket(**one), shard)).tensors]
    files, allocate = load_file(root / "model" / "model.safetensors"), partial(torch.empty, device=device)
    parts = transfer.receive(sources, plan, allocate, checksums)
    for bucket in plan:
        for at, (_, part) in enumerate(itertools.islice(parts, len(bucket.stacks))):
            names = list(bucket.tensors)[at :: len(bucket.stacks)]
            assert torch.equal(part.flatten().cpu(), pack({name: files[name] for name in names}, shard)), names
    for source in sources if handed else ():
        source.close()
    return bool(handed), [checksum.digest() for checksum in checksums]


def workers(work, count):
    faulty("identity", "elsewhere", lambda: "another GPU")
    faulty("SharedMemory", "refused", refuse)
    with ThreadPoolExecutor(count) as threads:
        running = [threads.submit(work, index) for index in range(count)]
    return [one.exception() or one.result() for one in running]


def from_leaders(ranks, value):
    dist.all_gather_object(found := [None] * 4, value, group=ranks.control)
    return found[:: 4 // ranks.parallel.pp]


def serve(rank, root, layout):
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    if rank == 0:  # the workers have a process of their own
        (process := ProcessPoolExecutor(1, multiprocessing.get_context(START))).submit(int)
    parallel, numbers = TrainerParallel(**LAYOUTS[layout]), itertools.count()
    ranks = start_ranks(dist.FileStore(str(root / f"store-{layout}"), 4), rank, 4, rank, parallel, 120)
    policy = Policy(root / "model", Trainer(precision="fp32", parallel=parallel), ranks, 1.0, reference=False)
    # NCCL takes the threads of one process for ranks on one GPU, so there they have no sync groups.
    for (sizes, receivers), ipc in itertools.product(REPLICAS, [True] if GPU else [True, False]):
        replica = GeneratorParallel(**sizes)
        sender = Sender(policy, 0.4, 60, replica, ipc=ipc)
        offers = from_leaders(ranks, sender.offer("127.0.0.1"))
        faults = ["lost", *["elsewhere", "refused"] * (ipc and not GPU)] if replica.ep > 1 else []
        for fault, number in zip([*faults, None], numbers, strict=False):
            cue = root / f"cut-{layout}-{number}"
            work = partial(worker, root, policy.spec, ranks.device, offers, replica, receivers, number, cue, fault)
            receiving = rank == 0 and process.submit(workers, work, receivers)
            sender.connect(receivers, number, cue.exists, cue.touch)
            try:
                sent = sender.send()
            except SyncGroupBroken as error:
                sent = error
            answers, results = from_leaders(ranks, sent), receiving.result() if receiving else []
            if fault == "lost":
                assert cue.exists() and any(isinstance(one, SyncGroupBroken) for one in answers)
                continue
            expected = itertools.cycle(zip(*(one.split() for one in answers), strict=True))
            for one in results:
                assert one == (ipc and not fault, list(next(expected))), (one, sizes, ipc, fault)
        sender.close()
    dist.barrier(ranks.control)
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)  # a broken gloo group would wait for its broadcast


if __name__ == "__main__":
    for layout in map(int, sys.argv[2:] or range(len(LAYOUTS))):
        torch.multiprocessing.start_processes(serve, (Path(sys.argv[1]), layout), 4, start_method=START)
