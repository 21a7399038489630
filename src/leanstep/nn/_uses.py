"""Refuses the uses of a dynamic table's tensors that take row number i to belong to id i."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._tables.rows_named import rows_named
from leanstep._tables.weight import Weight, index_of
from leanstep._tables.wrapper import Geometry
from leanstep._torch import written_arguments
from leanstep.nn import _copies
from leanstep.nn._callers import is_averaging, is_caller

if TYPE_CHECKING:
    from leanstep.nn._hashed_index import HashedIndex

aten = torch.ops.aten

_LOOKUPS = frozenset({aten.embedding, aten.embedding_bag})
_PRODUCTS = frozenset(
    {aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv}
)

#: The tables whose rows have been copied since one was last overwritten.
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
    if not args or index_of(target := args[0]) is not index:
        return
    if target._column is target._table.weights:
        if _picks_rows(operator, args) and not is_caller("leanstep"):
            raise RuntimeError(
                f"{index.caller}: {kind.__name__} was given some rows of `weight` by their "
                "numbers, which are not their ids. Call the table to read the rows of some ids, "
                "and use its `assign` to set them. The table was not changed."
            )
        if operator is aten.set_data.default and target.is_whole():
            if index_of(args[1]) not in (None, index):
                raise _misplaced(index, "assigning `data`")
            check_operands(index, "assigning `data`", target, args[1:])
    elif (
        kind is aten.copy_
        and target.is_whole()
        and len(target) > 1
        and args[1].shape == target.shape
    ):
        raise RuntimeError(
            f"{index.caller}: copy_ would replace its optimizer state row by row, and nothing "
            "says which ids those rows belong to. Resume with the optimizer's load_state_dict, "
            "or with leanstep.load. The state was not changed."
        )


def _picks_rows(operator: Any, args: Sequence[Any]) -> bool:
    """Tell whether an operator takes rows by number. Masks are fine, and so is row 0's clearing."""
    target, kind = args[0], operator.overloadpacket
    if target._keeps_rows():
        is_masked = any(getattr(a, "dtype", None) is torch.bool for a in _indices(args)[:1])
        return not is_masked and rows_named(operator, args, {}) is not None
    whole = target._column.geometry
    rows = Geometry.of(target).rows_in(whole)
    if len(rows) in (0, whole.shape[0]):
        return False
    if not written_arguments(operator):  # Printing reads single rows too.
        return len(rows) == 1 and rows[0] > 0 and not is_caller("torch")
    clears = kind is aten.zero_ or (kind in (aten.fill_, aten.copy_) and _is_zero(args[1]))
    return rows != range(1) or not clears


def _indices(args: Sequence[Any]) -> list[Any]:
    return args[1] if len(args) > 1 and isinstance(args[1], list) else []


def _is_zero(value: Any) -> bool:
    return not (value.any() if isinstance(value, Tensor) else value)


def note(index: "HashedIndex", rows: int, args: Sequence[Any], result: Any) -> None:
    """Remember the copies that a user's operator has made of a table's rows."""
    if _copies.by_rows(index, [result], rows) and not is_caller("leanstep"):
        _read.add(index)
        _copies.note(index, rows, args, result)


def check_operands(index: "HashedIndex", name: str, target: Weight, given: Sequence[Any]) -> None:
    """Refuse to write with plain tensors whose rows may belong to other ids."""
    rows = target._column.geometry.shape[0]
    is_copy = name in ("copy_", "_foreach_copy_", "assigning `data`")
    if is_copy and index.is_blank and target.dim() == 2 and _are_new_zeros(index, given[0]):
        raise RuntimeError(
            f"{index.caller}: {name} would zero `weight`, but can't reach the ids that have no "
            "row yet. Use nn.init.zeros_, or `std=0`. The table was not changed."
        )
    if rows == 1 or not target._keeps_rows():
        return
    # One with fewer dimensions is broadcast over the rows, unless it is a mask that picks them.
    operands = _copies.by_rows(index, given, rows)
    operands = [v for v in operands if v.dim() == target.dim() or name == "index_put_"]
    if not operands or (is_caller("leanstep", "torch.optim") and not is_averaging()):
        return
    others = [other for other in _read if other.vocabulary is not index.vocabulary]
    is_trained = index.optimizers or index.pending.arrived_at is not None
    may_be_foreign = bool(others) and not is_trained and index.leader is None
    for values in operands:
        is_suspect = may_be_foreign and not _copies.is_traced(values)
        is_suspect = is_suspect or _copies.may_be_misplaced(index, values)
        if is_suspect and not (is_copy and torch.equal(target, values.to(target.device))):
            raise _misplaced(index, name)
    _read.clear()


def _are_new_zeros(index: "HashedIndex", values: Tensor) -> bool:
    """Tell a user's zeros, which are meant for every id, from a loader's or a broadcast's."""
    if isinstance(values, Weight) or values.is_meta or not values.is_floating_point():
        return False
    is_users = not _copies.is_copy(values) and not is_caller("leanstep", "torch")
    return is_users and any(index.distribution[:2]) and not values.any()


def _misplaced(index: "HashedIndex", name: str) -> RuntimeError:
    return RuntimeError(
        f"{index.caller}: {name} would write `weight` from rows that may belong to other ids: "
        "those of another table, or of a copy made before this one took in new ids. To keep and "
        "restore a table, use state_dict and load_state_dict, and delete old copies of `weight`. "
        "To average two tables, use lerp_, or give AveragedModel a multi_avg_fn. The table was "
        "not changed."
    )
