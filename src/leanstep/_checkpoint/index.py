"""A part's index, which says where each block of each tensor lies, and reading by it.

`index.json` has the part's `format`, its own `directory` and the one that it `follows`, the lengths
of its `files`, where its `notes` lie, how its `tables` were saved, the formulas of its `schedules`,
and its `tensors`. Each tensor has a shape, a dtype and blocks: `[rows, file, start, length,
checksum, offset]`. The checksum is XXH3-64, and the numbers lie at the offset, as in memory. In
format 2 the checksum is CRC-32, there is no offset, and a block is read with `torch.load`.
"""

import ctypes
import io
import json
import pickle
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from leanstep._checkpoint.location import Location
from leanstep._checkpoint.manifest import FORMAT, Listing, damaged, file_name, understanding
from leanstep._checkpoint.reader import Extent, Reader, check_length, in_threads, needing

NAME = "index.json"

_PIECE = 2**20  # bytes, which stay in the cache between being read and being used

#: The dtypes by name. A name in a file is never looked up anywhere else.
DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}


class Block(NamedTuple):
    """Consecutive rows of a tensor. A 0-d tensor has no rows."""

    rows: range
    extent: Extent
    offset: int | None = None  # where in the extent its numbers begin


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

    directory: Location
    tensors: dict[str, Stored]
    notes: Extent
    files: dict[str, int]
    extents: list[Extent]
    follows: str | None = None
    tables: dict[str, Any] = field(default_factory=dict)
    schedules: list[Any] = field(default_factory=list)
    format: int = FORMAT
    _reader: Reader = field(init=False)

    def encode(self) -> bytes:
        tensors = {
            key: {
                "shape": shape,
                "dtype": str(dtype).removeprefix("torch."),
                "blocks": [[len(rows), *extent, offset] for rows, extent, offset in blocks],
            }
            for key, (shape, dtype, blocks) in self.tensors.items()
        }
        content = {
            "format": self.format,
            "directory": self.directory.name,
            "follows": self.follows,
            "files": self.files,
            "notes": self.notes,
            "tensors": tensors,
            "tables": self.tables,
            "schedules": self.schedules,
        }
        return json.dumps(content, separators=(",", ":")).encode()

    def attach(self, reader: Reader, sizes: dict[str, int]) -> None:
        """Get ready to read, if the files that are there have the right `sizes`."""
        self._reader = reader
        for name, length in self.files.items():
            check_length(self.directory / name, sizes.get(name), length)

    def read(self, key: str, block: Block, out: Tensor | None = None) -> Tensor:
        """Return a block of a tensor, in host memory. From format 3 on, that may be `out`."""
        shape, dtype, _ = self.tensors[key]
        wanted = torch.Size((len(block.rows), *shape[1:]) if shape else ())
        if block.offset is not None or not wanted.numel():
            out = torch.empty(wanted, dtype=dtype, device="cpu") if out is None else out
            numbers = (ctypes.c_char * out.nbytes).from_address(out.data_ptr())
            self._reader.read(self.directory, block.extent, block.offset or 0, memoryview(numbers))
            return out
        rows = self._load(block.extent)
        found = (rows.shape, rows.dtype, rows.layout) if isinstance(rows, Tensor) else None
        if found != (wanted, dtype, torch.strided):
            raise damaged(self.directory / block.extent.file, f"doesn't hold {key} as listed")
        return rows.detach()

    def pieces(self, key: str, blocks: Iterable[Block]) -> Iterator[Block]:
        """Cut some blocks of a tensor into small ones, where the format allows that."""
        shape, dtype, _ = self.tensors[key]
        row_bytes = shape[1:].numel() * dtype.itemsize
        length = max(1, _PIECE // max(1, row_bytes))
        for rows, extent, offset in blocks:
            if offset is None or not rows:
                yield Block(rows, extent, offset)
                continue
            for i in range(0, len(rows), length):
                yield Block(rows[i : i + length], extent, offset + i * row_bytes)

    def read_all(self, key: str) -> Iterator[Tensor]:
        return (self.read(key, piece) for piece in self.pieces(key, self.tensors[key].blocks))

    def read_notes(self) -> dict[str, Any]:
        return self._load(self.notes)

    def _load(self, extent: Extent) -> Any:
        file, content = self.directory / extent.file, bytearray(extent.length)
        self._reader.read(self.directory, extent, 0, memoryview(content))
        try:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise damaged(file, "holds something other than tensors and plain values") from error

    def verify(self, extents: Iterable[Extent]) -> None:
        """Raise `ValueError` unless these bytes are as they were saved. They then stay readable."""

        def check(share: list[Extent]) -> None:
            buffer = memoryview(bytearray(min(_PIECE, longest)))
            for extent in share:
                digest, crc = xxhash.xxh3_64(), 0
                for offset in range(0, extent.length, _PIECE):
                    piece = buffer[: extent.length - offset]
                    self._reader.read(self.directory, extent, offset, piece)
                    if self.format >= 3:
                        digest.update(piece)
                    else:
                        crc = zlib.crc32(piece, crc)
                if (digest.intdigest() if self.format >= 3 else crc) != extent.checksum:
                    raise damaged(self.directory / extent.file, "has changed since it was saved")

        self._reader.hold(self.directory, extents := list(extents))
        longest = max((extent.length for extent in extents), default=0)
        in_threads(check, extents, sum(extent.length for extent in extents))


def read_listed(path: Location, listing: Listing, name: str) -> bytes:
    """Return a file that the manifest lists, if it is as it was saved."""
    file = path / listing.directory / name
    if name not in listing.files:
        raise damaged(file, "is not listed in the manifest")
    length, crc = listing.files[name]
    with needing(file):
        content = file.read()
    check_length(file, len(content), length)
    if zlib.crc32(content) != crc:
        raise damaged(file, "has changed since it was saved")
    return content


def extent_in(files: dict[str, int], name: str, start: int, length: int, crc: int | None) -> Extent:
    """Check what an index says of an extent."""
    if not (type(start) is type(length) is int and 0 <= start <= start + length <= files[name]):
        raise ValueError(f"{length} bytes from {start} on don't lie within {name}")
    return Extent(name, start, length, crc)


def stored(shape: Iterable[int], dtype: str, blocks: Iterable[tuple[Any, ...]]) -> Stored:
    """Check what an index says of a tensor, whose blocks are in order: rows, extent and offset."""
    size, laid, end = torch.Size(shape), [], 0
    for rows, *place in blocks:
        laid.append(block := Block(range(end, end := end + rows), *place))
        nbytes = (rows if size else 1) * size[1:].numel() * DTYPES[dtype].itemsize
        if block.offset is not None and block.offset not in range(block.extent.length - nbytes + 1):
            raise ValueError(f"{nbytes} bytes from {block.offset} on don't lie within their block")
    gaps = sum(len(block.rows) for block in laid) != end or end != (size[0] if size else 0)
    if not laid or gaps or min(size, default=0) < 0:
        raise ValueError(f"the blocks don't make up a tensor of shape {tuple(size)}")
    return Stored(size, DTYPES[dtype], laid)


def open_part(path: Location, listing: Listing, follows: str | None) -> Part:
    """Read the index of a part, which must have been saved right after the part `follows`."""
    directory, encoded = path / listing.directory, read_listed(path, listing, NAME)
    with understanding(file := directory / NAME):
        content = json.loads(encoded)
        files = {file_name(name): int(length) for name, length in content["files"].items()}
        tensors = {}
        for key, entry in content["tensors"].items():
            blocks = [(b[0], extent_in(files, *b[1:5]), *b[5:]) for b in entry["blocks"]]
            tensors[key] = stored(entry["shape"], entry["dtype"], blocks)
        notes = extent_in(files, *content["notes"])
        place = content["directory"], content["follows"]
        rest = dict(content["tables"]), list(content["schedules"]), int(content.get("format", 2))
    if place != (listing.directory, follows):
        raise damaged(file, f"is out of place: it was saved as {place[0]}, after {place[1]}")
    extents = [notes, *(block.extent for tensor in tensors.values() for block in tensor.blocks)]
    return Part(directory, tensors, notes, files, [*dict.fromkeys(extents)], follows, *rest)
