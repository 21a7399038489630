"""Tells the user why an incremental save has written tables whole: once for each cause."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leanstep._tables.costs import SMALLEST_TOLD_OF
from leanstep._warnings import warn_dense_cost

UNSEEN = (
    "no optimizer of leanstep's trains it with sparse gradients. Call leanstep.sparsify(model), "
    "and use one from leanstep.optim"
)
ELSEWHERE = "its last incremental save is not the last save at this path. Keep to one path"
OTHER_RANK = "another rank can't tell which of its rows have changed"
REPLAYED = (
    "its steps have no closed form, so a load would have to replay them on every row. Use AdamW "
    "in place of an L2 weight_decay, or lazy=True"
)
TOO_MANY = "so many rows or steps have come since the last save. Save more often"

#: For each table that has had an incremental save, the causes that the user has been told.
_TOLD: Any = WeakIdKeyDictionary()


def tell(causes: Mapping[Tensor, str | None], names: Mapping[Tensor, str]) -> None:
    """Warn of the tables that have a cause. A table's first save needs none to be whole."""
    untold: dict[str, list[Tensor]] = {}
    for param, cause in causes.items():
        if cause is not None and param in _TOLD and cause not in _TOLD[param]:
            untold.setdefault(cause, []).append(param)
        _TOLD.setdefault(param, set())
    for cause, params in untold.items():
        if sum(param.numel() for param in params) >= SMALLEST_TOLD_OF:
            for param in params:
                _TOLD[param].add(cause)
            others = f", like {len(params) - 1} more," * (len(params) > 1)
            warn_dense_cost(
                f"save: {names[params[0]]}{others} was written whole in spite of incremental=True, "
                f"because {cause}."
            )
