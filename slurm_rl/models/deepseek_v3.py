"""DeepSeek-V3, R1 and Kimi K2: latent attention under YaRN, and grouped experts after some dense layers."""

from collections.abc import Iterator

from slurm_rl.models import rope
from slurm_rl.models.blocks import Layer, Settings, decoder, require, sigmoid_mixture
from slurm_rl.models.spec import ModelSpec, MultiTokenHead, Shape, Weight

MODEL_TYPES = ["deepseek_v3", "kimi_k2"]


def describe(hf: Settings) -> ModelSpec:
    require(hf, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, rope_interleave=True)
    if not hf["q_lora_rank"]:
        raise ValueError("q_lora_rank = None is not supported; choose a model that compresses its queries")
    hidden, heads, q_rank, kv_rank = hf["hidden_size"], hf["num_attention_heads"], hf["q_lora_rank"], hf["kv_lora_rank"]
    plain, rotated, value = hf["qk_nope_head_dim"], hf["qk_rope_head_dim"], hf["v_head_dim"]

    def attention(layer: Layer) -> Iterator[Weight]:
        table: list[tuple[str, str, Shape, int | None]] = [
            ("linear_q_down_proj", "q_a_proj", (q_rank, hidden), None),
            ("linear_kv_down_proj", "kv_a_proj_with_mqa", (kv_rank + rotated, hidden), None),
            ("q_layernorm", "q_a_layernorm", (q_rank,), None),
            ("kv_layernorm", "kv_a_layernorm", (kv_rank,), None),
            ("linear_q_up_proj", "q_b_proj", (heads * (plain + rotated), q_rank), 0),
            ("linear_kv_up_proj", "kv_b_proj", (heads * (plain + value), kv_rank), 0),
            ("linear_proj", "o_proj", (hidden, heads * value), 1),
        ]
        for ours, theirs, shape, split in table:
            yield layer.module(f"self_attention.{ours}", {f"self_attn.{theirs}": shape}, split)

    scaling = rope.settings(hf)
    transformer = expert_settings(hf) | {
        "multi_latent_attention": True,
        "q_lora_rank": q_rank,
        "kv_lora_rank": kv_rank,
        "qk_head_dim": plain,
        "qk_pos_emb_head_dim": rotated,
        "v_head_dim": value,
        "kv_channels": value,
        "num_query_groups": heads,
        # All of YaRN is in the frequencies and in this scale, so Megatron is to add nothing.
        "softmax_scale": rope.yarn_gain(scaling, scaling.get("mscale_all_dim") or 0) ** 2 / (plain + rotated) ** 0.5,
        "rope_type": "rope",
        "rotary_scaling_factor": 1.0,
    }
    return decoder(
        hf, attention, mlp, transformer, rotated=rotated, unquantized=r"\.(q|kv)_[ab]_proj", **predictors(hf)
    )


def mlp(layer: Layer) -> Iterator[Weight]:
    hf = layer.hf
    if layer.number < hf["first_k_dense_replace"]:
        yield from layer.mlp(hf["intermediate_size"])
        return
    yield from layer.sigmoid_router(hf["n_routed_experts"])
    yield from layer.experts(hf["n_routed_experts"])
    yield from layer.mlp(_shared(hf), "mlp.shared_experts", "mlp.shared_experts") if _shared(hf) else ()


def expert_settings(hf: Settings) -> Settings:
    return sigmoid_mixture(hf, lambda number: number >= hf["first_k_dense_replace"], _shared(hf))


def predictors(hf: Settings) -> Settings:
    """What a spec says of the layers that predict further tokens. They are stored after the others."""
    first, count = hf["num_hidden_layers"], hf.get("num_nextn_predict_layers", hf.get("num_mtp_layers")) or 0
    layer, hidden = f"model.layers.{first}.", hf["hidden_size"]
    tensors: dict[str, Shape] = {f"{layer}{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
    head = MultiTokenHead(layer, tensors | {f"{layer}eh_proj.weight": (hidden, 2 * hidden)})
    return {
        "spare": "|".join(rf"^model\.layers\.{number}\." for number in range(first, first + count)) or None,
        "multi_token_head": head if hf.get("num_nextn_predict_layers") == 1 else None,
    }


def _shared(hf: Settings) -> int:
    return (hf["n_shared_experts"] or 0) * hf["moe_intermediate_size"]
