"""Whole runs of SFT, DPO, a reward model, distillation and PPO, with the models that a job hosts, and in stages."""

import json
import shutil
import statistics

import pytest
import torch
import transformers

import tiny
from jobs import (
    ONE_AND_ONE,
    ROOT,
    SLURM,
    attempt,
    command,
    job_of,
    launch,
    metrics,
    process,
    queue,
    succeed,
    until,
    with_fault,
)
from slurm_rl import slurm as ask
from slurm_rl.config.env import Reward
from slurm_rl.coordinator.stored import read_batches
from slurm_rl.data.tasks import Task
from slurm_rl.rewards.models import Judge
from slurm_rl.rundir.run import RunDir
from slurm_rl.types import array_from_text

pytestmark = pytest.mark.engines
CLOSE = 0.1 if torch.cuda.is_available() else 1e-4  # BF16 or FP32
SMALL_CACHE = f"vllm.kv_cache_memory_bytes={2**26}"
FIGURE = {"ppo": "value_loss", "distill": "teacher_kl"}


@pytest.fixture
def folder(tmp_path, models, monkeypatch):
    """The example's configs, with problems that the tiny model can read."""
    shutil.copytree(ROOT / "examples" / "stages", tmp_path, dirs_exist_ok=True)
    rows = [f"say {word} {digit},{digit},{digit},{word}" for word in tiny.WORDS[20:24] for digit in range(10)]
    (tmp_path / "problems.csv").write_text("\n".join(["question,answer,chosen,rejected", *rows]))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def small(model=None):
    return ["data={holdout: 8, system_prompt: null}", "trainer.lr=2e-3", *([f"model.name={model}"] if model else [])]


def last_word(run, seconds=600):
    """Waits for the run to end, and says how it did."""

    def ended():
        outcomes = (one.outcome for one in RunDir(run).attempts()[-1:])
        return next((one for one in outcomes if one and not one.continues), None)

    return until(ended, seconds).message


def reason(job):
    return set(ask.ask("squeue", "--noheader", f"--jobs={job}", "--format=%r").split())


@pytest.mark.long
@pytest.mark.usefixtures("slurm")
def test_sft_grpo_and_distillation_are_queued_at_once_and_follow_each_other(folder, models):
    sft, grpo, distill = (folder / "runs" / name for name in ("sft", "grpo", "distill"))
    sampling = [*ONE_AND_ONE, f"generator.{SMALL_CACHE}", "rollout={prompts_per_step: 4, max_new_tokens: 3}"]
    sampling += ["rollout.save_batches=true", "validation={every: 100, samples_per_prompt: 1}"]
    own = [*SLURM, "trainer={gpus_per_node: 1, epochs: 15, batch_size: 8}", "validation.every=20"]
    first = job_of(succeed("sft.yaml", *small(models["tied"]), *own).stdout)
    second = job_of(succeed("grpo.yaml", *small(), *sampling, "steps=2", "--after", sft).stdout)
    own = ["steps=12", "rollout.temperature=0.7", f"teacher.{SMALL_CACHE}", "teacher.replicas=1"]
    third = job_of(succeed("distill.yaml", *small(models["untied"]), *sampling, *own, "--after", grpo).stdout)
    assert len([one for one in queue() if ask.leader(one) == third]) == 3  # the teacher has a component of its own

    until(lambda: len(metrics(sft)) > 2, 300)
    ask.ask("scancel", "--batch", "--signal=USR1", first)
    assert 0 < attempt(sft, 2, 300).job["step"] < 60 and reason(second) == reason(third) == {"JobHeldUser"}
    assert f"waits for {sft}" in " ".join(command("status", grpo).stdout.split())
    assert "finished all 60 steps" in last_word(sft) and [row["step"] for row in metrics(sft)] == list(range(61))
    assert metrics(sft)[-1]["val_loss"] < 0.5 * metrics(sft)[0]["val_loss"]
    assert "finished all 2 steps" in last_word(grpo)

    until(lambda: len(metrics(distill)) > 2, 600)
    process(distill, "replica", "hosted-teacher-0").kill()
    assert "finished all 12 steps" in last_word(distill)
    assert [one.losses() for one in RunDir(distill).attempts()] == [{("hosted-teacher-0", 0)}]
    until(lambda: not queue(), 60)

    assert (
        command("export", sft, "best", "--step=best").returncode == command("export", grpo, "teacher").returncode == 0
    )
    best, teacher = (transformers.LlamaForCausalLM.from_pretrained(name) for name in ("best", "teacher"))
    for episode in read_batches(RunDir(grpo).batch_path(1))[0].episodes:
        (sample,) = episode.samples
        assert sample.logprobs == pytest.approx(
            tiny.reply_logprobs(best, sample.prompt, sample.reply).tolist(), abs=CLOSE
        )
    for episode in (one for step in (1, 12) for one in read_batches(RunDir(distill).batch_path(step))[0].episodes):
        (sample,) = episode.samples
        logits = teacher(torch.tensor([sample.prompt + sample.reply])).logits[0, len(sample.prompt) - 1 : -1]
        rows, logprobs = array_from_text(sample.teacher), (logits.detach() / 0.7).log_softmax(-1)
        assert rows["id"][:, 0].tolist() == sample.reply
        assert rows["logprob"][:, 1:] == pytest.approx(logprobs.topk(16).values.numpy(), abs=CLOSE)
        assert rows["logprob"] == pytest.approx(logprobs.gather(1, torch.tensor(rows["id"]).long()).numpy(), abs=CLOSE)
    assert metrics(distill)[-1]["teacher_kl"] < 0.8 * metrics(distill)[1]["teacher_kl"]


