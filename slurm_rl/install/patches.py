"""The patches to vLLM that suit only some of its releases. generator/compat.py applies them."""

import re
from dataclasses import dataclass


def series(version: str) -> list[int]:
    """The first two numbers of a version."""
    return list(map(int, re.findall(r"\d+", version)[:2]))


@dataclass(frozen=True)
class Patch:
    name: str
    first: str
    last: str
    cost: str | None = None  # of doing without it. None if other releases do not need it.
    gpu_only: bool = False

    def suits(self, version: str, *, gpu: bool = True) -> bool:
        return series(self.first) <= series(version) <= series(self.last) and (gpu or not self.gpu_only)


FAST_DECODE = Patch("the scheduler's fast path", "0.26", "0.36", "each token takes more of the host's time")
DECODE_GRAPHS = Patch("sampling within CUDA graphs", "0.26", "0.26", "small models decode more slowly", gpu_only=True)
SHARED_NOISE = Patch("a draft that samples with the policy's noise", "0.26", "0.26", gpu_only=True)
SHORT_WARM_UP = Patch("the shorter warm-up", "0.26", "0.26", "a replica may start more slowly", gpu_only=True)
FILE_MEETING = Patch("workers that meet through a file", "0.26", "0.27")
OWN_BUFFERS = Patch("a buffer for each output", "0.26", "0.26")
STACKED_EXPERTS = Patch("loading a layer's experts at once", "0.26", "0.36", "a weight sync of experts takes longer")
PATCHES = FAST_DECODE, DECODE_GRAPHS, SHARED_NOISE, SHORT_WARM_UP, FILE_MEETING, OWN_BUFFERS, STACKED_EXPERTS


def turned_off(version: str, *, gpu: bool) -> list[str]:
    """A sentence for each patch that this release goes without, and would be the better for."""
    return [
        f"With vLLM {version}, {patch.name} is off, so {patch.cost}; it needs "
        f"{' to '.join(dict.fromkeys([patch.first, patch.last]))}."
        for patch in PATCHES
        if patch.cost and (gpu or not patch.gpu_only) and not patch.suits(version)
    ]
