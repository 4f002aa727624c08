"""Trains each layout undisturbed, and with one rank short of memory at two moments. python step_down_ranks.py ROOT"""

import gc
import itertools

import slurm_rl.trainer  # noqa: F401  (adapts Megatron-Core, so it comes first)

# isort: split
import torch
import torch.distributed as dist

from parts import train_in_parts
from rank_layouts import in_each_layout
from slurm_rl.coordinator.packing import pack_batch
from slurm_rl.models import load_spec
from slurm_rl.planner import fit
from slurm_rl.planner.sizes import Sizes
from slurm_rl.trainer.policy import Policy
from slurm_rl.trainer.step import train_step
from slurm_rl.trainer.step_down import Fallback


def train(case, ranks, *, disturbed):
    """The last rank runs short from its second update on, or with a gradient half summed, until it recomputes."""
    config, sizes, tried, updates = case.config, Sizes.of(load_spec(case.model)), [], itertools.count()

    def short():
        begun = policy._summed if disturbed == "in parts" else policy.done
        return disturbed and dist.get_rank() == dist.get_world_size() - 1 and begun and tight()

    def tight():
        return not policy.settings.recompute_activations

    def remember(smaller):
        assert not [one.shape for one in gc.get_objects() if type(one) is torch.Tensor and one.grad_fn]
        tried.append(smaller)

    fallback = Fallback(lambda now: fit.smaller(config, sizes, now), remember, lambda: case.lockstep and short())
    settings = fit.fit_trainer(config, sizes, None).trainer
    policy = Policy(case.model, settings, ranks, 1.0, reference=True, fallback=fallback)
    policy.done, step = 0, policy.optimizer.step_with_ready_grads
    policy.optimizer.step_with_ready_grads = lambda: (step(), setattr(policy, "done", 1 + next(updates)))

    def fail_half_way_back(_layer, _inputs, outputs):
        def fail(_gradient):
            raise torch.OutOfMemoryError("CUDA out of memory")

        if not case.lockstep and short() and outputs[0].requires_grad:
            outputs[0].register_hook(fail)

    policy.models[0].decoder.layers[0].register_forward_hook(fail_half_way_back)
    metrics, replicas = [], dist.get_world_size() // ranks.parallel.tp // ranks.parallel.cp // ranks.parallel.pp
    for _ in range(2):
        if disturbed == "in parts":
            sizes_of_parts = len(case.samples) // 2, replicas
            metrics.append(
                train_in_parts(policy, case.samples, *sizes_of_parts, config.algorithm, config.trainer.lr, 100)
            )
            continue
        own = pack_batch(case.samples, len(case.samples) // 2, replicas, policy.settings.micro_batch_tokens)[ranks.dp]
        metrics.append(train_step(policy, own, config.algorithm, config.trainer.lr, 100))
    weights = [shard.parameter.detach().cpu() for shard in policy.shards.all]
    return {"metrics": metrics, "weights": weights, "tried": tried, "updates": policy.done}


def work(case, ranks, folder):
    torch.save([train(case, ranks, disturbed=one) for one in case.ways], folder / f"rank-{dist.get_rank()}")


if __name__ == "__main__":
    in_each_layout(work)
