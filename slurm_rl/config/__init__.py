"""The typed config, and how it is read."""

from slurm_rl.config.load import load_config
from slurm_rl.config.schema import Config

__all__ = ["Config", "load_config"]
