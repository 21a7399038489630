"""What a checkpoint holds of a model, and whether it fits another."""

import copy
import functools
import numbers
import os
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from leanstep._checkpoint.tensors import Entry
from leanstep._tables.index import left_out
from leanstep._tables.modules import is_table_module, table_weights
from leanstep._tables.weight import Weight
from leanstep._torch import CHECKPOINT_WRAPPER, is_ordinary, uncompiled
from leanstep.distributed._layout import RowSharding
from leanstep.distributed._parallelize import Parallel, unwrap
from leanstep.distributed._sharded import OWNER_KEY, OWNER_SUFFIX, find_shards, sharded_tables
from leanstep.distributed._sharded_parameter import ShardedParameter
from leanstep.nn import EmbeddingCollection
from leanstep.nn._dynamic_table import DynamicTable

_Module = TypeVar("_Module", bound=nn.Module)


def check_arguments(caller: str, path: object, model: object) -> None:
    """Refuse the slips that `torch.save`'s habits lead to."""
    if not isinstance(path, str | os.PathLike):
        raise wrong_type(caller, "path", path, "The path comes first, and then the model")
    if not isinstance(model, nn.Module):
        raise wrong_type(caller, "model", model, "Pass the module itself, not its state dict")


def wrong_type(caller: str, name: str, found: object, repair: str) -> TypeError:
    return TypeError(f"{caller}: {name} has the type {type(found).__name__}. {repair}.")


