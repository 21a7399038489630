"""Runs one save at a time on a thread of its own, and sees that its failure is noticed."""

import atexit
import concurrent.futures.thread  # Its exit hook must be older than ours.
import contextlib
import ctypes
import multiprocessing
import os
import sys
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


class _Save(Future[None]):
    """A future that knows whether the program has had its outcome."""

    is_noticed = False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.is_noticed = super().exception(timeout), True
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error


_turn = threading.RLock()
_pending: list[_Save] = []  # the last save, unless a later one has seen how it ended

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
    future = _Save()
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


def _is_forked() -> bool:
    """Tell whether this is a child of `multiprocessing` that will run no `atexit` hook."""
    return bool(multiprocessing.parent_process()) and multiprocessing.get_start_method() != "spawn"


def _report_failure() -> None:
    """Print the last save's error. If the program never learnt of it, exit with the status 1."""
    is_noticed = all(future.is_noticed for future in _pending)
    if error := _failure("The checkpoint is that of the save before it."):
        traceback.print_exception(error)
    if not error or is_noticed:
        return
    if _is_forked() or os.name != "posix":
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(1)
    # Python's exit hooks can't set the status. C's can, and run once Python has cleaned up.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _end_threads() -> None:
    _wait()
    if _is_forked():
        _report_failure()


def _forget() -> None:
    global _turn
    _turn = threading.RLock()
    _pending.clear()


# File systems use thread pools, which refuse work as soon as their own such hook has run.
threading._register_atexit(_end_threads)  # type: ignore[attr-defined]
atexit.register(_report_failure)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
