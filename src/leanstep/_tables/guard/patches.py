"""The changes to torch itself that the guard needs. The first guard installs them."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._torch import before_unannounced_reads

_MARK = "_leanstep_patched"
_DATA = inspect.getattr_static(Tensor, "data")


class _Data(property):
    """Stands in for `Tensor.data`, and equals it: Dynamo can't trace a subclass's own `data`."""

    __hash__ = property.__hash__

    def __eq__(self, other: object) -> bool:
        return other is self or other is _DATA


def tensor_classes(root: type = Tensor) -> Iterator[type]:
    yield root
    child: type
    for child in root.__subclasses__():
        yield from tensor_classes(child)


@functools.cache
def install(
    guarded: type, prepare: Callable[..., Any], release: Callable[[Sequence[Any], str], None]
) -> None:
    """Have `prepare` precede other classes' `__torch_function__`, and `release` what asks no class.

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
        attributes = (value for value in vars(module).values() if issubclass(type(value), guarded))
        release((*module.parameters(), *module.buffers(), *attributes), "torch.jit.script")
        return module

    def set_data(param: Tensor, source: Tensor) -> None:
        if source is not param:  # Torch asks only the class of `param`.
            release((source,), "param.data = table")
        _DATA.__set__(param, source)

    for cls in set(tensor_classes()):
        precede(cls)
    Tensor.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment, method-assign]
    torch.nn.Module.__prepare_scriptable__ = prepare_scriptable  # type: ignore[attr-defined]
    torch.nn.Parameter.data = _Data(_DATA.__get__, set_data)  # type: ignore[assignment]
    before_unannounced_reads(release)
