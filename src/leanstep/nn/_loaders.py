"""Serves loaders that go around `load_state_dict`, for entries that are no parameter or buffer.

`from_pretrained` and Accelerate look each key up as an attribute, compare shapes, and assign.
"""

import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from leanstep._torch import no_torch_function

_NO_VALUE = (0, 0, 0)


class _AnyShape:
    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


class _Vacancy(Tensor):
    """What a loader finds under such a key. The module checks the shape when it gets the value."""

    __torch_function__ = no_torch_function
    shape: Any = _AnyShape()


def is_vacancy(value: Tensor) -> bool:
    """Tell whether a loader has nothing for a key, and gives back the like of what it found."""
    return value.size() == _NO_VALUE


class Inbox(dict[str, Any]):
    """A module's `_buffers`, which hands what is assigned under some more names to the module.

    That must have the methods `_receive(name, value)` and `_dtype_of(name)`. The names are never
    listed, so nothing that goes through a model's buffers meets them.
    """

    def __init__(self, module: torch.nn.Module, names: Collection[str]) -> None:
        super().__init__(module._buffers)
        self._module: Any = weakref.proxy(module)
        self._names = names

    def __contains__(self, name: object) -> bool:
        return name in self._names or super().__contains__(name)

    def __missing__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        empty = torch.empty(_NO_VALUE, dtype=self._module._dtype_of(name), device="cpu")
        return empty.as_subclass(_Vacancy)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._names:
            self._module._receive(name, value)
        else:
            super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        if name not in self._names:
            super().__delitem__(name)

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)
