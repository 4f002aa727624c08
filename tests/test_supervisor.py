"""What each program is started with."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from jobs import alive, until

from slurm_rl.config import load_config
from slurm_rl.config.placement import place
from slurm_rl.errors import InputError, RunError
from slurm_rl.launch.preflight import prepare
from slurm_rl.supervisor import environment, node, owner, processes
from slurm_rl.supervisor.steps import step_command


@pytest.fixture
def environments(config, tmp_path):
    def of(*overrides):
        run = prepare(load_config(config, overrides))
        attempt, placement = run.new_attempt({"nodes": {}}), place(run.config())
        return {
            launch.name: node.variables(run, attempt, role, launch, tmp_path)
            for role in ("trainer", "generator")
            for launch in node.launches(placement, role, 0)
        }

    return of


@pytest.mark.parametrize("told_by", ["affinity", "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_L3_threads_are_sized_from_the_4_granted_cpus_not_the_nodes_128(environments, monkeypatch, told_by):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4 if told_by == "affinity" else 128))
    monkeypatch.setenv(told_by, "4")
    monkeypatch.setenv("OMP_NUM_THREADS", "128")
    found = environments("generator.gpus_per_node=2")
    names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"]
    assert {found["trainer-0"][name] for name in names} == {"4"}
    assert {found["generator-1"][name] for name in names} == {"2"}
    assert found["coordinator"]["SLURM_RL_CPUS"] == "4"


def test_each_program_gets_its_own_gpus_of_those_that_were_granted(environments, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4,5,6,7")
    found = environments("trainer.gpus_per_node=2", "generator.gpus_per_node=4", "generator.parallel.tp=2")
    gpus = {name: env["CUDA_VISIBLE_DEVICES"] for name, env in found.items()}
    assert gpus == {"trainer-0": "2,3", "coordinator": "", "generator-0": "4,5", "generator-1": "6,7"}
    assert not any("NCCL_HOSTID" in env for env in found.values())


def test_a_node_with_fewer_gpus_than_were_paid_for_is_an_error(environments, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(RunError, match="only 1 of the GPUs"):
        environments("launcher=slurm")


def test_an_unknown_interface_is_refused_with_the_choices():
    assert environment.network(["127.0.0.1"], "lo")[0] == "127.0.0.1"
    with pytest.raises(RunError, match=r"ib9 has no IPv4 address here; choose from: .*lo"):
        environment.network(["127.0.0.1"], "ib9")


@pytest.mark.parametrize("runtime", ["pyxis", "apptainer"])
def test_a_container_sees_the_run_the_model_and_the_data(config, runtime, models, tmp_path):
    overrides = ["launcher.container={image: my image, mounts: ['/a:/b']}", "launcher.generator.container.image=other"]
    run = prepare(load_config(config, overrides, launcher=runtime))
    attempt = run.new_attempt({})
    mounts = ",".join([*(f"{p}:{p}" for p in sorted([run.path, models["tied"], tmp_path / "digits.jsonl"])), "/a:/b"])
    for group, (role, image) in enumerate([("trainer", "my image"), ("generator", "other")]):
        command = step_command(run.config(), role, attempt, run.inputs(), [["n1"], ["n2"]])
        assert {f"--het-group={group}", f"--nodelist=n{group + 1}"} <= set(command)
        inside = command.index("env")
        assert command[inside + 1 :] == [
            f"PYTHONPATH={attempt.path}/code",
            "python3",
            "-m",
            "slurm_rl.supervisor.node",
            str(attempt.path),
            role,
        ]
        if runtime == "pyxis":
            assert {f"--container-image={image}", f"--container-mounts={mounts}"} <= set(command[:inside])
        else:
            assert command[inside - 5 : inside] == ["apptainer", "exec", "--nv", f"--bind={mounts}", image]


def test_an_obituary_gives_the_first_error_of_this_start(tmp_path):
    log = tmp_path / "log"
    log.write_text("Traceback (most recent call last):\nValueError: from the last attempt\n")
    code = "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\nraise RuntimeError('see above')"
    child = processes.Child("one", [sys.executable, "-c", code], os.environ, log)
    child.process.wait()
    assert child.obituary() == "exited with status 1: ZeroDivisionError: division by zero"


def test_stopping_ends_children_that_ignore_the_signal_or_left_the_session(tmp_path):
    command = [shutil.which("bash"), "-c", "trap '' TERM; setsid sleep 100 & sleep 100 & wait"]
    child = processes.Child("one", command, os.environ, tmp_path / "log")
    parent = psutil.Process(child.process.pid)
    until(lambda: len(parent.children()) == 2, 10)
    family = [parent, *parent.children()]
    processes.stop([child], grace_s=0.3)
    assert child.process.returncode == -signal.SIGKILL
    until(lambda: not alive(family), 10)


def test_a_second_launch_is_refused_while_the_first_lives(config):
    run = prepare(load_config(config))
    with subprocess.Popen(["sleep", "100"]) as first:
        run.new_attempt(owner.identify(None) | {"pid": first.pid, "since": psutil.Process(first.pid).create_time()})
        with pytest.raises(InputError, match=f"process {first.pid} is running in"):
            prepare(load_config(config))
        first.kill()
    assert prepare(load_config(config)) == run
    run.new_attempt(owner.identify(None) | {"host": "elsewhere"})
    with pytest.raises(InputError, match="on elsewhere may be running"):
        prepare(load_config(config))
