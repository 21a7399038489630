"""Leaving in float the quantizers that a model's structure makes harmful or needless."""

import re

from leanstep.qat._ops import Kind
from leanstep.qat._place.placement import JOINS, Placement, source_of
from leanstep.qat._place.plan import Join
from leanstep.qat._place.survey import unlike_ranges
from leanstep.qat._place.trace import Node
from leanstep.qat._simulate.state import Quantizer

_STREAM = "it is on a residual stream that feeds a layer norm, where a few values dwarf the rest"
_LAST_CAT = "no layer uses its result, so its parts needn't share a scale"
_TIED = "it is tied to a layer, and is rounded as that layer's weight"

# A layer norm that is written out by hand takes a variance or a mean square.
_NORM_CALLS = ("layer_norm", "rms_norm", "var", "std", "var_mean", "pow", "__pow__", "square")
_NORM_CLASS = re.compile("(layer|rms)norm", re.IGNORECASE)
# These carry a residual stream on, as do moves, adds, concatenations and pools.
_CARRIERS = ("to", "float", "type_as", "getitem", "mul", "sub", "div", "roll", "mean")


def make_safe(placement: Placement, nodes: list[Node]) -> None:
    plan, streams = placement.plan, _streams(nodes)
    for node in nodes:
        if node.kind in JOINS and node in placement.ends:
            if node in streams:
                _leave_join(placement, node, _STREAM)
            elif node.kind is Kind.CAT and not placement.leads_to_layer(node):
                _leave_join(placement, node, _LAST_CAT)
    for layer in placement.layers:
        site = placement.site(layer)
        if site.upstream in plan.unsafe:
            placement.quantize_input(layer)
        if layer.kind is Kind.LINEAR and any(streams) and _takes_tokens(layer):
            assert layer.key is not None
            plan.token_layers.add(layer.key)
    _tie_tables(placement)
    seen = {}
    for node in nodes:
        if node.kind in (Kind.ADD, Kind.CAT) and (shared := _sharing(placement, node)):
            assert node.key is not None
            # A constant that is added, such as a bias, only shifts the sum.
            signals = [
                i for i, varies in enumerate(node.varying) if varies or node.kind is Kind.CAT
            ]
            plan.joins[node.key], seen[node.key] = (
                Join(node.label, signals, shared),
                node.magnitudes,
            )
    for quantize, reason in (unlike_ranges(plan, seen) | plan.unsafe).items():
        quantize._in_float = reason


def _streams(nodes: list[Node]) -> set[Node]:
    """Return the calls whose results reach a layer norm with no layer or activation between."""
    feeding: set[Node] = set()
    for node in reversed(nodes):
        if any(_normalises(user) or (user in feeding and _carries(user)) for user in node.users):
            feeding.add(node)
    return feeding


def _normalises(node: Node) -> bool:
    return node.name in _NORM_CALLS or bool(_NORM_CLASS.search(type(node.module).__name__))


def _carries(node: Node) -> bool:
    return node.kind in (Kind.MOVE, *JOINS) or node.name.strip("_") in _CARRIERS


def _takes_tokens(layer: Node) -> bool:
    """Tell whether a layer's input is a batch of sequences, or was one before it was flattened."""
    maker = layer.operands[0]
    before = maker.operands[0] if maker is not None and maker.kind is Kind.MOVE else None
    return layer.rank > 2 or (before is not None and before.rank > 2 and layer.addition)


def _leave_join(placement: Placement, join: Node, reason: str) -> None:
    """Leave in float a join's result and its operands, but for the branches that convolutions make.

    A convolution is an integer kernel only if it rounds its result, which has a scale of its own.
    """
    sources = {source_of(operand) for operand in join.operands}
    ends = [
        end
        for kernel, end in placement.ends.items()
        if end in sources and kernel.kind not in JOINS
        if kernel.kind is Kind.LINEAR or (reason == _STREAM and _starts_stream(end, join))
    ]
    results = [placement.results.get(end) for end in (placement.ends[join], *ends)]
    for quantize in (*placement.site(join).operands.values(), *results):
        if quantize is not None:
            placement.plan.unsafe[quantize] = reason


def _starts_stream(node: Node, join: Node) -> bool:
    """Tell whether all that a join takes from the model's inputs comes from this one result."""
    pending, derived = [node], {node}
    while pending:
        users = set(pending.pop().users) - derived - {join}
        derived |= users
        pending += users
    operands = zip(join.operands, join.varying, strict=True)
    return join.kind is not Kind.POOL and all(x in derived for x, varies in operands if varies)


def _tie_tables(placement: Placement) -> None:
    """Round a table that is also a linear layer's weight as that layer does, to store it once."""
    linears = {
        (weight.parameter, weight.values.stride()): layer
        for layer in placement.layers
        if layer.kind is Kind.LINEAR and placement.site(layer).norm is None
        if (weight := layer.weights[0]).parameter is not None
    }
    for layer in placement.layers:
        site, weight = placement.site(layer), layer.weights[0]
        if site.table is None or getattr(layer.module, "max_norm", None) is not None:
            continue
        if (linear := linears.get((weight.parameter or "", weight.values.stride()))) is not None:
            site.tied, placement.plan.unsafe[site.table] = linear.key, _TIED


def _sharing(placement: Placement, join: Node) -> list[Quantizer]:
    """Return the quantizers that round a join's result before a layer has mixed its parts."""
    found: list[Quantizer | None] = []
    pending, seen = [join], {join}
    while pending:
        node = pending.pop()
        found.append(placement.results.get(node))
        for user in node.users:
            if user.key is not None and (site := placement.plan.sites.get(user.key)):
                found += [q for i, q in site.operands.items() if user.operands[i] is node]
                found.append(site.dynamic)
            if user not in seen and user.kind in (Kind.MOVE, Kind.RELU, *JOINS):
                seen.add(user)
                pending.append(user)
    shared = [q for q in found if q is not None and q not in placement.plan.unsafe]
    if shared and join in placement.ends:
        shared += placement.site(join).operands.values()  # They would serve nothing.
    return shared
