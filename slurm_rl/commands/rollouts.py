"""Print what the model wrote, with each reward's score. A run keeps `logging.rollouts` episodes of each step."""

import argparse
import json
import sys
from collections.abc import Sequence

from slurm_rl.control.output import optional_output
from slurm_rl.errors import InputError
from slurm_rl.report import rollouts
from slurm_rl.rundir.run import RunDir


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("slurm-rl rollouts", description=__doc__)
    parser.add_argument("run", help="the directory of a run or an evaluation")
    parser.add_argument("--step", type=int, nargs="+", metavar="N", help="by default all that are kept, newest first")
    parser.add_argument("--split", choices=["train", "validation"])
    parser.add_argument("--source", metavar="NAME", help="of data.sources")
    parser.add_argument("--min-reward", type=float, metavar="X")
    parser.add_argument("--max-reward", type=float, metavar="X")
    parser.add_argument("--text", help="that the prompt or the reply contains")
    parser.add_argument("--failed", action="store_true", help="only those whose reward failed")
    parser.add_argument("--limit", type=int, default=10, metavar="N", help="%(default)s by default; 0 shows all")
    parser.add_argument("--raw", action="store_true", help="with the chat template's tokens, as the model saw it")
    parser.add_argument("--json", action="store_true", help="one object a line")
    given = parser.parse_args(argv)
    kept = rollouts.steps_of(run := RunDir.open(given.run))
    if not kept and not (config := run.config()).generates:
        raise InputError(f"{run.path}: has no rollouts, since it trains on {config.data.kind} and samples no replies")
    if not kept or set(given.step or ()) - set(kept):
        has = f"those of steps {kept[0]} to {kept[-1]}" if kept else "none yet"
        raise InputError(f"{run.path}: has no such rollouts, but {has}; see logging.rollouts and logging.keep_rollouts")
    wanted = rollouts.Filter(given.split, given.source, given.min_reward, given.max_reward, given.text, given.failed)
    found = wanted.select(run, given.step or kept[::-1])
    shown = found[: given.limit] if given.limit > 0 else found
    with optional_output():
        for one in shown:
            print(json.dumps(one) if given.json else rollouts.as_text(one, raw=given.raw) + "\n")
        print(f"{len(shown)} of the {len(found)} that match.", file=sys.stderr)
