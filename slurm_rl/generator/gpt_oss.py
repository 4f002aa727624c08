"""Reloads gpt-oss.

vLLM's model copies its experts and sinks straight into its parameters. During a reload those are placeholders, and the
old values would silently stay. Here they pass through loaders, as other models' do.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader

from slurm_rl.weights.experts import EXPERT_TENSOR

Tensors = Iterator[tuple[str, Tensor]]


def load_weights(model: Any, load_others: Callable[[Tensors], set[str]], tensors: Tensors) -> set[str]:
    if getattr(model.config, "quantization_config", True) is None:  # vLLM asks only whether there is one
        del model.config.quantization_config
    layers, loaded = {}, set()  # those of this pipeline stage, by the name of their tensors in the files
    for name, layer in model.named_modules():
        own = dict(layer.named_parameters(recurse=False))
        if own.keys() & {"sinks", "w2_weight"}:
            for key, parameter in own.items():
                parameter.weight_loader = sharded_weight_loader(0) if key == "sinks" else _load_expert
                loaded.add(f"{name}.{key}")
            layerwise.initialize_online_processing(layer)
            layers[name.removesuffix(".routed_experts").replace(".attn", ".self_attn")] = layer

    def others() -> Tensors:
        for name, tensor in tensors:
            found = EXPERT_TENSOR.fullmatch(name)
            layer = layers.get(found[1] if found else name.removesuffix(".sinks"))
            if not (found or name.endswith(".sinks")):
                yield name, tensor
            elif layer and not found:
                layer.sinks.weight_loader(layer.sinks, tensor)
            elif layer and found and (index := layer._map_global_expert_id_to_local_expert_id(int(found[2]))) >= 0:
                parameter = getattr(layer, f"{'w2' if found[3] == 'down' else 'w13'}_{found[4]}")
                parallel = layer.moe_config.moe_parallel_config
                parameter.weight_loader(parameter, tensor, index, found[3], parallel.tp_rank, parallel.tp_size)

    return load_others(others()) | loaded


def _load_expert(param: Tensor, loaded_weight: Tensor, index: int, part: str, rank: int, ranks: int) -> None:
    own = param.data[index]
    if part != "down":  # gate and up rows take turns
        own[int(part == "up") :: 2].copy_(loaded_weight.chunk(ranks)[rank])
    elif own.ndim == 2:
        own.copy_(loaded_weight.chunk(ranks, dim=1)[rank])
    else:  # the ranks' outputs are added up
        own.copy_(loaded_weight * 0 if rank else loaded_weight)
