"""Plays each episode in an instance of its source's environment, so that whatever befalls it harms no other."""

import asyncio
import copy
import inspect
import itertools
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from slurm_rl.agents import tools, watchdog
from slurm_rl.agents.conversation import Conversation
from slurm_rl.agents.endpoint import Server
from slurm_rl.agents.environment import Context, Environment, Failure, OutOfRoom
from slurm_rl.config import Config
from slurm_rl.config.env import Env
from slurm_rl.data.encoder import Encoder
from slurm_rl.data.tasks import Task, as_turns
from slurm_rl.errors import RunError
from slurm_rl.models.vision import Vision
from slurm_rl.rewards.code import Code, describe, load
from slurm_rl.types import Episode, Generator, Sampling, TrainingSample

log = logging.getLogger(__name__)

EPISODES = 1024  # at a time, unless env.concurrency says otherwise
GRACE_S, CLOSE_S = 5, 60  # for an episode to take its cancellation, and to close
NEW_SAMPLE = "\n\n[The history was rewritten, and a new sample starts here.]\n"  # in the text for people

Classes = Mapping[str, tuple[type[Environment], Env]]  # by source


class EpisodeRunner:
    def __init__(
        self, context: Context, tokenizer: Any, classes: Classes, host: str = "127.0.0.1", vision: Vision | None = None
    ) -> None:
        """`host` is the address at which the job's other nodes reach this one."""
        self.context, named, sections = context, context.config.data.named(), [env for _, env in classes.values()]
        self.sources = {name: (Encoder(tokenizer, named[name], vision), *classes[name]) for name in classes}
        self._slots = {env.model_dump_json(): asyncio.Semaphore(env.concurrency or EPISODES) for env in sections}
        self._servers = {"loopback": Server("127.0.0.1", bool(vision)), "node": Server(host, bool(vision))}
        self._starting = asyncio.Semaphore(32)
        self.reported: dict[str, object] = {}  # the first failure of each kind
        self._open: dict[asyncio.Task[None], asyncio.Event] = {}  # what closes each episode, and what that waits for
        self._watchdog = watchdog.Watchdog() if sections else None
        if sections:  # for their asyncio.to_thread
            asyncio.get_running_loop().set_default_executor(tools.Threads())

    async def play(self, task: Task, generator: Generator, sampling: Sampling, validating: bool = False) -> Episode:
        encoder, kind, settings = self.sources[task.source]
        limit, server = self.context.config.model.max_seq_len, self._servers[settings.endpoint_host]
        conversation, made = Conversation(generator, sampling, encoder, settings, limit, server), list[Environment]()

        async def run() -> Any:
            made.append(env := kind(**copy.deepcopy(settings.kwargs)))
            env.task, env.context = copy.deepcopy(replace(task, prompt=encoder.messages(task))), self.context
            env.validating, env.figures = validating, conversation.figures
            try:
                return await env.run(conversation)
            except Exception as error:  # a harness need not expect the endpoint to say that it is over
                if conversation.over and (isinstance(error, OutOfRoom) or getattr(error, "status_code", None) == 400):
                    return 0.0
                raise

        async with self._slots[settings.model_dump_json()]:
            async with self._starting:  # with all starts in one turn of the loop, connections would time out
                await asyncio.sleep(0)
            playing, ended = asyncio.create_task(_outcome(run, settings)), asyncio.Event()
            self._open[closing := asyncio.create_task(self._close(ended, playing, made, settings))] = ended
            closing.add_done_callback(self._open.pop)
            try:
                await asyncio.wait([playing], timeout=settings.episode_timeout_s)
                late = Failure("timeout", f"took longer than env.episode_timeout_s = {settings.episode_timeout_s:g} s")
                if isinstance(conversation.error, RunError):  # the run's own trouble, such as weights that hold NaN
                    raise conversation.error
                return self._record(
                    task, conversation, conversation.error or (playing.result() if playing.done() else late)
                )
            finally:
                server.dismiss(conversation)
                conversation.over = "ended"
                ended.set()
                await asyncio.shield(closing)

    async def close(self) -> None:
        for ended in self._open.values():
            ended.set()
        await asyncio.gather(*self._open, *(server.close() for server in self._servers.values()))
        await self.context.exits.aclose()
        if self._watchdog:
            self._watchdog.stop()

    async def _close(self, ended: asyncio.Event, playing: asyncio.Task, made: list[Environment], settings: Env) -> None:
        await ended.wait()
        playing.cancel()
        await asyncio.wait([playing], timeout=GRACE_S)
        for env in made:
            await asyncio.wait([closing := asyncio.create_task(_outcome(env.close, settings))], timeout=CLOSE_S)
            if closing.cancel() or isinstance(closing.result(), Failure):
                self._report("close", closing.result() if closing.done() else f"took longer than {CLOSE_S} s")

    def _record(self, task: Task, conversation: Conversation, outcome: Any) -> Episode:
        if not isinstance(outcome, Failure):
            if not (isinstance(outcome, Real) and math.isfinite(outcome)):
                outcome = Failure("error", f"the reward is {outcome!r:.100}, not a finite number")
            elif not conversation.versions:
                why = "its first messages fill model.max_seq_len" if conversation.over else "the model was never asked"
                outcome = Failure("no_turns", why)
        cut, shown = conversation.last.truncated, conversation.encoder.replies.shown
        ending = conversation.over or ("cut" if cut else "malformed_call" if conversation.unparsed else "finished")
        if failed := isinstance(outcome, Failure):
            self._report(ending := outcome.kind, outcome)
        given = {f"episodes/{name}": one for name, one in {"turns": 0, **conversation.figures}.items()}
        figures = {name: float(one) for name, one in given.items() if isinstance(one, Real) and math.isfinite(one)}
        samples = [branch.sample() for branch in conversation.branches]
        parts = [
            text
            for one in samples
            for text in (shown(one.prompt, one.images), shown(list(one.reply), one.images, len(one.prompt)))
        ] or ["", ""]
        reply = parts[1] + "".join(f"{NEW_SAMPLE}{prompt}{own}" for prompt, own in itertools.batched(parts[2:], 2))
        chats = ([*one.messages, one.answer] for one in conversation.branches)
        turns = [turn for chat in chats for turn in [{"role": "note", "content": NEW_SAMPLE.strip()}, *as_turns(chat)]]
        return Episode(
            samples or [TrainingSample([0, 0], [], [], [])],  # the trainer takes no empty sequence
            min(conversation.versions, default=0),
            truncated=cut or conversation.over == "context",
            reward=0.0 if failed else float(outcome),
            masked=failed,
            failure=str(outcome) if failed else None,
            source=task.source,
            figures=figures | {f"episode_{'failures' if failed else 'endings'}/{ending}": 1.0},
            text={"prompt": parts[0], "answer": task.answer_text, "ending": ending, "reply": reply, "turns": turns[1:]},
        )

    def _report(self, kind: str, what: object) -> None:
        if kind not in self.reported:
            self.reported[kind] = what
            log.warning("an episode's first failure of the kind %r; further ones are not logged: %s", kind, what)


