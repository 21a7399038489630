"""A table's gradient: a list of rows that is a dense tensor to whoever asks."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from leanstep import _backends, _shards, _torch
from leanstep._nest import map_tensors
from leanstep._registry import SPARSIFIED
from leanstep._rows import RowGradient
from leanstep._tables import gradient_shortcuts
from leanstep._tables.gradient_rows import GradientRows
from leanstep._tables.rows_named import rows_named
from leanstep._tables.wrapper import EARLY_KERNELS, Geometry, Wrapper, call_with, memory_of

aten = torch.ops.aten


def _sparse_only(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method of sparse tensors. A gradient that the user takes for dense fails as one."""

    @functools.wraps(method)
    def checked(self: "Gradient") -> Any:
        return method(self) if self.is_sparse else getattr(self._copy(), method.__name__)()

    return checked


class Gradient(Wrapper):
    """A view of some `GradientRows`, as if they lay in a contiguous tensor of the table's shape.

    Attributes:
        _is_whole: Whether it is all of them, row for row.
    """

    _shortcuts: ClassVar[dict[Any, Callable[..., Any]]] = {}
    _rows: GradientRows
    _is_whole = True

    @staticmethod
    def of(rows: GradientRows) -> "Gradient":
        self = _torch.make_wrapper(
            Gradient,
            rows.shape,
            dtype=rows.dtype,
            device=rows.device,
            storage_size=_torch.NO_SIZE,
            _extra_dispatch_keys=_torch.WRAPPER_KEYS,
        )
        _torch.forbid_address(self)
        self._rows = rows
        return self

    def _whole(self) -> Geometry:
        shape, dtype = self._rows.shape, self._rows.dtype
        return Geometry.of(torch.empty(shape, dtype=dtype, device="meta"))

    def _alias(self, geometry: Geometry) -> "Gradient":
        alias = Gradient._make(geometry, self.device)
        alias._rows, alias._is_whole = self._rows, geometry == self._whole()
        return alias

    def _capacity(self) -> int:
        return self._rows.shape.numel() * self._rows.dtype.itemsize

    def _lend(self, cause: str | None) -> Tensor:
        rows = self._rows
        if rows.dense is None:
            with _torch.untraced(), torch.inference_mode(False), torch.no_grad():
                rows.make_dense(cause)
        assert rows.dense is not None
        with torch.inference_mode(self.is_inference()):
            return Geometry.of(self).over(rows.dense.untyped_storage())

    def _assign(self, data: Tensor) -> None:
        if isinstance(data, Gradient):
            self._rows, self._is_whole, geometry = data._rows, data._is_whole, Geometry.of(data)
            self._reshape(geometry, data.device)
            return
        real = memory_of(data, "grad.data = table").data
        flat = real.new_empty(0).set_(real.untyped_storage())
        is_like = real.shape == self._rows.shape and flat.numel() == real.numel()
        is_like = is_like and real.is_contiguous()
        ids = self._rows.joined().ids.to(real.device)[: None if is_like else 0]
        dense = real if is_like else flat
        self._rows = self._rows.like(
            RowGradient(ids, dense.new_empty(()).expand(len(ids), *dense.shape[1:]))
        )
        self._rows.shape, self._rows.dense, self._is_whole = dense.shape, dense, is_like
        self._reshape(Geometry.of(real), real.device)

    def _has_every_element(self) -> bool:
        """Tell whether this is the whole gradient in another shape, as `view(-1)` or `t()` is."""
        is_gapless = self.is_contiguous() or self.stride() == (1, *self.shape[:1])
        alike = self.numel() == self._rows.shape.numel() and is_gapless
        return alike and self.dtype is self._rows.dtype

    @classmethod
    def _run(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func.name().startswith("aten::_foreach_") and func in _ONE_BY_ONE:
            return _one_by_one(func, args, kwargs)
        if func is aten.sparse_mask.default and isinstance(args[1], cls) and args[1].is_sparse:
            return func(args[0], args[1].coalesce())
        result = _on_listed_rows(func, args, kwargs)
        return _on_dense(func, args, kwargs) if result is NotImplemented else result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def _as_plain(self, cause: str) -> Tensor:
        return self._copy().requires_grad_(self.requires_grad)

    # What a program may ask of the gradient of a table that it made with `sparse=True`.

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self._rows.answers_sparse and self._is_whole and self._rows.is_list

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.sparse_coo if self.is_sparse else torch.strided

    @_sparse_only
    def coalesce(self) -> Tensor:
        ids, values = self._rows.in_order()
        return _torch.unchecked_sparse(ids[None].clone(), values.clone(), self.shape, True)

    @_sparse_only
    def indices(self) -> Tensor:
        return self._rows.in_order().ids[None].clone()

    @_sparse_only
    def values(self) -> Tensor:
        return self._rows.in_order().values.detach()

    @_sparse_only
    def is_coalesced(self) -> bool:
        return False

    @_sparse_only
    def _nnz(self) -> int:
        return len(self._rows.distinct().ids)

    _indices = indices

    @_sparse_only
    def _values(self) -> Tensor:
        """`GradScaler` looks for infinities in these, and a shard's must speak for all shards."""
        gather = self._rows.over_shards
        return self.values() if gather is None else of_dense(self.values(), gather)

    def sparse_dim(self) -> int:
        return int(self.is_sparse)

    def dense_dim(self) -> int:
        return self.dim() - self.sparse_dim()

    def to_dense(self, dtype: torch.dtype | None = None, *, masked_grad: Any = None) -> Tensor:
        return (self._copy() if self.is_sparse else self).to(dtype or self.dtype)


def _detach(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Autograd detaches every gradient that it stores, so this view has a way of its own."""
    (grad,) = args
    usual = grad._is_whole and not torch.is_inference_mode_enabled() and not grad.is_inference()
    return Gradient.of(grad._rows) if usual else NotImplemented


def _on_a_copy(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Serve an operator that changes some rows by its in-place form, which costs only those."""
    first, *rest = args
    if type(first) is not Gradient or not first._is_whole:
        return NotImplemented
    in_place = getattr(aten, f"{func.overloadpacket.__name__}_")
    return getattr(in_place, func.__name__.partition(".")[2])(first.clone(), *rest, **kwargs)


def _new_empty_strided(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """With `copy_`, this is how autograd stores a gradient that a hook, say, still holds."""
    grad, *geometry = args
    given = (*map(tuple, geometry), kwargs.get("dtype"), kwargs.get("device"))
    if not grad._is_whole or given != (grad.shape, grad.stride(), grad.dtype, grad.device):
        return NotImplemented
    ids = torch.empty(0, dtype=torch.int64, device=grad.device)
    return Gradient.of(grad._rows.like(RowGradient(ids, grad._rows.blank(0))))


def _copy_(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target, source = (rows_of(grad) if type(grad) is Gradient else None for grad in args[:2])
    if target is None or source is None or target is source:
        return NotImplemented
    if (target.shape, target.dtype, target.device) != (source.shape, source.dtype, source.device):
        return NotImplemented
    target.take(source.shared_parts())
    return args[0]


def _scale_rows(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Clear or scale a slice of the rows, as `grad[:-10].zero_()` does to freeze them."""
    grad, *rest = args
    if type(grad) is not Gradient or not grad.numel():
        return NotImplemented
    rows = grad._rows
    if grad._is_whole:
        if func is aten.zero_.default and rows.dense is not None and not rows.is_dense_held():
            rows.dense = None
        return NotImplemented
    whole, own = grad._whole(), Geometry.of(grad)
    covered = own.rows_in(whole)
    shape = torch.Size((len(covered), *rows.shape[1:]))
    if own != whole._replace(shape=shape, offset=covered.start * rows.width) or not rows.is_list:
        return NotImplemented
    if not all(type(x) is not Gradient and _suits_any_shape(x, grad) for x in rest):
        return NotImplemented
    if func(rows.blank(1), *rest).any():
        return NotImplemented
    ids, values = rows.distinct()
    inside = (ids >= covered.start) & (ids < covered.stop)
    values[inside] = func(values[inside], *rest)
    return grad


Gradient._shortcuts |= {
    aten.detach.default: _detach,
    aten.new_empty_strided.default: _new_empty_strided,
    aten.copy_.default: _copy_,
    **dict.fromkeys((aten.index_fill.int_Scalar, aten.index_fill.int_Tensor), _on_a_copy),
    **dict.fromkeys(
        (aten.index_put.default, aten.index_add.default, aten.index_copy.default), _on_a_copy
    ),
    **dict.fromkeys(
        (aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor, aten.mul_.Tensor), _scale_rows
    ),
}


def _euclidean_norm(tensor: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    """`torch.norm` sends a sparse tensor to a deprecated operator, which would warn."""
    return torch.linalg.vector_norm(tensor, 2, dim or None, keepdim)


EARLY_KERNELS.impl("frobenius_norm.dim", _euclidean_norm, _torch.WRAPPER_KEY)


def _on_listed_rows(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    shortcut = gradient_shortcuts.shortcut_for(func)
    if (named := rows_named(func, args, kwargs)) is not None and named[0] is args[0]:
        shortcut = functools.partial(gradient_shortcuts.on_named_rows, ids=named[1])
    if shortcut is None:
        return NotImplemented
    flat = [*args, *kwargs.values()]
    flat += [item for value in flat if type(value) is list for item in value]
    grads = [value for value in flat if type(value) is Gradient]
    first = grads[0]
    if any(grad._rows.dense is not None for grad in grads) or not first.numel():
        return NotImplemented
    if named is not None and (len(grads) > 1 or first is not args[0]):
        return NotImplemented
    if not all(grad._is_whole for grad in grads):
        # Another shape changes nothing for an operator that takes numbers and no dimensions.
        simple = all(_suits_any_shape(x, first) for x in flat)
        given = _torch.named_arguments(func, args, kwargs)
        if not (simple and first._has_every_element() and given.get("dim") is None and not named):
            return NotImplemented

    def unwrap(value: Any) -> Any:
        if type(value) is list:
            return list(map(unwrap, value))
        if type(value) is Gradient:
            return value._rows
        is_rows = type(value) is Tensor and value.is_sparse and value.sparse_dim() == 1
        return rows_of_sparse(value) if is_rows and value is not args[0] else value

    result = shortcut(func, unwrap(list(args)), {k: unwrap(v) for k, v in kwargs.items()})
    if type(result) is not GradientRows:
        return result
    if _torch.written_arguments(func):
        return args[0]
    whole = Gradient.of(result)
    return (
        whole if first._is_whole else whole._alias(Geometry.of(first)._replace(dtype=whole.dtype))
    )


def _suits_any_shape(value: Any, grad: Gradient) -> bool:
    """Tell whether an operand is a single number, or a gradient that lies just as `grad` does."""
    if type(value) is Gradient:
        return value._rows.shape == grad._rows.shape and Geometry.of(value) == Geometry.of(grad)
    is_number = type(value) is Tensor and value.dim() == 0
    return is_number or value is None or isinstance(value, int | float | torch.dtype)


def _on_dense(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator on dense values: those of the rows that a view covers, or else of all."""
    may_keep = func.is_view or torch.Tag.inplace_view in func.tags or func.namespace != "aten"
    views: list[Gradient] = []
    map_tensors(Gradient, views.append, (args, kwargs))
    borrowed: list[GradientRows] = []
    blocks: list[tuple[GradientRows, Tensor, Tensor]] = []

    def memory(grad: Gradient, is_written: bool) -> Tensor:
        rows, geometry, whole = grad._rows, Geometry.of(grad), grad._whole()
        covered = geometry.rows_in(whole)
        is_alone = sum(view._rows is rows for view in views) == 1
        if rows.dense is None and not may_keep and is_alone and 0 < len(covered) < rows.shape[0]:
            start, ids = time.perf_counter(), torch.arange(covered.start, covered.stop)
            block = rows.read(ids := ids.to(grad.device))
            if 2 * len(covered) > rows.shape[0]:
                rows.dense_uses[str(func)] = time.perf_counter() - start
            if is_written:
                blocks.append((rows, ids, block))
            skipped = covered.start * rows.width * whole.dtype.itemsize // grad.itemsize
            return geometry._replace(offset=geometry.offset - skipped).over(block.untyped_storage())
        if rows.dense is None:
            borrowed.append(rows)
        if is_written and rows in borrowed:
            borrowed.remove(rows)
        return grad._lend(str(func))

    result = call_with(Gradient, memory, func, args, kwargs)
    for rows, ids, block in blocks:
        rows.write(ids, block)
    for rows in borrowed:
        if not rows.is_dense_held():
            rows.dense = None
    return result


#: Operators on lists that are those on each tensor in turn.
_ONE_BY_ONE = {
    aten._foreach_norm.Scalar: aten.linalg_vector_norm.default,
    aten._foreach_zero_.default: aten.zero_.default,
    aten._foreach_mul_.Scalar: aten.mul_.Tensor,
    aten._foreach_mul_.Tensor: aten.mul_.Tensor,
    aten._foreach_div_.Scalar: aten.div_.Tensor,
    aten._foreach_div_.Tensor: aten.div_.Tensor,
    aten._foreach_clamp_min_.Scalar: aten.clamp_min_.default,
    aten._foreach_clamp_max_.Scalar: aten.clamp_max_.default,
}


def _one_by_one(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = _torch.named_arguments(func, args, kwargs)
    options = {"dtype": given.pop("dtype")} if "dtype" in given else {}
    tensors, *rest = given.values()
    results = [_ONE_BY_ONE[func](tensor, *rest, **options) for tensor in tensors]
    return None if _torch.written_arguments(func) else results


def rows_of(grad: Tensor | None) -> GradientRows | None:
    """Return the rows of a gradient that is just a list of them: ours, or torch's sparse one."""
    if type(grad) is Gradient:
        return grad._rows if grad._is_whole and grad._rows.is_list else None
    return rows_of_sparse(grad) if grad is not None and grad.is_sparse and grad.dim() else None


def rows_of_sparse(sparse: Tensor) -> GradientRows:
    """Copy a sparse tensor, which may be a view of the caller's ids and of another gradient."""
    ids, values = _backends.read_gradient("a gradient", sparse.detach())
    values = values.clone(memory_format=torch.contiguous_format)
    return GradientRows(sparse.shape, RowGradient(ids.clone(), values))


def gradient_for(param: Any, rows: GradientRows) -> Gradient:
    """Return some rows as the gradient of a parameter."""
    attributes = param.__dict__
    rows.answers_sparse = SPARSIFIED not in attributes
    if _shards.ATTRIBUTE in attributes:
        rows.over_shards = attributes[_shards.ATTRIBUTE]
    return Gradient.of(rows)


def of_dense(dense: Tensor, over_shards: Callable[[Tensor], Tensor]) -> Gradient:
    """Return a shard's gradient that lies in some contiguous memory, and lists every row."""
    ids = torch.arange(len(dense), device=dense.device)
    rows = GradientRows(dense.shape, RowGradient(ids, dense.new_zeros(()).expand(dense.shape)))
    rows.dense, rows.over_shards = dense, over_shards
    return Gradient.of(rows)


def set_rows(param: Tensor, ids: Tensor, values: Tensor) -> None:
    """Make rows, which are handed over, the `.grad` of a parameter."""
    param.grad = gradient_for(param, GradientRows(param.shape, RowGradient(ids, values)))


def lengthen(grad: Gradient, shape: torch.Size) -> None:
    """Give a gradient the shape of a table that has grown."""
    rows = grad._rows
    if not rows.is_list:
        dense = rows.to_dense()
        rows.dense = torch.cat([dense, dense.new_zeros(shape[0] - len(dense), *shape[1:])])
    rows.shape = shape
    grad._reshape(grad._whole(), grad.device)


def is_sparsified(table: object) -> bool:
    return SPARSIFIED in table.__dict__


def mark_as_sparsified(table: object) -> None:
    setattr(table, SPARSIFIED, True)