@pytest.mark.usefixtures("slurm")
def test_a_stage_never_starts_after_a_run_that_failed(folder, models):
    sft, grpo = (folder / "runs" / name for name in ("sft", "grpo"))
    idle = [*with_fault("idle"), "trainer.gpus_per_node=1", "recovery.retries=0"]
    succeed("sft.yaml", *small(models["tied"]), *SLURM, *idle)
    refused = launch("grpo.yaml", *small(), *ONE_AND_ONE, "model.name=runs/sft")
    assert refused.returncode == 2 and f"that run has not finished; launch with --after {sft}" in refused.stderr
    second = job_of(succeed("grpo.yaml", *small(), *ONE_AND_ONE, "--after", sft).stdout)
    until(lambda: process(sft, "coordinator") if RunDir(sft).attempts() else None, 120).kill()
    assert "coordinator" in last_word(sft)
    until(lambda: {ask.leader(one) for one in queue()} == {second}, 60)
    assert reason(second) == {"JobHeldUser"} and not RunDir(grpo).attempts()
    refused = launch("grpo.yaml", *small(), *ONE_AND_ONE, "run_dir=other", "--after", sft)
    assert refused.returncode == 2 and "that run is failed" in refused.stderr

    ask.release(second)  # by hand, and too early
    until(lambda: not queue(), 120)
    assert not RunDir(grpo).attempts() and "which has not finished" in RunDir(grpo).log("supervisor").read_text()


def test_ppo_trains_on_a_judge_and_on_the_reward_model_that_an_earlier_run_made(folder, models):
    succeed("reward-model.yaml", *small(models["tied"]), "trainer={epochs: 3, batch_size: 8}")
    rows = metrics(folder / "runs" / "reward-model")
    assert rows[-1]["val_accuracy"] == pytest.approx(1) and rows[-1]["val_loss"] < 0.5 * rows[0]["val_loss"]
    assert "val_accuracy 1.0000" in " ".join(command("status", "runs/reward-model").stdout.split())
    planned = json.loads(command("plan", "runs/reward-model", "--json").stdout)
    assert planned["phases"]["train_s"] == statistics.median(row["train_s"] for row in rows[2:])
    assert "trains on pairs and samples no replies" in command("rollouts", "runs/reward-model").stderr
    assert (
        command("report", "runs/reward-model").returncode == 0
        and "val_accuracy" in (folder / "report.html").read_text()
    )
    judge = tiny.save_model(folder / "judge", tied=False, seed=3)
    config = {
        "extends": "base/ppo",
        "launcher": "local",
        "steps": 3,
        "model": {"name": str(models["tied"]), "max_seq_len": 16},
        "data": {"train": "problems.csv"},
        "judge": {"name": "judge", "rubric": "say {answer}", "max_new_tokens": 4},
        "reward_model": {"name": "runs/reward-model"},
        "env": {"rewards": [{"name": "judge"}, {"name": "reward_model", "weight": 0.5}]},
        "rollout": {"prompts_per_step": 8, "max_new_tokens": 3, "save_batches": True},
        "algorithm": {"critic": {"warmup_steps": 1, "lr": 1e-3}},
        "trainer": {"lr": 1e-3, "warmup_steps": 2},
    }
    (folder / "ppo.yaml").write_text(json.dumps(config))
    succeed("ppo.yaml", *(f"{one}.{SMALL_CACHE}" for one in ("generator", "judge", "reward_model")))
    run, tokenizer = RunDir(folder / "runs" / "ppo"), tiny.tokenizer()
    rows = metrics(run.path)
    assert [row["grad_norm"] > 0 for row in rows] == [False, True, True] and rows[1]["kl"] == pytest.approx(
        0, abs=CLOSE**2
    )
    assert [row["lr"] for row in rows] == pytest.approx([0, 1e-4, 5.5e-4])
    assert rows[0]["value"] == 0 != rows[1]["value"] and all(row["critic_grad_norm"] > 0 for row in rows)

    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(run.exported_path("reward-model"))
    judging, asking = transformers.LlamaForCausalLM.from_pretrained(judge), Judge(run.config(), judge, None)
    for episode in read_batches(run.batch_path(1))[0].episodes:
        (sample,) = episode.samples
        question, reply = (
            tokenizer.decode(sample.prompt[2:-1]),
            tokenizer.decode(sample.reply, skip_special_tokens=True),
        )
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        score = scorer(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        request = asking.request(Reward(name="judge"), Task(question, question[-1]), reply)
        reasoned = judging.generate(torch.tensor([request]), max_new_tokens=4, do_sample=False)[0].tolist()
        cued = request + [one for one in reasoned[len(request) :] if one != tiny.EOS] + [tiny.WORDS.index("<unk>")]
        chances = judging(torch.tensor([cued])).logits[0, -1, [tiny.WORDS.index(one) for one in "12345"]].softmax(0)
        verdict = (chances @ torch.linspace(0, 1, 5)).item()
        assert episode.figures == pytest.approx({"rewards/judge": verdict, "rewards/reward_model": score}, abs=CLOSE)
        assert episode.reward == pytest.approx(verdict + score / 2, abs=CLOSE)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["sft", "dpo", "reward-model"])
