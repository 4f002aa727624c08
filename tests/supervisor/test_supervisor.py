"""What each program is started with."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

from jobs import alive, until
from slurm_rl import slurm
from slurm_rl.config import load_config
from slurm_rl.config.placement import place
from slurm_rl.errors import InputError, RunError
from slurm_rl.preflight import prepare
from slurm_rl.rundir.checkpoints import Progress
from slurm_rl.runtime import processes
from slurm_rl.slurm import owner
from slurm_rl.slurm.claim import claim
from slurm_rl.supervisor import node
from slurm_rl.supervisor.job import Job, Standing, read_standing
from slurm_rl.supervisor.steps import step_command, step_environment
from slurm_rl.supervisor.verdict import judge
from slurm_rl.supervisor.watch import End, watch


@pytest.fixture
def environments(config, tmp_path):
    def of(*overrides):
        run = prepare(load_config(config, [*overrides, f"run_dir={tempfile.mkdtemp(dir=tmp_path)}"]))
        attempt, placement = run.new_attempt({"nodes": {}}), place(run.config())
        return {
            launch.name: node.variables(run, attempt, role, launch, tmp_path)
            for role in ("trainer", "generator")
            for launch in node.launches(placement, role, 0)
        }

    return of


@pytest.mark.parametrize("told_by", ["affinity", "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_threads_are_sized_from_the_4_granted_cpus_not_the_nodes_128(environments, monkeypatch, told_by):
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


@pytest.mark.parametrize(
    ("overrides", "threads"),
    [("", "4"), ("launcher=slurm launcher.gpus_per_node=0 trainer.gpus_per_node=2 generator.gpus_per_node=2", None)],
)
def test_only_a_local_job_tunes_nccl_for_a_shared_gpu_and_the_user_wins(environments, monkeypatch, overrides, threads):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("NCCL_BUFFSIZE", "1024")
    found = environments(*overrides.split())
    for env in found["trainer-0"], found["generator-0"]:
        assert (env["SLURM_RL_SHARES_GPU"], env["NCCL_BUFFSIZE"], env.get("NCCL_SOCKET_NTHREADS")) == (
            "1",
            "1024",
            threads,
        )


def test_a_node_with_fewer_gpus_than_were_paid_for_is_an_error(environments, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(RunError, match="only 1 of the GPUs"):
        environments("launcher=slurm")


def test_the_trainer_gets_an_allocator_that_does_not_fragment_unless_the_user_chose_one(environments, monkeypatch):
    found = {name: env.get("PYTORCH_CUDA_ALLOC_CONF") for name, env in environments().items()}
    assert found == {"trainer-0": "expandable_segments:True", "coordinator": None, "generator-0": None}
    assert "large_segment_size_mb" in environments("placement=colocated")["trainer-0"]["PYTORCH_CUDA_ALLOC_CONF"]
    assert "PYTORCH_CUDA_ALLOC_CONF" not in environments("launcher.env.PYTORCH_ALLOC_CONF=x")["trainer-0"]
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "mine")
    assert environments()["trainer-0"]["PYTORCH_CUDA_ALLOC_CONF"] == "mine"


@pytest.mark.parametrize(("placement", "cliques"), [("split", ["1", "2"]), ("shared", [None, None])])
def test_on_gb200_nvlink_stays_within_a_component(environments, placement, cliques):
    found = environments("launcher=gb200", f"placement={placement}")
    assert [found[name].get("NCCL_MNNVL_CLIQUE_ID") for name in ("trainer-0", "generator-0")] == cliques


def test_a_container_runtime_gets_the_launchers_variables_and_the_key_of_wandb_login(config, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine other password no\nmachine api.wandb.ai login user password k3y\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    overrides = ["launcher.env={ENROOT_CACHE_PATH: /c, PATH: /inside}", "logging.wandb.project=p"]
    settings = load_config(config, [*overrides, "launcher.container.image=one"], launcher="pyxis")
    env = step_environment(settings, "trainer")
    assert (env["ENROOT_CACHE_PATH"], env["PATH"], env["WANDB_API_KEY"]) == ("/c", os.environ["PATH"], "k3y")
    assert "WANDB_API_KEY" not in step_environment(settings, "generator")


@pytest.mark.parametrize("runtime", ["pyxis", "apptainer", "singularity"])
def test_a_container_sees_the_run_the_model_and_the_data(config, runtime, models, tmp_path):
    overrides = ["launcher.container={image: my image, mounts: ['/a:/b']}", "launcher.generator.container.image=other"]
    run = prepare(load_config(config, [*overrides, f"launcher.container.runtime={runtime}"], launcher="slurm"))
    attempt = run.new_attempt({})
    mounts = ",".join([*(f"{p}:{p}" for p in sorted([run.path, models["tied"], tmp_path / "digits.jsonl"])), "/a:/b"])
    for group, (role, image) in enumerate([("trainer", "my image"), ("generator", "other")]):
        command = step_command(run.config(), role, attempt, run.inputs(), [["n1"], ["n2"]])
        assert {f"--het-group={group}", f"--nodelist=n{group + 1}"} <= set(command)
        inside = command.index("env")
        assert command[inside + 1 :] == [
            "PYTHONSAFEPATH=1",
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
            assert command[inside - 5 : inside] == [runtime, "exec", "--nv", f"--bind={mounts}", image]


def test_a_container_can_follow_a_models_links_into_the_hubs_cache(config, models, tmp_path):
    blobs, snapshot, mine = (
        shutil.copytree(models["tied"], tmp_path / "blobs"),
        tmp_path / "snapshot",
        tmp_path / "mine",
    )
    for folder, target in (snapshot, "../blobs"), (mine, snapshot):
        folder.mkdir()
        for file in blobs.iterdir():
            (folder / file.name).symlink_to(f"{target}/{file.name}")
    run = prepare(load_config(config, ["launcher.container.image=one", f"model.name={mine}"], launcher="apptainer"))
    command = step_command(run.config(), "trainer", run.new_attempt({}), run.inputs(), [["n1"], ["n2"]])
    assert all(f"{folder}:{folder}" in " ".join(command) for folder in (blobs, snapshot, mine))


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


def test_the_sentinel_kills_a_stopped_supervisor_and_spares_a_live_one():
    code = "from slurm_rl.supervisor.sentinel import *; start_sentinel(3); print(flush=True); time.sleep(8)"
    live, stopped = (subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(2))
    stopped.stdout.readline()
    stopped.send_signal(signal.SIGSTOP)
    assert (live.wait(), stopped.wait(30)) == (0, -signal.SIGKILL)


@pytest.mark.parametrize(
    ("listing", "fate"),
    [
        ("RUNNING 1 1 N/A 1-02:03:04 None; RUNNING 1 1 N/A 1-02:03:04 None", "running"),
        ("RUNNING 1 1 2026-01-01T00:00:00 0:09 None", "running"),  # in the grace
        ("SUSPENDED 1 1 N/A 3:04 None", "running"),
        ("COMPLETING 1 1 N/A 3:04 None", "cancelled"),
        ("RUNNING 1 1 N/A 3:04 None; CANCELLED 1 1 N/A 3:04 None", "cancelled"),
        ("COMPLETING 2 1 N/A 3:04 BeginTime; PENDING 2 1 N/A UNLIMITED Nodes required for job are DOWN", "requeued"),
        ("PENDING 2 1 N/A 3:04 None; RUNNING 1 1 N/A 3:04 None", "lost"),  # about to be stranded
        ("COMPLETING 1 0 N/A 3:04 NodeDown", "lost"),
        ("COMPLETING 1 1 N/A INVALID TimeLimit", "lost"),
    ],
)
def test_a_jobs_fate_is_read_from_its_components(listing, fate):
    standing = read_standing(listing.replace("; ", "\n"), restarts=1)
    assert standing.fate == fate
    if "1-02" in listing:
        assert standing.ends - time.time() == pytest.approx(93784, abs=5)


def test_a_requeue_is_seen_although_the_components_counts_differ(config, monkeypatch):
    """Slurm 26.05 showed 3 and 2 after a job had lost its batch node."""
    run = prepare(load_config(config))
    answers = iter([("RUNNING", 3, 2), ("RUNNING", 3, 2), ("COMPLETING", 3, 2), ("COMPLETING", 4, 3)])

    def squeue(*_):
        state, *counts = next(answers)
        return "".join(f"{state} {count} 1 N/A 3:04 None\n" for count in counts)

    monkeypatch.setattr(slurm, "ask", squeue)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "3")
    job = Job(run)
    assert [job.standing().fate for _ in range(4)] == ["running", "running", "cancelled", "requeued"]


@pytest.mark.parametrize(("cause", "allowed"), [("failed", 4), ("time limit", 4), ("preempted", 40)])
def test_only_attempts_in_a_row_without_a_checkpoint_count(config, cause, allowed):
    run = prepare(load_config(config))

    def goes_on(saving=None):
        attempt = run.new_attempt({"job": None})
        if saving:
            run.checkpoints.begin(saving)
            (run.checkpoints.trainer_path(saving, draft=True) / ".metadata").touch()
            run.checkpoints.publish(Progress(saving), keep=1)
        attempt.end(outcome := judge(run, attempt, End(cause, "why"), Standing("running")))
        return outcome.continues

    assert all(goes_on() for _ in range(allowed - 1)) and goes_on(saving=1)
    assert [goes_on() for _ in range(allowed)] == [True] * (allowed - 1) + [False]
    prepare(load_config(config))  # a new launch
    assert goes_on()


@pytest.mark.parametrize(
    ("reasons", "cancelled"),
    [
        ([], False),
        ([" DUE TO JOB REQUEUE", ""], True),
        ([" DUE to SIGNAL Terminated"], True),
        ([" DUE TO PREEMPTION"], False),
    ],
)
def test_a_job_that_slurm_has_forgotten_is_judged_by_its_log(tmp_path, monkeypatch, reasons, cancelled):
    monkeypatch.setattr(slurm, "ask", lambda *_: "")
    lines = [f"slurmstepd-n1: error: *** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00{one} ***\n" for one in reasons]
    (tmp_path / "5.log").write_text("".join(lines))
    assert slurm.was_cancelled("5", tmp_path / "5.log") == cancelled


def test_a_controller_that_is_away_is_waited_for_and_a_refusal_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: (tmp_path / "back").touch())
    away = f"test -e {tmp_path}/back && echo here || ! echo Unable to contact slurm controller >&2"
    assert slurm.patiently(lambda: slurm.ask("sh", "-c", away)) == "here\n"
    with pytest.raises(RunError, match="denied"):
        slurm.patiently(lambda: slurm.ask("sh", "-c", f"echo denied | tee -a {tmp_path}/asked; false"))
    assert (tmp_path / "asked").read_text() == "denied\n"


CLAIMING = """
import sys
from pathlib import Path
from slurm_rl.errors import InputError
from slurm_rl.slurm.claim import claim

