"""Where the prompts come from."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, PositiveFloat, PositiveInt, field_validator, model_validator

from slurm_rl.config.env import Env, names_its_reward
from slurm_rl.config.hosted import HostedModel
from slurm_rl.config.sampling import SourceSampling
from slurm_rl.config.section import Line, Section, intact

Prose = Annotated[str, AfterValidator(intact)]
Kind = Literal["prompts", "demonstrations", "pairs"]
Chance = Annotated[float, Field(ge=0, le=0.99)]

MAIN = "main"  # the name of the source that data.train and data.validation make
NEEDS_TRAIN = "needs train, or sources of which one has train"


class Reading(Section):
    """How a row becomes a prompt. A source takes from `data` whichever of these it does not set."""

    prompt_key: Line | None = None
    """The column of the prompt, or a path into one such as `extra_info.question`. By default the
    [layout](data.md#layouts) decides."""
    answer_key: Line | None = None
    """The same for the reference answer, or for the reply of a demonstration."""
    prompt_template: Prose | None = None
    """Text around a text prompt, in which `{prompt}` is replaced and other braces stay. It is refused for chats."""
    system_prompt: Prose | None = None
    """A system message for the prompts that have none."""
    prefill: Prose | None = None
    """Text with which every reply begins, such as `<answer>`. It is not trained on, and the reward sees it in front of
    the reply."""
    chat_template: bool | None = None
    """`false` gives text to the model as it is, and `true` wraps all text in the chat template. By default the template
    is used if the model has one."""
    chat_template_args: dict[str, JsonValue] | None = None
    """Variables for the chat template, such as `{enable_thinking: false}`. One that it does not use is refused."""
    image_key: Line | None = None
    """The column of the [images](images.md), if it has none of the usual names."""
    image_folder: Line | None = None
    """The folder from which the relative paths of [images](images.md) count. By default it is the data file's."""

    @field_validator("prompt_template")
    @classmethod
    def _check_template(cls, template: str | None) -> str | None:
        if template is not None and "{prompt}" not in template:
            raise ValueError("must contain {prompt}, which stands for the row's text")
        return template

    @field_validator("chat_template_args")
    @classmethod
    def _check_arguments(cls, arguments: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        if fixed := {"messages", "tools", "add_generation_prompt", "tokenize"} & set(arguments or {}):
            raise ValueError(f"cannot set {min(fixed)}, which slurm_rl sets itself; remove it")
        return arguments


class Place(Section):
    train: Line | None = None
    """The training prompts: a file, a pattern, a folder, an archive or a name on the hub."""
    validation: Line | None = None
    """The validation prompts, in any of the same forms."""
    subset: Line | None = None
    """The subset of a [folder](data.md#folders-and-splits), an archive or a hub name."""
    train_split: Line = "train"
    """Its split for training. `train[:1000]`, `train[90%:]` and `train+test` work too. Naming a file drops a split that
    a base config set."""
    validation_split: Line = "test"
    """Its split for validation."""
    holdout: PositiveInt | Literal["auto"] | None = None
    """Takes so many distinct prompts out of `train` for validation. `auto` takes a twentieth, at most 512, unless
    `validation` is set."""

    @model_validator(mode="before")
    @classmethod
    def _drop_needless_holdout(cls, values: Any) -> Any:
        """Drops `holdout: auto` where a validation file is named."""
        auto = isinstance(values, dict) and values.get("holdout") == "auto"
        return values | {"holdout": None} if auto and (values.get("validation") or not values.get("train")) else values


class Source(Reading, Place):
    weight: PositiveFloat = 1.0
    """Its part of the prompts drawn, whatever its size. Draws are evenly interleaved, and each source has its own
    epochs. For demonstrations and pairs it multiplies the source's size, so by default all rows count alike."""
    env: Env | None = None
    """Its own reward, with the keys of the `env` section. verl's `data_source` column does not choose one."""
    teacher: HostedModel | None = None
    """Its own teacher, with the keys of the `teacher` section."""
    sampling: SourceSampling | None = None
    """Its own `max_prompts`, `samples_per_prompt`, `temperature`, `top_p`, `top_k`, `max_new_tokens` and `pass_at`, in
    place of those under `validation`."""

    @field_validator("env", mode="before")
    @classmethod
    def _check_env(cls, env: object) -> object:
        if isinstance(env, dict) and not names_its_reward(env):  # it would fall back to math
            raise ValueError("replaces the config's whole env, so it needs a name or rewards too")
        return env

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.train or self.validation):
            raise ValueError("needs train or validation")
        if not self.train and self.weight != 1:
            raise ValueError("has a weight but no train; remove the weight")
        if self.sampling and not (self.validation or self.holdout):
            raise ValueError("has sampling, which is for validation, but no validation or holdout; remove it")
        _check_holdout(self)
        return self


class Data(Reading, Place):
    kind: Kind = "prompts"
    """What a row is: a prompt to sample replies for, [a reply to imitate](post-training.md#supervised-fine-tuning), or
    [a chosen and a rejected one](post-training.md#preferences). The base configs set it."""
    sources: dict[str, Source] = {}
    """[Several data sets](data.md#several-sources) by name. Each takes the keys above, and those below."""
    images: bool | None = None
    """Whether the model sees [images](images.md). By default it does if it can and a row has one. Set `true` if only
    tools return them, and `false` to train on the text alone."""
    max_image_tokens: PositiveInt | None = None
    """Scales each image down until it fills at most so many tokens. By default the model's processor decides."""
    shuffle: bool = True
    """Shuffles the prompts anew in each epoch."""
    skip_solved: Chance = 0.0
    """The chance of [skipping a prompt](experiments.md#skip-prompts-that-teach-nothing) whose last group had equal
    rewards, and passed."""
    skip_hopeless: Chance = 0.0
    """The same for a prompt whose last group had equal rewards, and did not pass."""
    overlap: Literal["drop", "keep", "refuse"] = "drop"
    """What to do with validation prompts that are also trained on: drop them from validation, keep them, or refuse to
    launch."""

    @field_validator("sources", mode="before")
    @classmethod
    def _check_names(cls, sources: object) -> object:
        if not isinstance(sources, dict):
            raise ValueError("must be a mapping of names to sources, as in {gsm8k: {train: train.jsonl}}")
        for name in sources:
            if name == MAIN or not name.replace("-", "").replace("_", "").isalnum():
                raise ValueError(f"{name!r} cannot name a source; use letters, digits, - and _, and not {MAIN!r}")
        return {name: source for name, source in sources.items() if source is not None}  # null removes a base's

    @model_validator(mode="after")
    def _check(self) -> Self:
        trained = [name for name, source in self.sources.items() if source.train]
        if self.train and trained:
            raise ValueError(f"has both train and sources.{trained[0]}.train; make it a source, or set train: null")
        if not (self.train or self.validation or self.sources):
            raise ValueError(NEEDS_TRAIN)
        _check_holdout(self)
        for name, source in self.named().items():
            if source.chat_template is False and (source.chat_template_args or name != MAIN):
                for key in ("system_prompt", "chat_template_args"):
                    if getattr(source, key):
                        raise ValueError(f"{key} needs a chat template, but the source {name} has chat_template: false")
        for key in ("subset", "train_split", "validation_split"):
            if not (self.train or self.validation) and getattr(self, key) != Place.model_fields[key].default:
                raise ValueError(f"has {key} but no train or validation; put it in the source that it is for")
        return self

    def named(self) -> dict[str, Source]:
        """Every source by its name, which is `Task.source`, with what it takes from this section filled in."""
        shared = {key: getattr(self, key) for key in Reading.model_fields}
        main = {key: getattr(self, key) for key in Place.model_fields}
        sources = self.sources | ({MAIN: Source(**main)} if self.train or self.validation else {})
        return {
            name: source.model_copy(update={key: shared[key] for key in shared if getattr(source, key) is None})
            for name, source in sorted(sources.items())
        }

    def env_of(self, source: str) -> Env | None:
        """The source's own `env` section, or None if it uses the config's."""
        return self.envs().get(source)

    def envs(self) -> dict[str, Env]:
        """The sections of the sources that have their own."""
        return {name: source.env for name, source in self.sources.items() if source.env}

    @property
    def paths(self) -> list[str]:
        return [path for source in self.named().values() for path in (source.train, source.validation) if path]


def key_of(source: str, key: str) -> str:
    """How the config spells one of a source's keys."""
    return f"data.{key}" if source == MAIN else f"data.sources.{source}.{key}"


def _check_holdout(place: Place) -> None:
    if place.holdout and place.validation:
        raise ValueError("has both holdout and validation; remove one, or give the file a source of its own")
    if place.holdout and not place.train:
        raise ValueError("has a holdout but no train to take it from; put it beside train")
