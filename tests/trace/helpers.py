import torch
import torch.nn.functional as F
from torch import nn

import leanstep

ROWS = 50


class Recommender(nn.Module):
    """Every kind of sparse lookup, batch norm and dropout."""

    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(ROWS, 4, sparse=True, padding_idx=0)
        self.words = nn.EmbeddingBag(ROWS, 4, sparse=True, padding_idx=1)
        self.bias = nn.Parameter(torch.randn(ROWS))
        self.head = nn.Sequential(
            nn.Linear(8, 8, bias=False),
            nn.BatchNorm1d(8),
            nn.ReLU(),
            nn.Dropout(0.25),
            nn.Linear(8, 3),
        )

    def forward(self, users, words, offsets):
        x = torch.cat([self.users(users[:, 0]), self.words(words, offsets)], 1)
        return self.head(x) * leanstep.gather(self.bias, users[:, 1:])


def batch(size=6):
    lengths = torch.randint(0, 5, (size,))
    words = torch.randint(ROWS, (int(lengths.sum()),))
    inputs = (torch.randint(ROWS, (size, 2)), words, lengths.cumsum(0) - lengths)
    return inputs, torch.randint(3, (size,))


def training_step(model, opt):
    def step(inputs, labels):
        opt.zero_grad()
        loss = F.cross_entropy(model(*inputs), labels)
        loss.backward()
        opt.step()
        return loss

    return step


def snapshot(model):
    grads = {name: p.grad for name, p in model.named_parameters()}
    return {
        "state": {name: value.clone() for name, value in model.state_dict().items()},
        "grads": {name: None if g is None else g.to_dense().clone() for name, g in grads.items()},
        "sparse": {name: g is not None and g.is_sparse for name, g in grads.items()},
    }


def same_as_undecorated(scenario, symbolic, *, captures=None, tolerance=1e-12):
    """Run `scenario(decorate)` plainly and traced, in float64, and compare what it returns."""
    made = []

    def decorate(function):
        made.append(leanstep.trace(symbolic=symbolic)(function))
        return made[-1]

    results, before = [], torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        for wrap in (lambda function: function, decorate):
            torch.manual_seed(0)
            results.append((scenario(wrap), torch.rand(1)))
    finally:
        torch.set_default_dtype(before)
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
    if captures is not None:
        assert sum(function.captures for function in made) == captures
    return made[0]
