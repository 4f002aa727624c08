"""The generator's end of the weight sync. vLLM mixes this class into each worker; /collective_rpc calls it."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from slurm_rl.config.schema import GeneratorParallel
from slurm_rl.errors import RunError
from slurm_rl.generator import compat, gpt_oss
from slurm_rl.generator.stacks import StackLoader
from slurm_rl.models import trained_spec
from slurm_rl.models.folder import SCALES
from slurm_rl.models.layout import quantized
from slurm_rl.models.spec import Shape
from slurm_rl.runtime.program import Program
from slurm_rl.weights import transfer
from slurm_rl.weights.checkpoint_reader import CheckpointReader, trained_tensors
from slurm_rl.weights.fp8 import with_scales
from slurm_rl.weights.handover import Meeting, Patience
from slurm_rl.weights.integrity import find_damage
from slurm_rl.weights.plan import Bucket, check_offer
from slurm_rl.weights.shards import narrowed, shard_of
from slurm_rl.weights.store import join_by_url, join_store
from slurm_rl.weights.sync_group import Checksum, SyncGroup, SyncGroupBroken
from slurm_rl.weights.tensors import ModelFiles

Broken = dict[str, str]
Tensors = Iterator[tuple[str, torch.Tensor]]
_program = cache(Program.from_environment)

if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # a replica across nodes, whose workers are about to meet
    join_by_url()


class Receiver:
    # `self` is vLLM's worker. It refuses an extension that shares a name with it, hence the prefixes.
    slurm_rl_groups: list[transfer.Source]  # one for each trainer stage

    def slurm_rl_connect(self: Any, request: str) -> Broken | None:
        """Takes a handover from the trainer rank on its GPU, or else joins the sync groups.

        `request` holds each trainer stage's offer, and this replica's place among the receivers.
        """
        with _reporting() as program:
            fields, timeout_s = json.loads(request), program.config.timeouts.sync_s
            offers, number = fields["offers"], fields["sync_group"]
            plan = [Bucket(**bucket) for offer in offers for bucket in offer["buckets"]]
            offered = (item for bucket in plan for item in bucket.tensors.items())
            spec = trained_spec(program.inputs.model, program.config)
            check_offer(offered, spec.tensors)
            if getattr(self.model_config, "word_embeddings_untied_by_checkpoint", False):
                raise RunError("generator.vllm.load_format: vLLM would keep the stored lm_head for ever; remove it")
            self.slurm_rl_fp8 = quantized(spec) if program.config.generator.precision == "fp8" else set()
            compat.before_serving(self)
            self.slurm_rl_disconnect()
            addresses = [offer["addresses"] for offer in offers]
            positions, parallel = len(addresses[0]), program.config.generator.parallel
            position = self.rank % positions
            rank, size = (1 + (count - 1) // positions for count in (fields["first_rank"] + self.rank, fields["size"]))
            shard = shard_of(spec, parallel if positions > 1 else GeneratorParallel(), position)
            self.slurm_rl_plan = [own for bucket in plan if (own := narrowed(bucket, shard)).tensors]
            if not (hasattr(self, "slurm_rl_loader") and self.slurm_rl_loader.plan == self.slurm_rl_plan):
                self.slurm_rl_loader = StackLoader(self.model_runner.get_model(), self.slurm_rl_plan, shard)
            self.slurm_rl_dtype = getattr(torch, offers[0]["dtype"])
            # Some families have the embedding and the head on every stage, though only one stage uses each.
            layers = (weight for weight in spec.weights if isinstance(weight.place, int))
            unsent = {name: shape for weight in layers for name, shape in weight.parts.items() if name not in shard}
            self.slurm_rl_unchecked = unsent if positions > 1 else None
            is_aborted = partial(program.attempt.is_aborted, number)
            try:
                if offers[0].get("ipc"):
                    meeting = Meeting(join_store(addresses[0][0], timeout_s), number, Patience(timeout_s, is_aborted))
                    if handover := meeting.join(fields["first_rank"] + self.rank - 1, self.device):
                        self.slurm_rl_groups = [handover] * len(offers)
                        return None
                for stage in addresses:
                    store = join_store(stage[position], timeout_s)
                    self.slurm_rl_groups.append(
                        SyncGroup(store, rank, size, self.device, timeout_s, number, is_aborted)
                    )
            except SyncGroupBroken as error:
                return {"broken": str(error)}
            return None

    def slurm_rl_receive(self: Any) -> list[str] | Broken:
        """Returns the checksum of what came from each stage. After a broken sync the weights are not to be used."""
        checksums, broken = [Checksum() for _ in self.slurm_rl_groups], {}
        allocate = partial(torch.empty, dtype=self.slurm_rl_dtype, device=self.device)

        def tensors() -> Tensors:
            missing = {name: shape for bucket in self.slurm_rl_plan for name, shape in bucket.stacks.items()}
            try:
                for name, tensor in transfer.receive(self.slurm_rl_groups, self.slurm_rl_plan, allocate, checksums):
                    del missing[name]
                    yield name, tensor
            except SyncGroupBroken as error:  # a reload that is left half-way cannot be begun again
                broken["broken"] = str(error)
                yield from ((name, allocate(shape).zero_()) for name, shape in missing.items())

        loader = self.slurm_rl_loader
        with _reporting(), _nothing_left_stale(self.model_runner.get_model(), loader.loaded), compat.reloading(self):
            unsent, parts = self.slurm_rl_unchecked, with_scales(tensors(), self.slurm_rl_fp8)
            coming = compat.loading_at_once(loader.for_loaders(parts, marked=unsent is not None))
            with nullcontext(coming) if unsent is None else _checking_shard(coming, unsent, allocate(())) as coming:
                self.reload_weights(weights_iterator=coming)  # model.load_weights fails on layers that were repacked
            self.slurm_rl_unchecked = None
        return broken or [checksum.digest() for checksum in checksums]

    def slurm_rl_load(self: Any, step: str) -> None:
        """Reads the weights of a step that `slurm-rl eval` evaluates. Those of step 0 are the model's own."""
        with _reporting() as program:
            config, folder = program.config, Path(program.inputs.model)
            spec, path = trained_spec(folder, config), program.run.evaluated_path(int(step)) / "trainer"
            if int(step) and (why := find_damage(path)):
                raise RunError(f"the checkpoint of step {step} cannot be read: {why}")
            checkpoint = CheckpointReader(path) if int(step) else None
            tensors = trained_tensors(ModelFiles(folder), spec, config.trainer, checkpoint, self.model_config.dtype)
            fp8 = quantized(spec) if config.generator.precision == "fp8" else set()
            compat.before_serving(self)
            with _nothing_left_stale(self.model_runner.get_model()), compat.reloading(self):
                here = ((name, tensor.to(self.device)) for name, tensor in tensors)
                self.reload_weights(weights_iterator=compat.loading_at_once(with_scales(here, fp8)))

    def slurm_rl_temper(self: Any) -> None:
        """Divides a teacher's logits by the student's temperature, which vLLM does not apply to a prompt."""
        with _reporting() as program:
            heads = [one for one in self.model_runner.get_model().modules() if isinstance(one, LogitsProcessor)]
            if not heads:
                raise RunError("vLLM cannot apply a temperature to this teacher; set rollout.temperature to 1")
            for head in heads:
                head.scale /= program.config.rollout.temperature

    def slurm_rl_disconnect(self: Any) -> None:
        for sync_group in getattr(self, "slurm_rl_groups", []):
            sync_group.close()
        self.slurm_rl_groups = []

    def slurm_rl_ping(self) -> None:
        """Does nothing, but shows that the worker answers.

        Unlike /health, this is answered only if the engine and every worker are still turning.
        """


