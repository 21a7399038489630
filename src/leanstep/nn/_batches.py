"""Checks a collection's ids, and turns them into one lookup for each of its parameters.

The number of operations here doesn't depend on the number of tables.
"""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor

from leanstep._backends import cpu
from leanstep._rows import ID_DTYPES
from leanstep._torch import is_exporting, is_observed

Ids: TypeAlias = Tensor | Mapping[str, Tensor | Sequence[Tensor | None]]


class Stack:
    """The tables of one width, which lie end to end in one parameter.

    Attributes:
        columns: Each table's position in the collection.
        firsts: Each table's first row in the parameter.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, int]], width: int) -> None:
        self.width = width
        self.names = [name for name, shape in shapes.items() if shape[1] == width]
        self.columns = [i for i, shape in enumerate(shapes.values()) if shape[1] == width]
        self.rows = [shapes[name][0] for name in self.names]
        self.firsts = [0, *itertools.accumulate(self.rows[:-1])]
        self.label = json.dumps(self.names)  # Operators take a string, but no list of them.
        self._constants: dict[torch.device, tuple[Tensor, ...]] = {}

    def constants(self, device: torch.device) -> tuple[Tensor, ...]:
        """Return `firsts`, `rows` and `columns`, and each table's number, as tensors."""
        if is_observed():
            return self._make_constants(device)
        if device not in self._constants:
            with torch.inference_mode(False):
                self._constants[device] = self._make_constants(device)
        return self._constants[device]

    def _make_constants(self, device: torch.device) -> tuple[Tensor, ...]:
        lists = (self.firsts, self.rows, self.columns, list(range(len(self.rows))))
        return tuple(torch.tensor(numbers, device=device) for numbers in lists)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_constants": {}}


class Lookup(NamedTuple):
    """What to read from one of a collection's parameters, as `F.embedding_bag` takes it."""

    key: str  # the parameter's name in `weights`
    ids: Tensor  # row numbers in it, checked
    offsets: Tensor | None
    weights: Tensor | None
    mode: str | None  # None gives each id's row, as `F.embedding` does.
    padding: int | None


