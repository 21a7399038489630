"""The torch functions that can be given a table without reading its values."""

import dis
import functools
import itertools
from dis import Instruction
from types import CodeType
from typing import Any

import torch
from torch import Tensor

_ATTRIBUTES = """
    shape dtype device layout ndim itemsize nbytes names name output_nr volatile
    requires_grad grad _grad grad_dtype grad_fn _grad_fn is_leaf retains_grad _version _cdata
    _backward_hooks _post_accumulate_grad_hooks _base
    is_cpu is_cuda is_xpu is_mps is_meta is_xla is_ipu is_mtia is_maia is_vulkan is_mkldnn
    is_sparse is_sparse_csr is_quantized is_nested
"""
_METHODS = """
    size dim ndimension numel nelement stride storage_offset element_size dim_order get_device
    sparse_dim dense_dim has_names _is_view _is_zerotensor __len__ __hash__ __dir__
    is_contiguous is_floating_point is_complex is_signed is_conj is_neg is_inference is_pinned
    is_shared is_distributed is_same_size is_set_to
    requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook
    new new_tensor new_empty new_zeros new_ones new_full new_empty_strided
"""
_FUNCTIONS = """
    numel is_floating_point is_complex is_signed is_conj is_neg is_inference is_same_size
    get_device result_type empty_like zeros_like ones_like full_like rand_like randn_like
    randint_like
"""


def _existing(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


#: These read no argument's values.
FREE = frozenset(
    [
        *(
            getattr(attribute, access)
            for attribute in _existing(Tensor, _ATTRIBUTES)
            for access in ("__get__", "__set__", "__delete__")
        ),
        *_existing(Tensor, _METHODS),
        *_existing(torch, _FUNCTIONS),
    ]
)

#: So do these, which `Module.to` calls. Dynamo can't trace a set that holds them.
ALSO_FREE = frozenset(_existing(torch, "_has_compatible_shallow_copy_type"))

#: These read the values of their first argument only, as in `x.type_as(table)`.
TEMPLATES = frozenset(_existing(Tensor, "to type_as view_as expand_as reshape_as"))


# Those of the names above that can't hand back the tensor that they are asked of.
_HARMLESS = frozenset(_ATTRIBUTES.split() + _METHODS.split()) - {
    "requires_grad_",
    "_base",
    "_cdata",
}


_REPLACING = ("mul_", "add_", "sub_", "zero_", "copy_")

# How many operands lie on the stack above the tensor that each of these indexes.
_INDEXING = {"BINARY_SUBSCR": 1, "STORE_SUBSCR": 1, "BINARY_SLICE": 2, "STORE_SLICE": 2, "[]": 1}


def _after_alias(code: CodeType, offset: int) -> tuple[list[Instruction], list[Instruction]]:
    """Return all instructions, and those after the `.data` or `.detach()` at `offset`, if it is."""
    program = [i for i in dis.get_instructions(code) if i.opname not in ("PRECALL", "EXTENDED_ARG")]
    at = max(k for k, instruction in enumerate(program) if instruction.offset <= offset)
    if program[at].argval != "data" and not any(
        i.argval == "detach" for i in program[at - 1 : at + 1]
    ):
        return program, []
    calls_next = program[at + 1].opname == "CALL" and program[at].argval == "detach"
    return program, program[at + 1 + calls_next :]


@functools.lru_cache(1024)
def is_only_indexed(code: CodeType, offset: int) -> bool:
    """Tell whether the alias that an instruction takes is used up by `[...]`, as in `w.data[0]`."""
    above = 0
    for step in _after_alias(code, offset)[1]:
        if above == _INDEXING.get(step.argrepr if step.opname == "BINARY_OP" else step.opname):
            return True
        if (step.opname, step.arg, above) == ("COPY", 2, 1):  # as in `w.data[ids] *= 2`
            return True
        # Python 3.11 takes a call's arguments off in an instruction that has been left out.
        calls = step.opname == "CALL"
        above += -1 - step.argval if calls else dis.stack_effect(step.opcode, step.arg)
        if above <= 0 or "JUMP" in step.opname:
            break
    return False


@functools.lru_cache(1024)
def only_metadata_is_read(code: CodeType, offset: int) -> bool:
    """Tell whether the alias that an instruction takes is only asked for its shape or the like.

    That is so in `weight.data.device`. An alias that goes anywhere else may reach code which the
    guard can't see, as in `other.data = weight.data`, so its rows have to be current.
    """
    program, after = _after_alias(code, offset)
    if not after:
        return False

    def asks(instruction: Instruction) -> bool:
        return (
            instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval in _HARMLESS
        )

    following = after[0]
    if following.opname != "STORE_FAST" or "locals" in code.co_names:
        return asks(following)
    # It is kept in a local variable. Later Pythons have instructions that name two at once.
    name = following.argval
    uses = [
        (i, then)
        for i, then in itertools.pairwise(program)
        if "LOAD_FAST" in i.opname and name in (i.argval if type(i.argval) is tuple else [i.argval])
    ]
    return all(asks(then) and (i.argval == name or i.argval[0] != name) for i, then in uses)


@functools.lru_cache(1024)
def lost_edit(code: CodeType, offset: int) -> str | None:
    """Name the method in `.grad.data.mul_()` or its like, if that is what an instruction begins.

    Torch gives the alias of a sparse tensor new values, and leaves the tensor itself as it was.
    """
    later = (i for i in dis.get_instructions(code) if i.offset > offset)
    steps = [i for i in later if i.opname not in ("PRECALL", "CALL", "EXTENDED_ARG")][:2]
    names = [i.argval for i in steps if i.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    lost = len(names) == 2 and names[0] in ("data", "detach") and names[1] in _REPLACING
    return names[1] if lost else None


def name_of(func: Any) -> str:
    """Name a function that `__torch_function__` was given, as its caller would know it."""
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):
        return f"Tensor.{getattr(func.__self__, '__name__', name)}"
    if name == "detach":
        return "Tensor.detach (state_dict calls it)"
    return torch.overrides.resolve_name(func) or name
