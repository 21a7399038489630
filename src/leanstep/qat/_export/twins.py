"""One trace for two files: the quantized one, and the float one that it is timed against.

Tracing is most of an export's time. So wherever the two files differ the trace holds both results,
joined by an operator of our own, and each file keeps one of them.
"""

from typing import Any

import torch
from torch import Tensor

DOMAIN = "leanstep"  # That of the operators which are in a trace, but in no file.


def either(quantized: Tensor, floats: Tensor) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::Either", [quantized, floats], dtype=floats.dtype, shape=floats.shape, version=1
    )


def choose(model: Any, *, floats: bool) -> None:
    """Keep one operand of each `either`, and drop all that only the other needed."""
    from onnxscript import ir, optimizer

    for node in model.graph.all_nodes():
        if node.domain == DOMAIN:
            node.replace_input_with(0, node.inputs[floats])
            node.resize_inputs(1)
            node.domain, node.op_type, node.version = "", "Identity", None
    model.opset_imports.pop(DOMAIN, None)
    optimizer.remove_unused_nodes(model)
    ir.passes.common.IdentityEliminationPass()(model)
