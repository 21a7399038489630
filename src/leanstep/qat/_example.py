"""The arguments of one call, and running a model on them as it will be served."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanstep._nest import tensors, transform
from leanstep.qat._objects import Opened, copy_objects
from leanstep.qat._simulate.observers import Observer
from leanstep.qat._simulate.session import Session, evaluating
from leanstep.qat._simulate.state import Quantizer

Inputs = tuple[Any, ...] | Mapping[str, Any]


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Example":
        return transform(self, lambda x: function(x) if isinstance(x, Tensor) else x, loose=True)

    def copy(self, caller: str) -> "Example":
        """Return arguments that a model may write to."""
        return copy_objects(caller, self).map(lambda x: x.detach().clone())

    def with_tensors(self, values: Any) -> "Example":
        """Return the example with copies of these in place of its tensors, in order."""
        given = iter(values)
        return self.map(lambda _: next(given).clone())

    def call(self, model: nn.Module) -> Any:
        """Run the model. What it changes in opened objects follows its own results."""
        changes = {}

        def closed(value: object) -> object:
            if isinstance(value, Opened):
                name = value.name
                value, changes[name] = value.watch()
            return value

        outputs = model(*map(closed, self.args), **{k: closed(x) for k, x in self.kwargs.items()})
        return (
            {"": outputs} | {k: changed() for k, changed in changes.items()} if changes else outputs
        )


def as_example(caller: str, inputs: object, name: str = "example_inputs") -> Example:
    if isinstance(inputs, tuple):
        return Example(tuple(inputs), {})
    if isinstance(inputs, Mapping) and all(isinstance(key, str) for key in inputs):
        return Example((), dict(inputs))
    raise TypeError(
        f"{caller}: {name} is a {type(inputs).__name__}. Pass a tuple of the model's arguments, "
        "such as (x,), or a mapping of its keywords."
    )


@contextmanager
def serving(model: nn.Module) -> Iterator[None]:
    """Run in `eval()` without gradients, leaving no mark on the seed or the model's own buffers."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        if not isinstance(module, Observer | Quantizer)
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.layout == torch.strided and not buffer.is_meta
    ]
    gpus = {x.device for x in model.parameters() if x.is_cuda}
    try:
        with torch.random.fork_rng(gpus), evaluating(model), torch.no_grad():
            yield
    finally:
        for module, name, buffer, saved in buffers:
            if not torch.equal(buffer, saved):
                buffer.detach().copy_(saved)
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)


def run(
    caller: str, model: nn.Module, example: Example, session: Session, name: str = "example_inputs"
) -> Any:
    """Run the model once under a session, on a copy of the example."""
    copies = example.copy(caller)
    session.take_inputs(tensors(copies))
    try:
        with session.running():
            return copies.call(model)
    except Exception as error:
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors(example)) or "no tensors"
        raise ValueError(
            f"{caller}: the model failed on {name} ({given}) with {type(error).__name__}: {error}\n"
            "Pass a tuple for which model(*inputs) runs, or a mapping for which model(**inputs) "
            "does, without labels. The model was not changed."
        ) from error
