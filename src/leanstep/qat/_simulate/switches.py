"""Switches for `model.apply`. Called on a module directly, each reaches all that it holds."""

from torch import nn

from leanstep.qat._simulate.state import AddedState


def _set(module: nn.Module, switch: str, on: bool) -> None:
    for part in module.modules():
        if isinstance(part, AddedState) and switch in part._switches:
            setattr(part, switch, on)


def enable_fake_quant(module: nn.Module) -> None:
    """Round weights, activations and table rows. This is how a model starts.

    Examples:
        >>> from leanstep.qat import FakeQuantize
        >>> FakeQuantize().apply(disable_fake_quant).apply(enable_fake_quant).fake_quant_enabled
        True
    """
    _set(module, "fake_quant_enabled", True)


def disable_fake_quant(module: nn.Module) -> None:
    """Compute in float. Observers go on observing.

    Examples:
        >>> import torch
        >>> from leanstep.qat import FakeQuantize
        >>> FakeQuantize(bits=2).apply(disable_fake_quant)(torch.tensor([0.1, 3.0]))
        tensor([0.1000, 3.0000])
    """
    _set(module, "fake_quant_enabled", False)


def enable_observer(module: nn.Module) -> None:
    """Update the ranges on every forward pass in `train()`. This is how a model starts.

    Examples:
        >>> from leanstep.qat import FakeQuantize
        >>> FakeQuantize().apply(disable_observer).apply(enable_observer).observer_enabled
        True
    """
    _set(module, "observer_enabled", True)


def disable_observer(module: nn.Module) -> None:
    """Keep the ranges as they are, so that the weights can settle on a fixed grid.

    Examples:
        >>> import torch
        >>> from leanstep.qat import FakeQuantize
        >>> quantize = FakeQuantize(bits=2)
        >>> _ = quantize(torch.tensor([0.0, 3.0]))
        >>> quantize.apply(disable_observer)(torch.tensor([100.0]))
        tensor([3.])
    """
    _set(module, "observer_enabled", False)


def freeze_bn_stats(module: nn.Module) -> None:
    """Make batch norms use their running statistics, and keep them, even in `train()`.

    It reaches `ConvBn2d`, `ConvBnReLU2d` and every batch norm of a prepared model. Gamma and beta
    still learn.

    Examples:
        >>> from leanstep.qat import ConvBn2d
        >>> ConvBn2d(1, 1, 1).apply(freeze_bn_stats).train().freeze_bn
        True
    """
    _set(module, "frozen", True)


def update_bn_stats(module: nn.Module) -> None:
    """Undo `freeze_bn_stats`.

    Examples:
        >>> from leanstep.qat import ConvBn2d
        >>> ConvBn2d(1, 1, 1, freeze_bn=True).apply(update_bn_stats).freeze_bn
        False
    """
    _set(module, "frozen", False)
