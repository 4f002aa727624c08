"""The real coordinator, barriers, batch files and weight plan, against simulated replicas and ranks. Prints JSON.

python benchmarks/coordination.py [--gpus 16 512 4096] [--steps N] [--batch SAMPLES TOKENS] [--folder DIR]

Half of the GPUs generate, and a step has one sample for each GPU, as in the published DeepSeek-V3 run on 512.
The simulated engines take no time, so a step lasts as long as its coordination. It is on-policy, so nothing overlaps.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import random
import resource
import socket
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest import mock

import psutil
from aiohttp import web
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from slurm_rl import preflight
from slurm_rl.config import Config, load_config
from slurm_rl.config.placement import place
from slurm_rl.models import load_spec
from slurm_rl.rundir.attempt import Attempt
from slurm_rl.rundir.batch import read_batch
from slurm_rl.rundir.run import RunDir
from slurm_rl.rundir.trainer_commands import CommandChannel, stage_names
from slurm_rl.runtime import processes
from slurm_rl.supervisor import node
from slurm_rl.supervisor.watched import Watched
from slurm_rl.types import REPLY_TYPE, reply_as_bytes
from slurm_rl.weights.plan import check_offer, plan_buckets
from slurm_rl.weights.shards import narrowed, shard_of

STEP_S, VOCAB, GROUP, PROMPT_TOKENS, REPLY_TOKENS, MAX_TOKENS = 60, 128256, 16, 100, 738, 1536
COMMON = dict(vocab_size=VOCAB, max_position_embeddings=131072, eos_token_id=0)
LLAMA = dict(model_type="llama", num_hidden_layers=32, hidden_size=4096, intermediate_size=14336)
LLAMA |= dict(num_attention_heads=32, num_key_value_heads=8)
DEEPSEEK = dict(model_type="deepseek_v3", num_hidden_layers=61, hidden_size=7168, intermediate_size=18432)
DEEPSEEK |= dict(num_attention_heads=128, q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, v_head_dim=128)
DEEPSEEK |= dict(qk_rope_head_dim=64, n_routed_experts=256, num_experts_per_tok=8, n_shared_experts=1, n_group=8)
DEEPSEEK |= dict(topk_group=4, moe_intermediate_size=2048, first_k_dense_replace=3, norm_topk_prob=True)
DEEPSEEK |= dict(routed_scaling_factor=2.5)
MODELS = {"deepseek": DEEPSEEK, "llama": LLAMA}  # the largest weight plan, and the most replicas and batch files


def layout(model: str, gpus: int) -> tuple[dict[str, int], dict[str, int]]:
    """The trainer's and the generator's."""
    if model == "llama":
        return {}, {}
    if gpus < 512:  # it would not fit on so few, but its plan does
        return {"ep": 8}, {"tp": 8}
    return {"ep": 16, "pp": 16, "first_stage_layers": 3, "last_stage_layers": 2}, {"tp": 32}


def save_inputs(folder: Path) -> None:
    words = [f"w{index}" for index in range(VOCAB)]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="w1"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.WhitespaceSplit(), decoders.ByteLevel()
    for name, settings in MODELS.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(COMMON | settings))
        (folder / name / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
        tokenizer.save(str(folder / name / "tokenizer.json"))
    rows = ({"prompt": " ".join(random.choices(words, k=PROMPT_TOKENS)), "answer": "1"} for _ in range(1024))
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(
        "def score(completions, **_):\n    return [len(one) % 2 for one in completions]\n"
    )


def prepare(folder: Path, model: str, gpus: int, steps: int, batch: list[int] | None) -> RunDir:
    (trainer, generator), (samples, length) = layout(model, gpus), batch or (gpus, MAX_TOKENS)
    settings = {
        "launcher": {"extends": "slurm", "gpus_per_node": 8, "python": sys.executable},
        "run_dir": str(folder / f"{model}-{gpus}"),
        "steps": 1 + steps,
        "model": {"name": str(folder / model), "max_seq_len": length},
        "data": {"train": "prompts.jsonl", "chat_template": False},
        "env": {"name": "reward.py:score", "check": False},
        "rollout": {"prompts_per_step": samples // GROUP, "samples_per_prompt": GROUP},
        "trainer": {"nodes": gpus // 16, "parallel": trainer},
        "generator": {"nodes": gpus // 16, "parallel": generator},
        "checkpoint": {"every": None},
    }
    (folder / "config.yaml").write_text(json.dumps(settings))
    unweighted = mock.patch.multiple(preflight.model_folder, check_tensors=mock.DEFAULT, digest=lambda _: "")
    with (
        unweighted,
        mock.patch.multiple(
            preflight, check_disk=mock.DEFAULT, check_memory=lambda *_: [], warnings_about=lambda *_: []
        ),
    ):  # the folder has no weights, and nothing is saved
        run = preflight.prepare(load_config(folder / "config.yaml", []))
    assert run
    return run


class Replicas:
    """One server for all. It holds a step's last reply until the coordinator has dealt with the others, since that
    work overlaps real generation."""

    def __init__(self, config: Config, coordinator: psutil.Process, full: bool) -> None:
        self._coordinator, self._samples = coordinator, config.rollout.samples_per_step
        self._workers, self._stages = place(config).gpus_per_replica, config.trainer.parallel.pp
        self._asked, self._all_asked = 0, asyncio.Event()
        self.held: list[tuple[float, float]] = []  # for each step, the seconds and the coordinator's CPU seconds
        self._replies = []
        for _ in range(256):
            room = config.model.max_seq_len - PROMPT_TOKENS
            count = room if full else min(round(random.gammavariate(4, REPLY_TOKENS / 4)) + 1, room)
            logprobs = [-random.expovariate(1) for _ in range(count)]
            tokens = random.choices(range(VOCAB), k=count)
            text = "".join(f" {token % 1000}" for token in tokens)  # about four characters a token, as in English
            self._replies.append({"tokens": array("i", tokens), "logprobs": array("f", logprobs), "text": text})

    async def generate(self, request: web.Request) -> web.StreamResponse:
        """Each reply goes out on its own, in turn with those of the other groups."""
        count, all_asked = len((await request.json())["samplings"]), self._all_asked
        self._asked += count
        if last := not self._asked % self._samples:
            began, used = time.monotonic(), cpu_s(self._coordinator)
            all_asked.set()
            self._all_asked = asyncio.Event()
        await all_asked.wait()
        await (response := web.StreamResponse(headers={"Content-Type": REPLY_TYPE})).prepare(request)
        for index in range(count):
            if last and index == count - 1:
                await until_idle([self._coordinator, *self._coordinator.children(recursive=True), psutil.Process()])
                self.held.append((time.monotonic() - began, cpu_s(self._coordinator) - used))
            reply = random.choice(self._replies) | {"finish_reason": "stop", "experts": None, "index": index}
            await response.write(reply_as_bytes(**reply))
            await asyncio.sleep(0)
        return response

    async def call(self, request: web.Request) -> web.Response:
        receives = b"slurm_rl_receive" in (await request.read())[:100]
        return web.json_response({"results": [["0"] * self._stages if receives else None] * self._workers})


async def until_idle(watched: list[psutil.Process]) -> None:
    before = -1.0
    while (now := sum(map(cpu_s, watched))) - before > 0.015:
        before = now
        await asyncio.sleep(0.4)


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def timed[T](work: Callable[[], T]) -> tuple[T, float]:
    began = time.thread_time()
    return work(), round(time.thread_time() - began, 3)


def plan_weights(config: Config) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """Each stage's offer, and what it costs a rank and a worker, once, to work out their parts."""
    spec, parallel = load_spec(config.model.name), config.trainer.parallel
    chunks = parallel.chunks(spec.transformer["num_layers"])
    plan, plan_s = timed(lambda: plan_buckets(spec, parallel.pp, config.weights.bucket_mb * 2**19, chunks))
    shard, share_s = timed(lambda: shard_of(spec, config.generator.parallel, 0))
    own, own_s = timed(lambda: [narrowed(bucket, shard) for bucket in plan])
    _, check_s = timed(lambda: check_offer((item for one in plan for item in one.tensors.items()), spec.tensors))
    addresses = [("127.0.0.1", 0)] * place(config).gpus_per_replica
    offer = {"addresses": addresses, "device": "cuda", "dtype": "bfloat16"}
    offers = [offer | {"buckets": [asdict(one) for one in plan if one.stage == at]} for at in range(parallel.pp)]
    received = sum(sum(bucket.sizes) for bucket in own) / sum(map(math.prod, spec.tensors.values()))
    return offers, {"plan_cpu_s": round(plan_s + share_s + own_s + check_s, 3), "worker_receives": round(received, 4)}


