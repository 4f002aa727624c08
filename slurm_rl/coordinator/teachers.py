"""Has each source's teacher score the tokens that the policy has sampled."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from slurm_rl.config import Config
from slurm_rl.coordinator.pool import Pool
from slurm_rl.errors import RunError
from slurm_rl.runtime.concurrency import together
from slurm_rl.types import Episode, Group, TrainingSample, array_as_text, array_from_text


class Teachers:
    def __init__(self, config: Config, pools: Mapping[str, Pool], vocab_size: int) -> None:
        """`vocab_size` is the student's."""
        assert config.algorithm.distillation
        self._pools = {source: pools[key] for source, key in config.teachers.items()}
        self._top_k, self._vocab_size = config.algorithm.distillation.top_k or 0, vocab_size

    async def score(self, group: Group) -> Group:
        return await together(map(self._episode, group))

    async def _episode(self, episode: Episode) -> Episode:
        if episode.failure:
            return episode
        return replace(episode, samples=await together(self._sample(episode.source, one) for one in episode.samples))

    async def _sample(self, source: str, sample: TrainingSample) -> TrainingSample:
        if not sample.reply:
            return sample
        request = {"tokens": [*sample.prompt, *sample.reply], "count": len(sample.reply), "top_k": self._top_k}
        rows = array_from_text(await self._pools[source].ask("logprobs", request))
        if not np.isfinite(rows["logprob"]).all():
            raise RunError(f"the teacher of the source {source} gave log-probs that are not finite; check its weights")
        rows[rows["id"] >= self._vocab_size] = 0, -np.inf  # the teacher's embedding may be padded further
        return replace(sample, teacher=array_as_text(rows))


def sampled_kl(episodes: list[Episode]) -> float:
    """The mean over the policy's tokens of its log-prob less the teacher's."""
    samples = (sample for episode in episodes for sample in episode.samples)
    gaps = [
        (np.array(one.logprobs) - array_from_text(one.teacher)["logprob"][:, 0])[one.loss_mask or slice(None)]
        for one in samples
        if one.teacher
    ]
    return float(np.concatenate(gaps).mean())
