"""The keys of advantages and losses."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from slurm_rl.config.data import Kind
from slurm_rl.config.env import function_or, function_pattern
from slurm_rl.config.section import Line, Section

POLICY_LOSSES = "clipped", "gspo", "cispo", "sapo", "dppo"
OFFLINE_LOSSES: dict[str, Kind] = {"sft": "demonstrations", "dpo": "pairs", "reward_model": "pairs"}
LOSSES = *POLICY_LOSSES, *OFFLINE_LOSSES
ADVANTAGES = "gdpo", "reinforce_pp"

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class RewardScaling(Section):
    source: Interval = [0.0, 1.0]
    """The range to which a reward is clamped."""
    target: Interval = [-1.0, 1.0]
    """The range onto which that is mapped."""

    @field_validator("source", "target")
    @classmethod
    def _check_order(cls, interval: list[float]) -> list[float]:
        if interval[0] >= interval[1]:
            raise ValueError("must be [low, high], with low below high")
        return interval


class OverlongPenalty(Section):
    max_length: PositiveInt
    """The reply length at which the penalty is full."""
    buffer: PositiveInt
    """The number of tokens before that over which it rises."""
    weight: PositiveFloat = 1.0
    """The full penalty."""


class DynamicSampling(Section):
    batch_multiplier: Annotated[float, Field(ge=1)] = 1.0
    """Each round samples this many times `rollout.prompts_per_step` prompts."""
    max_batches: PositiveInt = 10
    """The most rounds for one batch. If they do not fill it, the run stops."""
    reward: Literal["raw", "shaped"] = "raw"
    """Whether a group has to vary before shaping (`raw`) or after it (`shaped`)."""


class Distillation(Section):
    weight: PositiveFloat = 1.0
    """The weight of the teacher's term."""
    reward_weight: NonNegativeFloat = 0.0
    """The weight of the reward's advantage beside it. At 0, a reward is only reported."""
    top_k: Annotated[int, Field(ge=2, le=1024)] | None = None
    """Minimises the KL divergence over the teacher's so many likeliest tokens. By default the teacher scores the
    sampled token alone."""
    direction: Literal["reverse", "forward"] = "reverse"
    """With `top_k`: `reverse` is KL(student, teacher), and `forward` is KL(teacher, student)."""


class Critic(Section):
    lr: PositiveFloat = 1e-5
    """The critic's learning rate, which is constant."""
    warmup_steps: NonNegativeInt = 0
    """The first steps, in which only the critic is trained. The policy's warm-up begins after them."""
    clip: PositiveFloat | None = 0.2
    """How far a value may move within a step before its loss is clipped."""
    gamma: Fraction = 1.0
    """GAE's discount."""
    lam: Fraction = 1.0
    """GAE's lambda."""


