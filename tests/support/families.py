"""A tiny model of each family, with random weights, saved as its publisher saves it."""

import dataclasses
import functools
import itertools
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny
from slurm_rl.models.keys import Keys
from slurm_rl.weights.checkpoint_reader import CheckpointReader
from slurm_rl.weights.tensors import unstack

COMMON = dict(
    vocab_size=tiny.VOCAB,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    initializer_range=0.05,
    bos_token_id=tiny.BOS,
    eos_token_id=tiny.EOS,
)
EXPERTS = dict(moe_intermediate_size=128, num_experts=4, num_experts_per_tok=2)
YARN = dict(rope_type="yarn", rope_theta=500.0, factor=8.0, original_max_position_embeddings=32)
DELTA_NET = dict(
    head_dim=128,
    layer_types=["linear_attention", "full_attention"] * 2,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    rope_parameters=dict(
        rope_type="default",
        rope_theta=500.0,
        partial_rotary_factor=0.25,
        mrope_section=[6, 5, 5],
        mrope_interleaved=True,
    ),
)
VISION = dict(
    depth=1, hidden_size=64, intermediate_size=64, num_heads=2, out_hidden_size=128, num_position_embeddings=4
)
SETTINGS = {
    "llama": dict(head_dim=64, rope_parameters=tiny.ROPE),
    "qwen2": dict(hidden_size=256, tie_word_embeddings=True, rope_parameters=YARN),
    "qwen3": dict(head_dim=64),
    "qwen3_moe": dict(head_dim=64, norm_topk_prob=True, **EXPERTS),
    "deepseek_v3": dict(  # vLLM's kernels know only the real sizes of a head
        num_key_value_heads=4,
        q_lora_rank=128,
        moe_intermediate_size=128,
        first_k_dense_replace=2,  # so that a pipeline has a stage without experts
        n_routed_experts=8,
        num_experts_per_tok=3,
        n_group=4,
        topk_group=2,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0),
    ),
    "mistral": dict(head_dim=64, sliding_window=8),
    "nemotron": dict(head_dim=64),
    "gemma3_text": dict(
        head_dim=64,
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"] * 2,
        pad_token_id=None,  # transformers would zero that token's embedding, and give it no gradient
        query_pre_attn_scalar=48,
        final_logit_softcapping=1.5,
        rope_parameters=dict(
            full_attention=dict(rope_type="linear", factor=2.0, rope_theta=5000.0),
            sliding_attention=dict(rope_type="default", rope_theta=100.0),
        ),
    ),
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET | EXPERTS | dict(shared_expert_intermediate_size=256),
}
LOCAL = dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"] * 2, pad_token_id=None)
SIGMOID = dict(moe_intermediate_size=128, n_routed_experts=8, num_experts_per_tok=3, routed_scaling_factor=2.5)
MAMBA = dict(head_dim=64, mamba_num_heads=8, mamba_head_dim=32, n_groups=4, ssm_state_size=32)
MAMBA |= dict(time_step_min=1e-9)  # transformers alone keeps a step above this; vLLM and NVIDIA's code do not
GEMMA = LOCAL | dict(head_dim=64, global_head_dim=128, final_logit_softcapping=1.5, hidden_size_per_layer_input=0)
KEYS_AS_VALUES = dict(attention_k_eq_v=True, num_global_key_value_heads=1)
# By default these are tested in fewer layouts. They are named for their model_type, but for those in MODEL_TYPES.
FURTHER = {
    "mixtral": dict(head_dim=64, intermediate_size=128, num_local_experts=4, sliding_window=8),
    "smollm3": dict(hidden_size=256, no_rope_layer_interval=2, pad_token_id=None),
    "olmo3": LOCAL | dict(hidden_size=256, rope_scaling=YARN | dict(rope_theta=500000.0)),
    "glm4_moe": SIGMOID | dict(head_dim=64, attention_bias=True, use_qk_norm=True),
    "kimi_k2": SETTINGS["deepseek_v3"] | dict(first_k_dense_replace=1, n_group=1, topk_group=1),
    "gpt_oss": LOCAL | dict(intermediate_size=192, num_local_experts=4, num_experts_per_tok=2),
    "nemotron_h": MAMBA | dict(hybrid_override_pattern="M*-M"),
    "nemotron_h_moe": MAMBA | SIGMOID | dict(hybrid_override_pattern="ME*E", moe_shared_expert_intermediate_size=256),
    "gemma4_unified": GEMMA | KEYS_AS_VALUES | dict(use_bidirectional_attention="vision"),
    "gemma4_text": GEMMA | KEYS_AS_VALUES | dict(enable_moe_block=True, num_experts=4, top_k_experts=2),
    "gemma4": GEMMA | dict(num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=32),
}
FURTHER["kimi_k2"]["rope_parameters"] = YARN | dict(mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0, beta_slow=1.0)
FURTHER["gpt_oss"]["rope_parameters"] = YARN | dict(beta_fast=32.0, beta_slow=1.0, truncate=False)
FURTHER["gemma4_text"]["moe_intermediate_size"], FURTHER["gemma4"]["vocab_size_per_layer_input"] = 128, tiny.VOCAB
FURTHER_SPARSE = ["mixtral", "glm4_moe", "kimi_k2", "gpt_oss", "nemotron_h_moe", "gemma4_text"]
MODEL_TYPES = {"kimi_k2": "deepseek_v3", "nemotron_h_moe": "nemotron_h"}  # in transformers
GEMMA_TOWERS = {
    "gemma4": dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, position_embedding_size=16),
    "gemma4_unified": dict(mm_embed_dim=64, output_proj_dims=64, mm_posemb_size=16, patch_size=4),
}
# The manual's example of a user's family describes this one.
OWN = {"granite": dict(embedding_multiplier=3.0, residual_multiplier=0.5, attention_multiplier=0.1, logits_scaling=2.0)}
# Large enough that the trainer multiplies in FP8 when asked to, also with `tp` of 2.
WIDE = dict(hidden_size=512, intermediate_size=1024, num_attention_heads=8, num_key_value_heads=4, head_dim=128)
WIDE |= dict(initializer_range=0.025)
SPARSE = ["qwen3_moe", "deepseek_v3", "qwen3_5_moe"]


