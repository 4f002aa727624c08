"""The coordinator's process: assembles the loop and runs it."""

import asyncio
import gc
import itertools
import os
import signal
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from slurm_rl.agents import Context
from slurm_rl.agents.runner import EpisodeRunner, load_classes
from slurm_rl.config import Config
from slurm_rl.coordinator.batches import DataSource, RolloutSource
from slurm_rl.coordinator.clock import Clock, TimeIsUp
from slurm_rl.coordinator.engines import Engines
from slurm_rl.coordinator.episodes import Limits, RolloutRunner
from slurm_rl.coordinator.evaluation import evaluate
from slurm_rl.coordinator.images import ImageProcessor
from slurm_rl.coordinator.loop import Loop
from slurm_rl.coordinator.pool import open_session
from slurm_rl.coordinator.prefetch import Prefetcher
from slurm_rl.coordinator.stored import ReplaySource, read_batches
from slurm_rl.coordinator.streaming import streams
from slurm_rl.coordinator.teachers import Teachers
from slurm_rl.coordinator.validation import Validates, Validator
from slurm_rl.coordinator.validation_loss import LossValidator, TeacherValidator
from slurm_rl.data.prompts import Examples, Prompts
from slurm_rl.data.stream import Stream, open_data
from slurm_rl.errors import RunError, Transient
from slurm_rl.loggers.reporter import Reporter
from slurm_rl.models import load_spec, trained_vision
from slurm_rl.rewards import open_env
from slurm_rl.rewards.models import KINDS
from slurm_rl.rewards.stored import kept_code, load_kept
from slurm_rl.rundir.attempt import WARNINGS
from slurm_rl.rundir.run import RunDir
from slurm_rl.runtime.concurrency import together
from slurm_rl.runtime.program import Program, run_program


def open_tokenizer(model: str, template: str | None = None) -> PreTrainedTokenizerFast:
    """The tokenizer as tokenizer.json has it.

    AutoTokenizer would rebuild it by its class's name, and for some models drop spaces.
    """
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    if template:
        tokenizer.chat_template = Path(template).read_text("utf-8-sig")
    return tokenizer


def _batches(
    program: Program,
    runner: RolloutRunner,
    prompts: Stream | None,
    teachers: Teachers | None,
    engines: Engines,
) -> Prefetcher:
    """The batches of the steps after the newest checkpoint."""
    config, run, start = program.config, program.run, program.run.checkpoints.progress()
    if config.rollout.replay:
        return Prefetcher(config, ReplaySource(RunDir(Path(config.rollout.replay)), start.step))
    assert prompts
    if config.offline:
        return Prefetcher(config, DataSource(config, prompts, start.prompts_drawn, engines.pool.images))
    path = run.checkpoints.prefetched_path(start.step)
    ready = read_batches(path) if path.exists() else []
    advantage = load_kept(run, name) if (name := config.algorithm.own_functions.get("advantage")) else None
    rates = itertools.chain(run.pass_rates.read(), *(batch.pass_rates for batch in ready))
    drawn = (ready[-1] if ready else start).prompts_drawn
    source = RolloutSource(config, runner, prompts, drawn, advantage, rates, teachers)
    return Prefetcher(config, source, ready, streams=streams(config, own_gpus=engines.trainer.has_own_gpus))


def _validators(
    config: Config,
    sources: list[Prompts | Examples],
    runner: RolloutRunner,
    engines: Engines,
    teachers: Teachers | None,
) -> list[Validates]:
    """Those that generate come first, since a colocated trainer takes the GPUs from the replicas."""
    named, prompts = config.data.named(), [one for one in sources if isinstance(one, Prompts)]
    unrewarded = [one for one in prompts if (named[one.source].env or config.env).name == "none"]
    own = {name: config.validation_of(name) for name, source in config.data.sources.items() if source.sampling}
    sampler = partial(
        Validator,
        runner,
        settings=config.validation,
        rollout_temperature=config.rollout.temperature,
        own=own,
        images=engines.pool.images,
    )
    found: list[Validates] = []
    if rewarded := [one for one in prompts if one not in unrewarded]:
        found.append(sampler(rewarded))
    if unrewarded and teachers:
        found.append(TeacherValidator(sampler(unrewarded), teachers))
    if examples := [one for one in sources if isinstance(one, Examples)]:
        found.append(LossValidator(config, engines, examples))
    return [] if config.rollout.replay else found


