"""The forward pass of a prepared model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import CodeType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep._torch import in_backward
from leanstep._torch.quantizing import BatchNorm
from leanstep.qat._ops import Call, Kind
from leanstep.qat._place.plan import Key, Plan, Site, in_use
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.fold import bias_rounding, fake_quantize_weight
from leanstep.qat._simulate.fused import running_statistics
from leanstep.qat._simulate.grid import UNBOUNDED, from_groups, to_groups
from leanstep.qat._simulate.merged import adopt_copies, holds_all
from leanstep.qat._simulate.ranges import share_ranges
from leanstep.qat._simulate.replay import replays
from leanstep.qat._simulate.session import ModuleCall, Position, Session, active_session
from leanstep.qat._simulate.state import NormSwitch
from leanstep.qat._simulate.tables import round_as_layer, rounded_bags


class StandIn:
    """Takes the place of a module's `forward`. `replaced` is any that the instance had before."""

    module: nn.Module
    replaced: Callable[..., Any] | None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> CodeType:
        """Where the model's `forward` is written, which `torch.export` asks."""
        return type(self.module).forward.__code__


class Forward(StandIn):
    """Starts a simulation if none is running.

    Hooks wouldn't do: they miss `model.forward(x)`, and can't clean up after Ctrl-C.
    """

    def __init__(self, plan: Plan, name: str, module: nn.Module) -> None:
        self.plan, self.name, self.module = plan, name, module
        self.replaced = vars(module).get("forward")

    def install(self) -> None:
        self.module.forward = self

    def remove(self) -> None:
        del self.module.forward
        if self.replaced is not None:
            self.module.forward = self.replaced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._enter)(args, kwargs)
        return self._enter(args, kwargs)

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = ModuleCall(self._run, args, kwargs)
        session = active_session()
        if session is not None and session.plan is self.plan:
            return session.visit(self.name, self.module, forward)
        adopt_norms(self.plan, self.module)
        with (session := Simulation(self.plan)).running():
            output = session.visit(self.name, self.module, forward)
        if self.module.training and not in_backward():
            share_ranges(self.plan)
        return output

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        switch = _switch_of(self.module)
        if switch is None or not switch.frozen:
            return self.__wrapped__(*args, **kwargs)
        assert isinstance(self.module, BatchNorm)
        with running_statistics(self.module, frozen=True):
            return self.__wrapped__(*args, **kwargs)


def _forward_of(model: nn.Module) -> Forward | None:
    forward = vars(model).get("forward") if isinstance(model, nn.Module) else None
    while forward is not None and not isinstance(forward, Forward):
        forward = getattr(forward, "__wrapped__", None)
    return forward


def is_prepared(model: nn.Module) -> bool:
    return _forward_of(model) is not None


def refuse_converted(caller: str, model: nn.Module) -> None:
    if hasattr(model, "_conversion"):
        raise ValueError(
            f"{caller}: this {type(model).__name__} is converted, so it has no float weights. Pass "
            "the model that was given to qat.convert."
        )


def plan_of(caller: str, model: nn.Module) -> Plan:
    """Return the plan of a model that `prepare` returned."""
    refuse_converted(caller, model)
    forward = _forward_of(model)
    if forward is None or not holds_all(forward.name, forward.plan):
        raise ValueError(
            f"{caller}: this {type(model).__name__} is not a prepared model. Call "
            "qat.prepare(model, example_inputs) first, and pass that model itself: not a part of "
            "it, nor a wrapper such as DistributedDataParallel."
        )
    adopt_norms(forward.plan, model)
    adopt_copies(forward.name, forward.plan, model)
    return forward.plan


def adopt_norms(plan: Plan, model: nn.Module) -> None:
    """Follow norms that were replaced, as `convert_sync_batchnorm` does, keeping their children."""
    for module in model.modules():
        if "forward" not in vars(module) and (switch := _switch_of(module)) is not None:
            assert isinstance(module, BatchNorm)
            plan.norms[switch.name] = module
            Forward(plan, switch.name, module).install()


def _switch_of(module: nn.Module) -> NormSwitch | None:
    return getattr(module, "bn_switch", None) if isinstance(module, BatchNorm) else None


