"""Rehearsing a body: it runs once, is written on a tape, and leaves everything as it was.

No step is taken until the whole body has been seen, so a refusal never comes too late.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from leanstep import _nest
from leanstep._trace import arguments, internals, reads, runtime
from leanstep._trace.backward import Gradients
from leanstep._trace.draws import seeding
from leanstep._trace.lines import Lines
from leanstep._trace.lookups import Lookups
from leanstep._trace.objects import Objects
from leanstep._trace.places import Outcome
from leanstep._trace.recorder import Recorder
from leanstep._trace.refusal import refusal, value_read
from leanstep._trace.tape import Kind, Slot
from leanstep._trace.watch import Watch
from leanstep.optim import clip_grad_norm_, clip_grad_value_

_CONVERSIONS = tuple(
    getattr(Tensor, name) for name in ("to", "long", "int", "float", "cpu", "cuda", "contiguous")
)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_DATA: Any = Tensor.data
_REQUIRES_GRAD: Any = Tensor.requires_grad


class _Active(threading.local):
    capture: "Capture | None" = None


active = _Active()


class NeedsValues(BaseException):
    """Asks for the capture to be made again, on real tensors. The body must not catch it."""


class Capture(TorchFunctionMode):
    """One rehearsal.

    Attributes:
        fixed: The arguments on whose shapes the tape depends.
        reusable: Whether the tape is good for more than the present call.
    """

    def __init__(self, *, values: bool) -> None:
        super().__init__()
        self.recorder = Recorder(values=values)
        self.watch = Watch(self.recorder.refuse)
        self.gradients = Gradients(self.recorder, self.watch, self)
        self.fixed: set[Slot | None] = set()
        self.reusable = True
        self._tensor_attributes: set[str] = set()
        self._objects = Objects(self.recorder, self.gradients, self.watch)
        self._lookups = Lookups(self.recorder, self.gradients, self._fix)
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.backward: self._tensor_backward,
            torch.autograd.backward: self._backward,
            clip_grad_norm_: self._clip_norm,
            clip_grad_value_: self._clip_value,
            _DATA.__set__: self._set_data,
            _REQUIRES_GRAD.__get__: self._get_requires_grad,
            _REQUIRES_GRAD.__set__: self._set_requires_grad,
            Tensor.requires_grad_: self._set_requires_grad,
            Tensor.retain_grad: self._retain_grad,
        }
        for attribute in internals.GRAD_ATTRIBUTES:
            self._handlers[attribute.__get__] = self.gradients.get
            self._handlers[attribute.__set__] = self.gradients.set
            self._handlers[attribute.__delete__] = self.gradients.set

    def rehearse(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Outcome:
        """Fill the tape from one call of `function`. If that fails, leave no mark."""
        recorder, switches = self.recorder, _switches()
        self.watch.follow(function, *arguments.reachable((args, kwargs)))
        args, kwargs = _nest.transform((args, kwargs), self._argument)
        given = arguments.identities((args, kwargs))
        active.capture = self
        torch.clear_autocast_cache()  # A cast made earlier would pass for a constant.
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),
                self._objects.reporting(),
                recorder.rehearsing(),
                self,
            ):
                result = Lines(self.watch, recorder.draws).run(function, args, kwargs)
            if recorder.refused is not None:
                raise recorder.refused
            if arguments.identities((args, kwargs)) != given:
                raise refusal(
                    "the function changes a list, dict or dataclass among its arguments, and the "
                    "caller would never see that",
                    "Change a copy, as in `batch = dict(batch)`, and return what the caller needs",
                )
            recorder.tape.result = _nest.transform(result, self._result)
            self._check_aftermath()
            self._check_draws()
            if _switches() != switches:
                self.watch.cannot_follow("a switch of torch's that is left flipped")
            for name in self._tensor_attributes & self.watch.names.used:
                self.watch.cannot_follow(f"`{name}` (an attribute of a tensor that is passed in)")
            return self.watch.outcome()
        except BaseException:
            self.undo()
            raise
        finally:
            active.capture = None
            torch.clear_autocast_cache()

    def close(self) -> None:
        """Let go of the model and the rehearsal's tensors now.

        The parts refer to each other, and Python may not look for such cycles for many captures.
        """
        for part in (self.recorder, self.gradients, self._lookups, self):
            vars(part).clear()

    def undo(self) -> None:
        """Take back what the body did to Python's state."""
        self.watch.places.undo()
        self._objects.restore_options()

    def warn(self, outcome: Outcome, stacklevel: int) -> None:
        """Name all in which later calls may differ from the function's."""
        problems = []
        if self.watch.unfollowed:
            problems.append(
                f"a graph can't follow {', '.join(self.watch.unfollowed)}. Later calls will keep "
                "what this call saw there, and change nothing there. Use it outside the function, "
                "and pass in what comes from it."
            )
        if outcome.skipped:
            names = ", ".join(f"`{name}`" for name in sorted(outcome.skipped))
            problems.append(
                f"the function counts or logs in {names}, and later calls will not. Do that "
                "outside the function, or count in a tensor with add_."
            )
        try:
            for problem in problems:
                warnings.warn(f"trace: {problem}", RuntimeWarning, stacklevel=stacklevel + 1)
        except RuntimeWarning:  # The user has made it an error.
            self.undo()
            raise

    def _argument(self, value: Any) -> Any:
        if type(value) is not Tensor or value.requires_grad:
            return value
        self._tensor_attributes.update(vars(value))  # Its stand-in lacks them.
        return self.recorder.argument(value)

    def _result(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            slot = self.recorder.slot(value)
            if value.grad_fn is None or self.gradients.targets:
                return slot
            # A forward pass alone. The caller may try to differentiate it, and has to be told.
            gives = self.recorder.opaque()
            return self.recorder.call(Kind.EFFECT, runtime.dead_end, value, gives=gives)
        if not isinstance(value, arguments.PLAIN):
            raise refusal(
                f"the function returns a {type(value).__name__}, which a graph can't make anew",
                "Return tensors, in tuples, lists, dicts, named tuples or dataclasses",
            )
        return value

    def _is_from_tape(self, value: Any) -> bool:
        slots = map(self.recorder.known, _nest.tensors_in(value))
        return any(slot is not None and slot.state is None for slot in slots)

    def _check_aftermath(self) -> None:
        self._objects.check_options()
        for entry in self.watch.places.changes():
            if self._is_from_tape(entry.now):
                raise refusal(
                    f"the function keeps a new tensor in `{entry.name}`, and that assignment would "
                    "happen on the first call only",
                    "Return the tensor, or write it into an existing one with copy_. If it is a "
                    "cache, fill it by one call beforehand",
                )
        for name, added in self.watch.places.additions():
            if self._is_from_tape(added):
                raise refusal(
                    f"the function adds a tensor to `{name}`, which would get the rehearsal's "
                    "tensor and none from later calls",
                    "Return the tensor, and add it outside the function",
                )
        with internals.no_torch_function():
            computed = [
                s for s in self.recorder.tape.state if s.state is not None and s.state.grad_fn
            ]
        if computed and self.gradients.targets:
            raise refusal(
                f"a {computed[0].layout} tensor was computed from parameters outside the function, "
                "where a graph can't send gradients",
                "Compute it inside the function, or detach it",
            )

    def _check_draws(self) -> None:
        """Refuse what only names give away, since no call of a generator's method can be seen."""
        names = self.watch.names
        named = names.methods | names.attributes | names.variables
        given = _nest.leaves([(call.args, call.kwargs) for call in self.recorder.tape.calls])
        if named & {"Generator", "manual_seed", "set_state"} and any(
            isinstance(value, torch.Generator) for value in given
        ):
            raise refusal(
                "the function makes or seeds a torch.Generator, which a graph would not repeat",
                "Make and seed it outside the function",
            )
        if "manual_seed" in names.methods or {"default_generator", "set_state"} <= named:
            raise seeding()
        if self.watch.draws_in_python():
            if self.recorder.draws.python_has_drawn():
                raise refusal(
                    "the function draws from Python's or NumPy's random generator, and a graph "
                    "would keep this call's numbers for ever",
                    "Draw with torch, or draw outside the function and pass a tensor",
                )
            self.watch.cannot_follow("`random`")

    def _fix(self, value: Any) -> None:
        self.fixed.update(map(self.recorder.known, _nest.tensors_in(value)))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not internals.is_dispatch_watched():  # Our own work, or printing.
            return func(*args, **kwargs)
        if func in self._handlers:
            return self._handlers[func](*args, **kwargs)
        if how := reads.how_it_reads(func, args, kwargs):
            return self._read_value(func, how, args)
        if func in self._lookups.handlers:
            result = self._lookups.handlers[func](*args, **kwargs)
            return func(*args, **kwargs) if result is None else result
        # cuDNN reaches a recurrent layer's weights by their addresses, which a tape can't follow.
        with internals.no_cudnn() if func in _RECURRENT else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if func not in _CONVERSIONS or result is not args[0]:
            self._fix((args, kwargs))
        return result

    def _read_value(self, func: Any, how: str, args: Sequence[Any]) -> bool:
        quantizer = self._objects.asking if func is Tensor.__bool__ else None
        if quantizer is None:
            self.recorder.refuse(value_read(how))
        if self.recorder.fake is not None:
            raise NeedsValues
        with self.recorder.aside():
            answer = bool(args[0])
        self.reusable &= answer
        self.watch.places.settle(vars(quantizer))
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
            self.recorder.refuse(
                refusal(
                    "backward(create_graph=True) would leave a graph in .grad",
                    "Use torch.autograd.grad(..., create_graph=True)",
                )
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

    def _get_requires_grad(self, tensor: Tensor) -> bool:
        if isinstance(tensor, torch.nn.Parameter):  # State's traits are among the conditions.
            self.recorder.slot(tensor)
        return tensor.requires_grad

    def _set_requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        recorder = self.recorder
        if recorder.slot(tensor).state is not None:  # It is frozen or thawed for later calls too.
            recorder.afterwards(functools.partial(tensor.requires_grad_, tensor.requires_grad))
            recorder.call(Kind.EFFECT, Tensor.requires_grad_, tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)

    def _set_data(self, *_: Any) -> None:
        self.recorder.refuse(
            refusal("the function assigns to a tensor's .data", "Use tensor.data.copy_(new)")
        )

    def _retain_grad(self, *_: Any) -> None:
        self.recorder.refuse(
            refusal("the function calls retain_grad", "Ask torch.autograd.grad for that gradient")
        )


def _switches() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.get_default_dtype(), internals.is_autocasting()


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
