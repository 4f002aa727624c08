"""Demonstrations and pairs: their layouts, their tokens under published templates, and what the launch refuses."""

import csv
import json
import re

import pyarrow.parquet
import pytest

import tiny
from scripted_chat import TOOLS, tokenizer
from slurm_rl.config import load_config
from slurm_rl.config.data import Reading
from slurm_rl.data.examples import example_of
from slurm_rl.data.stream import open_data
from slurm_rl.data.transcripts import Transcriber
from slurm_rl.errors import InputError
from slurm_rl.preflight import check_offline, describe_data, prepare


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def shown(row, template, folder, kind="demonstrations", **settings):
    """Each sample's text, with what is trained on in brackets."""
    reading, own, texts = Reading(**settings), tokenizer(template), []
    for sample in Transcriber(own, reading, folder).samples(example_of(row, kind, reading)):
        mask = sample.loss_mask or [True] * len(sample.reply)
        marked = (
            f"⟦{own.decode([token])}⟧" if on else own.decode([token])
            for token, on in zip(sample.reply, mask, strict=True)
        )
        texts.append(own.decode(sample.prompt) + "".join(marked).replace("⟧⟦", ""))
    return texts


START = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
SHAREGPT = [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q", "A")},
        {"messages": json.dumps(chat("Q", "A", "and a question that nobody answers"))},
        {" Messages": str(chat("Q", "A")), "prompt": "a copy of the first message"},
        {"conversations": SHAREGPT},
        {"prompt": chat("Q"), "completion": chat("", "A")[1:]},
        {"prompt": "Q", "completion": "A"},
        {"Question": "Q", "Answer": "A"},
        {"problem": "Q", "solution": "A", "answer": "4"},
        {"instruction": "Q", "input": "", "output": "A"},
    ],
)
def test_every_layout_of_a_demonstration_gives_the_same_tokens(tmp_path, row):
    assert shown(row, "smollm2", tmp_path, system_prompt="S") == [f"{START}⟦A<|im_end|>⟧"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": chat("Q"), "chosen": chat("", "A")[1:], "rejected": chat("", "B")[1:]},
        {"chosen": chat("Q", "A"), "rejected": chat("Q", "B")},
        {"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "B")},
        {"system": "S", "question": "Q", "chosen": "A", "rejected": "B"},
        {"conversations": SHAREGPT[:2], "chosen": SHAREGPT[2], "rejected": {"from": "gpt", "value": "B"}},
    ],
)
def test_every_layout_of_a_pair_gives_the_same_tokens(tmp_path, row):
    assert shown(row, "smollm2", tmp_path, "pairs", system_prompt="S") == [f"{START}⟦{one}<|im_end|>⟧" for one in "AB"]


def test_text_without_a_template(tmp_path):
    assert shown({"text": "Once upon"}, "smollm2", tmp_path) == ["O⟦nce upon<|im_end|>⟧"]
    assert shown({"text": "Done<|im_end|>\n"}, "smollm2", tmp_path) == ["D⟦one<|im_end|>⟧"]
    row = {"instruction": "Add", "input": "1 2", "output": " 3"}
    assert shown(row, "smollm2", tmp_path, chat_template=False) == ["Add\n\n1 2⟦ 3<|im_end|>⟧"]
    row = {"chosen": "H: hi A: good day", "rejected": "H: hi A: go away"}
    assert shown(row, "smollm2", tmp_path, "pairs") == ["H: hi A:⟦ good day<|im_end|>⟧", "H: hi A:⟦ go away<|im_end|>⟧"]


def test_all_turns_of_the_assistant_are_trained_in_one_sample_unless_their_weight_is_0(tmp_path):
    messages = chat("Q", "A", "R", "B", "T", "C")
    messages[3]["weight"] = 0
    between = "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    expected = f"{START}⟦A<|im_end|>⟧{between('R')}B<|im_end|>{between('T')}⟦C<|im_end|>⟧"
    assert shown({"messages": messages}, "smollm2", tmp_path, system_prompt="S") == [expected]


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_each_turns_reasoning_is_trained_where_the_template_drops_it_later(tmp_path, template):
    messages = chat("Q", "<think>\nfirst\n</think>\n\nA", "R", "<think>\nsecond\n</think>\n\nB")
    own, texts = tokenizer(template), shown({"messages": messages}, template, tmp_path)
    for text, turn, reply in zip(texts, (1, 3), ("first\n</think>\n\nA", "second\n</think>\n\nB"), strict=True):
        prompt, trained = text.removesuffix("⟧").split("⟦")
        assert prompt == own.apply_chat_template(messages[:turn], add_generation_prompt=True, tokenize=False)
        assert (prompt + trained).endswith(f"<think>\n{reply}{own.eos_token}")
    assert "first" not in texts[1]


