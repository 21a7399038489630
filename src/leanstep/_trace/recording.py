"""A step, as a list of calls on numbered values."""

import enum
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from leanstep import _nest


class TensorMeta:
    """What is known of a tensor without its values. Those that share memory share `storage`."""

    def __init__(self, tensor: Tensor, storage: int) -> None:
        self.shape, self.stride = tuple(tensor.shape), tensor.stride()
        self.dtype, self.device, self.storage = tensor.dtype, tensor.device, storage

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


class Variable:
    """One value of a step: an argument, a tensor that outlives the call, or a call's result.

    Attributes:
        meta: None for what only Python handles, such as a sparse gradient.
        state: The tensor itself, if it outlives the call: a parameter, a buffer or a constant.
    """

    def __init__(self, name: str, meta: TensorMeta | None, state: Tensor | None = None) -> None:
        self.name, self.meta, self.state = name, meta, state


class Kind(enum.Enum):
    OPERATOR = enum.auto()  # one of torch's, which may be compiled
    LOOKUP = enum.auto()  # Python that only reads, and so may run early
    EFFECT = enum.auto()  # Python, or an operator, that runs as it is and where it is


@dataclass(eq=False)
class Call:
    """`results = function(*args, **kwargs)`, with variables in place of tensors.

    Attributes:
        results: A variable, None, or a nest of those.
        writes: The storages that an operator writes to.
        pinned: Whether it matters beyond its results, as a random draw or a write does.
    """

    kind: Kind
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Any = None
    writes: frozenset[int] = frozenset()
    pinned: bool = True

    @functools.cached_property
    def inputs(self) -> list[Variable]:
        return variables_in((self.args, self.kwargs))

    @property
    def outputs(self) -> list[Variable]:
        return [self.results] if type(self.results) is Variable else variables_in(self.results)


@dataclass
class Recording:
    """The calls that make `result`, a nest of variables.

    Attributes:
        holders: The tensors whose `.grad` is set, which must therefore be objects of their own.
    """

    arguments: list[Variable] = field(default_factory=list)
    state: list[Variable] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    result: Any = None
    holders: set[Variable] = field(default_factory=set)


def storages_of(variables: Iterable[Variable]) -> list[int]:
    return [var.meta.storage for var in variables if var.meta is not None]


def variables_in(value: Any) -> list[Variable]:
    return [leaf for leaf in _nest.leaves(value) if isinstance(leaf, Variable)]
