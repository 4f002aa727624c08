"""A fast path through vLLM's scheduler for replies that are not streamed. It schedules and returns what it would.

Its Python takes about 40 µs for each token, so with hundreds of requests the GPU waits for it. Yet for most tokens
there is nothing to decide: the request has room in its last block, and the token does not end it. These have to be
installed in the engine's process. install/patches.py has the releases that it suits.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import RequestStatus

WHOLE_REPLY = "slurm-rl-"  # begins the id of a request that is not streamed
PLAIN_REPLY = WHOLE_REPLY + "plain-"  # and that has no setting but a temperature, a seed and its ends


@dataclass(slots=True)
class _Decoding:
    """What a request has generated since the server's process last heard of it."""

    request: Any
    end: int  # the length at which it is cut off
    stops: set[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    experts: list[np.ndarray] = field(default_factory=list)
    events: list[Any] = field(default_factory=list)  # preemptions, which the server counts

    def add(self, output: Any, logprobs: Any) -> None:
        self.tokens += output.new_token_ids
        self.events += output.events or []
        if logprobs:
            self.logprobs += logprobs.logprobs[:, 0].tolist()
            self.ranks += logprobs.sampled_token_ranks.tolist()
        if output.routed_experts is not None:
            self.experts.append(output.routed_experts)

    def put_into(self, output: Any) -> tuple[Any, Any]:
        """Returns the output and its log-probs."""
        output.new_token_ids, output.events = self.tokens, self.events or None
        if self.experts:
            output.routed_experts = np.concatenate(self.experts)
        columns = np.array(self.tokens)[:, None], np.array(self.logprobs, np.float32)[:, None]
        return output, LogprobsLists(*columns, np.array(self.ranks)) if self.logprobs else None


class FastDecodeScheduler:
    def __init__(self, scheduler: Any) -> None:
        config = scheduler.vllm_config
        self._scheduler, self._update, self._schedule = scheduler, scheduler.update_from_output, scheduler.schedule
        scheduler.update_from_output, scheduler.schedule = self.update_from_output, self.schedule
        self._ahead = int(bool(config.scheduler_config.async_scheduling))  # steps scheduled before their input exists
        self._counts_steps = self._ahead and hasattr(scheduler, "_min_in_flight_output_tokens")  # from 0.35 on
        # With a draft, it serves the steps that are too large for one. This has the drafted tokens by a step's size.
        self._drafted = None if self._counts_steps else getattr(scheduler, "dynamic_sd_lookup", None)
        self._plain = not (  # each of these has more to do for a token
            scheduler.use_pp
            or scheduler.has_mamba_layers
            or scheduler.connector
            or (config.speculative_config and not (self._drafted and self._ahead))
            or getattr(scheduler, "prefill_hold", None)
            or getattr(config, "aux_output_config", config.model_config).enable_return_routed_experts
            or len(scheduler.kv_cache_config.kv_cache_groups) != 1
        )
        self._decoding: dict[str, _Decoding] = {}  # from a request's first token on
        self._before: dict[str, int] = {}  # the requests of the last step

    def schedule(self, *arguments: Any, **named: Any) -> Any:
        """Schedules a step. Unless requests compete, vLLM sees only those that need a new block or are about to end."""
        scheduler = self._scheduler
        running, easy, others = scheduler.running, list[Any](), list[Any]()
        spare = scheduler.num_lookahead_tokens if self._drafted else 0  # slots that a draft needs beyond the last token
        if self._uncontested():
            for request in running:
                decoding, position = self._decoding.get(request.request_id), request.num_computed_tokens
                roomy = decoding and (position + spare) % scheduler.block_size and position + 1 < decoding.end
                plain = roomy and request.request_id in self._before and not request.spec_token_ids
                (easy if plain else others).append(request)
        if not easy or (self._drafted and self._drafted[len(easy)]):
            step = self._schedule(*arguments, **named)
        else:
            scheduler.running = others
            if self._drafted:  # it would take the others for all
                scheduler.dynamic_sd_lookup = [0] * len(self._drafted)
            step = self._schedule(*arguments, **named)
            assert not (step.preempted_req_ids or step.scheduled_new_reqs)
            scheduler.running = running
            if self._drafted:
                scheduler.dynamic_sd_lookup, step.num_spec_tokens_to_schedule = self._drafted, 0
            self._add_a_token_each(step, easy)
        self._before = step.num_scheduled_tokens
        return step

    def update_from_output(self, step: Any, output: Any) -> Any:
        """Takes a step's sampled tokens.

        vLLM sees a reply's first and last tokens, and the server's process gets those between with the last.
        """
        if self._plain and output.logprobs is not None and not step.scheduled_spec_decode_tokens:
            step = copy.copy(step)
            step.num_scheduled_tokens = self._take_middle_tokens(step.num_scheduled_tokens, output)
        by_client = self._update(step, output)
        for outputs in by_client.values():
            found = zip(outputs.outputs, logprobs_of(outputs), strict=True)
            _replace(outputs, [due for one, logprobs in found if (due := self._hold(one, logprobs))])
        for request_id in step.finished_req_ids:  # some were aborted
            self._decoding.pop(request_id, None)
        return by_client

    def _uncontested(self) -> bool:
        scheduler = self._scheduler
        return (
            self._plain
            and scheduler.pause_state == PauseState.UNPAUSED
            and not scheduler.get_request_counts()[1]  # waiting
            and not any(request.is_prefill_chunk for request in scheduler.running)
            and len(scheduler.running) <= scheduler.max_num_scheduled_tokens
            and len(scheduler.running) <= scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        )

    def _add_a_token_each(self, step: Any, requests: list[Any]) -> None:
        cached, ids = step.scheduled_cached_reqs, [request.request_id for request in requests]
        cached.req_ids += ids
        cached.new_block_ids += [None] * len(ids)
        cached.num_computed_tokens += [request.num_computed_tokens for request in requests]
        cached.num_output_tokens += [one.num_computed_tokens + 1 - one.num_prompt_tokens for one in requests]
        step.num_scheduled_tokens |= dict.fromkeys(ids, 1)
        step.total_num_scheduled_tokens += len(ids)
        if not getattr(self._scheduler, "use_v2_model_runner", True):  # from 0.34 on, there is no other
            self._scheduler.prev_step_scheduled_req_ids.update(ids)
        for request in requests:
            request.num_computed_tokens += 1
            request.num_in_flight_tokens += 1
            request.num_output_placeholders += self._ahead
            if self._counts_steps:
                request.num_output_placeholder_steps += 1

    def _take_middle_tokens(self, scheduled: dict[str, int], output: Any) -> dict[str, int]:
        """Records the tokens in the middle of replies, and returns what is left for vLLM."""
        left, logprobs, ranks = dict(scheduled), output.logprobs.logprobs[:, 0], output.logprobs.sampled_token_ranks
        rows = zip(output.req_ids, output.sampled_token_ids, logprobs.tolist(), ranks.tolist(), strict=True)
        for request_id, tokens, logprob, rank in rows:
            if (decoding := self._decoding.get(request_id)) and tokens and (token := tokens[0]) not in decoding.stops:
                request = decoding.request
                stale = request.status is not RequestStatus.RUNNING or (request.num_preemptions and _owed(request))
                if not stale and request.num_tokens + 1 < decoding.end:
                    request.append_output_token_ids(token)
                    request.num_in_flight_tokens -= left.pop(request_id)
                    request.num_output_placeholders -= self._ahead
                    if self._counts_steps:
                        request.num_output_placeholder_steps -= 1
                    decoding.tokens.append(token)
                    decoding.logprobs.append(logprob)
                    decoding.ranks.append(rank)
        return left

    def _hold(self, output: Any, logprobs: Any) -> tuple[Any, Any] | None:
        """Returns what has to be sent now. The first token is, for the server's statistics."""
        if decoding := self._decoding.get(output.request_id):
            decoding.add(output, logprobs)
            return None if output.finish_reason is None else self._decoding.pop(output.request_id).put_into(output)
        if output.request_id.startswith(WHOLE_REPLY) and output.finish_reason is None:
            request = self._scheduler.requests[output.request_id]
            end = min(request.num_prompt_tokens + request.max_tokens, self._scheduler.max_model_len)
            self._decoding[output.request_id] = _Decoding(request, end, request.sampling_params.all_stop_token_ids)
        return output, logprobs


def logprobs_of(outputs: Any) -> list[Any]:
    """Those of each of a step's outputs. From 0.36 on, they travel together."""
    if not hasattr(outputs, "packed_logprobs"):
        return [one.new_logprobs for one in outputs.outputs]
    return [outputs.packed_logprobs and outputs.packed_logprobs.slice_request(at) for at in range(len(outputs.outputs))]


def _replace(outputs: Any, due: list[tuple[Any, Any]]) -> None:
    """Leaves only these outputs, with these log-probs."""
    outputs.outputs, found = [output for output, _ in due], [logprobs for _, logprobs in due if logprobs]
    if not hasattr(outputs, "packed_logprobs"):
        for output, logprobs in due:
            output.new_logprobs = logprobs
    elif found:
        width = max(one.logprobs.shape[1] for one in found)  # a request reads only the columns that it asked for
        ids, values = (
            np.concatenate([np.broadcast_to(one[field], (len(one.logprobs), width)) for one in found])
            for field in (0, 1)
        )
        starts = np.cumsum([0, *(len(logprobs.logprobs) if logprobs else 0 for _, logprobs in due[:-1])]).tolist()
        outputs.packed_logprobs = LogprobsLists(ids, values, np.concatenate([one[2] for one in found]), starts)
    else:
        outputs.packed_logprobs = None


def _owed(request: Any) -> int:
    """Tokens that were under way when the cache was reset. The name changed after 0.26."""
    return getattr(request, "async_tokens_to_discard", 0) or getattr(request, "num_stale_output_tokens", 0)
