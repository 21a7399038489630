"""The torch functions that matter to quantization, whichever way a model spells them."""

import inspect
import math
from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep._nest import tensors
from leanstep.qat._simulate.grid import Bounds


class Kind(StrEnum):
    CONV = "conv"
    TRANSPOSED_CONV = "transposed_conv"
    LINEAR = "linear"
    MATMUL = "matmul"  # A product with a matrix, which may be a linear layer in other words.
    RECURRENT = "recurrent"
    LOOKUP = "lookup"
    NORM = "norm"
    RELU = "relu"
    ADD = "add"
    CAT = "cat"
    POOL = "pool"
    MOVE = "move"  # Selects or rearranges values, which so stay on their grid.
    OTHER = "other"


_NAMES = {
    Kind.CONV: "conv1d conv2d conv3d",
    Kind.TRANSPOSED_CONV: "conv_transpose1d conv_transpose2d conv_transpose3d",
    Kind.LINEAR: "linear",
    Kind.MATMUL: "addmm mm matmul __matmul__",
    Kind.RECURRENT: "lstm gru rnn_tanh rnn_relu",
    Kind.LOOKUP: "embedding embedding_bag",
    Kind.NORM: "batch_norm",
    Kind.RELU: "relu relu_ relu6 hardtanh hardtanh_",
    Kind.ADD: "add add_ __add__ __iadd__",
    Kind.CAT: "cat concat concatenate",
    Kind.POOL: "mean avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d",
    Kind.MOVE: (
        "max_pool1d max_pool2d adaptive_max_pool1d adaptive_max_pool2d pad flatten unflatten view "
        "reshape squeeze unsqueeze permute transpose contiguous clone dropout dropout1d dropout2d"
    ),
}
_KINDS = {
    getattr(owner, name): kind
    for kind, names in _NAMES.items()
    for name in names.split()
    for owner in ((F,) if kind in (Kind.LOOKUP, Kind.NORM) else (F, torch, Tensor))
    if hasattr(owner, name)
}
_SPELLINGS = {func: func.__name__ for func in _KINDS}  # Dynamo can't read a builtin's name.
_NUMPY_NAMES = {"dim": "axis", "keepdim": "keepdims"}  # Torch takes these too.
_SIGNATURES = {f: inspect.signature(f) for f in (F.embedding, F.embedding_bag, F.batch_norm)}


class Call(NamedTuple):
    """One call of a torch function."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return _SPELLINGS.get(self.func) or getattr(self.func, "__name__", "function")

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def get(self, index: int, name: str, default: Any = None) -> Any:
        if index < len(self.args):
            return self.args[index]
        return self.kwargs.get(name if name in self.kwargs else _NUMPY_NAMES.get(name, ""), default)

    def put(self, index: int, name: str, value: object) -> "Call":
        if index < len(self.args):
            return self._replace(args=(*self.args[:index], value, *self.args[index + 1 :]))
        return self._replace(kwargs={**self.kwargs, name: value})

    def arguments(self) -> dict[str, Any]:
        """Return every argument of a lookup or a norm by name, defaults included."""
        bound = _SIGNATURES[self.func].bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments

    @property
    def input(self) -> Any:
        return self.get(0, "input")

    @property
    def inplace(self) -> bool:
        return self.name in ("relu_", "hardtanh_", "add_", "__iadd__") or bool(
            self.kwargs.get("inplace")
        )

    @property
    def bounds(self) -> Bounds:
        """What a ReLU, or one of its kin, clamps to."""
        if self.name.startswith("hardtanh"):
            return self.get(1, "min_val", -1.0), self.get(2, "max_val", 1.0)
        return 0.0, 6.0 if self.name == "relu6" else math.inf

    def as_linear(self) -> "Call":
        """Spell a call of the kind MATMUL as `F.linear`."""
        if self.name == "addmm":
            x, matrix, bias = self.get(1, "mat1"), self.get(2, "mat2"), self.input
        else:
            x, matrix, bias = (
                self.input,
                self.get(1, "mat2" if self.name == "mm" else "other"),
                None,
            )
        return Call(F.linear, (x, matrix.t(), bias), {})

    def by_output_channel(self, kind: Kind, weight: Tensor) -> Tensor:
        """Bring a weight's output channels to dimension 0. A second application undoes that."""
        if kind is not Kind.TRANSPOSED_CONV:
            return weight
        return weight.unflatten(0, (self.get(6, "groups", 1), -1)).transpose(1, 2).flatten(0, 1)

    @property
    def recurrent_weights(self) -> tuple[int, list[Tensor]]:
        """The place and the value of a recurrent call's list of matrices and biases."""
        index = 2 if isinstance(self.args[3], bool) else 3  # A packed sequence adds its sizes.
        return index, list(self.args[index])

    def operands(self, kind: Kind) -> list[Any]:
        """Return the activations that the call computes on."""
        if kind is Kind.CAT:
            return list(self.get(0, "tensors"))
        return [self.input, self.get(1, "other")] if kind is Kind.ADD else [self.input]

    def with_operands(self, kind: Kind, operands: list[Tensor]) -> "Call":
        if kind is Kind.CAT:
            return self.put(0, "tensors", operands)
        call = self.put(0, "input", operands[0])
        return call.put(1, "other", operands[1]) if kind is Kind.ADD else call


