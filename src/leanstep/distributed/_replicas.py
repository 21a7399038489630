"""Averages the sparse gradients of tables that every rank holds whole.

NCCL can't all-reduce a sparse tensor. So each rank's distinct ids and their rows are all-gathered
and laid end to end, in the order of the ranks: every replica gets the very same gradient.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from leanstep import _backends
from leanstep._backends.base import Table, as_table
from leanstep._rows import RowGradient, as_rows, as_sparse
from leanstep.distributed import _group

_CALLER = "parallelize (backward)"
_NONE, _DENSE = -1, -2  # in place of a number of rows
_ALIGNMENT = 16  # bytes: enough to view any part of a message as any dtype


@torch.no_grad()
def average(tables: Sequence[Tensor]) -> None:
    """Replace each table's gradient by its mean over the ranks, in two collectives for them all.

    A rank that has no gradient counts as zero. If no rank has one, none is made.
    """
    rank, ranks = _group.position()
    own = [_distinct_rows(table.grad, ranks) for table in tables]
    header = [len(rows.ids) if isinstance(rows, RowGradient) else rows for rows in own]
    counts = _group.all_gather(_CALLER, torch.tensor(header, device=tables[0].device)).T.tolist()

    sparse: list[tuple[Tensor, list[int]]] = []
    parts: list[Tensor] = []
    for table, rows, column in zip(tables, own, counts, strict=True):
        if _DENSE in column:  # Tied weights, say.
            grad = torch.zeros_like(table) if table.grad is None else table.grad.to_dense()
            table.grad = grad.div_(ranks)
            _group.run(_CALLER, dist.all_reduce, grad)
        elif max(column) != _NONE:
            sparse.append((table, [max(count, 0) for count in column]))
            parts += rows if isinstance(rows, RowGradient) else ()
    if not sparse:
        return

    sizes = [[size for t, n in sparse for size in _sizes(t, n[r])] for r in range(ranks)]
    message = torch.cat([tables[0].new_empty(0, dtype=torch.uint8), *map(_as_bytes, parts)])
    longest = max(_ALIGNMENT, *map(sum, sizes))
    messages = _group.all_gather(_CALLER, F.pad(message, (0, longest - sum(sizes[rank]))))
    pieces = [m[: sum(cuts)].split(cuts) for m, cuts in zip(messages, sizes, strict=True)]
    for i, (table, column) in enumerate(sparse):
        width = math.prod(table.shape[1:])
        senders = list(zip(pieces, column, strict=True))
        ids = torch.cat([piece[2 * i].view(torch.int64)[:n] for piece, n in senders])
        values = [piece[2 * i + 1].view(table.dtype)[: n * width] for piece, n in senders]
        table.grad = as_sparse(ids, torch.cat(values).view(len(ids), *table.shape[1:]), table.shape)


def _distinct_rows(grad: Tensor | None, ranks: int) -> RowGradient | int:
    if grad is None or not grad.is_sparse:
        return _NONE if grad is None else _DENSE
    ids, values = as_rows(_CALLER, grad)
    real = as_table(values.resolve_conj()).contiguous()
    backend = _backends.select(Table(real), by_row=True)
    groups = backend.group(_CALLER, ids, len(grad))
    sums = backend.sum_duplicates(groups, real).div_(ranks).to(real.dtype)
    return RowGradient(groups.ids, sums)


def _sizes(table: Tensor, count: int) -> tuple[int, int]:
    """Return the bytes that `count` ids, and their rows, take up in a message."""
    ids, rows = 8 * count, count * math.prod(table.shape[1:]) * table.itemsize
    return ids + -ids % _ALIGNMENT, rows + -rows % _ALIGNMENT


def _as_bytes(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    return F.pad(tensor.reshape(-1).view(torch.uint8), (0, -tensor.nbytes % _ALIGNMENT))
