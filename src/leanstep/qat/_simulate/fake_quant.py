"""The fake quantizer: the one place where training and export get their scales."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, final

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from leanstep._torch import in_backward
from leanstep.qat._simulate import kernels
from leanstep.qat._simulate.grid import MIN_SCALE, UNBOUNDED, Bounds, Grid, Snap, cover, snap
from leanstep.qat._simulate.observers import MovingAverageObserver, Observer
from leanstep.qat._simulate.replay import as_first_read
from leanstep.qat._simulate.state import Quantizer


def check_bits(caller: str, name: str, bits: object) -> None:
    if not isinstance(bits, int) or not 2 <= bits <= 8:
        raise ValueError(f"{caller}: {name}={bits!r} is not supported. Pass an integer, 2 to 8.")


def check_factory(caller: str, name: str, make: object, kind: type, example: str) -> None:
    """Refuse anything but a maker of new objects: one object can't hold several ranges."""
    if callable(make) and not isinstance(make, nn.Module):
        first = make()
        if isinstance(first, kind) and first is not make():
            return
    raise TypeError(
        f"{caller}: {name}={make!r} doesn't make a new leanstep.qat {kind.__name__} at each call. "
        f"Pass a class such as qat.{example}, or a functools.partial of it."
    )


class FakeQuantize(Quantizer):
    """Round a float tensor to the values that its integer form can hold.

        y = scale * clamp(round(x / scale), first, last)

    The gradient passes straight through wherever `x` isn't clipped. In `train()` the observer
    sees `x` first; in `eval()` nothing changes. Until it has a range, `x` passes unrounded.

    Args:
        bits: The width of the integers, from 2 to 8.
        symmetric: Use the grid `+-(2^(bits-1) - 1)`, as weights must. Otherwise all `2^bits`
            levels span the observed range, shifted so that zero is one of them.
        per_channel: Keep a range for each index of dimension 0. For weights only.
        observer: Makes the observer that chooses the range.
        learned: Multiply the observer's step size by `exp(log_gain)`, a parameter that starts at
            0. It has the gradient of Esser et al., "Learned Step Size Quantization" (2020), and
            can't turn a step negative. With the observer disabled, the step is learned outright.

    Examples:
        >>> quantize = FakeQuantize(bits=2)
        >>> quantize(torch.tensor([0.0, 0.9, 2.2, 3.0]))
        tensor([0., 1., 2., 3.])
        >>> quantize.eval()(torch.tensor([0.4, 1.4, 7.0]))
        tensor([0., 1., 3.])
    """

    _settings = ("bits", "symmetric")
    _switches: ClassVar[tuple[str, ...]] = ("fake_quant_enabled", "observer_enabled")

    def __init__(
        self,
        bits: int = 8,
        *,
        symmetric: bool = False,
        per_channel: bool = False,
        observer: Callable[[], Observer] = MovingAverageObserver,
        learned: bool = False,
    ) -> None:
        check_bits("FakeQuantize", "bits", bits)
        check_factory("FakeQuantize", "observer", observer, Observer, "MinMaxObserver")
        super().__init__(bits)
        self.symmetric, self.per_channel = symmetric, per_channel
        self.observer_enabled = True
        self.observer = observer()
        self.log_gain = nn.Parameter(torch.zeros(())) if learned else None
        self._has_range = False
        self.register_load_state_dict_post_hook(FakeQuantize._look_for_range)

    def sized_for(self, weight: Tensor) -> Self:
        """Give the state its final shape, device and precision, and return the quantizer.

        `prepare` and `ConvBn2d` call this. Call it yourself to use a per-channel quantizer alone.
        """
        shape = (len(weight),) if self.per_channel else ()
        self.observer._allocate(shape)
        self._has_range = False
        if self.log_gain is not None:
            self.log_gain = nn.Parameter(torch.zeros(shape))
        return self.to(weight.device, torch.promote_types(weight.dtype, torch.float32))

    @property
    def calibrated(self) -> bool:
        """Whether the observer has seen a finite batch, or has been given a range."""
        if self._has_range:  # Remembered, because reading a tensor waits for the device.
            return True
        if is_exporting():
            raise RuntimeError(
                "torch.export: a quantizer has no range yet. Call qat.calibrate(model, batches) "
                "or train the model, and then call model.eval()."
            )
        # An average of a state dict's float entries has the ranges but not the count.
        observer = self.observer
        ranged = observer.low.any() | observer.high.any()
        self._has_range = bool(ranged | (observer.batches > 0))
        return self._has_range

    def _look_for_range(self, _: object = None) -> None:
        """Read `calibrated` while there are values to read: `torch.export` will have none."""
        if not self.observer.low.is_meta:
            _ = self.calibrated

    def train(self, mode: bool = True) -> Self:
        if not mode and not self._in_float and not is_exporting():
            self._look_for_range()
        return super().train(mode)

    @property
    def scale(self) -> Tensor:
        """The step size: one number, or one for each channel."""
        return self._grid().scale.detach()

    @property
    def zero_point(self) -> Tensor:
        """The integer that stands for 0.0. It is 0 on a symmetric grid, which is signed."""
        first = self._grid().first.to(torch.int32)
        return torch.zeros_like(first) if self.symmetric else -first

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_to(x, UNBOUNDED, inplace=False)

    def _grid(self) -> Grid:
        low, high = as_first_read(self, self.observer.low, self.observer.high)
        grid = cover(low, high, self.bits, self.symmetric)
        if self.log_gain is None:
            return grid
        return grid._replace(scale=grid.scale * self.log_gain.exp())

    def _rounds(self) -> bool:
        return super()._rounds() and self.calibrated

    def _apply_to(self, x: Tensor, bounds: Bounds, *, inplace: bool) -> Tensor:
        """Quantize `x.clamp(*bounds)`. Taking over a ReLU's clamp saves a pass and a tensor."""
        self._check_input(x)
        observing = self.training and self.observer_enabled and not self._in_float
        if observing and not in_backward():
            if self._is_usual(x):
                return self._observe_and_snap(x, bounds, inplace)
            self.observer._observe(x, self.bits, self.symmetric, bounds)
        if self._in_float and self.training and self.log_gain is not None:
            zero = 0 * self.log_gain.sum()  # DDP waits for a gradient for every parameter.
            x = x.add_(zero) if inplace else x + zero
        if not self._rounds():
            return x if bounds == UNBOUNDED else nn.functional.hardtanh(x, *bounds, inplace)
        spanned = (
            observing
            and self.symmetric  # Placing the zero point can shift a grid by half a step.
            and self.observer._spans_latest
            and self.observer.low.element_size() >= 4  # A range kept in 16 bits may fall short.
            and self.log_gain is None
            and bounds == UNBOUNDED
        )
        return snap(x, self._grid(), bounds, may_clip=not spanned, inplace=inplace)

    def _is_usual(self, x: Tensor) -> bool:
        """Tell whether this is a step of plain training on a CPU, which has a loop of its own."""
        observer = self.observer
        is_plain = type(observer) is MovingAverageObserver and self.log_gain is None
        is_plain = is_plain and observer.batches.dtype is torch.int64
        return is_plain and kernels.can_take(x, observer.low, observer.high) and self._rounds()

    def _observe_and_snap(self, x: Tensor, bounds: Bounds, inplace: bool) -> Tensor:
        observer: Any = self.observer
        low, high = observer.low, observer.high
        scale, *ends = kernels.follow_range(
            observer._extremes(x.detach()),
            (low, high, observer.batches),
            momentum=observer.momentum,
            bits=self.bits,
            symmetric=self.symmetric,
            least=bounds[0],
            most=bounds[1],
            min_scale=MIN_SCALE,
        )
        as_first_read(self, low, high)  # A checkpoint keeps them for its second pass.
        spanned = self.symmetric and observer._spans_latest and bounds == UNBOUNDED
        return Snap.apply(x, scale, () if spanned else tuple(ends), None, inplace)

    def _check_input(self, x: Tensor) -> None:
        if not x.is_floating_point():
            raise TypeError(f"FakeQuantize: the input is {x.dtype}. Pass a floating-point tensor.")
        if self.per_channel and (x.dim() == 0 or self.observer.low.shape != x.shape[:1]):
            raise ValueError(
                f"FakeQuantize: the input has shape {tuple(x.shape)}, but the per-channel ranges "
                f"have shape {tuple(self.observer.low.shape)}. Call sized_for(weight) first."
            )

    def set_extra_state(self, state: Any) -> None:
        super().set_extra_state(state)
        self._has_range = False

    def extra_repr(self) -> str:
        flags = {
            "symmetric": self.symmetric,
            "per_channel": self.per_channel,
            "learned": self.log_gain is not None,
        }
        return ", ".join([super().extra_repr(), *(f"{name}=True" for name in flags if flags[name])])


@final
class DynamicFakeQuantize(Quantizer):
    """Rounds each tensor to 8 bits over its own range, as ONNX's DynamicQuantizeLinear does."""

    def __init__(self) -> None:
        super().__init__(8)

    def forward(self, x: Tensor) -> Tensor:
        if not self._rounds() or x.numel() == 0:
            return x
        grid = cover(*x.detach().aminmax(), self.bits, symmetric=False)
        return snap(x, grid, UNBOUNDED, may_clip=True, inplace=False)
