"""`slurm-rl plan`, against what one H100 measured and what the published runs show to be possible."""

import json
import math
import re
from unittest import mock

import pytest
from jobs import unpack_stored
from test_recipes import MODELS, RECIPES, SPECS, model_of

from slurm_rl.cli import main
from slurm_rl.config import load_config
from slurm_rl.errors import InputError
from slurm_rl.models import FAMILIES
from slurm_rl.models.layout import fp8_share, packs_at_once
from slurm_rl.planner import memory, timing
from slurm_rl.planner.cards import CARDS, named_card
from slurm_rl.planner.sizes import Sizes, known_spec
from slurm_rl.rundir.run import RunDir

H100, DEEPSEEK = CARDS["H100"], "model.name=deepseek-ai/DeepSeek-V3"
ONE_B = dict(num_hidden_layers=16, hidden_size=2048, intermediate_size=8192, head_dim=64, tie_word_embeddings=True)
ALONE = "trainer.gpus_per_node=1 generator.gpus_per_node=1 trainer.micro_batch_tokens=16384"


def sizes(name, **changes):
    family, settings = MODELS[name]
    return Sizes.of(FAMILIES[family](settings | changes))


def llama(overrides=""):
    return load_config("grpo-llama-h100", ["trainer.recompute_activations=false", *overrides.split()])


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
    experts = sizes("Qwen3-30B", num_hidden_layers=12), H100, timing.Lengths(102, 3196, 3994)
    burst_s = timing.burst_s(llama(), *experts, 128)
    large = sizes("Llama-3.1-8B"), H100, timing.Lengths(127, 1019, 3969)
    recomputing_s = sum(timing.training(llama("trainer.nodes=2 trainer.recompute_activations=true"), *large)[:2])
    config = llama(f"{ALONE} trainer.batch_size=128 rollout.prompts_per_step=32 rollout.samples_per_prompt=16")
    small = config, sizes("Llama-3.1-8B", **ONE_B), H100, timing.Lengths(54, 365, 1024)
    step_s = timing.Phases(*timing.generation(*small), *timing.training(*small)).step_s(config)
    assert [burst_s, recomputing_s, step_s] == pytest.approx([37.10, 20.99, 8.20], rel=0.2)


def test_steady_steps_are_counted_only_where_vllm_has_whole_graphs():
    def saved_s(requests):
        small = sizes("Llama-3.1-8B", **ONE_B | dict(num_hidden_layers=1)), H100, timing.Lengths(8, 100, 100)
        piecewise = llama("generator.vllm.compilation_config.cudagraph_mode=PIECEWISE")
        return timing.burst_s(piecewise, *small, requests) - timing.burst_s(llama(), *small, requests)

    assert saved_s(500) == pytest.approx(100 * timing.STEADY_S) and saved_s(1000) == 0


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
    assert packs_at_once(llama(overrides).full_trainer, sizes(model).spec, count) == at_once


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
    with mock.patch("slurm_rl.planner.sizes.fp8_share", wraps=fp8_share) as counting:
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
    status, result, error = plan("grpo-llama-h100", DEEPSEEK, "placement=colocated")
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
        *((f"launcher.gpu_type={card}", 2, "do that, use bf16") for card in ("gb200", "b200", "nvidia_a100", "l40s")),
        ("launcher.constraint=h100|a100", 2, "do that, use bf16"),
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
    for unknown in "trainer.gpus_per_node=1", "launcher.gpu_type=l40s":  # some card has room
        (warning,) = memory.check_memory(llama(unknown), spec)
        assert "see for yourself that a trainer GPU has" in warning
    with pytest.raises(InputError, match=r"about 135 GiB .* one H100 has 80"):
        memory.check_memory(llama(h100 + "trainer.gpus_per_node=1"), spec)
    with pytest.raises(InputError, match="a generator GPU would need"):
        memory.check_memory(llama("trainer.nodes=16 trainer.parallel.ep=128"), SPECS["Qwen3-235B"])


@pytest.mark.parametrize(
    ("setting", "card"),
    [
        *[("gpu_type=h100", "H100"), ("gpu_type=nvidia_h200", "H200"), ("constraint=gb200", "GB200")],
        *[(one, None) for one in ("gpu_type=a100", "gpu_type=gh200", "gpu_type=h100_nvl", "constraint=h100|h200")],
        *[(one, None) for one in ("constraint=h100|b200", "gpu_type=h100_94gb")],
    ],
)
def test_a_card_is_named_only_where_there_is_no_doubt(setting, card):
    assert named_card(llama(f"launcher.{setting}"), "trainer") == CARDS.get(card)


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
    assert "weights 15.0, gradients 29.9, optimiser 11.2" in text and "limited by the trainer" in text
    assert hours == pytest.approx(500 * 16 * step_s / 3600, rel=0.01)
    assert main(["plan", "grpo-llama-h100", "trainer.nodes=2"]) == 0
    assert "limited by generation" in capsys.readouterr().out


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
