"""The forward pass of a converted model: the simulation, with integer kernels for its layers."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from leanstep.qat._convert.matrix import HAS_INTEGER_PRODUCT, IntegerMatrix, multiply
from leanstep.qat._convert.rows import IntegerRows
from leanstep.qat._convert.weight import IntegerWeight
from leanstep.qat._ops import Call, Kind
from leanstep.qat._place.plan import Key, Plan, Site, in_use
from leanstep.qat._simulate.branches import Line, calling_frame, match
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.forward import Simulation
from leanstep.qat._simulate.grid import cover
from leanstep.qat._simulate.session import ModuleCall, active_session
from leanstep.qat._torch import all_or_none_compiled, run_while_tracing, traced_frame


class Conversion:
    """What a converted model keeps of its plan, and which of its modules that must follow.

    Attributes:
        forwards: By name, each module that the plan has places in, and any `forward` of its own.
        blank: The name of a quantizer without a range. If there is one, the model can't run.
    """

    def __init__(self, plan: Plan, forwards: dict[str, Callable[..., Any] | None]) -> None:
        self.plan, self.forwards, self.blank = plan, forwards, ""

    def install(self, model: nn.Module) -> None:
        """Wrap as few modules as the quantizers in use allow, since following a pass takes time."""
        plan = self.plan
        static = ((n, q) for n, q in plan.in_use().items() if isinstance(q, FakeQuantize))
        self.blank = next((name for name, quantize in static if not quantize.calibrated), "")
        sites = {key: site for key, site in plan.sites.items() if _has_work(model, plan, site)}
        is_local = not self.blank and all(_is_local(plan, *each) for each in sites.items())
        followed = {key.anchor.module for key in sites} if is_local else self.forwards
        for name, forward in self.forwards.items():
            module = model.get_submodule(name)
            vars(module).pop("forward", None)
            if name in followed:
                module.forward = Served(self, name, module, forward)
            elif forward := forward or _direct_lookup(module):
                module.forward = forward


def is_stored(model: nn.Module, site: Site) -> bool:
    """Tell whether the model holds a site's weight as integers."""
    if site.origin is None:
        return False
    owner, _, name = site.origin.parameter.rpartition(".")
    return isinstance(model.get_submodule(owner)._parameters.get(name), IntegerWeight)


def _has_work(model: nn.Module, plan: Plan, site: Site) -> bool:
    if site.table is not None:
        rounding = site.table if site.tied is None else plan.sites[site.tied].weight
        return bool(in_use(site.table) or in_use(rounding)) and not is_stored(model, site)
    return any(map(in_use, (*site.weights, *site.inputs, site.output)))


def _is_local(plan: Plan, key: Key, site: Site) -> bool:
    """Tell whether a place can be found from the start of its module's call alone."""
    is_alone = site.norm is None or site.source is None  # Or the norm rounds the layer's bias.
    return key.anchor.inside and plan.calls[key.anchor.module] == 1 and is_alone


def _direct_lookup(module: nn.Module) -> Callable[..., Tensor] | None:
    """Return a `forward` for a stock table that spares small lookups the trip through torch."""
    if isinstance(module._parameters.get("weight"), IntegerRows):
        if type(module) is nn.Embedding:
            return partial(_embed, module)
        if type(module) is nn.EmbeddingBag and module.mode == "sum" and module.padding_idx is None:
            return partial(_sum_bags, module)
    return None


def _embed(module: Any, input: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return nn.Embedding.forward(module, input)
    return module._parameters["weight"].gather(input)


def _sum_bags(
    module: Any, input: Tensor, offsets: Any = None, per_sample_weights: Any = None
) -> Tensor:
    is_usual = offsets is not None and per_sample_weights is None and not module.include_last_offset
    is_usual = is_usual and not torch.compiler.is_compiling() and input.is_cpu
    if is_usual and input.dim() == offsets.dim() == 1 and offsets.numel() and not offsets[0]:
        return module._parameters["weight"].sum_bags(input, offsets, None)
    return nn.EmbeddingBag.forward(module, input, offsets, per_sample_weights)


class Served:
    """Stands in for one module's `forward`, as `Forward` does in a prepared model."""

    def __init__(
        self, conversion: Conversion, name: str, module: nn.Module, own: Callable[..., Any] | None
    ) -> None:
        self.conversion, self.name, self.module, self.own = conversion, name, module, own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        plan, session = self.conversion.plan, active_session()
        if self.conversion.blank:
            raise RuntimeError(
                f"This model was converted while {self.conversion.blank} had no range. Load the "
                "state dict of a converted model into it, or calibrate before qat.convert."
            )
        forward = ModuleCall(self._run, args, kwargs)
        if session is not None and session.plan is plan:
            return session.visit(self.name, self.module, forward)
        return self._start(forward)

    @all_or_none_compiled  # A frame that resumes after a graph break would miss its places.
    def _start(self, forward: ModuleCall) -> Any:
        session = Serving(self.conversion.plan)
        with session.running():
            return session.visit(self.name, self.module, forward)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.own is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.own(*args, **kwargs)


class Serving(Simulation):
    """Simulates all but the weights that are stored as integers."""

    def before_step(self) -> None:
        """Nothing is trained, so no checkpoint will run again."""

    def place(self, kind: Kind, done: int) -> int | None:
        lines = self.plan.lines.get((self.position.anchor, kind))
        if lines and torch.compiler.is_dynamo_compiling():
            nth = _match_traced([tuple(line) for line in lines], done)
            return None if nth < 0 else nth
        return super().place(kind, done) if lines else None

    def _look_up(self, call: Call, site: Site) -> Tensor:
        is_rounded = isinstance(call.get(1, "weight"), IntegerWeight)
        return call.run() if is_rounded else super()._look_up(call, site)

    def _quantize_operands(self, call: Call, kind: Kind, site: Site) -> Call:
        is_kernel = _has_kernel(call, kind, site)  # It rounds its input itself.
        return call if is_kernel else super()._quantize_operands(call, kind, site)

    def _quantize_layer(self, call: Call, kind: Kind, site: Site, quantize: FakeQuantize) -> Call:
        if not isinstance(call.get(1, "weight"), IntegerWeight):
            return super()._quantize_layer(call, kind, site, quantize)
        call = self._round_bias(call, site, quantize, call.get(1, "weight").shape[0])
        if not _has_kernel(call, kind, site):
            return call
        x, source = call.input, site.source
        grid = cover(*x.aminmax(), 8, symmetric=False) if source is None else source._grid()
        return Call(multiply, (x, grid, call.get(1, "weight"), call.get(2, "bias")), {})


@run_while_tracing
def _match_traced(lines: list[Any], done: int) -> int:
    nth = match(calling_frame(traced_frame()), [Line(*line) for line in lines], done)
    return -1 if nth is None else nth


def _has_kernel(call: Call, kind: Kind, site: Site) -> bool:
    if kind not in (Kind.LINEAR, Kind.MATMUL) or not (site.source or in_use(site.dynamic)):
        return False
    x, weight = call.input, call.get(1, "weight")
    if not (HAS_INTEGER_PRODUCT and isinstance(weight, IntegerMatrix) and x.is_cpu):
        return False
    return x.numel() > 0 and not (x.requires_grad and torch.is_grad_enabled())