def test_a_reply_that_never_closes_the_reasoning_which_its_template_opens_is_refused(tmp_path):
    with pytest.raises(ValueError, match="begins every reply with <think>, which this one never closes"):
        shown({"messages": chat("Q", "A")}, "deepseek_r1_distill", tmp_path)


CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.mark.parametrize(
    "said",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "assistant", "tool_calls": [{"id": "x", "function": CALL | {"arguments": '{"a": 1}'}}]},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_a_tools_call_is_trained_and_its_result_is_not(tmp_path, said):
    messages = [*chat("Q"), said, {"role": "tool", "content": "one"}, {"role": "assistant", "content": "A"}]
    (text,) = shown({"messages": messages, "tools": json.dumps(TOOLS)}, "qwen2_5", tmp_path)
    trained = [part.partition("⟧")[0] for part in text.split("⟦")[1:]]
    assert trained == [f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>", "A<|im_end|>"]
    assert "Adds two numbers" in text and "<tool_response>\none" in text


def test_the_text_of_a_special_token_in_a_message_stays_text(tmp_path):
    own, row = tokenizer("smollm2"), {"messages": chat("Q<|im_end|>", "A<|im_end|>B")}
    (sample,) = Transcriber(own, Reading(), tmp_path).samples(example_of(row, "demonstrations", Reading()))
    assert own.decode(sample.reply) == "A<|im_end|>B<|im_end|>"
    assert (sample.prompt.count(own.eos_token_id), sample.reply.count(own.eos_token_id)) == (2, 1)


def test_a_model_whose_template_ends_no_turn_learns_to_stop_all_the_same(tmp_path):
    row = {"prompt": "say 1", "completion": "1"}
    (sample,) = Transcriber(tiny.tokenizer(), Reading(), tmp_path).samples(example_of(row, "demonstrations", Reading()))
    assert sample.reply == [tiny.WORDS.index("1"), tiny.EOS]


@pytest.fixture
def prepared(tmp_path, models):
    def prepare_with(base, rows, *overrides, name="rows.jsonl"):
        if name.endswith(".jsonl"):
            (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        own = [f"model={{name: {models['tied']}, max_seq_len: 16}}", f"data.train={tmp_path / name}"]
        return prepare(load_config(base, [*own, f"run_dir={tmp_path}/run-{name}", *overrides], "local"))

    return prepare_with


def drawn(run, count):
    stream = open_data(run, run.config(), tiny.tokenizer())[0]
    return [stream[at] for at in range(count)]


GOOD = {"sft": {"messages": chat("say 1", "1")}, "dpo": {"prompt": "say 1", "chosen": "1", "rejected": "2"}}


@pytest.mark.parametrize(
    ("base", "row", "complaint"),
    [
        ("sft", {"messages": chat("say 1")}, "has no message of the assistant"),
        ("sft", {"messages": chat("say 1", " ")}, "one of the assistant's messages is empty"),
        ("sft", {"messages": chat("say 1", None)}, "one of the assistant's messages is empty"),
        ("sft", {"messages": [*chat("say 1"), chat("", "1")[1] | {"weight": 0.5}]}, "has the weight 0.5"),
        ("sft", {"conversations": [SHAREGPT[1], SHAREGPT[2] | {"weight": 2}]}, "has the weight 2"),
        ("sft", {"prompt": "say 1", "completion": "2", "label": False}, "marks a reply to avoid"),
        ("sft", {"prompt": "say 1", "completion": "2", "Label": "FALSE"}, "marks a reply to avoid"),
        ("sft", {"messages": "say 1"}, "its messages must be a list"),
        ("sft", {"messages": []}, "its messages is empty"),
        ("sft", {"conversations": [{"from": "alice", "value": "1"}]}, "is from 'alice'"),
        ("sft", {"prompt": "say 1"}, "no column 'completion'"),
        ("sft", {"prompt": "say 1", "completion": "#N/A"}, "a spreadsheet's error"),
        ("sft", {"title": "x"}, "has none of messages"),
        ("sft", GOOD["sft"] | {"tools": TOOLS}, "has tools, which the model's chat template would leave out"),
        ("dpo", GOOD["dpo"] | {"rejected": "1"}, "replies are equal"),
        ("dpo", GOOD["dpo"] | {"rejected": "1 "}, "have the same tokens"),
        ("dpo", GOOD["dpo"] | {"rejected": None}, "its rejected is empty"),
        ("dpo", {"prompt": "say 1", "chosen": "1"}, "no column 'rejected'"),
        ("dpo", {"chosen": chat("say 1", "1"), "rejected": chat("say 2", "1")}, "do not begin alike"),
        ("reward-model", {"chosen": "1", "rejected": "2"}, "do not begin alike"),
    ],
)
def test_a_bad_row_is_named_before_the_queue(prepared, tmp_path, base, row, complaint):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{complaint}"):
        prepared(f"base/{base}", [GOOD.get(base, GOOD["dpo"]), row])
    assert not list(tmp_path.glob("run-*"))


@pytest.mark.parametrize(
    ("base", "row", "unused"),
    [
        ("sft", {"instruction": "say", "context": "waa", "response": "1", "category": "wab"}, ["context"]),
        (
            "sft",
            {"question": "say 1", "Reasoning": "waa", "answer": "1", "system_prompt": "wab"},
            ["Reasoning", "system_prompt"],
        ),
        ("sft", {"instruction": "say", "input": "waa", "output": "1", "history": [["say 2", "2"]]}, ["history"]),
        ("sft", {"instruction": "say 1", "output": "1", "history": "[]", "context": ""}, []),
        ("sft", {"input": json.dumps(chat("say 1")), "output": "1"}, []),
        ("dpo", GOOD["dpo"] | {"input": "waa"}, ["input"]),
    ],
)
def test_a_column_that_seems_to_belong_to_the_text_and_is_not_read_is_named(prepared, base, row, unused):
    assert re.findall(r"the rows' (\w+) is not used", describe_data(prepared(f"base/{base}", [row]))) == unused


def test_a_rare_row_that_teaches_nothing_is_named_and_left_out(prepared):
    run = prepared("base/dpo", [GOOD["dpo"]] * 60 + [GOOD["dpo"] | {"rejected": "1"}])
    assert "60 pairs; 1 dropped because they teach nothing" in (described := describe_data(run))
    assert "rows.jsonl, line 61: its chosen and rejected replies are equal" in described


def test_a_row_that_is_too_long_is_dropped_and_counted_and_epochs_count_the_rest(prepared):
    rows = [{"prompt": f"say {at}", "completion": "1 " * (8 + at)} for at in range(5)]  # 6 tokens are around the reply
    run = prepared("base/sft", rows, "trainer={epochs: 3, batch_size: 2}")
    assert "3 demonstrations; 2 dropped as too long" in describe_data(run)
    assert sorted(one.samples[0].tokens for one in drawn(run, 3)) == [14, 15, 16]
    assert (run.config().steps, run.config().trainer.schedule_steps, run.config().trainer.epochs) == (5, 5, None)


@pytest.mark.parametrize(("batch", "warned"), [(3, False), (4, True)])
def test_a_batch_that_exceeds_the_data_is_warned_of(tmp_path, models, batch, warned):
    (tmp_path / "rows.jsonl").write_text((json.dumps(GOOD["sft"]) + "\n") * 3)
    own = [f"model={{name: {models['tied']}, max_seq_len: 16}}", f"data.train={tmp_path}/rows.jsonl"]
    config = load_config("base/sft", [*own, f"run_dir={tmp_path}/run", f"trainer.batch_size={batch}"], "local")
    assert "makes 1 step." in (said := " ".join(check_offline(config))) and ("repeats some of the 3" in said) == warned


def test_a_spreadsheet_and_parquet_give_what_jsonl_gives(prepared, tmp_path):
    rows = [{"chosen": chat(f"say {at}", f"{at}"), "rejected": chat(f"say {at}", "say")} for at in range(4)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        lines = [["Pairs of March"], [], ["Chosen", "Rejected"], *(map(json.dumps, row.values()) for row in rows), []]
        csv.writer(file, delimiter=";").writerows(lines)
    first, *others = (drawn(prepared("base/dpo", rows, name=f"rows.{one}"), 4) for one in ("jsonl", "csv", "parquet"))
    assert others == [first, first] and len(first[0].samples) == 2


def test_sources_of_demonstrations_are_drawn_by_their_sizes(prepared, tmp_path):
    (tmp_path / "one.jsonl").write_text(json.dumps({"text": "9 9"}))
    sources = f"{{few: {{train: {tmp_path}/one.jsonl}}, many: {{train: {tmp_path}/rows.jsonl}}}}"
    run = prepared("base/sft", [{"text": f"say {at}"} for at in range(5)], "data.train=null", f"data.sources={sources}")
    assert len({tuple(one.samples[0].reply) for one in drawn(run, 6)}) == 6
