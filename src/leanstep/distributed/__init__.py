"""Tables that outgrow one machine, and their checkpoints, on torch.distributed.

Everything here uses the default process group. Without one, it works as the only rank.
"""

from leanstep.distributed._checkpoint import load, save
from leanstep.distributed._look_up import look_up
from leanstep.distributed._parallelize import parallelize
from leanstep.distributed._tables import ShardedEmbedding, ShardedEmbeddingBag

__all__ = ["ShardedEmbedding", "ShardedEmbeddingBag", "load", "look_up", "parallelize", "save"]
