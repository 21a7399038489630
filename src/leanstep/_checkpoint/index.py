"""A part's index, which says where each block of each tensor lies, and reading by it."""

import io
import json
import pickle
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._checkpoint.manifest import Listing, damaged, file_name, understanding

NAME = "index.json"

#: The dtypes by name. A name in a file is never looked up anywhere else.
DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}


class Extent(NamedTuple):
    """A run of bytes in one of a part's files."""

    file: str
    start: int
    length: int
    crc: int | None  # None in format 1, which has one for each file instead


class Block(NamedTuple):
    """Consecutive rows of a tensor, as `torch.save` writes them. A 0-d tensor has no rows."""

    rows: range
    extent: Extent


class Stored(NamedTuple):
    """A tensor in a part."""

    shape: torch.Size
    dtype: torch.dtype
    blocks: list[Block]


@dataclass
class Part:
    """A base or an increment.

    Attributes:
        notes: Where all that isn't a dense tensor lies.
        files: The length of each file.
        extents: Everything that has a checksum.
        follows: The directory of the part before, if this is an increment.
        tables: How each table that is saved by rows was saved: see `records.Record`.
        schedules: The formulas of each schedule: see `schedule.py`.
    """

    directory: Path
    tensors: dict[str, Stored]
    notes: Extent
    files: dict[str, int]
    extents: list[Extent]
    follows: str | None = None
    tables: dict[str, Any] = field(default_factory=dict)
    schedules: list[Any] = field(default_factory=list)

    def encode(self) -> bytes:
        tensors = {
            key: {
                "shape": shape,
                "dtype": str(dtype).removeprefix("torch."),
                "blocks": [[len(rows), *extent] for rows, extent in blocks],
            }
            for key, (shape, dtype, blocks) in self.tensors.items()
        }
        content = {
            "directory": self.directory.name,
            "follows": self.follows,
            "files": self.files,
            "notes": self.notes,
            "tensors": tensors,
            "tables": self.tables,
            "schedules": self.schedules,
        }
        return json.dumps(content, separators=(",", ":")).encode()

    def read(self, key: str, block: Block) -> Tensor:
        """Return a block of a tensor, in host memory."""
        shape, dtype, _ = self.tensors[key]
        rows = self._load(block.extent)
        wanted = (len(block.rows), *shape[1:]) if shape else ()
        found = (rows.shape, rows.dtype, rows.layout) if isinstance(rows, Tensor) else None
        if found != (wanted, dtype, torch.strided):
            raise damaged(self.directory / block.extent.file, f"doesn't hold {key} as listed")
        return rows.detach()

    def read_all(self, key: str) -> Iterator[Tensor]:
        return (self.read(key, block) for block in self.tensors[key].blocks)

    def read_notes(self) -> dict[str, Any]:
        return self._load(self.notes)

    def _load(self, extent: Extent) -> Any:
        file = self.directory / extent.file
        with file.open("rb") as stream:
            stream.seek(extent.start)
            content = stream.read(extent.length)
        try:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise damaged(file, "holds something other than tensors and plain values") from error

    def check_lengths(self) -> None:
        for name, length in self.files.items():
            _check_length(self.directory / name, length)

    def verify(self, extents: Iterable[Extent]) -> None:
        """Raise `ValueError` unless these bytes are as they were saved."""
        for name, start, length, crc in extents:
            found = 0
            with (self.directory / name).open("rb") as stream:
                stream.seek(start)
                while piece := stream.read(min(length, 2**20)):
                    found, length = zlib.crc32(piece, found), length - len(piece)
            if found != crc:
                raise damaged(self.directory / name, "has changed since it was saved")


def _check_length(file: Path, length: int) -> None:
    if not file.is_file():
        raise damaged(file, "is missing")
    if (found := file.stat().st_size) != length:
        raise damaged(file, f"has {found} bytes, not the {length} that were saved")


def read_listed(path: Path, listing: Listing, name: str) -> bytes:
    """Return a file that the manifest lists, if it is as it was saved."""
    file = path / listing.directory / name
    if name not in listing.files:
        raise damaged(file, "is not listed in the manifest")
    length, crc = listing.files[name]
    _check_length(file, length)
    if zlib.crc32(content := file.read_bytes()) != crc:
        raise damaged(file, "has changed since it was saved")
    return content


def extent_in(files: dict[str, int], name: str, start: int, length: int, crc: int | None) -> Extent:
    """Check what an index says of an extent."""
    if not (type(start) is type(length) is int and 0 <= start <= start + length <= files[name]):
        raise ValueError(f"{length} bytes from {start} on don't lie within {name}")
    return Extent(name, start, length, crc)


def stored(shape: Iterable[int], dtype: str, blocks: Iterable[tuple[int, Extent]]) -> Stored:
    """Check what an index says of a tensor. Its blocks are in order, each with its length."""
    size, laid, end = torch.Size(shape), [], 0
    for rows, extent in blocks:
        laid.append(Block(range(end, end := end + rows), extent))
    gaps = sum(len(block.rows) for block in laid) != end or end != (size[0] if size else 0)
    if not laid or gaps or min(size, default=0) < 0:
        raise ValueError(f"the blocks don't make up a tensor of shape {tuple(size)}")
    return Stored(size, DTYPES[dtype], laid)


def open_part(path: Path, listing: Listing, follows: str | None) -> Part:
    """Read the index of a part, which must have been saved right after the part `follows`."""
    file, encoded = path / listing.directory / NAME, read_listed(path, listing, NAME)
    with understanding(file):
        content = json.loads(encoded)
        files = {file_name(name): int(length) for name, length in content["files"].items()}
        tensors = {}
        for key, entry in content["tensors"].items():
            blocks = [(rows, extent_in(files, *extent)) for rows, *extent in entry["blocks"]]
            tensors[key] = stored(entry["shape"], entry["dtype"], blocks)
        notes = extent_in(files, *content["notes"])
        place = content["directory"], content["follows"]
        by_rows = dict(content["tables"]), list(content["schedules"])
    if place != (listing.directory, follows):
        raise damaged(file, f"is out of place: it was saved as {place[0]}, after {place[1]}")
    extents = [notes, *(block.extent for tensor in tensors.values() for block in tensor.blocks)]
    others = {name: digest for name, digest in listing.files.items() if name != NAME}
    extents += [Extent(name, 0, *digest) for name, digest in others.items()]
    files |= {name: length for name, (length, _) in others.items()}
    return Part(file.parent, tensors, notes, files, [*dict.fromkeys(extents)], follows, *by_rows)
