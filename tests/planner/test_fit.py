"""The settings that choose themselves, for published models on known cards."""

import itertools

import pytest

from slurm_rl.config import load_config
from slurm_rl.planner import fit, memory, timing
from slurm_rl.planner.cards import CARDS
from slurm_rl.planner.sizes import Sizes, known_spec

LLAMA, H100 = Sizes.of(known_spec("meta-llama/Llama-3.1-8B-Instruct")), CARDS["H100"]
COLOCATED = "rollout.max_age=0 placement=colocated"


def config(overrides=""):
    return load_config("grpo-llama-h100", overrides.split())


def choice(one):
    return one.micro_batch_tokens, one.recompute_activations


def needed_gib(one):
    return sum(memory.trainer_memory(one, LLAMA).values()) + memory.OVERHEAD


@pytest.mark.parametrize("card", ["H100", "GH200-96", "H200", "B200"])
@pytest.mark.parametrize("layout", ["", "trainer.parallel.tp=2", "trainer.parallel.pp=4", "trainer.lora.rank=8"])
def test_the_choice_fits_and_no_setting_with_as_much_room_is_much_faster(card, layout):
    def seconds(one):
        return sum(timing.training(one, LLAMA, CARDS[card], fit.guessed_lengths(one))[:2])

    chosen = fit.fit_trainer(config(layout), LLAMA, CARDS[card])
    assert needed_gib(chosen) < CARDS[card].gib
    for tokens, recompute in itertools.product([4096, 8192, 16384, 32768], ["false", "2", "8", "true"]):
        by_hand = config(f"{layout} trainer.micro_batch_tokens={tokens} trainer.recompute_activations={recompute}")
        assert needed_gib(by_hand) > 0.88 * CARDS[card].gib or seconds(chosen) < 1.02 * seconds(by_hand)


def test_what_the_config_sets_is_kept_even_if_it_does_not_fit():
    def chosen(overrides):
        return choice(fit.fit_trainer(config(overrides), LLAMA, H100).trainer)

    assert chosen("trainer.micro_batch_tokens=65536 trainer.recompute_activations=false") == (65536, False)
    assert chosen("trainer.recompute_activations=false") == (4096, False)
    assert chosen("trainer.megatron.recompute_granularity=selective") == (4096, False)
    tokens, layers = chosen("trainer.micro_batch_tokens=8192")
    assert tokens == 8192 and 16 < layers < 32
    assert chosen("trainer.recompute_activations=true")[0] > 8192


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", [(8192, False), (4096, False), (4096, 9), (4096, 18), (4096, 27), (4096, True)]),
        ("trainer.recompute_activations=false", [(8192, False), (4096, False)]),
        ("trainer.micro_batch_tokens=16384", [(16384, 9), (16384, 18), (16384, 27), (16384, True)]),
        ("trainer.micro_batch_tokens=16384 trainer.recompute_activations=false", []),
    ],
)
def test_stepping_down_halves_the_size_then_recomputes_more_and_changes_only_what_was_chosen(overrides, expected):
    tried, steps = config("trainer.micro_batch_tokens=16384 trainer.recompute_activations=false").trainer, []
    while tried := fit.smaller(config(overrides), LLAMA, tried):
        steps.append(choice(tried))
    assert steps == expected


def test_vllm_gets_most_of_a_card_that_it_need_not_share_and_what_the_config_sets_is_left_alone():
    def options(overrides="", card=H100, sharing=0):
        return fit.fit_generator(config(overrides), LLAMA, card, sharing).options

    assert options() == {"gpu_memory_utilization": 0.9, "max_num_seqs": 512}
    assert 0.8 < options(COLOCATED)["gpu_memory_utilization"] < 0.9
    assert options(card=CARDS["A100-40"])["gpu_memory_utilization"] < 0.86
    assert options("rollout.prompts_per_step=2048")["max_num_seqs"] == 1024
    assert options("generator.vllm.max_num_batched_tokens=128")["max_num_seqs"] == 128
    assert options(sharing=2)["kv_cache_memory_bytes"] == pytest.approx(0.1 * H100.gib * 2**30)
    assert not options("generator.vllm.gpu_memory_utilization=0.5 generator.vllm.max_num_seqs=7", sharing=1)


def test_a_recurrent_models_requests_are_limited_by_the_room_for_their_states():
    sizes = Sizes.of(known_spec("Qwen/Qwen3.5-397B-A17B"))
    one = config("generator.parallel.tp=8 rollout.prompts_per_step=2048")
    requests = fit.fit_generator(one, sizes, CARDS["H200"]).options["max_num_seqs"]
    state_gib = 45 * 64 * 128 * 128 * 4 / 8 / 2**30  # layers, heads, a head's state in FP32, and tp
    cache_gib = memory.generator_memory(one, sizes, CARDS["H200"])["cache"]
    assert requests < 1024 and 0.4 * cache_gib < requests * state_gib < cache_gib


@pytest.mark.parametrize(
    ("card", "overrides", "stays"),
    [
        ("H200", "", True),  # 15 GiB for each role's weights, and 128 samples of half a GiB
        ("H100", "", False),
        ("H200", "rollout.prompts_per_step=8", False),
        ("H200", "generator.vllm.gpu_memory_utilization=0.9", False),
        ("H100", "generator.vllm.gpu_memory_utilization=0.5", True),
        ("H100", f"generator.vllm.kv_cache_memory_bytes={2**34}", True),
        ("H200", "placement=split", False),
    ],
)
def test_a_colocated_trainer_stays_on_its_gpu_if_vllm_keeps_the_cache_that_it_can_use(card, overrides, stays):
    one_gpu = "trainer.nodes=1 trainer.parallel.pp=1 trainer.gpus_per_node=1 rollout.prompts_per_step=4"
    given = [*one_gpu.split(), "trainer.batch_size=32", "trainer.lora.rank=32", *overrides.split()]
    one = load_config("performance/grpo-llama-3.1-8b-2n8g", given)
    resident = memory.resident_gib(one, LLAMA, CARDS[card])
    assert resident == pytest.approx(16 * stays, abs=0.3)
    assert fit.fit_generator(one, LLAMA, CARDS[card]).gib + resident + memory.OVERHEAD * stays <= CARDS[card].gib + 1e-6
    assert overrides or not stays or memory.generator_memory(one, LLAMA, CARDS[card])["cache"] >= 64
