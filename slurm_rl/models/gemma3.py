"""Gemma 3: norms on both sides of each block, and mostly local attention with its own RoPE."""

from dataclasses import replace

from slurm_rl.models import rope
from slurm_rl.models.blocks import Layer, Settings, decoder, heads, require
from slurm_rl.models.spec import Head, ModelSpec, Norm
from slurm_rl.models.vision import TEXT_ONLY, Vision

MODEL_TYPES = ["gemma3_text", "gemma3"]
_TOWER = r"^(vision_tower|multi_modal_projector)\."
# The defaults of transformers, which the files of the models with a tower leave out.
_DEFAULTS = {
    **{"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    **{"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096},
    **{"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
}


def describe(hf: Settings) -> ModelSpec:
    if hf["model_type"] == "gemma3_text":
        return _text(hf, "model.")
    require(hf, tie_word_embeddings=True)
    return replace(_text(_DEFAULTS | hf["text_config"], "language_model.model."), spare=_TOWER, vllm=TEXT_ONLY)


def vision(hf: Settings, _processor: Settings, max_tokens: int | None) -> Vision:
    if (count := hf.get("mm_tokens_per_image", 256)) > (max_tokens or count):
        raise ValueError(f"data.max_image_tokens must be at least {count}, which every image takes")
    text = f"\n\n<start_of_image>{'<image_soft_token>' * count}<end_of_image>\n\n"
    whole = {"do_pan_and_scan": False}  # as transformers' processor asks of its image processor
    tower = r"^(vision_tower\.vision_model|multi_modal_projector)\."  # vLLM reads no other names
    return Vision(tower, "<start_of_image>", "<image_soft_token>", lambda *_: text, whole, bidirectional=True)


def _text(hf: Settings, prefix: str) -> ModelSpec:
    if hf.get("use_bidirectional_attention"):
        require(hf, use_bidirectional_attention=False)
    if ropes := hf.get("rope_parameters"):  # transformers 5
        full, local = ({"rope_parameters": ropes[f"{kind}_attention"]} for kind in ("full", "sliding"))
    else:
        full, local = {"rope_theta": hf["rope_theta"]}, {"rope_theta": hf["rope_local_base_freq"]}

    def window(layer: Layer) -> int | None:
        kinds, period = hf.get("layer_types"), hf.get("sliding_window_pattern", 6)
        slides = kinds[layer.number] == "sliding_attention" if kinds else (layer.number + 1) % period
        return hf["sliding_window"] if slides else None

    return decoder(
        {"tie_word_embeddings": True} | hf | full,
        lambda layer: layer.attention(head_norms=True),
        transformer={"softmax_scale": hf["query_pre_attn_scalar"] ** -0.5},
        norm=Norm(plus_one=True, sandwich=True),
        activation=hf["hidden_activation"],
        window=window,
        head=Head(softcap=hf.get("final_logit_softcapping")),
        embedding_scale=hf["hidden_size"] ** 0.5,
        prefix=prefix,
        window_rope_frequencies=rope.frequencies(rope.settings(local), heads(hf)[2]),
    )
