"""Copies of an offloaded table's rows that stand in for its memory, which it doesn't have."""

import mmap
import os
from collections.abc import Iterator
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

from leanstep._storage.budget import require_memory
from leanstep._storage.events import Field
from leanstep._storage.growing import MAP_NORESERVE, tensor_over
from leanstep._storage.source import bytes_of
from leanstep._tables.storage import is_held
from leanstep._tables.wrapper import Geometry

_COPIED_AT_ONCE = 2**22  # bytes


class Lender(Protocol):
    def copy_rows(self, field: Field, rows: Tensor) -> Tensor: ...

    def put_changed(self, field: Field, rows: Tensor, values: Tensor) -> None: ...


def blocks(field: Field, rows: Tensor | range) -> Iterator[Tensor]:
    """Cut some rows into pieces that take little memory."""
    count = max(1, _COPIED_AT_ONCE // max(field.size, 256))
    for first in range(0, len(rows), count):
        part = rows[first : first + count]
        yield torch.arange(part.start, part.stop, device="cpu") if isinstance(part, range) else part


class Loan:
    """A copy of some rows of one field, in which each lies where a view expects it.

    Args:
        column: Whose field that is.
        rows: A range, or else ascending rows of a table that is `length` rows long. The others then
            have addresses, but no memory.
        cause: What it is for.

    Attributes:
        may_change: Whether anything has been given it that could write to it.
        is_addressed: Whether its address may be known to something that doesn't hold it.
    """

    may_change = is_addressed = False

    @torch.inference_mode(False)
    def __init__(self, column: Any, rows: Tensor | range, length: int, cause: str) -> None:
        self._column, self.rows, self.cause = column, rows, cause  # That keeps its field.
        self.field = field = column.field
        require_memory(len(rows) * field.size, f"`{cause}` on an offloaded table")
        if isinstance(rows, range):
            self._first = rows.start
            self._values = torch.empty((len(rows), *field.shape), dtype=field.dtype, device="cpu")
        else:
            flags = {"flags": mmap.MAP_PRIVATE | MAP_NORESERVE} if os.name == "posix" else {}
            memory = mmap.mmap(-1, length * field.size, **flags)
            self._first, self._values = 0, tensor_over(memory, (length, *field.shape), field.dtype)
        self._sums: list[int] = []

    def covers(self, field: Field, rows: Tensor | range) -> bool:
        own = self.rows
        if field is not self.field or not isinstance(own, range) or not isinstance(rows, range):
            return False
        return own.start <= rows.start and rows.stop <= own.stop

    def view(self, geometry: Geometry) -> Tensor:
        skipped = self._first * self.field.size // geometry.dtype.itemsize
        shifted = geometry._replace(offset=max(geometry.offset - skipped, 0))
        return shifted.over(self._values.untyped_storage())

    def is_held(self) -> bool:
        return is_held(self._values, 0)

    def fill(self, table: Lender) -> None:
        """Copy the table's rows in."""
        self._sums = []
        for rows in blocks(self.field, self.rows):
            self._values[rows - self._first] = values = table.copy_rows(self.field, rows)
            self._sums.append(_checksum(values))

    def hand_in(self, table: Lender) -> bool:
        """Give the table the rows that have been written here, and tell whether there were any."""
        sums = list(self._sums)
        for number, rows in enumerate(blocks(self.field, self.rows) if self.may_change else ()):
            values = self._values.index_select(0, rows - self._first)
            if (checksum := _checksum(values)) != sums[number]:
                table.put_changed(self.field, rows, values)
                self._sums[number] = checksum
        return sums != self._sums


def _checksum(rows: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(bytes_of(rows).numpy().data)
