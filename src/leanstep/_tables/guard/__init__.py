"""The guard on reads.

While a tensor has rows behind, its class is swapped for a subclass with `__torch_function__`.
It stays the same object. Metadata passes through, lookups get current rows, and anything else
first brings the whole table up to date and takes the guard off, until the next sparse step.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter

from leanstep._tables.guard import compiled, lookups, metadata, patches
from leanstep._torch import compiler_callback, eager, is_compiling, is_recording, unguarded

if TYPE_CHECKING:
    from leanstep._tables.table import Table

_CONTAINERS = (list, tuple, dict)
_NEVER_GUARDED = frozenset({Tensor, bool, int, float, str, type(None)})
_BACKWARD = (torch.autograd.backward, Tensor.backward, torch.autograd.grad)
_LOOKUPS = (F.embedding, F.embedding_bag)
_DEFAULT_HOOK = vars(Tensor)["__torch_function__"].__func__
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


@dataclass
class _Mark:
    """What a guarded tensor keeps in its `__dict__`.

    Attributes:
        rows: For each table in its memory, the rows that it covers, or None for all of them.
        table: The table whose rows are its own rows, if it is no part of a table and holds no more.
        key: That table's.
    """

    rows: dict[Table, range | None]
    table: Table | None = None
    key: Tensor | None = None


class _Guarded:
    """Mixed into a tensor's own class."""

    __slots__ = ()
    _plain_class: type[Tensor]
    _leanstep_mark: _Mark

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._plain_class(*args, **kwargs)  # `type(weight)(data)` makes an ordinary one.

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in metadata.FREE:
            with unguarded():
                result = func(*args, **kwargs)
            if type(result) is Tensor and not torch.compiler.is_dynamo_compiling():
                _warn_of_lost_edit(result)
            return result
        if torch.compiler.is_dynamo_compiling():
            if _is_simple_lookup(func, args, kwargs):
                ids = compiled.settled(args[1]._leanstep_mark.key, args[0])
                with unguarded():
                    return func(ids, *args[1:], **kwargs)
        elif func == _GET_DATA and (alias := _cheap_alias(func, args[0])) is not None:
            return alias
        elif compiler_callback() is None:  # There is no compiler to hide from.
            return _intercept(func, args, kwargs)
        return _intercept_eagerly(func, args, kwargs)

    def detach(self: Any) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return Tensor.detach(self)
        if sys._getframe(1).f_code is Parameter.__new__.__code__ and self._plain_class is Parameter:
            # `Parameter(weight)` has seen a subclass, and insists that detaching keeps the type.
            return Parameter(Tensor.detach(self), requires_grad=False)
        alias = _cheap_alias(Tensor.detach, self)
        return Tensor.detach(self) if alias is None else alias

    def as_subclass(self: Any, cls: type[Tensor]) -> Tensor:
        release(self, "Tensor.as_subclass")  # Torch doesn't send this one to the guard.
        return self.as_subclass(cls)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        release(self, "pickle or torch.save")
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        release(self, "copy.deepcopy")
        copied = self.__deepcopy__(memo)
        if not isinstance(self, Parameter) and all(self.stride()):
            # A neighbour in the same storage may have had it copied while these rows were behind.
            copied.data.copy_(self.data)
        return copied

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


def _mark_of(tensor: Tensor) -> _Mark | None:
    # Class and attribute can each be copied to another tensor, and mean nothing alone.
    return tensor.__dict__.get("_leanstep_mark") if isinstance(tensor, _Guarded) else None


def table_of(tensor: Tensor) -> Table | None:
    """Return the table that guards a tensor row for row, if one does."""
    mark = _mark_of(tensor)
    return None if mark is None else mark.table


def protect(tensor: Any, table: Table, rows: range | None = None, *, exact: bool = True) -> None:
    """Guard a tensor that lies in some `rows` of a table, or all. `exact` is as for an alias."""
    mark = _mark_of(tensor)
    if mark is None:
        patches.install(_Guarded, _before_another_class, _release_among)
        tensor._leanstep_mark = mark = _Mark({})
        tensor.__class__ = _guarded_class(plain_class(tensor))
    mark.rows[table] = rows
    mark.table, mark.key = (table, table.key) if exact and len(mark.rows) == 1 else (None, None)


def unprotect(tensor: Any, table: Table | None) -> None:
    """Take one table's guard off a tensor."""
    mark = _mark_of(tensor)
    if mark is not None and table is not None:
        mark.rows.pop(table, None)
    if isinstance(tensor, _Guarded) and (mark is None or not mark.rows):
        tensor.__class__ = tensor._plain_class  # type: ignore[assignment]
        tensor.__dict__.pop("_leanstep_mark", None)


def release(tensor: Any, cause: str | None = None) -> None:
    """Bring a tensor up to date and take its guard off. `cause` is as in `Table.release`."""
    release_others(tensor, None, cause)


