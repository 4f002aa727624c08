"""OpenAI's chat completions over HTTP. One server for the run; a request's key says which episode it belongs to."""

import asyncio
import json
import secrets
import time
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from slurm_rl.agents.conversation import Conversation
from slurm_rl.agents.environment import Endpoint, Failure, Message, OutOfRoom
from slurm_rl.agents.tools import complaints
from slurm_rl.errors import RunError

MAX_REQUEST_BYTES = 32 * 2**20
WITH_IMAGES = 16  # times as many, since each request brings all of its history's images again
# The run's own settings are used in their place: the trainer must see the distribution that was sampled.
_OVERRULED = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_UNSUPPORTED = ("stop", "logit_bias", "logprobs", "functions", "structured_outputs", "continue_final_message")


class _Request(BaseModel):
    messages: list[Message] = Field(min_length=1)
    tools: list[Message] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    # Anything else would force tokens on the model, or fork the episode.
    n: Literal[1] | None = None
    tool_choice: Literal["auto"] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None


class Server:
    def __init__(self, host: str, images: bool = False) -> None:
        self._limit = MAX_REQUEST_BYTES * (WITH_IMAGES if images else 1)
        self._host, self._starting = host, asyncio.Lock()
        self._runner: web.AppRunner | None = None
        self._keys: dict[Conversation, str] = {}
        self._open: dict[str, tuple[Conversation, set[asyncio.Task[Any]]]] = {}

    async def admit(self, conversation: Conversation) -> Endpoint:
        async with self._starting:
            if not self._runner:
                app = web.Application(client_max_size=self._limit)
                app.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)])
                await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=1)).setup()
                await web.TCPSite(runner, self._host, 0, backlog=4096).start()
                self._runner = runner
        key = self._keys.setdefault(conversation, secrets.token_hex(24))
        self._open.setdefault(key, (conversation, set()))
        return Endpoint(f"http://{self._host}:{self._runner.addresses[0][1]}/v1", key)

    def dismiss(self, conversation: Conversation) -> None:
        if key := self._keys.pop(conversation, None):
            for request in self._open.pop(key)[1]:
                request.cancel()

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    def _episode(self, request: web.Request) -> tuple[Conversation, set[asyncio.Task[Any]]]:
        if episode := self._open.get(request.headers.get("Authorization", "").removeprefix("Bearer ")):
            return episode
        raise _error("invalid_api_key", "this key belongs to no running episode", web.HTTPUnauthorized)

    async def _models(self, request: web.Request) -> web.Response:
        self._episode(request)
        return web.json_response({"object": "list", "data": [{"id": Endpoint.model, "object": "model"}]})

    async def _complete(self, request: web.Request) -> web.Response:
        (conversation, running), task = self._episode(request), asyncio.current_task()
        assert task
        running.add(task)
        try:
            asked = await _read(request, conversation)
            limit = asked.max_completion_tokens or asked.max_tokens
            message = await conversation.chat(asked.messages, asked.tools, limit)
        except OutOfRoom as error:
            if str(error) == "context":
                why = f"this model's maximum context length is {conversation.max_seq_len} tokens; shorten the history"
                raise _error("context_length_exceeded", why) from None
            raise _error(str(error), f"the episode is over ({error}), and the model gets no further turn") from None
        except (Failure, RunError) as error:
            raise _error(getattr(error, "kind", "run_failed"), str(error)) from None
        finally:
            running.discard(task)
        return _answer(conversation, message, asked)


async def _read(request: web.Request, conversation: Conversation) -> _Request:
    try:
        asked = _Request.model_validate(body := await request.json())  # pydantic's JSON takes no lone surrogate
    except web.HTTPRequestEntityTooLarge:
        conversation.over = conversation.over or "context"
        raise OutOfRoom("context") from None
    except (ValueError, RecursionError) as error:
        why = complaints(error) if isinstance(error, ValidationError) else f"the request is no JSON: {error}"
        raise conversation.refuse("bad_request", why) from None
    if name := next(filter(body.get, _UNSUPPORTED), None):
        hint = ". OpenHands does with native_tool_calling = true" * (name == "stop")
        raise conversation.refuse("bad_request", f"{name} is not supported; have the agent leave it out{hint}")
    if any(body.get(name) is not None for name in _OVERRULED):
        conversation.figures["overruled_sampling"] = 1
    return asked


def _answer(conversation: Conversation, message: Message, asked: _Request) -> web.Response:
    """The response to a chat completion.

    A stream holds the whole message in its first chunk, since calls are parsed from the whole.
    """
    branch = conversation.last
    reason = "length" if branch.truncated else "tool_calls" if "tool_calls" in message else "stop"
    total, own = len(branch.prompt) + len(branch.reply), branch.answer_tokens
    usage = {"usage": {"prompt_tokens": total - own, "completion_tokens": own, "total_tokens": total}}
    head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": int(time.time()), "model": Endpoint.model}
    if not asked.stream:
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return web.json_response(head | {"object": "chat.completion", "choices": [choice]} | usage)
    for index, call in enumerate(message.get("tool_calls", [])):
        call["index"] = index
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": why}]}
        for delta, why in [(message, None), ({}, reason)]
    ]
    chunks += [{"choices": []} | usage] if (asked.stream_options or {}).get("include_usage") else []
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return web.Response(
        text="".join(f"data: {one}\n\n" for one in [*events, "[DONE]"]), content_type="text/event-stream"
    )


def _error(code: str, message: str, status: type[web.HTTPClientError] = web.HTTPBadRequest) -> web.HTTPClientError:
    body = {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
    return status(text=json.dumps(body), content_type="application/json")
