"""From a file, its `extends` chain, a launcher and `key=value` overrides to a checked Config."""

import difflib
import glob
import itertools
import math
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from slurm_rl.config import formats, rules, yaml_text
from slurm_rl.config.data import Source
from slurm_rl.config.env import with_rewards
from slurm_rl.config.launcher import Resources, Role
from slurm_rl.config.redaction import redacted
from slurm_rl.config.schema import Config
from slurm_rl.config.section import Section, merge, split_step
from slurm_rl.errors import InputError

_PACKAGE = Path(__file__).parent.parent
# configs/, launchers/ and sbatch/ lie inside an installed wheel, and beside the package in a checkout.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

_MISSING = object()
_USUAL_NAMES = {"learning_rate": "lr", "num_generations": "samples_per_prompt", "max_steps": "steps"}


@dataclass(frozen=True)
class _Layer:
    source: str
    values: dict[str, Any]
    folder: Path  # where its relative paths are looked for first


def load_config(path: str | Path, overrides: Sequence[str] = (), launcher: str | None = None) -> Config:
    """Reads and checks a config. An InputError names each mistake, and the file or override that made it."""
    if isinstance(overrides, str | Mapping):
        raise InputError(f'overrides: must be a list, as in ["trainer.lr=1e-6"], and not {reprlib.repr(overrides)}')
    file = find(str(path), Path.cwd(), "configs", "config")
    layers = _chain(file, "configs")
    if launcher is not None:
        layers.append(_Layer("--launcher", {"launcher": launcher}, Path.cwd()))
    written, layers = layers, _with_launcher(layers + [_override(text) for text in overrides])

    values = _merged(layers, file)
    if kept := formats.settings_to_keep(run_dir := Path(str(values["run_dir"]))):
        shipped = itertools.takewhile(lambda layer: Path(layer.source).is_relative_to(SHIPPED / "configs"), layers)
        layers.insert(len(list(shipped)), _Layer(str(run_dir / "config.yaml"), kept, run_dir))
    if length := _schedule_to_keep(run_dir, values):
        layers.insert(0, _Layer(str(run_dir / "config.yaml"), {"trainer": {"schedule_steps": length}}, run_dir))

    while True:
        config, found = _checked(values := _merged(layers, file))
        idle = [key.split(".") for key, text in found if text.startswith("has no effect")]
        dropped = [parts for parts in idle if overrides and _is_overridden(parts, layers, written, file)]
        idle += [[*key.split("."), "holdout"] for key, text in found if text.startswith("has both holdout")]
        if not (dropped := dropped + [parts for parts in idle if _is_inherited(parts, layers)]):
            break
        layers = [replace(layer, values=_without(layer.values, dropped[0])) for layer in layers]
    if found or not config:
        raise InputError("\n".join(dict.fromkeys(_locate(*problem, layers, values, file) for problem in found)))
    return config


def with_steps(config: Config, rows: int) -> Config:
    """The config with `steps` in place of `trainer.epochs`, for so many training rows."""
    if not (epochs := config.trainer.epochs):
        return config
    steps = math.ceil(epochs * rows / (config.batch_size if config.offline else config.rollout.prompts_per_step))
    resolved, found = _checked(merge(config.model_dump(), {"steps": steps, "trainer": {"epochs": None}}))
    if found or not resolved:
        why = f"trainer.epochs = {epochs:g} over {rows:,} rows makes {steps:,} steps"
        raise InputError("\n".join(f"{key}: {text} ({why})" for key, text in found))
    return resolved


def run_dir_of(path: str | Path, overrides: Sequence[str] = ()) -> str:
    """The directory that a config names. The config is not checked, and nothing is taken from a run in there."""
    file = find(str(path), Path.cwd(), "configs", "config")
    return str(_merged(_chain(file, "configs") + [_override(text) for text in overrides], file)["run_dir"])


def _checked(values: dict[str, Any]) -> tuple[Config | None, list[tuple[str, str]]]:
    """The config, if each key is valid by itself, and what is wrong with it."""
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        return None, list(_explain(error, Config, ""))
    found: list[tuple[str, str]] = []
    for role in get_args(Role):
        try:
            config.launcher.resources(role)
        except ValidationError as error:
            found += _explain(error, Resources, f"launcher.{role}.")
    return config, found or list(rules.problems(config))


def _schedule_to_keep(run_dir: Path, values: dict[str, Any]) -> int | None:
    """The length of the learning-rate schedule of a run that continues, whatever `steps` is now."""
    decays = _lookup(values, ["trainer", "lr_schedule"]) not in ("constant", _MISSING)
    if not (decays and any(run_dir.glob("checkpoints/step_*")) and (run_dir / "config.yaml").is_file()):
        return None
    return yaml_text.read(run_dir / "config.yaml").get("trainer", {}).get("schedule_steps")


