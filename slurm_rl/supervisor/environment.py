"""What a program is told about its node: its CPUs, its GPUs and its scratch space."""

import os
import subprocess
import tempfile
from pathlib import Path

# Processes on one GPU reach each other by sockets, and take turns on it. Each turn moves as much as a buffer holds.
SHARED_GPU = {"NCCL_BUFFSIZE": str(2**25), "NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "1"}
# For a trainer. Micro-batches differ in size, which would otherwise leave torch's memory in pieces.
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# A colocated one frees all its memory at every step, and needs 4 ms for each GiB in torch's usual 20 MiB pages.
TAKING_TURNS = ",large_segment_size_mb:64,max_non_split_rounding_mb:64"
COMPILED = "compiled"  # the part of a program's scratch folder that is kept for its next start
_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",  # DeepGEMM's is inside it
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash-attention",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUDA_CACHE_PATH": "cuda",
}


def granted_cpus() -> int:
    """Where Slurm binds tasks the affinity mask says; where it does not, only its variables do."""
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, int(granted)) if granted else allowed


def thread_limits(threads: int) -> dict[str, str]:
    libraries = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA", "RAYON")  # the last is the tokenizer's
    names = [f"{library}_NUM_THREADS" for library in libraries] + ["TORCHINDUCTOR_COMPILE_THREADS"]
    return dict.fromkeys(names, str(max(threads, 1)))


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    except FileNotFoundError:
        return []
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def make_scratch() -> Path:
    """vLLM and multiprocessing put unix sockets below it, and a socket's path may have 107 bytes."""
    base = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="slurm-rl-", dir=base if len(os.fsencode(base)) <= 30 else "/tmp"))


def private_caches(folder: Path) -> dict[str, str]:
    """Points a program's compilers, and its temporary files, into its scratch folder."""
    folder.mkdir(exist_ok=True)
    caches = {name: str(folder / COMPILED / cache) for name, cache in _CACHES.items()}
    temporary = dict.fromkeys(["TMPDIR", "VLLM_RPC_BASE_PATH"], str(folder))
    return temporary | caches | {"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1"}
