"""Asks the engines of this Python for their versions, and for the names of their options.

It is run as text in other Pythons and in containers, so it imports nothing of slurm_rl.
"""

import contextlib
import dataclasses
import importlib
import importlib.metadata
import importlib.util
import json
import sys
import typing
from pathlib import Path

# Where each engine spells out most of its options, and how.
_SOURCES = {
    "vllm": (["engine/arg_utils.py"], '"--{dashed}"'),
    "megatron": (["core/transformer/transformer_config.py", "core/model_parallel_config.py"], "\n    {key}: "),
}


def versions(modules: list[str], distributions: list[str]) -> dict[str, typing.Any]:
    """Imports nothing. A checkout on the PYTHONPATH is found, but has no version."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in distributions}
    missing = [module for module in modules if not importlib.util.find_spec(module)]
    return {"versions": {name: one.version for name, one in found.items() if one}, "missing": missing}


def options(engine: str, keys: list[str]) -> list[str]:
    """Names that the engine takes. It is imported, which takes 20 s, only if its source does not show all `keys`."""
    spec, (files, form) = importlib.util.find_spec(engine), _SOURCES[engine]
    folders = (spec and spec.submodule_search_locations) or []
    paths = [Path(folder, file) for folder in folders for file in files]
    text = "".join(path.read_text("utf-8") for path in paths if path.exists())
    if all(form.format(key=key, dashed=key.replace("_", "-")) in text for key in keys):
        return keys
    if engine == "megatron":
        return list(importlib.import_module("megatron.core.transformer").MLATransformerConfig.__dataclass_fields__)
    return _vllm_options()


def complaint(values: dict[str, str]) -> str:
    """What vLLM's parser says against these options. Empty if it takes them."""
    parser, said = _vllm_parser(), []

    def refuse(message: str) -> None:
        said.append(message)
        raise SystemExit

    parser.error = refuse
    with contextlib.suppress(SystemExit):
        parser.parse_args([f"--{key.replace('_', '-')}={value}" for key, value in values.items()])
    return "".join(said[:1])


def _vllm_parser() -> typing.Any:
    platforms: typing.Any = importlib.import_module("vllm.platforms")
    if platforms.current_platform.is_unspecified():  # on a login node; its parser needs some device
        platforms.current_platform = importlib.import_module("vllm.platforms.cpu").CpuPlatform()
    return vllm_cli().make_arg_parser(importlib.import_module("vllm.utils.argparse_utils").FlexibleArgumentParser())


def vllm_cli() -> typing.Any:
    """The module with vLLM's command line, which moved in 0.29 and again in 0.33."""
    return vllm_entry_point("common.cli_args", "launchers.cli_args", "openai.cli_args")


def vllm_entry_point(*names: str) -> typing.Any:
    """The first of these modules that this release has."""
    root = Path(*importlib.import_module("vllm.entrypoints").__path__)
    name = next((name for name in names if (root / f"{name.replace('.', '/')}.py").exists()), names[0])
    return importlib.import_module(f"vllm.entrypoints.{name}")


def _vllm_options() -> list[str]:
    """Its flags, and as in compilation_config.mode, the fields of those that take a section."""
    parser = _vllm_parser()
    names = [flag[2:].replace("-", "_") for flag in parser._option_string_actions if flag.startswith("--")]
    for field in dataclasses.fields(importlib.import_module("vllm.config").VllmConfig):
        for kind in filter(dataclasses.is_dataclass, [field.type, *typing.get_args(field.type)]):
            names += [f"{field.name}.{name}" for name in kind.__dataclass_fields__ if field.name in names]
    return names


if __name__ == "__main__":
    question, *arguments = json.loads(sys.argv[1])
    print("\nanswer:", json.dumps(globals()[question](*arguments)), flush=True)
