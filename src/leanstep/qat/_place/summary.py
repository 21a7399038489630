"""`summary`: how much of a model is integer, and why the rest is not."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO, cast

from torch import nn

from leanstep.qat._ops import Kind
from leanstep.qat._place.placement import Placement, masks_logits, qualified
from leanstep.qat._place.plan import Operation, Plan, Site, in_use
from leanstep.qat._place.trace import LAYERS, Node
from leanstep.qat._simulate.config import config_for
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.forward import plan_of
from leanstep.qat._simulate.merged import merged_away
from leanstep.qat._simulate.state import AddedState

_QUANTIZED, _FOLDED, _FLOAT = "Quantized", "Folded", "In float"
_OVERRIDDEN = "its override is None"


def summary(model: nn.Module, *, file: TextIO | None = None) -> None:
    """Print how much of a model is integer, what is folded, and what stays in float and why.

    The weights counted are the parameters of two or more dimensions, and the multiply-adds those
    of the example that `prepare` saw. Operators that have neither, such as GELU, are not listed.

    Args:
        model: A prepared model, or a converted one.
        file: Where to print; by default, standard output.

    Examples:
        >>> from leanstep.qat import prepare, qconfig
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 1))
        >>> summary(prepare(model, (torch.randn(8, 4),), qconfig(overrides={"3": None})))
        Integer: 80.0% of the weights, 80.0% of the multiply-adds.
        Quantized
          0  8-bit input, 8-bit weights by channel, float output (nothing needs it rounded)
        Folded
          1  into 0
        In float
          3  its override is None
        Quantizers: 2, of which 2 not calibrated and 0 switched off.
    """
    if hasattr(model, "_conversion"):
        print(cast(Any, model)._conversion.describe(model), file=file)
        return
    plan = plan_of("summary", model)
    gone = merged_away(model, plan)
    kept = [x for x in plan.operations if re.split(": | [(]", x.label)[0] not in gone]
    plan = dataclasses.replace(plan, operations=kept)
    lines = [
        f"Integer: {_share_of_weights(model, plan):.1%} of the weights, "
        f"{share_of_multiply_adds(plan):.1%} of the multiply-adds."
    ]
    notes = Counter(
        (
            section,
            _in_any_block(name)
            if section == _FLOAT and each.kind not in LAYERS and ": " in name
            else name,
            text,
        )
        for each in plan.operations
        for section, name, text in _notes(plan, each)
    )
    for section in (_QUANTIZED, _FOLDED, _FLOAT):
        rows = [
            (name + (f" (x{count})" if count > 1 else ""), text)
            for (where, name, text), count in notes.items()
            if where == section
        ]
        width = max((len(name) for name, _ in rows), default=0)
        lines += [section] * bool(rows) + [f"  {name:{width}}  {text}" for name, text in rows]
    quantizers = plan.in_use().values()
    blank = sum(isinstance(q, FakeQuantize) and not q.calibrated for q in quantizers)
    off = sum(not q.fake_quant_enabled for q in quantizers)
    lines.append(
        f"Quantizers: {len(quantizers)}, of which {blank} not calibrated and {off} switched off."
    )
    print("\n".join(lines), file=file)


def _in_any_block(label: str) -> str:
    """Have the same operator in every numbered block of a model share one line."""
    return re.sub(r"(?<=\.)\d+(?=[.:])", "*", label)


def _share_of_weights(model: nn.Module, plan: Plan) -> float:
    sizes = {name: p.numel() for name, p in model.named_parameters() if p.dim() > 1}
    stored = {
        name: sizes.get(name, size)  # A table may have grown.
        for operation in plan.operations
        if operation.site is not None and any(map(in_use, operation.site.weights))
        for name, size in operation.stored
    }
    return min(sum(stored.values()) / (sum(sizes.values()) or 1), 1)


def share_of_multiply_adds(plan: Plan) -> float:
    """Return the share of the example's multiply-adds in which both factors are integers."""
    integer = sum(each.multiply_adds for each in plan.operations if _multiplies_integers(each))
    return integer / (sum(each.multiply_adds for each in plan.operations) or 1)


def _multiplies_integers(operation: Operation) -> bool:
    site, end = operation.site, operation.end
    if site is None or not (in_use(site.weight) and site.integer_input):
        return False
    return operation.kind is Kind.LINEAR or bool(end and in_use(end.output))


def _notes(plan: Plan, operation: Operation) -> Iterator[tuple[str, str, str]]:
    """Yield the operation's lines, each as (section, name, text)."""
    site, label = operation.site, operation.label
    if site is None:
        if operation.reason:
            yield _FLOAT, label, operation.reason
        return
    if site.tied is not None and site.table is not None and site.table._in_float:
        layer = next(each for each in plan.operations if each.site is plan.sites[site.tied])
        section = _QUANTIZED if in_use(plan.sites[site.tied].weight) else _FLOAT
        yield section, label, f"tied to {layer.label}, and stored with it"
        return
    output = None if operation.end is None else operation.end.output
    essential = site.weights or ([output] if output else [])
    if essential and not any(map(in_use, essential)):
        yield _FLOAT, label, essential[0]._in_float
    elif essential:
        yield _QUANTIZED, label, ", ".join(_formats(operation, site))
        if site.norm is not None:
            yield _FOLDED, site.norm, f"into {label}"


