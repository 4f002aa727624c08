"""`slurm-rl import`, on recipes with NeMo RL's keys and the settings of its published runs."""

import pytest
import yaml

from slurm_rl.cli import main
from slurm_rl.config import load_config

BASE = """
grpo:
  {num_prompts_per_step: 64, num_generations_per_prompt: 32, max_num_steps: 10, max_rollout_turns: 1, seed: 42,
   normalize_rewards: true, use_leave_one_out_baseline: true, val_period: 10, max_val_samples: 256, val_batch_size: 256,
   use_dynamic_sampling: false, batch_multiplier: 1, dynamic_sampling_max_gen_batches: 10,
   reward_shaping: {enabled: false, overlong_buffer_length: 128, overlong_buffer_penalty: 1, max_response_length: 512},
   reward_scaling: {enabled: false, source_min: 0.0, source_max: 1.0, target_min: 0.0, target_max: 1.0},
   async_grpo: {enabled: false, max_trajectory_age_steps: 1, in_flight_weight_updates: false}}
loss_fn:
  {reference_policy_kl_penalty: 0.01, reference_policy_kl_type: k3, kl_input_clamp_value: 20.0, ratio_clip_min: 0.2,
   ratio_clip_max: 0.2, ratio_clip_c: null, use_importance_sampling_correction: false, token_level_loss: true}
checkpointing: {enabled: false, checkpoint_dir: results, metric_name: "val:accuracy", keep_top_k: 3, save_period: 10}
policy:
  model_name: Qwen/Qwen3-30B-A3B
  tokenizer:
    name: ${policy.model_name}
  train_global_batch_size: 512
  train_micro_batch_size: 1
  max_total_sequence_length: 4096
  precision: bfloat16
  max_grad_norm: 1.0
  dtensor_cfg: {enabled: false, tensor_parallel_size: 2, activation_checkpointing: true}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 2.0e-6, weight_decay: 0.1, betas: [0.8, 0.95], eps: 1e-7}}
  scheduler:
    - {name: torch.optim.lr_scheduler.LinearLR, kwargs: {start_factor: 0.1, end_factor: 1.0, total_iters: 7}}
    - {name: torch.optim.lr_scheduler.ConstantLR, kwargs: {factor: 1.0, total_iters: 10000}}
    - milestones: [7]
  megatron_cfg:
    enabled: true
    freeze_moe_router: true
    moe_router_dtype: fp64
    optimizer: {optimizer: adam, lr: 3.0e-7, weight_decay: 0.01, clip_grad: "${policy.max_grad_norm}"}
    scheduler: {lr_decay_style: constant, lr_warmup_iters: 50, lr_warmup_init: 3.0e-8}
  sequence_packing:
    enabled: True
    train_mb_tokens: ${mul:${policy.max_total_sequence_length}, ${policy.train_micro_batch_size}}
  generation:
    backend: vllm
    max_new_tokens: ${policy.max_total_sequence_length}
    top_p: 1.0
    vllm_cfg:
      precision: ${policy.precision}
    colocated: {enabled: true, resources: {gpus_per_node: null, num_nodes: null}}
data: {dataset_name: OpenMathInstruct-2, prompt_file: examples/prompts/ask.txt}
logger: {wandb_enabled: false, tensorboard_enabled: true, wandb: {project: mine}}
cluster: {gpus_per_node: 8, num_nodes: 4}
"""
PUBLISHED = {
    "grpo-qwen3-30b-a3b-4n8g-async": """
grpo: {async_grpo: {enabled: true, in_flight_weight_updates: true}}
loss_fn: {use_importance_sampling_correction: true}
policy:
  megatron_cfg: {expert_model_parallel_size: 8, pipeline_model_parallel_size: 2}
  generation:
    vllm_cfg: {tensor_parallel_size: 2, gpu_memory_utilization: 0.8}
    colocated: {enabled: false, resources: {num_nodes: 2, gpus_per_node: 8}}
""",
    "dapo-deepseek-v3-64n8g": """
grpo:
  {num_generations_per_prompt: 8, use_leave_one_out_baseline: false, val_period: 5, use_dynamic_sampling: true,
   batch_multiplier: 3, reward_scaling: {enabled: true, target_min: -1.0},
   reward_shaping: {enabled: true, overlong_buffer_length: 512, max_response_length: 1024}}
loss_fn: {reference_policy_kl_penalty: 0.0, ratio_clip_max: 0.28, ratio_clip_c: 10.0}
policy:
  model_name: deepseek-ai/DeepSeek-V3-0324
  max_total_sequence_length: 1536
  megatron_cfg:
    {tensor_model_parallel_size: 8, context_parallel_size: 4, expert_model_parallel_size: 32,
     pipeline_model_parallel_size: 8, num_layers_in_first_pipeline_stage: 7, num_layers_in_last_pipeline_stage: 6,
     activation_checkpointing: true, optimizer: {lr: 5.0e-07},
     scheduler: {lr_warmup_iters: 13, lr_warmup_init: 5.0e-08}}
  generation: {vllm_cfg: {tensor_parallel_size: 64, enforce_eager: true}}
data: {_override_: true, dataset_name: DAPOMath17K}
env: {math: {math_verify_impl: dapo_math_verify}}
cluster: {num_nodes: 64}
""",
}


