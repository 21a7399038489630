"""Warnings about cost, pointed at the user's own line."""

import sys
import warnings
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = tuple(str(Path(file).parent / "_")[:-1] for file in (__file__, torch.__file__))


class DenseCostWarning(UserWarning):
    """Results are right, but something makes every step cost as much as the whole table.

    The message names the cause and the repair. To accept the cost:

    Examples:
        >>> import warnings, leanstep
        >>> warnings.filterwarnings("ignore", category=leanstep.DenseCostWarning)
    """

    __module__ = "leanstep"


def warn_dense_cost(message: str) -> None:
    warn(message, DenseCostWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