class Algorithm(Section):
    reward_scaling: RewardScaling | None = None
    """Maps rewards linearly onto another range."""
    overlong_penalty: OverlongPenalty | None = None
    """DAPO's penalty for long replies."""
    dynamic_sampling: DynamicSampling | None = None
    """DAPO's dynamic sampling: groups with equal rewards are dropped, and more are sampled until the batch is full."""
    baseline: Literal["leave_one_out", "group"] = "leave_one_out"
    """What is subtracted from a reward: the mean of the group's other rewards, or of all of them as GRPO was
    published."""
    normalize_std: bool = True
    """Whether advantages are divided by a standard deviation."""
    std: Literal["batch", "group"] = "batch"
    """Whose standard deviation that is: the whole batch's, or the group's as GRPO was published."""
    advantage: Annotated[Line, function_or(*ADVANTAGES), function_pattern(*ADVANTAGES)] | None = None
    """`gdpo`, `reinforce_pp` or [your own function](extending.md#an-advantage), in place of `baseline`, `normalize_std`
    and `std`."""
    critic: Critic | None = None
    """Trains a [critic](post-training.md#ppo), and takes advantages from its values by GAE."""
    distillation: Distillation | None = None
    """Has the policy [learn from a teacher](post-training.md#distillation)."""
    loss: Annotated[Line, function_or(*LOSSES), function_pattern(*LOSSES)] = "clipped"
    """`clipped` (PPO's), `gspo`, `cispo`, `sapo` or `dppo`; `sft`, `dpo` or `reward_model`; or [your own
    function](extending.md#a-loss)."""
    kwargs: dict[str, JsonValue] = {}
    """Settings of your own loss or advantage function, which reads them from `settings.kwargs`."""
    reduction: Literal["token", "sequence", "constant"] = "token"
    """Averages the loss over tokens, over sequences, or divides it by a constant as Dr. GRPO does."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The probability ratio is clipped below at 1 minus this. For `dppo`, how far a probability may fall."""
    clip_high: NonNegativeFloat = 0.2
    """The probability ratio is clipped above at 1 plus this. For `dppo`, how far a probability may rise."""
    tau_positive: PositiveFloat = 1.0
    """The temperature of `sapo`'s gate where the advantage is positive."""
    tau_negative: PositiveFloat = 1.05
    """The same where it is not."""
    beta: PositiveFloat = 0.1
    """The beta of `dpo`."""
    length_normalize: bool = False
    """Has `dpo` average a reply's log-ratio over its tokens, and not sum it."""
    sft_coef: NonNegativeFloat = 0.0
    """Adds to `dpo` so many times the chosen reply's mean cross-entropy."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Caps the ratio where the advantage is negative."""
    force_on_policy: bool = False
    """Refuses more than one update a step, so the ratio is always exactly 1."""
    kl_coef: NonNegativeFloat = 0.01
    """The weight of the KL penalty towards the initial model. At 0, no reference model is kept."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """The estimator of the KL divergence."""
    kl_input_clamp: PositiveFloat | None = 20.0
    """A bound on the log-prob difference that goes into the estimator."""
    kl_output_clamp: PositiveFloat | None = 10.0
    """A bound on each token's KL estimate."""
    kl_on_policy: bool = False
    """Weights the KL term by the ratio of the trainer's probability to the generator's."""
    mismatch: Literal["none", "plain", "tis", "icepop", "seq-mask-tis"] = "none"
    """The importance weight that corrects for sampling from the generator. The default is `tis` for async runs and FP8
    generators, and otherwise `none`."""
    mismatch_low: Annotated[float, Field(ge=0, le=1)] | None = None
    """The lower bound of that weight."""
    mismatch_high: Annotated[float, Field(ge=1)] | None = None
    """Its upper bound, which `tis`, `icepop` and `seq-mask-tis` need. The default `tis` has 2."""
    max_logprob_error: Annotated[float, Field(gt=1)] | None = None
    """Masks sequences whose own `token_mult_prob_error` is above this."""
    mask_truncated: bool = False
    """Masks replies that a length limit cut off."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of an entropy bonus at each generated token."""

    @property
    def own_functions(self) -> dict[str, str]:
        """The names of the user's loss and advantage functions, by their keys."""
        named = {"advantage": self.advantage, "loss": self.loss}
        return {key: name for key, name in named.items() if name and name not in (*LOSSES, *ADVANTAGES)}

    @property
    def divides_by_batch_std(self) -> bool:
        return self.normalize_std and self.std == "batch"

    @property
    def scales_by_batch(self) -> bool:
        """Whether the batch's std reaches the loss. A student need not learn from its rewards."""
        return self.divides_by_batch_std and not (self.distillation and not self.distillation.reward_weight)

    @property
    def trains_every_sample(self) -> bool:
        """Whether a sample without an advantage may have a gradient, and so needs its backward pass."""
        return bool(self.kl_coef or self.entropy_coef or self.critic or self.distillation) or (
            self.loss not in POLICY_LOSSES
        )

    @property
    def needs_reference(self) -> bool:
        """Whether the initial model is kept. A user's loss may ask for it too."""
        return self.kl_coef > 0 or self.loss == "dpo"

    @property
    def trains_scores(self) -> bool:
        """Whether the model has a head of one number in place of its vocabulary's."""
        return self.loss == "reward_model"
