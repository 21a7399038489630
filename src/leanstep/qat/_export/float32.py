"""The model as the file has it: in float32 on the CPU, however it was trained."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leanstep.qat._simulate.forward import Forward


class WithoutAutocast(TorchFunctionMode):
    """Runs each call in its operands' own precision, even if the model has turned autocast on."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not torch.is_autocast_enabled("cpu") or func.__name__.endswith("_autocast"):
            return func(*args, **(kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            return func(*args, **(kwargs or {}))


def to_cpu_float32(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype)


@contextmanager
def on_cpu_in_float32(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model, or a converted copy, with the CPU for the default device and no autocast."""
    # Setting the device needlessly would slow every traced call.
    device = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with device, torch.autocast("cpu", enabled=False), _without_accelerate(model):
        yield _converted(model)


@contextmanager
def _without_accelerate(model: nn.Module) -> Iterator[None]:
    """Take off the function in which Accelerate's mixed precision wraps `forward`."""
    wrappers = {
        module: module.forward
        for module in model.modules()
        if isinstance(vars(module).get("_original_forward"), Forward)
    }
    try:
        for module in wrappers:
            module.forward = vars(module)["_original_forward"]
        yield
    finally:
        for module, wrapper in wrappers.items():
            module.forward = wrapper


def _converted(model: nn.Module) -> nn.Module:
    """Return the model, or a copy that is converted as it is made and so takes no GPU memory."""
    state = [*model.parameters(), *model.buffers()]
    if all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in state):
        return model
    for name, module in model.named_modules():
        if isinstance(wrapper := vars(module).get("forward"), FunctionType):
            raise TypeError(
                f"export_onnx: the forward of {name or 'the model'} is the function "
                f"{wrapper.__qualname__}, which would run the original in a float32 copy. Call "
                "model.cpu().float() first. Nothing was written."
            )
    attributes = [value for module in model.modules() for value in vars(module).values()]
    copies: dict[int, object] = {}
    for value in state + attributes:
        if isinstance(value, nn.Parameter):
            copies[id(value)] = nn.Parameter(to_cpu_float32(value), requires_grad=False)
        elif isinstance(value, Tensor):
            copies[id(value)] = to_cpu_float32(value)
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):  # Its group can't be copied.
            copies[id(module.process_group)] = module.process_group
    return copy.deepcopy(model, copies).cpu()  # A keyed table must be told where results go.
