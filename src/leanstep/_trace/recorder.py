"""Writing down the operators that a body runs, and undoing what they did."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tag, Tensor
from torch.nn.parameter import is_lazy

from leanstep import _nest, _torch
from leanstep._tables.weight import Weight
from leanstep._torch import tracing
from leanstep._torch.tracing import FakeTensor, FakeTensorMode, Operator
from leanstep._trace import arguments, runtime
from leanstep._trace.draws import Draws
from leanstep._trace.lines import unobserved
from leanstep._trace.recording import Call, Kind, Recording, TensorMeta, Variable, storages_of
from leanstep._trace.refusal import ValueNeeded, refusal, value_read

aten = torch.ops.aten


class OperatorRecorder(tracing.TorchDispatchMode):
    """Fills a recording, on real tensors or on fake ones, which have no values."""

    def __init__(self, *, values: bool) -> None:
        super().__init__()
        self.recording = Recording()
        self.fake = None if values else FakeTensorMode()
        self._variables: dict[int, tuple[Variable, Tensor]] = {}  # A kept tensor keeps its id.
        self._fakes: dict[int, tuple[Tensor, Tensor]] = {}
        self._aliases: dict[int, Tensor] = {}  # by the argument's id
        self._storages: dict[int, int] = {}  # from a fake tensor's storage to the real one's
        self._lasting: set[int] = set()  # the storages of arguments and of state
        self._uncompiled: set[int] = set()  # storages that compiled code must not write
        self._made: set[int] = set()
        self._from_numpy: set[int] = set()  # copies that stand for arrays' own memory
        self._undo: list[Callable[[], object]] = []
        self._count = 0
        self.draws = Draws()

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """Record operators. Afterwards, tensors are as they were before."""
        try:
            with self:
                yield
        finally:
            with torch.no_grad(), _torch.without_modes():
                while self._undo:
                    self._undo.pop()()

    def afterwards(self, undo: Callable[[], object]) -> None:
        """Have `undo` called when the dry run ends."""
        self._undo.append(undo)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Make example tensors, real or fake as the body's are, without recording that."""
        with (
            unobserved(),
            _torch.untraced(),
            _torch.without_modes(),
            torch.no_grad(),
            self.fake or contextlib.nullcontext(),
        ):
            yield

    def argument(self, tensor: Tensor) -> Tensor:
        """Return what the body gets in place of an argument, which it may also reach as state."""
        self._check_tensor(tensor)
        alias = tensor.detach()
        var = Variable(f"x{len(self.recording.arguments)}", self._outside(alias))
        self.recording.arguments.append(var)
        self._uncompiled.add(self.storage(alias))  # On another call, arguments may overlap.
        alias = self.example(alias)
        self._variables[id(alias)] = var, alias
        return self._aliases.setdefault(id(tensor), alias)  # The body may ask `x is y`.

    def variable(self, tensor: Tensor) -> Variable:
        """Return a tensor's variable. One that no recorded call made is taken to be state."""
        if id(tensor) not in self._variables:
            with _torch.untraced(), _torch.without_modes():
                self._check_tensor(tensor)
                if isinstance(tensor, FakeTensor) or self.storage(tensor) in self._made:
                    raise refusal(
                        "the function uses a tensor whose making was not seen (by "
                        "nn.Parameter(x), say, or kept from an earlier capture)",
                        "Make parameters outside the function, and results with operators",
                    )
                var = Variable(f"s{len(self.recording.state)}", self._outside(tensor), tensor)
            self.recording.state.append(var)
            self._variables[id(tensor)] = var, tensor
        return self._variables[id(tensor)][0]

    def known(self, tensor: Tensor) -> Variable | None:
        entry = self._variables.get(id(tensor))
        return None if entry is None else entry[0]

    def example(self, tensor: Tensor) -> Tensor:
        """Return the tensor to compute with: without values, a real tensor has a fake twin."""
        return self._fakes.get(id(tensor), (tensor,))[0]

    def storage(self, tensor: Tensor) -> int:
        with _torch.without_modes():
            key = runtime.storage_key(tensor)
        return self._storages.get(key, key)

    def storages_so_far(self) -> set[int]:
        return self._lasting | self._made

    def keep_from_compiler(self, tensor: Tensor) -> None:
        """Run writes to this tensor uncompiled, since the compiler may copy all of it for one."""
        self._uncompiled.add(self.storage(tensor))

    def call(
        self,
        kind: Kind,
        function: Callable[..., Any],
        /,
        *args: Any,
        gives: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Record a call of Python without making it. `gives` has examples of its results."""
        call = Call(
            kind, function, self.to_variables(args), self.to_variables(kwargs), self._bind(gives)
        )
        self.recording.calls.append(call)
        return gives

    def opaque(self) -> Variable:
        """Return a variable for a result that operators never see."""
        self._count += 1
        return Variable(f"v{self._count}", None)

    def to_variables(self, value: Any) -> Any:
        return _nest.transform(value, lambda x: self.variable(x) if isinstance(x, Tensor) else x)

    def _outside(self, tensor: Tensor) -> TensorMeta:
        if tensor.is_neg():
            raise refusal(
                "a tensor is negated lazily, as `z.conj().imag` is, which a graph would miss",
                "Use tensor.resolve_neg()",
            )
        meta = TensorMeta(tensor, self.storage(tensor))
        self._lasting.add(meta.storage)
        if self.fake is not None:
            with self.aside():
                twin = meta.empty()
            self._fakes[id(tensor)] = twin, tensor
            self._storages[runtime.storage_key(twin)] = meta.storage
        return meta

    def _bind(self, results: Any) -> Any:
        def bind(result: Any) -> Variable | None:
            if not isinstance(result, Tensor):
                return result if isinstance(result, Variable) else None
            if id(result) in self._variables:  # An operator in place returns its argument.
                return None
            self._check_tensor(result)
            var = self.opaque()
            var.meta = TensorMeta(result, self.storage(result))
            if var.meta.storage not in self._lasting:
                self._made.add(var.meta.storage)
            self._variables[id(result)] = var, result
            return var

        with _torch.untraced(), _torch.without_modes():
            return _nest.transform(results, bind)

    def _check_tensor(self, tensor: Tensor) -> None:
        if is_lazy(tensor):
            raise refusal("a lazy module has no parameters yet", "Call it once beforehand")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise refusal(
                "the function computes with a sparse or nested tensor, whose size varies",
                "Look rows up with Embedding, EmbeddingBag or leanstep.gather, straight from "
                "the parameter. Change their gradients with leanstep.optim's clipping or in a "
                "GradManager callback",
            )
        if tracing.is_transformed(tensor):
            raise refusal(
                "the function uses a transform from torch.func",
                "Use torch.autograd.grad, or leave this step untraced",
            )
        kind = type(tensor)
        is_known = kind is FakeTensor or isinstance(tensor, Weight)
        if not is_known and (not _torch.is_ordinary(tensor) or _torch.overrides_functions(kind)):
            raise refusal(
                f"the function uses a {kind.__name__}, which has operators of its own",
                "Use plain tensors, or leave this step untraced",
            )

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with unobserved(), _torch.without_modes():
            if func.namespace in ("prim", "profiler"):
                return func(*args, **(kwargs or {}))
            if func is aten.lift_fresh.default:  # A literal: each call gets a copy to write to.
                copy = self._record(aten.clone.default, tuple(args), {})
                if not args[0].untyped_storage().resizable():
                    self._from_numpy.add(self.storage(copy))
                return copy
            return self._record(func, tuple(args), kwargs or {})

    def _record(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = _torch.named_arguments(func, args, kwargs)
        self._check_operator(func, named)
        call = Call(Kind.OPERATOR, func, self.to_variables(args), self.to_variables(kwargs))
        written = list(_nest.tensors_in(tracing.written_values(func, named)))
        call.writes = frozenset(map(self.storage, written))
        for tensor in written:
            self._before_write(func, tensor)
        random = Tag.nondeterministic_seeded in func.tags
        generator = named.get("generator")
        if random:
            self.draws.note_draw()
        result = self._run(func, args, kwargs)
        if result is not None and isinstance(result, arguments.PLAIN) and not written:
            if func.namespace != "aten":
                raise value_read(f"in {func}")
            return result  # A fact about dtypes or shapes: torch tags those that are about values.
        call.results = self._bind(result)
        call.pinned = random or bool(written) or not call.outputs or func.namespace != "aten"
        if generator is not None or call.writes & self._uncompiled or not (call.outputs or written):
            call.kind = Kind.EFFECT
        if "as_strided" in func.name() and self.storage(args[0]) in self._lasting:
            call.kind = Kind.EFFECT  # The compiler takes its inputs to start their storages.
        if Tag.inplace_view in func.tags:
            self._reshaped(call, written[0])
        self.recording.calls.append(call)
        if func.namespace != "aten":  # Only torch's own operators say when their shapes vary.
            for tensor in _nest.tensors_in(result):
                self.call(Kind.EFFECT, runtime.check_shape, str(func), tensor, tuple(tensor.shape))
        return result

    def _run(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.fake is None:
            return self.draws.run(func, args, kwargs)
        originals = {id(self.example(x)): x for x in _nest.tensors_in((args, kwargs))}
        args, kwargs = _nest.transform((args, kwargs), self.example)
        with self.fake:
            result = func(*args, **kwargs)
        return _nest.transform(result, lambda x: originals.get(id(x), x))

    def _reshaped(self, call: Call, tensor: Tensor) -> None:
        """Give a tensor whose shape was changed in place a new variable, with its new shape."""
        del self._variables[id(tensor)]
        call.results = self._bind(tensor)

    def _before_write(self, func: Operator, tensor: Tensor) -> None:
        var = self.variable(tensor)
        if Tag.inplace_view in func.tags:
            if var.state is not None or var in self.recording.arguments:
                raise refusal(
                    f"{func} changes the shape of an argument or of state in place",
                    "Use the form without the underscore",
                )
        elif self.storage(tensor) in self._from_numpy:
            raise refusal(
                f"{func} writes to a NumPy array, which a graph would leave as it was",
                "Call torch.from_numpy outside the function, or clone its result",
            )
        elif self.fake is None and self.storage(tensor) in self._lasting:
            target, saved = tensor.detach(), tensor.detach().clone()
            self._undo.append(lambda: target.copy_(saved))

    def _check_operator(self, func: Operator, named: dict[str, Any]) -> None:
        if "c10d" in func.namespace:
            raise refusal(
                f"the function communicates between processes ({func})",
                "Do that in a GradManager callback, which runs on every call, or outside",
            )
        if Tag.data_dependent_output in func.tags:
            raise value_read(f"in {func}")
        has_offset = "as_strided" in func.name() and named.get("storage_offset") is not None
        if has_offset and self.storage(named["self"]) in storages_of(self.recording.arguments):
            raise refusal(
                f"{func} is given an offset into an argument's storage, where the next "
                "call's argument may lie elsewhere",
                "Slice the argument first, and leave the offset out",
            )
        if func is aten.index.Tensor:
            varies = any(
                i.dtype in (torch.bool, torch.uint8) for i in _nest.tensors_in(named["indices"])
            )
        else:
            varies = Tag.dynamic_output_shape in func.tags and named.get("output_size") is None
        if varies:
            raise refusal(
                f"the shape of the result of {func} depends on a tensor's values",
                "Keep the shape and mask with torch.where, or select outside the function",
                ValueNeeded,
            )
