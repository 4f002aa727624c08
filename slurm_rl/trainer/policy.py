"""The model under training, with its optimiser: forward passes and updates over packs."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor
from torch.nn.functional import embedding

from slurm_rl.config.schema import Trainer
from slurm_rl.models import load_spec
from slurm_rl.models.layout import micro_batches_at_once
from slurm_rl.models.vision import Vision, with_tower
from slurm_rl.rundir.batch import Pack
from slurm_rl.trainer import compat, fp8
from slurm_rl.trainer.adapters import Adapters
from slurm_rl.trainer.dither import dither
from slurm_rl.trainer.logprobs import Readout, token_outputs
from slurm_rl.trainer.micro_batch import MicroBatch
from slurm_rl.trainer.model import build_model
from slurm_rl.trainer.offload import CpuOffloader, step_from_host
from slurm_rl.trainer.packing import Packing
from slurm_rl.trainer.ranks import Ranks
from slurm_rl.trainer.reduction import GradientReducer
from slurm_rl.trainer.shards import Shards
from slurm_rl.trainer.step_down import Fallback, StepDown
from slurm_rl.trainer.tower import attach_tower

# From a micro-batch, and the columns of `token_outputs`: what to minimise, and what to report.
LossFunction = Callable[..., tuple[Tensor, Tensor]]


class Policy:
    def __init__(
        self,
        folder: Path,
        settings: Trainer,
        ranks: Ranks,
        temperature: float,
        *,
        reference: bool,
        family: str | None = None,
        fallback: Fallback | None = None,
        entropy: bool = False,
        top_p: float | None = None,
        top_k: int | None = None,
        head: Literal["vocabulary", "reward", "value"] = "vocabulary",
        critic: "Policy | None" = None,
        vision: Vision | None = None,
    ) -> None:
        """With a `head` of one number, what is called a log-prob here is that number. A `critic` rests and is saved
        together with this model.
        """
        spec, self.ranks, self.critic = load_spec(folder, family), ranks, critic
        spec, self._rope_axes = (with_tower(spec, vision, folder), vision.rope_axes) if vision else (spec, ())
        self.spec = spec if head == "vocabulary" else spec.scoring()
        self.offloader: CpuOffloader = critic.offloader if critic else CpuOffloader()
        self.models = build_model(self.spec, settings, ranks)
        if vision:
            attach_tower(self.models, folder, self.spec, vision, ranks)
        self.shards = Shards(self.models, self.spec, ranks)
        # Values that start at 0 add no noise to the first advantages.
        self.shards.load(folder, (spec.transformer["hidden_size"] + 1) ** -0.5 if head == "reward" else 0.0)
        config = self.models[0].config
        self.dtype: torch.dtype = config.params_dtype
        self._step_down = StepDown(self.models, settings, ranks, fallback or Fallback())
        self._alignment = (128 if settings.transformer_engine else 16) if settings.precision == "fp8" else 1
        ropes = [one for one in (self.spec.rope_frequencies, self.spec.window_rope_frequencies) if one is not None]
        self._frequencies_F = [torch.tensor(one, dtype=torch.float32, device=ranks.device) for one in ropes]
        group = parallel_state.get_tensor_model_parallel_group() if settings.parallel.tp > 1 else None
        self._head = Readout(
            self.spec.vocab_size,
            temperature / self.spec.head.scale,
            group,
            entropy,
            self.spec.head.softcap,
            top_p,
            top_k,
        )

        for shard in self.shards.all:
            shard.parameter.requires_grad_(settings.trains(shard.weight.name))
        self._adapters = settings.lora and Adapters(settings.lora, ranks)
        if self._adapters:
            self.shards.adapt(self._adapters, config)
            if ranks.stage == 0:  # or a layer that is recomputed would silently give its adapters no gradient
                self.models[0].embedding.register_forward_hook(lambda *hooked: hooked[-1].detach().requires_grad_())
        self._trained = [shard.parameter for shard in self.shards.all if shard.parameter.requires_grad]
        self._starts_at_zero = bool(settings.lora and not settings.lora.adapter)  # so the reference is without adapters
        self._reference = list(map(self._on_host, self._trained)) if reference and not self._starts_at_zero else []

        self._reducer = GradientReducer(self.models, settings)
        self._replicas = self._reducer.replicas
        self._summed: list[MicroBatch] = []  # whose gradients wait in the buffer for the rest of their update
        self._results: list[Tensor] = []  # the loss's second value for each of those
        adam = OptimizerConfig(
            lr=settings.lr,
            adam_beta1=settings.adam_beta1,
            adam_beta2=settings.adam_beta2,
            adam_eps=settings.adam_eps,
            params_dtype=self.dtype,
            bf16=config.bf16,
            use_distributed_optimizer=True,
        )
        self.optimizer = get_megatron_optimizer(adam, self._replicas)
        for group in self.optimizer.param_groups:
            group["fused"] = True  # torch's default Adam makes a temporary copy of the whole state
        compat.allocate_adam_state(self.optimizer, on_host=settings.offload_optimizer)
        for inner in compat.adams(self.optimizer) if settings.offload_optimizer else []:
            inner.step = partial(step_from_host, inner)
        for parameter, *_, flats in compat.optimizer_shards(self.optimizer) if settings.dither else []:
            if parameter.dtype == torch.bfloat16:
                dither(flats["param"])
        torch.cuda.empty_cache()  # of the weights' first copy. NCCL cannot allocate from what torch keeps.
        self._reducer.finish()  # so NCCL connects the ranks now, and not within a backward pass

    @property
    def settings(self) -> Trainer:
        """The trainer's settings, with the micro-batch size and the recomputation that hold now."""
        return self._step_down.settings

    @property
    def recomputed_layers(self) -> int:
        """How many layers this pipeline stage recomputes."""
        layers = sum(len(model.decoder.layers) for model in self.models)
        return self.settings.recomputed(layers) if self.settings.recompute_activations else 0

    def warm_up(self, max_seq_len: int) -> None:
        """Runs the fullest micro-batches that there can be, to compile the kernels and to see that they fit."""
        whole, rest = divmod(self.settings.micro_batch_tokens or max_seq_len, max_seq_len)
        lengths_S = np.array([max_seq_len] * whole + [rest] * (rest > 1))
        loss_mask_T = np.concatenate([np.arange(length) > 0 for length in lengths_S])
        tokens_T = np.random.default_rng(self.ranks.dp).integers(self.spec.vocab_size, size=len(loss_mask_T))
        batch = MicroBatch.of(
            Pack(lengths_S, tokens_T, loss_mask_T, 0.0 * loss_mask_T, 0.0 * loss_mask_T), self.ranks.device
        )
        self._gradients([batch] * (2 * self.ranks.parallel.pp - 1), _plain_sum)
        self.logprobs([batch])  # a pass without a gradient has kernels of its own
        if self.critic:
            self.critic.warm_up(max_seq_len)

    def rest(self, *, weights: bool) -> None:
        """Leaves the GPU with nothing, or with the `weights` alone, until `offloader.fetch`."""
        if self.critic:
            self.critic.rest(weights=False)
        own = [shard.parameter for shard in self.shards.all]
        shared = {one.untyped_storage() for one in own}  # in FP32, the optimiser updates the weights themselves
        state = (one for *_, flats in compat.optimizer_shards(self.optimizer) for one in flats.values() if one.ndim)
        self.offloader.offload((one.main_grad for one in self._trained), keep=False)  # type: ignore[attr-defined]
        self.offloader.offload(
            one for one in state if one.device == self.ranks.device and one.untyped_storage() not in shared
        )
        (self.offloader.fetch if weights else self.offloader.offload)(own)

    def logprobs(self, batches: list[MicroBatch]) -> list[Tensor]:
        """The log-probs of each micro-batch's valid tokens. Only the last pipeline stage gets any."""

        def passes(pieces: list[MicroBatch]) -> list[Tensor]:
            groups = itertools.batched(pieces, micro_batches_at_once(self.settings, self.spec, len(pieces)))
            return self._run(list(map(MicroBatch.joined, groups)), _plain_sum, backward=False)

        with torch.no_grad(), nullcontext() if self._summed else fp8.rounding_once():  # that borrows the buffer
            found = self._step_down.run(passes, batches)
        return list(torch.cat(found).split([len(batch.tokens_V) for batch in batches])) if found else []

    def accumulate(self, batches: list[MicroBatch], loss: LossFunction) -> None:
        """Sums these micro-batches' gradients for the next `update`, which must be given the same loss."""
        self._results = self._gradients(batches, loss, last=False)
        self._summed += batches

    def update(
        self, batches: list[MicroBatch], loss: LossFunction, lr: float, scale: float = 1.0
    ) -> tuple[list[Tensor], float]:
        """One optimiser step on `scale` times the sum of `loss(batch, logprobs)[0]` over all ranks' micro-batches,
        with those that `accumulate` has had.

        Returns each call's second value, and the gradient's norm before clipping. If that is not finite, which all
        ranks see alike, neither the weights nor the optimiser's state change.
        """
        results = self._gradients(batches or [self._summed[0].filler()], loss)
        self._summed, self._results = [], []
        finalize_model_grads(self._replicas)
        for group in self.optimizer.param_groups:
            group["lr"], group["weight_decay"] = lr, self.settings.weight_decay * group["wd_mult"]
        # The parts of Megatron's `step`, which would apply a NaN: it looks for one only under FP16 loss scaling.
        self.optimizer.prepare_grads()
        if scale != 1 and (own := self.optimizer.get_parameters()):
            torch._foreach_mul_([one.grad for one in own], scale)
        norm = float(self.optimizer.get_grad_norm())
        if math.isfinite(norm):
            clip_grad_by_total_norm_fp32(self.optimizer.get_parameters(), self.settings.max_grad_norm, norm)
            self.optimizer.step_with_ready_grads()
        return results, norm

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Computes with the initial weights, and without top-p or top-k."""
        head, self._head = self._head, replace(self._head, top_p=None, top_k=None)
        with self._initial_weights():
            yield
        self._head = head

    @contextmanager
    def _initial_weights(self) -> Iterator[None]:
        """Swaps in the initial weights. They wait on the host, and borrow the idle gradient buffer on the GPU."""
        if self._adapters and self._starts_at_zero:
            self._adapters.enabled = False
            yield
            self._adapters.enabled = True
            return
        if self._summed:
            yield from self._initial_weights_in_place()
            return
        parameters: list[Any] = self._trained
        own = [parameter.data for parameter in parameters]
        for parameter, initial in zip(parameters, self._reference, strict=True):
            room = parameter.main_grad.view(-1).view(initial.dtype)[: initial.numel()].view_as(initial)
            parameter.data = room.copy_(initial, non_blocking=True)
        yield
        for parameter, data in zip(parameters, own, strict=True):
            parameter.data = data

    def _initial_weights_in_place(self) -> Iterator[None]:
        """Overwrites the weights, for when the gradient buffer is in use, and then has the optimiser restore them.

        Weights in BF16 are its own, rounded. Of those in FP32 it has no copy, so they wait on the host.
        """
        only_copies = [(one, one.detach().to("cpu", copy=True)) for one in self._trained if one.dtype == torch.float32]
        for parameter, initial in zip(self._trained, self._reference, strict=True):
            parameter.data.copy_(initial, non_blocking=True)
        yield
        for parameter, own in only_copies:
            parameter.data.copy_(own)
        self.optimizer.quantize_and_sync_model_params_from_main_params()

    def _on_host(self, parameter: Tensor) -> Tensor:
        copy = torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu", pin_memory=parameter.is_cuda)
        return copy.copy_(parameter.detach())

    def _gradients(self, batches: list[MicroBatch], loss: LossFunction, *, last: bool = True) -> list[Tensor]:
        """Adds to the update's gradient. With its `last` micro-batches, the ranks' sums are reduced too."""
        tries = itertools.count()

        def passes(pieces: list[MicroBatch]) -> list[Tensor]:
            if afresh := next(tries) or not self._summed:
                for replica in self._replicas:
                    replica.zero_grad_buffer()
                self.optimizer.zero_grad()
            return ([] if afresh else self._results) + self._run(pieces, loss, backward=True, reduces=last)

        return self._step_down.run(passes, batches, self._summed, self._reducer.finish if last else lambda: None)

    def _run(
        self, batches: list[MicroBatch], loss: LossFunction, *, backward: bool, reduces: bool = False
    ) -> list[Tensor]:
        no_tokens = torch.zeros((), dtype=torch.int, device=self.ranks.device)  # or Megatron averages the packs

        parallel, count = self.ranks.parallel, len(batches)
        if parallel.vpp > 1:  # the interleaved schedule takes whole rounds
            # With only one, the first stage is still sending forward when the last sends back, and both wait for ever.
            rounds = max(math.ceil(count / parallel.pp), 2 if backward else 1)
            batches = batches + [batches[0].filler()] * (rounds * parallel.pp - count)
        if reduces:
            self._reducer.expect(len(batches))

        def forward(numbered: Iterator[tuple[int, MicroBatch]], model: Any) -> tuple[Tensor, Callable[..., Any]]:
            index, batch = next(numbered)

            def finish(outputs_VO: Tensor) -> tuple[Tensor, Tensor, Tensor]:
                top = [outputs_VO[:, 3:]] if outputs_VO.shape[1] > 3 else []
                value, result = (loss if index < count else _plain_sum)(batch, *outputs_VO[:, :3].unbind(1), *top)
                return value, no_tokens, result

            packing = Packing.of(batch.pack, self.ranks, self._frequencies_F, self._alignment, self._rope_axes)
            head = partial(self._read_out, batch, packing)
            return model(packing.tokens_R[None], None, None, packed_seq_params=packing, output_processor=head), finish

        iterators = [enumerate(batches) for _ in self._replicas]
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iterators if parallel.vpp > 1 else iterators[0],
            model=self._replicas,
            num_microbatches=len(batches),
            seq_length=parallel.tp * parallel.cp,  # unused: the stages tell each other every pack's length
            micro_batch_size=1,
            forward_only=not backward,
        )[:count]

    def _read_out(self, batch: MicroBatch, packing: Packing, hidden_states: Tensor, **megatron: Any) -> Tensor:
        """Applies the output head.

        Every rank of the last stage gets the O outputs of all V tokens, and so computes the same loss.
        """
        if self._head.group:
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, False)
        places_V = packing.place_T[batch.positions_V - 1]  # each token is predicted by the one before

        def outputs(some: Any) -> Tensor:
            hidden_VD = embedding(places_V[some], hidden_states.squeeze(1))
            if self.spec.scores:
                return self.models[-1].score(hidden_VD)
            tied, top_ids_VK = megatron["output_weight"], None if batch.top_ids_VK is None else batch.top_ids_VK[some]
            weight_WD = megatron["output_layer"].weight if tied is None else tied
            return token_outputs(hidden_VD, weight_WD, batch.tokens_V[some], self._head, top_ids_VK)

        if self.ranks.parallel.cp == 1:
            return outputs(slice(None))
        own = outputs(here_V := places_V >= 0)
        spread_VO = own.new_zeros(len(here_V), own.shape[1]).masked_scatter(here_V[:, None], own)
        group = parallel_state.get_context_parallel_group()
        return tensor_parallel.reduce_from_tensor_model_parallel_region(spread_VO, group)  # the gradient passes as is


def _plain_sum(_batch: MicroBatch, logprobs_V: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return logprobs_V.sum(), logprobs_V.detach()
