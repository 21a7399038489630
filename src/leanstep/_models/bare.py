"""Tables that a model keeps as plain parameters, and looks up by itself."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from leanstep._patterns import matching
from leanstep._registry import SPARSIFIED, UNNAMED, mark_parameters
from leanstep._tables import weight
from leanstep._tables.costs import SMALLEST_TOLD_OF, Fallback
from leanstep._tables.gradient import is_sparsified
from leanstep._tables.modules import is_table_module
from leanstep._warnings import warn_dense_cost

# A parameter with fewer rows is more likely a layer's weights, or a table of positions.
_FEWEST_ROWS_POINTED_OUT = 4096

_ON_META = Fallback(
    "it is on the meta device, and to_empty will replace it", "Call sparsify once it has memory"
)


def find(model: nn.Module, names: str | Sequence[str]) -> set[Tensor]:
    """Return the parameters that some patterns name. A module stands for its bare parameters."""
    found: set[Tensor] = set()
    for name, part in matching("sparsify", model, names).items():
        params = [part] if isinstance(part, Tensor) else _parameters_of(part)
        tables = [param for param in params if _has_rows(param)]
        is_module = isinstance(part, nn.Module) and any(map(is_table_module, part.modules()))
        if not tables and not is_module and name in ([names] if isinstance(names, str) else names):
            raise ValueError(
                f"sparsify: {name!r} is no table, and holds none. Name a floating-point parameter "
                "that has at least one dimension, or its module. Nothing was changed."
            )
        found.update(tables)
    return found


def _parameters_of(module: nn.Module) -> list[Tensor]:
    if is_table_module(module):  # Ours need no naming.
        is_torchs = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        return list(module.parameters(recurse=False)) if is_torchs else []
    return [*module.parameters(recurse=False), *(param for _, param in _bare(module))]


def _bare(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters that belong neither to a table module nor to a layer of torch's."""
    for prefix, module in model.named_modules():
        is_layer = any(
            cls.__module__.startswith("torch.") and "reset_parameters" in vars(cls)
            for cls in type(module).__mro__
        )
        if not is_layer and not is_table_module(module):
            yield from module.named_parameters(prefix, recurse=False)


def _has_rows(param: Tensor) -> bool:
    is_real = param.is_floating_point() or param.is_complex()
    return is_real and not is_lazy(param) and param.dim() > 0


def make_tables(model: nn.Module, params: set[Tensor]) -> None:
    """Make tables of some parameters, and of whatever replaces them. Warn of any that can't be."""
    for module in model.modules() if params else ():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if param in params:
                mark_parameters(module, name, {SPARSIFIED: True})
    for name, param in model.named_parameters():
        if param in params and param.requires_grad and weight.own(param) is None:
            fallback = _ON_META if param.is_meta else weight.why_not_a_weight(param)
            if fallback is not None:
                warn_dense_cost(f"sparsify: {name!r} stays dense, because {'. '.join(fallback)}.")


def watch_the_rest(model: nn.Module) -> None:
    """Have our optimizers point out any other big parameter whose gradient looks like a table's."""
    for name, param in _bare(model):
        is_big = _has_rows(param) and param.numel() >= SMALLEST_TOLD_OF
        if is_big and len(param) >= _FEWEST_ROWS_POINTED_OUT and not is_sparsified(param):
            setattr(param, UNNAMED, name)
