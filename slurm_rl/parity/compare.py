"""Runs the tiny model in the real trainer, and finds the first place where it departs from transformers.

Each of our layers is given the input that its twin had, so rounding does not add up over a hundred layers.
"""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from slurm_rl.config.schema import Router, Trainer
from slurm_rl.models.lora import weight_id
from slurm_rl.parity.reference import LENGTH, Call, Reference, Trace, recording
from slurm_rl.rundir.batch import Pack
from slurm_rl.trainer.micro_batch import MicroBatch
from slurm_rl.trainer.policy import Policy
from slurm_rl.trainer.ranks import Ranks
from slurm_rl.weights.tensors import ModelFiles, unstack

ACTIVATIONS, GRADIENTS = 1e-4, 2e-3  # the errors that rounding in FP32 may cause, by a tensor's largest value
_TRAINER = Trainer(
    precision="fp32", micro_batch_tokens=LENGTH, recompute_activations=False, router=Router(frozen=False)
)
# What lies between one of our modules and the one before it.
_BEFORE = {
    "self_attention.linear_proj": "attention, between its projections (RoPE, the window or the softmax scale)",
    "self_attention.linear_out": "the recurrent layer, between its projections",
    "linear_fc2": "the MLP, between its projections (the activation, or which matrix is the gate)",
    "pre_mlp_layernorm": "what attention adds to the residual stream (its scale, or the place of a norm)",
}


@dataclass(frozen=True)
class Difference:
    place: str
    error: float
    reached: float  # how far the two agree, in layers


@dataclass(frozen=True)
class Agreement:
    """The largest errors."""

    layers: float
    logprobs: float
    gradients: float
    tensors: int


def compare(reference: Reference, family: str | None, ranks: Ranks) -> Agreement | Difference:
    policy = Policy(reference.folder, _TRAINER, ranks, 1.0, reference=False, family=family)
    found = _Comparison(reference, reference.trace(0), policy).result()
    if isinstance(found, Difference) and policy.spec.experts:  # two experts may have tied for a token
        again = _Comparison(reference, reference.trace(1), policy).result()
        return again if isinstance(again, Agreement) or again.reached > found.reached else found
    return found


