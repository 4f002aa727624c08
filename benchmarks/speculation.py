"""Replicas with and without a draft on one GPU, which take the same bursts in turn. Prints JSON.

python benchmarks/speculation.py MODEL DRAFT gsm8k/train.jsonl [--drafts '{tokens: 3}' '{tokens: 5}'] [--llama-8b]

A burst is groups of eight samples of GSM8K problems at temperature 1, and is timed until its longest reply has ended.
Rounding lets the two sides' replies drift apart, so `speed_up` compares the seconds for each token of the longest.
`--llama-8b` adds the time of a step at that shape, with dummy weights and an EAGLE-3 head of the published size.
"""

import argparse
import asyncio
import contextlib
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapes
import torch
from generation import replica_of
from safetensors.torch import save_file
from transformers import AutoTokenizer

from slurm_rl.coordinator.pool import Replica, open_session
from slurm_rl.models import drafts, load_spec
from slurm_rl.models.folder import stop_tokens
from slurm_rl.types import Reply, Sampling

HELD_OUT, GROUP, LONGEST, CONTEXT = 512, 8, 1024, 1408
Address = tuple[str, str]


@dataclass(frozen=True)
class Played:
    replies: list[Reply]
    seconds: float
    drafts: float
    accepted: float


def problems(model: Path, gsm8k: Path) -> list[list[int]]:
    asked = (json.loads(line)["question"] + "\nThink step by step." for line in gsm8k.read_text().splitlines())
    chats, tokenizer = [[{"role": "user", "content": one}] for one in asked], AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def on_gsm8k(model: Path, cache_gib: float) -> list[str]:
    options = {"load_format": "auto", "kv_cache_memory_bytes": int(cache_gib * 2**30), "gpu_memory_utilization": 0.02}
    options |= {"max_num_seqs": 512, "max_num_batched_tokens": 8192}
    return [f"model.name={model}", f"model.max_seq_len={CONTEXT}", f"generator.vllm={json.dumps(options)}"]


def play(address: Address, prompts: list[list[int]], model: Path | None, seed: int, most: int = LONGEST) -> Played:
    """Without a model, which names the tokens that end a reply, each has `most`."""
    stops = sorted(stop_tokens(model)) if model else []

    async def burst() -> Played:
        async with open_session(address[1]) as session:
            await (replica := Replica("replica", address[0], session, 3600)).new_drafts()
            began = time.monotonic()
            calls = (replica.generate(one, Sampling(most, 1.0, stops, seed + at)) for at, one in enumerate(prompts))
            replies = await asyncio.gather(*calls)
            return Played(replies, time.monotonic() - began, *await replica.new_drafts())

    return asyncio.run(burst())


def bursts(sides: dict[str, Address], model: Path, prompts: list[list[int]], size: int, repeats: int) -> dict[str, Any]:
    played: dict[str, list[Played]] = {name: [] for name in sides}
    for repeat in range(repeats):
        asked = [prompts[(repeat * (size + GROUP) + at) // GROUP % HELD_OUT] for at in range(size)]
        for name, address in sides.items():
            played[name].append(play(address, asked, model, 1000 * repeat))
    figures: dict[str, Any] = {}
    plain = [reply.tokens for one in played["plain"] for reply in one.replies]
    for name, own in played.items():
        tokens, seconds = [reply.tokens for one in own for reply in one.replies], sum(one.seconds for one in own)
        longest = sum(max(len(reply.tokens) for reply in one.replies) for one in own)
        row = figures[name] = {"seconds": seconds / repeats, "longest": longest / repeats}
        row |= {"mean_reply": sum(map(len, tokens)) / len(tokens), "ms_a_token": 1000 * seconds / longest}
        if name != "plain":
            row["speed_up"] = figures["plain"]["ms_a_token"] / row["ms_a_token"]
            row["acceptance_length"] = 1 + sum(one.accepted for one in own) / (sum(one.drafts for one in own) or 1)
            row["same_first_16"] = sum(a[:16] == b[:16] for a, b in zip(tokens, plain, strict=True)) / len(plain)
    return {"requests": size, "repeats": repeats} | {name: rounded(row) for name, row in figures.items()}


def rounded(figures: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 3) for name, value in figures.items()}


def llama_8b(folder: Path) -> dict[str, list[str]]:
    """The overrides of both sides. The head is all zeros."""
    model, head = shapes.save_hollow(folder / "llama-8b", shapes.LLAMA_8B), folder / "head"
    head.mkdir()
    settings = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
    (head / "config.json").write_text(json.dumps(settings))
    save_file({"midlayer.hidden_norm.weight": torch.zeros(1)}, head / "model.safetensors")
    sizes = drafts.eagle3(head, load_spec(model)).items()
    zeros = {name: torch.zeros(size, dtype=torch.long if name == "d2t" else torch.bfloat16) for name, size in sizes}
    save_file(zeros, head / "model.safetensors")
    plain = [*on_gsm8k(model, 7), "generator.vllm.load_format=dummy", "generator.vllm.max_num_seqs=128"]
    return {"8b-plain": plain, "8b-draft": [*plain, f"generator.draft.name={head}"]}


def step_ms(address: Address, requests: int) -> float:
    """With about 1,100 tokens in each request's cache. A first burst computes the prompts."""
    prompts = [random.Random(at // GROUP).choices(range(2, 128000), k=1000) for at in range(requests)]
    _, short, long = (play(address, prompts, None, 0, most) for most in (8, 8, 208))
    steps = [one.drafts / requests or len(one.replies[0].tokens) for one in (short, long)]
    return round(1000 * (long.seconds - short.seconds) / (steps[1] - steps[0]), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "draft", "gsm8k"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--drafts", nargs="+", default=["{tokens: 3}"], help="values of generator.draft")
    parser.add_argument("--requests", type=int, nargs="+", default=[8, 32, 128], help="in a burst")
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--cache-gib", type=float, default=3)
    parser.add_argument("--llama-8b", action="store_true")
    given = parser.parse_args()
    settings = {"plain": (plain := on_gsm8k(given.model, given.cache_gib))}
    settings |= {one: [*plain, f"generator.draft={one}", f"generator.draft.name={given.draft}"] for one in given.drafts}
    with contextlib.ExitStack() as exits, ThreadPoolExecutor(16) as threads:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory()))

        def start(overrides: list[str]) -> Address:
            return exits.enter_context(replica_of(Path(tempfile.mkdtemp(dir=folder)), overrides))

        large = llama_8b(folder) if given.llama_8b else {}
        starting = {name: threads.submit(start, overrides) for name, overrides in (settings | large).items()}
        prompts, sides = problems(given.model, given.gsm8k), {name: one.result() for name, one in starting.items()}
        small = {name: sides[name] for name in settings}
        for address in small.values():  # warms up
            play(address, prompts[HELD_OUT : HELD_OUT + 80], given.model, 0, 160)
        for size in given.requests:
            print(json.dumps(bursts(small, given.model, prompts, size, given.repeats)), flush=True)
        for requests in (1, 8, 32, 64) if large else ():
            print(
                json.dumps({"requests": requests} | {name: step_ms(sides[name], requests) for name in large}),
                flush=True,
            )


if __name__ == "__main__":
    main()
