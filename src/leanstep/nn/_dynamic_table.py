"""What all dynamic tables have in common, as modules."""

import operator
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep._options import NON_NEGATIVE, number
from leanstep._tables.index import is_left_out
from leanstep._tables.lock import LOCK
from leanstep._tables.lookup import needs_grad
from leanstep._tables.weight import own, table_of
from leanstep._torch import eager, is_recording
from leanstep.nn import _dynamic_state
from leanstep.nn._hashed_index import HashedIndex
from leanstep.nn._id_map import NONE, Int64s, to_array
from leanstep.nn._storage import GrowingStorage
from leanstep.nn._torch import inside_ddp, is_recomputing
from leanstep.nn._vocabulary import Limits

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

#: Given a caller and this rank's arrays, returns each joined with those of the other ranks.
Sharing = Callable[..., list[Int64s]]


class DynamicTable(nn.Module):
    """A table whose rows belong to ids. Its arguments are those of `DynamicEmbedding`.

    `weight` has a row for each admitted id, in no useful order, and some to spare. Its row 0 is
    zeros, and is what an id without a row reads.
    """

    _is_sharded = False
    weight: Any  # a `Weight`, and so a parameter

    def __init__(
        self,
        embedding_dim: int,
        *,
        max_rows: int | None = None,
        min_count: int = 1,
        max_idle: int | None = None,
        std: float = 1.0,
        seed: int = 0,
        directory: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        caller = type(self).__name__
        self._name: str | None = None  # its name in the model, once `parallelize` has seen it
        self._share: Sharing | None = None  # set if the table has replicas on other ranks
        self.embedding_dim = _whole(caller, "embedding_dim", embedding_dim)
        self._limits = Limits(
            None if max_rows is None else _whole(caller, "max_rows", max_rows),
            _whole(caller, "min_count", min_count),
            None if max_idle is None else _whole(caller, "max_idle", max_idle),
        )
        std, seed = number(caller, "std", std, NON_NEGATIVE), _whole(caller, "seed", seed, None)
        self._device = torch.get_default_device() if device is None else torch.device(device)
        dtype = self._checked_dtype(dtype or torch.get_default_dtype())
        limits, path = self._own_part(None if directory is None else Path(directory))
        self._index = HashedIndex(limits, std, seed, storage := GrowingStorage(path))
        self.weight = nn.Parameter(storage.zeros("weight", (1, self.embedding_dim), dtype))
        self._adopt_weight()

    def _own_part(self, directory: Path | None) -> tuple[Limits, Path | None]:
        """Return the limits and the directory for the rows that this process holds."""
        return self._limits, directory

    def _adopt_weight(self) -> None:
        if (table := own(self.weight, self._index.storage, self._index)) is not None:
            self._index.table = weakref.ref(table)

    def _checked_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in _DTYPES:
            raise TypeError(f"{self._caller()}: rows can't be {dtype}. Use one of {_DTYPES}.")
        return dtype

    @property
    def num_embeddings(self) -> int:
        """The number of ids that have a row."""
        return len(self._index.vocabulary.admitted)

    def ids(self) -> Tensor:
        """Return the ids that have a row, in ascending order, as an int64 tensor on the CPU."""
        with LOCK:
            admitted = self._index.vocabulary.admitted
            return torch.from_numpy(np.sort(admitted.ids[admitted.live_rows()]))

    @eager
    def remove(self, ids: Tensor) -> None:
        """Forget some ids: their rows, their optimizer state and their counts.

        Unknown ids are ignored. A gradient that is pending for a removed id reaches no other.
        """
        flat = self._as_array(ids)
        self._index.remove(flat if self._share is None else self._share(self._caller(), flat)[0])

    @eager
    def prefetch(self, ids: Tensor) -> None:
        """Start to read the rows of some ids, and their state, from disk, and return at once.

        It changes no result. For a table without a `directory` it does nothing.
        """
        self._index.prefetch(self.weight, self._as_array(ids))

    # Lookups

    def _caller(self) -> str:
        return f"{type(self).__name__} {self._name!r}" if self._name else type(self).__name__

    def _as_ids(self, ids: Any) -> Tensor:
        """Return ids as int64 on the host."""
        if isinstance(ids, Tensor) and not ids.is_nested and ids.layout is torch.strided:
            if not (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool):
                return ids.to("cpu", torch.int64)
            found = f"{ids.dtype}, which can't tell all ids apart"
        else:
            found = "a sparse or nested one" if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(
            f"{self._caller()}: ids must be an ordinary tensor of integers, not {found}. Make them "
            "with torch.tensor(ids, dtype=torch.int64), or from strings with leanstep.nn.hash_ids."
        )

    def _as_array(self, ids: Any) -> Int64s:
        """Check that the table can be used now, and return ids as the map takes them."""
        if is_recording():
            raise RuntimeError(
                f"{self._caller()}: a dynamic table can't be traced, since its rows depend on the "
                "ids that it has seen. Look the ids up outside the traced function, as "
                "torch.compile does by itself. To export it, use leanstep.qat.export_onnx."
            )
        weight, index = self.weight, self._index
        table, shape = table_of(weight), weight.shape  # The kernels trust it to have these rows.
        fits = weight.is_cpu and weight.is_contiguous() and shape[1:] == (self.embedding_dim,)
        if not (
            table and table.index is index and fits and shape[0] >= index.vocabulary.admitted.top
        ):
            raise RuntimeError(
                f"{self._caller()}: `weight` has been replaced, moved or resized, so its rows no "
                "longer belong to the table's ids. Use load_state_dict to set rows, and .to() on "
                "the module to cast it."
            )
        return to_array(self._as_ids(ids))

    def _is_learning(self) -> bool:
        return needs_grad(self.weight)

    def _is_admitting(self) -> bool:
        return self.training and self._is_learning() and not is_recomputing()

    def _rows_of(self, ids: Tensor) -> Tensor:
        """Return the row of each id, or 0. In training, ids are first counted and admitted."""
        return self._rows_of_array(self._as_array(ids), ids.shape)

    def _rows_of_array(
        self, ids: Int64s, shape: Sequence[int], occurrences: Int64s | None = None
    ) -> Tensor:
        index, caller, weight = self._index, self._caller(), self.weight
        if not self._is_admitting():
            rows = index.find(caller, weight, ids)
            if not self.training and self._is_learning():
                index.vocabulary.is_frozen = True
        elif self._share is not None:
            # Replicas admit each other's ids, and so give out the same rows.
            everyone, busy = self._share(caller, ids, index.busy_rows(weight))
            index.train(caller, weight, everyone, busy=busy)
            rows = index.find(caller, weight, ids)
        elif inside_ddp() and not self._is_sharded:
            raise RuntimeError(
                f"{caller}: under DistributedDataParallel, each rank would give the same rows "
                "to other ids. Use leanstep.distributed.parallelize in its place."
            )
        else:
            rows = index.train(caller, weight, ids, occurrences)
        return torch.from_numpy(rows.reshape(shape)).clone()  # See `to_array`.

    def _padding(self, rows: Tensor) -> int | None:
        """Return the `padding_idx` that keeps gradients from row 0, if that is needed."""
        return 0 if self._is_learning() and rows.count_nonzero().item() < rows.numel() else None

    def _read(self, rows: Tensor) -> Tensor:
        """Return the current weights of some rows, on the host."""
        weight, pending = self.weight, self._index.pending
        pending.renew_node(weight)
        return pending.watch(F.embedding(rows, weight, self._padding(rows), sparse=True), rows)

    # Checkpoints. They hold ids, never row numbers.

    def _owns(self, ids: Tensor) -> Tensor:
        """Tell which of some ids this process is to hold."""
        return torch.ones_like(ids, dtype=torch.bool)

    def _live_rows(self) -> Tensor:
        """Return the rows that belong to an id, in ascending order."""
        return self._index.entries()[1]

    def _rows_to_save(self, written: Tensor, since: int) -> Tensor:
        """Return, in order, the live rows that are among `written` or were used after `since`."""
        last_used = self._index.vocabulary.admitted.last_used
        rows = np.union1d(written.numpy(), np.flatnonzero(last_used > since))
        rows = rows[rows < len(last_used)]
        return torch.from_numpy(rows[last_used[rows] > 0])

    def _keys(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the id in each of some rows, and when it was last used: 0 if the row is free."""
        admitted, index = self._index.vocabulary.admitted, rows.numpy()
        return torch.from_numpy(admitted.ids[index]), torch.from_numpy(admitted.last_used[index])

    def _rest(self, since: int = 0) -> dict[str, Tensor]:
        """Return the clock, and the id, count and time of each waiting id seen after `since`."""
        vocabulary = self._index.vocabulary
        clock = torch.tensor(vocabulary.clock, device="cpu")
        return {"clock": clock, "waiting": torch.from_numpy(vocabulary.list_waiting(since))}

    def _set_rest(self, rest: Mapping[str, Tensor]) -> None:
        """Merge in what `_rest` gave, on any rank."""
        waiting = rest["waiting"].cpu()
        held = waiting[self._owns(waiting[:, 0])].numpy()
        with LOCK:
            self._index.vocabulary.restore_waiting(held, int(rest["clock"]))

    def _clear(self, keep: Tensor | None = None) -> None:
        """Forget the clock, all counts, and every id but those in `keep`."""
        self._index.clear(self.weight, NONE if keep is None else self._as_array(keep))

    def _place(self, ids: Tensor, last_used: Tensor) -> Tensor:
        """Return the rows of distinct ids. Those that had none get zeros, with fresh state."""
        rows = self._index.restore(self.weight, self._as_array(ids), self._as_array(last_used))
        return torch.from_numpy(rows)

    def _drop(self, ids: Tensor) -> None:
        """Like `remove`, on this rank alone."""
        self._index.remove(self._as_array(ids))

    def _trim(self) -> None:
        """End a load, by evicting what `max_rows` has no room for."""
        self._index.finish_loading()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        others: dict[str, Any] = {}
        super()._save_to_state_dict(others, prefix, True)
        del others[f"{prefix}weight"]
        for key, value in others.items():
            destination[key] = (
                value if keep_vars or key.endswith("_extra_state") else value.detach()
            )
        if not is_left_out():
            destination.update({prefix + k: v for k, v in _dynamic_state.export(self).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [name for name in _dynamic_state.KEYS if prefix + name in state_dict]
        saved = {name: state_dict.pop(prefix + name) for name in keys}
        missing: list[str] = []
        reports = missing, unexpected_keys, error_msgs
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *reports)
        missing_keys += [key for key in missing if key != f"{prefix}weight"]
        if is_left_out():
            return
        missing_keys += [prefix + name for name in _dynamic_state.KEYS if name not in saved]
        try:
            if saved:
                _dynamic_state.load(self, saved)
        except ValueError as error:
            error_msgs.append(f"{self._caller()} at {prefix!r}: {error} The table was not changed.")

    # Casts, moves and copies

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Cast the table, but move only its results."""
        weight = self.weight
        probe = fn(torch.empty(1, dtype=weight.dtype, device="cpu"))
        if probe.is_cpu and probe.is_shared():
            raise RuntimeError(
                f"{self._caller()}: a dynamic table can't be shared between processes, since each "
                "would give out rows of its own. Use leanstep.distributed.ShardedDynamicEmbedding."
            )
        if probe.dtype != weight.dtype:
            self._index.cast(weight, self._checked_dtype(probe.dtype))
        self._device = fn(torch.empty(0, dtype=weight.dtype, device=self._device)).device
        self._parameters["weight"] = None  # Torch sees to anything else that the module holds.
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt_weight()

    def extra_repr(self) -> str:
        index = self._index
        options = {**self._limits._asdict(), "std": index.std, "seed": index.seed}
        options["directory"] = index.directory and repr(str(index.directory.path))
        defaults = {"min_count": 1, "std": 1.0, "seed": 0}
        shown = [
            f"{name}={value}" for name, value in options.items() if value != defaults.get(name)
        ]
        return ", ".join([str(self.embedding_dim), *shown])


def _whole(caller: str, name: str, value: Any, least: int | None = 1) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise TypeError(f"{caller}: {name} must be an int, not {value!r}.") from None
    if least is not None and whole < least:
        raise ValueError(f"{caller}: {name}={whole} is invalid. It must be {least} or more.")
    return whole
