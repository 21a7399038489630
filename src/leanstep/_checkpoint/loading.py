"""Loading a model and its optimizer, at any number of ranks."""

import contextlib
import errno
import os
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._checkpoint import manifest, records, tensors, watching, whole_saves
from leanstep._checkpoint.chain import Chain
from leanstep._checkpoint.contents import ModelContents, check_arguments, check_count, misfit
from leanstep._checkpoint.fitting import Fit
from leanstep._checkpoint.incoming import Incoming
from leanstep._checkpoint.location import locate
from leanstep._checkpoint.optimizers import OptimizerContents, Optimizers, take_apart
from leanstep._checkpoint.reader import Reader
from leanstep._checkpoint.tensors import Entry
from leanstep._interrupts import Uninterrupted
from leanstep._tables.binding import TableBinding
from leanstep._tables.lock import LOCK
from leanstep._tables.table import Table
from leanstep._tables.weight import table_of
from leanstep._torch import eager
from leanstep.distributed import _group
from leanstep.distributed._sharded import find_shards

_ATTEMPTS = 100


@eager
def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    back: int = 0,
    collective: bool = True,
) -> Any:
    """Load what `save` wrote, in place. In a process group of any size, every rank must call this.

    A table that was sharded loads into a plain one, and the other way round. A checkpoint that is
    damaged or doesn't fit is refused before anything is overwritten. No code is run from its files.

    It is safe while another process saves to `path`. Loading an incremental checkpoint into the
    same model again reads only the increments that are new. Without an optimizer, lookups on
    other threads go on until the new rows are ready to be copied in.

    Args:
        path: The directory or URL that was given to `save`.
        model: A model with the same names and shapes in its state dict, in any float dtype.
        optimizer: An optimizer with the same class name and groups. Its options are loaded too.
            Leave it out to load the model alone. It may be a list of optimizers and their `EMA`s.
        strict: If False, load what matches, and list the rest in one warning. A table that has
            grown gets its first rows, and a collection's tables go by their names.
        back: Which of the saves that `keep` has kept: 0 is the last, and 1 the one before.
        collective: If False, read on this rank alone, into a model that has no shards.

    Returns:
        The `extra` that was saved.

    Raises:
        FileNotFoundError: No save to `path` has finished.
        ValueError: The checkpoint is damaged, or doesn't fit.
        OSError: A read failed. If some of the model was overwritten by then, the error says so.

    Examples:
        >>> import tempfile, torch, leanstep
        >>> sharded, plain = leanstep.distributed.ShardedEmbedding(10, 4), torch.nn.Embedding(10, 4)
        >>> with tempfile.TemporaryDirectory() as path:
        ...     leanstep.save(path, sharded)
        ...     leanstep.load(path, plain)
        >>> torch.equal(plain.weight, sharded.full_weight())
        True
    """
    optimizers, averaged = take_apart("load", optimizer)
    check_arguments("load", path, model)
    check_count("load", "back", back, 0)
    location = locate("load", path)
    if not collective and _group.has_peers() and (shards := find_shards(model)):
        raise ValueError(
            f"load: collective=False, but {next(iter(shards)) or 'the model'!r} is sharded, so its "
            "rows are dealt to all ranks. Load on every rank, or into a model with plain tables. "
            "Nothing was changed."
        )

    def prepare(stack: contextlib.ExitStack, chain: Chain) -> _Loading:
        loading = _group.together("load", _Loading, stack, chain, model)
        _group.together("load", loading.match, optimizers, averaged, strict)
        _group.require_same(
            "load", loading.describe(), "Every rank must load alike. Nothing was changed."
        )
        loading.plan()
        _group.together("load", loading.verify)
        _group.together("load", loading.work_out)
        return loading

    is_partly_loaded = False
    with (
        Uninterrupted(LOCK if optimizers else None),
        torch.no_grad(),
        contextlib.ExitStack() as call,
    ):
        if not collective:
            call.enter_context(_group.using(_group.ALONE))
        try:
            for _ in range(_ATTEMPTS):
                listings = _group.from_leader("load", manifest.choose, location, back)
                with contextlib.ExitStack() as stack:
                    chain = Chain(location, listings, stack.enter_context(Reader()))
                    try:
                        loading = prepare(stack, chain)
                    except (ValueError, OSError):
                        if _group.from_leader("load", chain.is_kept):
                            raise
                        continue
                    _group.together("load", loading.fit.report)
                    call.enter_context(LOCK)  # Lookups go on until now, and so may edits.
                    if not all(_group.gather_objects("load", loading.is_as_planned())):
                        continue
                    try:
                        return loading.overwrite()
                    except OSError as error:  # On NFS, an open file goes when another host says so.
                        is_partly_loaded = True
                        traceback.clear_frames(error.__traceback__)  # They hold tables' memory.
                        if error.errno != errno.ESTALE or _group.from_leader("load", chain.is_kept):
                            raise
            raise OSError(
                errno.EBUSY,
                f"load: saves replaced {location} before it could be read, {_ATTEMPTS} times in a "
                "row. Save with a larger `keep`, or less often",
            )
        except Exception as error:
            if is_partly_loaded:
                error.add_note("leanstep.load: a failed read has left the model partly loaded.")
            raise


