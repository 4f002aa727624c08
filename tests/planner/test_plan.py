"""`slurm-rl plan`, against what one H100 measured and what the published runs show to be possible."""

import dataclasses
import json
import math
import re
from unittest import mock

import pytest

from jobs import SLURM, unpack_stored
from published import MODELS, RECIPES, SPECS, model_of
from slurm_rl.cli import main
from slurm_rl.config import load_config
from slurm_rl.errors import InputError
from slurm_rl.models import FAMILIES
from slurm_rl.models.layout import fp8_fraction, micro_batches_at_once
from slurm_rl.planner import host, memory, timing
from slurm_rl.planner.cards import CARDS, cards_in, named_cards, planned_card
from slurm_rl.planner.duration import duration
from slurm_rl.planner.setting import Setting
from slurm_rl.planner.sizes import Sizes, known_spec
from slurm_rl.rundir.run import RunDir

H100, DEEPSEEK = CARDS["H100"], "model.name=deepseek-ai/DeepSeek-V3"
ONE_B = dict(num_hidden_layers=16, hidden_size=2048, intermediate_size=8192, head_dim=64, tie_word_embeddings=True)
ALONE = "trainer.gpus_per_node=1 generator.gpus_per_node=1 trainer.micro_batch_tokens=16384"


def sizes(name, **changes):
    family, settings = MODELS[name]
    return Sizes.of(FAMILIES[family](settings | changes))


def llama(overrides=""):
    return load_config(
        "grpo-llama-h100", ["trainer.recompute_activations=false", "rollout.max_age=0", *overrides.split()]
    )


@pytest.fixture
def plan(capsys):
    def plan(*arguments):
        status, (out, error) = main(["plan", *map(str, arguments), "--json"]), capsys.readouterr()
        return status, out and json.loads(out), error

    return plan


@pytest.mark.parametrize(
    ("model", "changes", "overrides", "measured"),
    [
        ("Llama-3.1-8B", {}, "trainer.nodes=2", 69.10),
        ("Llama-3.1-8B", {}, "trainer.nodes=2 trainer.recompute_activations=true", 53.09),
        ("Llama-3.1-8B", ONE_B, "", 14.82),
        ("Llama-3.1-8B", ONE_B, ALONE, 38.91),
        ("Qwen3-30B", dict(num_hidden_layers=12, num_experts=16), "trainer.nodes=4", 17.24),
    ],
)
def test_peak_memory_is_within_a_tenth_of_what_an_h100_measured(model, changes, overrides, measured):
    estimate = memory.trainer_memory(llama(overrides), sizes(model, **changes))
    assert sum(estimate.values()) == pytest.approx(measured, rel=0.1)


def test_times_that_it_was_not_fitted_to_are_within_a_fifth():
    large = sizes("Llama-3.1-8B"), H100, timing.Lengths(127, 1019, 3969)
    recomputing_s = sum(timing.training(llama("trainer.nodes=2 trainer.recompute_activations=true"), *large)[:2])
    config = llama(f"{ALONE} trainer.batch_size=128 rollout.prompts_per_step=32 rollout.samples_per_prompt=16")
    small = config, sizes("Llama-3.1-8B", **ONE_B), H100, timing.Lengths(54, 365, 1024)
    step_s = timing.Phases(*timing.generation(*small), *timing.training(*small)).step_s(config)
    assert [recomputing_s, step_s] == pytest.approx([20.99, 8.20], rel=0.2)


def test_generation_with_experts_takes_what_it_did_on_an_h100():
    experts = sizes("Qwen3-30B", num_hidden_layers=12), H100, timing.Lengths(102, 3196, 3994)
    assert timing.burst_s(llama(), *experts, 128) == pytest.approx(37.10, rel=0.03)


