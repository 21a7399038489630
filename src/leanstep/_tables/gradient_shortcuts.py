"""The everyday operators on a gradient, done on its listed rows alone.

Each function takes an operator's arguments, with `GradientRows` in place of each gradient. It
returns what the operator would, in the same terms, or `NotImplemented` for the dense way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._backends.base import working_dtype
from leanstep._rows import RowGradient, check_ids
from leanstep._tables import rows_named
from leanstep._tables.gradient_rows import GradientRows
from leanstep._torch import named_arguments, written_arguments

aten = torch.ops.aten

Shortcut = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


def _add(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Accumulate gradients, or add one to a dense tensor."""
    (first, second), alpha = args, kwargs.get("alpha", 1)
    in_place = func in (aten.add_.Tensor, aten.sub_.Tensor)
    alpha = -alpha if func in (aten.sub.Tensor, aten.sub_.Tensor) else alpha
    if not isinstance(second, GradientRows) or not second.is_list:
        return _pointwise(func, args, kwargs)
    like = second.parts[0].values
    if isinstance(first, GradientRows):
        own = first.parts[0].values
        if not first.is_list or (own.dtype, own.device) != (like.dtype, like.device):
            return _pointwise(func, args, kwargs)
        if not own.is_floating_point() or first.shape != second.shape:
            return _pointwise(func, args, kwargs)
        parts = second.shared_parts()
        parts = parts if alpha == 1 else [RowGradient(i, v * alpha) for i, v in parts]
        if not in_place:
            return first.plus(parts)
        first.add(parts)
        return first
    alike = (first.shape, first.dtype, first.device) == (second.shape, like.dtype, like.device)
    if not alike or first.layout is not torch.strided or not like.is_floating_point():
        return _pointwise(func, args, kwargs)
    return (first if in_place else first.clone()).index_add_(0, *second.distinct(), alpha=alpha)


def _is_number(value: Any, dimensions: int) -> bool:
    """Tell whether an operand is the same for every element."""
    if not isinstance(value, Tensor):
        return not isinstance(value, list)
    return type(value) is Tensor and value.numel() == 1 and value.dim() <= dimensions


def _pointwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply an elementwise operator to the listed rows, and once for all the other elements."""
    operands = [*args, *kwargs.values()]
    gradients = [x for x in operands if isinstance(x, GradientRows)]
    first, written = gradients[0], written_arguments(func)
    if written and (written != [(0, "self")] or args[0] is not first):
        return NotImplemented
    if any(other.shape != first.shape for other in gradients):
        return NotImplemented
    dimensions = len(first.shape)
    if not all(isinstance(x, GradientRows) or _is_number(x, dimensions) for x in operands):
        return (
            _masked(func, args) if func in (aten.mul.Tensor, aten.mul_.Tensor) else NotImplemented
        )
    ids = first.distinct().ids
    if any(other.distinct().ids is not ids for other in gradients):
        ids = torch.cat([other.parts[0].ids for other in gradients]).unique()

    def call(operand: Callable[[GradientRows], Tensor]) -> Any:
        def change(x: Any) -> Any:
            return operand(x) if isinstance(x, GradientRows) else x

        return func(*map(change, args), **{name: change(x) for name, x in kwargs.items()})

    fill = call(lambda rows: rows.blank(1).reshape(-1)[:1].view((1,) * dimensions))
    if not isinstance(fill, Tensor):
        return NotImplemented
    values = call(lambda r: r.parts[0].values if r.parts[0].ids is ids else r.read(ids))
    part = RowGradient(ids.to(values.device), values)
    result = first if written else first.like(part)
    result.replace(part)
    result.fill = fill.reshape(())
    return result


def _broadcasts(operand: Tensor, shape: torch.Size) -> bool:
    """Tell whether an operand can be expanded to a shape."""
    ends = zip(reversed(operand.shape), reversed(shape), strict=False)
    return operand.dim() <= len(shape) and all(n in (1, size) for n, size in ends)


def _masked(func: Any, args: Sequence[Any]) -> Any:
    """Multiply by a factor for each row or column, which leaves zeros as they are."""
    rows, factor = args
    if not isinstance(rows, GradientRows) or type(factor) is not Tensor or not rows.is_list:
        return NotImplemented
    fits = _broadcasts(factor, rows.shape)
    if not fits or factor.layout is not torch.strided or not factor.isfinite().all():
        return NotImplemented
    ids, values = rows.distinct()
    values = func(values, factor.expand(rows.shape)[ids])
    return rows if func is aten.mul_.Tensor else rows.like(RowGradient(ids, values), distinct=True)


def _masked_fill(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Clear the elements that a plain mask names."""
    rows, mask, value = args
    if not isinstance(rows, GradientRows) or type(mask) is not Tensor or value or not rows.is_list:
        return _pointwise(func, args, kwargs)
    if not _broadcasts(mask, rows.shape):
        return NotImplemented
    ids, values = rows.distinct()
    values = func(values, mask.expand(rows.shape)[ids], value)
    return rows if written_arguments(func) else rows.like(RowGradient(ids, values), distinct=True)


