"""Checks each kernel, before its first use on a device, against the portable back end.

A tiny copy of the task at hand, with the same rule, flags, dtype and width, is run both ways.
Nothing of the user's is touched, the random number generators included.
"""

import itertools
import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from leanstep._backends.base import HALF, Backlog, Bags, Columns, Groups, Selection
from leanstep._backends.gpu import grouping
from leanstep._backends.gpu.program import Variant, lower
from leanstep._backends.gpu.tasks import Elements, Flat, Rows
from leanstep._history import History, Replay, layout
from leanstep._rules.rule import Drift, Idle, Kind, Span
from leanstep._rules.tape import Update

_HOST = torch.device("cpu")
_STEPS = layout.BLOCK * 2 + 3  # of the made-up history

_verdicts: dict[tuple[Variant, torch.device], bool] = {}


def passes(task: Elements | Rows, variant: Variant) -> bool:
    """Tell whether the task's kernel can be trusted. Warn the first time that it can't."""
    key = (variant, task.device)
    if key not in _verdicts:
        fault = _find_fault(task)
        _verdicts[key] = fault is None
        if fault is not None:
            warnings.warn(
                f"leanstep: the Triton kernel {variant.mode!r} for {variant.dtype} on "
                f"{task.device} failed its self-check: {fault}. The portable back end takes its "
                "place, so results are right but slower. LEANSTEP_BACKEND=portable skips the "
                "attempt.",
                RuntimeWarning,
                stacklevel=2,
            )
    return _verdicts[key]


def _find_fault(task: Elements | Rows) -> str | None:
    reference, expected = _miniature(task, _HOST)
    reference.run_portably()
    trial, found = _miniature(task, task.device)
    try:
        trial.launch(lower(task.variant))
        found = [tensor.cpu() for tensor in found]
    except Exception as error:  # No C compiler, an old driver or GPU, another Triton, ...
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        return f"it raised {cause!r}"
    if not all(map(_agree, found, expected)):
        return "its results differ from the portable back end's"
    return None


def _agree(found: Tensor, expected: Tensor) -> bool:
    if expected.dtype is torch.uint8:  # A last bit in float32 can tip the rounding.
        return bool(((found.int() - expected.int()).abs() <= 1).all())
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    slack = (1e-11 if expected.dtype == torch.float64 else 4e-6) * largest
    ulp = 0.0
    if expected.dtype in HALF:
        ulp = torch.finfo(expected.dtype).eps
        slack += ulp * torch.finfo(expected.dtype).smallest_normal
    return torch.allclose(found.double(), expected.double(), ulp, slack, equal_nan=True)


def _miniature(task: Elements | Rows, device: torch.device) -> tuple[Elements | Rows, list[Tensor]]:
    """Make a tiny task of the same variant, always with the same numbers. List its tensors too."""
    variant, program = task.variant, lower(task.variant)
    generator = torch.Generator(_HOST).manual_seed(0)
    made: list[Tensor] = []

    def uniform(shape: tuple[int, ...], dtype: torch.dtype, low: float, high: float) -> Tensor:
        numbers = torch.empty(math.prod(shape) + 1, dtype=torch.float64, device=_HOST)
        numbers = numbers.uniform_(low, high, generator=generator).to(device, dtype)
        made.append(numbers)
        return (numbers[:-1] if variant.aligned else numbers[1:]).view(shape)

    if isinstance(task, Elements):
        sizes = (program.columns + 37, 5, program.columns)  # Whole tiles, and parts of them.
        flat = Flat([_table(task.flat.tables[0], variant, (size,), uniform) for size in sizes])
        grads = [uniform((size,), variant.dtype, -1, 1) for size in sizes]
        return Elements(_enlarged(task.update), flat, grads, task.aligned), made

    count = program.rows + 2  # Enough for two programs.
    table = _table(task.tables[0], variant, (count + 1, variant.width), uniform)
    rows: Selection = Groups(torch.arange(count, 0, -1, device=device), [0], [count], None)
    runs, backlog, bags, listed = None, None, None, count
    if task.mode in ("whole", "sum"):
        rows, listed = [range(table.rows)], table.rows
    if task.runs is not None:
        ids = torch.arange(listed + 3, device=device) % listed
        runs, listed = grouping.group("self-check", [ids], [listed]).plan, len(ids)
    if task.backlog is not None:
        history = task.backlog.history
        history = _replay(history) if isinstance(history, Replay) else _history(variant.dtype)
        ages = torch.arange(table.rows, dtype=torch.int32, device=device) ** 3 % history.steps
        # The rows that a step lists have been replayed already.
        ages *= task.mode != "update" or isinstance(history, History)
        table.stamps, backlog = history.steps - ages, Backlog(history, task.backlog.catch_up)
        made.append(table.stamps)
    values = uniform((listed, variant.width), variant.values, -1, 1)
    if task.bags is not None:
        edges = torch.arange(count + 1, device=device)
        edges[1] = 0  # An empty bag, and one of two.
        weights = None if task.bags.weights is None else uniform((count,), variant.values, -1, 1)
        bags, values = Bags(edges, weights), values.zero_()
    update, min_age = task.update and _enlarged(task.update), min(task.min_age, 2)
    return Rows(task.mode, update, [table], rows, [values], runs, backlog, min_age, bags), made


def _enlarged(update: Update) -> Update:
    """Enlarge tiny scalars. A warm-up's first learning rate would hide any fault in the update."""
    scalars = update.of_table(0).scalars
    return Update(update.tape, [math.copysign(1e-2, x) if abs(x) < 1e-4 else x for x in scalars])


def _table(
    like: Columns, variant: Variant, shape: tuple[int, ...], uniform: Callable[..., Tensor]
) -> Columns:
    """Weights so small that an update shows, and state for which no rule is ill-conditioned."""
    state = [
        uniform(
            shape if kind is Kind.ELEMENT else shape[:1],
            tensor.dtype,
            *((0x70, 0x7E) if tensor.dtype is torch.uint8 else (0.25, 0.5)),
        )
        for tensor, kind in itertools.zip_longest(like.tensors[1:], variant.tape.kinds[1:])
    ]
    table = Columns(uniform(shape, like.dtype, -0.01, 0.01), state, like.layout.formats[1:])
    table.noise = 2**32 - 7
    return table


def _replay(like: Replay) -> Replay:
    replay = Replay(like.tape, None)
    latest = like.scalars()[-1].tolist() if like.steps else [0.5] * like.scalars().shape[1]
    for count in range(4):
        replay.advance(_enlarged(Update(like.tape, latest)), count)
    return replay


def _history(dtype: torch.dtype) -> History:
    history = History(layout.LONGEST_PANEL, double=dtype == torch.float64)
    for step in range(_STEPS):
        span = Span(0.999, -1e-3, 1e-3, 0.9, 0.99, 0.98)
        history.advance(Idle(span, Drift(1e-3, 0.995, 10.0 ** -(step // 50))))
    return history
