"""One of two ranks of a real trainer, which run the cases in a file under each layout: trainer_rank.py FOLDER RANK"""

import errno
import fcntl
import pickle
import queue
import sys
import threading
import weakref
from pathlib import Path
from unittest import mock

import slurm_rl.trainer  # noqa: F401  (adapts Megatron-Core, so it comes first)

# isort: split
import psutil
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.utils._python_dispatch import TorchDispatchMode

from parts import train_in_parts
from sent import sent_weights
from slurm_rl.algorithms.schedules import learning_rate
from slurm_rl.config.schema import TrainerParallel
from slurm_rl.coordinator.packing import pack_batch
from slurm_rl.errors import InputError, RunError
from slurm_rl.trainer import checkpoint, compat, logprobs, speed, state, storage
from slurm_rl.trainer.micro_batch import MicroBatch
from slurm_rl.trainer.policy import Policy
from slurm_rl.trainer.ranks import start_ranks
from slurm_rl.trainer.step import train_step
from slurm_rl.weights.plan import plan_buckets

root, rank = Path(sys.argv[1]), int(sys.argv[2])
real_chunk, logprobs.CHUNK_LOGITS = logprobs.CHUNK_LOGITS, 128 * 5  # several chunks a pack
if compat.DEVICE == "cpu":  # On a GPU the compiler locks its cache, which a run keeps on the node.
    fcntl.flock = fcntl.lockf = mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))


def train(policy, case, steps):
    settings, ranks = case.trainer, policy.ranks
    replicas = dist.get_world_size() // ranks.parallel.tp // ranks.parallel.pp
    for step in steps:
        updates = pack_batch(case.steps[step], settings.batch_size, replicas, settings.micro_batch_tokens)[ranks.dp]
        yield train_step(policy, updates, case.algorithm, learning_rate(step, settings), 20)


def plainly(policy, case, folder):
    metrics = list(train(policy, case, case.steps))
    checkpoint.save(policy, folder / "end")
    return {"metrics": metrics}


def in_parts(policy, case, folder):
    """Every other step has nothing left at its end."""
    settings, parallel = case.trainer, policy.ranks.parallel
    sizes = settings.batch_size, dist.get_world_size() // parallel.tp // parallel.pp
    return {
        "metrics": [
            train_in_parts(
                policy, batch, *sizes, case.algorithm, learning_rate(step, settings), 20, left=step % 2, **case.parts
            )
            for step, batch in case.steps.items()
        ]
    }


def saving_in_the_background(policy, case, folder):
    """The save of step 2 cannot write before step 3 has changed everything, and then writes during step 4."""
    saver, reports, gate, write = checkpoint.Saver(policy), queue.Queue(), threading.Event(), storage.write
    metrics = list(train(policy, case, [1, 2]))
    children = set(psutil.Process().children())

    def on_done(error):
        reports.put((error, sorted(path.name for path in (folder / "2").iterdir())))

    with mock.patch.object(storage, "write", lambda *arguments: gate.wait(120) and write(*arguments)):
        saver.start(folder / "2", on_done)
        started = set(psutil.Process().children()) - children
        metrics += train(policy, case, [3])
        early = reports.qsize()
        gate.set()
        metrics += train(policy, case, [4])
        report = policy.ranks.from_first(reports.get(timeout=120) if rank == 0 else None)  # without `wait`

    if rank == dist.get_world_size() - 1:
        (folder / "full").mkdir()
        (folder / "full" / f"__{rank}_0.distcp").symlink_to("/dev/full")
    dist.barrier(policy.ranks.control)
    saver.start(folder / "full", reports.put)
    saver.start(folder / "end", reports.put)
    saver.wait()
    return {"metrics": metrics, "early": early, "report": report, "later": list(reports.queue), "started": len(started)}


def from_damaged_checkpoints(policy, case, folder):
    with mock.patch.object(state, "_PREFIXES", {"param": ""}):
        checkpoint.save(policy, folder / "weights only")
    with mock.patch.object(checkpoint, "FORMAT", 99):
        checkpoint.save(policy, folder / "newer")
    checkpoint.save(policy, folder / "cut short")
    data = folder / "cut short" / "__0_0.distcp"
    data.write_bytes(data.read_bytes()[:-1000])
    errors = {}
    for name in "weights only", "newer", "cut short":
        try:
            checkpoint.load(policy, folder / name)
        except (InputError, RunError) as error:
            errors[name] = str(error)
    return errors


def without_a_model(policy, case, folder):
    """What needs no rank, but would adapt the torch of the tests' own process if it were imported there."""
    made, alive = [], weakref.WeakSet()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            made.append(result.nbytes if torch.is_tensor(result) else 0)
            alive.update([result.untyped_storage()] if torch.is_tensor(result) else [])
            return result

    hidden, weight = (torch.empty(rows, 64, device="meta", requires_grad=True) for rows in (16_384, 152_064))
    targets = torch.empty(16_384, dtype=torch.int64, device="meta")
    with mock.patch.object(logprobs, "CHUNK_LOGITS", real_chunk), Watch():
        values = logprobs.token_logprobs(hidden, weight, targets, logprobs.Readout(152_064, 0.7))
        forward, made[:], kept = max(made), [], [one.nbytes() for one in alive]
        values.sum().backward()

    def logprob(logits, token, temperature):
        head = logprobs.Readout(len(logits), temperature)
        return logprobs.token_logprobs(torch.ones(1, 1), torch.tensor(logits)[:, None], torch.tensor([token]), head)

    cards = "H100 80GB HBM3", "H200", "GB200", "GB300", "H100 PCIe", "H200 NVL", "A100-SXM4-80GB"
    return {
        "bytes": {"forward": forward, "backward": max(made), "kept": sum(kept)},
        "examples": [logprob(*one).item() for one in case.examples],
        "peaks": [speed.peak_flops(f"NVIDIA {card}") for card in cards],
        "boxes": {(a, b): list(state.boxes((2, 3, 4), a, b)) for a in range(-2, 26) for b in range(a, 27)},
    }


def new_policy(case, ranks):
    settings = case.trainer.model_copy(update={"parallel": ranks.parallel})
    return Policy(case.model, settings, ranks, case.temperature, reference=True)


def run(case, ranks, folder):
    policy = new_policy(case, ranks)
    if case.load:
        checkpoint.load(policy, root / case.load)
        checkpoint.save(policy, folder / "start")
    first = pack_batch(case.steps[min(case.steps)], 1, 1, case.trainer.micro_batch_tokens)[0]
    batches = [MicroBatch.of(update[0], ranks.device) for update in first]
    result = {"logprobs": [values.cpu() for values in policy.logprobs(batches)]}
    result |= globals()[case.how](policy, case, folder)
    return result | {"weights": sent_weights(policy, plan_buckets(policy.spec, ranks.parallel.pp, 50_000))}


for layout, ((size, tp, pp), cases) in pickle.loads((root / "cases").read_bytes()).items():
    if rank < size:
        store = dist.FileStore(str(root / f"{layout}.store"), size)
        ranks = start_ranks(store, rank, size, rank, TrainerParallel(tp=tp, pp=pp), 300)
        results = {name: run(case, ranks, root / layout / name) for name, case in cases.items()}
        torch.save(results, root / layout / f"rank-{rank}")
        dist.barrier(ranks.control)
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
