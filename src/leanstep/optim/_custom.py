"""Turns a user's rule into an optimizer."""

import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any, Protocol, cast

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep import _options
from leanstep._rules.recorder import record_update
from leanstep._rules.rule import Hyper, Idle, NoClosedFormError, Role, Rule, Slot
from leanstep._tables.state import SEED, STEP
from leanstep._torch import with_overrides
from leanstep.optim._optimizer import Optimizer

_RESERVED = frozenset({"params", "param_names", STEP, SEED, "first", "lazy"})


class OptimizerClass(Protocol):
    """The class that `from_rule` makes."""

    def __call__(self, params: ParamsT, *args: Any, **options: Any) -> Optimizer: ...


def _replayed(h: Hyper) -> Idle:
    raise NoClosedFormError


def from_rule(**defaults: Any) -> Callable[[Callable[..., Any]], OptimizerClass]:
    """Turn an elementwise rule into a fused optimizer class, for dense and sparse gradients.

    Decorate a function `(p, g, *state, h) -> (p, *state)`. Its middle arguments name the state,
    which starts at zero and has the parameter's shape. `h` has each option as an attribute, and
    `h.step`, which counts from 1.

    The class also takes `state_bits`, and `lazy`, which is true by default: a sparse step leaves
    other rows alone. With `lazy=False` it gives the results of dense gradients, by replaying the
    steps that a row has missed. A rule that subtracts two pieces of state, as a variance does,
    needs all 32 bits.

    The function runs once a step, on stand-ins for the tensors. So any Python works on options,
    while on tensors it has arithmetic, `<`, `<=`, `>`, `>=`, and these of torch's functions or
    methods: abs, clamp, exp, log, maximum, minimum, neg, pow, rsqrt, sign, sqrt, square, where.

    Args:
        **defaults: The options, in the order in which the class takes them. An option `betas`
            also comes as `h.beta1` and `h.beta2`, and `maximize` negates `g` for you.

    Examples:
        >>> import torch, leanstep
        >>> @leanstep.optim.from_rule(lr=1e-4, betas=(0.9, 0.99))
        ... def Lion(p, g, exp_avg, h):
        ...     direction = torch.sign(h.beta1 * exp_avg + (1 - h.beta1) * g)
        ...     return p - h.lr * direction, h.beta2 * exp_avg + (1 - h.beta2) * g
        >>> p = torch.nn.Parameter(torch.zeros(3))
        >>> leanstep.gather(p, torch.tensor([1])).sum().backward()
        >>> Lion([p], lr=0.5).step()
        >>> p.tolist()
        [0.0, -0.5, 0.0]
    """

    def decorate(update: Callable[..., Any]) -> OptimizerClass:
        arguments = inspect.signature(update).parameters
        if len(arguments) < 3 or any(a.kind > a.POSITIONAL_OR_KEYWORD for a in arguments.values()):
            raise TypeError(
                f"from_rule: {update.__name__} takes {list(arguments)}. A rule takes the weight, "
                "the gradient, each piece of state by name, and the options: (p, g, m, h), say."
            )
        state = list(arguments)[2:-1]
        if taken := sorted(_RESERVED.intersection([*state, *defaults])):
            raise TypeError(f"from_rule: the names {taken} are reserved. Choose others.")

        def play(*operands: Any) -> Any:
            # Torch's functions reach the stand-ins through `__torch_function__`.
            with with_overrides():
                return update(*operands)

        rule = Rule(
            play, tuple(Slot(name, role=Role.UNKNOWN) for name in state), _replayed, pure=False
        )
        shared = {k: v for k, v in {"lazy": True, "state_bits": 32}.items() if k not in defaults}
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature(
            [inspect.Parameter("params", kind)]
            + [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
            + [
                inspect.Parameter(k, inspect.Parameter.KEYWORD_ONLY, default=v)
                for k, v in shared.items()
            ]
        )
        limits = {
            name: _options.ANY
            for name, value in defaults.items()
            if isinstance(value, Real | Tensor) and not isinstance(value, bool)
        } | {
            name: _options.LIMITS[name]
            for name in ("lr", "betas", "state_bits")
            if name in defaults | shared
        }

        def initialise(self: Optimizer, *args: Any, **kwargs: Any) -> None:
            given = signature.bind(*args, **kwargs).arguments
            Optimizer.__init__(self, given.pop("params"), defaults | shared | given)
            h = self._read(self.defaults)
            h.step, h.first = 1, True
            record_update(rule, rule.slots, h)  # A faulty rule fails now, not at the first step.

        members = {
            name: getattr(update, name) for name in ("__module__", "__qualname__", "__doc__")
        }
        members |= {"__init__": initialise, "__signature__": signature}
        members |= {"_rule": rule, "_limits": limits}
        return cast(OptimizerClass, type(update.__name__, (Optimizer,), members))

    return decorate
