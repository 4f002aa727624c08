"""What the trainer is sent while groups finish out of order, against the batch that the same groups make up."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from slurm_rl.config import load_config
from slurm_rl.config.streaming import early_work
from slurm_rl.coordinator.batches import RolloutSource
from slurm_rl.coordinator.clock import Clock, TimeIsUp
from slurm_rl.coordinator.prefetch import Prefetcher
from slurm_rl.coordinator.streaming import Streamer, streams
from slurm_rl.data.tasks import Task
from slurm_rl.errors import InputError
from slurm_rl.rundir.attempt import Ending
from slurm_rl.rundir.batch import read_batch, write_batch
from slurm_rl.types import Episode, TrainingSample

SIZES = "rollout={prompts_per_step: 8, samples_per_prompt: 3, max_age: 0}"
DYNAMIC = "algorithm.dynamic_sampling={batch_multiplier: 1.5, max_batches: 9}"


def config_with(overrides):
    settings = [SIZES, "trainer.batch_size=null", "algorithm.kl_coef=0.01", "placement=split"]
    return load_config("quickstart", [*settings, *overrides])


class Play:
    """Replicas whose groups end in a random order, and a trainer that notes what it is sent."""

    tokens_at_once = 4

    def __init__(self, seed):
        self.seed, self.sent, self.attempt, self.stops = seed, [], SimpleNamespace(ending=None), False

    async def group(self, task, prompt, samples, temperature, name):
        rng = random.Random(f"{self.seed}/{name}")
        await asyncio.sleep(rng.random() * 0.02)
        while prompt == [5] and not self.sent:
            await asyncio.sleep(0.001)
        rewards = rng.choices([0.0, 1.0, None], [3, 3, 1], k=samples)
        return [
            Episode([TrainingSample(prompt, [at], [0.0])], 0, rng.random() < 0.2, reward or 0, failure=failure)
            for at, reward in enumerate(rewards)
            for failure in ["it broke" if reward is None else None]
        ]

    async def train_early(self, step, action, updates):
        self.attempt.ending = Ending("stopped", "") if self.stops else None
        await asyncio.sleep(0.3 if self.stops else 0.001)
        self.sent.append((action, updates))

    async def train_rest(self, step, updates, scale):
        self.sent.append(("train", updates))
        self.scale = scale

    async def step(self, config):
        source = RolloutSource(config, self, [(Task("", ""), [number]) for number in range(200)], 0)
        streamer = Streamer(config, self, Prefetcher(config, source, streams=True), Clock(self.attempt, 0, None), 1)
        batch = await streamer.receive(row := {})
        await streamer.train(batch)
        return batch, row


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "overrides",
    [
        ["algorithm.std=group"],
        ["algorithm.kl_coef=0", "algorithm.mask_truncated=true", "algorithm.reward_scaling={}"],
        ["trainer.batch_size=8"],  # which cuts through groups
        ["algorithm.kl_coef=0", DYNAMIC],
        ["algorithm.std=group", "trainer.batch_size=12", DYNAMIC],
    ],
    ids=" ".join,
)
def test_each_update_gets_the_episodes_and_advantages_of_the_whole_batch(monkeypatch, overrides, seed):
    monkeypatch.setattr("slurm_rl.coordinator.streaming.POLL_S", 0.001)
    config, play = config_with(overrides), Play(seed)
    batch, row = asyncio.run(play.step(config))

    def described(episodes, scale):
        return {(*one.samples[0].prompt, *one.samples[0].reply, one.masked): one.advantage * scale for one in episodes}

    for number, action in enumerate(early_work(config)):
        sent = [one for _, updates in play.sent for one in updates[number]]
        whole = batch.episodes[number * config.batch_size :][: config.batch_size]
        assert len(sent) == len(whole) and described(sent, play.scale) == pytest.approx(described(whole, 1))
        assert {kind for kind, updates in play.sent[:-1] if updates[number]} <= {action}
    assert len(play.sent) > 1 and 0 < row["overlapped_s"] < row["generate_s"] <= row["step_s"]


def test_a_stop_waits_for_the_part_that_the_trainer_has_and_sends_no_other():
    play = Play(0)
    play.stops = True
    with pytest.raises(TimeIsUp):
        asyncio.run(play.step(config_with(["algorithm.std=group"])))
    assert len(play.sent) == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("algorithm.std=group", ["accumulate"]),
        ("algorithm.normalize_std=false algorithm.loss=own.py:loss", ["accumulate"]),
        ("algorithm.kl_coef=0", ["accumulate"]),
        ("algorithm.std=group trainer.batch_size=12", ["accumulate", "score"]),
        ("algorithm.std=group trainer.ppo_epochs=2", ["score"]),
        ("", ["score"]),  # the batch's std divides the policy's term, and not the KL's
        ("algorithm.kl_coef=0 algorithm.entropy_coef=0.1", [None]),
        ("algorithm.kl_coef=0 algorithm.loss=own.py:loss", [None]),
        ("algorithm.kl_coef=0 algorithm.advantage=reinforce_pp", []),
        ("algorithm.critic={}", []),
        ("algorithm.std=group placement=colocated", []),
    ],
)
def test_only_what_is_exact_is_done_early(overrides, expected):
    config = config_with(overrides.split())
    assert early_work(config) == expected
    assert streams(config, own_gpus=True) == any(expected) and not streams(config, own_gpus=False)
    if not any(expected):
        with pytest.raises(InputError, match=r"trainer\.streaming.*has no effect"):
            config_with([*overrides.split(), "trainer.streaming=true"])


def test_the_setting_overrules_whether_the_trainer_has_gpus_of_its_own():
    assert streams(config_with(["trainer.streaming=true"]), own_gpus=False)
    assert not streams(config_with(["trainer.streaming=false"]), own_gpus=True)


def test_the_rest_of_a_batch_may_be_empty(tmp_path):
    write_batch(tmp_path / "rest", [[], []])
    assert read_batch(tmp_path / "rest") == [[], []]
