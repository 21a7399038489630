"""Runs a kernel on torch's own OpenMP threads.

Numba's threads would be a second pool, whose workers spin on the cores that torch's need next.
Borrowing torch's also makes `torch.set_num_threads` the one setting that matters.
"""

import ctypes
import logging
import os
from typing import Any

import torch

from leanstep._jit import Kernel
from leanstep._torch import extension_path

#: With fewer elements than this for each, another thread costs more than it saves.
GRAIN = 16384

# This module logs instead of warning, since a warning could be raised in the middle of a step.
_logger = logging.getLogger("leanstep")


def _find_openmp() -> Any:
    try:
        launch = ctypes.CDLL(extension_path()).GOMP_parallel
    except (AttributeError, OSError):
        return None
    launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    launch.restype = None
    return launch


_launch = _find_openmp()


_explained = False  # whether the user knows, or needn't know, that kernels run on one thread


def _forget_openmp() -> None:
    """A forked child inherits the pool without its threads, and would wait for them for ever."""
    global _launch, _explained
    _launch, _explained = None, True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)


def count_for(elements: int) -> int:
    """Return the number of threads to use for work on `elements` elements."""
    global _explained
    wanted = 1 if elements < 2 * GRAIN else min(torch.get_num_threads(), elements // GRAIN)
    if wanted > 1 and _launch is None:
        if not _explained:
            _explained = True
            _logger.warning(
                "leanstep: this build of torch has no OpenMP threads that we can borrow, as on "
                "Windows, so our CPU kernels run on one thread. Results are the same."
            )
        return 1
    return wanted


def run(kernel: Kernel, arguments: ctypes.Structure, threads: int) -> None:
    """Call the kernel on every thread. It shares out the work among them itself."""
    if threads == 1:
        kernel(arguments)
    else:
        _launch(kernel.address, ctypes.addressof(arguments), threads, 0)
