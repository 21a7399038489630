"""One lookup in several dynamic tables of one width, which is one node in autograd's graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep import _torch
from leanstep._backends.base import BagRows, Bags
from leanstep._interrupts import Uninterrupted
from leanstep._rows import RowGradient
from leanstep._storage.id_map import Int64s
from leanstep._tables.gradient import gradient_for
from leanstep._tables.gradient_rows import GradientRows
from leanstep._tables.lock import LOCK
from leanstep._tables.lookup import as_expected, copy_of_gradient, is_ordinary_pass
from leanstep.nn._dynamic_table import DynamicTable


class _Part(NamedTuple):
    """What to read from one table: a row for each sample, or with offsets the sum of a bag."""

    weight: Any
    rows: Int64s
    offsets: Tensor | None


def look_up(tables: Sequence[DynamicTable], bags: Sequence[tuple[Int64s, Tensor | None]]) -> Tensor:
    """Given ids and any offsets for each table, return `(samples, tables, width)` on the host."""
    weights: list[Any] = [table._parameters["weight"] for table in tables]
    is_checkpointed = _torch.saving_hook() is not None or _torch.running_node() is not None
    is_usual = torch.is_grad_enabled() and not is_checkpointed and not _torch.inside_ddp()
    with Uninterrupted(LOCK):  # Once for all the tables, each of which would hold signals back.
        for table in tables:
            table._check_weight()
        parts = []
        for table, weight, (ids, offsets) in zip(tables, weights, bags, strict=True):
            index = table._index
            if is_usual and weight.requires_grad and table._trains_alone():
                rows = index.train(table._caller(), weight, ids)
            else:
                rows = table._find(ids)
            index.pending.renew_node(weight)
            parts.append(_Part(weight, rows, offsets))
        return _apply(*weights, parts)


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        parts: Sequence[_Part] = arguments[-1]
        joined = np.concatenate([part.rows for part in parts])
        each = torch.from_numpy(joined).clone().split([len(part.rows) for part in parts])
        ctx.materialize_grads, ctx.lookups, results = False, [], []
        ctx.has_strangers = np.count_nonzero(joined) < len(joined)
        for (weight, _, offsets), rows, learns in zip(parts, each, ctx.needs_input_grad):  # noqa: B905
            table, samples = weight._table, None
            if offsets is None:
                results.append(table.read(rows))
            else:
                sums, samples = table.pool(rows, Bags(offsets))
                results.append(sums.to(table.dtype))
            hook = table.index.pending.expect(rows) if learns else None
            ctx.lookups.append((weight, rows, samples, hook))
        return torch.stack(results, 1)

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * (len(ctx.lookups) + 1)
        if grad is None:
            return tuple(grads)
        size, count, _ = grad.shape
        is_ordinary = is_ordinary_pass(grad)
        values = (copy_of_gradient(grad) if is_ordinary else grad).flatten(0, 1)
        # Each table's gradient points into `values`, so that nothing has to be transposed.
        starts = torch.arange(count, device="cpu")[:, None]
        places = (starts + torch.arange(0, size * count, count, device="cpu")).unbind()
        for position, (weight, rows, samples, hook) in enumerate(ctx.lookups):
            if hook is None:
                continue
            own = places[position] if samples is None else places[position][samples]
            if ctx.has_strangers:  # They read row 0, which must stay zeros.
                kept = rows.nonzero()[:, 0]
                rows, own = rows[kept], own[kept]
            if is_ordinary:
                listed: Any = BagRows(values, own)
                result = gradient_for(weight, GradientRows(weight.shape, RowGradient(rows, listed)))
                has_grown = hook.pending.is_outgrown
                grads[position] = as_expected(result, ctx, position) if has_grown else result
            else:
                grads[position] = values.new_zeros(weight.shape).index_add(0, rows, values[own])
            hook(grad)
        return tuple(grads)


_apply = _torch.quick_apply(_Joint)
