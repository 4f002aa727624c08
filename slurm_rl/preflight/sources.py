"""Reads the config's data sources through, before the queue."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from slurm_rl.config import Config
from slurm_rl.config.data import Data, Source, key_of
from slurm_rl.config.env import VERIFIERS
from slurm_rl.data import index
from slurm_rl.data.fetch import Fetched, fetch_data, files_named, has_splits, is_hub_name
from slurm_rl.data.folders import is_held_out
from slurm_rl.data.image_scan import Sight
from slurm_rl.data.images import looks_like_image
from slurm_rl.data.index import Part, Use
from slurm_rl.data.scan import Scan, scan, scan_examples
from slurm_rl.data.splits import separate
from slurm_rl.data.tokenizer import LightTokenizer
from slurm_rl.data.warnings import check_sample, reply_tags, warnings_about
from slurm_rl.errors import InputError, RunError
from slurm_rl.preflight.images import sight_of, to_mount
from slurm_rl.rundir.run import RunDir

NAMED_FILES = 10


def check_names(settings: Data, *, trains: bool = True) -> None:
    for name, source in settings.named().items():
        for use, given, split in _uses(source):
            if use == "train" and not (trains or source.holdout):
                continue
            if not (is_hub_name(given) or os.path.isdir(given) or files_named(given)):
                raise InputError(
                    f"{key_of(name, use)} = {given}: does not exist, beside the config or in {Path.cwd()}; "
                    "give a path, a pattern such as 'shards/*.parquet', or a hub name of the form owner/name"
                )
            if not has_splits(given) and split != Source.model_fields[f"{use}_split"].default:
                raise InputError(f"{key_of(name, f'{use}_split')} = {split}: {given} is a file and has none; remove it")
        if source.subset and not any(has_splits(given) for _, given, _ in _uses(source)):
            raise InputError(f"{key_of(name, 'subset')} = {source.subset}: a file has no subsets; set it to null")
        if source.validation_split != "test" and not source.validation:
            raise InputError(
                f"{key_of(name, 'validation_split')} = {source.validation_split}: is a split of "
                f"{key_of(name, 'validation')}, which is not set; name the data set there too"
            )


def read_sources(config: Config, tokenizer: LightTokenizer | None, *, scratch: str | None = None) -> list[Part]:
    """Reads and checks all sources.

    With a `scratch` folder, nothing is written outside it and data on the hub are left out.
    """
    kept, parts = _evaluated_parts(config) if config.evaluation else _kept_parts(config), []
    for name, source in config.data.named().items():
        own = [part for part in kept if part.source == name]
        needs_train = not own and (source.holdout or not config.evaluation)
        new = [
            _read(config, name, use, tokenizer, scratch)
            for use, given, _ in _uses(source)
            if (needs_train or use != "train") and not (scratch and is_hub_name(given))
        ]
        parts += [_in_agreement(part, own + new) for part in new]
    parts = separate(parts, config.data, kept)
    return [part for part in parts if not config.evaluation or (part.use, part.kind) == ("validation", "prompts")]


def _read(config: Config, name: str, use: Use, tokenizer: LightTokenizer | None, scratch: str | None) -> Part:
    source = config.data.named()[name]
    env, key, split = source.env or config.env, key_of(name, use), getattr(source, f"{use}_split")
    verifiers = [term.name in VERIFIERS for term in env.terms]
    multi_turn = bool(env.environment)
    own_code = multi_turn or not all(verifiers)
    fetched = fetch_data(key, getattr(source, use), source.subset, split, scratch, source.prompt_key)
    sight, limit = (
        sight_of(config, source, fetched.shards, tokenizer.folder if tokenizer else None),
        config.model.max_seq_len,
    )
    if config.offline and (use == "train" or not config.generates):
        kind, scores = config.data.kind, config.algorithm.trains_scores
        found = scan_examples(fetched.shards, source, kind, tokenizer, limit, scores=scores, sight=sight)
        notes = _about_length(found) + _about_files(fetched, getattr(source, use), use) + sorted(found.notes)
        return _with_images(Part(name, use, fetched.shards, found.rows, notes, kind=kind), found, sight)
    needs = {"needs_answer": any(verifiers), "multi_turn": multi_turn, "own_code": own_code}
    found = scan(fetched.shards, source, tokenizer, limit, **needs, sight=sight)

    notes = _about_length(found)
    if found.cell_errors:
        fate = "dropped" if any(verifiers) else "go to your reward"
        notes.append(f"{found.cell_errors:,} {fate} with a spreadsheet's error, such as #N/A, for an answer")
    notes += _about_files(fetched, getattr(source, use), use)
    forms = sorted(found.answer_forms) if own_code else None
    part = _with_images(Part(name, use, fetched.shards, found.rows, notes + sorted(found.notes), forms), found, sight)
    sample = part.sample(source, 32)
    if use == "train":
        check_sample(sample, source, env, key)
    part.notes.extend(warnings_about(sample, source, env))
    if tokenizer and own_code and not multi_turn:
        part.notes.extend(reply_tags(sample[0], source, tokenizer))
    return part


def _with_images(part: Part, found: Scan, sight: Sight | None) -> Part:
    if not sight or found.image_folders is None:
        return replace(part, drops_images=bool(sight and sight.drops))
    return replace(part, image_bases=sight.bases, image_folders=to_mount(found.image_folders))


def _about_length(found: Scan) -> list[str]:
    return [f"{found.dropped:,} dropped as too long for model.max_seq_len"] if found.dropped else []


def _about_files(fetched: Fetched, given: str, use: Use) -> list[str]:
    """Which files of a folder were read. A pattern's files are all read, as the user asked."""
    names = [shard.name for shard in fetched.shards if shard.name != given]
    if has_splits(given):
        read = [name.removeprefix(given).lstrip("/") for name in names]
        lists = {
            "read from": read,
            "not read, since they belong to no split:": [name for name in fetched.unread if not looks_like_image(name)],
        }
    else:
        held_out = [os.path.basename(name) for name in names if use == "train" and is_held_out(name)]
        lists = {"the pattern also trains on files that are named like held-out data:": held_out}
    return [f"{what} {_listed(files)}" for what, files in lists.items() if files]


