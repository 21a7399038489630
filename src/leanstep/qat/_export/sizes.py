"""Running a file at other sizes than the example's, to see that it is still the model.

The exporter settles each branch on a size as the example takes it, and writes that one branch.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep._torch.quantizing import size_assumptions
from leanstep.qat._calibrate.harm import relative_error
from leanstep.qat._export.axes import FIXED_BATCH, Axes, Feed, Place, cannot_vary, resized
from leanstep.qat._export.runtime import OnnxRuntime, Runner
from leanstep.qat._ops import Call, Kind
from leanstep.qat._place.plan import Key
from leanstep.qat._simulate.forward import Reading

Simulate = Callable[[Feed], list[Tensor]]
Resize = Callable[[Feed, list[Place], int], Feed]

# The model is run at sizes up to this, or up to twice the example's. Larger ones may not fit.
_LARGEST_TRIED = 1025


class Assumptions(NamedTuple):
    """Where what the exporter assumed of the dynamic sizes stops being true.

    Attributes:
        trials: Axes that vary together, with a size at which to compare the file and the model.
        limits: Axes with a size that is too large to try, and from which the file must refuse.
    """

    trials: list[tuple[list[Place], int]]
    limits: dict[Place, int]


def find_assumptions(program: torch.export.ExportedProgram, feed: Feed, axes: Axes) -> Assumptions:
    """Try each group of axes that vary together: those of one name, and first ones of one size."""
    shapes, conditions = size_assumptions(program)
    symbols: dict[Place, Any] = {
        (given, axis): size
        for given, shape in zip(feed, shapes, strict=True)
        for axis, size in enumerate(shape)
        if getattr(size, "is_Symbol", False)
    }
    sizes = {symbol: feed[given].shape[axis] for (given, axis), symbol in symbols.items()}
    names = {s: axes.get(given, {}).get(axis) for (given, axis), s in symbols.items() if axis}
    groups: dict[object, list[Place]] = {}
    for place, symbol in symbols.items():
        groups.setdefault(names.get(symbol) or sizes[symbol], []).append(place)
    found = Assumptions([], {})
    for places in groups.values():
        varied, size = {symbols[place] for place in places}, sizes[symbols[places[0]]]
        others = {1, size + 1}  # The exporter always assumes that a size isn't 1.
        for condition in set(conditions):
            if not (condition.free_symbols & varied and condition.free_symbols <= sizes.keys()):
                continue
            fails = _failing(condition, varied, sizes)
            if not fails or fails[0] <= max(_LARGEST_TRIED, 2 * size):
                others.update(fails[:1])
            elif len(fails) > 1:
                found.limits[places[0]] = min(fails[0], found.limits.get(places[0], fails[0]))
        found.trials.extend((places, other) for other in sorted(others - {size}))
    return found


def _failing(condition: Any, varied: set[Any], sizes: dict[Any, int]) -> list[int]:
    """Return sizes, nearest to the example's first, at which a condition no longer holds."""
    own = sizes[next(iter(varied))]
    numbers = {abs(int(atom)) for atom in condition.atoms() if atom.is_Integer}
    near = {number + step for number in (*numbers, own) for step in (-1, 0, 1)}
    tried = sorted({*near, *(2**k for k in range(1, 25))}, key=lambda size: abs(size - own))
    failing = []
    for size in (size for size in tried if 1 < size <= 2**24):
        with suppress(ArithmeticError, AssertionError, TypeError):  # It may not apply there.
            if not condition.subs(sizes | dict.fromkeys(varied, size)):
                failing.append(size)
    return failing


class Resized(Reading):
    """Simulates a pass on inputs that were cut or extended, and so may no longer fit together."""

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        if call.func is F.embedding_bag and call.input.dim() == 1:
            call = _with_sound_bags(call)
        return super().handle(call, kind, key)


