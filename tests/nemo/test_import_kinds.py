"""`slurm-rl import` on recipes in NeMo RL's format for SFT, DPO, reward models, distillation and PPO."""

import json
from operator import attrgetter

import pytest
import torch

from slurm_rl.algorithms.schedules import learning_rate
from slurm_rl.cli import main
from slurm_rl.config import load_config
from slurm_rl.config.algorithm import Critic, Distillation
from slurm_rl.data.examples import example_of

COMMON = """
policy:
  model_name: me/student
  tokenizer: {name: "${..model_name}"}
  train_global_batch_size: 8
  max_total_sequence_length: 600
  max_grad_norm: 1.0
  automodel_cfg: {enabled: true, tensor_parallel_size: 2}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 4.0e-5, weight_decay: 0.05}}
cluster: {gpus_per_node: 4, num_nodes: 2}
"""
LOOP = "max_num_epochs: 2, max_num_steps: 20, val_period: 5, seed: 7"
OFFLINE = f"{LOOP}, val_batches: 3, val_global_batch_size: 16, val_micro_batch_size: 1"
SAMPLED = f"{LOOP}, num_prompts_per_step: 16, num_generations_per_prompt: 1"
PROMPTS = "data: {train: {dataset_name: DeepScaler}, validation: {dataset_name: AIME2024}}"
PAIRS = "data: {train: {dataset_name: Tulu3Preference}}"
GENERATION = 'generation: {temperature: 1.0, max_new_tokens: "${..max_total_sequence_length}"}'
RECIPES = {
    "sft": f"""
sft: {{{OFFLINE}}}
checkpointing: {{enabled: true, metric_name: "val:val_loss", higher_is_better: false, keep_top_k: 2, save_period: 5}}
data: {{add_bos: true, add_generation_prompt: true, train: {{dataset_name: tulu3_sft_mixture}}}}
""",
    "dpo": f"""
dpo: {{{OFFLINE}, reference_policy_kl_penalty: 0.3, preference_loss_weight: 1, sft_loss_weight: 0,
      preference_average_log_probs: false, sft_average_log_probs: "${{.preference_average_log_probs}}"}}
{PAIRS}
""",
    "rm": f"""
rm: {{{OFFLINE}}}
policy: {{reward_model_cfg: {{enabled: true, reward_model_type: bradley_terry}}}}
{PAIRS}
""",
    "distillation": f"""
distillation: {{{SAMPLED}, topk_logits_k: 32}}
loss_fn: {{kl_type: forward, mixed_kl_weight: 0.5, zero_outside_topk: false}}
policy: {{{GENERATION}}}
teacher: {{model_name: me/teacher, max_grad_norm: 1.0, automodel_cfg: {{enabled: true, tensor_parallel_size: 2}}}}
{PROMPTS}
""",
    "ppo": f"""
ppo: {{{SAMPLED}, ppo_epochs: 2, critic_ppo_epochs: "${{.ppo_epochs}}", policy_training_start_step: 3,
      adv_estimator: {{name: gae, gae_lambda: 0.9, gae_gamma: 0.99, normalize_advantages: true}}}}
loss_fn: {{reference_policy_kl_penalty: 0.0, ratio_clip_max: 0.3}}
value_loss_fn: {{scale: 1.0, cliprange: 0.4}}
policy: {{{GENERATION}}}
value:
  model_name: ${{policy.model_name}}
  max_grad_norm: 1.0
  reward_model_cfg: {{enabled: true, reward_model_type: regression}}
  optimizer: {{name: torch.optim.AdamW, kwargs: {{lr: 7.0e-5, weight_decay: 0.05}}}}
{PROMPTS}
""",
}
OWN = "data.train.dataset_name=ResponseDataset data.train.data_path=rows.jsonl data.train.input_key=q"
MEGATRON = (
    "policy.megatron_cfg={enabled:true,optimizer:{lr:1e-5,min_lr:2e-6,clip_grad:1}} policy.automodel_cfg.enabled=false"
)
MEGATRON += " policy.megatron_cfg.scheduler={lr_warmup_iters:4,lr_warmup_init:1e-6,lr_decay_iters:40}"
STYLE = "policy.megatron_cfg.scheduler"


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Imports a kind's recipe with overrides, beside a file of 100 rows. Returns the status and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"q": "1+1", "output": "2"}\n' * 100)
    (tmp_path / "common.yaml").write_text(COMMON)

    def call(kind, *overrides):
        (tmp_path / "theirs.yaml").write_text(f"defaults: common.yaml\n{RECIPES[kind]}")
        status, (out, err) = main(["import", "theirs.yaml", *overrides]), capsys.readouterr()
        (tmp_path / "ours.yaml").write_text(out)
        return status, err

    return call


