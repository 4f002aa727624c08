"""Megatron-Core in several layouts, against transformers with torch's AdamW and a loss that is written out here."""

import copy
import dataclasses
import errno
import functools
import itertools
import math
import os
import pickle
import random
import subprocess
import sys
import warnings
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import tiny
from jobs import SUPPORT
from slurm_rl.config.algorithm import Algorithm
from slurm_rl.config.schema import Trainer

pytestmark = pytest.mark.engines

LAYOUTS = {"one": (1, 1, 1), "dp2": (2, 1, 1), "tp2": (2, 2, 1), "pp2": (2, 1, 2)}  # ranks, tp, pp
# Each of these opens the checkpoint that the other layout wrote.
MOVES = [("dp2", "one"), ("tp2", "dp2"), ("pp2", "tp2"), ("one again", "pp2"), ("one again", "dp2")]
TEMPERATURE, MAX_REPLY = 0.5, 20  # as trainer_rank.py has it
REDUCTIONS = "token", "sequence", "constant"
SCALED = {"scale": 0.3}  # of the advantages, which the trainer learns only with the batch's last part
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
        return tiny.episode(prompt, reply, rng.gauss(0, 1), logprobs)

    return {step: [sample() for _ in range(12)] for step in (1, 2, 3, 4)}


def divided():
    """One update of six episodes, of which two have several samples."""
    episodes = steps(True)[1]
    ends = itertools.pairwise([0, 4, 5, 7, 8, 9, 10])
    return [dataclasses.replace(episodes[a], samples=[one.samples[0] for one in episodes[a:b]]) for a, b in ends]


