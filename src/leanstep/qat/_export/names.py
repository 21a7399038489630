"""The names of a file's inputs and outputs. In ONNX no two values may share a name."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from leanstep._nest import named_leaves, named_tensors
from leanstep.qat._example import Example
from leanstep.qat._objects import hides_tensors


def name_inputs(model: nn.Module, example: Example) -> dict[str, Tensor]:
    """Name each tensor after its parameter of `forward`, and its place within that argument."""
    arguments = inspect.signature(model.forward).bind_partial(*example.args).arguments
    arguments |= example.kwargs
    for path, leaf in named_leaves(arguments):
        if not callable(leaf) and hides_tensors(leaf):
            raise TypeError(
                f"export_onnx: the argument {path} is a {type(leaf).__name__}, whose tensors would "
                "become constants of the file. Pass tensors alone or in tuples, lists, dicts or "
                "dataclasses, or each in one attribute of an object that is a whole argument."
            )
    named = named_tensors(arguments)
    if not named:
        raise TypeError(
            "export_onnx: example_inputs holds no tensor, so the file would have no input. Pass "
            "tensors alone or in tuples, lists, dicts or dataclasses."
        )
    return _distinct(named, taken=())


def name_outputs(outputs: object, taken: Collection[str]) -> dict[str, Tensor]:
    """Name each tensor after its key or field, with "output" in front where that won't do."""
    named = named_tensors(outputs)
    plain = {path for path, _ in named if path and not path[0].isdigit() and path not in taken}
    result = []
    for path, value in named:
        prefixed = f"output_{path}" if path else "output"
        result.append((path if path in plain else free_name(prefixed, plain), value))
    return _distinct(result, taken)


def free_name(name: str, taken: Collection[str]) -> str:
    """Return the first of `name`, `name_2`, `name_3` and so on that isn't taken."""
    free, count = name, 1
    while free in taken:
        count += 1
        free = f"{name}_{count}"
    return free


def _distinct(named: list[tuple[str, Tensor]], taken: Collection[str]) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    for name, value in named:
        clashes = name in taken or name in result
        result[free_name(name, {*taken, *result, *dict(named)}) if clashes else name] = value
    return result


def rename_ends(graph: Any, names: Sequence[str]) -> None:
    """Name a graph's inputs and outputs, and move the values within it out of their way."""
    ends = [*graph.inputs, *graph.outputs]
    made = [value for node in graph.all_nodes() for value in node.outputs]
    values = [*graph.inputs, *graph.initializers.values(), *made]
    taken = {*names, *(value.name for value in values)}
    for value in values:
        if value.name in names:
            value.name = free_name(value.name, taken)
            taken.add(value.name)
    for value, name in zip(ends, names, strict=True):
        value.name = name
