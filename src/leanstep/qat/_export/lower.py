"""The forward pass that the ONNX exporter traces: Q/DQ operators in place of fake quantizers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep._nest import tensors
from leanstep._torch import version_of
from leanstep.qat._example import Example
from leanstep.qat._export.collect import Constants
from leanstep.qat._export.float32 import WithoutAutocast
from leanstep.qat._export.lower_blocks import block_product
from leanstep.qat._export.lower_experts import grouped_product
from leanstep.qat._export.lower_integers import from_the_front, run_exactly
from leanstep.qat._export.lower_layers import (
    dequantize,
    dynamic_product,
    float_product,
    op,
    scaled,
    smoothed_product,
    weight_only_product,
    with_weight,
)
from leanstep.qat._export.lower_pools import average
from leanstep.qat._export.lower_recurrent import recur
from leanstep.qat._export.lower_tables import (
    find_rows,
    float_rows,
    keyed_arguments,
    look_up,
    tied_rows,
)
from leanstep.qat._export.twins import either
from leanstep.qat._objects import copy_objects
from leanstep.qat._ops import Call, Kind, grouped_operands, is_global_pool
from leanstep.qat._place.plan import Key, Plan, Site, in_use
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.session import ModuleCall, Session
from leanstep.qat._simulate.tables import Rows, is_keyed, unpack
from leanstep.qat._targets import Target


class Lowered(nn.Module):
    """The model with flat tensors for arguments and results, run under a `_Lowering`."""

    def __init__(
        self, model: nn.Module, plan: Plan, constants: Constants, target: Target, example: Example
    ) -> None:
        super().__init__()
        self.model, self.q = model, constants
        self.target, self._plan = target, plan
        self._copy_objects = partial(copy_objects, "export_onnx", example)
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        example = self._copy_objects().with_tensors(inputs)
        with WithoutAutocast(), _Lowering(self._plan, self.q, self.target).running():
            return tuple(tensors(example.call(self.model)))


class _Lowering(Session):
    def __init__(self, plan: Plan, constants: Constants, target: Target) -> None:
        super().__init__(plan)
        self.constants, self.target = constants, target
        # The quantizer of each dequantized tensor, until something writes to that tensor.
        # Holding the tensor keeps its id from reuse.
        self._grids: dict[int, tuple[Tensor, int, FakeQuantize]] = {}
        self._folded: set[str | None] = set()  # The norms that are in the weights before them.

    def visit(self, name: str, module: nn.Module, forward: ModuleCall) -> Any:
        if is_keyed(module):  # Its own `forward` can't be traced.
            forward = forward._replace(run=partial(self._look_up_keys, name, module))
        return super().visit(name, module, forward)

    def _look_up_keys(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        parts, table = self.constants.of(module), self.plan.table_of(name)

        def gather(ids: Tensor) -> Tensor:
            rows = find_rows(parts["ids"], ids.long())
            floats = F.embedding(rows, parts["floats"])
            if table is None:
                return floats
            stored = Rows(**self.constants.of(table))
            return either(unpack(stored, rows, module.embedding_dim, table.bits), floats)

        with self._places(False):
            return look_up(keyed_arguments(module, *args, **kwargs), gather)

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        if kind is Kind.MOVE:
            return self._move(call)
        site = None if key is None else self.plan.sites.get(key)
        if kind is Kind.LOOKUP:
            return self._look_up(call, site or Site())
        if key is None or site is None:
            output = self._run(call, kind)
            self._grids.pop(id(output), None)  # It may have been changed in place.
            return output
        if kind is Kind.RECURRENT:
            return self._recur(call, site)
        if kind is Kind.MATMUL:
            call, kind = call.as_linear(), Kind.LINEAR
        target, quantize = call.input if call.inplace else None, in_use(site.output)
        operands = call.operands(kind)
        for i in site.operands:
            if of_operand := in_use(site.operands[i]):
                operands[i] = self._round_trip(operands[i], of_operand)
        call = call.with_operands(kind, operands)
        if kind is Kind.POOL and quantize and is_global_pool(call):
            return self._global_pool(call, quantize)
        output = self._compute(call, kind, key, site)
        if quantize:
            output = self._round_trip(output, quantize)
        if target is None:
            return output
        target.copy_(output)
        return target if quantize is None else self._on_grid(target, quantize)

    def _compute(self, call: Call, kind: Kind, key: Key, site: Site) -> Tensor:
        if kind is Kind.NORM and (name := self.position.stack[-1][0]) in self._folded:
            self._folded.remove(name)
            return either(call.input, call.run())
        if kind is Kind.RELU:  # The output's range does the clamping, if it has one.
            clamped = _clamp(call.input, *call.bounds)
            return either(call.input, clamped) if in_use(site.output) else clamped
        if kind is Kind.ADD:
            return torch.add(*call.operands(kind))
        if in_use(site.weight):
            self._folded.add(site.norm)
            return either(self._layer(call, kind, key, site), call.run())
        return self._run(call, kind)

    def _layer(self, call: Call, kind: Kind, key: Key, site: Site) -> Tensor:
        parts, transposed = self.constants.of(key), key in self.constants.transposed
        if smoothed := in_use(site.smoothed):
            rounding = partial(self._round_trip, quantize=smoothed)
            return smoothed_product(call, parts, rounding, smoothed.per_token)
        if site.source is not None or kind is not Kind.LINEAR:
            folds = site.source is None and not self.target.symmetric
            return with_weight(call, kind, parts, transposed, folds)
        matrix = parts["integers"] if transposed else parts["integers"].T
        if in_use(site.dynamic):
            output = dynamic_product(call.input, matrix, parts["scale"], parts["zero"])
        else:
            product: Callable[..., Tensor] = weight_only_product
            if self.target.onnx_runtime:
                product = float_product if key in self.constants.exact else block_product
            elif site.inputs and not self.target.symmetric:  # OpenVINO would round the input.
                product = float_product
            scale = parts["scale"] if transposed or site.group_size is None else parts["scale"].T
            output = product(call.input, matrix, scale, site.group_size)
        return output + parts["bias"] if "bias" in parts else output

    def _recur(self, call: Call, site: Site) -> Any:
        index, weights = call.recurrent_weights
        for i, quantize in site.matrices.items():
            if in_use(quantize):
                integers, scale = self.constants.of(quantize).values()
                to_float = partial(dequantize, axis=0) if self.target.symmetric else scaled
                weights[i] = either(to_float(integers, scale), weights[i])
        return recur(call.put(index, "params", weights))

    def _look_up(self, call: Call, site: Site) -> Tensor:
        given = call.arguments()
        count, width = given["weight"].shape
        gather: Callable[[Tensor], Tensor]
        if table := in_use(site.table):
            gather = partial(unpack, Rows(**self.constants.of(table)), width=width, bits=table.bits)
        elif site.tied is not None and in_use((layer := self.plan.sites[site.tied]).weight):
            gather = partial(tied_rows, self.constants.of(site.tied), layer.group_size)
        else:
            return look_up(given, lambda ids: float_rows(given, from_the_front(ids, count)))

        def both(ids: Tensor) -> Tensor:
            rows = from_the_front(ids, count)
            return either(gather(rows), float_rows(given, rows))

        return look_up(given, both)

    def _run(self, call: Call, kind: Kind) -> Any:
        if kind is Kind.RECURRENT:
            return recur(call)
        if kind is Kind.POOL and call.name.startswith("avg_pool"):
            return average(call)
        if grouped := grouped_operands(call):
            return grouped_product(*grouped)
        return run_exactly(call) if self._placing else call.run()

    def _on_grid(self, x: Tensor, quantize: FakeQuantize) -> Tensor:
        self._grids[id(x)] = x, version_of(x), quantize
        return x

    def _round_trip(self, x: Tensor, quantize: FakeQuantize, *, clip: bool = True) -> Tensor:
        (scale, zero), limits = (
            self.constants.of(quantize).values(),
            self.constants.limits[quantize],
        )
        clip = clip and limits.integers != ((-127, 127) if self.target.symmetric else (0, 255))
        floats = x
        if clip and not self.target.onnx_runtime:
            only_relu = self.target.symmetric and limits.integers == (0, 127)
            x = x.relu() if only_relu else _clamp(x, *limits.values)
        integers = op("QuantizeLinear", [x, scale, zero], zero.dtype, x.shape)
        if clip and self.target.onnx_runtime:
            # Clipping the integers, not the floats, leaves the kernel before them free to fuse.
            ends = [torch.tensor(limit, dtype=torch.uint8) for limit in limits.integers]
            integers = op("Clip", [integers, *ends], torch.uint8, x.shape)
        return self._on_grid(either(dequantize(integers, scale, zero), floats), quantize)

    def _move(self, call: Call) -> Tensor:
        known, output = self._grids.get(id(call.input)), call.run()
        if known is None or output is call.input or known[1] != version_of(call.input):
            return output
        if call.name in ("contiguous", "clone") or call.name.startswith("dropout"):
            return self._on_grid(output, known[2])
        return self._round_trip(output, known[2], clip=False)

    def _global_pool(self, call: Call, quantize: FakeQuantize) -> Tensor:
        """Write GlobalAveragePool, which has an integer kernel, where torch writes ReduceMean."""
        x = call.input
        shape = [*x.shape[:2], *[1] * (x.dim() - 2)]
        output = self._round_trip(op("GlobalAveragePool", [x], x.dtype, shape), quantize)
        if call.name == "mean" and not call.get(2, "keepdim"):
            return self._round_trip(output.flatten(1), quantize, clip=False)
        return output


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    return x.relu() if (low, high) == (0, float("inf")) else F.hardtanh(x, low, high)
