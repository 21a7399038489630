"""`prepare`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from leanstep._torch.quantizing import BatchNorm
from leanstep.qat._example import Example, Inputs, as_example
from leanstep.qat._place.placement import Placement
from leanstep.qat._place.plan import Plan
from leanstep.qat._place.safety import make_safe
from leanstep.qat._place.smoothing import place_smoothing
from leanstep.qat._place.summary import list_operations
from leanstep.qat._place.trace import trace
from leanstep.qat._simulate.config import (
    QConfig,
    check_config,
    check_overrides,
    config_for,
    default_qat_qconfig,
)
from leanstep.qat._simulate.forward import Forward, refuse_converted
from leanstep.qat._simulate.fused import FusedConv
from leanstep.qat._simulate.state import AddedState, NormSwitch

Model = TypeVar("Model", bound=nn.Module)


@torch.inference_mode(False)  # The quantizers' tensors must outlive any such block.
def prepare(model: Model, example_inputs: Inputs, qconfig: QConfig = default_qat_qconfig) -> Model:
    """Make a model simulate its integer form, in place, and return it.

    The model runs once, in `eval()`, to show how its layers connect. It keeps its class, its
    parameters and its state-dict keys, and a float checkpoint still loads. The quantizers get
    their ranges from `calibrate`, or from the forward passes that follow in `train()`. If this call
    fails, the model is as it was.

    Args:
        model: Any module. Its convolutions, linear and recurrent layers, attention projections
            and tables are quantized, with the batch norms, ReLUs, adds, concatenations and pools
            among them.
        example_inputs: The arguments of one call, as a tuple or as a mapping of keywords. Layers
            that it doesn't reach stay in float, and so do tensors in which it shows unlike
            ranges to meet, so use real data.
        qconfig: The bit widths and observers, and any overrides by module name.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
        >>> checkpoint = model.state_dict()
        >>> prepare(model, (torch.randn(8, 4),)) is model
        True
        >>> model.load_state_dict(checkpoint)
        <All keys matched successfully>
    """
    with preparing("prepare", model, as_example("prepare", example_inputs), qconfig):
        return model


@contextmanager
def preparing(caller: str, model: nn.Module, example: Example, qconfig: QConfig) -> Iterator[None]:
    """Prepare a model, and undo that if the block fails."""
    _check(caller, model, qconfig)
    plan, modules = Plan(), dict(model.named_modules())
    forwards = [Forward(plan, n, m) for n, m in modules.items() if _is_anchor(n, m, qconfig)]
    fused = [module for module in modules.values() if isinstance(module, FusedConv)]
    children = {module: set(module._modules) for module in modules.values()}
    hook = model.register_load_state_dict_pre_hook(plan.before_loading)
    try:
        for forward in forwards:
            forward.install()
        for conv in fused:
            conv._prepared = True
        nodes = trace(caller, model, example, plan)
        placement = Placement(plan, nodes, qconfig)
        if not placement.weights:
            raise ValueError(
                f"{caller}: the example reached no layer of this {type(model).__name__} that can "
                "be quantized, such as a convolution, a Linear or an Embedding. Check the "
                "overrides, and pass a model that isn't scripted. The model was not changed."
            )
        make_safe(placement, nodes)
        place_smoothing(placement, nodes)
        plan.operations = list_operations(placement, nodes, modules)
        plan.path = [node.key for node in nodes if node.key is not None and node.key in plan.sites]
        _attach(plan, modules, placement)
        yield
    except BaseException:
        hook.remove()
        for module, own in children.items():
            for name in set(module._modules) - own:
                delattr(module, name)
        for forward in forwards:
            if vars(forward.module).get("forward") is forward:
                forward.remove()
        for conv in fused:
            conv._prepared = False
        raise


def _check(caller: str, model: nn.Module, qconfig: QConfig) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"{caller}: model is a {type(model).__name__}. Pass an eager nn.Module.")
    refuse_converted(caller, model)
    check_config(caller, qconfig)
    for name, module in model.named_modules():
        if isinstance(vars(module).get("forward"), Forward) or (
            not isinstance(module, FusedConv) and hasattr(module, "weight_fake_quant")
        ):
            raise ValueError(
                f"{caller}: {name or 'the model'} is already prepared. To try other settings, "
                "prepare a copy of the float model. The model was not changed."
            )
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise ValueError(
                f"{caller}: {name or 'the model'} is lazy and has no weights yet. Run the model "
                "once first. The model was not changed."
            )
    check_overrides(qconfig, [name for name, _ in model.named_modules()])


def _is_anchor(name: str, module: nn.Module, qconfig: QConfig) -> bool:
    """Leave out modules without state or an override, such as ReLU, which models share freely."""
    if isinstance(module, AddedState | torch.jit.ScriptModule):
        return False
    if not name or config_for(qconfig, name) is not config_for(qconfig, name.rpartition(".")[0]):
        return True
    return isinstance(module, BatchNorm) or next(module.parameters(), None) is not None


def _attach(plan: Plan, modules: dict[str, nn.Module], placement: Placement) -> None:
    def add(name: str, attribute: str, child: nn.Module) -> None:
        modules[name].add_module(attribute, child.train(modules[name].training))

    for (name, attribute), quantize in placement.weights.items():
        add(name, attribute, quantize)
    for name, quantizers in placement.activations.items():
        add(name, "activation_fake_quant", nn.ModuleDict(quantizers))
    fused = [module for module in modules.values() if isinstance(module, FusedConv)]
    for name, module in modules.items():
        if isinstance(module, BatchNorm):
            plan.norms[name] = module
            shared = (layer.bn_switch for layer in fused if layer.bn is module)
            switch = next(shared, NormSwitch())
            switch.name = name
            add(name, "bn_switch", switch)
