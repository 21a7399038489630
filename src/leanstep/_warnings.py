"""Warnings about cost, pointed at the user's own line."""

import warnings
from pathlib import Path

import torch

from leanstep._frames import frames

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
    level = 1
    for frame in frames():
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            break
        level += 1
    warnings.warn(message, category, stacklevel=level)
