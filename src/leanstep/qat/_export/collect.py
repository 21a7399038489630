"""Working out a file's integers and scales, from one pass of the example."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from leanstep._nest import tensors
from leanstep.qat._export.lower_blocks import minds_rounding
from leanstep.qat._export.names import free_name
from leanstep.qat._ops import Call, Kind
from leanstep.qat._place.plan import Key, Site, in_use
from leanstep.qat._place.survey import OUTLIERS, Findings, Survey
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.fold import to_integers
from leanstep.qat._simulate.forward import as_smoothed, renormalised
from leanstep.qat._simulate.grid import UNBOUNDED, Bounds, along_rows, from_groups, to_groups
from leanstep.qat._simulate.session import ModuleCall
from leanstep.qat._simulate.tables import is_keyed, pack
from leanstep.qat._targets import WIDEST_SAFE_SIGNED, Target


class Limits(NamedTuple):
    """The least and the greatest integer of an activation, and what each stands for."""

    integers: tuple[int, int]
    values: tuple[float, float]


class Constants(nn.Module):
    """The file's integer weights and scales, grouped by what they belong to.

    Attributes:
        groups: For each owner, the names of its buffers by their role.
        limits: For each activation's quantizer, what it clips to.
        transposed: The layers whose weights and scales have their output channels second.
        nibbles: The names of the buffers that the file packs two to a byte.
        exact: The layers whose float input is not to be rounded to 8 bits in blocks.
    """

    def __init__(self) -> None:
        super().__init__()
        self.groups: dict[object, dict[str, str]] = {}
        self.limits: dict[object, Limits] = {}
        self.transposed: set[Key] = set()
        self.nibbles: set[str] = set()
        self.exact: set[Key] = set()

    def put(self, owner: object, label: str, **parts: Tensor) -> None:
        names = self.groups.setdefault(owner, {})
        for part, value in parts.items():
            names[part] = free_name(f"{label}_{part}".replace(".", "_"), self._buffers)
            if part in ("integers", "gain") and (twin := self._find(part, value)):
                names[part] = twin  # What layers or calls share is stored once.
            else:
                self.register_buffer(names[part], value.detach().contiguous().clone())

    def _find(self, part: str, value: Tensor) -> str | None:
        names = {group[part] for group in self.groups.values() if part in group}
        stored = ((name, self._buffers.get(name)) for name in sorted(names))
        alike = ((name, x) for name, x in stored if x is not None and x.dtype == value.dtype)
        return next((name for name, x in alike if torch.equal(x, value)), None)

    def of(self, owner: object) -> dict[str, Tensor]:
        return {part: getattr(self, name) for part, name in self.groups[owner].items()}


class Collector(Survey):
    """Simulates the example, and works out the constants from the tensors that it meets."""

    def __init__(self, findings: Findings, target: Target) -> None:
        super().__init__(findings)
        self.constants, self.target = Constants(), target
        self.path: list[Key] = []
        self.clipped: dict[str, float] = {}  # By its quantizer's name, a share of each weight.
        self._names = {quantize: name for name, quantize in self.plan.quantizers.items()}
        self._tied = {site.tied for site in self.plan.sites.values()}
        # The results of layers that a norm folds into, with that norm, and the norms at fault.
        self._folded = WeakIdKeyDictionary()
        self._misused: list[str] = []

    def visit(self, name: str, module: nn.Module, forward: ModuleCall) -> Any:
        if is_keyed(module) and module not in self.constants.groups:
            with self._places(False):
                self._add_keyed_table(name, module, forward)
        return super().visit(name, module, forward)

    def _add_keyed_table(self, name: str, module: Any, forward: ModuleCall) -> None:
        """Store a table's ids in ascending order, their rows, and last a row of zeros."""
        ids, table = module.ids(), self.plan.table_of(name)
        ids = ids if len(ids) else ids.new_zeros(1)  # An unknown id reads as zeros all the same.
        # A bag of one id is that id's row.
        rows = forward.run((ids[:, None],), {}).flatten(1).float()
        rows = torch.cat([rows, torch.zeros_like(rows[:1])])
        self.constants.put(module, name, ids=ids, floats=rows)
        if table is not None:
            self.constants.put(table, self._label(table), **pack(rows, table.bits)._asdict())

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        if kind is Kind.LOOKUP:
            call = renormalised(call)
        site = None if key is None else self.plan.sites.get(key)
        if key is not None and site is not None:
            self.path.append(key)
            self._add_site(call.as_linear() if kind is Kind.MATMUL else call, kind, key, site)
        result = super().handle(call, kind, key)
        if kind is not Kind.NORM and (tensors(result) or call.name == "__setitem__"):
            self._misused += self._norms_of((call.args, call.kwargs))
        if site is not None and site.norm is not None and in_use(site.weight):
            self._folded[result] = site.norm
        return result

    def unfoldable(self, outputs: object) -> str | None:
        """Return a norm that is no longer the only user of the layer that it folds into."""
        return next(iter(self._misused + self._norms_of(outputs)), None)

    def _norms_of(self, values: object) -> list[str]:
        return [self._folded[x] for x in tensors(values) if x in self._folded]

    def _add_site(self, call: Call, kind: Kind, key: Key, site: Site) -> None:
        for quantize in filter(in_use, site.operands.values()):
            self._add_activation(quantize, UNBOUNDED)
        if output := in_use(site.output):
            self._add_activation(output, call.bounds if kind is Kind.RELU else UNBOUNDED)
        if smoothed := in_use(site.smoothed):
            self._add_activation(smoothed, UNBOUNDED)
            self.constants.put(key, self._label(smoothed), gain=smoothed.gain)
            call = as_smoothed(call, site, self.plan.norm_of(site))
        if weight := in_use(site.weight):
            self._add_layer(call, kind, key, site, weight)
        if (table := in_use(site.table)) and table not in self.constants.groups:
            rows = pack(call.get(1, "weight"), table.bits)
            self.constants.put(table, self._label(table), **rows._asdict())
        for i, quantize in site.matrices.items():
            if in_use(quantize) and quantize not in self.constants.groups:
                matrix, scale, _ = to_integers(
                    quantize, call.recurrent_weights[1][i], None, None, None
                )
                self.constants.put(quantize, self._label(quantize), integers=matrix, scale=scale)

    def _label(self, quantize: Any) -> str:
        return self._names[quantize].replace("_fake_quant", "")

    def _add_activation(self, quantize: FakeQuantize, bounds: Bounds) -> None:
        if quantize in self.constants.groups:
            return
        grid = quantize._grid()
        zero = 0 if self.target.symmetric else 128 if quantize.symmetric else -int(grid.first)
        scale, first, last = grid.within(bounds)
        integers, values = (zero + int(first), zero + int(last)), (first * scale, last * scale)
        self.constants.limits[quantize] = Limits(integers, (float(values[0]), float(values[1])))
        zero_point = torch.tensor(zero, dtype=torch.int8 if self.target.symmetric else torch.uint8)
        self.constants.put(quantize, self._label(quantize), scale=grid.scale, zero=zero_point)

    def _add_layer(
        self, call: Call, kind: Kind, key: Key, site: Site, quantize: FakeQuantize
    ) -> None:
        """Store a weight with its output channels first, unless its kernel wants another layout."""
        values, bias = call.by_output_channel(kind, call.get(1, "weight")), call.get(2, "bias")
        if quantize.per_channel or site.norm is None:
            self.clipped[self._names[quantize]] = _clipped(
                quantize, to_groups(values, site.group_size)
            )
        input_scale = None if site.source is None else site.source.scale
        if site.group_size is None:
            weight, scale, bias = to_integers(
                quantize, values, bias, self.plan.norm_of(site), input_scale
            )
        else:
            weight, scale, _ = to_integers(
                quantize, to_groups(values, site.group_size), None, None, None
            )
            weight = from_groups(weight, values.shape[1], site.group_size)
            scale = scale.view(len(weight), -1)
        parts = {"scale": scale}
        if site.integer_input:
            parts["zero"] = torch.zeros_like(scale, dtype=torch.int8)
            if quantize.bits > WIDEST_SAFE_SIGNED and not self.target.signed_weights:
                weight, parts["zero"] = (
                    (x.int() + 128).to(torch.uint8) for x in (weight, parts["zero"])
                )
        if input_scale is not None and self.target.onnx_runtime:
            parts |= {"bias": bias, "bias_scale": scale * input_scale}
        elif input_scale is not None:
            parts["bias"] = bias * scale * input_scale
        elif call.get(2, "bias") is not None or site.norm is not None:
            parts["bias"] = bias
        linear = kind in (Kind.LINEAR, Kind.MATMUL)
        for_matmul = linear and not (site.source or in_use(site.smoothed) or key in self._tied)
        if for_matmul or (kind is Kind.TRANSPOSED_CONV and call.get(6, "groups", 1) == 1):
            weight, parts["scale"] = weight.transpose(0, 1), scale.t()
            self.constants.transposed.add(key)
        self.constants.put(key, self._label(quantize), integers=weight, **parts)
        if linear and not site.inputs and quantize.bits <= 4:
            self.constants.nibbles.add(self.constants.groups[key]["integers"])
        if linear and "zero" not in parts:
            # An input that was left in float to meet a budget must stay as it was simulated.
            exact = site.inputs and not any(q._in_float.startswith(OUTLIERS) for q in site.inputs)
            if exact or minds_rounding(call.input, values, site.group_size):
                self.constants.exact.add(key)


def _clipped(quantize: FakeQuantize, weight: Tensor) -> float:
    """Return the share of a weight that lies outside a range that is meant to span it."""
    observer = quantize.observer
    if not (quantize.observer_enabled and observer._spans_latest and quantize.log_gain is None):
        return 0.0
    reach = along_rows(observer.high.maximum(-observer.low), weight)
    return float((weight.abs() - reach).clamp(min=0).norm() / weight.norm())
