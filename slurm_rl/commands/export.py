"""Write a run's checkpoint as a Hugging Face model folder. It needs no GPU, and the memory of one output file."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from slurm_rl.control.export import export_elsewhere
from slurm_rl.rundir.run import RunDir


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("slurm-rl export", description=__doc__)
    parser.add_argument("run", help="the run directory")
    parser.add_argument("out", type=Path, help="a folder that is new or empty")
    parser.add_argument(
        "--step", metavar="N|best", help="the newest checkpoint by default; best goes by val_reward or val_loss"
    )
    parser.add_argument(
        "--precision", choices=["bf16", "fp32"], help="bf16, unless trainer.precision or the model's is fp32"
    )
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="the model that the run began with, if it moved")
    parser.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter alone, in PEFT's format")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)  # for the Python that it is passed on to
    arguments = parser.parse_args(argv)
    run, out = RunDir.open(arguments.run), arguments.out.expanduser().resolve()
    if not (arguments.here or all(map(importlib.util.find_spec, ["torch", "safetensors"]))):
        options = [f"--{name}={value}" for name in ("step", "precision") if (value := getattr(arguments, name))]
        print(export_elsewhere(run, out, arguments.model, options + ["--adapter"] * arguments.adapter))
        return
    from slurm_rl.weights.export import export_run

    step, precision = export_run(run, out, arguments.step, arguments.precision, arguments.model, arguments.adapter)
    print(f"Wrote {'the adapter of ' * arguments.adapter}step {step} to {out}, in {precision}.")