@pytest.mark.parametrize(
    ("recipe", "lengths", "measured"),
    [
        ("grpo-llama-3.1-8b-2n8g-async", (127, 1123), (13.70, 26.24, 72.71)),
        ("grpo-qwen3-30b-a3b-4n8g", (102, 3196), (8.14, 16.25, 60.39)),
    ],
)
def test_a_recipes_trainer_takes_what_one_of_its_ranks_did_on_an_h100(recipe, lengths, measured):
    setting = Setting.of(config := load_config(RECIPES[recipe]), "H100", *lengths)
    config, instant = setting.fitted(config), dataclasses.replace(H100, peer_rate=math.inf, network_rate=math.inf)
    seconds = timing.training(config, setting.sizes, instant, setting.lengths)[:2]
    gib = sum(memory.trainer_memory(config, setting.sizes).values())
    assert (sum(seconds), gib) == pytest.approx((sum(measured[:2]), measured[2]), rel=0.1)


def test_steady_steps_are_counted_only_where_vllm_has_whole_graphs():
    def saved_s(requests):
        small = sizes("Llama-3.1-8B", **ONE_B | dict(num_hidden_layers=1)), H100, timing.Lengths(8, 100, 100)
        piecewise = llama("generator.vllm.compilation_config.cudagraph_mode=PIECEWISE")
        return timing.burst_s(piecewise, *small, requests) - timing.burst_s(llama(), *small, requests)

    assert saved_s(500) == pytest.approx(100 * timing.DECODE_GRAPHS_S) and saved_s(1000) == 0


def test_fp8_gains_what_it_did_on_an_h100():
    def times(overrides):
        config, large = llama(f"trainer.nodes=2 {overrides}"), (sizes("Llama-3.1-8B"), H100)
        lengths = timing.Lengths(127, 1019, 3969)
        return timing.burst_s(config, *large, lengths, 512), *timing.training(config, *large, lengths)[:2]

    coarse = times("trainer.precision=fp8 generator.precision=fp8 generator.vllm.kv_cache_dtype=fp8")
    ratios = [one / other for one, other in zip(coarse, times(""), strict=True)]
    assert ratios == pytest.approx([41.85 / 55.73, 4.81 / 6.34, 10.17 / 11.51], rel=0.05)


@pytest.mark.parametrize(
    ("model", "overrides", "count", "at_once"),
    [
        ("Llama-3.1-8B", "", 9, 4),
        ("Llama-3.1-8B", "trainer.micro_batch_tokens=8192", 9, 2),
        ("Llama-3.1-8B", "model.max_seq_len=32768", 9, 1),
        ("Llama-3.1-8B", "trainer.recompute_activations=true", 9, 2),
        ("Qwen3-30B", "trainer.recompute_activations=true", 9, 1),
        ("Qwen3-30B", "trainer.megatron.recompute_granularity=full", 9, 1),
        ("Qwen3-30B", "trainer.parallel.pp=2", 9, 1),
        ("Qwen3-30B", "trainer.parallel.pp=2", 52, 4),
    ],
)
def test_packs_are_joined_only_as_far_as_memory_and_the_pipeline_allow(model, overrides, count, at_once):
    assert micro_batches_at_once(llama(overrides).full_trainer, sizes(model).spec, count) == at_once


def test_a_trainer_that_would_fit_a_step_but_not_its_start_is_warned_of():
    config = llama("launcher.gpu_type=h100 trainer.nodes=16 trainer.recompute_activations=true")
    deeper = sizes("Llama-3.1-8B", num_hidden_layers=44)  # 10.6 billion weights, of 8 bytes each while it starts
    assert sum(memory.trainer_memory(config, deeper).values()) + memory.OVERHEAD < 70
    (warning,) = memory.check_memory(config, deeper.spec)
    assert "about 83 GiB" in warning and "a copy while it starts 20" in warning and "offload" not in warning


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        ("Llama-3.1-8B", 131072),
        ("Qwen3-32B", 262144),
        ("Qwen3-30B-A3B", 98304),
        ("Qwen3-235B-A22B", 192512),
        ("DeepSeek-V3-0324", 70272),
        ("Qwen3.5-397B-A17B", 30720),
    ],
)
def test_the_published_models_are_known_without_the_hub(name, cache):
    spec = known_spec(f"owner/{name}")
    assert spec.tensors == next(one.tensors for key, one in SPECS.items() if name.startswith(key))
    assert Sizes.of(spec).cache_bytes(1) == cache and Sizes.of(spec).weights == sum(
        map(math.prod, spec.tensors.values())
    )


