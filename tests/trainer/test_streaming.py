"""A batch that comes in parts, with its reduction overlapped, against the same batch whole and reduced at the end."""

import dataclasses
import os
import pickle
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import families
import tiny
from jobs import SUPPORT
from slurm_rl.config.algorithm import Algorithm, Distillation
from slurm_rl.config.schema import Lora, Router, Trainer, TrainerParallel
from slurm_rl.types import TEACHER, array_as_text

pytestmark = [pytest.mark.engines, pytest.mark.long]

TRAINER = Trainer(precision="fp32", micro_batch_tokens=80, lr=0.01, adam_eps=0.01, max_grad_norm=1e6)
PENALISED, PLAIN = Algorithm(kl_coef=0.1, entropy_coef=0.01), Algorithm(kl_coef=0.0, reduction="sequence")
ROUNDING = {"fp32": 1e-4, "bf16": 0.05, "fp8": 0.25}  # of the gradient's norm

rng = random.Random(0)
PROMPTS = [rng.choices(range(tiny.VOCAB), k=rng.randint(1, 20)) for _ in range(4)]
EPISODES = [
    tiny.episode(PROMPTS[at // 4], rng.choices(range(tiny.VOCAB), k=rng.randint(1, 40)), rng.gauss(0, 1) * (at % 3 > 0))
    for at in range(16)
]


def with_column(episode, **columns):
    return dataclasses.replace(episode, samples=[dataclasses.replace(episode.samples[0], **columns)])


def routed(episode):
    routes = [[rng.sample(range(4), 2) for _ in range(4)] for _ in range(episode.samples[0].tokens - 1)]
    return with_column(episode, experts=array_as_text(np.array(routes, np.uint8)))


def taught(episode):
    rows = [[(token, -rng.random() * 5) for token in (one, 3, 4)] for one in episode.samples[0].reply]
    return with_column(episode, teacher=array_as_text(np.array(rows, TEACHER)))


def case(family, algorithm=PENALISED, samples=EPISODES, runs_out=False, sums=True, scale=1.0, **changes):
    trainer, options = TRAINER.model_copy(update=changes), {"sums": sums, "scale": scale}
    given = {"trainer": trainer, "algorithm": algorithm, "samples": samples, "runs_out": runs_out}
    return SimpleNamespace(family=family, options=options, **given)


# The two episodes that come last have failed, so no teacher has seen their part.
LAST = random.Random(0).sample(range(16), 16)[:2]
TAUGHT = [dataclasses.replace(one, masked=True) if at in LAST else taught(one) for at, one in enumerate(EPISODES)]
REPLAY = {"samples": list(map(routed, EPISODES)), "router": Router(replay=True, frozen=False)}
LAYOUTS = {
    "dp": (
        2,
        {},
        {
            "dense": case("llama"),
            "scaled": case("qwen3", PLAIN, scale=0.3),
            "experts": case("deepseek_v3"),
            "recomputing": case("qwen3_5_moe", recompute_activations=True),
            "partly recomputing": case("gemma3_text", recompute_activations=2),
            "adapted experts": case("qwen3_moe", lora=Lora(rank=4)),
            "out of memory": case("qwen3_moe", runs_out=True),
            "epochs": case("llama", sums=False, scale=3.0, ppo_epochs=2),
            "taught": case("llama", Algorithm(kl_coef=0.0, distillation=Distillation(top_k=2)), TAUGHT),
            "bf16": case("qwen3_5", precision="bf16"),
            "fp8": case("wide", precision="fp8"),
        },
    ),
    "ep": (
        2,
        dict(ep=2),
        {"replay": case("qwen3_moe", **REPLAY), "bf16": case("qwen3_moe", precision="bf16", **REPLAY)},
    ),
    "cp": (2, dict(cp=2), {"dense": case("qwen2")}),
    "tp": (2, dict(tp=2), {"experts": case("qwen3_moe")}),
    "tp dp": (4, dict(tp=2, ep=2), {"experts": case("qwen3_5_moe")}),
    "pp dp": (4, dict(pp=2), {"dense": case("qwen2"), "scaled": case("qwen3", PLAIN, scale=0.3)}),
    "vpp dp": (
        4,
        dict(pp=2, vpp=2),
        {"dense": case("qwen2"), "experts": case("deepseek_v3", recompute_activations=True)},
    ),
}
PAIRS = [(layout, name) for layout, (*_, cases) in LAYOUTS.items() for name in cases]


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    root, plan = tmp_path_factory.mktemp("streaming"), {}
    for test in (one for one in request.session.items if one.module is request.module):
        layout, name = test.callspec.params["layout"], test.callspec.params["name"]
        size, sizes, cases = LAYOUTS[layout]
        model = root / "models" / (family := cases[name].family)
        if not model.exists():
            families.save(model, "llama", **families.WIDE) if family == "wide" else families.save(model, family)
        chosen = plan.setdefault(layout, (size, TrainerParallel(**sizes), {}))[2]
        chosen[name] = SimpleNamespace(model=model, **vars(cases[name]))
    (root / "cases").write_bytes(pickle.dumps(plan))
    command = [sys.executable, SUPPORT / "stream_ranks.py", root]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return root


@pytest.mark.parametrize(("layout", "name"), PAIRS)
def test_parts_and_an_overlapped_reduction_give_the_gradient_and_metrics_of_the_whole_batch(root, layout, name):
    ranks = [torch.load(path, weights_only=False)[name] for path in sorted((root / layout).glob("rank-*"))]
    given = LAYOUTS[layout][2][name]
    rounding = ROUNDING[given.trainer.precision]
    for whole, streamed in ranks:
        for ours, theirs in zip(streamed["gradients"], whole["gradients"], strict=True):
            assert theirs.norm() > 0 and (ours - theirs).norm() <= rounding * theirs.norm()
        for ours, theirs in zip(streamed["metrics"], whole["metrics"], strict=True):
            keys = [
                key for key in theirs if not key.endswith(("_s", "_gpu", "_gib", "mfu", "computed_flops", "layers"))
            ]
            close = {"rel": rounding, "abs": rounding / 10}
            assert {key: ours[key] for key in keys} == pytest.approx({key: theirs[key] for key in keys}, **close)
        if given.trainer.precision == "fp32":
            torch.testing.assert_close(streamed["weights"], whole["weights"], atol=2e-6, rtol=0)
        assert streamed["untouched"] == [True] * 2 * given.options["sums"]  # bit for bit, after the reference's passes
        assert not any(whole["early_buckets"])
    assert all(ranks[-1][1]["early_buckets"])
    assert sum(streamed["failures"] for _, streamed in ranks) == given.runs_out
