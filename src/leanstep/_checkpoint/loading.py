"""Loading a model and its optimizer, at any number of ranks."""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._checkpoint import records, tensors, watching
from leanstep._checkpoint.chain import Chain, open_chain
from leanstep._checkpoint.contents import ModelContents, check_arguments, check_count, misfit
from leanstep._checkpoint.incoming import Incoming
from leanstep._checkpoint.location import locate
from leanstep._checkpoint.optimizers import OptimizerContents, Optimizers, take_apart
from leanstep._checkpoint.tensors import Entry
from leanstep._interrupts import Uninterrupted
from leanstep._tables.lock import LOCK
from leanstep._tables.table import Table
from leanstep._tables.weight import table_of
from leanstep._torch import eager
from leanstep.distributed import _group


@eager
def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, *, back: int = 0
) -> Any:
    """Load what `save` wrote, in place. In a process group of any size, every rank must call this.

    A table that was sharded loads into a plain one, and the other way round. A checkpoint that is
    damaged or doesn't fit is refused before anything is overwritten. No code is run from its files.

    It is safe while another process saves to `path`. Loading an incremental checkpoint into the
    same model again reads only the increments that are new. For that, each table keeps the state
    that moves its idle rows, such as AdamW's moments, until `leanstep.flush(model)`.

    Args:
        path: The directory or URL that was given to `save`.
        model: A model with the same names, shapes and dtypes in its state dict.
        optimizer: An optimizer with the same class name and groups. Its options are loaded too.
            Leave it out to load the model alone. With a moving average, pass `[optimizer, ema]`.
        back: Which of the saves that `keep` has kept: 0 is the last, and 1 the one before.

    Returns:
        The `extra` that was saved.

    Raises:
        FileNotFoundError: No save to `path` has finished.
        ValueError: The checkpoint is damaged, or doesn't fit.

    Examples:
        >>> import tempfile, torch, leanstep
        >>> sharded, plain = leanstep.distributed.ShardedEmbedding(10, 4), torch.nn.Embedding(10, 4)
        >>> with tempfile.TemporaryDirectory() as path:
        ...     leanstep.save(path, sharded)
        ...     leanstep.load(path, plain)
        >>> torch.equal(plain.weight, sharded.full_weight())
        True
    """
    optimizer, needs_average = take_apart("load", optimizer)
    check_arguments("load", path, model, optimizer)
    check_count("load", "back", back, 0)
    location = locate("load", path)

    def prepare(chain: Chain) -> _Loading:
        loading = _group.together("load", _Loading, stack, chain, model, optimizer)
        _group.require_same(
            "load", loading.describe(), "Every rank must load alike. Nothing was changed."
        )
        loading.plan()
        _group.together("load", loading.verify)
        _group.together("load", loading.check, needs_average)
        return loading

    with Uninterrupted(LOCK), torch.no_grad(), contextlib.ExitStack() as stack:
        return open_chain(stack, location, back, prepare).overwrite()


