"""The backward pass that is under way, and the nodes of its graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from leanstep._frames import frames
from leanstep._torch.names import private

#: Returns a number that names the backward pass that this thread is in.
current_backward: Callable[[], int] = private("torch._C._current_graph_task_id")

#: Switches gradients on or off, for a tenth of the cost of `torch.no_grad`.
set_grad_enabled = private("torch._C._set_grad_enabled")

#: Returns the node of the graph that is being run, or None.
running_node: Callable[[], Any] = private("torch._C._current_autograd_node")

#: Returns the number that this thread's next node in the graph will get.
next_node: Callable[[], int] = private("torch._C._autograd._get_sequence_nr")

#: From within a backward pass, tells whether it can be run again.
retains_graph: Callable[[], bool] = private("torch._C._autograd._get_current_graph_task_keep_graph")


def in_backward() -> bool:
    """Tell whether autograd is running us, as it does when it recomputes a checkpoint."""
    return current_backward() != -1


def running_node_number() -> int | None:
    return None if (node := running_node()) is None else node._sequence_nr()


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return an autograd function's `apply`, less its checks for the `torch.func` transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def expected_shape(ctx: Any, position: int = 0) -> torch.Size:
    """From a backward pass, return the shape that autograd demands of one of its gradients."""
    node, number = ctx.next_functions[position]
    return torch.Size(node._input_metadata[number].shape)


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass, have `callback` run when all of its gradients are in."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def defer_to_outer_backward(callback: Callable[[], None]) -> bool:
    """At the end of a backward pass, tell whether it ran inside another, which will then call back.

    Reentrant activation checkpointing nests passes like that.
    """
    outer = running_node()

    def once(_: object) -> None:
        for hook in hooks:
            hook.remove()
        callback()

    following = () if outer is None else outer.next_functions
    hooks = [node.register_prehook(once) for node, _ in following if node is not None]
    return bool(hooks)


def saving_hook() -> object:
    """Return the hook that packs saved tensors now, as a non-reentrant checkpoint's does."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks
    return (hooks(True) or [None])[0]


def is_recomputing() -> bool:
    """Tell whether activation checkpointing is repeating a call that had gradients on."""
    return in_backward() and saving_hook() is not None


def inside_function() -> bool:
    """Tell whether an autograd function, such as a reentrant checkpoint, turned gradients off.

    It turns forward-mode gradients off as well, which `no_grad` doesn't. A function that
    has no place in a graph, as under an outer `no_grad`, doesn't count.
    """
    is_on = torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()
    if is_on or torch.is_inference_mode_enabled():
        return False
    contexts = [
        frame.f_locals.get(frame.f_code.co_varnames[0])
        for frame in frames()
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount
    ]
    nodes: list[Any] = [ctx for ctx in contexts if isinstance(ctx, BackwardCFunction)]
    return not nodes or any(node.next_functions for node in nodes)
