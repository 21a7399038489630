"""Turns a tape into the constant for which a kernel is specialised.

Triton unrolls a loop over a constant tuple as it compiles, so the kernels' `play` becomes
straight-line code. What can be settled beforehand is settled here: dead operations are dropped,
conversions are spelt out, and each row mean gets a pass over the row to itself.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton.language as tl

from leanstep._backends.base import working_dtype
from leanstep._rules.rule import Kind
from leanstep._rules.tape import LEAVES, Tape

#: A program's warps and elements. Four elements a thread are one vector load in any dtype. With
#: eight, weights in half precision and state in float32 would have to meet in shared memory.
WARPS, TILE = 4, 512

# bfloat16 is moved as bits, since the interpreter's conversions aren't the hardware's.
_STORED = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.uint16,
}

#: `dense` steps flat memory, `whole` the rows of a dense gradient, and `update` those of a sparse
#: one. `sum` adds up duplicates, `settle` catches rows up, and `read` does so into another tensor.
Mode = Literal["dense", "whole", "update", "sum", "settle", "read"]


class Variant(NamedTuple):
    """All that a compiled kernel depends on. Scalars, sizes and addresses come with a launch."""

    mode: Mode
    tape: Tape
    dtype: torch.dtype  # of the weights
    values: torch.dtype  # of the gradient, or of what a read fills
    width: int  # 0 in dense mode
    stamped: bool  # whether rows may be behind
    aligned: bool  # whether every tensor starts on a 16-byte boundary


@dataclass(frozen=True)
class Instruction:
    """An operation. Its operands are earlier instructions' positions, or a leaf's number."""

    name: str
    a: int
    b: int
    c: int


@dataclass(frozen=True)
class Pass:
    """Instructions, and the positions of the results that go to each of `tensors`."""

    code: tuple[Instruction, ...]
    results: tuple[int, ...]
    tensors: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """A variant, in the kernels' terms. Triton's cache on disk knows it by its `repr`.

    Attributes:
        stored: The element type of each tensor, and lastly of the values.
        rows, columns: The shape of a tile.
        means: A pass for each row mean, in order.
        elements: The pass that writes the tensors which have the weights' shape.
        per_row: The pass that writes those which have one number a row.
    """

    mode: Mode
    stored: tuple[tl.dtype, ...]
    working: tl.dtype
    width: int
    rows: int
    columns: int
    stamped: bool
    aligned: bool
    means: tuple[Pass, ...]
    elements: Pass
    per_row: Pass


@functools.cache
def lower(variant: Variant) -> Program:
    """Return a variant's program. There is one object for each, so it hashes by identity."""
    tape, working = variant.tape, _STORED[working_dtype(variant.dtype)]
    state = [tl.int64 if kind is Kind.CLOCK else working for kind in tape.kinds[1:]]
    writes = {0: tape.outputs[0]} if variant.mode == "read" else tape.writes
    elements = {i: at for i, at in writes.items() if tape.kinds[i] is Kind.ELEMENT}
    per_row = {i: at for i, at in writes.items() if i not in elements}
    means = [at for at in tape.needed_for(writes.values()) if tape.ops[at][0] == "row_mean"]
    if variant.mode == "dense":
        rows, columns = 1, TILE
    else:
        columns = min(1 << max(variant.width - 1, 0).bit_length(), TILE)
        rows = TILE // columns
    return Program(
        mode=variant.mode,
        stored=(_STORED[variant.dtype], *state, _STORED[variant.values]),
        working=working,
        width=variant.width,
        rows=rows,
        columns=columns,
        stamped=variant.stamped,
        aligned=variant.aligned,
        means=tuple(_pass(tape, means, {0: tape.ops[at][1]}, "narrow") for at in means),
        elements=_pass(tape, means, elements, "narrow"),
        per_row=_pass(tape, means, per_row, "wide"),
    )


#: float64, in which values held per row are computed; the working dtype; a comparison's result.
_Type = Literal["wide", "narrow", "truth"]


def _pass(tape: Tape, means: Sequence[int], wanted: dict[int, int], result: _Type) -> Pass:
    """Collect the instructions for some of a tape's values. Row means are taken as known."""
    code: list[Instruction] = []

    def emit(name: str, *operands: int) -> int:
        code.append(Instruction(name, *(operands * 3)[:3]))  # Spare operands repeat the first.
        return len(code) - 1

    @functools.cache
    def compute(at: int) -> tuple[int, _Type]:
        name, *operands = tape.ops[at]
        own: _Type = "wide" if tape.per_row[at] else "narrow"
        if name == "row_mean":
            return emit("mean", means.index(at)), own
        if name == "tensor" and tape.per_row[at]:
            return emit("row_tensor", *operands), own
        if name in LEAVES:
            return emit(name, *operands), own
        types: list[_Type] = ["truth" if name == "where" else own, own, own]
        position = emit(name, *map(convert, operands, types))
        return position, "truth" if name in ("lt", "le", "gt", "ge") else own

    @functools.cache
    def convert(at: int, to: _Type) -> int:
        position, found = compute(at)
        return position if found == to else emit(to, position)

    needed = set(wanted.values())
    for at in reversed(range(len(tape.ops))):
        if at in needed and tape.ops[at][0] not in (*LEAVES, "row_mean"):
            needed.update(tape.ops[at][1:])
    for at in sorted(needed):  # In order, so that a long rule doesn't recurse deeply.
        compute(at)
    results = tuple(convert(at, result) for at in wanted.values())
    return Pass(tuple(code), results, tuple(wanted))