class _Loading:
    """One rank's share of a load. Only `overwrite` changes the model or the optimizer."""

    def __init__(
        self, stack: contextlib.ExitStack, chain: Chain, model: nn.Module, optimizer: Any
    ) -> None:
        self._stack, self._chain, self._optimizer = stack, chain, optimizer
        self._contents = contents = ModelContents("load", model)
        self._state: OptimizerContents | None = None
        self._last, self._records = chain.part(chain.last), chain.records(chain.last)
        self._catalog = records.catalog(self._last, self._records)
        self._tables: list[Incoming] = []
        by_rows = {contents.params[key] for key in self._records if key in contents.params}
        trained, seen = watching.bindings_of(optimizer, by_rows), set()
        for key, record in self._records.items():
            if key not in (contents.dynamic if record.rows is None else contents.entries):
                continue  # `check` will refuse that.
            param = contents.params[key] if key in contents.params else contents.entries[key].tensor
            if param not in seen:  # It may be tied.
                seen.add(param)
                its_state = f"optimizer.{contents.names.get(param)}."
                owned = optimizer is not None and record.is_optimizers and key == record.columns[0]
                owned &= all(column.startswith(its_state) for column in record.columns[1:])
                self._tables.append(
                    Incoming(chain, key, param, contents, trained if owned else None)
                )

    def describe(self) -> list[str]:
        """List what all ranks must agree on."""
        facts = [*tensors.describe(self._contents.entries), *self._contents.dynamic]
        return [*facts, "no optimizer" if self._optimizer is None else "an optimizer"]

    def plan(self) -> None:
        """Find the parts that each table needs, which are the same on every rank."""
        own = _group.together("load", lambda: [table.find_position() for table in self._tables])
        positions = zip(*_group.gather_objects("load", own), strict=True)

        def go_back() -> None:
            for table, found in zip(self._tables, positions, strict=True):
                table.plan(found[0] if len(set(found)) == 1 else None)

        _group.together("load", go_back)

    def _plain_keys(self) -> list[str]:
        """List the tensors that are read as they stand in the last part."""
        by_rows = {key for record in self._records.values() for key in record.columns}
        wanted = ("model.",) if self._optimizer is None else ("model.", "optimizer.")
        keys = (key for key in self._catalog if key not in by_rows and key not in self._records)
        return [key for key in keys if key.startswith(wanted)]

    def verify(self) -> None:
        """Check this rank's share of the checksums. A follower skips the parts that it has."""
        chain, (rank, ranks) = self._chain, _group.position()
        follows = any(table.follows for table in self._tables)
        first = min(table.first for table in self._tables) if follows else 0
        for number in range(first, chain.last + 1):
            chain.part(number).verify(chain.part(number).extents[(rank + number) % ranks :: ranks])
        if first > chain.last:
            blocks = (block for key in self._plain_keys() for block in self._catalog[key].blocks)
            self._last.verify([self._last.notes, *(block.extent for block in blocks)][rank::ranks])

    def check(self, needs_average: bool) -> None:
        self._notes = notes = self._last.read_notes()
        dynamic = {
            k: self._last.tensors[r.column(0)] for k, r in self._records.items() if r.rows is None
        }
        self._contents.check(self._catalog, dynamic, notes["model"])
        if self._optimizer is not None:
            self._state = OptimizerContents("load", self._optimizer, self._contents)
            self._zeros = self._state.prepare(
                self._catalog, notes["optimizer"], needs_average=needs_average
            )
            served = {table.record.columns[0] for table in self._tables if table.is_optimizers}
            for key, record in self._records.items():
                if record.is_optimizers and record.columns[0] not in served:
                    fault = f"{key} was trained, but here is not a parameter of its own"
                    raise misfit(fault, "To load the model alone, pass no optimizer")
        for table in self._tables:
            table.read_schedules()
            table.make_room()

    def overwrite(self) -> Any:
        """Load everything, and return `extra`."""
        contents, state = self._contents, self._state
        held: dict[Tensor, dict[str, Tensor]] = {}
        followed_state = {
            t.param: t.kept_state() for t in self._tables if t.follows and t.is_optimizers
        }
        if state is not None:  # It has the last say, and changes nothing if it refuses.
            held = _group.together("load", state.load, self._zeros)
            del self._zeros
            held |= followed_state
            for param, slots in followed_state.items():
                state.adopt(param, slots)
        kept = {table.param for table in self._tables if table.follows}
        watching.forget(set(contents.params.values()) - kept)

        entries = dict(contents.entries)
        for param, slots in held.items():
            name, layout = contents.names[param], contents.layouts.get(param)
            entries |= {f"optimizer.{name}.{s}": Entry(t, layout) for s, t in slots.items()}
        tensors.fill(self._last, {key: entries[key] for key in self._plain_keys()})
        del entries
        followed = [(table, self._load_table(table, held)) for table in self._tables]
        if state is not None:
            adopted = {param for param in list(held) if state.adopt(param, held.pop(param))}
            watching.bindings_of(self._optimizer, adopted)  # That converts them to its own width.

        for incoming, loaded in followed:
            if loaded is not None:
                incoming.follow(loaded)
        for key, module in contents.dynamic.items():
            module._index.restore_start(self._notes.get("starts", {}).get(key))
        contents.finish(self._notes["model"], {t.param for t, table in followed if table})
        if state is not None:
            state.finish(self._notes["optimizer"])
        return self._notes["extra"]

    def _load_table(self, incoming: Incoming, held: dict[Tensor, Any]) -> Table | None:
        """Load one table, and return it unless the next load will have to start afresh."""
        param, state = incoming.param, self._state
        if not incoming.is_optimizers or state is None:
            table = incoming.kept if incoming.follows and incoming.kept else incoming.prepare({})
            self._stack.callback(watching.leave, table)
            incoming.apply(table)
            if table is table_of(param) and not (state and state.has(param)):
                return table
            table.let_go_of_state()
            return None

        tensors = held.pop(param, {})
        binding = watching.bindings_of(self._optimizer, {param}).get(id(param))
        if binding is not None and incoming.can_use(table := binding.table):
            self._stack.callback(watching.leave, table)
            incoming.apply(table)
            if not table.storage.on_disk:
                table.flush()  # Tables whose rows are all current can step together.
            return table
        self._stack.callback(watching.leave, table := incoming.prepare(tensors))
        incoming.apply(table)
        held[param] = {name: column.tensor for name, column in table.state.columns.items()}
        table.let_go_of_state()
        return None
