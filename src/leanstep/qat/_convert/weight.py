"""A parameter that is stored as integers, and is a float tensor to whoever asks."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from leanstep._torch import no_torch_function

aten = torch.ops.aten


class Layout(NamedTuple):
    """What a weight's stored tensors don't show.

    Attributes:
        bits: The room for each integer: 8 or 4.
        group_size: How many weights of a row share a scale, or 0 for all.
        transposed: Whether the float weight has its output channels second, as GPT-2's do.
        gains: How many smoothed layers share out its rows: 0, 1, or attention's 3.
    """

    bits: int
    group_size: int = 0
    transposed: int = 0
    gains: int = 0


class BagOptions(NamedTuple):
    """What `aten._embedding_bag` takes after the offsets. Modes 0 to 2 are sum, mean and max."""

    scale_grad_by_freq: bool = False
    mode: int = 0
    sparse: bool = False
    weights: Tensor | None = None
    include_last_offset: bool = False
    padding: int = -1


class IntegerWeight(Tensor):
    """A read-only tensor without memory of its own. A subclass names the `parts` that it stores.

    The model keeps its code, so ties, bare parameters and reads of `weight.dtype` need no care. An
    operator that has no integer form gets the `floats` that the integers stand for.
    """

    parts: ClassVar[tuple[str, ...]]
    layout_: Layout
    __torch_function__: Any = no_torch_function

    def __new__(
        cls, stored: dict[str, Tensor], shape: Any, dtype: torch.dtype, layout: Layout
    ) -> Self:
        device, strides = stored[cls.parts[0]].device, (1, shape[0]) if layout.transposed else None
        self: Any = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        return self

    def __init__(
        self, stored: dict[str, Tensor], shape: Any, dtype: torch.dtype, layout: Layout
    ) -> None:
        vars(self).update(stored, layout_=layout)

    def rows_at(self, ids: Tensor) -> Tensor:
        """Return some rows as floats, shaped `ids.shape + (width,)`."""
        raise NotImplementedError

    def floats(self) -> Tensor:
        """Return the whole weight as an ordinary tensor."""
        return self.rows_at(torch.arange(self.shape[0], device=self.device))

    def shortcut(self, func: Any, args: Any) -> Any:
        """Return the result of an operator on this weight, or None if it needs all the floats."""
        if self.dim() != 2 or self.layout_.transposed:
            return None
        if func is aten.embedding.default:
            return self.rows_at(args[1])
        if func in (aten._embedding_bag.default, aten._embedding_bag_forward_only.default):
            return self._pool(func, *args[1:])
        if func is aten.index_select.default and args[1] in (0, -2):
            return self.rows_at(args[2].reshape(-1))
        if func is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dtype.is_signed:
            ids = args[1][0].to(self.device)
            return self.rows_at(ids.where(ids >= 0, ids + self.shape[0]))
        if func in (aten.slice.Tensor, aten.select.int) and args[1] == 0:
            rows = range(self.shape[0])
            if func is aten.select.int:
                return self.rows_at(torch.tensor(rows[args[2]], device=self.device))
            rows = rows[slice(*(*args[2:], None, None)[:3])]
            return self.rows_at(
                torch.arange(len(rows), device=self.device) * rows.step + rows.start
            )
        return None

    def _pool(self, func: Any, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
        """Do `aten._embedding_bag` on a table of only the rows that it reads."""
        *others, padding = BagOptions(*options)
        count = ids.shape[0]
        places = torch.arange(count, dtype=offsets.dtype, device=ids.device)
        rows = self.rows_at(ids)
        if padding < 0:
            return func(rows, places, offsets, *others)
        places = places.masked_fill(ids == padding, count)
        return func(F.pad(rows, (0, 0, 0, 1)), places, offsets, *others, count)

    def stored(self) -> dict[str, Tensor]:
        return {part: getattr(self, part) for part in self.parts}

    def _map(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Self:
        stored = {part: change(x) for part, x in self.stored().items()}
        return self._like(stored, self.shape, dtype or self.dtype, self.layout_)

    def _like(self, *arguments: Any) -> Self:
        with torch.inference_mode(self.is_inference()):  # Torch requires that of a view.
            return type(self)(*arguments)

    def share_memory_(self) -> Self:
        self._map(Tensor.share_memory_)
        return self

    def _stable_hash_for_caching(self) -> str:
        """Return what a cached graph of torch.compile's depends on."""
        parts = [(x.shape, x.stride(), x.device) for x in self.stored().values()]
        return repr((type(self).__name__, self.shape, self.dtype, self.layout_, parts))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.parts), (self.dtype, self.layout_)

    @classmethod
    def __tensor_unflatten__(cls, stored: Any, context: Any, shape: Any, strides: Any) -> Self:
        return cls(stored, shape, *context)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if func._can_decompose():  # Inference mode hands these over whole.
            return func.decompose(*args, **kwargs)
        if func in (aten.detach.default, aten.alias.default):
            return first._map(lambda x: x)
        if func is aten.clone.default:
            return first._map(torch.clone)
        if func is aten._to_copy.default and kwargs.get("dtype", first.dtype).is_floating_point:
            return first._map(lambda x: x.to(kwargs.get("device")), kwargs.get("dtype"))
        if func is aten.copy_.default and first is args[1]:  # A load has put it in place already.
            return first
        if func._schema.is_mutable and isinstance(kwargs.get("out", first), IntegerWeight):
            raise RuntimeError(
                f"{func}: a converted weight is stored as integers, and can't be written to. "
                "Change the prepared model, and call qat.convert on it again."
            )
        if isinstance(first, IntegerWeight) and (result := first.shortcut(func, args)) is not None:
            return result
        args, kwargs = tree_map_only(IntegerWeight, lambda x: x.floats(), (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(size={tuple(self.shape)}, bits={self.layout_.bits})"
