"""What the parts of a run hand each other: requests, replies, training samples and scored episodes."""

import base64
import io
import itertools
import json
import struct
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

Rollout = dict[str, Any]  # one episode as text, in JSON's types
REPLY_TYPE = "application/x-slurm-rl-reply"  # of `reply_as_bytes`; an answer without a type counts as octet-stream
_SIZES = struct.Struct("4I")
TEACHER = np.dtype([("id", "i4"), ("logprob", "f4")])  # a row has the sampled token, and then the likeliest ones


def array_as_text(array: np.ndarray) -> str:
    """A .npy file in base64, as which an array travels in JSON."""
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


def array_from_text(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)))


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    stop_token_ids: list[int]
    seed: int


@dataclass(frozen=True)
class Filtered(Sampling):
    """Sampling with top-p, top-k or stop strings, which takes a request off the replica's fastest path."""

    top_p: float = 1.0
    top_k: int = 0  # all
    stop: Sequence[str] = ()


@dataclass(frozen=True)
class Reply:
    """A replica's answer. Its numbers are in arrays, which take a ninth of a list's memory and no time to parse."""

    tokens: Sequence[int]
    logprobs: Sequence[float]
    truncated: bool
    version: int  # of the weights that began it
    experts: str | None = None  # for router replay: an array of tokens x layers x experts, as text
    text: str = ""  # as a reward gets it, if the request asked for that


def reply_as_bytes(tokens: Sequence[int], logprobs: Sequence[float], text: str, **others: Any) -> bytes:
    """A reply on its way from a replica: the sizes of its parts, its tokens, their log-probs, its text, and JSON."""
    parts = [array("i", tokens).tobytes(), array("f", logprobs).tobytes(), text.encode(), json.dumps(others).encode()]
    return b"".join([_SIZES.pack(*map(len, parts)), *parts])


async def read_reply(read: Callable[[int], Awaitable[bytes]]) -> dict[str, Any]:
    """The next reply of a stream, of which `read` gives exactly so many bytes."""
    first, second, third, end = itertools.accumulate(_SIZES.unpack(await read(_SIZES.size)))
    content, tokens, logprobs = memoryview(await read(end)), array("i"), array("f")
    tokens.frombytes(content[:first])
    logprobs.frombytes(content[first:second])
    text, others = str(content[second:third], "utf-8"), json.loads(str(content[third:], "utf-8"))
    return others | {"tokens": tokens, "logprobs": logprobs, "text": text}


@dataclass(frozen=True)
class Image:
    url: str  # its file, as a data URL

    @cached_property
    def key(self) -> int:
        """A hash that fits a signed integer, and is never 0."""
        return xxh3_64_intdigest(self.url.encode()) >> 1 or 1


@dataclass(frozen=True)
class Placed:
    """An image within a sequence. It fills those tokens from `start` up to `end` that equal the first of them."""

    image: Image
    start: int
    end: int


@dataclass(frozen=True)
class Pixels:
    """What the model's processor has made of an image."""

    content: bytes  # for `tower_inputs`
    columns: int = 0  # of its grid of tokens, for a model whose RoPE counts them


class Generator(Protocol):
    async def generate(self, prompt: list[int], sampling: Sampling, images: Sequence[Placed] = ()) -> Reply: ...

    async def parse(self, request: dict[str, Any]) -> dict[str, Any]: ...


@dataclass(frozen=True)
class TrainingSample:
    """One sequence to train on. `logprobs` and `loss_mask` have an entry for each token of the reply."""

    prompt: list[int]
    reply: Sequence[int]  # the ids that were sampled, which encoding their text again might not give
    logprobs: Sequence[float]  # the generator's; none for a reply from the data
    loss_mask: list[bool] | None = None  # which tokens the model wrote, and not its environment; None: all
    experts: str | None = None  # as in a Reply
    teacher: str | None = None  # for distillation: an array of TEACHER, a row for each token of the reply
    images: tuple[Placed, ...] = ()  # counted from the prompt's first token

    @property
    def tokens(self) -> int:
        return len(self.prompt) + len(self.reply)

    @property
    def trained_tokens(self) -> int:
        return len(self.reply) if self.loss_mask is None else sum(self.loss_mask)


@dataclass(frozen=True)
class Episode:
    """One scored attempt at a task, or one row of demonstrations or pairs.

    It has several samples if its history was rewritten. A pair has two, of which the first is the chosen one.
    """

    samples: list[TrainingSample]
    version: int = 0  # of the weights that began it: the number of steps they had been trained
    truncated: bool = False
    reward: float = 0.0
    advantage: float = 0.0  # of all its samples
    graded: bool = True
    masked: bool = False  # is not trained on
    failure: str | None = None  # why it has no reward; then it is masked, and left out of its group's baseline too
    source: str = ""
    figures: dict[str, float] = field(default_factory=dict)  # what each reward function said, by the metric's name
    text: Rollout = field(default_factory=dict)  # for people to read
    main_score: float | None = None  # of a reward with several terms, what the one that judges correctness said

    @property
    def passed(self) -> bool:
        """Whether it counts as a success, for pass@k and for a prompt's pass rate."""
        return not self.failure and (self.reward if self.main_score is None else self.main_score) > 0

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote."""
        return sum(sample.trained_tokens for sample in self.samples)


Group = list[Episode]
