"""Injects the fault named in FAULT into the programs of a real job. Python imports this module as it starts."""

import asyncio
import contextlib
import gc
import itertools
import json
import math
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

fault, program = os.environ.get("FAULT"), os.environ.get("SLURM_RL_PROGRAM", "")

is_coordinator, is_rank = "slurm_rl.coordinator" in sys.orig_argv, sys.orig_argv[1:] == ["-u", "-m", "slurm_rl.trainer"]
attempt = Path(os.environ.get("SLURM_RL_ATTEMPT", ""))

if fault == "crash" and is_coordinator:
    os._exit(7)

if fault == "idle" and program:  # programs that never get going cost no CPU, where only Slurm is tested
    time.sleep(3600)

if fault == "nan" and is_coordinator:
    from slurm_rl.coordinator.engines import Engines

    train = Engines.train
    Engines.train = lambda self, step, episodes: train(
        self, step, [replace(one, advantage=math.nan) if step in (2, 4, 5, 6) else one for one in episodes]
    )

if fault == "lockstep" and is_coordinator:
    from slurm_rl.coordinator.batches import RolloutSource

    make, numbers = RolloutSource.next, itertools.count(1)

    async def make_during_training(self):
        step = next(numbers)
        while step > 1 and not (attempt / f"training-{step - 1}").exists():
            await asyncio.sleep(0.05)
        batch = await make(self)
        (attempt / f"made-{step}").touch()
        return batch

    RolloutSource.next = make_during_training

if fault == "lockstep" and is_rank:
    from slurm_rl.trainer import step as stepping

    train_step, numbers = stepping.train_step, itertools.count(1)

    def train_until_made(*arguments):
        (attempt / f"training-{(step := next(numbers))}").touch()
        while not (attempt / f"made-{step + 1}").exists():
            time.sleep(0.05)
        return train_step(*arguments)

    stepping.train_step = train_until_made

if fault == "long-tail" and is_coordinator:
    # A batch's first group starts only when the trainer has had a part of the others, and no file `hold-STEP` is there.
    from slurm_rl.coordinator.engines import Engines
    from slurm_rl.coordinator.episodes import RolloutRunner

    group, train_early = RolloutRunner.group, Engines.train_early

    async def train_early_and_tell(self, step, *arguments):
        await train_early(self, step, *arguments)
        (attempt / f"begun-{step}").touch()

    async def late_group(self, task, prompt, samples, temperature, name, **filters):
        before, place = divmod(int(name.removeprefix("train/")), int(os.environ["PROMPTS"]))
        begun, held = attempt / f"begun-{before + 1}", attempt.parents[2] / f"hold-{before + 1}"
        while place == 0 and (held.exists() or not begun.exists()):
            await asyncio.sleep(0.05)
        return await group(self, task, prompt, samples, temperature, name, **filters)

    RolloutRunner.group, Engines.train_early = late_group, train_early_and_tell

if fault == "linger" and is_coordinator:
    # Attempt K lingers in the K-th of PHASES, once it has made a step, until it is asked to end.
    from slurm_rl.coordinator import pool, trainer_client, validation
    from slurm_rl.rewards import scoring

    phase = dict(enumerate(os.environ["PHASES"].split(), 1)).get(int(attempt.name))
    owner, method = {
        "generation": (pool.Replica, "generate_each"),
        "grading": (scoring.Rewards, "score"),
        "validation": (validation.Validator, "validate"),
    }.get(phase, (trainer_client.TrainerClient, "send"))
    real, start = getattr(owner, method), json.loads((attempt / "job.json").read_text())["step"]

    async def linger():
        (attempt / "lingering").touch()
        while not {"warned", "preempted"} & set(os.listdir(attempt / "endings")):
            await asyncio.sleep(0.05)

    async def lingering(self, *arguments, **options):
        rows = (attempt.parent.parent / "metrics.jsonl").read_text().splitlines()
        advanced = rows and json.loads(rows[-1])["step"] > start
        running = asyncio.ensure_future(real(self, *arguments, **options))
        if advanced and (method != "send" or arguments[0].action == phase):
            await linger()
        return await running

    setattr(owner, method, lingering)

if fault == "skip-sync" and is_coordinator:
    from slurm_rl.coordinator.engines import Engines

    async def pretend(self, version):
        for replica in self.pool.replicas:
            replica.version, replica.serving = version, True

    Engines.sync = pretend

if fault in ("receiver-raises", "flipped-bit") and program == "generator-0":
    import torch

    from slurm_rl.weights import sync_group, transfer

    receive, add = transfer.receive, sync_group.Checksum.add

    def receive_half(*arguments):
        for count, item in enumerate(receive(*arguments)):
            if count == 5:
                raise MemoryError("no room for the sixth tensor")
            yield item

    def add_damaged(self, flat):
        flat.view(torch.uint8)[0] ^= 1
        add(self, flat)

    if fault == "receiver-raises":
        transfer.receive = receive_half
    else:
        sync_group.Checksum.add = add_damaged

if fault == "dies-in-sync" and program.startswith("generator") and program != "generator-0":
    from slurm_rl.weights import transfer

    receive_all, cue = transfer.receive, attempt.parent.parent / "die-in-the-next-sync"

    def receive_until_dead(*arguments):
        for count, item in enumerate(receive_all(*arguments)):
            if count == 2 and cue.exists():
                number = int(cue.read_text() or 9)
                cue.unlink()
                os.kill(os.getpid(), number)
            yield item

    transfer.receive = receive_until_dead

