"""A tape's operations, loads, stores and loops, as LLVM vector instructions.

There is no fast-math and no fused multiply-add, so a result is the same at any vector width, on
any thread, and whether a row is read or written.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from llvmlite import ir

from leanstep._backends import rounding

Reg: TypeAlias = Any  # an llvmlite value

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
STORED = {
    torch.float32: F32,
    torch.float64: F64,
    torch.float16: ir.HalfType(),
    torch.bfloat16: I16,
    torch.int64: I64,
}

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "exp": "exp", "log": "log", "pow": "pow"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """Writes one function. Every value is a vector; those held per row have one lane."""

    def constant(self, value: float, like: Reg) -> Reg:
        return ir.Constant(like.type, [value] * like.type.count)

    def splat(self, value: Reg, element: Any, lanes: int) -> Reg:
        """Repeat a one-lane value, converting floats to `element` first."""
        if value.type.element == F64 and element == F32:
            value = self.fptrunc(value, ir.VectorType(F32, 1))
        return self.shuffle_vector(value, value, ir.Constant(ir.VectorType(I32, lanes), None))

    def recast(self, instruction: str, value: Reg, element: Any) -> Reg:
        return getattr(self, instruction)(value, ir.VectorType(element, value.type.count))

    def intrinsic(self, name: str, *operands: Reg) -> Reg:
        kind = operands[0].type
        name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        function = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(kind, [kind] * len(operands)), name
        )
        return self.call(function, operands)

    def apply(self, name: str, operands: Sequence[Reg], element: Any) -> Reg:
        """Emit one of a tape's elementwise operations."""
        if name == "where":
            condition, *choices = operands
            if condition.type.element == element:
                condition = self.fcmp_unordered("!=", condition, self.constant(0, condition))
            return self.select(condition, *(self.number(x, element) for x in choices))
        a, *rest = operands = [self.number(x, element) for x in operands]
        if name in _ARITHMETIC:
            return getattr(self, _ARITHMETIC[name])(*operands)
        if name in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[name], *operands)
        if name in _COMPARISONS:
            return self.fcmp_ordered(_COMPARISONS[name], *operands)
        if name == "sign":
            signs = [self.fcmp_ordered(test, a, self.constant(0, a)) for test in "><"]
            return self.apply("sub", signs, element)
        # Like torch's, these two return NaN if either operand is NaN.
        wins = self.fcmp_ordered({"maximum": ">", "minimum": "<"}[name], *operands)
        return self.select(self.or_(wins, self.fcmp_unordered("uno", a, a)), a, *rest)

    def number(self, value: Reg, element: Any) -> Reg:
        """Turn the result of a comparison into 0 or 1, and pass anything else through."""
        return value if value.type.element == element else self.recast("uitofp", value, element)

    def total(self, value: Reg) -> Reg:
        """Add up a vector's lanes pairwise, into one lane of float64."""
        parts = [self.extract_element(value, I32(i)) for i in range(value.type.count)]
        while len(parts) > 1:
            half = len(parts) // 2
            pairs = [self.fadd(parts[i], parts[half + i]) for i in range(half)]
            parts = pairs + parts[2 * half :]
        return self.widen(self.one_lane(parts[0]))

    def one_lane(self, scalar: Reg) -> Reg:
        empty = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
        return self.insert_element(empty, scalar, I32(0))

    def widen(self, value: Reg) -> Reg:
        if value.type.element == F64:
            return value
        return self.recast("sitofp" if value.type.element == I64 else "fpext", value, F64)

    def _pointer(self, base: Reg, index: Reg, element: Any, kind: Any) -> Reg:
        start = self.gep(self.inttoptr(base, element.as_pointer()), [index])
        return self.bitcast(start, kind.as_pointer())

    def integer(self, base: Reg, index: Reg) -> Reg:
        """Load the int64 `base[index]`, as a scalar."""
        return self.load(self._pointer(base, index, I64, I64))

    def read(self, base: Reg, index: Reg, dtype: torch.dtype, lanes: int) -> Reg:
        """Load `base[index:][:lanes]`. Half precision comes as float32."""
        element = STORED[dtype]
        pointer = self._pointer(base, index, element, ir.VectorType(element, lanes))
        value = self.load(pointer, align=1)
        if dtype == torch.float16:
            return self.recast("fpext", value, F32)
        if dtype == torch.bfloat16:
            bits = self.recast("zext", value, I32)
            return self.recast("bitcast", self.shl(bits, self.constant(16, bits)), F32)
        return value

    def write(self, base: Reg, index: Reg, value: Reg) -> None:
        self.store(value, self._pointer(base, index, value.type.element, value.type), align=1)

    def round_stochastically(self, value: Reg, dtype: torch.dtype, first: Reg) -> Reg:
        """Narrow float32. `first` is lane 0's position plus the key. See rounding.py."""
        lanes = value.type.count
        noise = self.splat(self.one_lane(self.trunc(first, I32)), I32, lanes)
        noise = self.add(noise, ir.Constant(noise.type, list(range(lanes))))
        for shift, factor in rounding.HASH:
            noise = self.xor(noise, self.lshr(noise, self.constant(shift, noise)))
            noise = self.mul(noise, self.constant(factor, noise))

        def jittered(x: Reg, dropped: int) -> Reg:
            jitter = self.lshr(noise, self.constant(32 - dropped, noise))
            return self.add(self.recast("bitcast", x, I32), jitter)

        is_nan = self.fcmp_unordered("uno", value, value)
        if dtype == torch.bfloat16:
            bits = jittered(value, rounding.DROPPED_BITS_BFLOAT16)
            bits = self.select(is_nan, self.constant(0x7FC00000, bits), bits)
            return self.recast("trunc", self.lshr(bits, self.constant(16, bits)), I16)
        size = self.intrinsic("fabs", value)
        smallest = self.constant(rounding.SMALLEST_NORMAL_FLOAT16, value)
        lift = self.select(self.fcmp_ordered("<", size, smallest), smallest, self.constant(0, size))
        bits = jittered(self.fadd(size, lift), rounding.DROPPED_BITS_FLOAT16)
        bits = self.and_(bits, self.constant(-1 << rounding.DROPPED_BITS_FLOAT16, bits))
        size = self.fsub(self.recast("bitcast", bits, F32), lift)
        rounded = self.select(is_nan, value, self.intrinsic("copysign", size, value))
        return self.recast("fptrunc", rounded, STORED[dtype])

    @contextlib.contextmanager
    def loop(self, index: Reg, test: str, bound: Reg, *carried: Reg) -> Iterator[list[Reg]]:
        """Emit `while index <test> bound`.

        It yields `[index, *carried]`. The body replaces the items with their next values, and
        after the loop the list holds the final ones.
        """
        before = self.block
        head, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        variables = [self.phi(value.type) for value in (index, *carried)]
        self.cbranch(self.icmp_signed(test, variables[0], bound), body, after)
        self.position_at_end(body)
        values = list(variables)
        yield values
        for variable, first, following in zip(variables, (index, *carried), values, strict=True):
            variable.add_incoming(first, before)
            variable.add_incoming(following, self.block)
        self.branch(head)
        self.position_at_end(after)
        values[:] = variables
