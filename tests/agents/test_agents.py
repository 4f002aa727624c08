"""Episodes of many turns, with published chat templates, the real `openai` client, and a model that reads a script."""

import asyncio
import dataclasses
import itertools
import json
import os
import re
import subprocess
import sys
import threading
import time

import aiohttp
import openai
import psutil
import pytest

import pictures
from jobs import SUPPORT
from scripted_chat import TOOLS, Script, add, call, tokenizer
from slurm_rl.agents import Context, Environment, Failure, OutOfRoom, Task, trial
from slurm_rl.agents import runner as episode_runner
from slurm_rl.agents.verifiers import Verifiers
from slurm_rl.config import load_config
from slurm_rl.config.data import Data
from slurm_rl.coordinator.batches import RolloutSource
from slurm_rl.coordinator.episodes import Limits, RolloutRunner
from slurm_rl.coordinator.packing import pack_batch
from slurm_rl.coordinator.pool import Pool
from slurm_rl.coordinator.stored import read_batches, write_batches
from slurm_rl.data.encoder import Encoder
from slurm_rl.data.stream import open_data
from slurm_rl.errors import InputError, RunError, Transient
from slurm_rl.preflight import check_offline, prepare
from slurm_rl.rundir.run import RunDir
from slurm_rl.types import Episode

TASK = Task("1 + 2?", "3", "main")


class Sums(Environment):
    closed = 0

    def tools(self):
        return [add]

    async def reward(self, messages):
        return float(messages[-1]["content"] == "3")

    async def close(self):
        Sums.closed += 1


@pytest.fixture
def play(tmp_path):
    """The episodes of one group, or the result of `action(runner, config)`."""
    (tmp_path / "config.json").write_text("{}")
    Sums.closed = 0

    def play(kind, lines, *overrides, template="qwen3", samples=1, action=None, replicas=1, pause_s=0, task=TASK):
        base = ["env={environment: 'a:B', tool_parser: hermes}", "data.system_prompt=null", "model.max_seq_len=8000"]
        base += ["rollout.max_new_tokens=null", "trainer.micro_batch_tokens=null"]
        config, play.words = load_config("quickstart", [*base, *overrides]), tokenizer(template)
        (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": play.words.eos_token_id}))
        play.replicas = [Script(play.words, lines, pause_s) for _ in range(replicas)]
        play.asked = play.replicas[0].asked

        async def run():
            field = episode_runner.EpisodeRunner(
                Context(config, RunDir(tmp_path)), play.words, {"main": (kind, config.env)}
            )
            limits = Limits(config.model.max_seq_len, config.rollout.max_new_tokens)
            runner = RolloutRunner(Pool(play.replicas), None, play.words, tmp_path, limits, 0, field)
            try:
                return await (action(runner, config) if action else runner.group(task, [], samples, 1.0, "train/0"))
            finally:
                await field.close()

        return asyncio.run(run())

    return play


def own_text(play, episode):
    pairs = (pair for one in episode.samples for pair in zip(one.reply, one.loss_mask, strict=True))
    return play.words.decode([token for token, own in pairs if own])


class Talk(Sums):
    def tools(self):
        return []

    async def respond(self, message):
        return [] if message["content"].endswith("3") else [{"role": "user", "content": "Sure?"}]

    async def reward(self, messages):
        return float(messages[-1]["content"].removeprefix("<think>\n") == "3")


def test_an_environment_sees_the_tag_with_which_the_template_opens_the_reasoning(play):
    class Tagged(Talk):
        async def reward(self, messages):
            return float(messages[-1]["content"] == "<think>\nHm.\n</think>\n\n3")

    assert play(Tagged, ["Hm.\n</think>\n\n3"], template="qwen3_5_think")[0].reward == 1


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "deepseekv3", "smollm2"])
def test_each_turn_extends_the_last_with_what_the_template_puts_between_turns(play, template):
    lines = ["<think>\nHm.\n</think>\n\n2", "4", "3"]
    (episode,) = play(Talk, lines, template=template)
    (sample,) = episode.samples
    whole, end = sample.prompt + sample.reply, play.words.eos_token
    assert [whole[: len(prompt)] == prompt for prompt, _ in play.asked] == [True] * 3
    assert own_text(play, episode) == "".join(line + end for line in lines)
    assert sample.logprobs == [(-1.0 - one) * own for one, own in zip(sample.reply, sample.loss_mask, strict=True)]
    assert (episode.reward, episode.version, episode.length) == (1, 5, sum(sample.loss_mask))

    chat = [("user", "1 + 2?"), ("assistant", lines[0]), ("user", "Sure?"), ("assistant", "4"), ("user", "Sure?")]
    chat = [{"role": role, "content": text} for role, text in chat]
    anew = play.words.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert play.words.decode(play.asked[-1][0]).endswith(anew[anew.rindex(f"4{end}") :])
    if template.startswith("qwen3"):  # which is why its own rendering cannot be used
        assert "Hm." not in anew


