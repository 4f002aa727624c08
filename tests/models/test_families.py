"""Every family on real trainer ranks in every kind of layout, against transformers."""

import base64
import dataclasses
import functools
import io
import os
import pickle
import random
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import families
import tiny
from families import assert_close, gradients
from jobs import ROOT, SUPPORT, with_fault
from rig import PROMPT, serving
from slurm_rl.config.algorithm import Algorithm
from slurm_rl.config.schema import Lora, Router, Trainer, TrainerParallel
from slurm_rl.coordinator.packing import balance, for_router, pack_batch
from slurm_rl.errors import RunError
from slurm_rl.models import load_spec
from slurm_rl.models.folder import check_tensors
from slurm_rl.models.keys import Keys
from slurm_rl.models.lora import adapters
from slurm_rl.types import Sampling
from slurm_rl.weights import export
from slurm_rl.weights.checkpoint_reader import CheckpointReader

pytestmark = pytest.mark.engines

ALL, SPARSE = list(families.SETTINGS), families.SPARSE
LAYOUTS = {  # ranks, sizes, families
    "one": (1, {}, ALL),
    "tp": (2, dict(tp=2), ALL),
    "cp": (2, dict(cp=2), ALL),
    "ep": (2, dict(ep=2), SPARSE),
    "uneven": (2, dict(pp=2, first_stage_layers=1), ALL),
    "vpp": (2, dict(pp=2, vpp=2), ALL),
    "pp4": (4, dict(pp=4), ["qwen2", "deepseek_v3", "qwen3_5_moe"]),  # two stages have neither embedding nor loss
    "tp4": (4, dict(tp=4, ep=2), ["qwen3_5_moe"]),  # more ranks than key-value heads
    "all": (8, dict(tp=2, cp=2, ep=2, pp=2), SPARSE),
    "all dense": (8, dict(tp=2, cp=2, pp=2), [family for family in ALL if family not in SPARSE]),
}
FURTHER = dict.fromkeys(["one", "tp", "cp", "uneven", "vpp"], families.FURTHER)
FURTHER |= dict.fromkeys(["ep", "all"], families.FURTHER_SPARSE)
FURTHER["all dense"] = [family for family in families.FURTHER if family not in families.FURTHER_SPARSE]
FURTHER |= {"pp4": ["nemotron_h_moe", "gemma4"], "tp4": ["gpt_oss", "gemma4_text", "nemotron_h_moe"]}
FURTHER["tp4 dense"], LAYOUTS["tp4 dense"] = ["olmo3", "gemma4"], (4, dict(tp=4), [])
ADAPTED = [("one", "qwen2"), ("one", "deepseek_v3"), ("one", "qwen3_5_moe")]
ADAPTED += [("all dense", "qwen2"), ("all", "deepseek_v3"), ("all", "qwen3_5_moe")]
CHOSEN = os.environ.get("LAYOUTS", ",".join(LAYOUTS)).split(",")  # fewer, where ranks start slowly
PAIRS = [(layout, family) for layout in CHOSEN for family in LAYOUTS[layout][2]]
USUAL = dict.fromkeys(families.FURTHER, "tp") | dict.fromkeys(families.FURTHER_SPARSE, "ep")  # the others are long
USUAL |= dict.fromkeys(["smollm3", "gpt_oss", "nemotron_h"], "cp")
FURTHER_PAIRS = [
    pytest.param(layout, family, marks=[] if layout == USUAL[family] else pytest.mark.long)
    for layout in CHOSEN
    for family in FURTHER[layout]
]
FURTHER_ADAPTED = [("all", "gpt_oss"), ("all", "nemotron_h_moe"), ("all", "gemma4_text"), ("all dense", "gemma4")]
# With so large an epsilon, Adam's step follows the gradient's size and not only its sign.
TRAINER = Trainer(precision="fp32", micro_batch_tokens=80, lr=0.01, adam_eps=0.01, max_grad_norm=1e6)
LORA = Lora(rank=4, alpha=6.0)
CHANGES = {"wide": families.WIDE, "every expert": dict(num_experts_per_tok=4)}  # rounding then changes no choice

rng = random.Random(0)
EPISODES = []
for lengths in (30, 45), (3, 9), (1, 1), (12, 20), (7, 30), (18, 3):  # the first is longer than a DeltaNet's chunk
    prompt, reply = (rng.choices(range(tiny.VOCAB), k=length) for length in lengths)
    EPISODES.append(tiny.episode(prompt, reply, rng.gauss(0, 1)))
