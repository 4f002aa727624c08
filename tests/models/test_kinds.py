"""SFT, DPO, a reward model, distillation and PPO on trainer ranks in every layout, against TRL and transformers."""

import dataclasses
import functools
import os
import pickle
import random
import subprocess
import sys
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

import families
import tiny
from families import assert_close, gradients
from jobs import SUPPORT
from slurm_rl.config.algorithm import Algorithm, Critic, Distillation
from slurm_rl.config.data import Reading
from slurm_rl.config.schema import Lora, Trainer, TrainerParallel
from slurm_rl.data.examples import example_of
from slurm_rl.data.transcripts import Transcriber
from slurm_rl.models import load_spec
from slurm_rl.types import TEACHER, Episode, array_as_text
from slurm_rl.weights import export

pytestmark = pytest.mark.engines

LAYOUTS = {  # ranks, sizes, and a family
    "one": (1, {}, "llama"),
    "dp": (2, {}, "qwen2"),
    "tp": (2, dict(tp=2), "gemma3_text"),
    "cp": (2, dict(cp=2), "qwen2"),
    "ep": (2, dict(ep=2), "qwen3_moe"),
    "vpp": (2, dict(pp=2, vpp=2), "qwen2"),
    "all": (8, dict(tp=2, cp=2, ep=2, pp=2), "qwen3_moe"),
}
CLASSIFIERS = [family for family in families.SETTINGS if family != "qwen3_5_moe"]  # which transformers has none for
CHOSEN = os.environ.get("LAYOUTS", ",".join(LAYOUTS)).split(",")
TRAINER = Trainer(precision="fp32", micro_batch_tokens=80, lr=0.01, adam_eps=0.01, max_grad_norm=1e6)
CRITIC, TEMPERATURE, TOP_K = Critic(lr=0.003, gamma=0.9, lam=0.8, clip=None), 0.7, 5
ALGORITHMS = {
    "sft": Algorithm(loss="sft", kl_coef=0),
    "dpo": Algorithm(loss="dpo", reduction="sequence", beta=0.3, kl_coef=0),
    "reward_model": Algorithm(loss="reward_model", reduction="sequence", kl_coef=0),
    "sampled": Algorithm(distillation=Distillation(weight=0.5, reward_weight=2), kl_coef=0),
    "top_k": Algorithm(distillation=Distillation(weight=0.5, reward_weight=2, top_k=TOP_K), kl_coef=0),
    "ppo": Algorithm(critic=CRITIC, kl_coef=0),
}

rng = random.Random(0)


def message(role, words):
    return [{"role": role, "content": " ".join(rng.choices(tiny.WORDS[6:], k=words))}]


ROWS = [
    {"prompt": message("user", one), "chosen": message("assistant", two), "rejected": message("assistant", three)}
    for one, two, three in [(20, 12, 3), (1, 1, 9), (5, 25, 14), (9, 2, 2), (3, 7, 30)]
]
SAMPLED = [
    tiny.episode(*(rng.choices(range(tiny.VOCAB), k=length) for length in lengths), rng.gauss(0, 1))
    for lengths in [(30, 45), (3, 9), (1, 1), (12, 20), (7, 30)]
]


def tokenizer():
    made = tiny.tokenizer(tiny.CHAT_TEMPLATE)
    made.pad_token = made.eos_token  # so that a reward model has to pass over the last token
    return made


@functools.cache
def teacher_logprobs():
    teacher, samples = families.model("llama", seed=7), (episode.samples[0] for episode in SAMPLED)
    logits = (teacher(torch.tensor([one.prompt + one.reply])).logits[0, len(one.prompt) - 1 : -1] for one in samples)
    return [(one / TEMPERATURE).log_softmax(-1).detach() for one in logits]


