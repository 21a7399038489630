"""Tells whose code has run an operator on a table, since the operator itself doesn't say."""

from leanstep._frames import frames, module_of

#: An operator passes through these on its way from its caller to our checks.
_ON_THE_WAY = (
    *("leanstep.nn._callers", "leanstep.nn._uses", "leanstep.nn._writes", "leanstep.nn._copies"),
    *("leanstep._tables.weight", "leanstep._tables.wrapper", "leanstep._tables.lookup"),
    *("leanstep._torch", "torch._ops", "torch._dynamo", "torch._compile", "torch.overrides"),
    *("leanstep._nest", "torch.utils._device", "torch.utils._pytree"),
)
_HOOKS = ("check_use", "note_result")


def is_caller(*packages: str) -> bool:
    """Tell whether the running operator was called from within one of some packages."""
    for frame in frames():
        module = module_of(frame)
        if not module.startswith(_ON_THE_WAY) and frame.f_code.co_name not in _HOOKS:
            return any(f"{module}.".startswith(f"{package}.") for package in packages)
    return False


def is_averaging() -> bool:
    """Tell whether an `AveragedModel` is being updated."""
    return any(module_of(frame) == "torch.optim.swa_utils" for frame in frames())
