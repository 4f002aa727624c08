"""A trainer that runs out of memory in settings that it chose repeats the pass with smaller ones, and loses nothing."""

import os
import pickle
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import families
import tiny
from jobs import SUPPORT, errors, metrics, succeed, with_fault
from slurm_rl.config import load_config
from slurm_rl.rundir.run import RunDir
from slurm_rl.trainer.dither import dither

pytestmark = pytest.mark.engines

LAYOUTS = {
    "one": ("llama", "trainer.gpus_per_node=1"),
    "dp": ("qwen3_moe", "trainer.gpus_per_node=2"),
    "tp": ("llama", "trainer.gpus_per_node=2 trainer.parallel.tp=2"),
    "pp": ("qwen3_5", "trainer.gpus_per_node=2 trainer.parallel.pp=2"),
    "ep": ("deepseek_v3", "trainer.gpus_per_node=2 trainer.parallel.ep=2"),
    "lora": ("qwen3", "trainer.gpus_per_node=2 trainer.parallel.cp=2 trainer.lora.rank=4"),
}
SETTINGS = """trainer.micro_batch_tokens=null model.max_seq_len=200 trainer.precision=fp32 trainer.lr=0.01
    trainer.adam_eps=0.01 algorithm.kl_coef=0.1"""


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    root, rng, cases = tmp_path_factory.mktemp("step-down"), random.Random(0), {}
    prompts = [rng.choices(range(tiny.VOCAB), k=rng.randint(1, 30)) for _ in range(6)]
    replies = [rng.choices(range(tiny.VOCAB), k=rng.randint(1, 120)) for _ in range(24)]
    samples = [tiny.episode(prompts[at // 4], reply, rng.gauss(0, 1)) for at, reply in enumerate(replies)]
    tests = [one for one in request.session.items if one.module is request.module and "root" in one.fixturenames]
    for name in (one.callspec.params["layout"] for one in tests):
        family, layout = LAYOUTS[name]
        model = families.save(root / f"{name}-model", family)
        config = load_config(tiny.save_config(root, model), f"{SETTINGS} {layout}".split())
        cases[name] = SimpleNamespace(model=model, config=config, samples=samples, lockstep="parallel" in layout)
        cases[name].ways = [False, True, *["in parts"] * (name in ("dp", "pp"))]
    plan = {name: (one.config.trainer.gpus_per_node, one.config.trainer.parallel, one) for name, one in cases.items()}
    (root / "cases").write_bytes(pickle.dumps(plan))
    command = [sys.executable, SUPPORT / "step_down_ranks.py", root]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}, check=True)
    return root


@pytest.mark.parametrize(
    "layout", [pytest.param(one, marks=[] if one in ("dp", "pp", "ep") else pytest.mark.long) for one in LAYOUTS]
)
def test_steps_in_which_one_rank_ran_short_equal_those_of_an_undisturbed_run(root, layout):
    ranks = [torch.load(path, weights_only=False) for path in sorted((root / layout).glob("rank-*"))]
    for disturbed in ranks[0][1:]:
        tried = [(one.micro_batch_tokens, bool(one.recompute_activations)) for one in disturbed["tried"]]
        assert tried == [(512, False), (256, False), (200, False), (200, True)] and not ranks[0][0]["tried"]
    for calm, disturbed in ((own[0], one) for own in ranks for one in own[1:]):
        assert calm["updates"] == disturbed["updates"] == 4
        torch.testing.assert_close(disturbed["weights"], calm["weights"], atol=2e-6, rtol=0)
        for theirs, ours in zip(calm["metrics"], disturbed["metrics"], strict=True):
            keys = "loss", "kl", "grad_norm", "trained_sequences", "token_mult_prob_error", "clip_fraction"
            assert [ours[key] for key in keys] == pytest.approx([theirs[key] for key in keys], rel=1e-3, abs=1e-6)


@pytest.mark.long
@pytest.mark.parametrize(("layout", "attempts"), [("", 1), ("trainer.gpus_per_node=2 trainer.parallel.tp=2", 2)])
def test_a_run_goes_on_with_the_size_that_fitted(config, run, layout, attempts):
    """Ranks that divide a model cannot leave a pass, so there the next attempt takes the smaller size."""
    overrides = ["steps=3", "trainer.micro_batch_tokens=null", "rollout.prompts_per_step=16", "checkpoint.every=1"]
    overrides += ["model.max_seq_len=256", *layout.split()]
    succeed(config, *overrides, *with_fault("out-of-memory"))
    assert [row["micro_batch_tokens"] for row in metrics(run)][1:] == [256, 256] and max(errors(run)) < 1.1
    assert (len(RunDir(run).attempts()) > 1) == (attempts > 1)
    assert "trainer.micro_batch_tokens = 1024" in RunDir(run).log("trainer-0").read_text()


def test_the_pieces_of_a_micro_batch_and_a_filler_join_into_it_again_with_the_generators_experts():
    code = """
import numpy as np, torch
from slurm_rl.rundir.batch import Pack
from slurm_rl.trainer.micro_batch import MicroBatch
tokens = np.arange(12)
valid, experts = ~np.isin(tokens, [0, 3, 8]), np.ones((12, 4, 2), int)
pack = Pack(np.array([3, 5, 4]), tokens, valid, -1.0 * tokens, 2.0 * tokens, experts)
whole = MicroBatch.of(pack, torch.device("cpu"))
again = MicroBatch.joined([*(pieces := whole.split(8)), whole.filler()])
print([one.pack.lengths_S.tolist() for one in pieces], again.pack.experts_TLK[:, 0, 0].tolist()[-3:])
print(all(torch.equal(getattr(again, name), getattr(whole, name)) for name in ("positions_V", "gen_V", "advantages_V")))
"""
    shown = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert shown.splitlines()[-2:] == ["[[3, 5], [4]] [1, -1, -1]", "True"]


def test_dithered_master_weights_are_the_same_model_and_round_a_small_update_without_bias():
    weights = torch.randn(400_000, generator=torch.Generator().manual_seed(0)).mul(0.1).bfloat16()
    weights[:4] = torch.tensor([0.0, -0.0, 1.0, -0.125])
    dither(master := weights.float())
    assert torch.equal(master.bfloat16(), weights) and not master[:2].any()
    for update in 1e-5, -1e-5, 1e-4:

        def arrived(start, update=update):
            return ((start + update).bfloat16().double() - weights.double()).mean().item() / update

        assert arrived(master) == pytest.approx(1, abs=0.1) and arrived(weights.float()) < 0.3