class Batch(NamedTuple):
    """A lookup in one stack. Without offsets, its ids are `(bags,)` or `(bags, size)`."""

    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    tables: int
    by_table: bool  # whether all of one table's bags come first, rather than one sample's

    def lookup(self, stack: Stack, mode: str) -> Lookup:
        is_pooled = self.offsets is not None or self.ids.dim() > 1
        return Lookup(str(stack.width), *self[:3], mode if is_pooled else None, None)

    def by_sample(self, pooled: Tensor) -> Tensor:
        """Shape the lookup's result as `(batch, tables, width)`."""
        if self.by_table:
            return pooled.unflatten(0, (self.tables, pooled.shape[0] // self.tables)).transpose(
                0, 1
            )
        return pooled.unflatten(0, (pooled.shape[0] // self.tables, self.tables))


class _Field(NamedTuple):
    """One table's part of a mapping."""

    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None


def _refuse(message: str, error: type[Exception] = ValueError) -> NoReturn:
    raise error(f"EmbeddingCollection: {message}.")


def split_batch(
    ids: Ids, names: list[str], stacks: Sequence[Stack], like: Tensor, mode: str
) -> list[Batch]:
    """Return a lookup for each stack. `like` has the weights' device and dtype."""
    if isinstance(ids, Mapping):
        fields = _fields(ids, names, like, mode)
        if any(f.offsets is not None or f.weights is not None or f.ids.dim() > 1 for f in fields):
            return [_from_fields([fields[i] for i in s.columns], s, like.dtype) for s in stacks]
        ids = torch.stack([field.ids for field in fields], 1)
    _check_integers("ids", ids, like)
    if ids.dim() not in (2, 3) or ids.shape[1] != len(names):
        _refuse(
            f"ids have the shape {tuple(ids.shape)}. For these tables they must be "
            f"(batch, {len(names)}) or (batch, {len(names)}, bag), or a mapping by name"
        )
    return [_from_tensor(ids, stack) for stack in stacks]


def _from_tensor(ids: Tensor, stack: Stack) -> Batch:
    firsts, rows, columns, numbers = stack.constants(ids.device)
    if len(stack.columns) < ids.shape[1]:
        ids = ids.index_select(1, columns)
    if ids.dim() == 3:
        firsts, rows, numbers = firsts[:, None], rows[:, None], numbers[:, None]
    ids = _shift_ids(ids, firsts, rows, numbers, stack.label).flatten(0, 1)
    if ids.dim() == 2 and ids.shape[1] == 0:  # Torch takes empty bags only by their offsets.
        return Batch(ids.flatten(), ids.new_zeros(ids.shape[0]), None, len(stack.rows), False)
    return Batch(ids, None, None, len(stack.rows), by_table=False)


def _from_fields(fields: list[_Field], stack: Stack, dtype: torch.dtype) -> Batch:
    device, size = fields[0].ids.device, _batch_size(fields[0])
    firsts, rows, _, numbers = stack.constants(device)
    ids, lengths = torch.cat([f.ids.flatten() for f in fields]), [f.ids.numel() for f in fields]
    sizes = [f.ids.shape[1] if f.ids.dim() == 2 else 1 for f in fields]
    counts, bag_sizes = torch.tensor([lengths, sizes], device=device)
    regular = (bag_sizes[:, None] * torch.arange(size, device=device)).unbind()
    offsets = [r if f.offsets is None else f.offsets for f, r in zip(fields, regular, strict=True)]
    ends = counts.cumsum(0)
    shifted = _shift_offsets(torch.stack(offsets), ends - counts, counts, numbers, stack.label)
    numbers = _numbers(counts, ids.shape[0])
    ids = _shift_ids(ids, firsts[numbers], rows[numbers], numbers, stack.label)
    weights = None
    if any(field.weights is not None for field in fields):
        ones = torch.ones(ids.shape, dtype=dtype, device=device).split(lengths)
        parts = [
            o if f.weights is None else f.weights.flatten()
            for f, o in zip(fields, ones, strict=True)
        ]
        weights = torch.cat(parts).to(dtype)
    return Batch(ids, shifted.flatten(), weights, len(fields), by_table=True)


def _numbers(counts: Tensor, total: int) -> Tensor:
    """Repeat each position in `counts` that many times, in operators that ONNX has too."""
    marks = counts.new_zeros(total + 1).scatter_add(0, counts.cumsum(0), torch.ones_like(counts))
    return marks.cumsum(0)[:-1]


def _batch_size(field: _Field) -> int:
    return (field.ids if field.offsets is None else field.offsets).shape[0]


def _check_integers(what: str, tensor: Any, like: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in ID_DTYPES or tensor.is_nested:
        found = (
            "nested"
            if getattr(tensor, "is_nested", False)
            else getattr(tensor, "dtype", type(tensor).__name__)
        )
        _refuse(f"{what} must be an int32 or int64 tensor, not {found}", TypeError)
    if tensor.device != like.device:
        _refuse(f"{what} are on {tensor.device}, but the weights are on {like.device}. Move them")


def _fields(ids: Mapping[str, Any], names: list[str], like: Tensor, mode: str) -> list[_Field]:
    missing = [name for name in names if name not in ids]
    if missing or len(ids) != len(names):
        unknown = [name for name in ids if name not in names]
        faults = [f"lacks {missing}"] * bool(missing) + [f"has the unknown {unknown}"] * bool(
            unknown
        )
        _refuse(
            f"the batch {' and '.join(faults)}. It needs ids for each of {names}, and no others"
        )
    fields = [_field(name, ids[name], like, mode) for name in names]
    for name, field in zip(names, fields, strict=True):
        if _batch_size(field) != _batch_size(fields[0]):
            _refuse(
                f"{name!r} has a batch of {_batch_size(field)}, but {names[0]!r} one of "
                f"{_batch_size(fields[0])}. Give each table one bag, or one offset, for each sample"
            )
    return fields


def _field(name: str, given: Any, like: Tensor, mode: str) -> _Field:
    parts = given if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(parts) <= 3:
        _refuse(
            f"{name!r} has {len(parts)} parts. Pass ids, (ids, offsets) or (ids, offsets, weights)"
        )
    ids, offsets, weights = field = _Field(*parts)
    _check_integers(f"the ids of {name!r}", ids, like)
    if offsets is not None:
        _check_integers(f"the offsets of {name!r}", offsets, like)
    if ids.dim() not in (1, 2) or (offsets is not None and (ids.dim(), offsets.dim()) != (1, 1)):
        _refuse(
            f"the ids of {name!r} have the shape {tuple(ids.shape)}. They must be (batch,) or "
            "(batch, bag), or else 1-d beside 1-d offsets"
        )
    if weights is not None and mode != "sum":
        _refuse(f"{name!r} has weights, which need mode='sum'")
    if weights is not None and (not isinstance(weights, Tensor) or weights.shape != ids.shape):
        _refuse(f"the weights of {name!r} must be a tensor of its ids' shape, {tuple(ids.shape)}")
    return field


def _checked_ids(ids: Tensor, firsts: Tensor, rows: Tensor, numbers: Tensor, label: str) -> Tensor:
    is_native = type(ids) is Tensor and ids.is_cpu and ids.numel()
    if is_native and (shifted := cpu.shift_ids(ids, firsts, rows)) is not None:
        return shifted
    # Where a column is one table's, only its largest id needs comparing.
    if ids.numel() and ((ids.min() < 0) | ((ids.amax(0) if ids.dim() > 1 else ids) >= rows).any()):
        bad = (ids < 0) | (ids >= rows)
        index, size, number = (int(t.expand_as(ids)[bad][0]) for t in (ids, rows, numbers))
        _refuse(
            f"index {index} is out of range for the table {json.loads(label)[number]!r}, which has "
            f"{size} rows. Its ids must lie in [0, {size})",
            IndexError,
        )
    return (ids + firsts).contiguous()


def _exported_ids(ids: Tensor, firsts: Tensor, rows: Tensor) -> Tensor:
    """An exported graph can't raise, so send a bad id where the runtime's own lookup refuses it."""
    return torch.where((ids >= 0) & (ids < rows), ids + firsts, 2**62)


def _have_bad_offsets(offsets: Tensor, counts: Tensor) -> Tensor:
    """Tell which tables do, given a row of offsets and a number of ids for each."""
    edges = torch.cat([offsets, counts[:, None]], 1)
    return (edges[:, 0] != 0) | (edges[:, 1:] < edges[:, :-1]).any(1)


def _exported_offsets(offsets: Tensor, firsts: Tensor, counts: Tensor) -> Tensor:
    """Like `_exported_ids`: for bad offsets, look the table's first id up out of range."""
    places = _have_bad_offsets(offsets, counts) * 2**62
    return offsets + firsts[places + torch.arange(len(firsts), device=firsts.device)][:, None]


def _checked_offsets(
    offsets: Tensor, firsts: Tensor, counts: Tensor, _: Tensor, label: str
) -> Tensor:
    if (bad := _have_bad_offsets(offsets, counts)).any():
        number = int(bad.nonzero()[0])
        shown = offsets[number, :10].tolist() + ["..."] * (offsets.shape[1] > 10)
        _refuse(
            f"the offsets of {json.loads(label)[number]!r} are {shown}, for {int(counts[number])} "
            "ids. They must start at 0, never go down, and not exceed the number of ids"
        )
    return offsets + firsts[:, None]


def _operator(
    name: str, check: Callable[..., Tensor], exported: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Callable[..., Tensor]:
    """Make a check that reads values into an operator, which a compiled graph calls as it is."""
    _library.define(
        f"{name}(Tensor values, Tensor firsts, Tensor sizes, Tensor numbers, str label) -> Tensor"
    )
    _library.impl(name, check, "CompositeExplicitAutograd")
    _library.impl(
        name, lambda values, *_: values.new_empty(values.shape, dtype=torch.int64), "Meta"
    )
    operator = getattr(torch.ops.leanstep, name).default

    def call(*arguments: Any) -> Tensor:
        if is_exporting():
            return exported(*arguments[:3])
        return (operator if is_observed() or arguments[0].is_meta else check)(*arguments)

    return call


_library = torch.library.Library("leanstep", "FRAGMENT")
_shift_ids = _operator("shift_ids", _checked_ids, _exported_ids)
_shift_offsets = _operator("shift_offsets", _checked_offsets, _exported_offsets)
