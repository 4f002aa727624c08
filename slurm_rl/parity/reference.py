"""The tiny model in transformers, with random weights: its files, its activations and its gradients."""

import json
import sys
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from slurm_rl.errors import InputError
from slurm_rl.models.folder import read_json
from slurm_rl.parity.shrink import SPECIAL, shrink

# Where flash-linear-attention is installed, transformers takes its kernels, even for a model on the CPU.
sys.modules["fla"] = None  # type: ignore[assignment]

LENGTH = 80  # more than a window, and than a chunk of a DeltaNet
MOST_WEIGHTS = 300e6


@dataclass(frozen=True)
class Call:
    """One module's forward pass."""

    name: str
    module: Any
    inputs: list[Tensor]
    output: Tensor


@dataclass
class Trace:
    """What transformers computes for one sequence."""

    tokens_T: Tensor
    weights_V: Tensor  # of each log-prob in the loss
    logprobs_V: Tensor
    calls: list[Call] = field(default_factory=list)  # in the order in which they ended


class Reference:
    def __init__(self, source: Path, scratch: Path) -> None:
        """Builds the architecture of `source`/config.json, with the code of transformers alone."""
        given = read_json(source / "config.json")
        self.folder, self.gradients, kind = scratch / "tiny", scratch / "gradients", _config_class(given, source)
        with _explained(source):
            self.settings = shrink(given, _parsed(kind, given, self.folder).to_dict())
            config = _parsed(kind, self.settings, self.folder)
            towered = "text_config" in given and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            auto = transformers.AutoModelForImageTextToText if towered else transformers.AutoModelForCausalLM
            options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
            build = partial(auto.from_config, config, trust_remote_code=False, **options)
            with torch.device("meta"):
                outline = build()
            if not hasattr(outline.get_decoder(), "layers"):
                raise InputError(f"{type(outline).__name__} is no decoder like Llama, so no family can describe it")
            if (count := outline.num_parameters()) > MOST_WEIGHTS:
                raise ValueError(f"it still has {count:,} weights, since its sizes have unusual names")
            torch.manual_seed(0)
            self.model = build().eval()
            self.layers = list(self.model.get_decoder().layers)
            owners = self.model.get_decoder(), self.model.get_output_embeddings()
            own = {id(one) for owner in owners for one in owner.state_dict(keep_vars=True).values()}
            self._tensors = {name: one for name, one in self.model.state_dict(keep_vars=True).items() if id(one) in own}
            self._randomise()
            self._save(self.folder, {name: one.detach() for name, one in self._tensors.items()})
        self._source = source

    def trace(self, seed: int) -> Trace:
        """Runs a forward and a backward pass, and saves the gradients under the names of the weights."""
        rng, calls = torch.Generator().manual_seed(seed), list[Call]()
        tokens_T = torch.randint(SPECIAL, self.model.get_input_embeddings().num_embeddings, (LENGTH,), generator=rng)
        weights_V = torch.randn(LENGTH - 1, generator=rng)
        with _explained(self._source):
            with recording(dict(self.model.named_modules()), calls):
                logits_VW = self.model(input_ids=tokens_T[None], use_cache=False).logits[0, :-1]
            logprobs_V = logits_VW.log_softmax(-1).gather(1, tokens_T[1:, None])[:, 0]
            self.model.zero_grad()
            (logprobs_V * weights_V).sum().backward()
            found = {
                name: torch.zeros_like(one) if one.grad is None else one.grad for name, one in self._tensors.items()
            }
            self._save(self.gradients, found)
        return Trace(tokens_T, weights_V, logprobs_V.detach(), calls)

    @torch.no_grad()
    def _randomise(self) -> None:
        """Activations of about 1 show a wrong scale, and norms that all differ show a tensor in the wrong place."""
        for name, tensor in self._tensors.items():
            if name.endswith("A_log"):  # or a recurrent layer forgets everything at once
                tensor.uniform_(-4, 0)
            elif name.endswith("bias"):
                tensor.normal_(0, 0.2)
            elif tensor.is_floating_point() and tensor.ndim > 1:
                tensor.normal_(0, tensor.shape[-1] ** -0.5)
            elif tensor.is_floating_point():
                tensor += 0.4 * (torch.rand_like(tensor) - 0.5)

    def _save(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        """With the names of the published files, and the config in the form in which it was given."""
        self.model.save_pretrained(folder, state_dict=tensors)
        (folder / "config.json").write_text(json.dumps(self.settings))


@contextmanager
def recording(modules: dict[str, Any], calls: list[Call]) -> Iterator[None]:
    def record(name: str, module: Any, arguments: Any, named: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        inputs = [one.detach().clone() for one in (*arguments, *named.values()) if isinstance(one, Tensor)][:3]
        if inputs and isinstance(output, Tensor):
            calls.append(Call(name, module, inputs, output.detach().clone()))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record, name), with_kwargs=True))
        yield


def _parsed(kind: Any, settings: dict[str, Any], folder: Path) -> Any:
    """Through a file, in which transformers has its own way to write an infinity."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings | {"model_type": kind.model_type}))
    return kind.from_json_file(folder / "config.json")


def _config_class(given: dict[str, Any], source: Path) -> Any:
    """That of the `model_type`, or else that of a class of transformers which `architectures` names, as Kimi's does."""
    if (model_type := str(given.get("model_type"))) in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    for name in given.get("architectures") or []:
        if kind := getattr(getattr(transformers, str(name), None), "config_class", None):
            return kind
    raise InputError(
        f"{source / 'config.json'}: transformers {transformers.__version__} has no model_type {model_type!r}, and a "
        "model's own code is never run, so there is nothing to compare with; try a later transformers"
    )


@contextmanager
def _explained(source: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # of any architecture, at a size that its authors never tried
        raise InputError(
            f"{source / 'config.json'}: transformers cannot run a tiny copy of this model ({type(error).__name__}: "
            f"{textwrap.shorten(str(error), 200)}); if its sizes are the cause, try a config.json with small ones"
        ) from None
