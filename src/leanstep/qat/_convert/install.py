"""Giving a converted model's modules the `forward` that each needs."""

from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

from torch import nn

from leanstep.qat._convert.direct import direct_forward
from leanstep.qat._convert.encode import rounds_weights, stored_weight
from leanstep.qat._convert.serve import Constants, Serving
from leanstep.qat._convert.summary import describe
from leanstep.qat._place.plan import Key, Plan, Site, in_use
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.session import ModuleCall, active_session
from leanstep.qat._torch import all_or_none_compiled


class Conversion:
    """What a converted model keeps of its plan, and which of its modules that must follow.

    Attributes:
        forwards: By name, each module that the plan has places in, and any `forward` of its own.
        blank: The name of a quantizer without a range. If there is one, the model can't run.
        constants: What the layers have worked out at their first calls.
    """

    def __init__(self, plan: Plan, forwards: dict[str, Callable[..., Any] | None]) -> None:
        self.plan, self.forwards, self.blank = plan, forwards, ""
        self.constants: dict[Any, Constants] = {}

    def install(self, model: nn.Module) -> None:
        """Wrap as few modules as the quantizers in use allow, since following a pass takes time."""
        plan, self.constants = self.plan, {}
        static = ((n, q) for n, q in plan.in_use().items() if isinstance(q, FakeQuantize))
        self.blank = next((name for name, quantize in static if not quantize.calibrated), "")
        sites = {key: site for key, site in plan.sites.items() if _has_work(model, plan, site)}
        is_local = not self.blank and all(_is_local(plan, *each) for each in sites.items())
        # Unless it is followed, this layer of torch's takes a fused path past its submodules.
        is_local &= not any(isinstance(m, nn.TransformerEncoderLayer) for m in model.modules())
        followed = {key.anchor.module for key in sites} if is_local else self.forwards
        for name, forward in self.forwards.items():
            module = model.get_submodule(name)
            vars(module).pop("forward", None)
            forward = forward or direct_forward(module)
            if name in followed:
                module.forward = Served(self, name, module, forward)
            elif forward is not None:
                module.forward = forward

    def describe(self, model: nn.Module) -> str:
        return describe(model, self.plan)


def _has_work(model: nn.Module, plan: Plan, site: Site) -> bool:
    if site.table is not None:
        return rounds_weights(plan, site) and stored_weight(model, site) is None
    return any(map(in_use, (*site.weights, *site.inputs, site.output)))


def _is_local(plan: Plan, key: Key, site: Site) -> bool:
    """Tell whether a place can be found from the start of its module's call alone."""
    is_alone = site.norm is None or site.source is None  # Or the norm rounds the layer's bias.
    return key.anchor.inside and plan.calls[key.anchor.module] == 1 and is_alone


class Served:
    """Stands in for one module's `forward`, as `Forward` does in a prepared model."""

    def __init__(
        self, conversion: Conversion, name: str, module: nn.Module, own: Callable[..., Any] | None
    ) -> None:
        self.conversion, self.name, self.module, self.own = conversion, name, module, own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> CodeType:
        """Where the model's `forward` is written, which `torch.export` asks."""
        return type(self.module).forward.__code__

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
        session = Serving(self.conversion.plan, self.conversion.constants)
        with session.running():
            return session.visit(self.name, self.module, forward)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.own is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.own(*args, **kwargs)
