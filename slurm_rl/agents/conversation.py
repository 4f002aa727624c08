"""One episode's requests to the model, as sequences of tokens.

A request that extends an earlier request and its answer continues that sequence. Any other, such as a summary or a
sub-agent's, starts a new one. So each sampled token is trained once, in the context in which it was sampled.
"""

import asyncio
import copy
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from slurm_rl.agents.environment import Endpoint, Failure, Message, OutOfRoom
from slurm_rl.agents.messages import Gist, check_tools, gist, normal
from slurm_rl.config.env import Env
from slurm_rl.data.encoder import LONGEST_TOKEN, Encoder
from slurm_rl.data.image_files import size_of
from slurm_rl.data.reasoning import with_prefill
from slurm_rl.data.tasks import Chat
from slurm_rl.errors import RunError
from slurm_rl.types import Generator, Placed, Reply, Sampling, TrainingSample

if TYPE_CHECKING:
    from slurm_rl.agents.endpoint import Server

_CALL = re.compile(r"<tool_call>|<function=|<\|python_tag\|>|tool▁calls?▁begin")
_TOKENISING = ThreadPoolExecutor(2)


@dataclass
class Branch:
    """One sequence of tokens, and the messages that it stands for."""

    tools: list[Message] | None = None
    opening: Chat = field(default_factory=list)  # the messages of its first request
    messages: Chat = field(default_factory=list)  # all before its last answer, with earlier ones as they were written
    seen: list[Gist] = field(default_factory=list)  # the gist of its last request, and of the answer
    prompt: list[int] = field(default_factory=list)
    reply: list[int] = field(default_factory=list)  # all that follows the prompt, up to the model's last token
    logprobs: list[float] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    images: tuple[Placed, ...] = ()
    answer: Message = field(default_factory=dict)  # of its last turn
    answer_tokens: int = 0
    truncated: bool = False  # its last turn reached the limit

    def sample(self) -> TrainingSample:
        return TrainingSample(
            self.prompt, list(self.reply), list(self.logprobs), list(self.loss_mask), images=self.images
        )

    def covers(self, given: list[Gist]) -> int:
        """How many of these messages it holds already, or 0 if they do not continue it.

        Agents leave out an empty answer, and OpenHands one whose call is invalid. That still continues the sequence.
        """
        (_, text, calls, _), asked = self.seen[-1], len(self.seen) - 1
        if len(given) <= asked or given[:asked] != self.seen[:asked]:
            return 0
        if given[asked] == self.seen[asked]:
            return asked + 1
        return asked if (calls or not text) and given[asked][0] != "assistant" else 0


