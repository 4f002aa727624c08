"""Rules that span several keys. Each yields (key, what is wrong and how to mend it)."""

import re

from slurm_rl.config import kinds
from slurm_rl.config.data import NEEDS_TRAIN, key_of
from slurm_rl.config.kinds import Problems, idle
from slurm_rl.config.launcher import GPU_ROLES
from slurm_rl.config.placement import place
from slurm_rl.config.sandbox import REPAIR
from slurm_rl.config.schema import Config
from slurm_rl.config.section import split_step
from slurm_rl.config.streaming import early_work

# Patterns for the engine options that would silently break the gradient, the sync or the guard, and what to do instead.
_OWN_VLLM_OPTIONS = {
    "model": "set model.name",
    "max_model_len": "set model.max_seq_len",
    "dtype": "set generator.precision",
    "tensor_parallel_size": "set generator.parallel.tp",
    "pipeline_parallel_size": "set generator.parallel.pp",
    "enable_expert_parallel|enable_eplb": "set generator.parallel.ep",
    "nnodes|node_rank|master_(addr|port)|headless": "generator.parallel decides how many nodes a replica has",
    "enable_sleep_mode": "set placement: colocated",
    "enable_return_routed_experts": "set trainer.router.replay",
    "data_parallel_size": "every GPU of generator.gpus_per_node gets a replica already",
    "host|port|uds": "see launcher.network_interface",
    "middleware|api_key|config": "the run's secret must guard every route",
    "worker_extension_cls|quantization": "the weight sync depends on it",
    "logprobs_mode|(override_)?generation_config|hf_overrides|logits_processors": (
        "the trainer must see the distribution that was sampled"
    ),
}
_OWN_HOSTED_OPTIONS = {
    "model|runner|convert": "set its name",
    "max_model_len": "it follows from model.max_seq_len",
    "(tensor|pipeline|data)_parallel_size|nnodes|node_rank|master_(addr|port)|headless": "set its tp and replicas",
    "host|port|uds": "see launcher.network_interface",
    "middleware|api_key|config|worker_extension_cls": "the run's secret must guard every route",
    "logprobs_mode|max_logprobs|(override_)?generation_config|logits_processors|pooler_config": "scores depend on it",
}
_OWN_MEGATRON_OPTIONS = {
    r".*_parallel_size": "set trainer.parallel",
    r"bf16|fp16|params_dtype|pipeline_dtype|fp[48].*": "set trainer.precision",
    r"sequence_parallel": "it is on whenever trainer.parallel.tp is above 1",
    r"transformer_impl": "set trainer.transformer_engine",
    r"moe_grouped_gemm": "each expert has matrices of its own",
    r"num_layers_in_.*|account_for_.*|pipeline_model_parallel_layout": "set trainer.parallel.first_stage_layers",
    r"num_moe_experts|moe_(router_.*|.*_loss_coeff|.*capacity.*|input_jitter_eps|enable_routing_replay)": (
        "tokens are routed as the model does it; see trainer.router"
    ),
    r".*_dropout|rotary_.*|normalization|gated_linear_unit|activation_func.*|add_.*_(linear|bias)|qk_.*|window_.*|"
    r"softmax_(scale|type)|layernorm_zero_centered_gamma|apply_residual_.*|multi_latent_attention|.*mscale.*": (
        "the trainer must compute what the generator does"
    ),
    r"calculate_per_token_loss|.*_func|variable_seq_lengths": "the gradient depends on it",
}
_SLURM_ONLY = "partition account qos constraint gpu_type gres exclusive mem mem_per_cpu segment sbatch srun"


def problems(config: Config) -> Problems:
    if found := list(kinds.problems(config)):  # the other rules would only add confusion
        yield from found
        return
    yield from _batch(config)
    yield from _validation(config)
    yield from _algorithm(config)
    yield from _schedule(config)
    yield from _idle(config)
    yield from _episodes(config)
    yield from _images(config)
    yield from _layout(config)
    yield from _draft(config)
    yield from _site(config)
    yield from _sandbox(config)
    yield from config.hook.problems(config) if config.hook else ()
    if (
        isinstance(fraction := config.generator.vllm.get("gpu_memory_utilization"), int | float)
        and not 0 < fraction <= 1
    ):
        yield "generator.vllm.gpu_memory_utilization", "must be a fraction of the GPU's memory, such as 0.9"
    for section, given, own in [
        ("generator.vllm", config.generator.vllm, _OWN_VLLM_OPTIONS),
        ("trainer.megatron", config.trainer.megatron, _OWN_MEGATRON_OPTIONS),
        *((f"{kinds.key_of_hosted(key)}.vllm", one.vllm, _OWN_HOSTED_OPTIONS) for key, one in config.hosted.items()),
    ]:
        for name in given:
            if reason := next((own[pattern] for pattern in own if re.fullmatch(pattern, name)), None):
                yield f"{section}.{name}", f"is set by slurm_rl; remove it ({reason})"


