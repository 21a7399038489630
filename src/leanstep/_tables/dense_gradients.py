"""Notices a table that was made sparse but gets dense gradients, and works out the likely cause."""

import collections
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from leanstep._torch import is_ordinary

if TYPE_CHECKING:
    from leanstep._tables.guard.aliases import Census
    from leanstep._tables.table import Table

# A smaller table's dense step costs no more than a sparse one.
_SMALLEST = 2**18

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
    "a lookup such as weight[ids] or index_select, or an old dense gradient that "
    "zero_grad(set_to_none=False) keeps",
    "Call the module or leanstep.gather(weight, ids), and let zero_grad set gradients to None",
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


def is_table_module(module: nn.Module) -> bool:
    """Tell whether a module is one of torch's tables or of ours, with a `sparse` attribute."""
    ours = any(cls.__module__.startswith("leanstep.") for cls in type(module).__mro__)
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) or (
        ours and hasattr(module, "sparse")
    )


def table_weights(module: nn.Module) -> list[Tensor]:
    """Return a table module's tables. A subclass of torch's may hold dense layers besides."""
    is_torchs = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return [param for name, param in module.named_parameters() if name == "weight" or not is_torchs]


class DenseGradients:
    """One optimizer's record of them.

    An optimizer is given only parameters. So it searches for their modules, once, when a big
    matrix has had a few dense steps.

    Attributes:
        causes: What was found for each table that the user has been told of.
    """

    def __init__(self) -> None:
        self.causes: weakref.WeakKeyDictionary[Table, Diagnosis] = weakref.WeakKeyDictionary()
        self._modules: list[weakref.ref[nn.Module]] | None = None

    @staticmethod
    def record_for(param: Tensor) -> collections.deque[int] | None:
        """Return a new table's `dense_steps`: None, unless dense steps could be a waste."""
        big = param.dim() == 2 and param.numel() >= _SMALLEST and is_ordinary(param)
        return collections.deque(maxlen=_DENSE_STEPS) if big and not param.is_complex() else None

    def note(self, table: "Table", grad: Tensor, census: "Census") -> Diagnosis | None:
        """Count a dense step of a table whose rows are current. Diagnose it if it is a waste."""
        steps = table.dense_steps
        assert steps is not None
        steps.append(table.count.value)
        if len(steps) < _DENSE_STEPS or steps[-1] - steps[0] >= _OUT_OF:
            return None
        table.dense_steps = None
        if table.home is None and not any(p is table.param for p in self._sparse_params(census)):
            return None
        with torch.no_grad():
            self.causes[table] = _diagnose(table.columns.weights, grad)
        return self.causes[table]

    def _sparse_params(self, census: "Census") -> Iterator[Tensor]:
        if self._modules is None:
            self._modules = list(
                map(weakref.ref, filter(is_table_module, census.instances(nn.Module)))
            )
        for reference in self._modules:
            if (module := reference()) is not None and getattr(module, "sparse", False):
                yield from table_weights(module)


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