def _with_sound_bags(call: Call) -> Call:
    """Keep from torch the offsets on which it would crash."""
    given = call.arguments()
    ids, offsets, closed = given["input"], given["offsets"], given["include_last_offset"]
    edges = F.pad(offsets, (0, 1), value=len(ids))
    if len(offsets) <= closed or edges[0] != 0 or (edges.diff() < 0).any():
        raise ValueError(f"the offsets {offsets} don't divide {len(ids)} ids into bags")
    if not closed:
        return call
    weights = given["per_sample_weights"]
    weights = None if weights is None else weights[: offsets[-1]]
    return call.put(0, "input", ids[: offsets[-1]]).put(8, "per_sample_weights", weights)


def check_sizes(
    runner: Runner,
    feed: Feed,
    axes: Axes,
    assumptions: Assumptions,
    resize: Resize,
    simulate: Simulate,
    tolerances: tuple[float, float],
) -> None:
    """Refuse a file unless it is the model at another size of each named axis, and at each trial.

    At a trial, which has the second tolerance, either of the two may fail instead.
    """
    compared = []
    for failure, other, expected in _variations(feed, axes, resize, simulate):
        try:
            results = runner(other)
        except Exception as cause:
            raise failure from cause
        if relative_error([results], [expected]) > tolerances[0]:
            raise failure
        compared.append([x.shape for x in other.values()])
    for places, size in assumptions.trials:
        other = resize(feed, places, size)
        if [x.shape for x in other.values()] in compared:
            continue
        try:
            results = runner(other)
            expected = simulate(other)
        except Exception:
            continue
        found, wanted = ([x.flatten() for x in each] for each in (results, expected))
        if relative_error([found], [wanted]) > tolerances[1]:
            given, axis = places[0]
            raise ValueError(
                f"export_onnx: where axis {axis} of {given} has a size of {size}, the file doesn't "
                f"compute what the model does. The model branches on that size, and a file holds "
                f"only the branch for {feed[given].shape[axis]}. Remove the branch, or write it "
                "with torch.where. Nothing was written."
            )


def check_another_batch(runner: OnnxRuntime, feed: Feed) -> None:
    """Run a larger batch: the exporter can call a size dynamic that a reshape has fixed."""
    batched = [given.name for given in runner.session.get_inputs() if given.shape[:1] == ["batch"]]
    if not batched:
        return
    size = len(feed[batched[0]])
    failure = RuntimeError(FIXED_BATCH.format(size))
    try:
        results = runner(resized(feed, [(name, 0) for name in batched], size + 1))
    except Exception as error:
        raise failure from error
    # An output that outgrows its declared size shows that the example's batch became a constant.
    for output, result in zip(runner.session.get_outputs(), results, strict=True):
        sizes = zip(output.shape, result.shape, strict=False)
        if any(isinstance(declared, int) and declared != size for declared, size in sizes):
            raise failure


def _variations(
    feed: Feed, axes: Axes, resize: Resize, simulate: Simulate
) -> Iterator[tuple[ValueError, Feed, list[Tensor]]]:
    """For each named axis, yield inputs of another size with the model's results on them.

    The error is the one to raise if the file disagrees. A model may take only some sizes, as
    multiples of a stride, and only with several axes changing together, as square images do.
    """
    places: dict[str, list[Place]] = {}
    for given, named in axes.items():
        for axis, name in named.items():
            places.setdefault(name, []).append((given, axis))
    sizes = {name: feed[given].shape[axis] for name, ((given, axis), *_) in places.items()}
    for name, size in sizes.items():
        alike = [place for other in sizes if sizes[other] == size for place in places[other]]
        others = [other for other in (size + 1, size - 1, 2 * size, size // 2) if 0 < other != size]
        for where, other in ((where, other) for where in (places[name], alike) for other in others):
            try:
                expected = simulate(inputs := resize(feed, where, other))
            except ValueError:
                continue
            why = f"at a size of {other} the file doesn't compute what the model does"
            yield cannot_vary(*places[name][0], name, size, why), inputs, expected
            break
        else:
            raise cannot_vary(*places[name][0], name, size)
