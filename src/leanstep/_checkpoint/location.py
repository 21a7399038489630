"""Where a checkpoint's files are: on a mounted file system, or in a store that fsspec reaches."""

import abc
import contextlib
import errno
import itertools
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from leanstep._storage.directory import is_working_space

#: `Path` makes one slash of a URL's two. A single letter before the colon is a drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(?P<chained>::[A-Za-z0-9+.-]+)*:(?P<slashes>//|[/\\])")

#: How file systems say that they can't sync a directory. 524 is Linux's own ENOTSUPP.
_UNSUPPORTED = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, 524}


def locate(caller: str, path: str | os.PathLike[str]) -> "Location":
    text = os.fsdecode(path)
    if (url := _URL.match(text)) is None:
        return Local(Path(text if os.path.exists(text) else os.path.expanduser(text)).absolute())
    if url["chained"] or url["slashes"] != "//":
        raise ValueError(
            f"{caller}: {text!r} is a URL that is chained, or has lost a slash to `Path`. Pass a "
            "plain string, such as 's3://bucket/run'. Nothing was changed."
        )
    store, key = fsspec.url_to_fs(text)
    is_local = isinstance(store, LocalFileSystem)
    return Local(Path(key)) if is_local else Remote(store, key.rstrip("/"))


class Location(abc.ABC):
    """A file or a directory, which need not exist."""

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @property
    def name(self) -> str:
        return os.path.basename(str(self))

    @abc.abstractmethod
    def names(self) -> list[str]:
        """List a directory as it is now."""

    @abc.abstractmethod
    def sizes(self, directories: Iterable[str]) -> dict[str, dict[str, int]]:
        """Return the length of each file in some of the directories in this one."""

    @abc.abstractmethod
    def read(self, start: int | None = None, end: int | None = None) -> bytes: ...

    @abc.abstractmethod
    def create(self) -> BinaryIO: ...

    @abc.abstractmethod
    def replace(self, content: bytes, scratch: "Location") -> None:
        """Write a file atomically, once the `scratch` directory beside it is durable."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove a file, or a directory with its files."""

    def make_directory(self) -> None:  # noqa: B027  An object store has none.
        """Make a directory and its parents, durably."""

    def sync(self) -> None:  # noqa: B027
        """Have a directory's entries survive a power cut, where the system offers that."""

    def write_back(self, stream: BinaryIO, start: int) -> None:  # noqa: B027
        """Have a stream's bytes from `start` on set off for the disk, without waiting."""

    def commit(self, stream: BinaryIO) -> None:
        """Close the stream from `create`, once its content is durable."""
        stream.close()

    def write(self, content: bytes) -> None:
        with self.create() as stream:
            stream.write(content)
            self.commit(stream)


@dataclass(frozen=True)
class Local(Location):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Local":
        return Local(self.path / name)

    def names(self) -> list[str]:
        return os.listdir(self.path)

    def sizes(self, directories: Iterable[str]) -> dict[str, dict[str, int]]:
        return {
            name: {f.name: f.stat().st_size for f in (self.path / name).glob("*") if f.is_file()}
            for name in directories
        }

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        with self.path.open("rb") as stream:
            first = stream.seek(start or 0)
            return stream.read(-1 if end is None else end - first)

    def create(self) -> BinaryIO:
        return self.path.open("xb")

    def replace(self, content: bytes, scratch: Location) -> None:
        draft = self.path.parent / scratch.name / self.name
        Local(draft).write(content)
        scratch.sync()
        draft.replace(self.path)
        Local(self.path.parent).sync()

    def remove(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path)
        else:
            self.path.unlink()

    def make_directory(self) -> None:
        if self.path.is_file():
            raise NotADirectoryError(
                f"save: {self} is a file, and a checkpoint is a directory. Choose another path."
            )
        if is_working_space(self.path):
            raise ValueError(
                f"save: {self} is a dynamic table's `directory`, which is its working space. "
                "Choose a path outside it."
            )
        missing = [*itertools.takewhile(lambda p: not p.exists(), [self.path, *self.path.parents])]
        self.path.mkdir(parents=True, exist_ok=True)
        for directory in missing:
            Local(directory.parent).sync()

    def write_back(self, stream: BinaryIO, start: int) -> None:
        if hasattr(os, "posix_fadvise"):  # Linux starts to write dirty pages, and drops none.
            os.posix_fadvise(stream.fileno(), start, 0, os.POSIX_FADV_DONTNEED)

    def commit(self, stream: BinaryIO) -> None:
        stream.flush()
        os.fsync(stream.fileno())
        stream.close()

    def sync(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
                os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise


@dataclass(frozen=True)
class Remote(Location):
    """A key in an object store, where writing one object is atomic and durable."""

    store: Any
    key: str

    def __str__(self) -> str:
        return self.store.unstrip_protocol(self.key)

    def __truediv__(self, name: str) -> "Remote":
        return Remote(self.store, f"{self.key}/{name}")

    def names(self) -> list[str]:
        self.store.invalidate_cache(self.key)
        return [os.path.basename(key.rstrip("/")) for key in self.store.ls(self.key, detail=False)]

    def _files(self) -> dict[str, Any]:
        self.store.invalidate_cache(self.key)
        return self.store.find(self.key, detail=True)

    def sizes(self, directories: Iterable[str]) -> dict[str, dict[str, int]]:
        sizes: dict[str, dict[str, int]] = {name: {} for name in directories}
        within = self / next(iter(sizes)) if len(sizes) == 1 else self
        for key, facts in within._files().items() if sizes else ():
            directory, _, name = key.removeprefix(f"{self.key}/").partition("/")
            sizes.get(directory, {})[name] = facts["size"]
        return sizes

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        self.store.invalidate_cache(self.key)
        return self.store.cat_file(self.key, start=start, end=end)

    def create(self) -> BinaryIO:
        return self.store.open(self.key, "wb")

    def replace(self, content: bytes, scratch: Location) -> None:
        self.store.pipe_file(self.key, content)

    def remove(self) -> None:
        for key in self._files():  # `rm` would take brackets in a name for a pattern.
            self.store.rm_file(key)