@functools.cache
def expected(tied, gspo=False):
    llama = tiny.model(tied)
    initial = copy.deepcopy(llama).requires_grad_(False)
    groups = [
        {"params": [p for p in llama.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(2, 0.1), (1, 0)]
    ]
    adam, metrics = torch.optim.AdamW(groups, eps=1e-2), []

    def token_losses(sample, advantage, before):
        """None for a sequence that is masked."""
        cur, old, ref = (
            tiny.reply_logprobs(model, sample.prompt, sample.reply, TEMPERATURE) for model in (llama, before, initial)
        )
        weight = (old - torch.tensor(sample.logprobs)).exp()
        k3 = (ref - cur).exp() - 1 - (ref - cur)
        kl = torch.where(k3 > 10, 10.0, k3 * (cur - cur.detach()).exp())
        if not gspo:
            ratio = (cur - old).exp()
            return weight * torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.28)) + 0.1 * kl
        if weight.log().abs().exp().mean() > 1.09:
            return None
        ratio = (cur - old).mean().exp()
        return weight.clamp(max=1.1) * torch.max(-advantage * ratio, -advantage * ratio.clamp(0.95, 1.05)) + 0.1 * kl

    for step, samples in list(steps(tied).items())[: 1 if gspo else 4]:
        before, losses, tokens, norms, trained = copy.deepcopy(llama).requires_grad_(False), [], [], [], 0
        for part in samples[:6], samples[6:]:
            found = (token_losses(one.samples[0], one.advantage, before) for one in part)
            kept = [values for values in found if values is not None]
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
    weights = dict(llama.named_parameters())
    return metrics, weights, {name: adam.state[weight] for name, weight in weights.items()}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On tensors this small, more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def root(tmp_path_factory, models):
    """Where all cases have run in all layouts. Starting a rank takes longer than they do, so two ranks run them all."""
    root = tmp_path_factory.mktemp("trainer")

    def case(kind="tied", own_steps=None, algorithm=ALGORITHM, load=None, how="plainly", parts=None, **changes):
        return SimpleNamespace(
            model=models[kind],
            trainer=TRAINER.model_copy(update=changes),
            algorithm=algorithm,
            load=load,
            how="in_parts" if parts else how,
            parts=parts,
            temperature=TEMPERATURE,
            steps=own_steps or steps(kind == "tied"),
        )

    later, episode = {step: steps(True)[step] for step in (3, 4)}, dataclasses.replace(steps(True)[1][0], advantage=1.0)
    silent = tiny.episode(episode.samples[0].prompt, [], 1.0)
    spoilt = [dataclasses.replace(episode, advantage=math.nan), *later[3][:5]]
    plan = {"one": None, "dp2": None, "tp2": None, "pp2": None, "one again": (LAYOUTS["one"], {})}
    for layout, sizes in LAYOUTS.items():
        saved = f"{layout}/tied/2"
        cases = {
            "tied": case(how="saving_in_the_background"),
            "gspo": case("tied", {1: steps(True)[1]}, GSPO),
            "untied": case("untied"),
            **{one: case("tied", {1: divided()}, Algorithm(kl_coef=0.0, reduction=one)) for one in REDUCTIONS},
            **{
                f"{one} in parts": case("tied", {1: divided()}, Algorithm(kl_coef=0.0, reduction=one), parts=SCALED)
                for one in REDUCTIONS
            },
            "summed early": case(parts={"sums": True}),
            "gspo in parts": case("tied", {1: steps(True)[1]}, GSPO, parts={"sums": True}),
            "continued": case("tied", later, load=saved),
            "repacked": case(micro_batch_tokens=1000, recompute_activations=True),
            "masked": case("tied", {1: [silent] * 2}, weight_decay=0.0),
            "lonely": case("tied", {1: [episode]}),
            "not finite": case("tied", {3: spoilt}, load=saved),
            "recovered": case("tied", later | {3: spoilt + later[3]}, load=saved),
        }
        plan[layout] = sizes, cases
    for layout, source in MOVES:
        plan[layout][1][f"from {source}"] = case("tied", later, load=f"{source}/tied/2")
    plan["pp2"][1]["scored early"] = case(parts=SCALED | {"sums": False})
    plan["one"][1]["damaged"] = case(how="from_damaged_checkpoints")
    plan["one"][1]["parts"] = case(how="without_a_model")
    plan["one"][1]["parts"].examples = [([2.0, 1, 0, -1], 1, 1.0), ([2.0, 1, 0, -1], 1, 0.5), ([2.0, 0], 0, 0.5)]
    plan["dp2"][1]["bf16"] = case(how="saving_in_the_background", precision="bf16")
    plan["dp2"][1]["bf16 continued"] = case("tied", later, load="dp2/bf16/2", precision="bf16")
    plan["tp2"][1]["untied moved"] = case("untied", {1: [episode]}, load="dp2/untied/end")
    (root / "cases").write_bytes(pickle.dumps(plan))
    ranks = [
        subprocess.Popen(
            [sys.executable, SUPPORT / "trainer_rank.py", root, str(rank)],
            env=os.environ | {"OMP_NUM_THREADS": "1", "NCCL_HOSTID": f"rank-{rank}"},
        )
        for rank in (0, 1)
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return root


@pytest.fixture(scope="module")
def results(root):
    @functools.cache
    def of(layout, rank=-1):
        """What that rank found in each case, with the weights of all stages."""
        ranks = [torch.load(path, weights_only=False) for path in sorted((root / layout).glob("rank-*"))]
        for name, result in ranks[rank].items():
            result["weights"] = ranks[-1][name]["weights"] | ranks[0][name]["weights"]
        return ranks[rank]

    return of


def stored(folder):
    """A checkpoint's whole tensors and Adam's step count, read without Megatron."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    content = {key: torch.empty(one.size) if hasattr(one, "size") else None for key, one in entries.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(content, checkpoint_id=folder, no_dist=True)
    steps = content.pop("common_state/shard_0_1")[0]["adam_steps"]
    return content | {"adam_steps": torch.tensor(steps)}


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def assert_matches_transformers(result, tied, first_step=1, gspo=False):
    metrics, weights, _ = expected(tied, gspo)
    for ours, theirs in zip(result["metrics"], metrics[first_step - 1 :], strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(result["weights"], weights, atol=2e-6, rtol=0)  # names and shapes too: W4 and W5


@pytest.mark.parametrize("kind", ["tied", "untied"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logprobs_equal_those_of_transformers(results, layout, kind):
    llama = tiny.model(kind == "tied").requires_grad_(False)
    samples = [episode.samples[0] for episode in steps(kind == "tied")[1]]
    theirs = [tiny.reply_logprobs(llama, one.prompt, one.reply, TEMPERATURE) for one in samples]
    torch.testing.assert_close(results(layout)[kind]["logprobs"], theirs, atol=2e-5, rtol=0)


def test_logits_are_divided_by_the_temperature(results):
    assert results("one")["parts"]["examples"] == pytest.approx([-1.440190, -2.145078, -0.018150], abs=1e-6)


def test_ten_gigabytes_of_logits_are_never_held_in_either_direction(results):
    """Counts bytes at the real size. That chunks change no value is shown by all other tests, which use many."""
    sizes = results("one")["parts"]["bytes"]
    assert 2**28 < sizes["forward"] <= 2**29 and 2**28 < sizes["backward"] <= 2**29
    assert 2**29 < sizes["kept"] <= 2**30  # two chunks, which are then not computed again


def test_only_known_cards_have_a_peak(results):
    assert results("one")["parts"]["peaks"] == [989.5e12, 989.5e12, 2450e12, 2450e12, None, None, None]


def test_the_boxes_of_any_flat_range_hold_just_its_elements_in_order(results):
    whole = torch.arange(24).view(2, 3, 4)
    for (start, stop), boxes in results("one")["parts"]["boxes"].items():
        held = []
        for first, offsets, shape in boxes:
            box = whole[tuple(slice(at, at + size) for at, size in zip(offsets, shape, strict=True))]
            assert box.shape == shape and box[0, 0, 0] == first
            held += box.flatten().tolist()
        assert held == list(range(max(start, 0), min(stop, 24))) and len(boxes) <= 5


@pytest.mark.parametrize("kind", ["tied", "untied", "repacked"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_four_steps_give_the_same_weights_in_any_layout_and_packing(results, layout, kind):
    result = results(layout)[kind]
    assert_matches_transformers(result, tied=kind != "untied")
    assert result["metrics"][-1]["clip_fraction"] > 0 and result["metrics"][-1]["kl"] > 0.01  # so both were tested


@pytest.mark.parametrize(("layout", "kind"), [*((one, "summed early") for one in LAYOUTS), ("pp2", "scored early")])
def test_batches_that_come_in_parts_give_the_weights_and_metrics_of_whole_ones(results, layout, kind):
    result = results(layout)[kind]
    assert_matches_transformers(result, tied=True)
    for ours, whole in zip(result["metrics"], results(layout)["tied"]["metrics"], strict=True):
        keys = "kl", "clip_fraction", "token_mult_prob_error", "approx_entropy", "train_flops"
        assert [ours[key] for key in keys] == pytest.approx([whole[key] for key in keys], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("how", ["", " in parts"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_episode_of_several_samples_counts_as_one_sequence(results, layout, reduction, how):
    llama, terms = tiny.model(True), []
    for episode in divided():
        cur = torch.cat([tiny.reply_logprobs(llama, one.prompt, one.reply, TEMPERATURE) for one in episode.samples])
        terms.append(-episode.advantage * (cur - cur.detach()).exp())
    losses = torch.cat(terms).mean(), sum(map(torch.mean, terms)) / 6, torch.cat(terms).sum() / 6 / MAX_REPLY
    (loss := losses[REDUCTIONS.index(reduction)]).backward()
    norm = torch.nn.utils.get_total_norm([one.grad for one in llama.parameters()])
    (row,) = results(layout)[reduction + how]["metrics"]
    assert [row["loss"], row["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)
    assert row["trained_sequences"] == 6


@pytest.mark.parametrize("kind", ["gspo", "gspo in parts"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_masked_sequences_leave_the_counts_of_a_per_sequence_loss_in_any_layout(results, layout, kind):
    result = results(layout)[kind]
    assert_matches_transformers(result, tied=True, gspo=True)
    assert 0 < result["metrics"][0]["trained_sequences"] < 12 and result["metrics"][0]["mismatch_fraction"] > 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_holds_the_weights_and_moments_of_torchs_adam(root, layout):
    content, (_, weights, moments) = stored(root / layout / "tied" / "end"), expected(True)
    assert content["adam_steps"] == 8
    for kind in "", "exp_avg", "exp_avg_sq":
        theirs = {name: moments[name][kind] for name in weights} if kind else weights
        gate_and_up = [[theirs[f"model.layers.{n}.mlp.{part}_proj.weight"] for part in ("gate", "up")] for n in (0, 1)]
        for key, whole in {
            "embedding.word_embeddings.weight": torch.cat([theirs["model.embed_tokens.weight"], torch.zeros(28, 128)]),
            "decoder.layers.mlp.linear_fc1.weight": torch.stack([torch.cat(parts) for parts in gate_and_up]),
            "decoder.final_layernorm.weight": theirs["model.norm.weight"],
        }.items():
            ours = content[f"optimizer.state.{kind}.{key}" if kind else key]
            torch.testing.assert_close(ours, whole, atol=1e-4 * whole.abs().max().item(), rtol=0)


@pytest.mark.parametrize(
    ("layout", "continued", "unbroken"),
    [
        *((layout, "continued", "tied") for layout in LAYOUTS),
        ("dp2", "bf16 continued", "bf16"),
    ],
)
def test_two_steps_and_two_more_equal_four_bit_for_bit(root, layout, continued, unbroken):
    assert_identical(stored(root / layout / continued / "end"), stored(root / layout / unbroken / "end"))


@pytest.mark.parametrize(("layout", "source"), MOVES)
def test_a_checkpoint_continues_under_another_layout(root, results, layout, source):
    assert_identical(stored(root / layout / f"from {source}" / "start"), stored(root / source / "tied" / "2"))
    assert_matches_transformers(results(layout)[f"from {source}"], tied=True, first_step=3)


def test_an_untied_head_opens_under_another_layout(root):
    assert_identical(stored(root / "tp2" / "untied moved" / "start"), stored(root / "dp2" / "untied" / "end"))


def test_a_checkpoint_without_optimiser_state_or_otherwise_unfit_is_refused(results):
    errors = results("one")["damaged"]
    assert "weights only: this checkpoint lacks optimizer.state.exp_avg." in errors["weights only"]
    assert "newer: it has format 99" in errors["newer"]
    assert "cut short: this checkpoint cannot be read" in errors["cut short"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_background_save_reports_once_and_by_itself_when_all_files_are_there(root, results, layout):
    first, size = results(layout, 0)["tied"], LAYOUTS[layout][0]
    files = [".metadata", *(f"__{rank}_0.distcp" for rank in range(size)), "metadata.json"]
    assert (first["early"], first["report"], first["started"]) == (0, (None, files), 0)
    assert size == 1 or results(layout)["tied"]["later"] == []
    assert stored(root / layout / "tied" / "2")["adam_steps"] == 4  # it was written after two more


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_ranks_full_disk_fails_the_save_by_name_and_the_next_save_works(root, results, layout):
    (full, next_one), folder = results(layout, 0)["tied"]["later"], root / layout / "tied" / "full"
    assert (full.errno, full.filename) == (errno.ENOSPC, str(folder / f"__{LAYOUTS[layout][0] - 1}_0.distcp"))
    assert not list(folder.glob("*metadata*")) and next_one is None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_and_flops_count_each_sequence_once_and_no_filler(results, layout):
    matrices = sum(one.numel() for one in tiny.model(True).parameters() if one.ndim == 2)
    for kind, samples in ("tied", steps(True)[1]), ("lonely", steps(True)[1][:1]):
        row, lengths = (
            results(layout)[kind]["metrics"][0],
            [len(one.samples[0].prompt + one.samples[0].reply) for one in samples],
        )
        assert row["train_flops"] == sum(6 * matrices * length + 3 * 2 * 4 * 128 * length**2 for length in lengths)
        assert row["train_tokens_per_s_per_gpu"] * row["train_s"] * LAYOUTS[layout][0] == pytest.approx(sum(lengths))
        assert ("peak_memory_gib" in row) == torch.cuda.is_available() and "mfu" not in row  # FP32 has another peak
    without_logits = 6 * tiny.model(True).lm_head.weight.numel() * len(samples[0].samples[0].prompt)
    assert row["computed_flops"] == row["train_flops"] - without_logits  # of the lonely sequence


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_or_a_rank_without_valid_tokens_is_harmless(results, layout):
    masked = results(layout)["masked"]
    assert [masked["metrics"][0][key] for key in ("loss", "grad_norm", "kl")] == [0, 0, 0]
    torch.testing.assert_close(masked["weights"], dict(tiny.model(True).named_parameters()), atol=0, rtol=0)
    torch.testing.assert_close(results(layout)["lonely"]["weights"], results("one")["lonely"]["weights"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gradient_that_is_not_finite_skips_its_update_on_every_rank(root, results, layout):
    assert_identical(stored(root / layout / "not finite" / "end"), stored(root / layout / "tied" / "2"))
    for rank in 0, -1:
        (row,) = results(layout, rank)["not finite"]["metrics"]
        assert row["skipped_updates"] == 1 and row["token_mult_prob_error"] > 1
        assert all(map(math.isfinite, row.values()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_updates_after_a_skipped_one_are_those_of_a_run_without_it(results, layout):
    result = results(layout)["recovered"]
    assert [row["skipped_updates"] for row in result["metrics"]] == [1, 0]
    torch.testing.assert_close(result["weights"], expected(True)[1], atol=2e-6, rtol=0)
    for key in "loss", "grad_norm":
        assert result["metrics"][0][key] == pytest.approx(expected(True)[0][2][key], rel=1e-4, abs=1e-5)
