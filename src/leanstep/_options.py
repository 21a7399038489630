"""Reads a parameter group's options into plain numbers, and checks them."""

import math
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor


class Limit(NamedTuple):
    holds: Callable[[float], bool]
    wording: str


ANY = Limit(math.isfinite, "a finite number")
NON_NEGATIVE = Limit(lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
BELOW_ONE = Limit(lambda x: 0 <= x < 1, "at least 0 and below 1")
UP_TO_ONE = Limit(lambda x: 0 <= x <= 1, "between 0 and 1")
COUNT = Limit(lambda x: 0 <= x < 2**63 and x == math.floor(x), "a whole number, 0 or more")
BITS = Limit(lambda x: x in (32, 16, 8), "32, 16 or 8")

#: The numeric options that the built-in optimizers have among them.
LIMITS: Mapping[str, Limit] = {
    "lr": NON_NEGATIVE,
    "betas": BELOW_ONE,
    "eps": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
    "momentum": NON_NEGATIVE,
    "dampening": ANY,
    "lr_decay": NON_NEGATIVE,
    "initial_accumulator_value": NON_NEGATIVE,
    "rho": UP_TO_ONE,
    "alpha": NON_NEGATIVE,
    "beta": NON_NEGATIVE,
    "grad_sq_init": NON_NEGATIVE,
    "l1": NON_NEGATIVE,
    "l2": NON_NEGATIVE,
    "state_bits": BITS,
}

#: Options of torch's that can't be honoured, and why.
REFUSED = {
    "differentiable": "the update runs in compiled kernels, outside autograd",
    "capturable": "step counts and schedules are kept on the host, out of a CUDA graph's sight",
}


def number(caller: str, name: str, value: Any, limit: Limit) -> float:
    """Convert a number, or a tensor or array that holds one, and check it against `limit`."""
    if type(value) is not float:
        try:
            value = value.item() if hasattr(value, "item") else value
            value = float(value + 0)  # A string can't be added to.
        except (TypeError, ValueError, RuntimeError):
            shown = (
                f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else value
            )
            raise ValueError(f"{caller}: {name} must be a single number, not {shown!r}.") from None
    if not limit.holds(value):
        raise ValueError(f"{caller}: {name}={value} is invalid. It must be {limit.wording}.")
    return value


def read(
    caller: str,
    group: Mapping[str, Any],
    names: Iterable[str],
    limits: Mapping[str, Limit],
    *,
    running: bool,
) -> SimpleNamespace:
    """Return the named options of a group, as a rule takes them.

    Once `running`, the learning rate may be negative: schedules overshoot zero, and torch's
    optimizers carry on.
    """
    options: dict[str, Any] = {}
    for name in names:
        value, limit = group[name], limits.get(name)
        if limit is None:
            if name in REFUSED and value:
                raise ValueError(
                    f"{caller}: {name}=True is not supported, because {REFUSED[name]}. "
                    "Leave it out, or use torch.optim for these parameters."
                )
            options[name] = value
        elif name == "betas":
            try:
                first, second = value
            except (TypeError, ValueError):
                raise ValueError(f"{caller}: betas must be two numbers, not {value!r}.") from None
            options["beta1"] = number(caller, "betas[0]", first, limit)
            options["beta2"] = number(caller, "betas[1]", second, limit)
            options["betas"] = options["beta1"], options["beta2"]
        else:
            options[name] = number(caller, name, value, ANY if running and name == "lr" else limit)
    return SimpleNamespace(**options)