@pytest.fixture
def convert(tmp_path, capsys):
    """From the text of a recipe over the base: the exit status, the config's path, and stderr."""
    for folder in "prompts", "configs/recipes":
        (tmp_path / "examples" / folder).mkdir(parents=True)
    ask = "Work through this problem one step at a time, and put the final answer in \\boxed{{}}.\n\n{}"
    ask += "\n\nBegin reasoning."
    (tmp_path / "examples/prompts/ask.txt").write_text(ask)
    (tmp_path / "examples/configs/base.yaml").write_text(BASE)

    def run(text, defaults="../base.yaml"):
        (recipe := tmp_path / "examples/configs/recipes/mine.yaml").write_text(f"defaults: {defaults}\n{text}")
        status, (out, err) = main(["import", str(recipe)]), capsys.readouterr()
        (tmp_path / "ours.yaml").write_text(out)
        return status, tmp_path / "ours.yaml", err

    return run


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_recipe_becomes_the_one_that_is_shipped(convert, name):
    def learning(config):
        left_out = dict.fromkeys(["name", "run_dir", "launcher", "criteria", "timeouts"], True)
        left_out["trainer"] = {"micro_batch_tokens", "recompute_activations"}
        left_out["generator"] = {"gpus_per_node": True, "vllm": {"gpu_memory_utilization"}}
        return config.model_dump(exclude=left_out)

    status, path, warnings = convert(PUBLISHED[name])
    listed = [line.split()[1] for line in warnings.splitlines()[1:]]
    dapo = name.startswith("dapo")  # the shipped one follows the paper where NeMo RL 0.5 does not
    assert status == 0 and listed == ["grpo.reward_shaping.max_response_length:", "grpo.use_dynamic_sampling:"] * dapo
    shipped = load_config(f"performance/{name}", ["algorithm.dynamic_sampling.reward=shaped"] * dapo)
    assert learning(load_config(path)) == learning(shipped)


def test_what_defines_the_update_is_spelt_out_and_memory_limits_are_left_to_the_job(convert):
    status, path, warnings = convert(
        "policy: {train_micro_batch_size: 4, megatron_cfg: {activation_checkpointing: true, optimizer: {lr: 1.0e-6},"
        " scheduler: {lr_warmup_iters: 0}, moe_router_dtype: fp32},"
        " generation: {vllm_cfg: {gpu_memory_utilization: 0.5}, vllm_kwargs: {max_num_seqs: 16}}}"
    )
    written = yaml.safe_load(path.read_text())
    assert (status, warnings) == (0, "") and written["trainer"]["lr"] == 1e-6 and "vllm" not in written["generator"]
    assert written["algorithm"].items() >= dict(baseline="leave_one_out", normalize_std=True, mismatch="none").items()
    assert not written["trainer"].keys() & {"micro_batch_tokens", "recompute_activations"}
    assert "#   policy.megatron_cfg.activation_checkpointing: true" in path.read_text()


