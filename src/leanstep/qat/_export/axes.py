"""Which axes of a file's inputs are dynamic: asking the exporter, and checking what it gave."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Axes = dict[str, dict[int, str]]
Feed = dict[str, Tensor]
Place = tuple[str, int]  # An input, and one of its axes.

FIXED_BATCH = (
    "export_onnx: the model works only with a batch of {}. Write its reshapes with -1 or "
    "x.shape[0], not a constant or len(x), and pass an example of two or more. Nothing was written."
)


def check_axes(dynamic_shapes: object, feed: Feed) -> Axes:
    """Return `dynamic_shapes` with every axis counted from the front."""
    if dynamic_shapes is None:
        return {}
    if not isinstance(dynamic_shapes, Mapping) or not all(
        isinstance(axes, Mapping)
        and all(type(axis) is int and isinstance(name, str) and name for axis, name in axes.items())
        for axes in dynamic_shapes.values()
    ):
        raise TypeError(
            f"export_onnx: dynamic_shapes={dynamic_shapes!r} doesn't map inputs to their axes' "
            'names. Pass a dict such as {"input_ids": {0: "batch", 1: "length"}}.'
        )
    checked: Axes = {}
    sizes: dict[str, int] = {}
    for given, axes in dynamic_shapes.items():
        if given not in feed:
            raise ValueError(
                f"export_onnx: dynamic_shapes names {given!r}, which is not an input. The inputs "
                f"are {', '.join(feed)}. Nothing was written."
            )
        shape = feed[given].shape
        for axis, name in axes.items():
            if not -len(shape) <= axis < len(shape):
                raise ValueError(
                    f"export_onnx: dynamic_shapes names axis {axis} of {given}, which has shape "
                    f"{list(shape)}. Name an axis that it has. Nothing was written."
                )
            if sizes.setdefault(name, shape[axis]) != shape[axis]:
                raise ValueError(
                    f"export_onnx: the dynamic axis {name!r} has the sizes {sizes[name]} and "
                    f"{shape[axis]} in the example. Give those axes two names. Nothing was written."
                )
            checked.setdefault(given, {})[axis % len(shape)] = name
    return checked


def resized(feed: Feed, places: list[Place], size: int) -> Feed:
    """Cut these axes of these inputs to a size, or extend them by repeating their last entries."""
    other = dict(feed)
    for given, axis in places:
        index = torch.arange(size).clamp(max=feed[given].shape[axis] - 1)
        other[given] = other[given].index_select(axis, index)
    return other


def cannot_vary(given: str, axis: int, name: str, size: int, why: str = "") -> ValueError:
    return ValueError(
        f"export_onnx: axis {axis} of {given} ({name!r}) can't be dynamic: "
        f"{why or f'the model works only with a size of {size} there'}. If another input must "
        "match it, name that input's axis in dynamic_shapes too, and pass an example in which the "
        "size is two or more. Otherwise leave the axis out. Nothing was written."
    )


def name_symbols(program: Any, feed: Feed, axes: Axes) -> None:
    """Check that the exporter kept the dynamic axes, and give their symbols the user's names."""
    shapes = dict(zip(feed, (end.shape for end in program.model.graph.inputs), strict=True))
    names: dict[str, str] = {}
    for given, named in axes.items():
        for axis, name in named.items():
            if isinstance(declared := shapes[given][axis], int):
                raise cannot_vary(given, axis, name, declared)
            names.setdefault(str(declared), name)
    firsts = [(shapes[given][0], len(x)) for given, x in feed.items() if x.dim()]
    free = {(str(declared), size) for declared, size in firsts if not isinstance(declared, int)}
    symbols = {symbol for symbol, _ in free}
    # The exporter gives one symbol to two sizes where one of them broadcasts.
    if firsts and (not (symbols or axes) or len(symbols) < len(free)):
        raise RuntimeError(FIXED_BATCH.format(firsts[0][1]))
    if len(symbols) == 1 and "batch" not in names.values():
        names.setdefault(symbols.pop(), "batch")
    program.rename_axes(names)
    for given, end in zip(feed, program.model.graph.inputs, strict=True):
        named = axes.get(given, {})  # The model may have made two names one.
        end.shape = type(end.shape)([named.get(axis, size) for axis, size in enumerate(end.shape)])