def _batch(config: Config) -> Problems:
    rollout, limit = config.rollout, config.model.max_seq_len
    algorithm, distillation = config.algorithm, config.algorithm.distillation
    if rollout.samples_per_prompt == 1 and not (algorithm.critic or (distillation and not distillation.reward_weight)):
        yield "rollout.samples_per_prompt", "a group of one has advantage 0 and teaches nothing; use 2 or more"
    if config.episodes_per_step % config.batch_size:
        samples = f"{rollout.prompts_per_step} x {rollout.samples_per_prompt} = {rollout.samples_per_step}"
        yield "trainer.batch_size", f"must divide the {samples} samples of a step; null gives one update a step"
    if config.sequences_together > 1 and config.micro_batch_tokens < 2 * limit:
        yield "trainer.micro_batch_tokens", f"must hold both replies of a pair: twice model.max_seq_len, {2 * limit}"
    elif config.micro_batch_tokens < limit:
        yield "trainer.micro_batch_tokens", f"must hold the longest sequence: at least model.max_seq_len, {limit}"
    for name in ("rollout", "validation"):
        if (getattr(config, name).max_new_tokens or 0) >= limit:
            yield f"{name}.max_new_tokens", f"leaves no room for a prompt; keep it below model.max_seq_len, {limit}"
    if config.data.system_prompt is not None and config.data.chat_template is False:
        yield "data.system_prompt", "needs a chat template; remove it, or data.chat_template: false"
    if rollout.stop and config.trainer.router.replay:
        yield "rollout.stop", "does not go with trainer.router.replay, since vLLM reports experts only at its own stops"
    if rollout.top_k == 1:
        yield "rollout.top_k", "makes all replies of a group the same, which teaches nothing; raise it"


def _validation(config: Config) -> Problems:
    sources = config.data.named()
    if not (config.evaluation or any(source.train for source in sources.values())):
        yield "data", f"{NEEDS_TRAIN}; to only evaluate, use `slurm-rl eval`"
    if config.evaluation and not config.validates:
        yield "data", "has no prompts to evaluate on; set data.validation or data.holdout"
    for name in [None, *(name for name, source in sources.items() if source.sampling)]:
        key, own = (key_of(name, "sampling"), config.validation_of(name)) if name else ("validation", config.validation)
        if own.temperature == 0 and own.samples_per_prompt > 1:
            yield f"{key}.samples_per_prompt", f"repeats one reply at {key}.temperature 0; change one of them"
        if (k := max([1, *own.pass_at, *config.validation.pass_at])) > own.samples_per_prompt:
            yield f"{key}.pass_at", f"pass@{k} needs {key}.samples_per_prompt of at least {k}"
        if name and (own.max_new_tokens or 0) >= config.model.max_seq_len:
            yield f"{key}.max_new_tokens", "leaves no room for a prompt; keep it below model.max_seq_len"
    if config.validation.first_step > config.steps and not config.trainer.epochs:
        yield "validation.first_step", f"lies after the last of {config.steps} steps; lower it, or raise steps"


def _images(config: Config) -> Problems:
    if config.trainer.train_tower and config.trainer.lora:
        yield "trainer.train_tower", "does not go with trainer.lora; remove one of them"
    for name in ("mm_device_do_normalize", "mm_processor_cache_gb", "language_model_only", "skip_tokenizer_init"):
        if config.data.images and name in config.generator.vllm:
            yield f"generator.vllm.{name}", "is set by slurm_rl; remove it (the replicas must see the trainer's pixels)"
    if config.data.images and (config.algorithm.distillation or config.algorithm.trains_scores):
        blind = "a teacher" if config.algorithm.distillation else "a reward model"
        yield "data.images", f"{blind} would not see the images; to train on the text alone, set it to false"


