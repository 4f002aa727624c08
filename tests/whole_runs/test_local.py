"""Whole runs under the local launcher, on the CPU or the GPU that this machine has."""

import json
import os
import re
import shutil
import signal
import subprocess

import pyarrow
import pyarrow.parquet
import pytest
import torch

import families
from jobs import (
    LAUNCH,
    ROOT,
    alive,
    attempt,
    command,
    errors,
    launch,
    launched,
    listening,
    metrics,
    process,
    processes,
    small_disk,
    succeed,
    until,
    until_training,
    with_fault,
)
from slurm_rl.coordinator.stored import read_batches
from slurm_rl.rundir.run import RunDir
from tiny import tensors

pytestmark = pytest.mark.engines

FP32 = ["trainer.precision=fp32", "generator.precision=fp32"]


def test_a_tiny_model_learns_and_a_second_launch_continues_from_the_last_checkpoint(config, run):
    gpu, gpus = torch.cuda.is_available(), 1 if torch.cuda.device_count() == 1 else 2
    overrides = ["steps=40", "checkpoint={every: 17, keep: null}", f"data.validation={config.parent / 'digits.jsonl'}"]
    overrides += ["validation.samples_per_prompt=32", "seed=1"]  # about one seed in ten settles on two of the digits
    shown = succeed(config, *overrides).stdout
    unbroken = metrics(run)
    assert [row["step"] for row in unbroken] == list(range(41))
    assert set(unbroken[0]) == {"step", "val_reward", "val_mean@32", "validation_setup"}
    assert [row["step"] for row in unbroken if "val_reward" in row] == [0, 10, 20, 30, 40]
    assert unbroken[0]["val_reward"] < 0.1 and unbroken[-1]["val_reward"] > 0.6  # a fixed answer earns 0.25
    assert max(errors(run)) < (1.1 if gpu else 1.001)
    assert all(row["tokens_per_s_per_gpu"] == row["tokens"] / (row["step_s"] * gpus) for row in unbroken[1:])
    assert "step   40  reward" in shown and "finished all 40 steps" in shown
    assert not list((run / "attempts" / "1" / "batches").iterdir())
    assert len(list((run / "attempts" / "1" / "barriers").iterdir())) == 1  # where the trainer's ranks met

    for step in set(RunDir(run).checkpoints.steps()) - {17}:  # as if the job had died before it saved again
        shutil.rmtree(run / "checkpoints" / f"step_{step}")
    succeed(config, *overrides, "steps=20")
    continued = metrics(run)
    assert [row["step"] for row in continued] == list(range(21)) and continued[:18] == unbroken[:18]
    for key in ["reward", "tokens", "loss", "grad_norm"]:
        steps = slice(18, 19 if gpu else 21)  # a GPU's rounding depends on the batch, and can tip a sample
        close = {"rel": 0.3, "abs": 0.05} if gpu else {"abs": 1e-5}
        assert [row[key] for row in continued[steps]] == pytest.approx([row[key] for row in unbroken[steps]], **close)
    assert max(errors(run)) < (1.1 if gpu else 1.001)


TWO_TURNS = """
import torch
from slurm_rl.agents import Environment


class Twice(Environment):
    async def respond(self, message):
        self.turns = getattr(self, "turns", 0) + 1
        return [{"role": "user", "content": "say 1"}] if self.turns == 1 else []

    async def reward(self, messages):
        return torch.tensor([one["role"] == "assistant" for one in messages]).sum().item()
"""


def test_a_job_reads_every_kind_of_data_that_the_launch_accepts_and_its_environment_may_use_torch(
    config, run, tmp_path
):
    rows = [{"prompt": f"say {digit}", "answer": str(digit)} for digit in range(4)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "rows.csv").write_text("prompt,answer\n" + "".join(f"say {digit},{digit}\n" for digit in range(4)))
    (tmp_path / "like-the-hubs").mkdir()
    for name in "rows.parquet", "like-the-hubs/train.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name)
    (tmp_path / "twice.py").write_text(TWO_TURNS)
    files = {"array": "rows.json", "csv": "rows.csv", "parquet": "rows.parquet", "folder": "like-the-hubs"}
    sources = {name: {"train": str(tmp_path / file)} for name, file in (files | {"turns": "digits.jsonl"}).items()}
    sources["turns"]["env"] = {"environment": f"{tmp_path}/twice.py:Twice", "episode_timeout_s": 60}
    for name in "profile", "datasets", "secrets":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a file in the working directory hid a module')")
    overrides = ["data.train=null", f"data.sources={json.dumps(sources)}", "steps=1", "recovery.retries=0"]
    succeed(config, *overrides, "rollout={prompts_per_step: 5, samples_per_prompt: 8}", cwd=tmp_path)
    (row,) = metrics(run)
    assert {key for key in row if key.startswith("raw_reward/")} == {f"raw_reward/{name}" for name in sources}
    assert row["raw_reward/turns"] == 2 and row["token_mult_prob_error"] < 1.1


