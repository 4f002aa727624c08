"""The host's time in a weight sync of a model with experts, on the trainer's and on the worker's side. Prints JSON.

python benchmarks/expert_sync.py {qwen3-30b,deepseek-v3} [--repeats 3]

The model has the real numbers of layers and experts, and tiny matrices. One real trainer rank sends all of it to one
real vLLM worker, in as many buckets of experts as the recipe's layout has.
"""

import argparse
import asyncio
import os
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
import weight_sync
from weight_sync import DTYPE, GPU

from slurm_rl.coordinator.engines import Engines
from slurm_rl.coordinator.pool import open_session
from slurm_rl.models import load_spec
from slurm_rl.supervisor.watched import Watched

WIDTH = 32
_TINY = dict(vocab_size=256, hidden_size=WIDTH, intermediate_size=WIDTH, moe_intermediate_size=WIDTH)
_TINY |= dict(num_attention_heads=1, num_key_value_heads=1, num_experts_per_tok=8, initializer_range=0.1)
# The config, the number of experts, and the buckets that a layer's experts fill at their real size.
MODELS = {
    "qwen3-30b": (dict(model_type="qwen3_moe", num_hidden_layers=48, num_experts=128, head_dim=64), 128, 3),
    "deepseek-v3": (dict(model_type="deepseek_v3", num_hidden_layers=61, q_lora_rank=WIDTH), 256, 6),
}


def save_model(folder: Path, settings: dict[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"} if "q_lora_rank" in settings else {}
    config = AutoConfig.for_model(**settings, **_TINY, **routing)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(DTYPE)
    model.save_pretrained(folder)
    return model.float()


def cpu_seconds(program: Watched) -> float:
    first = psutil.Process(program.child.process.pid)
    return sum(sum(one.cpu_times()[:2]) for one in (first, *first.children(recursive=True)))


async def measure(name: str, repeats: int, folder: Path, exits: ExitStack) -> dict[str, Any]:
    settings, experts, buckets = MODELS[name]
    model = save_model(folder / "model", settings)
    bucket_mb = -(-experts // buckets) * 3 * WIDTH**2 * DTYPE.itemsize / 2**20
    program, running = weight_sync.start(folder / name, folder / "model", 1, exits, {"bucket_mb": bucket_mb}, threads=1)
    engines, rounds = Engines(program), []
    async with asyncio.TaskGroup() as tasks, open_session(program.attempt.secret) as session:
        watching = tasks.create_task(weight_sync.watch(running))
        await engines.connect(session)
        for version in range(1 + repeats):
            before = time.monotonic(), *map(cpu_seconds, running)
            await engines.sync(version)
            after = time.monotonic(), *map(cpu_seconds, running)
            rounds.append([late - early for early, late in zip(before, after, strict=True)])
        gaps = await weight_sync.logprob_gaps(engines, model)
        engines.monitor.stop()
        watching.cancel()
    keys = "sync_s", "trainer_cpu_s", "worker_cpu_s"
    return {
        "model": name,
        "device": torch.cuda.get_device_name() if GPU else f"{os.cpu_count()} CPU cores",
        "tensors": len(load_spec(folder / "model").tensors),
        **{key: round(median(values), 3) for key, *values in zip(keys, *rounds[1:], strict=True)},
        "connect_and_first": {key: round(value, 2) for key, value in zip(keys, rounds[0], strict=True)},
        "median_logprob_gap_to_transformers": round(gaps.median().item(), 6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    given = parser.parse_args()
    weight_sync.report(partial(measure, given.model, given.repeats))


if __name__ == "__main__":
    main()
