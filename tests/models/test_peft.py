"""Adapters from PEFT on real trainer ranks, and adapters for PEFT from their checkpoints, against PEFT itself."""

import functools
import json
import os
import pickle
import random
import subprocess
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import families
import peft_adapters
import pictures
import tiny
from jobs import SUPPORT
from peft_adapters import ATTENTION, EXPERTS
from slurm_rl.config.algorithm import Algorithm
from slurm_rl.config.schema import Lora, Trainer, TrainerParallel
from slurm_rl.coordinator.packing import balance
from slurm_rl.models import load_spec
from slurm_rl.models.keys import Keys
from slurm_rl.models.peft import adapters_of
from slurm_rl.weights import peft as peft_export
from slurm_rl.weights.checkpoint_reader import CheckpointReader, trained_tensors
from slurm_rl.weights.lora import initial_halves
from slurm_rl.weights.tensors import ModelFiles

pytestmark = pytest.mark.engines

ADAPTERS = {
    "patterns": (
        "qwen2",
        dict(
            target_modules=["q_proj", "v_proj", "up_proj", "down_proj"],
            layers_to_transform=[0, 1, 3],
            use_rslora=True,
            rank_pattern={"v_proj": 2, r"layers\.1\.mlp\.up_proj": 7},
            alpha_pattern={"q_proj": 3},
        ),
    ),
    "experts": ("qwen3_moe", dict(target_modules=ATTENTION, target_parameters=EXPERTS, rank_pattern={"down_proj": 3})),
    "latent": ("deepseek_v3", dict(target_modules=["q_a_proj", "kv_b_proj", "gate_proj", "up_proj", "down_proj"])),
    "hybrid": ("qwen3_5", dict(target_modules="all-linear")),
    "few": ("qwen3_5_moe", dict(target_modules=["q_proj", "v_proj"])),  # two of four stages have nothing to train
}
LAYOUTS = {
    "one": (1, {}, list(ADAPTERS)),
    "tp": (4, dict(tp=2, cp=2), ["patterns", "hybrid"]),
    "ep": (4, dict(tp=2, ep=2, pp=2, vpp=2), ["experts", "latent"]),
    "pp4": (4, dict(pp=4), ["few"]),
}
TOWERED = [name for name in pictures.FAMILIES if name not in families.SETTINGS]
PAIRS = [(layout, name) for layout, (_, _, names) in LAYOUTS.items() for name in names]
TRAINER = Trainer(precision="fp32", micro_batch_tokens=80, lr=0.01, adam_eps=0.01, max_grad_norm=1e6, weight_decay=0.1)

rng = random.Random(0)
EPISODES = [
    tiny.episode(*(rng.choices(range(tiny.VOCAB), k=length) for length in lengths), rng.gauss(0, 1))
    for lengths in [(20, 25), (3, 9), (12, 20), (7, 5)]
]
SAMPLES = [episode.samples[0] for episode in EPISODES]
PACKED = balance([len(one.prompt + one.reply) for one in SAMPLES], 1, 10_000)[0][0]


def each_logprobs(model):
    return [tiny.reply_logprobs(model, one.prompt, one.reply) for one in SAMPLES]


@torch.no_grad()
def logprobs(model):
    found = each_logprobs(model)
    return [torch.cat([found[index] for index in PACKED])]


def settings(root, name, **changes):
    return TRAINER.model_copy(update={"lora": Lora(adapter=str(root / name))} | changes)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("peft")
    for name, (family, options) in ADAPTERS.items():
        peft_adapters.save(peft_adapters.base(family, families.save(root / family, family)), root / name, **options)

    def case(name, steps=2, load=None, kl_coef=0.0, **changes):
        model, algorithm = root / ADAPTERS[name][0], Algorithm(kl_coef=kl_coef)
        given = dict(steps=steps, load=load, rests=False, samples=EPISODES, algorithm=algorithm, family=None)
        return SimpleNamespace(model=model, trainer=settings(root, name, **changes), **given)

    plan = {
        layout: {name: case(name, recompute_activations=layout == "ep") for name in names}
        for layout, (_, _, names) in LAYOUTS.items()
    }
    plan["one"]["halfway"] = case("patterns", 1)
    plan["one"]["bf16"] = case("patterns", precision="bf16")
    plan["tp"]["continued"] = case("patterns", 1, load="one/halfway")
    plan["tp"]["penalised"] = case("patterns", 1, load="one/halfway", kl_coef=0.1)
    plan = {name: (LAYOUTS[name][0], TrainerParallel(**LAYOUTS[name][1]), plan[name]) for name in plan}
    (root / "cases").write_bytes(pickle.dumps(plan))
    command = [sys.executable, SUPPORT / "family_ranks.py", root]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return root


