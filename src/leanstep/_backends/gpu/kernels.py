"""The Triton kernels. They serve every rule and dtype, by playing a `KernelSpec`.

Each takes a *job*: int64s on the device. It holds the number of tables, each one's first program,
each one's *record*, and then whatever the records point to. Passing addresses that way lets one
launch cover any number of tensors, keeps scalars in float64, and gives Triton no sizes on which to
specialise. Every offset into a table is 64 bits wide.
"""

import triton
import triton.language as tl

from leanstep._backends.gpu import history
from leanstep._backends.gpu.player import constant, load, play, store

# A record starts with the number of elements, rows or bags; the key for rounding; and where in the
# job its scalars are. It ends with the addresses of the tensors and of the values.
_COUNT, _KEY, _SCALARS, _DENSE_FIELDS = map(tl.constexpr, range(4))

# Between those, a record for rows has these. The rows are at `ids`, or if that is 0 they are a
# range from `start`. For `order` and `edges`, see grouping.py. `past` is where in the job the
# history's words are, or else a replay's: its mask for ages, its scalars a step, and its keys.
_IDS, _START, _ORDER, _EDGES, _WEIGHTS, _STAMPS, _MIN_AGE, _NEW_STAMP, _PAST, _ROW_FIELDS = map(
    tl.constexpr, range(3, 13)
)
ROW_FIELDS: int = _ROW_FIELDS.value


@triton.jit
def _find(job: tl.tensor, FIELDS: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """Return this program's record, its number among the table's, the tensors and the scalars."""
    program, count = tl.program_id(0).to(tl.int64), tl.load(job)
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) >> 1
        before = tl.load(job + 1 + middle) <= program
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    record = job + 1 + count + low * (FIELDS + len(P.stored))
    tensors: tl.tuple = ()
    for i in tl.static_range(len(P.stored)):
        pointer = tl.load(record + (FIELDS + i)).to(tl.pointer_type(P.stored[i]))
        if P.aligned:
            pointer = tl.multiple_of(pointer, 16)
        tensors += (pointer,)
    scalars = (job + tl.load(record + _SCALARS)).to(tl.pointer_type(tl.float64))
    return record, program - tl.load(job + 1 + low), tensors, scalars


@triton.jit
def over_elements(job: tl.tensor, P: tl.constexpr) -> None:
    """Step one tile of one of many flat tables."""
    record, number, tensors, scalars = _find(job, _DENSE_FIELDS, P)
    size, key, start = tl.load(record + _COUNT), tl.load(record + _KEY), number * P.columns
    index = start + tl.arange(0, P.columns)
    if start + P.columns <= size:  # Only without a mask are loads and stores vectorised.
        _step_tile(P, tensors, scalars, key, index, None)
    else:
        _step_tile(P, tensors, scalars, key, index, index < size)


@triton.jit
def _step_tile(
    P: tl.constexpr,
    tensors: tl.tuple,
    scalars: tl.tensor,
    key: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
) -> None:
    grad = load(tensors[len(P.stored) - 1] + index, mask, P.working)
    new = play(P, constant(P.elements), tensors, scalars, key, index, mask, (grad,))
    for k in tl.static_range(len(P.elements.tensors)):
        store(tensors[P.elements.tensors[k]] + index, new[k], mask)


@triton.jit
def over_rows(job: tl.tensor, P: tl.constexpr) -> None:
    """Work on `P.rows` distinct rows of one table, a tile at a time. No other program has them."""
    record, number, tensors, scalars = _find(job, _ROW_FIELDS, P)
    place = number * P.rows + tl.arange(0, P.rows)[:, None]
    live, key = place < tl.load(record + _COUNT), tl.load(record + _KEY)
    ids = tl.load(record + _IDS)
    listed = tl.load(ids.to(tl.pointer_type(tl.int64)) + place, live & (ids != 0), other=0)
    row = tl.where(ids != 0, listed, tl.load(record + _START) + place)
    words, past, span, age = job + tl.load(record + _PAST), None, None, None
    if P.stamped:
        stamps = tl.load(record + _STAMPS).to(tl.pointer_type(tl.int32)) + row
        stamp = tl.load(stamps, live, other=0).to(tl.int64)
        if P.aged:
            past, age = history.recall(words, stamp)
            span = history.missed_span(past)
        else:
            age = (tl.load(record + _NEW_STAMP) - stamp) & tl.load(words)
        live &= age >= tl.load(record + _MIN_AGE)

    lanes = tl.arange(0, P.columns)[None, :].to(tl.int64)
    reduced: tl.tuple = ()
    for k in tl.static_range(len(P.reductions)):
        total = tl.full((P.rows, P.columns), 0, P.working)
        for left in range(0, P.width, P.columns):
            column = left + lanes
            index, mask = row * P.width + column, live & (column < P.width)
            buffer = _inputs(P, job, record, tensors, scalars, place, row, live, column, age)
            terms = play(
                P, constant(P.reductions[k]), tensors, scalars, key, index, mask, buffer,
                row, live, reduced, past, span,
            )[0]  # fmt: skip
            terms = tl.where(mask, terms, 0.0)
            total = tl.maximum(total, terms) if P.maxima[k] else total + terms
        if P.maxima[k]:
            reduced += (tl.max(total, 1, keep_dims=True).to(tl.float64),)
        else:
            reduced += (tl.sum(total, 1, keep_dims=True).to(tl.float64) / P.width,)

    for left in range(0, P.width, P.columns):
        column = left + lanes
        index, mask = row * P.width + column, live & (column < P.width)
        buffer = _inputs(P, job, record, tensors, scalars, place, row, live, column, age)
        new = play(
            P, constant(P.elements), tensors, scalars, key, index, mask, buffer,
            row, live, reduced, past, span,
        )  # fmt: skip
        if P.mode == "read":
            index = place * P.width + column
        for k in tl.static_range(len(P.elements.tensors)):
            store(tensors[P.elements.tensors[k]] + index, new[k], mask)

    if P.mode != "read" and (P.stamped or len(P.per_row.tensors) > 0):
        numbers = play(
            P, constant(P.per_row), tensors, scalars, key, None, None, None,
            row, live, reduced, past, span,
        )  # fmt: skip
        tl.debug_barrier()  # Several warps read a row's own numbers. All must have done so.
        for k in tl.static_range(len(P.per_row.tensors)):
            tl.store(tensors[P.per_row.tensors[k]] + row, numbers[k], live)
        if P.stamped:
            tl.store(stamps, tl.load(record + _NEW_STAMP).to(tl.int32), live)


