"""Loops that play a rule's tape over memory. No optimizer's maths is here."""

import os

from leanstep._backends import cpu, portable
from leanstep._backends.base import Backend, Table

_NAMES = ("cpu", "portable")


def forced() -> str:
    """Return the name of the back end that the environment asks for, or ''."""
    return os.environ.get("LEANSTEP_BACKEND", "")


def select(table: Table, *, by_row: bool) -> Backend:
    """Choose a back end for a table: to work on it `by_row`, or else on all of it elementwise."""
    name = forced()
    if name and name not in _NAMES:
        raise ValueError(
            f"LEANSTEP_BACKEND={name!r} names no back end. Unset it, or use one of {_NAMES}."
        )
    device = table.weights.device
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"LEANSTEP_BACKEND=cpu can't serve a tensor on {device}. Unset it.")
    fits = table.ordinary and (table.contiguous if by_row else table.flat)
    if fits and name != "portable" and device.type == "cpu" and cpu.supports(table.dtype):
        return cpu
    return portable
