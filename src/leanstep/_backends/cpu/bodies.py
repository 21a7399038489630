"""Turns a tape into the body of one of the loops in loops.py.

A body is straight-line vector code for one layout. It is written directly in LLVM's terms through
llvmlite, Numba's code generator. That takes milliseconds, where a Numba function would take a
second, and doesn't leave vectorisation to chance.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from llvmlite import ir

from leanstep._backends.base import working_dtype
from leanstep._backends.cpu.loops import FIELD, LINE, TENSORS
from leanstep._backends.cpu.vectors import F64, I64, STORED, Builder, Reg
from leanstep._history.history import TERMS
from leanstep._jit import host_features
from leanstep._jit.prefetching import emit_prefetch
from leanstep._rules.rule import Kind
from leanstep._rules.tape import REDUCTIONS, Tape

#: `dense` plays a tape over a range of elements, `whole` over the rows that start in such a range,
#: and `row` over one row, whose gradient may have duplicates.
Mode = Literal["dense", "whole", "row"]
Dtypes = tuple[torch.dtype, ...]

#: `squares` adds up this many elements at a time.
PIECE = 4096

_PREFETCHED = 8 * LINE  # bytes of a row; the hardware prefetches the rest by itself

_engines: list[Any] = []  # They own the machine code.


@functools.cache
def body(tape: Tape, mode: Mode, dtypes: Dtypes, values: torch.dtype, width: int) -> int:
    """Return the address of a body, given the dtypes of the tensors and of the job's values."""
    return _compile(lambda b: _Writer(b, tape, mode, dtypes, values, width).write())


@functools.cache
def fetcher(row_sizes: tuple[tuple[int, int], ...], values: int) -> int:
    """Return a body `(job, row, place, later)` that prefetches a row and its values.

    In a big table each row is on another page, and translating its address takes longer than
    loading it. So the first line of a row is asked for earlier than the rest, as the `later` row.
    `row_sizes` pairs tensors' numbers with their bytes per row.
    """

    def write(b: Builder) -> None:
        job, row, place, later = b.function.args[:4]

        def start(field: int, row: Reg, size: int) -> Reg:
            return b.add(b.integer(job, I64(field)), b.mul(row, I64(size)))

        def lines(field: int, row: Reg, size: int) -> None:
            reach = min(size, _PREFETCHED)
            # Unless rows and lines tile each other, the last byte may be in a line of its own.
            straddles = size % LINE != 0 and LINE % size != 0
            for offset in [*range(0, reach, LINE), *([reach - 1] if straddles else [])]:
                emit_prefetch(b, b.add(start(field, row, size), I64(offset)))

        for i, size in row_sizes:
            emit_prefetch(b, start(TENSORS + i, later, size), nearest=False)
        for i, size in row_sizes:
            lines(TENSORS + i, row, size)
        lines(FIELD["values"], place, values)

    return _compile(write)


@functools.cache
def squares(dtype: torch.dtype) -> int:
    """Return a dense body that sums the squares of each `PIECE` that starts in its range."""

    def write(b: Builder) -> None:
        job, low, high = b.function.args[:3]
        count, values, sums = (
            b.integer(job, I64(field)) for field in (FIELD["count"], FIELD["values"], TENSORS)
        )
        with b.loop(b.and_(b.add(low, I64(PIECE - 1)), I64(-PIECE)), "<", high) as piece:
            start, end = piece[0], b.add(piece[0], I64(PIECE))
            stop, totals = b.select(b.icmp_signed("<", end, count), end, count), []
            for lanes in (32, 1):
                zeros = ir.Constant(ir.VectorType(F64, lanes), None)
                with b.loop(start, "<=", b.sub(stop, I64(lanes)), zeros) as turn:
                    x = b.widen(b.read(values, turn[0], dtype, lanes))
                    turn[:] = b.add(turn[0], I64(lanes)), b.fadd(turn[1], b.fmul(x, x))
                start = turn[0]
                totals.append(b.reduce("row_mean", turn[1]))
            b.write(sums, b.udiv(piece[0], I64(PIECE)), torch.float64, b.fadd(*totals))
            piece[0] = end

    return _compile(write)


def _compile(write: Callable[[Builder], None]) -> int:
    from llvmlite import binding  # These are slow to import.
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        module = ir.Module()
        module.triple = binding.get_process_triple()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 5), "body")
        builder = Builder(function.append_basic_block())
        write(builder)
        builder.ret_void()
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


#: Emits the value of the operation at a position, for one vector of elements.
_Vector = Callable[[int], Reg]