class _Comparison:
    def __init__(self, reference: Reference, trace: Trace, policy: Policy) -> None:
        self._reference, self._trace, self._policy = reference, trace, policy
        self._theirs = {id(call.module): call for call in trace.calls}
        self._layers = [self._theirs[id(layer)] for layer in reference.layers]
        self._errors: list[float] = []  # of the embedding, and then of each layer
        self._calls: list[Call] = []
        self._logprobs_V = self._run()

    def result(self) -> Agreement | Difference:
        count = len(self._layers)
        for number, error in enumerate(self._errors, -1):
            if not error <= ACTIVATIONS:
                if number < 0:
                    return Difference("the embedding (its scale)", error, -1)
                part, fraction = self._part(number)
                return Difference(f"layer {number}, in {part}", error, number + fraction)
        if not (logprobs := _error(self._logprobs_V, self._trace.logprobs_V, 1.0)) <= ACTIVATIONS:
            return Difference(f"the log-probs after the last layer, in {self._part('last')[0]}", logprobs, count)
        gradients = self._gradient_errors()
        for place, name, error in gradients:
            if not error <= GRADIENTS:
                where = f"layer {place}, in " if isinstance(place, int) else ""
                return Difference(f"the backward pass of {where}the gradient of {name}", error, count + 1)
        return Agreement(max(self._errors), logprobs, max(error for *_, error in gradients), len(gradients))

    def _run(self) -> Tensor:
        tokens_T, zeros_T = self._trace.tokens_T.numpy(), np.zeros(LENGTH, np.float32)
        pack = Pack(np.array([LENGTH]), tokens_T, np.arange(LENGTH) > 0, zeros_T, zeros_T)
        layers = self._policy.models[0].decoder.layers

        def loss(_: MicroBatch, logprobs_V: Tensor, *__: Tensor) -> tuple[Tensor, Tensor]:
            return (logprobs_V * self._trace.weights_V).sum(), logprobs_V.detach()

        def enter(_: Any, arguments: tuple[Any, ...]) -> Any:
            return self._follow(arguments[0], self._layers[0].inputs[0], None), *arguments[1:]

        def leave(layer: Any, _: Any, outputs: Any) -> Any:
            call = self._layers[layer.layer_number - 1]
            return self._follow(outputs[0], call.output, call.inputs[0]), *outputs[1:]

        with ExitStack() as hooks:
            hooks.enter_context(recording(dict(self._policy.models[0].named_modules()), self._calls))
            hooks.enter_context(layers[0].register_forward_pre_hook(enter))
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(leave))
            (logprobs_V,) = self._policy._gradients([MicroBatch.of(pack, self._policy.ranks.device)], loss)
        return logprobs_V

    def _follow(self, ours_T1D: Tensor, theirs_1TD: Tensor, before_1TD: Tensor | None) -> Tensor:
        """Notes the error, by the size of what the layer added. Returns their values, with our gradient."""
        added_1TD = theirs_1TD if before_1TD is None else theirs_1TD - before_1TD
        size = theirs_1TD.shape[-1]  # Gemma 4's layers pass on more
        self._errors.append(_error(ours_T1D[..., :size], theirs_1TD, added_1TD.abs().max().item()))
        gap_T1D = theirs_1TD.transpose(0, 1) - ours_T1D[..., :size].detach()
        return ours_T1D + pad(gap_T1D, (0, ours_T1D.shape[-1] - size))

    def _part(self, place: int | str) -> tuple[str, float]:
        """The first part that differs, and how far through the layer it comes. Modules are paired by their weights."""
        ours, files, pairs = {id(call.module): call for call in self._calls}, ModelFiles(self._reference.folder), {}
        for shard in (
            one for one in self._policy.shards.all if one.weight.place == place and one.weight.expert is None
        ):
            if shard.weight.name.endswith(".weight") and (own := ours.get(id(shard.module))):
                pairs[_mark(files.tensor(weight_id(shard.weight)))] = own
        calls = self._trace.calls
        if isinstance(place, int):
            calls = [call for call in calls if call.name.startswith(f"{self._layers[place].name}.")]
        router = next((call for call in pairs.values() if call.name.endswith("router")), None)
        for index, call in enumerate(calls):
            weight = getattr(call.module, "weight", None)
            if isinstance(weight, Tensor) and (own := pairs.get(_mark(weight))):
                if _differ(own.inputs[0], call.inputs[0]):
                    known = (text for name, text in _BEFORE.items() if own.name.endswith(name))
                    return f"{next(known, 'what comes')} before {call.name}".replace(
                        ") before", "), before"
                    ), index / len(calls)
                if weight.ndim == 1 and _differ(own.output, call.output):
                    return f"the norm {call.name} (its kind, its epsilon, or plus_one)", (index + 0.5) / len(calls)
            elif router and re.search(r"\bexperts$", call.name) and len(call.inputs) == 3:
                ours_TK, theirs_TK = (weights.float().sort().values for weights in (router.output, call.inputs[2]))
                if _differ(ours_TK, theirs_TK):
                    return "the router (which experts it chooses, or their weights)", index / len(calls)
        if not isinstance(place, int):
            return "the output head (its scale or soft cap)", 0
        return f"what the {'experts add' if router else 'MLP adds'} to the residual stream (such as its scale)", 0.99

    def _gradient_errors(self) -> list[tuple[int | str, str, float]]:
        """In the order of the backward pass, since a wrong gradient spoils all that come after it."""
        files, found = ModelFiles(self._reference.gradients), []
        for shard in (shard for shard in reversed(self._policy.shards.all) if shard.parameter.requires_grad):
            ours = unstack(shard.weight, shard.parameter.main_grad)  # type: ignore[attr-defined]
            found += [(shard.weight.place, name, one, files.tensor(name)) for name, one in ours.items()]
        # A gradient that is zero but for rounding, such as that of a bias on keys, has no size of its own.
        floors: dict[int | str, float] = {}
        for place, _, _, theirs in found:
            floors[place] = max(floors.get(place, 0.0), 1e-3 * theirs.abs().max().item())
        return [
            (place, name, _error(ours, theirs, max(theirs.abs().max().item(), floors[place])))
            for place, name, ours, theirs in found
        ]


def _mark(weight: Tensor) -> tuple[float, ...]:
    return tuple(weight.flatten()[:4].tolist())


def _error(ours: Tensor, theirs: Tensor, size: float) -> float:
    return (ours.detach().flatten() - theirs.flatten()).abs().max().item() / max(size, 1e-30)


def _differ(ours: Tensor, theirs: Tensor) -> bool:
    if ours.numel() != theirs.numel():
        return False
    if theirs.ndim > 3:  # heads come before tokens in some models
        ours, theirs = (one.flatten().sort().values for one in (ours, theirs))
    return not _error(ours, theirs, theirs.abs().max().item()) <= ACTIVATIONS / 4
