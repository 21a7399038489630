"""What can be told about Python code without running it: whose it is, and which names it uses."""

import dis
import enum
import functools
import inspect
import itertools
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType

_TRUSTED = frozenset(
    (
        *("torch", "numpy", "leanstep", "builtins", "types", "typing", "typing_extensions", "abc"),
        *("math", "cmath", "numbers", "decimal", "fractions", "statistics", "operator", "enum"),
        *("collections", "itertools", "functools", "heapq", "bisect", "copy", "dataclasses"),
        *("contextlib", "inspect", "re", "string", "json", "argparse", "logging", "warnings"),
        *("reprlib", "textwrap", "pprint"),
    )
)
_LOADS = ("GLOBAL", "NAME", "DEREF", "ATTR", "SUPER_ATTR", "METHOD", "CONST")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_ADDING = ("append", "appendleft", "extend")
_IMMUTABLE_TYPE = 1 << 8  # a flag that classes written in Python never have


class Origin(enum.Enum):
    """How a module's code is treated."""

    FOLLOWED = enum.auto()  # the user's, and other packages': its lines are watched as they run
    TRUSTED = enum.auto()  # code whose results depend only on what it is given
    OUTSIDE = enum.auto()  # the rest of the standard library: clocks, files, threads


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


@functools.cache
def origin_of(module_name: object) -> Origin:
    package = package_of(module_name)
    if package not in sys.stdlib_module_names:
        return Origin.TRUSTED if package in _TRUSTED else Origin.FOLLOWED
    return Origin.TRUSTED if package.lstrip("_") in _TRUSTED else Origin.OUTSIDE


def is_native(kind: type) -> bool:
    """Tell whether a class is written in C, and so may keep state that is not in attributes."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or inspect.isbuiltin(vars(kind).get("__new__"))


def hides_its_state(kind: type) -> bool:
    trusted = origin_of(kind.__module__) is Origin.TRUSTED or kind.__name__ == "pybind11_object"
    return is_native(kind) and not trusted


def is_machinery(kind: type) -> bool:
    """Tell whether a class is ours, or private to torch, and so holds none of a user's settings."""
    return (
        str(kind.__module__).startswith(("leanstep.", "torch._")) or kind.__module__ == "leanstep"
    )


@dataclass
class Names:
    """What some code loads or stores, apart from its local variables.

    Attributes:
        variables: The global ones.
        attributes: Those read from any object, or written to it.
        methods: Attributes that are called.
        stored: Attributes that are assigned.
        opened: The variables, local ones too, whose `__dict__` is read.
        modules: Those that it imports.
        counted: Any of these on a line like `calls += 1`, or before the dot of `log.append(x)`.
        used: Any of these elsewhere.
    """

    variables: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    opened: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    counted: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)

    def update(self, other: "Names") -> None:
        for role, names in vars(other).items():
            getattr(self, role).update(names)


@functools.lru_cache(maxsize=1024)
def names_by_line(code: CodeType) -> dict[int | None, Names]:
    lines: dict[int | None, Names] = defaultdict(Names)
    steps = dis.get_instructions(code)
    for number, line in itertools.groupby(steps, lambda s: s.positions and s.positions.lineno):
        _add_names(lines[number or None], list(line))
    return lines


def names_in(code: CodeType) -> Names:
    """Return the names on all of a function's lines, those of its inner functions included."""
    names = Names()
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    for part in (*names_by_line(code).values(), *inner):
        names.update(part)
    return names


def _add_names(names: Names, line: list[dis.Instruction]) -> None:
    counts = any(
        operand.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and operator.argrepr == "+="
        for operand, operator in itertools.pairwise(line)
    ) and not any("CALL" in step.opname or "JUMP" in step.opname for step in line)
    log = _log_length(line)
    for i, step in enumerate(line):
        name, load = step.argval, step.opname.removeprefix("LOAD_").removeprefix("STORE_")
        if load == "IMPORT_NAME":
            names.modules.add(name)
        elif load == "IMPORT_FROM":
            load = "ATTR"
        elif load == "MATCH_CLASS" and (step.arg or line[i - 1].argval):
            names.attributes.add("__match_args__")  # The pattern reads attributes.
        if load not in _LOADS or not isinstance(name, str):
            continue
        (names.counted if counts or i < log else names.used).add(name)
        if load == "ATTR" and name == "__dict__" and line[i - 1].opname.startswith(_VARIABLES):
            names.opened.add(str(line[i - 1].argval))
        elif load == "METHOD" or (load == "ATTR" and "|self" in step.argrepr):
            names.methods.add(name)  # From Python 3.12 on, these are shown with "NULL|self".
        elif load not in ("DEREF", "CONST"):
            (names.attributes if "ATTR" in load else names.variables).add(name)
            if step.opname == "STORE_ATTR":
                names.stored.add(name)


def _log_length(line: list[dis.Instruction]) -> int:
    """Count the instructions with which a line finds a list to append to, if it starts so."""
    for i, step in enumerate(line):
        if "CALL" in step.opname or "JUMP" in step.opname:
            break
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _ADDING:
            return i
    return 0