if fault == "weigh-buckets" and program == "generator-0":
    from torch.multiprocessing.reductions import StorageWeakRef

    from slurm_rl.weights import transfer

    receive_plain = transfer.receive

    def receive_weighing(*arguments):
        sizes, most = {}, 0
        for name, tensor in receive_plain(*arguments):
            if ".experts." in name:
                sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            most = max(most, sum(size for storage, size in sizes.items() if not storage.expired()))
            yield name, tensor
        (attempt / "most-bytes-held").write_text(str(most))

    transfer.receive = receive_weighing

if fault == "bad-node" and "-gpu-" in program and os.environ["SLURMD_NODENAME"] == "n2":
    from slurm_rl.weights.sync_group import SyncGroup

    def fail_to_send(*_):
        raise RuntimeError("the cable is out")

    SyncGroup.broadcast = fail_to_send

if fault == "broken-engine" and sys.orig_argv[1] == "-Pc" and os.environ.get("SLURMD_NODENAME") == "n2":
    os.write(2, b"ImportError: libcudart.so.13: cannot open shared object file\n")
    os._exit(1)

if fault == "dead-node" and "-gpu-" in program and os.environ["SLURMD_NODENAME"] == "n3":
    os.abort()

if fault == "count-decode-graphs" and {"--multiprocessing-fork", "slurm_rl.generator.server"} & set(sys.orig_argv):
    from slurm_rl.generator.decode_graphs import _Output

    get_output = _Output.get_output

    def get_output_counting(self):
        with open(attempt / "decode-graphs", "a") as file:
            file.write(".")
        return get_output(self)

    _Output.get_output = get_output_counting

if fault == "gpu-fills-up" and is_rank and os.environ["LOCAL_RANK"] == "0":
    # After step 1, torch's allocator leaves this rank room for only half of that step's activations.
    import torch

    from slurm_rl.trainer import sizing
    from slurm_rl.trainer import step as stepping

    train_step, steps = stepping.train_step, itertools.count(1)

    def train_and_lose_memory(policy, *arguments):
        torch.cuda.reset_peak_memory_stats()
        row = train_step(policy, *arguments)
        if next(steps) == 1:
            torch.cuda.empty_cache()
            limit = (row["peak_memory_gib"] * 2**30 + torch.cuda.memory_allocated()) / 2
            limit += (policy.ranks.parallel.tp > 1) * (sizing.NEARLY_FULL - 0.5) * 2**30
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        return row

    stepping.train_step = train_and_lose_memory

if fault == "out-of-memory" and is_rank and os.environ["LOCAL_RANK"] == "0":
    # From step 2 of the first attempt on, this rank has no room for a micro-batch of more than 256 tokens.
    import torch

    from slurm_rl.trainer.policy import Policy

    read_out = Policy._read_out

    def read_out_or_fail(self, batch, *arguments, **named):
        late = attempt.name != "1" or not list(attempt.glob("batches/step_1.*"))
        if late and torch.is_grad_enabled() and len(batch.pack.tokens_T) > 256:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return read_out(self, batch, *arguments, **named)

    Policy._read_out = read_out_or_fail

if fault == "lists-imports" and program.startswith("generator"):

    class Listing:
        @staticmethod
        def find_spec(name, *_):
            if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":  # an import, and not only a search
                with open(attempt / "imports", "a") as listed:
                    print(name, file=listed)

    sys.meta_path.insert(0, Listing)

if fault == "campaign":
    # A file `hold-in-PHASE` beside the run keeps one program in that phase, until the file `held` is removed.
    gc.set_threshold(100_000)  # restarts are most of the campaign's cost, and collecting is much of an import's
    folder = attempt.parent.parent.parent

    def hold(phase):
        with contextlib.suppress(FileNotFoundError):
            (folder / f"hold-in-{phase}").rename(folder / "held")
            while (folder / "held").exists():
                time.sleep(0.05)


if fault == "campaign" and "slurm_rl.generator.server" in sys.orig_argv:
    import torch

    from slurm_rl.weights import transfer

    receive_unwatched, half_synced = transfer.receive, False

    def receive_watched(*arguments):
        global half_synced
        half_synced = True
        for count, item in enumerate(receive_unwatched(*arguments)):
            if count == 5:
                hold("sync")
                time.sleep(5 if (folder / "slowly").exists() else 0.3)
            yield item
        half_synced = False

    def before_forward(module, _):
        if type(module).__name__.endswith("DecoderLayer"):
            hold("generation")
            if half_synced:
                (folder / "generated-half-synced").touch()

    transfer.receive = receive_watched
    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)

if fault == "campaign" and is_rank:
    from torch.distributed.checkpoint import FileSystemWriter

    write_data = FileSystemWriter.write_data
    FileSystemWriter.write_data = lambda *arguments: hold("save") or write_data(*arguments)

if fault == "sleeps-when-split" and "slurm_rl.generator.server" in sys.orig_argv:
    from slurm_rl.generator import compat

    default_options = compat.default_options
    compat.default_options = lambda *given, **named: default_options(*given, **named) | {"enable_sleep_mode": True}
