"""The storage of a dynamic table, which grows: in main memory, or in files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leanstep._tables.storage import Storage
from leanstep.nn import _memory
from leanstep.nn._files import Directory


class GrowingStorage(Storage):
    """Without a `directory`, everything lies in main memory. A copy always does."""

    grows = True

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = None if directory is None else Directory(directory)
        self.on_disk = directory is not None

    def __reduce__(self) -> Any:
        return GrowingStorage, ()

    def zeros(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: Any = None
    ) -> Tensor:
        if self.directory is None or name == "stamps":
            return _memory.zeros(shape, dtype)
        return self.directory.zeros(name, shape, dtype)

    def longer(self, name: str, tensor: Tensor, rows: int) -> Tensor:
        if self.directory is None or name == "stamps":
            return _memory.grow(tensor, rows)
        if self.directory.holds(tensor):
            return self.directory.grow(tensor, rows)
        longer = self.zeros(name, (rows, *tensor.shape[1:]), tensor.dtype)
        longer[: len(tensor)] = tensor
        return longer

    def check_process(self) -> None:
        if self.directory is not None:
            self.directory.check_process()

    def holds(self, tensor: Tensor) -> bool:
        return _memory.holds(tensor) or (
            self.directory is not None and self.directory.holds(tensor)
        )
