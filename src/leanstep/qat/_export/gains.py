"""Folding the gain of a smoothed input into the norm that makes that input."""

from typing import Any


def fold_gains(model: Any, gains: set[str]) -> None:
    """Do so wherever nothing else reads the norm's result. A residual stream does, in BERT."""
    from onnxscript import ir, optimizer

    graph = model.graph
    for name in sorted(gains & set(graph.initializers)):
        gain = graph.initializers[name]
        for x in dict.fromkeys(product.inputs[0] for product in gain.consumers()):
            products = [user for user in x.consumers() if user.op_type != "Shape"]
            factors = _factors(x.producer(), gain.const_value.shape)
            if x.is_graph_output() or not factors or any(gain not in p.inputs for p in products):
                continue
            for i, factor in factors.items():
                values = ir.tensor(factor.const_value.numpy() * gain.const_value.numpy())
                folded = ir.val(f"{name}_{x.name}_{i}", const_value=values)
                graph.register_initializer(folded)
                x.producer().replace_input_with(i, folded)
            for product in products:
                product.outputs[0].replace_all_uses_with(x)
    optimizer.remove_unused_nodes(model)


def _factors(node: Any, shape: Any) -> dict[int, Any]:
    """Return, by position, the constants that a norm's result is proportional to, if any."""
    if node is None or node.op_type not in ("LayerNormalization", "Mul"):
        return {}
    given = {i: x for i, x in enumerate(node.inputs) if x is not None}
    stored = {i: x for i, x in given.items() if x.is_initializer() and x.const_value.shape == shape}
    # An RMS norm ends in a product with its weight.
    wanted = [{0}, {1}] if node.op_type == "Mul" else [set(given) - {0}]
    return stored if set(stored) in wanted else {}
