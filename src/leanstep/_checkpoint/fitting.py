"""Compares a checkpoint with a model, and works out what of it can be loaded where."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._backends import memory
from leanstep._checkpoint.contents import ModelContents, misfit
from leanstep._checkpoint.index import Stored
from leanstep._checkpoint.tensors import Entry
from leanstep._storage.budget import require_memory
from leanstep._tables.offloaded import offloaded_table
from leanstep._tables.weight import Weight
from leanstep._warnings import warn
from leanstep.distributed._layout import RowSharding
from leanstep.distributed._sharded import OWNER_KEY
from leanstep.nn import EmbeddingCollection

_REBUILD = "Build the model as it was when it was saved, or pass strict=False"


class Piece(NamedTuple):
    """Consecutive rows of a saved table, and the row at which they begin in the model's."""

    start: int
    length: int
    target: int


class StandIn(NamedTuple):
    """A tensor of the saved shape and dtype, which is loaded in the place of a table.

    So the saved steps move no row that is new, and the rows are rounded only once.
    """

    entry: Entry
    layout: RowSharding | None  # the table's own
    pieces: list[Piece]

    def zeros(self, stored: Stored) -> Tensor:
        """Make a stand-in for a piece of the table's state."""
        tensor = self.entry.tensor
        rows = len(tensor) if stored.shape[0] == self.entry.shape[0] else stored.shape[0]
        return memory.zeros((rows, *stored.shape[1:]), stored.dtype, tensor.device)

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Copy the weights, or a piece of their state, to where they belong."""
        if len(source) != len(self.entry.tensor):  # This state isn't by rows.
            target.copy_(source)
            return
        _, rank, ranks = self.layout or (0, 0, 1)
        for start, length, first in self.pieces:
            own = range(first, first + length)[(rank - first) % ranks :: ranks]
            at = start + own.start - first
            rows = source[at // ranks :] if self.entry.layout else source[at::ranks]
            target[own.start // ranks :][: len(own)].copy_(rows[: len(own)])


class Fit:
    """Takes what a checkpoint can't fill out of a model's `contents`, and puts stand-ins in.

    Args:
        contents: The model's.
        stored: The checkpoint's tensors, as in `records.catalog`.
        strict: Whether any difference but that of one float dtype from another is an error.

    Attributes:
        dropped: The keys of the model that are not loaded.
        stand_ins: By the parameters that they stand in for.
    """

    def __init__(self, contents: ModelContents, stored: Mapping[str, Stored], strict: bool) -> None:
        self._contents, self.stored, self._strict = contents, stored, strict
        self.dropped: set[str] = set()
        self.stand_ins: dict[Tensor, StandIn] = {}
        self._faults: list[str] = []

    def note(self, fault: str, repair: str = _REBUILD) -> None:
        if self._strict:
            raise misfit(fault, repair)
        self._faults.append(fault)

    def report(self) -> None:
        if self._faults:
            lines = "".join(f"\n- {fault}" for fault in self._faults)
            warn(f"load: only what matches is loaded.{lines}")

    def compare_names(
        self, what: str, saved: Iterable[str], ours: Iterable[str], repair: str = _REBUILD
    ) -> None:
        missing, unexpected = (
            sorted(key.removeprefix("model.") for key in keys)[: 5 if self._strict else None]
            for keys in ({*ours} - {*saved}, {*saved} - {*ours})
        )
        faults = [f"the checkpoint lacks {missing} of {what}"] if missing else []
        faults += [f"{what} lacks {unexpected} of the checkpoint"] if unexpected else []
        if faults:
            self.note(", and ".join(faults), repair)

    def _drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._contents.drop(key)
            self.dropped.add(key)

    def compare(
        self, dynamic: Mapping[str, Stored], by_rows: Iterable[str], notes: Mapping[str, Any]
    ) -> None:
        """Go through the model. The checkpoint has some `dynamic` tables, and some `by_rows`."""
        contents, by_rows = self._contents, set(by_rows)
        saved_notes = {f"model.{key}" for key in notes["model"]}
        saved = {key for key in self.stored if key.startswith("model.")}
        self.compare_names("the model's dynamic tables", dynamic, contents.dynamic)
        self._drop(contents.dynamic.keys() - dynamic.keys())
        own_notes = {f"model.{key}" for key in contents.notes}
        if absent := (contents.entries.keys() | own_notes) - saved - saved_notes:
            self._drop(absent - contents.required(absent))
        for theirs, ours in ((saved, {*contents.entries}), (saved_notes, own_notes - self.dropped)):
            self.compare_names("the model", theirs, ours)
            self._drop(ours - theirs)
        for key, table in list(contents.dynamic.items()):
            if dynamic[key].shape[1:] != (table.embedding_dim,):
                shape = torch.Size((len(table.weight), table.embedding_dim))
                self._note_shapes(key, dynamic[key], shape, table.weight.dtype)
                self._drop([key])

        moved = self._compare_collections(notes)
        embeddings = contents.embeddings()
        for key, entry in list(contents.entries.items()):
            (shape, dtype, _), own = self.stored[key], entry.tensor
            casts = dtype == own.dtype or (dtype.is_floating_point and own.is_floating_point())
            pieces = moved.get(key)
            if not casts or (pieces is None and shape != entry.shape):
                self._note_shapes(key, self.stored[key], entry.shape, own.dtype)
                is_table = own in embeddings or isinstance(own, Weight) or key in by_rows
                has_grown = casts and len(shape) == own.dim() and shape[1:] == own.shape[1:]
                has_grown = has_grown and is_table and shape[0] < entry.shape[0]
                pieces = [Piece(0, shape[0], 0)] if has_grown else []
                self._faults[-1] += f". Its first {shape[0]} rows are loaded" if pieces else ""
            elif pieces is None and dtype != own.dtype and key in by_rows:
                pieces = None if offloaded_table(own) else [Piece(0, shape[0], 0)]
            if pieces:
                self._stand_in(key, entry, pieces)
            elif pieces is not None:
                self._drop([key])

    def _note_shapes(self, key: str, saved: Stored, shape: torch.Size, dtype: torch.dtype) -> None:
        self.note(
            f"{key} was saved with shape {tuple(saved.shape)} and {saved.dtype}, but here has "
            f"shape {tuple(shape)} and {dtype}"
        )

    def _compare_collections(self, notes: Mapping[str, Any]) -> dict[str, list[Piece]]:
        """Return the pieces of each parameter whose collection has other tables than it had."""
        contents, moved = self._contents, dict[str, list[Piece]]()
        for prefix, collection in contents.collections().items():
            if prefix + OWNER_KEY not in contents.notes:
                continue
            try:  # That only compares the tables' names and sizes with its own.
                EmbeddingCollection.set_extra_state(collection, notes["model"][prefix + OWNER_KEY])
            except ValueError:
                if self._strict:
                    raise
                contents.drop(prefix + OWNER_KEY)
                for key, ours in contents.stacks().items():
                    theirs = notes.get("stacks", {}).get(key, {})
                    if key.startswith(f"model.{prefix}weights.") and [*ours.items()] != [
                        *theirs.items()
                    ]:
                        moved[key] = self._pieces(key, theirs, ours)
        return moved

    def _pieces(self, key: str, saved: dict[str, int], ours: dict[str, int]) -> list[Piece]:
        self.compare_names(f"the tables in {key}", saved, ours)
        starts, targets = (
            dict(zip(side, itertools.accumulate(side.values(), initial=0), strict=False))
            for side in (saved, ours)
        )
        pieces = []
        for name in (name for name in ours if name in saved):
            if fits := saved[name] <= ours[name]:
                pieces.append(Piece(starts[name], saved[name], targets[name]))
            if saved[name] != ours[name]:
                fault = f"the table {name!r} had {saved[name]} rows, and here has {ours[name]}"
                self.note(fault + ". Those are loaded as its first" * fits)
        return pieces

    def _stand_in(self, key: str, entry: Entry, pieces: list[Piece]) -> None:
        contents, (param, own, _), (shape, dtype, _) = self._contents, entry, self.stored[key]
        if param not in self.stand_ins:  # It may be tied.
            # Rows that move to another rank are read by all.
            stay = own and not any((p.target - p.start) % own.ranks for p in pieces)
            layout = own._replace(rows=shape[0]) if own and stay else None
            rows = layout.own_rows if layout else shape[0]
            if offloaded_table(param) is not None:
                size = rows * shape[1:].numel() * dtype.itemsize
                require_memory(size, f"Loading {key} with another size")
            tensor = memory.zeros((rows, *shape[1:]), dtype, param.device)
            self.stand_ins[param] = StandIn(Entry(tensor, layout), own, pieces)
            contents.names[tensor] = contents.names.get(param, key)
            contents.layouts |= {tensor: layout} if layout else {}
        contents.entries[key] = self.stand_ins[param].entry
        contents.params[key] = contents.entries[key].tensor