def episodes(kind, folder):
    if kind in ("sft", "dpo", "reward_model"):
        transcriber = Transcriber(tokenizer(), Reading(), folder, scores=kind == "reward_model")
        reading, rows = (
            Reading(answer_key="chosen" if kind == "sft" else None),
            "demonstrations" if kind == "sft" else "pairs",
        )
        return [Episode(transcriber.samples(example_of(row, rows, reading))) for row in ROWS]
    if kind == "ppo":
        return SAMPLED
    taught = []
    for episode, logprobs in zip(SAMPLED, teacher_logprobs(), strict=True):
        (sample,), top = episode.samples, logprobs.topk(TOP_K * (kind == "top_k")).indices
        rows = np.empty((ids := torch.cat([torch.tensor(sample.reply)[:, None], top], dim=1)).shape, TEACHER)
        rows["id"], rows["logprob"] = ids, logprobs.gather(1, ids)
        taught.append(dataclasses.replace(episode, samples=[dataclasses.replace(sample, teacher=array_as_text(rows))]))
    return taught


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    for family in families.SETTINGS:
        families.save(root / family, family)

    def case(kind, family, steps=2, load=None, rests=False, **changes):
        settings = dict(trainer=TRAINER.model_copy(update=changes), algorithm=ALGORITHMS[kind], family=None)
        settings["temperature"] = TEMPERATURE if kind in ("sampled", "top_k") else 1.0
        samples = episodes(kind, root / family)
        return SimpleNamespace(model=root / family, steps=steps, load=load, rests=rests, samples=samples, **settings)

    plan = {layout: {kind: case(kind, family) for kind in ALGORITHMS} for layout, (*_, family) in LAYOUTS.items()}
    plan["one"] |= {f"scores {family}": case("reward_model", family, 1) for family in CLASSIFIERS}
    plan["one"]["lora"] = case("reward_model", "qwen2", lora=Lora(rank=4))
    plan["one"] |= {f"lora {kind}": case(kind, "llama", lora=Lora(rank=4)) for kind in ALGORITHMS}
    plan["dp"]["half"] = case("ppo", "qwen2", 1, rests=True)
    plan["vpp"]["continued"] = case("ppo", "qwen2", 1, load="dp/half")
    plan = {name: (LAYOUTS[name][0], TrainerParallel(**LAYOUTS[name][1]), plan[name]) for name in CHOSEN}
    (root / "cases").write_bytes(pickle.dumps(plan))
    command = [sys.executable, SUPPORT / "family_ranks.py", root]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return root


def result(root, layout, case):
    if layout not in CHOSEN:
        pytest.skip("left out by LAYOUTS")
    return torch.load(max((root / layout).glob("stage-*")), weights_only=False)[case]


def scorer(folder, head):
    settings = dict(num_labels=1, experts_implementation="eager")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, **settings)
    model.score.weight.data, model.config.pad_token_id = head, tiny.EOS
    return model


def trl_loss(kind, family, folder):
    """The model, and a function for the loss that TRL's own trainer takes on all rows."""
    settings = dict(output_dir=str(folder.parent / "trl"), use_cpu=True, bf16=False, report_to="none")
    settings |= dict(per_device_train_batch_size=len(ROWS), gradient_checkpointing=False)
    settings |= dict(router_aux_loss_coef=0.0) if kind != "reward_model" else {}  # a classifier has no such loss
    common, model = (
        dict(processing_class=tokenizer(), train_dataset=datasets.Dataset.from_list(ROWS)),
        families.model(family),
    )
    if kind == "sft":
        common["train_dataset"] = (
            common["train_dataset"].rename_column("chosen", "completion").remove_columns("rejected")
        )
        trainer = trl.SFTTrainer(model, trl.SFTConfig(**settings, loss_type="nll"), **common)
    elif kind == "dpo":
        trainer = trl.DPOTrainer(model, families.model(family), trl.DPOConfig(**settings, beta=0.3), **common)
    else:
        size = model.config.hidden_size
        model = scorer(folder, torch.randn(1, size, generator=torch.Generator().manual_seed(0)) * (size + 1) ** -0.5)
        trainer = trl.RewardTrainer(model, trl.RewardConfig(**settings), **common)
    (batch,) = trainer.get_train_dataloader()
    return model, lambda: trainer.compute_loss(model, dict(batch))


def distillation_loss(kind, model):
    terms = []
    for episode, teacher in zip(SAMPLED, teacher_logprobs(), strict=True):
        prompt, reply = episode.samples[0].prompt, episode.samples[0].reply
        student = (model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE).log_softmax(-1)
        cur, top = student[range(len(reply)), reply], teacher.topk(TOP_K).indices
        advantage = 2 * episode.advantage + (kind == "sampled") * 0.5 * (
            teacher[range(len(reply)), reply] - cur.detach()
        )
        ours, theirs = (torch.distributions.Categorical(logits=one.gather(1, top)) for one in (student, teacher))
        divergence = (kind == "top_k") * 0.5 * torch.distributions.kl_divergence(ours, theirs)
        terms.append(divergence - advantage * (cur - cur.detach()).exp())
    return torch.cat(terms).mean()


def ppo_losses(model, critic):
    values, advantages, ratios = [], [], []
    for episode in SAMPLED:
        prompt, reply = episode.samples[0].prompt, episode.samples[0].reply
        hidden = critic.model(torch.tensor([prompt + reply])).last_hidden_state[0, len(prompt) - 1 : -1]
        values.append(own := critic.score(hidden)[:, 0])
        deltas = torch.cat([CRITIC.gamma * own[1:], torch.tensor([episode.advantage])]).detach() - own.detach()
        decay = (CRITIC.gamma * CRITIC.lam) ** torch.arange(len(reply))
        advantages += [deltas[at:] @ decay[: len(reply) - at] for at in range(len(reply))]
        ratios.append(((cur := tiny.reply_logprobs(model, prompt, reply)) - cur.detach()).exp())
    values, advantages = torch.cat(values), torch.stack(advantages)
    whitened = (advantages - advantages.mean()) / advantages.std()
    return (-whitened * torch.cat(ratios)).mean(), (values - (advantages + values.detach())).square().mean() / 2