def result(root, layout, case):
    parts = [torch.load(path, weights_only=False)[case] for path in sorted((root / layout).glob("stage-*"))]
    assert parts[0]["error"] is None
    return SimpleNamespace(**parts[-1] | {"weights": {k: v for part in parts for k, v in part["weights"].items()}})


@functools.cache
def expected(root, name):
    """Before and after two updates by PEFT."""
    family = ADAPTERS[name][0]
    model = peft.PeftModel.from_pretrained(peft_adapters.base(family, root / family), root / name, is_trainable=True)
    trained = [one for one in model.parameters() if one.requires_grad]
    before, adam = logprobs(model), torch.optim.AdamW(trained, lr=0.01, eps=0.01, weight_decay=0.1)
    for _ in range(2):
        adam.zero_grad()
        found = zip(each_logprobs(model), EPISODES, strict=True)
        torch.cat([-one.advantage * (cur - cur.detach()).exp() for cur, one in found]).mean().backward()
        norm = torch.nn.utils.get_total_norm([one.grad for one in trained if one.grad is not None]).item()
        adam.step()
    after = logprobs(model)
    weights = families.by_expert(model.merge_and_unload().state_dict())
    return SimpleNamespace(before=before, after=after, norm=norm, weights=weights)


def export(model, spec, trainer, checkpoint, out):
    config = SimpleNamespace(trainer=trainer, model=SimpleNamespace(name=str(model), chat_template=None))
    peft_export.export_adapter(model, spec, config, checkpoint, out, torch.float32)
    return out


@pytest.mark.parametrize(("layout", "name"), PAIRS)
def test_an_adapter_starts_trains_and_is_exported_as_in_peft(root, tmp_path, layout, name):
    ours, theirs, family = result(root, layout, name), expected(root, name), ADAPTERS[name][0]
    assert (theirs.before[0] - logprobs(peft_adapters.base(family, root / family))[0]).abs().max() > 0.01
    assert (theirs.after[0] - theirs.before[0]).abs().max() > 0.01
    torch.testing.assert_close([ours.before, ours.after], [theirs.before, theirs.after], atol=1e-4, rtol=0)
    assert ours.metrics[1]["grad_norm"] == pytest.approx(theirs.norm, rel=1e-4)
    torch.testing.assert_close(ours.weights, {key: theirs.weights[key] for key in ours.weights}, atol=2e-6, rtol=0)

    spec, trainer, checkpoint = load_spec(root / family), settings(root, name), root / layout / name
    merged = trained_tensors(ModelFiles(root / family), spec, trainer, CheckpointReader(checkpoint), torch.float32)
    torch.testing.assert_close(dict(merged), ours.weights, atol=1e-7, rtol=0)
    out = export(root / family, spec, trainer, checkpoint, tmp_path / "out")
    loaded = peft_adapters.load(peft_adapters.base(family, root / family), out)
    torch.testing.assert_close(logprobs(loaded), ours.after, atol=1e-4, rtol=0)
    given, written = (load_file(folder / "adapter_model.safetensors") for folder in (root / name, out))
    assert {key: one.shape for key, one in written.items()} == {
        key: one.shape for key, one in given.items() if "visual" not in key
    }


def test_it_continues_under_another_layout_against_the_model_with_its_first_adapter(root):
    theirs, penalised = expected(root, "patterns"), result(root, "tp", "penalised")
    torch.testing.assert_close(result(root, "tp", "continued").after, theirs.after, atol=1e-4, rtol=0)
    torch.testing.assert_close(penalised.reference, [theirs.before] * 2, atol=1e-4, rtol=0)
    assert penalised.metrics[0]["kl"] > 1e-5


def test_in_bf16_it_differs_by_rounding_alone(root):
    ours, theirs = result(root, "one", "bf16"), expected(root, "patterns")
    torch.testing.assert_close([ours.before, ours.after], [theirs.before, theirs.after], atol=0.06, rtol=0)


