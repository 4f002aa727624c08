"""The weight sync from a real trainer to real vLLM, beside a bare broadcast of the same bytes. Prints JSON.

python benchmarks/weight_sync.py [--tp 1 2] [--repeats 5]

On a GPU, which all processes share, the model has Llama-3.2-1B's shape. On a CPU it is smaller.
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

from slurm_rl.config import load_config
from slurm_rl.config.launcher import Role
from slurm_rl.config.placement import place
from slurm_rl.coordinator.engines import Engines
from slurm_rl.coordinator.pool import open_session
from slurm_rl.models import load_spec
from slurm_rl.rundir.run import Inputs, RunDir
from slurm_rl.runtime import processes
from slurm_rl.runtime.program import Program
from slurm_rl.supervisor import environment, network, node
from slurm_rl.supervisor.watched import Watched
from slurm_rl.types import Sampling
from slurm_rl.weights.shards import shard_of
from slurm_rl.weights.store import Address, host_store, join_store
from slurm_rl.weights.sync_group import SyncGroup

GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda:0"), torch.bfloat16) if GPU else (torch.device("cpu"), torch.float32)
KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPE = dict(zip(KEYS, (128256, 2048, 8192, 16, 32) if GPU else (16384, 1024, 4096, 4, 16), strict=True))
PROMPT = list(range(100, 164))


def save_model(folder: Path) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    with DEVICE:
        model = LlamaForCausalLM(LlamaConfig(**SHAPE, num_key_value_heads=8, tie_word_embeddings=True)).to(DTYPE)
    model.save_pretrained(folder)
    return model


def start(
    folder: Path, model: Path, tp: int, exits: ExitStack, weights: dict[str, Any], threads: int | None = None
) -> tuple[Program, list[Watched]]:
    """A replica, and a trainer rank for each of its workers. vLLM lets workers share a GPU only as separate nodes."""
    vllm = {"enforce_eager": True, "load_format": "dummy", "gpu_memory_utilization": 0.1, "max_num_seqs": 8}
    settings = {
        "launcher": {"extends": "slurm", "gpus_per_node": 0},
        "run_dir": str(folder / "run"),
        "model": {"name": str(model), "max_seq_len": 256},
        "data": {"train": "unused.jsonl"},
        "trainer": {"gpus_per_node": tp},
        "generator": {"nodes": tp, "parallel": {"tp": tp}, "vllm": vllm | {"kv_cache_memory_bytes": 2**27}},
        "weights": weights,
    }
    folder.mkdir()
    (folder / "config.yaml").write_text(json.dumps(settings))
    config, run = load_config(folder / "config.yaml", []), RunDir(folder / "run")
    run.record(config, inputs := Inputs(str(model), [], "", ""))
    attempt, running = run.new_attempt({"nodes": {}}), []
    roles: list[Role] = ["trainer", "generator"]
    for role, number in ((one, at) for one in roles for at in range(place(config).of(one).nodes)):
        launch, name = next(node.launches(place(config), role, number)), f"{role}-{number}"
        scratch = Path(exits.enter_context(tempfile.TemporaryDirectory()))
        env = node.variables(run, attempt, role, launch, scratch)
        env |= environment.SHARED_GPU | {"NCCL_HOSTID": name, "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
        env |= environment.thread_limits(threads) if threads else {}
        running.append(Watched(name, launch.arguments, env, run.log(name), scratch / launch.name, 0))
    exits.callback(processes.stop, [one.child for one in running], 0)
    return Program("coordinator", 0, network.LOOPBACK, 1, 1, True, run, attempt, config, inputs), running


def broadcast(rank: int, address: Address, elements: int, cues: Connection) -> None:
    """One end of a bare broadcast. At each cue, a worker's bytes travel as one tensor."""
    os.environ.update(environment.SHARED_GPU, NCCL_HOSTID=f"bare-{rank}")
    os.environ.update(NCCL_SOCKET_IFNAME="=lo", GLOO_SOCKET_IFNAME="lo")
    link, flat = (
        SyncGroup(join_store(address, 300), rank, 2, DEVICE, 300),
        torch.ones(elements, dtype=DTYPE, device=DEVICE),
    )
    while cues.recv():
        link.wait(link.broadcast(flat))
        cues.send(True)


def start_bare(sizes: list[int], exits: ExitStack) -> Callable[[], Awaitable[None]]:
    """A pair of processes for each worker. All pairs send at once, as in a sync."""
    context, pipes = multiprocessing.get_context("spawn"), list[Connection]()
    for elements in sizes:
        store, address = host_store(network.LOOPBACK, 300)
        exits.callback(id, (store, pipes))  # keeps them open until the processes are gone
        for rank in 0, 1:
            ours, theirs = context.Pipe()
            (process := context.Process(target=broadcast, args=(rank, address, elements, theirs))).start()
            exits.callback(process.kill)
            pipes.append(ours)

    async def once() -> None:
        for pipe in pipes:
            pipe.send(True)
        for pipe in pipes:
            pipe.recv()

    return once


