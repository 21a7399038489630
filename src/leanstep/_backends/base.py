"""What a back end is given, and what it must do."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from leanstep._history import History
from leanstep._rules.tape import Update
from leanstep._torch import is_ordinary

HALF = (torch.bfloat16, torch.float16)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic, and of the state, for a parameter of the given dtype."""
    return torch.float32 if dtype in HALF else dtype


def as_table(tensor: Tensor) -> Tensor:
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


def plain(tensor: Tensor) -> Tensor:
    """Return a tensor whose memory holds its values in row-major order."""
    if tensor.is_neg() or not tensor.data_ptr():  # Negations and zeros can be implicit.
        return tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor.contiguous()


def lying_like(table: "Table", grad: Tensor) -> Tensor:
    """Return a gradient whose memory holds its values in the order of a flat table's."""
    fits = grad.is_contiguous() if table.contiguous else grad.stride() == table.weights.stride()
    if fits and not grad.is_neg() and grad.data_ptr():
        return grad
    return torch.empty_like(table.weights).copy_(grad)


def _is_gapless(tensor: Tensor) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


class Table:
    """A parameter and its state, seen as rows of real numbers.

    Attributes:
        tensors: The weights, then the state. They share memory with the originals but not their
            version counters, and don't keep the Python objects alive.
        row_sizes: Each tensor's bytes per row.
        contiguous: Whether every tensor is row-major.
        flat: Whether every tensor fills one block of memory, all in the same order.
        noise: The 32-bit key for stochastic rounding. Its owner changes it with every step.
    """

    def __init__(self, param: Tensor, state: Sequence[Tensor] = ()) -> None:
        self.tensors = tuple(as_table(tensor.data) for tensor in (param, *state))
        self.weights = weights = self.tensors[0]
        self.dtype, self.device = weights.dtype, weights.device
        self.shape = weights.shape
        self.rows = self.shape[0]
        self.width = math.prod(self.shape[1:])
        self.size = self.rows * self.width
        self.row_sizes = tuple(math.prod(t.shape[1:]) * t.itemsize for t in self.tensors)
        self.ordinary = all(is_ordinary(t) and not t.is_neg() for t in self.tensors)
        self.contiguous = all(tensor.is_contiguous() for tensor in self.tensors)
        self.flat = self.contiguous or (
            _is_gapless(weights) and all(t.stride() == weights.stride() for t in self.tensors)
        )
        self.noise = 0

    def addresses(self) -> list[int]:
        """Find the tensors now: their storage can be moved, or freed, behind the table's back."""
        addresses = [tensor.data_ptr() for tensor in self.tensors]
        if 0 in addresses and self.size:
            raise RuntimeError(
                "The memory of a parameter or of its state has been freed (by offloading?). "
                "Bring it back before the optimizer uses it."
            )
        return addresses

    def part(self, start: int, stop: int) -> "Table":
        """The given range of rows, as a table that shares this one's memory."""
        weights, *state = (tensor[start:stop] for tensor in self.tensors)
        part = Table(weights, state)
        part.noise = (self.noise + start * self.width) % 2**32
        return part


class Backlog(NamedTuple):
    """How far behind each row of a table is, and how to make up for it."""

    stamps: Tensor  # int32, on the table's device
    history: History
    catch_up: Update


class Groups(NamedTuple):
    """A list of ids, sorted out. `plan` is the back end's own."""

    listed: Tensor  # int64. It starts with the distinct ids.
    distinct: int
    plan: Any

    @property
    def ids(self) -> Tensor:
        return self.listed[: self.distinct]


#: Plays an update over tables that were named beforehand, given their gradients.
DenseStep = Callable[[Update, Sequence[Tensor]], None]


class Backend(Protocol):
    """Loops over tables. A back end knows no optimizer's maths: it plays tapes.

    Gradients come real, on the table's device and (but for the portable back end) in its dtype.
    A row's tensors and its stamp change together, whenever an exception may strike. Results don't
    depend on the thread count.
    """

    def group(self, caller: str, ids: Tensor, rows: int) -> Groups:
        """Find the duplicates among 1-d ids. Raise `IndexError` if one isn't in `range(rows)`."""

    def sum_duplicates(self, groups: Groups, values: Tensor) -> Tensor:
        """Return a new tensor, in the working dtype, with a row for each of `groups.ids`."""

    def step_dense(self, update: Update, work: Sequence[tuple[Table, Tensor]]) -> None:
        """Update every row of each table, given its gradient. The tables share a dtype."""

    def prepare_dense(self, tables: Sequence[Table]) -> DenseStep:
        """Make ready to step flat tables of one dtype, for as long as they stay where they are.

        Each gradient must then lie in memory as its table does. See `lying_like`.
        """

    def step_rows(
        self, update: Update, table: Table, groups: Groups, values: Tensor, backlog: Backlog | None
    ) -> None:
        """Update the listed rows, all or none.

        With a backlog, catch them up first, and stamp them `history.following`. A history only
        ever advances after such a call, so a back end that mirrors it sees every step.
        """

    def read_rows(self, table: Table, backlog: Backlog, ids: Tensor, out: Tensor) -> None:
        """Put the current weights of 1-d ids into contiguous `out`, writing nothing else.

        Raise `IndexError` for an id that is out of range.
        """

    def settle_rows(
        self, table: Table, backlog: Backlog, rows: Groups | range, min_age: int = 1
    ) -> None:
        """Catch up those of the rows that are at least `min_age` steps behind."""
