"""Folding the gain of a smoothed input into the norm or the layer that makes that input."""

from typing import Any


def fold_gains(model: Any, gains: set[str]) -> None:
    """Do so wherever nothing else reads that input. A residual stream does, in BERT."""
    from onnxscript import ir, optimizer

    graph = model.graph
    for name in sorted(gains & set(graph.initializers)):
        gain = graph.initializers[name]
        for x in dict.fromkeys(product.inputs[0] for product in gain.consumers()):
            products = _readers(x)
            if not all(product is not None and gain in product.inputs for product in products):
                continue
            factors = _factors(x.producer(), gain.const_value.shape)
            for node, i in factors:
                values = ir.tensor(node.inputs[i].const_value.numpy() * gain.const_value.numpy())
                folded = ir.val(f"{node.outputs[0].name}_gained_{i}", const_value=values)
                graph.register_initializer(folded)
                node.replace_input_with(i, folded)
            for product in products if factors else ():
                product.outputs[0].replace_all_uses_with(x)
    optimizer.remove_unused_nodes(model)


def _readers(x: Any) -> list[Any]:
    """Return the nodes that read a tensor's values, and None for the file's caller."""
    nodes = [node for node in x.consumers() if node.op_type != "Shape"]
    return nodes + [None] * x.is_graph_output()


def _factors(node: Any, shape: Any) -> list[tuple[Any, int]]:
    """Return the places of the constants of this shape that scale a node's result, if any."""

    def only_maker(x: Any) -> Any:
        return x.producer() if len(_readers(x)) == 1 else None

    def is_factor(node: Any, i: int) -> bool:
        return node.inputs[i].is_initializer() and node.inputs[i].const_value.shape == shape

    if node is None:
        return []
    rest = [i for i, x in enumerate(node.inputs) if i and x is not None]
    match node.op_type:
        case "Relu" | "Reshape":
            return _factors(only_maker(node.inputs[0]), shape)
        case "Mul":  # An RMS norm ends in a product with its weight.
            return [(node, i) for i in (0, 1) if is_factor(node, i)][:1]
        case "LayerNormalization":
            places = [(node, i) for i in rest]
        case "Gemm":  # The scales of its weight and of its bias.
            makers = [only_maker(node.inputs[i]) for i in rest]
            if not all(maker and maker.op_type == "DequantizeLinear" for maker in makers):
                return []
            places = [(maker, 1) for maker in makers]
        case _:
            return []
    return places if all(is_factor(*place) for place in places) else []
