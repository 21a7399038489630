"""Where a table's rows lie, and who else can reach them there."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._backends import memory
from leanstep._tables.costs import Fallback
from leanstep._tables.wrapper import Geometry
from leanstep._torch import storage_of, storage_users

_HELD = Fallback(
    "something else holds its memory: a NumPy array, a DLPack capsule, a TorchScript module, or a "
    "tensor from before it became a table, such as the one that from_pretrained was given",
    "Delete that or make it a copy, and steps will be cheap again",
)
_SHARED = Fallback(
    "it is in shared memory, where other processes would see old rows. Spawning DataLoader workers "
    "moves it there, if their dataset or collate_fn refers to the model",
    "Unless you mean to share it, keep the model out of the workers, and take a table back with "
    "weight.data = weight.data.clone()",
)
_BORROWED = Fallback(
    "its memory belongs to a NumPy array or another buffer, through which old rows could be read",
    "Give it memory of its own with weight.data = weight.data.clone()",
)


class Storage:
    """Allocates a table's state. This kind is torch's own memory, of a fixed size.

    Attributes:
        grows: Whether `longer` works.
        on_disk: Whether the rows lie on disk, so that the table's memory is only a cache of them.
    """

    grows = on_disk = False

    def zeros(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Return zeros for the state of that name, or for the "weight" or the "stamps"."""
        return memory.zeros(shape, dtype, device)

    def longer(self, name: str, tensor: Tensor, rows: int) -> Tensor:
        """Return a tensor with the same leading rows and then zeros. The old one stays usable."""
        raise NotImplementedError

    def holds(self, tensor: Tensor) -> bool:
        """Tell whether a tensor lies in a mapping that this storage has made."""
        return False

    def check_process(self) -> None:
        """Raise if the rows' files belong to the process from which this one was forked."""


#: The storage of every table that doesn't grow.
FIXED = Storage()


def _references(tensor: Tensor) -> int:
    """Count who holds a tensor's `Storage` object. Torch makes just one, and counts it once."""
    return sys.getrefcount(tensor.untyped_storage())


_NO_REFERENCES = _references(torch.empty(1, device="cpu"))


class Column:
    """The real memory of one of a table's tensors: its weights, or one piece of its state.

    Attributes:
        tensor: Nothing outside the table refers to this object.
    """

    def __init__(self, tensor: Tensor, storage: Storage) -> None:
        self._earlier: list[Tensor] = []  # shorter versions that someone may still hold
        self._move_in(tensor, is_ours=storage.holds(tensor))

    def __deepcopy__(self, memo: Any) -> None:
        """See `Table.__deepcopy__`."""

    def _move_in(self, tensor: Tensor, *, is_ours: bool) -> None:
        with torch.inference_mode(False):
            self.tensor = tensor.data
        self.geometry = Geometry.of(tensor)
        self._is_ours = is_ours
        self._is_shared = not self._is_ours and memory.is_shared(tensor)
        self._is_borrowed = not self._is_ours and memory.is_borrowed(tensor)

    @property
    def capacity(self) -> int:
        """The bytes that its views can reach."""
        return self.tensor.untyped_storage().nbytes()

    def grow(self, longer: Tensor, *, lent: bool) -> None:
        if lent:
            self._earlier.append(self.tensor)
        self._move_in(longer, is_ours=True)

    def rows_reached(self, view: Geometry) -> range | None:
        """Return the rows that a view covers, or None if that may be all of them."""
        if not self.geometry.shape or not self.tensor.is_contiguous():
            return None
        rows = view.rows_in(self.geometry)
        return None if len(rows) == self.geometry.shape[0] else rows

    def is_held(self, own_views: int = 0) -> bool:
        """Tell whether anything but the table, with its `own_views`, has hold of the storage."""
        self._earlier = [tensor for tensor in self._earlier if is_held(tensor, 0)]
        return bool(self._earlier) or is_held(self.tensor, own_views)

    def fallback(self, own_views: int) -> Fallback | None:
        """Say how the memory could be read without the table's knowing, if it could."""
        if (
            not self._is_shared
            and not self._is_ours
            and self.tensor.is_cpu
            and self.tensor.is_shared()
        ):
            self._is_shared = memory.is_shared(self.tensor)  # It may have been moved there.
        if self._is_shared or self._is_borrowed:
            return _SHARED if self._is_shared else _BORROWED
        return _HELD if self.is_held(own_views) else None


def is_held(tensor: Tensor, own_views: int) -> bool:
    # The tensor is one user of its storage, and the `Storage` object that is made here another.
    return _references(tensor) > _NO_REFERENCES or storage_users(storage_of(tensor)) > 2 + own_views
