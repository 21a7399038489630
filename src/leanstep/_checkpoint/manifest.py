"""The one small file that lists a checkpoint's parts. Replacing it publishes a save.

A save writes a new part beside the old ones, which are removed only after the switch, and only
once no `load` is reading them.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from leanstep._checkpoint import claim
from leanstep._storage.directory import is_working_space

FORMAT = 2

#: Torch's own index, which every base has. A `load` locks it, and so keeps the whole chain.
TORCH_INDEX = ".metadata"

_NAME = "checkpoint.json"
_PART = re.compile(r"data-(?P<base>[0-9a-f]{16})(?P<increment>-[0-9]+-[0-9a-f]{16})?")

#: How file systems say that they can't lock, or can't sync a directory.
_UNSUPPORTED = {
    errno.EACCES,
    errno.EBADF,
    errno.EINVAL,
    errno.ENOLCK,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    524,  # Linux's ENOTSUPP, which some cluster file systems let out
}


class Listing(NamedTuple):
    """What the manifest says of a part."""

    directory: str
    #: The length and CRC-32 of its index files, or in format 1 of all its files.
    files: dict[str, tuple[int, int]]
    size: int = 0  # its bytes on disk
    work: int = 0  # how long it takes to load, as the bytes of a base that take as long


class Manifest(NamedTuple):
    format: int
    parts: list[Listing]


def damaged(file: Path, fault: str) -> ValueError:
    return ValueError(
        f"load: {file} {fault}. The checkpoint is damaged: use another copy. Nothing was changed."
    )


@contextlib.contextmanager
def understanding(file: Path) -> Iterator[None]:
    """Take any error in making sense of a file's content for damage."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(file, f"can't be understood ({error!r})") from error


def file_name(name: str) -> str:
    """Return a name that a checkpoint lists, unless it leads out of its directory."""
    if not re.fullmatch(r"\.?\w[\w.-]*", name):
        raise ValueError(f"no save makes a file named {name!r}")
    return name


def read(path: Path) -> Manifest:
    """Read the manifest, without looking at the parts that it lists."""
    file = path / _NAME
    if not file.is_file():
        raise FileNotFoundError(
            f"load: there is no {file}, so no save to {path} has finished. Pass the path that was "
            "given to save. Nothing was changed."
        )
    with understanding(file):
        content = json.loads(file.read_bytes())
        version = content["format"]
        if version in (1, FORMAT):
            base, *increments = map(_listing, [content] if version == 1 else content["parts"])
            return Manifest(version, [base, *increments])
    raise ValueError(
        f"load: {path} has format {version!r}, and this version of leanstep reads formats up to "
        f"{FORMAT}. Upgrade leanstep. Nothing was changed."
    )


def _listing(content: dict[str, Any]) -> Listing:
    directory, files, size, work = Listing(**{k: v for k, v in content.items() if k != "format"})
    if not _PART.fullmatch(directory):
        raise ValueError(f"no save makes a directory named {directory!r}")
    files = {file_name(name): (int(length), int(crc)) for name, (length, crc) in files.items()}
    return Listing(directory, files, int(size), int(work))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Manifest]:
    """Read the manifest, and keep saves from removing its parts meanwhile."""
    manifest = read(path)
    while True:
        base = manifest.parts[0].directory
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):  # It was replaced, or is damaged.
                file = stack.enter_context((path / base / TORCH_INDEX).open("rb"))
                stack.enter_context(_locked(file.fileno(), shared=True))
            manifest = read(path)
            if manifest.parts[0].directory == base:
                yield manifest
                return


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Manifest | None]:
    """Make the directory, wait for any other save to it, and return its manifest, if it has one."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(
            f"save: {path} is a file, and a checkpoint is a directory. Choose another path."
        )
    if is_working_space(path):  # Its table holds the lock that a save would wait for.
        raise ValueError(
            f"save: {path} is a dynamic table's `directory`, which is its working space. Choose "
            "a path outside it."
        )
    with contextlib.ExitStack() as stack:
        if not path.exists():
            path.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_if_empty, path)
            _sync(path.parent)
        is_locked = False
        if os.name == "posix":
            is_locked = stack.enter_context(_locked(stack.enter_context(_opened(path))))
        if not is_locked:  # Another save would take this one's part for leftovers, and remove it.
            stack.enter_context(claim.claimed(path))
        try:
            manifest = tidy(path)  # A job that keeps dying during its saves would fill the disk.
        except ValueError as error:
            raise ValueError(
                f"save: {path / _NAME} is not a checkpoint that this version of leanstep can "
                "read, so it won't be replaced. Remove it, or choose another path."
            ) from error
        yield manifest


def is_complete(path: Path, chain: Sequence[Listing]) -> bool:
    """Tell whether every part still has the bytes that it was saved with, by their number."""
    sizes = ([file.stat().st_size for file in (path / part.directory).glob("*")] for part in chain)
    return [*map(sum, sizes)] == [part.size for part in chain]


def new_part(path: Path, chain: Sequence[Listing]) -> str:
    """Make the directory of a part that is to follow `chain`, and return its name.

    No name is ever given twice, so a name stands for one state of one run.
    """
    start = f"{chain[0].directory}-{len(chain):04}" if chain else "data"
    name = f"{start}-{secrets.token_hex(8)}"
    (path / name).mkdir()
    return name


def publish(path: Path, chain: Sequence[Listing]) -> None:
    """Make a chain whose last part is new the checkpoint, in one atomic step."""
    draft = path / chain[-1].directory / _NAME
    with draft.open("w", encoding="utf-8") as stream:
        print(json.dumps({"format": FORMAT, "parts": [p._asdict() for p in chain]}), file=stream)
        stream.flush()
        os.fsync(stream.fileno())
    _sync(draft.parent)
    _sync(path)
    draft.replace(path / _NAME)
    _sync(path)
    tidy(path)


def tidy(path: Path) -> Manifest | None:
    """Remove the parts of unfinished saves, and of replaced chains that nobody is reading."""
    manifest = read(path) if (path / _NAME).exists() else None
    listed = [part.directory for part in manifest.parts] if manifest else []
    for entry in path.glob("data-*"):
        if entry.name not in listed and (match := _PART.fullmatch(entry.name)):
            base = f"data-{match['base']}"
            if base in listed or not _is_being_read(path / base):
                shutil.rmtree(entry, ignore_errors=True)
    return manifest


def _is_being_read(base: Path) -> bool:
    try:
        with (base / TORCH_INDEX).open("r+b") as file, _locked(file.fileno(), wait=False):
            pass
        (base / TORCH_INDEX).unlink()  # Windows refuses this while the file is open elsewhere.
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()


@contextlib.contextmanager
def _opened(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


@contextlib.contextmanager
def _locked(descriptor: int, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Hold a lock that the system releases if the process is killed. Tell whether it has any."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    is_locked = False
    with _where_supported():
        fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
        is_locked = True
    try:
        yield is_locked
    finally:
        with _where_supported():  # Closing isn't enough, if a forked child has the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def _sync(directory: Path) -> None:
    """Have a directory's entries survive a power cut, where the system offers that."""
    with _where_supported(), _opened(directory) as descriptor:
        os.fsync(descriptor)