def test_ports_and_other_back_ends_are_not_among_the_warnings(convert):
    status, _, warnings = convert(
        "cluster: {master_port_range_low: 1400, master_port_range_high: 1999}\n"
        "grpo: {val_period: -1, val_at_end: true, val_num_generations_per_prompt: 1, val_start_at: -1}\n"
        "policy: {megatron_cfg: {moe_token_dispatcher_type: alltoall, moe_router_dtype: fp32},"
        " generation: {port_range_low: 3000,"
        " val_temperature: 1.0, vllm_cfg: {kv_cache_dtype: auto}, mcore_generation_config: {buffer_size_gb: 10}}}"
    )
    assert (status, warnings) == (0, "")


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        (
            "loss_fn: {use_cispo: true, ratio_clip_min: 1.0, ratio_clip_max: 4.0}",
            "algorithm",
            dict(loss="cispo", clip_low=1, clip_high=4),
        ),
        (
            "policy: {megatron_cfg: {peft: {enabled: true, dim: 16, alpha: 32}}}",
            "trainer",
            dict(lora=dict(rank=16, alpha=32, adapter=None, digest=None), lr=3e-7),
        ),
        ("data: {dataset_name: DeepScaler}", "validation", dict(samples_per_prompt=16)),
        (
            "data: {validation: {dataset_name: AIME2024, repeat: 4}, train: {dataset_name: DeepScaler}}\n"
            "grpo: {val_num_generations_per_prompt: 2}\npolicy: {generation: {val_temperature: 0.6, val_top_p: 0.95}}",
            "validation",
            dict(samples_per_prompt=8, temperature=0.6, top_p=0.95),
        ),
        ("grpo: {val_period: -1}", "data", dict(holdout=None)),
        ("grpo: {adv_estimator: {name: gdpo}}", "algorithm", dict(advantage="gdpo")),
        (
            "grpo: {adv_estimator: {name: reinforce_plus_plus},"
            " reward_shaping: {enabled: true, stop_properly_penalty_coef: 0}}",
            "algorithm",
            dict(advantage="reinforce_pp", overlong_penalty=None),
        ),
        ("loss_fn: {kind: cispo}", "algorithm", dict(loss="cispo")),
        ("loss_fn: {kind: gspo, token_level_loss: null}", "algorithm", dict(loss="gspo", reduction="sequence")),
        (
            "policy: {generation: {top_p: 0.9, top_k: 40, stop_strings: [</answer>]}}",
            "rollout",
            dict(top_p=0.9, top_k=40, stop=["</answer>"]),
        ),
        ("policy: {generation: {top_p: 0.9, top_k: 40, val_top_k: null}}", "validation", dict(top_p=0.9, top_k=None)),
        ("grpo: {max_num_steps: 1000000, max_num_epochs: 2}", "trainer", dict(epochs=2)),
        (
            "data: {dataset_name: gsm8k}",
            "data",
            dict(train="openai/gsm8k", subset="main", validation="openai/gsm8k", validation_split="test"),
        ),
        ("policy: {generation: {max_new_tokens: 100}}", "rollout", dict(max_new_tokens=100)),
        ("loss_fn: {kl_input_clamp_value: null}", "algorithm", dict(kl_input_clamp=None, kl_output_clamp=10)),
        ("loss_fn: {sequence_level_importance_ratios: true, token_level_loss: false}", "algorithm", dict(loss="gspo")),
        (
            "loss_fn: {use_importance_sampling_correction: true, truncated_importance_sampling_ratio: 2}",
            "algorithm",
            dict(mismatch="tis", mismatch_high=2),
        ),
        (
            "policy: {megatron_cfg: {enabled: false}, dtensor_cfg: {enabled: true}}",
            "trainer",
            dict(lr=2e-6, weight_decay=0.1, adam_beta2=0.95, adam_eps=1e-7, warmup_steps=7),
        ),
        (
            "policy: {generation: {colocated: {enabled: false, resources: {gpus_per_node: 2}}}}\n"
            "cluster: {num_nodes: 1}",
            "trainer",
            dict(nodes=1, gpus_per_node=6),
        ),
        ("checkpointing: {enabled: true}", "checkpoint", dict(every=10, keep=1, keep_best=3)),
        ("grpo: {adv_estimator: {normalize_rewards: false}}", "algorithm", dict(normalize_std=False)),
        ("policy: {tokenizer: {chat_template: null}}", "data", dict(chat_template=False)),
        ("policy: {megatron_cfg: {scheduler: {end_weight_decay: 0.1}}}", "trainer", dict(weight_decay=0.1)),
        (
            "policy: {megatron_cfg: {enabled: false}, dtensor_cfg: {lora_cfg: {enabled: true, dim: 4, alpha: 8}}}",
            "trainer",
            dict(lora=dict(rank=4, alpha=8, adapter=None, digest=None)),
        ),
        (
            "data: {_override_: true, train: {dataset_name: OpenMathInstruct-2}, default: {prompt_file: null}}",
            "data",
            dict(train="nvidia/OpenMathInstruct-2", prompt_template=None),
        ),
        ("grpo: {val_period: 0}", "data", dict(holdout=None)),
        ("data: {dataset_name: DeepScaler}", "data", dict(validation="HuggingFaceH4/aime_2024", holdout=None)),
        (
            "data: {dataset_name: ResponseDataset, train_data_path: a.jsonl, val_data_path: me/held}",
            "data",
            dict(train_split="train", validation="me/held", validation_split="train"),
        ),
        (
            "data: {dataset_name: ResponseDataset, train_data_path: me/mine, input_key: q}",
            "data",
            dict(train="me/mine", prompt_key="q", answer_key="output"),
        ),
    ],
)
def test_a_setting_is_carried_over(convert, text, key, expected):
    status, path, warnings = convert(text)
    assert status == 0, warnings
    assert getattr(load_config(path), key).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("grpo: {max_num_epochs: 1, use_dynamic_sampling: true}", "grpo.max_num_epochs: 1 (with dynamic sampling"),
        ("policy: {max_grad_norm: null}", "policy.max_grad_norm: null (the gradient is always clipped"),
        ("grpo: {adv_estimator: {name: opd}}", 'grpo.adv_estimator.name: "opd" (advantages are GRPO'),
        ("grpo: {adv_estimator: {name: gdpo}}", "list a function for each in env.rewards"),
        ("grpo: {adv_estimator: {name: gdpo}}", "gdpo always takes the mean and the std of the whole group"),
        ("grpo: {adv_estimator: {name: gdpo}, reward_scaling: {enabled: true}}", "reward_scaling.enabled: true (gdpo"),
        ("grpo: {adv_estimator: {name: reinforce_plus_plus, minus_baseline: false}}", "minus_baseline: false ("),
        ("loss_fn: {use_kl_in_reward: true}", "loss_fn.use_kl_in_reward: true (the KL penalty is a term of the loss"),
        ("policy: {megatron_cfg: {scheduler: {lr_decay_style: inverse-square-root}}}", 'square-root" ('),
        ("policy: {megatron_cfg: {scheduler: {lr_warmup_init: 0}}}", "lr_warmup_init: 0 ("),
        ("policy: {megatron_cfg: {freeze_moe_router: false}}", "freeze_moe_router: false ("),
        ("policy: {megatron_cfg: {peft: {enabled: true, target_modules: [linear_qkv]}}}", "peft.target_modules: ["),
        ("policy: {megatron_cfg: {peft: {enabled: true, dropout: 0.1}}}", "peft.dropout: 0.1"),
        ("grpo: {reward_shaping: {enabled: true}}", "stops growing at 512 tokens here, and NeMo RL's grows up to 4096"),
        ("grpo: {reward_shaping: {enabled: true, stop_properly_penalty_coef: 0.0}}", "stop_properly_penalty_coef: 0.0"),
        ("data: {prompt_file: gone.txt}", 'data.prompt_file: "gone.txt" (no folder above'),
        ("loss_fn: {of_a_later_release: {enabled: true}}", "loss_fn.of_a_later_release.enabled: true"),
        ('"a\\nsteps": "b\\nsteps: 3"', 'a\\nsteps: "b\\nsteps: 3"'),
    ],
)
def test_what_may_change_the_learning_is_listed_first(convert, text, line):
    status, path, warnings = convert(text)
    assert status == 0 and line in warnings and path.read_text().startswith(warnings) and load_config(path).steps == 10
    assert "grpo.val_batch_size: 256" in path.read_text() and "val_batch_size" not in warnings


