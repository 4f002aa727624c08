"""How much of the trainer's work is left when a step's last reply ends. Prints JSON.

python benchmarks/streaming.py [KEY=VALUE ...] [--real-trainer] [--cases published ...]

A step of Llama-3.1-8B is on-policy, with 2,048 samples, a KL penalty and one update, on 8 replicas and 8 trainer ranks.
The coordinator's batches, parts and packing are real. Replicas and trainer are simulated, at the rates that
generation.py and training.py measured on an H100. With --real-trainer, one rank of Llama-3.2-1B's shape trains the
fullest shard of each part, its collectives take no time, and the replicas are as much faster as that model is smaller.
"""

import argparse
import asyncio
import itertools
import json
import math
import queue
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import shapes
import virtual_time

from slurm_rl.config import Config, load_config
from slurm_rl.coordinator.batches import RolloutSource
from slurm_rl.coordinator.clock import Clock
from slurm_rl.coordinator.packing import pack_updates
from slurm_rl.coordinator.prefetch import Prefetcher
from slurm_rl.coordinator.step_record import timed
from slurm_rl.coordinator.streaming import Streamer
from slurm_rl.data.tasks import Task
from slurm_rl.rundir.batch import Update
from slurm_rl.types import Episode, Group, TrainingSample

RANKS, REPLICAS, SAMPLES, PROMPT, MEAN, VOCAB = 8, 8, 2048, 127, 1019, 2048
DECODE_S, REQUEST_S = 6.5e-3, 55e-6  # a replica's step, and each request in it
LOGPROB_S, TRAIN_S = 24.7e-6, 78.5e-6  # a token in one pass
REFERENCE_S, SIZE_RATIO = 0.64, 8.03 / 1.24  # 16 GB from the host at an assumed 25 GB/s; of the two models
CASES = {  # a group's size, the limit on a reply, and the correlation of the lengths within a group
    "published": (32, 3969, 0.0),
    "alike": (32, 3969, 0.8),
    "groups-of-8": (8, 3969, 0.0),
    "uncut": (32, 16257, 0.0),
    "alike-uncut": (32, 16257, 0.8),
}


