import json

import pytest
import tiny
from jobs import ROOT

from slurm_rl.config.schema import Data
from slurm_rl.data.prompts import Prompts, encode
from slurm_rl.data.sampler import draw
from slurm_rl.data.tasks import Task, TaskFile
from slurm_rl.errors import InputError, RunError

CLEAN = '{"prompt": "Größe?", "answer": "4"}\n{"prompt": "Two?", "answer": "-2.5"}\n'


def read(tmp_path, content, **settings):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    file = TaskFile(path, Data(train="-", **settings))
    tasks = list(file.scan())
    assert tasks == [file[index] for index in range(len(tasks))]
    return tasks


def words(task, tokenizer=None, **settings):
    return " ".join(tiny.WORDS[i] for i in encode(task, tokenizer or tiny.tokenizer(), Data(train="-", **settings)))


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
    assert read(tmp_path, content) == [Task("Größe?", "4"), Task("Two?", "-2.5")]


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
        ('[{"prompt": "a", "answer": "1"}]', "without an array around them"),
        (CLEAN.encode("utf-16"), "line 1: not UTF-8"),
        (CLEAN + '{"text": "a", "answer": "1"}', r"line 3: has no column .* \(its columns: text, answer\)"),
        ('{"prompt": "a", "question": "b", "answer": "1"}', "both 'prompt' and 'question'.*data.prompt_key"),
        ('{"prompt": " ", "answer": "1"}', "the prompt must be text"),
        ('{"prompt": "\\ud83d", "answer": "1"}', "line 1: .*surrogate"),
        ('{"prompt": [{"role": "user"}], "answer": "1"}', "a list of messages"),
        *[(f'{{"prompt": "a", "answer": {gold}}}', "line 1: the answer is") for gold in ('""', "null", "NaN", "[1]")],
        (r'{"prompt": "a", "answer": "\frac{1}{2}"}', "line 1: .*double the backslash"),
        ('{"prompt": [{"role": "assistant", "content": "4"}], "answer": "4"}', "ends with the assistant's message"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
        pytest.param("x" * (17 * 2**20), "at most 16 MiB", id="large"),
    ],
)
def test_a_bad_row_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"rows.jsonl.*{message}"):
        read(tmp_path, content)


def test_a_file_may_be_replaced_during_a_run_but_not_edited(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(CLEAN)
    file = TaskFile(path, Data(train="-"))
    tasks = list(file.scan())
    path.rename(tmp_path / "old.jsonl")
    path.write_text("something else")
    assert file[1] == tasks[1]
    (tmp_path / "old.jsonl").write_text("\n" + CLEAN)
    with pytest.raises(RunError, match="was edited during the run"):
        file[1]


def test_named_columns_win(tmp_path):
    row = '{"prompt": "no", "answer": "0", "q": "yes", "a": "1"}'
    assert read(tmp_path, row, prompt_key="q", answer_key="A") == [Task("yes", "1")]


def test_the_real_gsm8k_file_reads_as_it_is():
    path = ROOT.parent / "shared" / "data" / "gsm8k" / "test.jsonl"
    if not path.exists():
        pytest.skip("GSM8K is not here")
    answers = [task.answer for task in TaskFile(path, Data(train="-")).scan()]
    assert (len(answers), answers[0], sum("," in answer for answer in answers)) == (1319, "18", 14)


def test_the_quick_start_validates_on_sums_that_it_never_trains_on():
    def sums(name):
        tasks = TaskFile(ROOT / "configs" / "data" / f"sums-{name}.jsonl", Data(train="-")).scan()
        pairs = {tuple(sorted(map(int, task.prompt[8:-1].split("+")))): int(task.answer) for task in tasks}
        assert all(sum(pair) == answer for pair, answer in pairs.items())
        return set(pairs)

    assert sums("validation") and not sums("train") & sums("validation")


def test_N4_every_prompt_starts_with_exactly_one_bos():
    task = Task("say 3", "3")
    assert words(task) == "<s> <user> say 3 <assistant>"
    assert words(Task([{"role": "user", "content": "say 3"}], "3")) == "<s> <user> say 3 <assistant>"
    assert words(task, chat_template=False) == "<s> say 3"
    assert words(task, tiny.tokenizer(template=None)) == "<s> say 3"


def test_templates_leave_other_braces_alone():
    shown = words(Task("{x} 3", "3"), prompt_template="say {prompt} \\boxed{}", system_prompt="1")
    assert shown == "<s> <system> 1 <user> say <unk> 3 <unk> <assistant>"


def test_prompts_that_leave_no_room_after_templating_are_dropped_and_counted(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"prompt": "1 " * count, "answer": count}) + "\n" for count in (5, 1, 4)))
    prompts = Prompts(TaskFile(path, Data(train="-")), tiny.tokenizer(), Data(train="-"), max_seq_len=8)
    assert ([prompts[index][0].answer for index in range(len(prompts))], prompts.dropped) == (["1", "4"], 1)
    with pytest.raises(InputError, match="no prompt leaves room"):
        Prompts(TaskFile(path, Data(train="-")), tiny.tokenizer(), Data(train="-"), max_seq_len=4)


def test_each_epoch_draws_every_prompt_once_wherever_the_run_was_stopped():
    whole = draw(0, 30, 10, seed=1)
    epochs = [whole[:10], whole[10:20], whole[20:]]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and epochs[0] != epochs[1]
    assert all(draw(0, cut, 10, 1) + draw(cut, 30 - cut, 10, 1) == whole for cut in range(30))
    assert draw(0, 30, 10, seed=2) != whole
    assert draw(8, 4, 10, seed=None) == [8, 9, 0, 1]
