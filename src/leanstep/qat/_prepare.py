"""`prepare` and `summary`."""

from collections import Counter
from typing import Any, TextIO, TypeVar

import torch
from torch import nn

from ._config import QConfig, check_config, check_overrides, config_for, default_qat_qconfig
from ._fake_quant import FakeQuantize
from ._fused import FusedConv
from ._placement import FLOAT, FOLDED, OVERRIDDEN, QUANTIZED, Placement
from ._plan import Note, Plan
from ._simulate import Forward, plan_of
from ._state import AddedState, NormSwitch
from ._torch import BatchNorm
from ._trace import Node, check_inputs, trace

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model, example_inputs: tuple[Any, ...], qconfig: QConfig = default_qat_qconfig
) -> Model:
    """Make a model simulate its integer form, in place, and return it.

    The model runs once, in `eval()`, to show how its layers connect. It keeps its class, its
    parameters and its state-dict keys, and a float checkpoint still loads. The quantizers get
    their ranges from the forward passes that follow, in `train()`. If this call fails, the model
    is as it was.

    Args:
        model: Any module. Its `Conv1d`, `Conv2d`, `Linear`, `Embedding` and `EmbeddingBag` layers
            are quantized, with the batch norms, ReLUs, adds, concatenations and pools among them.
        example_inputs: The arguments of one call. Layers that it doesn't reach stay in float.
        qconfig: The bit widths and observers, and any overrides by module name.

    >>> model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
    >>> checkpoint = model.state_dict()
    >>> prepare(model, (torch.randn(8, 4),)) is model
    True
    >>> model.load_state_dict(checkpoint)
    <All keys matched successfully>
    """
    _check(model, example_inputs, qconfig)
    plan, modules = Plan(), dict(model.named_modules())
    forwards = [Forward(plan, n, m) for n, m in modules.items() if _is_anchor(n, m, qconfig)]
    fused = [module for module in modules.values() if isinstance(module, FusedConv)]
    try:
        for forward in forwards:
            forward.install()
        for module in fused:
            module._prepared = True
        nodes = trace(model, example_inputs, plan)
        placement = Placement(plan, nodes, qconfig)
        if not placement.weights:
            raise ValueError(
                f"prepare: the example reached no layer of this {type(model).__name__} that can "
                "be quantized (Conv1d, Conv2d, Linear, Embedding, EmbeddingBag). Check the "
                "overrides, and pass a model that isn't scripted. The model was not changed."
            )
    except BaseException:
        for forward in forwards:
            if vars(forward.module).get("forward") is forward:
                forward.remove()
        for module in fused:
            module._prepared = False
        raise
    _note_unreached(plan, modules, nodes, qconfig)
    _attach(plan, modules, placement)
    return model


def _check(model: nn.Module, example_inputs: object, qconfig: QConfig) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"prepare: model is a {type(model).__name__}. Pass an eager nn.Module.")
    check_inputs("prepare", example_inputs)
    check_config("prepare", qconfig)
    for name, module in model.named_modules():
        if isinstance(vars(module).get("forward"), Forward) or (
            not isinstance(module, FusedConv) and hasattr(module, "weight_fake_quant")
        ):
            raise ValueError(
                f"prepare: {name or 'the model'} is already prepared. To try other settings, "
                "prepare a copy of the float model. The model was not changed."
            )
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise ValueError(
                f"prepare: {name or 'the model'} is lazy and has no weights yet. Run the model "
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

    for name, quantize in placement.weights.items():
        add(name, "weight_fake_quant", quantize)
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


def _note_unreached(
    plan: Plan, modules: dict[str, nn.Module], nodes: list[Node], qconfig: QConfig
) -> None:
    """Account for the modules with weights that have no line in the summary so far."""
    seen = {node.owner for node in nodes if node.own or not node.module._modules}
    for name, module in modules.items():
        if name in seen or isinstance(module, AddedState) or not _has_own_weights(module):
            continue
        if config_for(qconfig, name) is None:
            reason = OVERRIDDEN
        elif name in plan.calls:
            reason = "its own parameters belong to no layer that can be quantized"
        else:
            reason = "the example inputs never called it"
        plan.notes.append(Note(FLOAT, name or "(model)", reason))


def _has_own_weights(module: nn.Module) -> bool:
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return False
    return next(module.parameters(recurse=False), None) is not None


def summary(model: nn.Module, *, file: TextIO | None = None) -> None:
    """Print what `prepare` quantized, what it folded, and what stays in float and why.

    Args:
        model: A prepared model.
        file: Where to print; by default, standard output.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU())
    >>> summary(prepare(model, (torch.randn(8, 4),)))
    Quantized
      0  8-bit input, 8-bit weights by channel, float output (nothing needs it rounded)
    Folded
      1  into 0
    In float
      (model): gelu  it has no integer form here
    Quantizers: 2, of which 2 not calibrated and 0 switched off.
    """
    plan, lines = plan_of("summary", model), []
    for section in (QUANTIZED, FOLDED, FLOAT):
        notes = Counter(note for note in plan.notes if note.section == section)
        rows = [(n.name + (f" (x{k})" if k > 1 else ""), n.text) for n, k in notes.items()]
        width = max((len(name) for name, _ in rows), default=0)
        lines += [section] * bool(rows) + [f"  {name:{width}}  {text}" for name, text in rows]
    quantizers = plan.quantizers.values()
    blank = sum(isinstance(q, FakeQuantize) and not q.calibrated for q in quantizers)
    off = sum(not q.fake_quant_enabled for q in quantizers)
    lines.append(
        f"Quantizers: {len(quantizers)}, of which {blank} not calibrated and {off} switched off."
    )
    print("\n".join(lines), file=file)
