"""Measuring what quantizers do to a model's outputs."""

import math
from collections.abc import Collection, Sequence

from torch import Tensor, nn

from leanstep.qat._example import Example, run
from leanstep.qat._nested import tensors
from leanstep.qat._place.plan import Plan
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.forward import Reading
from leanstep.qat._simulate.state import Quantizer, overriding


def relative_error(results: Sequence[list[Tensor]], expected: Sequence[list[Tensor]]) -> float:
    """Return the relative L2 distance, over all the batches, of the output for which it is worst.

    Outputs that aren't floating point, such as labels, count only if there are no others.
    """
    errors: dict[int, float] = {}
    norms: dict[int, float] = {}
    for found, wanted in zip(results, expected, strict=True):
        if [x.shape for x in found] != [x.shape for x in wanted]:
            return math.inf
        for i in [i for i, x in enumerate(wanted) if x.is_floating_point()] or range(len(wanted)):
            finite = wanted[i].isfinite()
            x, y = found[i].float().where(finite, 0), wanted[i].float().where(finite, 0)
            errors[i] = errors.get(i, 0) + float((x - y).norm().nan_to_num(math.inf)) ** 2
            norms[i] = norms.get(i, 0) + float(y.norm()) ** 2
    return max((math.sqrt(errors[i] / (norms[i] or 1)) for i in errors), default=0.0)


class Trials:
    """Runs a model that is being served with only some of its quantizers, against none at all."""

    def __init__(self, caller: str, model: nn.Module, plan: Plan, batches: list[Example]) -> None:
        self.caller, self.model, self.plan, self.batches = caller, model, plan, batches
        self.quantizers = list(plan.in_use().values())
        self._expected = self._outputs(())
        if not any(self._expected):
            raise TypeError(
                f"{caller}: the model returned no tensor to measure an error on. Return tensors, "
                "alone or in tuples, lists, dicts or dataclasses. The model was not changed."
            )

    def error(self, rounding: Collection[Quantizer]) -> float:
        """Return the distance from the float model's outputs when just these quantizers round."""
        return relative_error(self._outputs(rounding), self._expected)

    def _outputs(self, rounding: Collection[Quantizer]) -> list[list[Tensor]]:
        idle = set(self.quantizers).difference(rounding)
        with (
            overriding(self.plan.quantizers.values(), fake_quant_enabled=True),
            overriding(idle, fake_quant_enabled=False),
        ):
            return [
                tensors(run(self.caller, self.model, batch, Reading(self.plan), "a batch"))
                for batch in self.batches
            ]

    def culprit(self) -> tuple[str, float]:
        """Find a very harmful quantizer in few passes, by halving. Return its name and its harm."""
        suspects = self.quantizers
        while len(suspects) > 1:
            middle = len(suspects) // 2
            suspects = max(suspects[:middle], suspects[middle:], key=self.error)
        name = next(name for name, q in self.plan.quantizers.items() if q is suspects[0])
        return name, self.error(suspects)


def without_ranges(caller: str, plan: Plan) -> list[FakeQuantize]:
    """Return the quantizers in use that never had a range, and refuse a model in which none has.

    Training doesn't reach a layer that runs only in `eval()`, so such a layer computes in float.
    """
    static = [q for q in plan.in_use().values() if isinstance(q, FakeQuantize)]
    blank = [quantize for quantize in static if not quantize.calibrated]
    if blank and len(blank) == len(static):
        raise RuntimeError(
            f"{caller}: the model was never calibrated. Call qat.calibrate(model, batches), or "
            "train it with observers enabled."
        )
    return blank
