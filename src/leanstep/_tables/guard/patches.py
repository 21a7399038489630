"""The changes to torch itself that the guard needs. The first guard installs them."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from leanstep._torch import before_control_flow

_MARK = "_leanstep_patched"


def tensor_classes(root: type = Tensor) -> Iterator[type]:
    yield root
    child: type
    for child in root.__subclasses__():
        yield from tensor_classes(child)


@functools.cache
def install(
    guarded: type, prepare: Callable[..., Any], release: Callable[[Tensor, str], None]
) -> None:
    """Have `prepare` precede other classes' `__torch_function__`, and `release` precede scripting.

    `release` also precedes `torch.cond` and its kind, whose bodies can't stop for a sweep.

    Torch asks the class of the leftmost argument first. If that is a jagged tensor's, say, it runs
    the function with every other class switched off, and the guard would never hear of it.
    """

    def precede(cls: type) -> None:
        hook = inspect.getattr_static(cls, "__torch_function__")
        original: Any = hook.__func__ if isinstance(hook, classmethod) else hook
        foreign = hook is not vars(Tensor)["__torch_function__"] and not issubclass(cls, guarded)
        if not foreign or not inspect.isfunction(original) or hasattr(original, _MARK):
            return

        @functools.wraps(original)
        def preceded(owner: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            for kind in types:
                if issubclass(kind, guarded):
                    if (result := prepare(func, args, kwargs or {})) is not NotImplemented:
                        return result
                    break
            if kwargs is None:
                return original(owner, func, types, args)
            return original(owner, func, types, args, kwargs)

        setattr(preceded, _MARK, True)
        cls.__torch_function__ = classmethod(preceded) if original is not hook else preceded  # type: ignore[attr-defined]

    def init_subclass(cls: Any, /, **options: Any) -> None:
        super(Tensor, cls).__init_subclass__(**options)
        precede(cls)

    def prepare_scriptable(module: torch.nn.Module) -> torch.nn.Module:
        for tensor in (*module.parameters(), *module.buffers()):
            release(tensor, "torch.jit.script")
        return module

    for cls in set(tensor_classes()):
        precede(cls)
    Tensor.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment, method-assign]
    torch.nn.Module.__prepare_scriptable__ = prepare_scriptable  # type: ignore[attr-defined]
    before_control_flow(lambda tensor: release(tensor, "torch.cond or the like"))
