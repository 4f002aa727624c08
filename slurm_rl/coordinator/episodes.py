"""From a prompt to a group of scored episodes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slurm_rl.coordinator.pool import Pool
from slurm_rl.data.images import MARK, attached
from slurm_rl.data.reasoning import ReplyDecoder
from slurm_rl.data.tasks import Task, as_turns
from slurm_rl.models.folder import stop_tokens
from slurm_rl.rewards.scoring import Env
from slurm_rl.runtime.concurrency import together
from slurm_rl.types import Episode, Filtered, Group, Sampling, TrainingSample

if TYPE_CHECKING:
    from slurm_rl.agents.runner import EpisodeRunner


@dataclass(frozen=True)
class Limits:
    max_seq_len: int
    max_new_tokens: int | None
    stop: Sequence[str] = ()


class RolloutRunner:
    def __init__(
        self,
        pool: Pool,
        env: Env,
        tokenizer: Any,
        model: Path,
        limits: Limits,
        seed: int,
        episode_runner: "EpisodeRunner | None" = None,
    ) -> None:
        self._episode_runner, self._decoder = episode_runner, ReplyDecoder(tokenizer)
        self._pool, self._env, self._limits, self._seed = pool, env, limits, seed
        self._stops = sorted((stop_tokens(model) | {tokenizer.eos_token_id}) - {None})

    async def group(
        self,
        task: Task,
        prompt: list[int],
        samples: int,
        temperature: float,
        name: str,
        max_new_tokens: int | None = None,
        **filters: Any,
    ) -> Group:
        """Samples and scores one group of episodes for a task.

        `name` is unique, starts with `train` in training, and with the run's seed decides the samples.
        """
        episode_runner = (
            self._episode_runner if self._episode_runner and task.source in self._episode_runner.sources else None
        )
        room = self._limits.max_seq_len - (0 if episode_runner else len(prompt))
        max_tokens = min(max_new_tokens or self._limits.max_new_tokens or room, room)
        seeds = (hashlib.sha256(f"{self._seed}/{name}/{sample}".encode()).digest()[:7] for sample in range(samples))
        filters |= {"stop": self._limits.stop} if self._limits.stop else {}
        kind = Filtered if filters else Sampling
        samplings = [kind(max_tokens, temperature, self._stops, int.from_bytes(seed), **filters) for seed in seeds]
        if episode_runner:
            return await together(
                self._episode(episode_runner, task, one, not name.startswith("train")) for one in samplings
            )
        with self._pool.least_busy() as replica:  # one replica, so that it computes the prompt once
            replies = await replica.generate_group(prompt, samplings, task.placed, task.prefill)

        texts, tokens = [reply.text for reply in replies], [reply.tokens for reply in replies]
        scores = await self._env.score(task, texts, tokens, min(reply.version for reply in replies))
        asked = {"prompt": self._decoder.shown(prompt, task.placed), "answer": task.answer_text}
        turns = as_turns(task.prompt)
        if task.images and MARK not in task.text:
            turns = as_turns(attached(turns, task.images))  # so that each has its mark
        return [
            Episode(
                [TrainingSample(prompt, reply.tokens, reply.logprobs, experts=reply.experts, images=task.placed)],
                reply.version,
                reply.truncated,
                **vars(score),
                masked=bool(score.failure),
                source=task.source,
                text=asked | {"reply": text, "turns": [*turns, {"role": "assistant", "content": text}]},
            )
            for reply, text, score in zip(replies, texts, scores, strict=True)
        ]

    async def _episode(
        self, episode_runner: "EpisodeRunner", task: Task, sampling: Sampling, validating: bool
    ) -> Episode:
        with self._pool.least_busy() as replica:  # one replica for all turns, which has the earlier ones in its cache
            return await episode_runner.play(task, replica, sampling, validating)
