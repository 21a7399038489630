"""What a checkpoint holds of a model and an optimizer, and whether it fits another pair.

A base has these tensors, each with the shape that it would have in a single process:

    model.<key of the state dict>
    optimizer.<parameter's name>.<name of the state>     all but single numbers

The rest is one dict of *notes*, as `torch.save` writes it:

    model       the entries of the state dict that aren't dense tensors
    optimizer   None, or a dict of `kind` (its class's name), `groups` (with parameters by name),
                `state` (by name, without the tensors above) and `stored` (the names of those)
    extra       the caller's own
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from leanstep._backends import memory
from leanstep._checkpoint.index import Stored
from leanstep._checkpoint.tensors import Entry
from leanstep._torch import is_ordinary
from leanstep.distributed._parallelize import unwrap
from leanstep.distributed._sharded import OWNER_KEY, sharded_tables


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized


def _can_be_joined(state: Any, shard: Tensor) -> bool:
    """Tell whether a piece of a shard's state is a single number, or has the shard's rows."""
    if isinstance(state, Tensor):
        return _is_dense(state) and state.shape[:1] in ((), shard.shape[:1])
    return state is None or isinstance(state, int | float)


def _misfit(fault: str, repair: str) -> ValueError:
    return ValueError(f"load: {fault}. {repair}. Nothing was changed.")


def _require_same_names(what: str, saved: Iterable[str], ours: Iterable[str], repair: str) -> None:
    missing, unexpected = sorted({*ours} - {*saved}), sorted({*saved} - {*ours})
    faults = [f"the checkpoint lacks {missing[:5]} of {what}"] if missing else []
    faults += [f"{what} lacks {unexpected[:5]} of the checkpoint"] if unexpected else []
    if faults:
        raise _misfit(", and ".join(faults), repair)


class ModelContents:
    """A model's state dict, up to date and sorted out.

    Attributes:
        entries: Its dense tensors, which share memory with the model.
        notes: Its other values.
    """

    def __init__(self, caller: str, model: nn.Module) -> None:
        self.module = unwrap(model)
        tables = sharded_tables(self.module)
        for table in tables.values():
            table._check_shard(caller)
        self.layouts = {table.weight: table._layout for table in tables.values()}
        # Hooks may rename keys, as checkpoint_wrapper's do, so parameters are known by identity.
        kept = self.module.state_dict(keep_vars=True)
        params = {key: value for key, value in kept.items() if isinstance(value, nn.Parameter)}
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
        owners = {prefix + OWNER_KEY for prefix in tables}
        owners |= {
            k.removesuffix("weight") + OWNER_KEY for k in params if params[k] in self.layouts
        }
        self._state = self.module.state_dict()
        self.entries: dict[str, Entry] = {}
        self.notes: dict[str, Any] = {}
        for key, value in self._state.items():
            if key in owners:
                continue
            # Extra state has whatever shape its module likes, so it can't be filled in place.
            if not _is_dense(value) or key.endswith(OWNER_KEY):
                self.notes[key] = value
                continue
            if is_lazy(value) or value.is_meta or not is_ordinary(value):
                raise ValueError(
                    f"{caller}: {key!r} has no memory of its own: it is lazy, on the meta device, "
                    "or a DTensor. Materialise the model first. Nothing was changed."
                )
            layout = self.layouts.get(params[key]) if key in params else None
            self.entries[f"model.{key}"] = Entry(value, layout, drifts=key not in params)

    def check(self, stored: Mapping[str, Stored], notes: Mapping[str, Any]) -> None:
        """Raise `ValueError` unless a checkpoint holds just this model's state."""
        saved = [key.removeprefix("model.") for key in stored if key.startswith("model.")]
        self._drop_optional({*saved, *notes})
        ours = [key.removeprefix("model.") for key in self.entries]
        repair = "Build the model as it was when it was saved"
        _require_same_names("the model", saved, ours, repair)
        _require_same_names("the model", notes, self.notes, repair)
        for key, entry in self.entries.items():
            shape, dtype = stored[key].shape, stored[key].dtype
            if (shape, dtype) != (entry.shape, entry.tensor.dtype):
                raise _misfit(
                    f"{key} was saved with shape {tuple(shape)} and {dtype}, but here has shape "
                    f"{tuple(entry.shape)} and {entry.tensor.dtype}",
                    repair,
                )

    def _drop_optional(self, saved: set[str]) -> None:
        """Forget what wasn't saved and `load_state_dict` can do without, such as quantizers."""
        absent = {*(key.removeprefix("model.") for key in self.entries), *self.notes} - saved
        if absent:
            rest = copy.copy(self._state)  # The model's own values, so loading changes nothing.
            for key in absent:
                del rest[key]
            for key in absent - {*self.module.load_state_dict(rest, strict=False).missing_keys}:
                self.entries.pop(f"model.{key}", None)
                self.notes.pop(key, None)

    def finish(self, notes: Mapping[str, Any]) -> None:
        """Once the entries have been filled, load the rest, and let the model's hooks run."""
        self._state.update(notes)
        self.module.load_state_dict(self._state)


