"""Refuses the uses of a dynamic table's tensors that take row number i to belong to id i."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._tables.weight import Weight, index_of
from leanstep._torch import written_arguments

if TYPE_CHECKING:
    from leanstep.nn._hashed_index import HashedIndex

aten = torch.ops.aten

_LOOKUPS = frozenset({aten.embedding, aten.embedding_bag})
_PRODUCTS = frozenset(
    {aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv}
)

#: The tables that operators have read since one was last overwritten.
_read: "weakref.WeakSet[HashedIndex]" = weakref.WeakSet()


def check(index: "HashedIndex", operator: Any, args: Sequence[Any]) -> None:
    kind = operator.overloadpacket
    # A product of the table with itself, as in a penalty, takes its rows in any order.
    if kind in _LOOKUPS or (kind in _PRODUCTS and sum(index_of(a) is index for a in args) == 1):
        raise RuntimeError(
            f"{index.caller}: {kind.__name__} was given `weight`, whose rows are not in the order "
            "of their ids. A dynamic table can't be tied to another layer: call the table to get "
            "the rows of some ids, or use an nn.Embedding."
        )
    if operator not in (aten.copy_.default, aten.set_data.default):
        if not written_arguments(operator):
            _read.add(index)
    elif index_of(target := args[0]) is index and target.is_whole():
        if target._column is target._table.weights:
            _check_origin(index, target, args[1], is_copied=kind is aten.copy_)
        elif kind is aten.copy_ and len(target) > 1 and args[1].shape == target.shape:
            raise RuntimeError(
                f"{index.caller}: copy_ would replace its optimizer state row by row, and nothing "
                "says which ids those rows belong to. Resume with the optimizer's load_state_dict, "
                "or with leanstep.load. The state was not changed."
            )


def _check_origin(index: "HashedIndex", target: Weight, values: Tensor, *, is_copied: bool) -> None:
    """Refuse to overwrite a table that nothing trains with what may be another table's rows."""
    others = [other for other in _read if other.vocabulary is not index.vocabulary]
    _read.clear()
    if index_of(values) is not None:  # `on_write` has seen to a copy, id by id.
        is_foreign = not is_copied and index_of(values) is not index
    else:
        is_trained = index.optimizers or index.pending.arrived_at is not None
        is_foreign = bool(others) and not is_trained and index.leader is None and values.dim() == 2
        is_foreign = is_foreign and not torch.equal(target, values.to(target.device))
    if is_foreign:
        raise RuntimeError(
            f"{index.caller}: `weight` is being overwritten just after another dynamic table was "
            "read, whose ids lie in other rows. To average two tables, use lerp_, or give "
            "AveragedModel a multi_avg_fn. To copy one, use load_state_dict. The table was not "
            "changed."
        )
