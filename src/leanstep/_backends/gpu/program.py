"""Turns a tape into the constant for which a kernel is specialised.

Triton unrolls a loop over a constant tuple as it compiles, so the kernels' `play` becomes
straight-line code. What can be settled beforehand is settled here: dead operations are dropped,
conversions are spelt out, and each reduction gets a pass over the row to itself.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl

from leanstep._backends.base import working_dtype
from leanstep._rules.rule import Kind
from leanstep._rules.stored import Replaying
from leanstep._rules.tape import LEAVES, ON_WORDS, REDUCTIONS, Tape

#: A program's warps and elements. Four elements a thread are one vector load in any dtype. With
#: eight, weights in half precision and state in float32 would have to meet in shared memory.
WARPS, TILE = 4, 512

# bfloat16 is moved as bits, since the interpreter's conversions aren't the hardware's.
_STORED = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.uint16,
    torch.uint8: tl.uint8,
    torch.int64: tl.int64,
}

#: `dense` steps flat memory, `whole` the rows of a dense gradient, and `update` those of a sparse
#: one. `sum` adds up duplicates. `catch_up` and `replay` catch rows up, `read` does so into another
#: tensor, and `pool` adds them up by bag.
Mode = Literal["dense", "whole", "update", "sum", "catch_up", "replay", "read", "pool"]


class Variant(NamedTuple):
    """All that a compiled kernel depends on. Scalars, sizes and addresses come with a launch."""

    mode: Mode
    tape: Tape  # over the stored tensors
    dtypes: tuple[torch.dtype, ...]  # of those tensors
    values: torch.dtype  # of the gradient, or of what a read fills
    width: int  # 0 in dense mode
    stamped: bool  # whether rows have stamps
    aligned: bool  # whether every tensor starts on a 16-byte boundary
    replaying: Replaying | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0]


@dataclass(frozen=True)
class Instruction:
    """An operation. Its operands are earlier instructions' positions, or a leaf's number."""

    name: str
    a: float
    b: int
    c: int


@dataclass(frozen=True)
class Pass:
    """Instructions, and the positions of the results that go to each of `tensors`."""

    code: tuple[Instruction, ...]
    results: tuple[int, ...]
    tensors: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """A variant, in the kernels' terms. Triton's cache on disk knows it by its `repr`.

    Attributes:
        stored: The element type of each tensor, and lastly of the values.
        rows, columns: The shape of a tile.
        aged: Whether catching up needs the history.
        weighted: Whether a bag's ids have weights.
        reductions: A pass for each reduction, in order. `maxima` says which are not means.
        elements: The pass that writes the tensors which have the weights' shape, or the values.
        per_row: The pass that writes those which have one number a row.
        unpack, step: The passes of a replay.
    """

    mode: Mode
    stored: tuple[tl.dtype, ...]
    working: tl.dtype
    width: int
    rows: int
    columns: int
    stamped: bool
    aged: bool
    aligned: bool
    weighted: bool
    reductions: tuple[Pass, ...]
    maxima: tuple[bool, ...]
    elements: Pass
    per_row: Pass
    unpack: Pass | None
    step: Pass | None


@functools.cache
def lower(variant: Variant) -> KernelSpec:
    """Return a variant's program. There is one object for each, so it hashes by identity."""
    tape, dtypes = variant.tape, variant.dtypes
    elements = {i: at for i, at in tape.writes.items() if tape.kinds[i] is Kind.ELEMENT}
    per_row = {i: at for i, at in tape.writes.items() if i not in elements}
    elements |= {len(dtypes): at for at in tape.exports}
    reductions = [at for at in tape.needed if tape.ops[at][0] in REDUCTIONS]
    if variant.mode == "dense":
        rows, columns = 1, TILE
    else:
        columns = min(1 << max(variant.width - 1, 0).bit_length(), TILE)
        rows = TILE // columns
    unpack = step = None
    if variant.replaying is not None:
        first, second, _ = variant.replaying
        unpack = _pass(first, (), dict(enumerate(first.exports)), "narrow")
        step = _pass(second, (), dict(enumerate(second.outputs)), "narrow", tensors="buffer")
    return KernelSpec(
        mode=variant.mode,
        stored=tuple(_STORED[dtype] for dtype in (*dtypes, variant.values)),
        working=_STORED[working_dtype(variant.dtype)],
        width=variant.width,
        rows=rows,
        columns=columns,
        stamped=variant.stamped,
        aged=tape.uses("span"),
        aligned=variant.aligned,
        weighted=tape.uses("weight"),
        reductions=tuple(
            _pass(tape, reductions, {0: tape.ops[at][1]}, "narrow") for at in reductions
        ),
        maxima=tuple(tape.ops[at][0] == "row_max" for at in reductions),
        elements=_pass(tape, reductions, elements, "narrow"),
        per_row=_pass(tape, reductions, per_row, "wide"),
        unpack=unpack,
        step=step,
    )


#: float64, in which values held per row are computed; the working dtype; a comparison's result;
#: and the bits of a float32.
_Type = Literal["wide", "narrow", "truth", "bits"]


def _pass(
    tape: Tape,
    reductions: Sequence[int],
    wanted: dict[int, int],
    result: _Type,
    tensors: str = "tensor",
) -> Pass:
    """Collect the instructions for some of a tape's values. Reductions are taken as known.

    `tensors` names the leaf from which the tape's tensors come.
    """
    code: list[Instruction] = []

    def emit(name: str, *operands: Any) -> int:
        code.append(Instruction(name, *(operands * 3)[:3]))  # Spare operands repeat the first.
        return len(code) - 1

    @functools.cache
    def compute(at: int) -> tuple[int, _Type]:
        name, *operands = tape.ops[at]
        own: _Type = "wide" if tape.per_row[at] else "narrow"
        if name in REDUCTIONS:
            return emit("reduced", reductions.index(at)), own
        if name == "ftz":
            return convert(operands[0], own), own
        if name == "tensor":
            return emit("row_tensor" if tape.per_row[at] else tensors, *operands), own
        if name in ON_WORDS or name in ("word", "index", "key"):
            own = "bits"
        if name in LEAVES:
            return emit("buffer" if name == "grad" else name, *operands), own
        types: list[_Type] = ["truth" if name == "where" else own, own, own]
        position = emit(name, *map(convert, operands, types))
        return position, "truth" if name in ("lt", "le", "gt", "ge") else own

    @functools.cache
    def convert(at: int, to: _Type) -> int:
        position, found = compute(at)
        if found == to:
            return position
        if "bits" in (found, to) and "narrow" not in (found, to):
            return emit(to, convert(at, "narrow"))
        return emit("from_bits" if found == "bits" else to, position)

    needed = set(wanted.values())
    for at in reversed(range(len(tape.ops))):
        if at in needed and tape.ops[at][0] not in LEAVES | REDUCTIONS:
            needed.update(tape.ops[at][1:])
    for at in sorted(needed):  # In order, so that a long rule doesn't recurse deeply.
        compute(at)
    results = tuple(convert(at, result) for at in wanted.values())
    return Pass(tuple(code), results, tuple(wanted))
