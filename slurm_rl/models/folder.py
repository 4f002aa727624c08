"""What a Hugging Face model folder holds, read without loading a tensor."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from slurm_rl.config.schema import SCORE_HEAD
from slurm_rl.errors import InputError
from slurm_rl.models.checks import check_no_adapter
from slurm_rl.models.spec import ModelSpec, Shape

FP8_BLOCK = 128  # the side of a square of weights that share a scale
SCALES = "_scale_inv"  # added to the name of a tensor in FP8
HEAD = "lm_head.weight"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; model.name must be a whole Hugging Face model folder") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error}); restore the file from the model's source") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: not a JSON object; restore the file from the model's source")
    return content


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies."""

    path: Path
    key: str
    shape: Shape
    dtype: str  # as safetensors names it
    expert: int | None = None  # its index, where one stored tensor holds all experts
    first_row: int = 0  # there, an expert's up matrix lies below its gate
    step: int = 1  # or their rows take turns
    transposed: bool = False
    scales: "Stored | None" = None  # then its bytes are pairs of MXFP4 numbers


def locate(folder: Path) -> dict[str, Stored]:
    """Every tensor, with one name for each expert's matrix however the files hold them."""
    index = folder / "model.safetensors.index.json"
    names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
    files = {
        key: Stored(path, key, tuple(entry["shape"]), entry["dtype"])
        for path in sorted(folder / name for name in names)
        for key, entry in _header(path).items()
    }
    return {name: one for stored in files.values() for name, one in _by_expert(stored, files)}


def _by_expert(stored: Stored, files: dict[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """Takes apart a tensor that holds all of a layer's experts.

    Those with a bias are gpt-oss's: their gate and up rows take turns, and their matrices are in MXFP4 or transposed.
    Those of Qwen3-VL are transposed too, which shows in the shapes of the two.
    """
    found = re.fullmatch(r"((.*\.experts)\.(gate_up|down)_proj)(|_bias|_blocks|_scales)", stored.key)
    if not found or len(stored.shape) != {"_bias": 2, "_blocks": 4}.get(found[4], 3):
        yield stored.key, stored
        return
    matrix, module, parts, form = found[1], found[2], found[3].split("_"), found[4]
    interleaved, (experts, rows, *columns) = f"{matrix}_bias" in files, stored.shape
    if form in ("_blocks", "_scales"):
        blocks, scales = files.get(f"{matrix}_blocks"), files.get(f"{matrix}_scales")
        if not (blocks and scales and blocks.shape == (*scales.shape, 16) and blocks.dtype == scales.dtype == "U8"):
            yield stored.key, stored  # and is refused by its name
            return
        stored, columns = replace(blocks, scales=scales), [32 * scales.shape[-1]]
    elif not form and (interleaved or _are_transposed(files, module)):
        stored, rows, columns = replace(stored, transposed=True), columns[0], [rows]
    shape = rows // len(parts), *columns
    for expert, (number, part) in itertools.product(range(experts), enumerate(parts)):
        first, step = (number, len(parts)) if interleaved else (number * shape[0], 1)
        name = f"{module}.{expert}.{part}_proj.{'bias' if form == '_bias' else 'weight'}"
        yield name, replace(stored, shape=shape, expert=expert, first_row=first, step=step)


def _are_transposed(files: dict[str, Stored], module: str) -> bool:
    first, second = (files.get(f"{module}.{name}_proj") for name in ("gate_up", "down"))
    return bool(first and second and first.shape[1:] == (second.shape[2], 2 * second.shape[1]))


def stored_tensors(folder: Path) -> dict[str, tuple[Path, Shape]]:
    """The file and the shape of each tensor."""
    return {name: (one.path, one.shape) for name, one in locate(folder).items()}


def _header(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, 100 * 2**20)))  # the format's own limit
        header.pop("__metadata__", None)
        if path.stat().st_size < 8 + length + max(entry["data_offsets"][1] for entry in header.values()):
            raise ValueError("it is cut short")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{path}: not a whole safetensors file ({reason}); download or save it again") from None
    return header


