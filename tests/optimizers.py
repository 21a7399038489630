"""The registry that drives the shared tests. Listing an optimizer here enrols it in all of them."""

from dataclasses import dataclass, field

import torch

from leanstep import optim


@dataclass(frozen=True)
class Config:
    cls: type
    options: dict = field(default_factory=dict)
    dense_cost: bool = False  # A sparse step has no closed form, and warns.

    def __call__(self, params, **overrides):
        return self.cls(params, **self.options | overrides)

    def twin(self, params, **overrides):
        """Torch's optimizer of the same name."""
        return getattr(torch.optim, self.cls.__name__)(params, **self.options | overrides)

    def __str__(self):
        return "-".join([self.cls.__name__, *(name for name in self.options if name != "lr")])


#: These promise torch's dense results. Each has a learning rate at which it converges.
LIKE_TORCH = [
    Config(optim.SGD, {"lr": 0.02, "momentum": 0.8}),
    Config(optim.Adam, {"lr": 0.03}),
    Config(optim.AdamW, {"lr": 0.03, "weight_decay": 0.0}),
    Config(optim.Adagrad, {"lr": 0.3}),
    Config(optim.Adadelta, {"lr": 2.0}),
    Config(optim.RMSprop, {"lr": 0.01}),
]

LAZY = [
    Config(optim.SparseAdam, {"lr": 0.03}),
    Config(optim.SmartDecayAdam, {"lr": 0.01}),
    Config(optim.RowWiseAdam, {"lr": 0.03}),
    Config(optim.RowWiseAdagrad, {"lr": 0.3}),
    Config(optim.Ftrl, {"lr": 0.5}),
    Config(optim.Storm, {"lr": 0.1, "momentum": 200.0, "beta": 2.0}),
]

EVERY_OPTIMIZER = LIKE_TORCH + LAZY

#: Every option of torch's that changes the result.
VARIANTS = [
    Config(optim.SGD, {"lr": 0.05}),
    Config(optim.SGD, {"lr": 0.05, "weight_decay": 0.02}),
    Config(optim.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.02}),
    Config(optim.SGD, {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.02}),
    Config(optim.SGD, {"lr": 0.001, "momentum": 0.5, "maximize": True}),
    Config(optim.Adam, {"lr": 0.01, "amsgrad": True, "eps": 1e-4}),
    Config(optim.Adam, {"lr": 0.01, "weight_decay": 0.1}, dense_cost=True),
    Config(optim.Adam, {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    Config(optim.AdamW, {"lr": 0.01}),
    Config(optim.AdamW, {"lr": 0.01, "betas": (0.5, 0.99), "amsgrad": True, "weight_decay": 0.1}),
    Config(optim.AdamW, {"lr": 0.001, "maximize": True}),
    Config(optim.Adagrad, {"lr": 0.1, "lr_decay": 0.01, "initial_accumulator_value": 0.25}),
    Config(optim.Adagrad, {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-3}, dense_cost=True),
    Config(optim.Adagrad, {"lr": 0.01, "maximize": True}),
    Config(optim.Adadelta, {"rho": 0.7, "eps": 1e-4, "maximize": True, "lr": 0.1}),
    Config(optim.Adadelta, {"weight_decay": 0.1}, dense_cost=True),
    Config(optim.RMSprop, {"lr": 0.002, "momentum": 0.8, "alpha": 0.9}),
    Config(optim.RMSprop, {"lr": 0.002, "centered": True, "momentum": 0.5, "eps": 1e-4}),
    Config(optim.RMSprop, {"lr": 0.001, "weight_decay": 0.1, "maximize": True}, dense_cost=True),
]
