"""One trainer rank: loads the policy, then carries out the coordinator's commands."""

import logging
import os
import threading
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from slurm_rl.algorithms.losses import Loss
from slurm_rl.algorithms.schedules import policy_rate
from slurm_rl.config.placement import place
from slurm_rl.models import trained_vision
from slurm_rl.rewards.stored import load_kept
from slurm_rl.rundir.batch import Update, read_batch
from slurm_rl.rundir.trainer_commands import CommandChannel, TrainerCommand, stage_names
from slurm_rl.runtime.program import Program, pass_on_warnings, run_program
from slurm_rl.trainer import checkpoint, sizing
from slurm_rl.trainer.policy import Policy
from slurm_rl.trainer.ranks import Ranks, start_ranks
from slurm_rl.trainer.sender import Sender
from slurm_rl.trainer.step import EarlyWork, start_step, train_step
from slurm_rl.trainer.turns import Turns
from slurm_rl.weights.store import host_store, join_store
from slurm_rl.weights.sync_group import SyncGroupBroken

log = logging.getLogger("slurm_rl.trainer")


def main(program: Program) -> None:
    config, attempt, checkpoints = program.config, program.attempt, program.run.checkpoints
    timeouts = config.timeouts
    # Between commands the coordinator may start up, validate and generate. Its time-outs say more, so outlast them.
    patience_s = 2 * timeouts.startup_s + 3 * timeouts.step_s
    program.keep_beating()
    threading.Thread(target=pass_on_warnings, args=(attempt,), daemon=True).start()
    ranks = _meet(program, patience_s)
    algorithm, name = config.algorithm, config.algorithm.own_functions.get("loss")
    loss = Loss.of(load_kept(program.run, name), algorithm, config.data.kind) if name else Loss.shipped(algorithm)
    policy = _load_policy(program, ranks, loss)
    if ranks.device.type == "cuda":
        policy.warm_up(config.model.max_seq_len)
        log.info("a full micro-batch fits, at a peak of %.1f GiB", torch.cuda.max_memory_allocated() / 2**30)
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.empty_cache()
    if start := ranks.from_first(checkpoints.progress().step):
        checkpoint.load(policy, checkpoints.trainer_path(start))
    rearranged = "expert_placement_strategy" in config.generator.vllm or "VLLM_PP_LAYER_PARTITION" in os.environ
    replica = None if config.weights.whole or rearranged else config.generator.parallel
    colocated, turns = place(config).colocated, Turns(program, policy)
    ipc = config.weights.ipc and (colocated or program.shares_gpu)
    sender = Sender(policy, config.weights.bucket_mb, timeouts.sync_s, replica, ipc=ipc)
    saver = checkpoint.Saver(policy, snapshot=not turns.offloads)  # or its state is on the host already

    def saved(step: int, error: BaseException | None) -> None:
        try:
            if error:
                raise error
            attempt.barrier("saved", step).arrive("trainer")
        except BaseException as failure:
            program.report(failure)

    def answer(action: str, step: int, content: Any) -> None:
        if ranks.leads_stage:
            attempt.barrier(action, step).arrive(stage_names(ranks.parallel.pp)[ranks.stage], content)

    def read(command: TrainerCommand) -> list[Update]:
        assert command.part == early.received, "the trainer holds parts of another batch"
        return read_batch(attempt.batch_path(command.action, command.step, ranks.dp, command.part))

    turns.give(weights=False)
    offer = sender.offer(program.host)
    own_gpu = ranks.device.type == "cuda" and not program.shares_gpu
    answer("ready", 0, offer and offer | {"micro_batch_tokens": policy.settings.micro_batch_tokens, "own_gpu": own_gpu})
    commands, early = CommandChannel(attempt), EarlyWork()
    while True:
        command = ranks.from_first(commands.take(patience_s) if dist.get_rank() == 0 else None)
        result: Any = None
        if colocated:
            saver.wait()
        try:
            match command.action:
                case "connect":
                    is_aborted, abort = (
                        partial(attempt.is_aborted, command.sync_group),
                        partial(attempt.abort, command.sync_group),
                    )
                    sender.connect(command.receivers, command.sync_group, is_aborted, abort)
                case "sync":
                    turns.give(weights=True)
                    try:
                        result = sender.send()
                    finally:
                        turns.give(weights=False)
                case "score" | "accumulate":
                    sums = command.action == "accumulate"
                    start_step(policy, read(command), algorithm, config.max_reply_length, loss, early, sums=sums)
                    result = {"micro_batch_tokens": policy.settings.micro_batch_tokens}
                case "train" | "validate":
                    turns.take()
                    updates, early.advantage_scale = read(command), command.advantage_scale
                    lr = None if command.action == "validate" else policy_rate(command.step, config)
                    result = train_step(policy, updates, algorithm, lr, config.max_reply_length, loss, early)
                    early = EarlyWork()
                    if not config.offline:  # or the replicas have their turn only now and then
                        turns.give(weights=True)
                    result |= turns.metrics() if command.action == "train" else {}
                case "rest":
                    turns.give(weights=True)
                case "save":
                    saver.start(checkpoints.trainer_path(command.step, draft=True), partial(saved, command.step))
                case "load":
                    turns.take()
                    checkpoint.load(policy, checkpoints.trainer_path(command.step))
                    turns.give(weights=True)
                case "stop":
                    saver.wait()
                    sender.close()
                    dist.barrier(ranks.control)
                    dist.destroy_process_group()
        except SyncGroupBroken as error:
            result = {"broken": str(error)}
        answer(command.action, command.step, result)
        if command.action == "stop":
            return


def _load_policy(program: Program, ranks: Ranks, loss: Loss) -> Policy:
    config, (settings, fallback) = program.config, sizing.choose(program, ranks)
    algorithm, rollout = config.algorithm, config.rollout
    load = partial(
        Policy,
        Path(program.inputs.model),
        settings,
        ranks,
        family=config.model.family,
        fallback=fallback,
        vision=trained_vision(program.inputs.model, config),
    )
    return load(
        1.0 if config.offline else rollout.temperature,
        reference=algorithm.needs_reference or loss.needs_reference,
        entropy=loss.needs_entropy or algorithm.entropy_coef > 0,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        head="reward" if algorithm.trains_scores else "vocabulary",
        critic=load(1.0, reference=False, head="value") if algorithm.critic else None,
    )


def _meet(program: Program, timeout_s: float) -> Ranks:
    """Forms the trainer's process groups.

    Each node has its own torchrun. The ranks of all find each other through the run directory.
    """
    placed, local_rank = place(program.config).trainer, int(os.environ["LOCAL_RANK"])
    rank, startup_s = program.index * placed.gpus_per_node + local_rank, program.config.timeouts.startup_s
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(placed.gpus))
    if program.shares_gpu:
        os.environ["NCCL_HOSTID"] = f"trainer-rank-{rank}"
    present, meeting = program.attempt.roll_call(), program.attempt.barrier("store")
    present.arrive(f"trainer-rank-{rank}")
    if rank == 0:
        store, address = host_store(program.host, timeout_s)
        meeting.arrive("trainer-rank-0", address)
        present.take([f"trainer-rank-{other}" for other in range(placed.gpus)], startup_s)
    else:
        store = join_store(meeting.wait(["trainer-rank-0"], startup_s)[0], timeout_s)
    return start_ranks(store, rank, placed.gpus, local_rank, program.config.trainer.parallel, timeout_s)


if __name__ == "__main__":
    run_program(main)
