"""Weights and optimiser state in Megatron's distributed format."""

from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

from slurm_rl.trainer import compat
from slurm_rl.trainer.policy import Policy

# Stored with each checkpoint, and read back from it. Every rank writes its own share of the optimiser's state, which
# opens again under any data-parallel size.
_LAYOUT = {"distrib_optim_sharding_type": "dp_reshardable", "checkpoint_version": 3.1}


def save(policy: Policy, folder: Path) -> None:
    dist_checkpointing.save(_state(policy, _LAYOUT, loading=False), str(folder), content_metadata=dict(_LAYOUT))
    dist.barrier(policy.ranks.control)


def load(policy: Policy, folder: Path) -> None:
    layout = dist_checkpointing.load_content_metadata(str(folder))
    compat.allocate_adam_state(policy.optimizer)
    state = dist_checkpointing.load(_state(policy, layout, loading=True), str(folder))
    policy.model.load_state_dict(state["model"])
    policy.optimizer.load_state_dict(state["optimizer"])
    compat.separate_step_counters(policy.optimizer)


def _state(policy: Policy, layout: dict[str, Any], *, loading: bool) -> dict[str, Any]:
    metadata = layout | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    state = {"model": policy.model.sharded_state_dict(metadata=metadata)}
    return state | {"optimizer": policy.optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)}
