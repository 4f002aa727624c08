"""From prompts to batches and validation scores, with real rewards and a generator that says what it is told to."""

import asyncio
import dataclasses
import json
from collections import Counter

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import tiny
from slurm_rl.config import load_config, schema
from slurm_rl.coordinator.batches import RolloutSource
from slurm_rl.coordinator.episodes import Limits, RolloutRunner
from slurm_rl.coordinator.pool import Pool
from slurm_rl.coordinator.summary import FailureWatch
from slurm_rl.coordinator.validation import Validator
from slurm_rl.data.reasoning import ReplyDecoder
from slurm_rl.data.tasks import Task
from slurm_rl.errors import RunError
from slurm_rl.rewards.scoring import Rewards, Score
from slurm_rl.rundir.pass_rates import PassRates
from slurm_rl.runtime.concurrency import together
from slurm_rl.types import Episode, Reply


class Letters:
    """A token is a character."""

    eos_token_id, backend_tokenizer = 0, Tokenizer(models.BPE())

    def decode(self, tokens, **_):
        return "".join(map(chr, tokens))


class Parrot:
    """Replies to the prompt `a|b` with a, then with b, and so on in turn."""

    serving = True

    def __init__(self):
        self.groups, self.running, self.asked = 0, 0, []

    async def generate(self, prompt, sampling, images=(), prefill=None):
        choices = Letters().decode(prompt).split("|")
        text = choices[sum(before is prompt for before, _ in self.asked) % len(choices)]
        self.asked.append((prompt, sampling))
        self.running += 1
        try:
            await asyncio.sleep(60 if text == "slow" else 0)
        finally:
            self.running -= 1
        if text == "lost":
            raise RunError("lost")
        tokens = list(text.encode())[: sampling.max_tokens]
        return Reply(tokens, [0.0] * len(tokens), len(tokens) < len(text), 0, text=Letters().decode(tokens))

    async def generate_each(self, prompt, samplings, replies, *others):
        replies |= enumerate(await together(self.generate(prompt, sampling, *others) for sampling in samplings))


def prompt(text, source="main", **columns):
    return Task(text, "7", source, columns), list(text.encode())


@pytest.fixture
def play(tmp_path):
    """Runs `action(runner)`. A reply is worth the number that it is."""
    (tmp_path / "mine.py").write_text("def score(reply): return float(reply)")
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')

    def play(action, name=f"{tmp_path}/mine.py:score", limits=Limits(10**6, None), rewards=()):  # noqa: B008
        async def run():
            env = Rewards(schema.Env(name=name, rewards=list(rewards)), 2)
            try:
                return await action(RolloutRunner(Pool([play.parrot]), env, Letters(), tmp_path, limits, 0))
            finally:
                await env.close()

        return asyncio.run(run())

    play.parrot = Parrot()
    return play


def validate(play, sources, **settings):
    return play(lambda runner: Validator(runner, sources, schema.Validation(**settings), 1.0).validate())


def batcher(runner, prompts, *overrides):
    size = f"rollout={{prompts_per_step: {len(prompts)}, samples_per_prompt: 3}}"
    return RolloutSource(load_config("quickstart", [size, *overrides]), runner, prompts, 0)


def test_the_verifier_sees_the_reply_without_its_prompt(play):
    group = play(lambda runner: runner.group(*prompt("Hm|Answer: 7"), 2, 1.0, "a"), "answer_line")
    assert [episode.reward for episode in group] == [0, 1]


def test_a_reply_is_capped_at_the_models_limit_and_marked(play):
    group = play(lambda runner: runner.group(*prompt("12345|1"), 2, 1.0, "a"), limits=Limits(10, 8))
    assert [(episode.reward, episode.truncated) for episode in group] == [(123, True), (1, False)]


def test_pass_at_k_is_the_worked_example(play):
    row, _ = validate(play, [[prompt("1|1|0|0|0|0|0|0")]], samples_per_prompt=8, pass_at=[4])
    other, _ = validate(play, [[prompt("1|1|0|0|0|0|0|1")]], samples_per_prompt=8, pass_at=[4])
    assert row.pop("validation_setup") != other["validation_setup"]
    assert row == {"val_reward": 0.25, "val_mean@8": 0.25, "val_pass@4": pytest.approx(0.785714, abs=1e-6)}


