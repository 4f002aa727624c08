"""One replica: vLLM's own server, on a socket that is bound before its address is made known.

On each further node of a replica, only vLLM's workers run.
"""

import asyncio
import logging
import socket
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from slurm_rl.config.placement import place
from slurm_rl.generator import HOSTED, compat
from slurm_rl.generator.options import hosted_arguments, vllm_arguments
from slurm_rl.models.folder import read_json
from slurm_rl.rundir.trainer_commands import stage_names
from slurm_rl.runtime.program import Program, run_program
from slurm_rl.weights.store import host_store

log = logging.getLogger("slurm_rl.generator")

# vLLM's classes of drafts. It would start one more Python to inspect each.
_EAGLE3 = "LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"
_OWN_HEADS = {
    "DeepseekV3ForCausalLM": "DeepSeekMTPModel",
    "Glm4MoeForCausalLM": "Glm4MoeMTPModel",
    "Qwen3_5ForConditionalGeneration": "Qwen3_5MTP",
    "Qwen3_5MoeForConditionalGeneration": "Qwen3_5MoeMTP",
}

compat.hide_flashinfer()
compat.skip_needless_warm_up()
compat.meet_through_files()
compat.never_reuse_output_buffers()
if not HOSTED:  # these were tested on the trainer's families
    compat.hold_tokens_until_the_end()
    compat.install_decode_graphs()


def main(program: Program) -> None:
    config, placement = program.config, place(program.config)
    for line in compat.describe_patches():
        log.info(line)
    listener = _prepare(program, program.inputs.model, config.generator.vllm, placement.gpus_per_replica)
    arguments = vllm_arguments(program, listener.getsockname()[1])
    if placement.colocated:  # vLLM sizes its cache by the free memory, so the trainer has to be out of the way
        program.attempt.barrier("ready").wait(stage_names(config.trainer.parallel.pp), config.timeouts.startup_s)
    if placement.nodes_per_replica > 1:
        meeting = program.attempt.barrier("replica", program.life)
        if program.part == 0:
            _store, address = host_store(program.host, config.timeouts.startup_s)
            meeting.arrive(program.name, address)
        compat.meet_at(arguments, meeting.wait([program.name], config.timeouts.startup_s)[0])
    if program.part:
        listener.close()
        compat.serve_workers(arguments, program.keep_beating)
    else:
        uvloop.run(_serve(program, listener, arguments))


def host(program: Program) -> None:
    """Serves a teacher, a judge or a reward model."""
    model = place(program.config).hosted_replicas[program.index].model
    settings = program.config.hosted[model]
    listener = _prepare(program, program.inputs.hosted[model], settings.vllm, settings.tp)
    tempers = model.startswith("teacher") and program.config.rollout.temperature != 1
    uvloop.run(_serve(program, listener, hosted_arguments(program, model, listener.getsockname()[1]), tempers=tempers))


def _prepare(program: Program, folder: str, options: dict[str, Any], gpus: int) -> socket.socket:
    if compat.DEVICE == "cuda":
        compat.avoid_flashinfer(options)
    settings = read_json(Path(folder, "config.json"))
    sees = "vision_config" in settings if HOSTED else program.config.data.images
    classes = settings.get("architectures", [])
    if not HOSTED and (draft := program.config.generator.draft):
        classes = [*classes, *(_EAGLE3 if draft.name else map(_OWN_HEADS.get, classes))]
    compat.prepare(classes, alone=gpus == 1, may_fork=not sees)
    return socket.create_server((program.host, 0), backlog=4096)


async def _serve(program: Program, listener: socket.socket, arguments: Any, *, tempers: bool = False) -> None:
    url = f"http://{arguments.host}:{arguments.port}"
    async with asyncio.TaskGroup() as tasks:
        beating = tasks.create_task(_announce(program, url, tempers=tempers))
        # When the engine dies, vLLM never answers the calls that it was in, and would wait for them before it ends.
        await compat.run_server_worker(url, listener, arguments, timeout_graceful_shutdown=1)
        beating.cancel()


async def _announce(program: Program, url: str, *, tempers: bool) -> None:
    """Announces the replica once it answers. The request waits in the socket's queue until vLLM is serving."""
    headers = {"Authorization": f"Bearer {program.attempt.secret}"}
    async with aiohttp.ClientSession(url, headers=headers, timeout=aiohttp.ClientTimeout()) as session:
        (await session.get("/health")).raise_for_status()
        if tempers:
            (await session.post("/collective_rpc", json={"method": "slurm_rl_temper"})).raise_for_status()
    program.attempt.barrier("ready").arrive(program.name, {"url": url, "device": compat.DEVICE, "life": program.life})
    while True:
        program.beat()
        await asyncio.sleep(1)


if __name__ == "__main__":
    run_program(host if HOSTED else main)
