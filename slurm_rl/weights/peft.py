"""From a checkpoint to an adapter in PEFT's format."""

import json
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from slurm_rl.config import Config
from slurm_rl.config.schema import SCORE_HEAD
from slurm_rl.errors import InputError, RunError
from slurm_rl.models.keys import Keys
from slurm_rl.models.lora import Adapter, weight_id
from slurm_rl.models.peft import CONFIG, PREFIX, TENSORS, adapters_of, from_layer, fused_name
from slurm_rl.models.spec import ModelSpec
from slurm_rl.weights.checkpoint_reader import CheckpointReader
from slurm_rl.weights.lora import gain
from slurm_rl.weights.tensors import unstack


class _Module(NamedTuple):
    key: str  # in the file
    target: str  # the module, or the parameter of all experts
    rank: int
    scale: float
    a: Tensor
    b: Tensor


def export_adapter(
    model: Path, spec: ModelSpec, config: Config, checkpoint: Path, out: Path, dtype: torch.dtype
) -> None:
    """Writes a checkpoint as PEFT saves an adapter. `out` appears whole or not at all."""
    if not (lora := config.trainer.lora):
        raise InputError("--adapter: this run has no trainer.lora, and trained the weights themselves; remove that")
    on_hub = model.parent.name == "snapshots" and not os.path.exists(config.model.name)
    base = config.model.name if on_hub else str(model.absolute())
    reader, keys = CheckpointReader(checkpoint), Keys(spec)
    trained = [(one, *reader.halves(keys, one)) for one in adapters_of(spec, lora).values() if one.pairs]
    linear, fused = list(_linear_modules(trained)), list(_fused_modules(trained, spec))
    tensors = {f"{one.key}.lora_A.weight": one.a for one in linear + fused}
    tensors |= {f"{one.key}.lora_B.weight": one.b for one in linear + fused}
    tensors |= {SCORE_HEAD: reader.read(keys.of(spec.weights[-1]))} if spec.scores else {}
    own = {PREFIX + name: one.to(dtype).clone(memory_format=torch.contiguous_format) for name, one in tensors.items()}
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
            (draft := Path(scratch, out.name)).mkdir()
            save_file(own, draft / TENSORS, {"format": "pt"})
            (draft / TENSORS).chmod(draft.stat().st_mode & 0o666)  # safetensors lets only the owner read
            (draft / CONFIG).write_text(json.dumps(_settings(base, spec, linear, fused), indent=2))
            if template := config.model.chat_template:
                (draft / "chat_template.jinja").write_text(Path(template).read_text("utf-8-sig"), "utf-8")
            draft.rename(out)
    except (OSError, SafetensorError) as error:
        raise RunError(f"{out}: nothing was exported: {error}") from None


def _linear_modules(trained: list[tuple[Adapter, Tensor, Tensor]]) -> Iterator[_Module]:
    """Matrices that share an A each get a copy."""
    for adapter, a, b in (one for one in trained if one[0].weight.expert is None):
        rows = unstack(adapter.halves[1], b)
        for pair, span in adapter.spans:
            for part in pair.parts:
                name = part.removesuffix(".weight")
                yield _Module(name, name, pair.rank, pair.scale, a[span], rows[part][:, span])


def _fused_modules(trained: list[tuple[Adapter, Tensor, Tensor]], spec: ModelSpec) -> Iterator[_Module]:
    """transformers holds a matrix of all experts in one parameter, whose adapter has one rank and one scale."""
    by_parameter = defaultdict[tuple[str, str], list[tuple[Adapter, Tensor, Tensor]]](list)
    for one in (one for one in trained if one[0].weight.expert is not None):
        by_parameter[fused_name(one[0].weight)].append(one)
    for (module, parameter), held in by_parameter.items():
        first, experts, axis = held[0][0], spec.experts, int(spec.fused_experts == "interleaved")
        rank, scale = max(adapter.spans[-1][1].stop for adapter, _, _ in held), first.pairs[0].scale
        a_ERI, b_ORE = (
            torch.zeros(experts, rank, first.weight.shape[1]),
            torch.zeros(first.weight.shape[0], rank, experts),
        )
        for adapter, a, b in held:
            rows = unstack(adapter.halves[1], b * (gain(adapter) / scale))
            a_ERI[adapter.weight.expert] = a[:rank]
            b_ORE[..., adapter.weight.expert] = torch.stack(list(rows.values()), axis).flatten(0, 1)[:, :rank]
        # PEFT wraps the module once for each parameter, and the last is outermost.
        inner = parameter != "down_proj" and (module, "down_proj") in by_parameter
        key, target = module + ".base_layer" * inner, f"{module}.{parameter}"
        yield _Module(key, target, rank, scale, a_ERI.flatten(0, 1), b_ORE.flatten(1))


def _settings(base: str, spec: ModelSpec, linear: list[_Module], fused: list[_Module]) -> dict[str, Any]:
    names = {name.removesuffix(".weight") for one in spec.weights if isinstance(one.place, int) for name in one.parts}
    names |= {".".join(fused_name(weight)) for weight in spec.weights if weight.expert is not None}
    others = names - {one.target for one in linear + fused}

    def shortest(target: str, least: int, unwanted: set[str]) -> str:
        """PEFT finds a target by the end of its name."""
        end = ".".join(target.split(".")[-least:])
        return from_layer(target) if end in unwanted else end

    # PEFT takes a bare gate_proj to mean the experts' too.
    leaves = {name.rpartition(".")[2] for name in others | {one.target for one in fused}}
    ends = {".".join(name.split(".")[-2:]) for name in others}
    targets = {one.target: shortest(one.target, 1, leaves) for one in linear}
    targets |= {one.target: shortest(one.target, 2, ends) for one in fused}
    sizes = {one.target: (one.rank, _plain(one.scale * one.rank)) for one in linear + fused}
    usual = Counter(sizes.values()).most_common(1)[0][0]

    def pattern(which: int) -> dict[str, float]:
        odd = {name: size[which] for name, size in sizes.items() if size[which] != usual[which]}
        return {re.escape(from_layer(name)): value for name, value in odd.items()}

    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if spec.scores else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": usual[0],
        "lora_alpha": usual[1],
        "rank_pattern": pattern(0),
        "alpha_pattern": pattern(1),
        "target_modules": sorted({targets[one.target] for one in linear}),
    }
    settings |= {"target_parameters": sorted({targets[one.target] for one in fused})} if fused else {}
    settings |= {"modules_to_save": [SCORE_HEAD.removesuffix(".weight")]} if spec.scores else {}
    if any(word in weight_id(spec.weights[0]) for word in ("language_model", "text_model")):
        settings["exclude_modules"] = r".*(vision|visual|audio|connector|projector).*"  # whose layers have like names
    return settings


def _plain(number: float) -> float:
    """Without a rounding error, and whole if it can be."""
    return round(number) if abs(number - round(number)) < 1e-9 else number
