"""Says whether a family describes a model rightly, or which shipped family comes nearest to one that has none."""

import tempfile
from pathlib import Path

import transformers

from slurm_rl.errors import InputError
from slurm_rl.models import FAMILIES, load_spec
from slurm_rl.models.folder import check_tensors, read_json, stored_tensors
from slurm_rl.parity.compare import Agreement, Difference, compare
from slurm_rl.parity.reference import Reference
from slurm_rl.trainer.ranks import Ranks

_BORROWED = """from slurm_rl.models import FAMILIES


def describe(hf):
    return FAMILIES["{name}"](hf | {{"model_type": "{name}"}})
"""
_GUIDE = 'see "Your own" in docs/models.md'


def check_model(source: Path, family: str | None, ranks: Ranks) -> str:
    """Returns what to say if the trainer computes what transformers does, and raises an InputError otherwise."""
    model_type = str(read_json(source / "config.json").get("model_type"))
    if claimed := bool(family or model_type in FAMILIES):
        spec = load_spec(source, family)
        if any(source.glob("model*.safetensors")):
            check_tensors(source, spec, family)
    with tempfile.TemporaryDirectory(prefix="slurm-rl-") as scratch:
        reference = Reference(source, Path(scratch))
        if not claimed:
            raise InputError(f"no family has model_type {model_type!r}. {_nearest(source, reference, ranks)}")
        found, what = _attempt(reference, family, ranks), family or f"the family {model_type}"
    theirs = f"{type(reference.model).__name__} of transformers {transformers.__version__}"
    if isinstance(found, Difference):
        raise InputError(f"{what} does not describe {theirs}. {_describe(found)}")
    return (
        f"The trainer, with {what}, agrees with {theirs} on a tiny copy of all {len(reference.layers)} layers.\n"
        f"The largest errors: {found.layers:.0e} in a layer's output, {found.logprobs:.0e} in a log-prob, and "
        f"{found.gradients:.0e} in the gradients of {found.tensors:,} tensors."
    )


def _attempt(reference: Reference, family: str | None, ranks: Ranks) -> Agreement | Difference:
    """Before any layer is run, `reached` is below -1, and the lower the more tensors differ."""
    try:
        spec = load_spec(reference.folder, family)
    except InputError as error:
        raise InputError(f"with the sizes made tiny: {_without_path(error, reference.folder)}") from None
    try:
        check_tensors(reference.folder, spec, family)
    except InputError as error:
        stored = {name: shape for name, (_, shape) in stored_tensors(reference.folder).items()}
        names = sorted({name for name, _ in stored.items() ^ spec.tensors.items()})
        name = next((name for name in names if f"tensor {name} " in str(error)), None)
        if not name:
            raise
        theirs, ours = (shapes.get(name, "absent") for shapes in (stored, spec.tensors))
        return Difference(
            f"the tensor {name}, which is {theirs} in transformers and {ours} in the family", 0, -1 - len(names)
        )
    return compare(reference, family, ranks)


def _nearest(source: Path, reference: Reference, ranks: Ranks) -> str:
    """Tries each shipped family, through the very file that the user would write."""
    file, differences, refusals, seen = reference.folder.with_name("family.py"), {}, {}, []
    for name in sorted(FAMILIES, key=lambda name: name != "llama"):
        file.write_text(text := _BORROWED.format(name=name))
        try:
            if (spec := load_spec(source, str(file))) in seen:
                continue
            seen.append(spec)
            found = _attempt(reference, str(file), ranks)
        except InputError as error:
            refusals[name] = _without_path(error, source)
            continue
        if isinstance(found, Agreement):
            return (
                f"A tiny copy agrees with the family {name}, in log-probs and gradients. "
                f"Save this in a file, and name that in model.family:\n\n{text}"
            )
        differences[name] = found
    nearest = max(differences, key=lambda name: differences[name].reached, default=None)
    if nearest and (differences[nearest].reached >= -1 or "llama" not in refusals):
        why = f"The nearest is {nearest}. {_describe(differences[nearest])}"
    else:  # none has its tensors
        why = f"It is no Llama, because {refusals['llama']}."
    return f"No shipped family agrees with it.\n{why}\nTo describe it in model.family, {_GUIDE}."


def _describe(found: Difference) -> str:
    size = f" The error there is {found.error:.1e}." if found.error else ""
    return f"The first difference is in {found.place}.{size}"


def _without_path(error: InputError, folder: Path) -> str:
    text = str(error)
    return text.partition(": ")[2] if text.startswith(str(folder)) else text
