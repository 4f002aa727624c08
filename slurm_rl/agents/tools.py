"""Python functions as tools: what the model is told about them, and how its calls reach them."""

import asyncio
import inspect
import json
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from threading import Thread
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from slurm_rl.data.images import ImageReader, is_picture

Tool = Callable[..., Any]


def describe(function: Tool) -> dict[str, Any]:
    described = {"name": function.__name__, "description": inspect.getdoc(function) or ""}
    return {"type": "function", "function": described | {"parameters": _arguments(function)[1]}}


async def call(tools: Sequence[Tool], request: dict[str, str], figures: Counter[str], fatal: type[Exception]) -> Any:
    """Runs one tool call, and returns the content for the model: text, or parts if the tool has returned images.

    The model reads what went wrong. Were its episode masked instead, it could escape a bad reward that way.
    """
    named = {function.__name__: function for function in tools}
    figures["tool_calls"] += 1
    if not (function := named.get(request["name"])):
        figures["malformed_calls"] += 1
        return f"Error: there is no tool {request['name']!r}; the tools are: {', '.join(named)}"
    model = _arguments(function)[0]
    try:
        given = model.model_validate_json(request["arguments"] or "{}")
    except ValidationError as error:
        figures["malformed_calls"] += 1
        return f"Error: {complaints(error)}"
    arguments = {str(model.model_fields[name].alias): value for name, value in given}
    try:
        work, loop = partial(function, **arguments), asyncio.get_running_loop()
        result = work() if inspect.iscoroutinefunction(function) else await loop.run_in_executor(Threads(), work)
        result = await result if inspect.isawaitable(result) else result
    except fatal:
        raise
    except Exception as error:
        figures["tool_errors"] += 1
        return f"Error: {type(error).__name__}: {error}"
    items = result if isinstance(result, list | tuple) else [result]
    if not any(map(is_picture, items)):
        return _as_text(result)
    return await asyncio.to_thread(list, map(_as_part, items))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _as_part(value: Any) -> dict[str, Any]:
    if is_picture(value):
        return {"type": "image_url", "image_url": {"url": ImageReader().url(value)}}
    return {"type": "text", "text": _as_text(value)}


def complaints(error: ValidationError) -> str:
    return "; ".join(": ".join([*map(str, one["loc"]), one["msg"]]) for one in error.errors()[:10])


class Threads(ThreadPoolExecutor):
    """An executor with a thread for each call. Calls that hang would use up a pool, and keep the process alive."""

    def submit(self, function: Tool, /, *arguments: Any, **named: Any) -> Future[Any]:
        future = Future[Any]()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(function(*arguments, **named))
            except BaseException as error:  # a future cannot carry StopIteration, and SystemExit would end the run
                usual = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if usual else RuntimeError(repr(error)))

        Thread(target=work, daemon=True).start()
        return future


def _arguments(function: Tool) -> tuple[type[BaseModel], dict[str, Any]]:
    return _model(getattr(function, "__func__", function), inspect.ismethod(function))


@lru_cache(256)
def _model(function: Tool, bound: bool) -> tuple[type[BaseModel], dict[str, Any]]:
    fields: dict[str, Any] = {}
    for one in list(inspect.signature(function, eval_str=True).parameters.values())[bound:]:
        if one.annotation is one.empty or one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            raise TypeError(f"the tool {function.__name__}: {one} must be a named parameter with a type annotation")
        default = ... if one.default is one.empty else one.default
        fields[f"of_{one.name}"] = (one.annotation, Field(default, alias=one.name))  # `json` or `copy` would clash
    model = create_model(function.__name__, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)
    schema = model.model_json_schema()
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    return model, schema
