"""The tensors in which a piece of optimizer state is stored."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._backends.base import working_dtype
from leanstep._rules.encoding import Format
from leanstep._rules.rule import Kind, Slot


class Encoded(NamedTuple):
    """A slot, and the format in which one parameter holds it."""

    slot: Slot
    format: Format

    @property
    def names(self) -> tuple[str, ...]:
        """Its keys in the state. Under the slot's own key, torch would take codes for numbers."""
        name = self.slot.name
        return (f"{name}_codes", f"{name}_scales") if self.format.has_scales else (name,)

    def shapes(self, param: Tensor) -> tuple[torch.Size, ...]:
        rows = torch.Size(param.shape[:1] or (1,))
        return (param.shape if self.slot.kind is Kind.ELEMENT else rows, rows)[: len(self.names)]

    def dtypes(self, param: Tensor) -> tuple[torch.dtype, ...]:
        if self.format is not Format.FULL:
            return (torch.uint8, torch.float32) if self.format.has_scales else (torch.bfloat16,)
        dtype = working_dtype(param.dtype)
        return ({Kind.ELEMENT: dtype, Kind.ROW: dtype.to_real()}.get(self.slot.kind, torch.int64),)


def stored_names(encodings: Sequence[Encoded]) -> list[str]:
    """List the keys of the slots' tensors, in the order in which `Columns` takes them."""
    return [e.names[0] for e in encodings] + [name for e in encodings for name in e.names[1:]]
