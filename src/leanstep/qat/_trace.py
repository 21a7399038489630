"""Recording the data flow of one real forward pass."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ._nested import map_tensors, tensors
from ._ops import Call, Kind
from ._plan import Key, Plan
from ._session import Session, evaluating
from ._torch import BatchNorm, version

LAYERS: dict[Kind, tuple[type[nn.Module], ...]] = {
    Kind.CONV: (nn.Conv1d, nn.Conv2d),
    Kind.LINEAR: (nn.Linear,),
    Kind.LOOKUP: (nn.Embedding, nn.EmbeddingBag),
    Kind.NORM: (BatchNorm,),
}
# These use a tensor's values though they return no tensor. Reading a shape is not a use.
_READS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__setitem__")
# These take values from their first tensor alone, and only a type or a shape from the others.
_LIKE_ANOTHER = ("to", "type_as", "view_as", "reshape_as", "expand_as")


@dataclass(eq=False, repr=False)
class Node:
    """One call of a torch function.

    Attributes:
        owner, call, module: The innermost module that was running, and which call of it.
        operands: What made each activation; None for the model's inputs, for constants, and for
            a tensor that was changed through a view since it was made.
        own: Whether the call is its module's own operation, on that module's weights.
        batched: Whether the result's channels are dimension 1, where a batch norm looks for them.
        computes: Whether the result is floating point.
        hollow: Whether an operand has no elements.
        returned: Whether the model returns the result.
    """

    kind: Kind
    name: str
    key: Key | None
    owner: str
    call: int
    module: nn.Module
    operands: list["Node | None"]
    own: bool = False
    batched: bool = False
    computes: bool = False
    hollow: bool = False
    returned: bool = False
    users: list["Node"] = field(default_factory=list)

    @property
    def sole_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and not self.returned else None


class _Tracer(Session):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.nodes: list[Node] = []
        self.makers = WeakIdKeyDictionary()
        self._versions = WeakIdKeyDictionary()
        self._from_inputs = WeakIdKeyDictionary()
        self._weights: dict[nn.Module, Tensor] = {}

    def take_inputs(self, inputs: list[Tensor]) -> None:
        for x in inputs:
            self._from_inputs[x] = True

    def number(self, name: str, call: int) -> int:
        return call

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        activations = [] if kind is Kind.OTHER else call.operands(kind)
        operands = [self._maker(x) for x in activations]
        result = _without_max_norm(call, kind).run()
        outputs = [call.input] if call.name == "__setitem__" else tensors(result)
        if not self.position.stack or not (outputs or call.name in _READS):
            return result
        owner, number, module = self.position.stack[-1]
        node = Node(kind, call.name, key, owner, number, module, operands)
        node.computes = any(output.is_floating_point() for output in outputs)
        node.hollow = any(x.numel() == 0 for x in activations)
        if isinstance(module, LAYERS.get(kind, ())):
            node.own = _is_own(call, kind, module) and self._is_constant(call, kind, module)
            node.batched = kind is not Kind.LOOKUP and _is_batched(call, kind)
        given = tensors((call.args, call.kwargs))
        for maker in {self.makers.get(x) for x in given} - {None}:
            maker.users.append(node)
        varies = any(x in self._from_inputs for x in _value_sources(call, given))
        for output in outputs:
            self.makers[output], self._versions[output] = node, version(output)
            if varies:
                self._from_inputs[output] = True
        self.nodes.append(node)
        return result

    def _maker(self, x: Tensor) -> Node | None:
        return self.makers[x] if self._versions.get(x) == version(x) else None

    def _is_constant(self, call: Call, kind: Kind, module: nn.Module) -> bool:
        """Tell whether one quantizer can serve the call's weight, and a file can hold it."""
        if kind is Kind.NORM:
            return True
        weight, bias = call.get(1, "weight"), None if kind is Kind.LOOKUP else call.get(2, "bias")
        if any(x in self._from_inputs for x in tensors((weight, bias))):
            return False
        first = self._weights.setdefault(module, weight)
        return first is weight or torch.equal(first, weight)


def _value_sources(call: Call, given: list[Tensor]) -> list[Tensor]:
    if call.name.startswith("new_") or call.name.endswith("_like"):
        return given[1:]
    return given[:1] if call.name in _LIKE_ANOTHER else given


def _without_max_norm(call: Call, kind: Kind) -> Call:
    """Keep a lookup from writing to its table."""
    return call.put(3, "max_norm", None) if kind is Kind.LOOKUP else call


def _is_own(call: Call, kind: Kind, module: Any) -> bool:
    if kind is Kind.NORM:
        given = call.arguments()
        names = ("running_mean", "running_var", "weight", "bias")
        own = all(given[name] is getattr(module, name) for name in names)
        return own and given["eps"] == module.eps and not given["training"]
    weight = call.get(1, "weight")
    parameter = dict(module.named_parameters(recurse=False)).get("weight", weight)
    if isinstance(weight, nn.Parameter) and weight is not parameter:
        return False  # Another weight of a subclass, such as a low-rank adapter's.
    if kind is Kind.LOOKUP:
        return weight.shape == (module.num_embeddings, module.embedding_dim)
    # A subclass may transform its weight first, so identity is too much to ask.
    return len(weight) == (module.out_channels if kind is Kind.CONV else module.out_features)


def _is_batched(call: Call, kind: Kind) -> bool:
    return kind is Kind.NORM or call.input.dim() == call.get(1, "weight").dim()


def check_inputs(caller: str, example_inputs: object) -> None:
    if not isinstance(example_inputs, tuple):
        raise TypeError(
            f"{caller}: example_inputs is a {type(example_inputs).__name__}. Pass a tuple of the "
            "model's arguments, such as (x,)."
        )


def run_example(caller: str, model: nn.Module, inputs: tuple[Any, ...], session: Session) -> Any:
    """Run the model once in `eval()`, leaving no mark on it, on the inputs or on the seed."""
    copies = map_tensors(lambda x: x.detach().clone(), inputs)
    session.take_inputs(tensors(copies))
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.layout == torch.strided and not buffer.is_meta
    ]
    gpus = {x.device for x in (*model.parameters(), *tensors(copies)) if x.is_cuda}
    try:
        with torch.random.fork_rng(gpus), evaluating(model), torch.no_grad(), session.running():
            return model(*copies)
    except Exception as error:
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors(inputs)) or "no tensors"
        raise ValueError(
            f"{caller}: the model failed on example_inputs ({given}) with {type(error).__name__}: "
            f"{error}\nPass arguments for which model(*example_inputs) runs. The model was not "
            "changed."
        ) from error
    finally:
        for module, name, buffer, saved in buffers:
            if not torch.equal(buffer, saved):
                buffer.detach().copy_(saved)
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)


def trace(model: nn.Module, inputs: tuple[Any, ...], plan: Plan) -> list[Node]:
    """Return the calls that the example makes, in order, and note its path in the plan."""
    tracer = _Tracer(plan)
    for output in tensors(run_example("prepare", model, inputs, tracer)):
        if output in tracer.makers:
            tracer.makers[output].returned = True
    plan.calls = tracer.position.calls
    plan.path = [node.key for node in tracer.nodes if node.key is not None]
    return tracer.nodes
