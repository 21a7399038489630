"""Arguments other than tensors and their containers, such as a language model's cache."""

import copy
import gc
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from leanstep._nest import named_leaves, tensors
from leanstep._torch import version_of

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


def _attributes(value: object, path: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Find what containers and the attributes of objects hold, with the path to each."""
    for name, leaf in named_leaves(value, path):
        if isinstance(leaf, (Tensor, *_CODE)) or not hasattr(leaf, "__dict__"):
            yield name, leaf
        elif id(leaf) not in seen:
            seen.add(id(leaf))
            yield from _attributes(vars(leaf), name, seen)


class Opened(dict[str, Tensor]):
    """An argument that is an object, as its tensors by path, which can be named and replaced.

    Attributes:
        name: The parameter of `forward` that takes the object.
        build: Returns a copy of the object around other tensors.
    """

    name: str
    build: Callable[["Opened"], object]

    @classmethod
    def of(cls, name: str, value: object) -> object:
        """Return the value itself, unless it is an object with all its tensors in attributes."""
        if callable(value) or [leaf is value for _, leaf in named_leaves(value)] != [True]:
            return value
        held = {path: x for path, x in _attributes(value, "", set()) if isinstance(x, Tensor)}
        ids = {id(x) for x in _within(value) if isinstance(x, Tensor)}
        if isinstance(value, Tensor) or not held or sorted(map(id, held.values())) != sorted(ids):
            return value
        opened = cls(held)
        opened.name = name
        opened.build = lambda given: copy_objects(
            "export_onnx", value, {id(held[path]): x for path, x in given.items()}
        )
        return opened

    def watch(self) -> tuple[object, Callable[[], dict[str, Tensor]]]:
        """Return the object, and a function that gives those of its tensors that have changed."""
        value = self.build(self)
        before = dict(_attributes(value, "", set()))
        versions = {path: version_of(x) for path, x in self.items()}

        def changed() -> dict[str, Tensor]:
            after: dict[str, Any] = dict(_attributes(value, "", set()))
            for path in sorted((before.keys() | after.keys()) - self.keys()):
                old, new = before.get(path), after.get(path)
                if old is not new and (isinstance(new, Tensor) or old != new):
                    raise TypeError(
                        f"the call changes {self.name}_{path}, which is no tensor in the example, "
                        "so a file can't carry it to the next call. Keep all such state in "
                        "tensors. With transformers, fill a DynamicCache() that has no config."
                    )
            return {
                path: after[path]
                for path, x in self.items()
                if after[path] is not x or version_of(x) != versions[path]
            }

        return value, changed


def copy_objects(caller: str, value: Any, replaced: dict[int, Any] | None = None) -> Any:
    """Copy all that a model could change, but for what `tensors` finds or is replaced, by id."""
    held = list(_within(value))
    shared = [x for x in held if isinstance(x, (nn.Parameter, *_CODE)) or _is_opaque(x)]
    memo = {id(x): x for x in (*shared, *tensors(value))} | (replaced or {})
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