def _clone(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    layout = kwargs.get("memory_format")
    if layout not in (None, torch.preserve_format, torch.contiguous_format):
        return NotImplemented
    return args[0].copy() if args[0].is_list else _pointwise(func, args, kwargs)


def _cast(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
    to_meta = kwargs.get("device") == torch.device("meta")
    return _pointwise(func, args, kwargs) if keeps_layout and not to_meta else NotImplemented


def _zero(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    (rows,) = args
    ids, values = rows.parts[0]
    rows.replace(RowGradient(ids.new_empty(0), values.new_empty((0, *values.shape[1:]))))
    rows.fill = None
    return rows


def _reduction(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Reduce all elements to one. The rows that aren't listed count through one stand-in."""
    given = named_arguments(func, args, kwargs)
    rows, dim, packet = given.pop("self"), given.pop("dim", None), func.overloadpacket
    dimensions = len(rows.shape)
    listed = [] if dim is None else [dim] if isinstance(dim, int) else dim
    is_total = sorted(d + dimensions * (d < 0) for d in listed) == list(range(dimensions))
    if sorted(d + dimensions * (d < 0) for d in listed) == list(range(1, dimensions)) != []:
        return _of_each_row(func, args, kwargs)
    if given.pop("keepdim", False) or (listed and not is_total):
        return NotImplemented
    values = rows.distinct().values.reshape(-1)
    absent, filler = rows.shape.numel() - len(values), rows.blank(1).reshape(-1)[:1]
    if packet in (aten.linalg_vector_norm, aten.norm):
        return _norm(rows, values, absent, given)
    if packet in (aten.sum, aten.mean, aten.count_nonzero):
        if not rows.is_list and values.dtype is not torch.bool:
            return NotImplemented
        if packet is not aten.mean:
            return packet(values, **given) + packet(filler, **given) * absent
        dtype = given.get("dtype") or values.dtype
        if not dtype.is_floating_point:
            return NotImplemented
        return (values.sum(dtype=working_dtype(dtype)) / rows.shape.numel()).to(dtype)
    return packet(torch.cat([values, filler]) if absent else values)


def _of_each_row(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    rows, *rest = args
    ids, values = rows.distinct()
    blank, listed = (func(part, *rest, **kwargs) for part in (rows.blank(1), values))
    return blank.expand(rows.shape[0], *blank.shape[1:]).index_copy(0, ids, listed)


def _norm(rows: GradientRows, values: Tensor, absent: int, given: dict[str, Any]) -> Any:
    order = given.get("ord", given.get("p"))
    order = 2 if order is None else order
    if not rows.is_list:
        return NotImplemented
    if absent and (order < 0 or not len(values)):
        values = torch.cat([values, values.new_zeros(1)])  # A negative order notices the absent.
    return torch.linalg.vector_norm(values, order, dtype=given.get("dtype"))


def _unscale(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Serve `GradScaler`, which divides a list of gradients and looks for infinities in them."""
    grads, *rest = args
    if not all(grad.is_list for grad in grads if isinstance(grad, GradientRows)):
        return NotImplemented
    return func([g.distinct().values if isinstance(g, GradientRows) else g for g in grads], *rest)


def on_named_rows(func: Any, args: Sequence[Any], kwargs: dict[str, Any], ids: Tensor) -> Any:
    """Serve one of `rows_named`'s operators on a copy of those rows.

    The first argument is a `GradientRows`, or an offloaded table's `CachedRows`.
    """
    rows = args[0]
    given = named_arguments(func, args, kwargs)
    index = given.get("index", given.get("indices"))
    if isinstance(index, list) and index[0].dtype is torch.bool and index[0].dim() > 1:
        return NotImplemented
    if isinstance(index, list) and index[0].dtype is torch.bool and len(index[0]) != rows.shape[0]:
        return NotImplemented
    if func.overloadpacket in (aten.gather, aten.scatter_, aten.scatter_add_):
        return NotImplemented  # They hold the index's shape against the number of rows.
    if "embedding_bag" in func.name():
        return NotImplemented  # Its padding is a row of the whole.
    check_ids(str(func), ids, rows.shape[0])
    distinct, places = ids.to(rows.device, torch.int64).unique(return_inverse=True)
    name = "index" if "index" in given else "indices"
    given[name] = [places, *index[1:]] if isinstance(index, list) else places
    given[next(iter(given))] = block = rows.read(distinct)
    result = func(*given.values()) if not kwargs else func(**given)
    if result is not block:
        return result
    rows.write(distinct, block)
    return rows


NORMS = (
    *(aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dtype),
    *(aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype),
)
_SHORTCUTS: dict[Any, Shortcut] = {
    **dict.fromkeys((aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.sub_.Tensor), _add),
    **dict.fromkeys((aten.masked_fill.Scalar, aten.masked_fill_.Scalar), _masked_fill),
    aten.clone.default: _clone,
    aten._to_copy.default: _cast,
    aten.zero_.default: _zero,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    **dict.fromkeys(
        (
            *NORMS,
            *(aten.sum.default, aten.mean.default, aten.count_nonzero.default),
            *(aten.max.default, aten.min.default, aten.all.default, aten.any.default),
            *(aten.amax.default, aten.amin.default),
        ),
        _reduction,
    ),
}


@functools.cache
def shortcut_for(func: Any) -> Shortcut | None:
    if func in _SHORTCUTS or func in rows_named.OPERATORS:
        return _SHORTCUTS.get(func)
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    # Torch has tagged few of the forms that work in place.
    packet = getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None)
    twin = getattr(packet, func._overloadname, func) if func.namespace == "aten" else func
    is_pointwise = torch.Tag.pointwise in (*func.tags, *twin.tags) and not func.is_view
    return _pointwise if is_pointwise and not is_random else None
