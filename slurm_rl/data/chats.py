"""A row's messages and tools, in the form that chat templates take. Whatever is wrong with them is a ValueError."""

import contextlib
import json
from typing import Any

from slurm_rl.data.rows import Row
from slurm_rl.data.tasks import Chat


def messages_of(value: Any) -> Chat:
    """A chat from messages of OpenAI's chat API, or items of its Responses API."""
    if not (isinstance(value, list) and value):
        raise _not_a_prompt()
    chat: Chat = []
    for item in value:
        if isinstance(item, dict) and not item.get("role") and item.get("type"):
            _add_item(chat, item)
        else:
            chat.append(_message(item))
    if not chat:
        raise _not_a_prompt()
    return chat


def chat_of(value: Any) -> Chat:
    """The messages of a prompt, which wait for a reply."""
    if (chat := messages_of(value))[-1]["role"] == "assistant":
        raise ValueError(
            "the chat ends with the assistant's message, which gives the answer away; remove that. "
            "A beginning for all replies goes in data.prefill"
        )
    if chat[-1]["role"] != "tool" and not chat[-1]["content"].strip():
        raise ValueError("the chat's last message is empty")
    return chat


def tools_of(value: Any) -> list[Row] | None:
    """Tools for a chat template, from the schemas of the Responses API, which lack the key `function`."""
    if not (isinstance(value, list) and all(isinstance(tool, dict) for tool in value)):
        raise ValueError("its tools must be a list of objects")
    return [
        tool if "function" in tool else {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        for tool in value
    ] or None


def _not_a_prompt() -> ValueError:
    return ValueError('the prompt must be text, or a list of messages like {"role": "user", "content": "..."}')


def _add_item(chat: Chat, item: Row) -> None:
    """Adds a tool's call or its result. Earlier reasoning is left out, as chat templates do."""
    if item["type"] == "function_call":
        arguments: Any = item.get("arguments") or {}
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            arguments = json.loads(arguments)
        call = {"id": item.get("call_id"), "type": "function"}
        call["function"] = {"name": item.get("name"), "arguments": arguments}
        said = chat.pop() if chat and chat[-1]["role"] == "assistant" else {"role": "assistant", "content": ""}
        chat.append(said | {"tool_calls": [*said.get("tool_calls", []), call]})
    elif item["type"] == "function_call_output":
        chat.append(_message({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}))
    elif item["type"] != "reasoning":
        raise ValueError(
            f"the chat has an item of the type {item['type']!r}; only text and function calls are supported"
        )


def _message(value: Any) -> Row:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        raise _not_a_prompt()
    if not value["role"].islower() or value["role"] in ("human", "gpt"):  # many templates would print it as it is
        raise ValueError(f"a message has the role {value['role']!r}; write system, user or assistant")
    content = value.get("content")
    if len(value) == 2 and isinstance(content, str) and value["role"] != "developer":
        return value
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(
                "a message has a part that is not text; video and sound are not supported, and an image needs a model "
                "that takes images"
            )
        content = "".join(part["text"] for part in content)
    if content is None and value.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise _not_a_prompt()
    role = "system" if value["role"] == "developer" else value["role"]
    # Parquet gives every message the keys of all, and templates ask whether a key is there.
    return {key: item for key, item in value.items() if item is not None} | {"role": role, "content": content}
