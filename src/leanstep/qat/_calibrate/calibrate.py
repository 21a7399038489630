"""`calibrate` and `sensitivity`."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from leanstep._nest import tensors
from leanstep.qat._calibrate.forms import list_layers
from leanstep.qat._calibrate.harm import Trials, without_ranges
from leanstep.qat._calibrate.search import Search
from leanstep.qat._calibrate.smooth import watch
from leanstep.qat._example import Example, as_example, run, serving
from leanstep.qat._place.plan import Plan
from leanstep.qat._place.survey import Findings, Survey
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.forward import plan_of
from leanstep.qat._simulate.smoothing import SmoothedInput
from leanstep.qat._simulate.state import Quantizer, overriding
from leanstep.qat._targets import Target

Model = TypeVar("Model", bound=nn.Module)


@torch.inference_mode(False)
def calibrate(model: Model, batches: Iterable[Any], *, max_error: float | None = None) -> Model:
    """Find a prepared model's ranges from data, decide what stays in float, and return the model.

    The model runs as it will be served: in `eval()`, without gradients. Its modes and switches
    are restored afterwards. Earlier ranges and decisions are replaced, except where
    `disable_observer` has fixed a range. Once `quantize` has smoothed a model's layers, they keep
    their forms, and what it left in float stays so. If this call fails, the model is as it was.

    Tensors in which unlike ranges meet are left in float. Without a budget, so are the inputs of a
    transformer's linear layers where outliers set the range.

    Args:
        model: A prepared model.
        batches: Each is a tensor, a tuple or list of arguments, or a mapping of keywords.
        max_error: A budget for the relative L2 distance from the float model's outputs on these
            batches, for the worst output. As few layers are left in float as a greedy search
            needs to meet it. The search runs the first batch twice for each layer.

    Examples:
        >>> from leanstep.qat import prepare
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 2))
        >>> x = torch.randn(64, 4)
        >>> expected = model.eval()(x)
        >>> model = calibrate(prepare(model, (x,)), x.split(32), max_error=0.05)
        >>> bool(0 < (model(x) - expected).norm() / expected.norm() <= 0.05)
        True
    """
    plan = plan_of("calibrate", model)
    if max_error is not None:
        check_budget("calibrate", "max_error", max_error)
    examples = as_examples("calibrate", batches)
    with undone_on_failure(plan), serving(model):
        fixed = fixed_ranges(plan)
        if plan.is_smoothed():
            fixed |= {q for q in plan.quantizers.values() if q._in_float}
        smoothed = {q for q in _static(plan) if isinstance(q, SmoothedInput) and not q._in_float}
        for quantize, channels in watch(
            "calibrate", model, plan, examples, smoothed - fixed
        ).items():
            channels.set_range(quantize)
            fixed.add(quantize)
        find_ranges("calibrate", model, plan, examples, fixed, spare_outliers=max_error is None)
        if max_error is not None:
            _meet_budget(model, plan, examples, float(max_error))
    plan.agreed = False
    return model


@torch.inference_mode(False)
def sensitivity(model: nn.Module, batches: Iterable[Any]) -> dict[str, float]:
    """Return the harm that each quantizer does, by its name in the model, the most harmful first.

    A quantizer's harm is the relative L2 distance from the float model's outputs, for the worst
    output, when it alone rounds. Those that are left in float are not listed. The batches run
    once for each quantizer, in `eval()`, and the model is not changed.

    Args:
        model: A prepared model that has been calibrated or trained.
        batches: As for `calibrate`.

    Examples:
        >>> from leanstep.qat import prepare, qconfig
        >>> model, x = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 2)), torch.randn(64, 4)
        >>> model = calibrate(prepare(model, (x,), qconfig(overrides={"1": qconfig(2)})), [x])
        >>> next(iter(sensitivity(model, [x])))
        '1.weight_fake_quant'
    """
    plan = plan_of("sensitivity", model)
    examples = as_examples("sensitivity", batches)
    with overriding(without_ranges("sensitivity", plan), _in_float="no range"), serving(model):
        trials = Trials("sensitivity", model, plan, examples)
        harm = {name: trials.error([quantize]) for name, quantize in plan.in_use().items()}
    return dict(sorted(harm.items(), key=lambda item: -item[1]))


def check_budget(caller: str, name: str, budget: object) -> None:
    number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    if not (number and 0 <= budget < math.inf):  # type: ignore[operator]
        raise ValueError(
            f"{caller}: {name}={budget!r} is not a share. Pass a number such as 0.05. The model "
            "was not changed."
        )


def as_examples(caller: str, batches: Iterable[Any]) -> list[Example]:
    if isinstance(batches, Tensor | Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(
            f"{caller}: batches is a {type(batches).__name__}. Pass an iterable of batches, such "
            "as [batch] or x.split(32). The model was not changed."
        )
    examples = []
    for batch in batches:
        inputs = (batch,) if isinstance(batch, Tensor) else batch
        inputs = tuple(inputs) if isinstance(inputs, list) else inputs
        # A loader may fill the same objects again for its next batch.
        examples.append(as_example(caller, inputs, "a batch").copy(caller))
    examples = [
        each for each in examples if any(x.numel() for x in tensors(each)) or not tensors(each)
    ]
    if not examples:
        raise ValueError(
            f"{caller}: batches is empty. Pass at least one batch of real data, and remember that "
            "an iterator runs only once. The model was not changed."
        )
    return examples


def _static(plan: Plan) -> list[FakeQuantize]:
    return [q for q in plan.quantizers.values() if isinstance(q, FakeQuantize)]


def fixed_ranges(plan: Plan) -> set[Quantizer]:
    return {q for q in _static(plan) if not q.observer_enabled and q.calibrated}


@contextmanager
def undone_on_failure(plan: Plan) -> Iterator[None]:
    attributes = {q: dict(vars(q)) for q in plan.quantizers.values()}
    buffers = [(buffer, buffer.clone()) for q in _static(plan) for buffer in q.buffers()]
    try:
        yield
    except BaseException:
        for buffer, saved in buffers:
            buffer.copy_(saved)
        for quantize, own in attributes.items():
            vars(quantize).update(own)
        raise


def find_ranges(
    caller: str,
    model: nn.Module,
    plan: Plan,
    examples: list[Example],
    fixed: set[Quantizer],
    *,
    spare_outliers: bool,
) -> None:
    """Replace all ranges but the fixed ones, and leave in float what one scale would ruin."""
    for quantize in set(plan.quantizers.values()) - fixed:
        if not isinstance(quantize, SmoothedInput):
            quantize._in_float = plan.unsafe.get(quantize, "")
    for quantize in plan.replaced() - plan.unsafe.keys():
        quantize._in_float = "the layers after it round their own inputs"
    findings = _observe(caller, model, plan, examples, fixed)
    harmful = findings.unlike_ranges() | (findings.outliers() if spare_outliers else {})
    for quantize, reason in harmful.items():
        if quantize not in fixed:
            quantize._in_float = reason


def _observe(
    caller: str, model: nn.Module, plan: Plan, examples: list[Example], fixed: set[Quantizer]
) -> Findings:
    """Have the observers start afresh, and watch the float model's tensors."""
    observing = [q for q in _static(plan) if q not in fixed and not q._in_float]
    counts = [q.observer.batches.clone() for q in observing]
    for quantize in observing:
        quantize.observer.batches.zero_()
    findings, finite = Findings(plan), False
    with (
        overriding(plan.quantizers.values(), fake_quant_enabled=False),
        overriding(observing, training=True, observer_enabled=True),
    ):
        for example in examples:
            outputs = run(caller, model, example, Survey(findings), "a batch")
            finite |= not any(x.isnan().any() for x in tensors(outputs))
    unseen = {
        q: count for q, count in zip(observing, counts, strict=True) if not q.observer.batches
    }
    if unseen and not finite:
        raise ValueError(
            f"{caller}: every batch gave NaN, so no range could be found. Check the data and the "
            "weights. The model was not changed."
        )
    for quantize, count in unseen.items():  # These batches took another branch.
        quantize.observer.batches.copy_(count)
    return findings


def _meet_budget(model: nn.Module, plan: Plan, examples: list[Example], budget: float) -> None:
    trials = Trials("calibrate", model, plan, examples)
    search = Search(
        list_layers(plan, Target(), {}),
        partial(Trials, "calibrate", model, plan, examples[:1]),
        partial(trials.error, trials.quantizers),
        budget,
        f"calibrate chose it to meet max_error={budget:g}",
    )
    if not search.run():
        raise ValueError(
            f"calibrate: max_error={budget:g} can't be met with any layer quantized. The least "
            f"error found is {search.least:.3g}. Raise the budget, use more bits, or train the "
            "model. The model was not changed."
        )
