"""`quantize`."""

import math
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from leanstep.qat._calibrate.calibrate import (
    Model,
    as_examples,
    check_budget,
    find_ranges,
    fixed_ranges,
    undone_on_failure,
)
from leanstep.qat._calibrate.forms import list_layers
from leanstep.qat._calibrate.harm import Trials, what_counts
from leanstep.qat._calibrate.search import Search
from leanstep.qat._calibrate.smooth import smooth
from leanstep.qat._example import Example, serving
from leanstep.qat._place.plan import Plan
from leanstep.qat._place.prepare import preparing
from leanstep.qat._place.summary import share_of_multiply_adds
from leanstep.qat._simulate.config import default_qat_qconfig
from leanstep.qat._simulate.forward import is_prepared, plan_of
from leanstep.qat._simulate.state import overriding
from leanstep.qat._targets import WIDEST_SAFE_SIGNED, Target, named_target, regridded

# Elements of each output, over all batches. A language model's logits would fill any memory.
_KEPT_OUTPUTS = 2**24


@torch.inference_mode(False)
def quantize(
    model: Model,
    batches: Iterable[Any],
    *,
    metric: Callable[[Model], float] | None = None,
    max_drop: float = 0.01,
    target: str | None = None,
) -> Model:
    """Give each layer the fastest form that keeps a metric, in place, and return the model.

    The model is prepared, unless it already is, and calibrated. Each linear layer's outliers move
    into its weights, by a gain for each input channel, and its bias makes up for the mean error of
    its rounded weights. If the model then loses too much, the layers that do most harm get a range
    for each token, wider weights, or float. In none of these forms does a sample's result depend
    on the rest of its batch. Progress goes to standard error.

    The result can be trained further, exported or converted. Its parameters are unchanged, and its
    state dict loads into a fresh model after `prepare`. If this call fails, the model is as it was.

    Args:
        model: A float model, or one that was prepared with settings of your own.
        batches: Real inputs, as for `calibrate`. The first also traces the model and ranks the
            layers, for which it runs twice for each layer.
        metric: Scores the model, higher being better. It is called up to about 20 times, in
            `eval()` and without gradients. By default the drop is the squared relative distance
            from the float model's outputs on the batches, so 0.01 allows a distance of 10%. That
            leaves out the positions that an argument named like `attention_mask` marks as padding.
        max_drop: The share of the float model's score that may be lost.
        target: What you will pass to `export_onnx`. By default, linear layers start with 7-bit
            weights, which are both safe and fast on every CPU.

    Raises:
        ValueError: If the budget can't be met with any layer quantized. It gives the best found.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        >>> x = torch.randn(64, 4) * torch.tensor([1, 1, 1, 100])
        >>> expected = model(x)
        >>> model = quantize(model, x.split(32), max_drop=0.001)
        >>> bool(0 < (model(x) - expected).square().sum() / expected.square().sum() <= 0.001)
        True

    Source: Xiao et al., "SmoothQuant" (2023); Nagel et al., "Data-Free Quantization" (2019).
    """
    check_budget("quantize", "max_drop", max_drop)
    if metric is not None and not callable(metric):
        raise TypeError(
            f"quantize: metric={metric!r} can't be called. Pass a function from the model to a "
            "score, higher being better. The model was not changed."
        )
    settings, examples = named_target("quantize", target), as_examples("quantize", batches)
    with ExitStack() as stack:
        if not is_prepared(model):
            stack.enter_context(preparing("quantize", model, examples[0], default_qat_qconfig))
        plan = plan_of("quantize", model)
        with undone_on_failure(plan), serving(model):
            _choose_forms(model, plan, examples, metric, float(max_drop), settings)
    plan.agreed = False
    return model


def _choose_forms(
    model: nn.Module,
    plan: Plan,
    batches: list[Example],
    metric: Callable[[Any], float] | None,
    max_drop: float,
    target: Target,
) -> None:
    _say(f"calibrating on {len(batches)} batch{'es' * (len(batches) > 1)}")
    fixed = fixed_ranges(plan)
    free = [site for site in plan.sites.values() if site.weight and site.weight not in fixed]
    for weight in filter(None, (site.weight for site in free)):
        weight.bits = weight._full_bits
    widest = 8 if target.needs_vnni else WIDEST_SAFE_SIGNED
    bits = {x.smoothed: min(x.weight.bits, widest) for x in free if x.smoothed and x.weight}
    noises = smooth(model, plan, batches, bits)
    find_ranges("quantize", model, plan, batches, fixed | set(noises), spare_outliers=False)
    layers = list_layers(plan, target, noises)
    view = partial(what_counts, model, math.ceil(_KEPT_OUTPUTS / len(batches)))
    trials = partial(Trials, "quantize", model, plan, view=view)
    drop = _distance(trials(batches)) if metric is None else _metric_drop(model, plan, metric)

    def loss() -> float:
        with overriding(plan.quantizers.values(), fake_quant_enabled=True), regridded(plan, target):
            found = drop()
        _say(f"a drop of {found:.3g} with {_integer_share(plan)}")
        return found

    def progress(count: int) -> None:
        _say(f"ranking layer {count} of {len(layers)}", "\n" if count == len(layers) else "\r")

    reason = f"quantize chose it to meet max_drop={max_drop:g}"
    search = Search(layers, partial(trials, batches[:1]), loss, max_drop, reason, progress)
    if not search.run():
        raise ValueError(
            f"quantize: max_drop={max_drop:g} can't be met with any layer quantized. The best "
            f"found was a drop of {search.least:.3g}. Raise max_drop, or call qat.prepare and "
            "train the model. The model was not changed."
        )
    _say(f"done, with {_integer_share(plan)}")


def _distance(trials: Trials) -> Callable[[], float]:
    return lambda: trials.error(trials.quantizers) ** 2


def _metric_drop(
    model: nn.Module, plan: Plan, metric: Callable[[Any], float]
) -> Callable[[], float]:
    """Return a function that measures the share of the float model's score that is lost."""

    def score() -> float:
        with serving(model):  # Each call gets the same random numbers.
            result = metric(model)
        try:
            return float(result)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"quantize: metric returned a {type(result).__name__}. Return one number, higher "
                "being better. The model was not changed."
            ) from error

    with overriding(plan.quantizers.values(), _in_float="it is the float model"):
        best = score()
    if best == 0 or not math.isfinite(best):
        raise ValueError(
            f"quantize: metric gives the float model {best}, of which max_drop can't be a share. "
            "Use a score such as an accuracy, or 1 minus an error. The model was not changed."
        )
    _say(f"the float model scores {best:.5g}")
    return lambda: (best - found) / abs(best) if math.isfinite(found := score()) else math.inf


def _integer_share(plan: Plan) -> str:
    return f"{share_of_multiply_adds(plan):.0%} of the multiply-adds integer"


def _say(text: str, end: str = "\n") -> None:
    print(f"quantize: {text}", end=end, file=sys.stderr, flush=True)
