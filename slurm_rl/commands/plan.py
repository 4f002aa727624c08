"""Estimate a config's memory, step time and cost; or say from a run's measured times which split would be faster."""

import json
import math
import os
import shlex
from collections.abc import Sequence
from typing import Any

from slurm_rl.config import load_config
from slurm_rl.config.arguments import config_arguments
from slurm_rl.errors import InputError
from slurm_rl.planner.cards import CARDS
from slurm_rl.planner.estimate import plan_config, plan_run
from slurm_rl.preflight.amounts import from_data
from slurm_rl.rundir.run import RunDir


def main(argv: Sequence[str]) -> None:
    parser = config_arguments("slurm-rl plan", __doc__)
    parser.add_argument("--gpus", type=int, metavar="N", help="propose a layout and a split for so many")
    parser.add_argument("--card", metavar="NAME", help=f"in place of the launcher's: {', '.join(CARDS)}")
    parser.add_argument("--gpu-memory", type=float, metavar="GIB", help="of one GPU, for any other card")
    parser.add_argument("--prompt", type=int, metavar="TOKENS", help="a prompt's mean length (default: 128)")
    parser.add_argument("--reply", type=int, metavar="TOKENS", help="a reply's (default: a quarter of the longest)")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_intermixed_args(argv)
    problems: list[str] = []
    if os.path.isdir(given.config):
        if any([given.overrides, given.launcher, given.gpus, given.prompt, given.reply]):
            raise InputError(f"{given.config}: a run is planned as it was; for changes, plan its config.yaml")
        result = plan_run(RunDir.open(given.config), given.card, given.gpu_memory)
    else:
        config = load_config(given.config, given.overrides, given.launcher)
        config, prompt, reply = from_data(config, given.prompt, given.reply)
        result, problems = plan_config(config, given.gpus, given.card, given.gpu_memory, prompt, reply)
    print(json.dumps(result | {"problems": problems}) if given.json else _text(result))
    if problems:
        raise InputError("\n".join(problems))


def _text(result: dict[str, Any]) -> str:
    def listed(key: str) -> str:
        return ", ".join(f"{name.removesuffix('_s')} {value:,.1f}" for name, value in result[key].items())

    lines = []
    if cards := result.get("cards"):
        gpus, lengths, total = result["gpus"], result["lengths"], sum(result["trainer_gib"].values())
        recompute = result["recompute_activations"]
        layers = f"{recompute} of a stage's layers" if type(recompute) is int else "all" if recompute else "nothing"
        lines += [
            f"Estimated  for {gpus} GPU{'s' * (gpus > 1)}, prompts of {lengths['prompt']} tokens "
            f"and replies of {lengths['reply']:.0f}",
            f"Trainer    {total:,.1f} of one {cards['trainer']}'s {result['card_gib']['trainer']:.0f} GiB: "
            + listed("trainer_gib"),
            f"           in micro-batches of {result['micro_batch_tokens']:,} tokens, recomputing {layers}",
            *[f"Generator  GiB on one {cards['generator']}: {listed('generator_gib')}"] * bool(result["generator_gib"]),
            f"Host       {sum(result['host_gib'].values()):,.1f} GiB on a trainer node: {listed('host_gib')}",
            f"Checkpoint {result['checkpoint_gb']:,.1f} GB",
        ]
    if "step_s" in result:
        lines += [f"Step       {result['step_s']:,.1f} s, limited by {result['bottleneck']}: {listed('phases')}"]
    if "gpu_hours" in result:
        count = f"{result['allocations']:,} allocation{'s' * (result['allocations'] > 1)}"
        hours, minutes = divmod(math.ceil(60 * result["wall_hours"]), 60)
        lines += [f"Wall time  {hours:,} h {minutes} min in {count}, without the queue"]
        lines += ["Cost       {gpu_hours:,.1f} GPU-hours, at {tokens_per_s_per_gpu:,.1f} tokens/s/GPU".format(**result)]
    if "overrides" in result:
        lines += [f"Proposed   {shlex.join(result['overrides'])}"]
    if "splits" in result:
        splits = [f"{one['step_s']:9,.1f} s with {shlex.join(one['overrides'])}" for one in result["splits"]]
        lines += ["On the same nodes, fastest first:", *splits] if splits else ["It has no nodes to divide otherwise."]
    return "\n".join(lines + [f"Note       {note}" for note in result.get("notes", [])])
