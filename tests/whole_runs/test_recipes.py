"""The published runs: each config against its row and its model's real shape, and as a miniature that trains."""

import csv
import importlib.util
import math
import re

import pytest
import torch

import families
from jobs import ROOT, command, errors, launch, metrics, succeed
from published import MODELS, RECIPES, SPECS, model_of
from slurm_rl.config import load_config
from slurm_rl.config.placement import place
from slurm_rl.errors import InputError
from slurm_rl.models import FAMILIES, rope
from slurm_rl.models.layout import check_layout, quantized
from slurm_rl.report import table
from slurm_rl.slurm.sbatch import batch_script

ALWAYS = "grpo-qwen3-30b-a3b-4n8g"  # the other miniatures are `long`
TABLE = ROOT.parent / "shared" / "data" / "published-runs.csv"


@pytest.mark.parametrize(
    ("name", "parameters", "active"),
    [
        ("Llama-3.1-8B", 8_030_261_248, 8.03),
        ("Qwen3-32B", 32_762_123_264, 32.76),
        ("Qwen3-30B", 30_532_122_624, 3.35),
        ("Qwen3-235B", 235_093_634_560, 22.19),
        ("DeepSeek-V3", 671_026_419_200, 37.55),
        ("Qwen3.5", 396_346_350_336, 17.35),
    ],
)
def test_the_tables_of_the_real_models_add_up_to_their_known_sizes(name, parameters, active):
    spec = SPECS[name]
    assert sum(map(math.prod, spec.tensors.values())) == parameters
    assert (spec.matrix_weights + math.prod(spec.weights[0].shape)) / 1e9 == pytest.approx(active, abs=0.01)


def test_yarn_comes_from_rope_scaling_and_not_from_a_length_limit():
    family, settings = MODELS["DeepSeek-V3"]
    for spec in SPECS["DeepSeek-V3"], FAMILIES[family](settings | {"max_position_embeddings": 1536}):
        slowed = [1e4 ** (-index / 32) / one for index, one in enumerate(spec.rope_frequencies)]
        assert slowed[:11] == pytest.approx([1] * 11) and slowed[23:] == pytest.approx([40] * 9)
        assert slowed[11] > 1.01 and slowed[22] < 39
        assert spec.transformer["softmax_scale"] == pytest.approx(0.135234, abs=1e-6)
    assert rope.yarn_blend(rope.settings(settings), 64) == (10, 23)


@pytest.mark.skipif(not TABLE.exists(), reason="needs the published table")
def test_every_row_of_the_table_has_a_recipe_with_its_settings():
    def as_row(config):
        assert config.placement == ("split" if config.rollout.max_age else "colocated")
        row = table.row(config, [], {8: "H100", 4: "GB200"}[config.launcher.gpus_per_node])
        assert ",".join(row) == TABLE.read_text().splitlines()[0]
        row |= {
            "model": row["model"].removesuffix("-0324"),
            "mode": row["mode"] if config.rollout.max_age < 2 else None,
        }
        assert config.trainer.recompute_activations is None  # the job chooses, for the card that it gets
        measured = "avg_gen_len", "tokens_per_s_per_gpu", "step_s", "activation_checkpointing"
        return {key: row[key] for key in row if key not in measured}

    ours = {name: as_row(load_config(path)) for name, path in RECIPES.items()}
    without_a_row = ours.pop("grpo-qwen3-30b-a3b-24n8g-async")
    assert [without_a_row[key] for key in ("gpus", "gen_nodes", "gen_tp", "train_ep")] == [192, 8, 2, 8]
    theirs = [[row[key] for key in without_a_row] for row in csv.DictReader(TABLE.read_text().splitlines())]
    assert len(theirs) == 23 and sorted(list(map(str, row.values())) for row in ours.values()) == sorted(theirs)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_its_model_and_asks_for_the_nodes_in_its_name(name):
    config = load_config(RECIPES[name])
    check_layout(config, SPECS[model_of(config)])
    script, (nodes, gpus) = batch_script(config), map(int, re.search(r"-(\d+)n(\d)g", name).groups())
    counts = [int(count) for count in re.findall(r"--nodes=(\d+)", script)]
    assert sum(counts) == nodes and len(counts) == 1 + ("async" in name) == script.count(f"--gpus-per-node={gpus}")
    assert re.findall(r"--segment=(\d+)", script) == [str(min(count, 16)) for count in counts if gpus == 4]
    assert [(one.of, one.below) for one in config.criteria] == [("median", 1.1), ("last", 1.1)]


