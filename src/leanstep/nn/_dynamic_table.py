"""What all dynamic tables have in common, as modules."""

import copy
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep._backends.base import FLOATS
from leanstep._bags import without_padding
from leanstep._options import NON_NEGATIVE, number
from leanstep._storage.budget import Budget
from leanstep._storage.id_map import NONE, Int64s, to_array
from leanstep._tables.index import is_left_out
from leanstep._tables.lock import LOCK
from leanstep._tables.lookup import needs_grad
from leanstep._tables.offloaded import offload_parameter, offloaded_table
from leanstep._tables.weight import Weight, own
from leanstep._torch import eager, inside_ddp, inside_function, is_recomputing, is_recording
from leanstep.nn import _dynamic_state, _writes
from leanstep.nn._hashed_index import HashedIndex
from leanstep.nn._loaders import Inbox, is_vacancy
from leanstep.nn._storage import GrowingStorage
from leanstep.nn._vocabulary import Limits

#: Given a caller and this rank's arrays, returns each joined with those of the other ranks.
Sharing = Callable[..., list[Int64s]]


class DynamicTable(nn.Module):
    """A table whose rows belong to ids. Its arguments are those of `DynamicEmbedding`.

    `weight` has a row for each admitted id, in no useful order, and some to spare. Its row 0 is
    zeros, and is what an id without a row reads.
    """

    _is_sharded = False
    padding_idx: int | None = None
    weight: Any  # a `Weight`, and so a parameter

    def __init__(
        self,
        embedding_dim: int,
        *,
        max_rows: int | None = None,
        min_count: int = 1,
        max_idle: int | None = None,
        std: float = 1.0,
        seed: int | None = None,
        padding_idx: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        memory: int | None = None,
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
        std = number(caller, "std", std, NON_NEGATIVE)
        seed = None if seed is None else _whole(caller, "seed", seed, None)
        if padding_idx is not None:
            self.padding_idx = _whole(caller, "padding_idx", padding_idx, -(2**63))
            if self.padding_idx >= 2**63:
                raise ValueError(f"{caller}: padding_idx={padding_idx} is no id. Use an int64.")
        self._arrived: dict[str, Any] = {}  # entries of a state dict that wait for the others
        self._device = torch.get_default_device() if device is None else torch.device(device)
        dtype = self._checked_dtype(dtype or torch.get_default_dtype())
        limits, path = self._own_part(None if directory is None else Path(directory))
        self._index = HashedIndex(caller, limits, std, seed, storage := GrowingStorage())
        # Accelerate's `init_empty_weights` would move a registered one to the meta device.
        zeros = storage.zeros("weight", (1, self.embedding_dim), dtype)
        self._parameters["weight"] = nn.Parameter(zeros)
        self._adopt_weight()
        if path is not None:
            offload_parameter(self.weight, path, Budget(memory))
        elif memory is not None:
            raise ValueError(
                f"{caller}: memory={memory} bounds the cache of a table on disk. Give it a "
                "`directory` too, or bound a table in memory with `max_rows`."
            )

    def _own_part(self, directory: Path | None) -> tuple[Limits, Path | None]:
        """Return the limits and the directory for the rows that this process holds."""
        return self._limits, directory

    def _adopt_weight(self) -> None:
        if (table := own(self.weight, self._index.storage, self._index)) is not None:
            self._index.weight, table.on_write = weakref.ref(self.weight), _writes.on_write
        vars(self)["_buffers"] = Inbox(self, ("weight", *_dynamic_state.KEYS))

    def _checked_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in FLOATS:
            raise TypeError(f"{self._caller()}: rows can't be {dtype}. Use one of {FLOATS}.")
        return dtype

    @property
    def num_embeddings(self) -> int:
        """The number of ids that have a row."""
        with LOCK:
            return len(self._index.vocabulary.admitted)

    def ids(self) -> Tensor:
        """Return the ids that have a row, in ascending order, as an int64 tensor on the CPU."""
        with LOCK:
            admitted = self._index.vocabulary.admitted
            return torch.from_numpy(np.sort(admitted.ids[admitted.live_rows()]))

    @eager
    def contains(self, ids: Tensor) -> Tensor:
        """Tell which of some ids have a row, in a bool tensor like them. It changes nothing."""
        flat = self._as_array(ids)
        with LOCK:
            self._check_loaded()
            found = self._index.vocabulary.admitted.find(flat) > 0
        return torch.from_numpy(found.reshape(ids.shape)).to(ids.device)

    @eager
    def assign(self, ids: Tensor, rows: Tensor) -> None:
        """Set the rows of distinct ids, as for a warm start. `rows` is `ids.shape + (width,)`.

        An id without a row is admitted at once, in any mode, with fresh optimizer state. One that
        has a row keeps its state. All count as just trained.
        """
        caller, flat = f"{self._caller()}.assign", self._as_array(ids)
        if not isinstance(rows, Tensor) or not rows.is_floating_point() or rows.is_sparse:
            found = getattr(rows, "dtype", type(rows).__name__)
            raise TypeError(f"{caller}: rows must be a dense tensor of floats, not {found}.")
        if rows.shape != (shape := (*ids.shape, self.embedding_dim)):
            raise ValueError(
                f"{caller}: rows have the shape {tuple(rows.shape)}, and these ids need {shape}."
            )
        values = rows.detach().to("cpu", self.weight.dtype, copy=True).reshape(len(flat), shape[-1])
        if self._share is not None:
            flat, bits = self._share(caller, flat, to_array(values.double().view(torch.int64)))
            values = torch.from_numpy(bits.view(np.float64)).view(len(flat), shape[-1])
        distinct, chosen = distinct_rows(caller, flat, values)
        if self.padding_idx is not None and self.padding_idx in distinct:
            raise ValueError(
                f"{caller}: the id {self.padding_idx} is padding_idx, which always reads as zeros. "
                "Leave it out. Nothing was changed."
            )
        self._check_loaded()
        self._assign(caller, distinct, chosen.to(self.weight.dtype))

    def _assign(self, caller: str, ids: Int64s, values: Tensor) -> None:
        with LOCK:
            busy = self._index.busy_rows(self.weight)
            busy = busy if self._share is None else self._share(caller, busy)[0]
            self._index.assign(caller, self.weight, ids, values, busy)

    @eager
    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw `n` of the ids that have a row, uniformly and with replacement, as for negatives.

        They are on the device of the table's results. `generator` must be the CPU's.
        """
        caller = f"{self._caller()}.sample"
        n = _whole(caller, "n", n, 0)
        with LOCK:
            self._check_loaded()
            admitted = self._index.vocabulary.admitted
            if n and not len(admitted):
                raise ValueError(
                    f"{caller}: no id has a row yet. Look some up in train() mode, or assign them."
                )
            ids = admitted.sample(n, generator)
        return torch.from_numpy(ids).to(self._device, copy=True)

    def items(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the ids that have a row, with copies of their current rows, a batch at a time.

        They come in no useful order. An id that comes or goes meanwhile may be left out.
        """
        return self._items(_whole(f"{self._caller()}.items", "batch_size", batch_size))

    def _items(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        start = 1
        while True:
            with LOCK, torch.no_grad():
                self._check_weight()
                self._check_loaded()
                rows = self._index.vocabulary.admitted.live_rows_from(start, batch_size)
                if not len(rows):
                    return
                start, places = int(rows[-1]) + 1, torch.from_numpy(rows)
                ids, values = self._keys(places)[0], self._read(places)
            yield ids.to(self._device), values.to(self._device)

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
        self._check_weight()
        return to_array(self._as_ids(ids))

    def _check_weight(self) -> None:
        weight, index = self._parameters.get("weight"), self._index
        with LOCK:  # The kernels trust it to have these rows.
            table: Any = getattr(weight, "_readable", None)
            fits = table is not None and table.index is index
            if fits:
                table.storage.check_process()
            fits = fits and table.row_shape == (self.embedding_dim,)
            fits = fits and table.shape[0] >= index.vocabulary.admitted.top
        if weight is None or not (fits and weight.is_cpu and weight.is_contiguous()):
            raise RuntimeError(
                f"{self._caller()}: `weight` has been replaced, moved or resized, so its rows no "
                "longer belong to the table's ids. Use load_state_dict to set rows, and .to() on "
                "the module to cast it."
            )

    def _is_learning(self) -> bool:
        return needs_grad(self.weight)

    def _is_admitting(self) -> bool:
        # A reentrant checkpoint's first pass is a training lookup, though gradients are off.
        learns = self._is_learning() or (self.weight.requires_grad and inside_function())
        return self.training and learns and not is_recomputing() and self._index.leader is None

    def _trains_alone(self) -> bool:
        """Tell whether, in an ordinary forward pass, `_find` is nothing but the index's `train`."""
        is_alone = self._share is None and self._index.leader is None
        return self.training and is_alone and self.padding_idx is None and not self._arrived

    def _rows_of(self, ids: Tensor) -> Tensor:
        """Return the row of each id, or 0. In training, ids are first counted and admitted."""
        return self._rows_of_array(self._as_array(ids), ids.shape)

    def _rows_of_array(
        self, ids: Int64s, shape: Sequence[int], occurrences: Int64s | None = None
    ) -> Tensor:
        rows = self._find(ids, occurrences)
        return torch.from_numpy(rows.reshape(shape)).clone()  # See `to_array`.

    def _check_room(self, ids: Tensor) -> None:
        """Raise if this rank alone can tell that a lookup would find no room for its ids."""
        if self._share is None and not self._is_sharded and self._is_admitting():
            flat = self._as_array(ids)
            flat = flat if self.padding_idx is None else flat[flat != self.padding_idx]
            with LOCK:
                busy = self._index.busy_rows(self.weight)
                self._index.vocabulary.check_room(self._caller(), flat, busy)

    def _find(self, ids: Int64s, occurrences: Int64s | None = None) -> Int64s:
        if self.padding_idx is None:
            return self._find_unpadded(ids, occurrences)
        rows, kept = np.zeros_like(ids), ids != self.padding_idx
        counts = None if occurrences is None else occurrences[kept]
        rows[kept] = self._find_unpadded(ids[kept], counts)
        return self._index.clear_row_zero(self.weight, rows)

    def _find_unpadded(self, ids: Int64s, occurrences: Int64s | None) -> Int64s:
        index, caller, weight = self._index, self._caller(), self.weight
        self._check_loaded()
        if (rows := index.replays.recall(ids)) is not None:
            pass
        elif not self._is_admitting():
            rows = index.find(weight, ids)
            if not self.training and self._is_learning() and index.leader is None:
                index.vocabulary.is_frozen = True
        elif self._share is not None:
            # Replicas admit each other's ids, and so give out the same rows.
            everyone, busy = self._share(caller, ids, index.busy_rows(weight))
            index.train(caller, weight, everyone, busy=busy)
            rows = index.find(weight, ids)
        elif inside_ddp() and not self._is_sharded:
            raise RuntimeError(
                f"{caller}: under DistributedDataParallel, each rank would give the same rows "
                "to other ids. Use leanstep.distributed.parallelize in its place."
            )
        else:
            rows = index.train(caller, weight, ids, occurrences)
        if weight.requires_grad:
            index.replays.note(ids, rows)
        return rows

    def _without_padding(
        self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Take `padding_idx` out of checked bags."""
        if self.padding_idx is None:
            return ids, offsets, weights
        if offsets is None:
            offsets = torch.arange(len(ids), device=ids.device) * ids.shape[1]
        return without_padding(self.padding_idx, ids, offsets, weights)

    def _padding(self, rows: Tensor) -> int | None:
        """Return the `padding_idx` that keeps gradients from row 0, if that is needed."""
        return 0 if self._is_learning() and rows.count_nonzero().item() < rows.numel() else None

    def _read(self, rows: Tensor) -> Tensor:
        """Return the current weights of some rows, on the host."""
        return self._look_up(F.embedding, rows, sparse=True)

    def _pool(
        self, rows: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str
    ) -> Tensor:
        # Torch has no sparse gradient for a maximum, and leaves padding out of a mean.
        if self._is_learning() and (mode == "max" or (mode == "mean" and self._padding(rows) == 0)):
            places = torch.arange(rows.numel(), device="cpu").view(rows.shape)
            copies = self._read(rows.view(-1))
            return F.embedding_bag(places, copies, offsets, mode=mode, per_sample_weights=weights)
        options = {"mode": mode, "sparse": mode != "max", "per_sample_weights": weights}
        return self._look_up(F.embedding_bag, rows, offsets=offsets, **options)

    def _look_up(self, function: Callable[..., Tensor], rows: Tensor, **options: Any) -> Tensor:
        weight, index = self.weight, self._index
        with index.own_use():
            index.pending.renew_node(weight)
            result = function(rows, weight, padding_idx=self._padding(rows), **options)
            return index.pending.watch(result, rows)

    # Checkpoints. They hold ids, never row numbers.

    def _check_loaded(self) -> None:
        if self._arrived and self._arrived.keys() != {"weight"}:
            missing = [name for name in _dynamic_state.KEYS if name not in self._arrived]
            raise RuntimeError(
                f"{self._caller()}: part of a state dict has been loaded, and {missing} has not. "
                "Load the rest, or a whole one. Rows from elsewhere go under 'ids' and 'weight'."
            )

    def _owns(self, ids: Tensor) -> Tensor:
        """Tell which of some ids this process is to hold."""
        if self.padding_idx is not None:
            return ids != self.padding_idx
        return torch.ones_like(ids, dtype=torch.bool)

    def _live_rows(self) -> Tensor:
        """Return the rows that belong to an id, in ascending order."""
        return self._index.entries()[1]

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
        self._arrived = {}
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
            _dynamic_state.save(self, destination, prefix)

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
        keys = [k for k in ("weight", "ids", *_dynamic_state.KEYS) if prefix + k in state_dict]
        saved = {name: state_dict.pop(prefix + name) for name in keys}
        missing: list[str] = []
        reports = missing, unexpected_keys, error_msgs
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *reports)
        missing_keys += [key for key in missing if key != f"{prefix}weight"]
        if is_left_out():
            return
        try:
            assign = local_metadata.get("assign_to_params_buffers", False)
            lacking = _dynamic_state.receive_once(self, saved, missing_keys, assign=assign)
            missing_keys += [prefix + key for key in lacking]
        except ValueError as error:
            error_msgs.append(f"{self._caller()} at {prefix!r}: {error} The table was not changed.")

    # Loaders that assign entries one by one. See `_loaders.py`.

    def _dtype_of(self, name: str) -> torch.dtype:
        return self.weight.dtype if name == "rows" else torch.int64

    def _receive(self, name: str, value: Tensor) -> None:
        if value.is_meta:
            raise RuntimeError(
                f"{self._caller()}: a dynamic table stays in host memory, and can't be offloaded "
                "by a device map. Map it to the device for its results, and give it a `directory`."
            )
        if name in ("weight", "rows"):
            self._device = value.device
        if name == "weight" and getattr(value, "_is_hf_initialized", False):
            self.weight._is_hf_initialized = True  # Or `from_pretrained` would initialize it next.
        if not is_vacancy(value):
            try:  # The table must not grow before the loader has compared the shape of `weight`.
                _dynamic_state.collect(self, {name: value}, ("weight",), assign=True)
            except ValueError as error:
                raise ValueError(f"{self._caller()}: {error} The table was not changed.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = name == "weight" and isinstance(value, Tensor) and not isinstance(value, Weight)
        # A loader assigns the state dict's zeros, or anything at all if the file has none.
        if is_new and value.shape == self.weight.shape == (1, self.embedding_dim):
            self._receive(name, value)
        else:
            super().__setattr__(name, value)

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
        rest = nn.Module()  # Torch sees to anything else that the module holds.
        rest._modules, rest._buffers = self._modules, self._buffers
        rest._parameters = {k: v for k, v in self._parameters.items() if k != "weight"}
        self._parameters.update(rest._apply(fn, recurse)._parameters)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        with self._index.own_use():  # The ids and the rows must be those of one moment.
            memo[id(self)] = copied = type(self).__new__(type(self))
            copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_later": _dynamic_state.IfChanged(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        later = state.pop("_later")
        super().__setstate__(state)
        self._adopt_weight()
        if isinstance(later, dict) and later:
            self._index.reserve(self.weight, self._index.vocabulary.admitted.top)
            _dynamic_state.receive(self, later, assign=False)

    def extra_repr(self) -> str:
        index = self._index
        options = {**self._limits._asdict(), "std": index.std, "seed": index.given_seed}
        options["padding_idx"] = self.padding_idx
        on_disk = offloaded_table(self.weight)
        options["directory"] = on_disk and repr(str(on_disk.cache.directory.path))
        defaults = {"min_count": 1, "std": 1.0}
        shown = [
            f"{name}={value}" for name, value in options.items() if value != defaults.get(name)
        ]
        return ", ".join([str(self.embedding_dim), *shown])


def distinct_rows(caller: str, ids: Int64s, values: Tensor) -> tuple[Int64s, Tensor]:
    """Return each id once, with its row. One that is listed again must have the same row."""
    distinct, firsts, places = np.unique(ids, return_index=True, return_inverse=True)
    chosen = values[firsts]
    if len(distinct) < len(ids):
        is_same = torch.isclose(chosen[places], values, rtol=0, atol=0, equal_nan=True).all(1)
        if not is_same.all():
            raise ValueError(
                f"{caller}: the id {ids[~is_same.numpy()][0]} is listed twice, with different "
                "rows. List it once. Nothing was changed."
            )
    return distinct, chosen


def _whole(caller: str, name: str, value: Any, least: int | None = 1) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise TypeError(f"{caller}: {name} must be an int, not {value!r}.") from None
    if least is not None and whole < least:
        raise ValueError(f"{caller}: {name}={whole} is invalid. It must be {least} or more.")
    return whole