LISTS = """
data:
  _override_: true
  use_multiple_dataloader: false
  num_prompts_per_dataloader: 16
  default: {prompt_file: examples/prompts/ask.txt, processor: math_hf_data_processor, env_name: math}
  train:
    - {dataset_name: OpenMathInstruct-2, split_validation_size: 0.01, seed: "${grpo.seed}"}
    - {data_path: mine.jsonl, input_key: q, prompt_file: null, split_validation_size: 0.1, filter: hard}
  validation:
    - {dataset_name: ResponseDataset, data_path: me/held, subset: small}
    - {dataset_name: DAPOMathAIME2024, repeat: 4}
"""


def test_lists_of_data_sets_become_sources_and_each_difference_is_listed(convert):
    status, path, warnings = convert(LISTS)
    open_math, mine, held, aime = load_config(path).data.named().values()
    assert status == 0 and (open_math.train_split, open_math.holdout) == ("train_1M", 10_000)
    assert (mine.train, mine.prompt_key, mine.prompt_template, mine.holdout) == ("mine.jsonl", "q", None, None)
    assert (held.validation, held.subset, held.validation_split) == ("me/held", "small", "train")
    assert "\\boxed{}.\n\n{prompt}" in held.prompt_template and held.prompt_template == open_math.prompt_template
    assert (aime.validation, aime.prompt_key, aime.prompt_template) == ("BytedTsinghua-SIA/AIME-2024", None, None)
    assert [line.split()[1] for line in warnings.splitlines() if " data." in line] == [
        *("data.default.prompt_file:", "data.validation:", "data.train:", "data.train.1.split_validation_size:"),
        "data.train.1.filter:",
    ]


