"""Trains vision models for one step on real trainer ranks, one layout after another: tower_ranks.py FOLDER"""

import slurm_rl.trainer  # noqa: F401  (adapts Megatron-Core, so it comes first)

# isort: split
import torch
import torch.distributed as dist
from transformers import Gemma3Model, Idefics3Model, Qwen3_5Model, Qwen3VLModel  # noqa: F401  (once, before the forks)

from parts import train_in_parts
from rank_layouts import in_each_layout
from slurm_rl.config.algorithm import Algorithm
from slurm_rl.coordinator.packing import pack_batch
from slurm_rl.models import load_vision
from slurm_rl.rundir.batch import read_batch, write_batch
from slurm_rl.trainer import checkpoint
from slurm_rl.trainer.micro_batch import MicroBatch
from slurm_rl.trainer.policy import Policy
from slurm_rl.trainer.step import train_step


def run(case, ranks, folder):
    settings, parallel = case.trainer.model_copy(update={"parallel": ranks.parallel}), ranks.parallel
    policy = Policy(case.model, settings, ranks, 1.0, reference=False, vision=load_vision(case.model))
    alone = (pack_batch([one], 1, 1, 1000, pixels=case.pixels)[0][0][0] for one in case.episodes)
    result = {"before": [one.cpu() for one in policy.logprobs([MicroBatch.of(pack, ranks.device) for pack in alone])]}
    replicas = dist.get_world_size() // parallel.tp // parallel.cp // parallel.pp
    updates = pack_batch(case.episodes, 100, replicas, settings.micro_batch_tokens, pixels=case.pixels)[ranks.dp]
    write_batch(file := folder.with_name(f"batch-{dist.get_rank()}"), updates)
    given = Algorithm(kl_coef=0.0), settings.lr, 100
    if replicas > 1:  # its last part has text alone
        parts = case.episodes, len(case.episodes), replicas
        result["metrics"] = train_in_parts(policy, *parts, *given, pixels=case.pixels)
    else:
        result["metrics"] = train_step(policy, read_batch(file), *given)
    saver = checkpoint.Saver(policy)
    saver.start(folder, lambda error: result.update(error=error))
    saver.wait()
    return result


def work(cases, ranks, folder):
    results = {name: run(case, ranks, folder / name) for name, case in cases.items()}
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.save(results, folder / "results")


if __name__ == "__main__":
    in_each_layout(work)
