"""Steps in which every request gets one more token, as three CUDA graphs. They compute what vLLM's runner would.

vLLM has a graph for the model alone. Around it, Python launches some forty small kernels, which takes longer than a
small model's step. Here a graph before it makes the inputs, and one after it samples. Written against 0.26 on a GPU.

A graph has N places, of which the first hold requests. The runner keeps each request's state in one of its R rows.
Each request brings Q tokens, T in all. Q is 1 unless there is a draft, for which draft_graphs.py has the rest.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.gpu.buffer_utils import async_copy_to_gpu
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample import gumbel, logprob

from slurm_rl.generator.scheduler import PLAIN_REPLY


class DecodeGraphs:
    @staticmethod
    def suit(runner: Any) -> bool:
        """Whether the graphs can stand in for this runner.

        Other attention kernels are prepared on the host, and each of the rest has more to do in a step.
        """
        config, builders = runner.vllm_config, [one.get_metadata_builder(0) for one in runner.attn_groups[0]]
        return (
            len(runner.attn_groups) == 1
            and [type(one).__name__ for one in builders] == ["FlashAttentionMetadataBuilder"]
            and config.parallel_config.world_size_across_dp == 1
            and config.compilation_config.cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
            and type(runner.model_state).__name__ == "DefaultModelState"
            and hasattr(runner.model, "lm_head")
            and not (runner.supports_mm_inputs or runner.model_state.rope_state or runner.sampler.compute_nans)
            and not (config.kv_transfer_config or config.lora_config)
        )

    @torch.inference_mode()
    def __init__(self, runner: Any) -> None:
        """Captures the graphs, once vLLM has captured its own."""
        self._runner, self._execute, self._sample = runner, runner.execute_model, runner.sample_tokens
        runner.execute_model, runner.sample_tokens = self.execute_model, self.sample_tokens
        self._head = runner.model.lm_head.weight.data_ptr()
        self._given_3R = torch.full((3, runner.max_num_reqs), -1, device=runner.device)  # rows, seeds, temperatures
        most = runner.max_num_reqs * runner.decode_query_len
        self._found_3T = torch.zeros(3, most, dtype=torch.int32, device=runner.device)  # tokens, log-probs, N counts
        self._output: _Output | None = None
        self._graphs: dict[Any, list[torch.cuda.CUDAGraph]] = {}
        manager, pool, stream = runner.cudagraph_manager, torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for shape in sorted(manager.graphs, key=lambda one: -one.num_tokens):  # the smaller reuse the largest's memory
            length = shape.uniform_token_count or 1
            if shape.num_tokens == shape.num_reqs * length and self._wanted(shape.num_reqs, length):
                batch = InputBatch.make_dummy(shape.num_reqs, shape.num_tokens, runner.input_buffers)
                halves = partial(self._before, batch), partial(self._after, batch)
                self._graphs[shape] = [_captured(work, pool, stream) for work in halves]

    def execute_model(self, step: Any, *arguments: Any, **named: Any) -> Any:
        runner, ids = self._runner, step.scheduled_cached_reqs.req_ids
        length = 1 + step.num_spec_tokens_to_schedule  # a step drafts as many as it checks, unless the load has changed
        shape = runner.cudagraph_manager.dispatch(len(ids), len(ids) * length, length, 0)
        if shape not in self._graphs or (rows := self._rows(step, length)) is None:
            return self._execute(step, *arguments, **named)
        runner.finish_requests(step)
        runner.update_requests(step)
        runner.block_tables.apply_staged_writes()
        given_3R, settings = np.full(self._given_3R.shape, -1), runner.sampler.sampling_states
        given_3R[:, : len(ids)] = rows, settings.seeds.np[rows], settings.temperature.np[rows].view(np.int32)
        async_copy_to_gpu(given_3R, out=self._given_3R)
        before, after = self._graphs[shape]
        before.replay()
        runner.cudagraph_manager.run_fullgraph(shape)
        after.replay()
        self._output = _Output(ids, length, self._found_3T)
        return None

    def sample_tokens(self, grammar: Any) -> Any:
        output, self._output = self._output, None
        return output or self._sample(grammar)

    def _wanted(self, places: int, length: int) -> bool:
        return True

    def _rows(self, step: Any, length: int) -> np.ndarray | None:
        """The rows of the step's requests, if all of them only decode, and each brings so many tokens."""
        states, cached = self._runner.req_states, step.scheduled_cached_reqs
        if (
            step.total_num_scheduled_tokens != len(cached.req_ids) * length
            or step.scheduled_new_reqs
            or not all(one.startswith(PLAIN_REPLY) for one in cached.req_ids)
            or self._runner.model.lm_head.weight.data_ptr() != self._head  # none of vLLM's own graphs holds it
        ):
            return None
        rows = np.array([states.req_id_to_index[one] for one in cached.req_ids])
        return rows if (cached.num_computed_tokens >= states.prefill_len.np[rows]).all() else None

    def _before(self, batch: Any) -> None:
        runner, places, length = self._runner, batch.num_reqs, batch.num_tokens // batch.num_reqs
        states, tables = runner.req_states, runner.block_tables
        rows_N, used_N = self._given_3R[0, :places].clamp(min=0), self._given_3R[0, :places] >= 0
        ids_NQ, positions_NQ = batch.input_ids.view(places, length), batch.positions.view(places, length)
        ids_NQ[:, 0], computed_N1 = states.last_sampled_tokens[rows_N, 0], states.num_computed_tokens.gpu[rows_N, None]
        if length > 1:
            ids_NQ[:, 1:] = states.draft_tokens[rows_N]
            computed_N1 = computed_N1 + torch.arange(length, device=runner.device)
        empty_NQ = torch.logical_not(used_N[:, None].expand(-1, length), out=batch.is_padding.view(places, length))
        torch.mul(computed_N1, used_N[:, None], out=positions_NQ)
        torch.add(positions_NQ[:, -1], used_N, out=batch.seq_lens)
        torch.cumsum(used_N * length if length > 1 else used_N, 0, dtype=torch.int32, out=batch.query_start_loc[1:])
        table_NB = torch.mul(
            tables.block_tables[0].gpu[rows_N], used_N[:, None], out=tables.input_block_tables[0][:places]
        )
        self._find_slots(positions_NQ).masked_fill_(empty_NQ, PAD_SLOT_ID)
        given = (table_NB,), tables.slot_mappings[:, : batch.num_tokens], runner.attn_groups, runner.kv_cache_config
        self._attention = runner.model_state.prepare_attn(batch, CUDAGraphMode.FULL, *given, for_capture=True)

    def _find_slots(self, positions_NQ: Tensor) -> Tensor:
        """Writes down where in the cache these positions lie."""
        tables = self._runner.block_tables
        size, slots_NQ = tables.kernel_block_sizes[0], tables.slot_mappings[0, : positions_NQ.numel()]
        blocks_NQ = tables.input_block_tables[0][: len(positions_NQ)].gather(1, positions_NQ // size)
        return torch.add(positions_NQ % size, blocks_NQ, alpha=size, out=slots_NQ.view_as(positions_NQ))

    def _after(self, batch: Any) -> None:
        self._record(self._draw(batch), torch.ones(batch.num_reqs, dtype=torch.int32, device=self._runner.device))

    def _temperatures(self, places: int) -> Tensor:
        return self._given_3R[2, :places].clamp(min=0).int().view(torch.float32)

    def _draw(self, batch: Any) -> Tensor:
        """Samples a token after each of the step's, and notes it with its log-prob."""
        runner, places, tokens = self._runner, batch.num_reqs, batch.num_tokens
        logits_TW = runner.model.compute_logits(runner.cudagraph_manager.hidden_states[:tokens])
        temperatures_N, (rows_N, seeds_N) = self._temperatures(places), self._given_3R[:2, :places]
        own_T = torch.arange(tokens, device=runner.device) // (tokens // places)
        gumbel.apply_temperature(logits_TW, own_T, temperatures_N)
        sampled_T = gumbel.gumbel_sample(
            logits_TW, own_T, temperatures_N, seeds_N, batch.positions, False, use_fp64=runner.sampler.use_fp64_gumbel
        )
        sampled_NQ = sampled_T.view(places, -1).masked_fill_(rows_N[:, None] < 0, 0)  # their logits may be anything
        self._found_3T[0, :tokens] = sampled_T
        read = self._found_3T[1].view(torch.float32), logits_TW, logits_TW.stride(0), sampled_T, 1, logits_TW.shape[1]
        # vLLM launches this with blocks of 1,024, and then waits for the memory 250 times in a row.
        logprob._topk_log_softmax_kernel[(tokens,)](*read, BLOCK_SIZE=16384, TOPK_BLOCK_SIZE=1, num_warps=16)
        return sampled_NQ

    def _record(self, sampled_NQ: Tensor, counts_N: Tensor) -> None:
        """Adds so many of the sampled tokens to each request."""
        runner, (places, length) = self._runner, sampled_NQ.shape
        if length > 1:
            self._found_3T[2, :places] = counts_N
        starts = runner.input_buffers.query_start_loc
        runner.postprocess_sampled(self._given_3R[0, :places], sampled_NQ, counts_N, length - counts_N, starts)


class _Output(AsyncModelRunnerOutput):
    def __init__(self, ids: list[str], length: int, found_3T: Tensor) -> None:
        self._ids, self._length, self._found_3T = list(ids), length, found_3T.to("cpu", non_blocking=True)
        self._copied = torch.cuda.Event(blocking=True)
        self._copied.record()

    def get_output(self) -> Any:
        """The step's output, without the tokens' ranks, which our route does not return."""
        self._copied.synchronize()
        ids, length = self._ids, self._length
        tokens_T1, bits_T1, counts_T1 = self._found_3T.numpy()[:, : len(ids) * length, None].copy()
        sampled, starts = tokens_T1.reshape(-1, length).tolist(), None
        if length > 1:
            sampled = [own[:count] for own, count in zip(sampled, counts_T1[: len(ids), 0].tolist(), strict=True)]
            starts = list(range(0, len(tokens_T1) + 1, length))
        logprobs = LogprobsLists(tokens_T1, bits_T1.view(np.float32), np.ones(len(tokens_T1), int), starts)
        return ModelRunnerOutput(ids, {one: at for at, one in enumerate(ids)}, sampled, logprobs)


def install(runner: Any) -> None:
    """Gives a runner the graphs that suit it, if any do. A draft that vLLM was given directly has none."""
    if not DecodeGraphs.suit(runner):
        return
    if not runner.speculative_config:
        DecodeGraphs(runner)
    elif runner.parallel_config.worker_extension_cls.endswith("DraftingReceiver"):
        importlib.import_module("slurm_rl.generator.draft_graphs").DraftGraphs(runner)


def _captured(work: Callable[[], None], pool: Any, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """Captures the work as a CUDA graph.

    All places are empty, so the run that compiles its kernels changes no request.
    """
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, stream):
        work()
    return graph
