"""Lookups that cost their rows, forward and backward.

Torch's lookups in a `Weight` come here before autograd sees them. One that this file passes on
still gets current rows from the `Weight` itself.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from leanstep import _torch
from leanstep._backends.base import BagRows, Bags, OffsetsError, check_memory, plain, working_dtype
from leanstep._bags import are_bad, edges_of, places_in_copy, without_padding
from leanstep._nest import map_tensors
from leanstep._registry import SPARSIFIED
from leanstep._rows import RowGradient, as_rows, as_sparse, check_id_tensor, check_ids, listed_rows
from leanstep._tables import elements, gradient, gradient_hooks
from leanstep._tables.gradient_rows import GradientRows
from leanstep._tables.rows_named import is_ids, wrapped
from leanstep._tables.table import Table
from leanstep._tables.weight import Weight, expose
from leanstep._tables.wrapper import EARLY_KERNELS, Geometry
from leanstep._torch import is_recording, past_wrapper_key, quick_apply

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)  # the modes of a bag, as torch numbers them

_SMALLEST_COPIED_LAZILY = 2**16  # bytes


def needs_grad(param: Tensor | None) -> bool:
    return param is not None and param.requires_grad and torch.is_grad_enabled()


def copy_of_gradient(values: Tensor) -> Tensor:
    """Copy a gradient, which the caller may fill again, or autograd give to another table too."""
    if values.nbytes >= _SMALLEST_COPIED_LAZILY and values.is_cpu and values.is_contiguous():
        storage = values.untyped_storage()
        # Memory that can't be resized is NumPy's too, say, and may be written without torch.
        if storage.resizable() and storage.nbytes() == values.nbytes and not storage.is_shared():
            return _torch.lazy_copy(values)
    return values.clone(memory_format=torch.contiguous_format)


class _TakesSparse(torch.autograd.Function):
    """Passes a gradient on. A weight that is computed from it may meet a `sparse=True` lookup."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.to_dense()


def is_ordinary_pass(grad: Tensor) -> bool:
    """Tell whether nothing is to be differentiated again, batched or traced."""
    return type(grad) is Tensor and not torch.is_grad_enabled() and _torch.has_storage(grad)


def _gradient(ctx: Any, param: Tensor, ids: Tensor, values: Any, *, copy: bool) -> Tensor:
    """Return the gradient of a lookup. It is handed the 1-d `ids`, and the `values` or a `copy`."""
    shape = param.shape
    of_bags = type(values) is BagRows
    if not of_bags and not is_ordinary_pass(values):
        dense = values.new_zeros(shape).index_add(0, ids, values)  # That has a derivative.
        is_plain = type(dense) is Tensor and not is_recording()
        return _TakesSparse.apply(dense) if dense.requires_grad and is_plain else dense
    if not of_bags and ids.shape[0] > shape[0]:
        rows = GradientRows(shape, GradientRows(shape, RowGradient(ids, values)).distinct())
    else:
        rows = GradientRows(shape, RowGradient(ids, copy_of_gradient(values) if copy else values))
    if not param.is_contiguous():  # Autograd would make ours dense, to lie as `param` does.
        gradient_hooks.wrap_sparse_gradients(param)
        return as_sparse(*rows.joined(), shape)
    grad = gradient.gradient_for(param, rows)
    return as_expected(grad, ctx) if ctx.may_grow else grad


def as_expected(grad: gradient.Gradient, ctx: Any, position: int = 0) -> Tensor:
    """A dynamic table may have grown since autograd noted its shape. See `nn/_pending.py`."""
    if (expected := _torch.expected_shape(ctx, position)) != grad.shape:
        grad._reshape(Geometry.of(grad)._replace(shape=expected), grad.device)
    return grad


