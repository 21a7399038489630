"""Hypothesis strategies. Hypothesis is imported only when one is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def _hypothesis() -> tuple[Any, Any]:
    try:
        from hypothesis import strategies
        from hypothesis.extra import numpy
    except ImportError as error:
        raise ImportError(
            "leanstep.testing's strategies need Hypothesis. Run `pip install hypothesis`."
        ) from error
    return strategies, numpy


def tensors(
    shape: Sequence[int] | SearchStrategy[tuple[int, ...]] | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    low: float = -1.0,
    high: float = 1.0,
) -> SearchStrategy[Tensor]:
    """A strategy for floating-point tensors with values between `low` and `high`.

    Args:
        shape: A shape, or a strategy for one. By default: 1 to 3 dimensions of 1 to 6 each.
        dtype: The tensors' dtype. The bounds are rounded to it.
        low: The least value.
        high: The greatest value.

    Examples:
        >>> import hypothesis, leanstep
        >>> @hypothesis.settings(database=None, deadline=None, max_examples=5)
        ... @hypothesis.given(leanstep.testing.tensors((2, 3), low=0.0))
        ... def test_roots(x):
        ...     leanstep.testing.assert_close(x.sqrt() ** 2, x)
        >>> test_roots()
    """
    if not dtype.is_floating_point:
        raise ValueError(f"tensors: {dtype} is not a floating-point dtype. For ids, use indices().")
    st, hnp = _hypothesis()
    shapes = hnp.array_shapes(max_dims=3, max_side=6) if shape is None else shape
    arrays = hnp.arrays(
        np.float64,
        tuple(shapes) if isinstance(shapes, Sequence) else shapes,
        elements=st.floats(low, high, allow_subnormal=False),
    )
    return arrays.map(lambda array: torch.tensor(array, dtype=dtype))


def indices(
    rows: int, *, max_size: int = 12, dtype: torch.dtype | None = None, unique: bool = False
) -> SearchStrategy[Tensor]:
    """A strategy for 1-d tensors of row numbers, in any order. They may be empty.

    Args:
        rows: The number of rows in the table.
        max_size: The most indices in a tensor.
        dtype: By default, both int32 and int64 are drawn.
        unique: Whether to leave duplicates out.

    Examples:
        >>> import hypothesis, leanstep
        >>> @hypothesis.settings(database=None, deadline=None, max_examples=5)
        ... @hypothesis.given(leanstep.testing.indices(rows=4))
        ... def test_in_range(ids):
        ...     assert (ids < 4).all()
        >>> test_in_range()
    """
    st, _ = _hypothesis()
    row = st.integers(0, max(rows - 1, 0))
    numbers = st.lists(row, max_size=max_size if rows else 0, unique=unique)
    dtypes = st.sampled_from([torch.int64, torch.int32] if dtype is None else [dtype])
    return st.builds(lambda values, kind: torch.tensor(values, dtype=kind), numbers, dtypes)
