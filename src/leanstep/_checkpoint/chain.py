"""Opens the parts of one save for a load, while other saves may be replacing them."""

import contextlib
import errno
from collections.abc import Callable
from typing import TypeVar

from leanstep._checkpoint import index, manifest, records, torch_index
from leanstep._checkpoint.index import Part
from leanstep._checkpoint.location import Location
from leanstep._checkpoint.manifest import Listing
from leanstep._checkpoint.reader import Reader
from leanstep._checkpoint.records import Record
from leanstep.distributed import _group

_T = TypeVar("_T")
_ATTEMPTS = 100


class Chain:
    """A checkpoint's parts. Each is opened when it is first needed, which may be never."""

    def __init__(self, path: Location, listings: list[Listing], reader: Reader) -> None:
        self.path, self._listings, self._reader = path, listings, reader
        self.names = [part.directory for part in listings]
        self.last = len(self.names) - 1
        self._opened: dict[int, tuple[Part, dict[str, Record]]] = {}

    def _open(self, number: int) -> tuple[Part, dict[str, Record]]:
        if number not in self._opened:
            listing, follows = self._listings[number], self.names[number - 1] if number else None
            if index.NAME in listing.files:
                part = index.open_part(self.path, listing, follows)
            else:
                part = torch_index.open_format_1(self.path, listing)
            part.attach(self._reader, self.path.sizes([listing.directory])[listing.directory])
            self._opened[number] = part, records.read(part)
        return self._opened[number]

    def part(self, number: int) -> Part:
        return self._open(number)[0]

    def records(self, number: int) -> dict[str, Record]:
        return self._open(number)[1]


def open_chain(
    stack: contextlib.ExitStack, path: Location, back: int, prepare: Callable[[Chain], _T]
) -> _T:
    """Return `prepare(chain)`, and start again if a save removes the chain meanwhile.

    Every rank must call this. `prepare` must overwrite nothing, and fail on all ranks or on none.
    What it has verified stays readable until `stack` is closed.
    """
    for _ in range(_ATTEMPTS):
        with contextlib.ExitStack() as held:
            listings = _group.from_leader("load", held.enter_context, manifest.reading(path, back))
            try:
                prepared = prepare(Chain(path, listings, held.enter_context(Reader())))
            except (ValueError, OSError):
                saves = _group.from_leader("load", manifest.read, path)
                if any(listings[-1] in chain for chain in saves):
                    raise
            else:
                stack.push(held.pop_all())
                return prepared
    raise OSError(
        errno.EBUSY,
        f"load: saves replaced {path} before it could be read, {_ATTEMPTS} times in a row. Save "
        "with a larger `keep`, or less often. Nothing was changed",
    )
