"""One problem, whatever file and layout it came from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_rl.data.rows import Row
from slurm_rl.types import Placed

Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class Task:
    prompt: str | Chat
    answer: Any  # empty text if the row has none, which only a reward of the user's own allows
    source: str = field(default="", compare=False)  # the name of the config's source that it came from
    columns: Row = field(default_factory=dict, compare=False)  # the whole row, as a reward function gets it
    tools: list[Row] | None = None  # for the chat template to describe
    plain: bool = False  # its layout gives text to the model without a chat template
    reference: str = field(default="", compare=False)  # the final answer in it, which the verifiers compare
    prefill: str = ""  # with which its source begins every reply
    images: Sequence[str] = ()  # as data URLs, in the order of the prompt's <image> marks
    placed: tuple[Placed, ...] = field(default=(), compare=False)  # the same among its tokens, once it has any

    @property
    def text(self) -> str:
        """The prompt's words, without any template."""
        return self.prompt if isinstance(self.prompt, str) else "\n".join(one["content"] for one in self.prompt)

    @property
    def answer_text(self) -> str:
        """The answer, for people to read."""
        return self.answer if isinstance(self.answer, str) else json.dumps(self.answer, ensure_ascii=False)


def as_turns(prompt: str | Chat) -> Chat:
    """Each message as a role and text alone, for people to read."""
    turns = []
    chat: Chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    for one in chat:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in one.get("tool_calls") or [])
        parts = one.get("reasoning_content"), one.get("content"), *calls
        turns.append({"role": one["role"], "content": "\n".join(map(str, filter(None, parts)))})
    return turns
