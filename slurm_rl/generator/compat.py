"""All that adapts vLLM to a device or a release. install/patches.py says which releases get which patch."""

import ctypes
import importlib
import multiprocessing
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import vllm
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.serial_utils import MsgpackEncoder

from slurm_rl.generator.scheduler import FastDecodeScheduler
from slurm_rl.install import inquiry, patches
from slurm_rl.models.spec import ModelSpec

DEVICE = "cpu" if current_platform.is_cpu() else "cuda"
_HIDDEN = "SLURM_RL_HIDES_FLASHINFER"

cli_args = inquiry.vllm_cli()
run_server_worker = inquiry.vllm_entry_point("launchers.api_server.entry", "openai.api_server").run_server_worker


def applies(patch: patches.Patch) -> bool:
    return patch.suits(vllm.__version__, gpu=DEVICE == "cuda")


def describe_patches() -> list[str]:
    """For the replica's log."""
    applied = ", ".join(patch.name for patch in patches.PATCHES if applies(patch)) or "none that depends on the release"
    return [f"vLLM {vllm.__version__}; patches: {applied}", *patches.turned_off(vllm.__version__, gpu=DEVICE == "cuda")]


def default_options(parser: Any, spec: ModelSpec | None, *, colocated: bool, fp8: bool) -> dict[str, Any]:
    """What the device needs, and the kernels that were tested. The config's `generator.vllm` may override them."""
    options: dict[str, Any] = {}
    if "--enable-scale-out" in parser._option_string_actions:  # from 0.30 on, it serves token ids only with it
        options["enable_scale_out"] = True
    if DEVICE == "cpu":
        # Compiling costs minutes, and the default cache is most of the machine's memory.
        options |= {"enforce_eager": True, "kv_cache_memory_bytes": 2**30}
        # A seeded request that is cut rewinds its generator, as only a GPU can. Caching a recurrent state needs cuts.
        options |= {"enable_chunked_prefill": False}
        options |= {"enable_prefix_caching": False} if spec and spec.recurrent else {}
        if spec and spec.transformer.get("multi_latent_attention"):  # with AMX, its own choice takes no FP32 weights
            options["attention_backend"] = "CPU_MLA"
            # Its kernel for plain RoPE misreads the slices of heads that latent attention gives it.
            options["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
        return options
    if spec and spec.experts and (not fp8 or current_platform.has_device_capability(89)):  # older cards need Marlin
        options["moe_backend"] = "triton"
    return options | {
        "enable_sleep_mode": colocated,  # on a CPU, sleeping only pauses
        "gdn_prefill_backend": "triton",
        "enable_flashinfer_autotune": False,
        "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
    }


def card() -> tuple[str, float]:
    """The GPU's name and GiB, found without starting CUDA."""
    return current_platform.get_device_name(), current_platform.get_device_total_memory() / 2**30


def avoid_flashinfer(given: dict[str, Any]) -> None:
    """Hides FlashInfer, unless `generator.vllm` or a variable asks for it, or a Blackwell needs it for attention.

    It compiles with nvcc or downloads kernels in the job, and vLLM has paths to it that no option closes.
    """
    asked = any(name.startswith("VLLM_") and "FLASHINFER" in name and on != "0" for name, on in os.environ.items())
    for name in ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER"):
        os.environ.setdefault(name, "0")
    if not (asked or "flashinfer" in str(given).lower() or current_platform.has_device_capability(100)):
        os.environ[_HIDDEN] = "1"  # for the workers, which import the server module again
    hide_flashinfer()


def hide_flashinfer() -> None:
    if _HIDDEN in os.environ:
        sys.modules["flashinfer"] = None  # type: ignore[assignment]  # Python's way to make a package unimportable
        has_flashinfer.cache_clear()


def skip_needless_warm_up() -> None:
    """Skips a needless warm-up.

    0.26 compiles router kernels for four other models' shapes at every start. A router compiles its own anyway.
    """
    if applies(patches.SHORT_WARM_UP):
        warm_up: Any = importlib.import_module("vllm.model_executor.warmup.kernel_warmup")
        warm_up._warmup_ll_bf16_router_gemm = lambda: None


def prepare(architectures: list[str], *, alone: bool, may_fork: bool = True) -> None:
    """Sets vLLM up in the server's process. `alone` says that the replica has one GPU.

    An engine hangs if it is forked after OpenMP has run, as it does in an image processor.
    """
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # opens /collective_rpc and /reset_prefix_cache
    os.environ["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"] = "3600"  # the client closes idle connections, so none dies mid-request
    if DEVICE == "cpu":
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or all replicas pin themselves to the same cores
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # a worker process is needed only for pinning
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # even in eager mode it compiles parts of the sampler
        # Its CPU platform insists on spawning, for which the engine imports everything again. Nothing has computed yet.
        engine: Any = importlib.import_module("vllm.v1.engine.utils")
        engine.get_mp_context = partial(multiprocessing.get_context, "fork" if may_fork else "spawn")
    elif current_platform.is_device_capability(90):  # or FP8 is quantised again, to scales that only Blackwell needs
        os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")
    for name in set(architectures) & set(ModelRegistry.models):  # or it starts one more Python to inspect the class
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    # A forked engine need not import everything again.
    forks = DEVICE == "cuda" and alone and may_fork and not _cuda_has_started()
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork" if forks else "spawn")


def _cuda_has_started() -> bool:
    """Whether this process has started CUDA. Asks the driver, since an import may have started it without torch."""
    not_initialized = 3
    return ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) != not_initialized


