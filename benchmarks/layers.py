"""Two parts of a model by themselves, on one GPU, each beside its form in plain torch. Prints JSON.

python benchmarks/layers.py head|delta-net
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import imagined
import numpy as np
import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from triton.testing import do_bench

from slurm_rl.config.schema import Trainer, TrainerParallel
from slurm_rl.planner.sizes import known_spec
from slurm_rl.rundir.batch import Pack
from slurm_rl.trainer import delta_rule
from slurm_rl.trainer.delta_net import DeltaNet
from slurm_rl.trainer.logprobs import Readout, token_logprobs
from slurm_rl.trainer.model import transformer_config
from slurm_rl.trainer.packing import Packing
from slurm_rl.trainer.ranks import Ranks


def head_memory() -> dict[str, float]:
    """16k tokens and 152k words, forward and backward, beside the same with all logits at once."""
    hidden, weight = (torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16) for rows in (16384, 152064))
    weight.mul_(0.02).requires_grad_().main_grad = torch.zeros_like(weight, dtype=torch.float32)
    targets, result = torch.randint(152064, (16384,), device="cuda"), {}
    for name, logprobs in {
        "ours": lambda: token_logprobs(hidden, weight, targets, Readout(152064, 1.0)),
        "plain": lambda: (hidden @ weight.T).float().log_softmax(1).gather(1, targets[:, None]),
    }.items():
        hidden.requires_grad_().grad = None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        logprobs().sum().backward()
        result[f"{name}_gb"] = (torch.cuda.max_memory_allocated() - before) / 1e9
    return result


def delta_net(ranks: Ranks) -> dict[str, Any]:
    """Milliseconds for a DeltaNet of Qwen3.5-397B-A17B, forward and backward, over two sequences of 8,192."""
    config = transformer_config(known_spec("Qwen3.5-397B-A17B"), Trainer(), ranks)
    layer = DeltaNet(config, ColumnParallelLinear, RowParallelLinear, ProcessGroupCollection.use_mpu_process_groups())
    for one in layer.parameters():
        one.detach().normal_(0, 0.02)
        one.main_grad = torch.zeros_like(one, dtype=torch.float32)
    tokens_T, zeros_T = np.arange(16384), np.zeros(16384)
    packing = Packing.of(Pack(np.array([8192, 8192]), tokens_T, tokens_T > 0, zeros_T, zeros_T), ranks, [])
    hidden, mixed, projected = (
        torch.randn(len(tokens_T), 1, width, device=ranks.device, dtype=config.params_dtype, requires_grad=True)
        for width in (config.hidden_size, layer.linear_out.weight.shape[1], len(layer.linear_in.weight))
    )

    def both_ways(forward: Callable[[torch.Tensor], Any], given: torch.Tensor, grad: torch.Tensor) -> None:
        forward(given)[0].backward(grad)
        given.grad = None

    def whole() -> None:
        both_ways(lambda given: layer(given, packing), hidden, hidden.detach())

    def products() -> None:
        both_ways(layer.linear_in, hidden, projected.detach())
        both_ways(layer.linear_out, mixed, hidden.detach())

    def held() -> float:
        before = torch.cuda.memory_allocated()
        output = layer(hidden, packing)[0]
        return (torch.cuda.memory_allocated() - before - output.nbytes) / len(tokens_T)

    result = {"matrix_products_ms": do_bench(products, return_mode="median")}
    for rule in dict.fromkeys([layer._rule, delta_rule.in_torch]):
        layer._rule = rule
        milliseconds = do_bench(whole, rep=300, return_mode="median")
        result[rule.__name__] = {"ms": milliseconds, "bytes_held_a_token": held(), "profile_s": imagined.profile(whole)}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["head", "delta-net"])
    part = parser.parse_args().part
    with imagined.first_of(1, TrainerParallel()) as ranks:
        print(
            json.dumps({"gpu": torch.cuda.get_device_name()} | (head_memory() if part == "head" else delta_net(ranks)))
        )


if __name__ == "__main__":
    main()
