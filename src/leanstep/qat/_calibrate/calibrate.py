"""`calibrate` and `sensitivity`."""

import bisect
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from leanstep.qat._calibrate.harm import Trials, without_ranges
from leanstep.qat._example import Example, as_example, run, serving
from leanstep.qat._nested import tensors
from leanstep.qat._place.plan import Plan
from leanstep.qat._place.survey import Findings, Survey
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.forward import plan_of
from leanstep.qat._simulate.state import Quantizer, overriding

Model = TypeVar("Model", bound=nn.Module)


@torch.inference_mode(False)
def calibrate(model: Model, batches: Iterable[Any], *, max_error: float | None = None) -> Model:
    """Find a prepared model's ranges from data, decide what stays in float, and return the model.

    The model runs as it will be served: in `eval()`, without gradients. Its modes and switches
    are restored afterwards. Earlier ranges and decisions are replaced, except where
    `disable_observer` has fixed a range. If this call fails, the model is as it was.

    Tensors in which unlike ranges meet are left in float. Without a budget, so are the inputs of a
    transformer's linear layers where outliers set the range.

    Args:
        model: A prepared model.
        batches: Each is a tensor, a tuple or list of arguments, or a mapping of keywords.
        max_error: A budget for the relative L2 distance from the float model's outputs on these
            batches, for the worst output. As few layers are left in float as a greedy search
            needs to meet it. The search runs the batches at least once for each layer.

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
    _check_budget(max_error)
    examples = _examples("calibrate", batches)
    with _undone_on_failure(plan), serving(model):
        fixed = {q for q in _static(plan) if not q.observer_enabled and q.calibrated}
        for quantize in set(plan.quantizers.values()) - fixed:
            quantize._in_float = plan.unsafe.get(quantize, "")
        findings = _observe(model, plan, examples, fixed)
        harmful = findings.unlike_ranges() | (findings.outliers() if max_error is None else {})
        for quantize, reason in harmful.items():
            if quantize not in fixed:
                quantize._in_float = reason
        if max_error is not None:
            _meet_budget(Trials("calibrate", model, plan, examples), float(max_error))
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
    examples = _examples("sensitivity", batches)
    with overriding(without_ranges("sensitivity", plan), _in_float="no range"), serving(model):
        trials = Trials("sensitivity", model, plan, examples)
        harm = {name: trials.error([quantize]) for name, quantize in plan.in_use().items()}
    return dict(sorted(harm.items(), key=lambda item: -item[1]))


def _check_budget(max_error: object) -> None:
    if max_error is None:
        return
    number = isinstance(max_error, numbers.Real) and not isinstance(max_error, bool)
    if not (number and 0 <= max_error < math.inf):  # type: ignore[operator]
        raise ValueError(
            f"calibrate: max_error={max_error!r} is not a relative error. Pass a number such as "
            "0.05, or None. The model was not changed."
        )


def _examples(caller: str, batches: Iterable[Any]) -> list[Example]:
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


@contextmanager
def _undone_on_failure(plan: Plan) -> Iterator[None]:
    decisions = {q: q._in_float for q in plan.quantizers.values()}
    buffers = [(buffer, buffer.clone()) for q in _static(plan) for buffer in q.buffers()]
    try:
        yield
    except BaseException:
        for buffer, saved in buffers:
            buffer.copy_(saved)
        for quantize, reason in decisions.items():
            quantize._in_float = reason
        for quantize in _static(plan):
            quantize._has_range = False
            quantize._look_for_range()
        raise


def _observe(
    model: nn.Module, plan: Plan, examples: list[Example], fixed: set[FakeQuantize]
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
            outputs = run("calibrate", model, example, Survey(findings), "a batch")
            finite |= not any(x.isnan().any() for x in tensors(outputs))
    unseen = {
        q: count for q, count in zip(observing, counts, strict=True) if not q.observer.batches
    }
    if unseen and not finite:
        raise ValueError(
            "calibrate: every batch gave NaN, so no range could be found. Check the data and the "
            "weights. The model was not changed."
        )
    for quantize, count in unseen.items():  # These batches took another branch.
        quantize.observer.batches.copy_(count)
    return findings


class _Layer(NamedTuple):
    """The quantizers that go when a layer is left in float. Layers may share activations."""

    weights: frozenset[Quantizer]
    activations: frozenset[Quantizer]

    @property
    def quantizers(self) -> frozenset[Quantizer]:
        return self.weights | self.activations


def _layers(plan: Plan) -> list[_Layer]:
    """Share out the quantizers in use. One that feeds no layer goes with the layer before it."""
    in_use = set(plan.in_use().values())
    sites = [plan.sites[key] for key in plan.path]
    inputs = {q for site in sites if site.weights for q in site.inputs}
    layers: dict[frozenset[Quantizer], set[Quantizer]] = {}
    latest = layers.setdefault(frozenset(), set())
    for site in sites:
        if site.weights:
            latest = layers.setdefault(frozenset(site.weights), set())
            latest.update(site.inputs)
        latest.update({*site.inputs, *filter(None, [site.output])} - inputs)
    found = (_Layer(weights & in_use, frozenset(rest & in_use)) for weights, rest in layers.items())
    return [layer for layer in found if layer.quantizers]


def _meet_budget(trials: Trials, budget: float) -> None:
    """Leave layers in float, the most harmful first, and then take back all that can be."""

    def left(layers: Iterable[_Layer]) -> set[Quantizer]:
        return {quantize for layer in layers for quantize in layer.quantizers}

    def meets(in_float: set[Quantizer]) -> bool:
        return trials.error(set(trials.quantizers) - in_float) <= budget

    if meets(set()):
        return
    harm = {layer: trials.error(layer.quantizers) for layer in _layers(trials.plan)}
    ranked = sorted(harm, key=lambda layer: -harm[layer])
    count = bisect.bisect_left(range(len(ranked)), True, 1, key=lambda k: meets(left(ranked[:k])))
    chosen = ranked[:count]
    for layer in reversed(ranked[:count]):
        if meets(left(others := [other for other in chosen if other is not layer])):
            chosen = others
    # Most harm is done to activations, and integer weights still make the file smaller.
    in_float = left(chosen)
    for layer in reversed(chosen):
        if layer.activations and layer.weights and meets(in_float - layer.weights):
            in_float -= layer.weights
    if not any(layer.weights - in_float for layer in ranked) or not meets(in_float):
        raise ValueError(
            f"calibrate: max_error={budget:g} can't be met with any layer quantized. With all of "
            f"them the error is {trials.error(trials.quantizers):.3g}. Raise the budget, use more "
            "bits, or train the model. The model was not changed."
        )
    for quantize in in_float:
        quantize._in_float = f"calibrate chose it to meet max_error={budget:g}"
