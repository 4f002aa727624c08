"""Rules about what each kind of training needs, and which settings it has no use for."""

from collections.abc import Iterable, Iterator
from functools import reduce

from slurm_rl.config.algorithm import ADVANTAGES, OFFLINE_LOSSES, POLICY_LOSSES
from slurm_rl.config.data import key_of
from slurm_rl.config.env import MODEL_REWARDS
from slurm_rl.config.schema import Config

Problems = Iterator[tuple[str, str]]  # each a key, and what is wrong with it and how to mend that

_BASELINE = "baseline normalize_std std"
_OF_SAMPLES = (
    f"{_BASELINE} advantage critic distillation reward_scaling overlong_penalty dynamic_sampling clip_low clip_high "
    "dual_clip force_on_policy mismatch max_logprob_error mask_truncated"
)


def problems(config: Config) -> Problems:
    kind, loss = config.data.kind, config.algorithm.loss
    if (wanted := "prompts" if loss in POLICY_LOSSES else OFFLINE_LOSSES.get(loss, kind)) != kind:
        bases = "base/sft, base/dpo, base/reward-model or base/grpo"
        yield "algorithm.loss", f"needs data.kind: {wanted}, and not {kind}; extend {bases}, which set both"
        return
    yield from _offline(config) if config.offline else _sampled(config)
    yield from _model_rewards(config)
    yield from idle(
        config,
        [
            (loss != "sapo", "algorithm", "tau_positive tau_negative", "unless algorithm.loss is sapo; remove it"),
            (loss == "sapo", "algorithm", "clip_low clip_high", "on sapo, which has a soft gate; remove it"),
            (loss in ("sapo", "dppo"), "algorithm", "dual_clip", f"on {loss}; remove it"),
            (
                loss != "dpo" and "loss" not in config.algorithm.own_functions,
                "algorithm",
                "beta length_normalize sft_coef",
                "unless algorithm.loss is dpo; remove it",
            ),
        ],
    )


def idle(config: Config, cases: Iterable[tuple[object, str, str, str]]) -> Problems:
    """The keys that are set in vain. Each case has whether it applies, a section, its keys, and the reason."""
    for applies, section, names, reason in cases:
        if applies:
            settings = reduce(getattr, filter(None, section.split(".")), config)
            for name in names.split():
                if getattr(settings, name) != type(settings).model_fields[name].default:
                    yield f"{section}.{name}".lstrip("."), f"has no effect {reason}"


def key_of_hosted(model: str) -> str:
    """How the config spells the section of a model in `Config.hosted`."""
    source = model.removeprefix("teacher-")
    return model.replace("-", "_") if source == model else key_of(source, "teacher")


def _offline(config: Config) -> Problems:
    algorithm, kind, sources = config.algorithm, config.data.kind, config.data.named()
    if not config.trainer.batch_size:
        yield "trainer.batch_size", f"is required with {kind}; give the number of rows in a step"
    if algorithm.kl_coef:
        yield "algorithm.kl_coef", f"is estimated from sampled replies, and does not go with {kind}; set it to 0"
    if algorithm.trains_scores and config.generates:
        yield "evaluation" if config.evaluation else "validation.generate", "a reward model writes no replies"
    elif config.generates and not any(one.validation for one in sources.values()):
        yield "data.validation", "is required to generate replies; name a file of prompts"
    if config.validation.target and not config.validation.generate:
        yield "validation.target", "is met by a reward; set validation.generate, or remove it"
    unsampled, unscored = f"with {kind}, where no reply is sampled for training; remove it", not config.generates
    no_generator = "without a generator; remove it, or set validation.generate"
    sampling = "samples_per_prompt temperature top_p top_k max_new_tokens pass_at rollouts"
    yield from idle(
        config,
        [
            (True, "algorithm", _OF_SAMPLES + " entropy_coef" * algorithm.trains_scores, unsampled),
            (True, "rollout", "prompts_per_step samples_per_prompt", f"with {kind}; set trainer.batch_size"),
            (True, "rollout", "top_p top_k max_age save_batches", unsampled),
            (True, "trainer", "ppo_epochs", f"with {kind}; set trainer.epochs"),
            (True, "trainer.router", "replay", unsampled),
            (True, "data", "skip_solved skip_hopeless prefill", unsampled),
            (True, "", "teacher", unsampled),
            (unscored, "rollout", "max_new_tokens temperature stop", no_generator),
            (unscored, "validation", sampling, no_generator),
            (unscored, "", "env judge reward_model sandbox", no_generator),
            (unscored, "generator", "nodes gpus_per_node parallel precision draft vllm", no_generator),
        ],
    )
    for name, source in config.data.sources.items():
        for key in ("teacher", "prefill", *("env", "sampling") * unscored):
            if getattr(source, key):
                yield key_of(name, key), f"has no effect {unsampled}"


