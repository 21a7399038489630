"""A parameter's entry in `optimizer.state`: what it holds, and how it follows the parameter.

Besides its rule's slots, it has `step`, an int64 on the host. Where anything is rounded to fewer
than 32 bits it also has `rounding_seed`. A slot in 8 bits is two tensors: its codes and its scales.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import _backends
from leanstep._backends.base import HALF, Columns, as_real, check_memory, working_dtype
from leanstep._dtensors import from_local, has_whole_rows, lies_like, local, spread_like
from leanstep._rules import stored
from leanstep._rules.average import AVERAGE
from leanstep._rules.encoding import Format, noise_key
from leanstep._rules.rule import Hyper, Kind, Role, Rule, Slot
from leanstep._rules.tape import Tape, Update
from leanstep._shards import cut_state, is_shard, uncut_state
from leanstep._storage.budget import require_memory
from leanstep._tables import offloaded
from leanstep._tables.encoded import Encoded
from leanstep._tables.weight import Weight, copy_all, storage_for
from leanstep._tables.wrapper import memory_of
from leanstep._torch import is_ordinary, without_overrides

STEP, SEED = "step", "rounding_seed"

_DTYPES = (torch.float32, torch.float64, *HALF, torch.complex64, torch.complex128)

# A smaller parameter keeps 32 bits. Narrower rows take 16 bits for 8, since each needs a scale.
_SMALLEST_NARROWED, _NARROWEST_IN_8_BITS = 4096, 8
_IN_8_BITS = {
    Role.MOMENTUM: Format.SIGNED_8,
    Role.SQUARE: Format.SQUARE_8,
    Role.UNKNOWN: Format.WIDE_8,
}
_CONVERTED_AT_ONCE = 2**20  # elements


class PerParameter(Tensor):
    """A 0-d entry of the state, which belongs to any selection of the parameter's rows.

    Code that prunes or extends a parameter treats every entry but `step` as a tensor of rows.
    """

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.cat, torch.concat, torch.index_select, Tensor.index_select):
            parts = args[0] if isinstance(args[0], list | tuple) else args[:1]
            if type(parts[0]) is cls:
                return parts[0]
        indexing = func in (Tensor.__getitem__, Tensor.__setitem__) and type(args[0]) is cls
        if indexing and isinstance(args[1], Tensor | slice | list):
            return args[0]
        with without_overrides():
            return func(*args, **kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def active_slots(rule: Rule, h: Hyper) -> tuple[Slot, ...]:
    """Return the slots that a group's options call for."""
    return tuple([slot for slot in rule.slots if slot.needs is None or getattr(h, slot.needs)])


def slot_bits(rule: Rule, h: Hyper) -> tuple[float, ...]:
    """Return the bits that a group's options allow each of the rule's slots."""
    bits = getattr(h, "state_bits", 32)
    exact = (
        s.kind is not Kind.ELEMENT or s is AVERAGE or (s.exact_if and getattr(h, s.exact_if))
        for s in rule.slots
    )
    return tuple([32 if is_exact else bits for is_exact in exact])


def encoding_of(slot: Slot, rule: Rule, h: Hyper, param: Tensor) -> Encoded:
    """Choose how a parameter is to hold a slot."""
    bits = slot_bits(rule, h)[rule.slots.index(slot)]
    # A shard, or a table that grows, must not change its format with its number of rows.
    big = param.numel() >= _SMALLEST_NARROWED or is_shard(param) or storage_for(param).grows
    if bits == 32 or not big or working_dtype(param.dtype) is not torch.float32:
        return Encoded(slot, Format.FULL)
    by_row = _is_row_major(local(param)) and has_whole_rows(param)
    if bits == 8 and by_row and math.prod(param.shape[1:]) >= _NARROWEST_IN_8_BITS:
        return Encoded(slot, _IN_8_BITS[slot.role])
    return Encoded(slot, Format.BFLOAT16)


def _is_row_major(tensor: Tensor) -> bool:
    return (is_ordinary(tensor) or isinstance(tensor, Weight)) and tensor.is_contiguous()


def held_encoding(slot: Slot, state: Mapping[str, Any]) -> Encoded | None:
    """Tell how `state` holds a slot, if it does. Floats of any width count as full."""
    for encoded in (Encoded(slot, Format.FULL), Encoded(slot, _IN_8_BITS[slot.role])):
        if state.get(encoded.names[0]) is not None:
            return encoded
    return None


