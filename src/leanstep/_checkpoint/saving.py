"""Saving a model and its optimizer, at any number of ranks."""

import contextlib
import io
import os
import pickle
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from leanstep._checkpoint import compaction, manifest, outgoing, records, tensors
from leanstep._checkpoint.compaction import Estimate
from leanstep._checkpoint.contents import ModelContents, check_arguments, check_count
from leanstep._checkpoint.index import Part
from leanstep._checkpoint.location import Location, locate
from leanstep._checkpoint.manifest import Listing
from leanstep._checkpoint.optimizers import OptimizerContents, Optimizers, take_apart
from leanstep._checkpoint.outgoing import Outgoing
from leanstep._checkpoint.tensors import Entry
from leanstep._checkpoint.writer import Writer, write_index
from leanstep._interrupts import Uninterrupted
from leanstep._tables.lock import LOCK
from leanstep._tables.weight import Weight
from leanstep._torch import eager
from leanstep._warnings import DenseCostWarning
from leanstep.distributed import _group

#: For each big table, how many incremental saves in a row have not known what changed in it.
_UNKNOWN: Any = WeakIdKeyDictionary()
_BIG, _UNKNOWN_BEFORE_WARNING = 2**26, 4


def _check_notes(notes: dict[str, Any]) -> int:
    """Return the size of the notes, unless they couldn't be loaded."""
    buffer = io.BytesIO()
    try:
        torch.save(notes, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            "save: `extra`, an optimizer's option or a module's extra state holds something that "
            "torch.load(weights_only=True) couldn't read back. Use tensors, numbers, strings, "
            "lists and dicts: a scheduler's state_dict(), not the scheduler. Nothing was written."
        ) from error
    return buffer.tell()


@eager
def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    incremental: bool = False,
    keep: int = 1,
) -> None:
    """Write a checkpoint. In a process group, every rank must call this.

    It replaces the checkpoint at `path` atomically: if the save fails or is killed, that one
    stays whole. It needs no second copy of a table. Signal handlers run once it has ended.

    Args:
        path: A directory that all ranks share, or a URL such as `s3://bucket/run`.
        model: The model, with or without sharded tables, wrapped or not.
        optimizer: Its optimizer, ours or torch's, or `[optimizer, ema]`.
        extra: Anything small that should be saved in the same step, such as a scheduler's state
            dict and the position in the data. Rank 0's is kept, and `load` returns it.
        incremental: Of each table, write only the rows that have changed since the last
            incremental save to `path`, and the schedule that the other rows have gone through.
            The first save is whole, and so is one now and then, which keeps the chain short.
        keep: How many saves to keep, this one among them. `load(back=k)` opens an earlier one.

    Raises:
        OSError: The disk is full, say. Nothing is left of this save, and no change is lost.

    Examples:
        >>> import tempfile, torch, leanstep
        >>> table = torch.nn.Embedding(1000, 16, sparse=True)
        >>> optimizer = leanstep.optim.AdamW(table.parameters())
        >>> with tempfile.TemporaryDirectory() as path:
        ...     for step in range(3):
        ...         optimizer.zero_grad()
        ...         table(torch.tensor([step])).sum().backward()
        ...         optimizer.step()
        ...         leanstep.save(path, table, optimizer, extra={"step": step}, incremental=True)
        ...     leanstep.load(path, table, optimizer)
        {'step': 2}
    """
    optimizer, _ = take_apart("save", optimizer)
    check_arguments("save", path, model, optimizer)
    check_count("save", "keep", keep, 1)
    location = locate("save", path)
    with Uninterrupted(LOCK), torch.no_grad(), contextlib.ExitStack() as stack:
        saving = _group.together("save", _Saving, model, optimizer, extra, incremental)
        repair = "Every rank must save the same model and optimizer. Nothing was written."
        _group.require_same("save", saving.describe(), repair)
        chain = _group.from_leader("save", stack.enter_context, manifest.writing(location))
        chain, work = saving.plan(chain)
        name = _group.from_leader("save", manifest.new_part, location, chain)
        part = saving.write(location / name, chain[-1].directory if chain else None)

        def publish() -> None:
            manifest.publish(location, [*chain, write_index(part)._replace(work=work)], keep)

        _group.from_leader("save", publish)
        _group.from_leader("save", stack.close)  # No rank returns before the files are tidy.
        if incremental:
            saving.restart(name)