def test_validation_is_reported_by_source_and_by_the_data_source_column(play):
    exam = [prompt("1|0", "exam", data_source="aime"), prompt("0", "exam", data_source="amc"), prompt("9", "exam")]
    row, rollouts = validate(play, [exam, [prompt("1|x", "sums")]], samples_per_prompt=2, max_prompts=2, rollouts=2)
    assert {key: value for key, value in row.items() if "mean@" not in key and "setup" not in key} == {
        "val_reward": pytest.approx(1 / 3),
        "val_reward/exam": 0.25,
        "val_reward/exam/aime": 0.5,
        "val_reward/exam/amc": 0,
        "val_reward/sums": 0.5,
        "val_reward_failures": 1,
        "val_reward_failures/score": 1,
    }
    shown = [(one["source"], one["reply"], one["reward"]) for one in rollouts]
    assert shown == [("exam", "1", 1), ("exam", "0", 0), ("sums", "1", 1), ("sums", "x", None)]


@pytest.mark.parametrize(("replies", "mean"), [("1|x|x|x", 0.25), ("-1|-3|x|x", -2.5)])
def test_a_reward_that_fails_never_raises_a_validation_score(play, tmp_path, replies, mean):
    (tmp_path / "mine.py").write_text("def score(reply): return {'score': float(reply), 'acc': float(reply)}")
    row, _ = validate(play, [[prompt(replies)]], samples_per_prompt=4)
    assert row["val_reward"] == row["val_rewards/score/acc"] == mean


def test_a_run_stops_when_most_rewards_keep_failing(play):
    async def count(runner, texts):
        config = load_config("quickstart", ["rollout={prompts_per_step: 1, samples_per_prompt: 3}"])
        made, done = RolloutSource(config, runner, list(map(prompt, texts)), 0), 0
        with pytest.raises(RunError, match=r"(?s)most rewards failed in 3 batches in a row.*ValueError"):
            while await made.next():
                done += 1
        return done

    assert play(lambda runner: count(runner, ["1|x|x", "1|x|x", "1|1|x", "1|x|x", "1|x|x", "1|x|x"])) == 5


def test_a_source_whose_rewards_mostly_fail_is_not_hidden_by_the_others():
    def group(source, *failures):
        return [Episode([], failure=failure, source=source) for failure in failures]

    watch, batch = FailureWatch(), [group("a", None, None, None)] * 8 + [group("b", None, "no", "no")] * 8
    for _ in range(3):
        watch.check(batch)
    with pytest.raises(RunError, match="most rewards failed in the last 32 groups from b: no"):
        watch.check(batch)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("asked", "said", "seen"),
    [
        ("say", "<think> 1 </think> 2 </s>", "<think> 1 </think> 2"),
        ("say <think>", "1 </think> 2 <|im_end|>", "<think> 1 </think> 2"),
        ("say <think>", "<think> 1", "<think> 1"),
        ("say <think> </think>", "<answer> 2 </answer>", "<answer> 2 </answer>"),
    ],
)
def test_a_reward_sees_both_tags_around_the_reasoning(tmp_path, special, asked, said, seen):
    tokenizer, got = tiny.tokenizer(), []
    tokenizer.add_tokens([AddedToken(tag, special=special) for tag in ("<think>", "</think>", "<answer>", "</answer>")])
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    (tmp_path / "config.json").write_text('{"eos_token_id": 1}')

    class Scripted(Parrot):
        async def generate(self, prompt, sampling, images=(), prefill=None):
            tokens = tokenizer.encode(said, add_special_tokens=False)
            return Reply(tokens, [], False, 0, text=ReplyDecoder(tokenizer).for_reward(prompt, tokens, prefill))

        async def score(self, task, replies, *_):
            got.extend(replies)
            return [Score()]

    runner = RolloutRunner(Pool([one := Scripted()]), one, tokenizer, tmp_path, Limits(99, None), 0)
    asyncio.run(runner.group(Task("", ""), tokenizer.encode(asked), 1, 1.0, "a"))
    assert [reply.replace(" ", "") for reply in got] == [seen.replace(" ", "")]


