"""From files to tasks: formats, layouts, and what is refused."""

import bz2
import errno
import fcntl
import gzip
import json
import lzma
import os
import shutil
from datetime import date, datetime
from decimal import Decimal

import datasets
import pyarrow.parquet
import pytest

from hub import COMMIT, run_client, serving_hub
from jobs import ROOT
from prompt_files import numbered, save, user
from slurm_rl.config.data import Source
from slurm_rl.data.fetch import fetch_data
from slurm_rl.data.layouts import Layout
from slurm_rl.data.scan import scan
from slurm_rl.data.tasks import Task
from slurm_rl.errors import InputError, RunError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")  # about Arrow's idle threads

CLEAN = '{"prompt": "Größe?", "answer": "4"}\n{"prompt": "Two?", "answer": "-2.5"}\n'
TASKS = [Task("Größe?", "4"), Task("Two?", "-2.5")]
SHEET = "prompt,answer\nGröße?,4\nTwo?,-2.5\n"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def tasks_in(name, split="train", subset=None, needs_answer=True, **settings):
    source, shards = Source(train="-", **settings), fetch_data("data.train", str(name), subset, split).shards
    rows, files = scan(shards, source, None, 99, needs_answer=needs_answer).rows, [shard.open() for shard in shards]
    layout = Layout("", source, needs_answer=needs_answer)
    return [layout.task(files[shard].row(start, end)) for shard, start, end, _ in rows.tolist()]


