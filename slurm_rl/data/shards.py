"""Files of rows. One pass finds where each row lies; after that a row is read when it is drawn.

All text comes this way and never through the datasets library, which guesses one type for each column, so that "007"
or "2024-01-01" would not stay text, and which cannot name the line of a mistake.
"""

import csv
import hashlib
import io
import itertools
import json
import os
import re
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from slurm_rl.data.layouts import names_prompt
from slurm_rl.data.rows import MAX_ROW_BYTES, TOO_DEEP, Row, decode, open_rows, parse_row
from slurm_rl.errors import InputError, RunError

MAX_ARRAY_BYTES = 2**30
PIECE_BYTES = 16 * 2**20
TITLE_ROWS = 20  # that may stand above a CSV file's header

Kind = Literal["jsonl", "array", "csv", "arrow"]
Found = Iterator[tuple[int, int, Row]]  # the start and the end of each row, and the row
Records = Iterator[tuple[int, int, bytes]]  # the same, before the row is parsed


@dataclass(frozen=True)
class Shard:
    name: str  # as the user knows it
    kind: Kind
    paths: list[str]  # the file itself, or what was made of it in the cache
    digest: str
    stamps: list[list[int]]  # of `paths`, which tell without reading them that they are unchanged
    converted: str = ""  # the digest of `paths`, where `digest` is another
    span: Sequence[int] = (0, 2**63)  # only the rows that start within it count

    @classmethod
    def of(cls, name: str, kind: Kind, paths: list[str]) -> "Shard":
        is_converted = paths != [name] and os.path.isfile(name)
        paths = list(map(os.path.realpath, paths))  # a container cannot follow a link out of its mounts
        stamps = [_stamp(path) for path in paths]
        if is_converted:
            return cls(name, kind, paths, digest_of([name]), stamps, digest_of(paths))
        return cls(name, kind, paths, digest_of(paths), stamps)

    def narrowed(self, start: int, end: int) -> "Shard":
        digest = f"{self.digest}[{start}:{end}]"
        return replace(self, digest=digest, converted=self.stored_digest, span=(start, end))

    @property
    def stored_digest(self) -> str:
        return self.converted or self.digest

    def unchanged(self) -> bool:
        if not all(map(os.path.isfile, self.paths)):
            return False
        return list(map(_stamp, self.paths)) == self.stamps or digest_of(self.paths) == self.stored_digest

    def has_its_source(self) -> bool:
        """Whether the file that it was converted from, if that is at hand, is still the same."""
        return not (self.converted and os.path.isfile(self.name)) or self.digest.startswith(digest_of([self.name]))

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.stamps)

    @property
    def pieces(self) -> int:
        """How many parts can be scanned apart. In CSV and JSON arrays only the rows before show where one starts."""
        return self.size // PIECE_BYTES + 1 if self.kind in ("jsonl", "arrow") else 1

    def open(self, prompt_key: str | None = None) -> "Text | Table":
        """Opens the file. A CSV file's header is the row that names the column of prompts."""
        if self.kind == "csv":
            return Csv(self, prompt_key)
        return Table(self) if self.kind == "arrow" else Array(self) if self.kind == "array" else Text(self)


