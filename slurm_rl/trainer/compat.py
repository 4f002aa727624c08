"""All that adapts Megatron-Core 0.21 to a CPU, or to running without Transformer Engine."""

import contextlib
import gc
import inspect
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn

from slurm_rl.install.guard import guard
from slurm_rl.trainer.kernels import add_weight_gradient

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Later releases of torch want to be told that there are fewer key heads than query heads; 2.11 has no such argument.
VARLEN_GROUPED_QUERIES: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def install() -> None:
    """Applies the patches. Call it before importing Megatron-Core."""
    guard("trainer")
    if DEVICE == "cpu":
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles small functions; on a CPU that only costs time
        _make_cuda_mean_cpu(torch)
    os.environ.setdefault("NVTE_FP8_BLOCK_SCALING_FP32_SCALES", "1")  # as vLLM's are; otherwise powers of two

    from megatron.core import optimizer
    from megatron.core.tensor_parallel import layers
    from megatron.core.transformer import multi_latent_attention as latent

    # It takes the Adam of Transformer Engine or Apex wherever one is installed. Those count their steps elsewhere.
    optimizer.USING_PYTORCH_OPTIMIZER = True
    for flag in "HAVE_APEX_OR_TE", "USING_TE_OPTIMIZER", "USING_APEX_OPTIMIZER":
        setattr(optimizer.distrib_optimizer, flag, False)

    if not isinstance(latent.QuantizedTensor, type):  # without Transformer Engine; it goes to isinstance all the same
        latent.QuantizedTensor = ()

    # Its RoPE cannot know the positions of sequences that share rows. Our attention applies it.
    latent.apply_rotary_pos_emb = lambda width, *args, **kwargs: width

    # It adds gradients up within the matrix product only through an extension of Apex.
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
    layers._grad_accum_fusion_available = True

    gc.freeze()  # or the GPU waits whenever the collector walks through all that has been imported


def adams(optimizer: Any) -> list[Any]:
    """The Adam instances within Megatron's optimiser.

    The experts may have one of their own, and a stage without experts then has an empty part.
    """
    return [part.optimizer for part in optimizer.chained_optimizers if part.optimizer]


def allocate_adam_state(optimizer: Any, *, on_host: bool = False) -> None:
    """Allocates Adam's moments.

    Torch's Adam has no state before its first step, and a checkpoint may be read or written before that.
    """
    for adam in adams(optimizer):
        assert isinstance(adam, torch.optim.AdamW)
        for weights in (one for group in adam.param_groups for one in group["params"]):
            where = {"device": "cpu", "pin_memory": weights.is_cuda} if on_host else {}
            moments = {name: torch.zeros_like(weights, **where) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[weights] = moments | {"step": torch.zeros((), device=weights.device)}


def optimizer_shards(optimizer: Any) -> Iterator[tuple[torch.Tensor, int, int, dict[str, torch.Tensor]]]:
    """Each parameter of which this rank updates a flat range, that range, and its FP32 weights and moments."""
    for part in optimizer.chained_optimizers:
        for parameter in part.model_param_group_index_map if part.optimizer else ():
            shard = part._get_model_param_range_map(parameter)["param"]
            yield parameter, shard.start, shard.end, part._get_main_param_and_optimizer_states(parameter)


def adam_steps(optimizer: Any) -> int:
    """The number of steps that Adam has made, or 0 on a rank that updates nothing."""
    return next((int(state["step"]) for adam in adams(optimizer) for state in adam.state.values()), 0)


def set_adam_steps(optimizer: Any, steps: int) -> None:
    """Sets Adam's step count, in one tensor for each parameter.

    Megatron loads a single one for all, which Adam would then raise once for each.
    """
    for adam in adams(optimizer):
        for weights, state in adam.state.items():
            state["step"] = torch.tensor(float(steps), device=weights.device)


class _Idle:
    """A CUDA stream or event on a device that has none."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self


class _CpuForCuda(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


class _TorchWithCpuDevice:
    def device(self, *args: Any) -> torch.device:
        return torch.device("cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _make_cuda_mean_cpu(torch: Any) -> None:
    cuda, tensor = torch.cuda, torch.Tensor

    # It spells out CUDA devices.
    cuda.current_device = lambda: "cpu"
    tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    _CpuForCuda().__enter__()

    # It orders work by streams and events.
    cuda.synchronize = cuda.empty_cache = tensor.record_stream = lambda *args, **kwargs: None
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = _Idle
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.is_current_stream_capturing = lambda: False

    # Its optimiser compares type names with "torch.cuda.FloatTensor".
    type_of = tensor.type
    tensor.type = lambda self, *args, **kwargs: (
        type_of(self, *args, **kwargs) if args or kwargs else "torch.cuda." + type_of(self).split(".")[-1]
    )

    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    # It tracks the random state of the GPU.
    cuda.get_rng_state = random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    cuda.manual_seed = torch.default_generator.manual_seed

    # This module builds torch.device("cuda", current_device()).
    rotary_pos_embedding.torch = _TorchWithCpuDevice()

    # This one turns its token counts into arrays only if they are on a GPU.
    token_dispatcher.maybe_move_tensor_to_cpu = lambda counts, as_numpy=False, **_: (
        counts.numpy() if as_numpy and torch.is_tensor(counts) else counts
    )