def read(tmp_path, content, name="rows.jsonl", **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tasks_in(tmp_path / name, **settings)


def answers(*arguments, **settings):
    return [int(task.answer) for task in tasks_in(*arguments, **settings)]


LAYOUTS = {
    "gsm8k": ({"question": "Q", "answer": "3*400=<<3*400=1200>>1200\n#### 1,200"}, Task("Q", "1,200")),
    "openmath": (
        {"problem": "Q", "generated_solution": r"$\boxed{9}$", "expected_answer": r"\frac{1}{4}"},
        Task("Q", r"\frac{1}{4}"),
    ),
    "verl": (
        {
            "data_source": "math_dapo",
            "prompt": user("Q, boxed"),
            "question": "Q",
            "reward_model": {"style": "rule", "ground_truth": "-7"},
            "extra_info": {"index": "a1"},
            "__index_level_0__": 3,
        },
        Task(user("Q, boxed"), "-7"),
    ),
    "verl-list": ({"prompt": user("Q"), "reward_model": {"ground_truth": ["-7"]}}, Task(user("Q"), "-7")),
    "verl-list-as-text": (
        {"prompt": user("Q"), "reward_model": {"ground_truth": json.dumps([r"\frac12"])}},
        Task(user("Q"), r"\frac12"),
    ),
    "gym": (
        {
            "responses_create_params": {"input": user("Q, boxed"), "temperature": 1.0},
            "question": "Q",
            "expected_answer": r"\(\frac{1}{6}\)",
        },
        Task(user("Q, boxed"), r"\frac{1}{6}"),
    ),
    "gym-text": ({"responses_create_params": {"input": "Q"}, "answer": "1"}, Task("Q", "1")),
    "gym-parts": (
        {
            "responses_create_params": {
                "instructions": "S",
                "input": user([{"type": "input_text", "text": "Q"}, {"type": "input_text", "text": "?"}]),
                "tools": [{"type": "function", "name": "add"}],
            },
            "ground_truth": "1",
        },
        Task(
            [{"role": "system", "content": "S"}, *user("Q?")],
            "1",
            tools=[{"type": "function", "function": {"name": "add"}}],
        ),
    ),
    "trl": ({"prompt": user("Q"), "solution": r"$\frac{3}{4}$"}, Task(user("Q"), r"\frac{3}{4}")),
    "trl-text": (
        {"prompt": "Q", "solution": r"Not $\boxed{1}$ but $\boxed{\{\frac{1}{2}\}}$."},
        Task("Q", r"\{\frac{1}{2}\}", plain=True),
    ),
    "slime": (
        {"prompt": [{"role": "user", "content": "Q", "step_loss_mask": 1}], "label": 35, "metadata": {"a": "b"}},
        Task([{"role": "user", "content": "Q", "step_loss_mask": 1}], "35"),
    ),
    "math-500": (
        {"problem": "{Q}", "solution": r"$\boxed{9}$", "answer": r"\left( 1, 2 \right)", "level": 1},
        Task("{Q}", r"\left( 1, 2 \right)"),
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_recognised_and_keeps_its_columns(tmp_path, layout, suffix):
    row, task = LAYOUTS[layout]
    tasks = tasks_in(save(tmp_path / f"rows.{suffix}", [row, row]))
    assert tasks == [task, task] and tasks[1].columns == row


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.rstrip(),
        CLEAN.replace("prompt", "Question").replace("answer", "ANSWER "),
        CLEAN.replace('"4"', "4").replace('"-2.5"', "-2.5"),
        CLEAN.replace('"4"', '"2*2=<<2*2=4>>4\\n#### 4"'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_tasks(tmp_path, content):
    assert read(tmp_path, content) == TASKS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", SHEET),
        ("rows.CSV", "\ufeff" + SHEET.replace("\n", "\r\n").replace("prompt", "Prompt ")),
        ("rows.csv", "\n" + SHEET.replace(",", ";").replace("\n", "\n;\n\n")),
        ("rows.tsv", SHEET.replace(",", "\t").rstrip()),
        ("rows.json", CLEAN),
        ("rows.json", "\ufeff [\r\n" + CLEAN.replace("\n", " ,\r\n", 1) + "]\r\n"),
        ("rows.csv", SHEET.replace("\n", "\r")),
        ("rows.csv", "My prompts\n\n" + SHEET),
        ("rows.csv", "Question,\nExported,today\n" + SHEET),
        ("rows.csv", "sep=;\n" + SHEET.replace(",", ";")),
        ("rows.csv", SHEET.replace(",", ", ").replace("4", '"4"')),
        ("rows.csv", SHEET.replace("\n", ",\n")),
        ("rows.txt", SHEET.replace(",", "\t")),
        ("rows.jsonl", CLEAN.replace("\n", "\r")),
        ("rows.jsonl", json.dumps(list(map(json.loads, CLEAN.splitlines())))),
        ("rows.json", "\n".join(json.dumps(json.loads(line), indent=2) for line in CLEAN.splitlines())),
    ],
)
def test_other_text_formats_give_the_same_tasks(tmp_path, name, content):
    assert read(tmp_path, content, name) == TASKS
    assert read(tmp_path, gzip.compress(content.encode()), f"{name}.gz") == TASKS


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", ["train.csv", "train.jsonl", "train.json"])
def test_text_is_the_same_by_every_route(tmp_path, name):
    golds = ["007", "1.10", "98765432109876543210", "2024-01-01", "NA", "true"]
    rows = [{"prompt": f"0{number}", "answer": gold} for number, gold in enumerate(golds)]
    path, tasks = save(tmp_path / "set (1) [a]" / name, rows), [Task(**row) for row in rows]
    assert tasks_in(path) == tasks_in(path.parent) == tasks and tasks_in(path.parent, "train[:3]") == tasks[:3]
    for kind in "zip", "gztar":
        archive = shutil.make_archive(tmp_path / "all", kind, path.parent)
        assert tasks_in(archive) == tasks and tasks_in(archive, "train[-1:]") == tasks[-1:]
    for suffix, pack in PACKERS.items():
        (folder := tmp_path / suffix).mkdir()
        assert read(folder, pack(path.read_bytes()), f"{name}.{suffix}") == tasks_in(folder) == tasks
        assert [task.columns for task in tasks_in(folder, "train[1:]")] == rows[1:]


def test_parquet_with_dates_decimals_and_categories_reads_as_text(tmp_path):
    prompts = pyarrow.array(["a", "b"]).dictionary_encode()
    for column, golds in ([date(2024, 1, 2)] * 2, "2024-01-02"), ([Decimal("1.10")] * 2, "1.10"):
        pyarrow.parquet.write_table(pyarrow.table({"prompt": prompts, "answer": column}), tmp_path / "rows.parquet")
        assert tasks_in(tmp_path / "rows.parquet") == [Task("a", golds), Task("b", golds)]


def test_a_timestamp_at_midnight_is_its_date(tmp_path):
    moments = pyarrow.array([datetime(2024, 1, 2), datetime(2024, 1, 2, 9)], pyarrow.timestamp("ns"))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a", "b"], "answer": moments}), tmp_path / "rows.parquet")
    assert [task.reference for task in tasks_in(tmp_path / "rows.parquet")] == ["2024-01-02", "2024-01-02T09:00:00"]


@pytest.mark.parametrize("below", [[], ["additional_chat_templates/tools.jinja", "lora/adapter_config.json"]])
def test_a_model_is_fetched_without_complaints_and_then_needs_no_network(tmp_path, below):
    wanted = ["config.json", "model.safetensors", *below]
    code = f"from slurm_rl.data.fetch import fetch_model; fetch_model('owner/model', revision='{COMMIT}')"
    with serving_hub({name: name.encode() for name in [*wanted, "original/model.safetensors"]}) as (url, asked):
        for offline in "01":
            done = run_client(code, url, tmp_path, offline)
            assert done.returncode == 0, done.stderr
            assert "No files matched" not in done.stderr and "Fetching 0 files" not in done.stderr
    assert sorted(asked) == sorted(wanted)


def test_a_large_row_group_is_converted_in_batches_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr("slurm_rl.data.formats.BATCH_BYTES", 50_000)
    rows = [{"prompt": f"{number} {'x' * 10_000}", "answer": str(number)} for number in range(100)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    assert answers(path) == list(range(100))
    (converted,) = (tmp_path / "cache" / "slurm_rl").iterdir()
    assert max(batch.nbytes for batch in pyarrow.ipc.open_stream(converted)) < 70_000


def test_a_row_that_only_mentions_a_question_is_no_header(tmp_path):
    assert read(tmp_path, 'prompt\na\n"b,question"\n', "one.csv", needs_answer=False)[1].prompt == "b,question"
    (path := tmp_path / "rows.csv").write_text("name,kind\na,question\nb,task\n")
    rows = fetch_data("data.train", str(path), None, "train").shards[0].open().scan(bool, 0)
    assert [row["name"] for *_, row in rows] == ["a", "b"]


def test_a_chat_in_a_csv_file_is_a_chat(tmp_path):
    rows = [{"prompt": write(user('It\'s "4"')), "answer": "4"} for write in (str, json.dumps)]
    assert tasks_in(save(tmp_path / "rows.csv", rows)) == [Task(user('It\'s "4"'), "4")] * 2


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_tools_and_earlier_calls_are_as_they_were_written(tmp_path, suffix):
    def row(name):
        tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {name: {"type": "string"}}}}}
        call = {"type": "function", "function": {"name": "f", "arguments": {name: "x"}}}
        chat = [*user("Q"), {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": ""}]
        return {"prompt": chat, "tools": [tool], "answer": "1"}

    rows, written = [row("city"), row("sum")], [row("city"), row("sum")]
    written[0]["prompt"][1]["content"] = None
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(written), tmp_path / "rows.parquet")
    save(tmp_path / "rows.jsonl", written)
    assert tasks_in(tmp_path / f"rows.{suffix}") == [Task(one["prompt"], "1", tools=one["tools"]) for one in rows]


def test_the_calls_in_a_responses_request_become_messages(tmp_path):
    items = [{"type": "function_call", "name": "f", "arguments": '{"a": 1}', "call_id": name} for name in "cd"]
    items = [*user("Q"), {"type": "reasoning"}, *items, {"type": "function_call_output", "call_id": "c", "output": "2"}]
    (task,) = tasks_in(save(tmp_path / "rows.jsonl", [{"responses_create_params": {"input": items}, "answer": 1}]))
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": {"a": 1}}} for name in "cd"]
    assert task.prompt == [
        *user("Q"),
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "2", "tool_call_id": "c"},
    ]


