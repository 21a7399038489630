"""Recurrent layers as ONNX's own operators, which take sequences of any length."""

from typing import Any

import torch
from torch import Tensor

from leanstep.qat._export.lower_layers import OPSET
from leanstep.qat._ops import Call

# For each of torch's functions: the operator, and which of torch's gates each of its gates is.
_OPERATORS = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}


def recur(call: Call) -> Any:
    """Run a call of `torch.lstm` or its kin, as one operator for each of its layers."""
    if call.recurrent_weights[0] != 2:  # ONNX has no packed sequences.
        return call.run()
    x, start, weights, biased, layers, _, _, bidirectional, batch_first = call.args
    directions, each = 1 + bidirectional, 4 if biased else 2
    if len(weights) != layers * directions * each:  # Nor has it an LSTM with projections.
        return call.run()
    starts = list(start) if call.name == "lstm" else [start]
    name, gates = _OPERATORS[call.name]
    attrs: dict[str, Any] = {
        "hidden_size": int(weights[1].shape[1]),
        "direction": "bidirectional" if bidirectional else "forward",
    }
    if call.name == "gru":
        attrs["linear_before_reset"] = 1
    elif call.name == "rnn_relu":
        attrs["activations"] = ["Relu"] * directions
    x, ends = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        own = weights[layer * directions * each :][: directions * each]
        of_input, of_state, *biases = (_stacked(own[i::each], gates) for i in range(each))
        states = [state[layer * directions : (layer + 1) * directions] for state in starts]
        shape = (x.shape[0], directions, x.shape[1], attrs["hidden_size"])
        x, *end = torch.onnx.ops.symbolic_multi_out(
            name,
            [x, of_input, of_state, torch.cat(biases, 1) if biased else None, None, *states],
            attrs,
            dtypes=[x.dtype] * (1 + len(states)),
            shapes=[shape, *(state.shape for state in states)],
            version=OPSET,
        )
        x = x.transpose(1, 2).flatten(2)
        ends.append(end)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))


def _stacked(weights: list[Tensor], gates: tuple[int, ...]) -> Tensor:
    """Stack one weight of each direction, with its gates in ONNX's order."""
    parts = torch.stack(weights).chunk(len(gates), 1)
    return torch.cat([parts[gate] for gate in gates], 1)
