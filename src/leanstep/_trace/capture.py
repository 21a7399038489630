"""A body's dry run: it runs once, is written in a recording, and leaves everything as it was.

No step is taken until the whole body has been seen, so a refusal never comes too late.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from leanstep import _nest, _torch
from leanstep._frames import frames, module_of
from leanstep._torch import tracing
from leanstep._trace import arguments, reads, runtime
from leanstep._trace.backward import Gradients
from leanstep._trace.custom import Operators, placeholder_storages
from leanstep._trace.exposure import Exposure, tensors_under
from leanstep._trace.guards import Contents
from leanstep._trace.lines import Lines, unobserved
from leanstep._trace.lookups import Lookups
from leanstep._trace.names import Names
from leanstep._trace.objects import Objects
from leanstep._trace.queries import TensorQueries
from leanstep._trace.recorder import OperatorRecorder
from leanstep._trace.recording import Kind, Variable, storages_of
from leanstep._trace.refusal import TraceError, active, refusal, value_read
from leanstep._trace.snapshot import Outcome
from leanstep._trace.switches import Switches
from leanstep._trace.watch import Watch
from leanstep.optim import clip_grad_norm_, clip_grad_value_

_CONVERSIONS = tuple(
    getattr(Tensor, name) for name in ("to", "long", "int", "float", "cpu", "cuda", "contiguous")
)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_DATA: Any = Tensor.data
_REQUIRES_GRAD: Any = Tensor.requires_grad


class NeedsValues(BaseException):
    """Asks for the capture to be made again, on real tensors. The body must not catch it."""


class NeedsUnaliasedArguments(BaseException):
    """Asks for the capture to be made again, with no stand-ins for the tensors in `args`."""


class Capture(TorchFunctionMode):
    """One dry run.

    Attributes:
        fixed: The arguments on whose shapes the recording depends.
        known: What the body has learnt of tensors, once it has been captured.
        refused: The first refusal.
        reusable: Whether the recording is good for more than the present call.
    """

    def __init__(self, *, values: bool, unaliased: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.recorder = OperatorRecorder(values=values)
        self.recorder.draws = self.operators = Operators(self.recorder)
        self.watch = Watch()
        self.switches = Switches(self.recorder.recording)
        self.gradients = Gradients(self.recorder, self.watch, self)
        self.fixed: set[Variable | None] = set()
        self.reusable = True
        self.refused: TraceError | None = None
        self._queries, self._exposure = (
            TensorQueries(self.recorder, unaliased),
            Exposure(self.watch),
        )
        self._lines = Lines(self.watch, self._exposure, self.operators)
        self._objects = Objects(self.recorder, self.gradients, self.watch)
        self._lookups = Lookups(self.recorder, self.gradients, self._fix)
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.backward: self._tensor_backward,
            torch.autograd.backward: self._backward,
            clip_grad_norm_: self._clip_norm,
            clip_grad_value_: self._clip_value,
            _DATA.__set__: self._set_data,
            _REQUIRES_GRAD.__set__: self._set_requires_grad,
            Tensor.requires_grad_: self._set_requires_grad,
            Tensor.retain_grad: self._retain_grad,
        }
        for attribute in tracing.GRAD_ATTRIBUTES:
            self._handlers[attribute.__get__] = self.gradients.get
            self._handlers[attribute.__set__] = self.gradients.set
            self._handlers[attribute.__delete__] = self.gradients.set

    def dry_run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Outcome:
        """Fill the recording from one call of `function`. If that fails, leave no mark."""
        recorder, watch = self.recorder, self.watch
        for mode in tracing.foreign_function_modes():
            raise refusal(
                f"the call is made under a {type(mode).__name__}, which would see other functions",
                "Enter that mode inside the function",
            )
        watch.follow(Tensor, function, *arguments.reachable((args, kwargs)))
        args, kwargs = _nest.transform((args, kwargs), self._argument)
        given = arguments.identities((args, kwargs))
        active.capture = self
        torch.clear_autocast_cache()  # A cast made earlier would pass for a constant.
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),
                self._objects.reporting(),
                recorder.intercepting(),
                self,
            ):
                result = self._lines.run(function, args, kwargs)
            if self.refused is not None:
                raise self.refused
            kept = watch.tensors_told_apart()
            if wrongly_aliased := self._queries.wrongly_aliased(kept):
                raise NeedsUnaliasedArguments(*wrongly_aliased)
            if arguments.identities((args, kwargs)) != given:
                raise refusal(
                    "the function changes a list, dict or dataclass among its arguments, and the "
                    "caller would never see that",
                    "Change a copy, as in `batch = dict(batch)`, and return what the caller needs",
                )
            recorder.recording.result = _nest.transform(result, self._result)
            self._check_aftermath()
            self._check_caches()
            self.operators.check(watch, recorder.recording)
            self.fixed.update(*(call.inputs for call in self.switches.finish()))
            names = watch.names.attributes | watch.names.methods
            self.known = self._queries.known(None if self._exposure.of_tensors else names, kept)
            return watch.outcome()
        except BaseException:
            self.undo()
            raise
        finally:
            active.capture = None
            torch.clear_autocast_cache()

    def close(self) -> None:
        """Let go of the model and the dry run's tensors now.

        The parts refer to each other, and Python may not look for such cycles for many captures.
        """
        for part in (self.recorder, self.gradients, self._lookups, self):
            vars(part).clear()

    def undo(self) -> None:
        """Take back what the body did to Python's state."""
        self.watch.snapshot.undo()
        self._objects.restore_options()
        self.switches.undo()
        for cache, _, added in self.watch.snapshot.cached():
            if self._made_in(added):
                cache.cache_clear()

    def warn(self, outcome: Outcome, stacklevel: int) -> None:
        """Name the counters and logs that later calls leave alone."""
        if not outcome.skipped:
            return
        names = ", ".join(f"`{name}`" for name in sorted(outcome.skipped))
        try:
            warnings.warn(
                f"trace: the function counts or logs in {names}, and later calls will not. Do that "
                "outside the function, or count in a tensor with add_.",
                RuntimeWarning,
                stacklevel=stacklevel + 1,
            )
        except RuntimeWarning:  # The user has made it an error.
            self.undo()
            raise

    def _argument(self, value: Any) -> Any:
        if not arguments.is_data(value):
            return value
        for name, attribute in vars(value).items():
            self.watch.follow(attribute, name=name)
        return self._queries.stand_in(value)

    def _result(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            var = self.recorder.variable(value)
            if var.state is None:
                self._queries.check_attributes(value)
            if value.grad_fn is None or (self.gradients.targets and tracing.is_spent(value)):
                return var
            # The caller may try to differentiate this result, which must raise.
            gives = self.recorder.opaque()
            return self.recorder.call(Kind.EFFECT, runtime.refuse_backward, value, gives=gives)
        if not isinstance(value, arguments.PLAIN):
            raise refusal(
                f"the function returns a {type(value).__name__}, which a graph can't make anew",
                "Return tensors, in tuples, lists, dicts, named tuples or dataclasses",
            )
        return value

    def _made_in(self, value: Any) -> list[Variable]:
        """Return the variables of the dry run's own tensors that a value holds."""
        variables = map(self.recorder.known, tensors_under(value, self.watch))
        return [var for var in variables if var is not None and var.state is None]

    def _check_aftermath(self) -> None:
        self._objects.check_options()
        for entry in self.watch.snapshot.changes():
            if not isinstance(entry.container, Contents) and self._made_in(entry.now):
                raise refusal(
                    f"the function keeps a new tensor in `{entry.name}`, and that assignment would "
                    "happen on the first call only",
                    "Return the tensor, or write it into an existing one with copy_. If it is a "
                    "cache, fill it by one call beforehand",
                )
        for name, added in self.watch.snapshot.additions():
            if self._made_in(added):
                raise refusal(
                    f"the function adds a tensor to `{name}`, which would get the dry run's "
                    "tensor and none from later calls",
                    "Return the tensor, and add it outside the function",
                )
        with _torch.without_modes():
            computed = [
                s for s in self.recorder.recording.state if s.state is not None and s.state.grad_fn
            ]
        if computed and self.gradients.targets:
            raise refusal(
                f"a {computed[0].meta} tensor was computed from parameters outside the function, "
                "where a graph can't send gradients",
                "Compute it inside the function, or detach it",
            )

    def _check_caches(self) -> None:
        """Leave only true values in an `lru_cache`, which the next capture then takes for state."""
        for _, name, added in self.watch.snapshot.cached():
            if not (variables := self._made_in(added)):
                continue
            if self.recorder.fake is not None:
                raise NeedsValues
            if placeholder_storages(self.recorder.recording).intersection(storages_of(variables)):
                raise refusal(
                    f"`{name}` would keep a tensor that comes from gradients or stepped weights, "
                    "which a capture doesn't have",
                    "Fill the cache outside the function",
                )
            self.reusable = False

    def _fix(self, value: Any) -> None:
        self.fixed.update(map(self.recorder.known, _nest.tensors_in(value)))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _torch.is_dispatch_watched():  # The call comes from leanstep or from printing.
            return func(*args, **kwargs)
        self.switches.note()
        if (line := self._calling_line()) is not None:
            self._watch_method(getattr(func, "__name__", ""))
        if func in self._handlers:
            return self._handlers[func](*args, **kwargs)
        if how := reads.how_it_reads(func, args, kwargs):
            return self._read_value(func, how, args)
        if func in self._lookups.handlers:
            result = self._lookups.handlers[func](*args, **kwargs)
            return func(*args, **kwargs) if result is None else result
        if func in _RECURRENT:
            self._check_recurrent(args)
        with tracing.no_fused_recurrence() if func in _RECURRENT else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if func not in _CONVERSIONS or result is not args[0]:
            self._fix((args, kwargs))
        self._queries.given((args, kwargs))
        if isinstance(result, Tensor) and func != tracing.GET_BASE:
            return result
        if func is Tensor.__repr__ and line and not line.logs:
            raise value_read("by making text of it")
        with unobserved():
            return self._queries.answer(func, args, kwargs, result, is_users=line is not None)

    def _calling_line(self) -> Names | None:
        """Return the names on the line that has called a torch function, if that is followed."""
        callers = (f for f in frames(sys._getframe(2)) if module_of(f) not in tracing.PASSING_ON)
        return self._lines.line_of(next(callers, None))

    def _watch_method(self, name: str) -> None:
        """Make the graph depend on each `Tensor` method that may have led to function `name`."""
        stem = name.strip("_")
        stem = {"div": "truediv", "remainder": "mod"}.get(stem, stem)
        with unobserved():
            for method in (name, f"__{stem}__", f"__r{stem}__", f"__i{stem}__"):
                if hasattr(Tensor, method):
                    self.watch.attribute(Tensor, method, optional=True)
            self.watch.follow()

    def _check_recurrent(self, args: Sequence[Any]) -> None:
        layers, dropout, training = args[4:7]
        if args[0].is_cuda and torch.backends.cudnn.enabled and training and dropout and layers > 1:
            raise refusal(
                f"a recurrent layer has dropout={dropout}, for which a graph can't draw "
                "cuDNN's random numbers",
                "Stack single layers with nn.Dropout between them",
            )

    def _read_value(self, func: Any, how: str, args: Sequence[Any]) -> bool:
        quantizer = self._objects.asking if func is Tensor.__bool__ else None
        if quantizer is None:
            raise value_read(how)
        if self.recorder.fake is not None:
            raise NeedsValues
        with self.recorder.aside():
            answer = bool(args[0])
        self.reusable &= answer
        self.watch.snapshot.settle(vars(quantizer))
        return answer

    def _tensor_backward(self, tensor: Tensor, gradient: Any = None, **options: Any) -> None:
        self._backward(tensor, gradient, **options)

    def _backward(
        self,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        if create_graph:
            raise refusal(
                "backward(create_graph=True) would leave a graph in .grad",
                "Use torch.autograd.grad(..., create_graph=True)",
            )
        roots = _nest.leaves(tensors)
        seeds = [None] * len(roots) if grad_tensors is None else _nest.leaves(grad_tensors)
        leaves = None if inputs is None else _listed(inputs)
        self.gradients.backward(roots, seeds, leaves, {}, retain_graph=bool(retain_graph))

    def _clip_norm(self, parameters: Any, *options: Any) -> Tensor:
        params = _listed(parameters)
        real = [p.dtype.to_real() for p in params if p.requires_grad] or [torch.get_default_dtype()]
        dtype = max(real, key=lambda dtype: dtype.itemsize)
        device = params[0].device if params else torch.device("cpu")

        def clip_norm(*args: Any) -> Tensor:
            return clip_grad_norm_(*args).to(device, dtype)

        with self.recorder.aside():
            norm = torch.full((), torch.nan, dtype=dtype, device=device)
        return self.recorder.call(Kind.EFFECT, clip_norm, params, *options, gives=norm)

    def _clip_value(self, parameters: Any, *options: Any) -> None:
        self.recorder.call(Kind.EFFECT, clip_grad_value_, _listed(parameters), *options)

    def _set_requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        recorder = self.recorder
        if recorder.variable(tensor).state is not None:  # Later calls set it too.
            recorder.afterwards(functools.partial(tensor.requires_grad_, tensor.requires_grad))
            recorder.call(Kind.EFFECT, Tensor.requires_grad_, tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)

    def _set_data(self, *_: Any) -> None:
        raise refusal("the function assigns to a tensor's .data", "Use tensor.data.copy_(new)")

    def _retain_grad(self, *_: Any) -> None:
        raise refusal("the function calls retain_grad", "Ask torch.autograd.grad for that gradient")


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
