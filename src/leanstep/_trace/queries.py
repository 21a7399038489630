"""What a body learns of a tensor with no operator: its length, its offset, an attribute."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from leanstep import _nest, _torch
from leanstep._torch import tracing
from leanstep._trace import arguments
from leanstep._trace.guards import is_same
from leanstep._trace.recorder import OperatorRecorder
from leanstep._trace.recording import storages_of
from leanstep._trace.refusal import refusal

# A graph depends on these anyway, for each tensor in its recording.
_RECORDED = frozenset(
    (
        *("shape", "size", "dim", "ndim", "numel", "__len__", "stride", "is_contiguous", "dtype"),
        *("device", "is_cuda", "is_cpu", "is_meta", "layout", "is_sparse", "is_nested", "is_leaf"),
        *("requires_grad", "is_floating_point", "is_complex"),
    )
)
# These are about a tensor's memory, of which a stand-in or a view can't tell.
_OF_MEMORY = ("storage_offset", "is_set_to", "is_shared", "is_pinned", "is_inference", "_is_view")
_HANDLES = ("untyped_storage", "storage", "_base", "_version", "_cdata")


def _traits(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.is_nested or tensor.shape, tensor.dtype, tensor.device


class _Argument(NamedTuple):
    position: int


class _Fact(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]

    def answer(self, tensors: Sequence[Tensor]) -> Any:
        given = (tensors[x.position] if type(x) is _Argument else x for x in self.args)
        return self.function(*given)


class TensorGuards:
    """The facts that must hold for a graph to fit a call."""

    def __init__(
        self,
        facts: list[_Fact],
        names: Collection[str] | None,
        tensors: Sequence[Tensor],
        kept: dict[int, Tensor],
    ) -> None:
        self._names, self._kept = names, kept
        self._identities = [id(tensor) * (id(tensor) in kept) for tensor in tensors]
        self._facts = [(fact, fact.answer(tensors)) for fact in facts]
        self._attributes = [self._read(tensor) for tensor in tensors]
        self._is_empty = not facts and not any(self._attributes) and not kept

    def _read(self, tensor: Tensor) -> dict[str, Any]:
        names = self._names
        return {key: value for key, value in vars(tensor).items() if names is None or key in names}

    def broken(self, tensors: Sequence[Tensor]) -> str | None:
        if self._is_empty and not any(map(vars, tensors)):
            return None
        if [id(tensor) * (id(tensor) in self._kept) for tensor in tensors] != self._identities:
            return "an argument came to be a tensor that the function has anyway, or ceased to"
        for now, then in zip(map(self._read, tensors), self._attributes, strict=True):
            if now.keys() != then.keys() or not all(is_same(now[key], then[key]) for key in now):
                return "an attribute of an argument changed"
        for fact, answer in self._facts:
            try:
                if fact.answer(tensors) != answer:
                    return f"a tensor's `{fact.name}` changed"
            except (IndexError, TypeError):  # It has fewer dimensions now.
                return "a tensor's shape changed"
        return None


class TensorQueries:
    """Notes each question that a body asks of an argument, or of a tensor that outlives a call."""

    def __init__(self, recorder: OperatorRecorder, unaliased: Sequence[Tensor]) -> None:
        """The arguments in `unaliased` get no stand-ins, and the recording treats them as state."""
        self._recorder, self._unaliased = recorder, set(map(id, unaliased))
        self._tensors: list[Tensor] = []
        self._stand_ins: dict[int, tuple[int, Tensor, dict[str, Any]]] = {}
        self._asked: dict[Any, _Fact] = {}

    def stand_in(self, tensor: Tensor) -> Tensor:
        """Return what the body gets for the next argument, which has the argument's attributes."""
        alias = self._recorder.argument(tensor)
        if id(tensor) in self._unaliased:
            self._tensors.append(tensor)
            return tensor
        vars(alias).update(vars(tensor) | vars(alias))
        self._stand_ins.setdefault(id(alias), (len(self._tensors), alias, dict(vars(alias))))
        self._tensors.append(tensor)
        if tensor.is_complex():
            self._note("is_conj", Tensor.is_conj, [alias], {})
        return alias

    def given(self, value: Any) -> None:
        """Note the tensors given to a torch function, which may only look at them, as `to` does."""
        for tensor in _nest.tensors_in(value):
            if self._recorder.known(tensor) is None and self._is_from_outside(tensor):
                self._note("shape", _traits, [tensor], {})

    def wrongly_aliased(self, kept: dict[int, Tensor]) -> list[Tensor]:
        """Return the arguments among `kept`, if the body has had a stand-in for any of them."""
        found = [tensor for tensor in self._tensors if id(tensor) in kept]
        return [] if self._unaliased.issuperset(map(id, found)) else found

    def answer(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, *, is_users: bool
    ) -> Any:
        """Note a torch function's call, if it was a question. Return the true result."""
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _HANDLES and is_users:
            raise refusal(
                f"the function reads a tensor's `{name}`, which a graph can't follow",
                "Read it outside the function, and pass in what comes from it",
            )
        if result is None or name in (*_HANDLES, "__repr__") or not arguments.is_plain(result):
            return result
        tensors = [x for x in args if isinstance(x, Tensor)]
        if tensors and all(map(self._is_from_outside, tensors)):
            fact = self._note(name, func, args, kwargs)
            if name in _OF_MEMORY:
                with _torch.without_modes():
                    return fact.answer(self._tensors)
        elif name in _OF_MEMORY and is_users and any(map(self._views_outside, tensors)):
            raise refusal(
                f"the function asks for `{name}` of a view of an argument or of state",
                "Ask it of that tensor itself",
            )
        return result

    def _is_from_outside(self, tensor: Tensor) -> bool:
        if id(tensor) in self._stand_ins:
            return True
        var = self._recorder.known(tensor)
        return type(tensor) is not tracing.FakeTensor if var is None else var.state is not None

    def _views_outside(self, tensor: Tensor) -> bool:
        outside = *self._recorder.recording.arguments, *self._recorder.recording.state
        return self._recorder.storage(tensor) in storages_of(outside)

    def _note(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Fact:
        key = (func, *(x if type(x) is int else id(x) for x in (*args, *kwargs.values())))
        given = (
            _Argument(self._stand_ins[id(x)][0]) if id(x) in self._stand_ins else x for x in args
        )
        return self._asked.setdefault(
            key, _Fact(name, functools.partial(func, **kwargs), tuple(given))
        )

    def check_attributes(self, tensor: Tensor) -> None:
        """Refuse a result or a stand-in that was given attributes, which a replay would lack."""
        before = self._stand_ins[id(tensor)][2] if id(tensor) in self._stand_ins else {}
        now, own = vars(tensor), tracing.own_attributes(tensor)
        for name in now.keys() | before.keys():
            if not own(name) and (name not in now or before.get(name, now) is not now[name]):
                raise refusal(
                    f"the function sets `{name}` on an argument tensor or on a result, and "
                    "the caller would never see that",
                    "Return the value beside the tensor",
                )

    def known(self, names: Collection[str] | None, kept: dict[int, Tensor]) -> TensorGuards:
        """Return the facts on which the graph depends.

        `names` are the attributes that the body has read, or None if it may have read any.
        """
        for _, alias, _ in self._stand_ins.values():
            self.check_attributes(alias)
        facts = [fact for fact in self._asked.values() if not self._is_recorded(fact)]
        with _torch.without_modes():
            return TensorGuards(facts, names, self._tensors, kept)

    def _is_recorded(self, fact: _Fact) -> bool:
        subject = fact.args[0]
        is_known = type(subject) is _Argument or self._recorder.known(subject) is not None
        return is_known and fact.name in _RECORDED
