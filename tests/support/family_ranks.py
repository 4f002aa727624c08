"""Runs the cases in a file on real trainer ranks, one layout after another: family_ranks.py FOLDER"""

from functools import partial

import slurm_rl.trainer  # noqa: F401  (adapts Megatron-Core, so it comes first)

# isort: split
import torch
import torch.distributed as dist

from rank_layouts import in_each_layout
from sent import sent_weights
from slurm_rl.config.algorithm import OFFLINE_LOSSES
from slurm_rl.coordinator.packing import pack_batch
from slurm_rl.trainer import checkpoint, compat, mamba
from slurm_rl.trainer.micro_batch import MicroBatch
from slurm_rl.trainer.policy import Policy
from slurm_rl.trainer.step import train_step
from slurm_rl.weights.plan import plan_buckets

mamba.CHUNK, mamba.STRETCH = 16, 48  # so that a short pack has several of each


def joined(policy, case):
    """Enough packs for a pipeline to join some, and of which every third token is masked."""
    (packs,) = pack_batch(case.samples * 4, 100, 1, case.trainer.micro_batch_tokens)[0]
    batches = [MicroBatch.of(pack, policy.ranks.device) for pack in (2 * packs)[:17]]
    batches = [one.only(one.positions_V % 3 > 0) for one in batches]
    alone, passes = [found.cpu() for one in batches for found in policy.logprobs([one])], []
    policy.models[0].register_forward_hook(lambda *_: passes.append(None))
    together = [found.cpu() for found in policy.logprobs(batches)]
    return {"error": None, "weights": {}, "alone": alone, "together": together, "passes": len(passes)}


def run(case, ranks, folder):
    parallel, result = ranks.parallel, {"metrics": []}
    settings = case.trainer.model_copy(update={"parallel": parallel})
    load, algorithm = partial(Policy, case.model, settings, ranks, family=case.family), case.algorithm
    critic = load(1.0, reference=False, head="value") if algorithm.critic else None
    head, paired = "reward" if algorithm.trains_scores else "vocabulary", OFFLINE_LOSSES.get(algorithm.loss) == "pairs"
    policy = load(getattr(case, "temperature", 1.0), reference=True, head=head, critic=critic)
    saver = checkpoint.Saver(policy, snapshot=not case.rests)
    if case.load:
        checkpoint.load(policy, folder.parent.parent / case.load)

    def logprobs():
        (packs,) = pack_batch(case.samples, len(case.samples), 1, 10_000)[0]
        return [values.cpu() for values in policy.logprobs([MicroBatch.of(pack, ranks.device) for pack in packs])]

    def held():
        state = [one for *_, flats in compat.optimizer_shards(policy.optimizer) for one in flats.values() if one.ndim]
        own = [shard.parameter for shard in policy.shards.all]
        tensors = [*state, *own, *(one.main_grad for one in own if one.requires_grad)]
        return sum(one.untyped_storage().nbytes() for one in tensors if one.device == ranks.device)

    result["before"] = logprobs()
    if folder.name == "joined":
        return result | joined(policy, case)
    replicas = dist.get_world_size() // parallel.tp // parallel.cp // parallel.pp
    for _ in range(case.steps):
        policy.offloader.fetch()
        sizes = len(case.samples), replicas, case.trainer.micro_batch_tokens
        updates = pack_batch(case.samples, *sizes, penalised=algorithm.trains_every_sample, paired=paired)[ranks.dp]
        result["metrics"].append(train_step(policy, updates, case.algorithm, case.trainer.lr, 100))
        if case.rests:
            policy.rest(weights=False)
            result["held"] = held()
    saver.start(folder, lambda error: result.update(error=error))
    saver.wait()
    if case.rests:
        policy.rest(weights=True)
    result["weights"] = sent_weights(policy, plan_buckets(policy.spec, parallel.pp, 50_000, parallel.chunks(4)))
    policy.offloader.fetch()
    if case.algorithm.kl_coef:
        with policy.as_reference():
            result["reference"] = [logprobs(), logprobs()]
    return result | {"after": logprobs()}


def work(cases, ranks, folder):
    results = {name: run(case, ranks, folder / name) for name, case in cases.items()}
    if ranks.leads_stage:
        torch.save(results, folder / f"stage-{ranks.stage}")


if __name__ == "__main__":
    in_each_layout(work)