def test_text_stays_text(tmp_path):
    rows = [{"prompt": 'a, "b";\r\n\nc', "answer": gold} for gold in ("007", "NA", "2024-01-01", "1.10", "$1$ or $2$")]
    for path in save(tmp_path / "rows.csv", rows), save(tmp_path / "rows.jsonl", rows):
        assert tasks_in(path) == [Task(**row) for row in rows]


def test_a_column_may_change_its_type_from_row_to_row(tmp_path):
    rows = [{"prompt": "a", "label": 3, "extra": {"index": 1}}, {"prompt": user("b"), "label": "x", "extra": [0.5]}]
    path = save(tmp_path / "rows.jsonl", rows)
    for tasks in tasks_in(path), read(tmp_path, gzip.compress(path.read_bytes()), "rows.jsonl.gz"):
        assert [task.columns for task in tasks] == rows


@pytest.mark.parametrize(
    ("number", "text"), [("1e-7", "0.0000001"), ("1e20", "100000000000000000000"), ("0", "0"), ('"2.5E-3"', "0.0025")]
)
def test_a_numeric_answer_is_written_out(tmp_path, number, text):
    assert read(tmp_path, f'{{"prompt": "?", "answer": {number}}}')[0].answer == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        (CLEAN + '{"prompt": "cut', "line 3: not JSON"),
        ("My prompts\n" + CLEAN, "line 1: not JSON"),
        (CLEAN + '[{"prompt": "a", "answer": "1"}]', "line 3: .*without an array around them"),
        (CLEAN.encode("utf-16"), "line 1: not UTF-8"),
        (CLEAN + '{"text": "a", "answer": "1"}', r"line 3: has no column .* \(its columns: text, answer\)"),
        ('{"prompt": "a", "question": "b", "answer": "1"}', "both 'prompt' and 'question'.*data.prompt_key"),
        ('{"prompt": " ", "answer": "1"}', "the prompt is empty"),
        ('{"prompt": "\\ud83d", "answer": "1"}', "line 1: .*surrogate"),
        ('{"prompt": [{"role": "user"}], "answer": "1"}', "a list of messages"),
        *[
            (f'{{"prompt": "a", "answer": {gold}}}', "line 1: the answer is")
            for gold in ('""', "null", "NaN", "[1, 2]", json.dumps("['1', '2']"))
        ],
        (r'{"prompt": "a", "answer": "\frac{1}{2}"}', "line 1: .*double the backslash"),
        ('{"prompt": [{"role": "assistant", "content": "4"}], "answer": "4"}', "ends with the assistant's message"),
        (CLEAN + '{"prompt": "a", "answer": " "}', r"line 3: the answer is ' '.* \(its columns: prompt, answer\)"),
        *[
            (json.dumps({"prompt": [{"role": role, "content": "4"}], "answer": 4}), f"has the role '{role}'")
            for role in ("human", "Assistant")
        ],
        ('{"responses_create_params": {"input": "a", "tools": true}, "answer": 1}', "tools must be a list"),
        ('{"prompt": "a", "reward_model": {}}', "line 1: has no reward_model.ground_truth"),
        (json.dumps({"prompt": "a", "solution": "Think. " * 50}), "worked text without a"),
        (json.dumps({"prompt": str(user("a"))[:-1], "answer": 1}), "a chat that was saved as text"),
        (
            json.dumps({"prompt": user([{"type": "input_image"}]), "answer": 1}),
            "an image needs a model that takes images",
        ),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
        *[
            pytest.param(
                json.dumps({"prompt": "a", "answer": gold}), "line 1: the answer is nested too", id="deep-text"
            )
            for gold in ('["a", ' + "[" * 50_000, "['a', " + "[" * 50_000 + "]" * 50_001, r"\boxed{" * 50_000)
        ],
        pytest.param("x" * (65 * 2**20), "at most 64 MiB", id="large"),
    ],
)
def test_a_bad_row_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"rows.jsonl.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", SHEET.replace("prompt", "a").replace("answer", "b"), r"line 1: .*\(its columns: a, b\)"),
        ("rows.csv", SHEET + "Total,1.5\n", "line 4: is a row of totals"),
        ("rows.xlsx", "PK", "save it as CSV"),
        ("rows.zip", "PK", "cannot be read"),
        pytest.param("rows.jsonl.gz", gzip.compress(CLEAN.encode())[:-9], "cannot be read", id="cut"),
        pytest.param("rows.jsonl.gz", gzip.compress(f"{CLEAN}{{".encode()), "line 3: not JSON", id="gzip"),
        ("rows.csv", SHEET + "1, or 2?,1\n", "line 4: has 3 cells.*double quotes"),
        ("rows.csv", SHEET + '"cut,1\n', "line 4: not CSV"),
        ("rows.csv", "prompt;answer\nHalf of 5?;2,5\n", "line 2: '2,5' may have a decimal comma"),
        ("rows.csv", "prompt,answer,answer\na,1,2\n", "two columns named 'answer'"),
        ("rows.csv", SHEET.encode("cp1252"), "line 2: not UTF-8"),
        ("rows.csv", "prompt,answer\n", "has no rows"),
        ("rows.json", "[]", "has no rows"),
        ("rows.json", f"[{CLEAN}]", "row 2: not JSON .*line 1"),
        ("rows.json", "[" + CLEAN.partition("\n")[0], "row 2: not JSON"),
        ("rows.json", "[1]", "row 1: not a JSON object"),
        pytest.param("rows.json", "[" * 200_000, "nested too deeply", id="deep"),
        ("rows.arrow", "version 1 of a pointer", "cannot be read"),
        ("rows.parquet", "version 1 of a pointer", "cannot be read"),
    ],
)
def test_a_bad_file_of_another_format_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, content, name)