def test_a_model_whose_name_only_begins_like_a_known_one_is_not_held_to_its_context(capsys):
    long = "model.max_seq_len=262144", "trainer.micro_batch_tokens=262144"
    arguments = ["launch", "grpo-llama-h100", "--dry-run", *long]
    assert main(arguments) == 2 and "has 131072 positions" in capsys.readouterr().err
    assert main([*arguments, "model.name=owner/Llama-3.1-8B-Long"]) == 0


@pytest.mark.parametrize("option", ["gpu_memory_utilization", "max_num_seqs"])
def test_an_option_of_vllm_may_be_null(plan, option):
    assert plan("grpo-llama-h100", f"generator.vllm.{option}=null") == plan("grpo-llama-h100")


@pytest.mark.parametrize("reply", [1, 20, 300, 16384])
def test_replies_have_the_given_mean_however_far_the_limit_is(reply):
    lengths = timing.Lengths(100, reply, 65536)
    assert sum(share for _, share in lengths.running()) * lengths.reach / 64 == pytest.approx(reply, rel=0.01)


def test_a_replay_takes_no_time_to_generate(plan):
    status, result, _ = plan("grpo-llama-h100", "rollout.replay=/some/run")
    assert status == 0 and result["phases"]["generate_s"] == 0 and result["gpus"] == 8


@pytest.mark.parametrize(
    ("overrides", "gpus"),
    [
        ("launcher.generator.partition=other", 16),  # which rules out taking turns
        ("launcher.generator.gpus_per_node=4", 24),
        ("generator.parallel.tp=2 weights.whole=true rollout.prompts_per_step=1024", 16),
    ],
)
def test_a_proposal_keeps_to_the_rest_of_the_config(plan, overrides, gpus):
    proposed = plan("grpo-llama-h100", *overrides.split(), "--gpus", gpus)[1]["overrides"]
    status, again, error = plan("grpo-llama-h100", *overrides.split(), *proposed)
    assert status == 0 and again["gpus"] == gpus, error


def test_a_search_counts_the_weights_in_fp8_once_for_each_tp(plan):
    """DeepSeek-V3 has 45,000, and hundreds of layouts."""
    with mock.patch("slurm_rl.planner.sizes.fp8_fraction", wraps=fp8_fraction) as counting:
        assert plan("grpo-llama-h100", "trainer.precision=fp8", "--gpus", 32)[0] == 0
    assert sorted(call.args[1] for call in counting.call_args_list) == [1, 2, 4, 8]


@pytest.mark.parametrize("name", [*RECIPES, "mlperf/gb200-256"])
def test_every_published_run_fits(plan, name):
    status, result, _ = plan(RECIPES.get(name, name))
    assert status == 0 and not result["problems"] and result["step_s"] > 0
    if name in RECIPES:
        assert result["cards"]["trainer"] == ("GB200" if "n4g" in name else "H100")
        config = load_config(RECIPES[name], [f"launcher.gpu_type={result['cards']['trainer']}"])
        assert memory.check_memory(config, SPECS[model_of(config)]) == []


def test_deepseek_on_a_node_is_refused_by_plan_and_by_check(plan, capsys):
    status, result, error = plan("grpo-llama-h100", DEEPSEEK, "placement=colocated", "rollout.max_age=0")
    assert status == 2 and "step_s" not in result and result["trainer_gib"]["weights"] == pytest.approx(1250, abs=1)
    assert "trainer GPU would need" in error and "generator GPU would need" in error
    assert "no layout of deepseek-ai/DeepSeek-V3 fits" in plan("grpo-llama-h100", DEEPSEEK, "--gpus", 8)[2]
    assert main(["launch", "grpo-llama-h100", DEEPSEEK, "--dry-run"]) == 2
    assert "add nodes and raise tp, pp or ep" in capsys.readouterr().err


