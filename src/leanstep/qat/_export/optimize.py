"""Simplifying the exporter's graph.

These are the passes of onnxscript's own optimizer, with fewer rules. That one searches the whole
graph for a partner to each Slice, which takes minutes on a deep decoder. Fusions are left to the
runtime.
"""

from typing import Any

from leanstep.qat._export.lower_experts import expand_experts

_RULES = (
    *("add_0", "mul_by_1", "no_op_cast", "no_op_expand", "no_op_transpose", "cast_cast"),
    *("collapse_slice", "collapse_slice2", "no_op_dynamic_scatter_nd", "no_op_static_scatter_nd"),
    *("materialize_reshape_shape", "reshape_reshape", "squeeze_reshape_1d", "transpose_transpose"),
    *("remove_optional_bias_from_conv", "remove_optional_bias_from_conv_transpose"),
)


def optimize(model: Any) -> None:
    from onnxscript import ir, optimizer, rewriter
    from onnxscript.rewriter.rules import common as rules

    passes = ir.passes.common
    optimizer.remove_unused_nodes(model)
    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_may_fold)
    optimizer.remove_unused_nodes(model)
    rewriter.rewrite(model, [getattr(rules, f"{name}_rule") for name in _RULES])
    optimizer.fold_constants(model, should_fold=_may_fold)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
    expand_experts(model.graph)


def _may_fold(node: Any) -> bool | None:
    """Keep the optimizer from turning our integers back into floats, or copying our constants."""
    stored = (x.name for x in node.inputs if x is not None and x.is_initializer())
    noisy = node.op_type == "Split"  # It can't fold one, and logs a warning for each that it tries.
    return False if noisy or any(name.startswith("q.") for name in stored) else None
