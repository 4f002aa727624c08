"""The tags around a model's reasoning, and a reply as text in which both can be seen."""

import re
from collections.abc import Sequence
from typing import Any

from slurm_rl.types import Placed

_NAME = r"(?:seed:)?(?:think|thinking|thought|reasoning)"
OPENS = re.compile(rf"<{_NAME}>|\[THINK]|<\|(?:begin_of_thought|START_THINKING)\|>|◁think▷")
CLOSES = re.compile(rf"</{_NAME}>|\[/THINK]|<\|(?:end_of_thought|END_THINKING)\|>|◁/think▷")
_TAIL = 12  # tokens at the end of a prompt, enough for a tag that is spelt out


def after_reasoning(reply: str) -> str:
    """What follows the reasoning. It is empty if the reasoning never ended."""
    rest = CLOSES.split(reply)[-1]
    return "" if OPENS.search(rest) else rest


class ReplyDecoder:
    """Decodes replies for rewards: without special tokens, except tags such as <think> and <answer>."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        special = {token: one.content for token, one in added.items() if one.special}
        closing = {one.content for one in added.values() if re.fullmatch(r"</[\w:]{2,}>", one.content)}
        paired = closing | {text.replace("/", "") for text in closing}
        self.tags = [text for text in special.values() if text in paired or OPENS.match(text) or CLOSES.match(text)]
        self._dropped = {token for token, text in special.items() if text not in self.tags}

    def for_reward(self, prompt: list[int], tokens: list[int], own: str) -> str:
        """A reply's text, after the part of it that the prompt holds. `own` is the user's `data.prefill`."""
        if not (prefill := self.prefill(prompt, own)):
            return self.decode(tokens)
        text = self.decode_after(prompt, tokens)
        return prefill + text if own else with_prefill(prefill, text)

    def decode(self, tokens: list[int]) -> str:
        if not self.tags:
            return self._tokenizer.decode(tokens, skip_special_tokens=True)
        return self._tokenizer.decode([one for one in tokens if one not in self._dropped], skip_special_tokens=False)

    def shown(self, tokens: list[int], images: Sequence[Placed], offset: int = 0) -> str:
        """All the tokens as text for people, with a few words in place of each image. They follow `offset` others."""
        text, done = "", 0
        for one in (one for one in images if 0 <= one.start - offset < len(tokens)):
            text += f"{self._tokenizer.decode(tokens[done : one.start - offset])}[image, {one.end - one.start} tokens]"
            done = one.end - offset
        return text + self._tokenizer.decode(tokens[done:])

    def decode_after(self, prompt: list[int], tokens: list[int]) -> str:
        """The reply as it continues the prompt's text. Some tokenizers drop the first space of a reply on its own."""
        before, both = self.decode(prompt[-_TAIL:]), self.decode(prompt[-_TAIL:] + tokens)
        return both.removeprefix(before) if both.startswith(before) else self.decode(tokens)

    def prefill(self, prompt: list[int], own: str = "") -> str:
        """The part of the reply that the prompt holds: a tag that opens the reasoning, and then the user's `own`."""
        tail = self._tokenizer.decode(prompt[-_TAIL - len(own.encode()) :]).removesuffix(own)
        tag = re.search(rf"(?:{OPENS.pattern})\s*\Z", tail)
        return (tag[0] if tag else "") + own


def with_prefill(prefill: str, reply: str) -> str:
    return reply if OPENS.match(reply.lstrip()) else prefill + reply
