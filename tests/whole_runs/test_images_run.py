"""Whole runs with images, on a CPU or a GPU. vLLM and the trainer agree only if they get the same pixels and tower."""

import json

import pytest
import torch
from safetensors.torch import load_file

import pictures
import tiny
from jobs import SUPPORT, command, errors, metrics, succeed
from pictures import picture

pytestmark = pytest.mark.engines

GPU = torch.cuda.is_available()
REWARD = "def score(reply):\n    return float(len(reply) % 3)\n"
SHARING = "{max_num_seqs: 64, gpu_memory_utilization: 0.05, enforce_eager: true}"  # so that several can run at once


def configured(folder, family):
    config = tiny.save_config(folder, pictures.save(folder / "model", family))
    sizes = [(40, 24), (20, 50), (33, 33), (40, 24)]
    rows = [
        {"prompt": "say <image> waa", "images": [pictures.url(picture(seed, *size))]} for seed, size in enumerate(sizes)
    ]
    rows[2] = {"prompt": "<image> wab <image>", "images": rows[0]["images"] + rows[1]["images"]}
    rows = [row | {"completion": "1 2"} for row in [*rows, {"prompt": "say wac"}]]
    (folder / "digits.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    return config, "model.max_seq_len=200", "trainer.micro_batch_tokens=600", "trainer.train_tower=true"


def tower(folder):
    tensors = {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}
    return next(one for name, one in sorted(tensors.items()) if "patch_embed" in name and one.ndim > 1)


def train(folder, family, *more):
    """Half of the prompts have their images in the row, and the others get one more from their environment."""
    rows, environment = str(folder / "digits.jsonl"), f"{SUPPORT}/looking.py:Looking"
    looking = {"train": rows, "env": {"environment": environment, "episode_timeout_s": 100}}
    overrides = [f"data={json.dumps({'train': None, 'sources': {'plain': {'train': rows}, 'looking': looking}})}"]
    overrides += [f"env.name={folder}/reward.py:score", "steps=4", "recovery.retries=0", "trainer.lr=1e-4"]
    overrides += ["rollout={prompts_per_step: 5, samples_per_prompt: 4, max_new_tokens: 6}"]
    if family == "qwen3_5":  # beside its config.json, transformers would take our few words for Qwen's own tokenizer
        pictures.tokenizer(family).save_pretrained(folder / "words")
        overrides.append(f"generator.vllm.tokenizer={folder / 'words'}")
    succeed(*configured(folder, family), *overrides, *[f"generator.vllm={SHARING}"] * GPU, *more)
    print(family, errors(folder / "run"))
    assert all(row["grad_norm"] > 0 for row in metrics(folder / "run") if row["step"])


@pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(one, marks=pytest.mark.long) for one in pictures.FAMILIES[1:])]
)
def test_replicas_follow_a_trained_tower(tmp_path, run, family):
    if family == "gemma3" and not GPU:
        pytest.skip("vLLM's attention for a CPU is causal within an image too")
    train(tmp_path, family, f"data.validation={tmp_path / 'digits.jsonl'}", "validation.every=4")
    assert [row["step"] for row in metrics(run) if "val_reward" in row] == [0, 4]
    assert max(errors(run)) < (1.03 if GPU or family == "qwen3_5" else 1.0001)  # BF16, or FP32
    assert command("export", run, tmp_path / "out", "--precision", "fp32").returncode == 0
    assert not tower(tmp_path / "out").equal(tower(tmp_path / "model"))
    assert "[image, " in command("rollouts", run, "--raw").stdout


@pytest.mark.long
def test_requests_with_images_outlast_a_sync(tmp_path, run):
    train(tmp_path, "qwen3_vl", "rollout={max_age: 2, weight_update: keep_cache}", "steps=8", "trainer.lr=1e-6")
    assert any(row["groups_in_flight"] for row in metrics(run)) and max(errors(run)) < 1.05


@pytest.mark.long
def test_supervised_training_on_images_lowers_the_loss_and_continues(tmp_path, run):
    config, *overrides = configured(tmp_path, "idefics3")
    settings = {"extends": "base/sft", "launcher": "local", "run_dir": str(run), "steps": 3}
    settings |= {"model": {"name": "model"}, "data": {"train": "digits.jsonl", "holdout": None}}
    config.write_text(json.dumps(settings | {"trainer": {"batch_size": 5, "lr": 1e-3, "lr_schedule": "constant"}}))
    succeed(config, *overrides)
    succeed(config, *overrides, "steps=5")
    losses = [row["loss"] for row in metrics(run)]
    assert len(losses) == 5 and max(losses[3:]) < losses[0] / 2
