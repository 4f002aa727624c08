"""The many ways in which clients write one message, brought into the form that chat templates take."""

import contextlib
import json
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from slurm_rl.agents.environment import Message
from slurm_rl.agents.tools import complaints
from slurm_rl.data.images import MARK, ImageReader

Gist = tuple[str, str, list[dict[str, Any]], list[str]]


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


def check_tools(tools: list[Message] | None, parser: str | None) -> None:
    """Refuses tools that vLLM would refuse, since that would end the run."""
    for tool in tools or []:
        try:
            _Tool.model_validate(tool)
        except ValidationError as error:
            raise ValueError(f"not a tool of OpenAI's chat API: {tool!r:.200}: {complaints(error)}") from None
    if tools and not parser:
        raise ValueError("there are tools, but nothing to read the model's calls; set env.tool_parser, as to hermes")


def normal(message: Message) -> Message:
    """A copy of the message in the form that chat templates take. One that is not text and images is a ValueError."""
    try:
        role, content = message["role"], message.get("content") or ""
        images = list(map(ImageReader().url, message.get("image_urls") or []))
        if not isinstance(content, str):
            content, images = ImageReader().message(content)
        calls = [
            {"id": call.get("id"), "type": "function", "function": _function(call["function"])}
            for call in message.get("tool_calls") or []
        ]
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"not a message with a role, and text or images: {message!r:.200}") from None
    if role not in ("system", "developer", "user", "assistant", "tool", "ipython"):
        raise ValueError(f"a message has the role {role!r:.50}; write system, user, assistant or tool")
    extras = {key: message[key] for key in ("name", "tool_call_id", "reasoning_content") if message.get(key)}
    if images and (role == "assistant" or content.count(MARK) != len(images)):
        raise ValueError(
            f"a message of the {role} cannot have these images; give them as parts of a user's or a tool's"
        )
    extras |= {key: value for key, value in (("tool_calls", calls), ("image_urls", images)) if value}
    return {"role": "system" if role == "developer" else role, "content": content} | extras


def gist(message: Message) -> Gist:
    """The part of a message that must be the same when it comes back. Clients drop reasoning, and rename calls."""
    text = message["content"].rpartition("</think>")[2] if message["role"] == "assistant" else message["content"]
    return (
        message["role"],
        text.strip(),
        [call["function"] for call in message.get("tool_calls", [])],
        message.get("image_urls", []),
    )


def _function(call: dict[str, Any]) -> dict[str, Any]:
    arguments: Any = call.get("arguments") or {}
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments, parse_constant=str)  # NaN would differ from itself
    return {"name": call["name"], "arguments": arguments}
