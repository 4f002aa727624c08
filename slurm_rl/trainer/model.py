"""Megatron-Core's GPT model, built from a ModelSpec.

Megatron deprecates that class for HybridModel, which counts attention and MLP as two layers, and whose Mamba needs
mamba-ssm. Layer numbers are in checkpoints and configs, and our own layers do all that a hybrid needs, so this stays.
"""

import copy
import dataclasses
import math
from functools import partial
from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_mlp_module_spec_for_backend
from megatron.core.transformer import MLATransformerConfig, ModuleSpec, TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch.nn.functional import gelu, silu

from slurm_rl.config.schema import Trainer
from slurm_rl.errors import InputError
from slurm_rl.models.spec import ModelSpec
from slurm_rl.trainer import dispatch, fp8
from slurm_rl.trainer.attention import OnePassAttention, PackedAttention, TorchAttention
from slurm_rl.trainer.delta_net import DeltaNet
from slurm_rl.trainer.experts import Experts
from slurm_rl.trainer.gemma import GemmaLayer, ScaledRouter
from slurm_rl.trainer.layers import LayerNorm, Norm, ScoreHead, WholeLinear
from slurm_rl.trainer.mamba import Mamba
from slurm_rl.trainer.normed_attention import NormedAttention
from slurm_rl.trainer.ranks import Ranks
from slurm_rl.trainer.router import Router

_ACTIVATIONS = {
    "silu": silu,
    "gelu": gelu,
    "gelu_pytorch_tanh": lambda x: gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu2": lambda x: x.relu().square(),
}


def build_model(spec: ModelSpec, settings: Trainer, ranks: Ranks) -> list[GPTModel]:
    """This rank's shard of each of its pieces of the pipeline, with weights that are yet to be loaded."""
    config, parts, parallel = transformer_config(spec, settings, ranks), _Parts(settings, spec), settings.parallel
    counts = parallel.chunks(config.num_layers)
    multiple = math.lcm(128, parallel.tp)  # aligns the largest matrix product, and divides evenly
    models = []
    for chunk in range(ranks.stage, len(counts), parallel.pp):
        numbers = range(sum(counts[:chunk]), sum(counts[: chunk + 1]))
        model = GPTModel(
            config,
            TransformerBlockSubmodules([parts.layer(config, number) for number in numbers], layer_norm=parts.norm),
            vocab_size=math.ceil(spec.vocab_size / multiple) * multiple,
            max_sequence_length=spec.max_positions,
            position_embedding_type="none",  # PackedAttention applies RoPE
            pre_process=chunk == 0,
            post_process=chunk == len(counts) - 1,
            share_embeddings_and_output_weights=spec.tied,
            vp_stage=chunk // parallel.pp if parallel.vpp > 1 else None,
        )
        for layer in (one for one in model.decoder.layers if one.is_moe_layer):
            only_added = not (spec.norm.sandwich or isinstance(layer, GemmaLayer))
            dispatch.install(layer.mlp, settings.megatron, only_added=only_added)
        for attention in (layer.self_attention for layer in model.decoder.layers if config.multi_latent_attention):
            attention.linear_q_down_proj = WholeLinear(config, config.q_lora_rank)
            attention.linear_kv_down_proj = WholeLinear(config, config.kv_lora_rank + config.qk_pos_emb_head_dim)
        if spec.scores and chunk == len(counts) - 1:
            model.output_layer, model.score = None, ScoreHead(config)
        if chunk == 0 and spec.embedding_scale != 1:
            scale = torch.tensor(spec.embedding_scale).to(config.params_dtype).item()  # rounded, as transformers does
            model.embedding.register_forward_hook(lambda *hooked, scale=scale: hooked[-1] * scale)
        for block in (one for layer in model.decoder.layers for one in (layer.self_attention, layer.mlp)):
            if spec.norm.sandwich:
                block.post_norm = parts.norm(config, config.hidden_size, config.layernorm_epsilon)
                block.register_forward_hook(lambda block, _, outputs: (block.post_norm(outputs[0]), None))
            if spec.residual_scale != 1:
                block.register_forward_hook(lambda *hooked: (hooked[-1][0] * spec.residual_scale, None))
        for name, parameter in model.named_parameters():
            if ".local_experts." in name:  # Megatron would add up the biases' gradients over ranks with other experts
                parameter.sequence_parallel = False
        models.append(model.to(ranks.device))
    return models


