"""Runs a kernel on torch's own OpenMP threads.

Numba's threads would be a second pool, whose workers spin on the cores that torch's need next.
Borrowing torch's also makes `torch.set_num_threads` the one setting that matters.
"""

import ctypes
import os
from typing import Any

import torch

from leanstep._jit import Kernel
from leanstep._torch import extension_path

#: With fewer elements than this for each, another thread costs more than it saves.
GRAIN = 16384


def _find_openmp() -> Any:
    try:
        launch = ctypes.CDLL(extension_path()).GOMP_parallel
    except (AttributeError, OSError):
        return None
    launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    launch.restype = None
    return launch


_launch = _find_openmp()


def _forget_openmp() -> None:
    """A forked child inherits the pool without its threads, and would wait for them for ever."""
    global _launch
    _launch = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)


def count_for(elements: int) -> int:
    """Return the number of threads to put on so many elements."""
    return 1 if _launch is None else max(1, min(torch.get_num_threads(), elements // GRAIN))


def run(kernel: Kernel, arguments: ctypes.Structure, threads: int) -> None:
    """Call the kernel on every thread. It shares out the work among them itself."""
    if threads == 1:
        kernel(arguments)
    else:
        _launch(kernel.address, ctypes.byref(arguments), threads, 0)
