"""One attempt at a run: start a step for each role, watch them, and end them together."""

import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from slurm_rl.config import Config
from slurm_rl.config.launcher import ROLES
from slurm_rl.config.placement import place
from slurm_rl.errors import InputError, RunError
from slurm_rl.rundir.attempt import Attempt, Outcome
from slurm_rl.rundir.run import RunDir
from slurm_rl.supervisor import owner, processes, slurm, steps

ECHO_S = 10  # how long an error that only reports a lost peer waits for that peer's own


def supervise(run: RunDir, on_tick: Callable[[], None] = lambda: None) -> Outcome:
    config, inputs = run.config(), run.inputs()
    job, nodes = (os.environ["SLURM_JOB_ID"], allocation(config)) if config.launcher.kind == "slurm" else (None, [])
    owner.check_unowned(run, job)
    addresses = slurm.addresses([node for component in nodes for node in component]) if nodes else {}
    caught = processes.catch(signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    attempt = run.new_attempt(owner.identify(job) | {"nodes": addresses})
    _log(run, f"attempt {attempt.path.name} starts from step {run.checkpoints.progress().step}")

    children: list[processes.Child] = []
    outcome = Outcome(False, "the supervisor failed")
    try:
        if any(config.launcher.resources(role).container for role in ROLES):
            steps.copy_code(attempt)
        for role in ROLES:
            command, name = steps.step_command(config, role, attempt, inputs, nodes), f"{role}-step"
            children.append(processes.Child(name, command, steps.step_environment(), run.log(name)))
        outcome = _watch(run, attempt, children, caught, on_tick)
    except OSError as error:
        outcome = Outcome(False, f"the supervisor failed: {error}")
    finally:
        try:
            attempt.end(outcome)
            _log(run, outcome.message)
            processes.wait(children, 15)  # the agents see the outcome and tidy up; srun would pass a signal on as KILL
        finally:
            processes.stop(children, grace_s=10)
    return outcome


def supervise_job(path: str) -> None:
    """The body of a batch script."""
    try:
        outcome = supervise(RunDir(Path(path)))
    except (InputError, RunError) as error:
        outcome = Outcome(False, str(error))
    print(outcome.message, file=sys.stderr)
    if not outcome.ok:
        sys.exit(1)  # so that Slurm records a failure


def allocation(config: Config) -> list[list[str]]:
    nodes, wanted = slurm.allocation(), [component.nodes for component in place(config).components]
    if (granted := [len(component) for component in nodes]) != wanted:
        raise InputError(
            f"the job's components have {granted} nodes, but placement: {config.placement} with trainer.nodes and "
            f"generator.nodes needs {wanted}; make the #SBATCH lines and the config agree"
        )
    return nodes


def _watch(
    run: RunDir,
    attempt: Attempt,
    children: list[processes.Child],
    caught: list[signal.Signals],
    on_tick: Callable[[], None],
) -> Outcome:
    deadline = None
    while not attempt.finished:
        on_tick()
        for child in children:
            if deadline is None and child.process.poll() is not None and not attempt.failures():
                attempt.fail(child.name, child.obituary())
        if failures := attempt.failures():
            deadline = deadline or time.monotonic() + ECHO_S
        if caught:  # Slurm signals the steps too, so their deaths explain nothing
            return Outcome(False, f"stopped by {caught[0].name}. {_what_is_kept(run)}")
        if deadline and (time.monotonic() > deadline or not failures[0].secondary):
            first = failures[0]
            return Outcome(
                False, f"{first.program}: {first.message}\nLog: {run.log(first.program)}\n{_what_is_kept(run)}"
            )
        time.sleep(0.5)
    on_tick()
    return Outcome(True, f"finished all {run.config().steps} steps; results are in {run.path}")


def _what_is_kept(run: RunDir) -> str:
    saved = run.checkpoints.steps()
    return f"Launch again to continue from step {saved[-1]}." if saved else "No checkpoint was saved yet."


def _log(run: RunDir, message: str) -> None:
    with run.log("supervisor").open("a") as file:
        print(time.strftime("%Y-%m-%d %H:%M:%S"), message, file=file)
