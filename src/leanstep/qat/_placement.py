"""Deciding where the quantizers go.

An integer kernel takes quantized operands and gives a quantized result, and it absorbs a batch
norm and a ReLU that follow it. So a result is quantized once, at the end of that chain, for all
its users. An operand that arrives in float is quantized by the operation that needs it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ._config import QConfig, config_for
from ._fake_quant import FakeQuantize
from ._fused import FusedConv
from ._names import free_name
from ._ops import Kind
from ._plan import Note, Plan, Site
from ._session import evaluating
from ._tables import RowFakeQuantize
from ._trace import LAYERS, Node

QUANTIZED, FOLDED, FLOAT = "Quantized", "Folded", "In float"
OVERRIDDEN = "its override is None"


class Placement:
    """Fills in a plan from a trace. It leaves the model alone: `prepare` attaches the quantizers.

    Quantizers live in the latest layer before them. A container won't do, since `nn.Sequential`
    would call them.
    """

    def __init__(self, plan: Plan, nodes: list[Node], config: QConfig) -> None:
        self.plan, self.config = plan, config
        self.weights: dict[str, FakeQuantize | RowFakeQuantize] = {}
        self.activations: dict[str, dict[str, FakeQuantize]] = defaultdict(dict)
        self._layers = [node for node in nodes if self._is_layer(node)]
        # Results that an integer kernel could give, with that kernel and the layer hosting it.
        self._offered: dict[Node, tuple[Node, Node]] = {}
        self._results: dict[Node, FakeQuantize] = {}
        self._absorbed: set[Node] = set()
        if not self._layers:
            return
        self._host = self._layers[0]
        for node in nodes:
            if self._is_layer(node):
                self._host = node
                self._place_layer(node)
            elif node.kind in (Kind.ADD, Kind.CAT, Kind.POOL) and self._joins_in(node):
                self._place_join(node)
        for node in nodes:
            self._describe(node)

    def _config(self, node: Node) -> QConfig | None:
        config = config_for(self.config, node.owner)
        return node.module.qconfig if config and isinstance(node.module, FusedConv) else config

    def _is_layer(self, node: Node) -> bool:
        return node.own and node.kind is not Kind.NORM and self._config(node) is not None

    def _site(self, node: Node) -> Site:
        assert node.key is not None
        return self.plan.sites.setdefault(node.key, Site())

    def _place_layer(self, node: Node) -> None:
        site, end = self._site(node), node
        site.weight = self._weight_quantizer(node)
        if node.kind is Kind.LOOKUP:
            return
        site.source = self._operand(node, 0)
        if (norm := self._norm_to_fold(node)) is not None:
            assert norm.key is not None
            site.norm, end = norm.owner, norm
            self._site(norm)
            self._absorbed.add(norm)
            self.plan.norm_keys[norm.owner, norm.call] = norm.key
        end = self._offer(node, end)
        # A matrix product can give floats straight from its accumulator, so it is quantized only
        # for a user that needs it. A convolution can't, so it is left in float only for logits.
        if node.kind is Kind.CONV and (end is not node or self._leads_to_layer(node)):
            self._result(end)

    def _place_join(self, node: Node) -> None:
        for i in range(len(node.operands)):
            self._operand(node, i)
        end = self._offer(node, node)
        if node.kind is not Kind.POOL:  # A last pool gives features or logits: those stay float.
            self._result(end)

    def _joins_in(self, node: Node) -> bool:
        """Tell whether an add, a concatenation or a pool is among integer kernels."""
        sources = [_source(operand) for operand in node.operands]
        offers = [self._offered[source][0] for source in sources if source in self._offered]
        if self._config(node) is None or not offers or node.hollow or _masks_logits(node):
            return False
        return (
            any(source in self._results for source in sources)
            or any(kernel.kind is Kind.CONV for kernel in offers)
            or self._leads_to_layer(node, Kind.RELU, Kind.MOVE, Kind.ADD, Kind.CAT, Kind.POOL)
        )

    def _leads_to_layer(self, node: Node, *through: Kind) -> bool:
        """Tell whether a layer uses the result, by way of these kinds of call (by default, any)."""
        pending, seen = [node], {node}
        while pending:
            for user in set(pending.pop().users) - seen:
                if self._is_layer(user):
                    return True
                seen.add(user)
                if not through or user.kind in through:
                    pending.append(user)
        return False

    def _norm_to_fold(self, node: Node) -> Node | None:
        norm = _following_norm(node)
        if norm is None or config_for(self.config, norm.owner) is None:
            return None
        quantize = self.weights[node.owner]
        if isinstance(quantize, FakeQuantize) and not quantize.per_channel:
            # One per-tensor scale can't serve two different folds.
            others = (_following_norm(n) for n in self._layers if n.owner == node.owner)
            if any(other is None or other.module is not norm.module for other in others):
                return None
        return norm

    def _offer(self, kernel: Node, end: Node) -> Node:
        user = end.sole_user
        if user is not None and user.kind is Kind.RELU and self._config(user) is not None:
            end = user
        self._offered[end] = kernel, self._host
        return end

    def _result(self, end: Node) -> FakeQuantize:
        if end not in self._results:
            kernel, host = self._offered[end]
            fused = kernel.module if isinstance(kernel.module, FusedConv) else None
            if fused is not None and kernel.call == 0:
                quantize = fused.activation_post_process
                self.plan.quantizers[_join(kernel.owner, "activation_post_process")] = quantize
            else:
                quantize = self._activation(kernel, host, "output" if kernel.own else kernel.kind)
            self._results[end] = self._site(end).output = quantize
            self._absorbed.add(end)
        return self._results[end]

    def _operand(self, node: Node, index: int) -> FakeQuantize:
        source = _source(node.operands[index])
        if source is not None and source in self._offered:
            return self._result(source)
        quantize = self._activation(node, self._host, "input" if node.own else f"{node.kind}_input")
        self._site(node).operands[index] = quantize
        return quantize

    def _activation(self, node: Node, host: Node, label: str) -> FakeQuantize:
        config, hosted = self._config(node), self.activations[host.owner]
        assert config is not None
        name = free_name(str(label), hosted)
        hosted[name] = config.activation().sized_for(_weight(host.module))
        self.plan.quantizers[_join(host.owner, f"activation_fake_quant.{name}")] = hosted[name]
        return hosted[name]

    def _weight_quantizer(self, node: Node) -> FakeQuantize | RowFakeQuantize:
        if node.owner not in self.weights:
            config = self._config(node)
            assert config is not None
            if node.kind is Kind.LOOKUP:
                self.weights[node.owner] = RowFakeQuantize(config.embedding_bits)
            elif isinstance(node.module, FusedConv):
                self.weights[node.owner] = node.module.weight_fake_quant
            else:
                self.weights[node.owner] = config.weight().sized_for(_weight(node.module))
            quantize = self.weights[node.owner]
            self.plan.quantizers[_join(node.owner, "weight_fake_quant")] = quantize
        return self.weights[node.owner]

    def _describe(self, node: Node) -> None:
        name = node.owner or "(model)"
        if node.call:
            name += f" (call {node.call + 1})"
        label = name if node.own else f"{name}: {node.name.strip('_')}"
        ends = [end for end, (kernel, _) in self._offered.items() if kernel is node]
        if self._is_layer(node) or (ends and ends[0] in self._results):
            self.plan.notes.append(Note(QUANTIZED, label, self._formats(node, ends)))
            if (norm := self._site(node).norm) is not None:
                self.plan.notes.append(Note(FOLDED, norm, f"into {name}"))
        elif node not in self._absorbed and (reason := self._why_float(node, bool(ends))):
            self.plan.notes.append(Note(FLOAT, label, reason))

    def _formats(self, node: Node, ends: list[Node]) -> str:
        site, parts = self._site(node), []
        if isinstance(site.weight, RowFakeQuantize):
            return f"{site.weight.bits}-bit rows"
        if site.weight is not None and site.source is not None:
            span = "channel" if site.weight.per_channel else "tensor"
            parts = [f"{site.source.bits}-bit input", f"{site.weight.bits}-bit weights by {span}"]
        if ends[0] not in self._results:
            # A convolution has no integer kernel with a float result.
            how = (
                "logits, so it runs in float"
                if node.kind is Kind.CONV
                else "nothing needs it rounded"
            )
            return ", ".join([*parts, f"float output ({how})"])
        after = " after its ReLU" if ends[0].kind is Kind.RELU else ""
        return ", ".join([*parts, f"{self._results[ends[0]].bits}-bit output{after}"])

    def _why_float(self, node: Node, offered: bool) -> str | None:
        on_weights = isinstance(node.module, nn.utils.parametrize.ParametrizationList)
        if on_weights or node.kind is Kind.MOVE or (node.kind is Kind.OTHER and not node.computes):
            return None
        if self._config(node) is None:
            return OVERRIDDEN
        if node.kind is Kind.NORM:
            return self._why_unfolded(node)
        if node.kind is Kind.OTHER:
            return "it has no integer form here"
        if node.kind in (Kind.CONV, Kind.LINEAR, Kind.LOOKUP):
            if isinstance(node.module, LAYERS[node.kind]):
                return "its weights are not the layer's own, or vary with the input or the call"
            return "it is called as a function, outside a layer of its kind"
        if node.hollow:
            return "one of its operands is empty in the example, so it may never have a range"
        if _masks_logits(node):
            return "it feeds a softmax, so it may add a mask that no integer range could hold"
        if offered or node in self._offered:
            return "no integer kernel takes its result"
        return "it is not next to an integer kernel that could take it in"

    def _why_unfolded(self, norm: Node) -> str:
        layer = norm.operands[0]
        if not norm.own or getattr(norm.module, "running_var", None) is None:
            return "not folded: it doesn't normalise with running statistics of its own"
        if layer is None or layer.kind is Kind.LOOKUP or not self._is_layer(layer):
            return "not folded: it doesn't directly follow a quantized layer"
        if layer.sole_user is not norm:
            return f"not folded: the output of {layer.owner} has other users"
        if not layer.batched:
            return f"not folded: it doesn't normalise the output channels of {layer.owner}"
        return f"not folded: {layer.owner} has one scale, and not every call leads to this norm"


def _following_norm(layer: Node) -> Node | None:
    user = layer.sole_user
    if user is None or user.kind is not Kind.NORM or not (user.own and layer.batched):
        return None
    return user if user.operands[0] is layer else None


def _masks_logits(node: Node) -> bool:
    """Tell whether an add feeds a softmax. A mask of -1e9 there would round all else to 0."""
    pending = list(node.users) if node.kind is Kind.ADD else []
    while pending:
        user = pending.pop()
        if user.name in ("softmax", "log_softmax"):
            return True
        if user.kind is Kind.MOVE or user.name in ("mul", "div", "float", "to"):
            pending += user.users
    return False


def _source(node: Node | None) -> Node | None:
    """Look back through calls that only move values."""
    while node is not None and node.kind is Kind.MOVE:
        node = node.operands[0]
    return node


def _weight(layer: nn.Module) -> Any:
    """Return a layer's weight for its shape and device. A parametrization mustn't update."""
    with evaluating(layer), torch.no_grad():
        return layer.weight


def _join(owner: str, attribute: str) -> str:
    return f"{owner}.{attribute}" if owner else attribute