class _Lookup(torch.autograd.Function):
    """`param[ids]`, in whose gradient the row `padding` has no share. It is handed `ids`."""

    @staticmethod
    def forward(
        ctx: Any, param: Tensor, table: Table | None, ids: Tensor, padding: int | None
    ) -> Tensor:
        ctx.materialize_grads, ctx.lookup = False, (param, ids, padding)
        ctx.may_grow = table is not None and table.index is not None
        if table is not None:
            return table.read(ids)
        rows = param.new_empty((*ids.shape, *param.shape[1:]))
        flat = rows.view(ids.numel(), *param.shape[1:])
        torch.index_select(param, 0, ids.view(-1), out=flat)
        return rows

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if grad is None:
            return None, None, None, None
        param, ids, padding = ctx.lookup
        if type(grad) is not Tensor or grad.is_sparse:
            ids, grad = _through_another_lookup(ids, grad)
        listed, grad = listed_rows(ids, grad, param.shape, padding)
        is_copy = listed.numel() < ids.numel()
        return _gradient(ctx, param, listed, grad, copy=not is_copy), None, None, None


def _through_another_lookup(ids: Tensor, grad: Tensor) -> RowGradient:
    """Follow the gradient of rows that went into a sparse bag, say."""
    if type(grad) is gradient.Gradient:
        return RowGradient(ids, grad._copy())
    if not grad.is_sparse:
        return RowGradient(ids, grad)
    places, values = as_rows("backward", grad)
    return RowGradient(ids[places], values)


class _Pool(torch.autograd.Function):
    """The sum of each bag's rows, in the working dtype. It is handed `ids`."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, table: Table, ids: Tensor, bags: Bags) -> Tensor:
        sums, places = table.pool(ids, bags)
        ctx.save_for_backward(bags.weights)
        ctx.materialize_grads, ctx.lookup = False, (param, ids, places)
        ctx.may_grow = table.index is not None
        return sums

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if grad is None:
            return None, None, None, None
        (param, ids, places), (weights,) = ctx.lookup, ctx.saved_tensors
        values: Tensor | BagRows
        if weights is not None:
            values = (grad.contiguous().index_select(0, places) * weights[:, None]).to(param.dtype)
        elif is_ordinary_pass(grad) and len(grad) <= min(len(ids), len(param)):
            values = BagRows(copy_of_gradient(grad.to(param.dtype)), places)
        else:
            values = grad.to(param.dtype).contiguous().index_select(0, places)
        return _gradient(ctx, param, ids, values, copy=False), None, None, None


_look_up, _pool = map(quick_apply, (_Lookup, _Pool))


def as_ids(ids: Tensor) -> Tensor:
    """Return ids as our kernels need them."""
    check_memory("the ids", ids)
    return plain(ids.long())


def _own_copy(ids: Tensor) -> Tensor:
    """Copy ids, since the caller may fill them with the next batch before the step."""
    check_memory("the ids", ids)
    if ids.dtype is torch.int64 and ids.is_contiguous():
        return ids.clone()
    return ids.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


def look_up(param: Tensor, table: Table, ids: Tensor, padding: int | None = None) -> Tensor:
    """Return the current rows of `param`, whose weights are the table's."""
    if needs_grad(param):
        return _look_up(param, table, _own_copy(ids), padding)
    return table.read(as_ids(ids))


def pool(param: Tensor, table: Table, ids: Tensor, bags: Bags, *, mean: bool) -> Tensor:
    """Return the sum or the mean of each bag's rows. The bags' weights must not need a gradient."""
    if bags.weights is not None:
        bags = Bags(bags.offsets, bags.weights.to(working_dtype(table.dtype)))
    if needs_grad(param):
        sums = _pool(param, table, _own_copy(ids), bags)
    else:
        sums = table.pool(as_ids(ids), bags)[0]
    if mean:
        sizes = bags.offsets.diff(append=bags.offsets.new_full((1,), ids.numel()))
        sums = sums / sizes.clamp_(min=1)[:, None]
    return sums if sums.dtype is table.dtype else sums.to(table.dtype)