def test_the_dapo_recipe_has_a_dry_run_by_its_short_name(tmp_path):
    result = launch("dapo-deepseek-v3-64n8g", "--dry-run", cwd=tmp_path)
    assert result.returncode == 0 and "--nodes=64" in result.stdout
    assert load_config("dapo-deepseek-v3-64n8g").trainer.parallel.chunks(61) == [7, 8, 8, 8, 8, 8, 8, 6]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("dapo-deepseek-v3-64n8g", "trainer.parallel.first_stage_layers=8", "pp = 8: does not divide the 61 layers"),
        ("dapo-deepseek-v3-64n8g", "trainer.parallel.last_stage_layers=54", "does not divide the 61 layers"),
        ("dapo-deepseek-v3-64n8g", "generator.precision=fp8", "is 288 wide, and no multiple of 128"),
        ("grpo-qwen3-30b-a3b-4n8g", "trainer.nodes=3 trainer.parallel.ep=3", "does not divide the 128 experts"),
        ("grpo-qwen3-30b-a3b-4n8g", "trainer.nodes=3 trainer.parallel.cp=3", "does not divide the 32 attention heads"),
        ("grpo-qwen3-30b-a3b-4n8g", "generator.precision=fp8 generator.parallel.tp=4", "is 192 wide"),
        ("grpo-qwen3-32b-4n8g", "trainer.parallel.ep=2", "trainer.parallel.ep: Qwen/Qwen3-32B has no experts"),
        ("grpo-qwen3-32b-4n8g", "trainer.router.replay=true", "trainer.router: Qwen/Qwen3-32B has no experts"),
        ("grpo-qwen3-32b-4n8g", "trainer.parallel.vpp=3", "does not divide the 64 layers"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_from_the_models_config_alone(name, overrides, message):
    config = load_config(RECIPES[name], overrides.split())
    with pytest.raises(InputError, match=message):
        check_layout(config, SPECS[model_of(config)])


def test_fp8_generation_leaves_deepseeks_low_rank_projections_and_routers_alone():
    kinds = {name.split(".")[-2] for name in quantized(SPECS["DeepSeek-V3"])}
    assert kinds == {"o_proj", "gate_proj", "up_proj", "down_proj"}


def miniature(recipe, model, digits):
    """Overrides that keep every feature, with a tiny model, a tiny task, and no parallel size above 2."""
    sizes = {name: min(getattr(recipe.trainer.parallel, name), 2) for name in ("tp", "cp", "ep", "pp", "vpp")}
    uneven = recipe.trainer.parallel.first_stage_layers
    sizes |= {"first_stage_layers": 3, "last_stage_layers": 1} if uneven else {}
    replica = min(recipe.generator.parallel.tp, 2)
    ranks = max(max(sizes["tp"] * sizes["cp"], sizes["ep"]) * sizes["pp"], replica if place(recipe).colocated else 1)
    overrides = ["launcher=local", "steps=2", f"model={{name: {model}, max_seq_len: 32}}", "env.name=math"]
    overrides += [
        f"data={{train: {digits}, validation: {digits}, holdout: null, overlap: keep, prompt_template: null}}"
    ]
    overrides += ["rollout={prompts_per_step: 2, samples_per_prompt: 32, max_new_tokens: 6}", "weights.bucket_mb=0.5"]
    lr = 1e-4 if recipe.rollout.max_age else 1e-3  # with old batches, what was learnt meanwhile counts as an error
    overrides += [f"trainer={{nodes: 1, gpus_per_node: {ranks}, parallel: {sizes}, batch_size: 32, lr: {lr}}}"]
    overrides += [f"generator={{nodes: 1, gpus_per_node: {replica}, parallel: {{tp: {replica}}}}}"]
    overrides += [
        "trainer.micro_batch_tokens=192",
        f"generator.vllm.kv_cache_memory_bytes={2**26}",
        "recovery.retries=0",
    ]
    return overrides + ["algorithm.overlong_penalty={max_length: 6, buffer: 3}"] * bool(
        recipe.algorithm.overlong_penalty
    )


@pytest.mark.engines
@pytest.mark.miniatures
@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.long] * (one != ALWAYS)) for one in RECIPES])
def test_a_miniature_trains_two_steps_and_meets_the_recipes_criteria(name, config, run, tmp_path):
    recipe = load_config(RECIPES[name])
    if "fp8" in name and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if recipe.trainer.transformer_engine and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    model = families.save(tmp_path / "model", MODELS[model_of(recipe)][0])
    if "deepseek" in name:
        families.store_in_fp8(model)
    succeed(RECIPES[name], *miniature(recipe, model, tmp_path / "digits.jsonl"), f"run_dir={run}")
    print(f"{name}: token_mult_prob_error at most {max(errors(run)):.4f}")
    assert [row["grad_norm"] > 0 for row in metrics(run)[1:]] == [True, True]
    verdict = command("verify", run)
    assert verdict.returncode == 0 and verdict.stdout.count("pass ") == 2, verdict.stdout + verdict.stderr
