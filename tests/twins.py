"""A sparse table under one of our optimizers, beside a dense one under torch's."""

import torch
from torch import nn

from leanstep import optim
from leanstep.testing import assert_close
from tests.insides import memory_of
from tests.optimizers import Config

ADAMW = Config(optim.AdamW, {"lr": 0.05, "weight_decay": 0.1})


class Twins:
    def __init__(self, config=ADAMW, rows=30, width=5, module=nn.Embedding, **options):
        self.ours = module(rows, width, sparse=True, dtype=torch.float64, **options)
        self.dense = module(rows, width, dtype=torch.float64, **options)
        self.dense.load_state_dict(self.ours.state_dict())
        self.opt = config(self.ours.parameters())
        self.dense_opt = config.twin(self.dense.parameters())

    @property
    def sides(self):
        return (self.ours, self.opt), (self.dense, self.dense_opt)

    def step(self, *inputs, forward=None, **keywords):
        inputs = inputs or (torch.randint(len(self.dense.weight), (2, 2)),)
        for module, opt in self.sides:
            opt.zero_grad()
            call = forward if forward is not None and module is self.ours else module
            (call(*inputs, **keywords) - 1).square().sum().backward()
            opt.step()

    def train(self, steps=12):
        for _ in range(steps):
            self.step()
        return self

    def rows_behind(self):
        """Count the rows whose memory is out of date, without disturbing them."""
        difference = (memory_of(self.ours.weight) - self.dense.weight).abs()
        return int((difference.amax(1) > 1e-9).sum())

    def check(self):
        assert_close(self.ours.weight, self.dense.weight)
