"""Which split of its nodes would have made a run faster: the estimates, scaled to what it measured."""

import os
from dataclasses import replace
from statistics import median

from slurm_rl.config import Config, rules
from slurm_rl.config.placement import place
from slurm_rl.errors import InputError
from slurm_rl.planner.search import changed, splits
from slurm_rl.planner.setting import Setting
from slurm_rl.planner.timing import Phases
from slurm_rl.rundir.run import RunDir

_PHASES = "generate_s", "logprob_s", "train_s", "sync_s"
_NEEDED = *_PHASES, "response_length", "tokens"


def compare_splits(
    run: RunDir, card: str | None, gib: float | None
) -> tuple[Config, Phases, list[tuple[Config, float]]]:
    """Its config, its median step, and the step's time under each split, fastest first. Parallel sizes stay."""
    config = run.config()
    needed = ("logprob_s", "train_s") if config.offline else _NEEDED
    rows = [row for row in run.metrics.read() if all(key in row for key in needed)]
    if not rows or config.rollout.replay:
        done = "trained" if config.offline else "generated and trained"
        raise InputError(f"{run.path}: it has {done} no step; plan its config.yaml")
    seen = {key: median(row[key] for row in rows[1:] or rows) for key in needed}  # the first step warms up
    if config.offline:
        return config, Phases(0, 0, seen["logprob_s"], seen["train_s"], 0), []
    seen["generate_s"] -= median(row.get("overlapped_s", 0) for row in rows[1:] or rows)  # the trainer's real wait
    config = changed(config, "model", name=run.inputs().model) if os.path.isdir(run.inputs().model) else config
    prompt = max(int(seen["tokens"] / config.rollout.samples_per_step - seen["response_length"]), 1)
    reply = min(max(seen["response_length"], 1), config.max_reply_length, config.model.max_seq_len - prompt)
    setting = Setting.of(config, card, prompt, reply, gib)
    own = setting.phases(config)

    def scaled(phases: Phases, generation: float) -> Phases:
        return replace(
            phases,
            generate_s=generation * phases.generate_s,
            crowded_s=generation * phases.crowded_s,
            logprob_s=seen["logprob_s"] * phases.train_s / own.train_s,
            train_s=seen["train_s"] * phases.train_s / own.train_s,
            sync_s=max(seen["sync_s"] + phases.sync_s - own.sync_s, 0),
        )

    # An async run records only its wait. This finds the slowest generation that would not have lengthened its steps.
    step_s, low, high = sum(seen[key] for key in _PHASES) * (1 + 1e-9), 0.0, 1e7
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (middle, high) if scaled(own, middle).step_s(config) <= step_s else (low, middle)

    placement = place(config)
    others = [
        (other, scaled(setting.phases(other), low).step_s(other))
        for other in (
            splits(config, placement.gpu_nodes - placement.hosted_nodes) if config.launcher.kind == "slurm" else []
        )
        if not any(rules.problems(other)) and place(other).gpus == placement.gpus and not setting.shortfalls(other)
    ]
    return config, scaled(own, low), sorted(others, key=lambda one: one[1])
