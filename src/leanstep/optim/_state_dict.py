"""Converts between an optimizer's state and torch's state-dict format.

Format 1 is torch's, with two more keys in each parameter group: `leanstep_format` and
`leanstep_iteration`. They live there because torch.optim and torch.distributed.checkpoint carry
a group's keys along, and drop any at the top level. State in fewer than 32 bits is saved as the
optimizer holds it: see `_tables/state.py`. A group with sharded tables also has `leanstep_shard`.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from leanstep import _shards
from leanstep._options import COUNT, REFUSED, number
from leanstep._rules.rule import Hyper, Kind, Rule
from leanstep._tables import state as entries
from leanstep._tables.offloaded import offloaded_table
from leanstep._tables.state import SEED, STEP
from leanstep._tables.weight import index_of
from leanstep.optim import _keyed_state

FORMAT = 1
_FORMAT_KEY, _ITERATION_KEY = "leanstep_format", "leanstep_iteration"
MARKS = _FORMAT_KEY, _ITERATION_KEY, _shards.OWNER

#: How torch's optimizer of the same name stores `step`. It may not store it at all.
StepFormat = Literal["float", "int", "absent"]

#: A parameter group, and its options as the rule takes them.
Group = tuple[dict[str, Any], Hyper]


class KeptSteps(list[tuple[weakref.ref[Tensor], Tensor]]):
    """The `step` of each state dict that is still held, with the count that it was made from.

    As in torch, the moments in a state dict go on changing, so its step must too.
    """

    def follow(self) -> None:
        self[:] = [pair for pair in self if pair[0]() is not None]
        for reference, count in self:
            if (step := reference()) is not None:
                with torch.inference_mode(step.is_inference()):
                    step.fill_(count)


def export(
    packed: Mapping[str, Any],
    groups: list[dict[str, Any]],
    iteration: int,
    step_format: StepFormat,
    kept: KeptSteps,
) -> dict[str, Any]:
    """Finish what `torch.optim.Optimizer.state_dict` has packed."""

    def convert(name: str, value: Any) -> Any:
        if name != STEP:
            return value.detach() if isinstance(value, Tensor) else value
        if step_format == "int":
            return int(value)
        dtype = torch.float32 if int(value) <= 2**24 else torch.float64
        step = torch.tensor(int(value), dtype=dtype, device="cpu")
        if isinstance(value, Tensor):
            kept.append((weakref.ref(step), value))
        return step

    state = {
        key: {name: convert(name, value) for name, value in entry.items()}
        if isinstance(entry, dict)
        else entry
        for key, entry in packed["state"].items()
    }
    for saved_group, group in zip(packed["param_groups"], groups, strict=True):
        for key, param in zip(saved_group["params"], group["params"], strict=True):
            if key in state and (index := index_of(param)) is not None:
                if STEP in state[key] and isinstance(state[key][STEP], Tensor):
                    # The state's rows are copies, so its step must be one too.
                    state[key][STEP] = state[key][STEP].clone()
                state[key] = _keyed_state.export(index, len(param), state[key])
    marks = {_FORMAT_KEY: FORMAT, _ITERATION_KEY: iteration}
    pairs = zip(packed["param_groups"], groups, strict=True)
    return {"state": state, "param_groups": [s | marks | _shards.owner_of(g) for s, g in pairs]}


class Loaded(NamedTuple):
    """A checked state dict."""

    rest: dict[str, Any]  # for torch to load: the groups, and entries that aren't a parameter's
    state: dict[Tensor, dict[str, Any]]
    iteration: int


def parse(
    caller: str,
    saved: Mapping[str, Any],
    groups: list[dict[str, Any]],
    current: Mapping[Tensor, dict[str, Any]],
    rule: Rule,
    step_format: StepFormat,
    complete: Callable[[dict[str, Any], dict[str, Any]], Group],
) -> Loaded:
    """Check a state dict against an optimizer's `groups`, and copy its state. Change nothing.

    `complete(saved_group, current_group)` fills in a group's options and checks them.
    """
    if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
        raise ValueError(
            f"{caller}: expected an optimizer's state dict, with 'state' and 'param_groups', but "
            f"this one has the keys {list(saved)[:5]}. Nothing was changed."
        )
    sizes = [[len(group["params"]) for group in side] for side in (saved["param_groups"], groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"{caller}: the state dict has groups of {sizes[0]} parameters, but this optimizer has "
            f"{sizes[1]}. Build it with the same parameters and groups. Nothing was changed."
        )
    others, state, new_groups, iteration = dict(saved["state"]), {}, [], 0
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        saved_group = dict(saved_group)
        if (version := saved_group.pop(_FORMAT_KEY, FORMAT)) > FORMAT:
            raise ValueError(
                f"{caller}: the state dict has format {version}, and this version of leanstep "
                f"reads up to {FORMAT}. Upgrade leanstep. Nothing was changed."
            )
        _shards.check_owner(caller, saved_group.pop(_shards.OWNER, None), group)
        iteration = max(iteration, int(saved_group.pop(_ITERATION_KEY, 0)))
        # These options choose torch's implementation, and don't affect the results.
        saved_group |= {name: False for name in REFUSED if name in saved_group}
        completed, h = complete(saved_group, group)
        new_groups.append(completed)
        for key, param in zip(saved_group["params"], group["params"], strict=True):
            if entry := others.pop(key, None):
                where = f"{caller} (parameter {key})"
                copy = functools.partial(_copy_entry, where, rule, h, step_format=step_format)
                if index_of(param) is None:
                    state[param] = copy(param, dict(entry))
                else:
                    held = current.get(param, {})
                    state[param] = _keyed_state.load(where, rule, h, param, dict(entry), held, copy)
                iteration = max(iteration, int(entry.get(STEP, 0)))
    return Loaded({**saved, "state": others, "param_groups": new_groups}, state, iteration)


@torch.inference_mode(False)
def _copy_entry(
    caller: str, rule: Rule, h: Hyper, param: Tensor, entry: dict[str, Any], step_format: StepFormat
) -> dict[str, Any]:
    entry = {name: value for name, value in entry.items() if value is not None}
    held = {slot: entries.held_encoding(slot, entry) for slot in rule.slots}
    missing = [slot.name for slot, found in held.items() if found is None and slot.needs is None]
    required = [STEP] * (step_format != "absent") + ([rule.total.name] if rule.total else [])
    if missing := missing + [name for name in required if name not in entry]:
        raise ValueError(
            f"{caller}: the state has {list(entry)} but lacks {missing}. It must come from an "
            "optimizer of the same kind. Nothing was changed."
        )
    entries.check_shapes(caller, rule.slots, param, entry)

    step = int(number(caller, STEP, entry.get(STEP, 0), COUNT))
    for slot, found in held.items():
        if found is None:
            continue
        name, value = found.names[0], entry[found.names[0]]
        codes_are_floats = found.format.has_scales and value.dtype is not torch.uint8
        if codes_are_floats or value.is_complex() != (
            param.is_complex() and slot.kind is Kind.ELEMENT
        ):
            raise ValueError(
                f"{caller}: the state {name!r} is {value.dtype}, which doesn't suit a "
                f"parameter of {param.dtype}. Nothing was changed."
            )
        is_checked = offloaded_table(value) is None  # State on disk is ours, and too long to scan.
        if is_checked and slot.kind is Kind.CLOCK and bool((value > step).any()):
            raise ValueError(
                f"{caller}: the state {name!r} reaches {int(value.max())}, beyond step "
                f"{step}. The state dict is damaged. Nothing was changed."
            )
        is_uncounted = step_format == "absent" and step == 0
        if is_uncounted and (STEP not in entry or (is_checked and bool(value.any()))):
            step = 1  # Torch doesn't count these steps, but it has taken at least one.
        entries.convert(found, entries.encoding_of(slot, rule, h, param), param, entry)

    numbers: dict[str, float] = {STEP: step}
    if rule.total is not None:
        name = rule.total.name
        numbers[name] = float(entry[name])
    seed = entry.pop(SEED, None)
    # A seed of another dtype was cast by torch's optimizer, and has lost bits.
    if seed is not None and seed.dtype == torch.int64:
        numbers[SEED] = int(seed)
    for name, dtype in entries.host_dtypes(rule, h, param).items():
        if name in numbers:
            entry[name] = entries.host_number(name, numbers[name], dtype)
    return entry
