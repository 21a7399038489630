"""Measuring what quantizers do to a model's outputs."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor, nn

from leanstep._nest import named_tensors, tensors
from leanstep.qat._example import Example, run
from leanstep.qat._place.plan import Plan
from leanstep.qat._place.survey import sample_rows
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.forward import Reading
from leanstep.qat._simulate.state import Quantizer, overriding


def relative_error(results: Iterable[list[Tensor]], expected: Sequence[list[Tensor]]) -> float:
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


def real_positions(model: nn.Module, batch: Example) -> Callable[[Tensor], Tensor]:
    """Return a function that drops the padded positions of a tensor shaped (batch, length, ...).

    True marks padding in an argument named like `padding_mask`, and a token in `attention_mask`.
    Any other `mask` may mean either, so it counts only if a whole row is True, as padding never is.
    """
    arguments = dict(zip(inspect.signature(model.forward).parameters, batch.args, strict=False))
    keep: dict[torch.Size, Tensor] = {}
    for name, mask in named_tensors(arguments | batch.kwargs):
        if name.endswith("mask") and mask.dim() == 2 and ((mask == 0) | (mask == 1)).all():
            real = mask == (0 if "pad" in name else 1)
            known = "pad" in name or "attention" in name or real.all(1).any()
            if known and real.any(1).all():
                keep[mask.shape] = real & keep.get(mask.shape, real)
    return lambda x: x[keep[x.shape[:2]].to(x.device)] if x.shape[:2] in keep else x


def what_counts(model: nn.Module, size: int, batch: Example, outputs: list[Tensor]) -> list[Tensor]:
    """Return the outputs without their padding, and then again less their means over channels.

    A softmax ignores what all of a token's logits share. In GPT-2 that would hide any error. An
    output of over `size` elements is sampled, since every batch's is kept.
    """
    real = [
        sample_rows(x, math.ceil(size / x.shape[-1])) if x.numel() > size else x
        for x in map(real_positions(model, batch), outputs)
    ]
    floats = [x for x, whole in zip(real, outputs, strict=True) if whole.dim() > 1]
    floats = [x for x in floats if x.is_floating_point()]
    return real + [x - x.nan_to_num(0, 0, 0).mean(-1, keepdim=True) for x in floats]


class Trials:
    """Runs a model that is being served with only some of its quantizers, against none at all.

    `view` turns a batch's outputs into the tensors that are compared.
    """

    def __init__(
        self,
        caller: str,
        model: nn.Module,
        plan: Plan,
        batches: list[Example],
        view: Callable[[Example, list[Tensor]], list[Tensor]] = lambda _, outputs: outputs,
    ) -> None:
        self.caller, self.model, self.plan, self.batches = caller, model, plan, batches
        self.quantizers, self._view = list(plan.in_use().values()), view
        with overriding(plan.quantizers.values(), _in_float="it is the float model"):
            self._expected = list(map(self._outputs, batches))
        if not any(self._expected):
            raise TypeError(
                f"{caller}: the model returned no tensor to measure an error on. Return tensors, "
                "alone or in tuples, lists, dicts or dataclasses. The model was not changed."
            )

    def error(self, rounding: Collection[Quantizer]) -> float:
        """Return the distance from the float model's outputs when just these quantizers round."""
        idle = set(self.quantizers).difference(rounding)
        with (
            overriding(self.plan.quantizers.values(), fake_quant_enabled=True),
            overriding(idle, fake_quant_enabled=False),
        ):
            return relative_error(map(self._outputs, self.batches), self._expected)

    def _outputs(self, batch: Example) -> list[Tensor]:
        outputs = run(self.caller, self.model, batch, Reading(self.plan), "a batch")
        return self._view(batch, tensors(outputs))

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
