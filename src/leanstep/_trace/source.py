"""Whose code something is, which decides how far a capture looks into it."""

import enum
import functools
import inspect
import re
import sys

_TRUSTED = frozenset(
    (
        *("torch", "numpy", "leanstep", "builtins", "types", "typing", "typing_extensions", "abc"),
        *("math", "cmath", "numbers", "fractions", "statistics", "operator", "enum"),
        *("collections", "itertools", "functools", "heapq", "bisect", "copy", "dataclasses"),
        *("contextlib", "inspect", "re", "string", "json", "argparse", "logging", "warnings"),
        *("reprlib", "textwrap", "pprint", "struct", "unicodedata", "binascii"),
    )
)
_QUESTION = re.compile(r"_?(get|is_|are_|has_|current_|preferred_)|.*(_enabled|_count|memory_\w+)$")
_IMMUTABLE, _CAN_BE_A_BASE = 1 << 8, 1 << 10  # A class written in Python has only the second flag.


class Origin(enum.Enum):
    """How a module's Python is treated. Its C is refused, unless the module is trusted."""

    FOLLOWED = enum.auto()  # the user's, and other packages': its lines are watched as they run
    STANDARD = enum.auto()  # the rest of the standard library: followed where the body calls it
    TRUSTED = enum.auto()  # code that computes from what it is given: see `libraries`


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


@functools.cache
def origin_of(module_name: object) -> Origin:
    package = package_of(module_name)
    if package not in sys.stdlib_module_names:
        return Origin.TRUSTED if package in _TRUSTED else Origin.FOLLOWED
    return Origin.TRUSTED if package.lstrip("_") in _TRUSTED else Origin.STANDARD


def is_question(name: str) -> bool:
    """Tell whether a function of torch's or NumPy's with this name only reports their state."""
    return _QUESTION.match(name) is not None


def is_native(kind: type) -> bool:
    """Tell whether a class is written in C, and so may keep state that is not in attributes."""
    is_fixed = kind.__flags__ & (_IMMUTABLE | _CAN_BE_A_BASE) != _CAN_BE_A_BASE
    is_pybinds = any(base.__name__ == "pybind11_object" for base in kind.__bases__)
    return is_fixed or is_pybinds or inspect.isbuiltin(vars(kind).get("__new__"))


def is_cython(value: object) -> bool:
    return type(value).__name__ == "cython_function_or_method"


def hides_its_state(kind: type) -> bool:
    """Tell whether a class has a part in C that is not known to compute from what it is given."""
    return any(
        is_native(base) and origin_of(base.__module__) is not Origin.TRUSTED
        for base in kind.__mro__
        if base.__name__ != "pybind11_object"
    )


@functools.cache
def is_machinery(module_name: object) -> bool:
    """Tell whether a module is ours, or private to torch, and so holds no user's settings."""
    package, *parts = str(module_name).split(".")
    return package == "leanstep" or (package == "torch" and any(p[:1] == "_" for p in parts))
