"""A JSONL file of prompts with answers. Rows are checked once and then read again on demand."""

import hashlib
import json
import os
import re
import weakref
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from slurm_rl.config.schema import Data
from slurm_rl.config.section import intact
from slurm_rl.errors import InputError, RunError

MAX_ROW_BYTES = 16 * 2**20

PROMPT_COLUMNS = ("prompt", "question", "problem")
ANSWER_COLUMNS = ("expected_answer", "answer")

Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class Task:
    prompt: str | Chat
    answer: str

    @property
    def text(self) -> str:
        """The prompt's words, without any template."""
        return self.prompt if isinstance(self.prompt, str) else "\n".join(one["content"] for one in self.prompt)


class TaskFile:
    def __init__(self, path: str | Path, settings: Data) -> None:
        self.path, self._settings = Path(path), settings
        self._offsets = array("q")
        try:
            self._file = self.path.open("rb")  # held open, so that replacing or deleting the file does no harm
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read: {error.strerror}") from None
        weakref.finalize(self, self._file.close)
        self._stamp = self._read_stamp()

    def digest(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()

    def scan(self) -> Iterator[Task]:
        """Every task in order; raises InputError at the first bad row. Afterwards tasks can be fetched by number."""
        self._offsets, offset = array("q"), self._file.seek(0)
        for number, line in enumerate(iter(lambda: self._file.readline(MAX_ROW_BYTES + 1), b""), 1):
            try:
                task = self._parse(line)
            except ValueError as error:
                raise InputError(f"{self.path}, line {number}: {error}") from None
            if task:
                self._offsets.append(offset)
                yield task
            offset += len(line)
        if not self._offsets:
            raise InputError(f'{self.path}: has no rows; write one a line, like {{"prompt": "2 + 2?", "answer": "4"}}')

    def __getitem__(self, index: int) -> Task:
        if self._read_stamp() != self._stamp:
            raise RunError(f"{self.path} was edited during the run; restore it, and launch again")
        self._file.seek(self._offsets[index])
        task = self._parse(self._file.readline())
        assert task
        return task

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _parse(self, line: bytes) -> Task | None:
        if len(line) > MAX_ROW_BYTES:
            raise ValueError(f"a row may have at most {MAX_ROW_BYTES // 2**20} MiB; write one JSON object a line")
        try:
            text = line.decode("utf-8-sig")
            if not text.strip():
                return None
            row = json.loads(text, parse_float=Decimal)
        except UnicodeDecodeError:
            raise ValueError("not UTF-8 text; save the file as JSONL in UTF-8") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"not JSON ({error.msg}, column {error.colno}); write one JSON object a line") from None
        except RecursionError:
            raise ValueError("nested too deeply to be a prompt row") from None
        if not isinstance(row, dict):
            raise ValueError("not a JSON object; write one object a line, without an array around them")
        prompt = _column(row, self._settings.prompt_key, PROMPT_COLUMNS, "data.prompt_key")
        answer = _column(row, self._settings.answer_key, ANSWER_COLUMNS, "data.answer_key")
        task = Task(self._prompt(prompt), _answer(answer))
        task.text.encode()  # JSON can hold half a surrogate pair, which no tokenizer takes
        return task

    def _prompt(self, value: Any) -> str | Chat:
        if isinstance(value, str) and value.strip():
            return value
        if not (isinstance(value, list) and value and all(map(_is_message, value))):
            raise ValueError('the prompt must be text, or a list of messages like {"role": "user", "content": "..."}')
        if value[-1]["role"] == "assistant":
            raise ValueError("the chat ends with the assistant's message, which gives the answer away; remove that")
        if self._settings.chat_template is False or self._settings.prompt_template:
            raise ValueError("the prompt is a chat, so data.prompt_template and data.chat_template: false do not apply")
        return value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def _column(row: dict[str, Any], chosen: str | None, usual: tuple[str, ...], setting: str) -> Any:
    if chosen in row:
        return row[chosen]
    wanted = (chosen.lower(),) if chosen else usual
    found = [key for key in row if key.strip().lower() in wanted]
    if len(found) == 1:
        return row[found[0]]
    problem = f"both {found[0]!r} and {found[1]!r}" if found else f"no column {' or '.join(map(repr, wanted))}"
    raise ValueError(f"has {problem} (its columns: {', '.join(row)}); name the right one in {setting}")


def _answer(value: Any) -> str:
    text = intact(str(value)) if type(value) in (str, int, Decimal) else ""
    gold = text.rpartition("####")[2].strip()  # GSM8K puts a worked solution first
    if not gold:
        raise ValueError(f"the answer is {value!r}; it must be a number or text that is not empty")
    # As LaTeX, 1e-7 would be e - 7.
    return f"{Decimal(gold):f}" if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}", gold) else gold
