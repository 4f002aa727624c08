"""The weights that a trainer's ranks would send to a replica of one worker."""

import torch.distributed as dist

from slurm_rl.config.schema import GeneratorParallel
from slurm_rl.trainer.packer import Packer


def sent_weights(policy, plan):
    """The stage's whole tensors by name on its first rank, and none on the others. All ranks must call it."""
    ranks, found = policy.ranks, {}
    plan = [bucket for bucket in plan if bucket.stage == ranks.stage]
    served = [[0]] + [[]] * (dist.get_world_size() // ranks.parallel.pp - 1)
    packer = Packer(policy.shards.stacker, policy.spec, ranks, policy.dtype, plan, GeneratorParallel(), served)
    flats = (flat for flats in packer for flat in flats if flat is not None)
    for flat, bucket in zip(flats, plan, strict=ranks.leads_stage):
        for (name, shape), piece in zip(bucket.tensors.items(), flat.split(bucket.sizes), strict=True):
            found[name] = piece.view(shape).cpu()
    return found
