"""Works out why a table's gradient is dense, and what would repair that without changing the loss.

There are two kinds of evidence: the operators that were given the table with gradients on, and what
the gradient does to most rows, which few batches can have looked up. A slice that has a penalty of
its own, such as one table of a collection, is judged apart from the rest.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._tables.costs import Use

_ROWS_SAMPLED = 256

# In a narrower table, a batch's gradient may point along a row by chance.
_WIDE_ENOUGH = 8

_PRODUCTS = ("mm", "mv", "matmul", "linear", "dot", "cdist", "euclidean_dist")
_LOOKUPS = ("embedding", "embedding_bag", "index", "index_select", "gather", "take")
_OF_PENALTIES = {"aten.pow", "aten.abs", "aten.norm", "aten.linalg_vector_norm", "aten.sum"}


class Diagnosis(NamedTuple):
    """Why a gradient is dense.

    Attributes:
        decay: For an L2 penalty, the `weight_decay` that adds the same gradient.
    """

    cause: str
    repair: str
    decay: float | None = None


_ACCEPT = "to accept the cost, set sparse=False, or for a bare parameter, don't name it"
_NO_REPAIR = f"No cheaper form has the same objective: {_ACCEPT}"
_DECAY = (
    "out of the loss, and give the table's group weight_decay={decay} instead, on top of any that "
    "it has. That is equal in SGD, Adam, Adagrad, RMSprop and Adadelta, unless gradients are "
    "clipped, but not where decay is decoupled, as in AdamW"
)
_SEPARATE = (
    "The parameter's other rows don't all show that penalty, so first give these a parameter of "
    "their own (in an EmbeddingCollection, a collection of their own), in a group of its own"
)

_L2 = Diagnosis("an L2 penalty on {rows} in the loss", f"Take it {_DECAY}")
_OCCASIONAL_L2 = Diagnosis(
    "an L2 penalty on {rows} in the loss of some steps",
    f"For just those steps, take it {_DECAY}",
)
_PERHAPS_SQUARED = Diagnosis(
    "a penalty on the L2 norm of {rows} in the loss",
    f"If the norm is not squared, nothing cheaper is equal. If it is, take it {_DECAY}",
)
_UNSQUARED = Diagnosis(
    "a penalty on the norm of {rows}, not squared, in the loss",
    f"Its pull depends on every row, so no fixed weight decay equals it. {_NO_REPAIR}",
)
_CHANGING_L2 = Diagnosis(
    "an L2 penalty on {rows}, whose strength a schedule or clipping changes at each step",
    "Weight decay can follow the schedule of a squared norm, if you set it in the table's group "
    f"before each step, but it is never clipped. Otherwise, {_ACCEPT}",
)
_ROW_NORMS = Diagnosis("a penalty on the norm of each row of {rows} in the loss", _NO_REPAIR)
_L1 = Diagnosis("an L1 penalty on {rows} in the loss", _NO_REPAIR)
_OTHER_PENALTY = Diagnosis("a penalty on {rows} in the loss ({operator})", _NO_REPAIR)
_ZERO_PENALTY = Diagnosis(
    "a penalty on {rows} ({operator}) whose coefficient is zero",
    "Leave the term out of the loss while its coefficient is zero, which changes no result",
)
_PROPAGATION = Diagnosis(
    "a product of a sparse matrix and the whole table ({operator}), as in graph propagation",
    "For the same results, look up only the rows that the batch can reach, and multiply those by "
    f"that part of the matrix. If it reaches most rows, then {_ACCEPT}",
)
_BEFORE_LOOKUP = Diagnosis(
    "an operation on the whole table ({operator}), of whose result the loss uses only some rows",
    "For the same results, look up the rows that it needs first, and compute on those. If it needs "
    f"most of them, as graph propagation may, then {_ACCEPT}",
)
_EVERY_ROW = Diagnosis(
    "a use of the whole table in the loss ({operator}), such as a tied softmax, scoring against "
    "all rows or graph propagation",
    _NO_REPAIR,
)
_INDEXED = Diagnosis(
    "a lookup whose gradient torch makes dense ({operator}), such as a slice, torch.gather or a "
    "lookup in a view of the table",
    "For the same results, call the module or use weight[ids] first, and index what that returns",
)
_KEPT = Diagnosis(
    "an old dense gradient that zero_grad(set_to_none=False) keeps",
    "Let zero_grad set gradients to None",
)
STATE_BY_ROWS = Diagnosis(
    "state that is kept for each row, in a LoRA matrix that has a column for each id",
    "Give it an optimizer with state for each element, in 32 or 16 bits, such as AdamW",
)
_UNSEEN = Diagnosis(
    "something other than the loss, such as a hook, an edit of `.grad`, a compiled function or a "
    "wrapper for distributed training",
    "In compiled code, look rows up with F.embedding(ids, weight, sparse=True). Have anything else "
    f"leave the rows outside the batch alone. Otherwise, {_ACCEPT}",
)


class Sample(NamedTuple):
    """What one dense gradient does to most rows.

    Attributes:
        is_zero: Whether it leaves them alone.
        penalty: The penalty that it fits, if any.
        rows: The rows that have that penalty, unless all do.
        has_gaps: Whether some of those don't have it.
        factor: For `_L2`, the gradient divided by the weights.
        norm: For `_L2`, the norm of the table, or of the slice that has the penalty.
        tolerance: The relative error that rounding may have left in those.
        saw_uses: Whether any use was known. None is before an optimizer's first step.
    """

    step: int
    is_zero: bool = False
    penalty: Diagnosis | None = None
    rows: range | None = None
    has_gaps: bool = False
    factor: float = 0.0
    norm: float = 0.0
    tolerance: float = 0.0
    saw_uses: bool = False


def _is_penalty(use: Use) -> bool:
    if use.span is not None and use.operator == "aten.sum":  # That pools a slice's rows.
        return False
    return use.operator in _OF_PENALTIES or use.is_square


def _is_computed_slice(use: Use) -> bool:
    return len(use.span or ()) > 1 and not use.operator.endswith((*_LOOKUPS, "aten.sum"))


def sample(step: int, weights: Tensor, grad: Tensor, uses: Collection[Use]) -> Sample:
    """Judge each stretch of rows that the penalties among the `uses` treat alike."""
    weights, grad = (tensor.detach()[..., None].flatten(1) for tensor in (weights, grad))
    everything = range(len(weights))
    # A penalty on a slice may begin with any operator, as `(0.1 * view).square()` does.
    reach = {use.span or everything for use in uses if _is_penalty(use)}
    spans = reach | {use.span for use in uses if use.span and _is_computed_slice(use)}
    cuts = sorted({0, len(weights)}.union(*((span.start, span.stop) for span in spans)))
    stretches = list(itertools.starmap(range, itertools.pairwise(cuts)))
    suspects = {rows for rows in stretches if any(rows.start in span for span in spans)}
    parts = {r: _sample_rows(step, weights, grad, r, is_suspect=r in suspects) for r in stretches}
    penalised = [rows for rows, part in parts.items() if part.penalty is not None]
    if not penalised:
        within = [rows for rows in stretches if any(rows.start in span for span in reach)]
        within = within or stretches
        zeros = sum(len(rows) for rows in within if parts[rows].is_zero)
        return Sample(step, is_zero=2 * zeros > sum(map(len, within)))
    main = parts[max(penalised, key=len)]
    if all(
        part.penalty is main.penalty
        and not part.has_gaps
        and math.isclose(part.factor, main.factor, rel_tol=main.tolerance)
        for part in parts.values()
    ):
        return main._replace(rows=None, norm=math.hypot(*(part.norm for part in parts.values())))
    return main._replace(saw_uses=bool(uses))


def _sample_rows(
    step: int, weights: Tensor, grad: Tensor, rows: range, *, is_suspect: bool
) -> Sample:
    """Judge one stretch. If it `is_suspect`, a penalty is looked for even in a few of its rows."""
    weights, grad = weights[rows.start : rows.stop], grad[rows.start : rows.stop]
    eps, is_wide = torch.finfo(grad.dtype).eps, weights.shape[1] > 1
    trained, reached = weights.any(1), grad.any(1)  # A penalty leaves no trace on a row of zeros.
    ids = (trained & reached if trained.any() else reached).nonzero()[:, 0]
    share = len(ids) / (int(trained.sum()) or len(rows))
    nothing = Sample(step, is_zero=share < 0.5)
    if not len(ids) or (nothing.is_zero and not is_suspect):
        return nothing
    ids = ids[:: max(1, len(ids) // _ROWS_SAMPLED)]
    w, g = (tensor[ids].cpu().double() for tensor in (weights, grad))

    def close(g: Tensor, expected: Tensor) -> Tensor:
        return (g - expected).norm(dim=1) < max(1e-4, 2 * eps) * g.norm(dim=1)

    def fits(expected: Tensor) -> bool:
        # Rows in the batch have other gradients too. A single number would fit anything.
        return int(close(g, expected).sum()) > max(len(g) / 4, 0 if is_wide else 2)

    along_w, along_sign = ((g * d).sum(1) / d.square().sum(1) for d in (w, w.sign()))
    if (factor := float(along_w.nanmedian())) > 0 and fits(factor * w):
        norm, fitting, size = 0.0, [], max(1, 2**18 // w.shape[1])
        has_gaps = False
        for pieces in zip(weights.split(size), grad.split(size), strict=True):
            w, g = (piece.cpu().double() for piece in pieces)
            norm = math.hypot(norm, float(w.norm()))
            fitting.append(close(g, factor * w))
            # A row has another coefficient, or none, if it is pulled straight in by another amount.
            own = (g * w).sum(1, keepdim=True) / w.square().sum(1, keepdim=True)
            differs = (own[:, 0] / factor - 1).abs() > max(1e-3, 8 * eps)
            is_other = ~g.any(1) | (close(g, own * w) & differs & (w.shape[1] >= _WIDE_ENOUGH))
            is_clear = (factor * w).norm(dim=1) > torch.finfo(grad.dtype).tiny
            has_gaps = has_gaps or bool((is_other & is_clear).any())
        if has_gaps:
            first, last = torch.cat(fitting).nonzero()[[0, -1], 0].tolist()
            rows = rows[first : last + 1]
        return Sample(step, False, _L2, rows, has_gaps, factor, norm, max(4 * eps, 1e-12))
    penalty = None
    if along_sign.nanmedian() > 0 and fits(along_sign.nanmedian() * w.sign()):
        penalty = _L1 if is_wide or not nothing.is_zero else None
    elif is_wide and factor > 0 and fits(along_w[:, None] * w):
        penalty = _ROW_NORMS
    return nothing if penalty is None else Sample(step, False, penalty, rows, share < 1)


def diagnose(
    samples: Sequence[Sample], uses: Collection[Use], name: Callable[[range], str], *, is_kept: bool
) -> Diagnosis:
    """Judge by some steps' samples, and by the `uses` that led to the last of them.

    `name` puts rows into words. `is_kept` says whether the last gradient was the same tensor as the
    one before.
    """
    last = samples[-1]
    if last.penalty is not None:
        if last.rows is not None and last.saw_uses and not samples[0].saw_uses:
            samples = list(samples)[1:]  # That one couldn't tell where the slice lies.
        found = _which_l2(samples) if last.penalty is _L2 else last.penalty
        rows = None if last.rows is None else "some of " * last.has_gaps + name(last.rows)
        return _filled_in(found, rows)
    # A norm alone may well be for a log, so any other use is the likelier cause.
    penalties = [use for use in uses if _is_penalty(use)]
    uses = [use for use in uses if not _is_penalty(use)]
    partial = [use.operator for use in uses if not use.is_whole or use.operator.endswith(_LOOKUPS)]
    uses = [use for use in uses if use.is_whole and not use.operator.endswith(_LOOKUPS)]
    others = [use.operator for use in uses]
    products = [operator for operator in others if operator.endswith(_PRODUCTS)]
    if sparse := [use.operator for use in uses if use.with_sparse]:
        found, operators = _PROPAGATION, sparse
    elif others:
        found, operators = _BEFORE_LOOKUP if last.is_zero else _EVERY_ROW, products or others
    elif partial and (last.is_zero or not penalties):
        found, operators = _INDEXED, partial
    elif penalties:
        spans = dict.fromkeys(use.span for use in penalties)
        named = [name(span) for span in spans if span]
        rows = None if None in spans else " and ".join(named[:3] + ["others"] * (len(named) > 3))
        found = _ZERO_PENALTY if last.is_zero else _OTHER_PENALTY
        return _filled_in(found, rows, penalties[0].operator)
    else:
        return _KEPT if is_kept and last.is_zero else _UNSEEN
    return _filled_in(found, None, operators[0])


def _filled_in(found: Diagnosis, rows: str | None, operator: str = "") -> Diagnosis:
    """Complete the cause. If it lies in only some `rows`, keep the repair from the others."""
    cause = found.cause.format(rows=rows or "the whole table", operator=f"`{operator}`")
    if rows is None or found is _ZERO_PENALTY:
        return found._replace(cause=cause)
    if found.repair.endswith(_NO_REPAIR):
        return Diagnosis(cause, f"{_SEPARATE}. Then only they cost every row: {_ACCEPT}")
    decay = f"{found.decay or 0:.5g}"
    if found.decay is not None:
        cause += f", which adds {decay} times their weights to their gradient"
    then = found.repair[0].lower() + found.repair[1:].format(decay=decay)
    return Diagnosis(cause, f"{_SEPARATE}. Then {then}")


def _which_l2(samples: Sequence[Sample]) -> Diagnosis:
    """Tell `c * norm**2`, whose factor is constant, from `c * norm`, whose factor is `c / norm`."""
    fitting, last = [s for s in samples if s.penalty is _L2], samples[-1]

    def varies(values: list[float], tolerance: float = last.tolerance) -> bool:
        return max(values) > min(values) * (1 + tolerance)

    if varies([s.factor for s in fitting]):
        # Torch's own norm of so many elements is rounded far more than the factor is.
        change = max(s.norm for s in fitting) / min(s.norm for s in fitting) - 1
        is_unsquared = not varies([s.factor * s.norm for s in fitting], max(change / 2, 1e-4))
        return _UNSQUARED if is_unsquared else _CHANGING_L2
    if not varies([s.norm for s in fitting], 4 * last.tolerance):
        return _PERHAPS_SQUARED._replace(decay=last.factor)
    on_every_step = len(fitting) == last.step - samples[0].step + 1
    return (_L2 if on_every_step else _OCCASIONAL_L2)._replace(decay=last.factor)
