"""A parameter's entry in `optimizer.state`: what it holds, and how it follows the parameter.

Besides its rule's slots, it has `step`, an int64 on the host. A half-precision parameter also has
`rounding_seed`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._backends import memory, rounding
from leanstep._backends.base import HALF, as_table, working_dtype
from leanstep._rules.rule import Hyper, Kind, Rule, Slot

STEP, SEED = "step", "rounding_seed"

_DTYPES = (torch.float32, torch.float64, *HALF, torch.complex64, torch.complex128)


def active_slots(rule: Rule, h: Hyper) -> tuple[Slot, ...]:
    """Return the slots that a group's options call for."""
    return tuple([slot for slot in rule.slots if slot.needs is None or getattr(h, slot.needs)])


def host_dtypes(rule: Rule, param: Tensor) -> dict[str, torch.dtype]:
    """Name the single numbers that the state holds on the host, with their dtypes."""
    dtypes = {STEP: torch.int64}
    if rule.total is not None:
        dtypes[rule.total.name] = torch.float64
    if param.dtype in HALF:
        dtypes[SEED] = torch.int64
    return dtypes


def shape_of(slot: Slot, param: Tensor) -> torch.Size:
    return param.shape if slot.kind is Kind.ELEMENT else torch.Size(param.shape[:1] or (1,))


def allocate(slot: Slot, param: Tensor) -> Tensor:
    """Return zeros for a slot."""
    if slot.kind is Kind.ELEMENT:
        return memory.zeros_like(param, _dtype_of(slot, param))
    return memory.zeros(shape_of(slot, param), _dtype_of(slot, param), param.device)


def _dtype_of(slot: Slot, param: Tensor) -> torch.dtype:
    dtype = working_dtype(param.dtype)
    return {Kind.ELEMENT: dtype, Kind.ROW: dtype.to_real(), Kind.CLOCK: torch.int64}[slot.kind]


def check_parameter(caller: str, param: Tensor) -> None:
    """Refuse a parameter that can't be updated in place."""
    if param.layout is not torch.strided or param.is_nested:
        raise ValueError(
            f"{caller}: a parameter is itself sparse or nested ({param.layout}). Parameters must "
            "be dense, and only their gradients sparse: use .to_dense(), and "
            "nn.Embedding(sparse=True) or leanstep.gather."
        )
    if param.requires_grad and param.dtype not in _DTYPES:
        raise ValueError(
            f"{caller}: a parameter's dtype is {param.dtype}. Cast it to one of {_DTYPES}."
        )


@torch.inference_mode(False)
def conform(
    caller: str, rule: Rule, h: Hyper, param: Tensor, index: int, state: dict[str, Any]
) -> bool:
    """Make what is missing from `state`, and move the rest to the parameter's dtype and device.

    `index` is the parameter's position in its optimizer. Returns whether a slot had to be made.
    """
    slots = active_slots(rule, h)
    fresh = int(state.get(STEP, 0)) == 0
    if fresh:  # State is made early, so it may be from before a resize or a change of options.
        for slot in rule.slots:
            held = state.get(slot.name)
            if held is not None and (slot not in slots or held.shape != shape_of(slot, param)):
                del state[slot.name]
    check_shapes(caller, slots, param, state)

    starts: dict[str, float] = {STEP: 0}
    if rule.total is not None:
        starts[rule.total.name] = _initial(rule.total, h)
    if param.dtype in HALF:
        # Ranks are often seeded apart, but their replicas must round alike.
        replicated = torch.distributed.is_available() and torch.distributed.is_initialized()
        starts[SEED] = rounding.noise_key(0 if replicated else torch.initial_seed(), index)
        if replicated and fresh:
            state.pop(SEED, None)
    for name, dtype in host_dtypes(rule, param).items():
        held = state.get(name, starts[name])
        if not (type(held) is Tensor and held.is_cpu and held.dtype == dtype and held.dim() == 0):
            value = held.item() if isinstance(held, Tensor) else held
            state[name] = torch.tensor(value, dtype=dtype, device="cpu")

    made = False
    for slot in slots:
        held = state.get(slot.name)
        if held is None or (held.is_meta and not param.is_meta):
            state[slot.name], made = allocate(slot, param), True
            if _initial(slot, h):
                as_table(state[slot.name]).fill_(_initial(slot, h))
        elif (held.dtype, held.device, held.layout) != (
            _dtype_of(slot, param),
            param.device,
            torch.strided,
        ) or not _lies_like(held, slot, param):
            state[slot.name] = allocate(slot, param).copy_(held.to_dense())
    return made


def _initial(slot: Slot, h: Hyper) -> float:
    return 0.0 if slot.initial is None else getattr(h, slot.initial)


def _lies_like(held: Tensor, slot: Slot, param: Tensor) -> bool:
    if slot.kind is not Kind.ELEMENT or param.is_contiguous():
        return held.is_contiguous()
    return held.stride() == torch.empty_like(param.data, device="meta").stride()


def check_shapes(caller: str, slots: Sequence[Slot], param: Tensor, state: dict[str, Any]) -> None:
    """Raise `ValueError` unless each of the slots that `state` has fits the parameter."""
    for slot in slots:
        held, shape = state.get(slot.name), shape_of(slot, param)
        if held is not None and (not isinstance(held, Tensor) or held.shape != shape):
            found = f"shape {tuple(held.shape)}" if isinstance(held, Tensor) else f"{type(held)}"
            raise ValueError(
                f"{caller}: the state {slot.name!r} has {found}, but its parameter needs a tensor "
                f"of shape {tuple(shape)}. The state must come from the same model, with its "
                "parameters in the same order. Nothing was changed."
            )
