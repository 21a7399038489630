"""Records of the schedule, from which the steps that a row has missed are had."""

from leanstep._history.history import History
from leanstep._history.replay import Replay

__all__ = ["History", "Replay"]
