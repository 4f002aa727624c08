"""What each kind of training accepts, and where the models that a job hosts are put."""

import json

import pytest

import tiny
from jobs import command
from slurm_rl.config import load_config
from slurm_rl.config.load import SHIPPED, with_steps
from slurm_rl.config.placement import place
from slurm_rl.errors import InputError
from slurm_rl.preflight import prepare
from slurm_rl.supervisor.launches import launches


def load(base, *overrides):
    return load_config(f"base/{base}", ["launcher=slurm", "model.name=a/b", "data.train=c/d", *overrides])


@pytest.mark.parametrize("base", sorted(path.stem for path in SHIPPED.glob("configs/base/*.yaml")))
def test_a_base_needs_only_a_model_and_data_and_is_stored_as_it_is(base, tmp_path):
    config = with_steps(load(base, *["teacher.name=e/f"] * (base == "distill")), 1000)
    (tmp_path / "config.yaml").write_text(config.model_dump_json())
    assert load_config(tmp_path / "config.yaml") == config
    assert place(config).roles == ["trainer", *["generator"] * (not config.offline), *["hosted"] * (base == "distill")]


@pytest.mark.parametrize(
    ("base", "overrides", "complaint"),
    [
        ("grpo", "algorithm.loss=sft", "needs data.kind: demonstrations"),
        ("sft", "algorithm.loss=dpo", "needs data.kind: pairs"),
        ("sft", "rollout.prompts_per_step=8", "has no effect with demonstrations; set trainer.batch_size"),
        ("sft", "generator.nodes=2", "has no effect without a generator"),
        ("sft", "env.name=answer_line", "has no effect without a generator"),
        ("sft", "algorithm.kl_coef=0.1", "does not go with demonstrations"),
        ("sft", "validation.generate=true", "data.validation: is required to generate"),
        ("sft", "algorithm.beta=0.5", "has no effect unless algorithm.loss is dpo"),
        ("dpo", "trainer.micro_batch_tokens=4096", "must hold both replies of a pair"),
        ("reward-model", "data.validation=e/f validation.generate=true", "writes no replies"),
        ("distill", "", "teacher.name: is required"),
        ("distill", "teacher.name=e/f rollout.top_p=0.9", "would not filter the teacher"),
        ("distill", "teacher.name=e/f algorithm.distillation.reward_weight=1", "no reward"),
        ("distill", "teacher.name=e/f env.name=math algorithm.distillation.reward_weight=1", "a group of one"),
        ("distill", "teacher.name=e/f teacher.tp=16", "teacher.tp = 16: must be at most a node's GPUs"),
        ("distill", "teacher.name=e/f teacher.vllm.api_key=x", "teacher.vllm.api_key.*the run's secret"),
        ("grpo", "teacher.name=e/f", "has no effect without algorithm.distillation"),
        ("grpo", "env.name=none", "no reward"),
        ("grpo", "env.name=judge", "judge.name: is required"),
        ("grpo", "env.name=judge judge.name=e/f", "judge.rubric: is required"),
        ("grpo", "reward_model.name=e/f", "has no effect unless a reward uses it"),
        ("ppo", "algorithm.advantage=gdpo", "does not go with algorithm.critic"),
        ("ppo", "algorithm.critic.warmup_steps=100", "leaves none of the 100 steps"),
        ("ppo", "algorithm.critic.warmup_steps=60 trainer.warmup_steps=40 trainer.lr_schedule=cosine", "do not fit"),
        ("sapo", "algorithm.clip_high=0.3", "has no effect on sapo"),
        ("gdpo", "algorithm.reward_scaling={}", "which gdpo does not use"),
    ],
)
def test_a_setting_that_does_not_suit_the_kind_is_refused(base, overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        load(base, *overrides.split())


def test_whichever_of_steps_and_epochs_is_set_last_decides(tmp_path):
    assert with_steps(load("sft", "steps=7"), 1000).steps == 7
    assert with_steps(load("sft", "steps=7", "trainer.epochs=2"), 1000).trainer.schedule_steps == 32
    assert with_steps(load("grpo", "trainer.epochs=0.5"), 1000).steps == 8
    with pytest.raises(InputError, match=r"warm-up and decay do not fit.*over 1,000 rows makes 16 steps"):
        with_steps(load("sft", "trainer.warmup_steps=20"), 1000)
    (tmp_path / "both.yaml").write_text("{extends: base/sft, steps: 3, trainer: {epochs: 2}}")
    with pytest.raises(InputError, match="has both steps and trainer"):
        load_config(tmp_path / "both.yaml")


JUDGED = "teacher.name=e/f", "env.name=judge", "judge={name: g/h, rubric: Short., tp: 4}"


@pytest.mark.parametrize(
    ("overrides", "components", "first", "teachers"),
    [
        ("", [(1, 8), (1, 8), (1, 8)], (2, 0, 0), 4),
        ("teacher.replicas=6", [(1, 8), (1, 8), (2, 8)], (2, 0, 0), 6),
        ("launcher.exclusive=false launcher.cpus_per_node=8", [(1, 8), (1, 8), (1, 5)], (2, 0, 0), 1),
        ("placement=colocated", [(1, 8), (1, 8)], (1, 0, 0), 4),
        ("placement=shared", [(3, 8)], (0, 2, 0), 4),
        ("placement=shared trainer.gpus_per_node=2 generator.gpus_per_node=1", [(1, 8)], (0, 0, 3), 1),
        ("launcher=local", [(1, 7)], (0, 0, 2), 1),
    ],
)
def test_every_hosted_replica_has_gpus_of_its_own(overrides, components, first, teachers):
    placement = place(load("distill", *JUDGED, *overrides.split()))
    assert [(one.nodes, one.gpus_per_node) for one in placement.components] == components
    assert (placement.hosted.component, placement.hosted.first_node, placement.hosted.first_gpu) == first
    started = [(node, one) for node in range(placement.hosted.nodes) for one in launches(placement, "hosted", node)]
    assert sorted(one.name for _, one in started) == [
        "hosted-judge-0",
        *(f"hosted-teacher-{at}" for at in range(teachers)),
    ]
    assert len({(node, gpu) for node, one in started for gpu in one.gpus}) == 4 + teachers


def test_sources_with_the_same_teacher_share_its_replicas():
    teachers = {"a": {"name": "e/f"}, "b": {"name": "g/h"}, "c": {"name": "e/f"}, "d": None}
    sources = json.dumps({name: {"train": "c/d", "teacher": teacher} for name, teacher in teachers.items()})
    config = load("distill", "data.train=null", f"data.sources={sources}", "teacher.name=g/h")
    assert config.teachers == {"a": "teacher-a", "b": "teacher", "c": "teacher-a", "d": "teacher"}
    assert {key: model.name for key, model in config.hosted.items()} == {"teacher-a": "e/f", "teacher": "g/h"}


@pytest.mark.parametrize(
    ("change", "overrides", "complaint"),
    [
        (("tokenizer.json", '"say"', '"tell"'), "", "its token 'say' is absent, and the policy's is 6"),
        (
            ("tokenizer.json", '"normalizer": null', '"normalizer": {"type": "Prepend", "prepend": "1 "}'),
            "",
            "other ids",
        ),
        (("config.json", '"max_position_embeddings": 256', '"max_position_embeddings": 16'), "", "16 positions"),
        (("config.json", "CausalLM", "SequenceClassification"), "", "it is a reward model"),
        (None, "teacher.tp=3", "does not divide the 4 attention heads"),
        (None, "teacher.name=missing", "teacher.name = missing: does not exist"),
        (None, "env.name=reward_model reward_model.name=other", "no ...ForSequenceClassification"),
        (None, "env.name=judge judge.name=other judge.rubric=Short.", "more than it has positions"),
        (None, "algorithm.distillation.top_k=101", "it has 100 tokens, fewer than"),
        (None, "env.name=judge judge.name=other judge.rubric=Grade:{response}", "its rubric has {response}, but"),
        (None, "env.name=judge judge.name=other judge.rubric=Is:{{answer}}", "its rubric has {{answer}}, but"),
        (None, r"env.name=judge judge.name=other judge.rubric=\text{one},{x},{answer}", "more than it has positions"),
    ],
)
def test_a_hosted_model_that_cannot_do_its_part_is_named_before_the_queue(
    config, run, monkeypatch, change, overrides, complaint
):
    monkeypatch.chdir(config.parent)
    other = tiny.save_model(config.parent / "other", tied=True)
    if change:
        (other / change[0]).write_text((other / change[0]).read_text().replace(*change[1:]))
    with pytest.raises(InputError, match=complaint):
        prepare(load_config(config, ["algorithm.distillation={}", "teacher.name=other", *overrides.split()]))
    assert not run.exists()


def test_plan_counts_the_critic_and_the_teachers_gpus_and_no_generator_for_sft():
    def plan(base, *overrides):
        own = ["launcher=slurm", "model.name=meta-llama/Llama-3.1-8B-Instruct", "data.train=c/d", "steps=10"]
        done = command("plan", f"base/{base}", *own, *overrides, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    wide = "trainer.parallel.tp=4"
    grpo, ppo, sft = plan("grpo", wide), plan("ppo", wide), plan("sft", "--gpus=16")
    assert ppo["trainer_gib"]["critic"] == sum(
        grpo["trainer_gib"][one] for one in ("weights", "gradients", "optimiser")
    )
    assert ppo["checkpoint_gb"] > 1.9 * grpo["checkpoint_gb"]
    assert sft["gpus"] == 16 and "trainer.nodes=2" in sft["overrides"] and not sft["generator_gib"]
    assert sft["phases"]["generate_s"] == sft["phases"]["sync_s"] == 0 < sft["gpu_hours"]
    assert plan("distill", "teacher.name=e/f", "--gpus=24")["gpus"] == 24


@pytest.mark.parametrize("base", ["sft", "dpo"])
def test_plan_takes_the_lengths_from_the_rows(base, models, tmp_path):
    def plan(model, *options):
        done = command("plan", f"base/{base}", f"model.name={model}", *own, *options, "--json")
        assert done.returncode == 0, done.stderr
        result = json.loads(done.stdout)
        return result["lengths"]["prompt"], result["lengths"]["reply"], any("guess" in one for one in result["notes"])

    replies = [
        {"completion": "1 " * size, "chosen": "1 " * (size + 1), "rejected": "2 " * (size - 1)} for size in (4, 8)
    ]
    rows = [{"prompt": f"say {digit} 3"} | one for digit in range(8) for one in replies]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    own = ["launcher=slurm", f"data={{train: {tmp_path / 'rows.jsonl'}, holdout: null}}", "model.max_seq_len=64"]
    chat = [{"role": "user", "content": "say 1 3"}]
    prompt = len(tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    assert plan(models["tied"]) == (prompt, 6 + 1, False)  # with the end token
    assert plan(models["tied"], "--prompt=9", "--reply=20") == (9, 20, False)
    assert plan("meta-llama/Llama-3.1-8B-Instruct")[2]  # whose tokenizer is not here