def meet(attempt: Attempt, ranks: int) -> None:
    """What all trainer ranks do at the start, one after another: the load on the file system."""
    names = [f"trainer-rank-{rank}" for rank in range(ranks)]
    attempt.barrier("store").arrive(names[0], ("127.0.0.1", 0))
    for name in names:
        attempt.roll_call().arrive(name)
        attempt.barrier("store").wait(names[:1], 0)
    attempt.roll_call().take(names, 0)


def train(attempt: Attempt, config: Config, coordinator: psutil.Process) -> list[tuple[float, float]]:
    """Answers for all stages at once. Returns the time and the coordinator's CPU time at each sync."""
    commands, stages, marks = CommandChannel(attempt), stage_names(config.trainer.parallel.pp), []
    checksums = " ".join("0" * place(config).gpus_per_replica)
    trained = {"skipped_updates": 0, "logprob_s": 1.0, "micro_batch_tokens": config.micro_batch_tokens}
    answers = {"train": trained, "sync": checksums}
    with ThreadPoolExecutor(len(stages)) as threads:
        while True:
            command = commands.take(10 * STEP_S)
            if command.action == "train":
                read_batch(attempt.batch_path("train", command.step, 0))  # the other ranks read theirs meanwhile
            elif command.action == "sync":
                marks.append((time.monotonic(), cpu_s(coordinator)))
            elif command.action == "stop":
                status = Path(f"/proc/{coordinator.pid}/status").read_text()
                marks.append((0, int(status.partition("VmHWM:")[2].split()[0]) / 1024))
            barrier = attempt.barrier(command.action, command.step)
            list(threads.map(barrier.arrive, stages, [answers.get(command.action)] * len(stages)))
            if command.action == "stop":
                return marks


