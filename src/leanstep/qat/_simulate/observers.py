"""Observers: the rules that choose the range a quantizer covers."""

import math
from abc import ABC, abstractmethod
from typing import final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep.qat._simulate import kernels
from leanstep.qat._simulate.grid import UNBOUNDED, Bounds, cover


class Observer(nn.Module, ABC):
    """Tracks a range in the buffers `low` and `high`, and counts the `batches` it came from."""

    low: Tensor
    high: Tensor
    batches: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._allocate(())

    def _allocate(self, shape: tuple[int, ...]) -> None:
        """Start afresh, with one range (shape `()`) or with one for each channel."""
        self.register_buffer("low", torch.zeros(shape))
        self.register_buffer("high", torch.zeros(shape))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    @property
    def _spans_latest(self) -> bool:
        """Whether the range always holds every element of the tensor last observed."""
        return False

    @torch.no_grad()
    def _observe(self, x: Tensor, bits: int, symmetric: bool, bounds: Bounds = UNBOUNDED) -> None:
        """Take in `x.clamp(*bounds)`, unless it is empty or holds NaN or infinity."""
        if x.numel() == 0:
            return
        low, high = self._extremes(x)
        dtype = torch.promote_types(self.low.dtype, torch.float32)
        low, high = low.to(dtype), high.to(dtype)
        finite = (high - low).max() < math.inf
        if bounds != UNBOUNDED:
            low, high = low.clamp(*bounds), high.clamp(*bounds)
        low, high = self._blend(*self._narrow(x, low, high, bits, symmetric))
        self.low.copy_(low.where(finite, self.low))
        self.high.copy_(high.where(finite, self.high))
        self.batches.add_(finite)

    def _extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.low.dim():  # aminmax makes one pass, but copies a tensor that isn't contiguous.
            return x.aminmax() if x.is_contiguous() else (x.amin(), x.amax())
        if kernels.can_take(x):
            return kernels.row_extremes(x)
        rows = x.reshape(len(x), -1)
        return rows.amin(1), rows.amax(1)

    def _narrow(
        self, x: Tensor, low: Tensor, high: Tensor, bits: int, symmetric: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the range to use for one tensor, given its extremes."""
        return low, high

    @abstractmethod
    def _blend(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Combine one tensor's range with the range so far."""


@final
class MinMaxObserver(Observer):
    """The least and the greatest value ever seen. It never clips, and never forgets an outlier.

    Examples:
        >>> from leanstep.qat import FakeQuantize
        >>> quantize = FakeQuantize(observer=MinMaxObserver)
        >>> for batch in ([-1.0, 2.0], [0.0, 3.0]):
        ...     _ = quantize(torch.tensor(batch))
        >>> quantize.observer.low, quantize.observer.high
        (tensor(-1.), tensor(3.))
    """

    @property
    def _spans_latest(self) -> bool:
        return True

    def _blend(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        first = self.batches == 0
        return low.where(first, low.minimum(self.low)), high.where(first, high.maximum(self.high))


class _Averaging(Observer):
    def __init__(self, momentum: float = 0.01) -> None:
        if not 0 < momentum <= 1:
            raise ValueError(
                f"{type(self).__name__}: momentum={momentum!r} is the weight of the newest batch. "
                "Pass a number above 0 and at most 1."
            )
        super().__init__()
        self.momentum = momentum

    def _blend(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        if self.momentum == 1:
            return low, high
        weight = self.batches.to(low.dtype).add_(1).reciprocal_().clamp_(min=self.momentum)
        return self.low.to(low).lerp(low, weight), self.high.to(high).lerp(high, weight)

    def extra_repr(self) -> str:
        return f"momentum={self.momentum}"


@final
class MovingAverageObserver(_Averaging):
    """A moving average of each batch's least and greatest value.

    Batch `n` has the weight `max(momentum, 1 / n)`, so a short calibration gives a plain mean
    rather than leaning on its first batch.

    Args:
        momentum: The weight of the newest batch. At 1 the range is that of the latest tensor
            alone, which suits weights.

    Examples:
        >>> from leanstep.qat import FakeQuantize
        >>> quantize = FakeQuantize(observer=MovingAverageObserver)
        >>> for batch in ([-1.0, 2.0], [0.0, 3.0]):
        ...     _ = quantize(torch.tensor(batch))
        >>> quantize.observer.low, quantize.observer.high
        (tensor(-0.5000), tensor(2.5000))
    """

    @property
    def _spans_latest(self) -> bool:
        return self.momentum == 1


@final
class MSEObserver(_Averaging):
    """A moving average of the range with the least squared error, for low bit widths.

    With few levels it pays to clip the tails for a finer step. Each tensor's extremes are shrunk
    by 64 factors from 1 to 1/32, which are scored on its histogram.

    Args:
        momentum: As for `MovingAverageObserver`.

    Examples:
        >>> from leanstep.qat import FakeQuantize
        >>> x = torch.linspace(-1, 1, 1000) ** 5
        >>> best, widest = FakeQuantize(3, observer=MSEObserver), FakeQuantize(3)
        >>> bool((best(x) - x).norm() < (widest(x) - x).norm())
        True
    """

    _CANDIDATES = 64
    _BINS_A_SIDE = 1024

    def _narrow(
        self, x: Tensor, low: Tensor, high: Tensor, bits: int, symmetric: bool
    ) -> tuple[Tensor, Tensor]:
        side = self._BINS_A_SIDE
        least, most = low.reshape(-1, 1), high.reshape(-1, 1)
        unit = most.maximum(-least).clamp(min=torch.finfo(low.dtype).tiny)
        rows = x.reshape(len(unit), -1).to(low.dtype).clamp(least, most).div_(unit).nan_to_num_(0)
        bins = rows.mul_(side).round_().add_(side)

        # In units of its largest magnitude, every symmetric channel has the same candidates.
        factors = torch.logspace(
            0, -5, self._CANDIDATES, base=2, dtype=low.dtype, device=low.device
        )
        ends = (-factors, factors) if symmetric else (least / unit * factors, most / unit * factors)
        grid = cover(ends[0][..., None], ends[1][..., None], bits, symmetric)
        centres = torch.arange(-side, side + 1, dtype=low.dtype, device=low.device) / side
        errors = (grid.integers(centres) * grid.scale - centres).square_()
        with torch.autocast(low.device.type, enabled=False):
            if symmetric and bins.shape[1] < side:  # Histograms would outweigh such short rows.
                scores = F.embedding_bag(bins.int(), errors.T.contiguous(), mode="sum")
            else:
                ones = torch.ones((), dtype=torch.int32, device=low.device).expand_as(bins)
                counts = ones.new_zeros(len(unit), len(centres)).scatter_add_(1, bins.long(), ones)
                scores = (counts.to(low.dtype)[:, None] @ errors.mT)[:, 0]
        best = factors[scores.argmin(1)].reshape(low.shape)
        return low * best, high * best
