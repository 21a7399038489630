"""What a back end is given, and what it must do."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from leanstep._history import History, Replay
from leanstep._rules.encoding import Format, noise_key
from leanstep._rules.stored import Formats
from leanstep._rules.tape import Tape, Update
from leanstep._torch import is_implicit_zero, is_ordinary

HALF = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, torch.float64, *HALF)

_FORMATS = {torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic, and of full-width state, for a parameter of the given dtype."""
    return torch.float32 if dtype in HALF else dtype


def as_real(tensor: Tensor) -> Tensor:
    """View a tensor as real numbers in at least one dimension."""
    if tensor.dim() == 0:
        tensor = tensor.unsqueeze(0)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def refuse_capture(caller: str) -> None:
    """Raise `RuntimeError` if a CUDA graph is being captured: it would replay one step for ever."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{caller}: an update can't be captured in a CUDA graph, since its step count and "
            "options live on the host. Call it outside the graph. Nothing was updated."
        )


def extent(tensor: Tensor) -> int:
    """Return the number of bytes that a tensor's storage must have."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes and tensor.nbytes + int(tensor.storage_offset()) * tensor.itemsize
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize


def int64_at(number: Tensor) -> ctypes.c_int64:
    """View a 0-d int64 on the host, to read and write it without an operator."""
    view = ctypes.c_int64.from_address(number.data_ptr())
    vars(view)["memory"] = number.data  # The view keeps the tensor's memory alive.
    return view


def freed(what: str) -> RuntimeError:
    return RuntimeError(
        f"The memory of {what} has been freed or shrunk (by offloading?). Bring it back before it "
        "is used. Nothing was updated."
    )


def check_memory(what: str, tensor: Tensor) -> None:
    """Refuse a tensor that reaches beyond its storage. Reading it would crash the process."""
    short = is_ordinary(tensor) and tensor.untyped_storage().nbytes() < extent(tensor)
    if short and not is_implicit_zero(tensor):
        raise freed(what)


def plain(tensor: Tensor) -> Tensor:
    """Return a tensor whose memory holds its values in row-major order."""
    if tensor.is_neg() or not tensor.data_ptr():  # Negations and zeros can be implicit.
        return tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor.contiguous()


def with_strides_of(table: "Columns", grad: Tensor) -> Tensor:
    """Return a gradient whose memory holds its values in the order of a flat table's."""
    fits = grad.is_contiguous() if table.contiguous else grad.stride() == table.weights.stride()
    if fits and not grad.is_neg() and grad.data_ptr():
        return grad
    return torch.empty_like(table.weights).copy_(grad)


def _is_gapless(tensor: Tensor) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


@dataclass(frozen=True, eq=False)
class Layout:
    """All that a kernel knows of a table. Equal layouts are one object, and hash by identity.

    Attributes:
        formats: How the weights and each slot are encoded.
        dtypes: Of each stored tensor.
        width: The elements in a row.
    """

    formats: Formats
    dtypes: tuple[torch.dtype, ...]
    width: int

    @functools.cached_property
    def flattened(self) -> "Layout":
        """The layout without its width, which an elementwise step has no need of."""
        return _layout(self.formats, self.dtypes, 0)


_layout = functools.cache(Layout)


class Columns:
    """The memory of a table: its weights and its state, seen as rows of real numbers.

    Args:
        param: The weights.
        state: The stored tensors of the slots, in the order that `_rules/stored.py` gives.
        formats: How the slots are encoded, unless all are in full.

    Attributes:
        tensors: The weights, then the state. Nobody may reshape those that were given.
        contiguous: Whether every tensor is row-major.
        flat: Whether every tensor fills one block of memory, all in the same order.
        stamps: For each row, as int32, the step at which it was last current. See `_history`.
        numbers: If this is a cache, the table's row in each of its own, as int64. Stochastic
            rounding goes by that.
        seed_source: Where the optimizer's state has the seed of any stochastic rounding.
        seed: That seed, as of the latest step.
        noise: The key for that step's rounding.
        prepared: Where a back end keeps what it has worked out, addresses too. It is None while
            someone else could move or free the memory.
    """

    stamps: Tensor
    numbers: Tensor | None = None

    def __init__(
        self, param: Tensor, state: Sequence[Tensor] = (), formats: Formats | None = None
    ) -> None:
        self.tensors = tuple(map(as_real, (param, *state)))
        self.weights = weights = self.tensors[0]
        self.dtype, self.device = weights.dtype, weights.device
        self.shape = weights.shape
        self.rows = self.shape[0]
        self.width = math.prod(self.shape[1:])
        self.size = self.rows * self.width
        self.layout = _layout(
            (_FORMATS.get(self.dtype, Format.FULL), *(formats or [Format.FULL] * len(state))),
            tuple(tensor.dtype for tensor in self.tensors),
            self.width,
        )
        self.ordinary = all(is_ordinary(t) and not t.is_neg() for t in self.tensors)
        self.contiguous = all(tensor.is_contiguous() for tensor in self.tensors)
        self.flat = self.contiguous or (
            _is_gapless(weights) and all(t.stride() == weights.stride() for t in self.tensors)
        )
        self.seed = self.noise = 0
        self.seed_source: ctypes.c_int64 | None = None
        self.prepared: dict[Any, Any] | None = None
        self._extents = [(t, extent(t)) for t in self.tensors] if self.ordinary else []

    def choose_noise(self, count: int) -> None:
        """Set the key for stochastic rounding in the step that follows `count` others."""
        if self.seed_source is not None:
            self.seed = self.seed_source.value
            self.noise = noise_key(self.seed, count)

    def check_memory(self) -> None:
        """Raise `RuntimeError` if a storage has been freed or shrunk behind the table's back."""
        for tensor, needed in self._extents if self.prepared is None else ():
            if tensor.untyped_storage().nbytes() < needed:
                raise freed("a parameter or of its state")

    def addresses(self) -> list[int]:
        """Find the tensors now, since their storage can be moved."""
        self.check_memory()
        return list(map(Tensor.data_ptr, self.tensors))


