"""Checks the forms in which a collection takes a batch, but for the values of ids and offsets."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from leanstep._nest import tensors_in
from leanstep._rows import ID_DTYPES, check_id_tensor
from leanstep._torch import is_observed
from leanstep.nn._config import FeatureConfig, refuse


class KeyedJagged(Protocol):
    """What is used of TorchRec's `KeyedJaggedTensor`."""

    def keys(self) -> list[str]: ...
    def values(self) -> Tensor: ...
    def lengths(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...


Ids: TypeAlias = Tensor | Mapping[str, Tensor | Sequence[Tensor | None]] | KeyedJagged


class Field(NamedTuple):
    """One feature's part of a batch."""

    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None

    @property
    def batch_size(self) -> int:
        return (self.ids if self.offsets is None else self.offsets).shape[0]


#: A tensor with a column for each feature, or a field for each.
Inputs: TypeAlias = Tensor | list[Field]

_dtype = operator.attrgetter("dtype")
_check_integers = functools.partial(check_id_tensor, "EmbeddingCollection")


def checked(ids: Any, features: Mapping[str, FeatureConfig], device: torch.device) -> Inputs:
    if isinstance(ids, Mapping):
        columns = None if is_observed() else _as_columns(ids, features, device)
        return _fields(ids, features, device) if columns is None else columns
    if not isinstance(ids, Tensor) and hasattr(ids, "keys") and hasattr(ids, "lengths"):
        return _fields(_from_jagged(ids, features, device), features, device)
    _check_integers("ids", ids, device)
    if ids.dim() not in (2, 3) or ids.shape[1] != len(features):
        refuse(
            f"ids have the shape {tuple(ids.shape)}. For these features they must be "
            f"(batch, {len(features)}) or (batch, {len(features)}, bag), or a mapping by name"
        )
    return ids


def device_of(ids: Any, default: torch.device) -> torch.device:
    """Return where the first tensor of a batch is, in any of its forms."""
    if isinstance(ids, Mapping):
        ids = list(ids.values())
    elif hasattr(ids, "lengths"):
        ids = ids.values()
    return next((tensor.device for tensor in tensors_in(ids)), default)


def _as_columns(
    ids: Mapping[str, Any], features: Mapping[str, FeatureConfig], device: torch.device
) -> Tensor | None:
    """Stack a mapping's tensors if they are all alike, which costs less than checking each."""
    values: list[Any] = list(map(ids.get, features))
    if len(ids) != len(values) or set(map(type, values)) != {Tensor}:
        return None
    first = values[0]
    if first.is_nested or first.device != device or first.dim() not in (1, 2):
        return None
    if not set(map(_dtype, values)).issubset(ID_DTYPES) or len({v.size() for v in values}) > 1:
        return None
    try:
        return torch.stack(values).transpose(0, 1)
    except RuntimeError:  # They are on several devices, say.
        return None


def _fields(
    ids: Mapping[str, Any], features: Mapping[str, FeatureConfig], device: torch.device
) -> list[Field]:
    names = list(features)
    missing = [name for name in names if name not in ids]
    if missing or len(ids) != len(names):
        unknown = [name for name in ids if name not in names]
        faults = [f"lacks {missing}"] if missing else []
        faults += [f"has the unknown {unknown}"] if unknown else []
        refuse(f"the batch {' and '.join(faults)}. It needs ids for each of {names}, and no others")
    fields = [_field(name, ids[name], device, features[name].mode) for name in names]
    size = fields[0].batch_size
    for name, field in zip(names, fields, strict=True):
        if field.batch_size != size:
            refuse(
                f"{name!r} has a batch of {field.batch_size}, but {names[0]!r} one of {size}. "
                "Give each feature one bag, or one offset, for each sample"
            )
    return fields


def _field(name: str, given: Any, device: torch.device, mode: Any) -> Field:
    parts = given if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(parts) <= 3:
        refuse(
            f"{name!r} has {len(parts)} parts. Pass ids, (ids, offsets) or (ids, offsets, weights)"
        )
    ids, offsets, weights = field = Field(*parts)
    _check_integers(f"the ids of {name!r}", ids, device)
    if offsets is not None:
        _check_integers(f"the offsets of {name!r}", offsets, device)
        fits = ids.dim() == offsets.dim() == 1
    else:
        fits = ids.dim() in (1, 2) or (mode is None and ids.dim() > 2)
    if not fits:
        refuse(
            f"the ids of {name!r} have the shape {tuple(ids.shape)}. They must be (batch,) or "
            "(batch, bag), or else 1-d beside 1-d offsets"
        )
    if weights is not None and mode != "sum":
        refuse(f"{name!r} has weights, which need mode='sum'")
    if weights is not None and (
        not isinstance(weights, Tensor) or (weights.shape, weights.device) != (ids.shape, device)
    ):
        refuse(
            f"the weights of {name!r} must be a tensor of its ids' shape, {tuple(ids.shape)}, on "
            f"{device}"
        )
    return field


def _from_jagged(
    jagged: KeyedJagged, features: Mapping[str, FeatureConfig], device: torch.device
) -> dict[str, Field]:
    """Cut out each feature. Other keys are ignored, since one batch may feed several modules."""
    keys, ids, lengths = list(jagged.keys()), jagged.values(), jagged.lengths()
    weights = jagged.weights_or_none() if hasattr(jagged, "weights_or_none") else None
    _check_integers(f"the values of {keys}", ids, device)
    _check_integers(f"the lengths of {keys}", lengths, device)
    is_uneven = hasattr(jagged, "variable_stride_per_key") and jagged.variable_stride_per_key()
    if is_uneven or not keys or lengths.numel() % len(keys) or len(set(keys)) < len(keys):
        refuse(
            f"the jagged tensor has {lengths.numel()} lengths for the keys {keys}. It needs "
            "distinct keys, with one stride for them all"
        )
    lengths = lengths.reshape(len(keys), lengths.numel() // len(keys))
    counts = lengths.sum(1).tolist()
    if (is_negative := (lengths < 0).any(1)).any():
        refuse(f"{keys[int(is_negative.nonzero()[0])]!r} has a negative length")
    if ids.shape != (sum(counts),) or (weights is not None and weights.shape != ids.shape):
        refuse(
            f"the lengths of {keys} add up to {sum(counts)}. The jagged tensor's values, which "
            f"have the shape {tuple(ids.shape)}, and any weights must be just that long"
        )
    parts = [ids.split(counts), (lengths.cumsum(1) - lengths).unbind()]
    parts += [] if weights is None else [weights.split(counts)]
    return {key: Field(*field) for key, *field in zip(keys, *parts, strict=True) if key in features}
