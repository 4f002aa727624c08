"""One trainer rank of a shipped recipe, on one GPU: its log-prob passes and updates of a step. Prints JSON.

python benchmarks/training.py RECIPE [KEY=VALUE ...] --prompt 127 --reply 1019 [--layers N] [--profile]

The rank has one pipeline stage's layers, its real share of the batch, the experts and Adam's state, and the micro-batch
size and recomputation that a job chooses on an H100. Its peers are imagined.
"""

import argparse
import json
import math
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import imagined
import shapes
import torch

from slurm_rl.config import Config, load_config
from slurm_rl.config.placement import place
from slurm_rl.coordinator.packing import pack_batch
from slurm_rl.planner import memory, timing
from slurm_rl.planner.search import changed
from slurm_rl.planner.setting import Setting
from slurm_rl.planner.sizes import Sizes, known_settings
from slurm_rl.rundir.batch import Update
from slurm_rl.trainer import speed
from slurm_rl.trainer.micro_batch import MicroBatch
from slurm_rl.trainer.packing import shared_lengths
from slurm_rl.trainer.policy import Policy
from slurm_rl.trainer.step import train_step
from slurm_rl.types import Episode, TrainingSample


def one_stage(config: Config) -> Config:
    """The same trainer with a single pipeline stage, on that stage's nodes."""
    parallel = config.trainer.parallel
    alone = parallel.model_copy(update={"pp": 1, "vpp": 1, "first_stage_layers": None, "last_stage_layers": None})
    return changed(config, "trainer", parallel=alone, nodes=math.ceil(config.trainer.nodes / parallel.pp))


def measure(config: Config, setting: Setting, policy: Policy, *, profiled: bool) -> dict[str, Any]:
    rng, lengths, rollout, limit = random.Random(0), setting.lengths, config.rollout, config.micro_batch_tokens
    placement, context = place(config), config.model.max_seq_len

    def words(count: int) -> list[int]:
        return rng.choices(
            range(policy.spec.vocab_size // config.trainer.parallel.tp), k=count
        )  # that this rank embeds

    def sample(start: list[int], length: int) -> Episode:
        return Episode([TrainingSample(start, words(length), [-12.0] * length)], advantage=rng.gauss(0, 1))

    def step(updates: list[Update]) -> dict[str, float]:
        figures = train_step(policy, updates, config.algorithm, config.trainer.lr, context)
        assert not figures["skipped_updates"]
        return figures

    def rows(update: Update) -> int:
        return sum(len(pack.tokens_T) - int(shared_lengths(pack).sum()) for pack in update)

    prompts = [words(int(lengths.prompt)) for _ in range(rollout.prompts_per_step)]
    replies = shapes.reply_lengths(rollout.samples_per_step, lengths.reply, lengths.longest)
    samples = [sample(prompts[at // rollout.samples_per_prompt], one) for at, one in enumerate(replies)]
    shards = pack_batch(samples, config.batch_size, placement.data_parallel, limit)
    loads = [list(map(rows, update)) for update in zip(*shards, strict=True)]
    busiest = [max(update, key=rows) for update in zip(*shards, strict=True)]  # all wait for it
    tokens = sum(episode.samples[0].tokens for episode in samples)

    step([busiest[0][:4]])  # compiles
    figures, peak = step(busiest), torch.cuda.is_available() and speed.peak_flops(torch.cuda.get_device_name())
    parts = {
        "an update of four micro-batches": lambda: train_step(
            policy, [busiest[0][:4]], config.algorithm.model_copy(update={"kl_coef": 0.0}), config.trainer.lr, context
        ),
        "their log-probs": lambda: policy.logprobs([MicroBatch.of(one, policy.ranks.device) for one in busiest[0][:4]]),
    }
    sizes, instant = Sizes.of(policy.spec), replace(setting.trains, peer_rate=math.inf, network_rate=math.inf)
    planned = *timing.training(config, sizes, instant, lengths)[:2], sum(memory.trainer_memory(config, sizes).values())
    keys, sharing = ("logprob_s", "train_s", "peak_memory_gib"), placement.trainer.gpus / placement.data_parallel
    return {
        "layers": len(sizes.layers),
        "ranks": placement.trainer.gpus,
        **{key: figures.get(key) for key in ("micro_batch_tokens", "recomputed_layers", *keys)},
        "planned": dict(zip(keys, planned, strict=True)),
        "mfu": peak and figures["computed_flops"] / sharing / figures["train_s"] / peak,
        "tokens_a_step": tokens,
        "rows_a_token": sum(map(sum, loads)) / tokens,
        "packs_filled": tokens / limit / sum(len(update) for shard in shards for update in shard),
        "imbalance": sum(map(max, loads)) / sum(map(fmean, loads)) - 1,
        "profile_s": {name: imagined.profile(work) for name, work in parts.items()} if profiled else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--prompt", type=int, required=True, help="a prompt's length")
    parser.add_argument("--reply", type=int, required=True, help="the replies' mean length")
    parser.add_argument("--layers", type=int, help="fewer than the stage has")
    parser.add_argument("--profile", action="store_true")
    given = parser.parse_args()
    config = load_config(given.recipe, given.overrides)
    setting, model = Setting.of(config, "H100", given.prompt, given.reply), known_settings(config.model.name)
    model["num_hidden_layers"] = given.layers or model["num_hidden_layers"] // config.trainer.parallel.pp
    config = one_stage(setting.fitted(config))
    trainer = config.trainer
    with (
        imagined.first_of(place(config).trainer.gpus, trainer.parallel) as own,
        tempfile.TemporaryDirectory() as folder,
    ):
        Path(folder, "config.json").write_text(json.dumps(model))
        policy = Policy(Path(folder), trainer, own, 1.0, reference=config.algorithm.needs_reference)
        result = measure(config, setting, policy, profiled=given.profile)
    print(json.dumps({"gpu": torch.cuda.is_available() and torch.cuda.get_device_name()} | result))


if __name__ == "__main__":
    main()
