"""Runs a config's rewards on replies of the user's, in this process, and shows what each function gave."""

import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from slurm_rl.config import Config
from slurm_rl.config.data import MAIN
from slurm_rl.config.env import MODEL_REWARDS, VERIFIERS, Env
from slurm_rl.data.fetch import is_hub_name
from slurm_rl.data.tasks import Task
from slurm_rl.data.tokenizer import LightTokenizer
from slurm_rl.errors import InputError
from slurm_rl.preflight.sources import check_names, read_sources
from slurm_rl.preflight.trial import prefilled, trial_replies
from slurm_rl.rewards.conventions import Call
from slurm_rl.rewards.grade import read_replies
from slurm_rl.rewards.in_process import InProcess
from slurm_rl.rewards.scoring import weighted_sum


def grade_with(config: Config, file: str | None, replies: list[str], source: str | None, rows: int) -> None:
    """Grades the rows of `file`, or else `replies` to the first rows of the config's own data."""
    sources = config.data.named()
    name = source or (MAIN if MAIN in sources else next(iter(sources)))
    if name not in sources:
        raise InputError(f"--source {name}: the config has {', '.join(sources)}; name one of those")
    if (env := sources[name].env or config.env).environment:
        raise InputError(f"{env.environment} gives the reward itself, within an episode; `slurm-rl check` tries it")
    if served := [term.title for term in env.terms if term.name in MODEL_REWARDS]:
        print(f"Left out, since only a job serves their models: {', '.join(served)}.", file=sys.stderr)
        env = env.model_copy(update={"name": None, "rewards": [one for one in env.terms if one.title not in served]})
    if not (env.terms and config.generates):
        raise InputError("the config has no reward that runs on this machine; `slurm-rl eval` tries a judge or a model")
    functions, tokenizer = [InProcess(term) for term in env.terms], _tokenizer(config)
    groups = _of_file(file, env, config, name) if file else _of_data(config, name, replies, rows)
    for task, texts in groups:
        tokens = [tokenizer.encode(text, add_special_tokens=False) if tokenizer else [] for text in texts]
        call = Call(task.prompt, task.answer, name, task.columns, texts, tokens, 0, config.steps, task.images)
        results = [
            function.score(replace(call, answer=task.reference or task.answer) if term.name in VERIFIERS else call)
            for term, function in zip(env.terms, functions, strict=True)
        ]
        for text, own in zip(texts, zip(*results, strict=True), strict=True):
            for term, result in zip(env.terms, own, strict=True):
                if result.error:
                    print(f"{term.name} failed on {text!r:.80}: {result.error}", file=sys.stderr)
            score = weighted_sum(env.terms, own)
            shown = {} if file else {"prompt": task.text[-80:], "answer": task.answer_text, "response": text}
            terms = {
                key.removeprefix("rewards/"): one for key, one in score.figures.items() if key.startswith("rewards/")
            }
            print(json.dumps(shown | {"reward": None if score.failure else score.reward, "terms": terms}), flush=True)


def _tokenizer(config: Config) -> LightTokenizer | None:
    """The model's tokenizer, for TRL's `completion_ids`, if it is on this machine. Those are otherwise empty."""
    name = config.model.name
    file = try_to_load_from_cache(name, "tokenizer.json") if is_hub_name(name) else f"{name}/tokenizer.json"
    return LightTokenizer(Path(file).parent) if isinstance(file, str) and Path(file).is_file() else None


def _of_file(path: str, env: Env, config: Config, source: str) -> Iterator[tuple[Task, list[str]]]:
    """Neighbouring rows that differ only in their response are one group, as a TRL function gets it."""
    pairs = read_replies(path, config.data.named()[source], is_verifier=all(one.name in VERIFIERS for one in env.terms))
    for _, group in itertools.groupby(pairs, lambda pair: pair[0].columns | {"response": None, "reply": None}):
        tasks, texts = zip(*group, strict=True)
        yield tasks[0], list(texts)


def _of_data(config: Config, source: str, replies: list[str], rows: int) -> Iterator[tuple[Task, list[str]]]:
    check_names(config.data)
    part = next(part for part in read_sources(config, None) if part.source == source and part.kind == "prompts")
    for task in itertools.islice(part.tasks(settings := config.data.named()[source]), rows):
        texts = replies or trial_replies(task.reference or task.answer_text or "1")
        yield task, [prefilled(settings.prefill or "", text) for text in texts]
