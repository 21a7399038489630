"""Arguments other than tensors and their containers, such as a language model's cache."""

import copy
import gc
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from leanstep.qat._nested import tensors

# These are part of the program, not of its data, and a model may well compare them by identity.
_CODE = (nn.Module, type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)


def _within(value: object) -> Iterator[Any]:
    """Yield an object and all that it holds, however it does so, short of looking into code."""
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            if not isinstance(each, (Tensor, GeneratorType, *_CODE)):
                pending += gc.get_referents(each)


def hides_tensors(value: object) -> bool:
    """Tell whether an object that is no container holds a tensor, at any depth."""
    return not isinstance(value, Tensor) and any(isinstance(x, Tensor) for x in _within(value))


def copy_objects(caller: str, value: Any) -> Any:
    """Copy all that a model could change, but for the tensors that `tensors` finds."""
    held = list(_within(value))
    shared = [x for x in held if isinstance(x, (nn.Parameter, *_CODE)) or _is_opaque(x)]
    memo = {id(x): x for x in (*shared, *tensors(value))}
    # `deepcopy` refuses a tensor that autograd has recorded.
    memo |= {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and id(x) not in memo}
    try:
        return copy.deepcopy(value, memo)
    except Exception as error:
        raise TypeError(
            f"{caller}: the arguments can't be copied ({error}), and the model may not run on "
            "the caller's own. Pass objects that copy.deepcopy takes. The model was not changed."
        ) from error


def _is_opaque(value: Any) -> bool:
    """Tell whether an object has no state to copy: a sentinel, or a handle such as a lock."""
    if type(value) is object:
        return True
    if isinstance(value, Tensor | GeneratorType) or hasattr(type(value), "__deepcopy__"):
        return False
    try:
        copy.copy(value)
    except TypeError:
        return True
    return False
