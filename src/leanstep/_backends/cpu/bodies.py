"""Turns a tape into the body of one of the loops in loops.py.

A body is straight-line vector code for one dtype and one row width. It is written directly in
LLVM's terms through llvmlite, Numba's code generator. That takes milliseconds, where a Numba
function would take a second, and doesn't leave vectorisation to chance.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from leanstep._backends.base import HALF, working_dtype
from leanstep._backends.cpu import loops
from leanstep._backends.cpu.vectors import F32, F64, I64, STORED, Builder, Reg
from leanstep._history.history import TERMS
from leanstep._jit import emit_prefetch
from leanstep._rules.rule import Kind
from leanstep._rules.tape import Tape

#: `dense` steps a range of elements, `whole` the rows that start in such a range, and `update` a
#: row of a sparse gradient. `read` only puts a row's new weights among the job's values, and `sum`
#: puts the tape's result in a row of the working dtype.
Mode = Literal["dense", "update", "whole", "read", "sum"]

_PREFETCHED = 8 * loops.LINE  # Further into a row, the hardware has seen the pattern.

_engines: list[Any] = []  # They own the machine code.


@functools.cache
def host_features() -> str:
    try:
        return binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't tell on some systems.
        return ""


@functools.cache
def body(tape: Tape, dtype: torch.dtype, mode: Mode, width: int = 0) -> int:
    """Return the address of a body, compiling it on first use."""
    return _compile(lambda function: _Writer(function, tape, dtype, mode, width).write())


@functools.cache
def fetchers(row_sizes: tuple[int, ...]) -> tuple[int, int]:
    """Return the addresses of two bodies that prefetch, given each tensor's bytes per row.

    `open(job, ids, first, last)` asks for the first line of each of the rows `ids[first:last]`, and
    `fetch(job, row, place, 0)` for the rest of one, and for its values unless `place` is negative.
    """

    def open_rows(function: Any) -> None:
        b, (job, ids, first, last) = Builder(function.append_basic_block()), function.args
        for i, size in enumerate(row_sizes):
            base = b.integer(job, I64(loops.TENSORS + i))
            with b.loop(first, "<", last) as turn:
                emit_prefetch(b, b.add(base, b.mul(b.integer(ids, turn[0]), I64(size))))
                turn[0] = b.add(turn[0], I64(1))
        b.ret_void()

    def fetch(function: Any) -> None:
        b, (job, row, place, _) = Builder(function.append_basic_block()), function.args

        def lines(field: int, row: Reg, size: int, first: int) -> None:
            start = b.add(b.integer(job, I64(field)), b.mul(row, I64(size)))
            reach = min(size, _PREFETCHED)
            # Unless rows and lines tile each other, the last byte may be in a line of its own.
            straddles = size % loops.LINE != 0 and loops.LINE % size != 0
            for offset in [*range(first, reach, loops.LINE), *([reach - 1] if straddles else [])]:
                emit_prefetch(b, b.add(start, I64(offset)))

        for i, size in enumerate(row_sizes):
            lines(loops.TENSORS + i, row, size, loops.LINE)
        with b.if_then(b.icmp_signed(">=", place, I64(0))):
            lines(loops.VALUES, place, row_sizes[0], 0)
        b.ret_void()

    return _compile(open_rows), _compile(fetch)


def _compile(write: Callable[[Any], None]) -> int:
    with global_compiler_lock:
        module = ir.Module()
        module.triple = binding.get_process_triple()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 4), "body")
        write(function)
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(module.triple).create_target_machine(
            cpu=binding.get_host_cpu_name(), features=host_features(), opt=2, jit=True
        )
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        engine = binding.create_mcjit_compiler(parsed, machine)
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address("body")


class _Writer:
    def __init__(
        self, function: Any, tape: Tape, dtype: torch.dtype, mode: Mode, width: int
    ) -> None:
        self.b = b = Builder(function.append_basic_block())
        self.tape, self.dtype, self.mode, self.width = tape, dtype, mode, width
        self.working = working_dtype(dtype)
        self.element = STORED[self.working]
        # A row's inner loops, over duplicates and over terms, cost less with more in each turn.
        self.lanes = (1 if mode == "dense" else 2) * loops.LINE // self.working.itemsize
        # Over a range, the two middle arguments are where it starts and stops.
        job, self.row, self.place, self.coefficients = function.args
        self.job = [b.integer(job, I64(i)) for i in range(loops.TENSORS + len(tape.kinds))]
        self.writes = {0: tape.outputs[0]} if mode in ("read", "sum") else tape.writes
        self.row_values: dict[int, Reg] = {}
        self.splats: dict[int, Reg] = {}

    def write(self) -> None:
        b = self.b
        if self.mode == "whole":
            first, stop = (
                b.udiv(b.add(end, I64(self.width - 1)), I64(self.width))
                for end in (self.row, self.place)
            )
            with b.loop(first, "<", stop) as turn:
                self.row = self.place = turn[0]
                self._play()
                turn[0] = b.add(turn[0], I64(1))
        else:
            self._play()
        b.ret_void()

    def _play(self) -> None:
        b, tape = self.b, self.tape
        for at in tape.needed_for(self.writes.values()):
            if tape.per_row[at]:
                self.row_values[at] = self._row_value(at)
                self.splats[at] = b.splat(self.row_values[at], self.element, self.lanes)
        for column, lanes in self._columns():
            self._store_elements(column, lanes)
        for i, at in self.writes.items():
            if tape.kinds[i] is not Kind.ELEMENT:
                value = b.number(self.row_values[at], F64)
                if tape.kinds[i] is Kind.CLOCK:
                    value = b.recast("fptosi", value, I64)
                elif self.element == F32:
                    value = b.recast("fptrunc", value, F32)
                b.write(self.job[loops.TENSORS + i], self.row, value)

    def _columns(self) -> Iterator[tuple[Reg, int]]:
        """Emit the loops over a row or a range, yielding a column and its lanes inside each."""
        b = self.b
        if self.mode == "dense":
            start = self.row
            for lanes in (self.lanes, 1):
                with b.loop(start, "<=", b.sub(self.place, I64(lanes))) as turn:
                    yield turn[0], lanes
                    turn[0] = b.add(turn[0], I64(lanes))
                start = turn[0]
            return
        whole = self.width - self.width % self.lanes
        if whole == self.lanes:
            yield I64(0), self.lanes
        elif whole:
            with b.loop(I64(0), "<", I64(whole)) as turn:
                yield turn[0], self.lanes
                turn[0] = b.add(turn[0], I64(self.lanes))
        if whole < self.width:
            yield I64(whole), self.width - whole

    def _index(self, row: Reg, column: Reg) -> Reg:
        if self.mode == "dense":
            return column
        return self.b.add(self.b.mul(row, I64(self.width)), column)

    def _store_elements(self, column: Reg, lanes: int) -> None:
        b, value_at = self.b, self._elements(column, lanes)
        index = self._index(self.row, column)
        # Everything is loaded before anything is stored.
        results = {
            i: b.number(value_at(at), self.element)
            for i, at in self.writes.items()
            if self.tape.kinds[i] is Kind.ELEMENT
        }
        for i, value in results.items():
            if i == 0 and self.dtype in HALF and self.mode != "sum":
                first = b.add(index, self.job[loops.NOISE])
                value = b.round_stochastically(value, self.dtype, first)
            if self.mode == "read":
                b.write(self.job[loops.VALUES], self._index(self.place, column), value)
            else:
                b.write(self.job[loops.TENSORS + i], index, value)

    def _row_value(self, at: int) -> Reg:
        """Emit a value that is the same all along the row, in float64."""
        b, (name, *operands) = self.b, self.tape.ops[at]
        if name in ("scalar", "span"):
            base = self.job[loops.SCALARS] if name == "scalar" else self.coefficients
            return b.read(base, I64(operands[0]), torch.float64, 1)
        if name == "tensor":
            dtype = torch.int64 if self.tape.kinds[operands[0]] is Kind.CLOCK else self.working
            return b.widen(b.read(self.job[loops.TENSORS + operands[0]], self.row, dtype, 1))
        if name == "row_mean":
            return self._row_mean(operands[0])
        return b.apply(name, [self.row_values[i] for i in operands], F64)

    def _row_mean(self, at: int) -> Reg:
        b, whole = self.b, self.width - self.width % self.lanes
        zeros = ir.Constant(ir.VectorType(self.element, self.lanes), None)
        with b.loop(I64(0), "<", I64(whole), zeros) as turn:
            value = self._elements(turn[0], self.lanes)(at)
            turn[:] = b.add(turn[0], I64(self.lanes)), b.fadd(turn[1], value)
        total = b.total(turn[1])
        if whole < self.width:
            total = b.fadd(total, b.total(self._elements(I64(whole), self.width - whole)(at)))
        return b.fdiv(total, b.constant(self.width, total))

    def _elements(self, column: Reg, lanes: int) -> Callable[[int], Reg]:
        """Return a function that emits, once each, the tape's values for one vector of a row."""
        b = self.b

        @functools.cache
        def value_at(at: int) -> Reg:
            name, *operands = self.tape.ops[at]
            if self.tape.per_row[at]:
                if lanes == self.lanes:
                    return self.splats[at]
                return b.splat(self.row_values[at], self.element, lanes)
            if name == "tensor":
                base = self.job[loops.TENSORS + operands[0]]
                dtype = self.working if operands[0] else self.dtype
                return b.read(base, self._index(self.row, column), dtype, lanes)
            if name == "grad":
                return self._gradient(column, lanes)
            if name == "drift":
                return self._drift(value_at(operands[0]))
            return b.apply(name, [value_at(i) for i in operands], self.element)

        return value_at

    def _gradient(self, column: Reg, lanes: int) -> Reg:
        """Emit the sum of a row's duplicates, in the order in which the gradient lists them."""
        b = self.b

        def read(place: Reg) -> Reg:
            return b.read(self.job[loops.VALUES], self._index(place, column), self.dtype, lanes)

        if self.mode in ("dense", "whole"):
            return read(self.place)
        links = self.job[loops.LINKS]
        with b.loop(b.integer(links, self.place), ">=", I64(0), read(self.place)) as turn:
            turn[:] = b.integer(links, turn[0]), b.fadd(turn[1], read(turn[0]))
        return turn[1]

    def _drift(self, root: Reg) -> Reg:
        b = self.b
        count = b.read(self.coefficients, I64(TERMS - 1), torch.float64, 1)
        count = b.fptosi(b.extract_element(count, I64(0)), I64)
        stop = b.add(I64(TERMS), b.add(count, count))

        def coefficient(index: Reg) -> Reg:
            value = b.read(self.coefficients, index, torch.float64, 1)
            return b.splat(value, self.element, root.type.count)

        with b.loop(I64(TERMS), "<", stop, b.constant(0, root)) as turn:
            at, total = turn
            below = b.fadd(b.constant(1, root), b.fmul(coefficient(b.add(at, I64(1))), root))
            turn[:] = b.add(at, I64(2)), b.fadd(total, b.fdiv(coefficient(at), below))
        return turn[1]