@pytest.mark.long
def test_skipping_the_sync_breaks_the_bound_and_stops_the_run(config, run):
    result = launch(config, *FP32, *with_fault("skip-sync"), "steps=9")
    assert result.returncode == 1 and "hold different models: in step 4" in result.stderr
    first, *later = errors(run)
    assert first < 1.001 < min(later)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(
            "receiver-raises", "error: generator-0: MemoryError: no room for the sixth tensor", marks=pytest.mark.long
        ),
        ("flipped-bit", "error: coordinator: weight sync 0: generator-0 has checksums"),
    ],
)
def test_a_sync_that_goes_wrong_ends_the_run_with_its_cause(config, run, fault, message):
    result = launch(config, *with_fault(fault), "recovery.retries=0")
    assert result.returncode == 1 and result.stderr.startswith(message), result.stderr
    assert not metrics(run) and not processes(run)


@pytest.mark.long
def test_an_engine_that_cannot_start_says_why(config, run):
    result = launch(config, "generator.vllm.max_num_seqs=1.5")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.startswith("error: generator-0: generator.vllm: ") and "--max-num-seqs" in result.stderr
    assert not processes(run)


def test_generation_overlaps_training_within_max_age_and_a_killed_launch_leaves_nothing(config, run):
    overrides = ["steps=10000", "rollout.max_age=1", "algorithm.mismatch=plain", "trainer.gpus_per_node=2"]
    # The fault lets a step advance only if the next batch is made from start to end while the trainer is at work.
    with launched(config, *overrides, "rollout.save_batches=true", *with_fault("lockstep")) as waiting:
        until_training(run, waiting)
        until(lambda: len(metrics(run)) >= 4, 120)
        started = processes(run)
        assert {address.ip for address in listening(started)} == {"127.0.0.1"}
        waiting.send_signal(signal.SIGKILL)
    until(lambda: not alive(started), 60)
    assert [row["policy_age"] for row in metrics(run)[:4]] == [0, 1, 1, 1]
    batches = [read_batches(RunDir(run).batch_path(step))[0] for step in (1, 2, 3, 4)]
    assert [{episode.version for episode in batch.episodes} for batch in batches] == [{0}, {0}, {1}, {2}]


@pytest.mark.long
def test_dapo_learns_with_weights_updated_in_flight(config, run):
    config.write_text("extends: base/dapo\n" + config.read_text())
    overrides = ["steps=14", "env.name=math", "algorithm.overlong_penalty={max_length: 3, buffer: 1, weight: 0.1}"]
    overrides += ["rollout.max_age=2", "rollout.weight_update=keep_cache", "algorithm.mismatch=plain"]
    overrides += [
        "data.validation=" + str(config.parent / "digits.jsonl"),
        "algorithm.dynamic_sampling.batch_multiplier=1",
    ]
    succeed(config, *overrides, "validation={samples_per_prompt: 32, pass_at: [1, 32]}", "trainer.batch_size=64")
    first, *steps = metrics(run)
    assert steps[-1]["val_reward"] > first["val_reward"] + 0.2
    assert steps[-1]["val_pass@32"] > steps[-1]["val_pass@1"] == pytest.approx(steps[-1]["val_reward"])
    assert {row["trained_sequences"] for row in steps} == {128} and max(row["sampling_rounds"] for row in steps) > 1
    assert 0 < max(row["policy_age"] for row in steps) <= 2


