"""One rank of a real trainer that runs the cases in a file: trainer_rank.py FOLDER RANK SIZE TP PP"""

import pickle
import sys
from pathlib import Path

import slurm_rl.trainer  # noqa: F401  (adapts Megatron-Core, so it comes first)

# isort: split
import torch
import torch.distributed as dist

from slurm_rl.config.schema import TrainerParallel
from slurm_rl.coordinator.packing import pack_batch
from slurm_rl.errors import RunError
from slurm_rl.trainer import checkpoint, logprobs
from slurm_rl.trainer.policy import MicroBatch, Policy
from slurm_rl.trainer.ranks import start_ranks
from slurm_rl.trainer.step import learning_rate, train_step
from slurm_rl.weights.plan import plan_buckets

folder, (rank, size, tp, pp) = Path(sys.argv[1]), map(int, sys.argv[2:])
parallel = TrainerParallel(tp=tp, pp=pp)
ranks = start_ranks(dist.FileStore(str(folder / "store"), size), rank, size, rank, parallel, 120)
logprobs.CHUNK_LOGITS = 128 * 5  # several chunks a pack


def run(case):
    settings = case.trainer.model_copy(update={"parallel": parallel})
    policy = Policy(case.model, settings, ranks, case.temperature, reference=True)
    if case.load:
        checkpoint.load(policy, case.load)
    result = {"metrics": [], "weights": {}}
    first = pack_batch(case.steps[min(case.steps)], 1, 1, settings.micro_batch_tokens)[0]
    batches = [MicroBatch.of(update[0], ranks.device) for update in first]
    result["logprobs"] = [values.cpu() for values in policy.logprobs(batches)]
    for step, samples in case.steps.items():
        updates = pack_batch(samples, settings.batch_size, size // tp // pp, settings.micro_batch_tokens)[ranks.dp]
        try:
            result["metrics"].append(train_step(policy, updates, case.algorithm, learning_rate(step, settings), 20))
        except RunError as error:
            return {"error": str(error)}
        if case.save and step == 1:
            case.save.mkdir(exist_ok=True)
            checkpoint.save(policy, case.save)
    plan = [bucket for bucket in plan_buckets(policy.spec, pp, 50_000) if bucket.stage == ranks.stage]
    for bucket, flat in zip(plan, policy.shards.gather(plan), strict=True):
        for (name, shape), piece in zip(bucket.tensors.items(), flat.split(bucket.sizes), strict=True):
            result["weights"][name] = piece.view(shape).cpu()
    return result


cases = pickle.loads((folder / "cases").read_bytes())
torch.save({name: run(case) for name, case in cases.items()}, folder / f"rank-{rank}")
dist.barrier(ranks.control)
dist.destroy_process_group()
