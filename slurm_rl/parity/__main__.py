"""python -m slurm_rl.parity RESULT FOLDER [FAMILY]: writes the verdict to a file, since the engines print much."""

import sys
from pathlib import Path

import slurm_rl.trainer  # noqa: F401  (adapts Megatron-Core, so it comes first)

# isort: split
import torch.distributed as dist

from slurm_rl.config.schema import TrainerParallel
from slurm_rl.errors import InputError
from slurm_rl.parity.verdict import check_model
from slurm_rl.rundir import files
from slurm_rl.trainer.ranks import Ranks, start_ranks


def one_rank() -> Ranks:
    return start_ranks(dist.HashStore(), 0, 1, 0, TrainerParallel(), 600)


def main(result: str, folder: str, family: str | None = None) -> None:
    try:
        verdict = [True, check_model(Path(folder), family, one_rank())]
    except InputError as error:
        verdict = [False, str(error)]
    files.write_json(Path(result), verdict)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
