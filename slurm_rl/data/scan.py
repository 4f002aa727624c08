"""The one pass over a source's files, which checks every row and keeps a few numbers for each."""

import json
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from slurm_rl.config.data import Kind, Source
from slurm_rl.data.answers import FORMS
from slurm_rl.data.encoder import LONGEST_TOKEN, Encoder
from slurm_rl.data.examples import Example, NothingToLearn, example_of, unused_columns
from slurm_rl.data.forks import forked_map
from slurm_rl.data.image_scan import ImageScan, Sight
from slurm_rl.data.images import ImageReader
from slurm_rl.data.layouts import REQUEST, Layout
from slurm_rl.data.rows import Row
from slurm_rl.data.shards import PIECE_BYTES, Shard
from slurm_rl.data.tasks import Chat, Task
from slurm_rl.data.tokenizer import LightTokenizer
from slurm_rl.data.transcripts import Transcriber
from slurm_rl.errors import InputError
from slurm_rl.models.vision import Vision

# Where a row lies, and a hash that is equal for rows with the same prompt.
ROW = np.dtype([("shard", "u8"), ("start", "u8"), ("end", "u8"), ("key", "u8")])
MAX_PROCESSES = 8  # a login node is shared
MOST_USELESS = 0.02  # of a source's rows. More than that suggests a mistake in the file or the config.


@dataclass(frozen=True)
class Scan:
    rows: np.ndarray  # of ROW: those that leave room for a reply
    dropped: int
    notes: set[str]  # what else the user should know
    answer_forms: set[str]  # which every row's answer has
    cell_errors: int  # answers such as #N/A, whose rows are left out if a verifier would compare them
    useless: tuple[str, ...] = ()  # for each row that teaches nothing and is left out: where it is, and why
    image_folders: set[str] | None = None  # in which the images' files lie; None: no row has an image


def scan(
    shards: list[Shard],
    source: Source,
    tokenizer: LightTokenizer | None,
    limit: int,
    *,
    needs_answer: bool,
    multi_turn: bool = False,
    own_code: bool = False,
    sight: Sight | None = None,
) -> Scan:
    """Checks and indexes all rows of a source.

    Without a tokenizer, neither templates nor lengths are checked. Raises InputError at the first bad row.

    The answers' forms are found only for `own_code`, which says that a user's function or class gets them.
    """
    layout = Layout("", source, needs_answer=needs_answer, needs_prompt=not multi_turn)
    encoder = tokenizer and _encoder(tokenizer, source, sight.vision if sight else None)
    image_columns = ImageReader(None, source).columns if sight and not sight.drops else ()
    wraps = (
        multi_turn or source.chat_template is not None or source.system_prompt is not None or source.chat_template_args
    )

    def wanted(column: str) -> bool:
        return layout.reads(column) or column.strip().lower() in image_columns

    def fits(prompt: str | Chat, tools: list[Row] | None, plain: bool, urls: list[str]) -> bool:
        if not (encoder and prompt and urls):
            return not (encoder and prompt) or encoder.fits(prompt, tools, plain, limit)
        task = Task(prompt, "", tools=tools, images=urls)
        encoder.placed(encoder.messages(task), tokens := encoder.encode(task))
        return len(tokens) < limit

    def scan_piece(number: int, piece: int) -> Scan:
        file, rows, dropped, notes = shards[number].open(source.prompt_key), array("Q"), 0, set()
        images = ImageScan(sight, number, source, limit) if sight else None
        forms, cell_errors = set(FORMS if own_code else ()), 0
        try:
            for start, end, row in file.scan(wanted, piece):
                marked, urls = images.take(row) if images else (row, [])
                prompt, reference, tools, plain = layout.parts(marked)
                if reference.startswith(("#", "Err:")) and layout.has_cell_error(row):
                    cell_errors += 1
                    if needs_answer:
                        continue
                forms = layout.shared_forms(row, forms)
                if multi_turn:  # the environment describes its own
                    tools = tools if REQUEST in row else None
                if tools and tokenizer and "tools" not in tokenizer.variables:
                    raise ValueError(
                        "has tools, which the model's chat template would leave out; to train without them, set "
                        f"data.prompt_key: {f'{REQUEST}.input' if REQUEST in row else 'prompt'}"
                    )
                if plain and not (wraps or urls):
                    notes.add("as in TRL, text gets no chat template unless data.chat_template is true")
                if fits(prompt, tools, plain, urls):
                    rows.extend((number, start, end, _row_key(row) if multi_turn else _key(prompt, urls)))
                else:
                    dropped += 1
        except ValueError as error:
            raise InputError(f"{shards[number].name}, {file.place()}: {error}") from None
        unused = {f"the rows' {key} is not used" for key in layout.unused if not multi_turn}
        return Scan(np.frombuffer(rows, ROW), dropped, notes | unused, forms, cell_errors, (), _folders(images))

    return _gathered(scan_piece, shards, limit, "prompt", '{"prompt": "2 + 2?", "answer": "4"}')


