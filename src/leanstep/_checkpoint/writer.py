"""Writes a part: each rank streams its blocks into one file, and rank 0 adds the index.

A base is laid out as torch.distributed.checkpoint does it, with each block as `torch.save` would
write it. Torch's own writer isn't used, since it keeps a second copy of every table.
"""

import contextlib
import io
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from leanstep._checkpoint import index, torch_index
from leanstep._checkpoint.index import Part
from leanstep._checkpoint.location import Location
from leanstep._checkpoint.manifest import TORCH_INDEX, Listing, is_base
from leanstep._checkpoint.reader import Extent
from leanstep._tables.weight import Weight
from leanstep.distributed import _group

# Linux caches what is written in such pieces in huge pages, which are quicker to read.
_PAGE = 2**21


class _Written(NamedTuple):
    key: str
    first_row: int
    shape: torch.Size
    dtype: torch.dtype
    extent: Extent
    offset: int


class Writer:
    """This rank's share of a part."""

    _stream: BinaryIO

    def __init__(self, directory: Location) -> None:
        self._directory, self._rank = directory, _group.position()[0]
        self._name = f"rank-{self._rank}.distcp"
        self._file, self._is_base = directory / self._name, is_base(directory.name)
        self._written: list[_Written] = []
        self._length, self._page = 0, memoryview(bytearray(_PAGE))

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        try:
            self._stream = self._file.create()
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"save: rank {self._rank} can't see {self._directory}, which rank 0 has made. Save "
                "to a file system that all ranks share. The previous checkpoint is unchanged."
            ) from error
        try:
            yield
        finally:
            with contextlib.suppress(Exception):  # Only a failed save has anything left to flush.
                self._stream.close()

    def add(self, key: str, rows: Tensor, first_row: int = 0) -> None:
        """Write a block. Without `first_row`, blocks follow each other, rank after rank."""
        head, tail = torch_index.wrapping(rows.shape, rows.dtype) if self._is_base else (b"", b"")
        extent = self._write(head, _bytes_of(rows), tail)
        self._written.append(_Written(key, first_row, rows.shape, rows.dtype, extent, len(head)))

    def _write(self, *pieces: bytes | memoryview) -> Extent:
        """Go by way of a copy, so that no other thread can make the checksum wrong."""
        start, checksum = self._length, xxhash.xxh3_64()
        for piece in pieces:
            while piece:
                copy = self._page[self._length % _PAGE :][: len(piece)]
                copy[:], piece = piece[: len(copy)], piece[len(copy) :]
                checksum.update(copy)
                self._length += len(copy)
                if self._length % _PAGE == 0:
                    self._stream.write(self._page)
                    self._file.write_back(self._stream, self._length - _PAGE)
        return Extent(self._name, start, self._length - start, checksum.intdigest())

    def finish(self, notes: dict[str, Any], same: dict[str, str]) -> Part:
        """Add rank 0's notes, put all on disk, and describe the part. Every rank must call this.

        `same` maps the keys of tied tensors to the key under which they were written.
        """

        def flush() -> Extent | None:
            extent = None
            if self._rank == 0:
                torch.save(notes, encoded := io.BytesIO())
                extent = self._write(encoded.getbuffer())
            self._stream.write(self._page[: self._length % _PAGE])
            self._file.commit(self._stream)
            return extent

        extent = _group.together("save", flush)
        shares = _group.gather_objects("save", (self._name, self._length, self._written))
        blocks: dict[str, list[_Written]] = defaultdict(list)
        for _, _, written in shares:
            for block in written:
                blocks[block.key].append(block)
        tensors = {key: _join(written) for key, written in blocks.items()}
        tensors |= {key: tensors[first] for key, first in same.items() if first in tensors}
        files = {name: length for name, length, _ in shares}
        return Part(self._directory, tensors, extent or Extent("", 0, 0, 0), files, [])


def _bytes_of(rows: Tensor) -> memoryview:
    """Return a block's bytes, with no copy if they lie in host memory as they are."""
    if isinstance(rows, Weight):  # The save has brought it up to date.
        rows = rows._real()
    flat = rows.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = flat.as_strided((flat.numel(),), (1,))
    # `numpy()` would forbid the storage ever to be resized.
    return np.from_dlpack(flat.view(torch.uint8)).data


def _join(written: list[_Written]) -> index.Stored:
    written.sort(key=lambda block: block.first_row)
    blocks = [(b.shape[0] if b.shape else 0, b.extent, b.offset) for b in written]
    shape, dtype = written[0].shape, written[0].dtype
    whole = (sum(rows for rows, _, _ in blocks), *shape[1:]) if shape else ()
    return index.stored(whole, str(dtype).removeprefix("torch."), blocks)


def write_index(part: Part) -> Listing:
    """On rank 0, complete a part that every rank has finished."""
    (part.directory / index.NAME).write(encoded := part.encode())
    if part.follows is None:
        (part.directory / TORCH_INDEX).write(torch_index.encode(part))
    files = {index.NAME: (len(encoded), zlib.crc32(encoded))}
    return Listing(part.directory.name, files, sum(part.files.values()) + len(encoded))