def _is_inherited(key: list[str], layers: list[_Layer]) -> bool:
    """Whether the key's value comes from a shipped file or from a run's stored config, and not from the user."""
    files = [Path(layer.source) for layer in layers if _lookup(layer.values, key) is not _MISSING]
    shipped = any(file.is_relative_to(SHIPPED / folder) for file in files[-1:] for folder in ("configs", "launchers"))
    return shipped or any(file.name == "config.yaml" and file.with_name("run.json").exists() for file in files[-1:])


def _is_overridden(key: list[str], layers: list[_Layer], written: list[_Layer], file: Path) -> bool:
    """Whether a key of the files had an effect until the command line changed another, and can now be left out."""
    sources = [layer.source for layer in layers if _lookup(layer.values, key) is not _MISSING]
    if not sources or sources[-1] == "command line":
        return False
    config, found = _checked(_merged(_with_launcher(written), file))
    _, without = _checked(_without(_merged(layers, file), key))
    missed = any(name.split(".")[: len(key)] == key for name, _ in without)
    return config is not None and ".".join(key) not in dict(found) and not missed


def _without(values: Any, key: list[str]) -> Any:
    if not (isinstance(values, dict) and key[0] in values):
        return values
    rest = {name: value for name, value in values.items() if name != key[0]}
    return values | {key[0]: _without(values[key[0]], key[1:])} if key[1:] else rest


def _merged(layers: list[_Layer], file: Path) -> dict[str, Any]:
    values = formats.with_its_defaults(reduce(merge, [_with_one_length(layer) for layer in layers]))
    values.setdefault("name", file.stem)
    if _lookup(values, ["launcher", "heterogeneous"]) is False and values.get("placement", "split") == "split":
        values["placement"] = "shared"
    if values.get("run_dir") is None:
        values["run_dir"] = f"runs/{values['name']}"
    if isinstance(values["run_dir"], str) and values["run_dir"]:
        values["run_dir"] = os.path.abspath(os.path.expanduser(values["run_dir"]))
    return values


def find(name: str, folder: Path, shipped: str, what: str) -> Path:
    given = os.path.expanduser(name)
    for base in (folder, Path.cwd(), SHIPPED / shipped, SHIPPED):
        for path in (base / given, base / f"{given}.yaml"):
            if os.path.isfile(path):
                return Path(os.path.abspath(path))
    every = sorted(path.relative_to(SHIPPED / shipped).with_suffix("") for path in (SHIPPED / shipped).rglob("*.yaml"))
    alike = [path for path in every if path.name == Path(name).name.removesuffix(".yaml")]
    names = ", ".join(map(str, alike or [path for path in every if len(path.parts) == 1]))
    raise InputError(f"{what}: there is no file {name!r}; give the path of one, or one of these names: {names}")


def _chain(file: Path, shipped: str, above: tuple[Path, ...] = ()) -> list[_Layer]:
    if file in above:
        raise InputError(f"{above[-1]}: extends: {file} is part of a loop; remove one `extends`")
    values = yaml_text.read(file)
    base = values.pop("extends", None)
    own = _Layer(str(file), values, file.parent)
    if base is None:
        return [own]
    parent = find(str(base), file.parent, shipped, f"{file}: extends")
    if parent == file:  # a local slurm.yaml that extends the shipped one
        parent = find(str(SHIPPED / shipped / str(base)), file.parent, shipped, f"{file}: extends")
    return [*_chain(parent, shipped, (*above, file)), own]


def _override(text: str) -> _Layer:
    key, equals, value = text.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts) or len(parts) > yaml_text.MAX_DEPTH:
        raise InputError(f"command line: {text!r} is not an override; write key=value, as in trainer.lr=1e-6")
    # Where only text makes sense, `name=a: b #1` is that text and not YAML.
    annotation = getattr(getattr(_section(Config, parts[:-1]), "model_fields", {}).get(parts[-1]), "annotation", None)
    is_text = value != "null" and _leaves(annotation) - {type(None)} == {str}
    parsed: Any = value if is_text else yaml_text.parse(value, f"command line: {key}")
    return _Layer("command line", _nest(parts, parsed), Path.cwd())


def _nest(parts: Sequence[str], value: Any) -> Any:
    return {parts[0]: _nest(parts[1:], value)} if parts else value


def _leaves(annotation: Any) -> set[Any]:
    """The types that an annotation admits, with unions and Annotated unwrapped."""
    if hasattr(annotation, "__metadata__"):
        return _leaves(annotation.__origin__)
    if type(None) in get_args(annotation):
        return {leaf for choice in get_args(annotation) for leaf in _leaves(choice)}
    return {annotation}


def _section(root: type[Section], parts: Sequence[str]) -> type[Section] | None:
    if not parts:
        return root
    for leaf in _leaves(getattr(root.model_fields.get(parts[0]), "annotation", None)):
        if isinstance(leaf, type) and issubclass(leaf, Section):
            return _section(leaf, parts[1:])
        if get_origin(leaf) is dict and get_args(leaf)[1] is Source and len(parts) > 1:
            return _section(Source, parts[2:])
    return None