def scan_examples(
    shards: list[Shard],
    source: Source,
    kind: Kind,
    tokenizer: LightTokenizer | None,
    limit: int,
    *,
    scores: bool,
    sight: Sight | None = None,
) -> Scan:
    """The same for demonstrations or pairs, which are tokenised in full. With `scores`, for a reward model."""
    transcriber, vision = None, sight.vision if sight else None
    if tokenizer and _encoder(tokenizer, source):
        try:
            transcriber = Transcriber(tokenizer, source, tokenizer.folder, scores=scores, vision=vision)
        except ValueError as error:
            raise InputError(f"model.name: {error}") from None

    def scan_piece(number: int, piece: int) -> Scan:
        file, rows, dropped, notes = shards[number].open(source.prompt_key), array("Q"), 0, set()
        useless, images = list[str](), ImageScan(sight, number, source, limit) if sight else None
        try:
            for start, end, row in file.scan(lambda _: True, piece):
                try:
                    example = example_of(row, kind, source, images)
                    urls = example.images
                    size = sum(len(str(part)) for part in (example.prompt, *example.replies))
                    size -= sum(map(len, urls)) * len(example.replies)
                    samples = transcriber.samples(example) if transcriber and size < LONGEST_TOKEN * limit else []
                except NothingToLearn as error:
                    useless.append(f"{shards[number].name}, {file.place()}: {error}")
                    continue
                if example.tools and tokenizer and "tools" not in tokenizer.variables:
                    raise ValueError("has tools, which the model's chat template would leave out; use another template")
                if transcriber and max((sample.tokens for sample in samples), default=limit + 1) > limit:
                    dropped += 1
                    continue
                rows.extend((number, start, end, _key(example.prompt or example.replies[0], urls)))
                notes |= _notes(example, len(samples), source, tokenizer)
                notes |= {f"the rows' {name} is not used" for name in unused_columns(row, example)}
        except ValueError as error:
            raise InputError(f"{shards[number].name}, {file.place()}: {error}") from None
        return Scan(np.frombuffer(rows, ROW), dropped, notes, set(), 0, tuple(useless), _folders(images))

    second = '"chosen": "4", "rejected": "5"' if kind == "pairs" else '"completion": "4"'
    return _gathered(scan_piece, shards, limit, "row", f'{{"prompt": "2 + 2?", {second}}}')


def _notes(example: Example, samples: int, source: Source, tokenizer: LightTokenizer | None) -> set[str]:
    text = isinstance(example.prompt, str) and not example.plain
    notes = {
        "chats become several samples, since the template rewrites earlier turns": samples > len(example.replies),
        "text is put into the chat template, unlike in TRL; data.chat_template: false leaves it as it is": (
            text and source.chat_template is None and tokenizer and tokenizer.chat_template
        ),
        "whole texts get neither data.prompt_template nor data.system_prompt": (
            example.plain and (source.prompt_template or source.system_prompt)
        ),
    }
    return {note for note, applies in notes.items() if applies}


def _gathered(scan_piece: Callable[[int, int], Scan], shards: list[Shard], limit: int, what: str, example: str) -> Scan:
    pieces = [(number, piece) for number, shard in enumerate(shards) for piece in range(shard.pieces)]
    worthwhile = sum(shard.size for shard in shards) // PIECE_BYTES + 1
    scans = forked_map(scan_piece, pieces, min(MAX_PROCESSES, len(pieces), worthwhile))
    rows, dropped, name = np.concatenate([one.rows for one in scans]), sum(one.dropped for one in scans), shards[0].name
    notes, useless = {note for one in scans for note in one.notes}, [row for one in scans for row in one.useless]
    if len(useless) > MOST_USELESS * (total := len(rows) + dropped + len(useless)):
        raise InputError(f"{useless[0]} ({len(useless):,} of {total:,} rows teach nothing)")
    if useless:
        notes.add(f"{len(useless):,} dropped because they teach nothing, first {useless[0].rpartition(';')[0]}")
    if dropped and not len(rows):
        fits = "leaves room for a reply" if what == "prompt" else "fits"
        raise InputError(f"model.max_seq_len = {limit}: no {what} in {name} {fits}; raise it")
    cell_errors = sum(one.cell_errors for one in scans)
    if cell_errors and not len(rows):
        raise InputError(f"{name}: every answer is a spreadsheet's error, such as #N/A; repair its formulas")
    if not len(rows):
        raise InputError(f"{name}: has no rows; in JSONL, one is like {example}")
    forms = set.intersection(*(one.answer_forms for one in scans))
    folders = [one.image_folders for one in scans if one.image_folders is not None]
    return Scan(rows, dropped, notes, forms, cell_errors, (), set[str]().union(*folders) if folders else None)


def _folders(images: ImageScan | None) -> set[str] | None:
    return images.folders if images and images.found else None


def _encoder(tokenizer: LightTokenizer, source: Source, vision: Vision | None = None) -> Encoder:
    try:
        encoder = Encoder(tokenizer, source, vision)
        if source.system_prompt and source.system_prompt.strip() not in encoder.render("?"):
            raise ValueError("its chat template leaves out data.system_prompt; put that text in data.prompt_template")
    except ValueError as error:
        raise InputError(f"model.name: {error}") from None
    for name in source.chat_template_args or {}:
        if name not in tokenizer.variables:
            raise InputError(f"data.chat_template_args.{name}: the model's chat template does not use it; remove it")
    return encoder


def _row_key(row: Row) -> int:
    """A hash of the whole row.

    An environment's tasks may share their prompt, and differ in what it keeps from the model.
    """
    return xxh3_64_intdigest(json.dumps(row.get(REQUEST) or row, sort_keys=True, default=str).encode())


def _key(prompt: str | Chat, images: Sequence[str]) -> int:
    """A hash of the images and the words without a system message, so that a text equals the chat that holds it."""
    if not isinstance(prompt, str):
        prompt = " ".join([one["content"] for one in prompt if one["role"] != "system"])
    return xxh3_64_intdigest(b" ".join([*prompt.encode().split(), *map(str.encode, images)]))
