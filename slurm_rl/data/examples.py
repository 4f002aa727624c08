"""From a row of demonstrations or pairs to a prompt and its replies. Whatever is wrong with a row is a ValueError."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from slurm_rl.config.data import Kind, Reading
from slurm_rl.data.answers import is_cell_error
from slurm_rl.data.chats import messages_of, tools_of
from slurm_rl.data.images import ImageReader, attached
from slurm_rl.data.layouts import cell
from slurm_rl.data.rows import Row, column, parse_list
from slurm_rl.data.tasks import Chat

_CHATS = "messages", "conversations", "conversation"
_PROMPTS = ("prompt",), ("instruction",), ("question", "problem"), ("input",)
_REPLIES = ("completion",), ("response",), ("output",), ("solution",), ("answer",)
_SHAREGPT = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_CONTENT = "context", "input", "history", "system_prompt", "reasoning", "reasoning_content", "thinking", "cot"


class NothingToLearn(ValueError):
    """A row that is well formed, but teaches nothing. Published data sets have a few."""


@dataclass(frozen=True)
class Example:
    """A prompt with the reply to imitate, or with a chosen and a rejected one. All are text, or all are messages."""

    prompt: str | Chat
    replies: list[Any]
    tools: list[Row] | None = None
    plain: bool = False  # its text is never put into a chat template
    images: Sequence[str] = ()  # those of its messages


def example_of(row: Row, kind: Kind, settings: Reading, images: ImageReader | None = None) -> Example:
    row, urls = images.take(row) if images else (row, [])
    example = _example_of(row, kind, settings, as_chat=bool(urls))
    if not urls:
        return example
    if isinstance(prompt := example.prompt, str):
        raise ValueError("has images, which need a prompt and a reply, and not one whole text")
    chats = [attached(prompt + reply, urls) for reply in example.replies]
    return replace(
        example, prompt=chats[0][: len(prompt)], replies=[chat[len(prompt) :] for chat in chats], images=urls
    )


def _example_of(row: Row, kind: Kind, settings: Reading, *, as_chat: bool) -> Example:
    cells = {name.strip().lower(): value for name, value in row.items() if value not in (None, "")}
    if kind == "pairs":
        replies = [
            _value(column(row, None, (name,), "a pair needs both chosen and rejected"), name)
            for name in ("chosen", "rejected")
        ]
        whole = all(isinstance(reply, list) and reply[0]["role"] != "assistant" for reply in replies)
        earlier = None if settings.prompt_key else next(filter(cells.__contains__, _CHATS), None)
        if whole or not (earlier or _has_prompt(row, settings)):
            prompt = None
        else:
            prompt = (
                _prompt(row, cells, settings) if _has_prompt(row, settings) else _value(cells[str(earlier)], "prompt")
            )
        if replies[0] == replies[1]:
            raise NothingToLearn(
                "its chosen and rejected replies are equal, so there is nothing to prefer; remove the row"
            )
    elif not settings.prompt_key and (name := next(filter(cells.__contains__, _CHATS), None)):
        if isinstance(chat := _value(cells[name], name), str):
            raise ValueError(f'its {name} must be a list of messages like {{"role": "user", "content": "..."}}')
        prompt, replies = None, [chat]
    elif _has_prompt(row, settings):
        if not settings.answer_key and str(cells.get("label")).lower() == "false":
            raise ValueError(
                "its label is false, which marks a reply to avoid; remove such rows, or name the reply's column in "
                "data.answer_key to imitate them too"
            )
        prompt = _prompt(row, cells, settings)
        replies = [_value(cell(row, settings.answer_key, _REPLIES, "data.answer_key"), "reply")]
    elif "text" in map(str.lower, map(str.strip, row)):
        return Example("", [_text(cells.get("text"), "text")], plain=True)
    else:
        raise ValueError(
            f"has none of messages, conversations, prompt and completion, instruction and output, or text (its "
            f"columns: {', '.join(row)}); name two columns in data.prompt_key and data.answer_key"
        )
    return _example(prompt, replies, cells, settings, as_chat and prompt is not None)


def _example(prompt: str | Chat | None, replies: list[Any], cells: Row, settings: Reading, as_chat: bool) -> Example:
    system, tools = cells.get("system"), _tools(cells.get("tools"))
    if not (as_chat or system or tools or any(isinstance(one, list) for one in (prompt, *replies))):
        if prompt is not None:
            return Example(prompt, replies)
        shared = re.sub(r"\s*\S*\Z", "", os.path.commonprefix(replies))  # noqa: RUF071
        if not shared:
            raise ValueError("has no prompt, and its two replies do not begin alike; add a column prompt")
        return Example(shared, [reply[len(shared) :] for reply in replies], plain=True)

    if settings.chat_template is False or (settings.prompt_template and not isinstance(prompt, str)):
        raise ValueError("is a chat, so data.prompt_template and data.chat_template: false do not apply; remove them")
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": (settings.prompt_template or "{prompt}").replace("{prompt}", prompt)}]
    replies = [[{"role": "assistant", "content": one}] if isinstance(one, str) else one for one in replies]
    if prompt is None:
        columns = zip(*replies, strict=False)
        alike = itertools.takewhile(lambda said: said[0] == said[1] if said[1:] else not _trains(said[0]), columns)
        prompt = [said[0] for said in alike] or replies[0][: len(replies) == 1]  # a greeting is only context
        replies = [reply[len(prompt) :] for reply in replies]
    for reply in replies:
        if weights := [one["weight"] for one in reply if _trains(one) and one.get("weight", 1) != 1]:
            raise ValueError(f"a message has the weight {weights[0]!r}; write 1 to train on it, or 0 for context")
        if not any(map(_trains, reply)):
            raise NothingToLearn("has no message of the assistant to train on; add one, or remove the row")
        if any(_trains(one) and not (one["content"].strip() or one.get("tool_calls")) for one in reply):
            raise NothingToLearn("one of the assistant's messages is empty; fill it in, or remove the row")
    if not prompt:
        raise ValueError("has no prompt, and its two chats do not begin alike; add a column prompt")
    own_system = [{"role": "system", "content": _text(system, "system")}] if system else []
    return Example(prompt if prompt[0]["role"] == "system" else own_system + prompt, replies, tools)


def unused_columns(row: Row, example: Example) -> list[str]:
    """The columns that published data sets mean as a part of the prompt or the reply, and that the example lacks."""
    cells = {name: value for name, value in row.items() if name.strip().lower() in _CONTENT and value}
    if not cells:
        return []
    chats = ([{"content": one}] if isinstance(one, str) else one for one in (example.prompt, *example.replies))
    text = " ".join(str(value) for chat in chats for message in chat for value in message.values())
    return [name for name, value in cells.items() if not all(part in text for part in _texts(value))]


def _texts(value: Any) -> list[str]:
    """The text in a cell, which may hold messages or lists of turns."""
    if isinstance(value, dict):
        return _texts(value.get("content") or value.get("value") or "")
    if isinstance(value, str) and value.startswith("["):
        value = parse_list(value)
    return [text for one in value for text in _texts(one)] if isinstance(value, list) else [str(value).strip()]


def _trains(message: Row) -> bool:
    """Whether a message is trained on. As in OpenAI's files, one with a weight of 0 is only context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def trained_turns(prompt: Chat, reply: Chat) -> list[int]:
    """The places of the messages to train on, in the whole chat."""
    return [at for at, message in enumerate(reply, len(prompt)) if _trains(message)]


