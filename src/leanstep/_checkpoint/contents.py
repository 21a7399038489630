"""What a checkpoint holds of a model, and whether it fits another."""

import copy
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from leanstep._checkpoint.index import Stored
from leanstep._checkpoint.tensors import Entry
from leanstep._tables.index import left_out
from leanstep._tables.weight import Weight
from leanstep._torch import is_ordinary
from leanstep.distributed._cut_table import CutTable
from leanstep.distributed._layout import Layout
from leanstep.distributed._parallelize import unwrap
from leanstep.distributed._sharded import OWNER_KEY, OWNER_SUFFIX, find_shards, sharded_tables
from leanstep.distributed._torch import CHECKPOINT_WRAPPER
from leanstep.nn import EmbeddingCollection
from leanstep.nn._dynamic_table import DynamicTable

_Module = TypeVar("_Module", bound=nn.Module)

#: `Path` makes one slash of a URL's two. A single letter before the colon is a drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::[A-Za-z0-9+.-]+)*:[/\\]")


def check_arguments(caller: str, path: object, model: object, optimizer: object) -> None:
    """Refuse a URL, and the slips that `torch.save`'s habits lead to."""
    if not isinstance(path, str | os.PathLike):
        name, found, repair = "path", path, "The path comes first, and then the model"
    elif not isinstance(model, nn.Module):
        name, found, repair = "model", model, "Pass the module itself, not its state dict"
    elif optimizer is not None and not hasattr(optimizer, "param_groups"):
        name, found = "optimizer", optimizer
        repair = "Pass the one that trains the tables, and keep others' state dicts in `extra`"
    elif _URL.match(text := os.fsdecode(path)):
        raise ValueError(
            f"{caller}: {text!r} is a URL, and a checkpoint is a directory on a file system. Use a "
            "local or mounted path, and copy it between saves. Nothing was changed."
        )
    else:
        return
    raise TypeError(f"{caller}: {name} has the type {type(found).__name__}. {repair}.")


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized


def misfit(fault: str, repair: str) -> ValueError:
    return ValueError(f"load: {fault}. {repair}. Nothing was changed.")


def require_same_names(what: str, saved: Iterable[str], ours: Iterable[str], repair: str) -> None:
    missing, unexpected = sorted({*ours} - {*saved}), sorted({*saved} - {*ours})
    faults = [f"the checkpoint lacks {missing[:5]} of {what}"] if missing else []
    faults += [f"{what} lacks {unexpected[:5]} of the checkpoint"] if unexpected else []
    if faults:
        raise misfit(", and ".join(faults), repair)