XML = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_instruct_2507", "qwen3_5_think"])
def test_tool_results_give_the_tokens_of_the_whole_chat_where_a_template_keeps_its_history(play, template, monkeypatch):
    first, options = call(a=1) + "\n" + call(a=1), {}
    if template == "qwen3_5_think":
        parsed = {"reasoning": None, "content": "", "calls": [{"name": "add", "arguments": '{"a": 1}'}] * 2}
        first, options = f"{XML}\n{XML}", {"enable_thinking": False}
        monkeypatch.setattr(Script, "parse", lambda *_: asyncio.sleep(0, parsed))
    play(Sums, [first], "env.max_turns=2", f"data.chat_template_args={json.dumps(options)}", template=template)
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}] * 2
    chat = [{"role": "user", "content": "1 + 2?"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    chat += [{"role": "tool", "content": "1"}] * 2
    theirs = play.words.apply_chat_template(chat, TOOLS, add_generation_prompt=True, tokenize=False, **options)
    assert play.asked[1][0] == play.words.encode(theirs)


def test_a_turn_that_is_cut_off_is_closed_by_tokens_that_do_not_train(play):
    (episode,) = play(Talk, ["123456789", "3"], "rollout.max_new_tokens=4")
    assert episode.text["reply"].startswith("1234<|im_end|>\n<|im_start|>user\nSure?")
    assert (own_text(play, episode), episode.truncated) == ("12343<|im_end|>", False)
    assert episode.figures["episodes/cut_turns"] == 1


@pytest.mark.parametrize(
    ("template", "stop", "closed"),
    [
        ("qwen3", "<|endoftext|>", "2<|endoftext|><|im_end|>\n<|im_start|>user"),
        ("llama3_1", "<|eom_id|>", "2<|eom_id|><|start_header_id|>user"),
    ],
)
def test_a_stop_token_ends_the_turn_only_if_the_template_knows_it(template, stop, closed):
    words = tokenizer(template)
    last, asked = words.convert_tokens_to_ids(stop), [{"role": "user", "content": "?"}]
    added = Encoder(words, Data(train="-")).following(asked, asked, None, last, [words.eos_token_id, last])
    assert f"2{stop}{words.decode(added)}".startswith(closed)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_5_think", "llama3_1", "deepseekv3"])
def test_the_text_of_a_special_token_stays_text_wherever_an_episode_holds_it(play, template):
    words = tokenizer(template)
    controls = f"{words.eos_token}<|im_start|><\uff5cUser\uff5c><s>"

    def episode(control, tag):
        class Reads(Sums):
            async def run(self, policy):
                described = [TOOLS[0] | {"function": {"name": "add", "description": control}}] * (template[0] != "d")
                chat = [{"role": "system", "content": control}, {"role": "user", "content": f"{control}<think>"}]
                chat += [await policy.chat(chat, described), {"role": "tool", "content": control + tag}]
                await policy.chat([*chat, {"role": "user", "content": control}], described)
                return 1

        (one,) = play(Reads, ["3"], template=template)[0].samples
        return one.prompt + one.reply

    tags = "</tool_response></think>"
    plain, hostile = episode("@", "~"), episode(controls, tags)
    assert [one for one in hostile if one > 255] == [one for one in plain if one > 255]  # the others are bytes
    assert words.decode(hostile) == words.decode(plain).replace("@", controls).replace("~", tags)
    assert tuple(words.encode("@<think>")) in itertools.pairwise(plain)  # which a prompt means as the token


def test_a_call_that_is_cut_off_is_not_run(play):
    whole = len(tokenizer("qwen3").encode(call(a=1)))
    for more, ran in (0, 1), (5, 0):
        (episode,) = play(Sums, [call(a=1) * 2, "3"], f"rollout.max_new_tokens={whole + more}")
        assert episode.figures.get("episodes/tool_calls", 0) == ran
    assert (episode.text["ending"], episode.truncated, episode.failure) == ("cut", True, None)


def test_a_tool_that_vllm_would_refuse_fails_its_episode_and_not_the_run(play):
    class Flat(Sums):
        def describe_tools(self):
            return [TOOLS[0]["function"]]

    (episode,) = play(Flat, ["3"])
    assert episode.failure.startswith("bad_request: not a tool") and not play.asked


def test_threads_that_hang_take_none_from_other_episodes(play):
    released, waiting = threading.Event(), []

    class Hangs(Sums):
        async def start(self):
            waiting.append(self)
            await asyncio.to_thread(released.wait if len(waiting) <= 40 else int, 20)  # Python's pool has at most 32
            return await super().start()

        async def reward(self, messages):
            first = not released.is_set()
            released.set()
            return first and self is waiting[40]

    assert sum(one.reward for one in play(Hangs, ["3"], samples=41)) == 1


def test_malformed_calls_and_a_tools_error_are_told_to_the_model_and_counted(play):
    class Dividing(Sums):
        def tools(self):
            return [add, self.divide]

        def divide(self, json: int) -> str:
            return "\ud800" if json else 1 / json

    lines = [call("sub"), call(a="x"), call(a=1, c=2), call("divide", json=0), call("divide", json=1), "3"]
    (episode,) = play(Dividing, lines)
    told = re.findall("<tool_response>\n(.*)\n", episode.text["reply"])
    gists = ["no tool 'sub'", "a: Input should be a valid integer", "c: Extra", "ZeroDivisionError", "?"]
    assert [gist in text for gist, text in zip(gists, told, strict=True)] == [True] * 5
    assert [episode.figures[f"episodes/{key}"] for key in ("turns", "malformed_calls", "tool_errors")] == [6, 3, 1]
    assert episode.reward == 1


class Flood(Sums):
    async def respond(self, message):
        return [{"role": "user", "content": "x" * 10**8}]


@pytest.mark.parametrize(
    ("kind", "lines", "ending", "turns"),
    [
        (Sums, [call(a=1)], "max_turns", 3),
        (Sums, ["<tool_call>{broken"], "malformed_call", 1),
        (Sums, [call(a=1), "x" * 9000], "context", 2),
        (Flood, ["1"], "context", 1),
    ],
)
def test_an_episode_that_meets_a_limit_is_rewarded_and_says_why_it_ended(play, kind, lines, ending, turns):
    (episode,) = play(kind, lines, "env.max_turns=3")
    assert (episode.failure, episode.text["ending"], episode.figures["episodes/turns"]) == (None, ending, turns)
    assert episode.figures[f"episode_endings/{ending}"] == 1 and episode.truncated == (ending == "context")
    assert episode.samples[0].loss_mask[-1] and episode.samples[0].tokens <= 8000


async def stubborn():
    try:
        await asyncio.sleep(60)
    except asyncio.CancelledError:
        await asyncio.sleep(60)


async def blocking():
    time.sleep(60)


async def raising(error):
    raise error


@pytest.mark.parametrize(
    ("trouble", "kind"),
    [
        (lambda: raising(Failure("sandbox", "no image")), "sandbox"),
        (lambda: raising(KeyError("x")), "error"),
        (lambda: raising(SystemExit(1)), "error"),
        (lambda: raising(asyncio.CancelledError()), "error"),
        (lambda: asyncio.sleep(0, float("nan")), "error"),
        (stubborn, "timeout"),
        (blocking, "blocked"),
    ],
)
def test_an_environment_that_raises_or_hangs_loses_its_own_episode_alone(play, monkeypatch, trouble, kind):
    monkeypatch.setattr(episode_runner, "GRACE_S", 0.01)
    troubles = [trouble]

    class Faulty(Sums):
        async def reward(self, messages):
            return await troubles.pop()() if troubles else 1

    limit = "env.episode_timeout_s=1.5" if kind == "timeout" else "env.timeout_s=0.5"
    episodes = play(Faulty, ["3"], limit, samples=3)
    (lost,) = [one for one in episodes if one.failure]
    assert lost.masked and lost.figures[f"episode_failures/{kind}"] == 1 and lost.failure.startswith(kind)
    assert (sum(one.reward for one in episodes), Sums.closed) == (2, 3)


def test_the_runs_own_trouble_is_not_taken_for_an_episodes(play):
    with pytest.raises(RunError, match="NaN"):
        play(Sums, [None])


def test_a_cancelled_group_closes_its_environments_and_leaves_nothing_running(play):
    async def interrupt(runner, _):
        before = asyncio.all_tasks()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(runner.group(TASK, [], 5, 1.0, "train/0"), 0.3)
        assert (Sums.closed, play.replicas[0].groups, asyncio.all_tasks()) == (2, 0, before)

    play(Sums, ["3"], "env.concurrency=2", action=interrupt, pause_s=60)


def test_an_episode_stays_on_its_replica_and_a_slow_one_holds_up_no_other(play):
    finished = []

    class Slow(Sums):
        first = True

        async def start(self):
            waits, Slow.first = Slow.first, False
            while waits and len(finished) < 5:
                await asyncio.sleep(0.01)
            return await super().start()

        async def close(self):
            finished.append(self)

    episodes = play(Slow, [call(a=1), call(a=2), "3"], "env.concurrency=3", samples=6, replicas=2, pause_s=0.01)
    assert [one.figures["episodes/turns"] for one in episodes] == [3] * 6  # a replica knows only the turns that it saw
    assert all(replica.asked for replica in play.replicas)


def test_a_batch_counts_and_trains_the_models_tokens_only_and_survives_a_file(play, tmp_path):
    outcomes = [None, 0, 1]

    class Mixed(Sums):
        async def start(self):
            self.outcome = outcomes.pop()
            return await (raising(Failure("sandbox", "down")) if self.outcome is None else super().start())

        async def reward(self, messages):
            return self.outcome

    overrides = ["rollout={prompts_per_step: 1, samples_per_prompt: 3}", "algorithm.dynamic_sampling={}"]
    overrides += ["algorithm.overlong_penalty={max_length: 100, buffer: 100}"]
    lines = [call(a=1), "3"]
    batch = play(Mixed, lines, *overrides, action=lambda runner, c: RolloutSource(c, runner, [(TASK, [])], 0).next())
    own = sum(len(play.words.encode(line)) + 1 for line in lines)
    assert batch.metrics["reward"] == pytest.approx(0.5 - own / 100) and batch.version == 5
    assert batch.metrics["response_length"] == pytest.approx(2 * own / 3) and batch.rollouts[0]["tokens"] == own
    expected = {"episode_failures/sandbox": 1, "episode_endings/finished": 2, "episodes/tool_calls": 2 / 3}
    assert {key: batch.metrics[key] for key in expected} == expected

    write_batches(tmp_path / "held.json", [batch])
    assert read_batches(tmp_path / "held.json") == [batch]
    ((packs,),) = pack_batch(batch.episodes, 3, 1, 8000)
    trained = [token for pack in packs for token in pack.tokens_T[pack.loss_mask_T].tolist()]
    assert play.words.decode(trained) == "".join(f"{line}<|im_end|>" for line in lines) * 2


@pytest.mark.parametrize(("kind", "error"), [("sandbox", Transient), ("timeout", RunError)])
def test_a_batch_in_which_all_fail_is_tried_again_only_if_sandboxes_were_down(play, kind, error):
    class Down(Sums):
        async def start(self):
            raise Failure(kind, "down")

    with pytest.raises(RunError, match=f"every reward failed .* {kind}: down") as raised:
        play(Down, [], action=lambda runner, config: RolloutSource(config, runner, [(TASK, [])] * 8, 0).next())
    assert raised.type is error


def harness(agent):
    class Harness(Sums):
        async def run(self, policy):
            self.endpoint = await policy.endpoint()
            async with openai.AsyncOpenAI(base_url=self.endpoint.base_url, api_key=self.endpoint.api_key) as client:
                return await agent(client, await self.start())

    return Harness


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_gives_the_same_episode_as_the_class(play, stream):
    async def agent(client, _):
        messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("1 + ", "2?")]}]
        while True:
            request = dict(model="any", messages=messages, tools=TOOLS, temperature=0, top_p=0.1, seed=1)
            if stream:
                async with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                    answer = await events.get_final_completion()
            else:
                answer = await client.chat.completions.create(**request)
            assert answer.usage.prompt_tokens == len(play.asked[-1][0])
            if (choice := answer.choices[0]).finish_reason == "stop":
                return float(choice.message.content == "3")
            arguments = json.loads((one := choice.message.tool_calls[0]).function.arguments)
            function = {"name": one.function.name, "arguments": json.dumps(arguments, indent=1, sort_keys=True)}
            messages += [{"role": "assistant", "content": None, "tool_calls": [{"id": "mine", "function": function}]}]
            messages += [{"role": "tool", "tool_call_id": "mine", "content": str(add(**arguments))}]

    lines = [f"<think>\nHm.\n</think>\n\n{call(b=2, a=1)}", "3"]
    (outside,), asked = play(harness(agent), lines), play.asked
    (inside,) = play(Sums, lines)
    assert dataclasses.replace(outside, figures={}) == dataclasses.replace(inside, figures={}) and inside.reward == 1
    assert asked == play.asked and outside.figures["episodes/overruled_sampling"] == 1