@pytest.mark.parametrize(("said", "seen"), [(["▁6"], "It is 7 6"), (["6"], "It is 76"), (["</s>"], "It is 7")])
def test_the_space_between_a_prefill_and_its_reply_reaches_the_reward(tmp_path, said, seen):
    """SentencePiece decodes `▁6` alone as `6`."""
    vocabulary = {piece: at for at, piece in enumerate(["▁It", "</s>", "▁is", "▁7", "▁6", "6"])}
    (backend := Tokenizer(models.WordLevel(vocabulary, "</s>"))).decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    (tmp_path / "config.json").write_text('{"eos_token_id": 1}')

    class Scripted(Parrot):
        async def generate(self, prompt, sampling, images=(), prefill=None):
            tokens = [vocabulary[piece] for piece in said]
            return Reply(tokens, [], False, 0, text=ReplyDecoder(tokenizer).for_reward(prompt, tokens, prefill))

        async def score(self, task, replies, *_):
            assert replies == [seen]
            return [Score()]

    runner = RolloutRunner(Pool([one := Scripted()]), one, tokenizer, tmp_path, Limits(99, None), 0)
    (episode,) = asyncio.run(runner.group(Task("", "", prefill="It is 7"), [0, 2, 3], 1, 1.0, "a"))
    assert episode.text["reply"] == seen


@pytest.mark.parametrize(
    "terms",
    [
        [{"name": "FILE:form", "weight": 0.2}, {"name": "FILE:right"}],
        [{"name": "FILE:right"}, {"name": "FILE:form"}],
        [{"name": "FILE:form"}, {"name": "answer_line", "weight": 0}],
        [{"name": "FILE:right", "weight": 0.5}, {"name": "FILE:form", "weight": -2}],
    ],
)
def test_a_term_beside_the_one_that_judges_the_answer_neither_passes_nor_fails_a_reply(play, tmp_path, terms):
    (tmp_path / "mine.py").write_text("def form(reply): return 1\ndef right(reply): return float('7' in reply)")
    terms = [term | {"name": term["name"].replace("FILE", f"{tmp_path}/mine.py")} for term in terms]
    prompts = [prompt("Answer: 7"), prompt("Answer: 8"), prompt("Answer: 7|Answer: 8|Answer: 9")]

    async def both(runner):
        row, _ = await Validator(runner, [prompts], schema.Validation(samples_per_prompt=3, pass_at=[3]), 1).validate()
        return row["val_pass@3"], [one.pass_rate for one in (await batcher(runner, prompts).next()).pass_rates]

    assert play(both, None, rewards=terms) == (pytest.approx(2 / 3), [1, 0, pytest.approx(1 / 3)])


def test_a_validation_whose_rewards_all_fail_stops_the_run(play):
    with pytest.raises(RunError, match=r"(?s)every reward failed in a validation.*ValueError"):
        validate(play, [[prompt("x")]])


def test_validation_has_its_own_sampling_and_training_no_filter(play):
    validate(play, [[prompt("1")]], temperature=0.6, top_p=0.9, top_k=20, max_new_tokens=5)
    play(lambda runner: batcher(runner, [prompt("1")]).next())
    validation, training, *_ = (vars(sampling) for _, sampling in play.parrot.asked)
    assert [validation[key] for key in ("temperature", "top_p", "top_k", "max_tokens")] == [0.6, 0.9, 20, 5]
    assert not {"top_p", "top_k"} & training.keys()


@pytest.mark.parametrize("setting", [{"top_p": 0.9}, {"top_k": 5}, {"pass_at": [2]}])
def test_greedy_validation_refuses_what_it_would_ignore(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} has no effect at temperature 0"):
        schema.Validation(temperature=0, samples_per_prompt=2, **setting)