def gather(param: Tensor, indices: Tensor) -> Tensor:
    """Look up `param[indices]` so that the gradient of `param` is row-sparse.

    It does for a parameter of any rank what `nn.Embedding(sparse=True)` does for a matrix.
    A 1-d parameter's rows are its elements.

    Args:
        param: A tensor of one or more dimensions.
        indices: int32 or int64 row numbers, of any shape. A negative one is an `IndexError`,
            as in `nn.Embedding`.

    Returns:
        A new tensor shaped `indices.shape + param.shape[1:]`.

    Examples:
        >>> import torch, leanstep
        >>> bias = torch.nn.Parameter(torch.arange(5.0))
        >>> leanstep.gather(bias, torch.tensor([3, 1, 3])).sum().backward()
        >>> bias.grad.is_sparse, bias.grad.to_dense().tolist()
        (True, [0.0, 1.0, 0.0, 2.0, 0.0])
    """
    check_id_tensor("gather", "indices", indices)
    if has_torch_function_variadic(param, indices):
        return handle_torch_function(gather, (param, indices), param, indices)
    if param.dim() == 0:
        raise ValueError("gather: a 0-d parameter has no rows. Give it the shape (1,).")
    return (_gather_eagerly if torch.compiler.is_compiling() else _gather)(param, indices)


def _gather(param: Tensor, indices: Tensor) -> Tensor:
    indices = indices.to(param.device)
    if (table := _table_to_read(param, indices)) is not None:
        return look_up(param, table, indices)
    check_ids("gather", indices, len(param))
    return _Lookup.apply(param, None, _own_copy(indices), None)


_gather_eagerly = _torch.eager(_gather)


# Torch's own operators. Each kernel returns None for a call that torch has to serve, or to refuse.


def _table_to_read(param: Tensor, ids: Any) -> Table | None:
    """Return the table that has the rows of `param`, if our kernels can read these ids in it."""
    table = getattr(param, "_readable", None)
    if table is None or not is_ids(ids) or ids.device != table.device or is_recording():
        return None
    return table