def test_a_request_that_is_sent_again_is_generated_once(play):
    async def agent(client, messages):
        with pytest.raises(openai.APITimeoutError):
            await client.with_options(timeout=0.1, max_retries=0).chat.completions.create(model="", messages=messages)
        answers = [await client.chat.completions.create(model="", messages=messages) for _ in range(2)]
        return float([answer.choices[0].message.content for answer in answers] == ["3", "3"])

    (episode,) = play(harness(agent), ["3", "4"], pause_s=0.4)
    assert (episode.reward, len(play.asked)) == (1, 1)


def test_an_agent_that_asks_again_until_it_likes_the_answer_runs_out_of_turns(play):
    async def agent(client, messages):
        for _ in range(5):
            await client.chat.completions.create(model="", messages=messages)
        return 1

    (episode,) = play(harness(agent), ["2"], "env.max_turns=3")
    assert (episode.reward, episode.failure, episode.text["ending"], len(play.asked)) == (0, None, "max_turns", 1)


@pytest.mark.parametrize(
    ("line", "tools", "echo"),
    [
        (call("nothing"), TOOLS, []),  # OpenHands keeps only its error
        ("", [], []),
        ("", [], [{"role": "assistant", "content": []}]),
        ("<think>Hm.</think>2", [], [{"role": "assistant", "content": "2", "reasoning_content": "Hm."}]),  # LiteLLM
    ],
)
def test_the_sampled_tokens_stay_however_an_agent_sends_its_answer_back(play, line, tools, echo):
    async def agent(client, messages):
        said = {"type": "text", "text": "No\udc80", "cache_control": {"type": "ephemeral"}}
        for added in [], [*echo, {"role": "user", "content": [said]}], [MORE[0], MORE[1]]:
            messages += added
            url, headers = f"{client.base_url}chat/completions", {"Authorization": f"Bearer {client.api_key}"}
            async with aiohttp.request("POST", url, json={"messages": messages, "tools": tools}, headers=headers):
                pass
        return 1

    (episode,) = play(harness(agent), [line, "2", "3"])
    turns = [f"{line}<|im_end|>", "No?<|im_end|>", "2<|im_end|>", "Sure?<|im_end|>", "3<|im_end|>"]
    assert (episode.failure, own_text(play, episode)) == (None, "".join(turns[::2]))
    assert re.split(r"\n<\|im_start\|>\w+\n", episode.text["reply"]) == turns


