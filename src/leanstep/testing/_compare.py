"""Comparisons: of values, of an operator with its reference, and of back ends."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from leanstep import _nest

_ARRAYS = (Tensor, np.ndarray)
_TOLERANCES = {
    torch.float64: (1e-10, 1e-10),
    torch.float32: (1e-5, 1e-5),
    torch.float16: (1e-5, 2e-3),
    torch.bfloat16: (1e-5, 1.6e-2),
}


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to_dense().cpu()
    array = np.asarray(value)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor) or np.asarray(value).dtype.kind in "biufc"


def assert_close(
    actual: Any,
    expected: Any,
    atol: float | None = None,
    rtol: float | None = None,
    *,
    msg: str | None = None,
) -> None:
    """Assert that `|actual - expected| <= atol + rtol * |expected|` everywhere.

    It takes tensors (sparse ones too), arrays, numbers, and lists or dicts of them. Shapes must be
    equal, while dtypes and devices may differ. NaN matches NaN, and only NaN. Anything that isn't
    a number must be equal.

    Args:
        actual: The value under test.
        expected: The reference.
        atol: The absolute tolerance.
        rtol: The relative tolerance. Give both or neither. With neither, the coarser of the two
            dtypes decides: 1e-10 for both in float64, 1e-5 in float32, an `rtol` of about two
            units in the last place in half precision, and 0 between integers.
        msg: What was being compared. It goes before the details of a failure.

    Examples:
        >>> import torch, leanstep
        >>> leanstep.testing.assert_close(torch.tensor([0.1, 0.2]), [0.1, 0.2])
        >>> leanstep.testing.assert_close(1.0, 1.05, atol=0.1, rtol=0)
    """
    if (atol is None) != (rtol is None):
        raise ValueError(
            f"assert_close: got atol={atol} and rtol={rtol}. Give both or neither, since a default "
            "for one could hide an error that the other is meant to catch."
        )
    prefix = f"{msg}: " if msg else ""
    if _is_nested(actual) or _is_nested(expected):
        mine, theirs = _items(actual), _items(expected)
        if mine.keys() != theirs.keys():
            raise AssertionError(f"{prefix}has items {list(mine)}, but expected {list(theirs)}.")
        for key in mine:
            assert_close(mine[key], theirs[key], atol, rtol, msg=f"{msg or 'item '}[{key!r}]")
    elif not (_is_numeric(actual) and _is_numeric(expected)):
        if type(actual) is not type(expected) or np.any(actual != expected):
            raise AssertionError(f"{prefix}got {actual!r}, but expected {expected!r}.")
    else:
        a, b = _as_tensor(actual), _as_tensor(expected)
        if atol is None:
            atol, rtol = max(_TOLERANCES.get(x.dtype.to_real(), (0, 0)) for x in (a, b))
        common = torch.int64
        if a.is_complex() or b.is_complex():
            common = torch.complex128
        elif a.is_floating_point() or b.is_floating_point():
            common = torch.float64
        torch.testing.assert_close(
            a.to(common),
            b.to(common),
            atol=atol,
            rtol=rtol,
            equal_nan=True,
            msg=lambda details: prefix + details,
        )


def _is_nested(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not all(isinstance(item, int | float | complex) for item in value)
    return isinstance(value, Mapping)


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    iterable = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return dict(enumerate(value)) if iterable else {None: value}


def _map_arrays(convert: Callable[[Any], Any], value: Any) -> Any:
    def change(leaf: Any) -> Any:
        if _is_nested(leaf):  # a mapping or a sequence of some class of its own
            items = _nest.transform(_items(leaf), change)
            return items if isinstance(leaf, Mapping) else list(items.values())
        return convert(leaf) if isinstance(leaf, _ARRAYS) else leaf

    return _nest.transform(value, change)


def check_operator(
    operator: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    atol: float | None = None,
    rtol: float | None = None,
) -> None:
    """Check an in-place operator against an in-place NumPy reference.

    The operator gets copies of the tensors and arrays among the arguments, those in lists and dicts
    included, and the reference gets float64 NumPy copies. Afterwards every one of them must match,
    and so must the two results. So an operator that spoils an input fails too.

    Args:
        operator: The operator under test.
        reference: A function of the same arguments.
        args: The positional arguments. They are left as they are.
        kwargs: The keyword arguments.
        atol: As in `assert_close`.
        rtol: As in `assert_close`.

    Examples:
        >>> import torch, leanstep
        >>> def reference(x, y):
        ...     x += y
        ...     return x
        >>> leanstep.testing.check_operator(torch.Tensor.add_, reference, torch.rand(2, 5).unbind())
    """

    def copy(value: Any) -> Any:
        return value.detach().clone() if isinstance(value, Tensor) else value.copy()

    def widen(value: Any) -> Any:
        tensor = _as_tensor(value)
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy().copy()

    def run(function: Callable[..., Any], convert: Callable[[Any], Any]) -> dict[Any, Any]:
        given = {f"argument {i}": _map_arrays(convert, value) for i, value in enumerate(args)}
        named = {name: _map_arrays(convert, value) for name, value in (kwargs or {}).items()}
        # Only arrays are compared afterwards, in copies of the containers, which the call may edit.
        arrays = _nest.transform(given | named, lambda x: x if isinstance(x, _ARRAYS) else None)
        return arrays | {"the result": function(*given.values(), **named)}

    actual, expected = run(operator, copy), run(reference, widen)
    for name in expected:
        assert_close(actual[name], expected[name], atol, rtol, msg=name)


def check_backends_agree(
    compute: Callable[[], Any],
    backends: Sequence[str] = ("cpu", "portable"),
    *,
    atol: float | None = None,
    rtol: float | None = None,
) -> None:
    """Check that `compute()` returns the same on each back end, from the same state of torch's RNG.

    Args:
        compute: Builds its own tensors and optimizer, and returns what is to be compared.
        backends: Two or more values for `LEANSTEP_BACKEND`.
        atol: As in `assert_close`.
        rtol: As in `assert_close`.

    Examples:
        >>> import torch, leanstep
        >>> def compute():
        ...     p = torch.nn.Parameter(torch.randn(5))
        ...     p.grad = torch.randn(5)
        ...     leanstep.optim.RMSprop([p]).step()
        ...     return p
        >>> leanstep.testing.check_backends_agree(compute)
    """
    if isinstance(backends, str) or len(backends) < 2:
        raise ValueError(f"check_backends_agree: name two or more back ends, not {backends!r}.")
    results = []
    for name in backends:
        with mock.patch.dict(os.environ, LEANSTEP_BACKEND=name), torch.random.fork_rng():
            results.append(compute())
    if results[0] is None:
        raise ValueError("check_backends_agree: compute() returned None. Return what to compare.")
    for name, result in zip(backends[1:], results[1:], strict=True):
        assert_close(result, results[0], atol, rtol, msg=f"{name} against {backends[0]}")
