"""What a table tells an observer that wants to know which of its rows have changed."""

from typing import NamedTuple, Protocol

from torch import Tensor

from leanstep._rules.rule import Idle
from leanstep._rules.tape import Tape, Update


class Skipped(NamedTuple):
    """What a step does to the rows that its gradient doesn't list.

    Attributes:
        effect: Its closed form, or else the update itself, which is to be replayed.
        catch_up: The tape that applies closed forms.
        steps: The number of steps before this one.
    """

    effect: Idle | Update
    catch_up: Tape | None
    steps: int


class Changes(Protocol):
    """Sweeps and housekeeping change the meaning of no row, and are not reported."""

    def stepped(self, ids: Tensor, skipped: Skipped | None) -> None:
        """Note a sparse step. Without `skipped`, it left the other rows alone."""

    def edited(self, rows: Tensor | range) -> None:
        """Note rows that have been written outside a step, or may be before the next one."""

    def lost_track(self) -> None:
        """Note that any row may change, or have changed."""
