"""Saving a model and its optimizer, at any number of ranks."""

import contextlib
import io
import os
import pickle
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._checkpoint import background as in_background
from leanstep._checkpoint import compaction, manifest, outgoing, records, tensors, whole_saves
from leanstep._checkpoint.compaction import Estimate
from leanstep._checkpoint.contents import ModelContents, check_arguments, check_count
from leanstep._checkpoint.index import Part
from leanstep._checkpoint.location import Location, locate
from leanstep._checkpoint.manifest import Listing
from leanstep._checkpoint.optimizers import OptimizerContents, Optimizers, take_apart
from leanstep._checkpoint.outgoing import Outgoing
from leanstep._checkpoint.tensors import Entry
from leanstep._checkpoint.writer import Writer, write_index
from leanstep._tables.lock import LOCK
from leanstep._tables.weight import Weight
from leanstep._torch import eager
from leanstep.distributed import _group


def _copy_notes(notes: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Return a copy of the notes, and their size, unless they couldn't be loaded."""
    buffer = io.BytesIO()
    try:
        torch.save(notes, buffer)
        copied = torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            "save: `extra`, an optimizer's option or a module's extra state holds something that "
            "torch.load(weights_only=True) couldn't read back. Use tensors, numbers, strings, "
            "lists and dicts: a scheduler's state_dict(), not the scheduler. Nothing was written."
        ) from error
    return copied, buffer.tell()


