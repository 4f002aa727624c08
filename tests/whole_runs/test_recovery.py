"""Real training under a real Slurm, interrupted."""

import json
import signal

import pytest
import torch

import campaign
from jobs import (
    ONE_AND_ONE,
    attempt,
    command,
    errors,
    job_of,
    launched,
    learnt,
    metrics,
    nodes_of,
    preempt,
    process,
    processes,
    queue,
    succeed,
    trained_prompts,
    until,
    until_training,
    with_fault,
)
from slurm_rl import slurm as ask
from slurm_rl.coordinator.stored import read_batches
from slurm_rl.rundir.run import RunDir
from tiny import tensors

pytestmark = [pytest.mark.engines, pytest.mark.usefixtures("slurm")]


@pytest.mark.parametrize("phases", ["train sync generation", "all"])
@pytest.mark.long
def test_a_run_that_is_warned_in_these_phases_equals_an_unbroken_one(config, run, tmp_path, phases):
    same = [*campaign.recipe(tmp_path), "steps=14", "validation.every=2", "checkpoint.every=2"]
    warnings = {
        "start-up": lambda job: ask.ask("scancel", "--batch", "--signal=USR1", job),
        "generation": lambda job: ask.ask("scancel", "--signal=USR2", job),  # every process of every step
        "grading": lambda job: ask.ask("scancel", "--signal=TERM", job),
        "train": lambda job: process(run, "rank").send_signal(signal.SIGUSR1),
        "sync": lambda job: preempt(nodes_of(job)[1]),
        "validation": lambda job: ask.ask("scancel", "--batch", "--signal=TERM", job),
        "save": lambda job: ask.ask("scancel", "--batch", "--signal=USR2", job),
    }
    warnings = warnings if phases == "all" else {phase: warnings[phase] for phase in phases.split()}
    lingering = [*with_fault("linger"), f"launcher.env.PHASES={' '.join(warnings)}", "recovery.retries=1"]
    with launched(config, "--wait", *ONE_AND_ONE, *same, *lingering) as waiting:
        job = job_of(waiting.stdout.readline())
        for number, (phase, warn) in enumerate(warnings.items(), 1):
            marker = attempt(run, number, 300).path / ("agents/generator-0" if phase == "start-up" else "lingering")
            until(marker.exists, 300)
            warn(job)
        complaint = waiting.communicate()[1]
    assert waiting.returncode == 0, complaint
    attempts = RunDir(run).attempts()
    assert [one.job["job"] for one in attempts] == [job] * (1 + len(warnings)) and all(
        one.paused for one in attempts[:-1]
    )
    restarts = ask.ask("squeue", "-h", "--states=all", f"--jobs={job}", "--Format=RestartCnt")
    assert set(restarts.split()) == {str(len(warnings))}
    assert not list(run.glob("attempts/*/rewound-metrics.jsonl"))  # no step was done twice
    assert {one.job["step"] % 2 for one in attempts[2:]} == {0, 1}  # an epoch has two steps
    assert not queue() and not processes(run)

    unbroken = tmp_path / "unbroken"
    succeed(config, *same, f"run_dir={unbroken}")
    assert trained_prompts(run, 14) == trained_prompts(unbroken, 14)
    assert learnt(run) == learnt(unbroken) and max(errors(run)) < 1.001
    ours, theirs = (tensors(RunDir(one).checkpoints.trainer_path(14)) for one in (run, unbroken))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.long
def test_an_async_run_keeps_going_as_replicas_come_and_go_and_ends_before_its_time_limit(config, run, tmp_path):
    overrides = [*campaign.recipe(tmp_path), *campaign.ASYNC, "steps=100000", "checkpoint.every=null"]
    overrides += ["timeouts.silence_s=10", "timeouts.sync_s=15", "recovery.margin_s=20", "launcher.time=60"]
    overrides += ["trainer.lr=2e-5"]  # what one step learns counts as an error here, and at 1e-3 that can be 8 nats

    def until_replicas(count):
        seen = len(metrics(run))
        until(lambda: [row["replicas"] for row in metrics(run)[seen:][-2:]] == [count] * 2, 240)

    with launched(config, "--wait", *ONE_AND_ONE, *overrides, *with_fault("dies-in-sync")) as waiting:
        job = job_of(waiting.stdout.readline())
        until_training(run, waiting)
        assert command("scale", run, "--generators", 2).returncode == 0
        until_replicas(2)
        found = json.loads(command("status", run, "--json").stdout)
        assert (found["state"], found["job"], found["attempt"]) == ("running", job, 1) and found["remaining_s"] > 0
        (extra,) = found["programs"].keys() - {"coordinator", "trainer", "generator-0"}

        (run / "die-in-the-next-sync").touch()  # the new one, with the other's weights half replaced
        until_replicas(1)
        until_replicas(2)
        assert "starts over" in RunDir(run).log("coordinator").read_text()
        assert "outlasted" not in attempt(run, 1).loss(extra, 0).message  # a death does not wait for timeouts.sync_s
        process(run, "engine", "generator-0").suspend()
        until_replicas(1)  # the other one takes its requests
        until_replicas(2)
        assert command("scale", run, "--generators", 0).returncode == 0
        until_replicas(1)
        until(lambda: not processes(run, extra) and len(queue()) == 4, 60)
        process(run, "replica", "generator-0").kill()
        until(lambda: ("generator-0", 1) in attempt(run, 1).losses(), 30)
        until_replicas(1)
        assert len(RunDir(run).attempts()) == 1

        spent = int(ask.ask("squeue", "-h", f"--jobs={job}", "--format=%M").split(":")[0])
        for component in queue():
            if ask.leader(component) == job:
                ask.ask("scontrol", "update", f"jobid={component}", f"timelimit={spent + 2}")
        resumed = attempt(run, 2, 300).job["step"]
        assert attempt(run, 1).outcome.cause == "time limit" and attempt(run, 1).paused
        assert not (attempt(run, 2).path / "rewound-metrics.jsonl").exists()
        until(lambda: metrics(run)[-1]["step"] > resumed + 2, 240)
        stopped = command("stop", run)
        shown, complaint = waiting.communicate(timeout=60)
    last = RunDir(run).checkpoints.progress().step
    assert waiting.returncode == 0 and "stopped by `slurm-rl stop`" in shown, complaint
    assert f"continues from step {last}" in stopped.stdout and not queue() and not processes(run)
    assert [row["step"] for row in metrics(run)] == list(range(last + 1))
    assert max(row["policy_age"] for row in metrics(run)[1:]) == 1
    campaign.assert_each_prompt_once_an_epoch(run, last)
    for step in range(1, last + 1):
        (batch,) = read_batches(RunDir(run).batch_path(step))
        assert batch.prompts_drawn == 4 * step
    assert max(errors(run)) < 1.1  # weights from a sync that broke would be far off
