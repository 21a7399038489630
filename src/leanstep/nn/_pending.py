"""What autograd holds of a dynamic table: rows with a gradient pending, and an outgrown shape."""

import weakref
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leanstep._rows import as_sparse
from leanstep._tables.home import Home
from leanstep._torch import sparse_parts, unguarded
from leanstep.nn._id_map import NONE, Int64s, to_array
from leanstep.nn._torch import expected_shape, retains_graph


class _Lookup:
    """A hook on a lookup's node in the graph, which is all that keeps it alive."""

    def __init__(self, pending: "Pending", rows: Tensor) -> None:
        self.pending, self.rows = pending, rows

    def __call__(self, grads: Any) -> None:
        self.pending.arrived_at = self.pending.home.steps
        if not retains_graph():
            self.pending.lookups.discard(self)


class Pending:
    """Follows a table's gradients from the lookup to the step.

    Autograd checks each gradient against the shape that the parameter had when the parameter's
    node was made. So the node is replaced after the table has grown. If a lookup still leads to it,
    it has to stay: later lookups then give their gradients the old shape too, and a hook on the
    parameter corrects the shape of their sum.

    Attributes:
        lookups: Those through which backward can still run.
        arrived_at: The number of steps that had been taken when the last gradient arrived.
    """

    def __init__(self, home: Home) -> None:
        self.home: Home = weakref.proxy(home)
        self.lookups: weakref.WeakSet[_Lookup] = weakref.WeakSet()
        self.arrived_at: int | None = None
        self._resizing: RemovableHandle | None = None

    @property
    def applied(self) -> bool:
        """Whether a step has used all that is in `.grad`."""
        return self.arrived_at != self.home.steps

    def watch(self, result: Tensor, rows: Tensor) -> Tensor:
        """Note that `result` was read from `rows`, and return it."""
        if result.grad_fn is not None:
            self.lookups.add(lookup := _Lookup(self, rows))
            result.grad_fn.register_prehook(lookup)
        return result

    def rows(self, weight: Tensor) -> Int64s:
        """Return the rows that have a gradient pending. They may repeat."""
        parts = [to_array(lookup.rows) for lookup in self.lookups]
        if not self.applied and (grad := weight.grad) is not None:
            listed = sparse_parts(grad)[0][0] if grad.is_sparse else grad.any(1).nonzero()[:, 0]
            parts.append(to_array(listed))
        return np.concatenate([NONE, *parts])

    def forget(self, weight: Tensor, rows: Int64s) -> None:
        """Take rows that have new ids out of a `.grad` that was applied, but not yet cleared."""
        if not self.applied or (grad := weight.grad) is None:
            return
        if not grad.is_sparse:
            grad[torch.from_numpy(rows)] = 0
            return
        (listed,), values = sparse_parts(grad)
        kept = torch.from_numpy(np.isin(to_array(listed), rows, invert=True))
        if not kept.all():
            weight.grad = as_sparse(listed[kept], values[kept], weight.shape)

    def grown(self, weight: Tensor) -> None:
        """Call this when `weight` has got longer."""
        if (grad := weight.grad) is not None and grad.is_sparse:
            _resize(grad, weight)
        elif grad is not None:
            weight.grad = F.pad(grad, (0, 0, 0, len(weight) - len(grad)))
        if not self.lookups:
            _replace_node(weight)
        elif self._resizing is None:
            alive, learning = weakref.ref(weight), weight.requires_grad
            self._resizing = weight.requires_grad_(True).register_hook(
                lambda grad: _resize(grad, alive())
            )
            weight.requires_grad_(learning)

    def is_outgrown(self, weight: Tensor) -> bool:
        """Tell whether the parameter's node has to keep an old shape."""
        if self._resizing is not None and not self.lookups:
            self._resizing.remove()
            self._resizing = None
            _replace_node(weight)
        return self._resizing is not None


def _resize(grad: Tensor | None, weight: Tensor | None) -> None:
    if grad is not None and weight is not None and grad.is_sparse:
        grad.sparse_resize_(weight.shape, 1, 1)


def _replace_node(weight: Tensor) -> None:
    """Make torch forget the node, which it does when a parameter's dtype changes."""
    with unguarded(), torch.inference_mode(False):
        data = weight.data
        weight.data = data.new_empty(0, dtype=torch.complex64)
        weight.data = data


class OutgrownLookup(torch.autograd.Function):
    """Joins values that were read from `weight[rows]` to a node that has an old shape."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (rows,) = ctx.saved_tensors
        shape = expected_shape(ctx.next_functions[0][0])
        return as_sparse(rows[rows > 0], grad.to_dense()[rows > 0], shape), None, None