class _Writer:
    def __init__(
        self, b: Builder, tape: Tape, mode: Mode, dtypes: Dtypes, values: torch.dtype, width: int
    ) -> None:
        self.b, self.tape, self.mode, self.width = b, tape, mode, width
        self.dtypes, self.values_dtype, self.working = dtypes, values, working_dtype(dtypes[0])
        self.element = STORED[self.working]
        # A row's inner loops, over duplicates and over terms, cost less with more in each turn.
        self.lanes = (1 if mode == "dense" else 4) * LINE // self.working.itemsize
        # Over a range, the second and third arguments are where it starts and stops.
        job, self.row, self.place, self.coefficients, self.position = b.function.args
        self.job = {name: b.integer(job, I64(i)) for name, i in FIELD.items()}
        self.tensors = [b.integer(job, I64(TENSORS + i)) for i in range(len(tape.kinds))]
        self.row_values: dict[int, Reg] = {}
        self.splats: dict[int, Reg] = {}

    def write(self) -> None:
        b = self.b
        with b.flushing_denormals() if self.tape.uses("ftz") else contextlib.nullcontext():
            if self.mode != "whole":
                self._play()
                return
            first, stop = (
                b.udiv(b.add(end, I64(self.width - 1)), I64(self.width))
                for end in (self.row, self.place)
            )
            with b.loop(first, "<", stop) as turn:
                self.row = self.place = turn[0]
                self._play()
                turn[0] = b.add(turn[0], I64(1))

    def _play(self) -> None:
        b, tape = self.b, self.tape
        # The end of a row, or all of a short one, is not in a loop. So what a reduction has
        # computed there is still in registers when it comes to be stored.
        self.looped = self.width - self.width % self.lanes if self.width > 2 * self.lanes else 0
        self.unrolled = [(I64(c), n, self._vector(I64(c), n)) for c, n in self._pieces()]
        for at in tape.needed:
            if tape.per_row[at]:
                self.row_values[at] = self._row_value(at)
                self.splats[at] = b.splat(self.row_values[at], self.element, self.lanes)
        for column, lanes, value_at in self._columns():
            self._store_elements(column, lanes, value_at)
        for i, at in tape.writes.items():
            if tape.kinds[i] is not Kind.ELEMENT:
                value = b.number(self.row_values[at], F64)
                b.write(self.tensors[i], self.row, self.dtypes[i], value)

    def _pieces(self) -> Iterator[tuple[int, int]]:
        """Cut the columns that no loop covers into vectors. Only the last may be of an odd size."""
        column, lanes = self.looped, self.lanes
        while (left := self.width - column) > 0:
            if left >= lanes or lanes == self.lanes // 4:
                yield column, min(lanes, left)
                column += lanes
            else:
                lanes //= 2

    def _columns(self) -> Iterator[tuple[Reg, int, _Vector]]:
        """Emit the loops over a row or a range, yielding a column and its lanes inside each."""
        b, start, stop, sizes = self.b, I64(0), I64(self.looped), [self.lanes] * bool(self.looped)
        if self.mode == "dense":
            start, stop, sizes = self.row, self.place, [self.lanes, 1]
        for lanes in sizes:
            with b.loop(start, "<=", b.sub(stop, I64(lanes))) as turn:
                yield turn[0], lanes, self._vector(turn[0], lanes)
                turn[0] = b.add(turn[0], I64(lanes))
            start = turn[0]
        yield from self.unrolled

    def _index(self, row: Reg, column: Reg) -> Reg:
        if self.mode == "dense":
            return column
        return self.b.add(self.b.mul(row, I64(self.width)), column)

    def _number(self) -> Reg:
        """Emit the number that the row has in its table, of which the memory may be a cache."""
        if self.mode != "row":
            return self.row
        b, numbers = self.b, self.job["numbers"]
        has_any = b.icmp_signed("!=", numbers, I64(0))
        # Any memory spares a branch.
        address = b.select(has_any, numbers, b.function.args[0])
        return b.select(has_any, b.integer(address, b.select(has_any, self.row, I64(0))), self.row)

    def _plane(self, number: int) -> Reg:
        return self.b.add(self.job["values"], self.b.mul(self.job["plane"], I64(number)))

    def _store_elements(self, column: Reg, lanes: int, value_at: _Vector) -> None:
        b, tape = self.b, self.tape
        stores = [
            (self.tensors[i], self.row, self.dtypes[i], at)
            for i, at in tape.writes.items()
            if tape.kinds[i] is Kind.ELEMENT
        ]
        for number, at in enumerate(tape.exports):
            stores.append((self._plane(number), self.place, self.values_dtype, at))
        # Everything is loaded before anything is stored.
        results = [b.number(value_at(at), self.element) for *_, at in stores]
        for (base, row, dtype, _), value in zip(stores, results, strict=True):
            b.write(base, self._index(row, column), dtype, value)

    def _row_value(self, at: int) -> Reg:
        """Emit a value that is the same all along the row, in float64."""
        b, (name, *operands) = self.b, self.tape.ops[at]
        if name in ("scalar", "span", "average_span"):
            base = self.job["scalars"] if name == "scalar" else self._coefficients_for(name)
            return b.read(base, I64(operands[0]), torch.float64, 1)
        if name == "constant":
            return ir.Constant(ir.VectorType(F64, 1), operands)
        if name == "weight":
            return b.widen(b.read(self.job["weights"], self.position, self.working, 1))
        if name == "tensor":
            return b.widen(b.read(self.tensors[operands[0]], self.row, self.dtypes[operands[0]], 1))
        if name in REDUCTIONS:
            return self._reduction(name, operands[0])
        return b.apply(name, [self.row_values[i] for i in operands], F64)

    def _reduction(self, name: str, at: int) -> Reg:
        b = self.b
        parts = [b.reduce(name, value_at(at)) for _, _, value_at in self.unrolled]
        if self.looped:
            zeros = ir.Constant(ir.VectorType(self.element, self.lanes), None)
            with b.loop(I64(0), "<", I64(self.looped), zeros) as turn:
                value = self._vector(turn[0], self.lanes)(at)
                turn[:] = b.add(turn[0], I64(self.lanes)), b.combine(name, turn[1], value)
            parts.append(b.reduce(name, turn[1]))
        zero = ir.Constant(ir.VectorType(F64, 1), None)
        total = functools.reduce(functools.partial(b.combine, name), parts or [zero])
        return b.fdiv(total, b.constant(self.width, total)) if name == "row_mean" else total

    def _vector(self, column: Reg, lanes: int) -> _Vector:
        """Return a function that emits, once each, the tape's values for one vector of a row."""
        b = self.b

        @functools.cache
        def value_at(at: int) -> Reg:
            name, first, *others = self.tape.ops[at]
            if self.tape.per_row[at]:
                if lanes == self.lanes:
                    return self.splats[at]
                return b.splat(self.row_values[at], self.element, lanes)
            match name:
                case "tensor":
                    index = self._index(self.row, column)
                    return b.read(self.tensors[first], index, self.dtypes[first], lanes)
                case "buffer":
                    index = self._index(self.place, column)
                    return b.read(self._plane(first), index, self.values_dtype, lanes)
                case "grad":
                    return self._gradient(column, lanes)
                case "zero":
                    return ir.Constant(ir.VectorType(self.element, lanes), None)
                case "word" | "key":
                    return b.words(I64(first) if name == "word" else self.job["noise"], lanes)
                case "index":
                    return b.words(self._index(self._number(), column), lanes, rising=True)
                case "drift" | "average_drift":
                    return self._drift(self._coefficients_for(name), value_at(first))
            return b.apply(name, [value_at(i) for i in (first, *others)], self.element)

        return value_at

    def _gradient(self, column: Reg, lanes: int) -> Reg:
        """Emit the sum of a row's duplicates, in the order in which the gradient lists them."""
        b = self.b

        def read_row(row: Reg) -> Reg:
            return b.read(self.job["values"], self._index(row, column), self.values_dtype, lanes)

        if self.mode != "row":
            return read_row(self.place)
        links, bags = self.job["links"], self.job["bags"]
        pooled = b.icmp_signed("!=", bags, I64(0))

        def read(place: Reg) -> Reg:
            # Without bags, read from `links` and ignore the result, which saves a branch.
            bag = b.integer(b.select(pooled, bags, links), place)
            return read_row(b.select(pooled, bag, place))

        with b.loop(b.integer(links, self.place), ">=", I64(0), read(self.place)) as turn:
            turn[:] = b.integer(links, turn[0]), b.fadd(turn[1], read(turn[0]))
        return turn[1]

    def _length(self, coefficients: Reg) -> Reg:
        b = self.b
        count = b.read(coefficients, I64(TERMS - 1), torch.float64, 1)
        count = b.fptosi(b.extract_element(count, I64(0)), I64)
        return b.add(I64(TERMS), b.add(count, count))

    def _coefficients_for(self, operation: str) -> Reg:
        """Emit the address of the weights' coefficients, or of the average's, which follow them."""
        if not operation.startswith("average"):
            return self.coefficients
        return self.b.add(self.coefficients, self.b.mul(self._length(self.coefficients), I64(8)))

    def _drift(self, coefficients: Reg, root: Reg) -> Reg:
        b, stop = self.b, self._length(coefficients)

        def coefficient(index: Reg) -> Reg:
            value = b.read(coefficients, index, torch.float64, 1)
            return b.splat(value, self.element, root.type.count)

        with b.loop(I64(TERMS), "<", stop, b.constant(0, root)) as turn:
            at, total = turn
            below = b.fadd(b.constant(1, root), b.fmul(coefficient(b.add(at, I64(1))), root))
            turn[:] = b.add(at, I64(2)), b.fadd(total, b.fdiv(coefficient(at), below))
        return turn[1]
