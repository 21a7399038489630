"""Finding the tensors that one scale would ruin, from their values."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep.qat._ops import Call, Kind
from leanstep.qat._place.plan import Key, Plan, in_use
from leanstep.qat._simulate.forward import Simulation
from leanstep.qat._simulate.grid import cover
from leanstep.qat._simulate.state import Quantizer

# Beside a range this many times its own, an operand is left with 4 bits of the 8.
_UNLIKE = 16
# Where outliers set its input's range, a layer's median result is off by more than this share.
_COARSE = 0.025
SAMPLED_TOKENS = 64  # Of each batch.
OUTLIERS = "outliers set its range"


def magnitudes(operands: Sequence[Tensor]) -> list[float]:
    """Return each operand's largest finite magnitude."""
    return [
        float(x.abs().nan_to_num(0, 0).amax()) if x.numel() and _has_values(x) else 0.0
        for x in operands
    ]


def sample_rows(x: Tensor, count: int) -> Tensor:
    """Return up to `count` evenly spaced vectors along the last dimension, as a new matrix."""
    rows = x.reshape(-1, x.shape[-1])
    places = torch.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=torch.float64)
    return rows[places.long()]


def _has_values(x: Tensor) -> bool:
    return x.layout is torch.strided and not (x.is_meta or x.is_nested)


def unlike_ranges(plan: Plan, seen: Mapping[Key, Sequence[float]]) -> dict[Quantizer, str]:
    """Return, with the reason, the quantizers that would give unlike tensors one scale."""
    found: dict[Quantizer, str] = {}
    for key, sizes in seen.items():
        join = plan.joins[key]
        signals = [size for i, size in enumerate(sizes) if i in join.signals and size > 0]
        if signals and max(sizes) > _UNLIKE * min(signals):
            reason = f"{join.label} joins unlike ranges, {max(sizes):.3g} and {min(signals):.3g}"
            found = dict.fromkeys(join.quantizers, reason) | found
    return found


class Findings:
    """What the passes of a `Survey` have seen so far."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.magnitudes: dict[Key, list[float]] = {}
        self.token_errors: dict[Key, list[Tensor]] = {}

    def unlike_ranges(self) -> dict[Quantizer, str]:
        return unlike_ranges(self.plan, self.magnitudes)

    def outliers(self) -> dict[Quantizer, str]:
        """Return, with the reason, the quantizers of inputs whose range is set by a few values."""
        found: dict[Quantizer, str] = {}
        for key, errors in self.token_errors.items():
            error, source = float(torch.cat(errors).nanmedian()), self.plan.sites[key].source
            if source is not None and error > _COARSE:
                found[source] = f"{OUTLIERS}, so a typical token would be {error:.1%} off"
        return found


class Survey(Simulation):
    """Simulates a pass, and adds what it sees to the findings."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(findings.plan)
        self.findings = findings
        layers = (key for key in reversed(self.plan.path) if self.plan.sites[key].weights)
        self._last_layer = next(layers, None)

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        if key is not None and key in self.plan.joins:
            now = magnitudes(call.operands(kind))
            before = self.findings.magnitudes.get(key, now)
            self.findings.magnitudes[key] = list(map(max, before, now))
        elif key is not None and key in self.plan.token_layers and not self._is_smoothed(key):
            linear = call.as_linear() if kind is Kind.MATMUL else call
            if linear.input.numel():
                x, weight = linear.input.float(), linear.get(1, "weight").float()
                errors = _token_errors(x, weight, logits=key == self._last_layer)
                self.findings.token_errors.setdefault(key, []).append(errors)
        return super().handle(call, kind, key)

    def _is_smoothed(self, key: Key) -> bool:
        return in_use(self.plan.sites[key].smoothed) is not None


def _token_errors(x: Tensor, weight: Tensor, logits: bool) -> Tensor:
    """Return how far rounding `x` to 8 bits moves the product, for a sample of its tokens."""
    grid, tokens = cover(x.amin(), x.amax(), 8, symmetric=False), sample_rows(x, SAMPLED_TOKENS)
    return product_errors(tokens, grid.integers(tokens) * grid.scale, weight, logits)


def product_errors(tokens: Tensor, rounded: Tensor, weight: Tensor, logits: bool) -> Tensor:
    """Return how far each token's product with a weight is moved, as a share of its size.

    A softmax ignores what all of a token's logits share. In GPT-2 that would hide any error.
    """
    size = torch.std if logits and len(weight) > 1 else torch.norm
    return size((rounded - tokens) @ weight.T, dim=1) / size(tokens @ weight.T, dim=1)
