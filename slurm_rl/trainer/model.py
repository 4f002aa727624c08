"""Megatron-Core's GPT model, built from a ModelSpec."""

import dataclasses
import math

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig

from slurm_rl.config.schema import Trainer
from slurm_rl.errors import InputError
from slurm_rl.models.spec import ModelSpec
from slurm_rl.trainer.attention import PackedAttention
from slurm_rl.trainer.ranks import Ranks


def build_model(spec: ModelSpec, settings: Trainer, ranks: Ranks) -> GPTModel:
    """This rank's shard, with weights that are yet to be loaded."""
    config = _transformer_config(spec, settings, ranks)
    layers = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
    for layer in layers.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = PackedAttention
    multiple = math.lcm(128, settings.parallel.tp)  # aligns the largest matrix product, and divides evenly
    model = GPTModel(
        config,
        layers,
        vocab_size=math.ceil(spec.vocab_size / multiple) * multiple,
        max_sequence_length=spec.max_positions,
        position_embedding_type="rope",
        pre_process=ranks.stage == 0,
        post_process=ranks.last_stage,
        share_embeddings_and_output_weights=spec.tied,
    ).to(ranks.device, config.params_dtype)
    model.rotary_pos_emb.inv_freq = torch.tensor(spec.rope_frequencies, dtype=torch.float32, device=ranks.device)
    return model


def _transformer_config(spec: ModelSpec, settings: Trainer, ranks: Ranks) -> TransformerConfig:
    bf16 = settings.precision == "bf16" or (settings.precision == "auto" and ranks.device.type == "cuda")
    dtype = torch.bfloat16 if bf16 else torch.float32
    options = {
        **spec.transformer,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "perform_initialization": False,
        "transformer_impl": "local",
        "bf16": bf16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "tensor_model_parallel_size": settings.parallel.tp,
        "pipeline_model_parallel_size": settings.parallel.pp,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # the default refuses variable lengths, even without experts
        "calculate_per_token_loss": True,  # sum the gradients of micro-batches and ranks; do not average them
        "finalize_model_grads_func": finalize_model_grads,
    }
    if settings.recompute_activations:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    known = {field.name for field in dataclasses.fields(TransformerConfig)}
    if unknown := sorted(settings.megatron.keys() - known):
        raise InputError(f"trainer.megatron: Megatron's TransformerConfig has no {', '.join(unknown)}; remove it")
    return TransformerConfig(**options | settings.megatron)
