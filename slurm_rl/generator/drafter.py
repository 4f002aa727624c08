"""Speculative decoding within a vLLM worker: the draft's weights, and a check of its tokens that keeps each seed's.

A draft is not trained. Its own weights come from its files, whatever the policy starts with, and outlast a sleep. The
embedding and the output head that it shares with the policy are the policy's very modules, so every sync reaches them.

A worker imports this module before it loads anything, and only with `generator.draft`.
"""

import importlib.util
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.worker.gpu_worker import Worker

from slurm_rl.errors import RunError
from slurm_rl.generator import compat
from slurm_rl.generator.receiver import Receiver
from slurm_rl.install import patches
from slurm_rl.models import drafts, trained_spec
from slurm_rl.runtime.program import Program
from slurm_rl.weights.tensors import ModelFiles

_FIRST_SAMPLER = "vllm.v1.sample.rejection_sampler"  # of the first model runner, which later releases lack


class DraftingReceiver(Receiver):
    """The worker extension of a replica with a draft."""

    def slurm_rl_read_draft(self: Any) -> None:
        """Reads an EAGLE-3 head's files again, which benchmarks/speculation.py has trained meanwhile."""
        _read(self.model_runner.get_draft_model(), None)


def _load_from_files() -> None:
    """vLLM would load a draft as it loads the policy: as dummy weights, or by reading all of the policy's files."""
    load_model = BaseModelLoader.load_model

    def load_either(loader: Any, vllm_config: Any, model_config: Any, *arguments: Any, **named: Any) -> Any:
        if is_draft := model_config.runner_type == "draft":  # or 0.26 reads beyond a head's short table of RoPE angles
            hf, longest = model_config.hf_text_config, vllm_config.model_config.max_model_len
            hf.max_position_embeddings = max(getattr(hf, "max_position_embeddings", 0), longest)
        with mock.patch.object(loader, "load_weights", _read) if is_draft else nullcontext():
            return load_model(loader, vllm_config, model_config, *arguments, **named)

    BaseModelLoader.load_model = load_either


def _read(draft: Any, _config: Any) -> None:
    program = Program.from_environment()
    named, model = program.inputs.draft, program.inputs.model
    files = ModelFiles(Path(named or model))
    names = files.stored if named else drafts.own_head(trained_spec(model, program.config))
    loaded = draft.load_weights((name, files.tensor(name)) for name in names)
    for name, _ in draft.named_parameters() if loaded else ():  # an EAGLE-3 head does not say what it took
        lent = name.endswith(("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight"))
        if name.endswith(("weight", "bias")) and not (lent or {name, name.replace(".routed_experts.", ".")} & loaded):
            raise RunError(f"generator.draft: vLLM's draft holds {name}, which the files do not fill; remove the draft")


def _keep_through_sleep() -> None:
    """A sleep at level 2 drops all weights, and a sync brings back only the policy's."""
    sleep, wake_up, kept = Worker.sleep, Worker.wake_up, list[tuple[Tensor, Tensor]]()

    def copy_and_sleep(worker: Any, *arguments: Any, **named: Any) -> None:
        if not kept:
            kept.extend((tensor, tensor.detach().cpu()) for tensor in _own_tensors(worker.model_runner))
        sleep(worker, *arguments, **named)

    def wake_and_restore(worker: Any, tags: list[str] | None = None) -> None:
        wake_up(worker, tags)
        with torch.inference_mode():
            for tensor, copy in kept if tags is None or "weights" in tags else ():
                tensor.copy_(copy)

    Worker.sleep, Worker.wake_up = copy_and_sleep, wake_and_restore


def _own_tensors(runner: Any) -> Iterator[Tensor]:
    """What the draft does not share with the policy. Latent attention holds some matrices as plain attributes."""
    for module in set(runner.get_draft_model().modules()) - set(runner.get_model().modules()):
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, Tensor) and value.is_cuda and name != "kv_cache":
                yield value


def kept_counts(sampled_NQ: Tensor, given_NQ: Tensor) -> Tensor:
    """How many of each request's sampled tokens count: one, and one more for each drafted token that led to it.

    A row of `given_NQ` has the request's last token, and then the drafted ones.
    """
    return 1 + (sampled_NQ[:, :-1] == given_NQ[:, 1:]).cumprod(1).sum(1, dtype=torch.int32)


