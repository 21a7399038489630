"""Recording the data flow of one real forward pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from leanstep._nest import tensors
from leanstep._torch import version_of
from leanstep._torch.quantizing import BatchNorm, base_of
from leanstep.qat._example import Example, run, serving
from leanstep.qat._ops import Call, Kind, multiply_adds
from leanstep.qat._place.plan import Key, Origin, Plan
from leanstep.qat._place.survey import magnitudes
from leanstep.qat._simulate.branches import calling_frame, line_of
from leanstep.qat._simulate.session import Session
from leanstep.qat._simulate.tables import is_collection, is_keyed, is_sharded

LAYERS: dict[Kind, tuple[type[nn.Module], ...]] = {
    Kind.CONV: (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    Kind.TRANSPOSED_CONV: (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    Kind.LINEAR: (nn.Linear,),
    Kind.RECURRENT: (nn.RNNBase,),
    Kind.LOOKUP: (nn.Embedding, nn.EmbeddingBag),
    Kind.NORM: (BatchNorm,),
}
_STOCK_LAYERS = tuple(layer for layers in LAYERS.values() for layer in layers)
# These would take a quantizer for one more of their items.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# These use a tensor's values though they return no tensor. Reading a shape is not a use.
_READS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__setitem__")
# These take values from their first tensor alone, and only a type or a shape from the others.
_LIKE_ANOTHER = ("to", "type_as", "view_as", "reshape_as", "expand_as")


class Weight(NamedTuple):
    """A weight that a call could quantize.

    Attributes:
        name: Its name within the module that is running.
        values: The tensor, with its output channels first.
        parameter: The name in the model of the parameter that it is, or is the transpose of.
    """

    name: str
    values: Tensor
    parameter: str | None
    origin: Origin | None


@dataclass(eq=False, repr=False)
class Node:
    """One call of a torch function.

    Attributes:
        owner, call, module: The innermost module that was running, and which call of it.
        operands: What made each activation; None for the model's inputs, for constants, and for
            a tensor that was changed through a view since it was made.
        varying: For each activation, whether it depends on the model's inputs.
        magnitudes: For an add or a concatenation, each activation's largest magnitude.
        weights: The weights of a layer, by position in a recurrent layer's list.
        own: Whether the call is its module's own operation, on that module's weights.
        addition: Whether it is a layer of a sort that version 0.1 left in float.
        batched: Whether the result's channels are dimension 1, where a batch norm looks for them.
        rank: The number of dimensions of the result.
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
    varying: list[bool]
    magnitudes: list[float] = field(default_factory=list)
    weights: dict[int, Weight] = field(default_factory=dict)
    own: bool = False
    addition: bool = False
    batched: bool = False
    rank: int = 0
    hollow: bool = False
    returned: bool = False
    multiply_adds: int = 0
    users: list["Node"] = field(default_factory=list)

    @property
    def sole_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and not self.returned else None

    @property
    def label(self) -> str:
        """Its name in the summary."""
        name = (self.owner or "(model)") + (f" (call {self.call + 1})" if self.call else "")
        if not self.own:
            return f"{name}: {self.name.strip('_')}"
        part = self.weights[0].name if len(self.weights) == 1 else "weight"
        return name if part == "weight" or self.kind is Kind.RECURRENT else f"{name}: {part}"


