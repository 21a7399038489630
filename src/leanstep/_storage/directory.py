"""The directory in which one table keeps its working files."""

import errno
import gc
import os
import secrets
import weakref
from pathlib import Path

import filelock

from leanstep._storage.files import File

_SUFFIX = ".leanstep-rows"


class Directory:
    """Locks a directory until this object dies. No file in it is worth keeping after that."""

    def __init__(self, path: Path) -> None:
        self.path, self._owner = path.absolute(), os.getpid()
        self.path.mkdir(parents=True, exist_ok=True)
        refuse_others(self.path, f"*{_SUFFIX}")
        lock_file = self.path / f"lock{_SUFFIX}"
        lock = _lock(lock_file)
        weakref.finalize(self, _unlock, lock, lock_file, lock_file.stat(), self._owner)
        for left in set(self.path.glob(f"*{_SUFFIX}")) - {lock_file}:  # by a killed process
            left.unlink(missing_ok=True)

    def check_process(self) -> None:
        if self._owner != os.getpid():
            raise RuntimeError(
                f"The table's files in {self.path} belong to another process, from which this one "
                "was forked, and which may be changing them. Use and save the table in that one, "
                "or give this one a table of its own, from a checkpoint."
            )

    def new_file(self, name: str) -> File:
        """Return an empty file, which is deleted with the object."""
        file = File(self.path / f"{name}-{secrets.token_hex(4)}{_SUFFIX}", "x+b")
        weakref.finalize(file, _delete, file.close, file.path, self._owner)
        return file


def _lock(path: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(path, timeout=0, thread_local=False)
    for is_last_try in (False, True):
        try:
            lock.acquire()
            break
        except filelock.Timeout:
            if is_last_try:
                raise OSError(
                    errno.EBUSY,
                    f"Another table is using {path.parent}. Give each table a directory of its "
                    "own, or delete the other table and its optimizer. Nothing was changed",
                ) from None
            gc.collect()  # The other table may be garbage.
    return lock


def _unlock(lock: filelock.BaseFileLock, path: Path, made: os.stat_result, owner: int) -> None:
    if os.getpid() == owner:
        # By now the path may lead to another table's lock. Windows deletes one on release.
        if os.name == "posix" and path.exists() and os.path.samestat(path.stat(), made):
            path.unlink()
        lock.release()


def _delete(close: "weakref.finalize[[], File]", path: Path, owner: int) -> None:
    close()
    if os.getpid() == owner:
        path.unlink(missing_ok=True)


def is_working_space(path: Path) -> bool:
    """Tell whether a directory holds a table's working files."""
    return any(path.glob(f"*{_SUFFIX}"))


def refuse_others(path: Path, pattern: str) -> None:
    """Raise `FileExistsError` if a directory holds anything whose name doesn't fit a pattern."""
    others = [e.name for e in path.iterdir() if not e.match(pattern) and e.name != "lost+found"]
    if others:
        raise FileExistsError(
            errno.EEXIST,
            f"{path} holds other files, such as {min(others)!r}. A table's directory is its "
            "working space, so give it a new or empty one. Nothing was changed",
        )
