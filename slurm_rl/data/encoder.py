"""Tasks as token ids. This is the only place where text is tokenised."""

import contextlib
import os
import re
import secrets
from functools import cached_property
from typing import Any

from slurm_rl.config.data import Reading
from slurm_rl.data.image_tokens import as_parts, expanded, placed
from slurm_rl.data.images import attached
from slurm_rl.data.reasoning import OPENS, ReplyDecoder
from slurm_rl.data.rows import Row
from slurm_rl.data.tasks import Chat, Task
from slurm_rl.data.verbatim import Verbatim
from slurm_rl.models.vision import Vision
from slurm_rl.types import Placed

LONGEST_TOKEN = 64  # characters, on average; longer text is not even tokenised

_MARK = "\ue000"  # stands for a message's text; no template holds a character for private use
_SHORTEST_HEADER = 7  # characters; fewer could be part of any text
_SLACK = 4  # tokens that a text may add at its two edges
_NO_TEMPLATE = "the model has no chat template, which {} needs; name one in model.chat_template, or use plain text"


class Encoder:
    """Applies the templates of one source. What they cannot do with a prompt is a ValueError."""

    def __init__(self, tokenizer: Any, settings: Reading, vision: Vision | None = None) -> None:
        self._tokenizer, self._settings, self._vision, self._wants_parts = tokenizer, settings, vision, False
        self._template = settings.prompt_template or "{prompt}"
        self.template_args = settings.chat_template_args or {}
        self._frames: dict[tuple[str, ...] | bool, tuple[int, int]] = {}
        keys = ("system_prompt", "chat_template", "chat_template_args")
        self._asked = next((key for key in keys if getattr(settings, key) not in (None, False, {})), None)
        if self._asked and not tokenizer.chat_template:
            raise ValueError(_NO_TEMPLATE.format(f"data.{self._asked}"))
        self._wraps = bool(tokenizer.chat_template) and settings.chat_template is not False
        self._bos: tuple[str, ...] = (tokenizer.bos_token,) if tokenizer.bos_token else ()
        # SmolVLM's template takes a message only as a list of parts.
        self._wants_parts = self._wraps and _MARK not in self._apply(_user(_MARK), None)
        self._frame = self._apply(_user(_MARK), None) if self._wraps else ""

    def encode(self, task: Task) -> list[int]:
        if not task.images:
            return self._encode(task.prompt, task.tools, task.plain)
        text = self._apply(*self.hide(self.messages(task), task.tools))
        return self.encode_rendered(text + (self._settings.prefill or ""))

    def placed(self, chat: Chat, tokens: list[int], offset: int = 0) -> tuple[Placed, ...]:
        """Where these messages' images lie in their tokens, which follow `offset` others."""
        if not (self._vision and any("image_urls" in message for message in chat)):
            return ()
        token = self._tokenizer.backend_tokenizer.token_to_id(self._vision.token)
        return tuple(placed(chat, tokens, self._vision, token, offset))

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    @cached_property
    def replies(self) -> ReplyDecoder:
        return ReplyDecoder(self._tokenizer)

    def messages(self, task: Task) -> Chat:
        prompt = task.prompt
        chat = _user(self._template.replace("{prompt}", prompt)) if isinstance(prompt, str) else prompt
        return attached(chat, task.images) if chat else chat

    def opening(self, chat: Chat, tools: list[Row] | None) -> list[int]:
        """The prompt of an episode of many turns."""
        if not self._wraps:
            raise ValueError(_NO_TEMPLATE.format("an environment"))
        if not chat:
            raise ValueError("there are no messages to begin with: the row has no prompt, and start() builds none")
        text = self._apply(*self._hidden(chat, tools))
        if tools and text == self._apply(*self._hidden(chat, None)):
            raise ValueError("the model's chat template leaves out tools; use a model that was trained to call them")
        return self.encode_rendered(text)

    def following(self, opening: Chat, new: Chat, tools: list[Row] | None, last: int, stops: list[int]) -> list[int]:
        """The tokens between a reply, which ends with `last`, and the next.

        Templates write earlier turns anew, as without their reasoning. So a mark stands for all since the opening,
        and only what comes after it is used."""
        mark = secrets.token_hex(16)
        chat = [*opening, {"role": "assistant", "content": mark}, *new]
        _, found, text = self._apply(*self._hidden(chat, tools)).rpartition(mark)
        if not found:
            raise ValueError("the model's chat template leaves out the assistant's earlier messages")
        tokens = self.encode_rendered(text)
        end = next((at for at, token in enumerate(tokens) if token in stops), None)
        if end is None or last not in stops or self.decode(tokens[:end]).strip():
            return tokens
        # Llama's <|eom_id|> ends a turn too. Qwen's <|endoftext|> stops a reply, but its template knows no such end.
        ended = last == tokens[end] or self.decode([last]) in str(self._tokenizer.chat_template)
        return tokens[end + 1 :] if ended else tokens

    def wraps(self, prompt: str) -> bool:
        """Whether this text is to become a user's message."""
        return self._wraps and not self._templated(prompt)

    def hide(self, chat: Chat, tools: list[Row] | None) -> tuple[Chat, list[Row] | None]:
        """Messages in which the text of a special token stays text, but for the assistant's tags such as <think>."""
        if not self._wraps:
            raise ValueError(_NO_TEMPLATE.format("a chat"))
        chat, tools = self._hidden(chat, tools)
        for message, tag in ((one, tag) for one in chat if one["role"] == "assistant" for tag in self.replies.tags):
            message["content"] = message["content"].replace(self._verbatim.hide(tag), tag)
        return chat, tools

    def render_chat(self, chat: Chat, tools: list[Row] | None, *, opening_reply: bool) -> str:
        return self._apply(chat, tools, opening_reply)

    def encode_text(self, text: str) -> list[int]:
        """The tokens of a text without any template, after the tokenizer's BOS."""
        return self._tokenizer.encode(text, add_special_tokens=not text.lstrip().startswith(self._bos))

    def check_tools(self, tools: list[Row]) -> None:
        self.opening(_user("?"), tools)
        said = [self.following(_user("?"), [{"role": "tool", "content": text}], tools, 0, []) for text in "12"]
        if said[0] == said[1]:
            raise ValueError("the model's chat template leaves out the results of tools")

    def encode_rendered(self, text: str) -> list[int]:
        """Tokenises text that the template has rendered.

        A program's output may hold half a surrogate pair, which no tokenizer takes.
        """
        text = text.encode(errors="replace").decode()
        return self._verbatim.encode(text) or self._tokenizer.encode(text, add_special_tokens=False)

    def _hidden(self, chat: Chat, tools: list[Row] | None) -> tuple[Chat, list[Row] | None]:
        return tuple(self._verbatim.hide([[as_parts(one) if "image_urls" in one else one for one in chat], tools]))

    @cached_property
    def _verbatim(self) -> Verbatim:
        return Verbatim(self._tokenizer.backend_tokenizer)

    def render(self, text: str) -> str:
        return self._render(text, None, False)[0]

    def fits(self, prompt: str | Chat, tools: list[Row] | None, plain: bool, limit: int) -> bool:
        """Whether it has fewer than `limit` tokens. A token spans at least a byte, so most need no tokenising."""
        shape: tuple[str, ...] | bool
        if isinstance(prompt, str):
            text, shape, usual = prompt, plain, not self._templated(prompt)
        else:
            text = "".join([one["content"] if len(one) == 2 else repr(one) for one in prompt])
            shape, usual = tuple([one["role"] for one in prompt]), not tools
        if usual:
            frame, copies = self._frames.get(shape) or self._measure(shape)
            size = len(text) if text.isascii() else 2 * len(text.encode())  # a character may be normalised into several
            if frame + copies * size < limit:
                return True
        text, special = self._render(prompt, tools, plain)
        return (
            len(text) < LONGEST_TOKEN * limit and len(self._tokenizer.encode(text, add_special_tokens=special)) < limit
        )

    def _measure(self, shape: tuple[str, ...] | bool) -> tuple[int, int]:
        """The tokens around the text of such prompts, and how often the text appears."""
        marks = [f"{_MARK}{role}{_MARK}" for role in (shape if isinstance(shape, tuple) else ["user"])]
        chat = [{"role": mark.strip(_MARK), "content": mark} for mark in marks]
        text, special = self._render(chat if isinstance(shape, tuple) else marks[0], None, shape is True)
        if lost := [mark.strip(_MARK) for mark in marks if mark not in text and "assistant" not in mark]:
            raise ValueError(f"the model's chat template leaves out messages of the role {lost[0]!r}")
        copies = max(-(-text.count(mark) // marks.count(mark)) for mark in marks)
        for mark in marks:
            text = text.replace(mark, "?")
        frame = len(self._tokenizer.encode(text, add_special_tokens=special)) + _SLACK * copies * len(marks)
        self._frames[shape] = frame, copies
        return frame, copies

    def _encode(self, prompt: str | Chat, tools: list[Row] | None, plain: bool) -> list[int]:
        text, special = self._render(prompt, tools, plain)
        return self._tokenizer.encode(text, add_special_tokens=special)

    def _render(self, prompt: str | Chat, tools: list[Row] | None, plain: bool) -> tuple[str, bool]:
        """The text, and whether the tokenizer is to add its BOS. A chat template writes its own."""
        text, special = self._render_prompt(prompt, tools, plain)
        return text + (self._settings.prefill or ""), special

    def _render_prompt(self, prompt: str | Chat, tools: list[Row] | None, plain: bool) -> tuple[str, bool]:
        if isinstance(prompt, str):
            if self._templated(prompt):
                if key := self._asked or (self._template != "{prompt}" and "prompt_template"):
                    raise ValueError(f"the prompt is in the model's chat format already, so data.{key} does not apply")
                return prompt, self._frame.startswith(self._bos) and not prompt.lstrip().startswith(self._bos)
            prompt = self._template.replace("{prompt}", prompt)  # LaTeX is full of braces
            if not self._wraps or (plain and not self._asked):
                return prompt, not prompt.lstrip().startswith(self._bos)
            prompt = _user(prompt)
        elif not self._wraps:
            raise ValueError(_NO_TEMPLATE.format("a prompt that is a chat"))
        return self._apply(prompt, tools), False

    def _templated(self, text: str) -> bool:
        if not self._wraps or self._settings.chat_template:
            return False
        beginnings, header = self._signs
        return text.lstrip().startswith(beginnings) or bool(header and header.search(text))

    @cached_property
    def _signs(self) -> tuple[tuple[str, ...], re.Pattern[str] | None]:
        """What shows that text has been through the template: the tokens that begin a chat, and a reply's header."""
        added = self._tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        start = self._frame.lstrip().removeprefix("".join(self._bos)).lstrip()
        beginnings = (*self._bos, *(one.content for one in added if one.special and start.startswith(one.content)))
        # The template may begin the reply itself, as with <think>. Earlier replies have the header without that.
        headers = [self._frame.rpartition(_MARK)[2]]
        with contextlib.suppress(ValueError):
            chat = [*_user(_MARK), {"role": "assistant", "content": _MARK}, *_user("?")]
            headers += self._apply(chat, None).split(_MARK)[1:-1][-1:]
        shared = OPENS.split(os.path.commonprefix(headers))[0]  # noqa: RUF071
        words = (shared if len(shared.strip()) >= _SHORTEST_HEADER else headers[0]).split()
        return beginnings, re.compile(r"\s*".join(map(re.escape, words))) if words else None

    def _apply(self, chat: Chat, tools: list[Row] | None, opening_reply: bool = True) -> str:
        system, arguments = self._settings.system_prompt, self.template_args
        if system is not None and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": system}, *chat]
        shown = list(map(as_parts, chat)) if self._wants_parts else chat
        try:
            text = self._tokenizer.apply_chat_template(
                shown, tools=tools, add_generation_prompt=opening_reply, tokenize=False, **arguments
            )
        except Exception as error:  # a template is a program, and may raise anything
            roles = ", ".join(one["role"] for one in chat)
            raise ValueError(f"the model's chat template fails on messages of the roles {roles}: {error}") from None
        return expanded(text, chat, self._vision)


def _user(text: str) -> Chat:
    return [{"role": "user", "content": text}]
