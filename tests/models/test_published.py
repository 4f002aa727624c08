"""The families' tables against the published models, and the variants that are refused."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

import families
import tiny
from slurm_rl.config import load_config
from slurm_rl.errors import InputError
from slurm_rl.models import load_spec
from slurm_rl.models.folder import check_tensors
from slurm_rl.models.layout import check_layout
from slurm_rl.planner.sizes import Sizes, known_spec

# The numbers in their safetensors files, without towers and layers that predict further tokens.
STORED = {
    "Mixtral-8x7B-v0.1": 46_702_792_704,
    "SmolLM3-3B": 3_075_098_624,
    "Olmo-3-7B-Instruct": 7_298_011_136,
    "GLM-4.5-Air": 106_852_251_264,
    "Kimi-K2-Instruct": 1_026_408_235_864 - 61 * 56,  # each layer also stores RoPE's frequencies
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": 31_577_940_288,
    "gemma-4-31B-it": 30_697_345_340,
    "gemma-4-26B-A4B-it": 25_233_141_790,
    "gemma-4-12B-it": 11_907_350_320,
    "gemma-4-E2B-it": 4_647_449_891 - (16 * 256 + 4 * 512) * (2 * 1536 + 1),  # 20 layers store keys that they never use
}


@pytest.mark.parametrize("name", STORED)
def test_a_published_model_has_as_many_weights_as_its_files(name):
    spec = known_spec(f"owner/{name}")
    assert Sizes.of(spec).weights == sum(map(math.prod, spec.tensors.values())) == STORED[name]


@pytest.mark.parametrize(
    ("name", "growing", "windowed"),
    [  # layers x heads x size, and x the window
        ("Mixtral-8x7B-v0.1", 32 * 8 * 128, 0),
        ("Olmo-3-7B-Instruct", 8 * 32 * 128, 24 * 32 * 128 * 4096),
        ("gpt-oss-20b", 12 * 8 * 64, 12 * 8 * 64 * 128),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 6 * 2 * 128, 0),
        ("gemma-4-31B-it", 10 * 4 * 512, 50 * 16 * 256 * 1024),
        ("gemma-4-E2B-it", 3 * 512, 12 * 256 * 512),
    ],
)
def test_the_cache_holds_a_window_at_most_and_nothing_of_layers_without_keys(name, growing, windowed):
    sizes = Sizes.of(known_spec(name))
    assert sizes.cache_bytes(1, 10_000) == 2 * 2 * (10_000 * growing + windowed)
    assert sizes.state_bytes == 4 * 23 * 64 * 64 * 128 * ("Nemotron" in name)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("further")
    return lambda family: root / family if (root / family).exists() else families.save(root / family, family)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h_moe", "gemma4_text", "gemma4"])
def test_the_flops_are_those_of_the_products_that_transformers_computes(folder_of, family):
    """All but a Mamba's scan. Of attention, the pairs that a token sees count, and the token itself by half."""
    model, counted, length = families.model(family), [], 40

    def count(module, inputs, _):
        if isinstance(module, torch.nn.Linear) or type(module).__name__.lower().endswith("topkrouter"):
            counted.append(2 * length * module.weight.numel())
        elif type(module).__name__.endswith("Experts"):
            matrices = (one for name, one in module.named_parameters() if name.endswith("_proj"))
            counted.append(2 * inputs[1].numel() * sum(one[0].numel() for one in matrices))
        elif hasattr(module, "q_proj"):
            window = getattr(module, "sliding_window", family == "mixtral" and 8) or length
            counted.append(4 * module.q_proj.out_features * sum(min(at + 0.5, window) for at in range(length)))

    for module in model.modules():
        module.register_forward_hook(count)
    model(torch.arange(length)[None])
    assert load_spec(folder_of(family)).training_flops(length) == 3 * sum(counted)


def with_settings(folder, tmp_path, changes):
    settings = json.loads((folder / "config.json").read_text())
    part = settings.get("text_config", settings)
    part |= changes
    for key in [key for key, value in changes.items() if value is ...]:
        del part[key]
    (tmp_path / "config.json").write_text(json.dumps(settings))
    return tmp_path


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("olmo3", dict(rope_parameters=..., rope_theta=500000, rope_scaling=families.YARN | {"rope_theta": 500000})),
        ("nemotron_h_moe", dict(layers_block_type=..., hybrid_override_pattern="ME*E")),
        ("gemma4_text", dict(per_layer_config=..., global_head_dim=128, num_global_key_value_heads=1)),
    ],
)
def test_the_published_form_of_a_config_means_what_transformers_makes_of_it(folder_of, tmp_path, family, published):
    assert load_spec(with_settings(folder_of(family), tmp_path, published)) == load_spec(folder_of(family))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("smollm3", dict(use_sliding_window=True), "use_sliding_window"),
        ("olmo3", dict(rope_parameters=families.YARN), "move them under full_attention"),
        ("gpt_oss", dict(swiglu_limit=5.0), "swiglu_limit = 5.0"),
        ("gpt_oss", dict(layer_types=["full_attention"] * 4), "layer_types"),
        ("kimi_k2", dict(quantization_config={"quant_method": "compressed-tensors"}), "quantization_config"),
        ("nemotron_h_moe", dict(moe_latent_size=64), "moe_latent_size = 64"),
        ("nemotron_h", dict(intermediate_size=[128, 256]), "several widths"),
        ("gemma4", dict(use_bidirectional_attention="all"), "only causal attention"),
        ("gemma4", dict(per_layer_config={"1": {"head_dim": 128}}), "per_layer_config"),
    ],
)
def test_a_variant_that_would_be_another_model_is_refused(folder_of, tmp_path, family, changes, message):
    with pytest.raises(InputError, match=message):
        load_spec(with_settings(folder_of(family), tmp_path, changes))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("gpt_oss", "generator.precision=fp8", "fp8: is not supported for the family"),
        ("gemma4", "generator.gpus_per_node=2 generator.parallel.pp=2", "do not pass on"),
        ("nemotron_h", "trainer.gpus_per_node=4 trainer.parallel.cp=4", "the 2 Mamba groups"),
    ],
)
def test_a_layout_that_a_family_cannot_have_is_refused(folder_of, tmp_path, family, overrides, message):
    folder = with_settings(folder_of(family), tmp_path, {"n_groups": 2})
    with pytest.raises(InputError, match=message):
        check_layout(load_config(tiny.save_config(tmp_path, folder), overrides.split()), load_spec(folder))


def test_mxfp4_without_its_scales_is_refused_by_name(tmp_path):
    spec = load_spec(families.save(tmp_path, "gpt_oss"))
    families.store_in_mxfp4(tmp_path)
    check_tensors(tmp_path, spec)
    stored = families.tensors(tmp_path)
    del stored["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.experts\.0\.down_proj\.weight is absent"):
        check_tensors(tmp_path, spec)
