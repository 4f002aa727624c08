"""Where the GPU's time went, from a trace of torch's profiler."""

import gzip
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

KINDS = {"attention": "flash", "matrix products": "gemm|nvjet|cutlass|fused_moe", "copies from the host": "HtoD"}


def by_kind(trace: Path, scale: float = 1.0) -> dict[str, Any]:
    """Seconds times `scale`, from the first kernel to the last. Where two overlap, the time counts for the earlier."""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    kernels = [one for one in events if one.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    kinds, names, now = Counter[str](), Counter[str](), min((one["ts"] for one in kernels), default=0)
    for one in sorted(kernels, key=lambda one: one["ts"]):
        begin, end = max(one["ts"], now), max(one["ts"] + one["dur"], now)
        kinds["idle"] += begin - now
        kinds[next((kind for kind, pattern in KINDS.items() if re.search(pattern, one["name"])), "others")] += (
            end - begin
        )
        names[one["name"][:150]] += end - begin
        now = end

    def seconds(times: Counter[str]) -> dict[str, float]:
        return {name: float(f"{microseconds / 1e6 * scale:.4g}") for name, microseconds in times.most_common(24)}

    return seconds(kinds) | {"largest": seconds(names)}
