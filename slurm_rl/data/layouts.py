"""From a row in the layout of GSM8K, OpenMathInstruct, verl, NeMo Gym, TRL, slime or MATH to a task."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from functools import reduce
from typing import Any

from slurm_rl.config.data import Reading
from slurm_rl.data.answers import forms_of, is_cell_error, reference_text, unwrapped
from slurm_rl.data.chats import chat_of, tools_of
from slurm_rl.data.images import ImageReader
from slurm_rl.data.rows import ANSWER_COLUMNS, Row, column_name, parse_list
from slurm_rl.data.tasks import Chat, Task

REQUEST = "responses_create_params"
# A row's first rank that has a column decides. MATH-500 has a worked `solution` beside its `answer`.
_PROMPTS = ((REQUEST,), ("prompt", "question", "problem"))
_ANSWERS = (("reward_model",), ANSWER_COLUMNS, ("label",), ("solution",))
_OF_EXAMPLES = "instruction", "messages", "conversations", "chosen"  # which mark a header too
_INSIDE = {REQUEST: "input", "reward_model": "ground_truth"}
_MAX_BARE_SOLUTION = 200  # characters
_CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")

Path = tuple[str, ...]  # a column, and the keys below it


@dataclass(frozen=True)
class _Columns:
    prompt: Path | None
    answer: Path | None
    request: str | None  # NeMo Gym's column
    tools: bool  # TRL's column counts
    trl: bool
    solution: bool  # the answer is in a column that often holds worked text


class Layout:
    """Reads the rows of one source. Whatever is wrong with a row is a ValueError."""

    def __init__(
        self,
        source: str,
        settings: Reading,
        *,
        needs_answer: bool,
        needs_prompt: bool = True,
        answer_forms: Collection[str] | None = None,
    ) -> None:
        """`answer_forms` are those that every row's answer has. Without them, each row is unwrapped on its own."""
        self._needs_prompt = needs_prompt  # an environment may build its own from any of the columns
        self._source, self._settings, self._needs_answer, self._forms = source, settings, needs_answer, answer_forms
        self._chats_allowed = settings.chat_template is not False and settings.prompt_template in (None, "{prompt}")
        self._known: dict[tuple[str, ...], _Columns] = {}
        self.unused: set[str] = set()  # settings in the rows that have no effect

    def reads(self, column: str) -> bool:
        if not self._needs_prompt:
            return True
        chosen = [name for key in (self._settings.prompt_key, self._settings.answer_key) if key for name in _head(key)]
        return column.strip().lower() in [*chosen, "tools", *(name for rank in _PROMPTS + _ANSWERS for name in rank)]

    def task(self, row: Row, images: ImageReader | None = None) -> Task:
        marked, urls = images.take(row) if images else (row, [])
        prompt, reference, tools, plain = self.parts(marked)
        answer = reference if self._forms is None else unwrapped(self._stored_answer(row), self._forms)
        key, stored = self._settings.answer_key, row.get("reward_model")
        if key and key.lower() not in ("reward_model", "reward_model.ground_truth") and isinstance(stored, dict):
            row = row | {"reward_model": stored | {"ground_truth": answer}}  # where verl's functions get it
        return Task(prompt, answer, self._source, row, tools, plain, reference, images=tuple(urls))

    def parts(self, row: Row) -> tuple[str | Chat, str, list[Row] | None, bool]:
        """Checks a row, and returns it in parts: A task's fields.

        Making millions of tasks only to check them would double the time.
        """
        columns = self._columns(row)
        prompt, tools = _at(row, columns.prompt) if columns.prompt else None, None
        if not (prompt or self._needs_prompt):
            return [], self._reference(row, columns), None, False
        if isinstance(prompt, str) and _CHAT_AS_TEXT.match(prompt) and isinstance(prompt := parse_list(prompt), str):
            raise ValueError("the prompt is a chat that was saved as text, and cannot be parsed; save it as JSON")
        if columns.request:
            prompt, tools = self._request(prompt, row[columns.request])
        elif columns.tools and isinstance(prompt, list):
            tools = _schemas(row["tools"])
        if not isinstance(prompt, str):
            prompt = self._chat(prompt)
        elif not prompt or prompt.isspace():
            raise ValueError("the prompt is empty")
        return prompt, self._reference(row, columns), tools, columns.trl and isinstance(prompt, str)

    def shared_forms(self, row: Row, so_far: set[str]) -> set[str]:
        """Those of these forms that the row's answer has too, if it has an answer."""
        return so_far if not so_far or (value := self._stored_answer(row)) == "" else so_far & forms_of(value)

    def has_cell_error(self, row: Row) -> bool:
        return is_cell_error(self._stored_answer(row))

    def _columns(self, row: Row) -> _Columns:
        if (columns := self._known.get(names := tuple(row))) is None:
            columns = self._known[names] = self._find(row)
        return columns

    def _find(self, row: Row) -> _Columns:
        settings = self._settings
        has_chat = not settings.prompt_key and isinstance(row.get("prompt"), list)  # it outranks a bare `question`
        prompt = None
        if self._needs_prompt or settings.prompt_key or has_prompt(row):
            prompt = _path(row, "prompt" if has_chat else settings.prompt_key, _PROMPTS, "data.prompt_key")
        try:
            answer = _path(row, settings.answer_key, _ANSWERS, "data.answer_key")
        except ValueError:
            if self._needs_answer or settings.answer_key:
                raise
            answer = None
        column = prompt[0].strip().lower() if prompt else ""
        solution = answer is not None and not settings.answer_key and answer[0].strip().lower() == "solution"
        request = prompt[0] if prompt and column == REQUEST and not settings.prompt_key else None
        tools = "tools" in row and not settings.prompt_key
        return _Columns(prompt, answer, request, tools, solution and column == "prompt", solution)

    def _stored_answer(self, row: Row) -> Any:
        """The row's answer as it is stored, or empty text if it has none."""
        try:
            value = _answer_at(row, self._columns(row))
        except ValueError:
            return ""
        return "" if value is None else value

    def _reference(self, row: Row, columns: _Columns) -> str:
        """The reference answer.

        Only the verifiers need one. Other rewards take any value of the column that `answer_key` names.
        """
        try:
            text = reference_text(value := _answer_at(row, columns))
            if columns.solution and len(text) > _MAX_BARE_SOLUTION and "\\boxed" not in str(value):
                raise ValueError("the solution is worked text without a \\boxed{}; name the answer in data.answer_key")
            return text
        except ValueError as error:
            if not (self._needs_answer or (self._settings.answer_key and self._stored_answer(row) == "")):
                return ""
            raise ValueError(f"{error} (its columns: {', '.join(row)})") from None

    def _request(self, prompt: Any, request: Row) -> tuple[Any, list[Row] | None]:
        """A request in OpenAI's Responses format as a chat, and its tools in the form that chat templates take."""
        self.unused.update(key for key, value in request.items() if value is not None)
        self.unused -= {"input", "instructions", "tools"}
        instructions, tools = request.get("instructions"), request.get("tools") or []
        if isinstance(prompt, str) and (instructions or tools):
            prompt = [{"role": "user", "content": prompt}]
        if instructions and isinstance(prompt, list):
            prompt = [{"role": "system", "content": instructions}, *prompt]
        return prompt, tools_of(tools)

    def _chat(self, value: Any) -> Chat:
        chat = chat_of(value)
        if not self._chats_allowed:
            raise ValueError(
                "the prompt is a chat, so data.prompt_template and data.chat_template: false do not apply; "
                "set them to null"
            )
        return chat


