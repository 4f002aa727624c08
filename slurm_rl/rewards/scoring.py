"""A reply's worth: the weighted sum of the reward functions of its task's source."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from slurm_rl.config import env as settings
from slurm_rl.data.tasks import Task
from slurm_rl.errors import RunError
from slurm_rl.rewards.code import Code
from slurm_rl.rewards.conventions import Call, Result
from slurm_rl.rewards.models import ModelReward
from slurm_rl.rewards.stored import first_code
from slurm_rl.rewards.workers import Interpreter, Workers
from slurm_rl.runtime.concurrency import together

log = logging.getLogger(__name__)

HOPELESS_GROUPS = 32


@dataclass(frozen=True)
class Score:
    reward: float = 0.0
    failure: str | None = None  # why the reply has no reward
    graded: bool = True  # False if a verifier gave up, which counts as 0
    figures: dict[str, float] = field(default_factory=dict)  # by the name of their metric
    main_score: float | None = None  # if there are several terms


class Env(Protocol):
    async def score(
        self, task: Task, replies: list[str], tokens: Sequence[Sequence[int]], step: int = 0
    ) -> list[Score]:
        """Scores one group's replies, which were begun by the weights of `step`."""

    async def start(self) -> None:
        """Gets ready, so that the first replies need not wait for that."""

    async def close(self) -> None: ...


class Rewards:
    def __init__(
        self,
        default: settings.Env,
        cpus: int,
        sources: Mapping[str, settings.Env] = {},
        code: Mapping[str, Code] = {},
        steps: int = 0,
        models: Mapping[str, ModelReward] = {},
    ) -> None:
        self._default, self._sources, self._steps, self._models = default, sources, steps, models
        self._workers = {
            section.model_dump_json(): {
                term.title: Workers(term, section, cpus, _code(term, code), Interpreter())
                for term in section.terms
                if term.name not in settings.MODEL_REWARDS
            }
            for section in (default, *sources.values())
        }
        self._itemise = len(self._workers) > 1 or bool(default.rewards)  # or the only term is the reward itself
        self._reported: set[tuple[str, bool]] = set()
        self._failed_groups, self._working = Counter[str](), set[str]()

    async def score(
        self, task: Task, replies: list[str], tokens: Sequence[Sequence[int]], step: int = 0
    ) -> list[Score]:
        section = self._sources.get(task.source, self._default)
        call = Call(
            task.prompt, task.answer, task.source, task.columns, replies, tokens, step, self._steps, task.images
        )
        verified = replace(call, answer=task.reference or task.answer)
        workers = self._workers[section.model_dump_json()]
        if not section.terms:
            return [Score()] * len(replies)

        async def of(term: settings.Reward) -> list[Result]:
            if term.name in settings.MODEL_REWARDS:
                return await together(self._models[term.name].score(term, task, reply) for reply in replies)
            return await workers[term.title].score(verified if term.name in settings.VERIFIERS else call)

        results = await together(map(of, section.terms))
        for term, of_term in zip(section.terms, results, strict=True):
            for result in filter(lambda one: one.error, of_term):
                self._report_once(term, result)
        scores = [weighted_sum(section.terms, one, itemise=self._itemise) for one in zip(*results, strict=True)]
        self._check_hope(task.source, scores)
        return scores

    async def start(self) -> None:
        await together(workers.start_all() for of_section in self._workers.values() for workers in of_section.values())

    async def close(self) -> None:
        await together(workers.close() for of_section in self._workers.values() for workers in of_section.values())

    def _report_once(self, term: settings.Reward, result: Result) -> None:
        if (term.name, result.timed_out) not in self._reported:
            self._reported.add((term.name, result.timed_out))
            log.warning("the reward %s failed; further failures are only counted: %s", term.name, result.error)

    def _check_hope(self, source: str, scores: list[Score]) -> None:
        """Raises if a source's reward keeps failing.

        The other sources would hide one that never scores, and a whole batch of time-outs takes long.
        """
        if not all(score.failure for score in scores):
            self._working.add(source)
        elif source not in self._working:
            self._failed_groups[source] += 1
            if self._failed_groups[source] >= HOPELESS_GROUPS:
                where = f"the first {HOPELESS_GROUPS} groups" + (f" from {source}" if source else "")
                raise RunError(f"every reward failed in {where}: {scores[0].failure}")


def weighted_sum(terms: list[settings.Reward], results: Sequence[Result], *, itemise: bool = True) -> Score:
    """A reply's reward, from what each function said of it."""
    parts, failure, graded, figures, ranked = [], None, True, {}, []
    for term, result in zip(terms, results, strict=True):
        value = result.value
        if result.error:
            if term.name in settings.VERIFIERS:  # it is the reply that is at fault, and must not get away with it
                value, graded = 0.0, False
            else:
                figures[f"reward_failures/{term.title}"] = 1.0
                if term.weight:  # the sum of the others would be a reward of another kind
                    failure = failure or f"{term.name}: {result.error}"
            if result.timed_out:
                figures[f"reward_timeouts/{term.title}"] = 1.0
        if value is not None:
            figures |= {f"rewards/{term.title}": value} if itemise else {}
            figures |= {f"rewards/{term.title}/{name}": extra for name, extra in result.extras.items()}
            parts += [term.weight * value] if term.weight else []
            ranked.append(((term.name in settings.VERIFIERS, term.weight), (term.weight or 1) * value))
    if not (failure or parts):
        failure = f"{', '.join(term.name for term in terms if term.weight)}: returned None, so no reward applies"
    if not (failure or math.isfinite(sum(parts))):
        failure = "the weighted sum of the rewards is not finite"
    main_score = max(ranked, key=lambda one: one[0])[1] if ranked[1:] else None  # the first of equals
    return Score(0.0 if failure else sum(parts), failure, graded, figures, main_score)


def _code(term: settings.Reward, kept: Mapping[str, Code]) -> Code | None:
    return None if term.name in settings.VERIFIERS else kept.get(term.name) or first_code(term.name)