async def coordinate(program: Program) -> None:
    config, inputs, run, attempt = program.config, program.inputs, program.run, program.attempt
    start = run.checkpoints.progress()
    clock = Clock(attempt, config.recovery.margin_s, start.save_s)
    for warning in WARNINGS:
        signal.signal(warning, clock.on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, WARNINGS)  # or a reward function could not end what it starts
    os.environ.pop("PYTHONSAFEPATH", None)  # a container's, which is not meant for scripts that a reward starts

    if changed := run.changed_files(config, Path(inputs.model)):
        raise RunError(f"{' and '.join(changed)} changed after the launch; restore that, and launch again")
    run.reward_history.note(start.step + 1)
    tokenizer = open_tokenizer(inputs.model, config.model.chat_template)
    vision = trained_vision(inputs.model, config)
    images = ImageProcessor(Path(inputs.model), vision) if vision else None
    prompts, validation = open_data(run, config, tokenizer, vision)
    reporter, engines, spec = (
        Reporter(run, config),
        Engines(program, images),
        load_spec(inputs.model, config.model.family),
    )
    served = {
        key: kind(config, Path(inputs.hosted[key]), engines.hosted[key])
        for key, kind in KINDS.items()
        if key in engines.hosted
    }
    env = open_env(run, config, program.cpus, {key.replace("-", "_"): one for key, one in served.items()})
    taught = any(key.startswith("teacher") for key in engines.hosted)
    teachers = Teachers(config, engines.hosted, spec.vocab_size) if taught else None
    limits = Limits(config.model.max_seq_len, config.rollout.max_new_tokens, config.rollout.stop)
    episode_runner = EpisodeRunner(
        Context(config, run, attempt), tokenizer, load_classes(config, kept_code(run)), program.host, vision
    )
    runner = RolloutRunner(engines.pool, env, tokenizer, Path(inputs.model), limits, config.seed, episode_runner)
    validators = _validators(config, validation, runner, engines, teachers)

    async def work() -> None:
        if config.evaluation:
            assert isinstance(validators[0], Validator)
            return await evaluate(config, run, engines, validators[0], clock)
        batches = _batches(program, runner, prompts, teachers, engines)
        fp32 = engines.monitor.device == "cpu" and not spec.recurrent
        await Loop(config, run, engines, batches, validators, reporter, clock, tasks, program.gpus, fp32).run(
            start.step
        )
        await engines.stop(config.steps)

    async def show() -> None:
        while True:
            program.beat()
            doing = {"coordinator": f"waiting for {clock.waiting_for}"} | engines.doing()
            attempt.show(engines.version, doing, engines.serving)
            await asyncio.sleep(1)

    async def tend() -> None:
        try:
            await engines.tend()
        except RunError as error:
            clock.trouble = error

    gc.freeze()  # or every step stalls while the collector walks through all that transformers has imported
    async with open_session(attempt.secret) as session, asyncio.TaskGroup() as tasks:
        background = [tasks.create_task(show()), tasks.create_task(tend())]
        try:
            starting = [engines.connect(session)] + ([env.start()] if config.generates else [])
            await clock.wait(together(starting), "the engines to start")
            await work()
            say_so = attempt.finish
        except TimeIsUp:
            say_so = attempt.pause
        except RunError as error:
            if isinstance(error, Transient):
                raise
            await asyncio.to_thread(reporter.close)
            raise
        finally:
            await episode_runner.close()
        await env.close()
        await asyncio.to_thread(reporter.close)
        say_so()
        engines.stop_watching()
        for task in background:
            task.cancel()


if __name__ == "__main__":
    # Not asyncio.run: after an error it would first wait for the threads that still poll a barrier.
    run_program(lambda program: asyncio.new_event_loop().run_until_complete(coordinate(program)))
