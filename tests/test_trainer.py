"""Megatron-Core in several layouts, against transformers with torch's AdamW and a loss that is written out here."""

import copy
import dataclasses
import functools
import os
import pickle
import random
import subprocess
import sys
from statistics import fmean
from types import SimpleNamespace

import pytest
import tiny
import torch
from jobs import ROOT

from slurm_rl.config.schema import Algorithm, Trainer
from slurm_rl.coordinator.episodes import Episode

pytestmark = pytest.mark.engines

LAYOUTS = {"one": (1, 1, 1), "dp2": (2, 1, 1), "tp2": (2, 2, 1), "pp2": (2, 1, 2)}  # ranks, tp, pp
TEMPERATURE = 0.5
ALGORITHM = Algorithm(kl_coef=0.1, clip_high=0.28, mismatch="plain")
GSPO = Algorithm(
    loss="gspo",
    reduction="sequence",
    kl_coef=0.1,
    clip_low=0.05,
    clip_high=0.05,
    mismatch="tis",
    mismatch_high=1.1,
    max_logprob_error=1.09,
)
# With so large an epsilon, Adam's step follows the gradient's size and not only its sign.
TRAINER = Trainer(
    precision="fp32",
    batch_size=6,
    micro_batch_tokens=40,
    lr=3e-3,
    warmup_steps=1,
    weight_decay=0.1,
    adam_eps=1e-2,
    max_grad_norm=5.0,
)


@functools.cache
def steps(tied):
    rng, llama = random.Random(0), tiny.model(tied)

    def sample():
        prompt, reply = (rng.choices(range(tiny.VOCAB), k=rng.randint(1, 20)) for _ in range(2))
        logprobs = [
            value + rng.gauss(0, 0.1) for value in tiny.reply_logprobs(llama, prompt, reply, TEMPERATURE).tolist()
        ]
        return Episode(prompt, reply, logprobs, 0, False, 0.0), rng.gauss(0, 1)

    return {step: [sample() for _ in range(12)] for step in (1, 2, 3)}


@functools.cache
def expected(tied, gspo=False):
    llama = tiny.model(tied)
    initial = copy.deepcopy(llama).requires_grad_(False)
    groups = [
        {"params": [p for p in llama.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(2, 0.1), (1, 0)]
    ]
    adam, metrics = torch.optim.AdamW(groups, eps=1e-2), []

    def token_losses(episode, advantage, before):
        """None for a sequence that is masked."""
        cur, old, ref = (
            tiny.reply_logprobs(model, episode.prompt, episode.reply, TEMPERATURE) for model in (llama, before, initial)
        )
        weight = (old - torch.tensor(episode.logprobs)).exp()
        k3 = (ref - cur).exp() - 1 - (ref - cur)
        kl = torch.where(k3 > 10, 10.0, k3 * (cur - cur.detach()).exp())
        if not gspo:
            ratio = (cur - old).exp()
            return weight * torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.28)) + 0.1 * kl
        if weight.log().abs().exp().mean() > 1.09:
            return None
        ratio = (cur - old).mean().exp()
        return weight.clamp(max=1.1) * torch.max(-advantage * ratio, -advantage * ratio.clamp(0.95, 1.05)) + 0.1 * kl

    for step, samples in list(steps(tied).items())[: 1 if gspo else 3]:
        before, losses, tokens, norms, trained = copy.deepcopy(llama).requires_grad_(False), [], [], [], 0
        for part in samples[:6], samples[6:]:
            kept = [values for sample in part if (values := token_losses(*sample, before)) is not None]
            loss = torch.stack([values.mean() for values in kept]).mean() if gspo else torch.cat(kept).mean()
            adam.zero_grad()
            loss.backward()
            norms.append(torch.nn.utils.clip_grad_norm_(llama.parameters(), 5.0).item())
            for group in adam.param_groups:
                group["lr"] = 3e-4 if step == 1 else 3e-3
            adam.step()
            losses.append(loss.item())
            tokens.append(sum(map(len, kept)))
            trained += len(kept)
        metrics.append({"loss": fmean(losses, tokens), "grad_norm": fmean(norms), "trained_sequences": trained})
    return metrics, dict(llama.named_parameters())