class OptimizerContents:
    """An optimizer's state, keyed by the names that its parameters have in the model."""

    def __init__(self, caller: str, optimizer: torch.optim.Optimizer, model: ModelContents) -> None:
        self._optimizer, self._model = optimizer, model
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for param in params:
            if param not in model.names:
                raise ValueError(
                    f"{caller}: the optimizer has a parameter of shape {tuple(param.shape)} that "
                    "is not in the model. Pass a module that holds them all, such as an "
                    "nn.ModuleDict. Nothing was changed."
                )
        self._params = {model.names[param]: param for param in params}

    def export(self) -> tuple[dict[str, Entry], dict[str, Any]]:
        """Return the entries and the notes to save."""
        packed, names = self._optimizer.state_dict(), list(self._params)
        entries, state, stored = {}, {}, {}
        for index, values in packed["state"].items():
            name = names[index]
            param = self._params[name]
            layout = self._model.layouts.get(param)
            stored[name] = [slot for slot, v in values.items() if _is_dense(v) and v.dim()]
            state[name] = {slot: v for slot, v in values.items() if slot not in stored[name]}
            for slot, value in values.items():
                if slot in stored[name]:
                    entries[f"optimizer.{name}.{slot}"] = Entry(value, layout)
                if layout is not None and not _can_be_joined(value, param):
                    raise ValueError(
                        f"save: the state {slot!r} of the sharded {name} is neither a number nor a "
                        "dense tensor with the table's rows, so it can't be put together from its "
                        "shards. Use an optimizer from leanstep.optim."
                    )
        groups = [
            {**group, "params": [names[index] for index in group["params"]]}
            for group in packed["param_groups"]
        ]
        kind = type(self._optimizer).__name__
        return entries, {"kind": kind, "groups": groups, "state": state, "stored": stored}

    def prepare(
        self, stored: Mapping[str, Stored], notes: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """Check a checkpoint, and return its state dict with zeros for the stored tensors."""
        model_only = "To load the model alone, pass no optimizer"
        if notes is None:
            raise _misfit("the checkpoint was saved without an optimizer", model_only)
        if notes["kind"] != (kind := type(self._optimizer).__name__):
            raise _misfit(
                f"the checkpoint has the state of {notes['kind']}, not {kind}", model_only
            )
        ours, repair = self._optimizer.param_groups, "Group the parameters as they were"
        if len(notes["groups"]) != len(ours):
            counts = f"{len(notes['groups'])} parameter groups, and the optimizer {len(ours)}"
            raise _misfit(f"the checkpoint has {counts}", repair)
        indices, groups = {name: i for i, name in enumerate(self._params)}, []
        for i, (saved, group) in enumerate(zip(notes["groups"], ours, strict=True)):
            names = [self._model.names[param] for param in group["params"]]
            _require_same_names(f"the optimizer's group {i}", saved["params"], names, repair)
            options = {key: value for key, value in saved.items() if key != "param_names"}
            groups.append(options | {"params": [indices[name] for name in names]})

        state = {indices[name]: dict(values) for name, values in notes["state"].items()}
        for name, slots in notes["stored"].items():
            param = self._params[name]
            for slot in slots:
                tensor = stored[f"optimizer.{name}.{slot}"]
                rows = len(param) if param in self._model.layouts else tensor.shape[0]
                shape, dtype = (rows, *tensor.shape[1:]), tensor.dtype
                state[indices[name]][slot] = memory.zeros(shape, dtype, param.device)
        return {"state": state, "param_groups": groups}

    def entries(self, notes: Mapping[str, Any]) -> dict[str, Entry]:
        """Return the optimizer's own tensors, to be filled once it has loaded the zeros."""
        return {
            f"optimizer.{name}.{slot}": Entry(
                self._optimizer.state[self._params[name]][slot].detach(),
                self._model.layouts.get(self._params[name]),
            )
            for name, slots in notes["stored"].items()
            for slot in slots
        }
