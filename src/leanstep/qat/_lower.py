"""The forward pass that the ONNX exporter traces: Q/DQ operators in place of fake quantizers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._fake_quant import FakeQuantize
from ._fold import to_integers
from ._grid import UNBOUNDED, Bounds
from ._names import free_name
from ._nested import map_tensors, tensors
from ._ops import Call, Kind, is_global_pool
from ._plan import Key, Plan, Site
from ._session import Session
from ._simulate import Simulation
from ._tables import RowFakeQuantize, Rows, pack, unpack
from ._torch import version

OPSET = 21
# Pairs of products are summed in int16 on x86 without VNNI: 2 * 255 * 63 fits, 2 * 255 * 127 not.
_WIDEST_SAFE_SIGNED = 7
_LOWEST = torch.finfo(torch.float32).min


class Constants(nn.Module):
    """The file's integer weights and scales, grouped by what they belong to."""

    def __init__(self) -> None:
        super().__init__()
        self.groups: dict[object, dict[str, str]] = {}
        self.limits: dict[object, tuple[int, int]] = {}

    def put(self, owner: object, label: str, **parts: Tensor) -> None:
        names = self.groups.setdefault(owner, {})
        for part, value in parts.items():
            names[part] = free_name(f"{label}_{part}".replace(".", "_"), self._buffers)
            self.register_buffer(names[part], value.detach().contiguous().clone())

    def of(self, owner: object) -> dict[str, Tensor]:
        return {part: getattr(self, name) for part, name in self.groups[owner].items()}


class Collector(Simulation):
    """Simulates the example, and works out the constants from the tensors that it meets."""

    def __init__(self, plan: Plan, signed_weights: bool) -> None:
        super().__init__(plan)
        self.constants, self.signed_weights = Constants(), signed_weights
        self.path: list[Key] = []
        self._names = {quantize: name for name, quantize in plan.quantizers.items()}

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        if key is not None:
            self.path.append(key)
        site = None if key is None else self.plan.sites.get(key)
        if kind is Kind.LOOKUP:
            call = _renormalised(call)
        if _has_own_divisor(call, kind):
            extent = call.input.shape[-1 if call.name == "avg_pool1d" else -2 :]
            factors = call.put(0, "input", call.input.new_ones(1, *extent)).run()
            if (factors != 1).any():
                self.constants.put(key, "pool", factors=factors)
        if site is not None:
            for quantize in site.operands.values():
                self._add_activation(quantize, UNBOUNDED)
            if site.output is not None:
                self._add_activation(site.output, call.bounds if kind is Kind.RELU else UNBOUNDED)
            if isinstance(site.weight, FakeQuantize):
                self._add_layer(key, site, site.weight, call)
            elif site.weight is not None and site.weight not in self.constants.groups:
                rows = pack(call.get(1, "weight"), site.weight.bits)
                self.constants.put(site.weight, self._label(site.weight), **rows._asdict())
        return super().handle(call, kind, key)

    def _label(self, quantize: nn.Module) -> str:
        return self._names[quantize].replace("_fake_quant", "")

    def _add_activation(self, quantize: FakeQuantize, bounds: Bounds) -> None:
        grid = quantize._grid()
        zero = 128 if quantize.symmetric else -int(grid.first)
        _, first, last = grid.within(bounds)
        self.constants.limits[quantize] = zero + int(first), zero + int(last)
        zero_point = torch.tensor(zero, dtype=torch.uint8)
        self.constants.put(quantize, self._label(quantize), scale=grid.scale, zero=zero_point)

    def _add_layer(self, key: object, site: Site, quantize: FakeQuantize, call: Call) -> None:
        assert site.source is not None
        input_scale, norm = site.source.scale, self.plan.norm_of(site)
        weight, scale, bias = to_integers(
            quantize, call.get(1, "weight"), call.get(2, "bias"), norm, input_scale
        )
        zero = torch.zeros_like(scale, dtype=torch.int8)
        if quantize.bits > _WIDEST_SAFE_SIGNED and not self.signed_weights:
            weight, zero = ((part.int() + 128).to(torch.uint8) for part in (weight, zero))
        parts = {"integers": weight, "scale": scale, "zero": zero, "bias": bias}
        self.constants.put(key, self._label(quantize), **parts, bias_scale=scale * input_scale)