def test_a_dry_run_warns_of_memory_without_the_hub(capsys):
    tight = ["launcher.gpu_type=h100", "trainer.recompute_activations=false", "trainer.micro_batch_tokens=8192"]
    assert main(["launch", "grpo-llama-h100", "--dry-run", *tight]) == 0
    assert capsys.readouterr().err.count("warning: trainer.parallel: a trainer GPU would need") == 1


@pytest.mark.parametrize(
    ("override", "status", "said"),
    [
        *((f"launcher.gpu_type={card}", 2, "do that, use bf16") for card in ("gb200", "b200", "v100", "l40s")),
        ("launcher.gpu_type=nvidia_a100", 2, "has no FP8 arithmetic; use bf16"),
        ("launcher.gpu_type=a40 trainer.transformer_engine=true", 2, "the A40 has no FP8 arithmetic"),
        ("launcher.constraint=h100|a100", 2, "has no FP8 arithmetic"),
        ("launcher.segment=2", 2, "name such a card in launcher.gpu_type"),
        ("launcher.gpu_type=fast", 0, "see for yourself that the trainer gets one"),
        ("launcher.gpu_type=h200 launcher.segment=2", 0, None),
        ("launcher.gpu_type=gh200", 0, None),
        ("launcher.gpu_type=h100 trainer.parallel.tp=8", 0, "only 62% of the linear layers' weights"),
    ],
)
def test_training_in_fp8_is_refused_on_a_card_that_is_known_to_lack_the_kernel(capsys, override, status, said):
    assert main(["launch", "grpo-llama-h100", "--dry-run", "trainer.precision=fp8", *override.split()]) == status
    error = capsys.readouterr().err
    assert said in error if said else "fp8" not in error


def test_check_refuses_what_is_certain_and_warns_of_what_is_likely():
    spec, h100 = SPECS["Llama-3.1-8B"], "launcher.gpu_type=h100 "
    (warning,) = memory.check_memory(llama(h100 + "trainer.micro_batch_tokens=8192"), spec)
    assert "set trainer.recompute_activations" in warning
    assert memory.check_memory(llama(""), spec) == []
    for unknown in (
        "trainer.gpus_per_node=1",
        "launcher.gpu_type=v100",
        "launcher.constraint=v100",
    ):  # some card has room
        (warning,) = memory.check_memory(llama(unknown), spec)
        assert "see for yourself that a trainer GPU has" in warning
    with pytest.raises(InputError, match=r"about 135 GiB .* one H100 has 80"):
        memory.check_memory(llama(h100 + "trainer.gpus_per_node=1"), spec)
    with pytest.raises(InputError, match="a generator GPU would need"):
        memory.check_memory(llama("trainer.nodes=16 trainer.parallel.ep=128"), SPECS["Qwen3-235B"])


@pytest.mark.parametrize(
    ("settings", "cards"),
    [
        *[("gpu_type=h100", "H100"), ("gpu_type=nvidia_h200", "H200"), ("constraint=gb200", "GB200")],
        *[("gpu_type=b200", "B200"), ("gpu_type=l40s", "L40S"), ("gpu_type=NVIDIAA40", "A40")],
        *[("gpu_type=a100", "A100-40 A100-80"), ("gpu_type=gh200", "GH200-96 GH200-144")],
        *[(f"gpu_type={one}", "A100-80") for one in ("a100_80gb", "a100-80", "nvidia_a100-sxm4-80gb", "a100_80g_pcie")],
        *[("gpu_type=a100-pcie-40gb", "A100-40"), ("gpu_type=nvidia_gh200_480gb", "GH200-96")],
        *[("gpu_type=gh200_144g_hbm3e", "GH200-144"), ("constraint=h100|b200", "H100 B200")],
        *[(f"gpu_type=a100 constraint={one}", "A100-80") for one in ("a100_80gb", "gpu&hbm80g", "gpu80", "80gb&ib")],
        *[("gpu_type=a100 constraint=mem480g", "A100-40 A100-80"), ("gpu_type=h100 constraint=h100|a100", "H100")],
        *[("gpu_type=tesla constraint=a40", "A40"), ("gpu_type=h100 constraint=ib|roce", "H100")],
        *[(f"gpu_type={one}", "") for one in ("h100_nvl", "h100_94gb", "h100_pcie", "l40", "a10", "rtx_a4000", "fast")],
        *[(one, "") for one in ("gpu_type=a100_3g.20gb", "constraint=h100|v100", "gpu_type=v100 constraint=a100")],
    ],
)
def test_a_launcher_names_every_card_that_it_may_get_and_no_other(settings, cards):
    config = llama(" ".join(f"launcher.{one}" for one in settings.split()))
    assert [card.name for card in named_cards(config, "trainer")] == cards.split()


