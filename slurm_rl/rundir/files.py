"""Reading and writing on a shared file system: no locks, whole files or none, and no trust in cached look-ups."""

import errno
import json
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def write(
    path: Path, content: str | bytes | list[bytes | memoryview], *, mode: int = 0o666, durable: bool = True
) -> None:
    """Readers see the old file or the whole new one. Only a durable file is whole after a crash of the machine too."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            content = content.encode() if isinstance(content, str) else content
            file.writelines(content if isinstance(content, list) else [content])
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


def names(folder: Path, *, hidden: bool = False) -> list[str]:
    """What a folder holds now. Asking also makes this node forget which names it had found missing there."""

    def attempt() -> list[str]:
        try:
            return _listing(folder)
        except FileNotFoundError:
            if not exists(folder):
                raise
            return _listing(folder)

    return [name for name in _patiently(attempt, {errno.ESTALE}) if hidden or not name.startswith(".")]


def exists(path: Path) -> bool:
    """`Path.exists` for what another node makes: NFS may remember for minutes that a name is missing."""
    try:
        return path.name in names(path.parent, hidden=True)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except PermissionError:  # a folder that may be entered, but not listed
        return os.path.exists(path)


def read(path: Path) -> bytes:
    """For a file that is known to exist, although this node may not have noticed yet."""

    def attempt() -> bytes:
        try:
            with path.open("rb") as file:
                _drop_cache(file.fileno())
                content, replaced = file.read(), os.fstat(file.fileno()).st_nlink == 0
            return path.read_bytes() if replaced else content  # an NFS server keeps a replaced file for some seconds
        except FileNotFoundError:
            names(path.parent)
            raise

    return _patiently(attempt, {errno.ESTALE, errno.ENOENT})


def read_json(path: Path) -> Any:
    return json.loads(read(path))


def _listing(folder: Path) -> list[str]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _drop_cache(handle)
        return os.listdir(handle)
    finally:
        os.close(handle)


def _drop_cache(handle: int) -> None:
    """Makes the next read ask the file server.

    With `nocto`, NFS does not ask otherwise. Without, it trusts its copy for as long as the time of the last change is
    the same, which it is for good after two changes within one tick of the server's clock.
    """
    os.posix_fadvise(handle, 0, 0, os.POSIX_FADV_DONTNEED)


def _patiently[T](action: Callable[[], T], passing: set[int]) -> T:
    for pause in (0.01, 0.1, 0.5, 1, 2, 5):
        try:
            return action()
        except OSError as error:
            if error.errno not in passing:
                raise
            time.sleep(pause)
    return action()
