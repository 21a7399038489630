"""What a checkpoint holds of an optimizer, and whether it fits another.

Its notes are a dict of `kind` (its class's name), `groups` (with parameters by name), `state` (by
name, without the tensors that have rows) and `stored` (the names of those). If it has a moving
average, that is one more piece of state, and the notes have its `ema_decay`.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor

from leanstep import _shards, optim
from leanstep._checkpoint.contents import ModelContents, is_dense, wrong_type
from leanstep._checkpoint.fitting import Fit
from leanstep._checkpoint.tensors import Entry
from leanstep._rules.average import AVERAGE
from leanstep._rules.encoding import Format
from leanstep._tables.encoded import Encoded
from leanstep._tables.index import left_out
from leanstep._tables.offloaded import zeros_for
from leanstep._tables.state import convert, held_encoding

#: What `save` and `load` take for an optimizer.
Optimizers: TypeAlias = torch.optim.Optimizer | Sequence[torch.optim.Optimizer | optim.EMA] | None


def _unwrapped(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it.


def take_apart(caller: str, given: Any) -> tuple[list[Any], list[Any]]:
    """Return the optimizers that a call was given, and those whose `EMA` came with them."""
    items = given if isinstance(given, list | tuple) else [] if given is None else [given]
    optimizers = [item for item in items if not isinstance(item, optim.EMA)]
    averaged = [item._averaging for item in items if isinstance(item, optim.EMA)]
    seen: set[Tensor] = set()
    for optimizer in optimizers:
        if not hasattr(optimizer, "param_groups"):
            repair = "Pass optimizers and their EMAs, and keep other state dicts in `extra`"
            raise wrong_type(caller, "optimizer", optimizer, repair)
        params = {param for group in optimizer.param_groups for param in group["params"]}
        if not seen.isdisjoint(params):
            raise ValueError(
                f"{caller}: two of the optimizers have the same parameter, and a checkpoint holds "
                "one state for each. Keep one's state dict in `extra`. Nothing was changed."
            )
        seen |= params
        if (averaging := _averaging(optimizer)) is not None:
            averaging.refuse_if_applied(caller)
    owners = [[o for o in optimizers if _averaging(o) is averaging] for averaging in averaged]
    if not all(owners):
        raise ValueError(
            f"{caller}: an EMA is kept with its optimizer's state, and this one isn't that of an "
            "optimizer in the call. Pass [optimizer, ema]. Nothing was changed."
        )
    return optimizers, [found[0] for found in owners]


def _averaging(optimizer: Any) -> Any:
    return getattr(_unwrapped(optimizer), "_averaging", None)


def _shared(group: Mapping[str, Any], names: Collection[str]) -> int:
    """Count the parameters of a saved group that have one of some names."""
    return sum(name in names for name in group["params"])


def _can_be_joined(state: Any, shard: Tensor) -> bool:
    """Tell whether a piece of a shard's state is a single number, or has the shard's rows."""
    if isinstance(state, Tensor):
        return is_dense(state) and state.shape[:1] in ((), shard.shape[:1])
    return state is None or isinstance(state, int | float)


def _foreign(caller: str, optimizer: object, name: str) -> ValueError:
    return ValueError(
        f"{caller}: {type(optimizer).__name__}'s state can't follow the ids of the dynamic table "
        f"{name}. Use an optimizer from leanstep.optim. Nothing was changed."
    )


class OptimizerContents:
    """An optimizer's state, keyed by the names that its parameters have in the model."""

    def __init__(self, caller: str, optimizer: torch.optim.Optimizer, model: ModelContents) -> None:
        self._optimizer, self._model = optimizer, model
        self.is_ours = isinstance(_unwrapped(optimizer), optim.Optimizer)
        self._averaging = _averaging(optimizer)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for param in params:
            if param not in model.names:
                raise ValueError(
                    f"{caller}: the optimizer has a parameter of shape {tuple(param.shape)} that "
                    "is not in the model. Pass a module that holds them all, such as an "
                    "nn.ModuleDict. Nothing was changed."
                )
        _shards.cut_state({} if self.is_ours else optimizer.state)  # Ours see to that themselves.
        self._params = {model.names[param]: param for param in params}

    def has_saved(self, name: str) -> bool:
        """Tell whether `prepare` has found state for one of its parameters."""
        return name in self._params and name in self._notes["state"]

    def has(self, param: Tensor) -> bool:
        return self._params.get(self._model.names.get(param, "")) is param

    def export(self) -> tuple[dict[str, Entry], dict[str, Any]]:
        """Return the entries and the notes to save."""
        if self._averaging is not None:
            _unwrapped(self._optimizer)._averages()  # A new group's have yet to be made.
        with left_out():
            packed, names = self._optimizer.state_dict(), list(self._params)
        entries, state, stored = {}, {}, {}
        for index, values in packed["state"].items():
            name = names[index]
            param = self._params[name]
            layout = self._model.layouts.get(param)
            stored[name] = [slot for slot, v in values.items() if is_dense(v) and v.dim()]
            state[name] = {slot: v for slot, v in values.items() if slot not in stored[name]}
            for slot, value in values.items():
                if slot in stored[name]:
                    entries[f"optimizer.{name}.{slot}"] = Entry(value, layout)
                    if f"model.{name}" in self._model.dynamic:
                        raise _foreign("save", self._optimizer, name)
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
        for group in groups:  # A checkpoint holds whole tables.
            group.pop(_shards.OWNER, None)
        kind = type(self._optimizer).__name__
        notes = {"kind": kind, "groups": groups, "state": state, "stored": stored}
        return entries, notes | ({"ema_decay": self._averaging.decay} if self._averaging else {})

    def prepare(self, fit: Fit, saved: Sequence[Any], *, needs_average: bool) -> bool:
        """Find this optimizer among the `saved` notes, and tell whether it can be loaded."""
        model_only, kind = "To load the model alone, pass no optimizer", type(self._optimizer)
        if not saved:
            fit.note("the checkpoint was saved without an optimizer", model_only)
            return False
        self._notes = notes = max(
            saved, key=lambda n: sum(_shared(group, self._params) for group in n["groups"])
        )
        if notes["kind"] != kind.__name__:
            fault = f"the checkpoint has the state of {notes['kind']}, not {kind.__name__}"
            fit.note(fault, model_only)
            return False
        if needs_average and "ema_decay" not in notes:
            fit.note("the checkpoint was saved without an EMA", "Load it, and then make one")
        ours, repair = self._optimizer.param_groups, "Group the parameters as they were"
        if len(notes["groups"]) != len(ours):
            counts = f"{len(notes['groups'])} parameter groups, and the optimizer {len(ours)}"
            fit.note(f"the checkpoint has {counts}", repair)
        indices, groups = {name: i for i, name in enumerate(self._params)}, []
        for i, group in enumerate(ours):
            names = [self._model.names[param] for param in group["params"]]
            choices = [*notes["groups"][i : i + 1], *notes["groups"]]
            closest = max(choices, key=functools.partial(_shared, names=set(names)))
            fit.compare_names(f"the optimizer's group {i}", closest["params"], names, repair)
            theirs = group if names and not _shared(closest, set(names)) else closest
            options = {key: value for key, value in theirs.items() if key != "param_names"}
            options |= _shards.owner_of(group)
            groups.append(options | {"params": [indices[name] for name in names]})

        state = {}
        for name, values in notes["state"].items():
            if name not in self._params or f"model.{name}" in fit.dropped:
                continue
            if f"model.{name}" in self._model.dynamic and not self.is_ours:
                raise _foreign("load", self._optimizer, name)
            slots = notes["stored"][name]
            state[indices[name]] = dict(values) | {s: self._blank(fit, name, s) for s in slots}
        self._zeros = {"state": state, "param_groups": groups}
        return True

    def _blank(self, fit: Fit, name: str, slot: str) -> Tensor:
        """Make room for a piece of state. Rows that the checkpoint lacks keep what they have."""
        param, key = self._params[name], f"optimizer.{name}.{slot}"
        shape, dtype, _ = fit.stored[key]
        stand_in, own = fit.stand_ins.get(param), self._optimizer.state.get(param, {}).get(slot)
        if param in self._model.layouts or (stand_in and shape[0] == stand_in.entry.shape[0]):
            shape = torch.Size((len(param), *shape[1:]))
        zeros = zeros_for(param, shape, dtype)
        keeps = stand_in and isinstance(own, Tensor) and is_dense(own) and own.shape == shape
        return zeros.copy_(cast(Tensor, own)) if keeps else zeros

    def load(self) -> dict[Tensor, dict[str, Tensor]]:
        """Load what `prepare` found. Return the tensors, by parameter, that are yet to be filled.

        They are the optimizer's own, so that there is never a second copy, unless it holds its
        state in another width than the checkpoint does. Those are for `adopt`.
        """
        zeros = vars(self).pop("_zeros")
        with left_out():
            self._optimizer.load_state_dict(zeros)
        params, empty = list(self._params.values()), {}
        for index, values in zeros["state"].items():
            held = self._optimizer.state[params[index]]
            saved = {slot: v for slot, v in values.items() if is_dense(v) and v.dim()}
            fits = all(slot in held and held[slot].dtype == v.dtype for slot, v in saved.items())
            empty[params[index]] = {slot: held[slot] for slot in saved} if fits else saved
        return empty

    def finish(self) -> None:
        """Once everything is loaded, drop averages that aren't wanted, or start missing ones."""
        decay = self._notes.get("ema_decay")
        if self._averaging is not None and decay is not None:
            self._averaging.decay, self._averaging.is_new = float(decay), False
        elif self._averaging is not None:
            _unwrapped(self._optimizer)._restart_averages(self._averaging)
        elif decay is not None:
            for state in self._optimizer.state.values():
                state.pop(AVERAGE.name, None)

    def adopt(self, param: Tensor, filled: Mapping[str, Tensor]) -> bool:
        """Make some tensors a parameter's state, and tell whether they weren't so already.

        An optimizer of ours converts them to its own width when it next binds them.
        """
        state = self._optimizer.state[param]
        if all(state.get(slot) is tensor for slot, tensor in filled.items()):
            return False
        for slot in [slot for slot, value in state.items() if is_dense(value) and value.dim()]:
            del state[slot]
        state.update(filled)
        if not self.is_ours:
            namesake = getattr(optim, type(self._optimizer).__name__, None)
            for piece in namesake._rule.slots if namesake else ():
                if (held := held_encoding(piece, state)) and held.format.has_scales:
                    convert(held, Encoded(piece, Format.FULL), param, state)
            for slot, value in state.items():
                if is_dense(value) and value.dim() and param.is_floating_point():
                    state[slot] = value.to(param.dtype)  # as torch's own load_state_dict does
        return True