def kind(family):
    towered = "3_5" in family or family in GEMMA_TOWERS
    return transformers.AutoModelForImageTextToText if towered else transformers.AutoModelForCausalLM


def loaded(family, folder):
    """The model in a folder, and transformers' complaints. It knows Kimi K2 only as a DeepSeek-V3."""
    options = dict(output_loading_info=True, experts_implementation="eager")
    if family == "kimi_k2":
        settings = json.loads((folder / "config.json").read_text()) | {"model_type": "deepseek_v3"}
        options["config"] = transformers.AutoConfig.for_model(**settings)
    return kind(family).from_pretrained(folder, **options)


def model(family, seed=0, **changes):
    torch.manual_seed(seed)
    settings = json.loads(json.dumps(COMMON | (SETTINGS | FURTHER | OWN)[family] | changes))
    if "3_5" in family:
        settings = dict(text_config=settings, vision_config=VISION)
    if family in GEMMA_TOWERS:
        settings = dict(text_config=settings, vision_config=GEMMA_TOWERS[family], initializer_range=0.05)
    family = MODEL_TYPES.get(family, family)
    built = kind(family).from_config(
        transformers.AutoConfig.for_model(family, **settings), experts_implementation="eager"
    )
    if family in GEMMA_TOWERS:  # it needs one, and by now that token has an embedding like any other
        built.config.text_config.pad_token_id = tiny.BOS
    for name, tensor in built.state_dict().items():  # ones and zeros would hide a tensor that is in the wrong place
        if tensor.ndim == 1:
            tensor += 0.4 * (torch.rand_like(tensor) - 0.5)
        if name.endswith("A_log"):  # or its heads forget everything at once
            tensor.uniform_(-4, 0)
        if name.endswith("mixer.dt_bias"):
            tensor.uniform_(-2, 0)
        if name.endswith("_proj_bias"):
            tensor.normal_(0, 0.1)
        if name.endswith("gate_up_proj_bias"):  # so that some features are clamped, for some tokens
            tensor[:, [0, 3, 5]] = torch.tensor([7.0, 7.0, -7.0])
        if family.startswith("gemma4") and name.endswith("q_norm.weight"):  # nothing else scales its attention
            tensor /= 8
    return built


