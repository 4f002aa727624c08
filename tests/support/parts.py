"""A step whose batch reaches the trainer in parts, and out of order."""

import random
from dataclasses import replace

from slurm_rl.algorithms.losses import Loss
from slurm_rl.coordinator.packing import pack_updates
from slurm_rl.trainer.step import EarlyWork, start_step, train_step


def train_in_parts(
    policy, episodes, size, replicas, algorithm, lr, longest, *, sums=True, scale=1.0, left=1, pixels=None
):
    """Each update of `size` episodes comes as two parts and a rest of `left`. All advantages lack `scale` till then."""
    rng, early, term = random.Random(0), EarlyWork(), Loss.shipped(algorithm)
    episodes = [replace(one, advantage=one.advantage / scale) for one in episodes]
    updates = [rng.sample(episodes[at : at + size], size) for at in range(0, len(episodes), size)]

    def packed(some):
        tokens = policy.settings.micro_batch_tokens
        placed = (one for update in some for episode in update for sample in episode.samples for one in sample.images)
        kinds = {"penalised": algorithm.trains_every_sample, "pixels": {one.image: pixels[one.image] for one in placed}}
        return pack_updates(some, replicas, tokens, **kinds)[policy.ranks.dp]

    for cut in slice(left, (size + left) // 2), slice((size + left) // 2, size):
        for number in range(len(updates)):
            part = packed([update[cut] if at == number else [] for at, update in enumerate(updates)])
            start_step(policy, part, algorithm, longest, term, early, sums=sums and number == 0)
    early.advantage_scale = scale
    return train_step(policy, packed([update[:left] for update in updates]), algorithm, lr, longest, term, early)
