"""`GradManager`: which tensors get gradients, and what is done to those on the way."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, final

import torch
from torch import Tensor, nn

from leanstep._trace import runtime
from leanstep._trace.capture import Capture
from leanstep._trace.refusal import active
from leanstep._trace.runtime import Callback


class _Attached(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    callbacks: tuple[Callback, ...]


def _listed(caller: str, name: str, value: Any) -> list[Any]:
    if isinstance(value, Tensor) or value is None:
        return [value]
    if isinstance(value, nn.Module) or not isinstance(value, Iterable):
        hint = "model.parameters()" if isinstance(value, nn.Module) else "a tensor, or several"
        raise TypeError(f"GradManager.{caller}: {name} is a {type(value).__name__}. Pass {hint}.")
    return list(value)


@final
class GradManager:
    """Computes gradients for the tensors attached to it, and for no others.

    Attach the parameters once. Then, for each step, run the forward pass in a recording and call
    `backward`. Gradients accumulate in `.grad`, and sparse ones stay sparse. The interface
    follows MegEngine's class of the same name; the work is done by torch's autograd.

    Examples:
        >>> import torch, leanstep
        >>> w, other = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2))
        >>> gm = leanstep.GradManager().attach(w, callbacks=lambda tensor, grad: grad / 2)
        >>> with gm:
        ...     gm.backward((3 * w * other).sum())
        >>> w.grad, other.grad
        (tensor([1.5000, 1.5000]), None)
    """

    def __init__(self) -> None:
        self._attached: dict[int, _Attached] = {}
        self._version = 0  # of what is attached, for traced functions to watch
        self._recording = False
        self._grad_was_enabled = True

    def attach(
        self,
        tensors: Tensor | Iterable[Tensor],
        callbacks: Callback | Iterable[Callback] | None = None,
    ) -> Self:
        """Have `backward` compute these tensors' gradients, and return the manager.

        Attaching a tensor again adds to its callbacks. The manager keeps no tensor alive.

        Args:
            tensors: One or several. A plain tensor is made to require a gradient. A frozen
                `nn.Parameter` stays frozen, and gets gradients once it is thawed.
            callbacks: Functions from `(tensor, grad)` to a gradient of the same shape and dtype.
                They are applied in order to each new gradient, before it is added to `.grad`.
        """
        listed = _listed("attach", "tensors", tensors)
        chain = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
        for callback in () if callbacks is None else chain:
            if not callable(callback):
                raise TypeError(
                    f"GradManager.attach: the callback {callback!r} can't be called. Pass "
                    "functions from (tensor, grad) to a gradient."
                )
        for tensor in listed:
            if not isinstance(tensor, Tensor) or not (
                tensor.is_floating_point() or tensor.is_complex()
            ):
                found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
                raise TypeError(
                    f"GradManager.attach: a {found} has no gradient. Pass floating-point tensors, "
                    "such as model.parameters(). Nothing was attached."
                )
        added = tuple(callback for callback in chain if callback is not None)
        capture = self._watched(attaching=True)
        for key, tensor in {id(tensor): tensor for tensor in listed}.items():
            if not isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                tensor.requires_grad_()
            held = self._attached.get(key)
            earlier = held.callbacks if held is not None and held.tensor() is tensor else ()
            self._attached[key] = _Attached(weakref.ref(tensor), earlier + added)
            lasting = capture is None or capture.recorder.variable(tensor).state is not None
            if lasting and (added or held is None or held.tensor() is not tensor):
                self._version += 1
                if capture is not None and added:
                    capture.reusable = False  # Each call has one more callback than the last.
        return self

    def record(self) -> None:
        """Start a recording, as `with gm:` does. It turns gradients on, even under `no_grad`."""
        self._watched()
        if self._recording:
            raise RuntimeError(
                "GradManager.record: it is recording already. End that with backward() or "
                "release() first."
            )
        self._recording, self._grad_was_enabled = True, torch.is_grad_enabled()
        torch.set_grad_enabled(True)

    def release(self) -> None:
        """End the recording, if there is one, without computing gradients."""
        self._watched()
        if self._recording:
            self._recording = False
            torch.set_grad_enabled(self._grad_was_enabled)

    def backward(
        self,
        y: Tensor | Sequence[Tensor] | None = None,
        dy: Tensor | Sequence[Tensor | None] | None = None,
    ) -> None:
        """Add to each attached tensor's `.grad`, then end the recording and free it.

        A tensor on which `y` doesn't depend is left alone.

        Args:
            y: What to differentiate: one tensor, or several whose gradients are summed.
            dy: The gradient of each `y`, in its shape. For a single number it defaults to 1.
        """
        capture = self._watched()
        if not self._recording:
            raise RuntimeError(
                "GradManager.backward: nothing is being recorded, and each backward ends its "
                "recording. Put the forward pass and this call inside `with gm:`."
            )
        try:
            pairs = [pair for pair in _paired(y, dy) if pair[0].requires_grad]
            tensors = [tensor for tensor in self._living() if tensor.requires_grad]
            if y is not None and not (pairs and tensors):
                cause = "y requires no gradient" if tensors else "no attached tensor needs one"
                raise RuntimeError(
                    f"GradManager.backward: there is no gradient to compute, because {cause}. "
                    "Attach the parameters first, and compute y inside `with gm:`."
                )
            if pairs:
                roots, seeds = zip(*pairs, strict=True)
                callbacks = {id(t): self._attached[id(t)].callbacks for t in tensors}
                if capture is None:
                    _backward(roots, seeds, tensors, callbacks)
                else:
                    for callback in itertools.chain(*callbacks.values()):
                        capture.watch.runs_later(callback)
                    capture.gradients.backward(roots, seeds, tensors, callbacks)
        finally:
            self.release()

    def __enter__(self) -> Self:
        self.record()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _living(self) -> list[Tensor]:
        living = {key: held.tensor() for key, held in self._attached.items()}
        for key, tensor in living.items():
            if tensor is None:
                del self._attached[key]
        return [t for t in living.values() if t is not None]

    def _watched(self, *, attaching: bool = False) -> Capture | None:
        """Return the capture under way, if any, having told it what it depends on here."""
        capture = active.capture
        if capture is not None:
            capture.watch.item(vars(self), "_version", "what is attached to the GradManager")
            capture.watch.item(vars(self), "_recording")
            if attaching:
                capture.watch.snapshot.settle(vars(self))
        return capture


def _paired(y: Any, dy: Any) -> list[tuple[Tensor, Tensor | None]]:
    roots = [] if y is None else _listed("backward", "y", y)
    seeds = [None] * len(roots) if dy is None else _listed("backward", "dy", dy)
    if len(seeds) != len(roots):
        raise ValueError(
            f"GradManager.backward: y has {len(roots)} tensors and dy has {len(seeds)}. Pass one "
            "gradient for each."
        )
    for root, seed in zip(roots, seeds, strict=True):
        if not isinstance(root, Tensor) or not isinstance(seed, Tensor | None):
            found = type(seed if isinstance(root, Tensor) else root).__name__
            raise TypeError(f"GradManager.backward: got a {found}. Pass tensors as y and dy.")
        if root.numel() != 1 if seed is None else seed.shape != root.shape:
            given = "there is no dy" if seed is None else f"dy has shape {tuple(seed.shape)}"
            raise ValueError(
                f"GradManager.backward: y has shape {tuple(root.shape)} and {given}. Pass a dy "
                "of that shape, or reduce y to one number."
            )
    return list(zip(roots, seeds, strict=True))


def _backward(
    roots: Sequence[Tensor],
    seeds: Sequence[Any],
    tensors: list[Tensor],
    callbacks: dict[int, tuple[Callback, ...]],
) -> None:
    """Let autograd accumulate, so that its hooks (DDP's too) run. Callbacks get the new part."""
    hooked = [tensor for tensor in tensors if callbacks[id(tensor)]]
    earlier = _take_grads(hooked)
    try:
        torch.autograd.backward(roots, seeds, inputs=tensors)
    finally:
        fresh = _take_grads(hooked)
        for tensor, grad in zip(hooked, earlier, strict=True):
            tensor.grad = grad
    with torch.no_grad():
        reached = [(t, grad) for t, grad in zip(hooked, fresh, strict=True) if grad is not None]
        grads = [runtime.apply_callbacks(t, grad, callbacks[id(t)]) for t, grad in reached]
        runtime.accumulate([tensor for tensor, _ in reached], grads)


def _take_grads(tensors: list[Tensor]) -> list[Tensor | None]:
    for tensor in tensors:
        if not tensor.is_leaf:
            tensor.retain_grad()
    grads = [tensor.grad for tensor in tensors]
    runtime.clear_grads(tensors)
    return grads
