"""The advantages and the loss of each kind of recipe, as our section `algorithm`."""

from typing import Any

from slurm_rl.importers.recipe import OFF, Recipe, Values
from slurm_rl.nemo.trainer import convert_trainer

_SHARED_WITH_CRITIC = "batch_size precision max_grad_norm weight_decay adam_beta1 adam_beta2 adam_eps lora"


def convert_algorithm(recipe: Recipe, method: str, trainer: Values) -> Values:
    match method:
        case "sft":
            return {"loss": "sft", "kl_coef": 0.0}
        case "dpo":
            return {"loss": "dpo", "reduction": "sequence", "kl_coef": 0.0} | _dpo(recipe)
        case "rm":
            head = "policy.reward_model_cfg"
            recipe.take(f"{head}.enabled")
            recipe.take_if(f"{head}.reward_model_type", "bradley_terry", otherwise="the loss is Bradley-Terry's")
            return {"loss": "reward_model", "reduction": "sequence", "kl_coef": 0.0}
        case "distillation":
            return {"distillation": _distillation(recipe), "kl_coef": 0.0}
    advantages = {"critic": _critic(recipe, trainer)} if method == "ppo" else _advantages(recipe)
    return advantages | _rewards(recipe, method, by_sum=advantages.get("advantage") != "gdpo") | _loss(recipe)


def _dpo(recipe: Recipe) -> Values:
    take = recipe.take
    recipe.take_if("dpo.preference_loss", "dpo", otherwise="the loss is DPO's; see algorithm.loss")
    otherwise = "the preference loss has the weight 1, and algorithm.sft_coef keeps the ratio of the two"
    recipe.take_if("dpo.preference_loss_weight", 1, otherwise=otherwise)
    sft_coef = take("dpo.sft_loss_weight", 0) / (recipe.peek("dpo.preference_loss_weight") or 1)
    if not take("dpo.sft_average_log_probs") and sft_coef:
        recipe.leave("dpo.sft_loss_weight", "it weighs a reply's mean over tokens here, and there the far larger sum")
    return {
        "beta": take("dpo.reference_policy_kl_penalty"),
        "length_normalize": take("dpo.preference_average_log_probs"),
        "sft_coef": sft_coef,
    }


def _distillation(recipe: Recipe) -> Values:
    take = recipe.take
    forward = {"forward": 1, "reverse": 0, "mixed": take("loss_fn.mixed_kl_weight", 0.5)}[take("loss_fn.kl_type")]
    direction = "forward" if forward > 0.5 else "reverse"
    if forward not in (0, 1):
        recipe.leave("loss_fn.kl_type", f"the two directions cannot be mixed, so only the {direction} KL is trained on")
    recipe.take_if("loss_fn.zero_outside_topk", False, otherwise="both sides are renormalised over the top k")
    return {"top_k": take("distillation.topk_logits_k"), "direction": direction}


