"""POST /slurm_rl/generate: a prompt in, and its samples out as token ids with log-probs. There are further routes.

vLLM's own route builds several objects for each token, in one process. That is slower than the GPU.
"""

import asyncio
import itertools
import json
import uuid
from contextlib import aclosing
from functools import cache, partial
from typing import Any

from prometheus_client import REGISTRY
from starlette.requests import Request
from starlette.responses import Response
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerFast
from vllm.inputs.engine import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams

from slurm_rl.data.reasoning import ReplyDecoder
from slurm_rl.generator import images as kept_images
from slurm_rl.generator import scoring
from slurm_rl.generator.guard import Guard
from slurm_rl.generator.scheduler import PLAIN_REPLY, WHOLE_REPLY
from slurm_rl.runtime.concurrency import together
from slurm_rl.runtime.program import Program
from slurm_rl.types import REPLY_TYPE, array_as_text, reply_as_bytes


class Front(Guard):
    """vLLM's application, with this route, behind the guard."""

    def __init__(self, app: Any) -> None:
        super().__init__(partial(_dispatch, app))


async def _dispatch(app: Any, scope: Any, receive: Any, send: Any) -> None:
    routes: dict[str, Any] = {
        "generate": _generate,
        "drafts": _drafts,
        "lacking": kept_images.lacking,
        "images": kept_images.keep,
        "logprobs": scoring.logprobs,
        "choose": scoring.choose,
        "score": scoring.score,
    }
    if not (route := {f"/slurm_rl/{name}": one for name, one in routes.items()}.get(scope.get("path"))):
        return await app(scope, receive, send)
    body = await Request(scope, receive).json()
    arguments = [scope["app"].state.engine_client, *[send] * (route is _generate)]
    reply = asyncio.create_task(route(*arguments, **body))
    listening = asyncio.create_task(receive())  # for the client to hang up
    await asyncio.wait([reply, listening], return_when=asyncio.FIRST_COMPLETED)
    listening.cancel()
    if reply.cancel():  # which frees the GPU of a request that nobody waits for
        return None
    if (result := reply.result()) or route is not _generate:  # that one has sent its replies itself
        await Response(json.dumps(result), media_type="application/json")(scope, receive, send)


async def _generate(
    engine: Any,
    send: Any,
    prompt: list[int],
    samplings: list[dict[str, Any]],
    salt: str | None,
    prefill: str | None = None,
    images: list[list[int]] | None = None,
) -> dict[str, Any] | None:
    """Sends a reply for each of the samplings as it ends, unless the replica lacks one of the images."""
    if images and await kept_images.lacking(engine, [key for key, *_ in images]):
        return {"missing": True}
    inputs = [
        kept_images.prompt_input(prompt, images, salt) if images else tokens_input(prompt[:], cache_salt=salt)
        for _ in samplings
    ]
    start = [{"type": "http.response.start", "status": 200, "headers": [(b"content-type", REPLY_TYPE.encode())]}]
    sending = asyncio.Lock()

    async def sample(index: int, sampling: dict[str, Any]) -> None:
        answer = await (_generate_until if sampling.get("stop") else _generate_whole)(engine, inputs[index], sampling)
        text = "" if prefill is None else _decoder().for_reward(prompt, answer["tokens"], prefill)
        body = reply_as_bytes(**answer, text=text, index=index)
        async with sending:
            if start:  # only now, so that an error before any reply has its own status
                await send(start.pop())
            await send({"type": "http.response.body", "body": body, "more_body": True})

    await together(itertools.starmap(sample, enumerate(samplings)))
    await send({"type": "http.response.body"})
    return None


async def _drafts(_engine: Any) -> list[float]:
    """How often a request has brought a draft to a step so far, and how many drafted tokens were accepted."""
    samples = [sample for metric in REGISTRY.collect() for sample in metric.samples]
    names = (f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "accepted_tokens"))
    return [sum(sample.value for sample in samples if sample.name == name) for name in names]


async def _generate_whole(engine: Any, given: Any, sampling: dict[str, Any]) -> dict[str, Any]:
    plain = sampling.keys() <= {"max_tokens", "temperature", "stop_token_ids", "seed"}
    sampling.pop("stop", None)
    whole = {"output_kind": RequestOutputKind.FINAL_ONLY, "flat_logprobs": True, "detokenize": False}
    settings = SamplingParams(**sampling, **whole, logprobs=0, skip_clone=True)
    kind = PLAIN_REPLY if plain else WHOLE_REPLY
    results = engine.generate(given, settings, kind + uuid.uuid4().hex)
    (output,) = [result async for result in results][-1].outputs
    answer = {"tokens": list(output.token_ids), "finish_reason": output.finish_reason, "experts": None}
    if output.routed_experts is not None:
        answer["experts"] = array_as_text(output.routed_experts)
    return answer | {"logprobs": output.logprobs.logprobs[:] if output.logprobs else []}


async def _generate_until(engine: Any, prompt: Any, sampling: dict[str, Any]) -> dict[str, Any]:
    """Streams a reply, and ends it with the token that completes one of the strings under `stop`."""
    stops = sampling.pop("stop")
    settings = SamplingParams(**sampling, output_kind=RequestOutputKind.DELTA, detokenize=False, logprobs=0)
    answer: dict[str, Any] = {"tokens": [], "logprobs": [], "experts": None}
    stream, tail, longest = DecodeStream(prompt["prompt_token_ids"][-4:], False), "", max(map(len, stops))
    async with aclosing(engine.generate(prompt, settings, uuid.uuid4().hex)) as results:  # closing aborts the request
        async for result in results:
            (output,) = result.outputs
            for token, logprobs in zip(output.token_ids, output.logprobs or [], strict=True):
                answer["tokens"].append(token)
                answer["logprobs"].append(logprobs[token].logprob)
                tail = tail[-longest:] + (stream.step(_tokenizer().backend_tokenizer, token) or "")
                if any(stop in tail for stop in stops):
                    return answer | {"finish_reason": "stop"}
    return answer | {"finish_reason": output.finish_reason}


@cache
def _tokenizer() -> Any:
    return PreTrainedTokenizerFast.from_pretrained(Program.from_environment().inputs.model)  # as the coordinator's


@cache
def _decoder() -> ReplyDecoder:
    return ReplyDecoder(_tokenizer())
