"""Opens the parts of one save for a load, while other saves may be replacing them."""

from leanstep._checkpoint import index, manifest, records, torch_index
from leanstep._checkpoint.index import Part
from leanstep._checkpoint.location import Location
from leanstep._checkpoint.manifest import Listing
from leanstep._checkpoint.reader import Reader
from leanstep._checkpoint.records import Record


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

    def is_kept(self) -> bool:
        """Tell whether the checkpoint still has this save. If not, its files may be gone."""
        return any(self._listings[-1] in chain for chain in manifest.read(self.path))
