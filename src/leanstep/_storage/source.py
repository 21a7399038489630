"""The rows with which an offloaded table starts."""

import numpy as np
import torch
from torch import Tensor

from leanstep._storage.files import File
from leanstep._storage.id_map import Int64s


def bytes_of(rows: Tensor) -> Tensor:
    """Return each row's bytes. A dimension of length 1 can have any stride, which `view` minds."""
    width = rows.shape[1:].numel()
    return rows.contiguous().as_strided((len(rows), width), (width, 1)).view(torch.uint8)


class Source:
    """Rows that are only ever read.

    Attributes:
        shape: That of the table.
        fingerprint: What a checkpoint stores in place of the rows that were never touched. Without
            one, it stores them all.
    """

    shape: tuple[int, ...]
    fingerprint: str | None = None

    def read(self, rows: Int64s) -> Tensor:
        """Return some ascending, distinct rows, in any float dtype."""
        raise NotImplementedError

    def prefetch(self, rows: Int64s) -> None:
        """Start to bring some ascending rows from disk."""


class Copy(Source):
    """The rows that a table had in memory, in a working file of its own."""

    def __init__(self, weights: Tensor, file: File) -> None:
        self.shape, self._dtype, self._file = tuple(weights.shape), weights.dtype, file
        self._size = weights.shape[1:].numel() * weights.itemsize
        count = max(1, 2**22 // self._size)
        for first in range(0, len(weights), count):
            block = weights[first : first + count].to("cpu", copy=True)
            file.write(first * self._size, bytes_of(block).numpy())

    def read(self, rows: Int64s) -> Tensor:
        out = np.empty((len(rows), self._size), np.uint8)
        self._file.read(rows * self._size, self._size, out)
        return torch.from_numpy(out).view(self._dtype).view(len(rows), *self.shape[1:])

    def prefetch(self, rows: Int64s) -> None:
        self._file.prefetch(rows * self._size, self._size)
