"""Convolution, batch norm and ReLU as one module, for models that are put together by hand."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self, final

import torch
from torch import Tensor, nn

from leanstep._torch.quantizing import BatchNorm
from leanstep.qat._simulate.config import QConfig, check_config, default_qat_qconfig
from leanstep.qat._simulate.fold import fake_quantize_weight
from leanstep.qat._simulate.state import NormSwitch

Pair = int | tuple[int, int]


@contextmanager
def running_statistics(norm: BatchNorm, frozen: bool) -> Iterator[None]:
    """While `frozen`, make the norm use its running statistics and leave them alone."""
    training = norm.training
    norm.training = training and not frozen
    try:
        yield
    finally:
        norm.training = training


class FusedConv(nn.Conv2d):
    """What `ConvBn2d` and `ConvBnReLU2d` have in common: all but the ReLU."""

    _relu: ClassVar[bool]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool | None = None,
        padding_mode: Any = "zeros",
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        freeze_bn: bool = False,
        qconfig: QConfig | None = None,
    ) -> None:
        qconfig = default_qat_qconfig if qconfig is None else qconfig
        check_config(type(self).__name__, qconfig)
        if qconfig.activations != "static":
            raise ValueError(
                f"{type(self).__name__}: activations={qconfig.activations!r}, but this module "
                'always quantizes its output. Pass "static", or use qat.prepare on float modules.'
            )
        geometry = (kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *geometry, groups, bool(bias), padding_mode)
        self.qconfig = qconfig
        self.bn = nn.BatchNorm2d(out_channels, eps, momentum)
        self.bn_switch = NormSwitch(freeze_bn)
        self.weight_fake_quant = qconfig.weight().sized_for(self.weight)
        self.activation_post_process = qconfig.activation().sized_for(self.weight)
        # In a prepared model it is the model that applies the quantizers, and exports them.
        self._prepared = False

    @classmethod
    def from_float(cls, module: Iterable[nn.Module], qconfig: QConfig | None = None) -> Self:
        """Fuse float modules, sharing their parameters and running statistics.

        Args:
            module: A sequence of `nn.Conv2d`, `nn.BatchNorm2d` and, for `ConvBnReLU2d`, an
                optional `nn.ReLU`.
            qconfig: The quantizers. Without it, `module.qconfig` is used.
        """
        caller = f"{cls.__name__}.from_float"
        conv, norm = cls._parts(caller, module)
        qconfig = getattr(module, "qconfig", None) if qconfig is None else qconfig
        if qconfig is None:
            raise ValueError(
                f"{caller}: there is no qconfig. Pass qconfig=qat.default_qat_qconfig, or set "
                "module.qconfig."
            )
        check_config(caller, qconfig)
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        settings = {name: getattr(conv, name) for name in names}
        with torch.device("meta"):  # Draws no random numbers for weights that are replaced.
            fused = cls(conv.in_channels, conv.out_channels, **settings, qconfig=qconfig)
        fused.weight, fused.bias = conv.weight, conv.bias
        fused.weight_fake_quant.sized_for(conv.weight)
        fused.activation_post_process.sized_for(conv.weight)
        fused.train(conv.training)
        fused.bn = type(norm)(norm.num_features, norm.eps, norm.momentum, norm.affine)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(fused.bn, name, getattr(norm, name))
        if isinstance(norm, nn.SyncBatchNorm):
            fused.bn.process_group = norm.process_group
        fused.bn.train(norm.training)
        return fused

    @classmethod
    def _parts(cls, caller: str, module: Iterable[nn.Module]) -> tuple[nn.Conv2d, Any]:
        parts: list[Any] = list(module) if isinstance(module, Iterable) else [module]
        kinds = [type(part) for part in parts]
        starts = [nn.Conv2d, nn.BatchNorm2d], [nn.Conv2d, nn.SyncBatchNorm]
        if kinds[:2] not in starts or kinds[2:] not in ([], [nn.ReLU] * cls._relu):
            raise TypeError(
                f"{caller}: got {', '.join(kind.__name__ for kind in kinds)}. Pass Conv2d and "
                "BatchNorm2d, and a ReLU only to ConvBnReLU2d. For anything else, subclasses "
                "included, use qat.prepare."
            )
        conv, norm = parts[:2]
        if norm.num_features != conv.out_channels:
            raise ValueError(
                f"{caller}: the convolution has {conv.out_channels} output channels and the norm "
                f"has {norm.num_features}. Pass the norm that follows this convolution."
            )
        if norm.running_var is None:
            raise ValueError(
                f"{caller}: the norm has no running statistics to fold. Make it with "
                "track_running_stats=True."
            )
        return conv, norm

    @property
    def freeze_bn(self) -> bool:
        """Whether the running statistics are used, and left alone, even in `train()`."""
        return self.bn_switch.frozen

    @freeze_bn.setter
    def freeze_bn(self, frozen: bool) -> None:
        self.bn_switch.frozen = frozen

    def freeze_bn_stats(self) -> Self:
        """Normalise with the running statistics from now on. Gamma and beta still learn."""
        self.freeze_bn = True
        return self

    def update_bn_stats(self) -> Self:
        """Undo `freeze_bn_stats`."""
        self.freeze_bn = False
        return self

    def reset_running_stats(self) -> None:
        """Forget the running mean and variance."""
        self.bn.reset_running_stats()

    def reset_bn_parameters(self) -> None:
        """Forget the running statistics, and set gamma to 1 and beta to 0."""
        self.bn.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if not self._prepared:
            weight = fake_quantize_weight(self.weight_fake_quant, weight, self.bn)
        with running_statistics(self.bn, self.freeze_bn):
            output = self.bn(self._conv_forward(input, weight, self.bias))
        if self._relu:
            output = output.relu()
        return output if self._prepared else self.activation_post_process(output)


@final
class ConvBn2d(FusedConv):
    """`Conv2d` then `BatchNorm2d`, trained as the one integer convolution that they will become.

    It runs one convolution. What is quantized is the folded weight,
    `w * gamma / sqrt(running_var + eps)`, and then the output. In training the batch's statistics
    normalise the output, and the running ones update as `BatchNorm2d`'s do. Arguments that aren't
    listed here are as for `nn.Conv2d`.

    Args:
        bias: Whether the convolution has a bias. By default it has none.
        eps: As for `nn.BatchNorm2d`.
        momentum: As for `nn.BatchNorm2d`.
        freeze_bn: Start with the running statistics frozen.
        qconfig: The quantizers; by default, `default_qat_qconfig`.

    Examples:
        >>> layer = ConvBn2d(3, 8, kernel_size=3)
        >>> output = layer(torch.randn(4, 3, 16, 16))
        >>> output.shape, len(output.unique()) <= 256
        (torch.Size([4, 8, 14, 14]), True)
    """

    _relu = False


@final
class ConvBnReLU2d(FusedConv):
    """`ConvBn2d` with a ReLU before the output is quantized. It takes the same arguments.

    Examples:
        >>> floats = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        >>> layer = ConvBnReLU2d.from_float(floats, default_qat_qconfig)
        >>> layer.weight is floats[0].weight, bool(layer(torch.randn(4, 3, 8, 8)).min() == 0)
        (True, True)
    """

    _relu = True