@dataclass(eq=False)
class Conversation:
    generator: Generator
    sampling: Sampling  # of each turn
    encoder: Encoder
    settings: Env
    max_seq_len: int
    server: "Server"

    branches: list[Branch] = field(default_factory=list)
    last: Branch = field(default_factory=Branch)  # that was answered
    versions: list[int] = field(default_factory=list)  # of each turn
    figures: Counter[str] = field(default_factory=Counter)
    unparsed: bool = False  # the last turn tried a call that the parser did not take
    over: str | None = None  # why there can be no further turn; after "context", one with a shorter history can
    error: Failure | RunError | None = None  # kept here, since a harness may swallow it

    def __post_init__(self) -> None:
        self._repeats = 0  # of requests that were answered before, in a row
        self._turn = asyncio.Lock()

    async def endpoint(self) -> Endpoint:
        return await self.server.admit(self)

    async def chat(self, messages: Chat, tools: list[Message] | None = None, max_tokens: int | None = None) -> Message:
        async with self._turn:
            try:
                await self._chat([normal(message) for message in messages], tools or None, max_tokens)
            except ValueError as error:
                raise self.refuse("bad_request", str(error)) from None
            except RunError as error:
                self.error = error
                raise
            return copy.deepcopy(self.last.answer)

    def refuse(self, kind: str, why: str) -> Failure:
        self.error = self.error or Failure(kind, why)
        return Failure(kind, why)

    async def _chat(self, messages: Chat, tools: list[Message] | None, max_tokens: int | None) -> None:
        given, alike = list(map(gist, messages)), [one for one in reversed(self.branches) if one.tools == tools]
        if repeated := next((one for one in alike if one.seen[:-1] == given), None):
            self._repeats += 1
            if self._repeats <= self.settings.max_turns:  # a client that retries gets what it missed
                self.last = repeated
                return
            self.over = self.over or "max_turns"  # it wants another answer, and would ask until its time is up
        if len(self.versions) >= self.settings.max_turns:
            self.over = self.over or "max_turns"
        if self.over and (self.over != "context" or repeated or len(self.versions) >= self.settings.max_turns):
            raise OutOfRoom(self.over)

        covered, branch = max(((one.covers(given), one) for one in alike), key=itemgetter(0), default=(0, self.last))
        branch = branch if covered else Branch(copy.deepcopy(tools), messages)
        added = await self._encode(branch, messages[covered:])
        before = branch.prompt + branch.reply + added
        images = branch.images + self.encoder.placed(messages[covered:], added, len(before) - len(added))
        limit = min(max_tokens or self.max_seq_len, self.sampling.max_tokens, self.max_seq_len - len(before))
        sampling = replace(self.sampling, max_tokens=limit, seed=self.sampling.seed + len(self.versions))
        reply = await self.generator.generate(before, sampling, images)
        answer = await self._read(reply, tools, self.encoder.replies.prefill(before))

        # Nothing has changed up to here, so a turn that is cancelled leaves no trace.
        if not covered:
            self.figures.update({"history_rewrites": 1} if self.branches else {})
            self.branches.append(branch)
            branch.prompt, added = added, []
        branch.reply += [*added, *reply.tokens]
        branch.images = images
        branch.logprobs += [0.0] * len(added) + list(reply.logprobs)
        branch.loss_mask += [False] * len(added) + [True] * len(reply.tokens)
        branch.messages += [branch.answer] * bool(covered) + messages[covered:]
        branch.seen, branch.answer = [*given, gist(normal(answer))], answer
        branch.answer_tokens, branch.truncated = len(reply.tokens), reply.truncated
        self.versions.append(reply.version)
        self.last, self._repeats = branch, 0
        self.unparsed = bool(
            tools and "tool_calls" not in answer and _CALL.search(self.encoder.decode(list(reply.tokens)))
        )
        self.figures.update(turns=1, cut_turns=reply.truncated, malformed_calls=self.unparsed)
        if self.over in (None, "context"):
            self.over = "context" if reply.truncated and len(before) + len(reply.tokens) >= self.max_seq_len else None

    async def _encode(self, branch: Branch, new: Chat) -> list[int]:
        """The tokens that these messages add to the branch."""
        room, tools = self.max_seq_len - len(branch.prompt) - len(branch.reply), branch.tools
        if sum(len(message["content"]) for message in new) < LONGEST_TOKEN * room:
            for url in (url for message in new for url in message.get("image_urls", [])):
                await asyncio.to_thread(size_of, url, verify=True)  # a broken one ends its episode, and not the run
            if branch.seen:
                stops = self.sampling.stop_token_ids
                encode = partial(self.encoder.following, branch.opening, new, tools, branch.reply[-1], stops)
            else:
                check_tools(tools, self.settings.tool_parser)
                encode = partial(self.encoder.opening, new, tools)
            added = await asyncio.get_running_loop().run_in_executor(_TOKENISING, encode)
            if len(added) < room:
                return added
        self.over = self.over or "context"
        raise OutOfRoom(self.over)

    async def _read(self, reply: Reply, tools: list[Message] | None, prefill: str) -> Message:
        tokens = list(reply.tokens[:-1] if reply.tokens[-1] in self.sampling.stop_token_ids else reply.tokens)
        # vLLM's XML parsers would make a call of the arguments so far: a replacement without its new text, say.
        halved = reply.truncated and "<tool_call>" in self.encoder.decode(tokens).rpartition("</tool_call>")[2]
        parsers = {
            "tool_parser": self.settings.tool_parser if tools and not halved else None,
            "reasoning_parser": self.settings.reasoning_parser,
        }
        if not any(parsers.values()):
            return {"role": "assistant", "content": with_prefill(prefill, self.encoder.replies.decode(tokens))}
        request = parsers | {"tokens": tokens, "tools": tools, "template_args": self.encoder.template_args}
        parsed: dict[str, Any] = await self.generator.parse(request)
        calls = [
            {"id": f"call_{len(self.versions)}_{number}", "type": "function", "function": call}
            for number, call in enumerate(parsed["calls"])
        ]
        extras = {"reasoning_content": parsed["reasoning"], "tool_calls": calls}
        content = parsed["content"] if parsers["reasoning_parser"] else with_prefill(prefill, parsed["content"] or "")
        return {"role": "assistant", "content": content} | {key: one for key, one in extras.items() if one}
