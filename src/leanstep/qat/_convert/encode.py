"""Choosing the parameters that integers can stand for, and working those out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from leanstep.qat._convert.matrix import IntegerMatrix
from leanstep.qat._convert.rows import ROWS_AT_ONCE, IntegerRows
from leanstep.qat._convert.weight import IntegerWeight, Layout
from leanstep.qat._place.plan import Key, Origin, Plan, Site, in_use
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.fold import unfolded_integers
from leanstep.qat._simulate.grid import from_groups, to_groups
from leanstep.qat._simulate.tables import is_keyed

#: The modules with parameters, by the names that they were prepared under.
Modules = Mapping[str, nn.Module]


def integer_weights(modules: Modules, plan: Plan) -> Iterator[tuple[Tensor, IntegerWeight]]:
    """Yield each parameter that all its layers round alike, with its integer form.

    Any other stays in float, and each layer that rounds it does so at every call.
    """
    uses: dict[str, dict[Key, Site]] = defaultdict(dict)
    for key, site in plan.sites.items():
        if site.origin is not None and not site.matrices:
            uses[site.origin.parameter][key] = site
    read_in_float = _read_in_float(modules, plan)
    for name, sites in uses.items():
        weight = _parameter(modules, name)
        if weight is None or id(weight) in read_in_float:
            continue
        # A table that is tied to a layer is rounded as that layer's weight.
        own = [site for site in sites.values() if in_use(site.table) or site.tied is None]
        is_table = all(in_use(site.table) for site in own)
        encoded = _table(modules, weight, own) if is_table else _matrix(plan, weight, own)
        if encoded is not None:
            yield weight, encoded


def _parameter(modules: Modules, name: str) -> Tensor | None:
    owner, _, attribute = name.rpartition(".")
    return modules[owner]._parameters.get(attribute) if owner in modules else None


def stored_weight(modules: Modules, site: Site) -> IntegerWeight | None:
    """Return a site's weight in a converted model, if it is stored as integers."""
    weight = None if site.origin is None else _parameter(modules, site.origin.parameter)
    return weight if isinstance(weight, IntegerWeight) else None


def rounds_weights(plan: Plan, site: Site) -> bool:
    tied = None if site.tied is None else plan.sites[site.tied].weight
    return any(map(in_use, (*site.weights, tied)))


def _read_in_float(modules: Modules, plan: Plan) -> set[int]:
    """Return the ids of the weights of layers without quantizers, and of dynamic tables."""
    quantized = {
        k.anchor.module for k, site in plan.sites.items() if site.weights and k.anchor.inside
    }
    return {
        id(weight)
        for name, module in modules.items()
        if is_keyed(module) or (name in plan.calls and name not in quantized)
        if is_keyed(module) or not any(module.children())
        for weight in module.parameters(recurse=False)
    }


def _table(modules: Modules, weight: Tensor, sites: list[Site]) -> IntegerRows | None:
    bits = {site.table.bits for site in sites if site.table is not None}
    holders: Iterator[Any] = (m for m in modules.values() if m._parameters.get("weight") is weight)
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
    pieces: dict[Origin, tuple[Tensor, ...]] = {}
    layouts, is_smoothed = set(), any(in_use(site.smoothed) for site in sites)
    for site in sites:
        quantize, origin = in_use(site.weight), site.origin
        if quantize is None or origin is None:
            return None
        rows = weight.detach().t() if origin.transposed else weight.detach()
        piece = _parts(plan, site, quantize, rows[origin.start : origin.start + origin.rows])
        piece = piece if is_smoothed else (*piece[:2], *(x[:0] for x in piece[2:]))
        if not all(map(torch.equal, pieces.setdefault(origin, piece), piece)):
            return None
        bits, gains = 4 if quantize.bits <= 4 else 8, is_smoothed * len(rows) // origin.rows
        layouts.add(Layout(bits, site.group_size or 0, int(origin.transposed), gains))
    layout, origins = layouts.pop(), sorted(pieces)
    ends = [0, *(origin.start + origin.rows for origin in origins)]
    if layouts or ends != [*(origin.start for origin in origins), weight.shape[layout.transposed]]:
        return None
    parts = zip(*(pieces[origin] for origin in origins), strict=True)
    return IntegerMatrix.encode(weight, layout, *map(torch.cat, parts))


def _parts(plan: Plan, site: Site, quantize: FakeQuantize, weight: Tensor) -> tuple[Tensor, ...]:
    """Return one layer's integers, scales, gain and correction."""
    rows, size, smoothed = weight.flatten(1), site.group_size, in_use(site.smoothed)
    rows = rows if smoothed is None else smoothed.absorb(rows)
    integers, scale = unfolded_integers(quantize, to_groups(rows, size), plan.norm_of(site))
    integers = from_groups(integers, rows.shape[1], size)
    if smoothed is None:
        return integers, scale, scale.new_ones(rows.shape[1]), scale.new_zeros(len(rows))
    rounded = (integers * scale[:, None]).to(rows.dtype)
    return integers, scale, smoothed.gain, smoothed.bias_correction(rows, rounded)
