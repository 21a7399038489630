"""The guard on reads.

While a tensor has rows behind, its class is swapped for a subclass with `__torch_function__`.
It stays the same object. Metadata passes through, lookups get current rows, and anything else
first brings the whole table up to date and takes the guard off, until the next sparse step.
"""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from leanstep._deferred import compiled, lookups, metadata
from leanstep._deferred.ledger import Ledger
from leanstep._torch import eager, is_recording, unguarded

_BACKWARD = (torch.autograd.backward, Tensor.backward, torch.autograd.grad)


class _Watch(NamedTuple):
    """What a guarded tensor keeps in its `__dict__`."""

    ledger: Ledger
    key: Tensor
    hook: RemovableHandle | None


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
        if (
            torch.compiler.is_dynamo_compiling()
            and func in (F.embedding, F.embedding_bag)
            and len(types) == 1
            and kwargs.get("per_sample_weights") is not args[1]
            and isinstance(args[1], _Guarded)
        ):
            ids = compiled.settled(args[1]._leanstep_watch.key, args[0])
            with unguarded():
                return func(ids, *args[1:], **kwargs)
        return _intercept(func, args, kwargs)

    def detach(self: Any) -> Tensor:
        caller = sys._getframe(1).f_code
        release(self, metadata.name_of(Tensor.detach))
        if caller is Parameter.__new__.__code__ and type(self) is Parameter:
            # `Parameter(weight)` has seen a subclass, and insists that detaching keeps the type.
            return Parameter(self.data, requires_grad=False)
        return self.detach()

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
def _guarded_class(plain: type[Tensor]) -> type[Tensor]:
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


def protect(tensor: Any, ledger: Ledger) -> None:
    """Put the guard on a tensor, unless it is on already."""
    if ledger_of(tensor) is not ledger:
        release(tensor)
        hook = tensor.register_hook(ledger.audit) if tensor.requires_grad else None
        tensor._leanstep_watch = _Watch(ledger, ledger.key, hook)
        tensor.__class__ = _guarded_class(type(tensor))


def release(tensor: Any, cause: str | None = None) -> None:
    """Bring a tensor up to date and take its guard off. `cause` is as in `Ledger.flush`."""
    watch = _watch_of(tensor)
    if watch is None:
        if isinstance(tensor, _Guarded):
            tensor.__class__ = tensor._plain_class
        return
    with watch.ledger.lock:
        try:
            watch.ledger.flush(cause)
        finally:  # A warning may have been raised as an error, after the work was done.
            if not watch.ledger.behind:
                tensor.__class__ = plain_class(tensor)
                tensor.__dict__.pop("_leanstep_watch", None)
                if watch.hook is not None:
                    watch.hook.remove()


def _guarded_in(value: Any) -> Iterator[Any]:
    if isinstance(value, _Guarded):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _guarded_in(item)


@eager
def _intercept(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = list(_guarded_in((args, kwargs)))
    handler = lookups.HANDLERS.get(func)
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
    elif func in metadata.TEMPLATES and not isinstance(args[0], _Guarded):
        return _pass_through(func, args, kwargs)
    elif func in _BACKWARD and not kwargs.get("materialize_grads"):
        # Backward can run the user's code, which must still meet the guard. So it stays on, and
        # tables are named by their place in the graph instead.
        if "inputs" in kwargs:
            kwargs = {**kwargs, "inputs": _edges(kwargs["inputs"])}
        else:
            args = (args[0], _edges(args[1]), *args[2:])
        tensors = list(_guarded_in((args, kwargs)))
        if not tensors:
            return func(*args, **kwargs)

    if not tensors or (func is Tensor.untyped_storage and torch.compiler.is_compiling()):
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
