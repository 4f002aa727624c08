"""Refuses what the trainer would otherwise build in another way than the model's files or its family ask for."""

from pathlib import Path
from typing import Any

from slurm_rl.errors import InputError

# Megatron's settings that the trainer's layers follow. Its own attention, norms and router know no others.
_FOLLOWED = {
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"),
    *("layernorm_epsilon", "layernorm_zero_centered_gamma", "softmax_scale", "add_qkv_bias", "qk_layernorm"),
    *("attention_output_gate", "multi_latent_attention", "q_lora_rank", "kv_lora_rank", "qk_head_dim"),
    *("qk_pos_emb_head_dim", "v_head_dim", "num_moe_experts", "moe_layer_freq", "moe_ffn_hidden_size"),
    *("moe_router_topk", "moe_router_pre_softmax", "moe_router_score_function", "moe_router_num_groups"),
    *("moe_router_group_topk", "moe_router_topk_scaling_factor", "moe_shared_expert_intermediate_size"),
    *("moe_shared_expert_gate", "linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads", "mamba_head_dim", "mamba_num_groups"),
    *("mamba_state_dim", "activation_func_clamp_value", "glu_linear_offset"),
}
_FIXED = {
    "activation_func": "silu",
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "moe_shared_expert_overlap": False,
    "window_size": None,
    "hidden_dropout": 0,
    "attention_dropout": 0,
    "rope_type": "rope",
    "rotary_scaling_factor": 1,
}
_CHOSEN_BY = {
    "activation_func": "decoder's `activation`",
    "normalization": "decoder's `norm`",
    "window_size": "decoder's `window`",
    "gated_linear_unit": "Layer.mlp or Layer.ungated_mlp",
}


def check_settings(transformer: dict[str, Any], family: str) -> None:
    for key in sorted(transformer.keys() - _FOLLOWED):
        value = getattr(transformer[key], "__name__", transformer[key])
        if key not in _FIXED or value != _FIXED[key]:
            fact = f"always uses {_FIXED[key]!r}" if key in _FIXED else "has no such setting"
            fact = f"takes that from {_CHOSEN_BY[key]}" if key in _CHOSEN_BY else fact
            raise InputError(
                f"model.family = {family}: {key} = {value!r} is not supported; the trainer {fact}, "
                "and would train another model than this one"
            )


def check_no_adapter(folder: Path) -> None:
    """Refuses a folder with a LoRA adapter.

    PEFT and verl leave the base weights as they were, and all that was learnt in an adapter beside or below them.
    """
    names = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
    found = (file for depth in range(4) for name in names for file in folder.glob("*/" * depth + name))
    if adapter := next(found, None):
        raise InputError(
            f"{adapter}: belongs to a LoRA adapter, which is not loaded, so the run would start from the base model. "
            f"Give model.name a folder with the base model alone, by moving the adapter out of {folder} if need be; "
            "to go on training the adapter, name it in trainer.lora.adapter"
        )
