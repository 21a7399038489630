"""Giving linear layers the quantizer that `quantize` smooths their inputs with."""

from collections import defaultdict

from leanstep.qat._ops import Kind
from leanstep.qat._place.placement import JOINS, Placement, source_of
from leanstep.qat._place.trace import Node
from leanstep.qat._simulate.smoothing import SmoothedInput
from leanstep.qat._simulate.state import Quantizer


def place_smoothing(placement: Placement, nodes: list[Node]) -> None:
    """Serve each layer with static 8-bit inputs, unless a convolution has rounded them already."""
    plan, kept = placement.plan, _among_convolutions(placement, nodes)
    sites = plan.sites.values()
    plan.replaceable = {q for site in sites for q in (*site.inputs, site.output) if q} - kept
    calls = defaultdict(list)
    for layer in placement.layers:
        calls[placement.site(layer).weight].append(layer)
    for layers in calls.values():  # The calls that share a weight's range must share its gain.
        if all(_can_smooth(placement, layer) for layer in layers):
            weight = layers[0].weights[0]
            prefix = "" if weight.name == "weight" else f"{weight.name}_"
            smoothed = SmoothedInput(weight.values.shape[1]).sized_for(weight.values)
            placement.add_to_layer(layers[0].owner, f"{prefix}smoothed_fake_quant", smoothed)
            for layer in layers:
                placement.site(layer).smoothed = smoothed


def _can_smooth(placement: Placement, layer: Node) -> bool:
    site = placement.site(layer)
    source = site.operands.get(0, site.upstream)
    if layer.kind is not Kind.LINEAR or source is None:
        return False
    return source.bits == 8 and source in placement.plan.replaceable


def _among_convolutions(placement: Placement, nodes: list[Node]) -> set[Quantizer | None]:
    """Return the quantizers that carry convolutions' results as integers."""
    fed: set[Node] = set()
    found: set[Quantizer | None] = set()
    for node in nodes:
        carries = node.kind in (Kind.MOVE, Kind.RELU, Kind.NORM, *JOINS)
        if node.kind is Kind.CONV or (carries and fed.intersection(node.operands)):
            fed.add(node)
            found.add(placement.results.get(node))
            if node.kind in JOINS and node in placement.ends:
                found.update(placement.site(node).operands.values())
                found.update(placement.results.get(x) for x in map(source_of, node.operands) if x)
    return found