class Text:
    """JSONL, and what the other text formats share with it."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._first = self._number = 0  # the offset at which `scan` began, and how many lines or rows it has met
        # Held open, so that replacing or deleting the file does no harm. Latin-1 has a character for each byte, and
        # serves only to find where lines end, be it with LF, CRLF or CR.
        self._file = io.TextIOWrapper(open_rows(shard.paths[0]), "latin-1", newline="")
        weakref.finalize(self, self._file.close)
        self._stamp = _stamp(self._file.fileno())

    def scan(self, wanted: Callable[[str], bool], piece: int) -> Found:
        """Yields each row with its place in the file.

        Rows may lack the columns that are not `wanted`. Raises ValueError at the first bad one.
        """
        first, last = self._shard.span
        for start, end, text in self._records(piece):
            if start >= last:
                break
            if start >= first and (row := self._parse(text)) is not None:
                yield start, end, row

    def starts(self) -> Sequence[int]:
        """Where each row starts."""
        records = itertools.chain.from_iterable(map(self._records, range(self._shard.pieces)))
        try:
            return array("Q", (start for start, _, text in records if text.removeprefix(b"\xef\xbb\xbf").strip()))
        except ValueError as error:
            raise InputError(f"{self._shard.name}, {self.place()}: {error}") from None

    def place(self) -> str:
        """Where `scan` is."""
        lines = sum(max(text.count(b"\n"), text.count(b"\r")) for text in self._blocks(self._first))
        return f"line {lines + self._number}"

    def row(self, start: int, end: int) -> Row:
        if (stamp := _stamp(self._file.fileno())) != self._stamp:
            digest = hashlib.sha256()
            for block in self._blocks(stamp[0]):
                digest.update(block)
            if digest.hexdigest() != self._shard.stored_digest:
                raise RunError(f"{self._shard.name} was edited during the run; restore it, and launch again")
            self._stamp = stamp
        return self._parse(os.pread(self._file.fileno(), end - start, start)) or {}

    def _parse(self, text: bytes) -> Row | None:
        return parse_row(text)

    def _records(self, piece: int) -> Records:
        self._first = 0
        if piece:
            self._file.seek(before := piece * PIECE_BYTES - 1)
            self._first = before + len(self._file.readline(MAX_ROW_BYTES + 1))
        end, limit = self._first, (piece + 1) * PIECE_BYTES
        for line in self._lines():
            if end >= limit:
                break
            start, end = end, end + len(line)
            yield start, end, line

    def _lines(self) -> Iterator[bytes]:
        self._file.seek(self._first)
        self._number = 0
        while line := self._file.readline(MAX_ROW_BYTES + 1):
            self._number += 1
            yield line.encode("latin-1")

    def _blocks(self, end: int) -> Iterator[bytes]:
        file = self._file.fileno()
        return (os.pread(file, min(PIECE_BYTES, end - start), start) for start in range(0, end, PIECE_BYTES))


class Array(Text):
    """One JSON array of objects, or indented objects one after another, as jq prints them."""

    def place(self) -> str:
        return f"row {self._number or 1}"

    def _records(self, piece: int) -> Records:
        if self._shard.size > MAX_ARRAY_BYTES:
            raise ValueError(f"a JSON array may have at most {MAX_ARRAY_BYTES // 2**30} GiB; use JSONL or parquet")
        text = self._file.read()
        gap = re.compile(r"(?:\xef\xbb\xbf)?\s*(\[?)\s*").match(text)
        assert gap
        between, closing = map(re.compile, (r"\s*,\s*", r"\s*,?\s*]\s*\Z") if gap[1] else (r"\s*", r"\s*\Z"))
        decoder, end = json.JSONDecoder(), gap.end()
        while not closing.match(text, end):
            self._number += 1
            try:
                if not gap:
                    raise json.JSONDecodeError("Expecting , or a final ]", text, end)
                end = decoder.raw_decode(text, gap.end())[1]
            except json.JSONDecodeError as error:
                raise ValueError(f"not JSON ({error.msg}, line {error.lineno}); write one array of objects") from None
            except RecursionError:
                raise ValueError(TOO_DEEP) from None
            yield gap.end(), end, text[gap.end() : end].encode("latin-1")
            gap = between.match(text, end)


@dataclass(frozen=True)
class _Header:
    names: list[str]
    end: int
    dialect: dict[str, Any]


class Csv(Text):
    """A CSV file, in which every cell is text."""

    def __init__(self, shard: Shard, prompt_key: str | None) -> None:
        super().__init__(shard)
        self._prompt_key = prompt_key
        csv.field_size_limit(MAX_ROW_BYTES)

    def scan(self, wanted: Callable[[str], bool], piece: int) -> Found:
        if (names := self._header.names) and not any(map(wanted, names)):
            raise ValueError(
                f"names no column of prompts (its columns: {', '.join(names)}); name it in data.prompt_key"
            )
        for start, end, row in super().scan(wanted, piece):
            for name, cell in row.items() if self._header.dialect["delimiter"] == ";" else ():
                if re.fullmatch(r"\s*-?\d+,\d+\s*", cell) and wanted(name):
                    raise ValueError(f"{cell!r} may have a decimal comma; write numbers as 2.5 and 1200")
            if re.fullmatch(r"(?i)(grand )?totals?:?", row[names[0]]) and self._shard.size - end < 16:
                raise ValueError("is a row of totals, and no problem; remove it")
            yield start, end, row

    def _parse(self, text: bytes) -> Row:
        names, dialect = self._header.names, self._header.dialect
        cells = next(csv.reader(io.StringIO(decode(text), ""), **dialect))
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise ValueError(
                f"has {len(cells)} cells, but the header has {len(names)} ({', '.join(names)}); "
                f"a cell that holds {dialect['delimiter']!r} must be in double quotes"
            )
        return dict(zip(names, cells, strict=False))

    def _records(self, piece: int) -> Records:
        header = self._header
        return ((start, end, text) for start, end, text, _ in self._cells(header.dialect) if start >= header.end)

    @cached_property
    def _header(self) -> _Header:
        line = _header_line(list(itertools.islice(map(decode, self._lines()), TITLE_ROWS)), self._prompt_key)
        delimiter = _delimiter(line)
        dialect = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
        records = ((end, cells) for _, end, text, cells in self._cells(dialect) if decode(text).startswith(line))
        end, cells = next(records, (0, []))
        names = [name.strip() for name in cells]
        while names and not names[-1]:
            names.pop()
        if repeated := {name for name in names if name and names.count(name) > 1}:
            raise ValueError(f"has two columns named {min(repeated)!r}; rename one")
        return _Header(names, end, dialect)

    def _cells(self, dialect: dict[str, Any]) -> Iterator[tuple[int, int, bytes, list[str]]]:
        read: list[bytes] = []  # the lines of the current row

        def lines() -> Iterator[str]:
            for line in self._lines():
                read.append(line)
                yield decode(line)

        end = 0
        try:
            for cells in csv.reader(lines(), strict=True, **dialect):
                text = b"".join(read)
                read.clear()
                start, end = end, end + len(text)
                if len(text) > MAX_ROW_BYTES:
                    raise ValueError(f"a row may have at most {MAX_ROW_BYTES // 2**20} MiB")
                if any(map(str.strip, cells)):
                    yield start, end, text, cells
        except csv.Error as error:
            raise ValueError(f"not CSV ({error}); check the double quotes") from None


def _header_line(lines: list[str], prompt_key: str | None) -> str:
    """The first line with text, unless a later one names the column of prompts and stands below a title."""
    rows = [
        [cell for cell in next(csv.reader([line], delimiter=_delimiter(line)), []) if cell.strip()] for line in lines
    ]
    first = next((at for at, cells in enumerate(rows) if cells), None)
    for at, cells in enumerate(rows):
        is_header = any(names_prompt(cell, prompt_key) for cell in cells) and not any(map(str.isdigit, cells))
        if is_header and len(cells) > 1 and (at == first or any(len(above) < len(cells) for above in rows[first:at])):
            return lines[at]
    return "" if first is None else lines[first]


def _delimiter(line: str) -> str:
    return max(",;\t|", key=line.count)


class Table:
    """Arrow files, mapped into memory."""

    def __init__(self, shard: Shard) -> None:
        import datasets

        try:
            self._rows = datasets.concatenate_datasets([datasets.Dataset.from_file(path) for path in shard.paths])
        except (ValueError, OSError) as error:
            raise InputError(f"{shard.name}: cannot be read ({error}); save it again, as parquet or JSONL") from None
        self._shard, self._number = shard, 0
        _keep_image_files(self._rows.info.features)
        self._has_tools = "tool" in str(self._rows.features)

    def scan(self, wanted: Callable[[str], bool], piece: int) -> Found:
        span, pieces = self.starts()[slice(*self._shard.span)], self._shard.pieces
        self._number, end = (span.start + len(span) * edge // pieces for edge in (piece, piece + 1))
        needed = self._rows.select_columns(list(filter(wanted, self._rows.column_names)))
        step = min(4096, PIECE_BYTES * len(self._rows) // self._shard.size + 1)
        while self._number < end:
            # The first row is whole, so that a message about its columns lists them all.
            batch = needed[self._number : min(self._number + step, end)] if self._number else self._rows[:1]
            for values in zip(*batch.values(), strict=True):
                self._number += 1
                row = dict(zip(batch, values, strict=True))
                yield self._number - 1, self._number, _as_written(row) if self._has_tools else row
            if not batch:
                break  # no column is wanted, which the first row has shown

    def starts(self) -> range:
        return range(len(self._rows))

    def place(self) -> str:
        return f"row {self._number}"

    def row(self, start: int, end: int) -> Row:
        row = to_jsonable_python(self._rows[start], bytes_mode="base64", fallback=str)  # such as dates
        return _as_written(row) if self._has_tools else row


def _keep_image_files(feature: Any) -> None:
    """Has a column of images give each one's bytes or path, which the datasets library would decode."""
    if getattr(feature, "_type", None) == "Image":
        feature.decode = False
    for inner in feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)]):
        _keep_image_files(inner)


def _as_written(value: Any, in_tool: bool = False) -> Any:
    """A row without the nulls that Arrow gives each tool, and each call of one, for the keys of all the others."""
    if isinstance(value, list):
        return [_as_written(one, in_tool) for one in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _as_written(one, in_tool or key in ("tools", "tool_calls"))
        for key, one in value.items()
        if not (in_tool and one is None)
    }


def _stamp(file: str | int) -> list[int]:
    status = os.stat(file)
    return [status.st_size, status.st_mtime_ns]


def digest_of(paths: list[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with open_rows(path) as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
