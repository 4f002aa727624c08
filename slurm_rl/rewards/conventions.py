"""Calls a reward function as its parameters ask: in our way, in verl's or in TRL's. Runs in a worker process."""

import inspect
import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from slurm_rl.data.image_files import decoded

_REPLY = ("reply", "response", "completion")
_TRL_HOOKS = ("trainer_state", "log_metric", "log_extra")
_GROUND_TRUTH = ("ground_truth", "ground_truths")
_SHORT = reprlib.Repr(maxlevel=4, maxstring=80, maxother=80)


@dataclass(frozen=True)
class Call:
    """What one call of a reward function is about: replies to one task."""

    prompt: Any
    answer: Any
    source: str
    columns: dict[str, Any]
    replies: list[str]
    tokens: Sequence[Sequence[int]]
    step: int
    steps: int
    images: Sequence[str] = ()  # as data URLs


@dataclass(frozen=True)
class Result:
    """One function's word on one reply. With neither value nor error, the function does not apply to it."""

    value: float | None = None
    error: str | None = None
    timed_out: bool = False
    extras: dict[str, float] = field(default_factory=dict)


class Function:
    def __init__(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self._function, self._kwargs = function, kwargs
        parameters = inspect.signature(function).parameters.values()
        self._open = any(one.kind == one.VAR_KEYWORD for one in parameters)
        self._named = {one.name: one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        styles = {"completions": "trl", "solution_str": "verl", "solution_strs": "verl_batch"}
        styles |= dict.fromkeys(_REPLY, "plain")
        self._style = next((styles[name] for name in styles if name in self._named), "")
        if not self._style and self._open and self._named.keys() <= {"prompts", "completion_ids"}:
            self._style = "trl"
        if not self._style:
            raise TypeError("no parameter takes the reply; name one reply, completions (TRL) or solution_str (verl)")
        if unknown := [name for name in kwargs if name not in self._named and not self._open]:
            raise TypeError(f"kwargs has {unknown[0]}, which is not a parameter of the function")
        self.takes_group = self._style in ("trl", "verl_batch")

    def __call__(self, call: Call, logged: dict[str, float]) -> Any:
        """What the function returns, which may have to be awaited. TRL's `log_metric` writes into `logged`."""
        offered = self._offer(call, logged) | self._kwargs
        if missing := [name for name, one in self._named.items() if one.default is one.empty and name not in offered]:
            problem = f"the parameter {missing[0]} is no column of the row, which offers: {', '.join(offered)}"
            is_reference = missing[0] in ("answer", *_GROUND_TRUTH) and call.answer == ""
            raise TypeError(problem + "; name the answer's column in data.answer_key" * is_reference)
        return self._function(**self._taken(offered))

    def describe(self, call: Call) -> str:
        """The arguments of this call, shortened, and without the config's `kwargs`, which may hold a token."""
        taken = self._taken(self._offer(call, {})).items()
        shown = (f"{name}={_SHORT.repr(value)}" for name, value in taken if name not in (*self._kwargs, *_TRL_HOOKS))
        return ", ".join(shown)

    def results(self, returned: Any, count: int, logged: dict[str, float]) -> list[Result]:
        if not self.takes_group:
            return [self._result(returned, logged)]
        if isinstance(returned, str | dict) or not hasattr(returned, "__len__") or len(returned) != count:
            raise TypeError(f"returned {returned!r:.200} for {count} completions; return a list with a reward for each")
        return [self._result(one, logged) for one in returned]

    def _taken(self, offered: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self._open or name in self._named}

    def _offer(self, call: Call, logged: dict[str, float]) -> dict[str, Any]:
        row, count = call.columns, len(call.replies)
        if call.images and self._style in ("trl", "plain") and (self._open or self._named.keys() & {"images", "image"}):
            pictures = list(map(decoded, call.images))  # as TRL gives them
            row = row | {"images": pictures, "image": pictures[0]}
        elif "images" in self._named:  # a row without any, among rows that have some
            row = {"images": []} | row
        # An empty answer would be compared with every reply. A column of an alias's name comes first.
        reference = {} if call.answer == "" else {"answer": call.answer}
        aliases = {name: call.answer for name in _GROUND_TRUTH if reference and name in self._named}
        if self._style == "trl":
            chat, columns = not isinstance(call.prompt, str), aliases | reference | row
            return {name: [value] * count for name, value in columns.items() if name != "prompt"} | {
                "prompts": [call.prompt] * count,
                "completions": [[{"role": "assistant", "content": one}] if chat else one for one in call.replies],
                "completion_ids": list(map(list, call.tokens)),
                "trainer_state": SimpleNamespace(global_step=call.step, max_steps=call.steps),
                "log_metric": lambda name, value: logged.update(_numbers({name: value})),
                "log_extra": lambda column, values: None,
            }
        if self._style == "plain":
            names = [name for name in _REPLY if name in self._named][:1]
            return aliases | row | reference | {"prompt": call.prompt} | dict.fromkeys(names, call.replies[0])
        verl = {"data_source": row.get("data_source", call.source), "extra_info": row.get("extra_info") or {}}
        if isinstance(model := row.get("reward_model"), dict):
            verl["ground_truth"] = model.get("ground_truth")
        elif reference or "ground_truth" in row:  # None in its place would make every reply wrong
            verl["ground_truth"] = call.answer if reference else row["ground_truth"]
        if self._style == "verl":
            return verl | {"solution_str": call.replies[0]}
        return {f"{name}s": [value] * count for name, value in verl.items()} | {"solution_strs": call.replies}

    def _result(self, returned: Any, logged: dict[str, float]) -> Result:
        if returned is None and self._style == "trl":
            return Result()
        numbers = _numbers(returned if isinstance(returned, dict) else {"score": returned})
        if "score" not in numbers:
            return Result(error=f"returned {returned!r:.200}; return a finite number, or a dict with one under 'score'")
        return Result(numbers.pop("score"), extras=logged | numbers)


def _numbers(values: dict[Any, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in values.items():
        try:
            if math.isfinite(value):
                numbers[str(name)] = float(value)
        except (TypeError, ValueError, OverflowError):
            pass
    return numbers
