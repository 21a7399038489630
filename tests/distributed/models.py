"""A small model, its batches, and the loop that trains it on one rank or many."""

import torch
import torch.distributed as dist
from torch import nn

import leanstep
from leanstep.distributed import ShardedEmbedding, ShardedEmbeddingBag

ROWS, WIDTH, BATCH = 47, 4, 12  # 47 divides by neither 2 nor 3.

#: Options for each optimizer. Where torch has the class, it is the reference, on dense gradients.
OPTIONS = {
    "Ftrl": {"lr": 0.1},
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "Adam": {"lr": 0.05},
    "AdamW": {"lr": 0.05, "weight_decay": 0.1},
    "Adagrad": {"lr": 0.1},
    "Adadelta": {},
    "RMSprop": {"lr": 0.01, "momentum": 0.5},
    "SparseAdam": {"lr": 0.05},
    "SmartDecayAdam": {"lr": 0.05},
    "RowWiseAdam": {"lr": 0.05},
    "RowWiseAdagrad": {"lr": 0.1},
    "Storm": {"lr": 0.05},
}
IN_TORCH = ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSprop")


def position():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def randn(*shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


class Model(nn.Module):
    """Two tables of one shape, each "dense", "sparse" or "sharded", and a linear layer."""

    def __init__(self, items, words=None, *, seed=0, dtype=torch.float64):
        super().__init__()
        words = words or items
        first, second = randn(2, ROWS, WIDTH, seed=seed).to(dtype).unbind()
        cls = ShardedEmbedding if items == "sharded" else nn.Embedding
        self.items = cls.from_pretrained(first.clone(), freeze=False, sparse=items != "dense")
        cls = ShardedEmbeddingBag if words == "sharded" else nn.EmbeddingBag
        self.words = cls.from_pretrained(second.clone(), freeze=False, sparse=words != "dense")
        self.head = nn.Linear(WIDTH, 1, dtype=dtype)
        with torch.no_grad():
            self.head.weight.copy_(randn(1, WIDTH, seed=seed + 1))
            self.head.bias.fill_(seed)

    def forward(self, items, words):
        return self.head(self.items(items) + self.words(words).tanh()).squeeze(1)


def batch(step):
    """Return this rank's part of a step's batch, which is the same at any number of ranks."""
    generator = torch.Generator().manual_seed(step)
    ids = (torch.rand(BATCH, 4, generator=generator) ** 3 * ROWS).long()
    if step % 4 == 2:
        ids = ids // 6 * 6  # Only rank 0's shard gets ids.
    targets = torch.randn(BATCH, dtype=torch.float64, generator=generator)
    rank, ranks = position()
    busy = ranks - 1 if step % 3 == 1 and ranks > 1 else ranks  # The last rank's batch is empty.
    mine = torch.arange(BATCH) % busy == rank
    return ids[mine, 0], ids[mine, 1:], targets[mine]


def loss_of(model, step):
    """The ranks' losses average to the mean over the whole batch."""
    device = next(model.parameters()).device
    items, words, targets = (part.to(device) for part in batch(step))
    return (model(items, words) - targets).square().sum() * position()[1] / BATCH


def train(model, optimizer, steps, *, clip=None, between=None):
    """Take the given steps, and return the gradients' norms if `clip` is a norm's order."""
    norms = []
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        if clip is not None:
            ours = isinstance(optimizer, leanstep.optim.Optimizer)
            clip_ = leanstep.optim.clip_grad_norm_ if ours else nn.utils.clip_grad_norm_
            norms.append(float(clip_(model.parameters(), 0.5, clip)))
        optimizer.step()
        if between is not None:
            between()
    return norms


def ours(name, model):
    return getattr(leanstep.optim, name)(model.parameters(), **OPTIONS[name])


def reference(name):
    """Return a model and optimizer for one process: torch's, dense, if it has the algorithm."""
    if name not in IN_TORCH:
        model = Model("sparse")
        return model, ours(name, model)
    model = Model("dense")
    return model, getattr(torch.optim, name)(model.parameters(), **OPTIONS[name])


def weights(model):
    """Return copies of the whole parameters, on the CPU."""
    model = getattr(model, "module", model)
    found = {name: param.detach().clone() for name, param in model.named_parameters()}
    for name, module in model.named_children():
        if hasattr(module, "full_weight"):
            found[f"{name}.weight"] = module.full_weight()
    return {name: value.cpu() for name, value in found.items()}


def expected(name, steps, **options):
    model, optimizer = reference(name)
    train(model, optimizer, steps, **options)
    return weights(model)


def assert_close(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-8)


def assert_identical(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)
