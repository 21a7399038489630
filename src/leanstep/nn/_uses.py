"""Refuses the uses of a dynamic table's tensors that take row number i to belong to id i."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from leanstep._tables.weight import Weight, index_of

if TYPE_CHECKING:
    from leanstep.nn._hashed_index import HashedIndex

aten = torch.ops.aten

_LOOKUPS = frozenset({aten.embedding, aten.embedding_bag})
_PRODUCTS = frozenset(
    {aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv}
)


def check(index: "HashedIndex", operator: Any, args: Sequence[Any]) -> None:
    kind = operator.overloadpacket
    # A product of the table with itself, as in a penalty, takes its rows in any order.
    if kind in _LOOKUPS or (kind in _PRODUCTS and sum(index_of(a) is index for a in args) == 1):
        raise RuntimeError(
            f"{index.caller}: {kind.__name__} was given `weight`, whose rows are not in the order "
            "of their ids. A dynamic table can't be tied to another layer: call the table to get "
            "the rows of some ids, or use an nn.Embedding."
        )
    if operator is aten.copy_.default and isinstance(target := args[0], Weight):
        is_state = target._table.index is index and target._column is not target._table.weights
        if is_state and target.is_whole() and len(target) > 1 and args[1].shape == target.shape:
            raise RuntimeError(
                f"{index.caller}: copy_ would replace its optimizer state row by row, and nothing "
                "says which ids those rows belong to. Resume with the optimizer's load_state_dict, "
                "or with leanstep.load. The state was not changed."
            )
