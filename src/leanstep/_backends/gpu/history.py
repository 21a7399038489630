"""A cohort's history on the device, and the Triton functions that walk it.

A kernel works out each row's coefficients by itself, as `spans.since` and `panels.since` do on
the host. So catching up never has to send the rows' stamps to the host and wait.
"""

import ctypes
import weakref
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from leanstep._backends.gpu import transfer
from leanstep._history import History, layout


def _word(field: str) -> tl.constexpr:
    fields: Any = layout.ENTRY.fields
    return tl.constexpr(fields[field][1] // 8)


# Sizes, and places within an entry, in words of 8 bytes. `end` and `count` share one.
_ENTRY, _SPAN = tl.constexpr(layout.ENTRY.itemsize // 8), tl.constexpr(layout.SPAN)
_END, _A, _B, _MOMENTUM, _ROOT = map(_word, ("end", "a", "b", "momentum", "root"))
_BLOCK, _NODES = tl.constexpr(layout.BLOCK), tl.constexpr(layout.NODES)


class _Mirror:
    """A copy of a history's entries and blocks, of which a step changes only a few."""

    def __init__(self, history: History, device: torch.device) -> None:
        self.header = header = layout.Header.from_address(history.address)
        sizes = (header.size, _ENTRY.value), (header.size // layout.BLOCK, layout.SPAN)
        self._entries, self._blocks = map(_host_view, (header.entries, header.blocks), sizes)
        with torch.inference_mode(False):
            self.entries, self.blocks = (
                torch.empty(size, dtype=torch.int64, device=device) for size in sizes
            )
        self._now: int | None = None
        self._changed: list[tuple[Tensor, Tensor]] = []
        self._streams: set[object] = set()  # those on which the changes have been sent

    def refresh(self) -> None:
        now, size = self.header.now, self.header.size
        if now != self._now:
            if self._now is None or now != (self._now + 1) % size:
                parts, new_block = [slice(None)], True
            else:
                first = now - layout.LONGEST_PANEL
                parts = [slice(max(first, 0), now + 1)] + [slice(first, None)] * (first < 0)
                new_block = now % layout.BLOCK == 0
            self._changed = [(self.entries[part], self._entries[part]) for part in parts]
            self._changed += [(self.blocks, self._blocks)] * new_block
            self._now, self._streams = now, set()
        # Lookups on two streams needn't wait for each other, so each sends the same bytes.
        stream = transfer.stream_of(self.entries.device)
        if stream not in self._streams:
            for target, source in self._changed:
                transfer.send(source, target)
            self._streams.add(stream)


def _host_view(address: int, shape: tuple[int, int]) -> Tensor:
    words = (ctypes.c_int64 * (shape[0] * shape[1])).from_address(address)
    return torch.from_numpy(np.ctypeslib.as_array(words).reshape(shape))


_mirrors: weakref.WeakKeyDictionary[History, _Mirror] = weakref.WeakKeyDictionary()


def follow(history: History, device: torch.device) -> _Mirror:
    """Update the device's copy. Unless called between any two steps, it may miss a restart."""
    mirror = _mirrors.get(history)
    if mirror is None:
        mirror = _mirrors[history] = _Mirror(history, device)
    mirror.refresh()
    return mirror


def describe(history: History, device: torch.device) -> list[int]:
    """Return the words from which `recall` starts."""
    mirror = follow(history, device)
    header = mirror.header
    # Momentum has died out once it is below `floor + slope * root`.
    floor, slope = (1e-45, 0.0) if header.cautious else (0.0, 0.1 * header.tolerance)
    addresses = [mirror.entries.data_ptr(), mirror.blocks.data_ptr()]
    return [*addresses, header.now, header.size, *transfer.as_words([header.tiny, floor, slope])]


@triton.jit
def recall(words: tl.tensor, stamp: tl.tensor) -> tl.tuple:
    """Return `past`, all that the other functions need to know, and the rows' ages."""
    entries = tl.load(words).to(tl.pointer_type(tl.float64))
    blocks = tl.load(words + 1).to(tl.pointer_type(tl.float64))
    now, size = tl.load(words + 2), tl.load(words + 3)
    limits = words.to(tl.pointer_type(tl.float64)) + 4
    tiny, floor, slope = tl.load(limits), tl.load(limits + 1), tl.load(limits + 2)
    return (stamp, entries, blocks, now, tiny, floor, slope), (now - stamp) & (size - 1)


@triton.jit
def missed_span(past: tl.tuple) -> tl.tuple:
    """Return the fields of each row's `Span`."""
    stamp, entries, blocks, now, tiny, _floor, _slope = past
    exact = _since(entries, blocks, now, stamp)
    return [tl.where(tl.abs(factor) < tiny, 0.0, factor) for factor in exact]


@triton.jit
def _since(entries: tl.tensor, blocks: tl.tensor, now: tl.tensor, stamp: tl.tensor) -> tl.tuple:
    """Return the span from each stamp until now. See spans.py."""
    newest = now & -_BLOCK
    start = entries + stamp * _ENTRY
    own = [tl.load(start + i) for i in (0, 1, 2, 3, 4, 5)]
    a = own
    for later in tl.static_range(2):
        start = entries + newest * _ENTRY if later else blocks + stamp // _BLOCK * _SPAN
        b = [tl.load(start + i) for i in (0, 1, 2, 3, 4, 5)]
        a = [
            b[0] * a[0] + b[1] * a[2],
            b[0] * a[1] + b[1] * a[3],
            b[2] * a[0] + b[3] * a[2],
            b[2] * a[1] + b[3] * a[3],
            b[4] * a[4],
            b[5] * a[5],
        ]
    recent = (stamp & -_BLOCK) == newest
    return [tl.where(recent, own[i], a[i]) for i in (0, 1, 2, 3, 4, 5)]


@triton.jit
def drift(past: tl.tuple, root: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Add up, panel by panel, how far the missed steps move each weight. See panels.py."""
    stamp, entries, blocks, now, tiny, floor, slope = past
    total = tl.full(root.shape, 0, root.dtype)
    momentum = tl.full(stamp.shape, 1, tl.float64)
    decay = momentum  # of the root
    going = live & (stamp != now)
    while tl.max(going.to(tl.int32)) > 0:
        entry = entries + stamp * _ENTRY
        end_and_count = (entry + _END).to(tl.pointer_type(tl.int32))
        stamp, count = tl.load(end_and_count).to(tl.int64), tl.load(end_and_count + 1)
        scale = momentum * _since(entries, blocks, now, stamp)[0]
        for k in tl.static_range(_NODES):
            a = (tl.load(entry + (_A + k)) * scale).to(root.dtype)
            b = tl.maximum(tl.load(entry + (_B + k)) * decay, tiny).to(root.dtype)
            below = 1 + b * root
            term = tl.div_rn(a, below) if root.dtype == tl.float32 else a / below
            total = tl.where(going & (k < count), total + term, total)
        momentum *= tl.load(entry + _MOMENTUM)
        decay = tl.maximum(decay * tl.load(entry + _ROOT), 1e-100)
        going &= (stamp != now) & ~(momentum < floor + slope * decay)
    return total