def host_dtypes(rule: Rule, h: Hyper, param: Tensor) -> dict[str, torch.dtype]:
    """Name the single numbers that the state holds on the host, with their dtypes."""
    dtypes = {STEP: torch.int64}
    if rule.total is not None:
        dtypes[rule.total.name] = torch.float64
    formats = {encoding_of(slot, rule, h, param).format for slot in active_slots(rule, h)}
    if param.dtype in HALF or formats - {Format.FULL}:
        dtypes[SEED] = torch.int64
    return dtypes


def has_its_width(rule: Rule, h: Hyper, param: Tensor, state: Mapping[str, Any]) -> bool:
    """Tell whether `state` is as narrow as its group asks, with the seed that this calls for."""
    if uncut_state(param, state):
        return False
    for slot in active_slots(rule, h):
        wanted, held = encoding_of(slot, rule, h, param), held_encoding(slot, state)
        if held is not None and state[held.names[0]].dtype != wanted.dtypes(param)[0]:
            return False
    return SEED in state or SEED not in host_dtypes(rule, h, param)


def host_number(name: str, value: float, dtype: torch.dtype) -> Tensor:
    number = torch.tensor(value, dtype=dtype, device="cpu")
    number.__class__ = Tensor if name == STEP else PerParameter
    return number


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


