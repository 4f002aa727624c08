"""Starts real trainer ranks in one layout after another, for a script that is called as SCRIPT FOLDER."""

import os
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from slurm_rl.trainer import compat
from slurm_rl.trainer.ranks import start_ranks


def in_each_layout(work):
    """Calls `work(cases, ranks, folder)` on every rank. FOLDER/cases has each layout's ranks, sizes and cases."""
    root = Path(sys.argv[1])
    for layout, plan in pickle.loads((root / "cases").read_bytes()).items():
        (root / layout).mkdir()
        how = "fork" if compat.DEVICE == "cpu" else "spawn"  # importing takes longer than all of a rank's cases
        torch.multiprocessing.start_processes(_serve, (work, root / layout, *plan), plan[0], start_method=how)


def _serve(rank, work, folder, size, parallel, cases):
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    ranks = start_ranks(dist.FileStore(str(folder / "store"), size), rank, size, rank, parallel, 300)
    work(cases, ranks, folder)
    dist.barrier(ranks.control)
    dist.destroy_process_group()
