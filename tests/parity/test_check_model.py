"""`slurm-rl check --model`: right descriptions pass, and wrong ones are traced to their layer and part."""

import json
import os
import re
import subprocess
import sys

import pytest
import transformers
import yaml

import families
import hub
import pictures
from jobs import ROOT, SUPPORT, command, light_python
from slurm_rl.cli import main
from slurm_rl.models import FAMILIES

pytestmark = pytest.mark.engines

SHIPPED = [*families.SETTINGS, *families.FURTHER]
TOWERED = [name for name in pictures.FAMILIES if name not in SHIPPED]
GRANITE = re.search(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S)[1]
CHANGED = """
from dataclasses import replace
from slurm_rl.models import FAMILIES
from slurm_rl.models.spec import Head

def swapped(spec, layer, name):
    def swap(one):
        return replace(one, parts=dict(reversed(one.parts.items()))) if (one.place, one.name) == (layer, name) else one
    return replace(spec, weights=tuple(map(swap, spec.weights)))

def setting(spec, **values):
    return replace(spec, transformer=spec.transformer | values)

def describe(hf):
    spec = FAMILIES[hf["model_type"]](hf)
    return {}
"""
WRONG_GRADIENT = """
from slurm_rl.trainer.layers import Norm

def forward(self, x, right=Norm.forward):
    return right(self, x) if len(self.weight) != 48 else (y := right(self, x)) + 0.1 * (y - y.detach())

Norm.forward = forward
"""
MISTAKES = {  # the family, what is made of its description, and the place that has to be named
    "window": ("gemma3_text", "replace(spec, windows={0: 8})", r"layer 2, in attention.*layers\.2\.self_attn\.o_proj"),
    "rope": (
        "gemma3_text",
        "replace(spec, rope_frequencies=tuple(2 * one for one in spec.rope_frequencies))",
        "layer 1, in attention",
    ),
    "embedding": ("gemma3_text", "replace(spec, embedding_scale=1.0)", "the embedding"),
    "cap": ("gemma3_text", "replace(spec, head=Head())", "after the last layer, in the output head"),
    "gate": ("llama", "swapped(spec, 3, 'mlp.linear_fc1.weight')", r"layer 3, in the MLP.*layers\.3\.mlp\.down_proj"),
    "epsilon": (
        "llama",
        "setting(spec, layernorm_epsilon=1e-4)",
        r"layer 0, in the norm model\.layers\.0\.input_layernorm",
    ),
    "residual": ("llama", "replace(spec, residual_scale=0.9)", "layer 0, in what attention adds"),
    "router": ("deepseek_v3", "setting(spec, moe_router_topk_scaling_factor=1.0)", "layer 2, in the router"),
    "experts": (
        "qwen3_moe",
        "swapped(spec, 1, 'mlp.experts.local_experts.{}.linear_fc1.weight')",
        "layer 1, in what the experts add",
    ),
    "tensor": (
        "qwen3",
        "FAMILIES['llama'](hf)",
        r"the tensor model\.layers\.0\.self_attn\.k_norm\.weight, which is \(64,\) in transformers and absent in",
    ),
    "gradient": ("deepseek_v3", f"spec{WRONG_GRADIENT}", r"backward pass of layer 3, in .*3\.self_attn\.q_a_layernorm"),
}


def case(root, name, settings, family=None):
    (folder := root / name).mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    if family:
        (folder / "family.py").write_text(family)
    return folder


def defaults(model_type, **changes):
    """A config of full size, as transformers writes it."""
    return json.loads(transformers.AutoConfig.for_model(model_type, **changes).to_json_string())


def verdicts(root):
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, SUPPORT / "parity_cases.py", root], env=env, check=True)
    return {folder.name: (folder / "verdict").read_text() for folder in root.iterdir()}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("parity")
    tiny = {name: json.loads((families.save(root / name, name) / "config.json").read_text()) for name in SHIPPED}
    for name in TOWERED:
        pictures.save(root / name, name)
    for name, (family, change, _) in MISTAKES.items():
        case(root, name, tiny[family], CHANGED.replace("return {}", f"return {change}"))
    few = dict(num_hidden_layers=3)
    granite = defaults("granite", **few | families.OWN["granite"])
    case(root, "own", granite, GRANITE)
    case(root, "granite", granite)
    scaled = defaults("ministral3", **few)  # a Llama but for a factor on the queries of late tokens
    case(root, "scaled", scaled)
    case(root, "unscaled", scaled | {"rope_parameters": scaled["rope_parameters"] | {"llama_4_scaling_beta": 0.0}})
    case(root, "helium", defaults("helium", **few))
    remote = case(
        root,
        "remote",
        tiny["llama"] | {"model_type": "mine", "architectures": ["Mine"]} | {"auto_map": {"AutoConfig": "mine.Config"}},
    )
    (remote / "mine.py").write_text(f"open({str(root / 'remote' / 'ran')!r}, 'w')")
    return verdicts(root) | {"root": root}


