"""What `export_onnx` and `convert` both ask of a prepared model."""

from torch import nn

from leanstep.qat._place.plan import Plan
from leanstep.qat._simulate.tables import is_keyed, is_sharded


def check_ready(caller: str, model: nn.Module, plan: Plan) -> None:
    for name, quantize in plan.in_use().items():
        if not quantize.fake_quant_enabled:
            raise RuntimeError(
                f"{caller}: fake quantization is off in {name}, so the result wouldn't compute "
                "what the model does. Call model.apply(qat.enable_fake_quant) first."
            )
    for name, module in model.named_modules():
        if is_sharded(module):
            raise TypeError(
                f"{caller}: {name or 'the model'} is a {type(module).__name__}, of which this "
                "rank has only some rows. Load a checkpoint into a prepared model with a plain "
                "table, and pass that."
            )
        if is_keyed(module) and not type(module).forward.__module__.startswith("leanstep."):
            raise TypeError(
                f"{caller}: {type(module).__name__} overrides a dynamic table's forward, which "
                "is replaced with a search. Do that work in a module that holds the table."
            )