def _sampled(config: Config) -> Problems:
    algorithm, distillation, rollout = config.algorithm, config.algorithm.distillation, config.rollout
    trained = {name: source for name, source in config.data.named().items() if source.train}
    for name, source in config.data.named().items():
        key, rewarded = key_of(name, "env") if source.env else "env", (source.env or config.env).name != "none"
        if not rewarded and (config.evaluation or not distillation or distillation.reward_weight or not source.train):
            yield f"{key}.name", f"gives the source {name} no reward, which suits only distillation alone; name one"
        if source.teacher and not (distillation and source.train):
            yield key_of(name, "teacher"), "has no effect without base/distill, and a train to go with it; remove it"
    if distillation:
        for name in trained.keys() - config.teachers.keys():
            yield "teacher.name", f"is required by algorithm.distillation, since the source {name} has no teacher"
        if not distillation.top_k and (rollout.top_p or rollout.top_k):
            remedy = "remove it, or set algorithm.distillation.top_k"
            yield "rollout.top_p" if rollout.top_p else "rollout.top_k", f"would not filter the teacher; {remedy}"
    if algorithm.critic and (other := "distillation" if distillation else algorithm.advantage and "advantage"):
        yield f"algorithm.{other}", "does not go with algorithm.critic, which gives the advantages; remove one of them"
    if algorithm.critic and not config.trainer.epochs:  # or the launch checks again, with the steps
        yield from _critic_warmup(config, algorithm.critic.warmup_steps)
    for key in "reward_scaling", "overlong_penalty":
        if algorithm.advantage == "gdpo" and getattr(algorithm, key):
            yield f"algorithm.{key}", "shapes the sum of the rewards, which gdpo does not use; remove it"
    unrewarded = distillation and not distillation.reward_weight
    teacher_alone = "when only the teacher trains; remove it, or set algorithm.distillation.reward_weight"
    unheeded = f"{_BASELINE} advantage reward_scaling overlong_penalty dynamic_sampling"
    yield from idle(
        config,
        [
            (not distillation, "", "teacher", "without algorithm.distillation; extend base/distill"),
            (distillation and "teacher" not in config.teachers.values(), "", "teacher", "since each source has one"),
            (distillation and not distillation.top_k, "algorithm.distillation", "direction", "without its top_k"),
            (unrewarded, "algorithm", unheeded, teacher_alone),
            (algorithm.critic, "algorithm", _BASELINE, "with algorithm.critic, which gives the advantages; remove it"),
            (algorithm.advantage in ADVANTAGES, "algorithm", _BASELINE, "on this advantage; remove it"),
            (True, "validation", "generate", "with prompts, for which validation always generates; remove it"),
        ],
    )


def _critic_warmup(config: Config, alone: int) -> Problems:
    trainer, key = config.trainer, "algorithm.critic.warmup_steps"
    length = trainer.schedule_steps if trainer.lr_schedule != "constant" else None
    if alone >= config.steps:
        yield key, f"leaves none of the {config.steps} steps for the policy; lower it"
    elif length and length - alone < trainer.warmup_steps + (trainer.decay_steps or 1) <= length:
        yield key, f"the policy's warm-up and decay do not fit into the rest of the schedule's {length} steps; lower it"


def _model_rewards(config: Config) -> Problems:
    sections = [source.env or config.env for source in config.data.named().values()]
    terms = [term for section in sections for term in section.terms] if config.generates else []
    for name in MODEL_REWARDS:
        used = any(term.name == name for term in terms)
        if used and not getattr(config, name):
            yield f"{name}.name", f"is required by the reward {name}; name the model"
        if config.generates and getattr(config, name) and not used:
            yield name, f"has no effect unless a reward uses it; set env.name: {name}, or list it under env.rewards"
    if config.judge and not config.judge.rubric and any(one.name == "judge" and not one.rubric for one in terms):
        yield "judge.rubric", "is required; say in words what makes a reply good"
