"""Row-sparse gradients: making them, reading them and checking their ids."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._torch import sparse_parts, unchecked_sparse

ID_DTYPES = (torch.int32, torch.int64)


class RowGradient(NamedTuple):
    """`values[i]` is to be added to row `ids[i]`. Ids may repeat."""

    ids: Tensor
    values: Tensor


def out_of_range(caller: str, index: int, rows: int) -> IndexError:
    return IndexError(
        f"{caller}: index {index} is out of range for a table of {rows} rows. "
        f"Ids must lie in [0, {rows}). Nothing was updated."
    )


def check_id_tensor(caller: str, name: str, ids: Any, device: torch.device | None = None) -> None:
    """Check that an argument is a tensor of ids or offsets, and is on a table's `device`."""
    if not isinstance(ids, Tensor) or ids.dtype not in ID_DTYPES or ids.is_nested:
        found: object = type(ids).__name__
        if isinstance(ids, Tensor):
            found = "a nested tensor" if ids.is_nested else ids.dtype
        raise TypeError(
            f"{caller}: {name} must be an int32 or int64 tensor, not {found}. Convert them with "
            "torch.as_tensor(..., dtype=torch.int64), even if there are none."
        )
    if device is not None and ids.device != device:
        raise ValueError(
            f"{caller}: {name} are on {ids.device}, but the weights are on {device}. Move them."
        )


def check_ids(caller: str, ids: Tensor, rows: int) -> None:
    """Raise `IndexError` unless every id names a row. On a GPU this waits for the device once."""
    if ids.numel():
        low, high = torch.stack(ids.aminmax()).tolist()
        if low < 0 or high >= rows:
            raise out_of_range(caller, low if low < 0 else high, rows)


def listed_rows(
    ids: Tensor, values: Tensor, shape: torch.Size, padding: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the gradient of a lookup in a table as 1-d ids, less the padding, and their rows."""
    if ids.dim() != 1:
        ids, values = ids.reshape(-1), values.reshape(ids.numel(), *shape[1:])
    if padding is not None and len(kept := (ids != padding).nonzero()[:, 0]) < len(ids):
        ids, values = ids[kept], values.index_select(0, kept)
    return ids, values


def as_sparse(ids: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Wrap rows as an uncoalesced COO tensor, as `nn.Embedding(sparse=True)` does."""
    ids, values = listed_rows(ids, values, shape)
    return unchecked_sparse(ids[None], values, shape)


def as_rows(caller: str, grad: Tensor) -> RowGradient:
    """Express a COO gradient as whole rows. The rows' ids are for the back end to check."""
    indices, values = sparse_parts(grad)
    if indices.shape[0] == 1:
        return RowGradient(indices[0], values)
    # The gradient lists parts of rows, as torch.gather(sparse_grad=True) makes them.
    for axis in range(1, len(indices)):
        check_ids(f"{caller} (dimension {axis})", indices[axis], grad.shape[axis])
    ids, places = indices[0].unique(return_inverse=True)
    shape = (len(ids), *grad.shape[1:])
    compact = torch.cat([places[None], indices[1:]])
    return RowGradient(ids, unchecked_sparse(compact, values, shape).to_dense())


def sum_of_squares(values: Tensor) -> float:
    """Add up the squares of real values, accurately. Some devices have no float64."""
    if values.is_cpu and values.numel() <= 2**15:
        norm = torch.linalg.vector_norm(values, dtype=torch.float64).item()
        return norm * norm
    flat = values.reshape(-1)
    whole = len(flat) - len(flat) % 1024
    dtype = torch.promote_types(flat.dtype, torch.float32)
    runs = torch.linalg.vector_norm(flat[:whole].view(-1, 1024), dim=1, dtype=dtype)
    return torch.cat([runs, flat[whole:]]).cpu().double().square().sum().item()
