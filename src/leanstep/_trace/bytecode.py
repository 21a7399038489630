"""A function's instructions, grouped into expressions, alike for each version of Python."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

#: A variable, and the attributes that are then read from it: `self.config.width`.
Path = tuple[str, ...]

_OPERATIONS = {
    **dict.fromkeys(("LOAD_FAST_CHECK", "LOAD_FAST_BORROW"), "LOAD_FAST"),
    **dict.fromkeys(("LOAD_METHOD", "LOAD_SUPER_ATTR"), "LOAD_ATTR"),
    **dict.fromkeys(("CALL_KW", "CALL_FUNCTION_EX"), "CALL"),
    **dict.fromkeys(("FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE"), "FORMAT_VALUE"),
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_SMALL_INT": "LOAD_CONST",
}
_TWO_IN_ONE = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
LOADS = (*VARIABLES, "LOAD_ATTR")


class Instruction(NamedTuple):
    """One instruction. `before` and `after` are depths of the stack."""

    operation: str
    value: Any
    line: int | None
    before: int
    after: int


class Bytecode:
    """The instructions of one function, without those of its inner functions."""

    def __init__(self, code: CodeType) -> None:
        self.steps: list[Instruction] = []
        depth, depths, indices, jumps = 0, dict[int, int](), {}, []
        for each in dis.get_instructions(code):
            depth, indices[each.offset] = depths.get(each.offset, depth), len(self.steps)
            if each.opcode in dis.hasjrel and each.argval > each.offset:
                depths[each.argval] = depth + dis.stack_effect(each.opcode, each.arg, jump=True)
                jumps.append((len(self.steps), each.argval))
            line = each.positions.lineno if each.positions else None
            for operation, value, effect in _parts(each):
                self.steps.append(Instruction(operation, value, line, depth, depth + effect))
                depth += effect
        self._jumps = [(index, indices[offset]) for index, offset in jumps]
        #: By the index of each call, that of the name which it calls, or else its own.
        self.callees = {i: self._callee(i) for i, s in enumerate(self.steps) if s[0] == "CALL"}

    def expression(self, last: int) -> range:
        """Return the steps that compute the value which step `last` leaves on the stack."""
        floor = self.steps[last].after - 1

        def start(index: int) -> int:
            while index and self.steps[index].before > floor:
                index -= 1
            return index

        first = start(last)
        for origin, target in reversed(self._jumps):  # as in `(a if b else c).d`
            if origin < first < target <= last:
                first = start(origin)
        return range(first, last + 1)

    def path(self, first: int) -> Path:
        """Return the path that starts at a step, which is empty if that loads no variable."""
        if self.steps[first].operation not in VARIABLES:
            return ()
        end = first + 1
        while self.steps[end].operation == "LOAD_ATTR":
            end += 1
        return tuple(step.value for step in self.steps[first:end])

    def callee(self, call: int) -> str | None:
        """Return the last name in what a step calls: `f` in `a.f(x)`."""
        index = self.callees[call]
        return None if index == call else self.steps[index].value

    def _callee(self, call: int) -> int:
        deepest = self.steps[call].after + 1  # Arguments lie above the function and its object.
        for index in reversed(self.expression(call)):
            if self.steps[index].operation in LOADS and self.steps[index].after <= deepest:
                return index
        return call


def _parts(instruction: dis.Instruction) -> Iterator[tuple[str, Any, int]]:
    name, value = instruction.opname, instruction.argval
    if name in _TWO_IN_ONE:
        for operation, variable in zip(_TWO_IN_ONE[name], value, strict=True):
            yield operation, variable, 1 if operation == "LOAD_FAST" else -1
    elif name not in ("EXTENDED_ARG", "NOP"):
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        value = instruction.argrepr if name == "BINARY_OP" else value
        yield _OPERATIONS.get(name, name), value, effect