def release_others(tensor: Any, own: Table | None, cause: str | None) -> None:
    """Like `release`, but for the guard of one table."""
    if not isinstance(tensor, _Guarded):
        return
    mark = _mark_of(tensor)  # type: ignore[arg-type]
    for table, rows in list(mark.rows.items()) if mark else ():
        if table is not own:
            with table.lock:  # No step may come before the guard is off, to put it on again.
                if table.keeps_guard:
                    return
                if rows is None:
                    table.release(cause)
                else:
                    table.expose(rows)
                unprotect(tensor, table)
    unprotect(tensor, None)


def _release_among(values: Sequence[Any], cause: str) -> None:
    for tensor in _guarded_in(values):
        _release_eagerly(tensor, cause)


_release_eagerly = eager(release)


def _cheap_alias(take: Any, tensor: Tensor) -> Tensor | None:
    """Take an alias with no sweep, if our caller's caller will only index it or ask its shape."""
    frame = sys._getframe(2)
    if metadata.only_metadata_is_read(frame.f_code, frame.f_lasti):
        return _pass_through(take, [tensor], {})
    table = table_of(tensor)
    if table is None or is_recording() or not metadata.is_only_indexed(frame.f_code, frame.f_lasti):
        return None
    with table.lock:
        alias = _noting_alias([table], _pass_through(take, [tensor], {}))
        if table.guarding:
            protect(alias, table)
    return alias


def _warn_of_lost_edit(grad: Tensor) -> None:
    """Warn if our caller's caller is about to edit a sparse gradient in a way that does nothing."""
    frame = sys._getframe(2)
    if grad.is_sparse and (method := metadata.lost_edit(frame.f_code, frame.f_lasti)):
        warnings.warn(
            f"This {method} leaves a table's gradient as it was, because torch doesn't pass it on "
            f"from the .data or .detach() of a sparse tensor. Write param.grad.{method}(...), or "
            "keep the table dense.",
            RuntimeWarning,
            stacklevel=3,
        )


def _is_simple_lookup(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tell whether a call does nothing to a guarded tensor but read the rows that it lists."""
    if func not in _LOOKUPS or len(args) < 2:
        return False
    max_norm = args[3] if len(args) > 3 else kwargs.get("max_norm")
    others = (args[0], *args[2:], *kwargs.values())
    simple = max_norm is None and not any(isinstance(other, _Guarded) for other in others)
    return simple and args[1]._leanstep_mark.key is not None


def _is_bare_subclass(kind: Any) -> bool:
    """Tell whether a tensor class changes nothing but the class of results."""
    hook = getattr(getattr(kind, "__torch_function__", None), "__func__", None)
    return hook is _DEFAULT_HOOK and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _guarded_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if type(value) in _NEVER_GUARDED:
            continue
        if isinstance(value, _Guarded):
            found.append(value)
        elif isinstance(value, _CONTAINERS):
            found += _guarded_in(value.values() if isinstance(value, dict) else value)
    return found


def _intercept(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = _guarded_in((*args, *kwargs.values()))
    handler = lookups.HANDLERS.get(func)
    is_template = func in metadata.TEMPLATES and not isinstance(args[0], _Guarded)
    if is_template or func in metadata.ALSO_FREE:
        return _pass_through(func, args, kwargs)
    if func == _SET_DATA and args[0] is args[1]:  # `Module.to` has found nothing to change.
        return None
    if func in _LOOKUPS and (kind := type(args[0])) is not Tensor and _is_bare_subclass(kind):
        with unguarded():
            ids = args[0].as_subclass(Tensor)
        return func(ids, *args[1:], **kwargs).as_subclass(kind)
    if handler is not None and len(tensors) == 1 and not is_recording():
        table = table_of(tensors[0])
        if table and len(args) > handler.tensor_at and args[handler.tensor_at] is tensors[0]:
            with unguarded():
                result = handler.handle(table, *args, **kwargs)
            if result is lookups.PROCEED:
                return _noting_alias([table], _pass_through(func, args, kwargs))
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
    return _sweep_and_call(tensors, func, args, kwargs)


_intercept_eagerly = eager(_intercept)


def _sweep_and_call(
    tensors: list[Any], func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    tables = [table for tensor in tensors if (mark := _mark_of(tensor)) for table in mark.rows]
    for tensor in tensors:
        release(tensor, metadata.name_of(func))
    return _noting_alias(tables, func(*args, **kwargs))


def _noting_alias(tables: list[Table], result: Any) -> Any:
    """Show tables a result that may be a view of them, so that no step has to search for it."""
    if type(result) is Tensor:
        for table in tables:
            table.aliases.note(table, result)
    return result


@eager
def _before_another_class(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make ready for another tensor class's `__torch_function__`, which may switch ours off.

    Return the call's result, or `NotImplemented` for that class to go ahead.
    """
    tensors = _guarded_in((*args, *kwargs.values()))
    if (
        not tensors
        or func in metadata.FREE
        or (func in metadata.TEMPLATES and not isinstance(args[0], _Guarded))
    ):
        return NotImplemented
    if _is_simple_lookup(func, args, kwargs) and args[0].is_nested and (table := table_of(args[1])):
        with torch.no_grad():
            ids = args[0].values()
        table.settle(ids)
        table.audit.expect(ids.numel())
        return NotImplemented
    return _sweep_and_call(tensors, func, args, kwargs)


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
