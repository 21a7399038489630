"""Finds out whether a table is being trained through reads that pass the guard by."""

from torch import Tensor

from leanstep._torch import sparse_parts


class Audit:
    """Holds each gradient that reaches a table against the reads that the guard saw.

    A gradient with more rows than those came from elsewhere: from TorchScript, say. Just after
    the guard has gone on, it may also come innocently, from a forward pass that ran before.

    Attributes:
        unseen: Whether such a gradient came in the last step that had any to check.
        proven: Whether one has ever come that can't have been innocent.
    """

    def __init__(self) -> None:
        self.unseen = self.proven = False
        self._unseen_before = self._caught_up = self._checked = False
        self._vouched = self._expected = self._expected_before = 0

    @property
    def persists(self) -> bool:
        """Whether unseen reads look set to go on, so that the user should be told."""
        return self.proven or (self.unseen and self._unseen_before)

    def guard_went_on(self) -> None:
        self._caught_up = False

    def vouch(self, count: int) -> None:
        """Note that `count` rows of the gradient now being computed come from our own lookup."""
        self._vouched += count

    def expect(self, count: int) -> None:
        """Note that a gradient may come back from torch's own read of `count` settled rows."""
        self._expected += max(count, 1)

    def check(self, grad: Tensor | None) -> None:
        """The hook on the parameter."""
        known, self._vouched = self._vouched + self._expected + self._expected_before, 0
        if grad is None:
            return
        if not self._checked:
            self._checked, self._unseen_before, self.unseen = True, self.unseen, False
        if known >= (sparse_parts(grad)[0].shape[1] if grad.is_sparse else 1):
            self._caught_up = True  # Backward has reached forward passes that the guard saw.
        else:
            self.unseen = True
            self.proven |= self._caught_up

    def next_step(self) -> None:
        self._checked = False
        self._expected_before, self._expected = self._expected, 0