def reply_lengths(size: int, limit: int, correlation: float) -> np.ndarray:
    """Groups x size exponential lengths. Their order is that of normal scores, which a group shares in part."""
    rng, lengths = np.random.default_rng(0), np.sort(shapes.reply_lengths(SAMPLES, MEAN, limit))
    shared, own = rng.normal(size=(SAMPLES // size, 1)), rng.normal(size=(SAMPLES // size, size))
    scores = correlation**0.5 * shared + (1 - correlation) ** 0.5 * own
    return lengths[scores.ravel().argsort().argsort()].reshape(-1, size)


class Replicas:
    def __init__(self, lengths_GS: np.ndarray, speed: float) -> None:
        rng, self._groups, self._ends_s = np.random.default_rng(0), [], []
        for number, lengths_S in enumerate(lengths_GS):
            prompt, *replies = (rng.integers(VOCAB, size=one).tolist() for one in (PROMPT, *lengths_S))
            samples = (TrainingSample(prompt, reply, [-12.0] * len(reply)) for reply in replies)
            self._groups.append([Episode([one], reward=rng.random()) for one in samples])
            decoded = lengths_GS[number % REPLICAS :: REPLICAS].clip(max=lengths_S.max()).sum()
            self._ends_s.append((DECODE_S * lengths_S.max() + REQUEST_S * decoded) / speed)

    async def group(self, task: Task, prompt: list[int], *_: Any) -> Group:
        await asyncio.sleep(self._ends_s[prompt[0]])
        return self._groups[prompt[0]]


class Engines:
    """Packs as the coordinator does, and hands the fullest shard of each update to a trainer."""

    def __init__(self, config: Config, trainer: Any) -> None:
        self._config, self._trainer, self.tokens_at_once = config, trainer, RANKS * config.micro_batch_tokens
        self.parts = 0

    async def train(self, step: int, episodes: list[Episode]) -> None:
        await self.train_rest(step, list(itertools.batched(episodes, self._config.batch_size)), 1.0)

    async def train_early(self, _step: int, action: str, updates: Sequence[Sequence[Episode]]) -> None:
        self.parts += 1
        await self._trainer.work(self._config, action, await asyncio.to_thread(self._packed, updates), 1.0)

    async def train_rest(self, _step: int, updates: Sequence[Sequence[Episode]], scale: float) -> None:
        await self._trainer.work(self._config, "train", await asyncio.to_thread(self._packed, updates), scale)

    def _packed(self, updates: Sequence[Sequence[Episode]]) -> list[Update]:
        penalised = self._config.algorithm.trains_every_sample
        shards = pack_updates(updates, RANKS, self._config.micro_batch_tokens, penalised=penalised)
        return [max(update, key=tokens) for update in zip(*shards, strict=True)]


def tokens(update: Update) -> int:
    return sum(len(pack.tokens_T) for pack in update)


class SimulatedTrainer:
    speed, run, _scored = 1.0, staticmethod(virtual_time.run), 0

    async def work(self, config: Config, action: str, updates: list[Update], _scale: float) -> None:
        reference, own = config.algorithm.needs_reference, sum(map(tokens, updates))
        seconds = LOGPROB_S * (own * reference + sum(map(tokens, updates[1:]))) + REFERENCE_S * (reference and own > 0)
        trained = {"score": 0, "accumulate": own, "train": own + self._scored}[action]
        self._scored += own - trained
        await asyncio.sleep(seconds + TRAIN_S * trained)


class RealTrainer:
    """Trains in the main thread, which Megatron has been set up in, while the coordinator runs in another."""

    speed = SIZE_RATIO

    def __init__(self, policy: Any) -> None:
        self._policy, self._early, self._jobs = (
            policy,
            None,
            queue.Queue[tuple[Callable[[], Any], Future[Any]] | None](),
        )

    async def work(self, config: Config, action: str, updates: list[Update], scale: float) -> None:
        from slurm_rl.algorithms.losses import Loss
        from slurm_rl.trainer.step import EarlyWork, start_step, train_step

        early, policy, algorithm = self._early or EarlyWork(), self._policy, config.algorithm
        early.advantage_scale, self._early, loss = scale, None if action == "train" else early, Loss.shipped(algorithm)

        def job() -> None:
            if action == "train":
                assert not train_step(policy, updates, algorithm, 1e-7, 1, loss, early)["skipped_updates"]
            else:
                start_step(policy, updates, algorithm, 1, loss, early, sums=action == "accumulate")

        self._jobs.put((job, done := Future[None]()))
        await asyncio.wrap_future(done)

    def run[T](self, step: Coroutine[Any, Any, T]) -> T:
        results = []

        def coordinate() -> None:
            try:
                results.append(asyncio.run(step))
            finally:
                self._jobs.put(None)

        threading.Thread(target=coordinate, daemon=True).start()
        for job, done in iter(self._jobs.get, None):
            done.set_result(job())
        return results[0]


@contextmanager
def real_trainer(config: Config) -> Iterator[RealTrainer]:
    import imagined

    from slurm_rl.trainer.policy import Policy

    with imagined.first_of(RANKS, config.trainer.parallel) as ranks, tempfile.TemporaryDirectory() as folder:
        (shapes.LLAMA_1B if ranks.device.type == "cuda" else shapes.TINY).save_pretrained(folder)
        trainer = RealTrainer(Policy(Path(folder), config.trainer, ranks, 1.0, reference=True))
        for length in 2, 100:  # a kernel may be compiled again when it meets a second size
            trainer.run(one_step(config, trainer, np.full((SAMPLES // 32, 32), length), streams=False))
        yield trainer


async def one_step(config: Config, trainer: Any, lengths_GS: np.ndarray, *, streams: bool) -> dict[str, float]:
    prompts: Any = [(Task("", ""), [number]) for number in range(len(lengths_GS))]
    replicas = Replicas(lengths_GS, trainer.speed if streams else math.inf)  # the trainer would only wait for them
    source, engines = RolloutSource(config, replicas, prompts, 0), Engines(config, trainer)
    clock, row = Clock(SimpleNamespace(ending=None), 0, None), {}
    streamer = Streamer(config, engines, Prefetcher(config, source, streams=streams), clock, 1)
    batch = await streamer.receive(row)
    with timed(row, "step_s"):
        await streamer.train(batch)
    return row | {"left_s": row["step_s"] - row["generate_s"], "parts": engines.parts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="of the config, such as trainer.batch_size=512")
    parser.add_argument("--real-trainer", action="store_true")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given = parser.parse_args()

    def config_of(size: int, limit: int) -> Config:
        settings = f"""algorithm.std=group algorithm.kl_coef=0.01 rollout.max_age=0 trainer.batch_size=null
            rollout.prompts_per_step={SAMPLES // size} rollout.samples_per_prompt={size}
            model.max_seq_len={PROMPT + limit} trainer.micro_batch_tokens={PROMPT + limit}"""
        return load_config("grpo-llama-h100", [*settings.split(), *given.overrides])

    largest = config_of(32, max(CASES[case][1] for case in given.cases))
    with real_trainer(largest) if given.real_trainer else nullcontext(SimulatedTrainer()) as trainer:
        for case in given.cases:
            config, lengths_GS = config_of(*CASES[case][:2]), reply_lengths(*CASES[case])
            row, whole = (trainer.run(one_step(config, trainer, lengths_GS, streams=one)) for one in (True, False))
            last_G = lengths_GS.max(1) == lengths_GS.max()  # such a group has no advantages until about the end
            row |= {"whole_step_s": row["generate_s"] + whole["left_s"], "left_share": row["left_s"] / whole["left_s"]}
            row |= {"tokens_in_last_groups": lengths_GS[last_G].sum() / lengths_GS.sum()}
            print(json.dumps({"case": case} | {key: round(float(one), 3) for key, one in row.items()}), flush=True)


if __name__ == "__main__":
    main()