@triton.jit
def _inputs(
    P: tl.constexpr,
    job: tl.tensor,
    record: tl.tensor,
    tensors: tl.tuple,
    scalars: tl.tensor,
    place: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    age: tl.tensor,
) -> tl.tuple:
    """Return a tile of the gradient, or of each tensor once its missed steps have been replayed."""
    values, inside = tensors[len(P.stored) - 1] + column, column < P.width
    if P.mode == "replay":
        words, index = job + tl.load(record + _PAST), row * P.width + column
        buffer = _replay(P, words, tensors, scalars, index, live & inside, row, live, age)
    elif P.mode == "whole":
        buffer = (load(values + place * P.width, live & inside, P.working),)
    elif P.mode == "update" or P.mode == "sum":  # Duplicates are added in the gradient's order.
        order = tl.load(record + _ORDER).to(tl.pointer_type(tl.int64))
        first, stop = _run(record, place, live)
        total = tl.full((P.rows, P.columns), 0, P.working)
        turn, turns = 0, tl.max(stop - first)
        while turn < turns:
            going = first + turn < stop
            source = tl.load(order + first + turn, going, other=0)
            term = load(values + source * P.width, going & inside, P.working)
            total = tl.where(going, total + term, total)
            turn += 1
        buffer = (total,)
    else:
        buffer = (column,)  # No pass reads it.
    return buffer


@triton.jit
def _run(record: tl.tensor, place: tl.tensor, live: tl.tensor) -> tl.tuple:
    edges = tl.load(record + _EDGES).to(tl.pointer_type(tl.int64)) + place
    return tl.load(edges, live, other=0), tl.load(edges + 1, live, other=0)


@triton.jit
def _replay(
    P: tl.constexpr,
    words: tl.tensor,
    tensors: tl.tuple,
    scalars: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    age: tl.tensor,
) -> tl.tuple:
    """Take the missed steps in registers. Their scalars and keys lie the latest first."""
    buffer = play(P, constant(P.unpack), tensors, scalars, None, index, mask, None, row, live)
    left = tl.max(tl.where(live, age, 0))
    while left > 0:
        left -= 1
        numbers, key = scalars + left * tl.load(words + 1), tl.load(words + 2 + left)
        new = play(P, constant(P.step), tensors, numbers, key, index, mask, buffer)
        buffer = _choose(age > left, new, buffer)
    return buffer


@triton.jit
def _choose(condition: tl.tensor, yes: tl.tuple, no: tl.tuple) -> tl.tuple:
    chosen: tl.tuple = ()
    for k in tl.static_range(len(no)):
        chosen += (tl.where(condition, yes[k], no[k]),)
    return chosen


@triton.jit
def over_bags(job: tl.tensor, P: tl.constexpr) -> None:
    """Add up the current rows of each of `P.rows` bags."""
    record, number, tensors, scalars = _find(job, _ROW_FIELDS, P)
    bag = number * P.rows + tl.arange(0, P.rows)[:, None]
    live, key = bag < tl.load(record + _COUNT), tl.load(record + _KEY)
    ids = tl.load(record + _IDS).to(tl.pointer_type(tl.int64))
    first, stop = _run(record, bag, live)
    for left in range(0, P.width, P.columns):
        column = left + tl.arange(0, P.columns)[None, :].to(tl.int64)
        total = tl.full((P.rows, P.columns), 0, P.working)
        turn, turns = 0, tl.max(stop - first)
        while turn < turns:
            going = first + turn < stop
            row = tl.load(ids + first + turn, going, other=0)
            past, span, weight = None, None, None
            if P.aged:
                stamps = tl.load(record + _STAMPS).to(tl.pointer_type(tl.int32)) + row
                stamp = tl.load(stamps, going, other=0).to(tl.int64)
                past = history.recall(job + tl.load(record + _PAST), stamp)[0]
                span = history.missed_span(past)
            if P.weighted:
                weights = tl.load(record + _WEIGHTS).to(tl.pointer_type(P.working))
                weight = tl.load(weights + first + turn, going).to(tl.float64)
            index, mask = row * P.width + column, going & (column < P.width)
            new = play(
                P, constant(P.elements), tensors, scalars, key, index, mask, (total,),
                row, going, None, past, span, weight,
            )[0]  # fmt: skip
            total = tl.where(going, new, total)
            turn += 1
        out = tensors[len(P.stored) - 1] + bag * P.width + column
        tl.store(out, total, live & (column < P.width))
