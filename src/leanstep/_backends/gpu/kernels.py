"""The two Triton kernels. They serve every rule and dtype, by playing a `Program`.

Each takes a *job*: int64s on the device, laid out as the constants below say. Passing addresses
that way lets one launch cover any number of tensors, keeps scalars in float64, and gives Triton
no sizes on which to specialise. Every offset into a table is 64 bits wide.
"""

import triton
import triton.language as tl

from leanstep._backends.gpu import history
from leanstep._backends.gpu.player import constant, load, play, round_stochastically

# A dense job is the number of tables; each one's first program; each one's record; the scalars.
# A record is the table's size, its key for rounding, and the addresses of its tensors and values.
_SIZE, _KEY, _ADDRESSES = map(tl.constexpr, range(3))

# A row job is these fields, the history's words, the addresses, and the scalars. The rows are at
# `ids`, or if that is 0 they are a range from `start`. For `order` and `edges`, see grouping.py.
_COUNT, _NOISE, _IDS, _START, _ORDER, _EDGES, _STAMPS, _MIN_AGE, _NEW_STAMP, _HISTORY = map(
    tl.constexpr, range(10)
)
_ROW_ADDRESSES = tl.constexpr(_HISTORY.value + history.WORDS)


@triton.jit
def over_elements(job: tl.tensor, P: tl.constexpr) -> None:
    """Step one tile of one of many flat tables."""
    program, count = tl.program_id(0).to(tl.int64), tl.load(job)
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) >> 1
        before = tl.load(job + 1 + middle) <= program
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    records = job + 1 + count
    record = records + low * (_ADDRESSES + len(P.stored))
    scalars = (records + count * (_ADDRESSES + len(P.stored))).to(tl.pointer_type(tl.float64))
    tensors = _pointers(record + _ADDRESSES, P)
    size, key = tl.load(record + _SIZE), tl.load(record + _KEY)
    start = (program - tl.load(job + 1 + low)) * P.columns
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
    values = play(P, constant(P.elements), tensors, scalars, index, mask, grad)
    _store(P, values, tensors, index, mask, index + key)


@triton.jit
def over_rows(job: tl.tensor, P: tl.constexpr) -> None:
    """Work on `P.rows` distinct rows, a tile at a time. No other program touches them."""
    place = tl.program_id(0).to(tl.int64) * P.rows + tl.arange(0, P.rows)[:, None]
    live = place < tl.load(job + _COUNT)
    ids = tl.load(job + _IDS)
    listed = tl.load(ids.to(tl.pointer_type(tl.int64)) + place, live & (ids != 0), other=0)
    row = tl.where(ids != 0, listed, tl.load(job + _START) + place)
    tensors = _pointers(job + _ROW_ADDRESSES, P)
    scalars = (job + (_ROW_ADDRESSES + len(P.stored))).to(tl.pointer_type(tl.float64))
    past, span = None, None
    if P.stamped:
        stamps = tl.load(job + _STAMPS).to(tl.pointer_type(tl.int32)) + row
        past, age = history.recall(job + _HISTORY, tl.load(stamps, live, other=0).to(tl.int64))
        live &= age >= tl.load(job + _MIN_AGE)
        span = history.missed_span(past)

    lanes = tl.arange(0, P.columns)[None, :].to(tl.int64)
    means: tl.tuple = ()
    for k in tl.static_range(len(P.means)):
        total = tl.full((P.rows, P.columns), 0, P.working)
        for left in range(0, P.width, P.columns):
            column = left + lanes
            index, mask = row * P.width + column, live & (column < P.width)
            grad = _gradient(P, job, tensors, place, live, column)
            terms = play(
                P,
                constant(P.means[k]),
                tensors,
                scalars,
                index,
                mask,
                grad,
                row,
                live,
                means,
                past,
                span,
            )[P.means[k].results[0]]
            total += tl.where(mask, terms, 0.0)
        means += (tl.sum(total, 1, keep_dims=True).to(tl.float64) / P.width,)

    for left in range(0, P.width, P.columns):
        column = left + lanes
        index, mask = row * P.width + column, live & (column < P.width)
        grad = _gradient(P, job, tensors, place, live, column)
        values = play(
            P,
            constant(P.elements),
            tensors,
            scalars,
            index,
            mask,
            grad,
            row,
            live,
            means,
            past,
            span,
        )
        position = index + tl.load(job + _NOISE)
        if P.mode == "read":
            out = (tensors[len(P.stored) - 1],)
            _store(P, values, out, place * P.width + column, mask, position)
        else:
            _store(P, values, tensors, index, mask, position)

    if P.mode != "read" and (P.stamped or len(P.per_row.tensors) > 0):
        new = play(
            P, constant(P.per_row), tensors, scalars, None, None, None, row, live, means, past, span
        )
        tl.debug_barrier()  # Several warps read a row's own numbers. All must have done so.
        for k in tl.static_range(len(P.per_row.tensors)):
            tl.store(tensors[P.per_row.tensors[k]] + row, new[P.per_row.results[k]], live)
        if P.stamped:
            tl.store(stamps, tl.load(job + _NEW_STAMP).to(tl.int32), live)


@triton.jit
def _pointers(addresses: tl.tensor, P: tl.constexpr) -> tl.tuple:
    pointers: tl.tuple = ()
    for i in tl.static_range(len(P.stored)):
        pointer = tl.load(addresses + i).to(tl.pointer_type(P.stored[i]))
        if P.aligned:
            pointer = tl.multiple_of(pointer, 16)
        pointers += (pointer,)
    return pointers


@triton.jit
def _gradient(
    P: tl.constexpr,
    job: tl.tensor,
    tensors: tl.tuple,
    place: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    """Return a tile of the gradient. Duplicates are added in the order in which it lists them."""
    values, inside = tensors[len(P.stored) - 1] + column, column < P.width
    total = tl.full((P.rows, P.columns), 0, P.working)
    if P.mode == "whole":
        total = load(values + place * P.width, live & inside, P.working)
    elif P.mode == "update" or P.mode == "sum":
        order = tl.load(job + _ORDER).to(tl.pointer_type(tl.int64))
        edges = tl.load(job + _EDGES).to(tl.pointer_type(tl.int64)) + place
        first, stop = tl.load(edges, live, other=0), tl.load(edges + 1, live, other=0)
        turn, turns = 0, tl.max(stop - first)
        while turn < turns:
            going = first + turn < stop
            source = tl.load(order + first + turn, going, other=0)
            term = load(values + source * P.width, going & inside, P.working)
            total = tl.where(going, total + term, total)
            turn += 1
    return total


@triton.jit
def _store(
    P: tl.constexpr,
    values: tl.tuple,
    tensors: tl.tuple,
    index: tl.tensor,
    mask: tl.tensor,
    position: tl.tensor,
) -> None:
    for k in tl.static_range(len(P.elements.tensors)):
        value = values[P.elements.results[k]]
        if P.stored[P.elements.tensors[k]] != P.working:
            value = round_stochastically(value, position, P.stored[0])
        tl.store(tensors[P.elements.tensors[k]] + index, value, mask)