def _renormalised(call: Call) -> Call:
    """Apply a lookup's `max_norm` to a copy of the whole table, and drop the option."""
    given = call.arguments()
    if given["max_norm"] is None:
        return call
    table = given["weight"].detach().renorm(given["norm_type"], 0, given["max_norm"])
    return call.put(1, "weight", table).put(3, "max_norm", None)


def _has_own_divisor(call: Call, kind: Kind) -> bool:
    """Tell whether an average pool divides in a way that would be lost on the way to the kernel.

    ONNX has no `divisor_override`. And where `ceil_mode` lets a window overhang the padding, ONNX
    Runtime counts the overhang and torch doesn't.
    """
    if kind is not Kind.POOL or not call.name.startswith("avg_pool"):
        return False
    overhangs = call.get(4, "ceil_mode") and call.get(5, "count_include_pad", True)
    return bool(overhangs or call.get(6, "divisor_override"))


class Lowered(nn.Module):
    """The model with flat tensors for arguments and results, run under a `_Lowering`."""

    def __init__(
        self, model: nn.Module, plan: Plan, constants: Constants, example: tuple[Any, ...]
    ) -> None:
        super().__init__()
        self.model, self.q = model, constants
        self._plan, self._example = plan, example
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = iter(inputs)
        arguments = map_tensors(lambda _: next(given).clone(), self._example)
        with _Lowering(self._plan, self.q).running():
            return tuple(tensors(self.model(*arguments)))


class _Lowering(Session):
    def __init__(self, plan: Plan, constants: Constants) -> None:
        super().__init__(plan)
        self.constants = constants
        # The quantizer of each dequantized tensor, until something writes to that tensor.
        # Holding the tensor keeps its id from reuse.
        self._grids: dict[int, tuple[Tensor, int, FakeQuantize]] = {}

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        if kind is Kind.MOVE:
            return self._move(call)
        site = None if key is None else self.plan.sites.get(key)
        if site is None:
            output = self._run(call, kind, key)
            self._grids.pop(id(output), None)  # It may have been changed in place.
            return output
        if isinstance(site.weight, RowFakeQuantize):
            return _look_up(call, Rows(**self.constants.of(site.weight)), site.weight.bits)
        target = call.input if call.inplace else None
        operands = call.operands(kind)
        for i, quantize in site.operands.items():
            operands[i] = self._round_trip(operands[i], quantize)
        call = call.with_operands(kind, operands)
        if kind in (Kind.NORM, Kind.RELU):
            output = call.input  # The norm is in the weights, and the ReLU in the output's range.
        elif site.weight is not None:
            output = _layer(call, kind, **self.constants.of(key))
        elif kind is Kind.POOL and site.output is not None and is_global_pool(call):
            return self._global_pool(call, site.output)
        else:
            output = operands[0] + operands[1] if kind is Kind.ADD else self._run(call, kind, key)
        if site.output is not None:
            output = self._round_trip(output, site.output)
        if target is None:
            return output
        target.copy_(output)
        return target if site.output is None else self._on_grid(target, site.output)

    def _run(self, call: Call, kind: Kind, key: Key | None) -> Any:
        if not _has_own_divisor(call, kind):
            return call.run()
        # Average what each window really covers, and scale that by what the pool makes of ones.
        call = call.put(5, "count_include_pad", False)
        if call.name == "avg_pool2d":
            call = call.put(6, "divisor_override", None)
        if key not in self.constants.groups:
            return call.run()
        return call.run() * self.constants.of(key)["factors"]

    def _on_grid(self, x: Tensor, quantize: FakeQuantize) -> Tensor:
        self._grids[id(x)] = x, version(x), quantize
        return x

    def _round_trip(self, x: Tensor, quantize: FakeQuantize, *, clip: bool = True) -> Tensor:
        grid, limits = list(self.constants.of(quantize).values()), self.constants.limits[quantize]
        integers = _op("QuantizeLinear", [x, *grid], torch.uint8, x.shape)
        if clip and limits != (0, 255):
            # Clipping the integers, not the floats, leaves the kernel before them free to fuse.
            ends = [torch.tensor(limit, dtype=torch.uint8) for limit in limits]
            integers = _op("Clip", [integers, *ends], torch.uint8, x.shape)
        x = _op("DequantizeLinear", [integers, *grid], torch.float32, x.shape)
        return self._on_grid(x, quantize)

    def _move(self, call: Call) -> Tensor:
        known, output = self._grids.get(id(call.input)), call.run()
        if known is None or output is call.input or known[1] != version(call.input):
            return output
        if call.name in ("contiguous", "clone") or call.name.startswith("dropout"):
            return self._on_grid(output, known[2])
        return self._round_trip(output, known[2], clip=False)

    def _global_pool(self, call: Call, quantize: FakeQuantize) -> Tensor:
        """Write GlobalAveragePool, which has an integer kernel, where torch writes ReduceMean."""
        x = call.input
        shape = [*x.shape[:2], *[1] * (x.dim() - 2)]
        output = self._round_trip(_op("GlobalAveragePool", [x], x.dtype, shape), quantize)
        if call.name == "mean" and not call.get(2, "keepdim"):
            return self._round_trip(output.flatten(1), quantize, clip=False)
        return output