while path := sys.stdin.readline().strip():
    try:
        with claim(Path(path)):
            print("won", flush=True)
            sys.stdin.readline()
    except InputError as error:
        print(error, flush=True)
        sys.stdin.readline()
"""


def test_of_launches_at_the_same_moment_exactly_one_gets_the_run_directory(tmp_path):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with contextlib.ExitStack() as stack:
        rivals = [stack.enter_context(subprocess.Popen([sys.executable, "-c", CLAIMING], **options)) for _ in range(3)]
        for number in range(3):
            for rival in rivals:
                print(tmp_path / f"run-{number}", file=rival.stdin)
            answers = {rival: rival.stdout.readline() for rival in rivals}
            (winner,) = (rival for rival in rivals if answers[rival] == "won\n")
            assert sum(" is running in " in answer for answer in answers.values()) == 2
            if number < 2:
                for rival in rivals:
                    print(file=rival.stdin)
        winner.kill()
        winner.wait()
        with claim(tmp_path / "run-2"):
            assert len(os.listdir(tmp_path / "run-2")) == 1


def test_a_claim_from_another_host_holds_until_it_is_no_longer_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    (theirs := tmp_path / ".launch-0.json").write_text(json.dumps(owner.identify(None) | {"host": "login2"}))
    with pytest.raises(InputError, match="on login2 is running in"), claim(tmp_path):
        pass
    os.utime(theirs, (0, time.time() - 61))
    with claim(tmp_path), claim(tmp_path / "runs" / "new"):
        pass
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("ticks", "waits"),
    [
        ([[signal.SIGHUP], [], [], [], [signal.SIGHUP, signal.SIGTERM]], True),  # from the shell, then from the kernel
        ([[signal.SIGINT, signal.SIGINT]], True),
        ([[signal.SIGINT], [], [], [], [signal.SIGINT]], False),
    ],
)
def test_only_a_second_ctrl_c_gives_up_the_save(config, ticks, waits):
    run, caught, script = prepare(load_config(config)), [], iter([*ticks, []])
    attempt = run.new_attempt({})

    def on_tick():
        attempt.pause() if (signals := next(script, None)) is None else caught.extend(signals)

    assert watch(run, attempt, None, [], caught, on_tick).cause == "stopped" and attempt.paused == waits


def test_only_a_trainer_that_divides_sequences_gets_one_hardware_queue(environments):
    def queues(*overrides):
        return {name: env.get("CUDA_DEVICE_MAX_CONNECTIONS") for name, env in environments(*overrides).items()}

    divided = "trainer.gpus_per_node=2", "trainer.parallel.tp=2"
    assert queues(*divided) == {"trainer-0": "1", "coordinator": None, "generator-0": None}
    assert queues("trainer.gpus_per_node=2")["trainer-0"] is None
    assert queues(*divided, "launcher.env.CUDA_DEVICE_MAX_CONNECTIONS='32'")["trainer-0"] == "32"
