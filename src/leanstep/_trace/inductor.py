"""Compiling a segment of operators with Inductor."""

import contextlib
import copy
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from leanstep import _nest, _torch
from leanstep._rows import ID_DTYPES, out_of_range
from leanstep._torch import compiler, tracing
from leanstep._trace.recording import Call, TensorMeta, Variable, storages_of
from leanstep._trace.schedule import Segment

aten = torch.ops.aten

Compiled = Callable[..., Sequence[Tensor]]

# Calling compiled code costs about as much as this many operators do.
_FEWEST_OPERATORS = 4

# A small graph's kernels are called from C++, which saves a third of its time, and they are built
# in one run of the compiler. A bigger graph would gain little, and take long to build.
_MOST_NODES_IN_CPP = 200

_OPTIONS = {
    "fallback_random": True,  # Draw the numbers that eager would.
    "emulate_precision_casts": True,  # Round to 16 bits where eager would.
}

# These take ids in ways that `_ids_of` doesn't describe.
_UNCHECKED = ("max_unpool", "margin_loss", "_embedding_bag", "embedding_renorm")


class _Ids(NamedTuple):
    """An argument that must lie in `[low, size)`, unless it is `ignored`."""

    variable: Variable
    low: int
    size: int
    ignored: int | None = None


def _shape(var: Any) -> tuple[int, ...]:
    return var.meta.shape


def _ids_of(call: Call) -> Iterator[_Ids]:
    """Find the arguments with which an operator indexes memory."""
    function: Any = call.function
    name, named = function.name(), _torch.named_arguments(function, call.args, call.kwargs)
    if name.startswith("aten::embedding"):
        size = _shape(named["weight"])[0] if "weight" in named else named["num_weights"]
        yield _Ids(named["indices"], 0, size)
    elif "nll_loss" in name:
        yield _Ids(named["target"], 0, _shape(named["self"])[:2][-1], named["ignore_index"])
    elif isinstance(named.get("index"), Variable) and "self" in named:
        shape = _shape(named["self"]) or (1,)
        size = shape[named["dim"]] if "dim" in named else math.prod(shape)
        wraps = "dim" not in named or "index_fill" in name
        yield _Ids(named["index"], -size if wraps else 0, size)
    elif isinstance(named.get("indices"), list | tuple) and "self" in named:
        dim = 0
        for index in named["indices"]:
            if isinstance(index, Variable) and index.meta and index.meta.dtype not in ID_DTYPES:
                dim += len(_shape(index))
                continue
            if isinstance(index, Variable):
                size = _shape(named["self"])[dim]
                yield _Ids(index, -size, size)
            dim += 1


def is_compilable(call: Call, state: set[int]) -> bool:
    """Tell whether an operator can be compiled. `state` has the storages that outlive a call."""
    function: Any = call.function
    if function.namespace != "aten" or any(part in function.name() for part in _UNCHECKED):
        return False
    # A bad id is reported only after the segment has run, too late for a write to state.
    return all(ids.size and not call.writes & state for ids in _ids_of(call))


def is_worth_compiling(segment: Segment) -> bool:
    storages = storages_of(segment.inputs)
    if any(storages.count(storage) > 1 for storage in segment.writes):
        return False  # The compiler takes its inputs not to overlap.
    working = [call for call in segment.calls if not getattr(call.function, "is_view", False)]
    return len(working) >= _FEWEST_OPERATORS


