"""Choosing the parameters that integers can stand for, and working those out."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from leanstep.qat._convert.matrix import IntegerMatrix
from leanstep.qat._convert.rows import ROWS_AT_ONCE, IntegerRows
from leanstep.qat._convert.weight import IntegerWeight, Layout
from leanstep.qat._place.plan import Key, Origin, Plan, Site, in_use
from leanstep.qat._simulate.fold import unfolded_integers
from leanstep.qat._simulate.grid import from_groups, to_groups
from leanstep.qat._simulate.tables import is_keyed


def integer_weights(model: nn.Module, plan: Plan) -> Iterator[tuple[Tensor, IntegerWeight]]:
    """Yield each parameter that all its layers round alike, with its integer form.

    Any other stays in float, and each layer that rounds it does so at every call.
    """
    uses: dict[str, dict[Key, Site]] = defaultdict(dict)
    for key, site in plan.sites.items():
        if site.origin is not None and not site.matrices:
            uses[site.origin.parameter][key] = site
    parameters, read_in_float = dict(model.named_parameters()), _read_in_float(model, plan)
    for name, sites in uses.items():
        weight = parameters.get(name)
        if weight is None or id(weight) in read_in_float:
            continue
        # A table that is tied to a layer is rounded as that layer's weight.
        own = [site for site in sites.values() if in_use(site.table) or site.tied is None]
        if all(in_use(site.table) for site in own):
            encoded = _table(model, weight, own)
        else:
            encoded = _matrix(plan, weight, own)
        if encoded is not None:
            yield weight, encoded


def _read_in_float(model: nn.Module, plan: Plan) -> set[int]:
    """Return the ids of the weights of layers that run without quantizers, or have their own form."""
    quantized = {
        k.anchor.module for k, site in plan.sites.items() if site.weights and k.anchor.inside
    }
    return {
        id(weight)
        for name, module in model.named_modules()
        if is_keyed(module) or (name in plan.calls and name not in quantized)
        if is_keyed(module) or not any(module.children())
        for weight in module.parameters(recurse=False)
    }


def _table(model: nn.Module, weight: Tensor, sites: list[Site]) -> IntegerRows | None:
    bits = {site.table.bits for site in sites if site.table is not None}
    holders = (m for m in model.modules() if m._parameters.get("weight") is weight)
    limits = {(m.norm_type, m.max_norm) for m in holders if hasattr(m, "max_norm")}
    if len(bits) > 1 or len(limits) > 1 or any(s.origin and s.origin.transposed for s in sites):
        return None
    norm_type, max_norm = limits.pop() if limits else (2, None)
    table = IntegerRows.empty(weight, Layout(bits.pop()))
    for start in range(0, len(weight), ROWS_AT_ONCE):
        block = weight.detach()[start : start + ROWS_AT_ONCE].clone()
        block = block if max_norm is None else block.renorm(norm_type, 0, max_norm)
        table.rows[start : start + ROWS_AT_ONCE] = table.encode(block, table.layout_.bits)
    return table


def _matrix(plan: Plan, weight: Tensor, sites: list[Site]) -> IntegerMatrix | None:
    """Join the integers of the layers that share out a parameter's rows, as attention's do."""
    pieces: dict[Origin, tuple[Tensor, Tensor]] = {}
    layouts = set()
    for site in sites:
        quantize, origin, size = in_use(site.weight), site.origin, site.group_size
        if quantize is None or origin is None:
            return None
        rows = weight.detach().t() if origin.transposed else weight.detach()
        rows = rows[origin.start : origin.start + origin.rows].flatten(1)
        integers, scale = unfolded_integers(quantize, to_groups(rows, size), plan.norm_of(site))
        piece = from_groups(integers, rows.shape[1], size), scale
        if not all(map(torch.equal, pieces.setdefault(origin, piece), piece)):
            return None
        layouts.add(Layout(quantize.bits, size or 0, int(origin.transposed)))
    layout, origins = layouts.pop(), sorted(pieces)
    ends = [0, *(origin.start + origin.rows for origin in origins)]
    if layouts or ends != [*(origin.start for origin in origins), weight.shape[layout.transposed]]:
        return None
    integers, scale = (torch.cat(part) for part in zip(*map(pieces.get, origins), strict=True))
    return IntegerMatrix.encode(integers, scale, weight, layout)
