"""Whole runs whose roles share their devices, so that the weights are handed over."""

import re

import pytest
import torch

import families
from jobs import command, errors, launched, metrics, succeed, until, until_training, with_fault
from slurm_rl.rundir.run import RunDir

pytestmark = pytest.mark.engines

GPU = torch.cuda.is_available()
VLLM = "generator.vllm={max_num_seqs: 64, gpu_memory_utilization: 0.02, compilation_config: {mode: 0}}"
PIPELINE = "trainer.gpus_per_node=2 trainer.parallel.pp=2"


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", "trainer.lora.rank=8 trainer.lr=1e-2"),
        pytest.param("qwen3_moe", f"{PIPELINE} generator.parallel.{'tp=1' if GPU else 'tp=2'}", marks=pytest.mark.long),
        pytest.param("llama", "weights.ipc=false", marks=pytest.mark.long),
    ],
    ids=["adapters", "pipeline", "broadcast"],
)
def test_a_colocated_replica_stays_in_step_and_the_moves_are_timed(config, run, tmp_path, family, overrides):
    given = [f"model.name={families.save(tmp_path / 'model', family)}", "placement=colocated", "recovery.retries=0"]
    given += ["steps=3", "rollout.samples_per_prompt=8", "rollout.max_new_tokens=6", *[VLLM] * GPU]
    succeed(config, *given, *overrides.split())
    rows, log = metrics(run), RunDir(run).log("trainer-0").read_text()
    print(errors(run), rows[-1]["kl"])
    assert len(rows) == 3 and max(errors(run)) < (1.1 if GPU else 1.001)
    assert rows[-1]["kl"] > 0.01  # so far from the first weights, a sync that did nothing would show
    assert ("handed over in shared memory" in log) == ("ipc=false" not in overrides)
    assert all(0 < row["move_s"] < row["step_s"] - row["generate_s"] - row["train_s"] for row in rows)
    if "lora" in overrides and not GPU:  # frozen weights go to the host once, and come back for every step
        taken, kept = (
            list(map(int, re.findall(rf"move={one} \S+ bytes=(\d+)", log))) for one in ("take", "keep_weights")
        )
        assert 0 < sum(kept[-2:]) < taken[-1] / 2


@pytest.mark.long
def test_replicas_on_the_trainers_gpu_outlive_one_that_dies_in_a_handover(config, run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # even without a GPU, all programs then take it to be shared
    overrides = ["steps=100000", "rollout.max_age=1", "algorithm.mismatch=plain", "generator.gpus_per_node=2"]
    overrides += ["rollout.samples_per_prompt=8", "trainer.lr=2e-5", *with_fault("dies-in-sync")]

    def until_replicas(count):
        seen = len(metrics(run))
        until(lambda: [row["replicas"] for row in metrics(run)[seen:][-2:]] == [count] * 2, 400)

    with launched(config, *overrides) as waiting:
        until_training(run, waiting)
        (run / "die-in-the-next-sync").touch()
        until_replicas(1)
        until_replicas(2)
        assert command("stop", run).returncode == 0 and waiting.wait(120) == 0
    workers = re.findall(r"in shared memory, to (\d) workers", RunDir(run).log("trainer-0").read_text())
    assert workers[0] == workers[-1] == "2" and "1" in workers and max(errors(run)) < 1.1
    assert "starts over" in RunDir(run).log("coordinator").read_text() and len(RunDir(run).attempts()) == 1
