"""Four real vLLM replicas on one node. The test sends the weights, and transformers says what should follow."""

import asyncio
import itertools
import os
import re

import aiohttp
import pytest
import torch

import tiny
from jobs import alive, listening, processes
from rig import PROMPT, serving
from slurm_rl.coordinator.episodes import Limits
from slurm_rl.coordinator.pool import SLOTS, Pool, Replica
from slurm_rl.errors import PeerLost
from slurm_rl.types import Sampling

pytestmark = pytest.mark.engines

NAMES = [f"generator-{index}" for index in range(4)]
LONG = 256


@pytest.fixture(scope="module")
def rig(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("replicas") / ("long" * 40)  # as the run directory's parent, and as TMPDIR
    folder.mkdir()
    overrides = ["generator.gpus_per_node=4", "generator.precision=fp32"]
    with serving(tiny.save_config(folder, models["tied"]), overrides, {"TMPDIR": str(folder)}) as rig:
        started = processes(rig.run.path)
        yield rig
    assert not alive(started)
    assert not any(os.path.exists(env["TMPDIR"]) for env in started.values() if "SLURM_RL_PROGRAM" in env)


def test_replicas_that_start_together_get_their_own_ports_on_loopback(rig):
    assert len(set(rig.urls)) == 4
    addresses = listening(processes(rig.run.path))
    assert {f"http://{one.ip}:{one.port}" for one in addresses} >= set(rig.urls)
    assert {one.ip for one in addresses} == {"127.0.0.1"}


def test_the_log_says_which_patches_this_release_has(rig):
    assert re.search(r"vLLM 0\.\d+\S*; patches: the scheduler's fast path", rig.run.log(NAMES[0]).read_text())


def test_each_replica_has_its_own_compile_caches(rig):
    envs = [next(iter(processes(rig.run.path, name).values())) for name in NAMES]
    caches = {env[key] for env in envs for key in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    assert len(caches) == 12 and all(cache.startswith("/tmp/slurm-rl-") for cache in caches)


def test_every_route_wants_the_runs_secret(rig):
    routes = set(re.findall(r"Route: (\S+), Methods: (\w+)", rig.run.log(NAMES[0]).read_text()))
    assert {("/collective_rpc", "POST"), ("/update_weights", "POST"), ("/health", "GET")} <= routes

    async def status(route, method, secret):
        headers = {"Authorization": f"Bearer {secret}"} if secret is not None else {}
        async with aiohttp.request(method, rig.urls[0] + route, headers=headers) as answer:
            return answer.status

    routes |= {("/collective_rpc", "OPTIONS"), ("/slurm_rl/generate", "POST")}
    assert set(rig.all(status(*route, secret) for route in routes for secret in (None, "", "wrong"))) == {401}
    assert rig.wait(status("/health", "GET", rig.attempt.secret)) == 200
    assert not any(rig.attempt.secret in " ".join(one.cmdline()) for one in processes(rig.run.path))


def test_every_replica_serves_b_and_then_a_again_despite_its_prefix_cache(rig):
    a, b = tiny.model(tied=True), tiny.model(tied=True, seed=1)
    for llama in a, b, a:
        rig.sync(llama)
        rig.assert_serves(llama)
        rig.assert_serves(llama)  # now from the cache

    assert rig.wait(rig.counter("prefix_cache_hits")) > 0


@pytest.mark.parametrize("update", ["keep_cache", "recompute"])
def test_a_request_in_flight_goes_on_with_the_new_weights(rig, update):
    a, b, prompt = tiny.model(tied=True), tiny.model(tied=True, seed=1), PROMPT[:4]
    rig.sync(a)
    rig.assert_serves(a)

    async def start():
        before = await rig.counter("generation_tokens")
        running = asyncio.create_task(rig.replicas[0].generate(prompt, Sampling(LONG - 4, 1.0, [], seed=1)))
        while await rig.counter("generation_tokens") == before:
            await asyncio.sleep(0.005)
        return [running]

    running = rig.wait(start())
    rig.sync(b, update)
    (reply,) = rig.all(running)
    ours, written = torch.tensor(reply.logprobs), list(reply.tokens)
    is_a, is_b = ((ours - tiny.reply_logprobs(one, prompt, written)).abs() < 1e-4 for one in (a, b))
    cut = int(is_a.cumprod(0).sum())
    assert 0 < cut < len(ours) - 1, "the sync did not fall within the request"
    if update == "recompute":
        assert is_b[cut:].all()
    else:
        tokens = torch.tensor([prompt + written])
        cache = a(tokens[:, : len(prompt) + cut - 1]).past_key_values
        logits = b(tokens[:, len(prompt) + cut - 1 : -1], past_key_values=cache).logits[0]
        mixed = logits.log_softmax(-1)[range(len(logits)), written[cut:]]
        assert ours[cut:].tolist() == pytest.approx(mixed.tolist(), abs=1e-4) and not is_b[cut:].all()
    rig.assert_serves(b)  # a new request uses nothing that the old weights left


def test_logprobs_are_those_after_temperature(rig):
    rig.sync(llama := tiny.model(tied=True))
    rig.assert_serves(llama, temperature=0.5)


def test_an_episode_keeps_the_sampled_ids_where_their_text_would_encode_otherwise(rig):
    rig.sync(llama := tiny.model(tied=True))
    tokenizer, (group,) = tiny.tokenizer(), rig.groups(["a"], limits=Limits(256, 40), samples=16)
    replies = [episode.samples[0].reply for episode in group]
    assert any(tokenizer.encode(tokenizer.decode(one, skip_special_tokens=True))[1:] != one for one in replies)
    for episode in group:
        (one,) = episode.samples
        theirs = tiny.reply_logprobs(llama, list(one.prompt), list(one.reply))
        assert list(one.logprobs) == pytest.approx(theirs.tolist(), abs=1e-4)
        assert tiny.EOS not in one.reply[:-1] and episode.truncated == (one.reply[-1] != tiny.EOS)
    assert {one.truncated for one in group} == {True, False}


def test_a_reply_is_capped_at_the_models_limit(rig):
    (group,) = rig.groups(["a"], limits=Limits(256, 100), prompt=(PROMPT * 2)[:254])
    assert max(one.length for one in group) == 2 and any(one.truncated for one in group)


def test_samples_differ_within_groups_between_replicas_and_steps_and_by_seed(rig):
    def replies(names, seed):
        return [tuple(one.samples[0].reply) for group in rig.groups(names, seed) for one in group]

    first = replies("abcd", 0)  # four groups at once go to the four replicas
    longer = [one for one in (*first, *replies("efgh", 0), *replies("abcd", 1)) if one != (tiny.EOS,)]
    assert len(set(longer)) == len(longer) > 44  # two may well end at once
    assert replies("dcba", 0)[:4] == first[12:]  # the seed decides, and not the replica


def test_a_lost_replica_costs_a_group_only_the_replies_that_had_not_ended(rig):
    rig.sync(tiny.model(tied=True))
    samplings = [Sampling(most, 1.0, [], seed) for seed, most in enumerate([40, 1, 40, 1])]
    lost, other = (Replica(name, url, rig.session, 60) for name, url in zip(NAMES[:2], rig.urls, strict=False))
    lost.version, other.version, checked, count = 100, 200, lost._reply, itertools.count(1)

    def lose_after_two(answer, version):
        if next(count) == 2:
            lost.drop("lost")
        return checked(answer, version)

    lost._reply = lose_after_two
    with Pool([lost, other]).least_busy() as route:
        replies = rig.wait(route.generate_group(PROMPT[:4], samplings))
    assert [reply.version for reply in replies] == [200, 100, 200, 100]
    alone = rig.all(rig.replicas[2].generate(PROMPT[:4], sampling) for sampling in samplings)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in alone]
    assert lost._slots._value == other._slots._value == SLOTS


def test_an_unknown_or_a_missing_tensor_fails_by_name(rig):
    """Both at once, since the first failure ends all replicas."""
    first, *rest = rig.offer["buckets"]
    wrong = {
        "offers model.mystery, which the replica's model": first["tensors"] | {"model.mystery": [1]},
        "never sends model.embed_tokens.weight": dict(list(first["tensors"].items())[1:]),
    }

    async def connect(replica, tensors):
        with pytest.raises(PeerLost):
            await replica.connect([rig.offer | {"buckets": [first | {"tensors": tensors}, *rest]}], 4, 5)

    rig.all(map(connect, rig.replicas, wrong.values()))
    for name, message in zip(NAMES, wrong, strict=False):
        assert any(one.program == name and message in one.message for one in rig.attempt.failures())