def test_each_card_is_found_by_its_own_name_and_by_the_drivers():
    assert all(cards_in(name) == [card] for name, card in CARDS.items())
    for driver, name in [("A100-SXM4-80GB", "A100-80"), ("H100 80GB HBM3", "H100"), ("GH200 120GB", "GH200-96")]:
        assert cards_in(f"NVIDIA {driver}") == [CARDS[name]]


def test_an_a100_of_unknown_size_is_planned_as_the_smaller_and_refused_only_as_the_larger(plan):
    a100 = "grpo-llama-h100", "launcher.gpu_type=a100"
    status, result, error = plan(*a100)
    assert status == 2 and "one A100-40 has 40" in error and "A100-40 or A100-80" in result["notes"][0]
    for larger in ["--gpu-memory", 80], ["--card", "a100-80"], ["launcher.constraint=a100_80gb"]:
        status, result, _ = plan(*a100, *larger)
        assert status == 0 and result["cards"]["trainer"] == "A100-80" and result["notes"] == []
        assert 2 < result["phases"]["train_s"] / plan("grpo-llama-h100")[1]["phases"]["train_s"] < 989.5 / 312 * 1.2
    proposed = plan(*a100, "--gpus", 16)[1]
    assert sum(proposed["trainer_gib"].values()) < 40 / 1.1
    (warning,) = memory.check_memory(llama("launcher.gpu_type=a100"), SPECS["Llama-3.1-8B"])
    assert "one A100-40 has 40" in warning and "If the job gets a larger card" in warning
    with pytest.raises(InputError, match="one A100-40 has 40"):
        memory.check_memory(llama("launcher.gpu_type=a100_40gb"), SPECS["Llama-3.1-8B"])


@pytest.mark.parametrize("setting", ["gpu_type=mi300x", "constraint=volta32gb", "generator.gpu_type=h100_nvl"])
def test_an_unknown_card_is_planned_by_its_memory_alone(plan, setting):
    unknown = "grpo-llama-h100", f"launcher.{setting}"
    status, result, error = plan(*unknown)
    assert status == 2 and not result and "--gpu-memory" in error
    status, result, _ = plan(*unknown, "--gpu-memory", 32, "--gpus", 32)
    assert status == 0 and sum(result["trainer_gib"].values()) < 32 and "step_s" not in result
    assert result["cards"]["generator"] == setting.partition("=")[2]
    assert plan(*unknown, "--gpu-memory", 94, "--card", "h100")[1]["card_gib"] == {"trainer": 94, "generator": 94}


def test_tensor_parallelism_is_dear_without_nvlink_and_between_nodes():
    def train_s(overrides):
        config = llama(f"trainer.parallel.tp=8 trainer.batch_size=2048 {overrides}")
        card = planned_card(config, "trainer")
        return timing.training(config, sizes("Llama-3.1-8B"), card, timing.Lengths(127, 1019, 3969))[1]

    joined = train_s("launcher.gpu_type=a100_80gb")
    assert train_s("launcher.gpu_type=a100_80gb_pcie") > 2 * joined
    assert train_s("launcher.gpu_type=a100_80gb launcher.gpus_per_node=4 trainer.nodes=2") > 2 * joined