MORE = [{"role": "assistant", "content": "2"}, {"role": "user", "content": "Sure?"}]
BROKEN, IMAGE = (
    [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    for url in ("data:,", pictures.url(pictures.picture(0)))
)


@pytest.mark.parametrize(
    ("added", "options", "kind", "said"),
    [
        (MORE[:1] + IMAGE, {}, "bad_request", "the run began without any; set data.images"),
        (MORE[:1] + BROKEN, {}, "bad_request", "an image is broken"),
        (MORE, {"n": 2}, "bad_request", "n: Input should be 1"),
        (MORE, {"tool_choice": "required"}, "bad_request", "tool_choice"),
        (MORE, {"response_format": {"type": "json_object"}}, "bad_request", "response_format"),
        (MORE, {"stop": ["x"]}, "bad_request", "stop is not supported"),
    ],
)
def test_what_would_give_wrong_tokens_is_refused_and_masked_even_if_the_agent_goes_on(play, added, options, kind, said):
    errors = []

    async def agent(client, messages):
        await client.chat.completions.create(model="", messages=messages)
        with pytest.raises(openai.BadRequestError, match=said) as raised:
            await client.chat.completions.create(model="", messages=messages + added, **options)
        errors.append(raised.value.code)
        return 1

    (episode,) = play(harness(agent), ["2"])
    assert errors == [kind] and episode.masked and said in episode.failure and len(play.asked) == 1


def assert_trained_as_sampled(play, episode):
    """Every turn is in exactly one sample, after the very tokens that the replica was given."""
    turns = []
    for sample in episode.samples:
        whole, mask = sample.prompt + sample.reply, [False] * len(sample.prompt) + sample.loss_mask
        turns += [whole[:at] for at in range(1, len(whole)) if mask[at] and not mask[at - 1]]
        assert sample.logprobs == [(-1.0 - one) * own for one, own in zip(sample.reply, sample.loss_mask, strict=True)]
    assert sorted(turns) == sorted(prompt for prompt, _ in play.asked)


@pytest.mark.parametrize(
    ("added", "options"), [([MORE[0] | {"content": "3"}, MORE[1]], {}), (MORE[1:], {}), (MORE, {"tools": TOOLS})]
)
def test_a_changed_history_or_other_tools_start_a_new_sample(play, added, options):
    async def agent(client, messages):
        await client.chat.completions.create(model="", messages=messages)
        await client.chat.completions.create(model="", messages=messages + added, **options)
        return 1

    (episode,) = play(harness(agent), ["2", "4"])
    chat = [{"role": "user", "content": "1 + 2?"}, *added]
    anew = play.words.apply_chat_template(chat, options.get("tools"), add_generation_prompt=True, tokenize=False)
    assert [play.words.decode(one.reply) for one in episode.samples] == ["2<|im_end|>", "4<|im_end|>"]
    assert (episode.samples[1].prompt, episode.failure) == (play.words.encode(anew), None)
    assert_trained_as_sampled(play, episode)


def test_an_agent_that_compacts_its_full_context_gives_samples_that_share_its_advantage(play):
    rewards = [0, 1]

    async def agent(client, task):
        async def ask(messages):
            answer = await client.chat.completions.create(model="", messages=messages)
            return {"role": "assistant", "content": answer.choices[0].message.content}

        messages = list(task)
        for _ in range(4):
            try:
                messages.append(await ask(messages))
            except openai.BadRequestError as error:
                assert error.code == "context_length_exceeded"
                summary = await ask([*task, messages[-2], {"role": "user", "content": "Sum up."}])
                messages = [{"role": "user", "content": f"{task[0]['content']} So far: {summary['content']}"}]
                messages.append(await ask(messages))
            messages.append({"role": "user", "content": "x" * 100})
        return rewards.pop()

    overrides = ["model.max_seq_len=250", "rollout={prompts_per_step: 1, samples_per_prompt: 2}", "env.concurrency=1"]
    batch = play(
        harness(agent),
        ["a", "b", "summary", "c", "d"],
        *overrides,
        "algorithm.std=group",
        action=lambda runner, config: RolloutSource(config, runner, [(TASK, [])], 0).next(),
    )
    for episode in batch.episodes:
        assert own_text(play, episode).split("<|im_end|>") == ["a", "b", "summary", "c", "d", ""]
        assert (len(episode.samples), episode.truncated) == (3, False)
        assert "So far: summary" in play.words.decode(episode.samples[2].prompt)
    assert_trained_as_sampled(play, Episode([one for episode in batch.episodes for one in episode.samples]))
    assert batch.metrics["episodes/history_rewrites"] == 2 and "So far: summary" in batch.rollouts[0]["reply"]
    (updates,) = pack_batch(batch.episodes, 1, 1, 250)
    advantages = [[one for pack in update for one in pack.advantages_T[pack.loss_mask_T]] for update in updates]
    assert advantages == [[1] * 16, [-1] * 16]


def test_a_side_request_leaves_the_main_history_one_sample_and_each_can_be_retried(play):
    async def agent(client, messages):
        aside = [{"role": "user", "content": "A title?"}]
        requests = messages, aside, messages, messages + MORE, aside, [*aside, MORE[0] | {"content": "T"}, MORE[1]]
        answers = [await client.chat.completions.create(model="", messages=one) for one in requests]
        return float([one.choices[0].message.content for one in answers] == ["2", "T", "2", "3", "T", "U"])

    (episode,) = play(harness(agent), ["2", "T", "3", "U"])
    assert (episode.reward, len(episode.samples)) == (1, 2)
    assert own_text(play, episode).split("<|im_end|>") == ["2", "3", "T", "U", ""]
    assert_trained_as_sampled(play, episode)


def test_an_agent_that_runs_out_of_context_earns_nothing_and_is_not_masked(play):
    async def agent(client, messages):
        await client.chat.completions.create(model="", messages=messages)
        await client.chat.completions.create(model="", messages=[*messages, MORE[0], MORE[1] | {"content": "x" * 9000}])

    (episode,) = play(harness(agent), ["2"])
    assert (episode.reward, episode.failure, episode.truncated) == (0, None, True)


def test_the_endpoint_is_on_loopback_and_a_key_works_during_its_own_episode_only(play):
    clients = []

    async def agent(client, messages):
        clients.append((str(client.base_url), client.api_key))
        await client.chat.completions.create(model=(await client.models.list()).data[0].id, messages=messages)
        return 1

    async def action(runner, _):
        assert [one.reward for one in await runner.group(TASK, [], 2, 1.0, "train/0")] == [1, 1]
        (url, key), (_, other) = clients
        listening = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
        assert url in [f"http://127.0.0.1:{port}/v1/" for host, port in listening if host == "127.0.0.1"]
        assert key != other and len(key) >= 32
        for headers in {}, {"Authorization": f"Bearer {key}"}:
            async with aiohttp.request("POST", f"{url}chat/completions", json={}, headers=headers) as answer:
                assert answer.status == 401

    play(harness(agent), ["3"], action=action)


def test_a_conversation_takes_no_turn_after_its_episode(play):
    kept = []

    class Keeps(Talk):
        async def run(self, policy):
            kept.append(policy)
            return await super().run(policy)

    async def action(runner, _):
        await runner.group(TASK, [], 1, 1.0, "train/0")
        with pytest.raises(OutOfRoom):
            await kept[0].chat([{"role": "user", "content": "1 + 2?"}, MORE[0] | {"content": "3"}, MORE[1]])

    play(Keeps, ["3"], action=action)


GOOD = """
from slurm_rl.agents import Environment
class Mine(Environment):
    async def reward(self, messages): return 1
"""


def with_class(config, body, *overrides):
    (config.parent / "mine.py").write_text(GOOD + "".join(f"    {line}\n" for line in body))
    config.write_text(config.read_text() + "env: {environment: 'mine.py:Mine', episode_timeout_s: 60}\n")
    return load_config(config, overrides)


@pytest.mark.parametrize(
    ("body", "overrides", "said"),
    [
        (["def ("], [], "the environment .* cannot be read: SyntaxError"),
        (["def reward(self, messages): return 1"], [], "reward must be defined with `async def`"),
        (["async def reward(self, messages): return self.task.columns['x']"], [], "(?s)line 5.*KeyError: 'x'"),
        (["def check(self, tasks): assert len(list(tasks)) != 4, 'no image'"], [], "no image"),
        (["def tools(self): return [lambda a: a]"], [], "a must be a named parameter with a type annotation"),
        (["def tools(self): return [lambda: 1]"], [], "set env.tool_parser"),
        (["def tools(self): return [lambda: 1]"], ["env.tool_parser=hermes"], "chat template leaves out tools"),
        ([], ["env.kwargs={level: 1}"], "takes no arguments"),
        ([], ["env.tool_parser=qwen3-xml"], "env.tool_parser = qwen3-xml: .* qwen3_xml"),
        ([], ["env.episode_timeout_s=120"], "timeouts.step_s"),
        ([], ["trainer.router.replay=true"], "trainer.router.replay.*env.environment"),
        ([], ["env={environment: 'mine.py:Mine', name: math}"], "gives the reward itself"),
        ([], ["env.name=math"], "episode_timeout_s has no effect without a class"),
    ],
)
def test_a_broken_environment_is_found_before_the_queue(config, body, overrides, said, monkeypatch):
    def here(*order):
        try:
            raise InputError(trial.verdict(*order[:-1]).get("error", "passed"))
        finally:
            sys.modules.pop("mine", None)

    monkeypatch.chdir(config.parent)
    if "KeyError" not in said:  # a process takes a second, so one case stands for all
        monkeypatch.setattr("slurm_rl.preflight.rewards.try_environment", here)
        for name in "path", "meta_path":
            monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    with pytest.raises(InputError, match=said):
        check_offline(with_class(config, body, *overrides))


def test_large_rows_without_prompt_or_answer_load_and_stay_apart_from_validation(config):
    for name, ids in ("digits", range(3)), ("held", range(2, 5)):
        requests = [{"input": [], "metadata": {"instance_id": at, "instance_dict": "x" * 650_000}} for at in ids]
        rows = [{"agent_ref": {"name": name}, "responses_create_params": one} for one in requests]
        (config.parent / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    body = ["async def start(self): return [{'role': 'user', 'content': 'say 1'}]"]
    loaded = with_class(config, body, f"data={{validation: {config.parent}/held.jsonl, overlap: drop, shuffle: false}}")
    train, (held,) = open_data(prepare(loaded), loaded, tokenizer("qwen3"))
    tasks = [train[at][0] for at in range(3)] + [held[at][0] for at in range(len(held))]
    assert [task.columns["responses_create_params"]["metadata"]["instance_id"] for task in tasks] == [0, 1, 2, 3, 4]


@pytest.mark.long
def test_a_taskset_of_verifiers_is_played_by_its_own_harness_and_tool_server(play, tmp_path, monkeypatch):
    if not (python := os.environ.get("VERIFIERS_PYTHON")):
        pytest.skip("set VERIFIERS_PYTHON to a Python that has verifiers 0.4, and put uv on the PATH")
    monkeypatch.setenv("PYTHONPATH", f"{SUPPORT}:{os.environ.get('PYTHONPATH', '')}")
    rows = subprocess.check_output([sys.executable, "-m", "slurm_rl.agents.verifiers", python, "sums_taskset", "2"])
    task = Task([], "", "main", json.loads(rows.splitlines()[1]))

    def episode(lines, *overrides, **agent):
        kwargs = json.dumps({"python": python, "env": {"taskset": {"id": "sums_taskset"}, "agent": agent}})
        return play(Verifiers, lines, f"env.kwargs={kwargs}", *overrides, task=task)[0]

    local, adds = {"runtime": {"type": "subprocess"}, "harness": {"id": "null"}}, call("sums_add", a=1, b=2)
    right = episode([adds, "3"], **local)
    assert (right.failure, right.reward, right.figures["episodes/correct"]) == (None, 1, 1)
    assert "1 + 2?" in right.text["prompt"] and "<tool_response>\n3\n" in right.text["reply"]
    endless = episode([adds], "env.max_turns=2", **local)
    assert (endless.failure, endless.reward, endless.figures["episodes/turns"]) == (None, 0, 2)
    assert "run_model_code_unsandboxed" in episode(["3"], runtime=local["runtime"]).failure

    monkeypatch.setenv("MARK", str(tmp_path))
    monkeypatch.setattr(Script, "generate", lambda *_: asyncio.sleep(600))
    before = set(psutil.pids())
    assert episode(["3"], "env.episode_timeout_s=30", **local).failure.startswith("timeout")
    new = (one for one in psutil.process_iter(["environ"]) if one.pid not in before)
    assert not [one for one in new if (one.info["environ"] or {}).get("MARK") == str(tmp_path)]
