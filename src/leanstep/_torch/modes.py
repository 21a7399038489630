"""Compilers, tracers and overrides: whether one is at work, and how to get past it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting as is_exporting
from torch.overrides import has_torch_function_unary

from leanstep._torch.names import private

_F = TypeVar("_F", bound=Callable[..., Any])
_disable_dynamo = private("torch._compile._disable_dynamo")
_compile_context = private("torch._guards.CompileContext.try_get")
_dispatch_modes = private("torch._C._len_torch_dispatch_stack")
_transforms_active = private("torch._C._are_functorch_transforms_active")

#: A context in which tensor subclasses' `__torch_function__` is skipped.
without_overrides = private("torch._C.DisableTorchFunctionSubclass")

#: A context that undoes that one.
with_overrides = private("torch._C._EnableTorchFunction")

#: A context in which neither modes nor subclasses see torch functions.
without_modes = private("torch._C.DisableTorchFunction")

#: The `__torch_function__` of a class that doesn't want one.
no_torch_function = private("torch._C._disabled_torch_function_impl")

#: Tells whether `torch.jit.trace` is at work.
is_jit_tracing: Callable[[], bool] = private("torch._C._is_tracing")

#: A context in which operators run for real, whatever tracer or fake mode is active.
untraced = private("torch.utils._python_dispatch._disable_current_modes")


@contextlib.contextmanager
def untraced_by_jit() -> Iterator[None]:
    """Keep operators out of what `torch.jit.trace` is recording."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def eager(function: _F) -> _F:
    """Like `torch.compiler.disable`, but it puts off the slow import of Dynamo until a call."""
    return cast(_F, _disable_dynamo(function))


def never_compiled(function: _F) -> _F:
    """Keep Dynamo out of a function that C++ calls, and all that it calls, at no cost per call."""
    frames = private("torch._C._dynamo.eval_frame")
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_dispatch_watched() -> bool:
    return _dispatch_modes() > 0


def is_recording() -> bool:
    """Tell whether a tracer or a transform is watching operators, and so would miss a kernel."""
    return _dispatch_modes() > 0 or _transforms_active() or is_jit_tracing()


def is_observed() -> bool:
    """Tell whether a compiler, a tracer or a mode is watching, and so needs torch's operators."""
    return torch.compiler.is_compiling() or has_torch_function_unary(None) or is_recording()


def is_compiling() -> bool:
    """Tell whether the compiler or the exporter is at work. Torch's flag misses some of it."""
    return torch.compiler.is_compiling() or is_exporting() or is_in_dynamo()


def is_in_dynamo() -> bool:
    """Tell whether Dynamo, or its back end, is compiling a function on this thread."""
    return _compile_context() is not None


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether a tensor's operators are torch's own, unlike those of a DTensor, say."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def overrides_functions(cls: type[Tensor]) -> bool:
    """Tell whether a tensor class has a `__torch_function__` of its own."""
    hook: Any = cls.__torch_function__
    default: Any = Tensor.__torch_function__
    return hook is not no_torch_function and getattr(hook, "__func__", hook) is not default.__func__


def unsupported_in_graph(operator: Any) -> Exception:
    """Return the error on which Dynamo breaks its graph, and leaves an operator to run eagerly."""
    return private("torch._subclasses.fake_tensor.UnsupportedOperatorException")(operator)


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the module that was given to `torch.compile`, or else `model` itself."""
    is_compiled = any(cls.__name__ == "OptimizedModule" for cls in type(model).__mro__)
    return model.get_submodule("_orig_mod") if is_compiled else model
