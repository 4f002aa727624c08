"""YAML as people mean it: 1e-6 is a number, 4:00:00 and 2026-01-01 are text, and a repeated key is a mistake."""

import re
from pathlib import Path
from typing import Any

import yaml

from slurm_rl.errors import InputError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 256 * 1024, 20_000, 20

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if key.tag not in (_TAG + "str", _TAG + "merge"):
                    raise yaml.MarkedYAMLError(problem="a key must be text; quote it", problem_mark=key.start_mark)
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_document(self, node: Any) -> Any:
        pending = [(node, 0)]  # aliases can repeat or contain themselves, so count before expanding them
        for _ in range(MAX_VALUES):
            if not pending:
                return super().construct_document(node)
            item, depth = pending.pop()
            if depth > MAX_DEPTH:
                break
            if isinstance(item, yaml.CollectionNode):
                children = [value for _, value in item.value] if isinstance(item, yaml.MappingNode) else item.value
                pending += [(child, depth + 1) for child in children]
        raise yaml.YAMLError(f"with aliases expanded it has over {MAX_VALUES} values or {MAX_DEPTH} levels")


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either the loader above or a stock one would not read back as text."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in forms if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, forms in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(_TAG + "int", re.compile(r"[-+]?(0|[1-9][0-9_]*)$"), list("-+0123456789"))
    _kind.add_implicit_resolver(
        _TAG + "float", re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"), list("-+.0123456789")
    )


def parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{path}: a config may have at most {MAX_BYTES // 1024} KiB; is this the right file?")
    content = parse(text, str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path}: a config is a YAML mapping of `key: value` lines; see configs/quickstart.yaml")
    return content


def dump(content: dict[str, Any]) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
