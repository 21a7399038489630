"""Row-sparse gradients: making them, reading them and checking their ids."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from leanstep._torch import sparse_parts, unchecked_sparse

ID_DTYPES = (torch.int32, torch.int64)


class RowGradient(NamedTuple):
    """`values[i]` is to be added to row `ids[i]`. Ids may repeat."""

    ids: Tensor
    values: Tensor


class RowSource(Protocol):
    """Where a lookup gets rows that may be behind in memory, and leaves their gradient."""

    def read(self, ids: Tensor) -> Tensor:
        """Return the current rows, shaped `ids.shape + param.shape[1:]`."""

    def gradient(self, ids: Tensor, values: Tensor, shape: torch.Size) -> Tensor | None:
        """Return what autograd is to pass on, given a gradient for each row that was read."""


def out_of_range(caller: str, index: int, rows: int) -> IndexError:
    return IndexError(
        f"{caller}: index {index} is out of range for a table of {rows} rows. "
        f"Ids must lie in [0, {rows}). Nothing was updated."
    )


def check_ids(caller: str, ids: Tensor, rows: int) -> None:
    """Raise `IndexError` unless every id names a row. On a GPU this waits for the device once."""
    if ids.numel():
        low, high = torch.stack(ids.aminmax()).tolist()
        if low < 0 or high >= rows:
            raise out_of_range(caller, low if low < 0 else high, rows)


def as_sparse(ids: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Wrap rows as an uncoalesced COO tensor, as `nn.Embedding(sparse=True)` does."""
    if ids.dim() != 1:
        ids, values = ids.reshape(-1), values.reshape(ids.numel(), *shape[1:])
    return unchecked_sparse(ids[None], values, shape)


def row_gradient(ids: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Like `as_sparse`, but copy the ids: the caller may fill them with the next batch."""
    return as_sparse(
        ids.clone() if ids.dtype is torch.int64 else ids.long(), values.contiguous(), shape
    )


def as_rows(caller: str, grad: Tensor) -> RowGradient:
    """Express a COO gradient as whole rows. The rows' ids are for the back end to check."""
    indices, values = sparse_parts(grad)
    if indices.shape[0] == 1:
        return RowGradient(indices[0], values)
    # The gradient lists parts of rows, as torch.gather(sparse_grad=True) makes them.
    for axis in range(1, len(indices)):
        check_ids(f"{caller} (dimension {axis})", indices[axis], grad.shape[axis])
    ids, places = indices[0].unique(return_inverse=True)
    shape = (len(ids), *grad.shape[1:])
    compact = torch.cat([places[None], indices[1:]])
    return RowGradient(ids, unchecked_sparse(compact, values, shape).to_dense())


class Lookup(torch.autograd.Function):
    """`param[ids]` with a row-sparse gradient, in which `padding` has no share."""

    @staticmethod
    def forward(
        ctx: Any, param: Tensor, ids: Tensor, source: RowSource | None, padding: int | None
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.source, ctx.padding = param.shape, source, padding
        if source is not None:
            return source.read(ids)
        rows = param.new_empty((*ids.shape, *param.shape[1:]))
        flat = rows.view(ids.numel(), *param.shape[1:])
        torch.index_select(param, 0, ids.reshape(-1), out=flat)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if grad is None:
            return None, None, None, None
        (ids,) = ctx.saved_tensors
        if grad.is_sparse:  # The rows went through another sparse lookup: a bag, say.
            places, grad = as_rows("backward", grad)
            ids = ids[places]
        if ctx.padding is not None:
            kept = ids != ctx.padding
            ids, grad = ids[kept], grad[kept]
        make = row_gradient if ctx.source is None else ctx.source.gradient
        return make(ids, grad, ctx.shape), None, None, None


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
    if not isinstance(indices, Tensor) or indices.dtype not in ID_DTYPES:
        found = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise TypeError(
            f"gather: indices must be an int32 or int64 tensor, not {found}. "
            "Convert them with torch.as_tensor(indices, dtype=torch.int64)."
        )
    if has_torch_function_variadic(param, indices):
        return handle_torch_function(gather, (param, indices), param, indices)
    if param.dim() == 0:
        raise ValueError("gather: a 0-d parameter has no rows. Give it the shape (1,).")
    indices = indices.to(param.device)
    check_ids("gather", indices, len(param))
    return Lookup.apply(param, indices, None, None)


def sum_of_squares(values: Tensor) -> float:
    """Add up the squares of real values, accurately. Some devices have no float64."""
    if values.is_cpu and values.numel() <= 2**15:
        norm = torch.linalg.vector_norm(values, dtype=torch.float64).item()
        return norm * norm
    flat = values.reshape(-1)
    whole = len(flat) - len(flat) % 1024
    dtype = torch.promote_types(flat.dtype, torch.float32)
    runs = torch.linalg.vector_norm(flat[:whole].view(-1, 1024), dim=1, dtype=dtype)
    return torch.cat([runs, flat[whole:]]).cpu().double().square().sum().item()
