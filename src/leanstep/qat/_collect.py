"""Working out a file's integers and scales, from one pass of the example."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._fake_quant import FakeQuantize
from ._fold import to_integers
from ._grid import UNBOUNDED, Bounds, from_groups, to_groups
from ._names import free_name
from ._ops import Call, Kind
from ._plan import Key, Site, in_use
from ._session import ModuleCall
from ._survey import Findings, Survey
from ._tables import is_keyed, pack
from ._targets import WIDEST_SAFE_SIGNED, Target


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
    """

    def __init__(self) -> None:
        super().__init__()
        self.groups: dict[object, dict[str, str]] = {}
        self.limits: dict[object, Limits] = {}
        self.transposed: set[Key] = set()
        self.nibbles: set[str] = set()

    def put(self, owner: object, label: str, **parts: Tensor) -> None:
        names = self.groups.setdefault(owner, {})
        for part, value in parts.items():
            names[part] = free_name(f"{label}_{part}".replace(".", "_"), self._buffers)
            if part == "integers" and (twin := self._find(value)):
                names[part] = twin  # A shared weight, or a layer's second call, is stored once.
            else:
                self.register_buffer(names[part], value.detach().contiguous().clone())

    def _find(self, value: Tensor) -> str | None:
        names = {group["integers"] for group in self.groups.values() if "integers" in group}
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
        self._names = {quantize: name for name, quantize in self.plan.quantizers.items()}
        self._tied = {site.tied for site in self.plan.sites.values()}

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
        if table is None:
            self.constants.put(module, name, ids=ids, floats=rows)
        else:
            self.constants.put(module, name, ids=ids)
            self.constants.put(table, self._label(table), **pack(rows, table.bits)._asdict())

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        if kind is Kind.LOOKUP:
            call = _renormalised(call)
        if has_own_divisor(call, kind):
            extent = call.input.shape[-1 if call.name == "avg_pool1d" else -2 :]
            factors = call.put(0, "input", call.input.new_ones(1, *extent)).run()
            if (factors != 1).any():
                self.constants.put(key, "pool", factors=factors)
        if key is not None and (site := self.plan.sites.get(key)) is not None:
            self.path.append(key)
            self._add_site(call.as_linear() if kind is Kind.MATMUL else call, kind, key, site)
        return super().handle(call, kind, key)

    def _add_site(self, call: Call, kind: Kind, key: Key, site: Site) -> None:
        for quantize in filter(in_use, site.operands.values()):
            self._add_activation(quantize, UNBOUNDED)
        if output := in_use(site.output):
            self._add_activation(output, call.bounds if kind is Kind.RELU else UNBOUNDED)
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
        multiplies_integers = input_scale is not None or in_use(site.dynamic) is not None
        parts = {"scale": scale}
        if multiplies_integers:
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
        for_matmul = linear and input_scale is None and key not in self._tied
        if for_matmul or (kind is Kind.TRANSPOSED_CONV and call.get(6, "groups", 1) == 1):
            weight, parts["scale"] = weight.transpose(0, 1), scale.t()
            self.constants.transposed.add(key)
        self.constants.put(key, self._label(quantize), integers=weight, **parts)
        if linear and not site.inputs and quantize.bits <= 4:
            self.constants.nibbles.add(self.constants.groups[key]["integers"])


def _renormalised(call: Call) -> Call:
    """Apply a lookup's `max_norm` to a copy of the whole table, and drop the option."""
    given = call.arguments()
    if given["max_norm"] is None:
        return call
    table = given["weight"].detach().renorm(given["norm_type"], 0, given["max_norm"])
    return call.put(1, "weight", table).put(3, "max_norm", None)


def has_own_divisor(call: Call, kind: Kind) -> bool:
    """Tell whether an average pool divides in a way that would be lost on the way to the kernel.

    ONNX has no `divisor_override`. And where `ceil_mode` lets a window overhang the padding, ONNX
    Runtime counts the overhang and torch doesn't.
    """
    if kind is not Kind.POOL or not call.name.startswith("avg_pool"):
        return False
    overhangs = call.get(4, "ceil_mode") and call.get(5, "count_include_pad", True)
    return bool(overhangs or call.get(6, "divisor_override"))