# A group, whose prompt is computed once: replies that are alike in part or in full, and two without an advantage.
group = EPISODES[-1].samples[0]
for reply, advantage in ([*group.reply[:2], 5, 6], 0.7), (group.reply, -0.4), ([9] * 11, 0.0), ([7, 8, 9], 0.0):
    EPISODES.append(tiny.episode(group.prompt, reply, advantage))
SAMPLES = [episode.samples[0] for episode in EPISODES]
ROUTES = [
    np.array([[rng.sample(range(4), 2) for _ in range(4)] for _ in one.prompt + one.reply[1:]]) for one in SAMPLES
]
ROUTES[6][:10] = ROUTES[5][:10]  # a replay can share only what was routed alike
PACKED = balance([len(one.prompt + one.reply) for one in SAMPLES], 1, 10_000)[0][0]


def routed(episode, routes):
    np.save(file := io.BytesIO(), routes.astype(np.uint8))
    sample = dataclasses.replace(episode.samples[0], experts=base64.b64encode(file.getvalue()).decode())
    return dataclasses.replace(episode, samples=[sample])


def logprobs(model, before_each=lambda index: None):
    """One sequence at a time, so that none can see another."""
    found = [before_each(at) or tiny.reply_logprobs(model, one.prompt, one.reply) for at, one in enumerate(SAMPLES)]
    return found, [torch.cat([found[index] for index in PACKED]).detach()]