def _misfits(slot: Slot, param: Tensor, state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if (held := held_encoding(slot, state)) is not None:
        for name, shape in zip(held.names, held.shapes(param), strict=True):
            if not isinstance(state.get(name), Tensor) or state[name].shape != shape:
                yield name, shape


def check_shapes(caller: str, slots: Sequence[Slot], param: Tensor, state: dict[str, Any]) -> None:
    """Raise `ValueError` unless each of the slots that `state` has fits the parameter."""
    for slot in slots:
        for name, shape in _misfits(slot, param, state):
            held = state.get(name)
            found = f"shape {tuple(held.shape)}" if isinstance(held, Tensor) else f"{type(held)}"
            raise ValueError(
                f"{caller}: the state {name!r} has {found}, but its parameter needs a tensor "
                f"of shape {tuple(shape)}. The state must come from the same model, with its "
                "parameters in the same order. Nothing was changed."
            )


@torch.inference_mode(False)
def conform(
    caller: str, rule: Rule, h: Hyper, param: Tensor, index: int, state: dict[str, Any]
) -> bool:
    """Make what is missing from `state`, and give the rest its proper format and place.

    `index` is the parameter's position in its optimizer. Returns whether a slot had to be made.
    """
    slots = active_slots(rule, h)
    if any(slot.kind is Kind.ROW for slot in slots) and not has_whole_rows(param):
        raise ValueError(
            f"{caller}: it keeps one number for each row, but a DTensor of shape "
            f"{tuple(param.shape)} has its rows cut between ranks. Shard it along dimension 0, or "
            "use an optimizer with elementwise state. Nothing was updated."
        )
    for name, held_tensor in state.items():
        if isinstance(held_tensor, Tensor):
            check_memory(f"the state {name!r}", held_tensor)
    fresh = int(state.get(STEP, 0)) == 0
    if fresh:  # State is made early, so it may be from before a resize or a change of options.
        for slot in rule.slots:
            held = held_encoding(slot, state)
            if held is not None and (slot not in slots or any(_misfits(slot, param, state))):
                for name in held.names:
                    state.pop(name, None)
    cut_state({param: state})
    check_shapes(caller, slots, param, state)

    # Ranks are often seeded apart, but their replicas must round alike.
    replicated = torch.distributed.is_available() and torch.distributed.is_initialized()
    starts = {STEP: 0, SEED: noise_key(0 if replicated else torch.initial_seed(), index)}
    if rule.total is not None:
        starts[rule.total.name] = initial(rule.total, h)
    if replicated and fresh:
        state.pop(SEED, None)
    for name, dtype in host_dtypes(rule, h, param).items():
        number, kind = state.get(name, starts[name]), Tensor if name == STEP else PerParameter
        if not (
            type(number) is kind and number.is_cpu and number.dtype == dtype and not number.dim()
        ):
            value = number.item() if isinstance(number, Tensor) else number
            state[name] = host_number(name, value, dtype)

    made = False
    for slot in slots:
        wanted, held = encoding_of(slot, rule, h, param), held_encoding(slot, state)
        if held is None or (state[held.names[0]].is_meta and not param.is_meta):
            state |= zip(wanted.names, start(wanted, param, initial(slot, h)), strict=True)
            if slot is AVERAGE:
                copy_all(local(state[slot.name]), local(param))
            else:
                made = True
        elif not _fits(wanted, param, state):
            convert(held, wanted, param, state)
    return made


def initial(slot: Slot, h: Hyper) -> float:
    return 0.0 if slot.initial is None else getattr(h, slot.initial)


def _fits(encoded: Encoded, param: Tensor, state: Mapping[str, Any]) -> bool:
    for name, dtype in zip(encoded.names, encoded.dtypes(param), strict=True):
        held = state.get(name)
        if held is None or (held.dtype, held.device, held.layout) != (
            dtype,
            param.device,
            torch.strided,
        ):
            return False
        if not lies_like(param, held):
            return False
        held, part = local(held), local(param)
        if held.shape != part.shape or part.is_contiguous():
            if not held.is_contiguous():
                return False
        elif held.stride() != torch.empty_like(part.data, device="meta").stride():
            return False
    return True


def _allocate(encoded: Encoded, param: Tensor) -> list[Tensor]:
    storage = storage_for(param)
    tensors: list[Tensor] = []
    specs = zip(encoded.names, encoded.shapes(param), encoded.dtypes(param), strict=True)
    for name, shape, dtype in specs:
        if encoded.slot.kind is Kind.ELEMENT and not tensors and not _is_row_major(param):
            tensors.append(torch.zeros_like(param.data, dtype=dtype))
        else:
            tensors.append(storage.zeros(name, shape, dtype, param.device))
    return tensors


def start(encoded: Encoded, param: Tensor, value: float) -> list[Tensor]:
    """Return a slot's tensors, with `value` in every element."""
    if (table := offloaded.offloaded_table(param)) is not None:
        row = param.new_empty((1, *param.shape[1:]))
        return [offloaded.filled(table, rows[0]) for rows in start(encoded, row, value)]
    tensors = _allocate(encoded, local(param))
    if value and encoded.format.has_scales:
        for rows in _chunks(local(param)):
            values = torch.full_like(tensors[0][rows], value, dtype=torch.float32)
            _copy(stored.TO_SLOT, values, [tensor[rows] for tensor in tensors], encoded.format)
    elif value:
        as_real(tensors[0]).fill_(value)
    return _as_wholes(encoded, param, tensors)


def _as_wholes(encoded: Encoded, param: Tensor, parts: list[Tensor]) -> list[Tensor]:
    return list(map(functools.partial(from_local, param), parts, encoded.shapes(param)))


def convert(held: Encoded, wanted: Encoded, param: Tensor, state: dict[str, Any]) -> None:
    """Replace a slot in `state` by a copy in another format, without a float32 copy of it all."""
    table, given = offloaded.offloaded_table(param), [state[name] for name in held.names]
    are_its_own = table and all(
        offloaded.offloaded_table(t) is table and t.is_whole() for t in given
    )
    if are_its_own and held.format.has_scales == wanted.format.has_scales:
        copies = map(offloaded.copied, given, wanted.dtypes(param))
        state |= zip(wanted.names, copies, strict=True)
        return
    if are_its_own:
        size, what = sum(t.nbytes for t in given), "Moving offloaded state to or from 8 bits"
        require_memory(size, what, "Go back to the `state_bits` that it was trained with")
    real = (memory_of(tensor, "converting the state").detach() for tensor in given)
    sources = [local(spread_like(param, tensor)).to_dense() for tensor in real]
    for source in sources:
        check_memory("a parameter's state", source)
    targets = _allocate(wanted, local(param))
    if held.format.has_scales == wanted.format.has_scales:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    else:
        for rows in _chunks(local(param)):
            old, new = ([tensor[rows] for tensor in side] for side in (sources, targets))
            values = torch.empty(new[0].shape, dtype=torch.float32, device=param.device)
            if held.format.has_scales:
                old = [
                    t.to(param.device, d).contiguous()
                    for t, d in zip(old, held.dtypes(param), strict=True)
                ]
                new[0].copy_(_copy(stored.FROM_SLOT, values, old, held.format))
            else:
                _copy(stored.TO_SLOT, values.copy_(old[0]), new, wanted.format)
    for name in held.names:
        del state[name]
    state |= zip(wanted.names, _as_wholes(wanted, param, targets), strict=True)


def _chunks(param: Tensor) -> Iterator[slice]:
    step = max(1, _CONVERTED_AT_ONCE // max(1, math.prod(param.shape[1:])))
    return (slice(first, first + step) for first in range(0, len(param), step))


def _copy(tape: Tape, values: Tensor, slot: list[Tensor], form: Format) -> Tensor:
    columns = Columns(values, slot, (form,))
    _backends.select(columns, by_row=True).step_dense(Update(tape, ()), [columns], [values])
    return values