@contextmanager
def _checking_shard(tensors: Tensors, unsent: dict[str, Shape], scalar: torch.Tensor) -> Iterator[Tensors]:
    """Offers NaN for all that this worker was not sent, and raises if a loader takes any. Once for each sync group."""
    latest = ""

    def offered() -> Tensors:
        nonlocal latest
        nan = scalar.fill_(torch.nan)
        for name, tensor in chain(tensors, ((name, nan.expand(shape)) for name, shape in unsent.items())):
            latest = name
            yield name, tensor

    def check(operation: Any, arguments: tuple[Any, ...]) -> None:
        copies = operation is torch.ops.aten.copy_.default and not arguments[1].is_meta
        if copies and arguments[1].bfloat16().isnan().any():
            raise RunError(
                f"weight sync: vLLM reads a part of {latest} that this worker is not sent, or the trainer has NaN "
                "in it; if the model is divided in a way of its own, set weights.whole = true"
            )

    with compat.watching_loaders(check):
        yield offered()


@contextmanager
def _nothing_left_stale(model: Any, stacked: Collection[str] = ()) -> Iterator[None]:
    """Raises if a parameter was not reloaded, by vLLM's loaders or as one of those that are `stacked` meanwhile.

    Of a scale that never came, vLLM says nothing. It reports some experts by the module above theirs.
    """
    load = model.load_weights
    if type(model).__name__ == "GptOssForCausalLM":
        load = partial(gpt_oss.load_weights, model, load)

    def load_all(weights: Tensors) -> set[str]:
        scales = {name for name, _ in model.named_parameters() if name.endswith(SCALES)}
        loaded = load(weights)
        loaded = {*loaded, *stacked} if stacked else loaded
        if stale := {name for name in scales if not {name, name.replace(".routed_experts.", ".")} & loaded}:
            raise RunError(f"weight sync: vLLM holds {min(stale)}, and no new scale was made for it")
        return loaded

    with mock.patch.object(model, "load_weights", load_all):
        yield


@contextmanager
def _reporting() -> Iterator[Program]:
    """Reports a worker's exception to the run.

    vLLM answers a worker's exception with a bare 500, while the trainer waits in its broadcast.
    """
    program = _program()
    try:
        yield program
    except Exception as error:
        program.report(error)
        raise
