"""How well a step used the trainer's GPUs."""

import re
from collections.abc import Sequence

import torch
import torch.distributed as dist

from slurm_rl.planner.cards import CARDS
from slurm_rl.rundir.batch import Pack, Update
from slurm_rl.trainer.packing import shared_lengths
from slurm_rl.trainer.policy import Policy

# By the name that the driver gives. The PCIe and NVL cards are slower than their namesakes.
_PEAKS = {r"H[12]00(?!.*(PCIe|NVL))": CARDS["H100"].flops, r"GB[23]00": CARDS["GB200"].flops}


def peak_flops(card: str) -> float | None:
    return next((peak for pattern, peak in _PEAKS.items() if re.search(pattern, card)), None)


def measure(policy: Policy, updates: list[Update], train_s: float, moving: Sequence[int] = ()) -> dict[str, float]:
    """The step's throughput and FLOPs, over all ranks.

    Prompts and masked sequences count; the filler of a rank with nothing to do does not.

    In each update, the packs after the first `moving` had no backward pass.
    """
    ranks, gpus, cost = policy.ranks, dist.get_world_size(), policy.spec.training_flops
    work = torch.zeros(3, dtype=torch.float64)
    for number, update in enumerate(updates if ranks.leads_batch and ranks.stage == 0 else []):
        for index, pack in enumerate(update):
            if pack.tokens_T.any() or pack.loss_mask_T.any():
                done = _computed(policy, pack, backward=not moving or index < moving[number])
                whole = sum(map(cost, pack.lengths_S.tolist()))
                work += torch.tensor([len(pack.tokens_T), whole, done], dtype=torch.float64)
    dist.all_reduce(work, group=ranks.control)
    tokens, flops, computed = work.tolist()
    figures = {"train_flops": flops, "computed_flops": computed, "train_tokens_per_s_per_gpu": tokens / train_s / gpus}
    if ranks.device.type == "cuda":
        memory = torch.tensor(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        dist.all_reduce(memory, dist.ReduceOp.MAX, group=ranks.control)
        figures["peak_memory_gib"] = memory.item() / 2**30
        if policy.dtype == torch.bfloat16 and (peak := peak_flops(torch.cuda.get_device_name())):
            figures["mfu"] = computed / train_s / (gpus * peak)
    return figures


def _computed(policy: Policy, pack: Pack, *, backward: bool) -> float:
    """The FLOPs that a micro-batch took. Under LoRA the weights have no gradient, and the adapters are left out."""
    spec, shared_S = policy.spec, shared_lengths(pack)
    products = spec.product_flops(len(pack.tokens_T) - int(shared_S.sum()), int(pack.loss_mask_T.sum()))
    whole, shared = (sum(map(spec.attention_flops, one.tolist())) for one in (pack.lengths_S, shared_S))
    if not backward:
        return products + (whole - shared) / 3
    return products * (2 if policy.settings.lora else 3) + whole - shared