def _formats(operation: Operation, site: Site) -> Iterator[str]:
    if site.table is not None:
        yield f"{site.table.bits}-bit rows"
        return
    if weight := site.weight or site.matrices.get(0):
        if smoothed := in_use(site.smoothed):
            yield "smoothed 8-bit input" + " by token" * smoothed.per_token
        elif site.source is not None:
            yield f"{site.source.bits}-bit input"
        elif in_use(site.dynamic):
            yield "dynamic 8-bit input"
        else:
            yield "float input" + (f" ({site.inputs[0]._in_float})" if site.inputs else "")
        span = "channel" if weight.per_channel else "tensor"
        span = f"group of {site.group_size}" if site.group_size else span
        yield f"{weight.bits}-bit weights by {span}"
    output = None if operation.end is None else operation.end.output
    if output is not None and not output._in_float:
        yield f"{output.bits}-bit output" + " after its ReLU" * operation.relu
    elif output is not None and operation.kind is Kind.CONV:
        yield f"float output, so it runs in float ({output._in_float})"
    elif operation.kind is Kind.TRANSPOSED_CONV:
        yield "float output (ONNX Runtime runs it in float)"
    elif operation.end is not None:
        logits = operation.kind is Kind.CONV  # It has no integer kernel with a float result.
        why = "logits, so it runs in float" if logits else "nothing needs it rounded"
        yield f"float output ({why})"


def list_operations(
    placement: Placement, nodes: list[Node], modules: dict[str, nn.Module]
) -> list[Operation]:
    """Return what the summary reports on: the calls that matter, and the weights outside them."""
    operations = []
    for node in nodes:
        operation = Operation(node.label, node.kind, multiply_adds=node.multiply_adds)
        if node in placement.layers or node in placement.ends:
            end = placement.ends.get(node)
            stored = [
                (w.parameter or qualified(node.owner, w.name), w.values.numel())
                for w in node.weights.values()
            ]
            operation = operation._replace(site=placement.site(node), stored=tuple(stored))
            if end is not None and end.key is not None:
                end_site = placement.plan.sites.get(end.key, Site())
                operation = operation._replace(end=end_site, relu=end.kind is Kind.RELU)
        elif node not in placement.absorbed:
            operation = operation._replace(reason=_why_float(placement, node))
        if operation.site or operation.reason or operation.multiply_adds:
            operations.append(operation)
    return operations + list(_unused_weights(placement, nodes, modules))


def _why_float(placement: Placement, node: Node) -> str:
    """Say why a call is in float, if a reader would want to know."""
    if node.kind in (Kind.MOVE, Kind.OTHER) and not node.multiply_adds:
        return ""
    if placement.config_of(node) is None:
        return _OVERRIDDEN
    if node.kind is Kind.NORM:
        return _why_unfolded(placement, node)
    if node.kind is Kind.OTHER:
        return "only products with a weight have an integer form here"
    if node.kind in LAYERS:
        if isinstance(node.module, LAYERS[node.kind]):
            return "its weights are not the layer's own, or vary with the input or the call"
        return "it is called as a function, outside a layer of its kind"
    if node.hollow and any(operand in placement.results for operand in node.operands):
        return "one of its operands is empty in the example, so it may never have a range"
    if masks_logits(node) and any(operand in placement.layers for operand in node.operands):
        return "it feeds a softmax, so it may add a mask that no integer range could hold"
    return ""


def _why_unfolded(placement: Placement, norm: Node) -> str:
    layer = norm.operands[0]
    if not norm.own or getattr(norm.module, "running_var", None) is None:
        return "not folded: it doesn't normalise with running statistics of its own"
    if layer is None or layer not in placement.layers or placement.site(layer).weight is None:
        return "not folded: it doesn't directly follow a quantized layer"
    if layer.sole_user is not norm:
        return f"not folded: the output of {layer.owner} has other users"
    if not layer.batched:
        return f"not folded: it doesn't normalise the output channels of {layer.owner}"
    if placement.site(layer).group_size:
        return f"not folded: {layer.owner} has a scale for each group"
    return f"not folded: {layer.owner} has one scale, and not every call leads to this norm"


def _unused_weights(
    placement: Placement, nodes: list[Node], modules: dict[str, nn.Module]
) -> Iterator[Operation]:
    """Account for the modules with weights that have no line in the summary so far."""
    seen = {node.owner for node in nodes if node.kind in LAYERS}
    seen |= {qualified(node.owner, w.name) for node in nodes for w in node.weights.values()}
    used = {w.parameter for node in nodes for w in node.weights.values()}
    for name, module in modules.items():
        if name in seen or isinstance(module, AddedState) or "parametrizations" in name.split("."):
            continue
        own = module.named_parameters(name, recurse=False)
        if not any(p.dim() > 1 and full_name not in used for full_name, p in own):
            continue
        if config_for(placement.config, name) is None:
            reason = _OVERRIDDEN
        elif name in placement.plan.calls:
            reason = "its own parameters belong to no layer that can be quantized"
        else:
            reason = "the example inputs never called it"
        yield Operation(name or "(model)", Kind.OTHER, reason)
