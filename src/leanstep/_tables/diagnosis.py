"""Works out why a table's gradient is dense, and what would repair that without changing the loss.

There are two kinds of evidence: the operators that were given the table with gradients on, and what
the gradient does to most rows, which few batches can have looked up.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._tables.costs import Use

_ROWS_SAMPLED = 256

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

_L2 = Diagnosis("an L2 penalty on the whole table in the loss", f"Take it {_DECAY}")
_OCCASIONAL_L2 = Diagnosis(
    "an L2 penalty on the whole table in the loss of some steps",
    f"For just those steps, take it {_DECAY}",
)
_PERHAPS_SQUARED = Diagnosis(
    "a penalty on the whole table's L2 norm in the loss",
    f"If the norm is not squared, nothing cheaper is equal. If it is, take it {_DECAY}",
)
_UNSQUARED = Diagnosis(
    "a penalty on the whole table's norm, not squared, in the loss",
    f"Its pull depends on every row, so no fixed weight decay equals it. {_NO_REPAIR}",
)
_CHANGING_L2 = Diagnosis(
    "an L2 penalty on the whole table, whose strength a schedule or clipping changes at each step",
    "Weight decay can follow the schedule of a squared norm, if you set it in the table's group "
    f"before each step, but it is never clipped. Otherwise, {_ACCEPT}",
)
_ROW_NORMS = Diagnosis("a penalty on the norm of each of the table's rows in the loss", _NO_REPAIR)
_L1 = Diagnosis("an L1 penalty on the whole table in the loss", _NO_REPAIR)
_OTHER_PENALTY = Diagnosis("a penalty on the whole table in the loss ({operator})", _NO_REPAIR)
_ZERO_PENALTY = Diagnosis(
    "a penalty on the whole table ({operator}) whose coefficient is zero",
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
        factor: For `_L2`, the gradient divided by the weights.
        norm: For `_L2`, the norm of the whole table.
        tolerance: The relative error that rounding may have left in those.
    """

    step: int
    is_zero: bool = False
    penalty: Diagnosis | None = None
    factor: float = 0.0
    norm: float = 0.0
    tolerance: float = 0.0


def sample(step: int, weights: Tensor, grad: Tensor) -> Sample:
    stride, eps = max(1, len(weights) // _ROWS_SAMPLED), torch.finfo(grad.dtype).eps
    w, g = (t[::stride].detach().cpu().double()[..., None].flatten(1) for t in (weights, grad))
    trained = w.any(1)  # A penalty leaves no trace on a row of zeros.
    w, g = (w[trained], g[trained]) if trained.any() else (w, g)
    if g.any(1).double().mean() < 0.5:
        return Sample(step, is_zero=True)

    def fits(expected: Tensor) -> bool:
        close = (g - expected).norm(dim=1) < max(1e-4, 2 * eps) * g.norm(dim=1)
        return bool(close.double().mean() > 0.25)

    along_w, along_sign = ((g * d).sum(1) / d.square().sum(1) for d in (w, w.sign()))
    if (factor := float(along_w.nanmedian())) > 0 and fits(factor * w):
        pieces = weights.detach().split(max(1, 2**18 // w.shape[1]))
        norm = math.hypot(*(float(piece.cpu().double().norm()) for piece in pieces))
        return Sample(step, False, _L2, factor, norm, max(4 * eps, 1e-12))
    if along_sign.nanmedian() > 0 and fits(along_sign.nanmedian() * w.sign()):
        return Sample(step, penalty=_L1)
    is_radial = w.shape[1] > 1 and factor > 0 and fits(along_w[:, None] * w)
    return Sample(step, penalty=_ROW_NORMS if is_radial else None)


def diagnose(samples: Sequence[Sample], uses: Collection[Use], *, is_kept: bool) -> Diagnosis:
    """Judge by some steps' samples, and by the `uses` that led to the last of them.

    `is_kept` says whether that gradient was the same tensor as the one before.
    """
    last = samples[-1]
    if last.penalty is not None:
        return _which_l2(samples) if last.penalty is _L2 else last.penalty
    partial = [use.operator for use in uses if not use.is_whole or use.operator.endswith(_LOOKUPS)]
    uses = [use for use in uses if use.is_whole and not use.operator.endswith(_LOOKUPS)]
    whole = [use.operator for use in uses]
    # A norm alone may well be for a log, so any other use is the likelier cause.
    others = [use.operator for use in uses if not (use.operator in _OF_PENALTIES or use.is_square)]
    products = [name for name in others if name.endswith(_PRODUCTS)]
    if sparse := [use.operator for use in uses if use.with_sparse]:
        found, operators = _PROPAGATION, sparse
    elif others:
        found, operators = _BEFORE_LOOKUP if last.is_zero else _EVERY_ROW, products or others
    elif partial and (last.is_zero or not whole):
        found, operators = _INDEXED, partial
    elif whole:
        found, operators = _ZERO_PENALTY if last.is_zero else _OTHER_PENALTY, whole
    else:
        return _KEPT if is_kept and last.is_zero else _UNSEEN
    return found._replace(cause=found.cause.format(operator=f"`{operators[0]}`"))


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
