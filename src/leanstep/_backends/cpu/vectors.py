"""A tape's operations, loads, stores and loops, as LLVM vector instructions.

There is no fast-math and no fused multiply-add, so a result is the same at any vector width, on
any thread, and whether a row is read or written.
"""

import contextlib
import platform
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from llvmlite import ir

Reg: TypeAlias = Any  # an llvmlite value

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
STORED = {
    torch.float32: F32,
    torch.float64: F64,
    torch.float16: ir.HalfType(),
    torch.bfloat16: I16,
    torch.int64: I64,
    torch.uint8: I8,
}

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_ON_WORDS = {
    "iadd": "add",
    "imul": "mul",
    "and": "and_",
    "or": "or_",
    "xor": "xor",
    "shl": "shl",
    "shr": "lshr",
}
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
        if name == "ftz":
            return a
        if name in _ON_WORDS:
            words = [self.recast("bitcast", x, I32) for x in operands]
            return self.recast("bitcast", getattr(self, _ON_WORDS[name])(*words), F32)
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

    def combine(self, reduction: str, a: Reg, b: Reg) -> Reg:
        """Take a step of a reduction. That of `row_max` is for numbers that are at least 0."""
        if reduction == "row_max":
            return self.select(self.fcmp_ordered(">", a, b), a, b)
        return self.fadd(a, b)

    def reduce(self, reduction: str, value: Reg) -> Reg:
        """Combine a vector's lanes pairwise, into one lane of float64."""
        while (lanes := value.type.count) > 1:
            half = 1 << (lanes - 1).bit_length() - 1
            parts = [
                self.shuffle_vector(  # Lanes beyond the vector's end are zero.
                    value,
                    self.constant(0, value),
                    ir.Constant(ir.VectorType(I32, half), list(range(start, start + half))),
                )
                for start in (0, half)
            ]
            value = self.combine(reduction, *parts)
        return self.widen(value)

    def words(self, first: Reg, lanes: int, *, rising: bool = False) -> Reg:
        """Return the low bits of an integer in every lane, or counting up from it."""
        value = self.splat(self.one_lane(self.trunc(first, I32)), I32, lanes)
        if rising:
            value = self.add(value, ir.Constant(value.type, list(range(lanes))))
        return self.recast("bitcast", value, F32)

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
        """Load `base[index:][:lanes]`. Half precision comes as float32, and a byte as a word."""
        element = STORED[dtype]
        pointer = self._pointer(base, index, element, ir.VectorType(element, lanes))
        value = self.load(pointer, align=1)
        if dtype == torch.float16:
            return self.recast("fpext", value, F32)
        if dtype == torch.uint8:
            return self.recast("bitcast", self.recast("zext", value, I32), F32)
        if dtype == torch.bfloat16:
            bits = self.recast("zext", value, I32)
            return self.recast("bitcast", self.shl(bits, self.constant(16, bits)), F32)
        return value

    def write(self, base: Reg, index: Reg, dtype: torch.dtype, value: Reg) -> None:
        """Undo `read`. The narrow dtypes are only given values that they hold exactly."""
        element = STORED[dtype]
        if dtype in (torch.uint8, torch.bfloat16):
            bits = self.recast("bitcast", value, I32)
            bits = self.lshr(bits, self.constant(16, bits)) if dtype == torch.bfloat16 else bits
            value = self.recast("trunc", bits, element)
        elif value.type.element != element:
            value = self.recast("fptosi" if element == I64 else "fptrunc", value, element)
        self.store(value, self._pointer(base, index, element, value.type), align=1)

    @contextlib.contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        """Have the code inside take denormal numbers for zero, on x86, where they can be slow."""
        if platform.machine() not in ("x86_64", "AMD64"):
            yield
            return
        kind = ir.FunctionType(ir.VoidType(), [I32.as_pointer()])
        save, restore = (
            ir.Function(self.module, kind, f"llvm.x86.sse.{name}mxcsr") for name in ("st", "ld")
        )
        before, during = self.alloca(I32), self.alloca(I32)
        self.call(save, [before])
        self.store(self.or_(self.load(before), I32(0x8040)), during)  # the FTZ and DAZ flags
        self.call(restore, [during])
        yield
        self.call(restore, [before])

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
