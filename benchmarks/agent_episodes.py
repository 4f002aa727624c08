"""How long generators and the trainer wait under 1,024 concurrent episodes, with each way of overlapping them.

python benchmarks/agent_episodes.py [--ways drain keep_cache streaming older]

Real: the coordinator's loop, batches, routing, environments, chat endpoint over HTTP, chat template and tokenizer.
Simulated, by sleeping for the times below: the replicas, the trainer, the weight sync and the tools. The
clock is simulated too: the coordinator's own work takes no time on it, and is reported as `coordinator_cores`.
"""

import argparse
import asyncio
import contextlib
import json
import math
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import aiohttp
import virtual_time

from slurm_rl.agents import Context, Environment, Policy, Task
from slurm_rl.agents.runner import EpisodeRunner
from slurm_rl.config import load_config, yaml_text
from slurm_rl.coordinator.__main__ import open_tokenizer
from slurm_rl.coordinator.batches import RolloutSource
from slurm_rl.coordinator.clock import Clock
from slurm_rl.coordinator.episodes import Limits, RolloutRunner
from slurm_rl.coordinator.loop import Loop
from slurm_rl.coordinator.pool import Pool
from slurm_rl.coordinator.prefetch import Prefetcher
from slurm_rl.loggers.reporter import Reporter
from slurm_rl.rundir.run import RunDir
from slurm_rl.types import Episode, Reply, Sampling

MODEL, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
WAYS = {  # rollout.weight_update, rollout.max_age and trainer.streaming
    "drain": ("drain", 1, True),
    "keep_cache": ("keep_cache", 1, False),
    "streaming": ("keep_cache", 1, True),
    "older": ("keep_cache", 2, True),
}


@dataclass(frozen=True)
class Workload:
    episodes: int = 1024  # of a step, and at a time
    steps: int = 4  # that are measured, after the first
    max_turns: int = 14  # uniform from 2
    turn_tokens: int = 150
    tool_median_s: float = 2.0  # log-normal
    tool_sigma: float = 1.3
    tool_limit_s: float = 60.0
    replicas: int = 8
    slots: int = 64  # requests that a replica runs at a time
    token_s: float = 0.02
    prefill_token_s: float = 0.0001
    train_s: float = 60.0  # for a mean batch at once
    part_s: float = 2.0  # more, for each part of it that comes early
    sync_s: float = 15.0


class Gauge:
    """Integrates a count over time."""

    def __init__(self) -> None:
        self.now = self.peak = 0
        self.since, self.area, self.empty_s = time.monotonic(), 0.0, 0.0

    def add(self, change: int) -> "Gauge":
        passed = time.monotonic() - self.since
        self.since += passed
        self.area += passed * self.now
        self.empty_s += passed * (not self.now)
        self.now += change
        self.peak = max(self.peak, self.now)
        return self


class Replica:
    """Its speed does not depend on its load. It pauses for a sync, after which each episode is computed anew."""

    serving = True

    def __init__(self, load: Workload, tokens: list[int]) -> None:
        self.load, self.tokens, self.groups, self.version = load, tokens, 0, 0
        self.slots, self.busy, self.awake = asyncio.Semaphore(load.slots), Gauge(), asyncio.Event()
        self.cached: dict[int, int] = {}  # lengths, by the seed of the episode's next turn

    async def generate(self, prompt: list[int], sampling: Sampling, *_: object) -> Reply:
        version, new = self.version, len(prompt) - self.cached.pop(sampling.seed, 0)
        left_s = new * self.load.prefill_token_s + len(self.tokens) * self.load.token_s
        async with self.slots:
            for _ in range(4):
                await self.awake.wait()
                self.busy.add(1)
                await asyncio.sleep(left_s / 4)
                self.busy.add(-1)
        if version == self.version:
            self.cached[sampling.seed + 1] = len(prompt) + len(self.tokens)
        return Reply(self.tokens, [-1.0] * len(self.tokens), False, version)


class Measured(Exception):
    pass


class Engines:
    extra_gpus, version, trainer_is_busy, tokens_at_once = 0, 0, False, 8 * 16384

    def __init__(self, load: Workload, replicas: list[Any]) -> None:
        self.load, self.pool, self.marks = load, Pool(replicas), []

    async def train(self, step: int, episodes: list[Episode]) -> dict[str, float]:
        mean_tokens = self.load.episodes * (1 + self.load.max_turns / 2) * self.load.turn_tokens
        await asyncio.sleep(self.load.train_s * sum(one.length for one in episodes) / mean_tokens)
        return {"skipped_updates": 0}

    async def train_rest(self, step: int, updates: list[list[Episode]], _scale: float) -> dict[str, float]:
        return await self.train(step, updates[0])

    async def train_early(self, step: int, _action: str, updates: list[list[Episode]]) -> None:
        await self.train(step, updates[0])
        await asyncio.sleep(self.load.part_s)

    async def sync(self, version: int) -> None:
        for replica in self.pool.replicas:
            replica.awake.clear()
        await asyncio.sleep(self.load.sync_s if version else 0)
        for replica in self.pool.replicas:
            replica.version, replica.cached = version, {}
            replica.awake.set()
        gauges = [replica.busy.add(0) for replica in self.pool.replicas]
        area, empty_s = sum(one.area for one in gauges), sum(one.empty_s for one in gauges)
        self.marks.append((time.monotonic(), time.process_time(), area, empty_s))
        if version > self.load.steps:
            raise Measured


