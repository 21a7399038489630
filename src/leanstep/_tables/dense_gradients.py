"""Notices a table that is sparse but gets dense gradients, or one that wasn't but could be."""

import collections
import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from leanstep._registry import BY_COLUMNS, SPARSIFIED, TABLE_MODULES, UNNAMED
from leanstep._tables import elements, gradient, modules, weight
from leanstep._tables.binding import Binding
from leanstep._tables.costs import SMALLEST_TOLD_OF, Costs
from leanstep._tables.diagnosis import STATE_BY_ROWS, Diagnosis, Sample, diagnose, sample

# The user is told when so many of so many steps in a row were dense.
_DENSE_STEPS, _OUT_OF = 3, 32

# A parameter looks like a table if a gradient reaches no more than this share of its rows.
_MOST_LOOKED_UP = 0.25

_TIED = "the loss reaches most of its rows, as a tied softmax does. No cheaper form is equal"


class DenseGradients:
    """One optimizer's record of them.

    Attributes:
        causes: What was found for each table that the user has been told of.
    """

    def __init__(self, costs: Costs) -> None:
        self.causes: weakref.WeakKeyDictionary[Binding, Diagnosis]
        self.causes = weakref.WeakKeyDictionary()
        self._costs = costs
        # These go by the parameter's id.
        self._judged: set[int] = set()
        self._samples: dict[int, collections.deque[Sample]] = {}
        self._last: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def note(self, binding: Binding, grad: Tensor) -> Diagnosis | None:
        """Count a dense step of a parameter whose rows are current. Diagnose a wasteful one."""
        param, table, key = binding.param, binding.table, id(binding.param)
        if table is None:
            is_marked = UNNAMED in param.__dict__ or SPARSIFIED in param.__dict__
            is_new = is_marked and key not in self._judged and type(param) is Parameter
            if is_new and param.numel() >= SMALLEST_TOLD_OF:
                self._point_out(param, grad)
            return None
        if key in self._judged or param.numel() < SMALLEST_TOLD_OF or not binding.is_plain:
            return None
        weights, uses = binding.columns.weights, self._costs.uses(table.weights)
        if binding.is_flattened:
            weights, grad = (tensor.view(param.shape).t() for tensor in (weights, grad))
            uses = [use._replace(span=None) for use in uses]  # Those count elements, not ids.
        samples = self._samples.setdefault(key, collections.deque(maxlen=_DENSE_STEPS))
        samples.append(sample(binding.count.value, weights, grad, uses))
        is_kept, self._last[key] = self._last.get(key) is param.grad, param.grad  # type: ignore[assignment]
        if len(samples) < _DENSE_STEPS or samples[-1].step - samples[0].step >= _OUT_OF:
            return None
        self._judged.add(key)
        if table.index is None and not modules.is_meant_to_be_sparse(param):
            return None
        found = diagnose(samples, uses, functools.partial(_name_rows, param), is_kept=is_kept)
        if BY_COLUMNS in vars(param) and not elements.can_hold(binding.encodings):
            found = STATE_BY_ROWS
        self.causes[binding] = found
        return found

    def _point_out(self, param: Tensor, grad: Tensor) -> None:
        """Judge a parameter that is not yet a table, by its first gradient other than zero."""
        by_rows = grad.t() if BY_COLUMNS in vars(param) else grad
        if not (reached := int(by_rows[..., None].flatten(1).any(1).sum())):
            return
        self._judged.add(id(param))
        is_looked_up, shape = reached <= _MOST_LOOKED_UP * len(by_rows), tuple(param.shape)
        if gradient.is_sparsified(param):
            if fallback := weight.why_not_a_weight(param):
                why = ". ".join(fallback) if is_looked_up else _TIED
                self._costs.warn(why, f"A table of shape {shape} stays dense, because {why}.")
        elif is_looked_up:
            name = getattr(param, UNNAMED)
            self._costs.warn(
                f"the parameter {name}",
                f"Each step updates all {len(param):,} rows of the parameter {name!r}, though its "
                f"gradient reached only {reached:,}. If it is looked up with [ids], F.embedding or "
                f"index_select, leanstep.sparsify(model, {name!r}) gives the same results at the "
                "cost of those rows.",
            )


def _name_rows(param: Tensor, rows: range) -> str:
    """Say which rows of a parameter these are, and which table if they are one of a collection."""
    text = f"rows {rows.start:,} to {rows.stop - 1:,}"
    for module in list(TABLE_MODULES.values()):
        tables_in = getattr(module, "_tables_in", None)
        if tables_in is not None and (name := tables_in(param).get(rows)) is not None:
            shape = (len(rows), *param.shape[1:])
            return f"{text} (the collection's table {name!r}, of shape {shape})"
    return text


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
        decays = list(dict.fromkeys(f"{diagnosis.decay or 0:.5g}" for _, diagnosis in alike))
        decay = " or ".join(decays) + " (leanstep.summary says which)" * (len(decays) > 1)
        texts[cause] = (
            f"{caller}: {which} dense gradients, so each step updates every row. The likely cause "
            f"is {cause}. {repair.format(decay=decay)}."
        )
    return texts