def has_prompt(row: Row) -> bool:
    return any(name.strip().lower() in rank for name in row for rank in _PROMPTS)


def names_prompt(column: str, prompt_key: str | None) -> bool:
    return column.strip().lower() in (_head(prompt_key) if prompt_key else sum(_PROMPTS, _OF_EXAMPLES))


def cell(row: Row, chosen: str | None, ranks: tuple[tuple[str, ...], ...], key: str) -> Any:
    """The value in the column that the config's `key` has `chosen`, or else in the first of the usual ones."""
    return _at(row, _path(row, chosen, ranks, key))


def _head(key: str) -> tuple[str, str]:
    return key.lower(), key.lower().partition(".")[0]


def _path(row: Row, chosen: str | None, ranks: tuple[tuple[str, ...], ...], key: str) -> Path:
    remedy, names = f"name the right one in {key}", {name.strip().lower() for name in row}
    if chosen:
        head, *below = [chosen] if chosen.lower() in names else chosen.split(".")
        name = column_name(row, head, (), remedy)
    else:
        name = column_name(row, None, next((rank for rank in ranks if names & set(rank)), sum(ranks, ())), remedy)
        below = []
    inside = _INSIDE.get(name.strip().lower())
    return (name, *below) if below or not inside else (name, inside)


def _at(row: Row, path: Path) -> Any:
    try:
        return row[path[0]] if len(path) == 1 else reduce(lambda value, key: value[key], path, row)
    except (KeyError, TypeError):
        raise ValueError(f"has no {'.'.join(path)}") from None


def _answer_at(row: Row, columns: _Columns) -> Any:
    value = _at(row, columns.answer) if columns.answer else None
    return str(value) if isinstance(value, Decimal | date | time) else value  # parquet has such types


def _schemas(value: Any) -> list[Row] | None:
    """What a column named `tools` holds, if that is the schemas of functions. TRL also takes them as JSON text."""
    tools = parse_list(value) if isinstance(value, str) else value
    described = isinstance(tools, list) and all(
        isinstance(one, dict) and {"function", "name"} & set(one) for one in tools
    )
    return tools if described and tools else None
