"""Sums the data-parallel ranks' gradients bucket by bucket, while an update's last backward pass still runs.

Megatron's `overlap_grad_reduce` starts a bucket once autograd has reported each of its parameters. Our experts and our
output head add to `main_grad` themselves, and an adapter or a tower may be unused on one rank, which would then start
the buckets in another order. So here a bucket starts when the backward pass has gone below its lowest layer.
"""

import copy
import math
import re
from collections import Counter, deque
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor

from slurm_rl.config.schema import Trainer

BUCKETS = 8  # the last has nothing to hide behind; each further one cuts a checkpoint into more pieces
_REORDERING = re.compile("overlap|wgrad|cuda_graph")  # Megatron's options that move a layer's gradients out of its turn


class GradientReducer:
    def __init__(self, models: list[Any], settings: Trainer) -> None:
        peers = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        expert_peers = parallel_state.get_expert_data_parallel_world_size() if models[0].config.num_moe_experts else 1
        self.replicas = [_replicated(model, peers, expert_peers) for model in models]
        shared = self.replicas if peers * expert_peers > 1 else []
        levels = {parameter: level for model in models for parameter, level in _levels(model).items()}
        buckets = [bucket for one in shared for bucket in one.bucket_groups + one.expert_parallel_bucket_groups]
        lowest = [(min(levels.get(parameter, 0) for parameter in bucket.params), bucket) for bucket in buckets]
        self._buckets = sorted(lowest, key=lambda one: -one[0])  # the same order on every rank
        self._waiting, self._reached, self._micro_batches = deque(self._buckets), Counter[int](), 0
        for bucket in buckets:  # which makes its collective asynchronous, and leaves Megatron's hooks as they are
            bucket.ddp_config = copy.copy(bucket.ddp_config)
            bucket.ddp_config.overlap_grad_reduce = True
        if buckets and not any(map(_REORDERING.search, settings.megatron)):
            for layer in (layer for model in models for layer in model.decoder.layers):
                layer.register_forward_hook(self._after_layer)

    def expect(self, micro_batches: int) -> None:
        """Announces an update's last backward passes. `finish` must follow, even if they fail."""
        self._reached.clear()
        self._micro_batches = micro_batches

    def finish(self) -> None:
        """Starts the remaining buckets, and waits for all.

        A rank that ran out of memory thus takes part in the collectives that the others have started. All ranks then
        discard the sum.
        """
        self._start_above(-1)
        for _, bucket in self._buckets:
            bucket.finish_grad_sync()
        self._waiting, self._micro_batches = deque(self._buckets), 0

    def _after_layer(self, layer: Any, _inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        if self._micro_batches and torch.is_grad_enabled() and outputs[0].requires_grad:
            outputs[0].register_hook(partial(self._before_backward, layer.layer_number))

    def _before_backward(self, number: int, _gradient: Tensor) -> None:
        """Autograd runs later nodes first, so this micro-batch has given all layers above their gradients."""
        self._reached[number] += 1
        assert self._reached[number] <= self._micro_batches, "a layer was passed twice, so a bucket started too early"
        if self._reached[number] == self._micro_batches:
            self._start_above(number)

    def _start_above(self, number: int) -> None:
        while self._waiting and self._waiting[0][0] > number:
            self._waiting.popleft()[1].start_grad_sync()


def _replicated(model: Any, peers: int, expert_peers: int) -> DistributedDataParallel:
    sharing = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    trained = [one for one in model.parameters() if one.requires_grad]
    experts = sum(one.numel() for one in trained if not getattr(one, "allreduce", True))
    dense = sum(one.numel() for one in trained) - experts
    size = math.ceil(max(dense, experts / 4) / BUCKETS) if peers * expert_peers > 1 else None
    layout = DistributedOptimizer.compute_full_param_layout(trained, size, peers, sharing, expert_peers)
    return DistributedDataParallel(model.config, sharing, model, full_param_layout=layout)


def _levels(model: Any) -> dict[Tensor, float]:
    """The number, from 1, of each parameter's layer. The head is above all layers; what is left out is below them."""
    head = [getattr(model, name, None) for name in ("output_layer", "score")] + [model.decoder.final_layernorm]
    modules = [(one, math.inf) for one in head if one] + [(one, one.layer_number) for one in model.decoder.layers]
    return {parameter: level for module, level in modules for parameter in module.parameters()}