def _op(name: str, inputs: list[Tensor], dtype: torch.dtype, shape: Any, **attrs: Any) -> Tensor:
    return torch.onnx.ops.symbolic(name, inputs, attrs, dtype=dtype, shape=shape, version=OPSET)


def _layer(
    call: Call,
    kind: Kind,
    *,
    integers: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor,
    bias_scale: Tensor,
) -> Tensor:
    weight = _op("DequantizeLinear", [integers, scale, zero], torch.float32, integers.shape, axis=0)
    bias = _op("DequantizeLinear", [bias, bias_scale], torch.float32, bias.shape, axis=0)
    x = call.input
    if kind is Kind.CONV or x.dim() == 2:
        return call.put(1, "weight", weight).put(2, "bias", bias).run()
    # As a matrix it becomes one Gemm, bias included, rather than a MatMul and a float Add.
    return F.linear(x.reshape(-1, x.shape[-1]), weight, bias).reshape(*x.shape[:-1], len(weight))


def _look_up(call: Call, packed: Rows, bits: int) -> Tensor:
    given = call.arguments()
    ids, (height, width) = given["input"], given["weight"].shape
    rows = unpack(packed, ids, width, bits)
    if call.func is F.embedding:
        return rows
    if given["per_sample_weights"] is not None:
        rows = rows * given["per_sample_weights"].unsqueeze(-1)
    counts = torch.ones_like(rows[..., :1])
    if given["padding_idx"] is not None:
        counts = (ids != given["padding_idx"] % height).unsqueeze(-1).float()
        rows = rows.where(counts > 0, _LOWEST if given["mode"] == "max" else 0.0)
    if ids.dim() == 2:
        total, counts = rows.amax(1) if given["mode"] == "max" else rows.sum(1), counts.sum(1)
    else:
        total, counts = _reduce_bags(rows, counts, given["offsets"].long(), given["mode"])
        if given["include_last_offset"]:
            total, counts = total[:-1], counts[:-1]
    if given["mode"] == "max":
        return total.where(counts > 0, 0.0)
    return total / counts.clamp(min=1) if given["mode"] == "mean" else total


def _reduce_bags(rows: Tensor, counts: Tensor, offsets: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Reduce bags of any length with a scatter, where torch's exporter writes a slow Loop."""
    starts = offsets.new_zeros(rows.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bags = (starts.cumsum(0)[:-1] - 1).unsqueeze(1)

    def scatter(values: Tensor, start: float, reduction: str) -> Tensor:
        out = values.new_full((offsets.shape[0], values.shape[1]), start)
        inputs = [out, bags.expand_as(values), values]
        return _op("ScatterElements", inputs, out.dtype, out.shape, axis=0, reduction=reduction)

    total = scatter(rows, _LOWEST, "max") if mode == "max" else scatter(rows, 0.0, "add")
    return total, scatter(counts, 0.0, "add")
