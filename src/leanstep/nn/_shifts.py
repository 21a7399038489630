"""Checks the values of several features' ids and offsets at once, and lays them end to end.

`numbers` says whose each value is, and `label` is JSON that lists each feature with its table.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep._backends import cpu
from leanstep._bags import are_bad
from leanstep._torch import is_exporting, is_observed
from leanstep.nn._config import refuse


def _checked_ids(ids: Tensor, firsts: Tensor, rows: Tensor, numbers: Tensor, label: str) -> Tensor:
    is_native = type(ids) is Tensor and ids.is_cpu and ids.numel()
    if is_native and (shifted := cpu.shift_ids(ids, firsts, rows)) is not None:
        return shifted
    # Where a column is one table's, only its largest id needs comparing.
    if ids.numel() and ((ids.min() < 0) | ((ids.amax(0) if ids.dim() > 1 else ids) >= rows).any()):
        bad = (ids < 0) | (ids >= rows)
        index, size, number = (int(t.expand_as(ids)[bad][0]) for t in (ids, rows, numbers))
        feature, table = json.loads(label)[number]
        refuse(
            f"index {index} is out of range for the table {table!r}, which has {size} rows. The "
            f"ids of {feature!r} must lie in [0, {size})",
            IndexError,
        )
    return (ids + firsts).contiguous()


def _exported_ids(ids: Tensor, firsts: Tensor, rows: Tensor) -> Tensor:
    """An exported graph can't raise, so send a bad id where the runtime's own lookup refuses it."""
    return torch.where((ids >= 0) & (ids < rows), ids + firsts, 2**62)


def _have_bad_offsets(offsets: Tensor, counts: Tensor) -> Tensor:
    """Tell which tables do, given a row of offsets and a number of ids for each."""
    return are_bad(torch.cat([offsets, counts[:, None]], 1))


def _exported_offsets(offsets: Tensor, firsts: Tensor, counts: Tensor) -> Tensor:
    """Like `_exported_ids`: for bad offsets, look the table's first id up out of range."""
    places = _have_bad_offsets(offsets, counts) * 2**62
    return offsets + firsts[places + torch.arange(len(firsts), device=firsts.device)][:, None]


def _checked_offsets(
    offsets: Tensor, firsts: Tensor, counts: Tensor, _: Tensor, label: str
) -> Tensor:
    if (bad := _have_bad_offsets(offsets, counts)).any():
        number = int(bad.nonzero()[0])
        shown = offsets[number, :10].tolist() + ["..."] * (offsets.shape[1] > 10)
        refuse(
            f"the offsets of {json.loads(label)[number][0]!r} are {shown}, for "
            f"{int(counts[number])} ids. They must start at 0, never go down, and not exceed the "
            "number of ids"
        )
    return offsets + firsts[:, None]


def _operator(
    name: str, check: Callable[..., Tensor], exported: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Callable[..., Tensor]:
    """Make a check that reads values into an operator, which a compiled graph calls as it is."""
    _library.define(
        f"{name}(Tensor values, Tensor firsts, Tensor sizes, Tensor numbers, str label) -> Tensor"
    )
    _library.impl(name, check, "CompositeExplicitAutograd")
    _library.impl(
        name, lambda values, *_: values.new_empty(values.shape, dtype=torch.int64), "Meta"
    )
    operator = getattr(torch.ops.leanstep, name).default

    def call(*arguments: Any) -> Tensor:
        if is_exporting():
            return exported(*arguments[:3])
        return (operator if is_observed() or arguments[0].is_meta else check)(*arguments)

    return call


_library = torch.library.Library("leanstep", "FRAGMENT")
shift_ids = _operator("shift_ids", _checked_ids, _exported_ids)
shift_offsets = _operator("shift_offsets", _checked_offsets, _exported_offsets)
