"""Runs whose trainer starts on finished groups, against replays that train on the same batches whole."""

import shutil

import pytest
import torch

from jobs import attempt, command, errors, launched, metrics, process, succeed, until, with_fault
from slurm_rl.rundir.run import RunDir
from tiny import tensors

pytestmark = [pytest.mark.engines, pytest.mark.long]

# With so large an epsilon, Adam's step follows the gradient's size and not only its sign.
STREAMED = """trainer.streaming=true trainer.precision=fp32 generator.precision=fp32 trainer.adam_eps=0.01
    trainer.lr=0.01 trainer.gpus_per_node=2 rollout.save_batches=true launcher.env.PROMPTS=4 steps=4"""


def assert_equals_its_replay(run):
    result = command("replay", run, 4, "checkpoint.every=4")
    assert result.returncode == 0, result.stderr
    keys = "loss", "kl", "grad_norm", "trained_sequences", "token_mult_prob_error", "train_flops"
    ours, theirs = metrics(run), metrics(run / "replay-4")
    assert len(ours) == 4 and all(0 < row["overlapped_s"] < row["generate_s"] for row in ours)
    assert max(errors(run)) < 1.01 and not any("overlapped_s" in row for row in theirs)
    for row, whole in zip(ours, theirs, strict=True):
        assert {key: row[key] for key in keys} == pytest.approx({key: whole[key] for key in keys}, rel=1e-3, abs=1e-6)
        spent_s = row["generate_s"] + row["logprob_s"] + row["train_s"] + row["sync_s"]
        assert row["step_s"] > spent_s - row["overlapped_s"] - 0.1
    ends = (tensors(RunDir(one).checkpoints.trainer_path(4)) for one in (run, run / "replay-4"))
    torch.testing.assert_close(*ends, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "settings",
    ["algorithm.kl_coef=0", "trainer.batch_size=64 trainer.micro_batch_tokens=32 algorithm.std=group"],
    ids=["batch std", "two updates"],
)
def test_a_streamed_run_learns_what_whole_batches_teach(config, run, settings):
    succeed(config, *STREAMED.split(), *settings.split(), *with_fault("long-tail"))
    assert_equals_its_replay(run)


def test_a_half_summed_gradient_outlives_a_lost_replica_and_is_dropped_by_a_stop(config, run, tmp_path):
    overrides = [*STREAMED.split(), "algorithm.std=group", *with_fault("long-tail")]
    for step in 2, 4:
        (tmp_path / f"hold-{step}").touch()
    with launched(config, *overrides) as waiting:
        until((attempt(run, 1).path / "begun-2").exists, 600)
        process(run, "replica").kill()
        until(attempt(run, 1).losses, 60)
        (tmp_path / "hold-2").unlink()  # the last group now needs a sync in the middle of the step
        until((attempt(run, 1).path / "begun-4").exists, 600)
        assert command("stop", run).returncode == 0 and waiting.wait(60) == 0
    assert RunDir(run).checkpoints.steps() == [3] and len(RunDir(run).attempts()) == 1
    assert RunDir(run).log("coordinator").read_text().count("serves from version 1 on") == 1
    (tmp_path / "hold-4").unlink()
    succeed(config, *overrides)
    shutil.rmtree(run / "checkpoints" / "step_3")  # so the replay starts from the untrained model
    assert_equals_its_replay(run)