@eager
def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    incremental: bool = False,
    background: bool = False,
    keep: int = 1,
) -> Future[None] | None:
    """Write a checkpoint. In a process group, every rank must call this.

    It replaces the checkpoint at `path` atomically: if the save fails or is killed, that one
    stays whole. It needs no second copy of a table. Signal handlers run once it has ended.

    Args:
        path: A directory that all ranks share, or a URL such as `s3://bucket/run`.
        model: The model, with or without sharded tables, wrapped or not.
        optimizer: Its optimizer, ours or torch's, or a list of optimizers and their `EMA`s.
        extra: Anything small that should be saved in the same step, such as a scheduler's state
            dict and the position in the data. Rank 0's is kept, and `load` returns it.
        incremental: Of each table, write only the rows that have changed since the last
            incremental save to `path`, and the schedule that the other rows have gone through.
            The first save is whole, and so is one now and then, which keeps the chain short.
        background: Return a future at once, and write the state as it is now while training
            goes on. A table's row is copied only if it changes meanwhile; other tensors are
            copied now. The next save waits for this one, and raises its error if it failed.
            A model with a table on disk is saved before the call returns.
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
    optimizers, _ = take_apart("save", optimizer)
    check_arguments("save", path, model)
    check_count("save", "keep", keep, 1)
    location = locate("save", path)
    with in_background.turn(), LOCK, torch.no_grad():
        saving = _group.together("save", _Saving, model, optimizers, extra, incremental, background)
        repair = "Every rank must save the same model and optimizer. Nothing was written."
        _group.require_same("save", saving.describe(), repair)
        try:
            _group.together("save", saving.begin)
            if saving.is_frozen:
                return in_background.start(lambda: saving.run(location, keep))
        except BaseException:
            saving.finish(None)
            raise
        saving.run(location, keep)
    done: Future[None] = Future()
    done.set_result(None)
    return done if background else None


class _Saving:
    """One rank's share of a save. It has written nothing until `run` is called.

    Attributes:
        is_frozen: Whether `begin` sets the state aside, so that `run` needs no lock.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        extra: Any,
        incremental: bool,
        later: bool,
    ) -> None:
        self._contents = contents = ModelContents("save", model)
        self._incremental = incremental
        self._tables = outgoing.find_tables(
            contents, optimizers, incremental=incremental, background=later
        )
        self.is_frozen = later and not any(t.table.storage.on_disk for t in self._tables)
        state, (first, *others) = self._export(optimizers)
        notes = {"model": contents.notes, "optimizer": first, "optimizers": others, "extra": extra}
        notes["starts"] = {k: t._index.saved_start() for k, t in contents.dynamic.items()}
        notes["stacks"] = contents.stacks()
        self._notes, self._notes_size = _copy_notes(notes)

        #: The keys of tied weights, each with the key under which they are written.
        self._same = {key: first for first, *tied in contents.keys_of.values() for key in tied}
        by_rows = {*self._same, *(key for table in self._tables for key in table.record.columns)}
        entries = contents.entries | dict(sorted(state.items()))
        self._entries = {key: entry for key, entry in entries.items() if key not in by_rows}

    def _export(self, optimizers: Sequence[Any]) -> tuple[dict[str, Entry], list[Any]]:
        """Take the optimizers' state dicts. A table whose state a hook has replaced goes whole."""
        exports = [OptimizerContents("save", o, self._contents).export() for o in optimizers]
        entries = {key: entry for own, _ in exports for key, entry in own.items()}

        def is_as_held(table: Outgoing) -> bool:
            keys = table.record.columns[1:] if table.is_optimizers and not table.dynamic else ()
            found = (entries[key].tensor if key in entries else None for key in keys)
            pairs = zip(found, table.table.state.columns.values(), strict=False)
            return all(isinstance(t, Weight) and t._column is c and t.is_whole() for t, c in pairs)

        self._tables = list(filter(is_as_held, self._tables))
        return entries, [notes for _, notes in exports] or [None]

    def describe(self) -> list[str]:
        """List what all ranks must agree on."""
        facts = tensors.describe(self._entries)
        for table in self._tables:
            facts += tensors.describe(table.entries()) or [f"the dynamic {table.record.columns}"]
        return [*facts, f"incremental={self._incremental}", f"background={self.is_frozen}"]

    def begin(self) -> None:
        """Fix the moment that is saved."""
        for key, entry in self._entries.items():
            if isinstance(entry.tensor, Weight):  # The run then rounds as its resumed copy does.
                entry.tensor._table.flush()
            if self.is_frozen:
                self._entries[key] = entry._replace(tensor=entry.tensor.detach().clone())
        backlogs: dict[Any, Any] = {}
        for table in self._tables:
            if self._incremental:
                table.restart()
            if self.is_frozen:
                table.freeze(backlogs)

    def run(self, location: Location, keep: int) -> None:
        """Write and publish the checkpoint. Every rank must call this."""
        published = None
        try:
            with contextlib.ExitStack() as stack:
                since = {table.journal.since for table in self._tables if table.journal}
                writing = manifest.writing(location, since)
                chain = _group.from_leader("save", stack.enter_context, writing)
                chain, work = self._plan(chain)
                name = _group.from_leader("save", manifest.new_part, location, chain)
                part = self._write(location / name, chain[-1].directory if chain else None)

                def publish() -> None:
                    manifest.publish(
                        location, [*chain, write_index(part)._replace(work=work)], keep
                    )

                _group.from_leader("save", publish)
                published = name
                _group.from_leader("save", stack.close)  # No rank returns before all is tidy.
        finally:
            self.finish(published)
        if self._incremental:
            causes: dict[Tensor, str | None] = {t.param: t.why_whole for t in self._tables}
            unseen = dict.fromkeys(self._contents.embeddings(), whole_saves.UNSEEN)
            whole_saves.tell(unseen | causes, self._contents.names, location)

    def finish(self, part: str | None) -> None:
        self._entries = {}  # A future's error would keep the copies alive.
        with LOCK:
            for table in self._tables:
                table.finish(part)

    def _plan(self, chain: list[Listing]) -> tuple[list[Listing], int]:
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
        tables = len(continuing)
        if not (tables and compaction.has_room(chain, increment, whole, sweep, ranks, tables)):
            for table in continuing if len(chain) == 1 else ():  # Else this is a usual compaction.
                table.note_too_costly()
            return [], whole.nbytes
        for table in continuing:
            table.write_as_increment()
        return chain, compaction.work_of(increment, ranks)

    def _write(self, directory: Location, follows: str | None) -> Part:
        writer, entries = Writer(directory), dict(self._entries)
        schedules: list[Any] = []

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
            for table in self._tables:
                if table.is_copied and not table.record.is_listed:
                    table.write_copies(writer)
                elif not table.record.is_listed:
                    entries |= table.entries()
            tensors.write(writer, entries)
            dynamic = self._contents.dynamic
            part = writer.finish(
                self._notes, {k: v for k, v in self._same.items() if k not in dynamic}
            )
        part.follows, part.schedules = follows, schedules
        listed = [t for t in self._tables if self._incremental or t.record.is_listed]
        part.tables = {key: table.record._asdict() for table in listed for key in table.keys}
        return part