def _has_prompt(row: Row, settings: Reading) -> bool:
    return bool(settings.prompt_key) or any(name.strip().lower() in rank for name in row for rank in _PROMPTS)


def _prompt(row: Row, cells: Row, settings: Reading) -> str | Chat:
    prompt = _value(cell(row, settings.prompt_key, _PROMPTS, "data.prompt_key"), "prompt")
    alpaca = not settings.prompt_key and "prompt" not in cells and "instruction" in cells
    extra = str(cells.get("input", "")) if alpaca and isinstance(prompt, str) else ""
    return f"{prompt}\n\n{extra}" if extra.strip() else prompt


def _value(value: Any, what: str) -> str | Chat:
    """A cell as text or as messages. A spreadsheet holds messages as text."""
    saved = isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role|content|from)["']""", value)
    if saved and isinstance(value := parse_list(value), str):
        raise ValueError(f"its {what} is a chat that was saved as text, and cannot be parsed; save it as JSON")
    if not (isinstance(value, list | dict) and value):
        return _text(value, what)
    try:
        said = [_without_null(_from_sharegpt(one)) for one in ([value] if isinstance(value, dict) else value)]
        return list(map(_with_arguments, messages_of(said)))
    except ValueError as error:
        raise ValueError(str(error).replace("the prompt must", f"its {what} must")) from None


def _text(value: Any, what: str) -> str:
    if not (isinstance(value, str | int | float) and str(value).strip()):
        raise NothingToLearn(f"its {what} is empty; fill it in, or remove the row")
    if is_cell_error(value):
        raise ValueError(f"its {what} is a spreadsheet's error, {value}; repair the formula, or remove the row")
    return str(value)


def _without_null(message: Any) -> Any:
    """A reply of null, which a failed request leaves, is an empty one."""
    is_null = isinstance(message, dict) and message.get("role") == "assistant" and message.get("content", "") is None
    return message | {"content": ""} if is_null else message


def _from_sharegpt(message: Any) -> Any:
    if not (isinstance(message, dict) and "from" in message):
        return message
    role, text = str(message["from"]).lower(), message.get("value")
    if role != "function_call":
        if (role := _SHAREGPT.get(role, role)) not in ("system", "user", "assistant", "tool"):
            raise ValueError(f"a message is from {message['from']!r}; write system, human or gpt")
        return {"role": role, "content": text} | ({"weight": message["weight"]} if "weight" in message else {})
    try:
        calls = parsed if isinstance(parsed := json.loads(str(text)), list) else [parsed]
    except ValueError:
        raise ValueError("a function_call is not JSON; write its name and arguments as an object") from None
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": one} for one in calls]}


def _with_arguments(message: Row) -> Row:
    """OpenAI's files hold a call's arguments as JSON text, which a template would quote once more."""
    calls = []
    for call in message.get("tool_calls") or []:
        if not isinstance(function := call.get("function", call) if isinstance(call, dict) else None, dict):
            raise ValueError("a tool call must be an object with a function's name and arguments")
        with contextlib.suppress(KeyError, TypeError, ValueError):
            function = function | {"arguments": json.loads(function["arguments"])}
        calls.append({"type": "function"} | (call if "function" in call else {}) | {"function": function})
    return message | {"tool_calls": calls} if calls else message


def _tools(value: Any) -> list[Row] | None:
    return tools_of(parse_list(value) if isinstance(value, str) else value) if value else None
