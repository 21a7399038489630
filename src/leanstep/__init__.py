"""Train models that are cheap to step and small to ship."""

import importlib
from typing import TYPE_CHECKING, Any

from leanstep import _ddp, _registry  # noqa: F401
from leanstep._warnings import DenseCostWarning

if TYPE_CHECKING:
    from leanstep import distributed, nn, ops, optim, qat, testing
    from leanstep._checkpoint import load, save
    from leanstep._models import sparsify, summary
    from leanstep._models.prefetch import hit_rate, prefetch
    from leanstep._offload import offload, save_pretrained
    from leanstep._tables.flush import flush
    from leanstep._tables.lookup import gather
    from leanstep._trace import GradManager, trace

__version__ = "0.1.0"
__all__ = [
    "DenseCostWarning",
    "GradManager",
    "distributed",
    "flush",
    "gather",
    "hit_rate",
    "load",
    "nn",
    "offload",
    "ops",
    "optim",
    "prefetch",
    "qat",
    "save",
    "save_pretrained",
    "sparsify",
    "summary",
    "testing",
    "trace",
]


_MODULE_OF = {
    **dict.fromkeys(("GradManager", "trace"), "_trace"),
    **dict.fromkeys(("load", "save"), "_checkpoint"),
    **dict.fromkeys(("sparsify", "summary"), "_models"),
    **dict.fromkeys(("offload", "save_pretrained"), "_offload"),
    **dict.fromkeys(("hit_rate", "prefetch"), "_models.prefetch"),
    "flush": "_tables.flush",
    "gather": "_tables.lookup",
}


def __getattr__(name: str) -> Any:
    """Import each part on its first use."""
    if name in _MODULE_OF:
        module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
        return globals().setdefault(name, getattr(module, name))
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
