"""The one small file that lists a checkpoint's parts. Replacing it publishes a save.

`checkpoint.json` has the `format`, the `parts` of the last save, and the `earlier` saves that are
kept, newest first. Each of those has the number of parts `shared` with the save after it, and its
other `parts`.

A save writes a new part beside the old ones, under a name of its own, so two saves never disturb
each other and the later one wins. Only removing parts needs care: see `_tidy`.
"""

import contextlib
import errno
import itertools
import json
import os
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from leanstep._checkpoint import claim
from leanstep._checkpoint.location import Local, Location
from leanstep.distributed._group import LostPeerError

FORMAT = 3

#: Torch's own index, which every base has. Only format 1 needs it.
TORCH_INDEX = ".metadata"

_NAME = "checkpoint.json"
_PART = re.compile(r"data-[0-9a-f]{16}(-[0-9]+-[0-9a-f]{16})?")


class Listing(NamedTuple):
    """What the manifest says of a part."""

    directory: str
    #: The length and CRC-32 of its index files, or in format 1 of all its files.
    files: dict[str, tuple[int, int]]
    size: int = 0  # its bytes on disk
    work: int = 0  # how long it takes to load: see compaction.py


def damaged(file: Location, fault: str) -> ValueError:
    return ValueError(
        f"load: {file} {fault}. The checkpoint is damaged: use another copy. Nothing was changed."
    )


@contextlib.contextmanager
def understanding(file: Location) -> Iterator[None]:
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


def is_base(directory: str) -> bool:
    return directory.count("-") == 1


def read(path: Location) -> list[list[Listing]]:
    """Return the chain of each save that is kept, newest first, without looking at the parts."""
    try:
        encoded = (path / _NAME).read()
    except (FileNotFoundError, NotADirectoryError):
        return []
    with understanding(path / _NAME):
        content = json.loads(encoded)
        version = content["format"]
        if version in range(1, FORMAT + 1):
            saves = [[*map(_listing, [content] if version == 1 else content["parts"])]]
            for save in content.get("earlier", []):
                saves.append([*saves[-1][: save["shared"]], *map(_listing, save["parts"])])
            if not all(saves):
                raise ValueError("a save has no parts")
            return saves
    raise ValueError(
        f"load: {path} has format {version!r}, and this version of leanstep reads formats up to "
        f"{FORMAT}. Upgrade leanstep. Nothing was changed."
    )


def _listing(content: dict[str, Any]) -> Listing:
    fields = {key: value for key, value in content.items() if key in Listing._fields}
    directory, files, size, work = Listing(**fields)
    if not _PART.fullmatch(directory):
        raise ValueError(f"no save makes a directory named {directory!r}")
    files = {file_name(name): (int(length), int(crc)) for name, (length, crc) in files.items()}
    return Listing(directory, files, int(size), int(work))


def _encode(saves: list[list[Listing]]) -> bytes:
    earlier = []
    for newer, older in itertools.pairwise(saves):
        shared = sum(a == b for a, b in zip(newer, older, strict=False))
        earlier.append({"shared": shared, "parts": [part._asdict() for part in older[shared:]]})
    parts = [part._asdict() for part in saves[0]]
    return json.dumps({"format": FORMAT, "parts": parts, "earlier": earlier}).encode() + b"\n"


def choose(path: Location, back: int) -> list[Listing]:
    """Return the chain of one of the saves that are kept."""
    if not (saves := read(path)):
        raise FileNotFoundError(
            f"load: there is no {path / _NAME}, so no save to {path} has finished. Pass the path "
            "that was given to save. Nothing was changed."
        )
    if back >= len(saves):
        raise ValueError(
            f"load: back={back} needs {back + 1} saves, and {path} keeps {len(saves)}. Pass a "
            "smaller `back`, or save with a larger `keep`. Nothing was changed."
        )
    return saves[back]


@contextlib.contextmanager
def writing(path: Location, since: Collection[str]) -> Iterator[list[Listing]]:
    """Hold a claim for one save, and tidy up after it.

    Return the chain that it may extend: of the saves kept, the newest that ends in one of `since`.
    """
    is_new = isinstance(path, Local) and not path.path.exists()
    path.make_directory()
    _tidy(path)  # A job that keeps dying during its saves would fill the disk.
    is_settled = True
    try:
        with claim.claimed(path, "saving"):
            try:
                chain = next((save for save in read(path) if save[-1].directory in since), [])
            except ValueError as error:
                raise ValueError(
                    f"save: {path / _NAME} is not a checkpoint that this version of leanstep can "
                    "read, so it won't be replaced. Remove it, or choose another path."
                ) from error
            yield chain if _is_complete(path, chain) else []
    except (LostPeerError, UnconfirmedError):  # Writes may be under way. The next save tidies.
        is_settled = False
        raise
    finally:
        if is_settled:
            _tidy(path)
        if is_new:
            with contextlib.suppress(OSError):  # It stays unless it is empty.
                os.rmdir(str(path))


class UnconfirmedError(OSError):
    """A store hasn't confirmed the write that publishes a save, and may yet carry it out."""


def _is_complete(path: Location, chain: Sequence[Listing]) -> bool:
    """Tell whether every part still has the bytes that it was saved with, by their number."""
    sizes = path.sizes(part.directory for part in chain)
    return all(
        sum(size for name, size in sizes[part.directory].items() if not name.startswith("."))
        == part.size - part.files.get(TORCH_INDEX, (0, 0))[0]
        for part in chain
    )


def new_part(path: Location, chain: Sequence[Listing]) -> str:
    """Make the directory of a part that is to follow `chain`, and return its name.

    No name is ever given twice, so a name stands for one state of one run.
    """
    start = f"{chain[0].directory}-{len(chain):04}" if chain else "data"
    name = f"{start}-{secrets.token_hex(8)}"
    (path / name).make_directory()
    return name


def publish(path: Location, chain: Sequence[Listing], keep: int) -> None:
    """Make a chain whose last part is new the checkpoint, in one atomic step."""
    if not _is_complete(path, chain):
        raise FileNotFoundError(
            f"save: rank 0 can't see all of {path / chain[-1].directory} and the parts before it. "
            "Save to a place that all ranks share, and remove nothing there during a save. The "
            "previous checkpoint is unchanged."
        )
    with claim.alone(path):
        content = _encode([[*chain], *read(path)][:keep])
        try:
            (path / _NAME).replace(content, path / chain[-1].directory)
        except Exception as error:
            if isinstance(path, Local):
                raise
            raise UnconfirmedError(
                errno.EIO,
                f"save: the store didn't confirm {path / _NAME} ({error}), so that is the previous "
                "checkpoint or this one, whole. Save again",
            ) from error


def _tidy(path: Location) -> None:
    """Remove the parts that no save lists, or can come to list.

    The manifest is the same before and after the claims are listed. So at that moment it was
    current and no save was under way, and any later one builds only on its parts and on new ones.
    """
    with contextlib.suppress(Exception):  # No save fails for this. The next one tries again.
        parts, saves = {*filter(_PART.fullmatch, path.names())}, read(path)
        unlisted = parts - {part.directory for chain in saves for part in chain}
        claims = claim.purposes(path)
        if unlisted and "saving" not in claims and read(path) == saves:
            if saves:  # The save that replaced these parts may have died before it was durable.
                path.sync()
            for part in unlisted:
                with contextlib.suppress(OSError):
                    (path / part).remove()
