"""Turns the names of models and data into local files, before the queue: compute nodes may have no network."""

import errno
import fcntl
import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from slurm_rl.data.folders import CARD, files_of_split, names_in
from slurm_rl.data.formats import ARCHIVES, COMPRESSED, TABLES, TEXTS, shard_of, unpacked
from slurm_rl.data.shards import Shard
from slurm_rl.data.slices import parse_slices
from slurm_rl.errors import InputError

_FILES = (*TABLES, *TEXTS, *ARCHIVES, *COMPRESSED, ".txt")


@dataclass(frozen=True)
class Fetched:
    shards: list[Shard]
    unread: list[str]  # files beside them that belong to no split


def is_hub_name(name: str) -> bool:
    is_file_name = name.lower().endswith(_FILES)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_file_name and not os.path.exists(name)


def files_named(name: str) -> list[str]:
    """The file, or the files that match the pattern. Neither a folder nor a hub name has any."""
    return sorted(filter(os.path.isfile, [name] if os.path.exists(name) else glob.glob(name, recursive=True)))


def fetch_model(name: str, *, config_only: bool = False, revision: str | None = None, key: str = "model.name") -> Path:
    if not is_hub_name(name):
        return Path(name)
    from huggingface_hub import hf_hub_download, snapshot_download

    wanted = ["*.json", "*.safetensors", "*.jinja", "tokenizer.model", "merges.txt"]
    below = ["additional_chat_templates/*", "*/adapter_config.json"]  # the second, so that an adapter is noticed
    try:
        with _optional_locks():
            snapshot = Path(hf_hub_download(name, "config.json", revision=revision)).parent  # named after its commit
            if not config_only:  # the weights of the very commit whose config is checked
                snapshot_download(name, revision=snapshot.name, allow_patterns=wanted, ignore_patterns=["*/*"])
                for file in _files_matching(name, snapshot.name, below):
                    hf_hub_download(name, file, revision=snapshot.name)
        return snapshot
    except Exception as error:  # the hub's client has no common base for its errors
        raise InputError(
            f"{key} = {name}: is no folder here, and the Hugging Face hub did not supply it ({_gist(error)}); "
            "check the name, run `hf auth login` for a gated model, or give a local folder"
        ) from None


def fetch_files(name: str, files: list[str], key: str) -> Path:
    """The folder that holds these files of a hub repository, as far as it has them."""
    from huggingface_hub import snapshot_download

    try:
        with _optional_locks():
            return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:
        raise InputError(
            f"{key} = {name}: is no folder here, and the Hugging Face hub did not supply it ({_gist(error)}); "
            "check the name, run `hf auth login` for a private one, or give a local folder"
        ) from None


def _files_matching(name: str, commit: str, patterns: list[str]) -> list[str]:
    """The matching files from the listing that `snapshot_download` keeps.

    It would itself complain of patterns that match nothing.
    """
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        files = [file.path for file in get_cached_repo_tree(name, revision=commit)]
    except CachedRepoTreeNotFoundError:  # the hub is out of reach, and another program filled the cache
        return []
    return [file for file in files if any(fnmatchcase(file, pattern) for pattern in patterns)]


def fetch_snapshot(name: str, revision: str) -> Path:
    """A data set's files as they are."""
    from huggingface_hub import snapshot_download

    try:
        with _optional_locks():
            return Path(snapshot_download(name, repo_type="dataset", revision=revision))
    except Exception as error:
        raise InputError(f"{name}: the Hugging Face hub did not supply revision {revision} ({_gist(error)})") from None


def has_splits(name: str) -> bool:
    """Whether it is a folder, an archive or a hub name, as opposed to a file or a pattern."""
    return not files_named(name) or (os.path.isfile(name) and name.lower().endswith(ARCHIVES))


