"""Loops that play a rule's tape over memory. No optimizer's maths is here."""

import importlib.util
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._backends import cpu, portable
from leanstep._backends.base import Backend, Columns, as_real, check_memory
from leanstep._rows import RowGradient, as_rows
from leanstep._torch import is_ordinary, sparse_parts

_NAMES = ("cpu", "triton", "portable")


def forced() -> str:
    """Return the name of the back end that the environment asks for, or ''."""
    return os.environ.get("LEANSTEP_BACKEND", "")


def select(table: Columns, *, by_row: bool) -> Backend:
    """Choose a back end for a table: to work on it `by_row`, or else on all of it elementwise."""
    name = forced()
    if name and name not in _NAMES:
        raise ValueError(
            f"LEANSTEP_BACKEND={name!r} names no back end. Unset it, or use one of {_NAMES}."
        )
    device = table.weights.device
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"LEANSTEP_BACKEND=cpu can't serve a tensor on {device}. Unset it.")
    fused: Backend | None = None
    if name == "triton":
        fused = _triton_or_error(device)
    elif name != "portable" and device.type == "cuda":
        fused = _triton_if_usable(device)
    elif name != "portable" and device.type == "cpu" and cpu.supports(table.dtype):
        fused = cpu
    fits = table.ordinary and (table.contiguous if by_row else table.flat)
    return fused if fits and fused is not None else portable


def coalesce(caller: str, grads: Sequence[RowGradient], rows: Sequence[int]) -> list[RowGradient]:
    """Return each gradient with its duplicate rows summed, as a copy in the working dtype.

    `rows` has the number of rows in each gradient's table.
    """
    parts = list(grads)
    batches: dict[tuple[Any, ...], list[int]] = {}
    for number, (_, values) in enumerate(parts):
        key = (values.dtype, values.device, values.is_cpu or values.shape[1:], is_ordinary(values))
        batches.setdefault(key, []).append(number)
    for numbers in batches.values():
        real = [as_real(parts[i].values.resolve_conj()) for i in numbers]
        backend = select(Columns(real[0][:0].contiguous()), by_row=True)
        groups = backend.group(caller, [parts[i].ids for i in numbers], [rows[i] for i in numbers])
        for k, (i, sums) in enumerate(
            zip(numbers, backend.sum_duplicates(groups, real), strict=True)
        ):
            sums = torch.view_as_complex(sums) if grads[i].values.is_complex() else sums
            parts[i] = RowGradient(groups.ids(k), sums)
    return parts


def read_gradient(caller: str, grad: Tensor) -> RowGradient:
    """Express a COO gradient as whole rows, and refuse one that a kernel could not safely read."""
    indices, values = sparse_parts(grad)
    check_memory("a gradient", indices)
    check_memory("a gradient", values)
    ids, values = (
        RowGradient(indices[0], values) if indices.shape[0] == 1 else as_rows(caller, grad)
    )
    if values.shape != (ids.numel(), *grad.shape[1:]):
        raise ValueError(
            f"{caller}: a sparse gradient has {ids.numel()} ids but values of shape "
            f"{tuple(values.shape)}, for a table of shape {tuple(grad.shape)}. Nothing was updated."
        )
    return RowGradient(ids, values)


def _triton_or_error(device: torch.device) -> Backend:
    if importlib.util.find_spec("triton") is None:
        raise ModuleNotFoundError(
            "LEANSTEP_BACKEND=triton, but Triton isn't installed. Install the version that your "
            "torch asks for, or unset the variable.",
            name="triton",
        )
    from leanstep._backends import gpu

    if not gpu.serves(device):
        raise ValueError(
            f"LEANSTEP_BACKEND=triton can't serve a tensor on {device}. Its kernels run on CUDA, "
            "or on the CPU if TRITON_INTERPRET=1 is set before Triton is first imported. Unset "
            "LEANSTEP_BACKEND to let each tensor's device choose."
        )
    return gpu


def _triton_if_usable(device: torch.device) -> Backend | None:
    if importlib.util.find_spec("triton") is None:
        return None
    try:
        from leanstep._backends import gpu
    except Exception as error:  # A broken installation, or a version with another interface.
        warnings.warn(
            f"leanstep: importing the Triton back end raised {error!r}. The portable back end "
            "takes its place, so results are right but slower. Install the Triton that your torch "
            "asks for, or set LEANSTEP_BACKEND=portable.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None
    return gpu if gpu.serves(device) else None