class Agent(Environment):
    async def run(self, policy: Policy) -> float:
        shared, endpoint, messages = self.context.shared, await policy.endpoint(), await self.start()
        load, draw = shared["load"], random.Random(next(shared["seeds"]))  # the same episodes for every way
        url, headers = f"{endpoint.base_url}/chat/completions", {"Authorization": f"Bearer {endpoint.api_key}"}
        shared["episodes"].add(1)
        for _ in range(draw.randint(2, load.max_turns)):
            async with shared["http"].post(url, json={"messages": messages}, headers=headers) as answer:
                messages.append((await answer.json())["choices"][0]["message"])
            tool_s = draw.lognormvariate(math.log(load.tool_median_s), load.tool_sigma)
            await asyncio.sleep(min(tool_s, load.tool_limit_s))
            messages.append({"role": "user", "content": "test_parse.py::test_dates PASSED\n" * 20})
        shared["episodes"].add(-1)
        return draw.random()


async def measure(load: Workload, way: str, model: Path, folder: str) -> dict[str, Any]:
    update, age, streams = WAYS[way]
    rollout = {"prompts_per_step": load.episodes // GROUP, "samples_per_prompt": GROUP, "max_new_tokens": None}
    overrides = [f"rollout={json.dumps(rollout | {'max_age': age, 'weight_update': update})}", "steps=1000"]
    overrides += ["algorithm={mismatch: plain, std: group, kl_coef: 0}"]  # as MLPerf's, in what streaming depends on
    overrides += [f"env={{environment: 'benchmark:Agent', concurrency: {load.episodes}}}"]
    overrides += ["model.max_seq_len=16384", "trainer.micro_batch_tokens=null", "checkpoint.every=null"]
    config, run = load_config("quickstart", overrides), RunDir(Path(folder))
    tokenizer = open_tokenizer(str(model))
    (run.path / "config.yaml").write_text(yaml_text.dump(config.model_dump()))
    tokens = [*tokenizer.encode(" so" * (load.turn_tokens - 1)), tokenizer.eos_token_id]
    engines = Engines(load, [Replica(load, tokens) for _ in range(load.replicas)])
    tasks = [(Task("Repair it. " * 200, "", "main"), [])] * (load.episodes * (load.steps + 1 + age))

    context = Context(config, run, shared={"load": load, "episodes": Gauge(), "seeds": iter(range(len(tasks)))})
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
    context.shared["http"] = await context.exits.enter_async_context(session)
    episode_runner = EpisodeRunner(context, tokenizer, {"main": (Agent, config.env)})
    runner = RolloutRunner(
        engines.pool, None, tokenizer, model, Limits(config.model.max_seq_len, None), 0, episode_runner
    )
    clock = Clock(SimpleNamespace(ending=None), 0, None)
    reporter = Reporter(run, config)
    async with asyncio.TaskGroup() as group:
        batches = Prefetcher(config, RolloutSource(config, runner, tasks, 0), streams=streams)
        with contextlib.suppress(Measured):
            await Loop(config, run, engines, batches, [], reporter, clock, group).run(0)
        batches.cancel()
    await episode_runner.close()
    reporter.close()

    seconds, cpu_s, area, empty_s = (b - a for a, b in zip(engines.marks[1], engines.marks[-1], strict=True))
    rows = run.metrics.read()[1:]
    return {
        "step_s": seconds / load.steps,
        "trainer_idle_share": sum(row["generate_s"] - row.get("overlapped_s", 0) for row in rows) / seconds,
        "waiting_share": sum(row["generate_s"] for row in rows) / seconds,  # for the batch, with or without parts
        "trainer_left_s": sum(row["step_s"] - row["generate_s"] - row["sync_s"] for row in rows) / load.steps,
        "replicas_idle_share": empty_s / seconds / load.replicas,
        "slots_idle_share": 1 - area / seconds / load.replicas / load.slots,
        "peak_episodes": context.shared["episodes"].peak,
        "failed_episodes": sum(row["reward_failures"] for row in run.metrics.read()),
        "coordinator_cores": cpu_s / seconds,  # with the agents' side of each request
        "coordinator_peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def one(load: Workload, way: str, model: Path) -> dict[str, Any]:
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)  # as in a job
    with tempfile.TemporaryDirectory() as folder:
        return virtual_time.run(measure(load, way, model, folder))


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Workload):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    given = vars(parser.parse_args())
    ways, load = given.pop("ways"), Workload(**given)
    if load.steps < 1 or load.episodes % GROUP:
        parser.error(f"--steps must be at least 1, and --episodes a multiple of {GROUP}")
    model = Path(snapshot_download(MODEL, allow_patterns=["*config.json", "token*.json"]))
    with ProcessPoolExecutor(len(ways)) as pool:
        results = {way: pool.submit(one, load, way, model) for way in ways}
    print(json.dumps({"simulated": asdict(load)} | {key: value.result() for key, value in results.items()}, indent=1))


if __name__ == "__main__":
    main()