class Simulation(Session):
    """Applies the plan's fake quantizers."""

    def __init__(self, plan: Plan, position: Position | None = None) -> None:
        super().__init__(plan, position)
        self._bias_errors: dict[str, Tensor] = {}
        self._last_norm: Key | None = None

    def before_step(self) -> None:
        """Have any checkpoint that has just begun recompute from this same position."""
        if not self.position.stack:  # Any checkpoint is around the model, not inside it.
            return
        for replay in replays(Forward._run.__code__):
            if replay.resume is None:
                replay.resume = partial(_resume, self.plan, self.position.copy())

    def visit(self, name: str, module: nn.Module, forward: ModuleCall) -> Any:
        if not isinstance(module, nn.SyncBatchNorm):
            return super().visit(name, module, forward)
        # Across processes this norm calls no F.batch_norm, at which to quantize its output.
        self._last_norm = None
        output = super().visit(name, module, forward)
        key = self.plan.norm_keys.get((name, self.position.anchor.call))
        quantize = None if key is None or self._last_norm else self.plan.sites[key].output
        if quantize is None:
            return output
        with Simulation(Plan()).running():  # The quantizer's own calls have no place in the plan.
            return quantize(output)

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        site = None if key is None else self.plan.sites.get(key)
        if site is None:
            return call.run()
        if kind is Kind.LOOKUP:
            return self._look_up(call, site)
        if kind is Kind.RECURRENT:
            index, weights = call.recurrent_weights
            for i, quantize in site.matrices.items():
                weights[i] = quantize(weights[i])
            return call.put(index, "params", weights).run()
        if kind is Kind.MATMUL:
            call = call.as_linear()
        if kind is Kind.RELU and site.output is not None:
            return site.output._apply_to(call.input, call.bounds, inplace=call.inplace)
        call = self._quantize_operands(call, kind, site)
        if site.weight is not None:
            call = self._quantize_layer(call, kind, site, site.weight)
        elif kind is Kind.NORM:
            self._last_norm = key
            call = _shift_bias(call, 4, self._bias_errors.pop(self.position.stack[-1][0], None))
        output = call.run()
        if site.output is None:
            return output
        return site.output._apply_to(output, UNBOUNDED, inplace=call.inplace)

    def _quantize_operands(self, call: Call, kind: Kind, site: Site) -> Call:
        if smoothed := in_use(site.smoothed):
            call = call.put(0, "input", smoothed(call.input))
            return call.put(1, "weight", smoothed.absorb(call.get(1, "weight")))
        if site.dynamic is not None:
            return call.put(0, "input", site.dynamic(call.input))
        if not site.operands:
            return call
        operands = call.operands(kind)
        for i, operand in enumerate(operands):
            if i in site.operands:
                inplace = i == 0 and call.inplace
                operands[i] = site.operands[i]._apply_to(operand, UNBOUNDED, inplace=inplace)
        return call.with_operands(kind, operands)

    def _quantize_layer(self, call: Call, kind: Kind, site: Site, quantize: FakeQuantize) -> Call:
        weight, norm = call.by_output_channel(kind, call.get(1, "weight")), self.plan.norm_of(site)
        rounded = fake_quantize_weight(quantize, to_groups(weight, site.group_size), norm)
        rounded = from_groups(rounded, weight.shape[1], site.group_size)
        call, source = call.put(1, "weight", call.by_output_channel(kind, rounded)), site.source
        if (smoothed := in_use(site.smoothed)) and quantize._rounds():
            call = _shift_bias(call, 2, smoothed.bias_correction(weight, rounded))
        if quantize.training or source is None or not (quantize._rounds() and source._rounds()):
            return call
        # Evaluation rounds the bias too, as export will. At low bit widths that is not negligible.
        error = bias_rounding(quantize, len(weight), call.get(2, "bias"), norm, source.scale)
        if site.norm is None:
            return _shift_bias(call, 2, error)
        self._bias_errors[site.norm] = error
        return call

    def _look_up(self, call: Call, site: Site) -> Tensor:
        table, tied = site.table, None if site.tied is None else self.plan.sites[site.tied]
        assert table is not None
        rounding: Callable[[Tensor, Tensor], Tensor]
        if table._rounds():
            rounding = lambda rows, _: table(rows)  # noqa: E731
        elif table.fake_quant_enabled and tied and tied.weight and tied.weight._rounds():
            rounding = partial(_round_as_tied, tied)
        else:
            return call.run()
        if call.func is F.embedding_bag:
            return rounded_bags(rounding, **call.arguments())
        return rounding(call.run(), call.input)


def _round_as_tied(layer: Site, rows: Tensor, ids: Tensor) -> Tensor:
    assert layer.weight is not None
    rounding = partial(round_as_layer, layer.weight, layer.group_size)
    if smoothed := in_use(layer.smoothed):
        return rounding(smoothed.absorb(rows), ids) * smoothed.gain.to(rows.dtype)
    return rounding(rows, ids)


def as_smoothed(call: Call, site: Site, norm: BatchNorm | None) -> Call:
    """Give a call of `F.linear` the weight and the bias that its integers are made from."""
    if (smoothed := in_use(site.smoothed)) is None or site.weight is None:
        return call
    weight = smoothed.absorb(call.get(1, "weight"))
    correction = smoothed.bias_correction(weight, fake_quantize_weight(site.weight, weight, norm))
    return _shift_bias(call.put(1, "weight", weight), 2, correction)


def _resume(plan: Plan, position: Position) -> AbstractContextManager[None]:
    return Simulation(plan, position.copy()).running()


class Reading(Simulation):
    """Simulates a pass that must leave the model as it is."""

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        return super().handle(renormalised(call) if kind is Kind.LOOKUP else call, kind, key)


def renormalised(call: Call) -> Call:
    """Apply a lookup's `max_norm` to a copy of the whole table, and drop the option."""
    given = call.arguments()
    if given["max_norm"] is None:
        return call
    table = given["weight"].detach().renorm(given["norm_type"], 0, given["max_norm"])
    return call.put(1, "weight", table).put(3, "max_norm", None)


def _shift_bias(call: Call, index: int, error: Tensor | None) -> Call:
    if error is None:
        return call
    bias = call.get(index, "bias")
    if bias is None:
        like = call.get(1, "running_mean" if call.func is F.batch_norm else "weight")
        return call.put(index, "bias", error.to(like.dtype))
    return call.put(index, "bias", bias + error.to(bias.dtype))
