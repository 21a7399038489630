"""`trace`: the decorator, and its cache of graphs."""

import functools
import inspect
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from leanstep._torch import compiler, set_grad_enabled, tracing
from leanstep._trace import arguments
from leanstep._trace.graph import Graph
from leanstep._trace.refusal import active

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MOST_GRAPHS = 32

# The first few graphs are compiled at once. A later one must first show that it will be used again,
# or a function whose inputs never repeat would spend seconds on every call.
_COMPILED_AT_ONCE, _CALLS_BEFORE_COMPILING = 8, 100


class _Entry(NamedTuple):
    key: Any
    graph: Graph
    objects: list[Any]  # These are kept alive, so that their ids in the key aren't reused.


class _Cache:
    """The graphs of a function, or of one object's method, with the last one used first."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.last_graph: Graph | None = None  # the last graph used, if it takes only tensors
        self.captures = 0
        self.enabled = os.environ.get("LEANSTEP_TRACE") != "0"


class _Caches(dict["Traced[..., Any]", _Cache]):
    """The graphs of one object's methods.

    The object holds them, since they often refer to it and must go when it does. A copy of the
    object starts without any.
    """

    def __init__(self, owner: Any) -> None:
        self.owner = weakref.ref(owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class Traced(Generic[_P, _R]):
    """A function that `trace` has wrapped. Its attributes are described there."""

    def __init__(self, function: Callable[_P, _R], symbolic: bool, cache: _Cache) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._symbolic, self._cache = function, symbolic, cache
        self._caches: weakref.WeakSet[_Cache] = weakref.WeakSet()  # those of a method's objects
        self._of_slotted: dict[int, _Caches] = {}  # by the id of an object with no `__dict__`

    @property
    def enabled(self) -> bool:
        return self._cache.enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        for cache in (self._cache, *self._caches):
            cache.enabled = enabled

    @property
    def captures(self) -> int:
        return self._cache.captures

    @property
    def graph(self) -> str | None:
        entries = self._cache.entries
        return entries[0].graph.program.source if entries else None

    def __get__(self, owner: Any, kind: type | None = None) -> "Traced[..., _R]":
        if owner is None or not inspect.isfunction(inspect.unwrap(self._function)):
            return self
        caches = self._caches_of(owner)
        if (cache := caches.get(self)) is None:
            cache = caches[self] = _Cache()
            cache.enabled = self.enabled
            self._caches.add(cache)
        bound: Traced[..., _R] = object.__new__(Traced)
        vars(bound).update(vars(self), _cache=cache, _caches=())
        bound._function = vars(bound)["__wrapped__"] = MethodType(self._function, owner)
        return bound

    def _caches_of(self, owner: Any) -> _Caches:
        if not type(owner).__weakrefoffset__:
            raise TypeError(
                f"trace: a {type(owner).__name__} can't be referred to weakly, so its methods "
                "can't be traced. Add '__weakref__' to its __slots__."
            )
        if active.capture is not None:  # It will run as part of the caller's graph.
            return _Caches(owner)
        holder: Any = getattr(owner, "__dict__", None)
        key: Any = "_leanstep_graphs"
        if not isinstance(holder, dict):
            holder, key = self._of_slotted, id(owner)
            if key not in holder:
                weakref.finalize(owner, holder.pop, key)
        caches = holder.get(key)
        if not isinstance(caches, _Caches) or caches.owner() is not owner:
            caches = holder[key] = _Caches(owner)
        return caches

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name, as functions and methods are. Graphs are captured anew."""
        function = self._function
        if isinstance(function, MethodType):
            owner, name = function.__self__, function.__name__
            if isinstance(getattr(type(owner), name, None), Traced):
                return getattr, (owner, name)
        elif inspect.isfunction(function) and _named(function) is self:
            return function.__qualname__
        return _retrace, (function, self._symbolic)

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        cache = self._cache
        if not cache.enabled or active.capture is not None:
            return self._function(*args, **kwargs)
        graph = cache.last_graph
        tensors: Sequence[Any] = args
        if graph is not None and not kwargs and graph.matches_last_call(args):
            run = graph.program.run
        else:
            graph, run, tensors = self._choose(args, kwargs)
        grad_enabled = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            if not tracing.is_autocasting():
                return run(*tensors)
            with tracing.no_autocast():  # The casts are in the recording.
                return run(*tensors)
        except RuntimeError as error:
            if graph.compiled and compiler.CPP_CALL_FAILED in str(error):
                raise RuntimeError(
                    "trace: an operator raised an error in compiled code, which doesn't keep its "
                    "message. To see it, repeat the call with the function's `enabled` set to "
                    f"False, or with LEANSTEP_TRACE=0. Inductor says: {error}"
                ) from error
            raise
        finally:
            set_grad_enabled(grad_enabled)

    def _choose(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Graph, Callable[..., Any], list[Tensor]]:
        """Find or capture a call's graph. Return it, what to run, and what to run that on."""
        tensors: list[Tensor] = []
        objects: list[Any] = []
        device = tracing.count_function_modes() and torch.get_default_device()
        positional = arguments.describe(args, tensors, objects)
        named = kwargs and arguments.describe(kwargs, tensors, objects)
        repeats = len(set(map(id, tensors))) < len(tensors) and _repeats(tensors)
        key, self._cache.last_graph = (positional, named, device, repeats), None
        if (graph := self._find(key, tensors)) is None:
            graph = self._capture(key, objects, tensors, args, kwargs)
            return graph, graph.first_run(), tensors
        if self._symbolic and not graph.compiled:
            graph.calls += 1
            if graph.calls == _CALLS_BEFORE_COMPILING:
                graph.compile()
        elif not (named or device or repeats) and all(map(arguments.is_data, args)):
            self._cache.last_graph = graph
        return graph, graph.program.run, tensors

    def _find(self, key: Any, tensors: list[Tensor]) -> Graph | None:
        entries = self._cache.entries
        for i, entry in enumerate(entries):
            if entry.key == key and entry.graph.guard_failure(tensors) is None:
                entries.insert(0, entries.pop(i))
                return entry.graph
        return None

    def _capture(
        self, key: Any, objects: list[Any], tensors: list[Tensor], args: Any, kwargs: Any
    ) -> Graph:
        cache, entries = self._cache, self._cache.entries
        graph = Graph(self._function, args, kwargs, values=not self._symbolic)
        cache.captures += 1
        if cache.captures == _MOST_GRAPHS + 1:
            same = entries and entries[0].key == key and entries[0].graph.guard_failure(tensors)
            changed = [f"it changes `{name}`" for name in sorted(graph.unrepeatable)]
            cause = same or next(iter(changed), "an argument that is not a plain tensor changed")
            warnings.warn(
                f"trace: {getattr(self, '__qualname__', 'the function')} has been captured "
                f"{cache.captures} times, this time because {cause}, and capturing is slower than "
                "not tracing. Pad inputs to a few shapes, and keep changing numbers in tensors.",
                RuntimeWarning,
                stacklevel=4,
            )
        if graph.reusable:
            # A graph whose body has just broken its own guards may never be used again.
            lasting = graph.guard_failure(tensors) is None
            if self._symbolic and lasting and cache.captures <= _COMPILED_AT_ONCE:
                graph.compile()
            entries.insert(0, _Entry(key, graph, objects))
            del entries[_MOST_GRAPHS:]
        return graph


