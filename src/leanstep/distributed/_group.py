"""Collectives that both gloo and NCCL have, on the default process group unless `using` one."""

import builtins
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_T = TypeVar("_T")

#: How gloo and NCCL word an error that another rank has caused.
_PEER_FAULT = re.compile(r"peer|timed out|timeout|broken pipe|remote process|closed", re.IGNORECASE)

_STAGED_BYTES = 2**26

_other: ContextVar[Any] = ContextVar("process group", default=None)

#: To be `using` this is to have no process group.
ALONE = object()


class LostPeerError(RuntimeError):
    """Another rank has died, or hasn't made the same call in time."""


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized() and _other.get() is not ALONE


@contextlib.contextmanager
def using(group: Any) -> Iterator[None]:
    """Have this thread's collectives, ranks and peers be those of a process group."""
    token = _other.set(None if has_group() and group is dist.group.WORLD else group)
    try:
        yield
    finally:
        _other.reset(token)


def current() -> Any:
    return _other.get() or dist.group.WORLD


def position() -> tuple[int, int]:
    """Return this process's rank and the number of ranks."""
    group = _other.get()
    return (dist.get_rank(group), dist.get_world_size(group)) if has_group() else (0, 1)


def has_peers() -> bool:
    """Tell whether there is anyone to talk to. A lone rank skips every collective."""
    return position()[1] > 1


def run(caller: str, collective: Callable[..., object], *arguments: Any) -> None:
    """Call a collective, and say what it means if it fails for want of another rank."""
    try:
        collective(*arguments, **({} if _other.get() is None else {"group": current()}))
    except RuntimeError as error:
        if not _PEER_FAULT.search(str(error)):
            raise
        raise LostPeerError(
            f"{caller}: rank {dist.get_rank()} lost touch with another rank, which has died or "
            "didn't make the same call within the process group's timeout. Look for that rank's "
            f"own error, and restart from the last checkpoint. torch.distributed says: {error}"
        ) from error


def all_to_all(
    caller: str, rows: Tensor, give: Sequence[int], take: Sequence[int], out: Tensor | None = None
) -> Tensor:
    """Send the next `give[r]` rows to each rank `r`, and return `take[r]` from each, in order."""
    taken = rows.new_empty((sum(take), *rows.shape[1:])) if out is None else out
    if not has_peers():
        return taken.copy_(rows)
    device = device_for(rows.device)
    sent = rows.to(device).contiguous()
    landing = taken if device == rows.device else sent.new_empty(taken.shape)
    run(caller, dist.all_to_all_single, landing, sent, list(take), list(give))
    return taken if landing is taken else taken.copy_(landing)


def all_reduce(caller: str, value: Tensor) -> None:
    """Replace a tensor by its sum over the ranks."""
    _in_place(caller, dist.all_reduce, value)


def broadcast(caller: str, value: Tensor) -> None:
    """Replace a tensor by rank 0's."""
    _in_place(caller, dist.broadcast, value, dist.get_global_rank(current(), 0))


def _in_place(caller: str, collective: Callable[..., object], value: Tensor, *rest: Any) -> None:
    device = device_for(value.device)
    if device == value.device and value.is_contiguous():
        return run(caller, collective, value, *rest)
    # It goes by parts, since a table in host memory may not fit on the device.
    rows = torch.atleast_1d(value)
    for part in rows.split(max(1, len(rows) * _STAGED_BYTES // max(1, rows.nbytes))):
        sent = part.to(device).contiguous()
        run(caller, collective, sent, *rest)
        part.copy_(sent)


def device_for(device: torch.device) -> torch.device:
    """Return where to send from. NCCL serves no tensor in host memory."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(_other.get()).split(",")]
    return device if device.type in served else torch.device(served[0])


def all_gather(caller: str, value: Tensor) -> Tensor:
    """Stack every rank's tensor, on the device that this rank's is on."""
    sent = value.to(device_for(value.device))
    stacked = sent.new_empty((position()[1], *sent.shape))
    run(caller, dist.all_gather, list(stacked), sent.contiguous())
    return stacked.to(value.device)


def gather_objects(caller: str, value: _T) -> list[_T]:
    """Return every rank's picklable `value`."""
    values = [value] * position()[1]
    if has_peers():
        run(caller, dist.all_gather_object, values, value)
    return values


def raise_together(caller: str, error: Exception | None) -> None:
    """If any rank has an error, raise it on them all, so that none is left waiting."""
    summary = None
    if error is not None:
        # Subclasses may not pickle, so the others raise the nearest built-in class.
        kind = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
        name = "ValueError" if isinstance(error, ValueError) else kind.__name__
        summary = name, str(error), error.errno if isinstance(error, OSError) else None
    summaries = gather_objects(caller, summary)
    if error is not None:
        raise error
    for rank, summary in enumerate(summaries):
        if summary is not None:
            name, message, number = summary
            arguments = (f"On rank {rank}: {message}",)
            raise getattr(builtins, name)(*(arguments if number is None else (number, *arguments)))


def together(caller: str, work: Callable[..., _T], *arguments: Any) -> _T:
    """Return `work(*arguments)` once it has succeeded on every rank. It must not communicate."""
    try:
        result = work(*arguments)
    except Exception as error:
        raise_together(caller, error)
        raise
    raise_together(caller, None)
    return result


def from_leader(caller: str, work: Callable[..., _T], *arguments: Any) -> _T:
    """Have rank 0 alone do `work(*arguments)`, and return its result, or raise, on every rank."""
    result: Any = together(caller, lambda: work(*arguments) if position()[0] == 0 else None)
    return gather_objects(caller, result)[0]


def require_same(caller: str, facts: Sequence[str], repair: str) -> None:
    """Raise `ValueError` on every rank unless they all state the same facts, in the same order."""
    first, *others = gather_objects(caller, [*facts, "nothing more"])
    for rank, theirs in enumerate(others, 1):
        for ours, other in zip(first, theirs, strict=False):
            if ours != other:
                raise ValueError(
                    f"{caller}: rank 0 has {ours}, where rank {rank} has {other}. {repair}"
                )
