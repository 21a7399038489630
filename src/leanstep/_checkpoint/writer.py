"""Writes a part: each rank streams its blocks into one file, and rank 0 adds the index.

The layout is that of torch.distributed.checkpoint, but its writer isn't used. That one keeps a
copy of all that goes into a file, which would be a second copy of every table.
"""

import contextlib
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from leanstep._checkpoint import index, torch_index
from leanstep._checkpoint.index import Extent, Part
from leanstep._checkpoint.manifest import TORCH_INDEX, Listing
from leanstep.distributed import _group


class _Written(NamedTuple):
    key: str
    first_row: int
    shape: torch.Size
    dtype: torch.dtype
    extent: Extent


class _Checksummed:
    """A stream for `torch.save`, which would turn a full disk into an obscure `RuntimeError`."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.crc = stream, 0
        self.error: OSError | None = None

    def write(self, content: bytes) -> None:
        self.crc = zlib.crc32(content, self.crc)
        try:
            self._stream.write(content)
        except OSError as error:
            self.error = error

    def flush(self) -> None:
        """Leave that until the file is complete."""


class Writer:
    """This rank's share of a part."""

    _stream: BinaryIO

    def __init__(self, directory: Path) -> None:
        self._directory, self._rank = directory, _group.position()[0]
        self._name = f"rank-{self._rank}.distcp"
        self._written: list[_Written] = []

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        if not self._directory.is_dir():
            raise FileNotFoundError(
                f"save: rank {self._rank} can't see {self._directory}, which rank 0 has made. Save "
                "to a file system that all ranks share. The previous checkpoint is unchanged."
            )
        self._stream = (self._directory / self._name).open("xb")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Only a failed save has anything left to flush.
                self._stream.close()

    def add(self, key: str, rows: Tensor, first_row: int = 0, *, copy: bool = True) -> None:
        """Write a block. Without `first_row`, blocks follow each other, rank after rank.

        A view needs the `copy`, since `torch.save` would write all of its storage.
        """
        if copy:
            rows = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)
        block = rows.cpu()
        self._written.append(_Written(key, first_row, block.shape, block.dtype, self._save(block)))

    def _save(self, value: Any) -> Extent:
        start, stream = self._stream.tell(), _Checksummed(self._stream)
        torch.save(value, stream)  # type: ignore[arg-type]
        if stream.error is not None:
            raise stream.error
        return Extent(self._name, start, self._stream.tell() - start, stream.crc)

    def finish(self, notes: dict[str, Any], same: dict[str, str]) -> Part:
        """Add rank 0's notes, put all on disk, and describe the part. Every rank must call this.

        `same` maps the keys of tied tensors to the key under which they were written.
        """

        def flush() -> Extent | None:
            extent = self._save(notes) if self._rank == 0 else None
            self._stream.flush()
            os.fsync(self._stream.fileno())
            return extent

        extent = _group.together("save", flush)
        shares = _group.gather_objects("save", (self._name, self._stream.tell(), self._written))
        blocks: dict[str, list[_Written]] = defaultdict(list)
        for _, _, written in shares:
            for block in written:
                blocks[block.key].append(block)
        tensors = {key: _join(written) for key, written in blocks.items()}
        tensors |= {key: tensors[first] for key, first in same.items() if first in tensors}
        files = {name: length for name, length, _ in shares}
        return Part(self._directory, tensors, extent or Extent("", 0, 0, 0), files, [])


def _join(written: list[_Written]) -> index.Stored:
    written.sort(key=lambda block: block.first_row)
    blocks = [(block.shape[0] if block.shape else 0, block.extent) for block in written]
    _, _, shape, dtype, _ = written[0]
    whole = (sum(rows for rows, _ in blocks), *shape[1:]) if shape else ()
    return index.stored(whole, str(dtype).removeprefix("torch."), blocks)


def write_index(part: Part) -> Listing:
    """On rank 0, complete a part that every rank has finished."""
    for name, length in part.files.items():
        file = part.directory / name
        if not file.is_file() or file.stat().st_size != length:
            raise FileNotFoundError(
                f"save: rank 0 can't see all of {file}, which another rank wrote. Save to a file "
                "system that all ranks share. The previous checkpoint is unchanged."
            )
    contents = {index.NAME: part.encode()}
    if part.follows is None:
        contents[TORCH_INDEX] = torch_index.encode(part)
    for name, content in contents.items():
        with (part.directory / name).open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
    files = {name: (len(content), zlib.crc32(content)) for name, content in contents.items()}
    size = sum(part.files.values()) + sum(map(len, contents.values()))
    return Listing(part.directory.name, files, size)