def meet_through_files() -> None:
    """Has a replica's workers find each other through files.

    Up to 0.27 they meet on a port that vLLM probes first and then opens on every interface.

    Later releases use a file. This has to run in the engine's process, which imports the server module again.
    """
    for name in ("uniproc_executor", "multiproc_executor") if applies(patches.FILE_MEETING) else ():
        executor: Any = importlib.import_module(f"vllm.v1.executor.{name}")
        executor.get_distributed_init_method = lambda *_: f"file://{tempfile.gettempdir()}/{uuid.uuid4().hex}"


def never_reuse_output_buffers() -> None:
    """Gives each of the engine's outputs a buffer of its own.

    0.26 encodes its next output into a buffer as soon as ZeroMQ has the last frame of the one before.

    A first frame of more than 64 KB, as when many replies end at once, may then still be waiting, and is overwritten.
    """
    if applies(patches.OWN_BUFFERS):  # later releases wait for the first
        encoder: Any = MsgpackEncoder
        encoder.encode_into = lambda self, outputs, _buffer: self.encode(outputs)


def hold_tokens_until_the_end() -> None:
    """Gives vLLM's scheduler our fast decode path. It too has to run in the engine's process."""
    start = Scheduler.__init__

    def start_with_fast_decode(scheduler: Any, *arguments: Any, **named: Any) -> None:
        start(scheduler, *arguments, **named)
        FastDecodeScheduler(scheduler)

    if applies(patches.FAST_DECODE):
        Scheduler.__init__ = start_with_fast_decode


def install_decode_graphs() -> None:
    """Installs DecodeGraphs for the runner that 0.26 gives dense models, where it is in the engine's process: in a
    replica of one GPU.
    """
    start = EngineCore.__init__

    def start_with_graphs(engine: Any, *arguments: Any, **named: Any) -> None:
        start(engine, *arguments, **named)
        if engine.vllm_config.use_v2_model_runner and (driver := getattr(engine.model_executor, "driver_worker", None)):
            from slurm_rl.generator import decode_graphs

            with mock.patch("vllm.utils.jit_monitor._handle_jit_event"):  # it takes the warm-up to be over
                decode_graphs.install(driver.worker.model_runner)

    if applies(patches.DECODE_GRAPHS):
        EngineCore.__init__ = start_with_graphs


