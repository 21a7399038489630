"""The hook on a parameter's gradient."""

from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from leanstep._torch import is_ordinary, sparse_parts, storage_of, storage_users, unchecked_sparse


def _with_own_memory(grad: Tensor, ids: Tensor, values: Tensor) -> Tensor | None:
    """Return a gradient that shares memory with nothing, or None if this one doesn't."""
    # The gradient is one user of each storage, and the part that was given is another.
    if storage_users(storage_of(values)) > 2:
        return grad.clone()
    if storage_users(storage_of(ids)) <= 2:
        return None
    return grad.clone() if grad.requires_grad else unchecked_sparse(ids.clone(), values, grad.shape)


class Audit:
    """Gives a sparse gradient memory of its own, and holds it against the reads that the guard saw.

    Torch's sparse gradients are views of the caller's ids, who may fill them with the next batch,
    and of the upstream gradient, which another table may have been given too.

    A gradient with more rows than the guard saw being read came from elsewhere: from TorchScript,
    say. Just after the guard has gone on, it may instead be from a forward pass that ran before.

    Attributes:
        active: Whether the guard is on.
        is_table: Whether the parameter has ever had a sparse gradient.
        unseen: Whether the last step had such a gradient, or one is known to come on every step.
    """

    def __init__(self) -> None:
        self.active = self.unseen = False
        self._proven = self._unseen_before = self._past_old_graphs = self._checked = False
        self._credited = self._expected = self._expected_before = 0
        self._handle: RemovableHandle | None = None
        self.is_table = False

    def attach(self, param: Tensor) -> None:
        """Put the hook on a parameter, unless it is there or no gradient could be sparse."""
        if self._handle is not None or not param.dim() or not is_ordinary(param):
            return
        if param.requires_grad:
            self._handle = param.register_hook(self.check)
        elif param.is_floating_point() and not param.is_inference():  # It may be unfrozen later.
            self._handle = param.requires_grad_().register_hook(self.check)
            param.requires_grad_(False)

    def detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    @property
    def persists(self) -> bool:
        """Whether unseen reads look set to go on, so that the user should be told."""
        return self._proven or (self.unseen and self._unseen_before)

    def resume(self) -> None:
        """Note that the guard has gone on."""
        self.active, self._past_old_graphs = True, False

    def credit(self, count: int) -> None:
        """Note that `count` rows of the gradient now being computed come from our own lookup."""
        self._credited += count

    def expect(self, count: int) -> None:
        """Note that a gradient may come back from torch's own read of `count` settled rows."""
        self._expected += max(count, 1)

    @unserializable_hook
    def check(self, grad: Tensor | None) -> Tensor | None:
        known, self._credited = self._credited + self._expected + self._expected_before, 0
        if grad is None:
            return None
        rows, own = 1, None
        if grad.is_sparse:
            ids, values = sparse_parts(grad)
            rows, self.is_table = ids.shape[1], True
            own = _with_own_memory(grad, ids, values)
        elif not self.is_table and not self.active and grad.dim() != 2:
            self.detach()  # Only a matrix could yet get one of torch's sparse gradients.
        if self.active:
            if not self._checked:
                self._checked, self._unseen_before, self.unseen = True, self.unseen, self._proven
            if known >= rows:
                self._past_old_graphs = True
            else:
                self.unseen = True
                self._proven |= self._past_old_graphs
        return own

    def next_step(self) -> None:
        self._checked = False
        self._expected_before, self._expected = self._expected, 0
