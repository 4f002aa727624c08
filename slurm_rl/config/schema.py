"""What a run does: every key of a config, with its type, default and meaning. docs/keys.md is written from this."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from slurm_rl.config import hook_sections
from slurm_rl.config.algorithm import Algorithm
from slurm_rl.config.data import Data
from slurm_rl.config.env import Env
from slurm_rl.config.hosted import HostedModel, Judge, one_spelling
from slurm_rl.config.launcher import Launcher
from slurm_rl.config.reports import Criterion, Logging, Validation
from slurm_rl.config.sampling import TopP
from slurm_rl.config.sandbox import Repair, Sandbox
from slurm_rl.config.section import Line, Section

FORMAT = 2  # of config.yaml, and with it of the run directory
HOOK_SECTIONS = hook_sections.find()
LORA_LR = 1e-5  # adapters want about ten times the rate of full training
TIS_BOUND = 2.0
SCORE_HEAD = "score.weight"  # of a reward model or a critic, as transformers names it
TOWER = "tower."  # begins the names of a vision tower's parameters

Precision = Literal["auto", "bf16", "fp32", "fp8"]  # auto: bf16 on a GPU, fp32 on a CPU
WeightUpdate = Literal["drain", "keep_cache", "recompute"]  # what a sync does about running requests
Beta = Annotated[float, Field(ge=0, lt=1)]


class Model(Section):
    name: Line
    """A name on the Hugging Face hub, a folder with safetensors weights and a `tokenizer.json`, or [an earlier
    run](post-training.md#stages) as `RUN`, `RUN:STEP` or `RUN:best`."""
    max_seq_len: Annotated[int, Field(ge=2)] = 4096
    """The most tokens in a prompt and its reply together. Prompts that leave no room for a reply are dropped and
    counted."""
    family: Line | None = None
    """A Python file that describes [your own architecture](models.md#your-own). By default, `model_type` chooses a
    shipped one."""
    chat_template: Line | None = None
    """A Jinja file to use in place of the model's chat template. An export carries it along."""


class Rollout(Section):
    prompts_per_step: PositiveInt = 64
    """The number of prompts in a step's batch."""
    samples_per_prompt: PositiveInt = 32
    """The size of a group. It must be at least 2, unless a critic or a teacher gives the advantages."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in a reply, or in each turn of an agent. A reply also ends at `model.max_seq_len`."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The sampling temperature. The trainer applies it too."""
    top_p: TopP | None = None
    """Nucleus sampling. The trainer [applies the same filter](algorithms.md#top-p-and-top-k). Validation has its own
    key."""
    top_k: PositiveInt | None = None
    """Samples among this many likeliest tokens, before `top_p`. The trainer applies the same filter."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a reply, in validation too. The reply keeps the string, and is trained on it."""
    max_age: NonNegativeInt = 0
    """How many steps old the weights that generate a batch may be. Above 0, generation overlaps training."""
    weight_update: WeightUpdate = "drain"
    """What a weight sync does about running requests. `drain` waits for them. With `keep_cache` they go on with the new
    weights and their old KV cache, and with `recompute` with a new one."""
    save_batches: bool = False
    """Keeps every step's batch in `RUN/batches`, for a [replay](experiments.md#replay-saved-batches). That takes about
    25 bytes a token."""
    replay: Line | None = None
    """Written by `slurm-rl replay`. Do not set it yourself."""

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt


class TrainerParallel(Section):
    tp: PositiveInt = 1
    """The tensor-parallel size."""
    cp: PositiveInt = 1
    """The context-parallel size."""
    ep: PositiveInt = 1
    """The expert-parallel size."""
    pp: PositiveInt = 1
    """The number of pipeline stages."""
    vpp: PositiveInt = 1
    """The number of virtual pipeline stages on each of those."""
    first_stage_layers: PositiveInt | None = None
    """The layers of the first stage. By default it has as many as those in between."""
    last_stage_layers: PositiveInt | None = None
    """The same for the last stage."""

    def chunks(self, layers: int) -> list[int]:
        """How many layers each of the pp x vpp pieces of the pipeline has."""
        given = [self.first_stage_layers, *[None] * (self.pp * self.vpp - 2), self.last_stage_layers]
        given = given[: self.pp * self.vpp]
        left, others = layers - sum(filter(None, given)), given.count(None)
        if left < others or (left % others if others else left):
            raise ValueError(f"does not divide the {layers} layers")
        return [count or left // others for count in given]


class Router(Section):
    precision: Literal["fp32", "fp64"] = "fp32"
    """The precision of the router's scores."""
    frozen: bool = True
    """Whether the router's weights stay as they are."""
    replay: bool = False
    """Has the trainer use the experts that the generator chose."""


class Lora(Section):
    rank: PositiveInt = 16
    """The rank of the adapters."""
    alpha: PositiveFloat = 32.0
    """Their output is scaled by `alpha / rank`."""
    adapter: Line | None = None
    """A PEFT adapter [to go on training](lora.md#start-from-an-adapter), as a folder or a name on the hub. It brings
    its own ranks, scales and modules."""
    digest: Line | None = None
    """Identifies the content of `adapter`. The launch writes it. Do not set it yourself."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def identity(self) -> tuple[int, float, str | None]:
        """What gives a checkpoint's adapters their meaning."""
        return self.rank, self.alpha, self.digest


class Trainer(Section):
    nodes: PositiveInt = 1
    """The number of trainer nodes."""
    gpus_per_node: PositiveInt | None = None
    """The GPUs to use on each, by default all that the launcher names. Without GPUs, the number of processes."""
    parallel: TrainerParallel = TrainerParallel()
    """How the model is divided. The GPUs that remain are data-parallel."""
    precision: Precision = "auto"
    """`auto` is `bf16` on a GPU and `fp32` on a CPU."""
    batch_size: PositiveInt | None = None
    """The samples in one optimiser update. It must divide a step's samples. By default a step is one update. With
    demonstrations or pairs, it is the rows of a step."""
    epochs: PositiveFloat | None = None
    """The passes over the training data, in place of `steps`. The launch counts the rows, and sets `steps`."""
    ppo_epochs: PositiveInt = 1
    """The number of passes over each batch."""
    streaming: bool | None = None
    """Whether the trainer [starts on finished groups](algorithms.md#training-while-replies-are-generated) while others
    are being generated, wherever that is exact. By default it does if it has GPUs of its own."""
    micro_batch_tokens: PositiveInt | None = None
    """The tokens in a micro-batch, which changes speed and memory but not the gradient. By default [the job
    chooses](models.md#settings-that-choose-themselves)."""
    recompute_activations: bool | PositiveInt | None = None
    """Activation checkpointing: `true`, `false`, or a number of layers in each pipeline stage. By default the job
    chooses."""
    dither: bool = True
    """Makes the [rounding of master weights to BF16](algorithms.md#rounding-to-bf16) unbiased."""
    offload_optimizer: bool = False
    """Keeps Adam's moments in host memory."""
    transformer_engine: bool = False
    """Uses Transformer Engine's linear layers. It does not go with `lora`."""
    attention: Literal["auto", "torch"] = "auto"
    """On an H100 or H200, `auto` takes [FlashAttention 4](performance.md#what-makes-it-fast). `torch` always takes
    torch's kernel."""
    router: Router = Router()
    """The router of a model with experts."""
    lora: Lora | None = None
    """Trains [LoRA adapters](lora.md) in place of the weights."""
    train_tower: bool = False
    """Trains the [vision tower](images.md#train-the-tower) and its projector too. It does not go with `lora`."""
    lr: NonNegativeFloat = 1e-6
    """The peak learning rate. With LoRA, the default is 1e-5."""
    warmup_steps: NonNegativeInt = 0
    """The steps over which the rate climbs linearly from a tenth of `lr`."""
    lr_schedule: Literal["constant", "linear", "cosine", "wsd"] = "constant"
    """How the rate falls to `min_lr` after the warm-up. `wsd` stays constant, and falls linearly over the last
    `decay_steps`."""
    min_lr: NonNegativeFloat = 0.0
    """The rate at the end of the schedule, and after it."""
    schedule_steps: PositiveInt | None = None
    """The length of the schedule, warm-up included. By default it is `steps`, and a run keeps it if you raise `steps`
    later."""
    decay_steps: PositiveInt | None = None
    """The length of `wsd`'s decay. By default it is a tenth of the schedule."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. Norms and biases are exempt."""
    adam_beta1: Beta = 0.9
    """Adam's decay of the first moment."""
    adam_beta2: Beta = 0.999
    """Adam's decay of the second moment."""
    adam_eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""
    megatron: dict[str, Any] = {}
    """Arguments of Megatron's `TransformerConfig`. Those that would break the gradient or the weight sync are
    refused."""

    @model_validator(mode="before")
    @classmethod
    def _suit_lr_to_lora(cls, values: Any) -> Any:
        return {"lr": LORA_LR} | values if isinstance(values, dict) and values.get("lora") is not None else values

    def recomputed(self, layers: int) -> int:
        """How many of a pipeline stage's layers are recomputed. While that is left to the job, it may be all."""
        setting = self.recompute_activations
        return layers if setting is None or setting is True else min(setting * self.parallel.vpp, layers)

    def trains(self, weight: str) -> bool:
        """Whether the model's parameter of this name changes, and so is in checkpoints."""
        frozen = weight in ("mlp.router.choice_bias", "layer_scalar")  # transformers holds them as buffers
        frozen = frozen or (weight.startswith("mlp.router.") and self.router.frozen)
        frozen = frozen or (weight.startswith(TOWER) and not self.train_tower)
        return weight == SCORE_HEAD or not (self.lora or frozen)


class GeneratorParallel(Section):
    tp: PositiveInt = 1
    """The tensor-parallel size of a replica."""
    pp: PositiveInt = 1
    """Its number of pipeline stages."""
    ep: PositiveInt = 1
    """Its expert-parallel size, which is 1 or equal to `tp`."""


class Draft(Section):
    name: Line | None = None
    """An EAGLE-3 head that was made for the model, on the hub or in a folder. By default the model's own multi-token
    head drafts."""
    tokens: Annotated[int, Field(ge=1, le=16)] = 3
    """How many tokens are drafted for each step of the policy."""
    max_requests: PositiveInt = 32
    """A replica drafts only while it runs at most so many requests. A model with recurrent layers always drafts."""

    @property
    def margin(self) -> int:
        """The positions that two steps in flight may take beyond a reply's end."""
        return 2 * (self.tokens + 1)


class Generator(Section):
    nodes: PositiveInt = 1
    """The number of generator nodes."""
    gpus_per_node: PositiveInt | None = None
    """The GPUs to use on each, by default all that the launcher names."""
    parallel: GeneratorParallel = GeneratorParallel()
    """How a replica is divided. Every `tp` x `pp` GPUs hold one replica."""
    precision: Precision = "auto"
    """`auto` is `bf16` on a GPU and `fp32` on a CPU."""
    draft: Draft | None = None
    """Turns on [speculative decoding](speculation.md), which can shorten the wait for the longest replies."""
    vllm: dict[str, Any] = {}
    """Options of vLLM's server, such as `{max_num_seqs: 512}`. Those that would break the gradient, the weight sync or
    the server's authentication are refused."""

    _spell = field_validator("vllm")(one_spelling)

    @property
    def fp8_cache(self) -> bool:
        return str(self.vllm.get("kv_cache_dtype")).startswith("fp8")


class Weights(Section):
    bucket_mb: PositiveFloat = 256.0
    """How much of the model is gathered and sent at a time. A larger parameter travels alone."""
    whole: bool = False
    """Sends every vLLM worker the whole model, and not only its shard. The first sync says if a model needs this."""
    ipc: bool = True
    """Where trainer and replicas are on the same GPUs, hands the weights over in shared GPU memory. With `false`, or
    where the job finds that this does not work, they are broadcast."""


class Checkpoint(Section):
    every: PositiveInt | None = 50
    """Saves every so many steps, and after the last. With `null`, a run saves only to get past an interruption."""
    keep: PositiveInt | None = 3
    """How many of the newest checkpoints stay. `null` keeps all."""
    keep_best: NonNegativeInt = 1
    """How many of the best steps, by `val_reward` or else `val_loss`, are saved and stay too. The best one stays even
    with 0."""


class Recovery(Section):
    retries: NonNegativeInt = 3
    """How often the run is restarted in a row without a new checkpoint, or one replica without a new step. With 0, the
    first failure ends the run."""
    margin_s: PositiveFloat = 60.0
    """The seconds left free before the time limit, beyond the time for saving."""
    successor: bool = True
    """Whether each job queues a [successor](long-runs.md#successors)."""


class Timeouts(Section):
    startup_s: PositiveFloat = 1800.0
    """The seconds that an engine has to load."""
    step_s: PositiveFloat = 3600.0
    """The seconds for each request to a replica, for training on a batch, and for a save."""
    sync_s: PositiveFloat = 300.0
    """The seconds for a weight sync."""
    silence_s: Annotated[float, Field(ge=5)] = 300.0
    """A program that sends no heartbeat for so long counts as hung."""


class Evaluation(Section):
    """Makes a run one of `slurm-rl eval`, which has replicas and no trainer."""

    run: Line | None = None
    """The run whose checkpoints are evaluated."""
    steps: list[NonNegativeInt] = [0]
    """The steps to evaluate. Step 0 is the model before training."""


class _Core(Section):
    format: int = FORMAT
    """The version of the config format. With 1, the config gets the [defaults of the first
    release](../CHANGELOG.md)."""
    name: Line
    """The name of the job. By default it is the name of the config file."""
    launcher: Launcher
    """Where the run goes: the name of a shipped launcher, a file, or a mapping. See [Your first cluster](sites.md)."""
    run_dir: Line
    r"""The run directory, `runs/<name>` by default. All nodes must see it. Under Slurm it may not contain `%` or
    `\`."""
    steps: PositiveInt = 100
    """The number of steps to train. A step generates or reads one batch, and trains on it."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 42
    """Decides the order of the prompts, and every sampled token."""
    placement: Literal["split", "shared", "colocated"] = "split"
    """`split` gives trainer and generator their own nodes in a heterogeneous job, and `shared` in an ordinary job.
    `colocated` has them take turns on the same GPUs."""
    model: Model
    """The model to train. See [Models and layouts](models.md)."""
    data: Data
    """The prompts, demonstrations or pairs. See [Data](data.md)."""
    env: Env = Env()
    """What a reply is worth. See [Rewards](rewards.md), or [Agents](agents.md) for episodes of many turns."""
    teacher: HostedModel | None = None
    """The model to [distil](post-training.md#distillation)."""
    judge: Judge | None = None
    """The model behind the reward `judge`, which [scores replies by a rubric](post-training.md#judges)."""
    reward_model: HostedModel | None = None
    """The model behind the reward `reward_model`, which transformers loads `ForSequenceClassification`."""
    sandbox: Sandbox | None = None
    """Containers for commands that the model writes. See [Sandboxes](sandboxes.md)."""
    repair: Repair | None = None
    """Settings of the [software-repair environment](sandboxes.md#software-repair)."""
    rollout: Rollout = Rollout()
    """How replies are sampled for training."""
    validation: Validation = Validation()
    """When and how the held-out prompts are scored. See [Metrics](metrics.md#validation)."""
    algorithm: Algorithm = Algorithm()
    """Advantages and the loss. [Algorithms](algorithms.md) has the formulas."""
    trainer: Trainer = Trainer()
    """Megatron-Core and the optimiser. See [Models and layouts](models.md#trainer)."""
    generator: Generator = Generator()
    """The vLLM replicas. See [Models and layouts](models.md#generator)."""
    weights: Weights = Weights()
    """The [weight sync](architecture.md#weight-sync)."""
    checkpoint: Checkpoint = Checkpoint()
    """When the run is saved. See [Long runs](long-runs.md#checkpoints)."""
    recovery: Recovery = Recovery()
    """What the run does after a failure. See [Long runs](long-runs.md)."""
    timeouts: Timeouts = Timeouts()
    """How long each part may take before it counts as hung."""
    logging: Logging = Logging()
    """Where metrics and rollouts go. See [Metrics](metrics.md#where-they-go)."""
    criteria: list[Criterion] = []
    """What `slurm-rl verify` [demands](recipes.md#pass-criteria) of the finished run."""
    evaluation: Evaluation | None = None
    """Written by `slurm-rl eval`. Do not set it yourself."""


if TYPE_CHECKING:
    _Keys = _Core
else:
    _Keys = hook_sections.added_to(_Core, HOOK_SECTIONS)


class Config(_Keys):
    @field_validator("format")
    @classmethod
    def _check_format(cls, version: int) -> int:
        if not 1 <= version <= FORMAT:
            raise ValueError(f"this release reads formats 1 to {FORMAT}; upgrade slurm_rl")
        return version

    @model_validator(mode="wrap")
    @classmethod
    def _correct_mismatch(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        """Samples from older weights, or from FP8 ones, get truncated importance weights unless the config chooses."""
        config = validate(values)
        differs = config.rollout.max_age or config.generator.precision == "fp8" or config.generator.fp8_cache
        if not differs or "mismatch" in config.algorithm.model_fields_set:
            return config
        tis = {"mismatch": "tis", "mismatch_high": config.algorithm.mismatch_high or TIS_BOUND}
        return config.model_copy(update={"algorithm": config.algorithm.model_copy(update=tis)})

    @model_validator(mode="wrap")
    @classmethod
    def _fix_schedule(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        """Spells out the length of a learning-rate schedule, so that it is stored with the run."""
        config = validate(values)
        if config.trainer.lr_schedule == "constant" or config.trainer.schedule_steps or config.trainer.epochs:
            return config
        return config.model_copy(update={"trainer": config.trainer.model_copy(update={"schedule_steps": config.steps})})

    def validation_of(self, source: str) -> Validation:
        """The `validation` section, with the source's own `sampling` in place of its keys."""
        own = self.data.sources[source].sampling if source in self.data.sources else None
        return own.over(self.validation) if own else self.validation

    @property
    def own_paths(self) -> list[str]:
        """What a job reads by the name that is given here. The model and the data may have been fetched."""
        paths = [self.run_dir, self.rollout.replay, self.model.family, self.model.chat_template]
        paths += [self.sandbox.images] if self.sandbox else []
        paths += [self.repair.system_prompt, self.repair.user_prompt] if self.repair else []
        return [path for path in paths if path]

    @property
    def hook(self) -> hook_sections.HookSection | None:
        """The section of the benchmark that takes part in the run, if one does."""
        return next(filter(None, (getattr(self, name) for name in HOOK_SECTIONS)), None)

    @property
    def validates(self) -> bool:
        return any(source.validation or source.holdout for source in self.data.named().values())

    @property
    def offline(self) -> bool:
        """Whether the replies to train on are in the data, and not sampled."""
        return self.data.kind != "prompts"

    @property
    def generates(self) -> bool:
        """Whether the job has a generator."""
        return bool(self.evaluation) or not (self.rollout.replay or (self.offline and not self.validation.generate))

    @property
    def teachers(self) -> dict[str, str]:
        """For each source that is trained on and has a teacher, that teacher's key in `hosted`."""
        own = {name: source.teacher or self.teacher for name, source in self.data.named().items() if source.train}
        keys = {name: "teacher" if one == self.teacher else f"teacher-{name}" for name, one in own.items() if one}
        return {name: next(keys[first] for first in keys if own[first] == own[name]) for name in keys}

    @property
    def hosted(self) -> dict[str, HostedModel]:
        """The models that the job serves beside the policy, by a key that also names their replicas."""
        models: dict[str, HostedModel | None] = {"judge": self.judge, "reward-model": self.reward_model}
        for source, key in {} if self.evaluation else self.teachers.items():
            models[key] = self.data.named()[source].teacher or self.teacher
        return {key: model for key, model in models.items() if model and self.generates}

    @property
    def episodes_per_step(self) -> int:
        """An episode is a sampled attempt at a prompt, a demonstration, or a pair."""
        return (self.offline and self.trainer.batch_size) or self.rollout.samples_per_step

    @property
    def batch_size(self) -> int:
        """The episodes in one update."""
        return self.trainer.batch_size or self.episodes_per_step

    @property
    def sequences_together(self) -> int:
        """How many sequences have to meet in one micro-batch."""
        return 2 if self.data.kind == "pairs" else 1

    @property
    def max_reply_length(self) -> int:
        """The most tokens that the model can write in a sample, over all its turns."""
        envs = (source.env or self.env for source in self.data.named().values())
        turns, limit = max(env.max_turns if env.environment else 1 for env in envs), self.model.max_seq_len
        return min(turns * (self.rollout.max_new_tokens or limit), limit)

    @property
    def micro_batch_tokens(self) -> int:
        """The size that is set, or else the smallest that the job may choose."""
        return self.trainer.micro_batch_tokens or self.sequences_together * self.model.max_seq_len

    @property
    def full_trainer(self) -> Trainer:
        """The trainer's settings with the size of a micro-batch filled in."""
        return self.trainer.model_copy(update={"micro_batch_tokens": self.micro_batch_tokens})
