"""Takes an operator's arrays as tensors, and refuses those that it couldn't safely write."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanstep._backends import memory
from leanstep._backends.base import check_memory
from leanstep._tables.wrapper import memory_of

Array: TypeAlias = Tensor | NDArray[Any]


class Operands:
    """The arrays of one call. The first one taken, the parameter, sets the device."""

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self._taken: list[tuple[str, Array, Tensor, bool]] = []
        self._copies: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def take(
        self,
        name: str,
        array: Array,
        dtypes: Collection[torch.dtype],
        shapes: Sequence[Sequence[int]] = (),
        *,
        written: bool = False,
    ) -> Tensor:
        """Check an array against the allowed dtypes and, if any are given, shapes."""
        tensor = self._as_tensor(name, array, written)
        if tensor is None or tensor.dtype not in dtypes:
            wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise TypeError(self._message(f"{name} is {array.dtype}, but must be {wanted}"))
        if shapes and tuple(tensor.shape) not in map(tuple, shapes):
            wanted = " or ".join(dict.fromkeys(str(tuple(shape)) for shape in shapes))
            raise self.error(f"{name} has shape {tuple(tensor.shape)}, but must have {wanted}")
        if self._taken and tensor.device != (device := self._taken[0][2].device):
            raise self.error(f"{name} is on {tensor.device}, but param is on {device}. Move it")
        self._taken.append((name, array, tensor, written))
        return tensor

    def _as_tensor(self, name: str, array: Array, written: bool) -> Tensor | None:
        if isinstance(array, Tensor):
            if array.layout is not torch.strided or array.is_nested:
                raise TypeError(
                    self._message(f"{name} is not dense. Pass indices and values as dense tensors")
                )
            array = memory_of(array, f"leanstep.ops.{self.caller}")
            check_memory(f"{name}, in {self.caller},", array)
            return array.data
        if not isinstance(array, np.ndarray):
            found = type(array).__name__
            raise TypeError(self._message(f"{name} must be a tensor or an ndarray, not a {found}"))
        if written and not array.flags.writeable:
            raise self.error(f"{name} is read-only, but is updated in place. Pass a copy")
        if array.dtype.kind not in "fi" or array.itemsize > 8:
            return None
        usable = array.flags.writeable and array.flags.aligned and array.dtype.isnative
        if not usable or any(step < 0 or step % array.itemsize for step in array.strides):
            original, array = array, np.array(array, array.dtype.newbyteorder("="), order="C")
            if written:
                self._copies.append((original, array))
        return torch.from_numpy(array)

    def check_aliasing(self) -> None:
        """Raise `ValueError` if an array that is written shares memory, even with itself."""
        regions = [
            (name, memory.region(array) if isinstance(array, Tensor) else array, written)
            for name, array, _, written in self._taken
        ]
        for name, region, written in regions:
            if written and _may_overlap_itself(region):
                raise self.error(f"the elements of {name} share memory. Pass a copy")
        for (name, a, writes), (other, b, also) in itertools.combinations(regions, 2):
            if (writes or also) and np.shares_memory(a, b):
                raise self.error(f"{name} and {other} share memory. Pass a copy of one of them")

    def finish(self) -> None:
        """Publish what has been written: to arrays that torch had to copy, and to autograd."""
        for original, copy in self._copies:
            original[...] = copy
        torch.autograd.graph.increment_version(
            [array for _, array, _, written in self._taken if written and isinstance(array, Tensor)]
        )

    def like_param(self, result: Tensor) -> Array:
        """Return a result as the kind of array that the parameter came as."""
        return result if isinstance(self._taken[0][1], Tensor) else result.numpy()

    def error(self, problem: str) -> ValueError:
        return ValueError(self._message(problem))

    def _message(self, problem: str) -> str:
        return f"{self.caller}: {problem}. Nothing was updated."


def _may_overlap_itself(region: NDArray[Any]) -> bool:
    extent = region.itemsize
    for step, size in sorted(zip(map(abs, region.strides), region.shape, strict=True)):
        if size > 1 and region.size:
            if step < extent:
                return True
            extent += step * (size - 1)
    return False
