"""Checks that run before any optimizer writes, torch's included."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from leanstep._torch import eager


@functools.cache
def before_every_step(check: Callable[[Optimizer], None]) -> None:
    """Have `check(optimizer)` run once a step's gradients are there: after its closure, if any."""
    check = eager(check)

    def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return check(optimizer)

        def checked(*arguments: Any, **options: Any) -> Any:
            loss = closure(*arguments, **options)
            check(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    register_optimizer_step_pre_hook(hook)
