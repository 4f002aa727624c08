"""Keeps a second job out of a run directory while the first is queued or running."""

import os
import shutil
import socket
from typing import Any

import psutil

from slurm_rl.errors import InputError
from slurm_rl.rundir.run import RunDir
from slurm_rl.supervisor import slurm


def identify(job: str | None) -> dict[str, Any]:
    """Who this supervisor is: a Slurm job, or else a process."""
    return {"job": job, "host": socket.gethostname(), "pid": os.getpid(), "since": psutil.Process().create_time()}


def check_unowned(run: RunDir, own_job: str | None = None) -> None:
    remedy = "end it first, or choose another run_dir"
    unended = [attempt for attempt in run.attempts()[-1:] if not attempt.outcome]
    for job in {run.submitted_job(), *(attempt.job["job"] for attempt in unended)} - {None, own_job}:
        if job and shutil.which("squeue") and slurm.is_live(job):
            raise InputError(f"run_dir: Slurm job {job} is queued or running in {run.path}; {remedy}")
    for attempt in unended:
        owner = attempt.job
        if owner["job"] is None and owner["host"] != socket.gethostname():
            raise InputError(
                f"run_dir: process {owner['pid']} on {owner['host']} may be running in {run.path}; "
                f"if it is not, delete {attempt.path} and launch again"
            )
        if owner["job"] is None and psutil.pid_exists(owner["pid"]):
            process = psutil.Process(owner["pid"])
            if abs(process.create_time() - owner["since"]) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                raise InputError(f"run_dir: process {process.pid} is running in {run.path}; {remedy}")
