"""The Slurm request, and its submission through submitit."""

import contextlib
import io
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import SlurmExecutor

from slurm_rl.config import Config
from slurm_rl.config.placement import Component, place
from slurm_rl.errors import InputError, RunError
from slurm_rl.rundir.run import RunDir
from slurm_rl.supervisor import slurm
from slurm_rl.supervisor.supervise import supervise_job

_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}  # the others are named after their option
_CLUSTER_VARIABLES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"}


class _Executor(SlurmExecutor):
    """submitit has no words for a heterogeneous job, so this writes the script; submitit does the rest."""

    def __init__(self, config: Config) -> None:
        self._config = config
        # With exec, the supervisor is the batch step itself: it gets Slurm's signals, and its srun calls do not nest.
        super().__init__(RunDir(Path(config.run_dir)).slurm_folder, python=f"exec {shlex.quote(sys.executable)}")

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no Slurm

    def _num_tasks(self) -> int:
        return 1

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        request = "#SBATCH hetjob\n".join("".join(map(_directive, block.items())) for block in self._blocks())
        setup = ["set -e", *self._config.launcher.setup, "export SUBMITIT_EXECUTOR=slurm"]
        return "\n".join(["#!/bin/bash", request, *setup, command, ""])

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        # SBATCH_* variables, which site profiles like to set, win over a script's own lines.
        names = (name for block in self._blocks() for name in block)
        unset = {f"SBATCH_{_VARIABLES.get(name, name).upper().replace('-', '_')}" for name in names}
        if "SLURM_JOB_ID" in os.environ:  # another job's variables would pass for requests in this one's steps
            unset |= {name for name in os.environ if name.startswith("SLURM_")} - _CLUSTER_VARIABLES
        return ["env", *(f"--unset={name}" for name in sorted(unset)), "sbatch", str(submission_file_path)]

    def _blocks(self) -> list[dict[str, Any]]:
        blocks = [_options(self._config, component) for component in place(self._config).components]
        blocks[0] = {"job-name": self._config.name, "output": self.folder / "%j.log", "open-mode": "append"} | blocks[0]
        return [{name: value for name, value in block.items() if value is not None} for block in blocks]


def _options(config: Config, component: Component) -> dict[str, Any]:
    """Complete for every component: a later one does not inherit partition or --exclusive, and may time out alone."""
    resources = config.launcher.resources(component.role)
    gpus = ":".join(filter(None, [resources.gpu_type, str(component.gpus_per_node)]))
    whole_node = "0" if resources.exclusive and not resources.mem_per_cpu else None
    return {
        "nodes": component.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": gpus if resources.gpus_per_node else None,
        "cpus-per-task": resources.cpus_per_node,
        "exclusive": resources.exclusive,
        "mem": resources.mem or whole_node,
        "mem-per-cpu": resources.mem_per_cpu,
        "time": config.launcher.time,
        **resources.model_dump(include={"partition", "account", "qos", "constraint"}),
        **resources.sbatch,
    }


def _directive(option: tuple[str, Any]) -> str:
    name, value = option
    if value is False:
        return ""
    if value is True:
        return f"#SBATCH --{name}\n"
    text = str(value).replace("\\", "\\\\")  # unlike a shell, sbatch reads a backslash within quotes as an escape
    return f"#SBATCH --{name}={shlex.quote(text)}\n"


def batch_script(config: Config) -> str:
    executor = _Executor(config)
    return executor._make_submission_file_text(executor._submitit_command_str, "")


def check_site(config: Config) -> None:
    if not shutil.which("sbatch"):
        raise RunError(
            "launcher: sbatch is not on the PATH; launch from a Slurm login node, or add --launcher local to run here"
        )
    components = place(config).components
    if len(components) > 1:  # components never share a node, but Slurm accepts the job and lets it wait for ever
        chosen = [config.launcher.resources(component.role).partition or "*" for component in components]
        names = set(",".join(chosen).split(","))
        rows = map(str.split, slurm.ask("sinfo", "--noheader", "--all", "--Node", "--format=%N %P").splitlines())
        nodes = {node for node, partition in rows if names & {partition.rstrip("*"), partition[-1]}}  # * is the default
        if 0 < len(nodes) < (needed := place(config).nodes):
            raise InputError(
                f"placement = split: needs {needed} separate nodes, and the partition has {len(nodes)}; lower "
                "trainer.nodes or generator.nodes, or use placement: shared with a gpus_per_node for each role"
            )


def submit(config: Config, run: RunDir) -> str:
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # submitit prints sbatch's complaint as well as raising it
            job = _Executor(config).submit(supervise_job, str(run.path)).job_id
    except (FailedJobError, FailedSubmissionError) as error:
        raise RunError(
            f"sbatch refused the job: {' '.join(str(error).split())}. Correct the launcher's settings, such as "
            "launcher.partition, launcher.account or launcher.gpus_per_node; --dry-run shows the request"
        ) from None
    run.note_job(job)
    return job
