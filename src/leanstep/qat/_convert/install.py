"""Giving a converted model's modules the `forward` that each needs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from leanstep._torch import never_compiled
from leanstep.qat._convert.direct import direct_forward
from leanstep.qat._convert.encode import Modules, rounds_weights, stored_weight
from leanstep.qat._convert.serve import Constants, Serving
from leanstep.qat._convert.summary import describe
from leanstep.qat._place.plan import Key, Plan, Site, in_use
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.forward import Forward, StandIn
from leanstep.qat._simulate.session import ModuleCall, active_session


class Conversion:
    """What a converted model keeps of its plan, and which of its modules that must follow.

    Attributes:
        modules: Those that the plan has places in.
        forwards: For each of them, any `forward` of its own.
        sites: The plan's, less those of adapters that have been merged away.
        blank: The name of a quantizer without a range. If there is one, the model can't run.
        constants: What the layers have worked out at their first calls.
    """

    def __init__(self, plan: Plan, prepared: list[Forward], gone: set[str]) -> None:
        self.plan, self.modules = plan, {each.name: each.module for each in prepared}
        self.forwards = {each.name: each.replaced for each in prepared}
        self.sites = {
            key: site
            for key, site in plan.sites.items()
            if key.anchor.module not in gone or (site.weights and not key.anchor.inside)
        }
        self.install()

    def install(self) -> None:
        """Wrap as few modules as the quantizers in use allow, since following a pass takes time."""
        plan, modules = self.plan, self.modules
        self.constants: dict[Any, Constants] = {}
        used = {q for s in self.sites.values() for q in (*s.weights, *s.inputs, s.output)}
        static = ((n, q) for n, q in plan.in_use().items() if isinstance(q, FakeQuantize))
        self.blank = next((name for name, q in static if q in used and not q.calibrated), "")
        sites = {key: site for key, site in self.sites.items() if _has_work(modules, plan, site)}
        is_local = not self.blank and all(_is_local(plan, *each) for each in sites.items())
        # Unless it is followed, this layer of torch's takes a fused path past its submodules.
        is_local &= not any(isinstance(m, nn.TransformerEncoderLayer) for m in modules.values())
        followed = {key.anchor.module for key in sites} if is_local else modules.keys()
        for name, module in modules.items():
            vars(module).pop("forward", None)
            forward = self.forwards[name] or direct_forward(module)
            if name in followed:
                module.forward = Served(self, name, module, forward)
            elif forward is not None:
                module.forward = forward

    def describe(self, model: nn.Module) -> str:
        kept = {None, *self.sites.values()}
        operations = [each for each in self.plan.operations if each.site in kept]
        return describe(model, self.modules, replace(self.plan, operations=operations))


def _has_work(modules: Modules, plan: Plan, site: Site) -> bool:
    if site.table is not None:
        return rounds_weights(plan, site) and stored_weight(modules, site) is None
    return any(map(in_use, (*site.weights, *site.inputs, site.output)))


def _is_local(plan: Plan, key: Key, site: Site) -> bool:
    """Tell whether a place can be found from the start of its module's call alone."""
    is_alone = site.norm is None or site.source is None  # Or the norm rounds the layer's bias.
    return key.anchor.inside and plan.calls[key.anchor.module] == 1 and is_alone


class Served(StandIn):
    """Stands in for one module's `forward`, as `Forward` does in a prepared model."""

    def __init__(
        self, conversion: Conversion, name: str, module: nn.Module, own: Callable[..., Any] | None
    ) -> None:
        self.conversion, self.name, self.module, self.replaced = conversion, name, module, own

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

    @never_compiled  # A frame that resumes after a graph break would miss its places.
    def _start(self, forward: ModuleCall) -> Any:
        session = Serving(self.conversion.plan, self.conversion.constants)
        with session.running():
            return session.visit(self.name, self.module, forward)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replaced is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.replaced(*args, **kwargs)
