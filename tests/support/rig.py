"""Real vLLM replicas under a real node agent, with the test in the trainer's and the coordinator's place."""

import asyncio
import contextlib
import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tiny
from jobs import until
from slurm_rl.config import load_config, schema
from slurm_rl.config.placement import place
from slurm_rl.coordinator.episodes import Limits, RolloutRunner
from slurm_rl.coordinator.pool import Pool, Replica, open_session
from slurm_rl.data.tasks import Task
from slurm_rl.models import load_spec
from slurm_rl.preflight import prepare
from slurm_rl.rewards.scoring import Rewards
from slurm_rl.rundir.attempt import Outcome
from slurm_rl.types import Sampling
from slurm_rl.weights import transfer
from slurm_rl.weights.plan import plan_buckets
from slurm_rl.weights.shards import pack, shard_of
from slurm_rl.weights.store import host_store
from slurm_rl.weights.sync_group import SyncGroup

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
PROMPT = [tiny.BOS, *range(7, 99), *range(7, 60)]  # longer than a block of the prefix cache


class Rig:
    def __init__(self, run, attempt, bucket_elements):
        self.run, self.attempt, self.wait = run, attempt, asyncio.new_event_loop().run_until_complete
        placement = place(run.config())
        self.names, self.workers = [f"generator-{at}" for at in range(placement.replicas)], placement.gpus_per_replica
        until(
            lambda: (
                len(attempt.barrier("ready").present()) == len(self.names) or attempt.losses() or attempt.failures()
            ),
            600,
        )
        assert not attempt.losses() and not attempt.failures(), run.log(self.names[0]).read_text()[-6000:]
        self.urls = [ready["url"] for ready in attempt.barrier("ready").wait(self.names, 0)]
        spec, parallel = load_spec(run.inputs().model), run.config().generator.parallel
        self.plan = plan_buckets(spec, 1, bucket_elements)
        self.shards = [shard_of(spec, parallel, position) for position in range(self.workers)]
        self.wait(self._connect())

    async def _connect(self):
        self.session = open_session(self.attempt.secret)
        self.replicas = [Replica(name, url, self.session, 60) for name, url in zip(self.names, self.urls, strict=True)]
        stores, addresses = zip(*(host_store("127.0.0.1", 60) for _ in self.shards), strict=True)
        buckets = [dataclasses.asdict(one) for one in self.plan]
        self.offer = {"addresses": addresses, "dtype": "float32", "buckets": buckets}
        size = 1 + self.workers * len(self.replicas)
        joining = [one.connect([self.offer], 1 + at * self.workers, size) for at, one in enumerate(self.replicas)]
        forming = asyncio.to_thread(list, (SyncGroup(store, 0, 1 + len(self.replicas), DEVICE, 60) for store in stores))
        self.sync_groups, *_ = await asyncio.gather(forming, *joining)

    def all(self, calls):
        async def together():
            return await asyncio.gather(*calls)

        return self.wait(together())

    def sync(self, weights, update="drain"):
        """Returns how many bytes each worker of a replica received."""
        version = self.replicas[0].version + 1
        state = weights if isinstance(weights, dict) else weights.state_dict()
        wholes = [{name: state[name].to(DEVICE) for name in one.tensors} for one in self.plan]
        rounds = [[pack(one, shard) for shard in self.shards] for one in wholes]
        sending = asyncio.to_thread(transfer.send_each, self.sync_groups, rounds)
        sent, *received = self.all([sending, *(replica.receive(version, update) for replica in self.replicas)])
        assert received == [[[one] for one in sent]] * len(self.replicas)
        return [sum(flat.nbytes for flat in own if flat is not None) for own in zip(*rounds, strict=True)]

    def assert_serves(self, llama, temperature=1.0):
        sampling = Sampling(8, temperature, [], seed=1)
        for reply in self.all(replica.generate(PROMPT, sampling) for replica in self.replicas):
            theirs = tiny.reply_logprobs(llama, PROMPT, list(reply.tokens), temperature).tolist()
            assert list(reply.logprobs) == pytest.approx(theirs, abs=1e-4)

    def groups(self, names, seed=0, limits=Limits(256, 6), prompt=PROMPT[:4], samples=4):  # noqa: B008
        async def play():
            env = Rewards(schema.Env(), 1)
            runner = RolloutRunner(
                Pool(self.replicas), env, tiny.tokenizer(), Path(self.run.inputs().model), limits, seed
            )
            groups = await asyncio.gather(*(runner.group(Task("", "1"), prompt, samples, 1.0, name) for name in names))
            await env.close()
            return groups

        return self.wait(play())

    async def counter(self, name):
        async with self.session.get(f"{self.urls[0]}/metrics") as answer:
            return float(re.search(rf"vllm:{name}_total{{.*}} (\S+)", await answer.text())[1])

    def close(self):
        closing = (asyncio.to_thread(sync_group.close) for sync_group in self.sync_groups)
        serving = [] if self.attempt.failures() else self.replicas  # after a failure, their agent is ending them
        self.all([*closing, *(replica.disconnect() for replica in serving)])
        self.wait(self.session.close())


@contextlib.contextmanager
def serving(config, overrides, env=None, bucket_elements=100_000):
    run = prepare(load_config(config, ["model.max_seq_len=256", *overrides]))
    attempt = run.new_attempt({"nodes": {}})
    command = [sys.executable, "-m", "slurm_rl.supervisor.node", attempt.path, "generator"]
    with contextlib.ExitStack() as agents:
        for node in range(place(run.config()).generator.nodes):
            own = {"SLURM_PROCID": str(node), "NCCL_HOSTID": f"node-{node}"}
            agents.enter_context(subprocess.Popen(command, env=os.environ | own | (env or {})))
        try:
            yield (rig := Rig(run, attempt, bucket_elements))
            rig.close()
        finally:
            attempt.end(Outcome(True, "done"))
