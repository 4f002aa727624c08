"""What a LoRA adapter in PEFT's format holds, and where that lies in a model. No tensor is loaded."""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from slurm_rl.config.schema import Lora
from slurm_rl.errors import InputError
from slurm_rl.models.lora import Adapter, Pair, adaptable, new_adapters, stacked_adapters, weight_id
from slurm_rl.models.spec import ModelSpec, Weight

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

_MERGE = "merge it with PEFT's merge_and_unload(), and give the result as model.name"
# Settings under which PEFT computes something else than W + scale x B A, or trains more than A and B.
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that are trained in full",
    "trainable_token_indices": "trained embeddings",
    "lora_bias": "a bias on B",
    "fan_in_fan_out": "transposed matrices",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QALoRA",
    **dict.fromkeys(["use_bdlora", "arrow_config", "kasa_config", "monteclora_config"], "a variant of LoRA"),
}
# The others change the base model's weights, or freeze a part of the adapter.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"


def adapters_of(spec: ModelSpec, lora: Lora) -> dict[str, Adapter]:
    """The adapters that a run trains, by `weight_id`."""
    if not lora.adapter:
        return new_adapters(spec, lora.rank, lora.scale)
    stored = PeftAdapter(Path(lora.adapter))
    if lora.digest and stored.digest != lora.digest:
        raise stored.refusal("is no longer the adapter that the run began with; restore that")
    return stacked_adapters(spec, stored.pairs(spec))


def fused_name(weight: Weight) -> tuple[str, str]:
    """The module and the parameter in which transformers holds this matrix of all of a layer's experts."""
    module = weight_id(weight).partition(".experts.")[0].replace("block_sparse_moe", "mlp") + ".experts"
    return module, "down_proj" if "fc2" in weight.name else "gate_up_proj" if len(weight.parts) > 1 else "up_proj"


def from_layer(name: str) -> str:
    """A name from its layer on. What comes before differs between a model's classes, and from that in its files."""
    return name[max(name.find("layers."), 0) :]