def test_shards_are_read_in_order_and_a_mistake_is_placed_in_its_own(tmp_path):
    save(tmp_path / "set" / "b.parquet", numbered(3))
    save(tmp_path / "set" / "a.parquet", numbered(1, 2))
    assert answers(tmp_path / "set" / "*.parquet") == answers(tmp_path / "set") == [1, 2, 3]
    save(tmp_path / "set" / "c.parquet", numbered(4, 5, ""))
    with pytest.raises(InputError, match=r"c\.parquet, row 3: the answer is ''"):
        tasks_in(tmp_path / "set")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_file_that_several_processes_scan_loses_no_row_and_places_its_first_mistake(tmp_path, monkeypatch, suffix):
    for module in "shards", "scan":  # five and a half lines, so that some pieces start with a line and some within
        monkeypatch.setattr(f"slurm_rl.data.{module}.PIECE_BYTES", 38 * 11 // 2)
    rows = [{"prompt": f"say {number}?", "answer": str(number)} for number in range(10, 99)]
    assert answers(save(tmp_path / f"good.{suffix}", rows)) == list(range(10, 99))
    rows[60]["answer"] = rows[80]["answer"] = ""
    with pytest.raises(InputError, match=r"(line|row) 61: the answer is"):
        tasks_in(save(tmp_path / f"bad.{suffix}", rows))


def test_a_data_set_has_subsets_splits_and_slices(tmp_path):
    folder = tmp_path / "set"
    for name, rows in {"a": numbered(1), "b": numbered(2, 3, 4), "c": numbered(5)}.items():
        save(folder / f"{name}.parquet", rows)
    (folder / "README.md").write_text(
        "---\nconfigs:\n- {config_name: easy, data_files: a.parquet}\n- config_name: hard\n"
        "  data_files: [{split: train, path: b.parquet}, {split: test, path: c.parquet}]\n---\n"
    )
    asked = [("train", "easy"), ("train", "hard"), ("test", "hard"), ("train[1:]", "hard")]
    assert [answers(folder, *one) for one in asked] == [[1], [2, 3, 4], [5], [3, 4]]
    with pytest.raises(InputError, match=r"no data set with a split 'dev'.*'train', 'test'"):
        tasks_in(folder, "dev", "hard")
    datasets.load_dataset(str(folder), "hard").save_to_disk(tmp_path / "saved")
    assert answers(tmp_path / "saved", "test") == [5]


@pytest.mark.parametrize("split", ["train[:3]", "train[2:-1]", "train[-2:]", "train[25%:75%]", "train[:1]+train[6:]"])
def test_a_slice_over_several_files_has_the_rows_that_datasets_gives(tmp_path, split):
    for suffix in "parquet", "jsonl", "csv":
        for name, numbers in {"a": (1, 2), "b": (3,), "c": (4, 5, 6, 7)}.items():
            save(tmp_path / suffix / f"{name}.{suffix}", numbered(*numbers))
        theirs = datasets.load_dataset(str(tmp_path / "parquet"), split=split)["answer"]
        assert answers(tmp_path / suffix, split) == list(map(int, theirs))


@pytest.mark.parametrize(
    ("names", "split", "read", "unread"),
    [
        ("geometry.jsonl numbers.csv train_algebra.jsonl", "train", [0, 1, 2], []),
        ("a.jsonl b/c.JSONL metadata.json README.md .hidden.jsonl", "train", [0, 1], []),
        ("a.jsonl b.parquet", "test", [0, 1], []),
        ("a.jsonl test.jsonl", "train", [0], []),
        ("heldout.jsonl problems.jsonl testset.jsonl", "train", [1], []),
        ("heldout.jsonl problems.jsonl testset.jsonl", "test", [0, 2], []),
        ("a.csv held_out.csv Hold-Out2.csv mathTest.csv valset.csv evals/a.csv testdata.csv", "train", [0], []),
        ("contest.jsonl latest.jsonl intervals.jsonl device.jsonl all_without_test.csv", "train", [4, 0, 3, 2, 1], []),
        ("aime.jsonl trainset.jsonl", "train", [1], ["aime.jsonl"]),
        ("aime.jsonl train.jsonl", "train", [1], ["aime.jsonl"]),
        ("aime.jsonl gsm8k_test.jsonl gsm8k_train.jsonl", "train", [2], ["aime.jsonl"]),
        ("train.csv train.parquet notes.txt", "train", [1], ["notes.txt", "train.csv"]),
        ("dev/a.jsonl train/a.jsonl", "validation", [0], []),
        ("data/train-00000-of-00001.parquet data/train_1M-00000-of-00001.parquet", "train_1M", [1], []),
    ],
)
def test_every_file_of_a_folder_is_read_or_belongs_to_another_split_or_is_named(tmp_path, names, split, read, unread):
    for number, name in enumerate(names.split()):
        save(tmp_path / "set" / name, numbered(number))
    assert answers(tmp_path / "set", split) == read
    assert fetch_data("data.train", str(tmp_path / "set"), None, split).unread == unread


def test_only_a_splits_own_files_are_fetched_from_the_hub_and_then_need_no_network(tmp_path):
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n"
    card += "  - {split: train, path: data/train-*}\n  - {split: small, path: data/small-*}\n---\n"
    files = {"README.md": card.encode(), "data/train-0.jsonl": b"{}", "data/small-0.csv": b"prompt,answer\nq,007\n"}
    files["data/small-1.parquet"] = save(tmp_path / "rows.parquet", numbered(8)).read_bytes()
    code = "import test_data; print([one.answer for one in test_data.tasks_in('owner/set', 'small')])"
    with serving_hub(files) as (url, asked):
        for offline in "01":
            done = run_client(code, url, tmp_path, offline)
            assert done.stdout == "['007', '8']\n", done.stderr
    assert sorted(asked) == ["README.md", "data/small-0.csv", "data/small-1.parquet"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_data_load_where_flock_fails(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks here")

    path = save(tmp_path / "set" / "train.parquet", numbered(1, 2))
    monkeypatch.setattr(fcntl, "flock", flock)
    assert answers(path) == answers(path.parent) == answers(path.parent, "train[:2]") == [1, 2]


def test_a_file_may_be_replaced_during_a_run_but_not_edited(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(CLEAN)
    file = fetch_data("data.train", str(path), None, "train").shards[0].open()
    _, (start, end, row) = file.scan(bool, 0)
    path.rename(tmp_path / "old.jsonl")
    path.write_text("something else")
    assert file.row(start, end) == row
    (tmp_path / "old.jsonl").write_text("\n" + CLEAN)
    with pytest.raises(RunError, match="was edited during the run"):
        file.row(start, end)


def test_a_file_may_be_touched_or_written_again_during_a_run(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(CLEAN)
    file = fetch_data("data.train", str(path), None, "train").shards[0].open()
    _, (start, end, row) = file.scan(bool, 0)
    path.write_text(CLEAN)
    os.utime(path, (0, 0))
    assert file.row(start, end) == row
    path.write_text(CLEAN.replace("4", "5"))
    with pytest.raises(RunError, match="was edited during the run"):
        file.row(start, end)


def test_named_columns_win(tmp_path):
    row = '{"prompt": "no", "answer": "0", "q": "yes", "a": "1"}'
    assert read(tmp_path, row, prompt_key="q", answer_key="A") == [Task("yes", "1")]
    rows = [{"prompt": "no", "answer": "0", "Info": {"q": "yes", "a": 1}}] * 2
    path = save(tmp_path / "rows.parquet", rows)
    assert tasks_in(path, prompt_key="info.q", answer_key="Info.a") == [Task("yes", "1")] * 2


def test_a_named_gold_reaches_a_users_own_reward_or_is_refused(tmp_path):
    row = json.dumps({"prompt": "?", "reward_model": {"ground_truth": "old"}, "extra_info": {"gold": "new"}})
    (task,) = read(tmp_path, row, needs_answer=False, answer_key="extra_info.gold")
    assert task.answer == task.columns["reward_model"]["ground_truth"] == "new"
    with pytest.raises(InputError, match=r"line 1: has no extra_info\.glod"):
        read(tmp_path, row, needs_answer=False, answer_key="extra_info.glod")


def test_the_real_gsm8k_files_read_as_they_are():
    folder = ROOT.parent / "shared" / "data" / "gsm8k"
    if not folder.exists():
        pytest.skip("GSM8K is not here")
    golds = [task.answer for task in tasks_in(folder / "test.jsonl")]
    assert (len(golds), golds[0], sum("," in gold for gold in golds)) == (1319, "18", 14)
    assert len(tasks_in(folder)) == len((folder / "train.jsonl").read_bytes().splitlines())


def test_the_quick_start_validates_on_sums_that_it_never_trains_on():
    def sums(name):
        tasks = tasks_in(ROOT / "configs" / "data" / f"sums-{name}.jsonl")
        pairs = {tuple(sorted(map(int, task.prompt[8:-1].split("+")))): int(task.answer) for task in tasks}
        assert all(sum(pair) == answer for pair, answer in pairs.items())
        return set(pairs)

    assert sums("validation") and not sums("train") & sums("validation")
