"""What can be told about Python code without running it."""

import dis
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1] / "_")[:-1],
)
_LOADS = ("GLOBAL", "NAME", "DEREF", "ATTR", "SUPER_ATTR", "METHOD", "CONST")
_ADDING = ("append", "appendleft", "extend")


def is_library(module_name: str | None) -> bool:
    """Tell whether a module is Python's, ours or an installed package's."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or file.startswith(_LIBRARIES)


@dataclass
class Names:
    """What some code loads or stores, apart from its local variables.

    Attributes:
        variables: The global ones.
        attributes: Those read from any object, and strings that `getattr` could be given.
        methods: Attributes that are called.
        optional: Strings on a line with `getattr` or `hasattr`.
        modules: Those that it imports.
        counted: Any of these on a line like `calls += 1`, or before the dot of `log.append(x)`.
        used: Any of these elsewhere.
    """

    variables: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)
    optional: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    counted: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)

    def update(self, other: "Names") -> None:
        for role, names in vars(other).items():
            getattr(self, role).update(names)


def names_in(code: CodeType) -> Names:
    names = Names()
    for line in _lines(code):
        counts = any(
            operand.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and operator.argrepr == "+="
            for operand, operator in itertools.pairwise(line)
        ) and not any("CALL" in step.opname or "JUMP" in step.opname for step in line)
        probes = any(s.opname == "LOAD_GLOBAL" and s.argval in ("getattr", "hasattr") for s in line)
        log = _log_length(line)
        for i, step in enumerate(line):
            name, load = step.argval, step.opname.removeprefix("LOAD_").removeprefix("STORE_")
            if load == "IMPORT_NAME":
                names.modules.add(name)
            elif load == "IMPORT_FROM":
                load = "ATTR"
            if load not in _LOADS or not isinstance(name, str) or not name.isidentifier():
                continue
            (names.counted if counts or i < log else names.used).add(name)
            if probes and load == "CONST":
                names.optional.add(name)
            if load == "METHOD" or (load == "ATTR" and "self" in step.argrepr.partition("|")[2]):
                names.methods.add(name)  # From Python 3.12 on, these are shown with "NULL|self".
            elif load in ("GLOBAL", "NAME"):
                names.variables.add(name)
            elif load != "DEREF":
                names.attributes.add(name)
    return names


def _log_length(line: list[dis.Instruction]) -> int:
    """Count the instructions with which a line finds a list to append to, if it starts so."""
    for i, step in enumerate(line):
        if "CALL" in step.opname or "JUMP" in step.opname:
            break
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _ADDING:
            return i
    return 0


def _lines(code: CodeType) -> Iterator[list[dis.Instruction]]:
    steps = dis.get_instructions(code)
    for _, line in itertools.groupby(steps, lambda step: step.positions and step.positions.lineno):
        yield list(line)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _lines(constant)