def _schedule(config: Config) -> Problems:
    trainer, length = config.trainer, config.trainer.schedule_steps
    if trainer.lr_schedule != "constant" and trainer.min_lr > trainer.lr:
        yield "trainer.min_lr", f"is above trainer.lr, {trainer.lr:g}; lower it"
    if trainer.lr_schedule == "constant" or not length or trainer.epochs:  # the launch checks again, with the steps
        return
    if trainer.warmup_steps + (trainer.decay_steps or 1) > length:
        key = "decay_steps" if trainer.decay_steps else "warmup_steps"
        yield f"trainer.{key}", f"warm-up and decay do not fit into the schedule's {length} steps; lower it"
    if config.steps > length and not trainer.min_lr:
        remedy = "lower it, or go on under a new schedule with `slurm-rl launch --from`"
        yield "steps", f"the learning rate is 0 after the schedule's {length} steps (trainer.schedule_steps); {remedy}"


def _algorithm(config: Config) -> Problems:
    algorithm = config.algorithm
    if config.rollout.max_age and algorithm.mismatch == "none":
        yield "rollout.max_age", "rollouts from older weights need a correction; remove algorithm.mismatch: none"
    if algorithm.mismatch not in ("none", "plain") and algorithm.mismatch_high is None:
        yield "algorithm.mismatch", "needs a bound; set algorithm.mismatch_high"
    if algorithm.mismatch in ("icepop", "seq-mask-tis") and algorithm.mismatch_low == algorithm.mismatch_high == 1:
        yield "algorithm.mismatch_high", "equals mismatch_low, which masks nearly every token; widen the bounds"

    by_sequence = dict.fromkeys(["gspo", "sapo", "dpo", "reward_model"], "sequence")
    reduction = (by_sequence | {"cispo": "token"}).get(algorithm.loss, algorithm.reduction)
    if algorithm.reduction != reduction:
        yield "algorithm.loss", f"is defined with algorithm.reduction: {reduction}; set that"
    for key in ("dual_clip", "force_on_policy"):
        if algorithm.loss == "cispo" and getattr(algorithm, key):
            yield f"algorithm.{key}", "does not go with algorithm.loss: cispo; remove one of them"
    if algorithm.force_on_policy and config.trainer.ppo_epochs > 1:
        yield "algorithm.force_on_policy", "needs one update a step; set trainer.ppo_epochs to 1"
    if algorithm.force_on_policy and config.batch_size != config.rollout.samples_per_step:
        yield "algorithm.force_on_policy", "needs one update a step; set trainer.batch_size to null"

    if penalty := algorithm.overlong_penalty:
        if penalty.buffer > penalty.max_length:
            yield "algorithm.overlong_penalty.buffer", f"must be at most max_length, {penalty.max_length}"
        if penalty.max_length - penalty.buffer >= config.max_reply_length:
            longest = f"no reply is longer than {config.max_reply_length}"
            yield "algorithm.overlong_penalty", f"has no effect, since {longest}; lower its max_length"


def _idle(config: Config) -> Problems:
    """Settings that others leave without effect. A default passes, as the stored config spells out every key."""
    algorithm, validation, validates = config.algorithm, config.validation, config.validates
    best = "keep_best" if config.checkpoint.keep_best else ""
    cases: list[tuple[object, str, str, str]] = [
        (
            algorithm.force_on_policy,
            "algorithm",
            "clip_low clip_high dual_clip" + " loss" * (algorithm.loss == "gspo"),
            "with algorithm.force_on_policy, which makes every ratio 1; remove one of them",
        ),
        (
            not algorithm.kl_coef,
            "algorithm",
            "kl_estimator kl_input_clamp kl_output_clamp kl_on_policy",
            "without a KL penalty; remove it, or set algorithm.kl_coef",
        ),
        (
            algorithm.mismatch in ("none", "plain"),
            "algorithm",
            "mismatch_low mismatch_high",
            "on a weight without bounds; set algorithm.mismatch to tis, icepop or seq-mask-tis",
        ),
        (
            algorithm.dynamic_sampling and not (algorithm.overlong_penalty or algorithm.reward_scaling),
            "algorithm.dynamic_sampling",
            "reward",
            "when nothing shapes the reward; remove it, or set algorithm.overlong_penalty",
        ),
        (
            config.trainer.streaming and not (config.rollout.replay or config.evaluation or any(early_work(config))),
            "trainer",
            "streaming",
            "here: no work is exact before the batch is complete, or the trainer has to wait for the GPUs; remove it",
        ),
        (
            not config.rollout.max_age,
            "rollout",
            "weight_update",
            "when no request runs during a sync; remove it, or raise rollout.max_age",
        ),
        (
            not validates,
            "validation",
            " ".join(type(validation).model_fields),
            "without prompts to validate on; remove it, or set data.validation or data.holdout",
        ),
        (not validates, "checkpoint", best, "without a val_reward; set data.validation or data.holdout"),
        (validation.after_run, "checkpoint", best, "when validation.after_run validates last; remove it"),
        (not config.checkpoint.keep, "checkpoint", best, "when all are kept; set checkpoint.keep"),
        (
            config.trainer.parallel.pp == 1,
            "trainer.parallel",
            "vpp first_stage_layers last_stage_layers",
            "without a pipeline; remove it, or raise trainer.parallel.pp",
        ),
        (
            config.trainer.lr_schedule == "constant",
            "trainer",
            "min_lr schedule_steps",
            "on a constant learning rate; remove it, or set trainer.lr_schedule",
        ),
        (not algorithm.own_functions, "algorithm", "kwargs", "without a loss or an advantage of your own; remove it"),
        (config.trainer.lr_schedule != "wsd", "trainer", "decay_steps", "unless trainer.lr_schedule is wsd; remove it"),
        (config.trainer.lora, "trainer.router", "frozen", "with trainer.lora, which trains adapters only; remove it"),
        (place(config).gpus_per_replica == 1, "weights", "whole", "on replicas of one GPU; remove it"),
        (not config.data.validation, "data", "validation_split", "without data.validation; set that, or remove it"),
        (config.launcher.kind == "local", "launcher", _SLURM_ONLY, "without Slurm; remove it, or use --launcher slurm"),
    ]
    yield from idle(config, cases)


