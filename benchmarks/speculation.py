"""Replicas with and without a draft on one GPU, which take the same bursts in turn. Prints JSON.

python benchmarks/speculation.py MODEL gsm8k/train.jsonl [--head FOLDER] [--drafts '{tokens: 3}' ...]
python benchmarks/speculation.py llama-8b

Without `--head`, an EAGLE-3 head is trained while the replicas start, on the model's replies to other problems.
A burst is groups of eight samples of GSM8K problems at temperature 1, and is timed until its longest reply has ended.
Rounding lets the two sides' replies drift apart, so `speed_up` compares the seconds for each token of the longest.
`llama-8b` gives the time of a step at that shape, with dummy weights and an EAGLE-3 head of the published size.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapes
import small_head
import torch
from generation import replica_of
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from slurm_rl.coordinator.pool import Replica, open_session
from slurm_rl.models import drafts, load_spec
from slurm_rl.models.folder import stop_tokens
from slurm_rl.types import Reply, Sampling

HELD_OUT, GROUP, LONGEST, CONTEXT = 512, 8, 1024, 1408
AT_ONCE = 2816  # of the replies to train on. Their cache takes tens of GiB for SmolLM2-360M.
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
    plain = [*on_gsm8k(model, 2), "generator.vllm.load_format=dummy", "generator.vllm.max_num_seqs=32"]
    return {"8b-plain": plain, "8b-draft": [*plain, f"generator.draft.name={head}"]}


def step_ms(address: Address, requests: int) -> float:
    """With about 1,100 tokens in each request's cache. A first burst computes the prompts."""
    prompts = [random.Random(at // GROUP).choices(range(2, 128000), k=1000) for at in range(requests)]
    _, short, long = (play(address, prompts, None, 0, most) for most in (8, 8, 108))
    steps = [one.drafts / requests or len(one.replies[0].tokens) for one in (short, long)]
    return round(1000 * (long.seconds - short.seconds) / (steps[1] - steps[0]), 3)


def trained_head(policy: Any, prompts: list[list[int]], seconds: float) -> small_head.Head:
    began = time.monotonic()
    sampled = (small_head.sample(policy, list(some), small_head.WINDOW) for some in itertools.batched(prompts, AT_ONCE))
    sequences = sorted(itertools.chain(*sampled), key=len)
    torch.cuda.empty_cache()
    print(json.dumps({"sampling_s": round(time.monotonic() - began, 1)}), flush=True)
    head, figures = small_head.train(policy, sequences, seconds)
    torch.cuda.empty_cache()
    print(json.dumps(figures), flush=True)
    return head


async def reload_draft(address: Address) -> None:
    async with open_session(address[1]) as session:
        await session.post(
            f"{address[0]}/collective_rpc", json={"method": "slurm_rl_read_draft"}, raise_for_status=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("gsm8k", type=Path, nargs="?")
    parser.add_argument("--head", type=Path, help="an EAGLE-3 head for the model")
    parser.add_argument("--replies", type=int, default=2 * AT_ONCE, help="to train a head on")
    parser.add_argument("--seconds", type=float, default=45, help="of training")
    parser.add_argument("--drafts", nargs="+", default=["{tokens: 3}"], help="values of generator.draft")
    parser.add_argument("--requests", type=int, nargs="+", default=[8, 32, 128], help="in a burst")
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--cache-gib", type=float, default=3)
    given = parser.parse_args()
    with contextlib.ExitStack() as exits, ThreadPoolExecutor(16) as threads:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory()))
        head, plain = given.head or folder / "trained", on_gsm8k(given.model, given.cache_gib)
        drafting = {one: [*plain, f"generator.draft={one}", f"generator.draft.name={head}"] for one in given.drafts}

        def start(overrides: list[str]) -> Address:
            return exits.enter_context(replica_of(Path(tempfile.mkdtemp(dir=folder)), overrides))

        if str(given.model) == "llama-8b":
            large = dict(zip(settings := llama_8b(folder), threads.map(start, settings.values()), strict=True))
            for requests in 1, 8, 32:
                steps = {name: step_ms(address, requests) for name, address in large.items()}
                print(json.dumps({"requests": requests, "step_ms": steps}), flush=True)
            return
        if not given.head:  # the replicas start with an untrained one
            policy = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16).requires_grad_(False)
            small_head.save(small_head.Head(policy, torch.arange(small_head.VOCAB)), given.model, head)
        starting = {name: threads.submit(start, overrides) for name, overrides in ({"plain": plain} | drafting).items()}
        prompts = problems(given.model, given.gsm8k)
        if not given.head:
            asked = list(itertools.islice(itertools.cycle(prompts[HELD_OUT:]), given.replies))
            small_head.save(trained_head(policy.to(small_head.DEVICE), asked, given.seconds), given.model, head)
        sides = {name: one.result() for name, one in starting.items()}
        for name in drafting if not given.head else ():
            asyncio.run(reload_draft(sides[name]))
        warming = prompts[HELD_OUT : HELD_OUT + 48], given.model, 0, 200
        list(threads.map(lambda address: play(address, *warming), sides.values()))
        print(json.dumps({"card": torch.cuda.is_available() and torch.cuda.get_device_name()}), flush=True)
        for size in given.requests:
            print(json.dumps(bursts(sides, given.model, prompts, size, given.repeats)), flush=True)


if __name__ == "__main__":
    main()