def check_count(caller: str, name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(
            f"{caller}: {name}={value!r} is no count of saves. Pass an integer of {least} or more."
        )


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized


def misfit(fault: str, repair: str) -> ValueError:
    return ValueError(f"load: {fault}. {repair}. Nothing was changed.")


def _wrappers(model: nn.Module) -> list[tuple[str, str]]:
    """List the prefixes of wrapped modules' names, each with its wrapper's, the deepest first."""
    found = []
    for path, module in model.named_modules(remove_duplicate=False):
        inner = (
            module.module if isinstance(module, Parallel | nn.DataParallel) else uncompiled(module)
        )
        for name in (name for name, child in module.named_children() if child is inner):
            outer = f"{path}.".lstrip(".")
            for prefix in dict.fromkeys([outer, outer.replace(CHECKPOINT_WRAPPER, "")]):
                found.append((f"{prefix}{name}.", prefix))
    return found[::-1]


def _has_own_loading(module: nn.Module) -> bool:
    """Tell whether `load_state_dict` does more for a module than copy its tensors."""
    hooks = (
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    )
    return _overrides_loading(type(module)) or not all(map(_is_a_tables, hooks))


def _overrides_loading(kind: type) -> bool:
    others = (cls for cls in kind.__mro__ if cls is not nn.Module and not _is_a_tables(cls))
    return any("load_state_dict" in vars(c) or "_load_from_state_dict" in vars(c) for c in others)


def _is_a_tables(code: object) -> bool:
    """Tell whether a class or hook is one of our tables', whose rows `load` fills by itself."""
    return str(getattr(code, "__module__", "")).startswith(("leanstep.nn", "leanstep.distributed"))


class ModelContents:
    """A model's state dict, sorted out. Nothing here brings a table's rows up to date.

    Attributes:
        entries: Its dense tensors, by their keys in a checkpoint.
        dynamic: Its dynamic tables, likewise. They have no entries.
        params: The parameters among both.
        notes: Its other values.

    Keys leave out the names that DDP and `torch.compile` add, unless the `saved` keys have them.
    """

    def __init__(self, caller: str, model: nn.Module, saved: Collection[str] = ()) -> None:
        self.module = unwrap(model)
        self._wrappers = _wrappers(self.module)
        for shard in find_shards(self.module).values():
            shard._check_shard(caller)
        tables = sharded_tables(self.module)
        self.layouts: dict[Tensor, RowSharding] = {t.weight: t._layout for t in tables.values()}
        with left_out():
            self._state = self.module.state_dict(keep_vars=True)
        dynamic = self._modules_by_key(DynamicTable, "weight")
        if any(f"model.{k}" in saved and self._renamed(k) != k for k in (*self._state, *dynamic)):
            self._wrappers = []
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
            param: self._renamed(keys.get(param, name))
            for name, param in self.module.named_parameters()
        }
        shards = {shard.weight for shard in find_shards(self.module).values()}
        cut = {table.weight for table in tables.values() if isinstance(table, ShardedParameter)}
        owners = {prefix + OWNER_KEY for prefix, t in tables.items() if t.weight not in cut}
        owners |= {
            key + OWNER_SUFFIX if param in cut else key.removesuffix("weight") + OWNER_KEY
            for key, param in params.items()
            if param in shards
        }
        self.dynamic = {f"model.{self._renamed(key)}": module for key, module in dynamic.items()}
        self.params: dict[str, Tensor] = {key: table.weight for key, table in self.dynamic.items()}
        self.entries: dict[str, Entry] = {}
        self.notes: dict[str, Any] = {}
        for key, value in self._state.items():
            if key in owners:
                continue
            name = self._renamed(key)
            # Extra state has whatever shape its module likes, so it can't be filled in place.
            if not is_dense(value) or key.endswith(OWNER_KEY):
                self.notes[name] = value.detach() if key in params else value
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
                self.params[f"model.{name}"] = value
            layout = self.layouts.get(value) if key in params else None
            self.entries[f"model.{name}"] = Entry(value, layout, drifts=key not in params)

    @functools.cached_property
    def keys_of(self) -> dict[Tensor, list[str]]:
        """The keys of each parameter. A tied one has several."""
        keys: dict[Tensor, list[str]] = {}
        for key, param in self.params.items():
            keys.setdefault(param, []).append(key)
        return keys

    def _renamed(self, key: str) -> str:
        for inner, outer in self._wrappers:
            if key.startswith(inner):
                key = outer + key.removeprefix(inner)
        return key

    def embeddings(self) -> dict[Tensor, bool]:
        """Find the table modules' weights, and tell whether their gradients will be sparse."""
        modules = filter(is_table_module, self.module.modules())
        return {p: bool(module.sparse) for module in modules for p in table_weights(module)}

    def collections(self) -> dict[str, EmbeddingCollection]:
        """Find the collections, by the prefixes of their names."""
        found = self._modules_by_key(EmbeddingCollection, OWNER_KEY)
        return {self._renamed(key).removesuffix(OWNER_KEY): c for key, c in found.items()}

    def stacks(self) -> dict[str, dict[str, int]]:
        """For each parameter of a collection, give the lengths of the tables that lie in it."""
        return {
            f"model.{prefix}weights.{stack.width}": dict(zip(stack.names, stack.rows, strict=True))
            for prefix, collection in self.collections().items()
            for stack in collection._stacks
        }

    def _modules_by_key(self, kind: type[_Module], entry: str) -> dict[str, _Module]:
        """Find the modules of one kind, each by the key of one entry of its state dict."""
        return {
            f"{name}.{entry}".lstrip(".").replace(CHECKPOINT_WRAPPER, ""): module
            for name, module in self.module.named_modules(remove_duplicate=False)
            if isinstance(module, kind)
        }

    def drop(self, key: str) -> None:
        """Leave what has a checkpoint's key out of a load."""
        for held in (self.entries, self.params, self.dynamic):
            held.pop(key, None)
        self.notes.pop(key.removeprefix("model."), None)

    def required(self, keys: Collection[str]) -> set[str]:
        """Tell which keys `load_state_dict` can't do without, as it can without quantizers'."""
        tables = {self._key(k) for k, value in self._state.items() if isinstance(value, Weight)}
        # These are the model's own values, so loading them changes nothing.
        missing = self._load_without({*keys, *tables}).missing_keys
        return {*keys} & {*map(self._key, missing), *self.dynamic}

    def _key(self, name: str) -> str:
        return f"model.{self._renamed(name)}"

    def finish(self, notes: Mapping[str, Any], followed: Collection[Tensor]) -> None:
        """Once the tensors have been filled, load the rest, and let the model's hooks run."""
        for key in self._state:
            if (name := self._renamed(key)) in self.notes:
                self._state[key] = notes[name]
        # `load_state_dict` shows each key to each of its module's siblings, which is quadratic.
        modules = self.module.named_modules(remove_duplicate=False)
        heeded = tuple(f"{name}.".lstrip(".") for name, m in modules if _has_own_loading(m))
        unheeded = (key for key in self._state if not key.startswith(heeded))
        done = {self._key(key) for key in unheeded if self._renamed(key) not in self.notes}
        self._load_without(done | {key for key, param in self.params.items() if param in followed})

    def _load_without(self, keys: Collection[str]) -> Any:
        state = copy.copy(self._state)  # That keeps the modules' versions.
        for key, value in self._state.items():
            if self._key(key) in keys:
                del state[key]
            elif isinstance(value, nn.Parameter):
                state[key] = value.detach()
        with left_out():
            return self.module.load_state_dict(state, strict=not keys)