class Backlog(NamedTuple):
    """The steps that tables' rows have missed.

    With a `History`, `catch_up` makes up for any run of them at once. A `Replay` has none.
    """

    history: History | Replay
    catch_up: Tape | None


class Groups(NamedTuple):
    """The ids of one or more tables, with their duplicates found. `plan` is the back end's own."""

    listed: Tensor  # int64
    starts: Sequence[int]
    counts: Sequence[int]
    plan: Any

    def ids(self, table: int = 0) -> Tensor:
        """Return one table's distinct ids."""
        return self.listed[self.starts[table] : self.starts[table] + self.counts[table]]


class Bags(NamedTuple):
    """Bag `i` holds the ids from `offsets[i]` up to the next offset, or else up to the last id."""

    offsets: Tensor  # int64
    weights: Tensor | None = None  # one for each id, in the working dtype


class BagRows(NamedTuple):
    """The gradient of the ids in some bags, before each has a copy of its bag's row."""

    values: Tensor  # a row for each bag
    bags: Tensor  # for each id, as int64

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def spread(self) -> Tensor:
        """Return a row for each id."""
        return self.values.index_select(0, self.bags)


class OffsetsError(ValueError):
    """The offsets of some bags don't start at 0, or go backwards, or beyond the ids."""


#: Some rows of each of several tables.
Selection: TypeAlias = Groups | Sequence[range]

#: Plays an update over tables that were named beforehand, given their gradients.
DenseStep: TypeAlias = Callable[[Update, Sequence[Tensor]], None]


class Backend(Protocol):
    """Loops over tables. A back end knows no optimizer's maths: it plays tapes.

    Tables that come in one call have one device and one layout. On the CPU, and in dense steps,
    their widths may differ. Gradients come real, and on the table's device and in its dtype. The
    CPU back end also takes `BagRows` for the values of listed rows.
    A row's tensors and its stamp change together, whenever an exception may strike. Results don't
    depend on the thread count.
    """

    def group(self, caller: str, ids: Sequence[Tensor], rows: Sequence[int]) -> Groups:
        """Find the duplicates among each table's 1-d ids. Raise `IndexError` for a bad one."""

    def sum_duplicates(self, groups: Groups, values: Sequence[Tensor]) -> list[Tensor]:
        """Return new tensors, in the working dtype, with a row for each distinct id."""

    def sums_of_squares(self, values: Sequence[Tensor]) -> list[float]:
        """Add up the squares of each of some real tensors, in float64."""

    def step_dense(
        self, update: Update, tables: Sequence[Columns], grads: Sequence[Tensor]
    ) -> None:
        """Update every row of each table."""

    def prepare_dense(self, tables: Sequence[Columns]) -> DenseStep:
        """Make ready to step flat tables, for as long as they stay where they are.

        Each gradient must then lie in memory as its table does. See `with_strides_of`.
        """

    def step_rows(
        self,
        update: Update,
        tables: Sequence[Columns],
        groups: Groups,
        values: Sequence[Tensor],
        backlog: Backlog | None,
    ) -> None:
        """Update the listed rows, all or none.

        With a backlog, catch them up first, and stamp them `history.following`. A history only
        ever advances after such a call, so a back end that mirrors it sees every step.
        """

    def read_rows(self, table: Columns, backlog: Backlog | None, ids: Tensor, out: Tensor) -> None:
        """Put the current weights of the ids into contiguous `out`, writing nothing else.

        The ids are `plain` int64. Raise `IndexError` for one that is out of range. The backlog is
        not a `Replay`'s.
        """

    def pool_rows(
        self, table: Columns, backlog: Backlog | None, ids: Tensor, bags: Bags, out: Tensor
    ) -> Tensor:
        """Like `read_rows`, but add each bag's rows to its row of `out`, in the working dtype.

        Return the number of each id's bag, or raise `OffsetsError`.
        """

    def catch_up_rows(
        self, tables: Sequence[Columns], backlog: Backlog, rows: Selection, min_age: int = 1
    ) -> None:
        """Catch up those of the rows that are at least `min_age` steps behind."""
