"""Caffe2's optimizer operators, in place on torch tensors or NumPy arrays.

They keep Caffe2's conventions. The update is *added*, so `lr` is negative for descent, and
`iteration` counts from 0. Both may be numbers or one-element arrays. Indices are int32 or int64,
of any shape, with `grad.shape == indices.shape + param.shape[1:]`. Duplicates are summed first,
and rows that aren't listed are left alone.

Shapes, dtypes, aliasing and the range of the indices are checked before anything is written.

`grad` and the moments have the parameter's dtype, except that a half-precision parameter has
float32 moments.

| in Caffe2 | as an operator | in `leanstep.optim`, with a positive `lr` |
| --- | --- | --- |
| `Adam`, `SparseAdam` | `adam`, `sparse_adam` | `SparseAdam` |
| `RowWiseSparseAdam` | `row_wise_sparse_adam` | `RowWiseAdam` |
| `SmartDecaySparseAdam` | `smart_decay_sparse_adam` | `SmartDecayAdam` |
| `Storm`, `SparseStorm` | `storm`, `sparse_storm` | `Storm` |
| `RowWiseSparseAdagrad` | | `RowWiseAdagrad` |
"""

from leanstep.ops._operators import (
    adam,
    row_wise_sparse_adam,
    smart_decay_sparse_adam,
    sparse_adam,
    sparse_storm,
    storm,
)

__all__ = [
    "adam",
    "row_wise_sparse_adam",
    "smart_decay_sparse_adam",
    "sparse_adam",
    "sparse_storm",
    "storm",
]
