"""What autograd holds of a dynamic table: rows with a gradient pending, and an outgrown shape."""

import weakref
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leanstep._rows import RowGradient
from leanstep._storage.id_map import NONE, Int64s, to_array
from leanstep._tables.gradient import Gradient, gradient_for, lengthen, rows_of
from leanstep._tables.index import Index
from leanstep._tables.weight import Weight
from leanstep._torch import retains_graph


class _Lookup:
    """A hook on a lookup's node in the graph, which is all that keeps it alive."""

    def __init__(self, pending: "Pending", rows: Tensor) -> None:
        self.pending, self.rows = pending, rows

    def __call__(self, grads: Any) -> None:
        self.pending.arrived_at = self.pending.index.steps
        if not retains_graph():
            self.pending.lookups.discard(self)


class Pending:
    """Follows a table's gradients from the lookup to the step.

    Autograd checks each gradient against the shape that the parameter had when the parameter's
    node was made. So the node is replaced after the table has grown. If a lookup still leads to it,
    it has to stay: lookups then give their gradients that old shape, and a hook on the
    parameter corrects the shape of their sum.

    Attributes:
        lookups: Those through which backward can still run.
        arrived_at: The number of steps that had been taken when the last gradient arrived.
    """

    def __init__(self, index: Index) -> None:
        self.index: Index = weakref.proxy(index)
        self.lookups: weakref.WeakSet[_Lookup] = weakref.WeakSet()
        self.arrived_at: int | None = None
        self._resizing: RemovableHandle | None = None

    @property
    def applied(self) -> bool:
        """Whether a step has used all that is in `.grad`."""
        return self.arrived_at != self.index.steps

    @property
    def is_outgrown(self) -> bool:
        """Whether the parameter's node has an old shape."""
        return self._resizing is not None

    def watch(self, result: Tensor, rows: Tensor) -> Tensor:
        """Note that `result` was read from `rows`, and return it."""
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(self.expect(rows))
        return result

    def expect(self, rows: Tensor) -> _Lookup:
        """Note a lookup of `rows`. Its node must keep the result, and call it going backward."""
        self.lookups.add(lookup := _Lookup(self, rows))
        return lookup

    def rows(self, weight: Tensor) -> Int64s:
        """Return the rows that have a gradient pending. They may repeat."""
        parts = [to_array(lookup.rows) for lookup in self.lookups]
        if not self.applied and (grad := weight.grad) is not None:
            rows = rows_of(grad)
            listed = grad.any(1).nonzero()[:, 0] if rows is None else rows.joined().ids
            parts.append(to_array(listed))
        return np.concatenate([NONE, *parts])

    def forget(self, weight: Tensor, rows: Int64s) -> None:
        """Take rows that have new ids out of a `.grad` that was applied, but not yet cleared."""
        if not self.applied or (grad := weight.grad) is None:
            return
        if (listed := rows_of(grad)) is None:
            grad[torch.from_numpy(rows)] = 0
            return
        ids, values = listed.joined()
        kept = torch.from_numpy(np.isin(to_array(ids), rows, invert=True))
        if not kept.all():
            weight.grad = gradient_for(weight, listed.like(RowGradient(ids[kept], values[kept])))

    def grown(self, weight: Weight) -> None:
        """Call this when `weight` has got longer."""
        if (grad := weight.grad) is not None and (type(grad) is Gradient or grad.is_sparse):
            _resize(grad, weight)
        elif grad is not None:
            weight.grad = F.pad(grad, (0, 0, 0, len(weight) - len(grad)))
        if not self.lookups:
            replace_node(weight)
        elif self._resizing is None:
            alive, learning = weakref.ref(weight), weight.requires_grad
            self._resizing = weight.requires_grad_(True).register_hook(
                lambda grad: _resize(grad, alive())
            )
            weight.requires_grad_(learning)

    def renew_node(self, weight: Weight) -> None:
        """Replace a node that had to keep an old shape, once no lookup leads to it."""
        if self._resizing is not None and not self.lookups:
            self._resizing.remove()
            self._resizing = None
            replace_node(weight)


def _resize(grad: Tensor | None, weight: Tensor | None) -> None:
    if grad is None or weight is None:
        return
    if type(grad) is Gradient:
        lengthen(grad, weight.shape)
    elif grad.is_sparse:
        grad.sparse_resize_(weight.shape, 1, 1)


def replace_node(weight: Weight) -> None:
    """Make torch forget the node, which it does when a parameter's dtype changes."""
    weight._reshape(weight._column.geometry._replace(dtype=torch.complex64), weight.device)
    weight.follow_column()