@pytest.mark.parametrize(
    ("card", "engine", "status"), [("a100-80", True, 2), ("b200", False, 2), ("b200", True, 0), ("gh200", False, 0)]
)
def test_fp8_is_planned_only_where_it_runs(plan, card, engine, status):
    found = plan("grpo-llama-h100", "trainer.precision=fp8", f"trainer.transformer_engine={engine}", "--card", card)
    assert found[0] == status and ("trainer.precision = fp8" in found[2]) == bool(status)


@pytest.mark.parametrize(
    ("overrides", "bytes_a_weight"),
    [
        ("", {"reference": 8 * 2, "checkpoint": 12}),
        ("trainer.nodes=2 trainer.parallel.pp=2 algorithm.kl_coef=0", {"checkpoint": 12 / 2}),
        ("trainer.parallel.pp=4 checkpoint.every=null", {"reference": 2 * 2}),
        ("trainer.offload_optimizer=true algorithm.kl_coef=0", {"optimiser": 8, "checkpoint": 12}),
        ("placement=colocated algorithm.kl_coef=0", {"offloaded trainer": 8 * 2 + 12}),
        ("trainer.lora={} checkpoint.every=null", {}),
    ],
)
def test_pinned_host_memory_is_that_of_a_nodes_eight_ranks(overrides, bytes_a_weight):
    config = llama(f"placement=split rollout.max_age=0 algorithm.kl_coef=0.01 checkpoint.every=50 {overrides}")
    expected = {name: size * 8.03e9 / 2**30 for name, size in bytes_a_weight.items()}
    assert host.pinned_memory(config, sizes("Llama-3.1-8B")) == pytest.approx(expected, rel=0.001)


@pytest.mark.parametrize(
    ("overrides", "status", "said"),
    [
        *((f"launcher.mem={size}", 2, "the job asks for 128; raise launcher.mem") for size in ("128G", "131072")),
        ("launcher.exclusive=false launcher.cpus_per_node=32 launcher.mem_per_cpu=4gb", 2, "asks for 128"),
        ("launcher.mem=250G", 0, "the job asks for 250"),
        *((f"launcher.{one}", 0, None) for one in ("mem=1T", "mem=0", "generator.mem=64G", "mem_per_cpu=1G")),
    ],
)
def test_too_little_host_memory_is_found_by_plan_and_by_launch(capsys, overrides, status, said):
    for command in ["plan"], ["launch", "--dry-run"]:
        assert main([*command, "grpo-llama-h100", "algorithm.kl_coef=0.01", *overrides.split()]) == status
        text = "".join(capsys.readouterr())
        assert said in text if said else "host memory" not in text


def test_check_asks_slurm_how_much_memory_the_nodes_have(slurm, capsys):
    assert main(["check", "grpo-llama-h100", "--offline", *SLURM]) == 2
    assert re.search(r"GiB of host memory \(.*\), and the largest has 16;", capsys.readouterr().err)


def test_allocations_hold_the_steps_that_fit_between_starting_and_saving():
    def whole(overrides):
        return duration(llama(f"steps=100 recovery.margin_s=60 {overrides}"), sizes("Llama-3.1-8B"), 600)

    # Starting takes 136 s, and saving or loading 96 s. An hour holds five steps, and 57 minutes only the first time.
    assert whole("launcher.time=60").allocations == 20 and whole("launcher.time=57").allocations == 25
    assert whole("launcher.time=60").wall_hours * 3600 == pytest.approx(60_000 + 20 * (136 + 96) + 19 * 96, rel=0.001)
    for endless in "launcher.time=1-0", "launcher.time=0":
        assert whole(endless).allocations == 1 and whole(endless).wall_hours * 3600 == pytest.approx(60_232, abs=1)
    with pytest.raises(InputError, match="one step and saving would take about 19 minutes"):
        whole("launcher.time=15")