def _share_the_noise() -> None:
    """Has the policy sample each position as it would without a draft, and keeps the drafted tokens that agree.

    vLLM samples by adding Gumbel noise to the logits, which depends only on the seed and the position. The draft adds
    the same noise, so it agrees nearly as often as rejection sampling could accept it, and yet it cannot change a
    reply. vLLM's own check draws other numbers, so a reply would depend on the draft and on the size of the batch. In
    0.26 that check is also biased unless the draft is greedy, since it resamples with the noise of the rejected token.
    """
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    def verify(logits_TW: Tensor, _: Any, given_T: Tensor, starts: Tensor, *others: Any, **named: Any) -> Any:
        positions_T, _rows_N, rows_T, _, temperatures_R, seeds_R, drafted, _ = others
        sampled_T = gumbel_sample(
            logits_TW, rows_T, temperatures_R, seeds_R, positions_T, False, use_fp64=named["use_fp64"]
        )
        at_NQ = (starts[:-1, None] + torch.arange(1 + drafted, device=starts.device)).clamp(max=len(given_T) - 1)
        return sampled_T[at_NQ], torch.minimum(kept_counts(sampled_T[at_NQ], given_T[at_NQ]), starts.diff())

    def propose(speculator: Any, hidden_ND: Tensor, positions_N: Tensor, *others: Any) -> Tensor:
        rows_N, temperatures_R, seeds_R, *_ = others
        logits_NW = speculator.model.compute_logits(hidden_ND)  # for the token that the policy samples one place on
        drafted_N = gumbel_sample(
            logits_NW, rows_N, temperatures_R, seeds_R, positions_N + 1, True, use_fp64=speculator.use_fp64_gumbel
        )
        return drafted_N.clamp(max=logits_NW.shape[1] - 1)  # an empty place's logits may be anything

    _module("spec_decode.rejection_sampler").rejection_sample = verify
    _module("spec_decode.speculator").DraftModelSpeculator.sample_draft = propose


def _mend_graph_sizes() -> None:
    """Mends 0.26's choice of CUDA graphs where only some steps have a draft.

    It works out a negative length for the draft's own steps. And it looks only among the graphs of the next size up,
    which may all be for steps of the other kind.
    """
    kind = _module("cudagraph_utils").CudaGraphManager
    list_candidates = kind._init_candidates

    def list_all(manager: Any) -> None:
        setting = manager.vllm_config.speculative_config, "num_speculative_tokens_per_batch_size"
        with mock.patch.object(*setting, None) if manager.decode_query_len == 1 else nullcontext():
            list_candidates(manager)
        shapes = [shape for own in manager._capture_descs.values() for shape in own]
        shapes.sort(key=lambda shape: (shape.uniform_token_count is None, shape.num_tokens))  # whole graphs first
        for key in manager._candidates:
            manager._candidates[key] = [shape for shape in shapes if shape.num_tokens >= key[0]]

    kind._init_candidates = list_all


def _skip_unused_drafts() -> None:
    """In a step that is too large for a draft, 0.26 still drafts every token. One pass fills the draft's cache."""
    kind = _module("spec_decode.autoregressive.speculator").AutoRegressiveSpeculator
    draft_further = kind._multi_step_decode

    def draft_if_used(speculator: Any, requests: int, *arguments: Any) -> None:
        schedule = speculator.speculative_config.num_speculative_tokens_per_batch_size
        if not schedule or requests <= schedule[0][1]:
            draft_further(speculator, requests, *arguments)

    kind._multi_step_decode = draft_if_used


def _expand(values_N: Tensor, ends_N: Tensor, _tokens: int, replace_from: int = 0, replace_to: int = 0) -> Tensor:
    """A request's setting for each of its drafted tokens. vLLM's kernel for CPUs leaves all but integers unwritten."""
    counts_N = ends_N.diff(prepend=ends_N.new_zeros(1))
    return values_N.masked_fill(values_N == replace_from, replace_to).repeat_interleave(counts_N)


def _module(name: str) -> Any:
    return importlib.import_module(f"vllm.v1.worker.gpu.{name}")


_load_from_files()
_keep_through_sleep()
if compat.DEVICE == "cpu" and importlib.util.find_spec(_FIRST_SAMPLER):
    setattr(importlib.import_module(_FIRST_SAMPLER), "expand_batch_to_tokens", _expand)  # noqa: B010
if compat.applies(patches.SHARED_NOISE):
    _share_the_noise()
    _mend_graph_sizes()
    _skip_unused_drafts()