class _Builder:
    """Makes an FX graph of a segment.

    Compiled code aborts the process on a bad id. So ids are clamped, and their extremes are
    returned for Python to check.
    """

    def __init__(self, segment: Segment) -> None:
        self.graph = fx.Graph()
        self.checks: list[_Ids] = []
        self._nodes = {var: self.graph.placeholder(var.name) for var in segment.inputs}
        self._clamped: dict[_Ids, fx.Node] = {}
        self._extremes: list[fx.Node] = []
        for call in segment.calls:
            self._add(call)
        self.graph.output((*(self._nodes[var] for var in segment.outputs), *self._extremes))

    def _node(self, function: Any, *args: Any) -> fx.Node:
        return self.graph.call_function(function, args)

    def _add(self, call: Call) -> None:
        safe = {
            ids.variable: self._clamp(ids) for ids in _ids_of(call) if all(_shape(ids.variable))
        }
        args, kwargs = _nest.transform(
            (call.args, call.kwargs),
            lambda x: safe.get(x) or self._nodes[x] if isinstance(x, Variable) else x,
        )
        self._name(call.results, self.graph.call_function(call.function, args, kwargs))

    def _name(self, results: Any, node: fx.Node) -> None:
        if isinstance(results, Variable):
            self._nodes[results] = node
        elif results is not None:
            for i, result in enumerate(results):
                if result is not None:
                    self._name(result, self._node(operator.getitem, node, i))

    def _clamp(self, ids: _Ids) -> fx.Node:
        if ids not in self._clamped:
            given = counted = self._nodes[ids.variable]
            clamped = self._node(aten.clamp.default, given, ids.low, ids.size - 1)
            if ids.ignored is not None:
                ignored = self._node(aten.eq.Scalar, given, ids.ignored)
                counted = self._node(aten.masked_fill.Scalar, given, ignored, 0)
                clamped = self._node(aten.where.self, ignored, given, clamped)
            self._extremes += (self._node(f.default, counted) for f in (aten.min, aten.max))
            self.checks.append(ids)
            self._clamped[ids] = clamped
        return self._clamped[ids]


def _checking(compiled: Compiled, count: int, checks: list[_Ids]) -> Compiled:
    def compiled_with_checks(*inputs: Tensor) -> Sequence[Tensor]:
        outputs = compiled(*inputs)
        extremes = iter(outputs[count:])
        for ids in checks:
            for extreme in (int(next(extremes)), int(next(extremes))):
                if not ids.low <= extreme < ids.size:
                    raise out_of_range("trace", extreme, ids.size)
        return outputs[:count]

    return compiled_with_checks


def _compile(graph: fx.Graph, metas: list[TensorMeta], *, on_cpu: bool, bare: bool) -> Compiled:
    def attempt(**options: bool) -> Compiled:
        with compiler.fake_mode_for_compiling():
            examples = [meta.empty() for meta in metas]
        with torch.no_grad(), tracing.no_autocast(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Torch warns about its own code.
            module = fx.GraphModule(torch.nn.Module(), copy.deepcopy(graph))
            return compiler.compile_graph(module, examples, _OPTIONS | options, bare)

    if on_cpu and len(graph.nodes) <= _MOST_NODES_IN_CPP:
        with contextlib.suppress(Exception):  # Python can call some operators that C++ can't.
            return attempt(cpp_wrapper=True)
    return attempt()


class _Told:
    of_no_compiler = False


def compile_segment(segment: Segment) -> Compiled | None:
    """Return a function from a segment's inputs to its outputs, or warn and return None."""
    metas = [var.meta for var in segment.inputs if var.meta is not None]
    made = [var.meta for call in segment.calls for var in call.outputs if var.meta]
    on_cpu = all(meta.device.type == "cpu" for meta in (*metas, *made))
    if on_cpu and not compiler.has_cpp_compiler():
        if not _Told.of_no_compiler:
            _Told.of_no_compiler = True
            warnings.warn(
                "trace: symbolic=True needs a C++ compiler and none was found, so steps are "
                "replayed uncompiled, with the same results. Install g++ or clang++, name one in "
                "CXX, or pass symbolic=False.",
                RuntimeWarning,
                stacklevel=2,
            )
        return None
    builder = _Builder(segment)
    given = set(storages_of(segment.outputs))
    bare = on_cpu and (given | segment.writes).isdisjoint(meta.storage for meta in metas)
    try:
        compiled = _compile(builder.graph, metas, on_cpu=on_cpu, bare=bare)
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        warnings.warn(
            f"trace: Inductor could not compile a part of the step ({summary}), so that part is "
            "replayed uncompiled, with the same results. Pass symbolic=False to skip the attempt.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return _checking(compiled, len(segment.outputs), builder.checks) if builder.checks else compiled
