"""Checkpoints, whole or incremental, of one process or many. docs/checkpoints.md has the format.

A checkpoint is a chain of *parts*, each a directory: a whole one, the *base*, and then any number
of *increments*.
"""

from leanstep._checkpoint.loading import load
from leanstep._checkpoint.saving import save

__all__ = ["load", "save"]
