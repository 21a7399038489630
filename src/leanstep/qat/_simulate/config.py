"""Which quantizers a model gets."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Literal, final

from leanstep.qat._simulate.fake_quant import FakeQuantize, check_bits, check_factory
from leanstep.qat._simulate.observers import MovingAverageObserver, MSEObserver

_GROUP_SIZES = (16, 32, 64, 128, 256)


@final
@dataclass(frozen=True)
class QConfig:
    """The quantizers for a model's activations, weights and tables. `qconfig` makes common ones.

    Args:
        activation: Makes a per-tensor `FakeQuantize`.
        weight: Makes a symmetric `FakeQuantize`.
        embedding_bits: 8 or 4, for the rows of `nn.Embedding` and `nn.EmbeddingBag`.
        overrides: Maps a module's name, in which `*` matches anything, to the `QConfig` for it
            and all that it holds, or to None to leave it in float. The entry for the innermost
            module wins, and of several for one module, the last.
        activations: As for `qconfig`. Only "static" activations use `activation`.
        group_size: As for `qconfig`.

    Examples:
        >>> from leanstep.qat import MinMaxObserver
        >>> config = QConfig(
        ...     activation=partial(FakeQuantize, observer=MinMaxObserver),
        ...     weight=partial(FakeQuantize, 6, symmetric=True, per_channel=True),
        ...     overrides={"head": None},
        ... )
        >>> config.weight().bits
        6
    """

    activation: Callable[[], FakeQuantize]
    weight: Callable[[], FakeQuantize]
    embedding_bits: int = 8
    overrides: Mapping[str, "QConfig | None"] = field(default_factory=dict, hash=False)
    activations: Literal["static", "dynamic"] | None = "static"
    group_size: int | None = None

    def __post_init__(self) -> None:
        for name, make in (("activation", self.activation), ("weight", self.weight)):
            check_factory("QConfig", name, make, FakeQuantize, "FakeQuantize")
        if self.activation().per_channel:
            raise ValueError(
                "QConfig: the activation quantizer is per-channel, which integer kernels can't "
                "run. Pass per_channel=False."
            )
        if not self.weight().symmetric:
            raise ValueError(
                "QConfig: the weight quantizer is asymmetric, so a negative batch-norm gamma "
                "wouldn't fold. Pass symmetric=True."
            )
        if self.embedding_bits not in (4, 8):
            raise ValueError(f"QConfig: embedding_bits={self.embedding_bits!r}. Pass 8 or 4.")
        if self.activations not in ("static", "dynamic", None):
            raise ValueError(
                f'QConfig: activations={self.activations!r}. Pass "static", "dynamic", or None to '
                "quantize the weights alone."
            )
        if self.activations == "dynamic" and self.activation().bits != 8:
            raise ValueError(
                f"QConfig: dynamic activations have 8 bits in ONNX, not {self.activation().bits}. "
                'Pass activation_bits=8, or activations="static".'
            )
        if self.group_size is not None:
            if not isinstance(self.group_size, int) or self.group_size not in _GROUP_SIZES:
                raise ValueError(
                    f"QConfig: group_size={self.group_size!r} has no integer kernel. Pass one of "
                    f"{_GROUP_SIZES}, or None."
                )
            if not self.weight().per_channel:
                raise ValueError(
                    f"QConfig: group_size={self.group_size} asks for a scale for each group, but "
                    "the weight quantizer has one for the tensor. Pass per_channel=True."
                )
        if not isinstance(self.overrides, Mapping) or not all(
            isinstance(pattern, str) for pattern in self.overrides
        ):
            raise TypeError(
                f"QConfig: overrides={self.overrides!r} doesn't map modules' names to settings. "
                'Pass a dict such as {"head": None}.'
            )
        object.__setattr__(self, "overrides", dict(self.overrides))  # The class is frozen.
        for pattern, config in self.overrides.items():
            if config is not None and (not isinstance(config, QConfig) or config.overrides):
                raise ValueError(
                    f"QConfig: the override for {pattern!r} is {config!r}. Pass None, or a "
                    "QConfig with no overrides of its own."
                )


def qconfig(
    weight_bits: int = 8,
    activation_bits: int = 8,
    embedding_bits: int = 8,
    *,
    per_channel: bool = True,
    learned: bool = False,
    overrides: Mapping[str, QConfig | None] | None = None,
    activations: Literal["static", "dynamic"] | None = "static",
    group_size: int | None = None,
) -> QConfig:
    """Return a `QConfig` with observers that suit the bit widths.

    Weights take their range from their current values, and activations from a moving average.
    The range is the extremes above 4 bits, and the one of least squared error at 4 and below.

    Args:
        weight_bits: From 2 to 8.
        activation_bits: From 2 to 8.
        embedding_bits: 8 or 4.
        per_channel: Give each output channel of a weight its own scale.
        learned: Learn the step sizes. Make the optimizer after `prepare`, so that it has them.
        overrides: Other settings, or None for float, by module name. See `QConfig`.
        activations: "static" gives each activation one range, found beforehand. With "dynamic",
            a linear layer rounds each input over that input's own range, and other layers
            quantize their weights alone. With None, all layers do.
        group_size: Give each run of this many weights in a linear layer's row its own scale: 16,
            32, 64, 128 or 256. Such a layer takes its input in float, whatever `activations` is.

    Examples:
        >>> config = qconfig(weight_bits=4, overrides={"stem": qconfig(), "head": None})
        >>> config.weight().bits, config.activation().bits
        (4, 8)
    """
    check_bits("qconfig", "weight_bits", weight_bits)
    check_bits("qconfig", "activation_bits", activation_bits)
    of_weights, of_activations = (
        MSEObserver if bits <= 4 else MovingAverageObserver
        for bits in (weight_bits, activation_bits)
    )
    return QConfig(
        activation=partial(FakeQuantize, activation_bits, observer=of_activations, learned=learned),
        weight=partial(
            FakeQuantize,
            weight_bits,
            symmetric=True,
            per_channel=per_channel,
            observer=partial(of_weights, momentum=1.0),
            learned=learned,
        ),
        embedding_bits=embedding_bits,
        overrides=overrides or {},
        activations=activations,
        group_size=group_size,
    )


default_qat_qconfig = qconfig()


def check_config(caller: str, config: object) -> None:
    if not isinstance(config, QConfig):
        kind = f"{type(config).__module__}.{type(config).__qualname__}"
        raise TypeError(
            f"{caller}: qconfig is a {kind}. Pass a leanstep.qat.QConfig, such as "
            "qat.default_qat_qconfig or qat.qconfig(weight_bits=4)."
        )


def check_overrides(config: QConfig, names: Collection[str]) -> None:
    """Refuse an override that matches nothing, since it is most likely misspelt."""
    for pattern in config.overrides:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"prepare: the override {pattern!r} matches no module. Use a name from "
                "model.named_modules(). The model was not changed."
            )


def config_for(config: QConfig, name: str) -> QConfig | None:
    """Return the settings of the module with this name, or None if it stays in float."""
    while True:
        for pattern in reversed(list(config.overrides)):
            if fnmatchcase(name, pattern):
                return config.overrides[pattern]
        if not name:
            return config
        name = name.rpartition(".")[0]