def test_a_run_on_data_that_is_continued_equals_an_unbroken_one(folder, models, kind):
    same = [f"{kind}.yaml", *small(models["tied"]), "trainer={batch_size: 6, schedule_steps: 9}", "validation.every=3"]
    succeed(*same, "steps=4"), succeed(*same, "steps=9"), succeed(*same, "steps=9", "run_dir=unbroken")
    ours, theirs = (
        [(row.get("loss"), row.get("grad_norm")) for row in metrics(folder / run)]
        for run in (f"runs/{kind}", "unbroken")
    )
    assert ours == theirs and len(ours) == 10


@pytest.mark.long
@pytest.mark.parametrize("kind", ["ppo", "distill"])
def test_a_continued_run_with_a_critic_or_a_teacher_equals_an_unbroken_one(folder, models, kind):
    (folder / "two.py").write_text(TWO_REWARDS)
    same = [f"base/{kind}", "launcher=local", f"model={{name: {models['tied']}, max_seq_len: 16}}", "trainer.lr=2e-3"]
    same += ["data.train=problems.csv", "rollout={prompts_per_step: 8, max_new_tokens: 4}", f"generator.{SMALL_CACHE}"]
    same += {
        "ppo": ["env.name=two.py:digits", "algorithm.critic={warmup_steps: 1, lr: 1e-3}"],
        "distill": [f"teacher.name={models['untied']}", f"teacher.{SMALL_CACHE}"],
    }[kind]
    succeed(*same, "steps=3"), succeed(*same, "steps=6"), succeed(*same, "steps=6", "run_dir=unbroken")
    ours, theirs = (
        [row[key] for row in metrics(folder / run) if row["step"] for key in ("loss", "grad_norm", FIGURE[kind])]
        for run in (f"runs/{kind}", "unbroken")
    )
    assert ours == pytest.approx(theirs, rel=CLOSE, abs=CLOSE**2) and len(ours) == 18 and all(ours[-3:])


@pytest.mark.long
@pytest.mark.parametrize("placement", ["split", "colocated"])
def test_sft_validates_by_generating_and_by_its_loss(folder, models, placement):
    (folder / "test.jsonl").write_text(json.dumps({"prompt": "say 3", "answer": "3"}))
    own = [
        "data.sources.sums={validation: test.jsonl, answer_key: answer}",
        "validation={generate: true, every: 30, samples_per_prompt: 16}",
    ]
    own += [f"placement={placement}", f"generator.{SMALL_CACHE}", "rollout.max_new_tokens=3", "steps=60"]
    succeed("sft.yaml", *small(models["tied"]), "trainer.batch_size=16", *own)
    first, *_, last = rows = metrics(folder / "runs" / "sft")
    assert last["val_reward"] > first["val_reward"] + 0.5 and last["val_loss"] < first["val_loss"] / 2
    assert [row["step"] for row in rows if "val_reward" in row] == [0, 30, 60]
    assert "sums" in command("eval", "runs/sft").stdout


