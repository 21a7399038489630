"""A bounded record of the schedule, from which any run of missed steps is had in O(1)."""

from leanstep._history.history import History

__all__ = ["History"]