@pytest.mark.parametrize(
    ("name", "gpus"),
    [("grpo-llama-3.1-8b-2n8g", 16), ("grpo-qwen3-30b-a3b-4n8g-async", 32), ("grpo-qwen3-32b-4n4g", 16)],
)
def test_a_proposal_is_a_valid_config_for_those_gpus_and_no_slower_than_the_published_layout(plan, name, gpus):
    proposed = plan(RECIPES[name], "--gpus", gpus)[1]
    status, again, _ = plan(RECIPES[name], *proposed.pop("overrides"))
    assert status == 0 and again == proposed and again["gpus"] == gpus
    assert again["step_s"] <= plan(RECIPES[name])[1]["step_s"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpus 12", "whole nodes"),
        ("--gpus 0", "whole nodes"),
        ("--gpus 8000000", "up to 16,384"),
        ("--reply 5000", "fit model.max_seq_len"),
        *((f"--gpu-memory {size}", "in GiB") for size in ("0", "nan", "81920")),
        ("--card v100", "give --gpu-memory"),
        ("--prompt 0", "must be positive"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(plan, arguments, message):
    status, _, error = plan("grpo-llama-h100", *arguments.split())
    assert status == 2 and message in error


def test_the_text_has_memory_time_and_cost(capsys):
    assert main(["plan", "grpo-llama-h100"]) == 0
    text = capsys.readouterr().out
    step_s, hours = (float(re.search(pattern, text)[1]) for pattern in (r"Step +(\S+) s", r"(\S+) GPU-hours"))
    assert "weights 15.0, gradients 29.9, optimiser 11.2" in text and "limited by generation" in text
    assert "in micro-batches of 4,096 tokens, recomputing 4 of a stage's layers" in text
    wall = re.search(r"Wall time +(\d+) h (\d+) min in (\d) allocations", text)
    wall_hours, allocations = int(wall[1]) + int(wall[2]) / 60, int(wall[3])
    assert hours == pytest.approx(16 * wall_hours, rel=0.01) and allocations == math.ceil(wall_hours / 4)
    assert 0 < wall_hours * 3600 - 500 * step_s < 400 * allocations and "Checkpoint 96.4 GB" in text
    assert main(["plan", "grpo-llama-h100", "generator.nodes=4"]) == 0
    assert "limited by the trainer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("wait_s", "train_s", "bottleneck", "faster"),
    [(0.0, 300.0, "the trainer", range(5, 8)), (300.0, 3.0, "generation", range(1, 4))],
)
def test_a_run_is_told_to_give_nodes_to_the_role_that_it_waited_for(
    plan, tmp_path, wait_s, train_s, bottleneck, faster
):
    run = RunDir(unpack_stored(tmp_path))
    overrides = "trainer.nodes=4 generator.nodes=4 rollout.max_age=1 rollout.weight_update=keep_cache"
    (run.path / "config.yaml").write_text(llama(overrides).model_dump_json())
    (run.path / "run.json").write_text((run.path / "run.json").read_text().replace('"model": "', '"model": "/gone'))
    run.metrics.path.unlink()
    assert "trained no step" in plan(run.path)[2]
    for step in 1, 2, 3:
        times = {"generate_s": wait_s, "logprob_s": 1.0, "train_s": train_s + 100 * (step == 1), "sync_s": 1.0}
        run.metrics.append({"step": step, "response_length": 1000.0, "tokens": 2048 * 1100} | times)
    status, result, _ = plan(run.path)
    assert (
        status == 0 and result["bottleneck"] == bottleneck and result["step_s"] == pytest.approx(wait_s + train_s + 2)
    )
    best = result["splits"][0]
    assert best["step_s"] <= result["step_s"] * 1.0001 and best["overrides"][1] in [
        f"trainer.nodes={n}" for n in faster
    ]


def test_plan_says_that_it_leaves_out_a_draft(plan):
    plain, drafting = (plan("grpo-llama-h100", *own)[1]["notes"] for own in ([], ["generator.draft.name=a/b"]))
    assert ["generator.draft" in one for one in drafting if one not in plain] == [True]