def _episodes(config: Config) -> Problems:
    for name, source in config.data.named().items():
        env, key = (source.env, key_of(name, "env")) if source.env else (config.env, "env")
        if not env.environment:
            continue
        if env.episode_timeout_s >= config.timeouts.step_s:
            limit = f"timeouts.step_s, {config.timeouts.step_s:g}"
            yield f"{key}.episode_timeout_s", f"must be below {limit}, which is for a whole batch; change one of them"
        if config.trainer.router.replay:
            yield "trainer.router.replay", f"does not go with {key}.environment, whose turns record no experts"
        if source.prefill:
            yield key_of(name, "prefill"), f"does not go with {key}.environment, which builds its own messages"
        if source.chat_template is False:
            yield key_of(name, "chat_template"), f"{key}.environment needs the model's chat template; remove it"


def _layout(config: Config) -> Problems:
    placement, trainer, generator = place(config), config.trainer.parallel, config.generator.parallel
    for names, size in ("tp x cp x pp", trainer.tp * trainer.cp * trainer.pp), ("ep x pp", trainer.ep * trainer.pp):
        if placement.trainer.gpus % size:
            sizes = f"{names} = {size} must divide the trainer's {placement.trainer.gpus} GPUs"
            yield "trainer.parallel", f"{sizes}; change it, trainer.nodes or trainer.gpus_per_node"
    size, placed = placement.gpus_per_replica, placement.generator
    if placed.gpus_per_node % size and (size % placed.gpus_per_node or placed.gpus % size):
        sizes = f"tp x pp = {size} must divide the {placed.gpus_per_node} GPUs of a generator node"
        across = f", or be whole nodes that divide the generator's {placed.nodes}" * (placed.nodes > 1)
        yield "generator.parallel", f"{sizes}{across}; change it"
    if generator.ep not in (1, generator.tp):
        yield "generator.parallel.ep", f"vLLM spreads experts over all tensor-parallel ranks; set 1 or {generator.tp}"
    if config.trainer.router.replay and generator.pp > 1:
        yield "trainer.router.replay", "vLLM reports no experts from a pipeline; set generator.parallel.pp to 1"
    if config.generator.precision == "fp8" and config.generator.vllm.get("load_format", "dummy") != "dummy":
        yield "generator.vllm.load_format", "has no effect in FP8, where all weights come from the trainer; remove it"
    if config.trainer.lora and config.trainer.transformer_engine:
        yield "trainer.lora", "does not go with trainer.transformer_engine; remove one of them"
    if placement.colocated:
        if config.rollout.max_age:
            yield "rollout.max_age", "colocated roles take turns, and cannot overlap; set it to 0, or placement: split"
        if config.generator.nodes not in (1, config.trainer.nodes):
            yield "generator.nodes", "colocated replicas run on the trainer's nodes; remove it"
        if placed.gpus_per_node > placement.trainer.gpus_per_node:
            yield "generator.gpus_per_node", "colocated replicas run on the trainer's GPUs; remove it"


