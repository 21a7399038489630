"""The storage of a dynamic table in main memory, which grows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._storage import growing
from leanstep._tables.storage import Storage


class GrowingStorage(Storage):
    grows = True

    def zeros(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: Any = None
    ) -> Tensor:
        return growing.zeros(shape, dtype)

    def longer(self, name: str, tensor: Tensor, rows: int) -> Tensor:
        return growing.grow(tensor, rows)

    def holds(self, tensor: Tensor) -> bool:
        return growing.holds(tensor)
