"""What an algorithm tells the engine."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

#: What a rule computes with: a recorded `Value` inside the engine, or else a plain tensor.
Array: TypeAlias = Any

#: A group's options as attributes, in Python numbers. `betas` comes as `beta1` and `beta2`,
#: `step` counts from 1, and `first` is true while the state has seen no gradient.
Hyper: TypeAlias = Any


class Kind(enum.IntEnum):
    """How much of a piece of state there is."""

    ELEMENT = 0  # a float per element
    ROW = 1  # a float per row
    CLOCK = 2  # an int64 per row


class Role(enum.Enum):
    """What a piece of state holds, which decides how it may be stored in 8 bits."""

    MOMENTUM = enum.auto()  # a sum or average of gradients
    SQUARE = enum.auto()  # a sum or average of squares
    UNKNOWN = enum.auto()


class Slot(NamedTuple):
    """A piece of per-parameter state."""

    name: str
    kind: Kind = Kind.ELEMENT
    #: It is kept only while this option is non-zero. Otherwise the rule gets and returns None.
    needs: str | None = None
    #: The option that holds its starting value, if that isn't zero.
    initial: str | None = None
    role: Role = Role.MOMENTUM
    #: It keeps full precision, whatever `state_bits` says, while this option is non-zero.
    exact_if: str | None = None


class Span(NamedTuple):
    """The linear effect of zero-gradient steps on a weight `p` and on state `m`, `v` and `u`.

    Each field is a factor. The letters only name roles: `m` is whichever slot feeds `p`.
    """

    p: Array = 1.0
    p_from_m: Array = 0.0
    m_from_p: Array = 0.0
    m: Array = 1.0
    v: Array = 1.0
    u: Array = 1.0


class Drift(NamedTuple):
    """The effect of a zero-gradient step that is not linear: `p -= gain * m / (root + eps)`.

    Just before it, `m` and `p` shrink as the step's `Span` says, and `root` by `root_decay`.
    """

    gain: float
    root_decay: float
    eps: float


class Idle(NamedTuple):
    """What one step does to a row whose gradient is zero. `decay` is a moving average's."""

    span: Span = Span()
    drift: Drift | None = None
    decay: float | None = None


class NoClosedFormError(Exception):
    """Raised by a rule's `idle` when missed steps don't combine, with any option to blame."""


class L2DecayError(NoClosedFormError):
    """The option to blame is a weight decay that decoupling would cure."""


@dataclass(frozen=True, eq=False)
class Rule:
    """An algorithm.

    Attributes:
        update: `(p, g, *state, h) -> (p, *state)`: one step.
        slots: The state, in the order in which the functions take it.
        idle: `h -> Idle`. A rule without one is lazy: it leaves absent rows alone. If it raises
            `NoClosedFormError`, the steps that a row misses are replayed one by one.
        catch_up: `(p, *state, span) -> (p, *state)`: any run of idle steps at once, given
            their combined `Span`. `drift(root)` is their combined `Drift` per unit of `m`.
        total: One number per parameter that accumulates `sum(g^2)`, this step's included.
            The rule reads it from `h`, under the slot's name.
        pure: Whether `update` does nothing with its options but arithmetic and comparisons, and
            depends on nothing else. Then it is recorded once, and otherwise on every step.
    """

    update: Callable[..., Any]
    slots: tuple[Slot, ...]
    idle: Callable[[Hyper], Idle] | None = None
    catch_up: Callable[..., Any] | None = None
    total: Slot | None = None
    pure: bool = True


def decay(p: Array, h: Hyper) -> Array:
    """Apply decoupled weight decay."""
    return p * (1 - h.lr * h.weight_decay) if h.weight_decay else p


def only_decay(h: Hyper) -> Idle:
    """The `idle` of a rule whose state is lazy, but whose weights all decay."""
    return Idle(Span(p=1 - h.lr * h.weight_decay))


def catch_up_decay(p: Array, *state_and_span: Any) -> Array:
    """The `catch_up` that goes with `only_decay`."""
    *state, span = state_and_span
    return shrink(p, span.p), *state


def fade(state: Array, factor: Array) -> Array:
    """Scale decaying state. Infinity never decays, even once the factor has underflowed."""
    return (state * factor).where(state.abs() < float("inf"), state)


def shrink(p: Array, factor: Array) -> Array:
    """Scale weights by a factor near 1, whose rounding would otherwise bias every catch-up."""
    return (p + p * (factor - 1)).where(p.abs() < float("inf"), p)


def require_eps(h: Hyper) -> None:
    """Refuse to combine idle steps that come to 0/0, or very nearly."""
    if h.eps < 1e-18:
        raise NoClosedFormError(f"eps={h.eps:g}")


def require_no_l2(h: Hyper) -> None:
    """Refuse to combine idle steps whose decay is fed through an adaptive rule, as a gradient."""
    if h.weight_decay != 0:
        raise L2DecayError(f"weight_decay={h.weight_decay:g} (L2, added to the gradient)")
