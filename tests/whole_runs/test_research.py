"""One run that a notebook starts with the usual settings, and then its evaluation and its branches."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
import transformers

import slurm_rl
import tiny
from jobs import ONE_AND_ONE, command, errors, launch, learnt, metrics, succeed
from slurm_rl.coordinator.stored import read_batches
from slurm_rl.rundir.run import RunDir

pytestmark = pytest.mark.engines

TEMPLATE = tiny.TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }} waa")
SETTINGS = [
    "rollout={top_p: 0.9, top_k: 40, stop: [' wb'], max_new_tokens: 6, temperature: 0.8, save_batches: true}",
    "trainer={lr_schedule: cosine, ppo_epochs: 2, adam_eps: 0.01, precision: fp32, max_grad_norm: 1e6}",
    "algorithm={entropy_coef: 0.05, kl_coef: 0.1}",
    "data={prefill: ' say', skip_hopeless: 0.5}",
    "validation={every: 2, samples_per_prompt: 64, pass_at: [8]}",
    "checkpoint={every: 2, keep: 5}",
    "generator.precision=fp32",
]


@pytest.fixture(scope="module")
def parent(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("research")
    (folder / "own.jinja").write_text(TEMPLATE)
    (folder / "mine.py").write_text("def score(reply, answer): return float(answer in reply.split()[1:])")
    own = [f"model.chat_template={folder}/own.jinja", f"data.validation={folder}/digits.jsonl"]
    own += [f"env.name={folder}/mine.py:score", *SETTINGS]
    config = tiny.save_config(folder, models["tied"])
    run = slurm_rl.submit(slurm_rl.load_config(config, own))
    began = run.status()["state"]
    try:
        with pytest.raises(TimeoutError):
            run.wait(0)
        assert (began, run.wait(800)["state"]) == ("running", "finished")
    finally:
        run.stop()
    return SimpleNamespace(run=run, path=run.path, arguments=[config, *own])


def first_samples(parent):
    episodes = read_batches(RunDir(parent.path).batch_path(1))[0].episodes
    return [(one.samples[0], one.advantage) for one in episodes]


def test_a_notebook_reads_a_runs_metrics_and_rollouts_and_exports_it(parent, tmp_path):
    run = slurm_rl.Run(parent.path)
    assert [row["lr"] for row in run.metrics()[1:]] == pytest.approx([1e-3, 8.535534e-4, 5e-4, 1.464466e-4])
    best = run.rollouts(1, split="train", min_reward=1)
    assert best and all(one["reply"].startswith(" say") and one["turns"][0]["role"] == "user" for one in best)
    assert transformers.AutoTokenizer.from_pretrained(run.export(tmp_path / "out", step=2)).chat_template == TEMPLATE
    with pytest.raises(slurm_rl.InputError, match=r"^--step 3: .* has checkpoints of steps 2, 4"):
        run.export(tmp_path / "other", step=3)
    with pytest.raises(slurm_rl.InputError, match="has 256 positions"):
        slurm_rl.submit(parent.arguments[0], ["model.max_seq_len=999", "trainer.micro_batch_tokens=null"])


def test_prompts_have_the_users_template_and_prefill_and_replies_end_at_a_stop_string(parent):
    spelt = [[[tiny.WORDS[at] for at in part] for part in (one.prompt, one.reply)] for one, _ in first_samples(parent)]
    assert {" ".join(prompt[:4] + prompt[5:]) for prompt, _ in spelt} == {"<s> waa <user> say <assistant> say"}
    stops = [[at for at, word in enumerate(reply, 1) if word.startswith("wb")] for _, reply in spelt]
    assert all(found in ([], [len(reply)]) for found, (_, reply) in zip(stops, spelt, strict=True))
    assert sum(found in ([2], [3], [4]) for found in stops) > 10


def test_two_passes_with_filters_an_entropy_bonus_and_a_kl_penalty_are_those_of_transformers(parent):
    model, samples = tiny.model(tied=True), first_samples(parent)
    initial, adam = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 1e-3, eps=0.01, weight_decay=0)
    filters = transformers.LogitsProcessorList([transformers.TopKLogitsWarper(40), transformers.TopPLogitsWarper(0.9)])

    def outputs(model, sample):
        logits = model(torch.tensor([sample.prompt + sample.reply])).logits[0, len(sample.prompt) - 1 : -1] / 0.8
        tokens = torch.tensor(sample.reply)
        kept = filters(None, logits.detach()).isfinite() | (logits >= logits.gather(1, tokens[:, None]))
        whole, cut = (torch.distributions.Categorical(logits=one) for one in (logits, logits.where(kept, -1e30)))
        return cut.log_prob(tokens), whole.log_prob(tokens), whole.entropy()

    with torch.no_grad():
        before = [outputs(initial, sample) for sample, _ in samples]
    losses, norms = [], []
    for _ in range(2):
        terms = []
        for (sample, advantage), (old, ref, _) in zip(samples, before, strict=True):
            cur, unfiltered, entropy = outputs(model, sample)
            ratio, gap = (cur - old).exp(), ref - unfiltered
            kl = (gap.exp() - 1 - gap) * (cur - cur.detach()).exp()
            terms.append(torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)) + 0.1 * kl - 0.05 * entropy)
        adam.zero_grad()
        (loss := torch.cat(terms).mean()).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.get_total_norm([one.grad for one in model.parameters()]).item())
        adam.step()
    row = metrics(parent.path)[1]
    assert [row["loss"], row["grad_norm"]] == pytest.approx([sum(losses) / 2, sum(norms) / 2], rel=1e-3)
    assert row["trained_sequences"] == 128 and row["kl"] > 0 and max(errors(parent.path)) < 1.001


def test_an_evaluation_of_all_checkpoints_has_no_trainer_and_repeats_the_runs_validations(parent, slurm):
    (data := parent.path.parent / "digits.jsonl").rename(moved := data.with_name("moved.jsonl"))
    try:
        done = command("eval", parent.path, f"data.validation={moved}", "--step=all", "--wait", *ONE_AND_ONE)
    finally:
        moved.rename(data)
    assert done.returncode == 0, done.stderr
    evaluation = RunDir(parent.path / "eval-1")
    found = {step: one["main"]["scores"] for step, one in evaluation.results.read().items()}
    rows = {row["step"]: row for row in metrics(parent.path) if "val_reward" in row}
    assert {step: (one["mean"]["value"], one["pass@8"]["value"]) for step, one in found.items()} == {
        step: (row["val_reward"], row["val_pass@8"]) for step, row in rows.items()
    }
    assert (
        len({row["val_reward"] for row in rows.values()}) > 1 and "step 4  main (4 prompts x 64):  mean" in done.stdout
    )
    replies = list(map(json.loads, (evaluation.results.folder / "step_4.jsonl").read_text().splitlines()))
    assert sum(one["reward"] for one in replies) / 256 == rows[4]["val_reward"] and len(replies) == 256
    assert not [*evaluation.logs.glob("trainer*"), *evaluation.path.glob("evaluated/*")]
    assert command("status", evaluation.path).stdout.count("pass@8") == 3
    assert "is an evaluation" in command("report", evaluation.path, f"--out={evaluation.path}/page.html").stderr


@pytest.mark.long
def test_a_branch_with_the_same_settings_repeats_its_origin_and_the_report_shows_its_lineage(parent, tmp_path):
    succeed(*parent.arguments, f"--from={parent.path}:2")
    branch = parent.path.with_name("run-from-2")
    assert (
        learnt(branch) == learnt(parent.path)
        and "Adam" not in succeed(*parent.arguments, f"--from={parent.path}:2").stdout
    )
    assert (branch / "pass_rates.jsonl").read_text() == (parent.path / "pass_rates.jsonl").read_text()
    ours, theirs = (tiny.tensors(RunDir(one).checkpoints.trainer_path(4)) for one in (branch, parent.path))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert command("report", branch, "--out", tmp_path / "page.html").returncode == 0
    assert f"run-from-2 branched off {parent.path} at step 2" in (tmp_path / "page.html").read_text()


@pytest.mark.long
def test_a_branch_goes_on_at_another_rate(parent, tmp_path):
    own = ["trainer={lr: 1e-4, lr_schedule: constant}", "steps=5", f"run_dir={tmp_path}/lower"]
    succeed(*parent.arguments, *own, f"--from={parent.path}")
    assert [row["lr"] for row in metrics(tmp_path / "lower")[4:]] == pytest.approx([1.464466e-4, 1e-4])


@pytest.mark.parametrize(
    ("step", "override", "message"),
    [
        (":3", "seed=1", "has checkpoints of steps 2, 4"),
        ("", "seed=1", "has trained that far"),
        (":2", "trainer.lora.rank=4", "has another trainer.lora"),
        (":2", "model.name={untied}", "began with another model"),
    ],
)
def test_a_branch_that_could_not_use_the_checkpoint_is_refused(parent, models, tmp_path, step, override, message):
    done = launch(
        *parent.arguments, override.format(**models), f"run_dir={tmp_path}/new", f"--from={parent.path}{step}"
    )
    assert done.returncode == 2 and message in done.stderr and not (tmp_path / "new").exists()


@pytest.mark.long
def test_a_model_is_evaluated_without_training_data(config, run):
    done = command("eval", config, "data.train=null", f"data.validation={config.parent}/digits.jsonl")
    assert done.returncode == 0 and "step 0  main (4 prompts x 1):  mean" in done.stdout, done.stderr