def _critic(recipe: Recipe, trainer: Values) -> Values:
    take, take_if, estimator = recipe.take, recipe.take_if, "ppo.adv_estimator"
    take_if(f"{estimator}.name", "gae", otherwise="a critic gives the advantages, by GAE")
    take_if(f"{estimator}.normalize_advantages", True, otherwise="advantages are always whitened over the batch")
    usual = take(f"{estimator}.gae_lambda", 0.95)
    lam, of_returns = (take(f"{estimator}.gae_lambda_{use}", usual) for use in ("policy", "value"))
    if of_returns != lam:
        recipe.notes.append(f"{estimator}: the critic's returns have the policy's lambda, {lam}, and not {of_returns}")
    take_if(f"{estimator}.length_adaptive_alpha", 0, otherwise="lambda is the same for every length")
    take_if("ppo.critic_ppo_epochs", trainer["ppo_epochs"], otherwise="the critic makes as many passes as the policy")
    take_if("value_loss_fn.scale", 1, otherwise="the value loss is not scaled, so its gradient is clipped differently")
    for key in "value.model_name", "value.tokenizer.name", "ppo.warm_start_value_checkpoint":
        take_if(key, recipe.peek("policy.model_name"), otherwise="the critic starts as a copy of the policy")
    own = convert_trainer(recipe, "value", None, 1)
    for key in _SHARED_WITH_CRITIC.split():
        if own.get(key) not in (None, trainer.get(key)) or (key == "lora" and own.get(key) != trainer.get(key)):
            recipe.notes.append(f"value: the critic has the policy's trainer.{key}, and not {own.get(key)}")
    if own.get("warmup_steps") or own.get("lr_schedule"):
        recipe.notes.append("value: the critic's learning rate is constant, without its warm-up or decay")
    alone = take("ppo.policy_training_start_step", 0)
    if alone and trainer.get("lr_schedule"):
        recipe.notes.append("ppo.policy_training_start_step: the policy's decay is shorter by these steps")
    return {
        "lr": own["lr"],
        "warmup_steps": alone,
        "clip": take("value_loss_fn.cliprange", OFF),
        "gamma": take(f"{estimator}.gae_gamma"),
        "lam": lam,
    }


def _advantages(recipe: Recipe) -> Values:
    take, estimator = recipe.take, "grpo.adv_estimator"
    leave_one_out, normalize = (  # later releases have both places, and read the estimator's
        take(f"{estimator}.{name}", take(f"grpo.{name}", True))
        for name in ("use_leave_one_out_baseline", "normalize_rewards")
    )
    match take(f"{estimator}.name", "grpo"):
        case "reinforce_plus_plus":
            recipe.take_if(f"{estimator}.minus_baseline", True, otherwise="the group's mean is always subtracted")
            return {"advantage": "reinforce_pp"}
        case "gdpo":
            recipe.notes.append(
                f"{estimator}: GDPO's separate rewards are in the code of NeMo RL's environment, and this config has "
                "only one; list a function for each in env.rewards"
            )
            recipe.remark(f"{estimator}.reward_weights", "give them as the weights in env.rewards")
            if leave_one_out or not normalize:
                recipe.notes.append(f"{estimator}: gdpo always takes the mean and the std of the whole group")
            return {"advantage": "gdpo"}
        case other if other != "grpo":
            recipe.leave(f"{estimator}.name", "advantages are GRPO's; see algorithm.advantage, or base/distill")
    return {"baseline": "leave_one_out" if leave_one_out else "group", "normalize_std": normalize, "std": "group"}


def _rewards(recipe: Recipe, method: str, by_sum: bool) -> Values:
    """How rewards are shaped, and which samples count. Only the sum of the rewards can be shaped."""

    def take(key: str, default: Any = None) -> Any:
        return recipe.take(f"{method}.{key}", default)

    algorithm = {"mask_truncated": take("overlong_filtering"), "max_logprob_error": take("seq_logprob_error_threshold")}
    if not by_sum:
        for name in "reward_scaling", "reward_shaping":
            recipe.take_if(f"{method}.{name}.enabled", False, otherwise="gdpo takes each reward as it is")
    if by_sum and take("reward_scaling.enabled"):
        algorithm["reward_scaling"] = {
            side: [take(f"reward_scaling.{side}_min", 0.0), take(f"reward_scaling.{side}_max", 1.0)]
            for side in ("source", "target")
        }
    if by_sum and take("reward_shaping.enabled"):
        algorithm["overlong_penalty"] = _penalty(recipe, f"{method}.reward_shaping")
    rounds = {"batch_multiplier": take("batch_multiplier", 1), "max_batches": take("dynamic_sampling_max_gen_batches")}
    if (dynamic := take("use_dynamic_sampling")) and algorithm.get("overlong_penalty"):
        rounds["reward"] = "raw" if recipe.has(f"{method}.adv_estimator") else "shaped"  # 0.5 has no such section
        recipe.notes.append(
            f"{method}.use_dynamic_sampling: release 0.5 tests the reward after the length penalty, and the newest the "
            f"raw one; check that algorithm.dynamic_sampling.reward: {rounds['reward']} is what yours does"
        )
    shapes = dynamic or any(map(algorithm.get, ["mask_truncated", "reward_scaling", "overlong_penalty"]))
    if shapes and recipe.peek("grpo.async_grpo.enabled"):
        recipe.notes.append(
            "grpo.async_grpo: release 0.5 then skips reward scaling and shaping, dynamic sampling and overlong "
            "filtering; here they apply"
        )
    return algorithm | {"dynamic_sampling": rounds if dynamic else None}