async def _outcome(work: Callable[[], Awaitable[Any]], settings: Env) -> Any:
    """The result of `work`, or a Failure for whatever it raises, even SystemExit or a cancellation."""
    watchdog.patience_s.set(settings.timeout_s)
    try:
        return await work()
    except BaseException as error:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return error if isinstance(error, Failure) else Failure("error", describe(error))


def load_classes(config: Config, code: Mapping[str, Code]) -> Classes:
    """Loads the environments from the source that they had at the launch."""
    sections = {name: source.env or config.env for name, source in config.data.named().items()}
    try:
        classes = {
            name: load_class(name, code[name]) for name in {one.environment for one in sections.values()} if name
        }
    except Exception as error:
        raise RunError(f"env.environment cannot be loaded: {describe(error)}") from None
    return {name: (classes[env.environment], env) for name, env in sections.items() if env.environment}


def load_class(name: str, code: Code) -> type[Environment]:
    found = load(name, code)
    if not (isinstance(found, type) and issubclass(found, Environment)):
        raise TypeError(f"{name} is no subclass of slurm_rl.agents.Environment; a reward function goes in env.name")
    for method in ("start", "respond", "reward", "run", "close"):
        if not inspect.iscoroutinefunction(getattr(found, method)):
            raise TypeError(f"{name}: {method} must be defined with `async def`")
    if found.reward is Environment.reward and found.run is Environment.run:
        raise TypeError(f"{name} must define reward(messages), or run(policy)")
    return found
