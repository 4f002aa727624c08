"""DecodeGraphs for a replica with a draft. The graph after the model's also checks the drafted tokens and drafts anew.

A request brings Q tokens to a step: its last one and the drafted ones. While many requests run, Q is 1, and the draft
only fills its own cache.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer

from slurm_rl.generator.decode_graphs import DecodeGraphs
from slurm_rl.generator.drafter import kept_counts


class DraftGraphs(DecodeGraphs):
    def _wanted(self, places: int, length: int) -> bool:
        """vLLM also has graphs for steps that never come. The smallest that is too large is still used, with gaps."""
        schedule = self._runner.speculative_config.num_speculative_tokens_per_batch_size
        return not schedule or (places > schedule[0][1] if length == 1 else places < 2 * schedule[0][1])

    def _after(self, batch: Any) -> None:
        runner, places, tokens = self._runner, batch.num_reqs, batch.num_tokens
        speculator, manager, rows_N = runner.speculator, runner.cudagraph_manager, self._given_3R[0, :places]
        sampled_NQ = self._draw(batch)
        counts_N = kept_counts(sampled_NQ, batch.input_ids.view_as(sampled_NQ))
        self._record(sampled_NQ, counts_N)

        # The draft reads each of the policy's hidden states with the token that followed. Those after a rejected token
        # leave entries in its cache that the next step overwrites.
        hidden_TD = manager.hidden_states[:tokens]
        if taps := [one[:tokens] for one in manager.aux_hidden_states]:
            hidden_TD = speculator.model.combine_hidden_states(torch.cat(taps, dim=1))
        final_TD, hidden_TD = self._run_draft(sampled_NQ.flatten(), batch.positions, hidden_TD, self._attention)
        if tokens == places:
            return
        own_N, used_N = torch.arange(places, device=runner.device), rows_N >= 0
        last_N = own_N * sampled_NQ.shape[1] + counts_N - 1
        final_ND, hidden_ND, positions_N = final_TD[last_N], hidden_TD[last_N], batch.positions[last_N]
        settings = own_N, self._temperatures(places), self._given_3R[1, :places]
        drafted = [speculator.sample_draft(final_ND, positions_N, *settings)]
        inputs, speculator.draft_max_seq_len = speculator.input_buffers, runner.max_model_len
        inputs.query_start_loc[:1].zero_()
        torch.cumsum(used_N, 0, dtype=torch.int32, out=inputs.query_start_loc[1 : places + 1])
        while len(drafted) < runner.num_speculative_steps:
            positions_N = (positions_N + 1).clamp(max=runner.max_model_len - 1)
            torch.mul(positions_N + 1, used_N, out=inputs.seq_lens[:places])
            self._find_slots(positions_N[:, None]).masked_fill_(~used_N[:, None], PAD_SLOT_ID)
            attention = speculator._build_draft_attn_metadata(places, places, places)
            final_ND, hidden_ND = self._run_draft(drafted[-1], positions_N, hidden_ND, attention)
            drafted.append(speculator.sample_draft(final_ND, positions_N, *settings))
        drafts_RK, rows_N = runner.req_states.draft_tokens, rows_N.clamp(min=0)
        drafts_RK.index_add_(0, rows_N, (torch.stack(drafted, 1) - drafts_RK[rows_N]) * used_N[:, None])  # but gaps

    def _run_draft(
        self, ids_T: Tensor, positions_T: Tensor, hidden_TD: Tensor, attention: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns what the draft's output head reads, and the hidden states for its own next step."""
        runner, speculator, tokens = self._runner, self._runner.speculator, len(ids_T)
        speculator.input_buffers.input_ids[:tokens], speculator.input_buffers.positions[:tokens] = ids_T, positions_T
        speculator.hidden_states[:tokens] = hidden_TD
        slots = build_slot_mappings_by_layer(runner.block_tables.slot_mappings[:, :tokens], runner.kv_cache_config)
        return speculator._run_model(tokens, attention, slots, None)
