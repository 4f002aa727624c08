"""JSONL rows as people save them, and the columns in a row."""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

from slurm_rl.config.section import intact
from slurm_rl.errors import InputError

MAX_ROW_BYTES = 16 * 2**20
ANSWER_COLUMNS = ("expected_answer", "answer")

Row = dict[str, Any]


def open_rows(path: str | Path) -> BufferedReader:
    try:
        return open(path, "rb")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


def read_rows[T](file: BinaryIO, convert: Callable[[Row], T]) -> Iterator[tuple[int, T]]:
    """Each converted row with its offset. A ValueError from `convert` becomes an InputError that names the line."""
    offset = 0
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
        try:
            if (row := parse_row(line)) is not None:
                yield offset, convert(row)
        except ValueError as error:
            raise InputError(f"{file.name}, line {number}: {error}") from None
        offset += len(line)


def parse_row(line: bytes) -> Row | None:
    """None for a blank line."""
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
        raise ValueError("nested too deeply to be a row of data") from None
    if not isinstance(row, dict):
        raise ValueError("not a JSON object; write one object a line, without an array around them")
    return row


def column(row: Row, chosen: str | None, usual: tuple[str, ...], remedy: str) -> Any:
    if chosen in row:
        return row[chosen]
    wanted = (chosen.lower(),) if chosen else usual
    found = [key for key in row if key.strip().lower() in wanted]
    if len(found) == 1:
        return row[found[0]]
    problem = f"both {found[0]!r} and {found[1]!r}" if found else f"no column {' or '.join(map(repr, wanted))}"
    raise ValueError(f"has {problem} (its columns: {', '.join(row)}); {remedy}")


def gold_answer(value: Any) -> str:
    text = intact(str(value)) if type(value) in (str, int, Decimal) else ""
    gold = text.rpartition("####")[2].strip()  # GSM8K puts a worked solution first
    if not gold:
        raise ValueError(f"the answer is {value!r}; it must be a number or text that is not empty")
    # As LaTeX, 1e-7 would be e - 7.
    return f"{Decimal(gold):f}" if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}", gold) else gold
