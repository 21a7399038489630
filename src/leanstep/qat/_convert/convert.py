"""`convert`."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from leanstep.qat._convert import state
from leanstep.qat._convert.encode import integer_weights
from leanstep.qat._convert.install import Conversion
from leanstep.qat._convert.keyed import KeyedTable
from leanstep.qat._convert.weight import IntegerWeight
from leanstep.qat._ready import check_ready
from leanstep.qat._simulate.forward import Forward, is_prepared, plan_of
from leanstep.qat._simulate.merged import merged_away
from leanstep.qat._simulate.switches import disable_observer
from leanstep.qat._simulate.tables import is_keyed

Model = TypeVar("Model", bound=nn.Module)


@torch.inference_mode(False)  # The weights must outlive any such block.
@torch.no_grad()
def convert(model: Model) -> Model:
    """Return a copy of a prepared model that stores and computes with integers, for inference.

    The copy has the model's class, is in `eval()`, and computes what the simulation does there.
    Tables keep integer rows. Linear layers with a quantized input multiply integers on a CPU with
    AVX-512 VNNI, where torch has a kernel for that. Other layers round as the simulation does, and
    compute in float. `summary` tells which is which. The prepared model is left as it is.

    A model without ranges converts too, to load a converted model's state dict. It can't run
    until it has.

    Args:
        model: A model from `prepare` or `quantize`.

    Examples:
        >>> from leanstep.qat import prepare
        >>> ids = torch.tensor([[3, 999]])
        >>> prepared = prepare(nn.EmbeddingBag(1000, 64), (ids,))
        >>> table = convert(prepared)
        >>> table.state_dict()["weight.rows"].shape
        torch.Size([1000, 72])
        >>> torch.allclose(table(ids), prepared(ids), atol=1e-5)
        True
    """
    plan = plan_of("convert", model)
    check_ready("convert", model, plan)
    _check_unwrapped(model)
    modules = {forward.name: forward.module for forward in _forwards(model)}
    # What `deepcopy` finds in `memo` it takes for the copy, so no float table is ever copied.
    memo: dict[int, Any] = {
        id(weight): nn.Parameter(integers, requires_grad=False)
        for weight, integers in integer_weights(modules, plan)
    }
    keyed = {name: module for name, module in modules.items() if is_keyed(module)}
    for name, table in keyed.items():
        quantize = plan.table_of(name)
        memo[id(table)] = KeyedTable(table, None if quantize is None else quantize.bits)
    for table in keyed.values():
        kept = {k: v for k, v in vars(table).items() if "hook" in k or k in ("forward", "_modules")}
        vars(memo[id(table)]).update(copy.deepcopy(kept, memo))
    converted: Any = copy.deepcopy(model, memo)
    for module in converted.modules():
        if hasattr(module, "max_norm") and isinstance(
            module._parameters.get("weight"), IntegerWeight
        ):
            module.max_norm = None  # The rows were stored within it.
    converted.eval().requires_grad_(False).apply(disable_observer).zero_grad()
    gone = merged_away(model, plan)
    converted._conversion = Conversion(memo[id(plan)], _forwards(converted), gone)
    state.add_hooks(converted)
    return converted


def _forwards(model: nn.Module) -> list[Forward]:
    return [each for m in model.modules() if isinstance(each := vars(m).get("forward"), Forward)]


def _check_unwrapped(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if is_prepared(module) and not isinstance(vars(module).get("forward"), Forward):
            raise ValueError(
                f"convert: the `forward` of {name or 'the model'} was wrapped after qat.prepare. "
                "Undo that, as Accelerate's unwrap_model(model, keep_fp32_wrapper=False) does."
            )