def test_a_batch_reports_each_source_and_shows_the_ends_of_its_groups_in_bounded_size(play):
    prompts = [prompt("2|3|1", "a"), prompt("0" * 50_000 + "5|4|x", "b")]
    sources = ["data.train=null", "data.sources={a: {train: a.jsonl}, b: {train: b.jsonl}}", "logging.rollouts=4"]
    batch = play(lambda runner: batcher(runner, prompts, *sources).next())
    assert [batch.metrics[key] for key in ("raw_reward/a", "raw_reward/b", "reward_failures/score")] == [2, 4.5, 1]
    assert [(one["reply"][-1], one["reward"]) for one in batch.rollouts] == [("3", 3), ("1", 1), ("5", 5), ("x", None)]
    assert len(json.dumps(batch.rollouts[2].pop("turns"))) < 17_000
    assert len(json.dumps(batch.rollouts[2])) < 33_000 and json.dumps(dataclasses.asdict(batch), allow_nan=False)


@pytest.mark.parametrize("kind", ["batch", "validation"])
@pytest.mark.parametrize("first", ["slow", "lost"])
def test_nothing_runs_on_after_a_cancellation_or_an_error(play, kind, first):
    async def interrupt(runner):
        prompts, before = [prompt(first), prompt("slow")], asyncio.all_tasks()
        validator = Validator(runner, [prompts], schema.Validation(), 1.0)
        with pytest.raises(TimeoutError if first == "slow" else RunError):
            async with asyncio.timeout(0.2):
                await (batcher(runner, prompts).next() if kind == "batch" else validator.validate())
        assert play.parrot.asked and (play.parrot.running, play.parrot.groups, asyncio.all_tasks()) == (0, 0, before)

    play(interrupt)


def test_a_source_is_validated_with_its_own_sampling(play):
    own = {"b": schema.Validation(samples_per_prompt=2, temperature=0.3, pass_at=[2], max_prompts=1)}
    sources = [[prompt("1", "a")], [prompt("0|1", "b"), prompt("5", "b")]]
    row, _ = play(lambda runner: Validator(runner, sources, schema.Validation(), 1.0, own).validate())
    assert [sampling.temperature for _, sampling in play.parrot.asked] == [1, 0.3, 0.3]
    assert [row[key] for key in ("val_reward", "val_reward/a", "val_mean@2/b", "val_pass@2/b")] == [0.75, 1, 0.5, 1]


def test_prompts_that_taught_nothing_are_mostly_skipped_and_a_continued_run_skips_the_same(play, tmp_path):
    texts, kept = ["1", "0", "0|1"], PassRates(tmp_path / "rates")
    size = "rollout={prompts_per_step: 3, samples_per_prompt: 2}"
    config = load_config("quickstart", [size, "data.skip_solved=0.9", "data.skip_hopeless=0.5"])

    async def batches(runner, count, drawn=0, earlier=()):
        source = RolloutSource(config, runner, [prompt(text) for text in texts * 400], drawn, None, earlier)
        return [await source.next() for _ in range(count)]

    whole = play(lambda runner: batches(runner, 100))
    assert [(one.pass_rate, one.varied) for one in whole[0].pass_rates] == [(1, False), (0, False), (0.5, True)]
    played, epochs = Counter(one.prompt for batch in whole for one in batch.pass_rates), whole[-1].prompts_drawn / 3
    assert [played[text] / epochs for text in texts] == pytest.approx([0.1, 0.5, 1], abs=0.08)
    assert sum(batch.metrics["skipped_prompts"] for batch in whole) == whole[-1].prompts_drawn - 300
    assert whole[0].metrics["zero_std_fraction"] == pytest.approx(2 / 3)

    for step, batch in enumerate(whole[:9], 1):
        kept.append(step, batch.pass_rates)
    kept.copy(kept, 5)
    again = play(lambda runner: batches(runner, 10, whole[4].prompts_drawn, kept.read()))
    assert [batch.pass_rates for batch in again] == [batch.pass_rates for batch in whole[5:15]]
