"""Deciding where the quantizers go.

An integer kernel takes quantized operands and gives a quantized result, and it absorbs a batch
norm and a ReLU that follow it. So a result is quantized once, at the end of that chain, for all
its users. An operand that arrives in float is quantized by the operation that needs it.

The quantizers' names are keys in users' checkpoints. So the first round places exactly what
version 0.1 did, and must stay as it is. The second round only adds, for the layers that came later.
What is unsafe is not removed, but left in float by `safety`.
"""

from collections import defaultdict

from torch import nn

from leanstep.qat._export.names import free_name
from leanstep.qat._ops import Kind
from leanstep.qat._place.plan import Plan, Site
from leanstep.qat._place.trace import Node, Weight
from leanstep.qat._simulate.config import QConfig, config_for
from leanstep.qat._simulate.fake_quant import DynamicFakeQuantize, FakeQuantize
from leanstep.qat._simulate.fused import FusedConv
from leanstep.qat._simulate.grid import to_groups
from leanstep.qat._simulate.state import Quantizer
from leanstep.qat._simulate.tables import RowFakeQuantize

JOINS = (Kind.ADD, Kind.CAT, Kind.POOL)


class Placement:
    """Fills in a plan from a trace. It leaves the model alone: `prepare` attaches the quantizers.

    Quantizers live in the latest layer before them. A container won't do, since `nn.Sequential`
    would call them.

    Attributes:
        weights: The quantizers of weights, by module and attribute.
        activations: The quantizers of activations, by module and name.
        layers: The layers that have quantizers.
        ends: For each integer kernel, the last call that it absorbs.
        results: The quantizer of each end that has one.
        absorbed: The norms and ReLUs that are part of a kernel.
    """

    def __init__(self, plan: Plan, nodes: list[Node], config: QConfig) -> None:
        self.plan, self.config = plan, config
        self.weights: dict[tuple[str, str], Quantizer] = {}
        self.activations: dict[str, dict[str, Quantizer]] = defaultdict(dict)
        self.ends: dict[Node, Node] = {}
        self.results: dict[Node, FakeQuantize] = {}
        self.absorbed: set[Node] = set()
        # Results that an integer kernel could give, with that kernel and the layer hosting it.
        self._offered: dict[Node, tuple[Node, Node]] = {}
        layers = [n for n in nodes if n.own and n.kind is not Kind.NORM and self.config_of(n)]
        self._adding = False
        self._place(nodes, [layer for layer in layers if not layer.addition])
        self._adding = True
        self._place(nodes, layers)

    def _place(self, nodes: list[Node], layers: list[Node]) -> None:
        self.layers = dict.fromkeys(layers)
        if not layers:
            return
        self._host, earlier = layers[0], set(self.ends)
        for node in nodes:
            if node in self.layers:
                self._host = node
                if node.addition == self._adding:
                    self._place_layer(node)
                # A matrix product can give floats straight from its accumulator, so it is
                # quantized only for a user that needs it. A convolution can't, so it is left in
                # float only for logits.
                end = self.ends.get(node) if node.kind is Kind.CONV else None
                if end is not None and (end is not node or self.leads_to_layer(node)):
                    self._result(end)
            elif node.kind in JOINS and node not in earlier and self._joins_in(node, earlier):
                self._place_join(node)

    def config_of(self, node: Node) -> QConfig | None:
        if isinstance(node.module, nn.MultiheadAttention) and node.label.endswith(": out_proj"):
            return config_for(self.config, qualified(node.owner, "out_proj"))
        config = config_for(self.config, node.owner)
        return node.module.qconfig if config and isinstance(node.module, FusedConv) else config

    def site(self, node: Node) -> Site:
        assert node.key is not None
        return self.plan.sites.setdefault(node.key, Site())

    def _place_layer(self, node: Node) -> None:
        site, config, end = self.site(node), self.config_of(node), node
        assert config is not None
        site.origin = node.weights[0].origin
        if node.kind is Kind.LINEAR:
            site.group_size = config.group_size
        made = {i: self._weight_quantizer(node, config, w) for i, w in node.weights.items()}
        if isinstance(made[0], RowFakeQuantize):
            site.table = made[0]
            return
        weights = {i: q for i, q in made.items() if isinstance(q, FakeQuantize)}
        if node.kind is Kind.RECURRENT:
            site.matrices = weights
            return
        site.weight = weights[0]
        if site.group_size is not None:
            return
        if config.activations == "static":
            self._operand(node, 0)
        elif config.activations == "dynamic" and node.kind is Kind.LINEAR:
            site.dynamic = DynamicFakeQuantize()
            self._add_activation(node, "input", site.dynamic)
        if (norm := self._norm_to_fold(node, site.weight)) is not None:
            assert norm.key is not None
            site.norm, end = norm.owner, norm
            self.site(norm)
            self.absorbed.add(norm)
            self.plan.norm_keys[norm.owner, norm.call] = norm.key
        # ONNX Runtime has no integer kernel that would want a transposed convolution's range.
        if config.activations == "static" and node.kind is not Kind.TRANSPOSED_CONV:
            self._offer(node, end)

    def _place_join(self, node: Node) -> None:
        for i in range(len(node.operands)):
            self._operand(node, i)
        self._offer(node, node)
        if node.kind is not Kind.POOL:  # A last pool gives features or logits: those stay float.
            self._result(self.ends[node])

    def _joins_in(self, node: Node, earlier: set[Node]) -> bool:
        """Tell whether an add, a concatenation or a pool is among this round's integer kernels."""
        sources, config = [source_of(operand) for operand in node.operands], self.config_of(node)
        offers = [self._offered[source][0] for source in sources if source in self._offered]
        if config is None or config.activations != "static" or earlier.issuperset(offers):
            return False
        if node.hollow or masks_logits(node):
            return False
        return (
            any(source in self.results for source in sources)
            or any(kernel.kind is Kind.CONV for kernel in offers)
            or self.leads_to_layer(node, Kind.RELU, Kind.MOVE, *JOINS)
        )

    def leads_to_layer(self, node: Node, *through: Kind) -> bool:
        """Tell whether a layer uses the result, by way of these kinds of call (by default, any)."""
        pending, seen = [node], {node}
        while pending:
            for user in set(pending.pop().users) - seen:
                if user in self.layers:
                    return True
                seen.add(user)
                if not through or user.kind in through:
                    pending.append(user)
        return False

    def _norm_to_fold(self, node: Node, quantize: FakeQuantize) -> Node | None:
        norm = _following_norm(node)
        if norm is None or config_for(self.config, norm.owner) is None:
            return None
        if not quantize.per_channel:
            # One per-tensor scale can't serve two different folds.
            others = (_following_norm(n) for n in self.layers if n.owner == node.owner)
            if any(other is None or other.module is not norm.module for other in others):
                return None
        return norm

    def _offer(self, kernel: Node, end: Node) -> None:
        user = end.sole_user
        if user is not None and user.kind is Kind.RELU and self.config_of(user) is not None:
            end = user
        self.ends[kernel], self._offered[end] = end, (kernel, self._host)

    def _result(self, end: Node) -> FakeQuantize:
        if end not in self.results:
            kernel, host = self._offered[end]
            fused = kernel.module if isinstance(kernel.module, FusedConv) else None
            if fused is not None and kernel.call == 0:
                quantize = fused.activation_post_process
                self._register(kernel.owner, "activation_post_process", quantize)
            else:
                quantize = self._static(kernel, host, "output" if kernel.own else kernel.kind)
            self.results[end] = self.site(end).output = quantize
            self.absorbed.add(end)
        return self.results[end]

    def _operand(self, node: Node, index: int) -> None:
        source = source_of(node.operands[index])
        if source is None or source not in self._offered:
            label = "input" if node.own else f"{node.kind}_input"
            self.site(node).operands[index] = self._static(node, self._host, label)
        elif node.own:
            self.site(node).upstream = self._result(source)
        else:
            self._result(source)

    def quantize_input(self, layer: Node) -> None:
        """Have a layer round its input itself, because the kernel before it won't."""
        self.site(layer).operands[0] = self._static(layer, layer, "input")

    def _static(self, node: Node, host: Node, label: str) -> FakeQuantize:
        config = self.config_of(node)
        assert config is not None
        quantize = config.activation().sized_for(host.weights[0].values)
        self._add_activation(host, label, quantize)
        return quantize

    def _add_activation(self, host: Node, label: str, quantize: Quantizer) -> None:
        hosted, part = self.activations[host.owner], host.weights[0].name
        name = free_name(str(label) if part == "weight" else f"{part}_{label}", hosted)
        hosted[name] = quantize
        self._register(host.owner, f"activation_fake_quant.{name}", quantize)

    def _weight_quantizer(self, node: Node, config: QConfig, weight: Weight) -> Quantizer:
        place = node.owner, f"{weight.name}_fake_quant"
        if place not in self.weights:
            quantize: Quantizer
            if node.kind is Kind.LOOKUP:
                quantize = RowFakeQuantize(config.embedding_bits)
            elif isinstance(node.module, FusedConv):
                quantize = node.module.weight_fake_quant
            else:
                channels = to_groups(weight.values, self.site(node).group_size)
                quantize = config.weight().sized_for(channels)
            self.add_to_layer(*place, quantize)
        return self.weights[place]

    def add_to_layer(self, owner: str, attribute: str, quantize: Quantizer) -> None:
        self.weights[owner, attribute] = quantize
        self._register(owner, attribute, quantize)

    def _register(self, owner: str, attribute: str, quantize: Quantizer) -> None:
        name = qualified(owner, attribute)
        self.plan.quantizers[name] = quantize
        if self._adding:
            self.plan.additions.add(name)


def _following_norm(layer: Node) -> Node | None:
    user = layer.sole_user
    if user is None or user.kind is not Kind.NORM or not (user.own and layer.batched):
        return None
    return user if user.operands[0] is layer else None


def masks_logits(node: Node) -> bool:
    """Tell whether an add feeds a softmax. A mask of -1e9 there would round all else to 0."""
    pending = list(node.users) if node.kind is Kind.ADD else []
    while pending:
        user = pending.pop()
        if user.name in ("softmax", "log_softmax"):
            return True
        if user.kind is Kind.MOVE or user.name in ("mul", "div", "float", "to"):
            pending += user.users
    return False


def source_of(node: Node | None) -> Node | None:
    """Look back through calls that only move values."""
    while node is not None and node.kind is Kind.MOVE:
        node = node.operands[0]
    return node


def qualified(owner: str, attribute: str) -> str:
    return f"{owner}.{attribute}" if owner else attribute
