"""From a batch to new weights, on Megatron-Core."""

from slurm_rl.trainer import compat

compat.install()
