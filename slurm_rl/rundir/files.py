"""Reading and writing on a shared file system: no locks, whole files or none, and no trust in cached look-ups."""

import errno
import json
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def write(path: Path, content: str | bytes, *, mode: int = 0o666, durable: bool = True) -> None:
    """Readers see the old file or the whole new one. Only a durable file is whole after a crash of the machine too."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None  # a failed write names no file
    draft.replace(path)


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync_folder(folder: Path) -> None:
    """Makes the renames in it outlast a crash of the machine."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):  # some file systems have no such call
            raise OSError(error.errno, error.strerror, str(folder)) from None
    finally:
        os.close(handle)


def write_json(path: Path, content: Any) -> None:
    write(path, json.dumps(content) + "\n")


def names(folder: Path) -> list[str]:
    """NFS may remember for a minute that a name is missing, but it checks a listing with the server."""
    return [name for name in _patiently(lambda: os.listdir(folder), {errno.ESTALE}) if not name.startswith(".")]


def read(path: Path) -> bytes:
    """For a file that is known to exist, although this node may not have noticed yet."""

    def attempt() -> bytes:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            os.listdir(path.parent)  # drops the cached "no such file"
            raise

    return _patiently(attempt, {errno.ESTALE, errno.ENOENT})


def read_json(path: Path) -> Any:
    return json.loads(read(path))


def _patiently[T](action: Callable[[], T], passing: set[int]) -> T:
    for pause in (0.01, 0.1, 0.5, 1, 2, 5):
        try:
            return action()
        except OSError as error:
            if error.errno not in passing:
                raise
            time.sleep(pause)
    return action()
