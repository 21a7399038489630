"""What an in-place operator on a dynamic table's `weight` means for its ids.

An initializer is meant for the ids to come as well. Arithmetic between two tables is meant for
equal ids, wherever their rows lie. Any other write changes the rows that there are.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from leanstep._tables.weight import Weight
from leanstep.nn import _uses
from leanstep.nn._callers import is_averaging
from leanstep.nn._starts import Distribution

if TYPE_CHECKING:
    from leanstep.nn._hashed_index import HashedIndex

aten = torch.ops.aten

_COPIES = (aten.copy_, aten._foreach_copy_)


def on_write(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Serve as `Table.on_write`."""
    if func.namespace != "aten":
        return NotImplemented
    if isinstance(args[0], list):  # A foreach operator has a list for each operand.
        lists = [a for a in args[1:] if isinstance(a, list)]
        writes = [(target, [a[place] for a in lists]) for place, target in enumerate(args[0])]
        return _write(func, args, kwargs, writes)
    target, index = args[0], _index_of(args[0])
    if index is None:
        return NotImplemented
    if target.is_whole() and (wanted := _distribution(func, args, kwargs, index)) is not None:
        if func.overloadpacket in (aten.normal_, aten.uniform_):
            index.reseed(kwargs.get("generator"))
        index.initialize(wanted)
        return target
    return _write(func, args, kwargs, [(target, [*args[1:], *kwargs.values()])])


def _write(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], writes: list[tuple[Any, list[Any]]]
) -> Any:
    """Prepare each target for its operands. A copy of a table joins it only while it is made."""
    snapshots = []
    for target, operands in writes:
        if (index := _index_of(target)) is None or index.is_own_use:
            continue
        _prepare(func, target, operands)
        is_copy = func.overloadpacket in _COPIES and _index_of(operands[0]) not in (None, index)
        if is_copy and target.is_whole() and not is_averaging():
            snapshots.append(index)
    if not snapshots:
        return NotImplemented
    with contextlib.ExitStack() as stack:
        for index in snapshots:
            stack.callback(index.stop_following)
            stack.enter_context(index.own_use())
        return func(*args, **kwargs)


def _index_of(value: Any) -> "HashedIndex | None":
    if not isinstance(value, Weight) or value._column is not value._table.weights:
        return None
    return value._table.index  # type: ignore[return-value]


def _distribution(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], index: "HashedIndex"
) -> Distribution | None:
    """Return the distribution that an operator gives to every row, if it gives them one."""
    operator, given = func.overloadpacket, [_number(value) for value in args[1:]]
    if not all(value is not None and math.isfinite(value) for value in given):
        return None
    numbers: list[Any] = given
    first, second = [*numbers, *(0.0, 1.0)[len(numbers) :]][:2]
    if operator is aten.normal_ and second >= 0:
        return Distribution(first, second)
    if operator is aten.uniform_ and first <= second:
        return Distribution.between(first, second)
    if operator in (aten.zero_, aten.fill_):
        return Distribution(first, 0.0)
    if not index.is_blank or len(numbers) != 1:  # In training, it is about the present rows.
        return None
    mean, std, is_uniform = index.distribution
    if operator is aten.mul_ or (operator is aten.div_ and first and not kwargs):
        factor = first if operator is aten.mul_ else 1 / first
        return Distribution(mean * factor, std * abs(factor), is_uniform)
    if operator in (aten.add_, aten.sub_):
        shift = first * kwargs.get("alpha", 1) * (1 if operator is aten.add_ else -1)
        return Distribution(mean + shift, std, is_uniform)
    return None


def _number(value: Any) -> float | None:
    is_scalar = isinstance(value, Tensor) and not value.dim() and not value.is_complex()
    return float(value) if is_scalar or isinstance(value, int | float) else None


def _prepare(func: Any, target: Weight, operands: Sequence[Any]) -> None:
    """Make it right for an operator to run row by row, or raise."""
    index, name = _index_of(target), func.overloadpacket.__name__
    assert index is not None
    sources = [value for value in operands if _index_of(value) not in (None, index)]
    _uses.check_operands(index, name, target, operands)
    for source in sources:
        _align(func, target, source)
    if sources or index.leader is not None:
        return
    goes_on = index.has_probe and func is aten.copy_.default and target.is_whole()
    if (index.is_blank or goes_on) and not _is_harmless(func, target, operands):
        raise RuntimeError(
            f"{index.caller}: {name} is initializing `weight`, but can't reach the ids that have "
            "no row yet. Say how rows start with `std=`, or with nn.init's normal_, uniform_ or "
            "constant_. To set rows, pass 'ids' and 'weight' to load_state_dict."
        )


def _is_harmless(func: Any, target: Weight, operands: Sequence[Any]) -> bool:
    """Recognise the clearing of a padding row, and a broadcast of what is there already."""
    if func is aten.copy_.default:
        values = operands[0].to(target.device, target.dtype)
        return bool((target == values).all()) or (target.dim() == 1 and not values.any())
    clears = func.overloadpacket in (aten.zero_, aten.fill_) and not any(map(_number, operands))
    return (clears and target.dim() == 1) or func.overloadpacket is aten._foreach_zero_


def _align(func: Any, target: Weight, source: Weight) -> None:
    """Have two tables keep each id in the same row."""
    ours, theirs = _index_of(target), _index_of(source)
    name = func.overloadpacket.__name__
    assert ours is not None
    assert theirs is not None
    if ours.vocabulary is theirs.vocabulary:
        return
    fits = target.is_whole() and source.is_whole() and target.shape[1] == source.shape[1]
    if fits and not ours.optimizers and not ours.followers:
        loses_none = theirs.vocabulary.admitted.has_had_all_of(ours.vocabulary.admitted)
        if not (loses_none or func.overloadpacket in _COPIES or is_averaging()):
            raise RuntimeError(
                f"{ours.caller}: {name} would give it the other table's ids, and so drop those "
                "that only it has. First `assign` their rows to the other table, or `remove` "
                "them from this one. The table was not changed."
            )
        ours.follow(theirs.leader or theirs)
        target.follow_column()
        source.follow_column()
    elif not all(map(np.array_equal, ours.entries(), theirs.entries())):
        raise RuntimeError(
            f"{ours.caller}: {name} would mix the rows of different ids, since the two tables keep "
            "them in other places. Average whole weights, into a table that has no optimizer, or "
            "copy with load_state_dict. The table was not changed."
        )