def _repeats(tensors: list[Tensor]) -> list[int]:
    ids = list(map(id, tensors))
    return list(map(ids.index, ids))


def _named(function: Callable[..., Any]) -> Any:
    found: Any = inspect.getmodule(function)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found


def _retrace(function: Callable[_P, _R], symbolic: bool) -> Traced[_P, _R]:
    return Traced(function, symbolic, _Cache())


@overload
def trace(function: Callable[_P, _R], /, *, symbolic: bool = False) -> Traced[_P, _R]: ...


@overload
def trace(*, symbolic: bool = False) -> Callable[[Callable[_P, _R]], Traced[_P, _R]]: ...


def trace(function: Callable[..., Any] | None = None, /, *, symbolic: bool = False) -> Any:
    """Run a whole training step (forward, backward, clipping, optimizer) as a static graph.

    The first call captures the function, and later calls skip its Python. Every call takes one
    step, and the weights are those that the undecorated function gives. A new input shape,
    `train()` or `eval()`, a frozen parameter or a changed setting gets a graph of its own; a new
    learning rate needs none. What a graph can't repeat, such as a branch on a tensor's value or
    on the clock, raises `RuntimeError` before any step is taken. Later calls skip the function's
    logging, and a `RuntimeWarning` names each counter or log that they leave alone.

    Each call compares the lists, dicts and NumPy arrays that the function reads, item by item, so
    keep big ones in tensors. A function that changes something that it also reads, as in `self.heat
    *= 0.5`, is captured on every call. The 32 graphs used last are kept, and they keep alive what
    the function has read. With `symbolic`, the first 8 are compiled at once, and later ones on
    their 100th call.

    A capture is a dry run: the function runs with steps and clipping held back, its writes are
    undone, and then the graph takes the real step. So a weight that it prints is from before the
    step. Meanwhile `sys.settrace` follows its lines, and attribute access on modules, optimizers
    and schedulers is wrapped. On a GPU, let no other thread draw random numbers during a capture,
    and expect recurrent layers to be slower, since they run without cuDNN.

    Args:
        function: A function or a method. Its arguments and results may be nested in tuples,
            lists, dicts, named tuples and dataclasses. Results can't be differentiated.
        symbolic: If false, the function is recorded on real tensors, and replayed operator by
            operator. If true, it is captured without values and compiled by Inductor, which takes
            seconds and needs a C++ compiler; without one it warns, and replays.

    Returns:
        The function, with three attributes. `graph` is the text of the graph that ran last.
        `captures` counts the captures so far. Setting `enabled` to False runs the plain function,
        for debugging, as `LEANSTEP_TRACE=0` in the environment does for all.

    Examples:
        >>> import torch, leanstep
        >>> table = torch.nn.Embedding(1000, 8, sparse=True)
        >>> opt = leanstep.optim.AdamW(table.parameters(), lr=0.1)
        >>> @leanstep.trace
        ... def train_step(ids):
        ...     opt.zero_grad()
        ...     loss = table(ids).square().mean()
        ...     loss.backward()
        ...     opt.step()
        ...     return loss
        >>> losses = [train_step(torch.tensor([3, 14, 15])) for _ in range(5)]
        >>> bool(losses[-1] < losses[0]), train_step.captures
        (True, 1)
    """
    if not isinstance(symbolic, bool):
        raise TypeError(f"trace: symbolic={symbolic!r} is not a bool. Pass True or False.")
    if function is None:
        return functools.partial(trace, symbolic=symbolic)
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if not callable(function) or any(test(function) for test in lazy):
        raise TypeError(
            f"trace: {function!r} is not a plain function. Decorate one, with @trace or with "
            "@trace(symbolic=True)."
        )
    return _retrace(function, symbolic)
