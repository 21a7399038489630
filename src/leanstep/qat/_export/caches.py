"""A decoder's cache, or any other object with tensors, as inputs and outputs of a file."""

import inspect
from typing import NamedTuple

from torch import nn

from leanstep._nest import named_leaves
from leanstep.qat._example import Example
from leanstep.qat._export.axes import Axes, Feed, Place, resized
from leanstep.qat._objects import Opened, hides_tensors

_NAMES = ("past_length", "length", "total_length", "batch")


def open_objects(model: nn.Module, example: Example) -> Example:
    """Return the example with each argument that is an object with tensors opened."""
    names = list(inspect.signature(model.forward).parameters)
    args = [Opened.of(names[min(i, len(names) - 1)], x) for i, x in enumerate(example.args)]
    return Example(tuple(args), {name: Opened.of(name, x) for name, x in example.kwargs.items()})


def check_filled(example: Example, outputs: object) -> None:
    """Refuse an empty cache, which shows no tensors to make inputs of."""
    given = {type(leaf) for _, leaf in named_leaves(example)}
    for _, leaf in named_leaves(outputs):
        if type(leaf) in given and not callable(leaf) and hides_tensors(leaf):
            raise ValueError(
                f"export_onnx: the example's {type(leaf).__name__} is empty. Pass one that the "
                "model has filled with a few tokens. The file will take an empty one too. Nothing "
                "was written."
            )


class Lengths(NamedTuple):
    """The axes that count a decoder's tokens.

    Attributes:
        past: Those in the cache that a call lengthens.
        new: Those that count the call's own tokens.
        total: Those that count both, as an attention mask does.
    """

    past: list[Place]
    new: list[Place]
    total: list[Place]

    @classmethod
    def find(cls, feed: Feed, outputs: Feed) -> "Lengths":
        """Find them by the sizes of a cache before and after the example."""
        after = {name: outputs[f"output_{name}"] for name in feed if f"output_{name}" in outputs}
        grown = {
            (name, axis): (old, new - old)
            for name, result in after.items()
            for axis, (old, new) in enumerate(zip(feed[name].shape, result.shape, strict=False))
            if new > old
        }
        if len(set(grown.values())) != 1:
            return cls([], [], [])
        ((past, new),) = set(grown.values())
        sizes = {
            name: x.shape[1] for name, x in feed.items() if name not in after and 1 < x.dim() < 4
        }
        counting = (
            [(name, 1) for name in sizes if sizes[name] == size] for size in (new, past + new)
        )
        return cls(list(grown), *counting)

    def named(self, axes: Axes, feed: Feed) -> Axes:
        """Make these axes dynamic. Names that the user gave to them are kept."""
        axes = {given: dict(named) for given, named in axes.items()}
        firsts = [(given, 0) for given, x in feed.items() if x.dim()]
        alike = len({len(feed[given]) for given, _ in firsts}) == 1
        batched = self.past and alike and not set(firsts) & set(self.past)
        groups = (*self, firsts if batched else [])
        for places, default in zip(groups, _NAMES, strict=True):
            chosen = (axes[given][axis] for given, axis in places if axis in axes.get(given, ()))
            name = next(chosen, default)
            for given, axis in places:
                axes.setdefault(given, {}).setdefault(axis, name)
        return axes

    def resized(self, feed: Feed, places: list[Place], size: int) -> Feed:
        """Resize these axes, and the others as they must be for the lengths to add up."""
        feed = resized(feed, places, size)
        if not (self.new and self.total):
            return feed
        past, new, total = (feed[given].shape[axis] for (given, axis), *_ in self)
        if self.total[0] in places:
            past = max(total - new, 0)
        return resized(resized(feed, self.past, past), self.total, past + new)

    def at_least_two(self, feed: Feed) -> Feed:
        """Lengthen an example of one token: a trace of it would take no other length."""
        for places in (self.past, self.new):
            if places and feed[places[0][0]].shape[places[0][1]] == 1:
                feed = self.resized(feed, places, 2)
        return feed