@pytest.fixture
def imported(run):
    """The new config, and the keys that the warnings begin with."""

    def call(kind, *overrides):
        status, err = run(kind, *overrides)
        assert status == 0, err
        return load_config("ours.yaml"), [line.split()[1].rstrip(":") for line in err.splitlines()[1:]]

    return call


@pytest.mark.parametrize(
    ("kind", "base"),
    [("sft", "sft"), ("dpo", "dpo"), ("rm", "reward-model"), ("distillation", "distill"), ("ppo", "ppo")],
)
def test_each_kind_trains_as_our_base_config_does(imported, tmp_path, kind, base):
    config, warnings = imported(kind)
    teacher = "teacher: {name: me/teacher}" * (kind == "distillation")
    ours = f"extends: base/{base}\nmodel: {{name: me/student}}\ndata: {{train: rows.jsonl}}\n{teacher}"
    (tmp_path / "own.yaml").write_text(ours)
    what = attrgetter("data.kind", "algorithm.loss", "algorithm.reduction", "generates")
    assert what(config) == what(load_config("own.yaml")) and not config.algorithm.kl_coef
    assert (config.steps, config.seed, config.batch_size, config.model.max_seq_len) == (20, 7, 8, 600)
    assert (config.trainer.nodes, config.trainer.parallel.tp, config.trainer.lr) == (2, 2, 4e-5)
    assert warnings == ["teacher"] * (kind == "distillation")


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("sft", "", {"validation.max_prompts": 48, "validation.every": 5, "checkpoint.keep_best": 2}),
        (
            "sft",
            "sft.val_batches=-1 data.max_input_seq_length=99",
            {"validation.max_prompts": None, "model.max_seq_len": 99},
        ),
        ("sft", "data.train.split_validation_size=0.001", {"data.holdout": 939}),
        (
            "sft",
            f"{OWN} data.train.split=validation data.train.split_validation_size=0.1",
            {"data.holdout": 10, "data.train_split": "train"},
        ),
        ("sft", f"{OWN} sft.max_num_steps=23", {"steps": 23, "trainer.epochs": None}),
        ("sft", f"{OWN} sft.max_num_steps=25", {"trainer.epochs": 2}),
        ("sft", "policy.tokenizer.name=me/chat", {"data.chat_template": True}),
        ("rm", "rm.max_num_steps=-1", {"trainer.epochs": 2, "validates": False}),
        ("dpo", "", {"algorithm.beta": 0.3, "algorithm.length_normalize": False}),
        (
            "dpo",
            "dpo.preference_average_log_probs=true dpo.sft_loss_weight=0.5 dpo.preference_loss_weight=2",
            {"algorithm.length_normalize": True, "algorithm.sft_coef": 0.25},
        ),
        (
            "distillation",
            "",
            {"algorithm.distillation": Distillation(top_k=32, direction="forward"), "teacher.name": "me/teacher"}
            | {"teacher.tp": 2, "rollout.max_new_tokens": None},
        ),
        (
            "distillation",
            "loss_fn.kl_type=mixed loss_fn.mixed_kl_weight=0",
            {"algorithm.distillation.direction": "reverse"},
        ),
        ("distillation", "teacher.automodel_cfg.tensor_parallel_size=8", {"teacher.tp": 4}),
        (
            "ppo",
            "",
            {"algorithm.critic": Critic(lr=7e-5, warmup_steps=3, clip=0.4, gamma=0.99, lam=0.9)}
            | {"trainer.ppo_epochs": 2, "algorithm.clip_high": 0.3},
        ),
        ("ppo", "value_loss_fn.cliprange=null", {"algorithm.critic.clip": None}),
        ("ppo", "ppo.adv_estimator.gae_lambda_policy=1", {"algorithm.critic.lam": 1}),
        ("ppo", f"{MEGATRON} {STYLE}.lr_decay_style=linear", {"trainer.warmup_steps": 2, "trainer.schedule_steps": 20}),
        (
            "sft",
            f"{MEGATRON} {STYLE}.lr_decay_style=cosine",
            {"trainer.lr_schedule": "cosine", "trainer.min_lr": 2e-6, "trainer.schedule_steps": 40},
        ),
        (
            "sft",
            f"{MEGATRON} {STYLE}.lr_decay_style=WSD {STYLE}.lr_wsd_decay_iters=6",
            {"trainer.lr_schedule": "wsd", "trainer.decay_steps": 6, "trainer.warmup_steps": 4},
        ),
        ("sft", f"{MEGATRON} {STYLE}.lr_warmup_init=0.99999e-5", {"trainer.warmup_steps": 0}),
    ],
)
def test_a_setting_is_carried_over(imported, kind, text, expected):
    config, _ = imported(kind, *text.split())
    assert {key: attrgetter(key)(config) for key in expected} == expected


