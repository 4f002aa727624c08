"""Before the queue: loads and tries the user's reward functions, and keeps their source for the job."""

import asyncio
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from slurm_rl.agents.check import run_trial, try_environment
from slurm_rl.agents.parsers import check_parsers
from slurm_rl.config import Config
from slurm_rl.config.data import Source
from slurm_rl.config.env import VERIFIERS, Env, Reward
from slurm_rl.config.placement import place
from slurm_rl.data.index import Part
from slurm_rl.errors import InputError, RunError
from slurm_rl.preflight.trial import prefilled, remarks, trial_replies
from slurm_rl.rewards.code import Code
from slurm_rl.rewards.conventions import Call, Result
from slurm_rl.rewards.stored import first_code, kept_code
from slurm_rl.rewards.workers import Interpreter, Workers
from slurm_rl.rundir.run import RunDir

SAMPLED_ROWS, TRIAL_ROWS = 128, 8
_REMEDY = "If it works only inside the job, set env.check: false"


def check_env(config: Config, parts: Sequence[Part] = (), model: Path | None = None) -> dict[str, Code]:
    """Tries the user's functions, and returns the code of each.

    A reward is tried on each part that it will score, since their columns may differ.
    """
    resources = config.launcher.resources(place(config).coordinator)
    python = sys.executable if resources.container else os.path.expanduser(resources.python or sys.executable)
    interpreter = Interpreter(python, {"CUDA_VISIBLE_DEVICES": ""} | resources.env)  # as in the job
    sources, found = config.data.named(), dict[str, Code]()
    inherited = [Env(name=name) for name in (*VERIFIERS, "none")]  # what the base configs say
    if all(source.env for source in sources.values()) and config.env not in inherited:
        raise InputError("env: has no effect, since every source has an env of its own; remove it")
    parts = [part for part in parts if part.kind == "prompts"]
    for name, source in sources.items():
        section = source.env or config.env
        if kind := section.environment:
            check_parsers(config, section)
            found[kind] = found.get(kind) or first_code(kind, "environment")
            own = [part for part in parts if part.source == name]
            try:
                if section.check:
                    found[kind] = try_environment(config, name, own, model, found[kind], interpreter)
            except InputError as error:
                raise InputError(f"the environment {kind}: {error}\n{_REMEDY}") from None
        for term in (term for term in section.terms if term.is_code):
            found[term.name] = code = found.get(term.name) or first_code(term.name)
            if section.check:
                trials = _trials((part for part in parts if part.source == name), source, config.steps)
                example = next((calls[0] for calls in trials.values()), None)
                workers = Workers(term, section, 4, code, interpreter, example)
                alone = [one for one in section.terms if one.weight] == [term]
                strict = bool(term.weight) and not _has_trained_with(config, term.name, code)
                found[term.name] = asyncio.run(
                    _try(term, workers, trials, source.prefill or "", alone=alone, strict=strict)
                )
    for key, name in () if config.evaluation else config.algorithm.own_functions.items():
        found[name] = _try_algorithm(config, key, name, interpreter)
    in_coordinator = [(source.env or config.env).environment for source in sources.values()]
    _check_apart(found[name] for name in (*in_coordinator, config.algorithm.advantage) if name in found)
    return found


def _try_algorithm(config: Config, key: str, name: str, interpreter: Interpreter) -> Code:
    code, sections = first_code(name, key), (config.env, *config.data.envs().values())
    labels = [f"rewards/{term.title}" for section in sections for term in section.rewards]
    if not config.env.check:
        return code
    try:
        return run_trial(
            "slurm_rl.algorithms.trial", (key, config.algorithm, labels, config.data.kind, code), interpreter
        )
    except InputError as error:
        remedy = f"\n{_REMEDY}" * ("ModuleNotFoundError" in str(error))
        raise InputError(f"algorithm.{key} = {name}: {error}{remedy}") from None


def _check_apart(environments: Iterable[Code]) -> None:
    """Refuses two modules of one name, since they would all be loaded in the coordinator."""
    paths: dict[str, str] = {}
    for code in environments:
        for name, (path, _) in code["modules"].items():
            if paths.setdefault(name, path) != path:
                both = " and ".join(sorted([path, paths[name]]))
                raise InputError(f"environments use both {both} as the module {name}; rename one")


def _trials(parts: Iterable[Part], source: Source, steps: int) -> dict[str, list[Call]]:
    """Trial calls by the rows that they stand for.

    A verl function branches on `data_source`, so each value is tried.
    """
    trials = defaultdict[str, list[Call]](list)
    for part in parts:
        for task in part.sample(source, SAMPLED_ROWS):
            replies, origin = trial_replies(task.reference or task.answer_text or "1"), task.columns.get("data_source")
            replies = [prefilled(source.prefill or "", reply) for reply in replies]
            tokens = [[0] * (1 + number) for number in range(len(replies))]
            call = Call(task.prompt, task.answer, task.source, task.columns, replies, tokens, 0, steps, task.images)
            rows = f"the {part.use} rows of the source {part.source}"
            trials[rows if origin is None else f"{rows} with the data_source {origin}"].append(call)
    return {rows: calls[:: math.ceil(len(calls) / TRIAL_ROWS)] for rows, calls in trials.items()}


def _has_trained_with(config: Config, name: str, code: Code) -> bool:
    """Whether the run has a checkpoint that was made with this function. Its real replies say more than a trial."""
    run = RunDir(Path(config.run_dir))
    kept = kept_code(run).get(name) if run.started and run.checkpoints.steps() else None
    return kept is not None and all(kept["modules"].get(key) == list(one) for key, one in code["modules"].items())


async def _try(
    term: Reward, workers: Workers, trials: Mapping[str, list[Call]], prefill: str, *, alone: bool, strict: bool
) -> Code:
    """Refuses a function that fails on every trial reply or, if `strict`, on one of them for every row.

    If it is the only reward that counts, a function that does not apply leaves the reply without any.
    """

    def failed(results: Sequence[Result]) -> bool:
        return all(one.error or (alone and one.value is None) for one in results)

    try:
        facts = await workers.start()
        said: dict[str, str] = {}
        for rows, calls in trials.items():
            results: list[list[Result]] = []
            for call in calls:
                results.append(await workers.score(call))
                failing = {number: some[0] for number, some in enumerate(zip(*results, strict=True)) if failed(some)}
                if not failing or sum(one.timed_out for some in results for one in some) > 2:
                    break
            number, first = max(failing.items(), default=(0, Result()), key=lambda pair: pair[0])
            why = first.error or "returned None"
            if len(failing) == len(call.replies):
                tried = f"all {len(results) * len(call.replies)} trial replies to {rows}"
                raise RunError(f"the reward {term.name} failed on {tried}: {why}")
            if failing and strict:
                raise RunError(
                    f"the reward {term.name} failed on the trial reply {calls[0].replies[number]!r:.200} to {rows}: "
                    f"{why}\nSuch replies would be left out of training, and so never be discouraged; return 0 for them"
                )
            said = await remarks(term, workers, call, results[-1], rows, prefill, alone=alone) | said
        for kind in sorted(said):
            print(said[kind], file=sys.stderr)
        return facts["code"] | ({"example": facts["example"]} if facts["example"] else {})
    except RunError as error:
        raise InputError(f"{error}\n{_REMEDY}") from None
    finally:
        await workers.close()
