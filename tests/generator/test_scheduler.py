"""vLLM's real scheduler with our fast decode path. The model is a sum over what its cache's slots hold, so that a
wrong block or position changes the reply."""

import collections
import inspect
import os
import random
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.model_executor.models.registry import ModelRegistry
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from slurm_rl.generator.scheduler import WHOLE_REPLY, FastDecodeScheduler, logprobs_of

pytestmark = pytest.mark.engines

BLOCK, CONTEXT, STOP = 8, 96, 1
STATS = "log_stats" if "log_stats" in inspect.signature(Scheduler).parameters else "collect_stats"


def following(tokens):
    return zlib.crc32(bytes(tokens)) % 61


class Runner:
    """Knows only what the steps tell it."""

    def __init__(self, drafted=0):
        self.drafted = drafted
        self.slots, self.blocks, self.tokens, self.computed = {}, {}, {}, {}

    def run(self, step, requests):
        cached, starts = step.scheduled_cached_reqs, {}
        for new in step.scheduled_new_reqs:
            self.blocks[new.req_id], starts[new.req_id] = list(new.block_ids[0]), new.num_computed_tokens
            self.tokens[new.req_id] = list(new.prefill_token_ids or new.prompt_token_ids)
        columns = cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, cached.num_output_tokens
        for name, blocks, start, generated in zip(*columns, strict=True):
            resumed, starts[name] = name in getattr(cached, "resumed_req_ids", ()), start
            rejected = start - self.computed[name] if self.drafted and not resumed else 0  # it has yet to hear of them
            starts[name] -= rejected
            assert resumed or (starts[name] == self.computed[name] and 0 <= rejected <= self.drafted)
            assert generated - rejected == len(self.tokens[name]) - requests[name].num_prompt_tokens
            self.blocks[name] = ([] if resumed else self.blocks[name]) + list(blocks[0] if blocks else [])
        assert starts.keys() == step.num_scheduled_tokens.keys()
        assert step.total_num_scheduled_tokens == sum(step.num_scheduled_tokens.values())
        places = {}
        for name, start in starts.items():
            end, drafts = start + step.num_scheduled_tokens[name], len(step.scheduled_spec_decode_tokens.get(name, ()))
            assert min(end + self.drafted, CONTEXT) <= len(self.blocks[name]) * BLOCK  # where the next draft is made
            end = self.computed[name] = end - drafts
            places[name] = [(self.blocks[name][at // BLOCK], at % BLOCK) for at in range(end)]
            self.slots |= zip(places[name][start:], self.tokens[name][start:end], strict=True)
        names, sampled = sorted(starts), []
        for name in names:
            done = self.computed[name] == len(self.tokens[name])
            sampled.append([following([self.slots[place] for place in places[name]])] * done)
            self.tokens[name] += sampled[-1]
            for _ in range(sum(sampled[-1]) % (1 + len(step.scheduled_spec_decode_tokens.get(name, ())))):  # accepted
                at, self.computed[name] = self.computed[name], self.computed[name] + 1
                places[name].append(place := (self.blocks[name][at // BLOCK], at % BLOCK))
                self.slots[place] = sampled[-1][-1]
                sampled[-1].append(following([self.slots[place] for place in places[name]]))
                self.tokens[name].append(sampled[-1][-1])
        tokens = np.array([token for one in sampled for token in one or [0]], int)
        firsts = np.cumsum([0, *(len(one) or 1 for one in sampled)]).tolist() if len(tokens) > len(names) else None
        ids = np.stack([tokens, tokens + 100], 1)  # some other request may have asked for the likeliest too
        logprobs = LogprobsLists(ids, -ids.astype(np.float32) / 4, tokens + 1, firsts)
        places = {"req_id_to_index": {name: at for at, name in enumerate(names)}}
        given = places if places.keys() <= ModelRunnerOutput.__dataclass_fields__.keys() else {}
        return ModelRunnerOutput(names, sampled_token_ids=sampled, logprobs=logprobs if names else None, **given)


@pytest.fixture(scope="module")
def settings(models):
    with mock.patch.dict(os.environ):  # to which it adds
        name = "LlamaForCausalLM"  # or it starts one more Python to inspect the class
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
        config = VllmConfig(
            model_config=ModelConfig(str(models["tied"]), skip_tokenizer_init=True, max_model_len=CONTEXT),
            scheduler_config=SchedulerConfig(CONTEXT, False, max_num_seqs=16, max_num_batched_tokens=48),
            cache_config=CacheConfig(enable_prefix_caching=True),
        )
    getattr(managers, "register_all_kvcache_specs", id)(config)
    init_none_hash(sha256)
    return config


def full_attention():
    """One layer's group of caches, whose classes changed in 0.35."""
    sizes = dict(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    if hasattr(caches, "KVCacheGroupSpec"):
        return caches.KVCacheGroupSpec(["layer"], caches.FullAttentionSpec(**sizes))
    return caches.KVCacheGroup({"layer": caches.AttentionSpec(**sizes)}, managers.FullAttentionManager.config(), BLOCK)


def play(config, seed, blocks, ahead, *, fast_decode=True, interrupted=False, drained=True, feature=None):
    """Requests come, some are aborted, and the engine's loop turns as vLLM's does."""
    config.scheduler_config.async_scheduling = ahead
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = BLOCK, blocks
    cache, kind = caches.KVCacheConfig(blocks, [], [full_attention()]), AsyncScheduler if ahead else Scheduler
    scheduler = kind(config, cache, StructuredOutputManager(config), block_size=BLOCK, **{STATS: True})
    counts = collections.Counter()
    if hasattr(scheduler, "use_v2_model_runner"):
        scheduler.use_v2_model_runner = bool(seed % 2)
    allocate, update = scheduler.kv_cache_manager.allocate_slots, scheduler._update_request_with_output
    scheduler.kv_cache_manager.allocate_slots = lambda *a, **k: counts.update(["allocated"]) or allocate(*a, **k)
    scheduler._update_request_with_output = lambda *a, **k: counts.update(["updated"]) or update(*a, **k)
    update_all = scheduler.update_from_output

    def update_with_experts(step, output):  # a token's experts are named after it
        by_client = update_all(step, output)
        for one in (one for outputs in by_client.values() for one in outputs.outputs):
            one.routed_experts = np.array(one.new_token_ids)
        return by_client

    if feature == "experts":
        scheduler.update_from_output = update_with_experts
    if feature == "speculative_config":  # three tokens, for up to two requests
        scheduler.num_spec_tokens = scheduler.num_lookahead_tokens = 3
        scheduler.dynamic_sd_lookup = [0, 3, 3, *[0] * 14]
    replay = getattr(config, "aux_output_config", config.model_config), "enable_return_routed_experts"
    setting = {"experts": replay, "speculative_config": (config, feature)}.get(feature, (scheduler, feature or STATS))
    with mock.patch.object(*setting, True):
        fast = fast_decode and FastDecodeScheduler(scheduler)
    rng, runner, queue, steps = random.Random(seed), Runner(scheduler.num_spec_tokens), collections.deque(), []
    requests, aborted, outputs = {}, set(), collections.defaultdict(list)
    all_logprobs = collections.defaultdict(list)

    def turn():
        if scheduler.has_requests():
            queue.append((step := scheduler.schedule(), runner.run(step, requests)))
            in_flight = [getattr(one, "num_output_placeholder_steps", None) for one in scheduler.running]
            steps.append(
                (step.num_scheduled_tokens, in_flight, getattr(step.scheduled_cached_reqs, "all_token_ids", {}).keys())
            )
            assert scheduler.pause_state == PauseState.UNPAUSED or not step.num_scheduled_tokens
            if len(queue) <= ahead:
                return
        for by_client in scheduler.update_from_output(*queue.popleft()).values() if queue else []:
            for one, own in zip(by_client.outputs, logprobs_of(by_client), strict=True):
                outputs[one.request_id].append(one)
                all_logprobs[one.request_id].append(own)
        for one in scheduler.running:
            assert one.num_in_flight_tokens == sum(
                step.num_scheduled_tokens.get(one.request_id, 0) for step, _ in queue
            )

    def abort(chance):
        if rng.random() < chance and scheduler.running:
            aborted.add(name := rng.choice(scheduler.running).request_id)
            scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    while len(requests) < 60 or scheduler.has_requests() or queue:
        assert len(steps) < 10_000
        if len(requests) < 60 and rng.random() < 0.04:
            prompt = rng.choices(range(2, 61), k=rng.randint(1, 60))
            for index in range(4):
                name = f"{WHOLE_REPLY * (rng.random() < 0.9)}{len(requests)}"
                sampling = SamplingParams(max_tokens=rng.randint(1, CONTEXT), logprobs=0, stop_token_ids=[STOP])
                hasher = get_request_block_hasher(BLOCK, sha256)
                requests[name] = Request(name, [*prompt, 2 + index], sampling, None, block_hasher=hasher)
                scheduler.add_request(requests[name])
        abort(0.01)
        if interrupted and rng.random() < 0.03:  # as by a weight update
            scheduler.set_pause_state(PauseState.PAUSED_ALL)
            abort(0.3)
            while drained and (queue or scheduler.has_requests()):
                turn()
            assert rng.random() < 0.5 or scheduler.reset_prefix_cache(reset_running_requests=True)
            scheduler.set_pause_state(PauseState.UNPAUSED)
        turn()

    for name in requests.keys() - aborted:
        request, expected = requests[name], []
        most = min(request.max_tokens, CONTEXT - request.num_prompt_tokens)
        while len(expected) < most and expected[-1:] != [STOP]:
            expected.append(following(request.prompt_token_ids + expected))
        assert [token for one in outputs[name] for token in one.new_token_ids] == expected
        columns = zip(*(one[:3] for one in all_logprobs[name]), strict=True)
        ids, logprobs, ranks = (np.concatenate([one.reshape(len(one), -1)[:, 0] for one in own]) for own in columns)
        assert ids.tolist() == (-4 * logprobs).tolist() == (ranks - 1).tolist() == expected
        assert str(outputs[name][-1].finish_reason) == ("stop" if expected[-1] == STOP else "length")
        events = [event.type.name for one in outputs[name] for event in one.events or []]
        assert events.count("PREEMPTED") == request.num_preemptions
        assert feature != "experts" or [int(token) for one in outputs[name] for token in one.routed_experts] == expected
        whole = fast_decode and name.startswith(WHOLE_REPLY)
        assert len(outputs[name]) == (min(2, len(expected)) if whole else len(expected)) or (
            runner.drafted and not whole
        )
    assert scheduler.kv_cache_manager.usage == 0 and not (fast and fast._decoding)
    return steps, counts + collections.Counter(preempted=sum(one.num_preemptions for one in requests.values()))


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_short_cuts_schedule_what_vllm_would_and_spare_it_most_tokens(settings, seed, ahead):
    (ours, work), (theirs, usual) = (play(settings, seed, 400, ahead, fast_decode=on) for on in (True, False))
    assert ours == theirs
    assert work["allocated"] < 0.6 * usual["allocated"] and work["updated"] < 0.3 * usual["updated"]


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_replies_are_whole_and_right_when_the_cache_is_short_and_weights_are_updated(settings, seed, ahead):
    assert play(settings, seed, 40, ahead)[1]["preempted"] > 0
    assert play(settings, seed, 40, ahead, interrupted=True)[1]["preempted"] > 0


@pytest.mark.parametrize("seed", [1, 3, 5])
def test_a_token_that_was_under_way_when_the_cache_was_reset_is_left_to_vllm(settings, seed):
    """Only the second model runner, of the odd seeds, can take such a reset."""
    assert play(settings, seed, 400, True, interrupted=True, drained=False)[1]["preempted"] > 0


@pytest.mark.parametrize("seed", [0, 2])
def test_the_first_model_runner_is_told_again_of_requests_that_missed_a_step(settings, seed):
    ours, theirs = (play(settings, seed, 400, True, fast_decode=on, interrupted=True)[0] for on in (True, False))
    assert ours == theirs


@pytest.mark.parametrize("feature", ["use_pp", "has_mamba_layers", "connector", "experts"])
def test_where_a_token_means_more_work_vllm_sees_each_and_replies_still_come_whole(settings, feature):
    assert play(settings, 1, 400, True, feature=feature) == play(settings, 1, 400, True, fast_decode=False)


@pytest.mark.parametrize("seed", range(4))
def test_with_a_draft_the_large_steps_take_the_short_cuts_and_the_small_ones_draft(settings, seed):
    played = (play(settings, seed, 400, True, fast_decode=on, feature="speculative_config") for on in (True, False))
    (ours, work), (theirs, usual) = played
    assert ours == theirs and sum(set(step.values()) == {4} for step, *_ in ours) > 20
    assert work["allocated"] < 0.8 * usual["allocated"] and work["updated"] < 0.6 * usual["updated"]
    assert play(settings, seed, 40, True, interrupted=True, feature="speculative_config")[1]["preempted"] > 0