class _Tracer(Session):
    def __init__(self, plan: Plan, model: nn.Module) -> None:
        super().__init__(plan)
        self.nodes: list[Node] = []
        self.makers = WeakIdKeyDictionary()
        self._versions = WeakIdKeyDictionary()
        self._from_inputs = WeakIdKeyDictionary()
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._first_weights: dict[tuple[nn.Module, str], Tensor] = {}

    def take_inputs(self, inputs: list[Tensor]) -> None:
        for x in inputs:
            self._from_inputs[x] = True

    def number(self, name: str, call: int) -> int:
        return call

    def place(self, kind: Kind, done: int) -> int:
        lines = self.plan.lines.setdefault((self.position.anchor, kind), [])
        lines.append(line_of(calling_frame()))
        return done

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        spelt, kind = (call.as_linear(), Kind.LINEAR) if kind is Kind.MATMUL else (call, kind)
        activations = [] if kind is Kind.OTHER else spelt.operands(kind)
        operands = [self._maker(x) for x in activations]
        varying = [x in self._from_inputs for x in activations]
        sizes = magnitudes(activations) if kind in (Kind.ADD, Kind.CAT) else []
        result = _without_max_norm(call, kind).run()
        outputs = [call.input] if call.name == "__setitem__" else tensors(result)
        if not self.position.stack or not (outputs or call.name in _READS):
            return result
        owner, number, module = self.position.stack[-1]
        node = Node(kind, call.name, key, owner, number, module, operands, varying, sizes)
        node.hollow = any(x.numel() == 0 for x in activations)
        if kind in LAYERS:
            self._find_layer(node, spelt)
        given = tensors((call.args, call.kwargs))
        for maker in {self.makers.get(x) for x in given} - {None}:
            maker.users.append(node)
        varies = any(x in self._from_inputs for x in _value_sources(call, given))
        varies |= kind is Kind.LOOKUP and is_keyed(module)  # Its row numbers come from NumPy.
        if outputs and (varies or node.own) and not outputs[0].is_nested:
            node.rank, node.multiply_adds = outputs[0].dim(), multiply_adds(spelt, kind, outputs[0])
        for output in outputs:
            self.makers[output], self._versions[output] = node, version_of(output)
            if varies:
                self._from_inputs[output] = True
        self.nodes.append(node)
        return result

    def _maker(self, x: Tensor) -> Node | None:
        return self.makers[x] if self._versions.get(x) == version_of(x) else None

    def _find_layer(self, node: Node, call: Call) -> None:
        """Work out whether a call is a layer that can be quantized, and on which weights."""
        kind, module = node.kind, node.module
        stock = isinstance(module, LAYERS[kind]) and node.name == call.name and not self.projection
        if kind is Kind.NORM:
            node.own, node.batched = stock and _is_own_norm(call, module), True
            return
        if kind is Kind.RECURRENT:
            given = dict(enumerate(call.recurrent_weights[1]))
            weights = {i: self._named(w, module, f"weight_{i}") for i, w in given.items()}
            weights = {i: weight for i, weight in weights.items() if weight.values.dim() == 2}
            fits, constants = stock, list(given.values())
        else:
            values = call.by_output_channel(kind, call.get(1, "weight"))
            bias = None if kind is Kind.LOOKUP else call.get(2, "bias")
            weight, constants = (
                self._named(values, module, ""),
                tensors((call.args[1:2], values, bias)),
            )
            if stock:
                weight, fits = weight._replace(name="weight"), _is_own(call, kind, module, values)
            elif self.projection:
                weight, fits = weight._replace(name=self.projection), True
            elif kind is Kind.LOOKUP:
                is_ours = is_collection(module) or is_keyed(module)
                fits = bool(weight.name) and (is_ours or _is_bare_table(module, call))
            else:
                fits = kind is Kind.LINEAR and _is_bare_linear(node, weight, bias)
            weights = {0: weight}
            node.batched = kind is not Kind.LOOKUP and call.input.dim() == values.dim()
        if not fits or (not stock and isinstance(module, _CONTAINERS)):
            return
        if any(x in self._from_inputs for x in constants):
            return
        if all(self._is_as_before(module, weight) for weight in weights.values()):
            node.own, node.weights = True, weights
            older = kind in (Kind.CONV, Kind.LINEAR, Kind.LOOKUP) and node.name != "conv3d"
            node.addition = not (stock and older) or isinstance(module, nn.Conv3d)

    def _named(self, values: Tensor, module: nn.Module, default: str) -> Weight:
        base = base_of(values)
        parameter = self._names.get(id(base)) if base.numel() == values.numel() else None
        local = next((name for name, p in module.named_parameters() if p is base), parameter)
        name = (local if parameter and local else default).replace(".", "_")
        return Weight(name, values, parameter, _origin(values, base, self._names.get(id(base))))

    def _is_as_before(self, module: nn.Module, weight: Weight) -> bool:
        """Tell whether one quantizer can serve this call's weight and the earlier calls'."""
        first = self._first_weights.setdefault((module, weight.name), weight.values)
        return first is weight.values or torch.equal(first, weight.values)


def _origin(values: Tensor, base: Tensor, name: str | None) -> Origin | None:
    if name is not None and (values.shape[1:], values.stride()) == (base.shape[1:], base.stride()):
        start, rest = divmod(
            int(values.storage_offset() - base.storage_offset()), base.stride(0) or 1
        )
        return None if rest else Origin(name, start, len(values), False)
    if name is not None and (values.shape[::-1], values.stride()[::-1]) == (
        base.shape,
        base.stride(),
    ):
        return Origin(name, 0, len(values), True) if base.dim() == 2 else None
    return None


def _value_sources(call: Call, given: list[Tensor]) -> list[Tensor]:
    if call.name.startswith("new_") or call.name.endswith("_like"):
        return given[1:]
    return given[:1] if call.name in _LIKE_ANOTHER else given


def _without_max_norm(call: Call, kind: Kind) -> Call:
    """Keep a lookup from writing to its table."""
    return call.put(3, "max_norm", None) if kind is Kind.LOOKUP else call


def _is_own_norm(call: Call, module: Any) -> bool:
    given = call.arguments()
    names = ("running_mean", "running_var", "weight", "bias")
    own = all(given[name] is getattr(module, name) for name in names)
    return own and given["eps"] == module.eps and not given["training"]


def _is_own(call: Call, kind: Kind, module: Any, values: Tensor) -> bool:
    weight = call.get(1, "weight")
    parameter = dict(module.named_parameters(recurse=False)).get("weight", weight)
    if isinstance(weight, nn.Parameter) and weight is not parameter:
        return False  # Another weight of a subclass, such as a low-rank adapter's.
    if kind is Kind.LOOKUP:
        return weight.shape == (module.num_embeddings, module.embedding_dim)
    # A subclass may transform its weight first, so identity is too much to ask.
    return len(values) == (module.out_features if kind is Kind.LINEAR else module.out_channels)


def _is_bare_table(module: nn.Module, call: Call) -> bool:
    """Tell whether a module looks rows up in a parameter, as it is."""
    is_plain = isinstance(call.get(1, "weight"), nn.Parameter) and not call.arguments()["max_norm"]
    return is_plain and not (isinstance(module, _STOCK_LAYERS) or is_sharded(module))


def _is_bare_linear(node: Node, weight: Weight, bias: Tensor | None) -> bool:
    """Tell whether a module multiplies its input by a parameter, as GPT-2's projections do."""
    if isinstance(node.module, _STOCK_LAYERS) or not weight.name or weight.values.dim() != 2:
        return False
    return node.varying[0] and (bias is None or bias.shape == weight.values.shape[:1])


def trace(caller: str, model: nn.Module, example: Example, plan: Plan) -> list[Node]:
    """Return the calls that the example makes, in order, and count the modules' in the plan."""
    tracer = _Tracer(plan, model)
    with serving(model):
        name = "the first batch" if caller == "quantize" else "example_inputs"
        outputs = run(caller, model, example, tracer, name)
    for output in tensors(outputs):
        if output in tracer.makers:
            tracer.makers[output].returned = True
    plan.calls = tracer.position.calls
    return tracer.nodes
