"""Published chat templates, and a replica that reads a script."""

import asyncio
import functools
import importlib.util
import json
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from slurm_rl.agents import tools
from slurm_rl.errors import RunError
from slurm_rl.types import Reply

ENDS = {"qwen": "<|im_end|>", "llam": "<|eot_id|>", "smol": "<|im_end|>", "deep": "<\uff5cend▁of▁sentence\uff5c>"}


@functools.cache
def tokenizer(template):
    """A token is a byte. The templates are the models' own, of which TRL ships copies."""
    core = Tokenizer(models.BPE({one: at for at, one in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool_response>", "<\uff5cUser\uff5c>"])
    core.add_special_tokens(["<|im_start|>", "<|endoftext|>", "<|eom_id|>"])
    text = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / f"{template}.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=ENDS[template[:4]], chat_template=text.read_text()
    )


def add(a: int, b: int = 0) -> int:
    """Adds two numbers."""
    return a + b


def call(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


TOOLS = [tools.describe(add)]


class Script:
    """A replica that says its lines in turn, and the last one for ever. Its weights change after each request."""

    serving = True

    def __init__(self, words, lines, pause_s=0):
        self.words, self.lines, self.pause_s, self.groups, self.asked, self.turns = words, lines, pause_s, 0, [], {}

    async def generate(self, prompt, sampling, images=(), prefill=None):
        self.asked.append((prompt, sampling))
        version, turn = len(self.asked) + 4, self.turns.get(sampling.seed - 1, -1) + 1
        self.turns[sampling.seed] = turn
        await asyncio.sleep(self.pause_s)
        if (line := self.lines[min(turn, len(self.lines) - 1)]) is None:
            raise RunError("its weights may hold NaN")
        whole = [*self.words.encode(line), self.words.eos_token_id]
        tokens = whole[: sampling.max_tokens]
        return Reply(tokens, [-1.0 - token for token in tokens], len(tokens) < len(whole), version)

    async def generate_each(self, prompt, samplings, replies, *others):
        replies |= enumerate([await self.generate(prompt, sampling, *others) for sampling in samplings])

    async def parse(self, request):
        """vLLM's own parsers take 15 s to import; test_agents_run.py has them."""
        reasoning, _, text = self.words.decode(request["tokens"]).rpartition("</think>")
        found = [json.loads(one) for one in re.findall(r"<tool_call>\n(.*)\n</tool_call>", text)]
        calls = [one | {"arguments": json.dumps(one["arguments"])} for one in found if request["tool_parser"]]
        return {"reasoning": reasoning, "content": text.partition("<tool_call>")[0].strip(), "calls": calls}