def _keys(section: type[Section] | None) -> list[str]:
    return list(section.model_fields) if section else []


def _with_launcher(layers: list[_Layer]) -> list[_Layer]:
    """Put in the launcher file that was named last. Naming one drops the launcher settings made before."""
    kept: list[_Layer] = []
    site: list[_Layer] = []
    named: tuple[str, _Layer] | None = None
    for layer in layers:
        kept.append(_Layer(layer.source, {k: v for k, v in layer.values.items() if k != "launcher"}, layer.folder))
        value = layer.values.get("launcher", {})
        if isinstance(value, str):
            value = {"extends": value}
        if isinstance(value, dict) and "extends" in value:
            value = dict(value)
            named, site = (str(value.pop("extends")), layer), []
        site.append(_Layer(layer.source, {"launcher": value}, layer.folder))
    if named:
        file = find(named[0], named[1].folder, "launchers", f"{named[1].source}: launcher")
        site = [_Layer(one.source, {"launcher": one.values}, one.folder) for one in _chain(file, "launchers")] + site
    return kept + site


def _with_one_length(layer: _Layer) -> dict[str, Any]:
    """A layer's values, in which `steps` takes the place of the epochs that its base has set."""
    values, epochs = _with_absolute_paths(layer), _lookup(layer.values, ["trainer", "epochs"])
    if "steps" in values and epochs not in (None, _MISSING):
        raise InputError(f"{layer.source}: has both steps and trainer.epochs; remove one of them")
    return merge({"trainer": {"epochs": None}}, values) if "steps" in values else values


def _with_absolute_paths(layer: _Layer) -> dict[str, Any]:
    values = with_rewards(layer.values, layer.folder)
    sources = _lookup(values, ["data", "sources"])
    places = [["data"], *(["data", "sources", name] for name in (sources if isinstance(sources, dict) else ()))]
    uses = [[*place, use] for place in places for use in ("train", "validation", "image_folder")]
    others = ["model.name", "model.family", "model.chat_template", "trainer.lora.adapter", "sandbox.images"]
    others += ["repair.system_prompt", "repair.user_prompt", "teacher.name", "judge.name", "reward_model.name"]
    others += ["generator.draft.name"]
    teachers = [[*place, "teacher", "name"] for place in places[1:]]
    for *above, key in [*(name.split(".") for name in others), *teachers, *uses]:
        name = _lookup(values, [*above, key])
        if isinstance(name, str) and name:
            path, step = split_step(name) if key == "name" else (name, None)
            found = {key: _absolute(path, layer.folder) + f":{step}" * bool(step)}
            if key in ("train", "validation") and os.path.isabs(found[key]) and not os.path.isdir(found[key]):
                # A file has no splits, so it drops the one that a base chose for its own data set.
                split = f"{key}_split"
                found[split] = _lookup(values, above).get(split, Source.model_fields[split].default)
            values = merge(values, _nest(above, found))
    return values


def _absolute(name: str, folder: Path) -> str:
    for base in (str(folder), os.getcwd()):
        if os.path.exists(path := os.path.abspath(os.path.join(base, os.path.expanduser(name)))):
            return path
        pattern = os.path.abspath(os.path.join(glob.escape(base), os.path.expanduser(name)))
        if any(glob.iglob(pattern, recursive=True)):
            return pattern
    return name


def _lookup(values: Any, parts: Sequence[str]) -> Any:
    for part in parts:
        values = values.get(part, _MISSING) if isinstance(values, dict) else _MISSING
    return values


def _explain(error: ValidationError, root: type[Section], prefix: str) -> Iterator[tuple[str, str]]:
    for item in error.errors():
        parts = [str(part) for part in item["loc"]]
        text = item["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if item["type"] == "extra_forbidden":
            known = _keys(_section(root, parts[:-1]))
            name = _USUAL_NAMES.get(parts[-1].lower(), parts[-1].lower())
            elsewhere = [f"{one}.{name}" for one in root.model_fields if name in _keys(_section(root, [one]))]
            close = [name] if name in known else elsewhere * (len(elsewhere) == 1)
            close = close or difflib.get_close_matches(name, known, n=1)
            text = f"unknown key; did you mean {close[0]}?" if close else f"unknown key; known: {', '.join(known)}"
        elif item["type"] == "missing":
            text = "is required; add it"
        elif item["type"] == "model_type":
            text = "must be a mapping of `key: value`"
        elif item["type"] == "string_type":
            text = "must be text; put it in quotes"
        yield (prefix + ".".join(parts)).rstrip("."), text


def _locate(key: str, text: str, layers: list[_Layer], values: dict[str, Any], file: Path) -> str:
    parts = key.split(".")
    sources = [layer.source for layer in layers if _lookup(layer.values, parts) is not _MISSING]
    value = _lookup(values, parts)
    shown = "" if value is _MISSING else f" = {reprlib.Repr(maxstring=120).repr(redacted(value, key))}"
    return f"{sources[-1] if sources else file}: {key}{shown}: {text}"
