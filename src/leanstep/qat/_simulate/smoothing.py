"""A linear layer's input with its outliers moved into the weights.

For any positive `gain` with one number for each input channel, `x @ w.T` equals
`(x * gain) @ (w / gain).T`. A gain that evens out the channels lets one 8-bit range serve them all
(Xiao et al., "SmoothQuant", 2023). The layer's parameters are never changed.
"""

from typing import final

import torch
from torch import Tensor

from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.grid import MIN_SCALE, Grid, cover

UNUSED = "qat.quantize hasn't chosen it"


@final
class SmoothedInput(FakeQuantize):
    """Rounds `x * gain`. It is left in float until `quantize` puts it to use.

    Attributes:
        gain: The factor for each input channel.
        mean: Each channel's mean in `x * gain`, over the calibration batches.
        per_token: Divide each token by its largest magnitude before rounding, and multiply the
            layer's result by it afterwards.
    """

    _switches = (*FakeQuantize._switches, "per_token")
    gain: Tensor
    mean: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(8)
        self.register_buffer("gain", torch.ones(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.per_token, self._in_float = False, UNUSED

    def forward(self, x: Tensor) -> Tensor:
        x = x * self._gain_for(x)
        if not self.per_token:
            return super().forward(x)
        peak = token_peaks(x.detach())
        return super().forward(x / peak) * peak

    def absorb(self, weight: Tensor) -> Tensor:
        """Return the weight that undoes the gain."""
        return weight / self._gain_for(weight)

    @torch.no_grad()
    def bias_correction(self, weight: Tensor, rounded: Tensor) -> Tensor:
        """Return what rounding this absorbed weight takes from each output's mean."""
        return (weight - rounded) @ self.mean.to(weight.dtype)

    def _grid(self) -> Grid:
        if not self.per_token:
            return super()._grid()
        low = (self.observer.low < 0).float() * (-128 / 127)  # So that -1 and 1 are on the grid.
        return cover(low, torch.ones_like(low), self.bits, self.symmetric)

    def _is_usual(self, x: Tensor) -> bool:
        return not self.per_token and super()._is_usual(x)  # That loop makes its own grid.

    def _gain_for(self, x: Tensor) -> Tensor:
        return self.gain.to(x.dtype, copy=True)  # DDP writes to buffers while a graph holds them.

    def extra_repr(self) -> str:
        return super().extra_repr() + ", per_token=True" * self.per_token


def token_peaks(x: Tensor) -> Tensor:
    """Return the largest magnitude along the last dimension, kept above zero."""
    least = max(MIN_SCALE, torch.finfo(x.dtype).tiny)
    return x.amax(-1, keepdim=True).maximum(-x.amin(-1, keepdim=True)).clamp(min=least)
