"""The tensor that torch sees in place of a table's weights, or of a piece of its state."""

import copy
import functools
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from leanstep._backends import memory
from leanstep._interrupts import Uninterrupted
from leanstep._registry import BY_COLUMNS
from leanstep._storage.budget import require_memory
from leanstep._tables import compiled, gradient, gradient_hooks, swap
from leanstep._tables.cached import CachedRows
from leanstep._tables.costs import Fallback
from leanstep._tables.gradient_shortcuts import on_named_rows
from leanstep._tables.index import Index
from leanstep._tables.lock import LOCK
from leanstep._tables.rows_named import rows_named
from leanstep._tables.storage import FIXED, Column, Storage
from leanstep._tables.table import State, Table
from leanstep._tables.wrapper import STORAGE, Geometry, Wrapper, call_with, memory_of
from leanstep._torch import (
    IS_PARAMETER,
    is_exporting,
    is_in_dynamo,
    is_ordinary,
    never_compiled,
    overrides_functions,
    storage_of,
    untraced,
    untraced_by_jit,
    written_arguments,
)

aten = torch.ops.aten

_OWN_ATTRIBUTES = ("_table", "_column", "_readable", "_exposed", "_plain_class", IS_PARAMETER)

_HELD = Fallback(
    "something in C++ holds the parameter itself, such as a TorchScript module, a view that has "
    "gradients on, or a wrapper for distributed training",
    "Call leanstep.sparsify(model) before that is made",
)
_OVERRIDDEN = Fallback("its class overrides torch's operators")

_MOST_PRINTED = 2**20  # elements

#: The operators that fill a new tensor as large as their first argument.
_LIKES = frozenset(
    {aten.full_like, aten.ones_like, aten.zeros_like, aten.rand_like, aten.randn_like}
)

_GRAD = vars(torch._C.TensorBase)["grad"]

#: The tables of parameters that were made plain again, by storage. Their aliases may live on.
_VACANT: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()


class _WhileCompiling:
    """The mark by which torch tells a class that Dynamo can trace, shown to Dynamo alone.

    `Module.to` would replace such a parameter, even with nothing to change. A strict export
    must not put our operators in its program, so it finds a plain parameter once it has asked.
    """

    def __get__(self, weight: "Weight | None", _: type) -> Any:
        if weight is None or compiled.symbol_of(weight) is not None:
            return compiled.unflatten
        if is_in_dynamo():
            if is_exporting():
                make_plain(weight)
            elif weight.requires_grad:  # A compiled graph gives torch's own sparse gradients.
                gradient_hooks.wrap_sparse_gradients(weight)
            return compiled.unflatten
        raise AttributeError("__tensor_unflatten__")


def _set_gradient(weight: Tensor, grad: Tensor | None) -> None:
    """Torch frees the old gradient before it forgets it. Another thread could take it meanwhile."""
    _kept = _GRAD.__get__(weight)
    _GRAD.__set__(weight, grad)