class _Saving:
    """One rank's share of a save. It has written nothing until `write` is called."""

    def __init__(self, model: nn.Module, optimizer: Any, extra: Any, incremental: bool) -> None:
        self._contents = contents = ModelContents("save", model)
        self._incremental = incremental
        self._tables = outgoing.find_tables(contents, optimizer, incremental=incremental)
        self._notes = {"model": contents.notes, "optimizer": None, "extra": extra}
        self._notes["starts"] = {k: t._index.saved_start() for k, t in contents.dynamic.items()}
        state: dict[str, Entry] = {}
        if optimizer is not None:
            state, self._notes["optimizer"] = self._export(optimizer)
        self._notes_size = _check_notes(self._notes)

        #: The keys of tied weights, each with the key under which they are written.
        self._same: dict[str, str] = {}
        firsts: dict[Tensor, str] = {}
        for key, param in contents.params.items():
            if firsts.setdefault(param, key) != key:
                self._same[key] = firsts[param]
        by_rows = {*self._same, *(key for table in self._tables for key in table.record.columns)}
        entries = contents.entries | dict(sorted(state.items()))
        self._entries = {key: entry for key, entry in entries.items() if key not in by_rows}

    def _export(self, optimizer: Any) -> tuple[dict[str, Entry], dict[str, Any]]:
        """Take the optimizer's state dict. A table whose state a hook has replaced goes whole."""
        entries, notes = OptimizerContents("save", optimizer, self._contents).export()

        def is_as_held(table: Outgoing) -> bool:
            keys = table.record.columns[1:] if table.is_optimizers and not table.dynamic else ()
            found = (entries[key].tensor if key in entries else None for key in keys)
            pairs = zip(found, table.table.state.columns.values(), strict=False)
            return all(isinstance(t, Weight) and t._column is c and t.is_whole() for t, c in pairs)

        self._tables = list(filter(is_as_held, self._tables))
        return entries, notes

    def describe(self) -> list[str]:
        """List what all ranks must agree on."""
        facts = tensors.describe(self._entries)
        for table in self._tables:
            facts += tensors.describe(table.entries()) or [f"the dynamic {table.record.columns}"]
        return [*facts, f"incremental={self._incremental}"]

    def plan(self, chain: list[Listing]) -> tuple[list[Listing], int]:
        """Decide how to write each table. Return the chain to extend, and the new part's work."""
        last = chain[-1].directory if chain and self._incremental else None
        own = _group.together("save", lambda: [table.report(last) for table in self._tables])
        gathered, ranks = _group.gather_objects("save", own), _group.position()[1]
        reports = {t: [theirs[i] for theirs in gathered] for i, t in enumerate(self._tables)}
        costs = [table.estimate(reports[table]) for table in self._tables]
        sizes = [(e.nbytes, len(tensors.blocks_of(e))) for e in self._entries.values()]
        sizes.append((_group.gather_objects("save", self._notes_size)[0], 1))
        rest = [Estimate(nbytes, blocks, nbytes) for nbytes, blocks in sizes]

        whole = Estimate.total(rest + [whole for whole, _ in costs])
        increment = Estimate.total(rest + [changed or whole for whole, changed in costs])
        continuing = [t for t, (_, changed) in zip(self._tables, costs, strict=True) if changed]
        sweep = sum(t.size(reports[t]).sweep() for t in self._tables if t.record.moves)
        if not (continuing and compaction.has_room(chain, increment, whole, sweep, ranks)):
            return [], whole.nbytes
        for table in continuing:
            table.record = table.record._replace(whole=False)
        return chain, compaction.work_of(increment, ranks)

    def write(self, directory: Location, follows: str | None) -> Part:
        writer, entries = Writer(directory), dict(self._entries)
        schedules: list[Any] = []
        for entry in entries.values():  # The run then rounds just as its resumed copy does.
            if isinstance(entry.tensor, Weight):
                entry.tensor._table.flush()
        for table in self._tables:
            entries |= table.entries() if table.record.whole else {}

        def write_rows() -> None:
            numbers: dict[tuple[bytes, bytes], int] = {}  # Tables that step together share one.
            for table in self._tables:
                table.write_rows(writer)
                if not table.record.whole and (schedule := table.schedule) is not None:
                    content = schedule.describe(), schedule.steps.numpy().tobytes()
                    number = numbers.setdefault(content, len(numbers))
                    table.record = table.record._replace(schedule=number)
                    if number == len(schedules):
                        schedules.append(schedule.formulas)
                        if _group.position()[0] == 0:
                            writer.add(records.schedule_key(number), schedule.steps)

        with contextlib.ExitStack() as stack:
            _group.together("save", stack.enter_context, writer.opened())
            _group.together("save", write_rows)
            tensors.write(writer, entries)
            dynamic = self._contents.dynamic
            part = writer.finish(
                self._notes, {k: v for k, v in self._same.items() if k not in dynamic}
            )
        part.follows, part.schedules = follows, schedules
        part.tables = {key: table.record._asdict() for table in self._tables for key in table.keys}
        return part

    def restart(self, part: str) -> None:
        """Record the changes from now on, and warn of big tables whose changes are never known."""
        for table in self._tables:
            table.restart(part)
        known = {table.param for table in self._tables if table.journal is not None}
        embeddings = outgoing.embeddings(self._contents.module)
        for param in embeddings | {table.param for table in self._tables}:
            _UNKNOWN[param] = 0 if param in known else _UNKNOWN.get(param, 0) + 1
            if _UNKNOWN[param] == _UNKNOWN_BEFORE_WARNING and param.nbytes >= _BIG:
                warnings.warn(
                    f"save: {self._contents.names[param]} is written whole each time, since "
                    "leanstep can't tell which of its rows have changed. Give it sparse gradients "
                    "and an optimizer of leanstep's, keep no NumPy view of it, and always save to "
                    "one path.",
                    DenseCostWarning,
                    stacklevel=4,
                )