def _embedding(
    param: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor | None:
    if by_frequency:
        return None
    if (table := _table_to_read(param, ids)) is None:
        return _look_up_columns(param, ids, padding)
    if len(table.row_shape) != 1 or (not sparse and _wants_dense_gradient(param)):
        return None
    return look_up(param, table, ids, None if padding < 0 else padding)


def _wants_dense_gradient(param: Tensor) -> bool:
    """Tell whether `sparse=False` counts. A sparsified table's gradient acts dense anyway."""
    return needs_grad(param) and SPARSIFIED not in param.__dict__


def _look_up_columns(transposed: Tensor, ids: Tensor, padding: int) -> Tensor | None:
    """Serve a lookup in the transpose of a matrix whose table has a row for each element."""
    flat = None if is_recording() else elements.as_flat(transposed)
    if flat is None or (table := _table_to_read(flat, ids)) is None:
        return None
    check_ids("lookup", ids, len(transposed))
    distinct, places = ids.unique(return_inverse=True)
    rows = look_up(flat, table, elements.of_columns(distinct, *transposed.shape)).t()
    if padding >= 0:
        rows = rows.where((distinct != padding)[:, None], rows.detach())
    return F.embedding(places, rows)


def _embedding_bag(
    param: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_end: bool,
    padding: int | None,
) -> tuple[Tensor, ...] | None:
    table = _table_to_read(param, ids)
    if table is None or len(table.row_shape) != 1 or (not sparse and _wants_dense_gradient(param)):
        return None
    if by_frequency or ids.dim() != 1 or not is_ids(offsets) or offsets.dim() != 1:
        return None
    if offsets.device != table.device:
        return None
    if padding is not None:
        if not -len(param) <= padding < len(param):
            return None
        padding %= len(param)
    if (pooled := _in_kernel(param, table, ids, offsets, mode, weights, has_end, padding)) is None:
        # Torch pools a small table that holds one row for each id.
        places = places_in_copy(ids, padding)
        if padding is not None:
            ids, padding = F.pad(ids, (0, 1), value=padding), len(ids)
        options = (False, mode, sparse, weights, has_end, padding)
        return torch.embedding_bag(look_up(param, table, ids), places, offsets, *options)
    return pooled, ids, ids, ids  # Torch's backward pass alone has a use for the other three.


def _in_kernel(
    param: Tensor,
    table: Table,
    ids: Tensor,
    offsets: Tensor,
    mode: int,
    weights: Tensor | None,
    has_end: bool,
    padding: int | None,
) -> Tensor | None:
    count = ids.numel()
    if mode == _MAX or table.dtype.is_complex or not count:
        return None
    if weights is not None:
        alike = type(weights) is Tensor and weights.shape == ids.shape
        if not alike or (weights.dtype, weights.device) != (table.dtype, table.device):
            return None
        if mode == _MEAN or needs_grad(weights):
            return None
    if has_end:
        if len(offsets) < 2 or offsets[-1] != count:
            return None
        offsets = offsets[:-1]
    if not (bags := offsets.numel()):
        return None
    if padding is not None:
        if are_bad(edges_of(offsets, count)):
            return None
        ids, offsets, weights = without_padding(padding, ids, offsets, weights)
    elif bags == count and weights is None and ids.is_cpu and _counts_up(offsets):
        return look_up(param, table, ids)
    try:
        return pool(param, table, ids, Bags(offsets, weights), mean=mode == _MEAN)
    except OffsetsError:
        return None


_counting = torch.empty(0, dtype=torch.int64, device="cpu")


def _counts_up(offsets: Tensor) -> bool:
    """Tell whether each bag holds one id."""
    global _counting
    if (counting := _counting).shape != offsets.shape:
        _counting = counting = torch.arange(len(offsets), device="cpu")
    return offsets.equal(counting)


def _index_select(param: Tensor, dim: int, ids: Tensor) -> Tensor | None:
    table = _table_to_read(param, ids)
    if table is None or dim not in (0, -param.dim()) or ids.dim() > 1:
        return None
    return look_up(param, table, ids.reshape(-1))


def _index(param: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    ids: Any = indices[0] if len(indices) == 1 else None
    table = _table_to_read(param, ids)
    return None if table is None else look_up(param, table, wrapped(ids, len(param)))


def _renorm(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Apply `max_norm` to all the rows at once. Torch makes three calls for each."""
    weight, ids, most, order = args
    table = _table_to_read(weight, ids)
    if table is None or table.index or table.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    if weight.dim() != 2 or not ids.is_cpu or not ids.numel() or ids.min() < 0:
        return NotImplemented
    groups = table.backend.group("max_norm", [ids.reshape(-1)], [len(weight)])
    rows = table.read(ids := groups.ids())
    norms = torch.linalg.vector_norm(rows, order, 1).double()
    if len(long := (norms > most).nonzero()[:, 0]):
        scales = (most / (norms[long] + 1e-7)).to(rows.dtype)
        Weight._run(
            aten.index_copy_.default, (weight, 0, ids[long], rows[long] * scales[:, None]), {}
        )
    return weight


def _intercept(operator: Any, kernel: Callable[..., Any]) -> None:
    @_torch.never_compiled
    def serve(*args: Any) -> Any:
        if isinstance(args[0], Weight) and (index := args[0]._table.index) is not None:
            index.check_use(operator, args)
        if isinstance(args[0], Weight) and args[0]._table.storage.on_disk:
            ids = args[2] if operator is aten.index_select.default else args[1]
            if isinstance(ids, Tensor) and not ids.is_cpu:  # Only the batch's rows travel.
                on_host = serve(args[0], *map_tensors(Tensor, Tensor.cpu, args[1:]))
                return map_tensors(Tensor, lambda rows: rows.to(ids.device), on_host)
        if (result := kernel(*args)) is not None:
            return result
        if isinstance(param := args[0], Weight):
            gradient_hooks.wrap_sparse_gradients(param)
            if _torch.is_jit_tracing():  # The trace may be saved, and that reads raw memory.
                expose(param, "torch.jit.trace")
        with past_wrapper_key():
            return operator(*args)

    EARLY_KERNELS.impl(operator, serve, _torch.WRAPPER_KEY)


Weight._shortcuts[aten.embedding_renorm_.default] = _renorm
_intercept(aten.embedding.default, _embedding)
_intercept(aten.embedding_bag.padding_idx, _embedding_bag)
_intercept(aten.index_select.default, _index_select)
_intercept(aten.index.Tensor, _index)