@functools.cache
def expected(kind, family, folder):
    """Two steps' metrics, and for each model ten times Adam's first moments after them."""
    model, critic = families.model(family), None
    if kind == "ppo":
        critic = scorer(folder, torch.zeros(1, model.config.hidden_size))
        losses = functools.partial(ppo_losses, model, critic)
    elif kind in ("sampled", "top_k"):
        losses = functools.partial(distillation_loss, kind, model)
    else:
        model, losses = trl_loss(kind, family, folder)
    trained = [
        {name: one for name, one in owner.named_parameters() if not name.endswith("mlp.gate.weight")}
        for owner in filter(None, (model, critic))
    ]
    adams = [
        torch.optim.AdamW(some.values(), lr, eps=0.01, weight_decay=0)
        for some, lr in zip(trained, (0.01, CRITIC.lr), strict=False)
    ]
    metrics = [{}, {}]
    for row in metrics:
        keys = ("loss", "grad_norm"), ("value_loss", "critic_grad_norm")
        for loss, some, adam, (of_loss, of_norm) in zip(
            losses() if critic else [losses()], trained, adams, keys, strict=False
        ):
            adam.zero_grad()
            loss.backward()
            row |= {
                of_loss: loss.item(),
                of_norm: torch.nn.utils.get_total_norm([one.grad for one in some.values()]).item(),
            }
            adam.step()
    moments = [
        families.by_expert({name: 10 * adam.state[one]["exp_avg"] for name, one in some.items()})
        for some, adam in zip(trained, adams, strict=True)
    ]
    return metrics, moments


def assert_moments(root, layout, case, kind, family):
    spec, moments = load_spec(root / family), expected(kind, family, root / family)[1]
    specs = {"": spec.scoring() if kind == "reward_model" else spec, "critic.": spec.scoring()}
    for (owner, own), theirs in zip(specs.items(), moments, strict=False):
        trained = [weight for weight in own.weights if TRAINER.trains(weight.name)]
        assert_close(gradients(root / layout / case, own, trained, owner), theirs, relative=3e-4)


@pytest.mark.parametrize("kind", ALGORITHMS)
@pytest.mark.parametrize("layout", CHOSEN)
def test_two_steps_have_the_losses_and_gradients_of_trl_or_transformers(root, layout, kind):
    family = LAYOUTS[layout][2]
    for ours, theirs in zip(
        result(root, layout, kind)["metrics"], expected(kind, family, root / family)[0], strict=True
    ):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-6)
    assert_moments(root, layout, kind, kind, family)


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_with_lora_each_kind_starts_from_the_full_models_loss_and_lowers_it(root, kind):
    first, second = result(root, "one", f"lora {kind}")["metrics"]
    key = "value_loss" if kind == "ppo" else "loss"
    assert first[key] == pytest.approx(expected(kind, "llama", root / "llama")[0][0][key], rel=1e-4)
    assert first["grad_norm"] > 0 and second[key] < first[key] - 1e-4


def test_a_critic_rests_with_its_policy_and_continues_under_another_layout(root):
    assert result(root, "dp", "half")["held"] == 0
    (ours,), theirs = result(root, "vpp", "continued")["metrics"], expected("ppo", "qwen2", root / "qwen2")[0][1]
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-6)
    assert_moments(root, "vpp", "continued", "ppo", "qwen2")


@pytest.mark.parametrize("case", [*(f"scores {family}" for family in CLASSIFIERS), "lora"])
def test_transformers_gives_an_exported_reward_models_scores_in_a_padded_batch(root, tmp_path, case):
    family = "qwen2" if case == "lora" else case.removeprefix("scores ")
    settings, found = (
        TRAINER.model_copy(update={"lora": Lora(rank=4)} if case == "lora" else {}),
        result(root, "one", case),
    )
    export.export(
        root / family,
        load_spec(root / family).scoring(),
        settings,
        root / "one" / case,
        out := tmp_path / "out",
        torch.float32,
    )
    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(out, output_loading_info=True)
    assert not loading["missing_keys"]
    chats = [row["prompt"] + row[side] for row in ROWS for side in ("chosen", "rejected")]
    exported = transformers.PreTrainedTokenizerFast.from_pretrained(out, chat_template=tiny.CHAT_TEMPLATE)
    theirs = model(**exported.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]
    (before,), (after,) = found["before"], found["after"]
    torch.testing.assert_close(after.sort().values, theirs.sort().values, atol=2e-4, rtol=0)
    assert (after - before).abs().max() > 0.02
