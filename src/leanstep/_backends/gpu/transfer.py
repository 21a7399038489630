"""Sends small things to the device without waiting for it."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor


def as_words(numbers: Sequence[float]) -> "array[int]":
    """Return the bits of float64s, as int64s."""
    return array("q", array("d", numbers).tobytes())


def send(source: Tensor, target: Tensor) -> Tensor:
    """Queue a copy from the host. `source` may be changed as soon as this returns."""
    # Torch doesn't reuse pinned memory until the copies out of it have run.
    return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def upload(words: Sequence[int], device: torch.device) -> Tensor:
    """Return a tensor that will hold the words by the time that the next kernel runs."""
    source = torch.frombuffer(array("q", words), dtype=torch.int64)
    return send(source, torch.empty(len(words), dtype=torch.int64, device=device))


def stream_of(device: torch.device) -> torch.cuda.Stream | None:
    """Return the stream on which work for a device is now being queued. The host has none."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None