class ModelContents:
    """A model's state dict, sorted out. Nothing here brings a table's rows up to date.

    Attributes:
        entries: Its dense tensors, by their keys in a checkpoint.
        dynamic: Its dynamic tables, likewise. They have no entries.
        params: The parameters among both.
        notes: Its other values.
    """

    def __init__(self, caller: str, model: nn.Module) -> None:
        self.module = unwrap(model)
        for shard in find_shards(self.module).values():
            shard._check_shard(caller)
        tables = sharded_tables(self.module)
        self.layouts: dict[Tensor, Layout] = {t.weight: t._layout for t in tables.values()}
        with left_out():
            self._state = self.module.state_dict(keep_vars=True)
        dynamic = self._modules_by_key(DynamicTable, "weight")
        for module in dynamic.values():
            module.weight._table.storage.check_process()
            if caller == "save":
                module._check_loaded()
        # Hooks may rename keys, as checkpoint_wrapper's do, so parameters are known by identity.
        params = {k: v for k, v in self._state.items() if isinstance(v, nn.Parameter)}
        params |= {key: module.weight for key, module in dynamic.items()}
        keys: dict[Tensor, str] = {param: key for key, param in reversed(params.items())}
        for prefix, table in tables.items():
            if table.weight not in keys:
                raise ValueError(
                    f"{caller}: the model's state_dict() drops or replaces the sharded "
                    f"'{prefix}weight', so its rows can't be told from a replica's. Have the hook "
                    "that does so leave it alone. Nothing was changed."
                )
        self.names: dict[Tensor, str] = {
            param: keys.get(param, name) for name, param in self.module.named_parameters()
        }
        shards = {shard.weight for shard in find_shards(self.module).values()}
        cut = {table.weight for table in tables.values() if isinstance(table, CutTable)}
        owners = {prefix + OWNER_KEY for prefix, t in tables.items() if t.weight not in cut}
        owners |= {
            key + OWNER_SUFFIX if param in cut else key.removesuffix("weight") + OWNER_KEY
            for key, param in params.items()
            if param in shards
        }
        self.dynamic = {f"model.{key}": module for key, module in dynamic.items()}
        self.params: dict[str, Tensor] = {key: table.weight for key, table in self.dynamic.items()}
        self.entries: dict[str, Entry] = {}
        self.notes: dict[str, Any] = {}
        for key, value in self._state.items():
            if key in owners:
                continue
            # Extra state has whatever shape its module likes, so it can't be filled in place.
            if not is_dense(value) or key.endswith(OWNER_KEY):
                self.notes[key] = value.detach() if key in params else value
                continue
            if (
                is_lazy(value)
                or value.is_meta
                or not (is_ordinary(value) or isinstance(value, Weight))
            ):
                raise ValueError(
                    f"{caller}: {key!r} has no memory of its own: it is lazy, on the meta device, "
                    "or a DTensor. Materialise the model first. Nothing was changed."
                )
            if key in params:
                self.params[f"model.{key}"] = value
            layout = self.layouts.get(value) if key in params else None
            self.entries[f"model.{key}"] = Entry(value, layout, drifts=key not in params)

    def _modules_by_key(self, kind: type[_Module], entry: str) -> dict[str, _Module]:
        """Find the modules of one kind, each by the key of one entry of its state dict."""
        return {
            f"{name}.{entry}".lstrip(".").replace(CHECKPOINT_WRAPPER, ""): module
            for name, module in self.module.named_modules(remove_duplicate=False)
            if isinstance(module, kind)
        }

    def check(
        self, stored: Mapping[str, Stored], dynamic: Mapping[str, Stored], notes: Mapping[str, Any]
    ) -> None:
        """Raise `ValueError` unless a checkpoint holds just this model's state."""
        saved = [key.removeprefix("model.") for key in stored if key.startswith("model.")]
        repair = "Build the model as it was when it was saved"
        require_same_names("the model's dynamic tables", dynamic, self.dynamic, repair)
        self._drop_optional({*saved, *notes})
        ours = [key.removeprefix("model.") for key in self.entries]
        require_same_names("the model", saved, ours, repair)
        require_same_names("the model", notes, self.notes, repair)
        pairs = {key: (stored[key], e.shape, e.tensor.dtype) for key, e in self.entries.items()}
        for key, table in self.dynamic.items():
            shape = torch.Size((*dynamic[key].shape[:1], table.embedding_dim))
            pairs[key] = dynamic[key], shape, table.weight.dtype
        for key, (theirs, shape, dtype) in pairs.items():
            if (theirs.shape, theirs.dtype) != (shape, dtype):
                raise misfit(
                    f"{key} was saved with shape {tuple(theirs.shape)} and {theirs.dtype}, but "
                    f"here has shape {tuple(shape)} and {dtype}",
                    repair,
                )
        for key, collection in self._modules_by_key(EmbeddingCollection, OWNER_KEY).items():
            if key in notes:  # That only compares the tables' names and sizes with its own.
                EmbeddingCollection.set_extra_state(collection, notes[key])

    def _drop_optional(self, saved: set[str]) -> None:
        """Forget what wasn't saved and `load_state_dict` can do without, such as quantizers."""
        absent = {*(key.removeprefix("model.") for key in self.entries), *self.notes} - saved
        if absent:  # These are the model's own values, so loading them changes nothing.
            tables = {key for key, value in self._state.items() if isinstance(value, Weight)}
            for key in absent - {*self._load_without(absent | tables).missing_keys}:
                self.entries.pop(f"model.{key}", None)
                self.params.pop(f"model.{key}", None)
                self.notes.pop(key, None)

    def finish(self, notes: Mapping[str, Any], followed: Collection[Tensor]) -> None:
        """Once the tensors have been filled, load the rest, and let the model's hooks run."""
        self._state.update(notes)
        keys = {key for key, param in self.params.items() if param in followed}
        self._load_without({key.removeprefix("model.") for key in keys})

    def _load_without(self, keys: Collection[str]) -> Any:
        state = copy.copy(self._state)  # That keeps the modules' versions.
        for key, value in self._state.items():
            if key in keys:
                del state[key]
            elif isinstance(value, nn.Parameter):
                state[key] = value.detach()
        with left_out():
            return self.module.load_state_dict(state, strict=not keys)
