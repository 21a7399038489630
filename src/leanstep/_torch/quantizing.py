"""What only `qat` needs: attention's projections, checkpoints' frames, and Dynamo's state."""

import itertools
from collections.abc import Callable, Container, Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from leanstep._frames import frames

_F = TypeVar("_F", bound=Callable[..., Any])
_REENTRANT = checkpoint.CheckpointFunction.forward.__code__
_CHECKPOINT_FILE = _REENTRANT.co_filename

BatchNorm = torch.nn.modules.batchnorm._BatchNorm

#: Multiplies two int8 matrices, and sums in int32.
int8_product = torch._int_mm
#: Raises unless a tensor is true, without waiting for the device or breaking a graph.
assert_true = torch._assert_async


def is_plain_memory(x: torch.Tensor) -> bool:
    """Tell whether `x` is just the bytes at its address, and no tracer would miss work on them."""
    return (
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and not (is_in_torch_dispatch_mode() or torch._C._is_tracing())
        and torch._C._has_storage(x)
        and not (x.is_neg() or x.is_nested or torch._is_functional_tensor(x))
        and x.data_ptr() != 0
    )


def base_of(x: torch.Tensor) -> torch.Tensor:
    """Return the tensor that `x` is a view of, or else `x`."""
    return x if x._base is None else x._base


def attention_with(project: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """Return `F.multi_head_attention_forward`, with `project(name, x, weight, bias)` for `linear`.

    To a `TorchFunctionMode` that function is one opaque call. This is torch's own code with other
    globals, so masks and every other option keep their meaning.
    """

    def apart(*given: Any) -> list[torch.Tensor]:
        inputs, weights, biases = given[:3], given[3:6], given[6:] or [None] * 3
        return list(map(project, ("q_proj", "k_proj", "v_proj"), inputs, weights, biases))

    def packed(q: Any, k: Any, v: Any, weight: Any, bias: Any = None) -> list[torch.Tensor]:
        return apart(q, k, v, *weight.chunk(3), *(() if bias is None else bias.chunk(3)))

    replaced = {
        "has_torch_function": lambda _: False,
        "_in_projection": apart,
        "_in_projection_packed": packed,
        "linear": lambda *given: project("out_proj", *given),
    }
    original = F.multi_head_attention_forward
    names = vars(F) | replaced
    del names["__name__"]  # Or Dynamo would look the others up in that module.
    return FunctionType(original.__code__, names, argdefs=original.__defaults__)


def synchronising_group() -> Any:
    """Return the process group of the DDP pass under way, if all its ranks are sure to be in it."""
    ddp: Any = DistributedDataParallel._get_active_ddp_module()
    if ddp is None or not ddp.require_backward_grad_sync or ddp._join_config.enable:
        return None
    return ddp.process_group


def checkpointed_functions(until: Container[CodeType]) -> Iterator[tuple[object, str]]:
    """Yield, as (object, attribute), the function that each enclosing checkpoint will run again.

    `torch.utils.checkpoint` restores autocast and the random state for its second pass, but has
    no way to register more. The search ends at the first frame whose code is in `until`.
    """
    for frame in itertools.takewhile(lambda frame: frame.f_code not in until, frames()):
        if frame.f_code is _REENTRANT:
            yield frame.f_locals["ctx"], "run_function"
        elif frame.f_code.co_filename == _CHECKPOINT_FILE and "gen" in frame.f_locals:
            region = frame.f_locals["gen"].gi_frame.f_locals.get("new_frame")
            if region is not None:
                yield region, "recompute_fn"


def run_while_tracing(function: _F) -> _F:
    """Do `torch.compiler.assume_constant_result`, which would import Dynamo for everyone."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def traced_frame() -> Any:
    """Return the frame that Dynamo is tracing, with its callers, as Python's own would look."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    def frame(tx: Any) -> Any:
        if tx is None:
            return None
        where = {"f_lineno": tx.lineno, "f_lasti": tx.current_instruction.offset}
        return SimpleNamespace(
            f_code=tx.f_code, f_globals=tx.f_globals, f_back=frame(tx.parent), **where
        )

    return frame(InstructionTranslator.current_tx().output.current_tx)


def size_assumptions(program: torch.export.ExportedProgram) -> tuple[list[list[Any]], list[Any]]:
    """Return a program's input shapes, and the conditions on their sizes, as SymPy expressions."""
    nodes = {node.name: node for node in program.graph.nodes}
    shapes = [nodes[str(name)].meta["val"].shape for name in program.graph_signature.user_inputs]
    sizes: Any = [size for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    symbolic = [[x.node.expr if isinstance(x, torch.SymInt) else x for x in s] for s in shapes]
    if not sizes:
        return symbolic, []
    env = sizes[0].node.shape_env
    asserts = [each for group in env.deferred_runtime_asserts.values() for each in group]
    conditions = [env.replace(each.expr) for each in (*env.guards, *asserts)]
    for size, bounds in program.range_constraints.items():
        conditions.append(size >= bounds.lower)
        if bounds.upper < 2**63:
            conditions.append(size <= bounds.upper)
    return symbolic, conditions