class _Loading:
    """One rank's share of a load. Only `overwrite` changes the model or the optimizers."""

    def __init__(self, stack: contextlib.ExitStack, chain: Chain, model: nn.Module) -> None:
        self._stack, self._chain = stack, chain
        self._last, self._records = chain.part(chain.last), chain.records(chain.last)
        self._catalog = records.catalog(self._last, self._records)
        is_format_1 = self._last.notes.checksum is None
        self._last.verify(self._last.extents if is_format_1 else [self._last.notes])
        self._notes = self._last.read_notes()
        with LOCK:
            self._contents = ModelContents("load", model, {*self._catalog, *self._records})

    def match(self, optimizers: Sequence[Any], averaged: Sequence[Any], strict: bool) -> None:
        """Find what in the checkpoint goes where."""
        contents, notes, last = self._contents, self._notes, self._last
        dynamic = {k: last.tensors[r.column(0)] for k, r in self._records.items() if r.rows is None}
        self.fit = Fit(contents, self._catalog, strict)
        with LOCK:
            self.fit.compare(dynamic, self._records, notes)
        saved = [*filter(None, [notes["optimizer"], *notes.get("optimizers", ())])]
        self._optimizers: list[Any] = []
        self._states: list[OptimizerContents] = []
        for optimizer in optimizers:
            state = OptimizerContents("load", optimizer, contents)
            if state.prepare(self.fit, saved, needs_average=optimizer in averaged):
                self._optimizers.append(optimizer)
                self._states.append(state)

        by_rows = {contents.params[key] for key in self._records if key in contents.params}
        trained = watching.bindings_of(self._optimizers, by_rows)
        tables: dict[Tensor, Incoming] = {}
        for key, record in self._records.items():
            if key not in (contents.dynamic if record.rows is None else contents.entries):
                continue
            param = contents.params[key] if key in contents.params else contents.entries[key].tensor
            name = record.columns[0].removeprefix("model.")
            is_wanted = record.is_optimizers and any(s.has_saved(name) for s in self._states)
            if is_wanted and key == record.columns[0] and contents.names.get(param) != name:
                fault = f"{key} was trained, but here is not a parameter of its own"
                raise misfit(fault, "To load the model alone, pass no optimizer")
            if param not in tables:  # It may be tied.
                owned = is_wanted and key == record.columns[0]
                tables[param] = Incoming(
                    self._chain, key, param, contents, trained if owned else None
                )
        self._tables = list(tables.values())

    def describe(self) -> list[str]:
        """List what all ranks must agree on."""
        facts = [*tensors.describe(self._contents.entries), *self._contents.dynamic]
        return [*facts, *["an optimizer"] * len(self._states), "no optimizer"]

    def plan(self) -> None:
        """Find the parts that each table needs, which are the same on every rank."""

        def find_positions() -> list[int | None]:
            with LOCK:
                return [table.find_position() for table in self._tables]

        own = _group.together("load", find_positions)
        positions = zip(*_group.gather_objects("load", own), strict=True)

        def go_back() -> None:
            for table, found in zip(self._tables, positions, strict=True):
                table.plan(found[0] if len(set(found)) == 1 else None)

        _group.together("load", go_back)

    def _plain_keys(self) -> list[str]:
        """List the tensors that are read as they stand in the last part."""
        by_rows = {key for record in self._records.values() for key in record.columns}
        wanted = ("model.",) if not self._states else ("model.", "optimizer.")
        keys = (key for key in self._catalog if key not in by_rows and key not in self._records)
        return [key for key in keys if key.startswith(wanted)]

    def verify(self) -> None:
        """Check all but what other ranks read for this one. A follower skips the parts it has."""
        chain, contents = self._chain, self._contents
        follows = any(table.follows for table in self._tables)
        first = min(table.first for table in self._tables) if follows else 0
        sharded = {key for key, entry in contents.entries.items() if entry.layout}
        sharded |= {key for key, table in contents.dynamic.items() if table._is_sharded}
        for part in map(chain.part, range(first, chain.last + 1)):
            part.verify(records.own_extents(part, part.extents, sharded))
        if first > chain.last:
            extents = [b.extent for key in self._plain_keys() for b in self._catalog[key].blocks]
            self._last.verify(records.own_extents(self._last, extents, sharded))

    def work_out(self) -> None:
        """Do all that needs no write to the model."""
        for table in self._tables:
            table.read_schedules()
            table.set_moments_aside()
            table.make_room()

    def is_as_planned(self) -> bool:
        return all(table.is_as_planned() for table in self._tables)

    def overwrite(self) -> Any:
        """Load everything, and return `extra`."""
        contents, stand_ins = self._contents, self.fit.stand_ins
        held: dict[Tensor, dict[str, Tensor]] = {}
        followed_state = {
            t.param: t.kept_state() for t in self._tables if t.follows and t.is_optimizers
        }
        for state in self._states:  # It has the last say, and changes nothing if it refuses.
            held |= _group.together("load", state.load)
        held |= followed_state
        self._adopt(followed_state)
        kept = {table.param for table in self._tables if table.follows}
        watching.forget({*contents.params.values(), *stand_ins} - kept)

        targets = {param: held.pop(param) for param in stand_ins if param in held}
        for param, slots in targets.items():
            stand_in, prefix = stand_ins[param], f"optimizer.{contents.names[param]}."
            held[stand_in.entry.tensor] = {
                s: stand_in.zeros(self._catalog[prefix + s]) for s in slots
            }
        entries = dict(contents.entries)
        for param, slots in held.items():
            name, layout = contents.names[param], contents.layouts.get(param)
            entries |= {f"optimizer.{name}.{s}": Entry(t, layout) for s, t in slots.items()}
        tensors.fill(self._last, {k: entries[k] for k in self._plain_keys() if k in entries})
        del entries
        bindings = watching.bindings_of(self._optimizers, {t.param for t in self._tables})
        followed = [(t, self._load_table(t, held, bindings.get(id(t.param)))) for t in self._tables]
        for param, stand_in in stand_ins.items():
            stand_in.copy(stand_in.entry.tensor, param.detach())
            for slot, tensor in held.pop(stand_in.entry.tensor, {}).items():
                stand_in.copy(tensor, targets[param][slot])
        held |= targets
        del targets
        watching.bindings_of(self._optimizers, self._adopt(held))  # That converts their width.

        keys: dict[str, list[str]] = {}
        for key, record in self._records.items():
            keys.setdefault(record.columns[0], []).append(key)
        for incoming, loaded in followed:
            if loaded is not None:
                incoming.follow(loaded, keys[incoming.record.columns[0]])
        whole_saves.note_load([*(t.param for t in self._tables), *stand_ins], self._chain.path)
        for key, module in contents.dynamic.items():
            module._index.restore_start(self._notes.get("starts", {}).get(key))
        contents.finish(self._notes["model"], {t.param for t, table in followed if table})
        for state in self._states:
            state.finish()
        return self._notes["extra"]

    def _adopt(self, held: dict[Tensor, dict[str, Tensor]]) -> set[Tensor]:
        """Hand state to its optimizers, and return the parameters for which that was news."""
        pairs = [(state, param) for state in self._states for param in held if state.has(param)]
        return {param for state, param in pairs if state.adopt(param, held.pop(param))}

    def _load_table(
        self, incoming: Incoming, held: dict[Tensor, Any], binding: TableBinding | None
    ) -> Table | None:
        """Load one table, and return it unless the next load will have to start afresh."""
        param = incoming.param
        if not incoming.is_optimizers:
            table = incoming.kept if incoming.follows and incoming.kept else incoming.prepare({})
            self._stack.callback(watching.leave, table)
            incoming.apply(table)
            has_other_state = incoming.record.slots and any(s.has(param) for s in self._states)
            if table is table_of(param) and not has_other_state:
                return table
            table.let_go_of_state()
            return None

        tensors = held.pop(param, {})
        if binding is not None and incoming.can_use(table := binding.table):
            self._stack.callback(watching.leave, table)
            incoming.apply(table)
            if not table.storage.on_disk:
                table.flush()  # Tables whose rows are all current can step together.
            return table
        self._stack.callback(watching.leave, table := incoming.prepare(tensors))
        incoming.apply(table)
        held[param] = dict(zip(table.state.columns, watching.tensors_of(table)[1:], strict=True))
        table.let_go_of_state()
        return None
