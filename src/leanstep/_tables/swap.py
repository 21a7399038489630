"""Gives a tensor another's class and contents in place, so that all who hold it see the change."""

from collections import OrderedDict

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from leanstep._torch import HOOK_TABLES, has_hooks, swap_contents, tensor_users


def is_held(tensor: Tensor) -> bool:
    """Tell whether C++ has hold of a tensor: a view, a saved graph, TorchScript or a reducer.

    The node that accumulates its gradient doesn't count, unless someone listens to that node.
    """
    if tensor_users(tensor) == 1:
        return False
    if not tensor.requires_grad or not tensor.is_leaf:
        return True
    with torch.inference_mode(False):
        node = get_gradient_edge(tensor).node
    return tensor_users(tensor) > 2 or has_hooks(node)


def swap(tensor: Tensor, replacement: Tensor) -> None:
    """Make a leaf that `is_held` by nothing into `replacement`, which is used up.

    Unlike `torch.utils.swap_tensors`, this keeps the gradient, the hooks and the attributes, and
    a graph that was built earlier can still be run backward.
    """
    grad, has_graph, old = tensor.grad, tensor_users(tensor) > 1, replacement
    replacement.requires_grad_(tensor.requires_grad)
    if tensor.grad_dtype != tensor.dtype:
        replacement.grad_dtype = tensor.grad_dtype
    tensor.grad = None
    tensor.__class__, old.__class__ = type(old), type(tensor)
    tensor_attributes = dict(vars(tensor))
    vars(tensor).update(vars(old))
    vars(old).update(tensor_attributes)
    swap_contents(tensor, old)
    tensor.grad = grad
    for name in HOOK_TABLES:
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)
            setattr(old, name, OrderedDict())
    if has_graph:
        _pass_gradients_on(old, tensor)


def _pass_gradients_on(old: Tensor, tensor: Tensor) -> None:
    def pass_on(old: Tensor) -> None:
        grad, old.grad = old.grad, None
        if grad is not None:
            torch.autograd.backward(tensor, grad)

    old.data = torch.zeros((), dtype=old.dtype, device=old.device).expand(old.shape)
    old.register_post_accumulate_grad_hook(pass_on)