class PeftAdapter:
    def __init__(self, folder: Path) -> None:
        """Refuses files that cannot be read, and every kind of adapter but plain LoRA."""
        self.folder = folder
        if not (folder / CONFIG).is_file():
            below = min((one.parent for depth in range(1, 4) for one in folder.glob("*/" * depth + CONFIG)), default="")
            raise self.refusal(f"has no {CONFIG}; give {below or 'the folder that save_pretrained wrote'}")
        if not (folder / TENSORS).is_file():
            raise self.refusal(f"has no {TENSORS}; load the adapter with PEFT, and save it again")
        try:
            self.settings: dict[str, Any] = {"r": 8, "lora_alpha": 8} | json.loads((folder / CONFIG).read_bytes())
            with (folder / TENSORS).open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                self._entries, self._start = json.loads(file.read(min(length, 100 * 2**20))), 8 + length
            self._entries.pop("__metadata__", None)
            end = self._start + max(entry["data_offsets"][1] for entry in self._entries.values())
            if (folder / TENSORS).stat().st_size < end:
                raise ValueError(f"{TENSORS} is cut short")
        except (OSError, ValueError, TypeError) as error:
            raise self.refusal(f"cannot be read ({error}); download or save it again") from None
        self._check_kind()

    def refusal(self, reason: str) -> InputError:
        return InputError(f"trainer.lora.adapter = {self.folder}: {reason}")

    @cached_property
    def digest(self) -> str:
        """Of all its bytes, and of the settings that say what they mean."""
        meaning = [self.settings.get(key) for key in ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")]
        with (self.folder / TENSORS).open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.sha256(json.dumps(meaning).encode())).hexdigest()[:16]

    def pairs(self, spec: ModelSpec) -> list[Pair]:
        """Refuses a tensor for which this model has no place."""
        weights, found = adaptable(spec), list[Pair]()
        matrices = {from_layer(name): (name, shape) for one in weights for name, shape in one.parts.items()}
        experts = defaultdict[int | str, list[Weight]](list)
        for weight in (weight for weight in weights if weight.expert is not None):
            experts[weight.place].append(weight)
        above = {"model", "language_model", *weight_id(weights[0]).partition("layers.")[0].split(".")}
        for key, a, b in self._modules():
            name = key.removeprefix(PREFIX).replace(".base_layer", "")
            in_decoder = set(name.partition("layers.")[0].split(".")) <= above
            fused = re.fullmatch(r"layers\.(\d+)\.(\w+\.)?experts", from_layer(name))
            if in_decoder and (matrix := matrices.get(f"{from_layer(name)}.weight")):
                if (b[0], a[1]) != matrix[1]:
                    raise self._other_shape(name, (b[0], a[1]), matrix[1])
                found.append(Pair((matrix[0],), a[0], self._scale(name, a[0]), key))
            elif in_decoder and fused and (held := experts.get(int(fused[1]))):
                if not (alike := [weight for weight in held if weight.shape == (b[0], a[1])]):
                    raise self._other_shape(name, (b[0], a[1]), held[0].shape)
                if len(alike) > spec.experts:  # up and down are square
                    is_down = self._wraps_down(key, name)
                    alike = [weight for weight in alike if (fused_name(weight)[1] == "down_proj") == is_down]
                rank, turns = a[0] // len(alike), spec.fused_experts == "interleaved"
                scale = self._scale(f"{name}.{fused_name(alike[0])[1]}", a[0] / len(alike))
                found += [Pair(tuple(weight.parts), rank, scale, key, weight.expert, turns) for weight in alike]
            elif in_decoder or not self._is_zero(f"{key}.lora_B.weight"):  # training on text leaves a tower's at zero
                raise self.refusal(
                    f"adapts {name}, which is no matrix of attention or an MLP in this model (routers stay frozen); "
                    f"if it was made for this model, {_MERGE}"
                )
        if not found:
            raise self.refusal("adapts nothing in the language model; give another")
        return found

    def _check_kind(self) -> None:
        get = self.settings.get
        if get("peft_type") != "LORA":
            raise self.refusal(f"has peft_type = {get('peft_type')!r}, and only LORA is supported; {_MERGE}")
        for key, what in _REFUSED.items():
            if get(key):
                raise self.refusal(f"has {key} = {get(key)!r}, and there is no support for {what}; {_MERGE}")
        if get("bias", "none") != "none":
            raise self.refusal(f"has bias = {get('bias')!r}, and there is no support for trained biases; {_MERGE}")
        if (start := get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise self.refusal(f"has init_lora_weights = {start!r}, so it is no plain LoRA on the base model; {_MERGE}")
        patterns = [get(key) or {} for key in ("rank_pattern", "alpha_pattern")]
        try:
            numbers: list[Any] = [
                get("r"),
                get("lora_alpha"),
                *(one for pattern in patterns for one in pattern.values()),
            ]
            if not all(0 < number < math.inf for number in numbers) or not isinstance(get("r"), int):
                raise ValueError("ranks and alphas must be above 0")
            for key in (key for pattern in patterns for key in pattern):
                re.compile(f"({key})")
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise self.refusal(f"has a wrong rank, alpha or pattern in {CONFIG} ({error}); restore that file") from None

    def _modules(self) -> Iterator[tuple[str, list[int], list[int]]]:
        """Each adapted module's key, with the shapes of its A and B."""
        for name in self._entries:
            if not re.search(r"\.lora_[AB]\.weight$", name):
                raise self.refusal(f"holds {name}, which is no A or B of a linear layer; {_MERGE}")
        for key in sorted({name.rpartition(".lora_")[0] for name in self._entries}):
            a, b = (self._entries.get(f"{key}.lora_{half}.weight", {}).get("shape", []) for half in "AB")
            if not (len(a) == len(b) >= 2 and a[0] == b[1]):
                raise self.refusal(f"the A and B of {key} do not fit together ({a} and {b}); save it again")
            yield key, a, b

    def _wraps_down(self, key: str, name: str) -> bool:
        """PEFT wraps the experts once for each parameter that it adapts, and the down projection's is outermost."""
        targets = self.settings.get("target_parameters") or []
        return not key.endswith(".base_layer") and any(f".{name}.down_proj".endswith(f".{one}") for one in targets)

    def _scale(self, name: str, rank: float) -> float:
        def setting(key: str, otherwise: str) -> float:
            patterns = self.settings.get(key) or {}
            found = (value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", name))
            return next(found, self.settings[otherwise])

        if rank != (stated := setting("rank_pattern", "r")):
            raise self.refusal(f"{name} has rank {rank:g} in {TENSORS} but {stated} in {CONFIG}; save it again")
        return setting("alpha_pattern", "lora_alpha") / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _is_zero(self, name: str) -> bool:
        start, end = self._entries[name]["data_offsets"]
        with (self.folder / TENSORS).open("rb") as file:
            file.seek(self._start + start)
            return not file.read(end - start).strip(b"\0")

    def _other_shape(self, name: str, theirs: tuple[int, ...], ours: tuple[int, ...]) -> InputError:
        base = self.settings.get("base_model_name_or_path") or "the one that it was trained on"
        return self.refusal(
            f"was made for another model: its {name} is {theirs}, and this model's is {ours}; set model.name to {base}"
        )