def _listed(files: list[str]) -> str:
    more = f" and {len(files) - NAMED_FILES:,} more" if len(files) > NAMED_FILES else ""
    return ", ".join(files[:NAMED_FILES]) + more


def _in_agreement(part: Part, of_source: list[Part]) -> Part:
    """Makes the answers of training and validation rows take one form.

    A reward gets lists from the training and the validation rows, or from neither.
    """
    if any(one.answer_forms is None for one in of_source):
        return replace(part, answer_forms=None)
    if "list" in (part.answer_forms or ()) and any(one.answer_forms == [] for one in of_source):
        return replace(part, answer_forms=[])
    return part


def _evaluated_parts(config: Config) -> list[Part]:
    """The training rows of the run that is evaluated, which are kept out of its prompts, and its held-out rows."""
    if not (config.evaluation and config.evaluation.run):
        return []
    run, now = RunDir(Path(config.evaluation.run)), config.data.named()
    before = {name: source.holdout for name, source in run.config().data.named().items()}
    if changed := [name for name, source in now.items() if source.holdout not in (None, before.get(name))]:
        raise InputError(f"{key_of(changed[0], 'holdout')}: the run may have trained on such prompts; remove it")
    return [
        part for part in index.load(run.path) if part.use == "train" or getattr(now.get(part.source), "holdout", None)
    ]


def _kept_parts(config: Config) -> list[Part]:
    """The training and held-out rows with which a run began, if it continues and they are still there.

    Its checkpoint counts the prompts drawn, so it needs the very same rows, even if they would now be read otherwise.
    """
    run = RunDir(Path(config.run_dir))
    if not (run.started and run.checkpoints.steps() and index.exists(run.path)):
        return []
    try:
        before, now, stored = run.config().data.named(), config.data.named(), index.load(run.path)
    except (InputError, RunError):  # of another release; the data are read anew
        return []
    if _places(before) != _places(now):
        return []
    kept = [part for part in stored if part.use == "train" or before[part.source].holdout]
    if not all(_is_intact(part, str(now[part.source].train)) for part in kept):
        return []
    return [replace(part, notes=list(dict.fromkeys([*part.notes, "as when the run began"]))) for part in kept]


def _places(sources: dict[str, Source]) -> dict[str, tuple]:
    return {name: (one.train, one.subset, one.train_split, one.holdout) for name, one in sources.items() if one.train}


def _is_intact(part: Part, given: str) -> bool:
    if not has_splits(given) and files_named(given) != [shard.name for shard in part.shards]:
        return False
    return all(shard.unchanged() and shard.has_its_source() for shard in part.shards)


def _uses(source: Source) -> Iterator[tuple[Use, str, str]]:
    if source.train:
        yield "train", source.train, source.train_split
    if source.validation:
        yield "validation", source.validation, source.validation_split