def classify(call: Call) -> Kind:
    """Return the kind of a call, or OTHER if its arguments rule out an integer form."""
    kind = _KINDS.get(call.func, Kind.OTHER)
    if kind in (Kind.OTHER, Kind.LOOKUP):
        return kind
    if "out" in call.kwargs or not all(map(_is_float, call.operands(kind))):
        return Kind.OTHER
    if kind is Kind.ADD:
        fits = len(call.args) <= 2 and call.kwargs.get("alpha", 1) == 1
    elif kind is Kind.MATMUL:
        names = ("mat2", "other")
        matrix = next((call.kwargs[name] for name in names if name in call.kwargs), None)
        matrix = call.args[-1] if matrix is None else matrix
        unscaled = call.kwargs.get("alpha", 1) == call.kwargs.get("beta", 1) == 1
        fits = unscaled and len(call.args) <= 3 and _is_float(matrix) and matrix.dim() == 2
    elif kind is Kind.RELU:
        fits = call.bounds[0] <= 0 < call.bounds[1]
    elif call.name == "mean":
        fits = is_global_pool(call)
    elif call.name == "pad":
        fits = not call.get(3, "value")
    elif call.name.startswith("dropout"):  # One that stays on in eval() scales what it keeps.
        fits = not call.get(2, "training", call.kwargs.get("train")) or not call.get(1, "p")
    elif call.name == "view":
        fits = not isinstance(call.get(1, "dtype"), torch.dtype)
    else:
        fits = True
    return kind if fits else Kind.OTHER


def is_global_pool(call: Call) -> bool:
    """Tell whether a pool or a mean averages all the spatial dimensions of a batch."""
    rank = call.input.dim()
    if call.name == "mean":
        dims = _listed(call.get(1, "dim"))
        spatial = list(range(2, rank))
        return rank > 2 and None not in dims and sorted(d % rank for d in dims) == spatial
    batched = rank == (3 if call.name.endswith("1d") else 4)
    return "adaptive" in call.name and batched and set(_listed(call.get(1, "output_size"))) == {1}


def grouped_operands(call: Call) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return the rows, the matrices and the runs' ends of a mixture of experts' grouped product."""
    if call.name.partition(".")[0].strip("_") not in ("grouped_mm", "grouped_mm_fallback"):
        return None
    given = tensors((call.args, call.kwargs))
    return (given[0], given[1], given[2]) if [x.dim() for x in given] == [2, 3, 1] else None


def multiply_adds(call: Call, kind: Kind, output: Tensor) -> int:
    """Count the multiply-adds of a convolution, a matrix product or an attention; else 0."""
    if kind in (Kind.CONV, Kind.LINEAR, Kind.TRANSPOSED_CONV):
        each = math.prod(call.get(1, "weight").shape[1:])
        return each * (call.input if kind is Kind.TRANSPOSED_CONV else output).numel()
    if kind is Kind.RECURRENT:
        matrices = [weight for weight in call.recurrent_weights[1] if weight.dim() == 2]
        return math.prod(call.input.shape[:-1]) * sum(weight.numel() for weight in matrices)
    given = tensors((call.args, call.kwargs))
    if call.name in ("mm", "bmm", "matmul", "__matmul__", "addmm", "baddbmm"):
        return output.numel() * given[-2].shape[-1]
    if grouped := grouped_operands(call):
        return output.numel() * grouped[0].shape[-1]
    if call.name == "scaled_dot_product_attention":
        query, key = call.get(0, "query"), call.get(1, "key")
        return (query.numel() + output.numel()) * key.shape[-2]
    if call.name == "einsum" and len(given) == 2 and isinstance(call.args[0], str):
        terms, _, kept = call.args[0].replace(" ", "").partition("->")
        before, _, after = terms.partition(",")[0].partition("...")
        sizes = dict(zip(before, given[0].shape, strict=False))
        sizes |= zip(reversed(after), reversed(given[0].shape), strict=False)
        return output.numel() * math.prod(size for axis, size in sizes.items() if axis not in kept)
    return 0


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]
