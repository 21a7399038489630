"""Runs one save at a time on a thread of its own, and sees that its failure is noticed."""

import atexit
import concurrent.futures.thread  # Its exit hook must be older than ours.
import contextlib
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from leanstep._interrupts import Uninterrupted
from leanstep.distributed import _group

_turn = threading.RLock()
_pending: list[Future[None]] = []  # the last save, unless a later one has seen how it ended

#: For each process group, one whose collectives can't get mixed up with those of training.
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """Wait for any other save to end. Raise its error, if it ran in the background."""
    _wait()  # A signal may still interrupt this.
    with Uninterrupted(_turn):
        if error := _failure("This one has not begun. Call it again, and no change is lost."):
            raise error
        yield


def start(write: Callable[[], None]) -> Future[None]:
    """Run `write` in the background. Every rank must call this, in its `turn`."""
    world = _group.current() if _group.has_peers() else None
    if world is not None and world not in _groups:
        _groups[world] = dist.new_group(backend="gloo")
    group = None if world is None else _groups[world]
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with _group.using(group), torch.no_grad():
                write()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="leanstep.save", daemon=False).start()
    _pending.append(future)
    return future


def _wait() -> None:
    concurrent.futures.wait(list(_pending))


def _failure(outcome: str) -> BaseException | None:
    _wait()
    error = _pending.pop().exception() if _pending else None
    if error is not None:
        error.add_note(f"leanstep.save: the last save failed in the background. {outcome}")
    return error


def _print_failure() -> None:
    if error := _failure("The checkpoint is that of the save before it."):
        traceback.print_exception(error)


def _forget() -> None:
    global _turn
    _turn = threading.RLock()
    _pending.clear()


# File systems use thread pools, which refuse work as soon as their own such hook has run.
threading._register_atexit(_wait)  # type: ignore[attr-defined]
atexit.register(_print_failure)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