def meet_at(arguments: Any, address: tuple[str, int]) -> None:
    """Has the workers of a replica meet in our store.

    Across nodes, the first worker would open a port that was chosen ahead. This has all of them join our store.
    """
    arguments.master_addr, arguments.master_port = address
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"


def serve_workers(arguments: Any, on_start: Callable[[], None]) -> None:
    """What `vllm serve --headless` does, until a worker dies."""
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(
        UsageContext.OPENAI_API_SERVER, headless=True
    )
    executor = importlib.import_module("vllm.v1.executor.multiproc_executor").MultiprocExecutor(config, False)
    on_start()
    executor.start_worker_monitor(inline=True)


def loading_at_once(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Makes a reload keep only this worker's part of the experts.

    A reload keeps each whole tensor until its layer is complete: on every GPU, 22 GB of DeepSeek's experts.

    This copies the worker's shard of a routed expert out of each tensor as soon as vLLM has seen it.
    """
    waiting: list[Any] = []
    for name, tensor in tensors:
        yield name, tensor
        if ".experts." in name:
            infos = layerwise.LAYERWISE_INFO
            waiting = [one for one in waiting if infos[one].loaded_weights]
            waiting = waiting or [
                one for one, info in infos.items() if info.loaded_weights and hasattr(one, "w2_weight")
            ]
            for layer in waiting:
                layerwise.materialize_layer(layer, info := infos[layer])
                for parameter, call in info.loaded_weights:
                    call.arguments["param"] = getattr(layer, parameter)
                    layerwise._get_original_loader(call.arguments["param"])(*call.args, **call.kwargs)
                info.loaded_weights.clear()


def watching_loaders(see: Callable[[Any, tuple[Any, ...]], None]) -> AbstractContextManager[Any]:
    """Shows each operation by which vLLM's loaders write to a tensor, with its arguments.

    A reload counts what each loader copies into a parameter. This shows those values, before any repacking.
    """
    count = meta.CopyCounter.__torch_dispatch__

    def watch(counter: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable:
            see(func, args)
        return count(counter, func, types, args, kwargs)

    return mock.patch.object(meta.CopyCounter, "__torch_dispatch__", watch)


def before_serving(worker: Any) -> None:
    """Prepares a worker for its first request.

    On a CPU, a later pipeline stage gets its input buffers from a warm-up that a cache of a given size skips.
    """
    runner, settings = worker.model_runner, worker.vllm_config
    if DEVICE == "cpu" and worker.rank >= settings.parallel_config.tensor_parallel_size:
        tokens, dtype = settings.scheduler_config.max_num_batched_tokens, settings.model_config.dtype
        runner.intermediate_tensors = runner.get_model().make_empty_intermediate_tensors(tokens, dtype, worker.device)


@contextmanager
def reloading(worker: Any) -> Iterator[None]:
    for module in worker.model_runner.get_model().modules() if DEVICE == "cpu" else []:
        if hasattr(module, "w2_weight"):  # experts are packed only while their kernel is made; unpacked, they are wrong
            module.quant_method.moe_kernel = None
    # A reload would empty the worker's cache of image features but not the scheduler's record of it, and a running
    # request would then crash. Our requests key that cache by the weights' version.
    keeping_images = mock.patch.object(worker.model_runner, "reset_encoder_cache")
    with keeping_images, set_current_vllm_config(worker.vllm_config):  # FP8 experts get a new kernel, which needs it
        yield
    after_reload(worker)


def after_reload(worker: Any) -> None:
    """Refreshes what a reload leaves stale.

    On a CPU a tied output head keeps a repacked copy of the embedding, which no reload touches.
    """
    model = worker.model_runner.get_model()
    head = getattr(model, "language_model", model).lm_head
    configs = worker.model_config.hf_config, worker.model_config.hf_text_config  # Qwen3-VL has it only in the outer one
    tied = any(getattr(one, "tie_word_embeddings", False) for one in configs)
    if DEVICE == "cpu" and tied and hasattr(head, "quant_method"):
        head.quant_method.process_weights_after_loading(head)
