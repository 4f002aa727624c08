"""One trainer rank whose peers are imagined, with weights that are made up.

Every peer is taken to send what it is sent. So a collective is a copy within the GPU, and that of the weights and their
gradients between data-parallel ranks takes no time at all.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import slurm_rl.trainer  # noqa: F401  (adapts Megatron-Core, so it comes first)

# isort: split
import torch
import torch.distributed as dist
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.tensor_parallel import layers, mappings
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from traces import by_kind

from slurm_rl.config.schema import TrainerParallel
from slurm_rl.trainer.ranks import Ranks, start_ranks
from slurm_rl.trainer.shards import Shards


@contextlib.contextmanager
def first_of(ranks: int, parallel: TrainerParallel) -> Iterator[Ranks]:
    def faked(make: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *_, backend=None, **named: make(*_[make is start :], backend="fake", **named)

    start, idle = dist.init_process_group, mock.Mock(return_value=None)
    with (
        mock.patch.multiple(
            dist, init_process_group=faked(start), new_group=faked(dist.new_group), all_to_all_single=_echo
        ),
        mock.patch.multiple(param_and_grad_buffer, dist_all_gather_func=idle, dist_reduce_scatter_func=idle),
        mock.patch.object(layers, "dist_reduce_scatter_func", _echo),
        mock.patch.object(mappings, "dist_reduce_scatter_func", _echo),
        mock.patch.object(Shards, "load", _make_up_weights),
    ):
        yield start_ranks(FakeStore(), 0, ranks, 0, parallel, 600)


def profile(work: Callable[[], Any]) -> dict[str, Any]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        work()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        recorded.export_chrome_trace(str(trace := Path(folder, "trace.json.gz")))
        return by_kind(trace)


class _Done:
    def wait(self) -> None: ...


def _echo(output: Tensor, given: Tensor, *_: Any, **__: Any) -> _Done:
    output.copy_(given[: len(output)])
    return _Done()


@torch.no_grad()
def _make_up_weights(shards: Shards, *_: Any) -> None:
    for shard in shards.all:
        shard.parameter.normal_(float(shard.parameter.ndim == 1), 0.02)