def check_tensors(folder: Path, spec: ModelSpec, family: str | None = None) -> None:
    check_no_adapter(folder)
    found_at, wanted = locate(folder), spec.tensors
    stored = {name: one.shape for name, one in found_at.items()}
    if SCORE_HEAD not in stored:  # a new one is made
        wanted.pop(SCORE_HEAD, None)
    elif not spec.scores:
        raise InputError(f"{folder}: is a reward model, which writes no text; name it in reward_model.name instead")
    for name, shape in list(wanted.items()):
        if name in found_at and found_at[name].dtype.startswith("F8"):
            wanted[name + SCALES] = tuple(math.ceil(size / FP8_BLOCK) for size in shape)
    unused = r"rotary_emb\.inv_freq$|^lm_head\.weight$" + (f"|{spec.spare}" if spec.spare else "")
    for name in sorted(wanted.keys() | {name for name in stored if not re.search(unused, name)}):
        if stored.get(name) != wanted.get(name):
            found, expected = (shapes.get(name, "absent") for shapes in (stored, wanted))
            raise InputError(
                f"{folder}: tensor {name} is {found} in the weight files but {expected} by config.json; "
                + (f"correct the tensors that {family} lists" if family else "download or save the model again")
            )
    embedding = next(name for weight in spec.weights if weight.place == "first" for name in weight.parts)
    if spec.tied and HEAD in found_at and not _are_equal(found_at[HEAD], found_at[embedding]):
        raise InputError(
            f"{folder}: config.json has tie_word_embeddings: true, but the stored {HEAD} differs from {embedding}; "
            f"set it to false to train with that head, as transformers would run it, or delete {HEAD} to tie them"
        )


def _are_equal(one: Stored, other: Stored) -> bool:
    """Whether two stored matrices have the same values."""
    chunks = zip(_values(one), _values(other), strict=True)
    return one.shape == other.shape and all(np.array_equal(*pair) for pair in chunks)


def _values(stored: Stored) -> Iterator[np.ndarray]:
    """A tensor's values in FP32, a few million at a time. NumPy has no BF16, which is the upper half of an FP32."""
    kind = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}.get(stored.dtype, "u1")
    with stored.path.open("rb") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little") + _header(stored.path)[stored.key]["data_offsets"][0])
        for left in range(math.prod(stored.shape), 0, -(2**22)):
            chunk = np.fromfile(file, kind, min(left, 2**22))
            yield (chunk.astype("<u4") << 16).view("<f4") if stored.dtype == "BF16" else chunk.astype("<f4")


def digest(folder: Path) -> str:
    """Tells models apart by their config and a sample of their weights; reading all would take minutes."""
    seen = hashlib.sha256(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode())
    for path in sorted({path for path, _ in stored_tensors(folder).values()}):
        with path.open("rb") as file:
            for part in range(16):
                file.seek(path.stat().st_size * part // 16)
                seen.update(file.read(4096))
    return seen.hexdigest()


def stop_tokens(folder: Path) -> set[int]:
    """Every token that the model's configs name as ending a reply. Llama 3 has three."""
    stops = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        settings = read_json(path) if path.exists() else {}
        ids = settings.get("eos_token_id", settings.get("text_config", {}).get("eos_token_id"))
        stops |= {ids} if isinstance(ids, int) else set(ids or [])
    return stops


def padding_token(folder: Path) -> int | None:
    """The token that transformers passes over at the end of a text, when a reward model in this folder scores it.

    A model that is yet to become one gets its tokenizer's padding, or else its end token, as in TRL.
    """
    settings = read_json(folder / "config.json")
    if SCORE_HEAD in locate(folder) or any("Classification" in name for name in settings.get("architectures") or []):
        return settings.get("pad_token_id", settings.get("text_config", {}).get("pad_token_id"))
    named = special_tokens(folder)
    return load_tokenizer(folder).token_to_id(named.get("pad_token") or named.get("eos_token") or "")


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    paths = filter(Path.exists, (folder / "special_tokens_map.json", folder / "tokenizer_config.json"))
    return {key: value for path in paths for key, value in read_json(path).items()}


def special_tokens(folder: Path) -> dict[str, str]:
    """The texts of `bos_token`, `eos_token` and their like."""
    tokens = {key: value for key, value in tokenizer_settings(folder).items() if key.endswith("_token") and value}
    return {key: value["content"] if isinstance(value, dict) else value for key, value in tokens.items()}


def load_tokenizer(folder: Path) -> Any:
    """The bare tokenizer, without its chat template: that needs transformers, which a login node may lack."""
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # it raises nothing narrower
        raise InputError(
            f"{folder}: has no tokenizer.json that can be read ({error}); save the tokenizer into this folder"
        ) from None
