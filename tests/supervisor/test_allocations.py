"""How a run gets from one allocation into the next, under a real Slurm. No engine gets as far as loading."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from jobs import (
    ONE_AND_ONE,
    attempt,
    command,
    crash,
    job_of,
    launch,
    launched,
    nodes_of,
    preempt,
    process,
    processes,
    queue,
    succeed,
    take_down,
    until,
    with_fault,
)
from slurm_rl import slurm as ask
from slurm_rl.rundir.run import RunDir

pytestmark = pytest.mark.usefixtures("slurm")

IDLE = [*ONE_AND_ONE, *with_fault("idle"), "recovery.retries=9"]


def started(run, number):
    """The job of that attempt, once its programs are there."""
    job = attempt(run, number).job["job"]
    until(lambda: f"attempts/{number}" in str(processes(run, "coordinator").values()), 60)
    return job


def status(run):
    return json.loads(command("status", run, "--json").stdout)


def assert_gone(run):
    until(lambda: not queue() and not processes(run), 60)


def test_a_run_outlives_its_batch_node_and_its_supervisor(config, run):
    with launched(config, "--wait", *IDLE, "timeouts.silence_s=8") as waiting:
        first, identity = started(run, 1), RunDir(run).identity()
        crash(nodes_of(first)[0])
        stranded = started(run, 2)
        take_down(nodes_of(stranded)[0])
        second = started(run, 3)
        assert second != stranded and not ask.is_live(stranded)
        process(run, "supervisor").send_signal(signal.SIGSTOP)
        third = started(run, 4)
        assert third != second
        assert RunDir(run).identity() == identity and len(queue()) == 4  # it, and its own successor

        refused = launch(config, *IDLE)
        assert refused.returncode == 2 and "is queued or running" in refused.stderr
        subprocess.run(["scancel", third], check=True)
        assert "the job was cancelled" in waiting.communicate(timeout=60)[1]
    assert_gone(run)
    assert status(run)["state"] == "stopped"


def test_where_requeueing_is_forbidden_a_successor_follows_a_preemption(config, run):
    first = job_of(succeed(config, *IDLE, "placement=shared", "launcher.sbatch.no-requeue=true").stdout)
    preempt(nodes_of(started(run, 1))[0])
    second = started(run, 2)
    assert second != first and ask.job_states(first) == ["PREEMPTED"]
    assert attempt(run, 1).outcome.cause == "preempted"
    subprocess.run(["scancel", second], check=True)
    assert_gone(run)
    assert len(RunDir(run).attempts()) == 2


def test_a_job_that_is_cancelled_while_it_waits_again_stays_cancelled(config, run):
    job = job_of(succeed(config, *IDLE).stdout)
    started(run, 1)
    ask.ask("scontrol", "requeuehold", job)
    until(lambda: set(ask.job_states(job)) == {"PENDING"}, 60)
    assert status(run)["state"] == "queued" and len(queue()) == 2
    subprocess.run(["scancel", job], check=True)
    assert_gone(run)


def test_a_successor_does_not_revive_a_stranded_job_that_was_cancelled(config, run):
    job = job_of(succeed(config, *IDLE).stdout)

    def strands(number):
        started(run, number)
        (successor,) = {ask.leader(one) for one in queue()} - {job}
        ask.ask("scontrol", "hold", successor)
        take_down(nodes_of(job)[0])
        until(lambda: ask.is_stranded(ask.job_states(job)) or len(RunDir(run).attempts()) > number, 60)
        return len(RunDir(run).attempts()) == number

    # Now and then Slurm requeues all of the job's components, and it starts again.
    attempts = next(filter(strands, (1, 2, 3)))
    (successor,) = {ask.leader(one) for one in queue()} - {job}
    subprocess.run(["scancel", job], check=True)
    ask.ask("scontrol", "release", successor)
    assert_gone(run)
    assert len(RunDir(run).attempts()) == attempts
    assert "left nothing to continue" in (RunDir(run).slurm_folder / f"{successor}.log").read_text()


@pytest.mark.parametrize("placement", ["shared", "split"])
def test_giving_up_holds_although_slurm_requeues_or_strands_the_job(config, run, placement):
    job = job_of(succeed(config, *IDLE, f"placement={placement}", "recovery.retries=0").stdout)
    take_down(nodes_of(started(run, 1))[0])
    until(lambda: not ask.is_live(job), 60)
    assert_gone(run)
    assert len(RunDir(run).attempts()) == 1 and "Gave up" in status(run)["message"]


def test_an_error_of_the_supervisor_starts_no_chain_of_successors(config, run):
    job = job_of(succeed(config, *IDLE, "launcher.sbatch.hold=true").stdout)
    (run / "checkpoints" / "step_2").mkdir(parents=True)
    ask.ask("scontrol", "release", job)
    assert_gone(run)
    (log,) = RunDir(run).slurm_folder.glob("*.log")
    assert "this checkpoint is damaged" in log.read_text()


def test_extra_replicas_get_their_own_settings_and_leave_when_the_run_has_vanished(config, run):
    succeed(config, *IDLE, "timeouts.silence_s=5", "recovery.successor=false", "launcher.cpus_per_node=8")
    started(run, 1)
    scaled = command("scale", run, "--generators", 2, "launcher.cpus_per_node=2", "launcher.env.MARK=x")
    assert "1 more run in jobs of their own" in scaled.stdout, scaled.stderr
    until(lambda: any(env.get("MARK") == "x" for env in processes(run).values()), 60)
    process(run, "supervisor").kill()
    until(lambda: not processes(run), 60)


def test_the_same_crash_on_every_attempt_stops_the_run_and_is_named(config, run):
    result = launch(config, "--wait", *ONE_AND_ONE, *with_fault("crash"), "recovery.retries=2")
    assert result.returncode == 1 and result.stderr.startswith("error: coordinator: exited with status 7")
    assert "Gave up after 3 attempts without a new checkpoint" in result.stderr
    assert {one.job["job"] for one in RunDir(run).attempts()} == {job_of(result.stdout)}  # none queued again
    assert_gone(run)
    found = status(run)
    assert (found["state"], found["attempt"], found["error"]["program"]) == ("failed", 3, "coordinator")
    assert found["error"]["log"] in command("status", run).stdout


def test_a_time_limit_that_is_too_short_stops_the_run_and_is_named(config, run):
    result = launch(config, "--wait", *IDLE, "launcher.time=1", "recovery={retries: 1, margin_s: 170}")
    assert result.returncode == 1 and "launcher.time seems too short" in result.stderr, result.stderr
    assert [one.outcome.cause for one in RunDir(run).attempts()] == ["time limit"] * 2
    assert_gone(run)


@pytest.mark.parametrize("accepted", ["at once", "later"])
def test_an_sbatch_that_times_out_leaves_no_second_job(config, run, tmp_path, accepted):
    sbatch, again = tmp_path / "bin" / "sbatch", tmp_path / "again"
    sbatch.parent.mkdir()
    submit = f'{shutil.which("sbatch")} "$@"' if accepted == "at once" else f'echo "$1" > {again}'
    timed_out = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    sbatch.write_text(
        f"#!/bin/sh\n{submit} >/dev/null\necho '{timed_out}' >&2\nexit 1\n".replace(f"{again} >/dev/null", str(again))
    )
    sbatch.chmod(0o755)
    held = [*ONE_AND_ONE, "launcher.sbatch.hold=true"]
    first = launch(config, *held, env=os.environ | {"PATH": f"{sbatch.parent}:{os.environ['PATH']}"})
    assert first.returncode == 1 and "sbatch got no answer" in first.stderr
    if accepted == "later":
        ask.ask("sbatch", again.read_text().strip())
    assert len(queue()) == (2 if accepted == "later" else 0)
    job = job_of(succeed(config, *held).stdout)
    assert sorted(queue()) == [f"{job}+0", f"{job}+1"]


def test_stop_takes_a_waiting_run_out_of_the_queue_and_a_launch_starts_it_again(config, run):
    succeed(config, *IDLE, "launcher.sbatch.hold=true")
    assert "JobHeldUser" in command("status", run).stdout
    assert "once the run's job has started" in command("scale", run, "--generators", 3).stdout and len(queue()) == 2
    assert command("stop", run).returncode == 0 and not queue()
    assert "no job is queued or running" in command("scale", run, "--generators", 3).stderr
    job = job_of(succeed(config, *IDLE).stdout)
    assert started(run, 1) == job and len(queue()) == 4  # neither the stop nor the replicas are remembered
