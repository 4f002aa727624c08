"""Where a run is, from its directory and from Slurm."""

import shutil
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from slurm_rl import slurm
from slurm_rl.report.findings import findings
from slurm_rl.rundir.attempt import Attempt
from slurm_rl.rundir.metrics import score
from slurm_rl.rundir.run import RunDir
from slurm_rl.slurm import owner

STALE_S = 30  # the coordinator speaks every second


def status(run: RunDir) -> dict[str, Any]:
    config, attempt = run.config(), next(iter(run.attempts_since_launch()[-1:]), None)
    outcome, saved = attempt and attempt.outcome, run.checkpoints.steps()
    own, others = _jobs(run) if config.launcher.kind == "slurm" and shutil.which("squeue") else ({}, {})
    if attempt and not outcome and _is_running(attempt, own):
        state = "running"
    elif own and not (outcome and not outcome.continues):
        state = "queued"
    elif outcome and (outcome.ok or outcome.cause == "stopped"):
        state = "stopped" if outcome.cause else "finished"
    elif run.asked("stop"):
        state, outcome = "stopped", None
    else:
        state = "failed" if attempt else "not running"

    every_row = run.metrics.read()
    rows = [row for row in every_row if row["step"]]
    validated = next((row for row in reversed(every_row) if score(row) is not None), {})
    step = int(rows[-1]["step"]) if rows else 0
    paces = [sum(row.get(key, 0) for key in ("step_s", "validate_s", "checkpoint_s")) for row in rows[-20:]]
    running = attempt if state == "running" else None
    failures = attempt.failures() if attempt and state != "finished" else []
    return {
        "run": str(run.path),
        "state": state,
        "job": attempt.job["job"] if attempt and state != "queued" else next(iter(own), run.submitted_job()),
        "queue": own | others,
        "attempt": int(attempt.path.name) if attempt else None,
        "step": step,
        "steps": (steps := run.last_step(config)),
        "checkpoint": saved[-1] if saved else None,
        "reward": rows[-1].get("reward") if rows else None,
        "reward_failures": rows[-1].get("reward_failures", 0) if rows else 0,
        "val_reward": validated.get("val_reward"),
        "val_reward_failures": validated.get("val_reward_failures", 0),
        "loss": rows[-1].get("loss") if rows and "reward" not in rows[-1] else None,
        "val_loss": validated.get("val_loss"),
        "val_accuracy": validated.get("val_accuracy"),
        "after": after if (after := run.inputs().after) and not RunDir(Path(after)).has_finished else None,
        "remaining_s": fmean(paces) * max(steps - step, 0) if paces else None,
        "findings": [*_of_the_queue(own), *findings(every_row)],
        "origin": run.origin,
        "programs": _programs(running) if running else {},
        "message": outcome.message if outcome else None,
        "error": next(
            ({"program": one.program, "message": one.message, "log": str(run.log(one.program))} for one in failures),
            None,
        ),
    }


def _jobs(run: RunDir) -> tuple[dict[str, str], dict[str, str]]:
    """The live jobs that train, and those that add replicas, each with its state and what it waits for."""
    own = owner.jobs(run)
    live = [job for job in sorted(own | slurm.jobs_from(run.slurm_folder).keys(), key=int) if slurm.is_live(job)]
    shown = {}
    for job in live:
        lines = slurm.ask("squeue", "--noheader", "--states=all", f"--jobs={job}", "--sort=i", "--format=%T (%r)")
        shown[job] = ", ".join(dict.fromkeys(lines.replace(" (None)", "").splitlines()))
    return {job: shown[job] for job in live if job in own}, {job: shown[job] for job in live if job not in own}


def _of_the_queue(jobs: dict[str, str]) -> list[str]:
    held = [job for job, states in jobs.items() if slurm.LAUNCH_FAILED.search(states)]
    return [
        f"A node failed to start job {job}, so Slurm holds it. `scontrol release {job}` lets it go on." for job in held
    ]


def _is_running(attempt: Attempt, jobs: dict[str, str]) -> bool:
    if job := attempt.job["job"]:
        return jobs.get(job, "").startswith("RUNNING") or not shutil.which("squeue")
    return not owner.is_here(attempt.job) or owner.process_lives(attempt.job)


def _programs(attempt: Attempt) -> dict[str, str]:
    last = attempt.status
    if (silent_s := time.time() - last.get("time", time.time())) > STALE_S:
        return last["programs"] | {"coordinator": f"silent for {silent_s:.0f} s; the other lines are that old"}
    return last["programs"] or {"coordinator": "starting"}
