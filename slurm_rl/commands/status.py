"""Say where a run is, what it is waiting for, and after a failure why."""

import argparse
import json
import textwrap
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from slurm_rl.control import sweep
from slurm_rl.control.bundle import write_bundle
from slurm_rl.control.status import status
from slurm_rl.report.seeds import runs_in
from slurm_rl.rundir.run import RunDir


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("slurm-rl status", description=__doc__)
    parser.add_argument("run", help="the run directory, or a sweep's folder of them")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--bundle", type=Path, metavar="FILE", help="write what a support ticket needs, as one text")
    arguments = parser.parse_args(argv)
    if arguments.bundle:
        write_bundle(RunDir.open(arguments.run), arguments.bundle)
        print(
            f"Wrote {arguments.bundle}. Known credentials are hidden, but the logs may quote your data; read it first."
        )
        return
    runs = runs_in(arguments.run)
    if runs[0].path != Path(arguments.run).expanduser().resolve():
        every = list(map(status, runs))
        return print(json.dumps(every, indent=2) if arguments.json else sweep.describe(runs, every))
    found = status(runs[0])
    print(json.dumps(found, indent=2) if arguments.json else describe(found))


def describe(found: dict[str, Any]) -> str:
    remaining_s = found["remaining_s"]
    lines = {
        "run": found["run"],
        "state": found["state"],
        "job": found["job"],
        **{f"job {job}": states for job, states in found["queue"].items()},
        "attempt": found["attempt"],
        "branch of": found["origin"] and "{run}, at step {step}".format(**found["origin"]),
        "step": f"{found['step']} of {found['steps']}" if found["steps"] else None,
        "checkpoint": found["checkpoint"],
        **{
            key: _reward(found[key], found[f"{key}_failures"])
            for key in ("reward", "val_reward")
            if found[key] is not None
        },
        **{key: f"{found[key]:.4f}" for key in ("loss", "val_loss", "val_accuracy") if found[key] is not None},
        "waits for": found["after"],
        "to finish": f"{timedelta(seconds=round(remaining_s))} of running" if remaining_s else None,
        **found["programs"],
    }
    width = max(map(len, lines)) + 2
    table = "\n".join(f"{key:{width}}{value}" for key, value in lines.items() if value is not None)
    error = found["error"] and "{program}: {message}\nLog: {log}".format(**found["error"])
    return "\n\n".join(filter(None, [table, *map(textwrap.fill, found["findings"]), found["message"] or error]))


def _reward(mean: float, failures: int) -> str:
    return f"{mean:.3f}" + (f" (the reward failed on {failures:,.0f} replies)" if failures else "")
