"""Before the queue: an environment is loaded, shown its tasks and played once, in a process of its own."""

import asyncio
import itertools
import json
import logging
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_rl.agents.environment import Context, Failure
from slurm_rl.agents.messages import check_tools
from slurm_rl.agents.runner import EpisodeRunner, load_class
from slurm_rl.config import Config
from slurm_rl.data.index import Part
from slurm_rl.data.tokenizer import LightTokenizer
from slurm_rl.errors import InputError
from slurm_rl.models import trained_vision
from slurm_rl.models.folder import stop_tokens
from slurm_rl.rewards.code import Code, describe, loaded
from slurm_rl.rundir.run import RunDir
from slurm_rl.types import Placed, Reply, Sampling

TRIAL_S = 120


class _One:
    """A stand-in for the model that always answers "1"."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens

    async def generate(self, prompt: list[int], sampling: Sampling, images: Sequence[Placed] = ()) -> Reply:
        tokens = (self._tokens + sampling.stop_token_ids[:1])[: sampling.max_tokens]
        return Reply(tokens, [0.0] * len(tokens), False, 0)

    async def parse(self, request: dict[str, Any]) -> dict[str, Any]:
        return {"content": "1", "reasoning": None, "calls": []}


async def _try(config: Config, name: str, parts: list[Part], model: Path | None, code: Code) -> Code:
    source = config.data.named()[name]
    settings = source.env or config.env
    settings = settings.model_copy(update={"episode_timeout_s": min(settings.episode_timeout_s, TRIAL_S)})
    env = (kind := load_class(str(settings.environment), code))(**settings.kwargs)
    env.context = context = Context(config, RunDir(Path(config.run_dir)))
    if parts:
        await asyncio.to_thread(env.check, itertools.chain.from_iterable(part.tasks(source) for part in parts))
    if parts and model:
        tokenizer = LightTokenizer(model, config.model.chat_template)
        episode_runner = EpisodeRunner(
            context, tokenizer, {name: (kind, settings)}, vision=trained_vision(model, config)
        )
        try:
            for task in (next(part.tasks(source)) for part in parts):
                encoder, stops = episode_runner.sources[name][0], sorted(stop_tokens(model))
                env.task = replace(task, prompt=encoder.messages(task))
                if tools := env.describe_tools():
                    check_tools(tools, settings.tool_parser)
                    encoder.check_tools(tools)
                if kind.trial:
                    one = _One(tokenizer.encode("1", add_special_tokens=False))
                    episode = await episode_runner.play(task, one, Sampling(config.model.max_seq_len, 1.0, stops, 0))
                    if failure := episode.failure or episode_runner.reported.get("close"):
                        raise InputError(f"a trial episode failed: {failure}")
        finally:
            await episode_runner.close()
    return loaded(str(settings.environment), code)


def verdict(*order: Any) -> dict[str, Any]:
    try:
        return {"code": asyncio.new_event_loop().run_until_complete(_try(*order))}
    except (Exception, SystemExit) as error:
        return {"error": str(error) if isinstance(error, InputError | Failure) else describe(error)}


def main() -> None:
    logging.getLogger("slurm_rl.agents").setLevel(logging.ERROR)
    Path(sys.argv[1]).write_text(json.dumps(verdict(*pickle.load(sys.stdin.buffer))))
    os._exit(0)  # it may have left threads