class _Parts(LocalSpecProvider):
    """Chooses the modules of a layer.

    Transformer Engine supplies only linear layers, so that parameters keep their names and packs their kernel.
    """

    def __init__(self, settings: Trainer, spec: ModelSpec) -> None:
        super().__init__()
        self._spec, self.norm = spec, LayerNorm if spec.norm.kind == "layer" else Norm
        self._column, self._row = super().column_parallel_linear(), super().row_parallel_linear()
        self._experts = SequentialMLP if settings.lora or settings.transformer_engine else Experts
        self._attention = PackedAttention if settings.attention == "auto" else TorchAttention
        if settings.transformer_engine:
            from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TERowParallelLinear

            self._column, self._row = TEColumnParallelLinear, TERowParallelLinear
        elif settings.precision == "fp8":
            self._column, self._row = fp8.Column, fp8.Row

    def column_parallel_linear(self) -> type:
        return self._column

    def row_parallel_linear(self) -> type:
        return self._row

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> Any:
        return partial(self._experts, submodules=MLPSubmodules(linear_fc1=self._column, linear_fc2=self._row))

    def moe_router(self) -> type:
        return ScaledRouter if self._spec.has(0, "mlp.router.per_expert_scale") else Router

    def layer(self, config: TransformerConfig, number: int) -> ModuleSpec:
        spec = self._spec
        layer = get_gpt_layer_local_spec(multi_latent_attention=config.multi_latent_attention, normalization="RMSNorm")
        own, attention = layer.submodules, layer.submodules.self_attention.submodules
        sparse = spec.experts and config.moe_layer_freq[number]
        own.mlp = get_mlp_module_spec_for_backend(self, spec.experts if sparse else None)
        own.input_layernorm = self.norm if spec.has(number, "input_layernorm.") else IdentityOp
        own.pre_mlp_layernorm = self.norm if spec.has(number, "pre_mlp_layernorm.") else IdentityOp
        if not spec.has(number, "mlp."):
            own.mlp, own.mlp_bda = IdentityOp, IdentityFuncOp
        elif first := spec.layers[number].get("mlp.linear_fc2.weight"):
            own.mlp = partial(_of_width, own.mlp, first.shape[1])
        if gemma := spec.has(number, "layer_scalar"):
            layer.module, layer.params = GemmaLayer, {"spec": spec}

        linears = {"column": self._column, "row": self._row}
        sinks, rotates = spec.has(number, "self_attention.core_attention.sinks"), number not in spec.unrotated
        core = partial(self._attention, window=spec.windows.get(number), rotates=rotates, sinks=sinks)
        attention.core_attention, attention.linear_proj = self._attention, self._row
        if number in spec.recurrent:
            own.self_attention = ModuleSpec(Mamba if spec.mamba else DeltaNet, linears)
        elif number not in spec.attending:
            own.self_attention, own.self_attn_bda = IdentityOp, IdentityFuncOp
        elif gemma or spec.has(number, "self_attention.q_wide_norm."):
            own.self_attention = ModuleSpec(NormedAttention, linears | {"spec": spec, "core": core})
        elif config.multi_latent_attention:
            attention.linear_q_up_proj = attention.linear_kv_up_proj = self._column
            attention.q_layernorm = attention.kv_layernorm = Norm
        else:
            attention.linear_qkv, attention.core_attention = self._column, core
            attention.q_layernorm = attention.k_layernorm = Norm if config.qk_layernorm else None
            if OnePassAttention.suits(config):
                own.self_attention.module = OnePassAttention
        return layer


def _of_width(mlp: Any, width: int, config: TransformerConfig, **others: Any) -> Any:
    """Builds an MLP whose width may differ from that of the others."""
    if width != config.ffn_hidden_size:
        config = copy.copy(config)
        config.ffn_hidden_size = width
    return mlp(config=config, **others)


def recomputation(settings: Trainer) -> dict[str, Any]:
    """Megatron's options for recomputing activations, which it reads anew in every pass."""
    if not (layers := settings.recompute_activations):
        return {}
    method = "uniform" if layers is True else "block"
    options = {"recompute_granularity": "full", "recompute_method": method, "recompute_num_layers": int(layers)}
    return {key: settings.megatron.get(key, value) for key, value in options.items()}


def transformer_config(spec: ModelSpec, settings: Trainer, ranks: Ranks) -> TransformerConfig:
    parallel = settings.parallel
    bf16 = settings.precision in ("bf16", "fp8") or (settings.precision == "auto" and ranks.device.type == "cuda")
    dtype = torch.bfloat16 if bf16 else torch.float32
    plain = not spec.transformer.keys() & {"activation_func_clamp_value", "glu_linear_offset"}
    options = {
        "layernorm_zero_centered_gamma": spec.norm.plus_one,
        **spec.transformer,
        "normalization": "RMSNorm",
        "gated_linear_unit": spec.gated,
        "activation_func": _ACTIVATIONS[spec.activation],
        "add_bias_linear": spec.biased,
        "bias_activation_fusion": spec.gated and spec.activation == "silu" and plain,  # its fused GELU is always tanh's
        "gradient_accumulation_fusion": not settings.transformer_engine,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "perform_initialization": False,
        "transformer_impl": "transformer_engine" if settings.transformer_engine else "local",
        "bf16": bf16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "tensor_model_parallel_size": parallel.tp,
        "sequence_parallel": parallel.tp > 1,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": parallel.ep,
        "expert_tensor_parallel_size": 1,
        "pipeline_model_parallel_size": parallel.pp,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # the default refuses variable lengths, even without experts
        "moe_router_dtype": settings.router.precision,
        "moe_router_load_balancing_type": "none",
        "moe_grouped_gemm": False,
        "calculate_per_token_loss": True,  # sum the gradients of micro-batches and ranks; do not average them
        **recomputation(settings),
    }
    if parallel.pp > 1:  # in Megatron's notation: the embedding, each piece's layers, and the loss
        counts = parallel.chunks(spec.transformer["num_layers"])
        options["pipeline_model_parallel_layout"] = f"E{'|'.join('t' * count for count in counts)}L"
    if settings.precision == "fp8" and settings.transformer_engine:
        options |= {"fp8": "e4m3", "fp8_recipe": "blockwise"}
    kind = MLATransformerConfig if options.get("multi_latent_attention") else TransformerConfig
    if unknown := sorted(settings.megatron.keys() - {field.name for field in dataclasses.fields(kind)}):
        raise InputError(f"trainer.megatron: Megatron's TransformerConfig has no {', '.join(unknown)}; remove it")
    return kind(**options | settings.megatron)
