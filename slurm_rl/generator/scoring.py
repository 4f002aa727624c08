"""What a hosted model answers: a teacher's log-probs, a judge's chances for each score, and a reward model's score."""

import math
import uuid
from typing import Any

import numpy as np
from vllm.inputs.engine import tokens_input
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import RequestOutputKind, SamplingParams

from slurm_rl.types import TEACHER, array_as_text

_ONE_TOKEN = {"max_tokens": 1, "output_kind": RequestOutputKind.FINAL_ONLY, "detokenize": False}


async def logprobs(engine: Any, tokens: list[int], count: int, top_k: int) -> str:
    """An array of TEACHER for the last `count` tokens."""
    last = engine.model_config.get_vocab_size() - 1  # the student's embedding may be padded further
    settings = SamplingParams(**_ONE_TOKEN, temperature=0, prompt_logprobs=top_k, flat_logprobs=True)
    results = engine.generate(tokens_input([min(token, last) for token in tokens]), settings, uuid.uuid4().hex)
    flat, rows = [result async for result in results][-1].prompt_logprobs, np.empty((count, 1 + top_k), TEACHER)
    for name, values in ("id", flat.token_ids), ("logprob", flat.logprobs):
        rows[name] = np.reshape(values[:], (len(tokens) - 1, 1 + top_k))[-count:]
    return array_as_text(rows)


async def choose(engine: Any, prompt: list[int], choices: list[int]) -> list[float]:
    """The probability of each of these tokens to come next, if one of them must."""
    settings = SamplingParams(**_ONE_TOKEN, allowed_token_ids=choices, logprobs=len(choices))
    results = engine.generate(tokens_input(prompt), settings, uuid.uuid4().hex)
    ((found,),) = (output.logprobs for output in [result async for result in results][-1].outputs)
    return [math.exp(found[choice].logprob) for choice in choices]


async def score(engine: Any, prompt: list[int]) -> float:
    settings = PoolingParams(task="classify", use_activation=False)
    results = engine.encode(tokens_input(prompt), settings, uuid.uuid4().hex)
    return [result async for result in results][-1].outputs.data.item()
