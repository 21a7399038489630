"""The tapes that back ends play: a rule's own, between the decoding and encoding of its tensors.

A table stores one tensor for each of its `Formats` (the weights', then each slot's), and after
them the scales of those that have any.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from leanstep._rules.encoding import Format, decode, encode, make_noise
from leanstep._rules.recorder import Recorder, Value
from leanstep._rules.rule import Kind
from leanstep._rules.tape import Tape, intern

Formats: TypeAlias = tuple[Format, ...]

#: Stores a gradient, with its duplicates summed, in place of the weights.
SUM = intern((("grad", 0),), (0,), (Kind.ELEMENT,), ())

#: Adds it to them.
ADD = intern((("tensor", 0), ("grad", 0), ("add", 0, 1)), (2,), (Kind.ELEMENT,), ())

#: For a table with one slot: these copy the weights to the slot, and the slot to the weights.
TO_SLOT, FROM_SLOT = (
    intern((("tensor", 0), ("tensor", 1)), (i, i), (Kind.ELEMENT,) * 2, ()) for i in (0, 1)
)


class _Stored(Recorder):
    """Records operations on a table's stored tensors. Numbers are part of the tape."""

    def __init__(self, formats: Formats, kinds: Sequence[Kind] | None = None) -> None:
        super().__init__()
        scaled = [i for i, form in enumerate(formats) if form.has_scales]
        self._formats = formats
        self._scale_at = {i: len(formats) + k for k, i in enumerate(scaled)}
        self._kinds = (*(kinds or [Kind.ELEMENT] * len(formats)), *[Kind.ROW] * len(scaled))
        self._stored = [self.leaf("tensor", i) for i in range(len(self._kinds))]
        scales = {i: self._stored[at] for i, at in self._scale_at.items()}
        self.decoded = [decode(f, self._stored[i], scales.get(i)) for i, f in enumerate(formats)]
        self.noise = make_noise(self.leaf("index"), self.leaf("key"))

    def position(self, operand: Any) -> int:
        return (operand if type(operand) is Value else self.leaf("constant", float(operand)))._at

    def play(self, tape: Tape | None, values: list[Value]) -> list[Value]:
        if tape is None:
            return values
        return self.splice(tape, {("tensor", i): value for i, value in enumerate(values)})

    def store(self, values: Sequence[Value], exports: Sequence[Value] = ()) -> Tape:
        outputs = list(self._stored)
        for i, value in enumerate(values):
            if value is not self.decoded[i]:
                outputs[i], *scale = encode(self._formats[i], value, self.noise)
                if scale:
                    outputs[self._scale_at[i]] = scale[0]
        return self.finish(outputs, self._kinds, exports)


@functools.cache
def writing(formats: Formats, *tapes: Tape) -> Tape:
    """Play tapes in turn, and round once. Only one of them may have scalars."""
    recorder = _Stored(formats, tapes[0].kinds)
    values = recorder.decoded
    for tape in tapes:
        values = recorder.play(tape, values)
    return recorder.store(values)


@functools.cache
def reading(formats: Formats, catch_up: Tape | None, pooling: str = "") -> Tape:
    """Export the weights that catching up would store.

    If `pooling` is "sum" they are added to the buffer instead, and if it is "weighted", that many
    times over.
    """
    recorder = _Stored(formats[:1]) if catch_up is None else _Stored(formats, catch_up.kinds)
    weights = recorder.play(catch_up, recorder.decoded)[0]
    if weights is not recorder.decoded[0]:
        (weights,) = encode(formats[0], weights, recorder.noise)
    if pooling == "weighted":
        weights = weights * recorder.leaf("weight")
    return recorder.store([], [recorder.leaf("buffer") + weights if pooling else weights])


class Replaying(NamedTuple):
    """The tapes that replay missed steps in a buffer of the working dtype.

    Attributes:
        unpack: Exports each tensor, and for half-precision weights each element's index too.
        step: One step with a zero gradient, whose tensors are the buffer's planes.
        pack: Stores the buffer.
    """

    unpack: Tape
    step: Tape
    pack: Tape


@functools.cache
def replaying(formats: Formats, update: Tape) -> Replaying:
    rounds = formats[0] is not Format.FULL
    recorder = _Stored(formats)
    unpack = recorder.store([], [*recorder.decoded, *[recorder.leaf("index")] * rounds])

    recorder = _Stored((Format.FULL,) * len(unpack.exports))
    leaves = {("tensor", i): value for i, value in enumerate(recorder.decoded)}
    values = recorder.splice(update, leaves | {("grad", 0): recorder.leaf("zero")})
    if rounds:  # A dense step rounds the weights, so each replayed one must.
        noise = make_noise(recorder.decoded[-1], recorder.leaf("key"))
        (values[0],) = encode(formats[0], values[0], noise)
    step = recorder.store(values)

    recorder = _Stored((Format.FULL, *formats[1:]))
    pack = recorder.store([recorder.leaf("buffer", i) for i in range(len(formats))])
    return Replaying(unpack, step, pack)
