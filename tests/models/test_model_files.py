"""A model's folder or family that the trainer would misread is refused, and an export keeps all of the folder."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import families
from jobs import errors, launch, metrics, succeed, unpack_stored
from slurm_rl.cli import main
from slurm_rl.errors import InputError
from slurm_rl.models import load_spec
from slurm_rl.models.folder import check_tensors

FAMILY = """
import torch
from slurm_rl.models.blocks import Layer, decoder

def describe(hf):
    return decoder(hf, Layer.attention, transformer={})
"""


@pytest.fixture
def model(models, tmp_path):
    return shutil.copytree(models["tied"], tmp_path / "mine")


def store_head(model, dtypes=(torch.float32, torch.float32), change=0.0):
    tensors = load_file(model / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"].half().bfloat16().half().float()  # exact in each type
    head = embedding.clone()
    head[-1, -1] += change
    tensors |= {"model.embed_tokens.weight": embedding.to(dtypes[0]), "lm_head.weight": head.to(dtypes[1])}
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("head", [torch.float32, torch.bfloat16, torch.float16])
def test_a_tied_model_may_store_its_head_only_as_a_copy(model, head):
    store_head(model, (torch.bfloat16, head))
    check_tensors(model, load_spec(model))
    store_head(model, (torch.bfloat16, head), change=0.01)
    with pytest.raises(InputError, match=r"the stored lm_head\.weight differs from model\.embed_tokens\.weight"):
        check_tensors(model, load_spec(model))


@pytest.mark.engines
@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.long
def test_the_generators_head_follows_the_embedding_although_the_files_hold_a_copy(config, run, model, stages):
    store_head(model)
    layout = [f"generator.parallel.pp={stages}", f"generator.gpus_per_node={stages}"]
    succeed(config, f"model.name={model}", "steps=3", "trainer.precision=fp32", "generator.precision=fp32", *layout)
    assert max(errors(run)) < 1.001


@pytest.mark.engines
@pytest.mark.long
def test_a_run_from_mxfp4_files_keeps_its_replica_in_step(config, run, tmp_path):
    families.store_in_mxfp4(model := families.save(tmp_path / "model", "gpt_oss"))
    overrides = ["steps=5", "rollout.max_new_tokens=12", "trainer.precision=fp32", "generator.precision=fp32"]
    succeed(config, f"model.name={model}", "trainer.micro_batch_tokens=4096", "recovery.retries=0", *overrides)
    print(errors(run), metrics(run)[-1]["kl"])
    assert len(errors(run)) == 5 and max(errors(run)) < 1.001 and metrics(run)[-1]["kl"] > 0.02


@pytest.mark.parametrize("place", [".", "lora_adapter", "actor/checkpoint-500"])
@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_that_was_never_merged_is_refused_by_name(config, model, capsys, place, name):
    (model / place).mkdir(parents=True, exist_ok=True)
    (model / place / name).write_text("{}")
    for folder in model, model / place:
        assert main(["launch", str(config), "--dry-run", f"model.name={folder}"]) == 2
        assert f"{model / place / name}: belongs to a LoRA adapter" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("asked", "stored", "message"),
    [
        ("{'activation_func': torch.nn.functional.gelu}", {}, "activation_func = 'gelu' is not supported"),
        ("{'normalization': 'LayerNorm'}", {}, "the trainer takes that from decoder's `norm`"),
        ("{'window_size': (7, 0)}", {}, "window_size = (7, 0)"),
        ("{'gated_linear_unit': False}", {}, "gated_linear_unit"),
        ("{'rotary_interleaved': True}", {}, "rotary_interleaved"),
        ("{'softmax_type': 'off-by-one'}", {}, "softmax_type"),
        ("{}", {"sliding_window": 8}, "sliding_window = 8"),
        ("{}", {"layer_types": ["full_attention", "sliding_attention"]}, "'sliding_attention'"),
        ("{}", {"hidden_activation": "gelu_pytorch_tanh"}, "hidden_activation"),
        ("{}", {"rms_norm_eps": ..., "layer_norm_eps": 1e-5}, "another norm than RMSNorm"),
        ("{}", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("{}", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("{'activation_func': torch.nn.functional.silu, 'normalization': 'RMSNorm', 'window_size': None}", {}, None),
        ("{}", {"sliding_window": 256}, None),  # as long as the model's positions
        ("{}", {"sliding_window": 8, "use_sliding_window": False}, None),
    ],
)
def test_a_family_gets_what_it_asks_for_or_a_refusal(model, tmp_path, asked, stored, message):
    (family := tmp_path / "family.py").write_text(FAMILY.format(asked))
    settings = json.loads((model / "config.json").read_text()) | stored
    (model / "config.json").write_text(json.dumps({key: one for key, one in settings.items() if one is not ...}))
    if message is None:
        assert load_spec(model, str(family)).transformer["num_layers"] == 2
    else:
        with pytest.raises(InputError) as caught:
            load_spec(model, str(family))
        assert message in str(caught.value)


@pytest.mark.parametrize(
    ("passed", "stored", "message"),
    [
        ("activation='silu'", {"hidden_act": "gelu"}, "its activation is 'gelu'"),
        ("rotated=32", {"partial_rotary_factor": 0.25}, "turn 16 dimensions, not 32"),
        ("window=lambda _: 7", {"sliding_window": 8}, "sliding_window is 8"),
        ("head=Head()", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ("embedding_scale=2", {"embedding_multiplier": 3}, "embedding_multiplier is 3"),
        ("embed_scale=2", {}, "embed_scale"),
    ],
)
def test_a_family_that_contradicts_its_config_is_refused_by_name(model, tmp_path, passed, stored, message):
    source = FAMILY.replace("transformer={}", passed).replace("import Layer", "import Head, Layer")
    (family := tmp_path / "family.py").write_text(source)
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | stored))
    with pytest.raises(InputError, match=f"as {family} describes it: .*{message}"):
        load_spec(model, str(family))


@pytest.mark.engines
@pytest.mark.long
def test_a_family_that_misdescribes_its_model_stops_the_run_at_its_first_step(config, run, tmp_path):
    (family := tmp_path / "family.py").write_text(FAMILY.format("{'layernorm_epsilon': 0.1}"))
    result = launch(config, f"model.family={family}")
    assert result.returncode == 1 and "hold different models: in step 1" in result.stderr
    assert len(errors(run)) == 1 and not list(run.glob("checkpoints/step_*"))


def test_an_export_carries_along_every_file_that_is_not_a_weight(tmp_path):
    run, model, out = unpack_stored(tmp_path), tmp_path / "model", tmp_path / "model" / "out"
    kept = ["additional_chat_templates/tool_use.jinja", "LICENSE", "README.md", "qwen.tiktoken", "original/params.json"]
    left = ["pytorch_model.bin", "pytorch_model.bin.index.json", "original/consolidated.00.pth", ".git/HEAD", ".env"]
    for name in kept + left:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    assert main(["export", str(run.rename(model / "run")), str(out), "--model", str(model)]) == 0
    assert [(out / name).read_text() for name in kept] == kept
    assert not any((out / name).exists() for name in [*left, "run", "model.safetensors"])
