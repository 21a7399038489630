"""Entries of a state dict whose length is known only to whoever saved them."""

from typing import Any, NoReturn

from torch import Tensor

from leanstep._torch import no_torch_function


class AnyLength(Tensor):
    """A tensor that `torch.distributed.checkpoint` replaces on loading, rather than fills.

    It is pickled and copied as a plain tensor, and every operation on it gives one.
    """

    __torch_function__ = no_torch_function

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        return [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)]

    def copy_(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "This entry of a state dict is a copy of a dynamic table's, so a write would not reach "
            "the table. Pass the new entries to load_state_dict. To keep an average, use "
            "torch.optim.swa_utils.AveragedModel."
        )

    lerp_ = copy_

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:  # `async_save` copies with this.
        return super().new_empty(*args, **kwargs).as_subclass(AnyLength)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))