def _penalty(recipe: Recipe, section: str) -> Values | None:
    names = {"max_length": "max_response_length", "buffer": "overlong_buffer_length"}
    names["weight"] = "overlong_buffer_penalty"
    peek, penalty = recipe.peek, {ours: recipe.take(f"{section}.{theirs}") for ours, theirs in names.items()}
    if peek(instead := f"{section}.stop_properly_penalty_coef") is not None:  # NeMo RL then has no length penalty
        recipe.take_if(instead, 1, otherwise="a cut reply keeps its reward; see algorithm.mask_truncated")
        return None
    length, full = peek("policy.max_total_sequence_length"), penalty["max_length"]
    if (longest := min(peek("policy.generation.max_new_tokens") or length, length)) > (full or longest):
        recipe.notes.append(
            f"{section}.max_response_length: the length penalty stops growing at {full} tokens here, and NeMo RL's "
            f"grows up to {longest}"
        )
    return penalty


def _loss(recipe: Recipe) -> Values:
    def take(key: str, default: Any = None) -> Any:
        return recipe.take(f"loss_fn.{key}", default)

    on_policy, by_sequence, kl_coef = (
        take(key)
        for key in ("force_on_policy_ratio", "sequence_level_importance_ratios", "reference_policy_kl_penalty")
    )
    recipe.take_if("loss_fn.kind", "legacy_pg", "ppo", "cispo", "gspo", otherwise="the loss is PPO's")
    by_sequence = by_sequence or recipe.peek("loss_fn.kind") == "gspo"
    cispo, by_token = (
        take("use_cispo") or recipe.peek("loss_fn.kind") == "cispo",
        take("token_level_loss", not by_sequence),
    )
    algorithm = {"force_on_policy": on_policy, "reduction": "token" if by_token else "sequence"}
    clips = {"clip_low": take("ratio_clip_min"), "clip_high": take("ratio_clip_max"), "dual_clip": take("ratio_clip_c")}
    loss = "cispo" if cispo else "gspo" if by_sequence else None
    algorithm |= {} if on_policy else clips | {"loss": loss}  # with every ratio at 1, all three have one gradient

    kl = {"kl_estimator": take("reference_policy_kl_type"), "kl_on_policy": take("use_on_policy_kl_approximation")}
    for side in "input", "output":
        key = f"kl_{side}_clamp"
        kl[key] = take(f"{key}_value", OFF if recipe.has(f"loss_fn.{key}_value") else None)
    algorithm |= {"kl_coef": kl_coef} | (kl if kl_coef else {})
    if take("use_kl_in_reward") and kl_coef:
        recipe.leave("loss_fn.use_kl_in_reward", "the KL penalty is a term of the loss here")

    kind, low, high = (take(f"truncated_importance_sampling_{key}") for key in ("type", "ratio_min", "ratio"))
    algorithm["mismatch"] = "none"
    if take("use_importance_sampling_correction"):
        bounded = {"mismatch": kind or "tis", "mismatch_low": OFF if low is None else low, "mismatch_high": high}
        algorithm |= bounded if high else {"mismatch": "plain"}
        if by_sequence:
            recipe.leave(
                "loss_fn.use_importance_sampling_correction", "its weight is each token's here, under GSPO too"
            )
    return algorithm