def fetch_data(
    key: str, name: str, subset: str | None, split: str, cache: str | None = None, prompt_key: str | None = None
) -> Fetched:
    """Finds or downloads the files of one split.

    `cache` replaces the folder in which the datasets library keeps what it converts.
    """
    try:
        with _optional_locks():
            if not has_splits(name):
                return _joined([_file(path, subset, split, cache) for path in files_named(name)])
            wholes = [(one, _split(name, subset, one.split, cache)) for one in parse_slices(split)]
            return _joined([replace(whole, shards=one.of(whole.shards, prompt_key)) for one, whole in wholes])
    except InputError:
        raise
    except Exception as error:  # the hub's client has no common base for its errors
        raise InputError(
            f"{key} = {name}: {'is no file here, and ' * is_hub_name(name)}no data set with a split {split!r} could be "
            f"loaded from it ({_gist(error)}); check the name, its subset and {key}_split, or give a file"
        ) from None


def _file(path: str, subset: str | None, split: str, cache: str | None) -> Fetched:
    return _split(path, subset, split, cache) if has_splits(path) else Fetched([shard_of(path, cache)], [])


def _split(name: str, subset: str | None, split: str, cache: str | None) -> Fetched:
    if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
        return Fetched([_saved_to_disk(name, subset, split)], [])
    if is_hub_name(name):
        from huggingface_hub.errors import LocalEntryNotFoundError

        try:
            folder, files, unread = _download_split(name, subset, split)
        except LocalEntryNotFoundError:
            return Fetched([_loaded_before(name, subset, split)], [])
    else:
        folder = unpacked(name, cache) if os.path.isfile(name) else name
        files, unread = files_of_split(names_in(folder), Path(folder, CARD), subset, split)
    found = _joined([Fetched([], unread), *(_file(os.path.join(folder, one), None, split, cache) for one in files)])
    return replace(found, shards=[replace(one, name=one.name.replace(folder, name, 1)) for one in found.shards])


def _download_split(name: str, subset: str | None, split: str) -> tuple[str, list[str], list[str]]:
    """Fetches the dataset card, and then only the files that it assigns to the split."""
    import datasets
    from huggingface_hub import get_cached_repo_tree, snapshot_download

    offline = datasets.config.HF_HUB_OFFLINE  # which HF_DATASETS_OFFLINE sets too
    download = partial(snapshot_download, name, repo_type="dataset", local_files_only=offline)
    folder = Path(download(allow_patterns=[CARD]))  # named after its commit
    names = [file.path for file in get_cached_repo_tree(name, repo_type="dataset", revision=folder.name)]
    files, unread = files_of_split(names, folder / CARD, subset, split)
    download(revision=folder.name, allow_patterns=list(map(glob.escape, files)))
    return str(folder), files, unread


def _loaded_before(name: str, subset: str | None, split: str) -> Shard:
    """What `load_dataset` left in its cache, for a site that cannot reach the hub."""
    import datasets

    rows = datasets.load_dataset(name, subset, split=split)
    if rows.info.builder_name not in ("parquet", "arrow"):
        raise ValueError("only a copy with guessed types is cached; fetch it with `hf download --repo-type dataset`")
    return Shard.of(name, "arrow", [file["filename"] for file in rows.cache_files])


def _saved_to_disk(folder: str, subset: str | None, split: str) -> Shard:
    import datasets

    rows = datasets.load_from_disk(folder)
    if subset or split not in (rows if isinstance(rows, dict) else ("train", "test")):
        raise ValueError("save_to_disk stored none by that name")
    files = (rows[split] if isinstance(rows, dict) else rows).cache_files
    return Shard.of(folder, "arrow", [file["filename"] for file in files])


def _joined(parts: list[Fetched]) -> Fetched:
    return Fetched([shard for one in parts for shard in one.shards], sorted({n for one in parts for n in one.unread}))


@contextmanager
def _optional_locks() -> Iterator[None]:
    """Lets Hugging Face's caches work without flock.

    Some Lustre and NFS mounts have no flock, and Hugging Face's caches insist on it.
    """
    real = fcntl.flock

    def flock(file: Any, operation: int, /) -> None:
        try:
            real(file, operation)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK):
                raise

    fcntl.flock = flock
    try:
        yield
    finally:
        fcntl.flock = real


def _gist(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