class RandomCheckpoint(CheckpointReader):
    """Stands for any checkpoint of new adapters. Those above are real."""

    def __init__(self, spec, lora):
        halves = [half for adapter in adapters_of(spec, lora).values() for half in adapter.halves]
        self.tensors = {Keys(spec).of(one): torch.randn(one.shape) / 30 for one in [*halves, spec.weights[-1]]}

    def read(self, key):
        return self.tensors[key]


@pytest.mark.parametrize("family", [*families.SETTINGS, *families.FURTHER, *TOWERED])
def test_every_familys_new_adapter_goes_to_peft_and_back(family, tmp_path, monkeypatch):
    folder = (pictures if family in TOWERED else families).save(tmp_path / "model", family)
    trainer = Trainer(lora=Lora(rank=4, alpha=6.0))
    spec, files = load_spec(folder), ModelFiles(folder)
    checkpoint = RandomCheckpoint(spec, trainer.lora)
    monkeypatch.setattr(peft_export, "CheckpointReader", lambda _: checkpoint)
    merged = dict(trained_tensors(files, spec, trainer, checkpoint, torch.float32))

    adapted = peft_adapters.load(
        peft_adapters.base(family, folder), export(folder, spec, trainer, None, tmp_path / "a")
    )
    adapted.save_pretrained(tmp_path / "again")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    theirs = trained_tensors(ModelFiles(tmp_path / "merged"), spec, Trainer(), None, torch.float32)
    torch.testing.assert_close(dict(theirs), merged, atol=1e-6, rtol=0)
    for name in "a", "again":
        start = Trainer(lora=Lora(adapter=str(tmp_path / name)))
        torch.testing.assert_close(dict(trained_tensors(files, spec, start, None, torch.float32)), merged)


def test_a_reward_models_adapter_brings_its_head(tmp_path, monkeypatch):
    folder, trainer = families.save(tmp_path / "model", "qwen2"), Trainer(lora=Lora(rank=4))
    checkpoint = RandomCheckpoint(spec := load_spec(folder).scoring(), trainer.lora)
    monkeypatch.setattr(peft_export, "CheckpointReader", lambda _: checkpoint)
    out, tokens = export(folder, spec, trainer, None, tmp_path / "out"), torch.tensor([SAMPLES[0].prompt])
    load = functools.partial(transformers.AutoModelForSequenceClassification.from_pretrained, folder, num_labels=1)
    (merged := load()).load_state_dict(
        dict(trained_tensors(ModelFiles(folder), spec, trainer, checkpoint, torch.float32))
    )
    torch.testing.assert_close(peft.PeftModel.from_pretrained(load(), out)(tokens).logits, merged(tokens).logits)


def test_an_adapter_for_each_experts_matrix_as_before_transformers_5_is_read_and_exported(tmp_path, monkeypatch):
    folder = families.save(tmp_path / "model", "qwen3_moe")
    spec, tensors = load_spec(folder), {}
    for name, (rows, columns) in ((name, shape) for name, shape in spec.tensors.items() if ".experts." in name):
        key = f"base_model.model.{name.removesuffix('.weight')}.lora_"
        tensors |= {f"{key}A.weight": torch.randn(4, columns) / 10, f"{key}B.weight": torch.randn(rows, 4) / 10}
    (old := tmp_path / "old").mkdir()
    save_file(tensors, old / "adapter_model.safetensors")
    given = dict(peft_type="LORA", r=4, lora_alpha=6, target_modules=["gate_proj", "up_proj", "down_proj"])
    (old / "adapter_config.json").write_text(json.dumps(given))
    trainer = Trainer(lora=Lora(adapter=str(old)))
    ours = dict(trained_tensors(ModelFiles(folder), spec, trainer, None, torch.float32))
    start = SimpleNamespace(halves=lambda _, adapter: initial_halves(trainer.lora)(adapter))
    monkeypatch.setattr(peft_export, "CheckpointReader", lambda _: start)
    for adapter in old, export(folder, spec, trainer, None, tmp_path / "new"):
        theirs = peft_adapters.load(peft_adapters.base("qwen3_moe", folder), adapter).merge_and_unload()
        torch.testing.assert_close(families.by_expert(theirs.state_dict()), ours)
