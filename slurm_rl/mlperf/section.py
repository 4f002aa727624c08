"""The `mlperf` section, and the settings that MLPerf's rules fix for the benchmark `qwen35_397b_grpo`."""

import json
import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from slurm_rl.config.hook_sections import HookSection
from slurm_rl.config.sandbox import REPAIR
from slurm_rl.config.section import Line

if TYPE_CHECKING:
    from slurm_rl.config.schema import Config

METRIC, TARGET = "val_pass@4", 0.69

_EVERY_DIVISION = {
    "model.max_seq_len": 65536,
    "validation.samples_per_prompt": 4,
    "validation.max_prompts": None,
    "validation.target": {"metric": METRIC, "at_least": TARGET},
}
_CLOSED: dict[str, dict[str, Any]] = {
    "data": {"shuffle": False, "system_prompt": None, "prompt_template": None, "skip_solved": 0, "skip_hopeless": 0},
    "model": {"chat_template": None},
    "data.chat_template_args": {"enable_thinking": False},
    "env": {"environment": REPAIR, "max_turns": 30, "episode_timeout_s": 1800},
    "sandbox": {"command_timeout_s": 60},
    "repair": {
        "system_prompt_sha256": "8aff26bf83a11605ca9bab0336804d56d202f1555b0a073d21db21e4e41b8b9a",
        "user_prompt_sha256": "0b0489b934d2c229c439b7af2f588fe404a6327be9da3c12d4c7c9efd3cf1c03",
        "test_timeout_s": 60,
        "validation_test_timeout_s": None,
    },
    "rollout": {
        "samples_per_prompt": 16,
        "temperature": 1.0,
        "max_new_tokens": None,
        "top_p": None,
        "top_k": None,
        "stop": [],
    },
    "validation": {"every": 1, "temperature": 0.1, "top_p": 0.95, "top_k": None, "max_new_tokens": None},
    "trainer": {
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "adam_eps": 1e-8,
        "weight_decay": 0,
        "warmup_steps": 0,
        "lr_schedule": "constant",
        "ppo_epochs": 1,
    },
    "trainer.router": {"frozen": True},
    "algorithm": {
        **{"baseline": "leave_one_out", "normalize_std": True, "std": "group", "loss": "clipped", "reduction": "token"},
        **{"force_on_policy": True, "kl_coef": 0, "entropy_coef": 0, "max_logprob_error": 2, "mask_truncated": True},
        **{"mismatch": "seq-mask-tis", "mismatch_low": 0.999, "mismatch_high": 1.002},
        **dict.fromkeys(["reward_scaling", "overlong_penalty", "dynamic_sampling", "advantage"]),
    },
}


class Mlperf(HookSection):
    """Makes the run one of [MLPerf's benchmark](mlperf.md)."""

    HOOK: ClassVar[str] = "slurm_rl.mlperf.hook:Benchmark"
    FIXED: ClassVar[tuple[str, ...]] = "trainer", "generator"  # the log states one setting for the whole run

    org: Line
    """The submitter, for the log. The section cannot change after the first checkpoint."""
    platform: Line
    """The system's name, for the log."""
    division: Literal["closed", "open"] = "closed"
    """In the `open` division, only the context length, the validation file and the target are checked."""
    status: Line = "onprem"
    """The system's availability, for the log."""
    cache_cleared: bool = False
    """The value of the event `cache_clear`. Dropping the page cache takes root, so it is left to your site's prolog. A
    fresh start within the same job logs false."""
    rehearsal: bool = False
    """Turns each breach of the rules into a warning. The log says so, and `score` fails it."""

    def problems(self, config: "Config") -> Iterator[tuple[str, str]]:
        for role in ("trainer", "generator"):
            if getattr(config, role).precision == "auto":
                yield f"{role}.precision", "MLPerf's log has to name it; set bf16, fp8 or fp32"
        if not (config.validation.target and config.validation.target.metric == METRIC):
            yield "validation.target", f"is what MLPerf times; set {{metric: {METRIC}, at_least: {TARGET}}}"
        texts = {"name": config.name} | {f"mlperf.{key}": getattr(self, key) for key in ("org", "platform", "status")}
        for key, text in texts.items():
            if word := re.search("global_batch_size|eval_accuracy|eval_error|submission_benchmark|:::MLLOG", text):
                yield key, f"MLPerf's checkers would misread a line with {word[0]}; leave that out"
        if not self.rehearsal:
            yield from ((key, f"{why}, or set mlperf.rehearsal: true") for key, why in breaches(config))


SECTION = Mlperf


def section_of(config: "Config") -> Mlperf:
    assert isinstance(config.hook, Mlperf)
    return config.hook


def derived(batch_size: int) -> dict[str, float]:
    return {
        "trainer.lr": 1e-6 * math.sqrt(batch_size / 256),
        "trainer.max_grad_norm": 0.125 * math.sqrt(256 / batch_size),
        "validation.first_step": math.ceil(2.5 + 3840 / batch_size),
    }


def breaches(config: "Config") -> Iterator[tuple[str, str]]:
    wanted: dict[str, Any] = dict(_EVERY_DIVISION)
    if section_of(config).division == "closed":
        wanted |= {f"{section}.{key}": value for section, keys in _CLOSED.items() for key, value in keys.items()}
        wanted |= derived(config.rollout.samples_per_step) | {"trainer.lora": None}
        if config.generator.draft:
            yield "generator.draft", "MLPerf forbids speculative decoding; remove it"
        for name in filter(re.compile("spec(ulative)?_|sc$").match, config.generator.vllm):
            yield f"generator.vllm.{name}", "MLPerf forbids speculative decoding; remove it"
    values = config.model_dump()
    for key, value in wanted.items():
        given: Any = values
        for part in key.split("."):
            given = (given or {}).get(part)
        if not (given == value or (isinstance(given, float) and value and math.isclose(given, value, rel_tol=1e-9))):
            shown = f"{value:.11g}" if isinstance(value, float) else json.dumps(value)
            yield key, f"MLPerf's {section_of(config).division} division demands {shown}; set that"