@pytest.mark.long
def test_each_source_has_its_own_teacher_and_needs_no_reward(folder, models):
    (folder / "more.jsonl").write_text("".join(json.dumps({"prompt": f"say {at}"}) + "\n" for at in range(6)))
    teachers = {"a": tiny.save_model(folder / "a", tied=True, seed=1), "b": models["tied"]}
    sources = {name: {"train": "more.jsonl", "teacher": {"name": str(path)}} for name, path in teachers.items()}
    sources["a"] |= {"holdout": 2}
    own = [f"data.sources={json.dumps(sources)}", f"model={{name: {models['tied']}, max_seq_len: 16}}", "steps=2"]
    succeed(
        "base/distill", "launcher=local", *own, "rollout={prompts_per_step: 4, max_new_tokens: 3, save_batches: true}"
    )
    run = RunDir(folder / "runs" / "distill")
    for episode in read_batches(run.batch_path(1))[0].episodes:
        teacher, (sample,) = transformers.LlamaForCausalLM.from_pretrained(teachers[episode.source]), episode.samples
        theirs = tiny.reply_logprobs(teacher, sample.prompt, sample.reply).tolist()
        assert array_from_text(sample.teacher)["logprob"][:, 0] == pytest.approx(theirs, abs=CLOSE)
    assert (
        all("val_loss" in metrics(run.path)[at] for at in (0, 2))
        and not {"reward", "val_reward"} & metrics(run.path)[2].keys()
    )
    for split in "train", "validation":
        shown = command("rollouts", run.path, f"--split={split}").stdout
        assert "no reward" in shown and "reward 0" not in shown
    assert command("replay", run.path, 2).returncode == 0
    assert metrics(run.path / "replay-2")[-1]["loss"] == pytest.approx(metrics(run.path)[-1]["loss"], rel=1e-5)


TWO_REWARDS = """
def letters(reply): return len(reply)
def digits(reply): return sum(map(str.isdigit, reply))
"""


@pytest.mark.long
@pytest.mark.parametrize(("base", "loss", "by"), [("gdpo", "sapo", "sequence"), ("reinforce-pp", "dppo", "token")])
def test_a_run_with_another_advantage_and_loss_follows_their_formulas(folder, models, base, loss, by):
    (folder / "two.py").write_text(TWO_REWARDS)
    own = ["launcher=local", "steps=1", f"model={{name: {models['tied']}, max_seq_len: 16}}", "data.train=problems.csv"]
    own += ["env.rewards=[{name: 'two.py:letters', weight: 0.5}, {name: 'two.py:digits'}]", f"generator.{SMALL_CACHE}"]
    own += ["rollout={prompts_per_step: 3, samples_per_prompt: 8, max_new_tokens: 5, save_batches: true}"]
    succeed(f"base/{base}", *own, f"algorithm={{loss: {loss}, reduction: {by}, kl_coef: 0}}")
    run = RunDir(folder / "runs" / base)
    episodes = read_batches(run.batch_path(1))[0].episodes
    terms = torch.tensor([[one.figures[f"rewards/{name}"] for name in ("letters", "digits")] for one in episodes])
    terms, weights = terms.float().view(3, 8, 2), torch.tensor([0.5, 1])
    centred, lengths = terms - terms.mean(1, True), torch.tensor([len(one.samples[0].reply) for one in episodes])
    sums = ((centred / (terms.std(1, keepdim=True) + 1e-6) if base == "gdpo" else centred) @ weights).flatten()
    counted = sums if base == "gdpo" else sums.repeat_interleave(lengths)
    advantages = (sums - counted.mean()) / counted.std()
    assert [one.advantage for one in episodes] == pytest.approx(advantages.tolist(), abs=1e-4)

    logprobs = torch.tensor([value for one in episodes for value in one.samples[0].logprobs])
    losses = {  # where every ratio is 1
        "sapo": -advantages * 2 / torch.where(advantages > 0, 1, 1.05),
        "dppo": -advantages.repeat_interleave(lengths) * logprobs,
    }
    assert metrics(run.path)[-1]["loss"] == pytest.approx(losses[loss].mean().item(), abs=CLOSE)