@pytest.mark.long
def test_a_run_whose_sequences_are_all_masked_stops_and_says_so(config, run):
    result = launch(config, *FP32, *with_fault("skip-sync"), "steps=9", "algorithm.max_logprob_error=1.001")
    assert result.returncode == 1 and "every sequence of 3 steps was masked" in result.stderr
    assert metrics(run)[0]["trained_sequences"] == 128 and metrics(run)[-1]["trained_sequences"] == 0


def test_gradients_that_are_not_finite_are_skipped_and_then_stop_the_run(config, run):
    result = launch(config, *with_fault("nan"), "steps=20", "checkpoint={every: 1, keep: 1}")  # in steps 2, 4, 5, 6
    assert result.returncode == 1 and "the gradient was not finite in 3 steps in a row" in result.stderr
    assert [row["skipped_updates"] for row in metrics(run)] == [0, 1, 0, 1, 1, 1]
    assert max(errors(run)) < 1.1 and metrics(run)[2]["grad_norm"] > 0
    assert RunDir(run).checkpoints.steps() == [3] and len(RunDir(run).attempts()) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk takes root")
@pytest.mark.long
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(config, tmp_path):
    with small_disk(tmp_path / "disk", "8m") as disk:  # for one checkpoint and a half
        run = RunDir(disk / "run")
        result = launch(config, f"run_dir={run.path}", "checkpoint.every=2")
        assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
        assert str(run.path) in result.stderr and "no space left" in result.stderr.lower()
        assert "continue from step 2" in result.stderr and len(run.attempts()) == 1 and not processes(run.path)
        assert run.checkpoints.steps() == [2] and len(tensors(run.checkpoints.trainer_path(2))) > 20


@pytest.mark.long
def test_a_users_own_family_trains_adapters_colocated_and_outlives_its_replica(config, run, tmp_path):
    model = families.save(tmp_path / "granite", "granite")
    (tmp_path / "granite.py").write_text(
        re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/models.md").read_text())[1]
    )
    overrides = [f"model.name={model}", "steps=100000", "placement=colocated", "trainer={lora: {rank: 4}, lr: 3e-3}"]
    assert "'granite' is not supported" in launch(config, *overrides).stderr
    with launched(config, *overrides, f"model.family={tmp_path / 'granite.py'}") as waiting:
        until_training(run, waiting)
        process(run, "replica").kill()
        resumed = attempt(run, 2).job["step"]
        until(lambda: metrics(run)[-1]["step"] > resumed + 1, 240)
        assert command("stop", run).returncode == 0 and waiting.wait(60) == 0
    assert resumed >= 2 and not list(run.glob("attempts/*/rewound-metrics.jsonl"))  # no step was lost
    assert max(errors(run)) < (1.1 if torch.cuda.is_available() else 1.001) and metrics(run)[-1]["kl"] > 1e-3


@pytest.mark.long
@pytest.mark.parametrize("reader", ["pipe", "terminal"])
def test_a_run_is_saved_although_the_reader_of_its_output_has_gone(config, run, reader):
    ours, theirs = os.pipe() if reader == "pipe" else os.openpty()
    as_in_a_terminal = ["env", "--default-signal=INT"]  # a shell's background jobs ignore it, and so would the launch
    streamed = ["trainer.streaming=true", "algorithm.std=group", *with_fault("long-tail"), "launcher.env.PROMPTS=4"]
    with subprocess.Popen(
        [*as_in_a_terminal, *LAUNCH, config, "steps=100000", *streamed], stdout=theirs, stderr=theirs
    ) as waiting:
        os.close(theirs)
        try:
            until_training(run, waiting)
            rival = launch(config)
            os.close(ours)
            seen = len(metrics(run))
            until(lambda: len(metrics(run)) > seen + 2 or waiting.poll() is not None, 120)
        finally:
            waiting.send_signal(signal.SIGINT if reader == "pipe" else signal.SIGHUP)
    assert rival.returncode == 2 and f"process {waiting.pid} is running in" in rival.stderr
    assert RunDir(run).checkpoints.steps() == [metrics(run)[-1]["step"]] and not processes(run)
    assert attempt(run, 1).outcome.cause == "stopped" and waiting.returncode == 1
    assert all(row["overlapped_s"] > 0 and row["trained_sequences"] == 128 for row in metrics(run))
    assert max(errors(run)) < 1.1