async def measure(run: RunDir, scratch: Path, full: bool) -> dict[str, Any]:
    config, attempt = run.config(), run.new_attempt({"nodes": {}})
    placement, (offers, plan) = place(config), plan_weights(config)
    _, meet_s = timed(lambda: meet(attempt, placement.trainer.gpus))
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    for index in range(placement.replicas):
        about = {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/{index}", "device": "cuda", "life": 0}
        attempt.barrier("ready").arrive(f"generator-{index}", about)

    *_, launch = node.launches(placement, "trainer", 0)
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        env = node.variables(run, attempt, "trainer", launch, scratch)
    watched = Watched(launch.name, launch.arguments, env, run.log(launch.name), scratch / launch.name, 0)
    coordinator = psutil.Process(watched.child.process.pid)
    replicas, app = Replicas(config, coordinator, full), web.Application(client_max_size=2**30)
    app.router.add_post("/{replica}/slurm_rl/generate", replicas.generate)
    app.router.add_post("/{replica}/collective_rpc", replicas.call)
    await (server := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
    await web.SockSite(server, listener, backlog=4096).start()
    try:
        while not attempt.status["programs"]:  # it is starting
            assert coordinator.status() != psutil.STATUS_ZOMBIE, run.log(launch.name).read_text()
            await asyncio.sleep(0.1)
        await until_idle([coordinator])
        for stage, offer in zip(stage_names(len(offers)), offers, strict=True):
            attempt.barrier("ready").arrive(stage, offer | {"micro_batch_tokens": config.micro_batch_tokens})
        began = time.monotonic(), cpu_s(coordinator)
        linked, warm, *_, last, (_, peak_mb) = await asyncio.to_thread(train, attempt, config, coordinator)
    finally:
        processes.stop([watched.child], 0)
        await server.cleanup()

    rows = run.metrics.read()[1:]  # the first step opens the connections
    held_s, held_cpu_s = zip(*replicas.held[1:], strict=True)
    step_cpu_s = (last[1] - warm[1]) / len(rows)
    parts = {
        "requests_s": [row["generate_s"] - held for row, held in zip(rows, held_s, strict=True)],
        "batch_s": [row["step_s"] - row["generate_s"] - row["sync_s"] for row in rows],
        "sync_s": [row["sync_s"] for row in rows],
    }
    return {
        "replicas": placement.replicas,
        "batch_files": placement.data_parallel,
        "tokens": round(fmean(row["tokens"] for row in rows)),
        "critical_s": round(median(map(sum, zip(*parts.values(), strict=True))), 3),
        **{name: round(median(times), 3) for name, times in parts.items()},
        "critical_cpu_s": round(step_cpu_s - fmean(held_cpu_s), 3),
        "step_cpu_s": round(step_cpu_s, 3),
        "cpu_us_per_token": round(1e6 * step_cpu_s / fmean(row["tokens"] for row in rows), 3),
        "peak_mb": round(peak_mb),
        "link_s": round(linked[0] - began[0], 3),
        "link_cpu_s": round(linked[1] - began[1], 3),
        "meet_cpu_s": meet_s,
    } | plan


def lateness(attempt: Attempt, number: int) -> float:
    """A barrier is polled less often the longer it takes. This is how late it is seen after about half a step."""
    barrier = attempt.barrier("late", number)
    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(barrier.take, ["member"], STEP_S)
        time.sleep(STEP_S / 2 + random.uniform(-1, 1))
        barrier.arrive("member")
        arrived = time.monotonic()
        seen.result()
        return time.monotonic() - arrived


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[16, 512, 4096], choices=[2**n for n in range(4, 14)])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--steps", type=int, choices=range(1, 100), metavar="N", default=3)
    parser.add_argument("--batch", type=int, nargs=2, metavar=("SAMPLES", "TOKENS"), help="a step of this size instead")
    parser.add_argument("--folder", help="on the file system to measure; by default the temporary one")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    random.seed(0)
    results: dict[str, dict[int, Any]] = {model: {} for model in arguments.models}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name, ThreadPoolExecutor(8) as threads:
        save_inputs(folder := Path(name).absolute())
        late = threads.map(lateness, [Attempt.create(folder / "waiting", {})] * 8, range(8))
        for model, by_size in results.items():
            for gpus in dict.fromkeys(arguments.gpus):
                with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
                    run = prepare(folder, model, gpus, arguments.steps, arguments.batch)
                    by_size[gpus] = asyncio.run(measure(run, Path(scratch), bool(arguments.batch)))
                    print(model, gpus, by_size[gpus])
        late_s = 2 * fmean(late)  # the trainer waits for the batch, and the coordinator for the trainer
    for figures in (one for by_size in results.values() for one in by_size.values()):
        figures["percent_of_step"] = round(100 * (figures["critical_s"] + late_s) / STEP_S, 2)
    print(json.dumps({"cores": os.cpu_count(), "load": os.getloadavg()[0], "late_s": round(late_s, 3), **results}))


if __name__ == "__main__":
    main()
