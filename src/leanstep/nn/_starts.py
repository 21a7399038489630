"""What a new row starts as."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._storage.id_map import Int64s
from leanstep.nn._hashing import starts

_NO_INITIALIZER, _NORMAL, _UNIFORM = range(3)


class Distribution(NamedTuple):
    """That of each element of a new row: normal or uniform, with this mean and deviation."""

    mean: float
    std: float
    is_uniform: bool = False

    @classmethod
    def between(cls, low: float, high: float) -> "Distribution":
        return cls((low + high) / 2, (high - low) / math.sqrt(12), is_uniform=True)

    def draw(self, ids: Int64s, width: int, seed: int, dtype: torch.dtype) -> Tensor:
        """Return each id's first row, which depends on nothing but the id and the seed."""
        if not self.mean and not self.is_uniform:
            return starts(ids, width, self.std, seed, dtype)
        unit = starts(ids, width, 1.0, seed, torch.float64)
        if self.is_uniform:
            unit = torch.erf(unit / math.sqrt(2)) * math.sqrt(3)
        return (self.mean + self.std * unit).to(dtype)

    def reach(self) -> tuple[float, float]:
        """Return bounds that hardly any element passes."""
        radius = self.std * (math.sqrt(3) if self.is_uniform else 6)
        return self.mean - radius, self.mean + radius


def new_seed(generator: torch.Generator | None = None) -> int:
    """Draw a table's seed from torch's generator, whatever the default device is."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**63 - 1, (), generator=generator, device=device))


def encode(seed: int, initializer: Distribution | None) -> list[int]:
    """Return four int64s, which a cast of a state dict's floats leaves alone."""
    mean, std, is_uniform = initializer or Distribution(0, 0)
    kind = _NO_INITIALIZER if initializer is None else _UNIFORM if is_uniform else _NORMAL
    bits = np.array([mean, std], np.float64).view(np.int64).tolist()
    return [(seed + 2**63) % 2**64 - 2**63, kind, *bits]


def decode(words: Sequence[int]) -> tuple[int, Distribution | None]:
    """Undo `encode`, or raise `ValueError`."""
    seed, kind, *bits = words
    mean, std = np.array(bits, np.int64).view(np.float64).tolist()
    if kind not in (_NO_INITIALIZER, _NORMAL, _UNIFORM) or not math.isfinite(mean + std):
        raise ValueError(f"'start' is {list(words)}, which describes no distribution.")
    return seed, None if kind == _NO_INITIALIZER else Distribution(mean, std, kind == _UNIFORM)
