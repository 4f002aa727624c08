"""On a cluster of several hosts, as an ordinary user."""

import pytest

import campaign
import hosts
from jobs import (
    ONE_AND_ONE,
    alive,
    attempt,
    errors,
    job_of,
    metrics,
    nodes_of,
    process,
    processes,
    queue,
    until,
    until_training,
    with_fault,
)
from slurm_rl import slurm
from slurm_rl.rundir.run import RunDir


def assert_hosts_are_apart(cluster):
    """What the tests on this cluster rely on to show anything."""
    assert cluster.run("touch", "/tmp/mine", "ours").returncode == 0
    script = "echo $(id -un) $(hostname) $(ls /sys/class/net) $(ls /tmp/mine ours) $(ip route show default)"
    shown = cluster.run("srun", "--nodes=3", "sh", "-c", script)
    assert sorted(shown.stdout.splitlines()) == [f"{hosts.USER} n{n} eth0 ib0 lo ours" for n in (1, 2, 3)], shown.stderr
    held = [cluster.run("sbatch", "--qos=debug", "--hold", "--wrap=true") for _ in range(3)]
    assert [one.returncode for one in held] == [0, 0, 1] and "QOSMaxSubmitJobPerUserLimit" in held[2].stderr
    slurm.cancel(*queue())


@pytest.mark.engines
@pytest.mark.long
@pytest.mark.parametrize("cluster", ["sid", "trixie", "installed"], indirect=True)
def test_a_heterogeneous_job_trains_across_three_hosts_and_is_requeued(cluster, cluster_config):
    assert_hosts_are_apart(cluster)
    run = cluster.home / "run"
    waiting = cluster.launch(cluster_config, "--wait", *ONE_AND_ONE, "trainer.nodes=2", "steps=12")
    job = job_of(waiting.stdout.readline() or waiting.stderr.read())
    until_training(run, waiting)
    assert sorted(nodes_of(job)) == ["n1", "n2", "n3"]
    assert cluster.run("scancel", "--batch", "--signal=USR1", job).returncode == 0
    complaint = waiting.communicate()[1]
    assert waiting.returncode == 0, complaint

    first, second = RunDir(run).attempts()
    assert first.paused and first.job["job"] == second.job["job"] == job and 0 < second.job["step"] < 12
    assert [row["step"] for row in metrics(run)] == list(range(1, 13)) and max(errors(run)) < 1.001
    assert all(row["grad_norm"] > 0 for row in metrics(run)[1:4])  # so the weights did change between syncs
    until(lambda: not queue() and not processes(run), 60)
    accounted = ["sacct", "-nPX", f"--jobs={job}", "--format=User,State"]
    until(lambda: slurm.ask(*accounted).split() == [f"{hosts.USER}|COMPLETED"] * 2, 60)


@pytest.mark.long
def test_a_supervisor_that_returns_from_a_frozen_host_leaves_its_successor_alone(cluster, cluster_config):
    run = cluster.home / "run"
    cluster.launch(cluster_config, *ONE_AND_ONE, *with_fault("idle"), "launcher.sbatch.no-requeue=true").communicate()
    first = attempt(run, 1)
    until(lambda: processes(run, "coordinator"), 120)
    supervisor = process(run, "supervisor")
    family = [supervisor, *supervisor.children(recursive=True)]
    cluster.do("freeze", first.job["host"])
    second = attempt(run, 2, 300)
    jobs_before, verdict = until(lambda: len(found := queue()) == 4 and found, 60), first.outcome

    cluster.do("mend", first.job["host"])
    supervisor.resume()  # before its slurmd, which would kill it
    until(lambda: not alive(family), 120)
    assert queue() == jobs_before and not second.outcome and first.outcome == verdict


def test_a_job_that_a_node_failed_to_start_is_released_by_whoever_waits_for_it(cluster, cluster_config):
    run, prolog = cluster.home / "run", cluster.folder / "prolog"
    prolog.write_text(f"#!/bin/sh\n! /bin/mkdir {cluster.folder}/failed-once\n")
    prolog.chmod(0o755)
    with (cluster.folder / "etc" / "slurm.conf").open("a") as settings:
        print(f"Prolog={prolog}", file=settings)
    slurm.ask("scontrol", "reconfigure")
    waiting = cluster.launch(cluster_config, "--wait", *ONE_AND_ONE, *with_fault("idle"), "placement=shared")
    job = job_of(waiting.stdout.readline() or waiting.stderr.read())
    until(lambda: slurm.LAUNCH_FAILED.search(slurm.ask("squeue", "--noheader", "--format=%r")), 120)
    assert attempt(run, 1, 240).job["job"] == job and waiting.poll() is None


@pytest.mark.engines
@pytest.mark.usefixtures("root_with_slurm")
def test_a_slice_of_the_fault_campaign(tmp_path):
    faults, records = ["brief partition in sync", "long freeze"], []
    config, same = campaign.prepare(tmp_path, steps=50)
    campaign.one_run(config, same, "async", 0, iter(faults), records, keep=tmp_path / "failed")
    assert [record["fault"] for record in records] == faults and "steps_lost" in records[1]