async def timed(work: Awaitable[None]) -> tuple[float, int]:
    """Seconds, and the bytes that passed through the loopback interface meanwhile."""
    before, began = psutil.net_io_counters(pernic=True)["lo"].bytes_recv, time.monotonic()
    await work
    return time.monotonic() - began, psutil.net_io_counters(pernic=True)["lo"].bytes_recv - before


async def logprob_gaps(engines: Engines, model: Any) -> torch.Tensor:
    """To transformers. The replica began with dummy weights, so this shows that the syncs did their work."""
    reply = await engines.pool.replicas[0].generate(PROMPT, Sampling(16, 1.0, [], seed=1))
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + list(reply.tokens)], device=model.device)).logits[0, len(PROMPT) - 1 : -1]
    theirs = logits.float().log_softmax(-1).cpu()[range(len(logits)), list(reply.tokens)]
    return (theirs - torch.tensor(reply.logprobs)).abs()


async def measure(engines: Engines, bare: Callable[[], Awaitable[None]], model: Any, repeats: int) -> dict[str, Any]:
    rounds = [(*await timed(engines.sync(version)), *await timed(bare())) for version in range(1 + repeats)]
    sync_s, sync_bytes, bare_s, bare_bytes = zip(*rounds[1:], strict=True)
    return {
        "sync_over_bare": round(median(sync_s) / median(bare_s), 3),
        "sync_s": [round(one, 4) for one in sync_s],
        "bare_s": [round(one, 4) for one in bare_s],
        "connect_and_first_sync_s": round(rounds[0][0], 2),
        "loopback_bytes": {"sync": min(sync_bytes), "bare": min(bare_bytes)},
        "logprob_gap_to_transformers": round((await logprob_gaps(engines, model)).max().item(), 5),
    }


async def watch(running: list[Watched]) -> None:
    while True:
        await asyncio.sleep(0.5)
        for one in running:
            if one.child.process.poll() is not None:
                raise RuntimeError(f"{one.name} {one.child.obituary()}")


async def compare(folder: Path, sizes: list[int], repeats: int, exits: ExitStack) -> dict[str, Any]:
    """All engines start together, to save time. They are measured one after another, once all are idle."""
    model, cases, running = save_model(folder / "model"), [], []
    spec = load_spec(folder / "model")
    for tp in sizes:
        weights = {"ipc": False} if GPU else {"bucket_mb": 32}
        program, own = start(folder / f"tp{tp}", folder / "model", tp, exits, weights)
        shards = [shard_of(spec, program.config.generator.parallel, position) for position in range(tp)]
        elements = [sum(math.prod(cut.shape) for cut in shard.values()) for shard in shards]
        cases.append((program, Engines(program), start_bare(elements, exits), elements))
        running += own
    result: dict[str, Any] = {"device": torch.cuda.get_device_name() if GPU else f"{os.cpu_count()} CPU cores"}
    result["model_bytes"] = model.num_parameters() * DTYPE.itemsize
    async with asyncio.TaskGroup() as tasks:
        watching, sessions = tasks.create_task(watch(running)), [open_session(one.attempt.secret) for one, *_ in cases]
        for (_, engines, *_), session in zip(cases, sessions, strict=True):
            await engines.connect(session)
        for (_, engines, bare, elements), session in zip(cases, sessions, strict=True):
            figures = {"bytes_per_worker": [count * DTYPE.itemsize for count in elements]}
            result[f"tp{len(elements)}"] = figures | await measure(engines, bare, model, repeats)
            engines.monitor.stop()
            await session.close()
        watching.cancel()
    return result


def report(work: Callable[[Path, ExitStack], Awaitable[dict[str, Any]]]) -> None:
    """Prints the result of work in a temporary folder, or else the ends of its runs' logs."""
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="weight-sync-")))
        try:
            print(json.dumps(asyncio.new_event_loop().run_until_complete(work(folder, exits))), flush=True)
        except BaseException as error:
            for log in sorted(folder.glob("*/run/logs/*.log")):
                print(f"{log}:\n{log.read_text()[-2000:]}", file=sys.stderr)
            for run in folder.glob("*/run"):  # or a thread goes on waiting at a barrier
                RunDir(run).attempts()[-1].fail("benchmark", repr(error))
            raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 2], choices=[1, 2, 4, 8])
    parser.add_argument("--repeats", type=int, default=5, choices=range(1, 100), metavar="N")
    arguments = parser.parse_args()
    report(lambda folder, exits: compare(folder, sorted(set(arguments.tp)), arguments.repeats, exits))


if __name__ == "__main__":
    main()
