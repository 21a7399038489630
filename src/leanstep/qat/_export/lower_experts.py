"""A mixture's grouped product, in which each run of rows meets its own expert's matrix.

The runs' lengths depend on the data, which a trace can't follow. So the trace holds one operator of
our own, and the file gets standard ones in its place.
"""

from typing import Any

import torch
from torch import Tensor

from leanstep.qat._export.twins import DOMAIN


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply the rows of `x` up to each of the `ends` by the next of the matrices."""
    # Torch leaves rows past the last end undefined. Here they go to the last expert.
    edges = torch.cat([ends.new_zeros(1), ends[:-1], ends.new_full((1,), x.shape[0])]).long()
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::Experts",
        [x, edges[1:] - edges[:-1], *matrices.unbind()],
        dtype=x.dtype,
        shape=(x.shape[0], matrices.shape[2]),
        version=1,
    )


def expand_experts(graph: Any) -> None:
    """Write each grouped product as a Split, a MatMul for each expert, and a Concat."""
    from onnxscript import ir

    for node in [n for n in graph if (n.domain, n.op_type) == (DOMAIN, "Experts")]:
        x, counts, *matrices = node.inputs
        split = ir.node("Split", [x, counts], {"axis": 0}, num_outputs=len(matrices))
        products = [ir.node("MatMul", pair) for pair in zip(split.outputs, matrices, strict=True)]
        joined = ir.node("Concat", [product.outputs[0] for product in products], {"axis": 0})
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [split, *products, joined], node.outputs, joined.outputs
        )
