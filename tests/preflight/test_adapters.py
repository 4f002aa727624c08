"""What a launch makes of `trainer.lora.adapter`. tests/models/test_peft.py checks what the trainer makes of it."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hub
import peft_adapters
import tiny
from jobs import command, errors, metrics, pretend_a_checkpoint, succeed, unpack_stored
from slurm_rl import preflight
from slurm_rl.cli import main
from slurm_rl.config import load_config
from slurm_rl.errors import InputError
from slurm_rl.models import load_spec
from slurm_rl.models.peft import adapters_of
from slurm_rl.rundir.run import RunDir

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
KINDS = {
    "use_dora = True": dict(use_dora=True),
    "modules_to_save = ['norm']": dict(modules_to_save=["norm"]),
    "trainable_token_indices": dict(trainable_token_indices=[3]),
    "lora_bias = True": dict(lora_bias=True),
    "bias = 'all'": dict(bias="all"),
    "init_lora_weights = 'pissa'": dict(init_lora_weights="pissa"),
    "layer_replication": dict(layer_replication=[(0, 2), (1, 2)]),
    "embed_tokens.": dict(target_modules=["q_proj", "embed_tokens"]),
    "lm_head.": dict(target_modules=["q_proj", "lm_head"]),
}


@pytest.fixture
def save(models, tmp_path):
    def saved(name="adapter", model=None, **settings):
        base = model or transformers.AutoModelForCausalLM.from_pretrained(models["tied"])
        return peft_adapters.save(base, tmp_path / name, **settings)

    return saved


@pytest.fixture
def prepare(config):
    def prepared(adapter, *overrides):
        given = [f"trainer.lora.adapter={adapter}", "env.check=false", *overrides]
        return preflight.prepare(load_config(config, given)).config().trainer.lora

    return prepared


def edit(adapter, **settings):
    (adapter / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text()) | settings))
    return adapter


@pytest.mark.parametrize("cause", KINDS)
def test_what_is_no_plain_lora_on_linear_layers_is_refused_with_the_cause(save, prepare, run, cause):
    with pytest.raises(InputError, match="merge_and_unload") as refusal:
        prepare(save(**KINDS[cause]))
    assert cause in str(refusal.value) and not run.exists()


def test_damaged_and_foreign_files_are_refused(save, prepare, models, tmp_path):
    def refusal(adapter, *overrides):
        with pytest.raises(InputError) as caught:
            prepare(adapter, *overrides)
        return str(caught.value)

    assert "is no folder" in refusal(tmp_path / "gone")
    assert f"give {save('actor/lora_adapter')}" in refusal(tmp_path / "actor")
    assert "has rank 4, but trainer.lora.rank = 16" in refusal(save(), "trainer.lora.rank=16")
    assert "rank 4 in adapter_model.safetensors but 8" in refusal(edit(save(), r=8))
    assert "wrong rank, alpha or pattern" in refusal(edit(save(), alpha_pattern={"(": 2}))
    assert "only LORA" in refusal(edit(save(), peft_type="IA3"))
    assert "(256, 64), and this model's is (256, 128)" in refusal(save(model=tiny.model(True, hidden_size=64)))
    assert "adapts model.layers.2." in refusal(save(model=tiny.model(True, num_hidden_layers=3)))
    for base in models["untied"], "owner/other":  # of the same shape
        assert f"was trained on {base}, which is not" in refusal(edit(save(), base_model_name_or_path=str(base)))
    tensors = load_file(save() / TENSORS)
    save_file(dict(list(tensors.items())[1:]), tmp_path / "adapter" / TENSORS)
    assert "do not fit together" in refusal(tmp_path / "adapter")
    (save() / TENSORS).write_bytes((tmp_path / "adapter" / TENSORS).read_bytes()[:-1])
    assert "cut short" in refusal(tmp_path / "adapter")
    (save() / TENSORS).rename(tmp_path / "adapter" / "adapter_model.bin")
    assert "has no adapter_model.safetensors" in refusal(tmp_path / "adapter")


def test_the_same_base_is_known_by_its_content_or_by_its_name(save, prepare, models, tmp_path):
    name, copy = models["tied"].name, shutil.copytree(models["tied"], tmp_path / "copy")
    for number, base in enumerate([str(copy), f"owner/{name}", f"/gone/models--owner--{name}/snapshots/0a1b", None]):
        assert prepare(edit(save(), base_model_name_or_path=base), f"run_dir={tmp_path / str(number)}").rank == 4


def test_a_run_keeps_its_adapter_and_notices_a_change(save, prepare, models, run, tmp_path):
    kept, spec = prepare(adapter := save()), load_spec(models["tied"])
    pretend_a_checkpoint(run)
    assert Path(kept.adapter).is_relative_to(run) and (kept.rank, kept.alpha) == (4, 6)
    assert prepare(adapter.rename(tmp_path / "moved")) == kept == prepare(kept.adapter)
    with pytest.raises(InputError, match=f"this run has a copy in {kept.adapter}"):
        prepare(adapter)
    for other in save(seed=1), edit(tmp_path / "moved", use_rslora=True):
        with pytest.raises(InputError, match=r"other settings \(trainer.lora.digest"):
            prepare(other)
    assert len(adapters_of(spec, kept)) == 2
    shutil.copyfile(adapter / TENSORS, Path(kept.adapter, TENSORS))
    with pytest.raises(InputError, match="no longer the adapter that the run began with"):
        adapters_of(spec, kept)  # as a job and an export do


def test_an_adapter_on_the_hub_is_fetched_without_its_other_files(save, config, run, tmp_path):
    files = {path.name: path.read_bytes() for path in save().iterdir()} | {"optimizer.pt": b"large"}
    given = ["trainer.lora.adapter=owner/adapter", "env.check=false"]
    code = "from slurm_rl import preflight, config\n"
    with hub.serving_hub(files) as (url, downloaded):
        done = hub.run_client(f"{code}preflight.prepare(config.load_config('{config}', {given}))", url, tmp_path, "0")
    assert done.returncode == 0 and sorted(downloaded) == [CONFIG, TENSORS], done.stderr
    assert Path(RunDir(run).config().trainer.lora.adapter, TENSORS).read_bytes() == files[TENSORS]
    pretend_a_checkpoint(run)
    assert main(["check", str(config), "--offline", *given]) == 0


def test_a_run_without_lora_has_no_adapter_to_export(tmp_path, capsys):
    words = ["export", unpack_stored(tmp_path), tmp_path / "out", f"--model={tmp_path / 'model'}", "--adapter"]
    assert main(list(map(str, words))) == 2 and "has no trainer.lora" in capsys.readouterr().err


@pytest.mark.long
def test_a_whole_run_starts_from_an_adapter_continues_branches_and_exports_it(save, config, models, run, tmp_path):
    adapter = save(target_modules=["q_proj", "k_proj", "up_proj"], use_rslora=True, rank_pattern={"k_proj": 2})
    given = [f"trainer.lora.adapter={adapter}", "algorithm.kl_coef=0.01"]
    succeed(config, *given, "steps=2")
    succeed(config, *given, "steps=3", f"--from={run}:2", f"run_dir={(branch := tmp_path / 'branch')}")
    shutil.rmtree(adapter)
    succeed(run / "config.yaml", "steps=3", "trainer.gpus_per_node=2", "trainer.parallel.tp=2")
    assert max(errors(run)) < (1.1 if torch.cuda.is_available() else 1.001)
    first, _, last = (row["kl"] for row in metrics(run) if row["step"])
    assert first < 1e-3 * last and metrics(branch)[-1]["kl"] == pytest.approx(last, rel=0.5)

    assert command("export", run, tmp_path / "merged").returncode == 0
    assert "Wrote the adapter of step 3" in command("export", run, tmp_path / "out", "--adapter").stdout
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    found = [
        tiny.reply_logprobs(one, [0, 3, 6, 8], [8, 1])
        for one in (merged, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"))
    ]
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.long
def test_an_evaluation_before_training_includes_the_adapter(save, config, models, run):
    adapter = save(model=peft_adapters.base("llama", models["untied"]), target_modules="all-linear", lora_alpha=32)
    given = [f"model.name={models['untied']}", f"trainer.lora.adapter={adapter}", f"run_dir={run}"]
    done = command("eval", config, *given, f"data.validation={config.parent}/digits.jsonl", "validation.temperature=0")
    assert done.returncode == 0, done.stderr
    rows = map(json.loads, (run / "results" / "step_0.jsonl").read_text().splitlines())
    plain = greedy_replies(base := peft_adapters.base("llama", models["untied"]))
    assert sorted(row["reply"].strip() for row in rows) == greedy_replies(peft_adapters.load(base, adapter)) != plain


def greedy_replies(model):
    words = tiny.tokenizer()
    prompts = torch.tensor([words.encode(f"<user> say {digit} <assistant>") for digit in range(4)])
    replies = model.generate(input_ids=prompts, max_new_tokens=3, do_sample=False, pad_token_id=tiny.EOS)
    return sorted(words.batch_decode(replies[:, prompts.shape[1] :], skip_special_tokens=True))
