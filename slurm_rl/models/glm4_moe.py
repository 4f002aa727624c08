"""GLM-4.5 to 4.7: DeepSeek's experts, and plain attention with RoPE on half of each head."""

from slurm_rl.models import deepseek_v3, rope
from slurm_rl.models.blocks import Settings, decoder, heads
from slurm_rl.models.spec import ModelSpec

MODEL_TYPES = ["glm4_moe"]


def describe(hf: Settings) -> ModelSpec:
    bias, head_norms = hf.get("attention_bias", False), hf.get("use_qk_norm", False)
    return decoder(
        {"rms_norm_eps": 1e-5} | hf | {"attention_bias": False},  # here that key gives the output projection none
        lambda layer: layer.attention(bias=bias, head_norms=head_norms),
        deepseek_v3.mlp,
        deepseek_v3.expert_settings(hf),
        rotated=int(heads(hf)[2] * rope.settings(hf).get("partial_rotary_factor", 0.5)),
        **deepseek_v3.predictors(hf),
    )