@pytest.mark.parametrize("name", [*SHIPPED, *TOWERED, "own"])
def test_a_right_description_passes(found, name):
    assert found[name].startswith("The trainer, with "), found[name]


def test_no_shipped_family_is_left_out(found):
    tried = {json.loads((found["root"] / name / "config.json").read_text())["model_type"] for name in SHIPPED + TOWERED}
    assert {FAMILIES[name] for name in tried} == set(FAMILIES.values())


@pytest.mark.parametrize("name", MISTAKES)
def test_a_wrong_description_is_traced_to_its_place(found, name):
    assert re.search(f"^error: .*The first difference is in .*{MISTAKES[name][2]}", found[name]), found[name]


def test_a_model_without_a_family_gets_the_file_that_describes_it_or_the_nearest(found):
    assert "agrees with the family llama" in found["unscaled"]
    exec(found["unscaled"].partition("\n\n")[2], written := {})
    assert written["describe"](hf := defaults("ministral3")) == FAMILIES["llama"](hf)
    for name in "scaled", "helium":  # whose RoPE pairs other dimensions
        assert "The nearest is llama. The first difference is in layer 0, in attention" in found[name]
    assert "It is no Llama, because logits_scaling = 2.0" in found["granite"]


def test_a_models_own_code_is_never_run(found):
    assert "own code is never run" in found["remote"] and not (found["root"] / "remote" / "ran").exists()


def test_what_needs_no_engine_is_refused_at_once(tmp_path, capsys):
    windowed = case(tmp_path, "model", defaults("llama", attention_bias=True))
    for words, cause in ([tmp_path / "gone"], "does not exist"), ([windowed], "attention_bias = True"):
        assert main(["check", "--model", *map(str, words)]) == 2 and cause in capsys.readouterr().err
    words = [light_python(tmp_path), "-m", "slurm_rl", "check", "--model", case(tmp_path, "plain", defaults("llama"))]
    assert "--model needs torch" in subprocess.run(words, capture_output=True, text=True).stderr


@pytest.mark.long
def test_the_command_takes_a_hub_name_without_its_weights_or_a_config(config, tmp_path):
    settings = defaults("granite", **families.OWN["granite"])
    (family := tmp_path / "granite.py").write_text(GRANITE)
    code = f"from slurm_rl.cli import main\nexit(main(['check', '--model', 'owner/model', '--family', '{family}']))"
    with hub.serving_hub({"config.json": json.dumps(settings).encode(), "model.safetensors": b"large"}) as (
        url,
        fetched,
    ):
        done = hub.run_client(code, url, tmp_path / "home", "0")
    assert done.returncode == 0 and "all 32 layers" in done.stdout and fetched == ["config.json"], done.stderr
    family.write_text(GRANITE.replace('hf["attention_multiplier"]', "0.2"))
    done = command(
        "check", config, f"model.name={case(tmp_path, 'model', settings)}", f"model.family={family}", "--model"
    )
    assert done.returncode == 2 and "layer 0, in attention" in done.stderr


@pytest.mark.long
def test_models_of_the_published_sizes_pass(tmp_path):
    for name, settings in yaml.safe_load((ROOT / "slurm_rl/planner/models.yaml").read_text()).items():
        ropes = settings.get("text_config", {}).get("rope_parameters", {})  # the planner leaves out what it needs not
        for rope in ropes.values():
            rope.setdefault("rope_theta", 10000.0)
        kimi = {"architectures": ["DeepseekV3ForCausalLM"], "num_key_value_heads": 64}
        case(tmp_path, name, settings | (kimi if "Kimi" in name else {}))
    assert not [verdict for verdict in verdicts(tmp_path).values() if not verdict.startswith("The trainer, with ")]
