"""Tells the user why an incremental save has written tables whole: once for each cause."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leanstep._checkpoint.location import Location
from leanstep._tables.costs import SMALLEST_TOLD_OF
from leanstep._warnings import warn_dense_cost

UNSEEN = (
    "no optimizer of leanstep's trains it with sparse gradients. Call leanstep.sparsify(model), "
    "and use one from leanstep.optim"
)
ELSEWHERE = "the save that it would build on is not kept at this path. Keep to one path"
LOADED = "it was replaced, or loaded without its optimizer, or in another size or dtype"
UNLIKE = "its name, its dtype or the state that is saved with it has changed"
OTHER_RANK = "another rank can't tell which of its rows have changed"
REPLAYED = (
    "its steps have no closed form, so a load would have to replay them on every row. Use AdamW "
    "in place of an L2 weight_decay, or lazy=True"
)
TOO_MANY = "so many rows or steps have come since the last save. Save more often"

#: For each table that has had an incremental save, the causes that the user has been told.
_TOLD: Any = WeakIdKeyDictionary()

#: For each table that has been loaded from a chain, where that is.
_LOADED_FROM: Any = WeakIdKeyDictionary()


def note_load(params: Iterable[Tensor], path: Location) -> None:
    _LOADED_FROM.update(dict.fromkeys(params, str(path)))


def tell(causes: Mapping[Tensor, str | None], names: Mapping[Tensor, str], path: Location) -> None:
    """Warn of the tables that have a cause. The first save of a new run needs none to be whole."""
    untold: dict[str, list[Tensor]] = {}
    for param, cause in causes.items():
        is_first = param not in _TOLD and _LOADED_FROM.get(param) != str(path)
        if cause is not None and not is_first and cause not in _TOLD.get(param, ()):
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
