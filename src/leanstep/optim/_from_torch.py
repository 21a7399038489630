"""Turns an optimizer that a library has built into ours."""

import functools
import inspect
import itertools
import weakref
from typing import Any

import torch

from leanstep._options import REFUSED
from leanstep._tables.weight import index_of
from leanstep.optim._adam import Adam, AdamW
from leanstep.optim._classic import SGD, Adadelta, Adagrad, RMSprop
from leanstep.optim._lazy import SparseAdam
from leanstep.optim._optimizer import Optimizer

_OURS: dict[type, type[Optimizer]] = {
    getattr(torch.optim, ours.__name__): ours
    for ours in (SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop, SparseAdam)
}


def from_torch(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Make one of torch's optimizers into ours of the same name, in place, at any point in a run.

    It keeps its groups, options, state and hooks. As it is still the same object, a scheduler or
    a trainer that holds it keeps working. One that can't be converted is left as it was.

    Args:
        optimizer: Torch's `SGD`, `Adadelta`, `Adagrad`, `Adam`, `AdamW`, `RMSprop` or `SparseAdam`,
            and not a subclass. One of ours is returned as it is.

    Returns:
        The same optimizer.

    Raises:
        TypeError: If its class is any other, or its `step` has been replaced.
        ValueError: If it has an option that ours lacks or refuses.

    Examples:
        >>> import torch, leanstep
        >>> table = leanstep.sparsify(torch.nn.Embedding(1000, 8))
        >>> opt = torch.optim.AdamW(table.parameters(), lr=0.5)
        >>> scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        >>> opt = leanstep.optim.from_torch(opt)
        >>> opt.step()
        >>> scheduler.step()
        >>> type(opt), opt.param_groups[0]["lr"]
        (<class 'leanstep.optim.AdamW'>, 0.25)
    """
    if isinstance(optimizer, Optimizer):
        return optimizer
    ours = _copy_of(optimizer, _class_for(optimizer))
    attributes = vars(optimizer)
    for group, completed in zip(optimizer.param_groups, ours.param_groups, strict=True):
        group.update(completed | group)
    attributes.update(vars(ours) | attributes, state=ours.state, defaults=ours.defaults)
    # With this, which `fused=True` sets, `GradScaler` would leave the unscaling to the step.
    attributes.pop("_step_supports_amp_scaling", None)
    converted: Any = optimizer
    converted.__class__ = type(ours)
    if "step" in attributes:
        converted.step = _step_for_schedulers(converted)
    converted._make_state()  # This also tells dynamic tables of their new optimizer.
    return converted


def _class_for(optimizer: Any) -> type[Optimizer]:
    kind = type(optimizer)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if kind not in _OURS:
        is_wrapper = isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer)
        known = ", ".join(theirs.__name__ for theirs in _OURS)
        repair = "Pass its `.optimizer`" if is_wrapper else "Write its rule with from_rule"
        raise TypeError(
            f"from_torch: got a {name}. Only torch's own {known} have a known update, since a "
            f"subclass may change it. {repair}, or build one of those. Nothing was changed."
        )
    step = vars(optimizer).get("step")
    is_watched = hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is kind.step
    if step is not None and not is_watched:
        raise TypeError(
            f"from_torch: something has replaced the `step` of this {name}, and would go on "
            "calling torch's. Call from_torch before that is done. Nothing was changed."
        )
    return _OURS[kind]


def _copy_of(optimizer: torch.optim.Optimizer, kind: type[Optimizer]) -> Optimizer:
    accepted = {*inspect.signature(kind).parameters, *kind._group_marks}
    options = {k: v for k, v in optimizer.defaults.items() if v or k not in REFUSED}
    if unknown := sorted(options.keys() - accepted):
        raise ValueError(
            f"from_torch: leanstep's {kind.__name__} has no option {unknown[0]!r}, which is "
            f"{options[unknown[0]]!r} here. If it changes nothing, delete it from the optimizer's "
            "`defaults`. Nothing was changed."
        )
    groups, state = optimizer.param_groups, optimizer.state
    ours = kind([dict(group) for group in groups], **options)
    # The optimizer's own `state_dict` would run the user's hooks, which may change anything.
    params, numbers = [param for group in groups for param in group["params"]], itertools.count()
    # Torch's Adagrad makes state before any step, and has no ids for a dynamic table's rows.
    held = {p for p in params if p in state and (index_of(p) is None or state[p].get("step", 1))}
    ours.load_state_dict(
        {
            "state": {number: state[p] for number, p in enumerate(params) if p in held},
            "param_groups": [g | {"params": [next(numbers) for _ in g["params"]]} for g in groups],
        }
    )
    ours.state.update({k: v for k, v in state.items() if not isinstance(k, torch.Tensor)})
    return ours


def _step_for_schedulers(optimizer: Optimizer) -> Any:
    """Stand in for the wrapper by which torch's schedulers check that a step came before theirs."""
    reference, step = weakref.ref(optimizer), type(optimizer).step

    @functools.wraps(step)
    def noted(*args: Any, **kwargs: Any) -> Any:
        self: Any = reference()
        self._opt_called = True
        return step(self, *args, **kwargs)

    noted._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return noted
