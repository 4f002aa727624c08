"""A config's memory, step time and cost; and from a run's measured times, which split would be faster."""

import json
from dataclasses import asdict
from typing import Any

from slurm_rl.config import Config
from slurm_rl.config.launcher import ROLES
from slurm_rl.config.placement import place
from slurm_rl.errors import InputError, Problems
from slurm_rl.models.layout import check_layout
from slurm_rl.planner import host, memory
from slurm_rl.planner.cards import cards_in, named_cards
from slurm_rl.planner.duration import duration
from slurm_rl.planner.measured import compare_splits
from slurm_rl.planner.search import propose
from slurm_rl.planner.setting import Setting
from slurm_rl.planner.timing import Phases
from slurm_rl.rundir.run import RunDir


def plan_run(run: RunDir, card: str | None, gib: float | None) -> dict[str, Any]:
    """The run's measured times, and those that other splits of its nodes would have."""
    config, measured, others = compare_splits(run, card, gib)
    listed = [{"overrides": _overrides(other)[:3], "step_s": step_s} for other, step_s in others[:5]]
    return _times(config, measured) | {"splits": listed}


def plan_config(
    config: Config, gpus: int | None, card: str | None, gib: float | None, prompt: int | None, reply: int | None
) -> tuple[dict[str, Any], list[str]]:
    """The `estimate` for this config or, with `gpus`, for the layout that is proposed for so many."""
    setting = Setting.of(config, card, prompt, reply, gib)
    proposed = config if gpus is None else propose(config, setting, gpus)
    check_layout(proposed, setting.sizes.spec)
    result, problems = estimate(proposed, setting)
    result["notes"] += _assumptions(config, setting, card, gib)
    if config.offline and reply is None:
        result["notes"] += ["The rows' lengths are a guess, and the times depend on them. Give --prompt and --reply."]
    result |= {} if gpus is None else {"overrides": _overrides(proposed)}
    return result, problems


def estimate(config: Config, setting: Setting) -> tuple[dict[str, Any], list[str]]:
    """The figures, and what stands in the run's way. What does not fit has no times, nor has an unknown card."""
    gpus, lengths, sizes, problems = place(config).gpus, setting.lengths, setting.sizes, Problems()
    problems.found += map(InputError, setting.shortfalls(config))
    problems.attempt(_check_fp8, config, setting)
    fitted = setting.fitted(config)
    result = {
        "cards": {"trainer": setting.trains.name, "generator": setting.generates.name},
        "card_gib": {"trainer": setting.trains.gib, "generator": setting.generates.gib},
        "gpus": gpus,
        "lengths": asdict(lengths),
        "trainer_gib": memory.trainer_memory(fitted, sizes) | {"overhead": memory.OVERHEAD},
        "micro_batch_tokens": fitted.micro_batch_tokens,
        "recompute_activations": fitted.trainer.recompute_activations,
        "generator_gib": memory.generator_memory(config, sizes, setting.generates) if config.generates else {},
        "host_gib": host.host_memory(config, sizes),
        "checkpoint_gb": host.checkpoint_bytes(config, sizes.spec) / 1e9,
        "notes": problems.attempt(host.check_host_memory, config, sizes) or [],
    }
    if not problems.found and setting.trains.known and setting.generates.known:
        times = _times(config, setting.phases(config))
        tokens = config.episodes_per_step * config.sequences_together * (lengths.prompt + lengths.reply)
        result |= times | {"tokens_per_s_per_gpu": tokens / times["step_s"] / gpus}
        if not config.trainer.epochs and (whole := problems.attempt(duration, config, sizes, times["step_s"])):
            result |= asdict(whole) | {"gpu_hours": whole.wall_hours * gpus}
    return result, list(map(str, problems.found))


def _check_fp8(config: Config, setting: Setting) -> None:
    card, trainer = setting.trains, config.trainer
    if trainer.precision == "fp8" and card.known and not (card.fp8 if trainer.transformer_engine else card.hopper):
        remedy = ", or set trainer.transformer_engine: true" * card.fp8
        raise InputError(f"trainer.precision = fp8: does not run on the {card.name}; use bf16{remedy}")


def _assumptions(config: Config, setting: Setting, name: str | None, gib: float | None) -> list[str]:
    """What the reader has to know about the choice of cards."""
    notes = [f"The time that {', '.join(config.hosted)} will take is not included."] if config.hosted else []
    if config.generator.draft:
        notes += ["This is the plan without generator.draft, whose gain in time and use of memory are not estimated."]
    if config.trainer.epochs:
        notes += ["The data are on the hub, so trainer.epochs makes an unknown number of steps. For a cost, set steps."]
    for role, card in zip(ROLES[: 1 + config.generates], (setting.trains, setting.generates), strict=False):
        possible = list(dict.fromkeys(one.name for one in (cards_in(name) if name else named_cards(config, role))))
        if not card.known:
            notes += [f"The speed of this {card.name} is not known. For times, add --card with a card that is like it."]
        elif not possible:
            notes += [f"The launcher names no card, so this is for the {card.name}. Set launcher.gpu_type, or --card."]
        elif len(possible) > 1 and not gib:
            notes += [f"The card may be {' or '.join(possible)}, and this is for the smallest. --card chooses another."]
    return list(dict.fromkeys(notes))


def _times(config: Config, phases: Phases) -> dict[str, Any]:
    seconds = {key: value for key, value in asdict(phases).items() if key != "crowded_s"}
    return {"phases": seconds, "step_s": phases.step_s(config), "bottleneck": phases.bottleneck(config)}


def _overrides(config: Config) -> list[str]:
    trainer, generator = config.trainer, config.generator
    values: dict[str, Any] = {"placement": config.placement}
    values |= {"trainer.nodes": trainer.nodes, "generator.nodes": generator.nodes}
    values |= {f"{role}.gpus_per_node": None for role in ROLES}
    values |= {"trainer.parallel": trainer.parallel.model_dump(), "generator.parallel": generator.parallel.model_dump()}
    if trainer.recompute_activations is not None:
        values |= {"trainer.recompute_activations": trainer.recompute_activations}
    return [f"{key}={json.dumps(value).replace('"', '')}" for key, value in values.items()]
