"""From an example to its training samples: the very tokens that the model would see and write when it generates."""

import re
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_rl.config.data import Reading
from slurm_rl.data.encoder import Encoder
from slurm_rl.data.examples import Example, NothingToLearn, trained_turns
from slurm_rl.data.reasoning import CLOSES, OPENS
from slurm_rl.data.rows import Row
from slurm_rl.data.tasks import Chat, Task
from slurm_rl.models.folder import padding_token, stop_tokens
from slurm_rl.models.vision import Vision
from slurm_rl.types import TrainingSample

_CONTEXT = 64  # characters before a text that can decide how its beginning is tokenised


class Transcriber:
    """Tokenises the examples of one source. What the template cannot do with one is a ValueError."""

    def __init__(
        self, tokenizer: Any, settings: Reading, model: Path, *, scores: bool = False, vision: Vision | None = None
    ) -> None:
        """With `scores`, the samples are for a reward model."""
        self._encoder, self._scores, self._padding = Encoder(tokenizer, settings, vision), scores, None
        stops = [one for one in (tokenizer.eos_token_id, *sorted(stop_tokens(model))) if one is not None]
        texts = [text for one in stops if (text := self._encoder.decode([one]))]
        if not texts:
            raise ValueError("the model names no eos_token, with which a reply would end")
        self._end, self._stop = texts[0], re.compile("|".join(map(re.escape, texts)))
        if scores:
            self._padding = padding_token(model)

    def samples(self, example: Example) -> list[TrainingSample]:
        """A pair gives two. A demonstration gives one, or more if the template rewrites earlier turns."""
        if self._scores:  # the output for a token comes from the one before it, so any token may follow the text
            found = [[TrainingSample(self.scored_tokens(example, reply), [0], [])] for reply in example.replies]
        else:
            found = [self._samples(example, reply) for reply in example.replies]
        if found[1:] and any(some[1:] for some in found):
            raise ValueError("the chat template rewrites the earlier turns of a reply; make those part of the prompt")
        if found[1:] and found[0] == found[1]:
            raise NothingToLearn("its chosen and rejected replies have the same tokens; remove the row")
        return [sample for some in found for sample in some]

    def scored_tokens(self, example: Example, reply: str | Chat) -> list[int]:
        """The whole text as a reward model gets it, up to the token that transformers takes the score from."""
        if chat := self._as_chat(example, reply):
            hidden, tools = self._encoder.hide(chat[0] + chat[1], example.tools)
            tokens = self._encoder.encode_rendered(self._encoder.render_chat(hidden, tools, opening_reply=False))
        else:
            tokens = (sample := self._of_text(example, str(reply))).prompt + list(sample.reply)
        while tokens[1:] and tokens[-1] == self._padding:
            tokens.pop()
        return tokens

    def _samples(self, example: Example, reply: str | Chat) -> list[TrainingSample]:
        chat = self._as_chat(example, reply)
        return self._of_chat(*chat, example.tools) if chat else [self._of_text(example, str(reply))]

    def _as_chat(self, example: Example, reply: str | Chat) -> tuple[Chat, Chat] | None:
        if isinstance(example.prompt, str) and (example.plain or not self._encoder.wraps(example.prompt)):
            return None
        said: Chat = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
        return self._encoder.messages(Task(example.prompt, "")), said

    def _of_text(self, example: Example, reply: str) -> TrainingSample:
        prompt = str(example.prompt)
        reply = reply.rstrip() if self._stop.fullmatch(reply.rstrip()[-len(self._end) :]) else reply + self._end
        if not prompt:  # every token counts but the first, which nothing predicts
            first, *rest = self._encoder.encode_text(reply)
            return TrainingSample([first], rest, [])
        tokens = self._encoder.encode_text(prompt) if example.plain else self._encoder.encode(Task(prompt, ""))
        return TrainingSample(tokens, self._after(prompt if example.plain else self._encoder.render(prompt), reply), [])

    def _of_chat(self, prompt: Chat, reply: Chat, tools: list[Row] | None) -> list[TrainingSample]:
        chat, tools = self._encoder.hide(prompt + reply, tools)
        samples, seen = list[TrainingSample](), ""
        for at in trained_turns(prompt, reply):
            before = self._encoder.render_chat(chat[:at], tools, opening_reply=True)
            own = self._after(before, written := self._written(before, chat[: at + 1], tools))
            if samples and before.startswith(seen):
                last, between = samples.pop(), self._after(seen, before[len(seen) :])
                mask = (last.loss_mask or [True] * len(last.reply)) + [False] * len(between) + [True] * len(own)
                samples.append(TrainingSample(last.prompt, [*last.reply, *between, *own], [], mask))
            else:
                samples.append(TrainingSample(self._encoder.encode_rendered(before), own, []))
            if images := self._encoder.placed((prompt + reply)[:at], [*samples[-1].prompt, *samples[-1].reply]):
                samples[-1] = replace(samples[-1], images=images)
            seen = before + written
        return samples

    def _written(self, before: str, chat: Chat, tools: list[Row] | None) -> str:
        """What the model has to write after `before` for the chat's last message, with the token that ends it."""
        whole, message = self._encoder.render_chat(chat, tools, opening_reply=False), chat[-1]
        shown = _squeezed(whole[max(len(before) - _CONTEXT, 0) :])
        calls = (str(call["function"].get("name")) for call in message.get("tool_calls", []))
        if not all(_squeezed(part) in shown for part in (message.get("reasoning_content", ""), *calls)):
            raise ValueError(
                "the model's chat template leaves out reasoning_content or tool_calls; put them in content"
            )
        text = whole[len(before) :]
        if not (whole.startswith(before) and _squeezed(message["content"]) in shown):
            text = self._written_anew(before, chat, tools)
        end = self._stop.search(text)  # a base model may not stop at the token with which its template ends a turn
        return text[: end.end()] if end else text.rstrip() + self._end

    def _written_anew(self, before: str, chat: Chat, tools: list[Row] | None) -> str:
        """For a template that begins a reply otherwise than it shows a finished one, or drops its reasoning."""
        if chat[-1].get("tool_calls") or chat[-1].get("reasoning_content"):
            raise ValueError("the model's chat template shows this reply otherwise than it begins one; use its content")
        content, marked = chat[-1]["content"], [*chat[:-1], {"role": "assistant", "content": secrets.token_hex(16)}]
        rendered = self._encoder.render_chat(marked, tools, opening_reply=False)
        if marked[-1]["content"] not in rendered:
            raise ValueError("the model's chat template leaves out the assistant's messages")
        if opened := re.search(rf"({OPENS.pattern})\s*\Z", before):
            if not CLOSES.search(content):
                raise ValueError(f"the chat template begins every reply with {opened[1]}, which this one never closes")
            content = content.lstrip().removeprefix(opened[1]).lstrip()
        return content + rendered.rpartition(marked[-1]["content"])[2]

    def _after(self, before: str, text: str) -> list[int]:
        """The tokens of a text that follows the tokens of another. Alone, some tokenizers would add a space."""
        head, both = (self._encoder.encode_rendered(before[-_CONTEXT:] + one) for one in ("", text))
        return both[len(head) :] if both[: len(head)] == head else self._encoder.encode_rendered(text)


def _squeezed(text: str) -> str:
    return "".join(text.split())
