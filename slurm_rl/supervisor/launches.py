"""Which programs a node runs for a role, and in what environment."""

import itertools
import json
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_rl.config import Config
from slurm_rl.config.launcher import Role
from slurm_rl.config.placement import Placement, place, place_extra
from slurm_rl.errors import RunError
from slurm_rl.rundir.attempt import Attempt
from slurm_rl.rundir.run import RunDir
from slurm_rl.supervisor import environment, network


@dataclass(frozen=True)
class Launch:
    name: str
    index: int
    arguments: list[str]  # of python
    gpus: range  # positions among the node's GPUs
    ends_itself: bool = True  # when the run is complete
    part: int = 0  # which of a replica's nodes this is. They share its name, and so are lost and restarted together.


def own_config(run: RunDir) -> Config:
    return run.config(json.loads(os.environ.get("SLURM_RL_OVERRIDES", "[]")))


def own_placement(config: Config) -> Placement:
    """In a job that only adds replicas, SLURM_RL_EXTRA holds the prefix of their names and their number."""
    extra = os.environ.get("SLURM_RL_EXTRA")
    return place_extra(config, int(extra.split(":")[1])) if extra else place(config)


def launches(placement: Placement, role: Role, node: int) -> Iterator[Launch]:
    if role == "sandbox":
        yield Launch(f"sandbox-{node}", node, ["-m", "slurm_rl.sandbox.server"], range(0), False)
        return
    placed = placement.of(role)
    gpus = range(placed.first_gpu, placed.first_gpu + placed.gpus_per_node)
    if role == "hosted":
        for index, replica in enumerate(placement.hosted_replicas):
            own = gpus[replica.gpus.start : replica.gpus.stop]
            yield from [Launch(replica.name, index, ["-m", "slurm_rl.generator.server"], own, False)] * (
                replica.node == node
            )
        return
    if role == "trainer":
        # This torchrun only runs the node's ranks, and meets itself in a file; its own ports would be open to all.
        torchrun = ["-P", "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
        torchrun += [
            "--signals-to-handle=SIGINT",
            f"--local-addr={network.LOOPBACK}",
            f"--nproc-per-node={len(gpus)}",
        ]
        yield Launch(f"trainer-{node}", node, [*torchrun, "-m", "slurm_rl.trainer"], gpus)
    if (role, node) == (placement.coordinator, 0) and "SLURM_RL_EXTRA" not in os.environ:
        yield Launch("coordinator", 0, ["-m", "slurm_rl.coordinator"], range(0))
    if role == "trainer":
        return
    size, prefix = placement.gpus_per_replica, os.environ.get("SLURM_RL_EXTRA", "generator").split(":")[0]
    for at in range(0, len(gpus), size):
        index, part = (node * len(gpus) + at) // size, node % placement.nodes_per_replica
        yield Launch(f"{prefix}-{index}", index, ["-m", "slurm_rl.generator.server"], gpus[at : at + size], False, part)


def probes(placement: Placement, role: Role, node: int) -> Iterator[Launch]:
    """For `check --on-nodes`."""
    placed = placement.of(role)
    for gpu in range(placed.first_gpu, placed.first_gpu + placed.gpus_per_node):
        yield Launch(f"{role}-{node}-gpu-{gpu}", node, ["-m", "slurm_rl.probe"], range(gpu, gpu + 1))


def probe_chain(placement: Placement) -> list[str]:
    """The first GPU of every node, then the second of each, and so on."""
    nodes = [probes(placement, role, node) for role in placement.roles for node in range(placement.of(role).nodes)]
    return [launch.name for turn in itertools.zip_longest(*nodes) for launch in turn if launch]


def probe_limits(config: Config) -> tuple[float, float]:
    """The seconds that a probe has to start, and for one link."""
    return min(config.timeouts.startup_s, 300), min(config.timeouts.sync_s, 60)


def variables(
    run: RunDir, attempt: Attempt, role: Role, launch: Launch, scratch: Path, subnet: str | None = None
) -> dict[str, str]:
    """`subnet` is that of the fast fabric, if all nodes are on one."""
    config, job = own_config(run), attempt.job
    placement, resources = own_placement(config), config.launcher.resources(role)
    placed, given = placement.of(role), {*os.environ, *resources.env}
    peers = [address for node, address in job["nodes"].items() if node != os.environ.get("SLURMD_NODENAME")]
    host, interfaces = network.choose(peers, config.launcher.network_interface, subnet)
    cpus, visible = environment.granted_cpus(), [] if role == "sandbox" else environment.visible_gpus()
    shares_gpu = 0 < len(visible) < placement.components[placed.component].gpus_per_node
    if shares_gpu and config.launcher.kind == "slurm" and resources.gpus_per_node:
        raise RunError(f"this node shows only {len(visible)} of the GPUs that the job asked for; tell its admins")
    own = {
        **interfaces,
        **environment.thread_limits(cpus // placed.gpus_per_node),
        **environment.private_caches(scratch / launch.name),
        **dict.fromkeys(["HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "PYTHONUNBUFFERED"], "1"),
        # Or an error in a weight sync stalls the members that are well for a minute, and kills them after eight.
        **dict.fromkeys(["TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"], "0"),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "SLURM_RL_ATTEMPT": str(attempt.path),
        "SLURM_RL_AGENT": str(os.getpid()),
        "SLURM_RL_PROGRAM": launch.name,
        "SLURM_RL_INDEX": str(launch.index),
        "SLURM_RL_PART": str(launch.part),
        "SLURM_RL_HOST": host,
        "SLURM_RL_CPUS": str(cpus),
        "SLURM_RL_GPUS": str(len(visible) * placement.gpu_nodes if shares_gpu else placement.gpus),
        "SLURM_RL_SHARES_GPU": str(int(shares_gpu)),
    }
    if visible:
        own["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(visible[at % len(visible)] for at in launch.gpus))
    if shares_gpu:
        own["NCCL_HOSTID"] = launch.name  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
    elif placement.colocated and role == "generator":
        own["NCCL_HOSTID"] = f"generator-on-{socket.gethostname()}"  # apart from the trainer, but not from each other
    if shares_gpu and config.launcher.kind == "local":  # both ends of a link must have the same
        own |= {name: value for name, value in environment.SHARED_GPU.items() if name not in os.environ}
    if role == "trainer" and launch.gpus and not {"PYTORCH_ALLOC_CONF", *environment.ALLOCATOR} & given:
        pages = environment.TAKING_TURNS * placement.colocated
        own |= {name: value + pages for name, value in environment.ALLOCATOR.items()}
    divides_sequences = config.trainer.parallel.tp * config.trainer.parallel.cp > 1
    if role == "trainer" and launch.gpus and divides_sequences and "CUDA_DEVICE_MAX_CONNECTIONS" not in given:
        own["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron's collectives then start before the products that hide them
    if resources.segment and "NCCL_MNNVL_CLIQUE_ID" not in given:
        # Each component and job has its own IMEX channel, so NVLink between two of them fails. They use the NICs.
        if "SLURM_RL_EXTRA" in os.environ:
            own["NCCL_MNNVL_CLIQUE_ID"] = os.environ["SLURM_JOB_ID"]
        elif placement.trainer.component != placement.generator.component or placed.component:
            own["NCCL_MNNVL_CLIQUE_ID"] = str(placed.component + 1)
    if placement.nodes_per_replica > 1 and role != "hosted":
        own["VLLM_HOST_IP"] = host
    if "PYTHONPATH" in resources.env and resources.container:  # keep the copy of this package in reach
        return os.environ | own | resources.env | {"PYTHONPATH": f"{attempt.path}/code:{resources.env['PYTHONPATH']}"}
    return os.environ | own | resources.env
