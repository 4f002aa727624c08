"""Before the queue: whether each teacher, judge and reward model can do its part."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurm_rl.config import Config
from slurm_rl.config.kinds import key_of_hosted
from slurm_rl.data.encoder import Encoder
from slurm_rl.data.index import Part
from slurm_rl.data.tokenizer import LightTokenizer
from slurm_rl.errors import InputError
from slurm_rl.models import hosted
from slurm_rl.models.folder import locate, read_json
from slurm_rl.planner.cards import CARDS, named_cards
from slurm_rl.planner.memory import OVERHEAD
from slurm_rl.preflight.models import Located
from slurm_rl.rewards.models import KINDS, Judge
from slurm_rl.rundir.run import RunDir

SAMPLED_ROWS = 32
_PLACEHOLDER = re.compile(r"(?<![\w^{}\\])\{+ *[A-Za-z_][\w.]{2,} *\}+")  # and not LaTeX's \text{word}, nor the set {x}


def check_hosted(config: Config, model: str, found: Located, own: LightTokenizer | None, parts: Sequence[Part]) -> None:
    """`own` is the policy's tokenizer, if that is known."""
    settings, folder, key = config.hosted[model], found.folder, key_of_hosted(model)
    try:
        locate(folder)
        _check_kind(model, found)
        if model == "judge" and not RunDir(Path(config.run_dir)).checkpoints.steps():  # which would fix the rubrics
            _check_rubrics(config)
        if (positions := hosted.positions(folder)) < config.model.max_seq_len:
            raise ValueError(f"it has {positions:,} positions, fewer than model.max_seq_len; lower that")
        if model in KINDS:
            _try_requests(config, model, found, parts)
        else:
            _check_top_k(config, folder)
        if own and model not in KINDS:
            sources = [source for source, teacher in config.teachers.items() if teacher == model]
            _check_same_tokens(config, own, LightTokenizer(folder), [one for one in parts if one.source in sources])
    except ValueError as error:
        raise InputError(f"{key}.name = {settings.name}: {error}") from None
    if (heads := hosted.text_settings(folder).get("num_attention_heads", settings.tp)) % settings.tp:
        raise InputError(
            f"{key}.tp = {settings.tp}: does not divide the {heads} attention heads; choose a size that does"
        )
    card = (named_cards(config, "hosted") or [max(CARDS.values(), key=lambda card: card.gib)])[-1]
    needed = hosted.weights_gib(folder) / settings.tp + OVERHEAD
    if config.launcher.kind == "slurm" and needed > 0.8 * card.gib and not settings.vllm:
        raise InputError(
            f"{key}.tp = {settings.tp}: a GPU would need {needed:,.0f} GiB before any cache, and vLLM gets "
            f"{0.8 * card.gib:.0f} of one {card.name}; raise it"
        )


def _check_kind(model: str, found: Located) -> None:
    settings = read_json(found.folder / "config.json")
    scores = any(name.endswith("ForSequenceClassification") for name in settings.get("architectures") or [])
    labels = settings.get("num_labels") or len(settings.get("id2label") or "01")
    if found.stage:
        scores, labels = found.stage.run.config().algorithm.trains_scores, 1
    if scores and model != "reward-model":
        raise ValueError("it is a reward model, which writes no text; name it in reward_model.name")
    if model == "reward-model" and not (scores and labels == 1):
        raise ValueError(
            "it is no ...ForSequenceClassification with one label; train one with base/reward-model, or use judge.name"
        )


def _check_rubrics(config: Config) -> None:
    terms = (term for source in config.data.named().values() for term in (source.env or config.env).terms)
    for rubric in (term.rubric or config.judge.rubric for term in terms if term.name == "judge" and config.judge):
        if unknown := [one for one in _PLACEHOLDER.findall(str(rubric)) if one != "{answer}"]:
            raise ValueError(
                f"its rubric has {unknown[0]}, but only {{answer}} is filled in; remove it, since the judge gets the "
                "prompt and the reply after the rubric"
            )


def _check_top_k(config: Config, folder: Path) -> None:
    top_k = (config.algorithm.distillation and config.algorithm.distillation.top_k) or 0
    if top_k > (tokens := hosted.text_settings(folder).get("vocab_size", top_k)):
        raise ValueError(f"it has {tokens:,} tokens, fewer than algorithm.distillation.top_k; lower that")


def _try_requests(config: Config, model: str, found: Located, parts: Sequence[Part]) -> None:
    unasked: Any = None
    scorer, sources = KINDS[model](config, found.folder, unasked, found.template), config.data.named()
    for part in (part for part in parts if part.kind == "prompts"):
        source = sources[part.source]
        for term in (one for one in (source.env or config.env).terms if one.name == model.replace("-", "_")):
            tasks = part.sample(source, SAMPLED_ROWS)
            longest = max(len(scorer.request(term, task, "A reply.")) for task in tasks)
            if not (isinstance(scorer, Judge) and config.judge):
                continue
            if "{answer}" in str(term.rubric or config.judge.rubric) and any(task.answer == "" for task in tasks):
                raise ValueError(f"its rubric has {{answer}}, but rows of {part.source} have none; set data.answer_key")
            reply = config.rollout.max_new_tokens or config.model.max_seq_len
            if (needed := longest + reply + config.judge.max_new_tokens) > hosted.positions(found.folder):
                raise ValueError(
                    f"the rubric, a prompt, a reply and its own reasoning take up to {needed:,} tokens, more than it "
                    "has positions; lower rollout.max_new_tokens or judge.max_new_tokens"
                )


def _check_same_tokens(config: Config, own: LightTokenizer, other: LightTokenizer, parts: Sequence[Part]) -> None:
    remedy = "a teacher needs the policy's tokenizer, so choose one of the same family"
    ours, theirs = (one.backend_tokenizer.get_vocab() for one in (own, other))
    if differing := sorted({token for token, _ in ours.items() ^ theirs.items()}):
        ids = (one.get(differing[0], "absent") for one in (theirs, ours))
        raise ValueError("its token {!r} is {}, and the policy's is {}; {}".format(differing[0], *ids, remedy))
    for part in parts:
        source = config.data.named()[part.source]
        encoder = Encoder(own, source)
        for task in (task for task in part.sample(source, SAMPLED_ROWS) if task.prompt):
            text = encoder.decode(encoder.encode(task))
            if own.encode(text, add_special_tokens=False) != other.encode(text, add_special_tokens=False):
                raise ValueError(f"it gives other ids for the prompt {task.text!r:.80}; {remedy}")
