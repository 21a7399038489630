"""What a checkpoint holds in place of an offloaded table's untouched rows: their *origin*.

That is the source's fingerprint, and the events that lead from the source's rows to the table's.
It is stored as the bytes of a `torch.save`, and checked before anything is compiled from it.
"""

import io
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._backends.base import Backlog
from leanstep._checkpoint.index import DTYPES
from leanstep._history import History, Replay
from leanstep._history.layout import LONGEST_PANEL
from leanstep._rules.encoding import Format
from leanstep._rules.rule import Idle, Kind, Slot
from leanstep._storage.events import Assign, CatchUp, Event, Field
from leanstep._storage.source import Source
from leanstep._tables import schedule
from leanstep._tables.cached import CachedTable
from leanstep._tables.cohort import record
from leanstep._tables.encoded import Encoded, stored_names


def encode(table: CachedTable, columns: int) -> Tensor:
    """Describe the untouched rows of the table's first `columns`. Those get the first numbers."""
    listed = table.fields[:columns]
    numbers, wanted = {field: number for number, field in enumerate(listed)}, set(listed)

    def number(field: Field) -> int:
        if field not in numbers:
            numbers[field] = len(listed)
            listed.append(field)
        return numbers[field]

    def describe(event: Any) -> dict[str, Any]:
        if isinstance(event, Assign):
            value = event.value
            plain = number(value) if isinstance(value, Field) else value
            return {
                "target": number(event.target),
                "value": None if plain is table.source else plain,
            }
        history, catch_up = event.backlog
        kinds = (catch_up or history.tape).kinds[1:]
        formulas, steps = event.steps.schedule()
        return {
            "fields": list(map(number, event.fields)),
            "slots": [[k.name, form.name] for k, form in zip(kinds, event.formats, strict=True)],
            "rounding": [event.seed, event.noise],
            "formulas": formulas,
            "steps": steps,
        }

    described: list[dict[str, Any]] = []
    for event in reversed(table.events().values()):
        if (before := event.needs(wanted)) is None:
            continue
        target, value = event if isinstance(event, Assign) else (None, None)
        if (
            target
            and isinstance(value, Field)
            and value not in wanted
            and value.dtype is target.dtype
        ):
            # Each load makes such copies. As one field, they don't pile up from resume to resume.
            numbers[value] = number(target)
            del numbers[target]
        else:
            described.append(describe(event))
        wanted = before
    fields = [[str(field.dtype).removeprefix("torch."), list(field.shape)] for field in listed]
    torch.save({"fields": fields, "events": described[::-1]}, buffer := io.BytesIO())
    return torch.frombuffer(bytearray(buffer.getbuffer()), dtype=torch.uint8)


def decode(stored: Tensor, source: Source, columns: int) -> tuple[list[Event], list[Field]]:
    """Return the events, and the fields in which they leave the first `columns`."""
    content = torch.load(io.BytesIO(stored.numpy().tobytes()), "cpu", weights_only=True)
    fields = [Field(DTYPES[dtype], tuple(shape)) for dtype, shape in content["fields"]]
    if any(field.shape not in (tuple(source.shape[1:]), ()) for field in fields):
        raise ValueError("a field doesn't have the source's width")

    def event(entry: dict[str, Any]) -> Event:
        if "target" not in entry:
            return _catch_up([fields[number] for number in entry["fields"]], entry)
        target, value = fields[entry["target"]], entry["value"]
        value = source if value is None else value if isinstance(value, Tensor) else fields[value]
        if tuple(value.shape[value is source :]) != target.shape:
            raise ValueError("a field is given a value of another shape")
        return Assign(target, value)

    return list(map(event, content["events"])), fields[:columns]


def _catch_up(fields: Sequence[Field], entry: dict[str, Any]) -> CatchUp:
    slots = enumerate(entry["slots"])
    encodings = [Encoded(Slot(str(i), Kind[kind]), Format[form]) for i, (kind, form) in slots]
    like = torch.empty((1, *fields[0].shape), dtype=fields[0].dtype, device="meta")
    needed: dict[str, Any] = {}
    for encoded in encodings:
        layouts = zip(encoded.dtypes(like), (s[1:] for s in encoded.shapes(like)), strict=True)
        needed |= dict(zip(encoded.names, layouts, strict=True))
    if [needed[name] for name in stored_names(encodings)] != [
        (f.dtype, f.shape) for f in fields[1:]
    ]:
        raise ValueError("some state doesn't fit its weights")
    kinds = (Kind.ELEMENT, *(encoded.slot.kind for encoded in encodings))
    steps = schedule.decode(schedule.Schedule(entry["formulas"], entry["steps"]), kinds)
    first = steps[0]
    history: Any
    if isinstance(first.effect, Idle):
        size = max(1 << (len(steps) + 2).bit_length(), LONGEST_PANEL)
        averaged = first.effect.decay is not None
        history = History(size, double=like.dtype is torch.float64, averaged=averaged)
    else:
        history = Replay(first.effect.tape, None)
    for skipped in steps:
        if skipped.catch_up is not first.catch_up or not (
            first is skipped or history.accepts(skipped.effect)
        ):
            raise ValueError("its steps are of different kinds")
        record(history, skipped)
    formats, (seed, noise) = tuple(e.format for e in encodings), map(int, entry["rounding"])
    backlog = Backlog(history, first.catch_up)
    return CatchUp(tuple(fields), formats, backlog, seed, noise, schedule.Steps(steps))
