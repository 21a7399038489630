"""Tables that outgrow one machine, on torch.distributed.

Everything here uses the default process group. Without one, it works as the only rank.

On GPUs, call `torch.cuda.set_device` before `init_process_group("nccl")`. Whatever is in host
memory is sent through that device. Nothing here has yet run on NCCL or a GPU.

**Sharded tables** deal their rows round the ranks, so ids that are all multiples of the number of
ranks land on one. `weight` is this rank's shard, and must stay a plain parameter. Operations on it
or its gradient see only this rank's rows, except for the gradient's norm. Random fills such as
`nn.init.normal_` give each shard its own numbers, and the random start depends on the number of
ranks. A state dict holds one rank's shard, and other ranks refuse it. A sharded lookup has no
second derivative, and is a graph break under `torch.compile`.

**Torch's `DistributedDataParallel`** leaves a model's sparse tables to leanstep, which exchanges
their distinct rows after each backward pass. A communication hook gets only the dense gradients,
and must average them: one of your own is first tried on made-up gradients. `join`,
`mixed_precision` and a replicated table with `max_norm` are refused.
"""

from leanstep.distributed._dynamic import ShardedDynamicEmbedding, ShardedDynamicEmbeddingBag
from leanstep.distributed._look_up import look_up
from leanstep.distributed._parallelize import parallelize
from leanstep.distributed._tables import ShardedEmbedding, ShardedEmbeddingBag

__all__ = [
    "ShardedDynamicEmbedding",
    "ShardedDynamicEmbeddingBag",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "look_up",
    "parallelize",
]
