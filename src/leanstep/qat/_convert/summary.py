"""What `summary` says of a converted model."""

from collections import defaultdict

from torch import nn

from leanstep.qat._convert.encode import Modules, rounds_weights, stored_weight
from leanstep.qat._convert.linear import multiplies_integers
from leanstep.qat._convert.weight import IntegerWeight
from leanstep.qat._ops import Kind
from leanstep.qat._place.plan import Operation, Plan

_INTEGER = "Stored and computed as integers"
_STORED = "Stored as integers, computed in float"
_SIMULATED = "Stored in float, and rounded at each call"
_FLOAT = "In float"


def describe(model: nn.Module, modules: Modules, plan: Plan) -> str:
    sections: dict[str, list[Operation]] = defaultdict(list)
    for operation in plan.operations:
        if operation.multiply_adds or operation.stored or operation.reason:
            sections[_section(modules, plan, operation)].append(operation)
    weights = [weight for weight in model.parameters() if weight.dim() > 1]
    stored = sum(weight.numel() for weight in weights if isinstance(weight, IntegerWeight))
    integer, total = (
        sum(each.multiply_adds for each in group) for group in (sections[_INTEGER], plan.operations)
    )
    lines = [
        f"Integer: {stored / (sum(weight.numel() for weight in weights) or 1):.1%} of the weights, "
        f"{integer / (total or 1):.1%} of the multiply-adds."
    ]
    for section in (_INTEGER, _STORED, _SIMULATED, _FLOAT):
        labels = dict.fromkeys(f"  {operation.label}" for operation in sections[section])
        lines += [section, *labels] if labels else []
    if any(x.kind is Kind.LINEAR and x.site and x.site.integer_input for x in sections[_STORED]):
        lines.append("Linear layers compute in float here: torch's kernel needs AVX-512 VNNI.")
    return "\n".join(lines)


def _section(modules: Modules, plan: Plan, operation: Operation) -> str:
    site = operation.site
    if site is None:
        return _FLOAT
    if (weight := stored_weight(modules, site)) is None:
        return _SIMULATED if rounds_weights(plan, site) else _FLOAT
    is_linear = operation.kind is Kind.LINEAR and multiplies_integers(site, weight)
    return _INTEGER if is_linear or operation.kind is Kind.LOOKUP else _STORED
