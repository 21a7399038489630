"""Lookups by our own modules, which use our kernels whether or not the guard is on."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function_unary

from leanstep import _backends
from leanstep._backends.base import Bags, Columns, working_dtype
from leanstep._rows import row_gradient
from leanstep._tables import guard
from leanstep._tables.lookup import look_up, needs_grad, pool
from leanstep._torch import is_recording, unguarded


class _Current:
    """Reads a parameter that has no rows behind. It keeps no alias of the memory."""

    gradient = staticmethod(row_gradient)

    def __init__(self, param: Tensor) -> None:
        self._param = param

    def read(self, ids: Tensor) -> Tensor:
        columns = Columns(self._param)
        out = columns.weights.new_empty((*ids.shape, columns.width))
        _backends.select(columns, by_row=True).read_rows(columns, None, ids, out)
        return out

    def pool(self, ids: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
        columns = Columns(self._param)
        shape = (len(bags.offsets), columns.width)
        out = columns.weights.new_zeros(shape, dtype=working_dtype(columns.dtype))
        return out, _backends.select(columns, by_row=True).pool_rows(columns, None, ids, bags, out)


def is_observed() -> bool:
    """Tell whether a compiler, a tracer or a mode is watching, and so needs torch's operators."""
    return torch.compiler.is_compiling() or has_torch_function_unary(None) or is_recording()


def embed(
    param: Tensor, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str
) -> Tensor:
    """Like `F.embedding_bag(sparse=True)`, but 1-d ids without offsets are a bag each.

    The arguments must be valid.
    """
    single = offsets is None and ids.dim() == 1
    if (
        not is_observed()
        and type(ids) is Tensor
        and ids.numel()
        and (weights is None or not needs_grad(weights))
    ):
        source = guard.table_of(param) or (
            _Current(param) if type(param) is torch.nn.Parameter else None
        )
        with unguarded():
            if source is not None and not param.is_meta and not param.is_complex():
                if single:
                    return look_up(source, param, ids)
                if offsets is None:
                    offsets = torch.arange(0, ids.numel(), ids.shape[1], device=ids.device)
                return pool(
                    source, param, ids.view(-1), Bags(offsets, weights), mean=mode == "mean"
                )
    if single:
        return F.embedding(ids, param, sparse=True)
    return F.embedding_bag(ids, param, offsets, mode=mode, sparse=True, per_sample_weights=weights)
