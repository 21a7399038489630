"""What can be told about Python code without running it."""

import dis
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1] / "_")[:-1],
)


def is_library(module_name: str | None) -> bool:
    """Tell whether a module is Python's, ours or an installed package's."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or file.startswith(_LIBRARIES)


class Names(NamedTuple):
    """The variables and attributes that some code mentions.

    Attributes:
        counted: Those on a line like `calls += 1`.
        used: Those on any other line.
    """

    counted: set[str]
    used: set[str]


def names_in(code: CodeType) -> Names:
    names = Names(set(), set())
    for line in _lines(code):
        counts = any(
            operand.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and operator.argrepr == "+="
            for operand, operator in itertools.pairwise(line)
        ) and not any("CALL" in step.opname or "JUMP" in step.opname for step in line)
        for step in line:
            # Constants count too, for getattr(x, "name").
            loads = step.opname.startswith("LOAD") and step.opname != "LOAD_CLOSURE"
            if loads and isinstance(step.argval, str) and step.argval.isidentifier():
                (names.counted if counts else names.used).add(step.argval)
    return names


def _lines(code: CodeType) -> Iterator[list[dis.Instruction]]:
    steps = dis.get_instructions(code)
    for _, line in itertools.groupby(steps, lambda step: step.positions and step.positions.lineno):
        yield list(line)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _lines(constant)