def save(folder, family, seed=0, **changes):
    """Qwen3.5 holds a layer's experts in two tensors; the others have a tensor for each matrix."""
    model(family, seed, **changes).save_pretrained(folder, save_original_format=family != "qwen3_5_moe")
    tiny.tokenizer().save_pretrained(folder)
    if family == "kimi_k2":
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": family}))
    return folder


def tensors(folder):
    return functools.reduce(dict.__or__, map(load_file, sorted(folder.glob("*.safetensors"))))


def by_expert(named):
    """With transformers' fused experts taken apart."""
    apart = {}
    for name, tensor in named.items():
        if name.endswith(("gate_up_proj", "experts.down_proj")):
            module, _, parts = name.removesuffix("_proj").rpartition(".")
            for expert, matrix in enumerate(tensor):
                for part, rows in zip(parts.split("_"), matrix.chunk(len(parts.split("_"))), strict=True):
                    apart[f"{module}.{expert}.{part}_proj.weight"] = rows
        else:
            apart[name] = tensor
    return apart


def is_tower(name):
    return bool(re.search("visual|vision", name))


def as_sent(family, named):
    """transformers' tensors as a trainer sends them: under their names in the files, and each expert's apart."""
    apart = {}
    for name, tensor in named.items():
        if family == "gpt_oss" and (found := re.fullmatch(r"(.*experts)\.(\w+)_proj(_bias)?", name)):
            parts, form = found[2].split("_"), "bias" if found[3] else "weight"
            for (expert, one), (at, part) in itertools.product(enumerate(tensor), enumerate(parts)):
                apart[f"{found[1]}.{expert}.{part}_proj.{form}"] = one[..., at :: len(parts)].t()
        elif name.endswith("mixer.experts.up_proj"):
            apart |= {name.replace("up_proj", f"{at}.up_proj.weight"): one for at, one in enumerate(tensor)}
        elif not is_tower(name):
            apart |= by_expert({name: tensor})
    mixtral = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    for old, new in {"mixtral": mixtral, "nemotron_h": {"model.": "backbone."}}.get(
        MODEL_TYPES.get(family, family), {}
    ).items():
        apart = {name.replace(old, new): tensor for name, tensor in apart.items()}
    return apart


def store_in_mxfp4(folder):
    """As OpenAI publishes gpt-oss, with random experts. Returns the values that transformers takes them for."""
    stored, meant = tensors(folder), {}
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, columns, rows = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": {"quant_method": "mxfp4"}}))
    return {name: one for name, one in stored.items() if not name.endswith(("_blocks", "_scales"))} | meant


def store_in_fp8(folder):
    """As DeepSeek publishes: FP8 matrices with a scale for each block, and a layer that predicts further tokens.

    Returns the values that they stand for.
    """
    stored, meant = tensors(folder), {}
    stored["model.layers.4.eh_proj.weight"] = torch.randn(128, 256) / 20
    for name in [name for name in stored if "_proj" in name]:
        scales = torch.rand([-(-size // 128) for size in stored[name].shape]) / 1000 + 0.001
        spread = torch.kron(scales, torch.ones(128, 128))[: stored[name].shape[0], : stored[name].shape[1]]
        stored[name], stored[f"{name}_scale_inv"] = (stored[name] / spread).to(torch.float8_e4m3fn), scales
        meant[name] = stored[name].float() * spread
    save_file(stored, folder / "model.safetensors")
    blocks = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | {"quantization_config": blocks, "num_nextn_predict_layers": 1})
    )
    return {name: one for name, one in stored.items() if not name.endswith("_scale_inv")} | meant


def gradients(checkpoint, spec, weights, owner=""):
    """Adam's first moment, after one update, is a tenth of them."""
    reader, keys, found = CheckpointReader(checkpoint), Keys(spec), {}
    for weight in weights:
        key = keys.of(weight)
        found |= unstack(
            weight, 10 * reader.read(dataclasses.replace(key, name=f"{owner}optimizer.state.exp_avg.{key.name}"))
        )
    return found


def assert_close(ours, theirs, relative=1e-4):
    """Each tensor by its own size, so that small ones count."""
    assert ours.keys() == theirs.keys()
    errors = {
        name: ((ours[name] - one).abs().max() / one.abs().max().clamp(min=1e-7)).item() for name, one in theirs.items()
    }
    assert not (wrong := {name: error for name, error in errors.items() if not error <= relative}), wrong