def _draft(config: Config) -> Problems:
    generator, direct = config.generator, config.generator.vllm.get("speculative_config")
    if generator.draft and direct:
        yield "generator.vllm.speculative_config", "is set by slurm_rl; remove it (generator.draft makes it)"
    elif re.search("synthetic|probabilistic", str(direct)):
        yield "generator.vllm.speculative_config", "would not sample the policy's distribution; use generator.draft"
    if generator.draft and generator.parallel.pp > 1:
        yield "generator.draft", "needs the embedding and the head on one GPU; set generator.parallel.pp to 1"
    if generator.draft and config.trainer.router.replay:
        yield "generator.draft", "does not go with trainer.router.replay; remove one of them"


def _site(config: Config) -> Problems:
    launcher, placement = config.launcher, place(config)
    for role in GPU_ROLES:
        placed, resources = placement.of(role), launcher.resources(role)
        models = [config.model.name, *(model.name for model in config.hosted.values())]
        models += [draft.name] if (draft := config.generator.draft) and draft.name else []
        paths = (*(split_step(name)[0] for name in models), *config.data.paths, *config.own_paths)
        for path in (path for path in paths if resources.container and {",", ":"} & set(path)):
            yield "launcher.container", f"cannot mount {path}; move it to a path without , and :"
        if launcher.kind == "local":
            for name in sorted(getattr(launcher, role).keys() & set(_SLURM_ONLY.split())):
                if getattr(resources, name) != type(resources).model_fields[name].default:
                    yield f"launcher.{role}.{name}", "has no effect without Slurm; remove it, or use --launcher slurm"
            if placed.nodes > 1:
                yield f"{role}.nodes", "the local launcher has one node; set it to 1, or use --launcher slurm"
            if resources.container and resources.container.runtime == "pyxis":
                yield "launcher.container.runtime", "Pyxis is part of srun; use apptainer, or a Slurm launcher"
            continue
        if role == "hosted":
            for key in (key for key, model in config.hosted.items() if 0 < resources.gpus_per_node < model.tp):
                yield f"{kinds.key_of_hosted(key)}.tp", f"must be at most a node's GPUs, {resources.gpus_per_node}"
        elif 0 < resources.gpus_per_node < placed.gpus_per_node:
            yield f"{role}.gpus_per_node", f"must be at most launcher.gpus_per_node, {resources.gpus_per_node}"
        if not resources.exclusive and not resources.cpus_per_node:
            yield "launcher.exclusive", "without it Slurm grants one CPU a node; set launcher.cpus_per_node too"
        if config.placement != "split" and not placed.component:
            for name in sorted(getattr(launcher, role).keys() - {"container", "python", "env", "srun"}):
                yield f"launcher.{role}.{name}", "one allocation has one kind of node; use placement: split"
    if launcher.resources("generator").mem_per_cpu and not launcher.resources("trainer").mem_per_cpu:
        remedy = "give both roles a mem_per_cpu, or both a mem"
        yield "launcher.generator.mem_per_cpu", f"sbatch carries the trainer's --mem over, and refuses both; {remedy}"
    if launcher.kind == "local" and launcher.setup:
        yield "launcher.setup", "the local launcher has no batch script; run these commands before launching"
    if launcher.kind == "slurm" and {"%", "\\"} & set(config.run_dir):
        yield "run_dir", "Slurm reads % and \\ in a log path as patterns; choose a directory without them"


def _sandbox(config: Config) -> Problems:
    sandbox, launcher = config.sandbox, config.launcher
    classes = {env.environment for env in (config.env, *config.data.envs().values()) if env.environment}
    if REPAIR in classes and not config.repair:
        yield "repair", "is required by the repair environment; name its system_prompt and user_prompt"
    if config.repair and not (sandbox and sandbox.images):
        yield "sandbox.images", "is required by the repair environment; name the folder of the tasks' images"
    for name in sorted(launcher.sandbox.keys() - {"python", "env"}):
        if name in ("container", "gpus_per_node", "gpu_type"):
            yield f"launcher.sandbox.{name}", "sandbox servers run outside containers, and use no GPU; remove it"
        elif sandbox and not sandbox.nodes:
            yield f"launcher.sandbox.{name}", "has no effect on nodes of other roles; remove it, or set sandbox.nodes"
    if not sandbox:
        return
    if not classes:
        yield "sandbox", "has no effect without a class in env.environment; name one, or remove it"
    if sandbox.nodes and (launcher.kind == "local" or config.placement == "shared"):
        yield "sandbox.nodes", "needs a heterogeneous Slurm job; set it to 0, or use placement: split under Slurm"
    if sandbox.run_model_commands_unprotected_on_the_host and sandbox.images:
        yield "sandbox.images", "would not protect commands that are to run on the host; remove one of the two"
