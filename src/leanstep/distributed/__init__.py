"""Tables that outgrow one machine, and their checkpoints, on torch.distributed.

Everything here uses the default process group. Without one, it works as the only rank.
"""

import importlib
from typing import TYPE_CHECKING, Any

from leanstep.distributed._dynamic import ShardedDynamicEmbedding, ShardedDynamicEmbeddingBag
from leanstep.distributed._look_up import look_up
from leanstep.distributed._parallelize import parallelize
from leanstep.distributed._tables import ShardedEmbedding, ShardedEmbeddingBag

if TYPE_CHECKING:
    from leanstep._checkpoint import load, save

__all__ = [
    "ShardedDynamicEmbedding",
    "ShardedDynamicEmbeddingBag",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "load",
    "look_up",
    "parallelize",
    "save",
]


def __getattr__(name: str) -> Any:
    """Give `leanstep.save` and `leanstep.load`, which are built on this package."""
    if name in ("load", "save"):
        return getattr(importlib.import_module("leanstep"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
