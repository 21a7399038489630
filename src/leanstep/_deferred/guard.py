"""The guard on reads.

While a tensor has rows behind, its class is swapped for a subclass with `__torch_function__`.
It stays the same object. Metadata passes through, lookups get current rows, and anything else
first brings the whole table up to date and takes the guard off, until the next sparse step.
"""

import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from leanstep._deferred import compiled, lookups, metadata
from leanstep._deferred.ledger import Ledger
from leanstep._torch import eager, is_compiling, is_recording, unguarded

_CONTAINERS = (list, tuple, dict)
_BACKWARD = (torch.autograd.backward, Tensor.backward, torch.autograd.grad)


@dataclass
class _Watch:
    """What a guarded tensor keeps in its `__dict__`."""

    ledger: Ledger
    key: Tensor
    hook: RemovableHandle | None = None


class _Guarded:
    """Mixed into a tensor's own class."""

    __slots__ = ()
    _plain_class: type[Tensor]
    _leanstep_watch: _Watch

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._plain_class(*args, **kwargs)  # `type(weight)(data)` makes an ordinary one.

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in metadata.FREE:
            with unguarded():
                return func(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and _is_simple_lookup(func, args, kwargs):
            ids = compiled.settled(args[1]._leanstep_watch.key, args[0])
            with unguarded():
                return func(ids, *args[1:], **kwargs)
        return _intercept(func, args, kwargs)

    def detach(self: Any) -> Tensor:
        if (
            not torch.compiler.is_dynamo_compiling()
            and sys._getframe(1).f_code is Parameter.__new__.__code__
            and self._plain_class is Parameter
        ):
            # `Parameter(weight)` has seen a subclass, and insists that detaching keeps the type.
            return Parameter(Tensor.detach(self), requires_grad=False)
        return Tensor.detach(self)

    def as_subclass(self: Any, cls: type[Tensor]) -> Tensor:
        release(self, "Tensor.as_subclass")  # Torch doesn't send this one to the guard.
        return self.as_subclass(cls)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        release(self, "pickle or torch.save")
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        release(self, "copy.deepcopy")
        return self.__deepcopy__(memo)

    def __repr__(self: Any) -> str:
        release(self, "repr")
        return repr(self)


@functools.cache
def _guarded_class(plain: Any) -> type[Tensor]:
    members = {"_plain_class": plain, "__slots__": (), "__module__": __name__}
    return type(f"Guarded{plain.__name__}", (_Guarded, plain), members)


def plain_class(tensor: Tensor) -> type[Tensor]:
    """Return the class that a tensor has when it isn't guarded."""
    return tensor._plain_class if isinstance(tensor, _Guarded) else type(tensor)


def _watch_of(tensor: Tensor) -> _Watch | None:
    # Class and attribute can each be copied to another tensor, and mean nothing alone.
    return tensor.__dict__.get("_leanstep_watch") if isinstance(tensor, _Guarded) else None


def ledger_of(tensor: Tensor) -> Ledger | None:
    """Return the ledger that guards a tensor, if one does."""
    watch = _watch_of(tensor)
    return None if watch is None else watch.ledger


def protect(tensors: Iterable[Any], ledger: Ledger) -> None:
    """Put the guard on each tensor that doesn't have it already."""
    for tensor in tensors:
        watch = _watch_of(tensor)
        if watch is not None and watch.ledger is ledger:
            continue
        release(tensor)
        tensor._leanstep_watch = watch = _Watch(ledger, ledger.key)
        tensor.__class__ = _guarded_class(tensor.__class__)
        if tensor.requires_grad:  # The hook must never be on without the guard.
            ledger.audit.guard_went_on()
            watch.hook = tensor.register_hook(ledger.audit.check)


def release(tensor: Any, cause: str | None = None) -> None:
    """Bring a tensor up to date and take its guard off. `cause` is as in `Ledger.flush`."""
    watch = _watch_of(tensor)
    if watch is None:
        if plain_class(tensor) is not type(tensor):
            tensor.__class__ = plain_class(tensor)
        return
    with watch.ledger.lock:
        try:
            watch.ledger.flush(cause)
        finally:  # A warning may have been raised as an error, after the work was done.
            if not watch.ledger.behind:
                if watch.hook is not None:
                    watch.hook.remove()
                tensor.__class__ = plain_class(tensor)
                tensor.__dict__.pop("_leanstep_watch", None)


def _is_simple_lookup(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tell whether a call does nothing to a guarded tensor but read the rows that it lists."""
    if func not in (F.embedding, F.embedding_bag) or len(args) < 2:
        return False
    max_norm = args[3] if len(args) > 3 else kwargs.get("max_norm")
    others = (args[0], *args[2:], *kwargs.values())
    return max_norm is None and not any(isinstance(other, _Guarded) for other in others)


def _guarded_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, _Guarded):
            found.append(value)
        elif isinstance(value, _CONTAINERS):
            found += _guarded_in(value.values() if isinstance(value, dict) else value)
    return found


@eager
def _intercept(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = _guarded_in((*args, *kwargs.values()))
    handler = lookups.HANDLERS.get(func)
    if func in metadata.TEMPLATES and not isinstance(args[0], _Guarded):
        return _pass_through(func, args, kwargs)
    if handler is not None and len(tensors) == 1 and not is_recording():
        table = tensors[0]
        watch = _watch_of(table)
        if watch and len(args) > handler.table_at and args[handler.table_at] is table:
            with unguarded():
                result = handler.handle(watch.ledger, *args, **kwargs)
            if result is lookups.PROCEED:
                return _pass_through(func, args, kwargs)
            if result is not lookups.SWEEP:
                return result
    elif func in _BACKWARD and not kwargs.get("materialize_grads"):
        # Backward can run the user's code, which must still meet the guard. So it stays on, and
        # tables are named by their place in the graph instead.
        if "inputs" in kwargs:
            kwargs = {**kwargs, "inputs": _edges(kwargs["inputs"])}
        else:
            args = (args[0], _edges(args[1]), *args[2:])
        tensors = _guarded_in((*args, *kwargs.values()))
        if not tensors:
            return func(*args, **kwargs)

    if not tensors or (func is Tensor.untyped_storage and is_compiling()):
        # The compiler is inspecting its inputs, whose classes must hold still meanwhile.
        return _pass_through(func, args, kwargs)
    for tensor in tensors:
        release(tensor, metadata.name_of(func))
    return func(*args, **kwargs)


def _pass_through(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with unguarded():
        return func(*args, **kwargs)


def _edges(inputs: Any) -> Any:
    if isinstance(inputs, list | tuple):
        return tuple(map(_edges, inputs))
    if isinstance(inputs, _Guarded):
        with unguarded():
            return get_gradient_edge(inputs)  # type: ignore[arg-type]
    return inputs
