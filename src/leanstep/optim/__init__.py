"""Fused optimizers that take dense and sparse gradients alike."""

from leanstep.optim._adam import Adam, AdamW
from leanstep.optim._classic import SGD, Adadelta, Adagrad, RMSprop
from leanstep.optim._clip import clip_grad_norm_, clip_grad_value_
from leanstep.optim._custom import from_rule
from leanstep.optim._ema import EMA
from leanstep.optim._from_torch import from_torch
from leanstep.optim._lazy import (
    Ftrl,
    RowWiseAdagrad,
    RowWiseAdam,
    SmartDecayAdam,
    SparseAdam,
    Storm,
)
from leanstep.optim._optimizer import Optimizer

__all__ = [
    "EMA",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Ftrl",
    "Optimizer",
    "RMSprop",
    "RowWiseAdagrad",
    "RowWiseAdam",
    "SmartDecayAdam",
    "SparseAdam",
    "Storm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "from_rule",
    "from_torch",
]

# Pickles name a class by its module, and must outlive any move among the private ones.
for _name in __all__:
    globals()[_name].__module__ = __name__
