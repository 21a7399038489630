"""The forms that each layer can take, with what each costs and how much it harms the outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from leanstep.qat._calibrate.smooth import Noise, wants_per_token
from leanstep.qat._place.plan import Plan, Site
from leanstep.qat._simulate.smoothing import SmoothedInput
from leanstep.qat._simulate.state import Quantizer
from leanstep.qat._targets import WIDEST_SAFE_SIGNED, Target

# What each form adds to a layer's time, in units of its fastest form's. These are ONNX Runtime's
# kernels on a CPU with VNNI. Only the order of the search depends on them.
_PER_TOKEN, _UNSIGNED_WEIGHTS, _FLOAT = 0.3, 1.1, 2.3
# Float weights take 3 more bytes each, and twice the file counts as a quarter more time.
_FLOAT_BYTES = 3 * 0.25


class Form(NamedTuple):
    """One way to run a layer. Narrow weights have 7 bits, which every CPU multiplies fast."""

    cost: float = 0.0
    in_float: frozenset[Quantizer] = frozenset()
    per_token: bool = False
    narrow: bool = False


@dataclass(eq=False)
class Layer:
    """The quantizers that go when a layer is left in float. Layers may share activations.

    Attributes:
        sites: The places of its calls.
        forms: The fastest comes first.
        smoothed: The quantizer of its input, if the search may change that one's form.
        noise: What smoothing estimated for that input.
    """

    weights: frozenset[Quantizer]
    activations: frozenset[Quantizer] = frozenset()
    sites: list[Site] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)
    smoothed: SmoothedInput | None = None
    noise: Noise | None = None

    def harms(self, measure: Callable[[frozenset[Quantizer]], float]) -> dict[Form, float]:
        """Return each form's squared error, from measurements made in the first form."""
        inputs, weights = (measure(q) ** 2 if q else 0.0 for q in (self.activations, self.weights))
        first, harms = self.forms[0], {}
        for form in self.forms:
            of_inputs = 0.0 if self.activations <= form.in_float else inputs
            of_weights = 0.0 if self.weights <= form.in_float else weights
            if self.noise is not None and form.per_token and not first.per_token:
                of_inputs *= self.noise.per_token / (self.noise.one_range or 1)
            harms[form] = of_inputs + of_weights / (4 if first.narrow and not form.narrow else 1)
        return harms


def take(choices: Mapping[Layer, Form], reason: str) -> None:
    """Put the layers in these forms."""
    for layer, form in choices.items():
        for quantize in layer.weights | layer.activations:
            quantize._in_float = ""
        if layer.smoothed is not None:
            layer.smoothed.per_token = form.per_token
        for weight in layer.weights if layer.forms[0].narrow else ():
            weight.bits = WIDEST_SAFE_SIGNED if form.narrow else weight._full_bits
    for form in choices.values():
        for quantize in form.in_float:
            quantize._in_float = reason


def list_layers(plan: Plan, target: Target, noises: Mapping[SmoothedInput, Noise]) -> list[Layer]:
    """Return the layers that have quantizers in use, with their forms."""
    operations = [each for each in plan.operations if each.site is not None]
    all_work = sum(each.multiply_adds for each in operations) or 1
    all_size = sum(size for each in operations for _, size in each.stored) or 1
    layers = _share_out(plan)
    for layer in layers:
        own = [each for each in operations if each.site in layer.sites]
        work = sum(each.multiply_adds for each in own) / all_work
        size = sum(size for each in own[:1] for _, size in each.stored) / all_size
        smoothed = [q for q in layer.activations if isinstance(q, SmoothedInput)]
        if smoothed and smoothed[0] in noises:
            layer.smoothed, layer.noise = smoothed[0], noises[smoothed[0]]
        layer.forms = _integer_forms(layer, target, work)
        if layer.activations and layer.weights and not smoothed:
            layer.forms.append(Form(_FLOAT * work, layer.activations))
        everything = layer.weights | layer.activations
        layer.forms.append(Form(_FLOAT * work + _FLOAT_BYTES * size, everything))
    return layers


def _integer_forms(layer: Layer, target: Target, work: float) -> list[Form]:
    wide = any(q.bits > WIDEST_SAFE_SIGNED for q in layer.weights)
    widths = [Form()]
    if wide and target.narrow_weights and any(site.integer_input for site in layer.sites):
        widths = [Form(narrow=True)]
    elif wide and not target.signed_weights and layer.noise is not None:
        widths = [Form(narrow=True), Form(_UNSIGNED_WEIGHTS * work)]
    if layer.noise is None:
        return widths
    per_token = [
        each._replace(cost=each.cost + _PER_TOKEN * work, per_token=True) for each in widths
    ]
    return per_token if wants_per_token(layer.noise) else widths + per_token


def _share_out(plan: Plan) -> list[Layer]:
    """Share out the quantizers in use. One that feeds no layer goes with the layer before it."""
    in_use = frozenset(plan.in_use().values())
    sites = [plan.sites[key] for key in plan.path]
    inputs = {q for site in sites if site.weights for q in site.inputs}
    latest = Layer(frozenset())
    layers = {latest.weights: latest}
    for site in sites:
        if weights := frozenset(site.weights):
            latest = layers.setdefault(weights, Layer(weights & in_use))
            latest.sites.append(site)
            latest.activations |= in_use.intersection(site.inputs)
        latest.activations |= in_use.intersection([*site.inputs, site.output]) - inputs
    return [layer for layer in layers.values() if layer.weights or layer.activations]
