"""Following a prepared model through the merging of adapters, such as LoRA's, into its weights.

Merging leaves the adapters uncalled, or removes them with their wrappers. The layers that remain
keep the names under which they were prepared, and so their places in the plan.
"""

from typing import Any

from torch import nn

from leanstep.qat._place.plan import Plan


def holds_all(name: str, plan: Plan) -> bool:
    """Tell whether a module is the whole prepared model, but for wrappers around it."""
    return not name or all(each.startswith(f"{name}.") for each in plan.quantizers)


def merged_away(model: nn.Module, plan: Plan) -> set[str]:
    """Return the names of the example's modules that are gone, or are a merged layer's adapters."""
    present = {_stand_in(module).name for module in model.modules() if _stand_in(module)}
    for module in model.modules():
        if getattr(module, "merged", False) is True:  # PEFT's layers say so, as do loralib's.
            parts = (part for name, part in module.named_modules() if "lora_" in name or not name)
            present -= {_stand_in(part).name for part in parts if _stand_in(part)}
    return plan.calls.keys() - present


def adopt_copies(root: str, plan: Plan, model: nn.Module) -> None:
    """Follow a layer whose place a copy of it has taken, as a head's does when PEFT trains it."""
    for name, module in list(model.named_modules(prefix=root)):
        forward = _stand_in(module)
        if not forward or forward.plan is plan or forward.name != name or name not in plan.calls:
            continue
        for child, quantize in list(module.named_modules()):
            original = plan.quantizers.get(full := f"{name}.{child}")
            if original is not None and quantize is forward.plan.quantizers.get(full):
                original.load_state_dict(quantize.state_dict())
                module.set_submodule(child, original.train(quantize.training))
        forward.plan = plan


def _stand_in(module: nn.Module) -> Any:
    """Return the `Forward` that `prepare` gave a module, if any, from under any wrappers."""
    forward = vars(module).get("forward")
    while forward is not None and not hasattr(forward, "plan"):
        forward = getattr(forward, "__wrapped__", None)
    return forward