@pytest.mark.parametrize(
    ("kind", "text", "keys"),
    [
        ("sft", "data.add_generation_prompt=false data.add_eos=false", "data.add_generation_prompt data.add_eos"),
        ("sft", "policy.tokenizer.chat_template=Q:{{messages}}", "policy.tokenizer.chat_template"),
        ("sft", "data.train.system_prompt_file=rows.jsonl", "data.train.system_prompt_file"),
        ("sft", "data.train.prompt_file=rows.jsonl", "data.train.prompt_file"),
        ("sft", f"{OWN} data.train.data_path=me/rows", "sft.max_num_epochs"),
        ("sft", f"{OWN} data.train.data_path=me/rows sft.max_num_steps=1000000", "sft.max_num_steps"),
        ("sft", f"{OWN} data.train.input_key=null", "data.train"),
        ("sft", "checkpointing.higher_is_better=true", "checkpointing.higher_is_better"),
        ("sft", f"{MEGATRON} {STYLE}.lr_decay_style=WSD", f"{STYLE}.lr_wsd_decay_style"),
        ("sft", "policy.scheduler={name:torch.optim.lr_scheduler.StepLR}", "policy.scheduler"),
        ("dpo", "dpo.sft_loss_weight=0.1", "dpo.sft_loss_weight"),
        ("dpo", "dpo.sft_loss_weight=0.1 dpo.preference_average_log_probs=true", ""),
        ("dpo", "dpo.preference_loss_weight=0", "dpo.preference_loss_weight"),
        (
            "dpo",
            "data.train={dataset_name:BinaryPreferenceDataset,data_path:rows.jsonl,chosen_key:rejected}",
            "data.train.chosen_key",
        ),
        ("rm", "policy.reward_model_cfg.reward_model_type=regression", "policy.reward_model_cfg.reward_model_type"),
        ("distillation", "loss_fn.kl_type=mixed", "teacher loss_fn.kl_type"),
        ("distillation", "loss_fn.zero_outside_topk=true", "teacher loss_fn.zero_outside_topk"),
        ("ppo", "value.model_name=me/other value_loss_fn.scale=0.5", "value_loss_fn.scale value.model_name"),
        ("ppo", "value.optimizer.kwargs.weight_decay=0", "value"),
        ("ppo", "policy.automodel_cfg.lora_cfg.enabled=true", "value"),
        ("ppo", "value.scheduler={name:torch.optim.lr_scheduler.LinearLR,kwargs:{start_factor:0.1}}", "value"),
        ("ppo", "ppo.critic_ppo_epochs=5", "ppo.critic_ppo_epochs"),
        ("ppo", "ppo.adv_estimator.gae_lambda_value=1", "ppo.adv_estimator"),
        ("ppo", "ppo.adv_estimator.normalize_advantages=false", "ppo.adv_estimator.normalize_advantages"),
        ("ppo", MEGATRON, f"{STYLE} value"),
        ("ppo", f"{MEGATRON} {STYLE}.lr_decay_style=linear", f"{STYLE} value ppo.policy_training_start_step"),
    ],
)
def test_what_may_change_the_learning_is_listed(imported, kind, text, keys):
    assert imported(kind, *text.split())[1] == keys.split()


