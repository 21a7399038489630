"""The forward pass of a converted model: the simulation, with integer kernels for its layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._torch.quantizing import run_while_tracing, traced_frame
from leanstep.qat._convert.linear import integer_linear, multiplies_integers
from leanstep.qat._convert.matrix import IntegerMatrix
from leanstep.qat._convert.weight import IntegerWeight
from leanstep.qat._ops import Call, Kind
from leanstep.qat._place.plan import Plan, Site, in_use
from leanstep.qat._simulate.branches import Line, calling_frame, match
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.fold import bias_rounding
from leanstep.qat._simulate.forward import Simulation, _shift_bias
from leanstep.qat._simulate.grid import Grid


class Constants(NamedTuple):
    """The fixed grid of a layer's input, and what rounding adds to its folded bias, if any."""

    grid: Grid | None
    bias_error: Tensor | None


class Serving(Simulation):
    """Simulates all but the weights that are stored as integers. Dynamo can trace it."""

    def __init__(self, plan: Plan, constants: dict[Any, Constants]) -> None:
        super().__init__(plan)
        self._constants = constants

    def before_step(self) -> None:
        """Nothing is trained, so no checkpoint will run again."""

    def place(self, kind: Kind, done: int) -> int | None:
        lines = self.plan.lines.get((self.position.anchor, kind))
        if lines and torch.compiler.is_dynamo_compiling():
            nth = _match_traced([tuple(line) for line in lines], done)
            return None if nth < 0 else nth
        return super().place(kind, done) if lines else None

    def _look_up(self, call: Call, site: Site) -> Tensor:
        is_rounded = isinstance(call.get(1, "weight"), IntegerWeight)
        return call.run() if is_rounded else super()._look_up(call, site)

    def _quantize_operands(self, call: Call, kind: Kind, site: Site) -> Call:
        x, weight, smoothed = call.input, call.get(1, "weight"), in_use(site.smoothed)
        if site.weight is None or not isinstance(weight, IntegerMatrix):
            return super()._quantize_operands(call, kind, site)
        call = call if smoothed is None else _shift_bias(call, 2, weight.correction)
        grid, error = self._constants_of(call, site)
        if site.norm is None:
            call = _shift_bias(call, 2, error)
        elif error is not None:
            self._bias_errors[site.norm] = error
        is_integer = kind in (Kind.LINEAR, Kind.MATMUL) and multiplies_integers(site, x)
        if is_integer and x.numel() and not (x.requires_grad and torch.is_grad_enabled()):
            per_token = smoothed is not None and smoothed.per_token
            return Call(integer_linear, (x, weight, call.get(2, "bias"), grid, per_token), {})
        if smoothed is None:
            return super()._quantize_operands(call, kind, site)
        return call.put(0, "input", smoothed.absorb(smoothed(x)))  # The floats include the gain.

    def _quantize_layer(self, call: Call, kind: Kind, site: Site, quantize: FakeQuantize) -> Call:
        is_rounded = isinstance(call.get(1, "weight"), IntegerMatrix)
        return call if is_rounded else super()._quantize_layer(call, kind, site, quantize)

    def _constants_of(self, call: Call, site: Site) -> Constants:
        if torch.compiler.is_compiling():
            return self._work_out(call, site)
        if (key := (site, call.input.device)) not in self._constants:
            self._constants[key] = self._work_out(call, site)
        return self._constants[key]

    def _work_out(self, call: Call, site: Site) -> Constants:
        if site.source is None or site.weight is None:
            smoothed = in_use(site.smoothed)
            return Constants(None if smoothed is None else smoothed._grid(), None)
        grid, norm, bias = site.source._grid(), self.plan.norm_of(site), call.get(2, "bias")
        channels = call.get(1, "weight").shape[0]
        return Constants(grid, bias_rounding(site.weight, channels, bias, norm, grid.scale))


@run_while_tracing
def _match_traced(lines: list[Any], done: int) -> int:
    nth = match(calling_frame(traced_frame()), [Line(*line) for line in lines], done)
    return -1 if nth is None else nth