class Weight(Wrapper):
    """A view of one of a table's columns. The parameter is one, and so is each alias of it.

    An operator gets the real memory once the rows that it can reach have caught up.
    """

    _shortcuts: ClassVar = {}
    _table: Table
    _column: Column
    #: That table, if this is its weights row for row, and our kernels can look rows up in those.
    _readable: Table | None = None
    _plain_class: type[Tensor] = Parameter

    grad = property(_GRAD.__get__, _set_gradient, _GRAD.__delete__)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._plain_class(*args, **kwargs)  # `type(weight)(data)` makes an ordinary one.

    @classmethod
    def of(cls, table: Table, column: Column, geometry: Geometry) -> Self:
        self = cls._make(geometry, column.tensor.device)
        self._table, self._column = table, column
        self._note_whether_readable()
        return self

    def _note_whether_readable(self) -> None:
        self._readable = table_of(self) if self._table.has_rows else None

    def _alias(self, geometry: Geometry) -> "Weight":
        return weight_class(Parameter).of(self._table, self._column, geometry)

    def _capacity(self) -> int:
        return self._column.capacity

    def _real(self) -> Tensor:
        """Return the memory as it is, with whatever rows are behind."""
        if self._table.storage.on_disk:
            return self._lend(None)
        with untraced(), torch.inference_mode(self.is_inference()):
            return Geometry.of(self).over(self._column.tensor.untyped_storage())

    def _borrow(self, rows: Tensor | range | None, cause: str, *, is_written: bool) -> Any:
        """Return a copy of the `rows` of a table on disk, and the loan that it lies in."""
        loan = self._table.borrow(self._column, rows, cause)  # type: ignore[attr-defined]
        loan.may_change |= is_written
        with untraced(), torch.inference_mode(self.is_inference()):
            return loan.view(Geometry.of(self)), loan

    def _lend(self, cause: str | None) -> Tensor:
        with LOCK:
            if self._table.storage.on_disk:
                rows = None if cause == STORAGE else self._column.rows_reached(Geometry.of(self))
                real, loan = self._borrow(rows, cause or "a use of its memory", is_written=True)
                loan.is_addressed = True
                return real
            real = self._real()  # Now that it is held, no step can take the memory back.
            if self._table.moves(self._column):
                self._table.lend(cause)
            return real

    def _keeps_rows(self) -> bool:
        """Tell whether each of its rows lies within the same row of its column."""
        own, whole = Geometry.of(self), self._column.geometry
        if own == whole:
            return True
        if not own.shape or own.shape[:1] != whole.shape[:1] or own.dtype is not whole.dtype:
            return False
        first = own._replace(shape=torch.Size((1, *own.shape[1:])))
        in_step = own.strides[0] == whole.strides[0] and self._column.tensor.is_contiguous()
        return in_step and first.rows_in(whole) == range(1)

    def is_flattened(self) -> bool:
        """Tell whether this is a matrix whose column has a row for each of its elements."""
        return self.dim() == 2 and self._column.geometry.shape == (self.numel(),)

    def is_whole(self) -> bool:
        """Tell whether this is all of its column, row for row."""
        return (self.shape, self.stride(), self.storage_offset(), self.dtype) == (
            self._column.geometry
        )

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # A gradient, or jagged ids, may have a way that needs only some of our rows.
        if gradient.Gradient in types or (func is aten.embedding.default and args[1].is_nested):
            return NotImplemented
        if compiled.has_symbol(args, kwargs):
            return compiled.dispatch(func, args, kwargs or {})
        if func.overloadpacket in _LIKES and isinstance(args[0], Weight):
            _check_room(func, args[0], kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def _run(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (on_write := _hook_for(func, args)) is not None:
            with LOCK:
                if (result := on_write(func, args, kwargs)) is not NotImplemented:
                    return result
        if func is aten.copy_.default and _copies_on_disk(*args[:2]):
            return args[0]
        if func is aten._to_copy.default and _stays_on_host(args[0], kwargs):
            return args[0].detach()
        cause, used = str(func.overloadpacket), []
        hashed: list[tuple[Index, int]] = []
        indexed, ids = rows_named(func, args, kwargs) or (None, None)
        if ids is not None and indexed is args[0] and (rows := _rows_on_disk(indexed)):
            with Uninterrupted(LOCK):
                result = on_named_rows(func, [rows, *args[1:]], kwargs, ids)
            if result is not NotImplemented:
                return args[0] if result is rows else result

        def current(weight: Weight, is_written: bool) -> Tensor:
            table, column = weight._table, weight._column
            if table.index is not None:
                table.index.check_use(func, args)
                if column is table.weights and not is_written:
                    hashed.append((table.index, column.geometry.shape[0]))
            if table.moves(column) or table.storage.on_disk:
                used.append((table, column))
                is_indexed = weight is indexed and weight._keeps_rows()
                rows = ids if is_indexed else column.rows_reached(Geometry.of(weight))
                if table.storage.on_disk:
                    rows = None if "as_strided" in cause or cause == "aten.set_" else rows
                    return weight._borrow(rows, cause, is_written=is_written)[0]
                table.make_current(rows, cause)
                if table.costs is not None and weight.requires_grad and torch.is_grad_enabled():
                    table.costs.note_use(column, func, args, rows)
                if is_written:
                    table.note_edit(rows)
            return weight._real()

        with Uninterrupted(LOCK):
            try:
                result = call_with(Weight, current, func, args, kwargs)
                for index, length in hashed:
                    index.note_result(length, args, result)
                return result
            finally:
                for table, column in used:
                    table.lend_if_held(column, cause)

    def _assign(self, data: Tensor) -> None:
        same = isinstance(data, Weight) and data._column is self._column
        if same and Geometry.of(data) == Geometry.of(self):
            return
        if self._table.index is not None:
            self._table.index.check_use(aten.set_data.default, (self, data))
        with Uninterrupted(LOCK):
            if self._table.storage.on_disk and self.is_whole() and data.shape == self.shape:
                self._assign_on_disk(data)
                return
            old, real = self._table, memory_of(data, "Tensor.data = table")
            if old.moves(self._column):  # Its state may move on to the new table.
                old.flush("Tensor.data = ...")
                old.attach(State())
            old.version += 1
            is_parameter = self._column is old.weights and IS_PARAMETER in vars(self)
            storage = FIXED if old.storage.on_disk else old.storage
            table = Table(real, storage, old.index) if is_parameter else Table(real)
            table.on_write = old.on_write if is_parameter else None
            self._move_to(table, table.weights)

    def _assign_on_disk(self, data: Tensor) -> None:
        """Take other values, but stay on disk and on the host."""
        table: Any = self._table
        if self._column is not table.weights or IS_PARAMETER not in vars(self):
            self._move_to(table, table.column_for(data))
            table.version += 1
            return
        if data.dtype is not self.dtype:
            table.cast(data.dtype)
            self._move_to(table, table.weights)
        table.overwrite(table.weights, data)

    def _move_to(self, table: Table, column: Column) -> None:
        self._table, self._column = table, column
        self.follow_column()

    def follow_column(self) -> None:
        """Take the geometry that the column has now."""
        self._reshape(self._column.geometry, self._column.tensor.device)
        self._note_whether_readable()

    def _expose(self, cause: str | None, *, as_plain: bool = False) -> None:
        super()._expose(cause, as_plain=as_plain)
        if as_plain and self.requires_grad:
            gradient_hooks.wrap_sparse_gradients(self)  # Its lookups are now torch's own.

    def _copy(self) -> Tensor:
        return self.detach().clone() if self._table.storage.on_disk else super()._copy()

    def is_shared(self) -> bool:
        return self._column.tensor.is_shared()

    def _as_plain(self, cause: str) -> Tensor:
        plain = super()._as_plain(cause)
        if IS_PARAMETER in vars(self):
            plain.__class__ = self._plain_class
        vars(plain).update(_user_attributes(self))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        with LOCK:
            plain = self._as_plain("pickle or torch.save")
            if self._table.index is not None:  # `torch.save` writes later, when ids may have moved.
                plain.data = self._copy()
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with LOCK:
            if IS_PARAMETER not in vars(self):  # Aliases that are copied together stay aliases.
                return copy.deepcopy(self._as_plain("copy.deepcopy"), memo)
            copied = self._copy().requires_grad_(self.requires_grad)
        copied.__class__ = self._plain_class
        if gradient.is_sparsified(self):
            gradient.mark_as_sparsified(copied)
        own(copied)
        return copied

    def register_hook(self, hook: Any) -> Any:
        return super().register_hook(gradient_hooks.with_wrapped_gradient(self, hook))

    # For `torch.compile`

    __tensor_unflatten__ = _WhileCompiling()

    def __tensor_flatten__(self) -> tuple[list[str], compiled.Context]:
        if (symbol := compiled.symbol_of(self)) is not None:
            return ["_key"], symbol.context
        return ["_key"], compiled.context_of(self, self._capacity(), self.is_whole())

    @property
    def _key(self) -> Tensor:
        symbol = compiled.symbol_of(self)
        return compiled.key_of(self._table, self._column) if symbol is None else symbol.key

    def untyped_storage(self) -> Any:
        is_symbol = compiled.symbol_of(self) is not None
        return Tensor.untyped_storage(self) if is_symbol else super().untyped_storage()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        is_symbol = compiled.symbol_of(self) is not None
        if not is_symbol and self._table.storage.on_disk and self.numel() > _MOST_PRINTED:
            return f"an offloaded table of shape {tuple(self.shape)} and {self.dtype}"
        return f"a table of shape {tuple(self.shape)}" if is_symbol else super().__repr__()


class _RelatedToParameters(type(Parameter)):  # type: ignore[misc]
    """`torch.testing.assert_close` compares two tensors only if one is of the other's class."""

    def __instancecheck__(cls, value: object) -> bool:
        return type(value) is Parameter or super().__instancecheck__(value)


@functools.cache
def weight_class(plain: type[Tensor]) -> type[Weight]:
    """Return the class of the weights that stand for tensors of a `plain` class."""
    if plain is Tensor:
        return weight_class(Parameter)
    bases = (Weight,) if plain is Parameter else (Weight, plain)
    return _RelatedToParameters("Weight", bases, {"_plain_class": plain, "__module__": __name__})


def _hook_for(func: Any, args: Sequence[Any]) -> Any:
    """Return the `on_write` of a table whose weights an in-place operator is to write."""
    if not args or not written_arguments(func):
        return None
    for target in args[0] if isinstance(args[0], list) else args[:1]:
        is_weights = isinstance(target, Weight) and target._column is target._table.weights
        if is_weights and target._table.on_write is not None:
            return target._table.on_write
    return None


def _rows_on_disk(tensor: Any) -> CachedRows | None:
    """Return the rows of a tensor that is all of a column on disk, unless raw ids lead to them."""
    is_plain = storage_for(tensor).on_disk and index_of(tensor) is None and tensor.is_whole()
    return CachedRows(tensor._table, tensor._column) if is_plain else None


def _check_room(func: Any, like: Weight, options: dict[str, Any]) -> None:
    """Torch's optimizers make their state like this, and the system would kill for it."""
    if like._table.storage.on_disk and (options.get("device") or like.device).type == "cpu":
        repair = "Train it with one of leanstep's optimizers, whose state is offloaded too"
        require_memory(like.nbytes, f"`{func.overloadpacket}` on an offloaded table", repair)


def _stays_on_host(tensor: Weight, options: dict[str, Any]) -> bool:
    """Tell whether `to` would only move offloaded state to a device, as trainers ask."""
    table: Any = tensor._table
    is_state = table.storage.on_disk and (tensor._column is not table.weights or table.is_state)
    moves = (options.get("device") or tensor.device).type != "cpu"
    return is_state and moves and tensor.is_whole() and options.get("dtype") in (None, tensor.dtype)


def _copies_on_disk(target: Any, source: Any) -> bool:
    """Copy one whole column of a table on disk to another, if that is what these are."""
    if not all(isinstance(t, Weight) and t.is_whole() for t in (target, source)):
        return False
    table = target._table
    if not table.storage.on_disk or source._table is not table or source.shape != target.shape:
        return False
    if target._column is not source._column:
        table.copy_column(target._column, source._column)
        table.note_edit(None)
    return True


def _user_attributes(weight: Weight) -> dict[str, Any]:
    return {name: value for name, value in vars(weight).items() if name not in _OWN_ATTRIBUTES}


def table_of(tensor: Tensor) -> Table | None:
    """Return the table whose weights a tensor is, row for row, if it is any's."""
    if not isinstance(tensor, Weight) or tensor._column is not tensor._table.weights:
        return None
    return tensor._table if tensor.is_whole() else None


def current_memory(tensor: Tensor) -> Tensor:
    """Return a tensor's memory with every row current. Let go of it before the next step."""
    if not isinstance(tensor, Weight):
        return tensor.data
    tensor._table.make_current(None, None)
    tensor._table.keep(None)
    return tensor._real()


def copy_all(target: Tensor, source: Tensor) -> None:
    """Copy a parameter to its state, or back, unknown to autograd and to the table's `changes`."""
    if isinstance(target, Weight) and target._table.storage.on_disk:
        target._table.copy_column(target._column, source._column)  # type: ignore[attr-defined]
    else:
        current_memory(target).copy_(current_memory(source))


def storage_for(param: Tensor) -> Storage:
    return param._table.storage if isinstance(param, Weight) else FIXED


def index_of(param: Tensor) -> Index | None:
    return param._table.index if isinstance(param, Weight) else None


def why_not_a_weight(tensor: Tensor) -> Fallback | None:
    """Say why a tensor can't be made a `Weight` in place, if it isn't one and can't."""
    if isinstance(tensor, Weight):
        return None
    kind = type(tensor)
    is_plain = kind is Tensor or (issubclass(kind, Parameter) and not overrides_functions(kind))
    if not is_plain or not is_ordinary(tensor) or tensor.is_neg() or tensor.is_conj():
        return _OVERRIDDEN
    return _HELD if not tensor.is_leaf or swap.is_held(tensor) else None


def own(param: Tensor, storage: Storage = FIXED, index: Index | None = None) -> Table | None:
    """Return a parameter's table, which is made if need be, or None if it can't have one."""
    with Uninterrupted(LOCK), untraced():
        if (table := table_of(param)) is not None:
            if index is not None and not table.storage.on_disk:
                table.storage, table.index = storage, index
            return table
        if param.is_meta or param.layout is not torch.strided or why_not_a_weight(param):
            return None
        if isinstance(param, Weight) and BY_COLUMNS in vars(param) and param.is_flattened():
            return None
        real = memory_of(param, "a second parameter in the same memory")
        table = _VACANT.pop(storage_of(real), None)
        if table is None or table.weights.geometry != Geometry.of(real):
            table = Table(real, storage, index)
        del real
        become(param, table, table.weights)
        return table


def own_state(tensor: Tensor, table: Table) -> Column:
    """Return the column of a piece of state, and make the tensor a `Weight` of it if it can be."""
    if isinstance(tensor, Weight) and tensor._table is table and tensor.is_whole():
        return tensor._column
    if (fallback := why_not_a_weight(tensor)) is not None and table.storage.on_disk:
        raise RuntimeError(f"A tensor can't be an offloaded table's state: {fallback.cause}.")
    column = table.column_for(memory_of(tensor, "moving state to another parameter"))
    if fallback is None:  # If not, it holds the memory, and `reclaim` will notice.
        become(tensor, table, column)
    return column


def become(tensor: Tensor, table: Table, column: Column) -> None:
    """Make a tensor, in place, the `Weight` that is all of a column."""
    if isinstance(tensor, Weight):
        tensor._move_to(table, column)
        return
    with torch.inference_mode(tensor.is_inference()):
        weight = weight_class(type(tensor)).of(table, column, column.geometry)
        if isinstance(tensor, Parameter):
            setattr(weight, IS_PARAMETER, True)
        gradient_hooks.stop_wrapping_sparse_gradients(tensor)
        swap.swap(tensor, weight)


def make_plain(weight: Weight) -> None:
    """Undo `own`. Where that can't be done, the weight at least shows C++ its memory."""
    with Uninterrupted(LOCK), untraced():
        if weight._table.storage is not FIXED:  # Only a `Weight` can grow, or lie on disk.
            weight._table.flush()
        elif swap.is_held(weight) or not weight.is_leaf:
            weight._expose(None)
        else:
            with torch.inference_mode(weight.is_inference()):
                plain = weight._lend(None)
                plain.__class__ = weight._plain_class if IS_PARAMETER in vars(weight) else Tensor
                if table_of(weight) is not None:
                    _VACANT[storage_of(plain)] = weight._table
                swap.swap(weight, plain)
            for name in _OWN_ATTRIBUTES:
                vars(weight).pop(name, None)
            gradient_hooks.wrap_sparse_gradients(weight)


def expose(weight: Weight, cause: str) -> None:
    """Show C++ a weight's memory, for as long as it holds the weight."""
    with Uninterrupted(LOCK), untraced(), untraced_by_jit():
        weight._expose(cause)


def reclaim(table: Table, tensors: Sequence[Tensor]) -> Fallback | None:
    """Like `Table.reclaim`, after taking the memory out of any of its `tensors` that show it."""
    for tensor in tensors:
        if isinstance(tensor, Weight) and tensor._exposed and not swap.is_held(tensor):
            tensor._reshape(Geometry.of(tensor), tensor.device)
    return table.reclaim()


def separate(params: Sequence[Tensor]) -> bool:
    """Give each parameter a table of its own, for one step to update. Tell whether any had none."""
    owners: dict[Table | None, Tensor] = {}
    extra = [p for p in params if table_of(p) and owners.setdefault(table_of(p), p) is not p]
    for param in extra:
        param.data = memory_of(param, "a second parameter in the same memory")
    return bool(extra)


def overlapping(params: Sequence[Tensor]) -> set[int]:
    """Return the `id`s of the parameters that share an element with another of them."""
    in_memory = (p for p in params if not storage_for(p).on_disk)
    real = {id(p): p._real() if isinstance(p, Weight) else p for p in in_memory}
    found = memory.overlapping(real.values())
    return {key for key, tensor in real.items() if id(tensor) in found}