@functools.cache
def expected(family, variant=""):
    """After one update."""
    model, now = families.model(family, **CHANGES.get(variant, {})), []

    def force(gate, inputs, outputs, layer):
        chosen = torch.cat([torch.tensor(ROUTES[now[-1]][:, layer]), outputs[2][-1:]])
        return outputs[0], outputs[0].gather(1, chosen).softmax(-1), chosen

    for number, layer in enumerate(model.model.layers if variant == "replay" else []):
        layer.mlp.gate.register_forward_hook(functools.partial(force, layer=number))
    for name, parameter in model.named_parameters():
        routes = re.search(r"(mlp|mixer)\.gate\.weight|\.router\.", name)
        parameter.requires_grad_(not families.is_tower(name) and (variant in ("replay", "routers") or not routes))
    found, before = logprobs(model, now.append)
    terms = [-one.advantage * (cur - cur.detach()).exp() for cur, one in zip(found, EPISODES, strict=True)]
    (loss := torch.cat(terms).mean()).backward()
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    norm = torch.nn.utils.get_total_norm([one.grad for one in trained.values()])
    gradients = families.as_sent(family, {name: one.grad for name, one in trained.items()})
    torch.optim.AdamW(trained.values(), lr=0.01, eps=0.01, weight_decay=0).step()
    metrics = {"loss": loss.item(), "grad_norm": norm.item()}
    return SimpleNamespace(model=model, before=before, gradients=gradients, metrics=metrics)


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("families")
    for family in ALL:
        families.save(root / family, family)
    families.save(root / "granite", "granite")
    (root / "family.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S)[1])
    families.save(root / "wide", "llama", **families.WIDE)
    torch.save(families.store_in_fp8(families.save(root / "fp8", "deepseek_v3")), root / "meant")

    def case(family, steps=1, load=None, rests=False, samples=EPISODES, kl_coef=0.0, own=None, **changes):
        settings = dict(trainer=TRAINER.model_copy(update=changes), algorithm=Algorithm(kl_coef=kl_coef), family=own)
        return SimpleNamespace(model=root / family, steps=steps, load=load, rests=rests, samples=samples, **settings)

    plan = {
        layout: {family: case(family, recompute_activations="all" in layout) for family in own}
        for layout, (_, _, own) in LAYOUTS.items()
    }
    for layout, family in ADAPTED:
        plan[layout][f"lora {family}"] = case(family, 2, lora=LORA, kl_coef=0.1, recompute_activations=layout != "one")
    replayed = [routed(one, routes) for one, routes in zip(EPISODES, ROUTES, strict=True)]
    router = Router(replay=True, frozen=False, precision="fp64")
    for layout in "one", "all":
        plan[layout]["replay"] = case("qwen3_moe", samples=replayed, router=router, recompute_activations=True)
    for family in "llama", "qwen3_5", "gemma3_text":
        plan["one"][f"bf16 {family}"] = case(family, precision="bf16")
    plan["one"]["bf16 qwen3_moe"] = case("qwen3_moe", samples=replayed, router=router, precision="bf16")
    plan["one"]["bf16 wide"], plan["one"]["fp8 wide"] = (case("wide", precision=one) for one in ("bf16", "fp8"))
    plan["one"]["fp8 penalised"] = case("wide", 2, precision="fp8", kl_coef=0.1)
    plan["tp"]["fp8 wide"] = case("wide", precision="fp8", recompute_activations=True)
    for layout, cases in plan.items():
        cases["joined"] = case("qwen3_moe", 0, samples=replayed, router=router)
        if layout in ("all dense", "tp4"):
            cases["joined"] = case(LAYOUTS[layout][2][0], 0)
    del plan["pp4"]["joined"], plan["tp4 dense"]["joined"]  # a stage of one layer joins no packs
    plan["one"]["first lora"] = case("qwen3_moe", lora=LORA)
    for precision in "fp32", "bf16":
        plan["ep"][precision] = case("qwen3_moe", 2, precision=precision, kl_coef=0.1)
        plan["ep"][f"{precision} resting"] = case("qwen3_moe", 2, precision=precision, kl_coef=0.1, rests=True)
        plan["ep"][f"{precision} offloaded"] = case(
            "qwen3_moe", 2, precision=precision, kl_coef=0.1, offload_optimizer=True
        )
    for layout in "ep", "all":  # steps this small would not move a weight that is held in BF16
        plan[layout]["mixed"] = case("qwen3_5_moe", 2, precision="bf16", lr=1e-5, adam_eps=1e-12, kl_coef=0.1)
    plan["ep"]["mixed resting"] = SimpleNamespace(**vars(plan["ep"]["mixed"]) | {"rests": True})
    plan["tp"]["fp32 to mixed"] = case("qwen3_5_moe", 0, load="one/qwen3_5_moe", precision="bf16")
    plan["tp"]["granite"] = case("granite", own=str(root / "family.py"))
    plan["ep"]["megatron's dispatcher"] = case("qwen3_moe", megatron={"moe_token_dispatcher_type": "alltoall"})
    plan["vpp"]["one pack"] = case("llama", micro_batch_tokens=1000)
    plan["one"]["twice"] = case("deepseek_v3", 2)
    plan["all"]["moved"] = case("deepseek_v3", load="ep/deepseek_v3", offload_optimizer=True)
    plan["tp"]["fp8"] = case("fp8", 0)
    plan["tp"]["bf16"] = case("deepseek_v3", precision="bf16")

    # Of the further families, only what the selected tests need is run.
    tests = [one for one in request.session.items if one.module is request.module]
    asked = [getattr(getattr(one, "callspec", None), "params", {}) for one in tests]
    further = [
        (test.originalname, one)
        for test, one in zip(tests, asked, strict=True)
        if one.get("family") in families.FURTHER
    ]
    plan = {layout: {} for layout in plan} if len(further) == len(tests) else plan
    for test, one in further:
        family, layout = one["family"], one.get("layout", "one")
        if not (root / family).exists():
            families.save(root / family, family)
        if "lora" in test:
            for where in "one", layout:
                plan[where][f"lora {family}"] = case(
                    family, 2, lora=LORA, kl_coef=0.1, recompute_activations=where != "one"
                )
        elif "bf16" in test:
            families.save(root / f"bf16 {family}", family, **CHANGES.get(one["variant"], {}))
            plan["one"][f"bf16 {family}"] = case(f"bf16 {family}", precision="bf16")
        elif "routers" in test:
            plan[layout][f"routers {family}"] = case(family, router=Router(frozen=False))
        elif "mxfp4" in test:
            torch.save(families.store_in_mxfp4(families.save(root / "mxfp4", family)), root / "meant by mxfp4")
            plan[layout]["mxfp4"] = case("mxfp4", 0)
        else:
            plan[layout][family] = case(family, recompute_activations="all" in layout)
    plan = {name: (LAYOUTS[name][0], TrainerParallel(**LAYOUTS[name][1]), plan[name]) for name in CHOSEN if plan[name]}
    (root / "cases").write_bytes(pickle.dumps(plan))
    command = [sys.executable, SUPPORT / "family_ranks.py", root]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return root


@pytest.fixture(scope="module")
def results(root):
    @functools.cache
    def stages(layout):
        if layout not in CHOSEN:
            pytest.skip("left out by LAYOUTS")
        return [torch.load(path, weights_only=False) for path in sorted((root / layout).glob("stage-*"))]

    def of(layout, case):
        parts = [stage[case] for stage in stages(layout)]
        assert parts[0]["error"] is None
        weights = {name: one for part in parts for name, one in part["weights"].items()}
        return SimpleNamespace(**parts[-1] | {"weights": weights})

    return of


def assert_matches(root, layout, case, result, family, variant="", trainer=TRAINER, own=None):
    theirs, spec = expected(family, variant), load_spec(root / family, own)
    torch.testing.assert_close(result.before, theirs.before, atol=1e-4, rtol=0)
    assert {key: result.metrics[0][key] for key in theirs.metrics} == pytest.approx(theirs.metrics, rel=1e-4)
    trained = [weight for weight in spec.weights if trainer.trains(weight.name)]
    assert_close(gradients(root / layout / case, spec, trained), theirs.gradients)
    weights = families.as_sent(family, theirs.model.state_dict())
    weights = {name: one for name, one in weights.items() if (name, spec.tied) != ("lm_head.weight", True)}
    torch.testing.assert_close(result.weights, weights, atol=2e-6, rtol=0)


def exported(root, layout, case, family, out, trainer=TRAINER, source=None):
    source = root / (source or family)
    export.export(source, load_spec(source), trainer, root / layout / case, out, torch.float32)
    check_tensors(out, load_spec(out))
    model, report = families.loaded(family, out)
    return model, {kind: names for kind, names in report.items() if names}


@pytest.mark.parametrize(("layout", "family"), PAIRS + FURTHER_PAIRS)
def test_logprobs_gradients_and_the_weights_that_are_sent_equal_those_of_transformers(root, results, layout, family):
    """A pack with context parallelism against lone sequences: for DeepSeek, this is the second hazard of YaRN."""
    assert_matches(root, layout, family, results(layout, family), family)


def test_the_manuals_own_family_equals_transformers(root, results):
    assert_matches(root, "tp", "granite", results("tp", "granite"), "granite", own=str(root / "family.py"))


def test_an_option_for_experts_brings_megatrons_own_dispatcher_with_the_same_gradient(root, results):
    assert_matches(root, "ep", "megatron's dispatcher", results("ep", "megatron's dispatcher"), "qwen3_moe")


def test_an_interleaved_pipeline_trains_on_fewer_packs_than_it_has_stages(root, results):
    assert_matches(root, "vpp", "one pack", results("vpp", "one pack"), "llama")


@pytest.mark.parametrize(
    ("layout", "family"),
    [pair for pair in PAIRS if "all" in pair[0] or pair[0] == "ep"]
    + [pair for pair in FURTHER_PAIRS if not pair.marks],
)
def test_transformers_loads_the_export_whole(root, results, tmp_path, monkeypatch, layout, family):
    monkeypatch.setattr(export, "FILE_BYTES", 2**20)
    model, complaints = exported(root, layout, family, family, tmp_path / "out")
    assert not complaints and len(list(tmp_path.glob("out/*.safetensors"))) > 1 and len(list(tmp_path.iterdir())) == 1
    torch.testing.assert_close(model.state_dict(), expected(family).model.state_dict(), atol=2e-6, rtol=0)
    torch.testing.assert_close(logprobs(model)[1], results(layout, family).after, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["one", "all"])
def test_router_replay_uses_the_generators_experts_also_when_recomputing(root, results, layout):
    trainer = TRAINER.model_copy(update={"router": Router(frozen=False)})
    assert_matches(root, layout, "replay", results(layout, "replay"), "qwen3_moe", "replay", trainer)
    assert (expected("qwen3_moe", "replay").before[0] - expected("qwen3_moe").before[0]).abs().max() > 0.01


@pytest.mark.long
@pytest.mark.parametrize(("layout", "family"), [("all", "gpt_oss"), ("all", "gemma4_text")])
def test_routers_with_a_bias_or_scales_can_be_trained(root, results, layout, family):
    case, trainer = f"routers {family}", TRAINER.model_copy(update={"router": Router(frozen=False)})
    assert_matches(root, layout, case, results(layout, case), family, "routers", trainer)


@pytest.mark.parametrize(("layout", "family"), [("cp", "gpt_oss")])
def test_experts_in_mxfp4_load_directly_and_are_exported_without_scales(root, results, tmp_path, layout, family):
    meant = torch.load(root / "meant by mxfp4")
    check_tensors(root / "mxfp4", load_spec(root / "mxfp4"))
    assert_close(results(layout, "mxfp4").weights, families.as_sent(family, meant), 0)
    assert not exported(root, layout, "mxfp4", family, tmp_path / "out", source="mxfp4")[1]
    assert_close(families.tensors(tmp_path / "out"), meant, 0)


@pytest.mark.parametrize(
    ("family", "variant"),
    [("llama", ""), ("qwen3_5", ""), ("gemma3_text", ""), ("qwen3_moe", "replay")]
    + [
        pytest.param(family, "every expert" * (family == "gpt_oss"), marks=pytest.mark.long)
        for family in ("smollm3", "olmo3", "gpt_oss", "nemotron_h", "gemma4")
    ],
)
def test_gradients_in_bf16_are_those_of_transformers_but_for_rounding(root, results, family, variant):
    """On a GPU, attention and the sums of gradients have other kernels in BF16 than in FP32."""
    results("one", f"bf16 {family}")
    spec, theirs = load_spec(root / family), expected(family, variant).gradients
    ours = gradients(root / "one" / f"bf16 {family}", spec, [one for one in spec.weights if TRAINER.trains(one.name)])
    errors = {name: ((one - theirs[name]).norm() / theirs[name].norm()).item() for name, one in ours.items()}
    print(f"{family}: median {np.median(list(errors.values())):.4f}, at most {max(errors.values()):.4f}")
    assert np.median(list(errors.values())) < 0.05 and max(errors.values()) < 0.2


@pytest.mark.parametrize("layout", ["one", "tp"])
def test_gradients_in_fp8_are_those_of_transformers_but_for_coarser_rounding(root, results, layout):
    """An E4M3 number is off by 3% on average, so a product by 4%, and a gradient passes through many."""
    results("one", "bf16 wide"), results(layout, "fp8 wide")
    spec, theirs = load_spec(root / "wide"), expected("llama", "wide").gradients
    fine, coarse = (gradients(root / one, spec, spec.weights) for one in ("one/bf16 wide", f"{layout}/fp8 wide"))
    fine, errors = (
        [((ours[name] - one).norm() / one.norm()).item() for name, one in theirs.items()] for ours in (fine, coarse)
    )
    print(f"{layout}: median {np.median(errors):.4f}, at most {max(errors):.4f}; in BF16 {np.median(fine):.4f}")
    assert 2 * np.median(fine) < np.median(errors) < 0.2 and max(errors) < 0.3
    for name, one in theirs.items():  # rounding has no direction: a part that was lost or counted twice would show
        assert (coarse[name] * one).sum() / one.square().sum() == pytest.approx(1, abs=0.06), name


def test_weights_that_are_rounded_once_for_a_pass_are_those_of_that_pass(results):
    """At first the reference, which is rounded once, has the weights that the update rounds for each pack."""
    first, second = (result := results("one", "fp8 penalised")).metrics
    assert first["kl"] < 1e-4 and second["kl"] > 0.01 and (result.after[0] - result.before[0]).abs().mean() > 0.1
    torch.testing.assert_close(result.reference, [result.before] * 2, atol=0, rtol=0)  # they share a buffer with it


@pytest.mark.parametrize("layout", [layout for layout in CHOSEN if layout not in ("pp4", "tp4 dense")])
def test_packs_that_are_joined_for_a_pass_get_the_logprobs_that_they_get_alone(results, layout):
    result = results(layout, "joined")
    torch.testing.assert_close(result.together, result.alone, atol=1e-4, rtol=0)
    assert result.passes < len(result.alone)


@pytest.mark.parametrize("layout", ["one", "all dense"])
def test_shared_prompts_and_samples_without_an_advantage_save_work_and_still_count(results, layout):
    (row,) = results(layout, "llama").metrics
    gaps = torch.cat(logprobs(families.model("llama"))[0]).detach() + 4.6
    assert row["token_mult_prob_error"] == pytest.approx(gaps.abs().exp().mean().item(), rel=1e-4)
    assert row["trained_sequences"] == len(SAMPLES) and 0.6 < row["computed_flops"] / row["train_flops"] < 0.8


def test_experts_are_replayed_only_when_asked_for_and_never_from_an_empty_report():
    reported, empty = ([routed(EPISODES[0], routes)] for routes in (ROUTES[0], 0 * ROUTES[0]))
    assert for_router(reported, replay=True) == reported and for_router(reported, replay=False) == EPISODES[:1]
    for samples in empty, EPISODES:
        with pytest.raises(RunError, match="came without its experts"):
            pack_batch(for_router(reported + samples, replay=True), 100, 1, 10_000)


def test_the_flops_of_lora_leave_out_the_weights_gradients(results):
    """Those are a third of the products in a pack with a backward pass. Attention and the other packs cost the same."""
    (lora,), (full,) = (results("one", case).metrics for case in ("first lora", "qwen3_moe"))
    assert lora["train_flops"] == full["train_flops"] and 2 / 3 < lora["computed_flops"] / full["computed_flops"] < 0.75


def test_an_adapters_gradient_is_the_whole_matrixs_through_the_other_half(root, results):
    results("one", "first lora")
    spec, checkpoint, whole = (
        load_spec(root / "qwen3_moe"),
        root / "one" / "first lora",
        expected("qwen3_moe").gradients,
    )
    for weight in (weight for weight in spec.weights if weight.linear):
        a, b = adapters(weight, LORA.rank)
        matrix = CheckpointReader(checkpoint).read(Keys(spec).of(a))
        assert_close(gradients(checkpoint, spec, [b]), {name: 1.5 * whole[name] @ matrix.T for name in weight.parts})
    assert all("lora_" in key for key in tiny.tensors(checkpoint))


@pytest.mark.parametrize(
    ("layout", "family"), ADAPTED + [pytest.param(*pair, marks=pytest.mark.long) for pair in FURTHER_ADAPTED]
)
def test_lora_trains_alike_in_any_layout_against_the_base_model_and_is_merged(root, results, tmp_path, layout, family):
    case, trainer = f"lora {family}", TRAINER.model_copy(update={"lora": LORA})
    result, alone = results(layout, case), results("one", case)
    torch.testing.assert_close(result.before, expected(family).before, atol=1e-4, rtol=0)
    assert result.metrics[0]["kl"] < 1e-8 and result.metrics[1]["kl"] > 1e-4
    for key in "loss", "kl", "grad_norm":
        assert result.metrics[1][key] == pytest.approx(alone.metrics[1][key], rel=1e-3)
    torch.testing.assert_close(result.weights, alone.weights, atol=2e-6, rtol=0)
    model, complaints = exported(root, layout, case, family, tmp_path / "out", trainer)
    torch.testing.assert_close(logprobs(model)[1], result.after, atol=1e-4, rtol=0)
    written = families.as_sent(family, families.tensors(tmp_path / "out"))
    torch.testing.assert_close({name: written[name] for name in result.weights}, result.weights, atol=1e-7, rtol=0)
    assert not complaints and (result.after[0] - result.before[0]).abs().max() > 0.01


@pytest.mark.parametrize("how", ["resting", "offloaded"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_leaving_the_gpu_changes_no_bit(root, results, precision, how):
    ours, theirs = results("ep", f"{precision} {how}"), results("ep", precision)
    exactly = dict(atol=1e-3, rtol=0) if torch.cuda.is_available() else dict(atol=0, rtol=0)  # a GPU adds in any order
    torch.testing.assert_close(ours.weights, theirs.weights, **exactly)
    torch.testing.assert_close(
        *(tiny.tensors(root / "ep" / case) for case in (f"{precision} {how}", precision)), **exactly
    )
    assert how == "offloaded" or ours.held == 0


def test_experts_and_their_moments_open_under_another_layout(results):
    torch.testing.assert_close(results("all", "moved").weights, results("one", "twice").weights, atol=2e-6, rtol=0)


def test_deepseeks_fp8_checkpoint_loads_directly_and_is_exported_without_scales(root, results, tmp_path):
    meant = torch.load(root / "meant")
    check_tensors(root / "fp8", load_spec(root / "fp8"))
    assert_close(results("tp", "fp8").weights, {name: one for name, one in meant.items() if ".4.eh" not in name}, 0)
    exported(root, "tp", "fp8", "deepseek_v3", tmp_path / "out", source="fp8")
    assert_close(families.tensors(tmp_path / "out"), meant, 0)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


def test_the_routers_bias_stays_in_fp32(root, results):
    name, sent = "model.layers.2.mlp.gate.e_score_correction_bias", results("tp", "bf16").weights
    assert torch.equal(sent[name], families.tensors(root / "deepseek_v3")[name])
    assert {one.dtype for name, one in sent.items() if "e_score" not in name} == {torch.bfloat16}


def in_fp32(weights):
    return {name: one for name, one in weights.items() if name.endswith(("A_log", "linear_attn.norm.weight"))}


@pytest.mark.parametrize(("layout", "case"), [("ep", "mixed"), ("ep", "mixed resting"), ("all", "mixed")])
def test_what_qwen3_5_stores_in_fp32_is_trained_sent_and_exported_in_fp32(root, results, tmp_path, layout, case):
    result, source = results(layout, case), root / "qwen3_5_moe"
    sent, stored = in_fp32(result.weights), in_fp32(families.tensors(source))
    assert len(sent) == 4 and {one.dtype for name, one in result.weights.items() if name not in sent} == {
        torch.bfloat16
    }
    for name, one in sent.items():  # Adam moves each by about the learning rate in each of the two steps
        assert one.dtype == torch.float32 and 1e-5 < (one - stored[name]).abs().max() < 3e-5
    export.export(source, load_spec(source), TRAINER, root / layout / case, tmp_path / "out", torch.bfloat16)
    torch.testing.assert_close(in_fp32(families.tensors(tmp_path / "out")), sent, atol=0, rtol=0)
    torch.testing.assert_close(result.reference, [result.before] * 2, atol=0, rtol=0)


def test_a_checkpoint_gives_them_back_unrounded(results):
    loaded, saved = results("tp", "fp32 to mixed").weights, results("one", "qwen3_5_moe").weights
    torch.testing.assert_close(in_fp32(loaded), in_fp32(saved), atol=0, rtol=0)


SERVED = [  # on a CPU, vLLM runs a DeltaNet only in BF16
    ("deepseek_v3", "all", "fp32", ""),
    pytest.param("qwen3_5_moe", "all", "bf16", "", marks=pytest.mark.long),
    pytest.param("llama", "all dense", "fp32", "", marks=pytest.mark.long),
    pytest.param("qwen2", "all dense", "fp32", "gpus_per_node: 2, parallel: {pp: 2}", marks=pytest.mark.long),
    pytest.param("qwen3_moe", "all", "fp32", "gpus_per_node: 2, parallel: {tp: 2}", marks=pytest.mark.long),
    pytest.param("qwen3", "all dense", "fp32", "", marks=pytest.mark.long),
    pytest.param("qwen3_5", "all dense", "bf16", "", marks=pytest.mark.long),
]
SERVED += [  # on a CPU, it has no experts without a gate
    pytest.param(family, USUAL[family], "fp32", "gpus_per_node: 2, parallel: {tp: 2}", marks=pytest.mark.long)
    for family in families.FURTHER
    if family != "nemotron_h_moe"
]


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, vLLM has no FP32 kernels for these")
@pytest.mark.parametrize(("family", "layout", "precision", "sizes"), SERVED)
def test_after_each_sync_vllm_equals_a_fresh_load_of_the_export(
    root, results, tmp_path, family, layout, precision, sizes
):
    sent, (model, _) = results(layout, family).weights, exported(root, layout, family, family, tmp_path / "out")
    config = tiny.save_config(tmp_path, tmp_path / "out")
    overrides = [f"generator={{precision: {precision}, {sizes}}}", "generator.vllm.load_format=auto"]
    with serving(config, [*overrides, *with_fault("weigh-buckets")]) as rig:

        def reply():
            (one,) = rig.all([rig.replicas[0].generate(PROMPT, Sampling(24, 1.0, [], seed=1))])
            return list(one.tokens), list(one.logprobs)

        fresh = reply()
        gaps = (tiny.reply_logprobs(model, PROMPT, fresh[0]) - torch.tensor(fresh[1])).abs()
        assert gaps.max() < 1e-4 if precision == "fp32" else gaps.median() < 0.03
        for _ in range(2):
            rig.sync(families.as_sent(family, families.model(family, seed=1).state_dict()))
            assert reply() != fresh
            rig.sync(sent)
            assert reply() == fresh
        if family == "deepseek_v3":  # a layer's routed experts alone have 1.5 MiB
            assert int((rig.attempt.path / "most-bytes-held").read_text()) < 2**20
