"""Notices a table that was made sparse but gets dense gradients, and works out the likely cause."""

import collections
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._tables import modules
from leanstep._tables.binding import Binding, TableBinding
from leanstep._tables.costs import SMALLEST_TOLD_OF

# The user is told when so many of so many steps in a row were dense.
_DENSE_STEPS, _OUT_OF = 3, 32

_ROWS_SAMPLED = 256


class Diagnosis(NamedTuple):
    """Why a gradient is dense.

    Attributes:
        decay: For an L2 penalty, the `weight_decay` that adds the same gradient.
    """

    cause: str
    repair: str
    decay: float | None = None


_L2 = Diagnosis(
    "an L2 penalty on the whole table in the loss",
    "Take it out of the loss, and give the table's group weight_decay={decay} instead. That is "
    "equal in SGD, Adam, Adagrad, RMSprop and Adadelta, but not where decay is decoupled, as in "
    "AdamW",
)
_L1 = Diagnosis(
    "an L1 penalty on the whole table in the loss",
    "Penalise only the rows that the batch looked up, or use Ftrl's l1. Both give other results",
)
_INDEXED = Diagnosis(
    "a lookup such as a slice or torch.gather, or an old dense gradient that "
    "zero_grad(set_to_none=False) keeps",
    "Call the module or use weight[ids], and let zero_grad set gradients to None",
)
_EVERY_ROW = Diagnosis(
    "a use of every row in the loss, such as a tied softmax or scoring against all rows",
    "Score a sample of the rows, or untie the weights. To accept the cost, set sparse=False",
)


def _diagnose(weights: Tensor, grad: Tensor) -> Diagnosis:
    """Judge by what a dense gradient does to most rows, which few batches can have looked up."""
    step = max(1, len(weights) // _ROWS_SAMPLED)
    w, g = (tensor[::step].detach().cpu().double() for tensor in (weights, grad))
    trained = w.any(1)  # A penalty leaves no trace on a row of zeros.
    w, g = (w[trained], g[trained]) if trained.any() else (w, g)
    if g.any(1).double().mean() < 0.5:
        return _INDEXED
    for found, direction in ((_L2, w), (_L1, w.sign())):
        factors = (g * direction).sum(1) / direction.square().sum(1)
        factor = factors.nanmedian()
        fitting = (g - factor * direction).norm(dim=1) < 0.02 * g.norm(dim=1)
        if factor > 0 and fitting.double().mean() > 0.25:
            return found._replace(decay=float(factor) if found is _L2 else None)
    return _EVERY_ROW


class DenseGradients:
    """One optimizer's record of them.

    Attributes:
        causes: What was found for each table that the user has been told of.
    """

    def __init__(self) -> None:
        self.causes: weakref.WeakKeyDictionary[Binding, Diagnosis]
        self.causes = weakref.WeakKeyDictionary()
        self._steps: dict[int, collections.deque[int] | None] = {}  # by the parameter's id

    def note(self, binding: TableBinding, grad: Tensor) -> Diagnosis | None:
        """Count a dense step of a table whose rows are current. Diagnose it if it is a waste."""
        param, key = binding.param, id(binding.param)
        if param.dim() != 2 or param.numel() < SMALLEST_TOLD_OF or not binding.is_plain:
            return None
        if (steps := self._steps.setdefault(key, collections.deque(maxlen=_DENSE_STEPS))) is None:
            return None
        steps.append(binding.count.value)
        if len(steps) < _DENSE_STEPS or steps[-1] - steps[0] >= _OUT_OF:
            return None
        self._steps[key] = None
        if binding.table.index is None and key not in modules.sparse_modules():
            return None
        self.causes[binding] = _diagnose(binding.columns.weights, grad)
        return self.causes[binding]


def messages(caller: str, found: Sequence[tuple[torch.Size, Diagnosis]]) -> dict[str, str]:
    """Return a warning for each cause, given tables' shapes and what was found for them."""
    texts = {}
    for cause, repair in dict.fromkeys(diagnosis[:2] for _, diagnosis in found):
        alike = [(shape, diagnosis) for shape, diagnosis in found if diagnosis.cause == cause]
        largest = tuple(max((shape for shape, _ in alike), key=torch.Size.numel))
        which = (
            f"a sparse table of shape {largest} gets"
            if len(alike) == 1
            else f"{len(alike)} sparse tables, the largest of shape {largest}, get"
        )
        decays = list(dict.fromkeys(f"{diagnosis.decay or 0:.3g}" for _, diagnosis in alike))
        decay = " or ".join(decays) + " (leanstep.summary says which)" * (len(decays) > 1)
        texts[cause] = (
            f"{caller}: {which} dense gradients, so each step updates every row. The likely cause "
            f"is {cause}. {repair.format(decay=decay)}."
        )
    return texts
