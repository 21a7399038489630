"""Matching a pass's bare operations with the example's, when it takes other branches.

Counting alone would hand a residual add's quantizer to an add of noise that only training makes
before it, and the range found there would then clip the real sum.
"""

import dis
import itertools
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from leanstep._frames import frames, module_of

# Frames of these lie between a model's own line and the session that sees its call.
_RELAYS = ("torch.overrides", "torch._tensor", "torch.nn.functional", "torch._jit_internal")
_ENDS = ("RETURN_", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


class Line(NamedTuple):
    """A line of a function, counted from the function's first."""

    function: str
    number: int


def calling_frame(innermost: FrameType | None = None) -> FrameType:
    """Return the frame that called the torch function which a session is handling."""
    outward = itertools.dropwhile(lambda frame: not _is_handler(frame), frames(innermost))
    return next(f for f in outward if not _is_handler(f) and module_of(f) not in _RELAYS)


def _is_handler(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__torch_function__"


def line_of(frame: FrameType) -> Line:
    return Line(frame.f_code.co_qualname, frame.f_lineno - frame.f_code.co_firstlineno)


def match(frame: FrameType, lines: list[Line], done: int) -> int | None:
    """Return which of the example's calls this one is, given their lines and how many are done.

    A call from another line stands for the next one only if it rules that one out, as the two arms
    of an `if` do. Otherwise it is an extra call, and the result is None.
    """
    line = line_of(frame)
    if line in lines[done:]:
        return lines.index(line, done)
    if done >= len(lines) or lines[done].function != line.function:
        return None
    return None if lines[done].number in _lines_after(frame.f_code, frame.f_lasti) else done


@lru_cache(maxsize=1024)
def _lines_after(code: CodeType, offset: int) -> frozenset[int]:
    """Return the lines that a function can go on to from an instruction."""
    steps = list(dis.get_instructions(code))
    index = {step.offset: i for i, step in enumerate(steps)}
    pending, seen = [index[max(each for each in index if each <= offset)]], set()
    while pending:
        if (i := pending.pop()) in seen or i == len(steps):
            continue
        seen.add(i)
        if steps[i].opcode in dis.hasjrel:
            pending.append(index[steps[i].argval])
        if not steps[i].opname.startswith(_ENDS):
            pending.append(i + 1)
    places = (steps[i].positions for i in seen)
    return frozenset(at.lineno - code.co_firstlineno for at in places if at and at.lineno)