def test_data_sets_for_validation_are_left_out_if_it_is_off(convert):
    status, path, _ = convert(LISTS + "grpo: {val_period: 0}")
    sources = load_config(path).data.named().values()
    assert status == 0 and [(one.validation, one.holdout) for one in sources] == [(None, None)] * 2


def test_a_config_that_needs_mending_is_written_all_the_same(convert):
    status, path, warnings = convert("data: {dataset_name: Unheard}")
    assert status == 2 and "name its files in data.train" in warnings and "needs mending: data" in warnings
    assert yaml.safe_load(path.read_text())["model"]["name"] == "Qwen/Qwen3-30B-A3B"


DOUBLING = "".join(f"a{at}: ${{a{at + 1}}}${{a{at + 1}}}\n" for at in range(40)) + "a40: x\ngrpo: {seed: '${a0}'}"


@pytest.mark.parametrize(
    ("text", "defaults", "message"),
    [
        ("", "mine.yaml", "defaults: form a loop"),
        ("", "[../base.yaml, gone.yaml]", "gone.yaml: cannot be read"),
        ("sft: {max_num_steps: 3}", "null", "lacks policy.train_global_batch_size"),
        ("eval: {seed: 3}", "null", "lacks one of the sections grpo, ppo"),
        ("sft: {max_num_steps: 3}", "../base.yaml", "has both grpo and sft"),
        ("grpo: {seed: '${...grpo.val_period}'}", "../base.yaml", "cannot work out ${...grpo.val_period}"),
        ("grpo: {seed: '${grpo.seed}'}", "../base.yaml", "grpo.seed: its interpolations form a loop"),
        (DOUBLING, "../base.yaml", "are too many"),
        ("grpo: {seed: '${oc.env:HOME}'}", "../base.yaml", "cannot work out ${oc.env:HOME}"),
        ("grpo: {seed: '${nowhere}'}", "../base.yaml", "cannot work out ${nowhere}"),
        ("data: {_override_: true, train: [{data_path: 3}]}", "../base.yaml", "is not what NeMo RL takes"),
        ("policy: {generation: {max_new_tokens: many}}", "../base.yaml", "is not what NeMo RL takes"),
    ],
)
def test_a_recipe_that_cannot_be_read_says_why(convert, text, defaults, message):
    status, path, warnings = convert(text, defaults)
    assert status == 2 and message in warnings and not path.read_text()
