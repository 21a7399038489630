"""Backward passes and `.grad` in a traced body, which leave the real `.grad` alone."""

import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from leanstep import _torch
from leanstep._tables.gradient_hooks import users_accumulation_hooks
from leanstep._torch import tracing
from leanstep._trace import runtime
from leanstep._trace.recorder import OperatorRecorder
from leanstep._trace.recording import Kind, Variable
from leanstep._trace.refusal import refusal
from leanstep._trace.watch import Watch


class Form(enum.Enum):
    NONE = enum.auto()
    DENSE = enum.auto()
    SPARSE = enum.auto()


def form_of(tensor: Tensor) -> Form:
    with _torch.without_modes():
        grad = tensor.grad
    return Form.NONE if grad is None else Form.SPARSE if runtime.lists_rows(grad) else Form.DENSE


def _leaves_under(roots: Sequence[Tensor]) -> list[Tensor]:
    below = [node.variable for node in tracing.nodes_under(roots) if hasattr(node, "variable")]
    return [root for root in roots if root.is_leaf and root.requires_grad] + below


class Gradients:
    """Follows what each `.grad` would be, and records the calls that make it so.

    Attributes:
        assumed: The form that a `.grad` had on entry, wherever the body has depended on it.
        targets: The tensors that were given gradients.
    """

    def __init__(self, recorder: OperatorRecorder, watch: Watch, mode: TorchFunctionMode) -> None:
        self._recorder, self._watch, self._mode = recorder, watch, mode
        self.assumed: list[tuple[Tensor, Form]] = []
        self.targets: dict[int, Tensor] = {}
        self._forms: dict[int, Form] = {}
        self._latest: dict[int, Tensor] = {}  # values to show a body that reads `.grad`
        self._handed_out: dict[int, Tensor] = {}
        self._deferred: list[tuple[Tensor, Callable[[], Variable]]] | None = None
        self._taken: set[int] = set()

    def backward(
        self,
        roots: Sequence[Tensor],
        seeds: Sequence[Tensor | None],
        leaves: Iterable[Tensor] | None,
        callbacks: Mapping[int, Sequence[runtime.Callback]],
        *,
        retain_graph: bool = False,
    ) -> None:
        """Record a backward pass into `leaves`, by default all that it reaches."""
        recorder = self._recorder
        chosen = _leaves_under(roots) if leaves is None else leaves
        targets = list({id(leaf): leaf for leaf in chosen}.values())
        self._watch.follow(*(hook for target in targets for hook in _torch.gradient_hooks(target)))
        self._taken, self._deferred = recorder.storages_so_far(), []
        try:
            grads = tracing.differentiate(
                roots, seeds, targets, retain_graph=retain_graph, mode=self._mode
            )
            deferred = self._deferred
        finally:
            self._deferred = None
        dense = {
            id(target): self.claim(grad, target)
            for target, grad in zip(targets, grads, strict=True)
            if grad is not None
        }
        totals: dict[int, Tensor | Variable] = dict(dense)
        wanted = set(map(id, targets))
        for table, make in deferred:
            if id(table) in wanted:
                totals[id(table)] = self._plus(totals.get(id(table)), make())
        reached = [target for target in targets if id(target) in totals]
        for target in reached:
            key = id(target)
            self._note(target, dense.get(key))
            if chain := callbacks.get(key):
                apply = functools.partial(runtime.apply_callbacks, callbacks=tuple(chain))
                args = (apply, target, totals[key])
                totals[key] = recorder.call(Kind.EFFECT, *args, gives=recorder.opaque())
        recorder.call(Kind.EFFECT, runtime.accumulate, reached, [totals[id(t)] for t in reached])

    def _plus(self, total: Tensor | Variable | None, part: Variable) -> Variable:
        if total is None:
            return part
        recorder = self._recorder
        return recorder.call(Kind.EFFECT, runtime.add, total, part, gives=recorder.opaque())

    def _note(self, target: Tensor, dense: Tensor | None) -> None:
        key = id(target)
        if users_accumulation_hooks(target):
            raise refusal(
                f"a tensor of shape {tuple(target.shape)} has a post-accumulate-grad hook",
                "Use a GradManager callback, which runs on every call",
            )
        self.targets[key] = target
        self._recorder.recording.holders.add(self._recorder.variable(target))
        if dense is not None:
            self._forms[key], self._latest[key] = Form.DENSE, dense
        elif self._forms.get(key) is not Form.DENSE:
            self._forms[key] = Form.SPARSE

    def claim(self, grad: Tensor, like: Tensor) -> Tensor:
        """Return `grad`, or a copy if it shares memory or isn't laid out as `like` is."""
        self._recorder.variable(like)  # It may be the backward pass's root, which has none yet.
        storage = self._recorder.storage(grad)
        if storage in self._taken or grad.stride() != like.stride():
            with self._recorder.aside():
                stride = torch.empty_like(self._recorder.example(like), device="meta").stride()
            return grad.new_empty_strided(grad.shape, stride).copy_(grad)
        self._taken.add(storage)
        return grad

    def defer(self, table: Tensor, make: Callable[[], Variable]) -> None:
        """Have `make` record a part of a table's sparse gradient, once the pass is over."""
        if self._deferred is None:
            raise refusal(
                "torch.autograd.grad is asked for a sparse gradient",
                "Use backward, and change the gradient in a GradManager callback",
            )
        if _torch.gradient_hooks(table):
            raise refusal(
                f"a table of shape {tuple(table.shape)} has a hook on its sparse gradient",
                "Use a GradManager callback, which runs on every call",
            )
        self._deferred.append((table, make))

    def clear(self, tensors: list[Tensor], *, set_to_none: bool = True) -> None:
        self._recorder.recording.holders.update(map(self._recorder.variable, tensors))
        function = runtime.clear_grads if set_to_none else runtime.zero_grads
        self._recorder.call(Kind.EFFECT, function, tensors)
        if set_to_none:
            self.forget(tensors)

    def forget(self, tensors: list[Tensor]) -> None:
        """Note that a recorded call sets these tensors' `.grad` to None."""
        for key in map(id, tensors):
            self._forms[key] = Form.NONE
            self._handed_out.pop(key, None)

    def set(self, tensor: Tensor, grad: Tensor | None = None) -> None:
        if grad is None:
            self.clear([tensor])
        elif grad is not self._handed_out.get(id(tensor)):
            self._recorder.recording.holders.add(self._recorder.variable(tensor))
            self._recorder.call(Kind.EFFECT, runtime.set_grad, tensor, grad)
            self._forms[id(tensor)], self._handed_out[id(tensor)] = Form.DENSE, grad

    def get(self, tensor: Tensor) -> Tensor | None:
        recorder, key = self._recorder, id(tensor)
        recorder.variable(tensor)
        if key not in self._forms:
            self._forms[key] = form_of(tensor)
            if recorder.variable(tensor).state is not None:
                self.assumed.append((tensor, self._forms[key]))
        if self._forms[key] is Form.NONE:
            return None
        if self._forms[key] is Form.SPARSE:
            raise refusal(
                f"the function reads the sparse .grad of a table of shape "
                f"{tuple(tensor.shape)}, whose size varies",
                "Clip with leanstep.optim.clip_grad_norm_ or clip_grad_value_, change it in a "
                "GradManager callback, or read it after the call",
            )
        if key not in self._handed_out:
            with recorder.aside():
                grad = torch.zeros_like(recorder.example(tensor))
                if key in self._latest:
                    grad.copy_(self._latest[key])
                stride = grad.stride()
            recorder.call(Kind.EFFECT, runtime.get_grad, tensor, stride, gives=grad)
            self._handed_out[key] = grad
        return self._handed_out[key]
