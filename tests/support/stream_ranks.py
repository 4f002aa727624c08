"""Trains each case on whole batches without overlap, and then in parts with it. python stream_ranks.py ROOT"""

import slurm_rl.trainer  # noqa: F401  (adapts Megatron-Core, so it comes first)

# isort: split
import torch
import torch.distributed as dist

from parts import train_in_parts
from rank_layouts import in_each_layout
from slurm_rl.coordinator.packing import pack_batch
from slurm_rl.trainer.policy import Policy
from slurm_rl.trainer.step import train_step
from slurm_rl.trainer.step_down import Fallback


def train(case, ranks, *, streamed):
    parallel, algorithm, early, failures = ranks.parallel, case.algorithm, [], []
    settings = case.trainer.model_copy(update={"parallel": parallel})
    recomputing = settings.model_copy(update={"recompute_activations": True})
    fallback = Fallback(lambda now: None if now.recompute_activations else recomputing) if case.runs_out else None
    policy = Policy(case.model, settings, ranks, 1.0, reference=True, fallback=fallback)
    reducer, finish = policy._reducer, policy._reducer.finish
    reducer.finish = lambda: (early.append(len(reducer._buckets) - len(reducer._waiting)), finish())
    if not streamed:
        reducer.expect = lambda _: None

    def fail_once_buckets_are_under_way(_gradient):
        if len(reducer._waiting) < len(reducer._buckets) and not failures:
            failures.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory")

    def watch(_layer, _inputs, outputs):
        if outputs[0].requires_grad:
            outputs[0].register_hook(fail_once_buckets_are_under_way)

    if case.runs_out and streamed and dist.get_rank() == 1:
        policy.models[0].decoder.layers[1].register_forward_hook(watch)

    def weights():
        return [shard.parameter.detach().to("cpu", copy=True) for shard in policy.shards.all]

    update, untouched = policy.update, []

    def checked_update(*arguments):
        if policy._summed:
            untouched.append(all(map(torch.equal, before, weights())))
        return update(*arguments)

    policy.update, metrics, gradients = checked_update, [], []
    replicas, size = dist.get_world_size() // parallel.tp // parallel.cp // parallel.pp, len(case.samples)
    for step in range(2):
        before, given = weights(), (algorithm, settings.lr, 100)
        if streamed:
            metrics.append(train_in_parts(policy, case.samples, size, replicas, *given, left=2 * step, **case.options))
        else:
            sizes = size, replicas, settings.micro_batch_tokens
            packs = pack_batch(case.samples, *sizes, penalised=algorithm.trains_every_sample)[ranks.dp]
            metrics.append(train_step(policy, packs, *given))
        own = [one.grad.flatten() for one in policy.optimizer.get_parameters()]
        gradients.append(torch.cat(own).cpu() if own else torch.zeros(0))
    found = {"metrics": metrics, "gradients": gradients, "weights": weights(), "untouched": untouched}
    return found | {"early_buckets": early, "buckets": len(reducer._buckets), "failures": len(failures)}


def work(cases, ranks, folder):
    results = {name: [train(case, ranks, streamed=one) for one in (False, True)] for name, case in cases.items()}
    torch.save(results, folder / f"rank-{dist.get_rank()}")


if __name__ == "__main__":
    in_each_layout(work)