@pytest.fixture(scope="module")
def results(tmp_path_factory, models):
    """Runs all cases in a layout, once."""
    root = tmp_path_factory.mktemp("trainer")

    def case(kind, algorithm=ALGORITHM, load=None, save=None, own_steps=None, **changes):
        return SimpleNamespace(
            model=models[kind],
            trainer=TRAINER.model_copy(update=changes),
            algorithm=algorithm,
            load=load,
            save=save,
            temperature=TEMPERATURE,
            steps=own_steps or steps(kind == "tied"),
        )

    @functools.cache
    def of(layout):
        folder, (size, tp, pp) = root / layout, LAYOUTS[layout]
        folder.mkdir()
        later, (episode, _) = {step: steps(True)[step] for step in (2, 3)}, steps(True)[1][0]
        silent = dataclasses.replace(episode, reply=[], logprobs=[])
        cases = {
            "tied": case("tied", save=folder / "saved"),
            "gspo": case("tied", GSPO, own_steps={1: steps(True)[1]}),
            "untied": case("untied"),
            "continued": case("tied", load=folder / "saved", own_steps=later),
            "repacked": case("tied", micro_batch_tokens=1000, recompute_activations=True),
            "masked": case("tied", own_steps={1: [(silent, 1.0)] * 2}, weight_decay=0.0),
            "lonely": case("tied", own_steps={1: [(episode, 1.0)]}),
            "not finite": case("tied", own_steps={1: [(episode, float("nan"))]}),
        }
        if layout == "dp2":
            of("one")
            cases["grown"] = case("tied", load=root / "one" / "saved", own_steps=later)
        (folder / "cases").write_bytes(pickle.dumps(cases))
        ranks = [
            subprocess.Popen(
                [sys.executable, ROOT / "tests" / "trainer_rank.py", folder, *map(str, (rank, size, tp, pp))],
                env=os.environ | {"OMP_NUM_THREADS": "1", "NCCL_HOSTID": f"rank-{rank}"},
            )
            for rank in range(size)
        ]
        assert [rank.wait() for rank in ranks] == [0] * size
        first, last = (torch.load(folder / f"rank-{rank}") for rank in (0, size - 1))
        for name, result in last.items():
            result["weights"] = result.get("weights", {}) | first[name].get("weights", {})
        return last

    return of


def assert_matches_transformers(result, tied, first_step=1, gspo=False):
    metrics, weights = expected(tied, gspo)
    for ours, theirs in zip(result["metrics"], metrics[first_step - 1 :], strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(result["weights"], weights, atol=2e-6, rtol=0)  # names and shapes too: W4 and W5


@pytest.mark.parametrize("kind", ["tied", "untied"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_N1_W5_logprobs_equal_those_of_transformers(results, layout, kind):
    llama = tiny.model(kind == "tied").requires_grad_(False)
    theirs = [tiny.reply_logprobs(llama, one.prompt, one.reply, TEMPERATURE) for one, _ in steps(kind == "tied")[1]]
    torch.testing.assert_close(results(layout)[kind]["logprobs"], theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", ["tied", "untied", "repacked"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_N6_W4_three_steps_give_the_same_weights_in_any_layout_and_packing(results, layout, kind):
    result = results(layout)[kind]
    assert_matches_transformers(result, tied=kind != "untied")
    assert result["metrics"][-1]["clip_fraction"] > 0 and result["metrics"][-1]["kl"] > 0.01  # so both were tested


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masked_sequences_leave_the_counts_of_a_per_sequence_loss_in_any_layout(results, layout):
    result = results(layout)["gspo"]
    assert_matches_transformers(result, tied=True, gspo=True)
    assert 0 < result["metrics"][0]["trained_sequences"] < 12 and result["metrics"][0]["mismatch_fraction"] > 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_continues_bit_for_bit(results, layout):
    torch.testing.assert_close(
        results(layout)["continued"]["weights"], results(layout)["tied"]["weights"], atol=0, rtol=0
    )


def test_a_checkpoint_continues_with_more_ranks(results):
    assert_matches_transformers(results("dp2")["grown"], tied=True, first_step=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_N5_a_batch_or_a_rank_without_valid_tokens_is_harmless(results, layout):
    masked = results(layout)["masked"]
    assert [masked["metrics"][0][key] for key in ("loss", "grad_norm", "kl")] == [0, 0, 0]
    torch.testing.assert_close(masked["weights"], dict(tiny.model(True).named_parameters()), atol=0, rtol=0)
    torch.testing.assert_close(results(layout)["lonely"]["weights"], results("one")["lonely"]["weights"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gradient_that_is_not_finite_stops_the_run(results, layout):
    assert "the gradient's norm is nan" in results(layout)["not finite"]["error"]