WARM = "LinearLR", dict(start_factor=0.1, end_factor=1.0, total_iters=4)
FLAT = "ConstantLR", dict(factor=1.0, total_iters=1000)


@pytest.mark.parametrize(
    ("phases", "milestones"),
    [
        ([WARM], []),
        ([WARM, FLAT], [4]),
        ([("CosineAnnealingLR", dict(T_max=20))], []),
        ([WARM, ("CosineAnnealingLR", dict(T_max=16, eta_min=1e-5))], [4]),
        ([WARM, ("LinearLR", dict(start_factor=1.0, end_factor=0.25, total_iters=10))], [4]),
        ([WARM, FLAT, ("LinearLR", dict(start_factor=1.0, end_factor=0.0, total_iters=6))], [4, 14]),
    ],
)
def test_the_learning_rate_is_that_of_torchs_schedulers(imported, phases, milestones):
    listed = [{"name": f"torch.optim.lr_scheduler.{name}", "kwargs": kwargs} for name, kwargs in phases]
    config, warnings = imported("sft", "policy.scheduler=" + json.dumps([*listed, {"milestones": milestones}]))
    optimizer, schedulers = torch.optim.SGD([torch.zeros(1)], lr=4e-5), torch.optim.lr_scheduler
    each = [getattr(schedulers, name)(optimizer, **kwargs) for name, kwargs in phases]
    scheduler, rates = schedulers.SequentialLR(optimizer, each, milestones), []
    for _ in range(20):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert [learning_rate(step, config.trainer) for step in range(1, 21)] == pytest.approx(rates) and not warnings


def said(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("kind", "entry", "row", "prompt", "replies"),
    [
        (
            "sft",
            "{dataset_name:OpenMathInstruct-2,output_key:generated_solution}",
            dict(problem="1+1", generated_solution="It is 2.", expected_answer="2"),
            "1+1",
            ["It is 2."],
        ),
        (
            "sft",
            "{dataset_name:ResponseDataset,data_path:rows.jsonl}",
            dict(instruction="Add.", input="1+1", output="2"),
            "1+1",
            ["2"],
        ),
        (
            "sft",
            "{dataset_name:openai_format,data_path:rows.jsonl,chat_key:messages}",
            dict(messages=said("1+1", "2")),
            said("1+1"),
            [said("1+1", "2")[1:]],
        ),
        (
            "dpo",
            "{dataset_name:Tulu3Preference}",
            dict(prompt="1+1", chosen=said("1+1", "2"), rejected=said("1+1", "3")),
            said("1+1"),
            [said("1+1", reply)[1:] for reply in "23"],
        ),
        (
            "rm",
            "{dataset_name:BinaryPreferenceDataset,data_path:rows.jsonl,prompt_key:context}",
            dict(context="1+1", chosen="2", rejected="3"),
            "1+1",
            ["2", "3"],
        ),
    ],
)
def test_a_row_gives_the_prompt_and_replies_that_nemo_rl_takes_from_it(imported, kind, entry, row, prompt, replies):
    data = imported(kind, f"data.train={entry}")[0].data
    example = example_of(row, data.kind, data.named()["main"])
    assert (example.prompt, example.replies) == (prompt, replies)


def test_a_chat_template_in_a_file_is_named(imported, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    config, warnings = imported("sft", "policy.tokenizer.chat_template=chat.jinja")
    assert (config.model.chat_template, warnings) == (str(tmp_path / "chat.jinja"), [])


@pytest.mark.parametrize(("kind", "name"), [("sft", "squad"), ("dpo", "HelpSteer3"), ("rm", "PreferenceDataset")])
def test_a_data_set_that_no_layout_reads_is_not_put_into_the_config(run, kind, name):
    status, err = run(kind, f"data.train.dataset_name={name}", "data.train.data_path=rows.jsonl")
    assert status == 2 and "; save " in err and "needs train" in err
