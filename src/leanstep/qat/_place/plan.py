"""What `prepare` decided: the quantizers that apply at each place in a forward pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from leanstep._torch.quantizing import BatchNorm
from leanstep.qat._ops import Kind
from leanstep.qat._simulate.branches import Line
from leanstep.qat._simulate.fake_quant import DynamicFakeQuantize, FakeQuantize
from leanstep.qat._simulate.smoothing import SmoothedInput
from leanstep.qat._simulate.state import Quantizer
from leanstep.qat._simulate.tables import RowFakeQuantize

SomeQuantizer = TypeVar("SomeQuantizer", bound=Quantizer)


class Anchor(NamedTuple):
    """The moment at which one call of a module began, or ended."""

    module: str
    call: int
    inside: bool


class Key(NamedTuple):
    """A place in a forward pass: the nth function of its kind since an anchor.

    Counting from the latest anchor, not from the start, keeps a branch that is skipped or added
    from shifting everything after it. Activation modules aren't anchors, so one ReLU that is
    called twice has two places.
    """

    anchor: Anchor
    kind: Kind
    nth: int


class Origin(NamedTuple):
    """Where a weight lies: in a parameter, or in its transpose, from some row on."""

    parameter: str
    start: int
    rows: int
    transposed: bool


@dataclass(eq=False)
class Site:
    """What happens at one place.

    Attributes:
        operands: By position, the quantizers of operands that arrive in float.
        dynamic: The quantizer of a layer's input, if its range is found at each call.
        upstream: The quantizer of the kernel whose result is a layer's input.
        smoothed: The quantizer that `quantize` gives a linear layer's input in place of those.
        weight: The quantizer of a layer's weight.
        group_size: How many weights of a row share a scale, if not all.
        matrices: By position, the quantizers of a recurrent layer's weights.
        table: The quantizer of a table's rows.
        tied: The place of the layer that has this table for its weight.
        norm: The name of the batch norm that folds into a layer.
        output: The quantizer of the result.
        origin: Where a layer's weight or a table lies, unless it is computed.
    """

    operands: dict[int, FakeQuantize] = field(default_factory=dict)
    dynamic: DynamicFakeQuantize | None = None
    upstream: FakeQuantize | None = None
    smoothed: SmoothedInput | None = None
    weight: FakeQuantize | None = None
    group_size: int | None = None
    matrices: dict[int, FakeQuantize] = field(default_factory=dict)
    table: RowFakeQuantize | None = None
    tied: Key | None = None
    norm: str | None = None
    output: FakeQuantize | None = None
    origin: Origin | None = None

    @property
    def source(self) -> FakeQuantize | None:
        """The quantizer whose fixed grid a layer's input is on, if any."""
        if smoothed := in_use(self.smoothed):
            return None if smoothed.per_token else smoothed
        return in_use(self.operands.get(0)) or in_use(self.upstream)

    @property
    def integer_input(self) -> bool:
        """Whether a layer's input is rounded, in any way."""
        return bool(self.source or in_use(self.dynamic) or in_use(self.smoothed))

    @property
    def weights(self) -> list[Quantizer]:
        return [q for q in (self.weight, self.table, *self.matrices.values()) if q is not None]

    @property
    def inputs(self) -> list[Quantizer]:
        given = (*self.operands.values(), self.dynamic, self.upstream, self.smoothed)
        return [q for q in given if q is not None]


def in_use(quantize: SomeQuantizer | None) -> SomeQuantizer | None:
    """Return the quantizer, unless it is left in float."""
    return None if quantize is None or quantize._in_float else quantize


class Join(NamedTuple):
    """An add or a concatenation whose operands come to share a scale.

    Attributes:
        label: Its name in the summary.
        signals: The positions of the operands that rounding must not wipe out.
        quantizers: Those that round its result, at once or further on.
    """

    label: str
    signals: list[int]
    quantizers: list[Quantizer]


class Operation(NamedTuple):
    """What the summary knows of one call, or of one module that was never called.

    Attributes:
        label: Its name.
        kind: What it computes.
        reason: Why it is in float, if it has no site.
        site: Its quantizers.
        end: The site at which its result is quantized, after any norm and ReLU.
        relu: Whether that site is a ReLU's.
        multiply_adds: How many it made on the example.
        stored: The sizes of its weights, by their names in the model.
    """

    label: str
    kind: Kind
    reason: str = ""
    site: Site | None = None
    end: Site | None = None
    relu: bool = False
    multiply_adds: int = 0
    stored: tuple[tuple[str, int], ...] = ()


@dataclass(repr=False, eq=False)
class Plan:
    """Shared by the modules of a prepared model, and copied and pickled with them.

    Attributes:
        sites: What happens at each place where anything does.
        path: The places with sites that the example passed, in order.
        calls: How often the example called each module.
        lines: After each anchor, the lines from which it called each kind of bare operation.
        norms: The batch norms, by name.
        norm_keys: The place of the folded norm in each (module, call).
        quantizers: The quantizers, by their names in the model.
        unsafe: Those that the model's structure keeps in float, each with the reason.
        additions: The names of those that version 0.1 didn't place.
        replaceable: Those of activations that aren't needed once linear layers are smoothed.
        joins: The adds and concatenations whose operands' ranges must be alike.
        token_layers: The places of linear layers that take a transformer's tokens.
        operations: What the summary reports on.
        agreed: Whether the ranks have compared what they leave in float.
    """

    sites: dict[Key, Site] = field(default_factory=dict)
    path: list[Key] = field(default_factory=list)
    calls: dict[str, int] = field(default_factory=dict)
    lines: dict[tuple[Anchor, Kind], list[Line]] = field(default_factory=dict)
    norms: dict[str, BatchNorm] = field(default_factory=dict)
    norm_keys: dict[tuple[str, int], Key] = field(default_factory=dict)
    quantizers: dict[str, Quantizer] = field(default_factory=dict)
    unsafe: dict[Quantizer, str] = field(default_factory=dict)
    additions: set[str] = field(default_factory=set)
    replaceable: set[Quantizer] = field(default_factory=set)
    joins: dict[Key, Join] = field(default_factory=dict)
    token_layers: set[Key] = field(default_factory=set)
    operations: list[Operation] = field(default_factory=list)
    agreed: bool = False

    def norm_of(self, site: Site) -> BatchNorm | None:
        return None if site.norm is None else self.norms[site.norm]

    def table_of(self, module: str) -> RowFakeQuantize | None:
        """Return the quantizer of the first table that this module looks up, if it is in use."""
        site = self.sites.get(Key(Anchor(module, 0, True), Kind.LOOKUP, 0))
        return None if site is None else in_use(site.table)

    def in_use(self) -> dict[str, Quantizer]:
        """Return the quantizers that aren't left in float, by name."""
        return {name: q for name, q in self.quantizers.items() if not q._in_float}

    def is_smoothed(self) -> bool:
        return any(in_use(site.smoothed) for site in self.sites.values())

    def replaced(self) -> set[Quantizer]:
        """Return the quantizers of activations that smoothed layers have made needless."""
        if not self.is_smoothed():
            return set()
        others = (s for s in self.sites.values() if in_use(s.weight) and not in_use(s.smoothed))
        return self.replaceable.difference(*(site.inputs for site in others))

    def before_loading(
        self, model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any
    ) -> None:
        """Deal with a checkpoint that lacks quantizers.

        One of an earlier release is to compute what it did, so what it lacks is left in float. A
        float one has other weights, which the ranges so far would clip.
        """
        lacking = {name for name in self.quantizers if f"{prefix}{name}._extra_state" not in state}
        if len(lacking) == len(self.quantizers):
            if self._replaces_weights(model, state, prefix):
                self._forget_ranges()
        elif lacking <= self.additions:
            for name in lacking:
                self.quantizers[name]._in_float = "the checkpoint has no quantizer for it"

    def _replaces_weights(self, model: nn.Module, state: dict[str, Any], prefix: str) -> bool:
        """Tell whether this is a whole other float model, not a part or a shard of a checkpoint."""
        static = [q for q in self.quantizers.values() if isinstance(q, FakeQuantize)]
        if any(q.observer.low.is_meta for q in static) or not any(q.calibrated for q in static):
            return False
        steps = {id(q.log_gain) for q in static}
        saved: dict[nn.Parameter, Any] = {}
        for name, weight in model.named_parameters(remove_duplicate=False):
            if id(weight) not in steps and saved.get(weight) is None:  # A tie may be saved once.
                saved[weight] = state.get(prefix + name)
        if not all(isinstance(values, Tensor) for values in saved.values()):
            return False
        return not all(_holds(weight.detach(), values) for weight, values in saved.items())

    def _forget_ranges(self) -> None:
        for quantize in self.quantizers.values():
            if isinstance(quantize, FakeQuantize) and quantize.observer_enabled:
                for buffer in quantize.observer.buffers():
                    buffer.zero_()
                quantize._has_range = False


def _holds(weight: Tensor, values: Tensor) -> bool:
    """Tell whether loading would leave a weight as it is, as it does one of another shape."""
    if weight.shape != values.shape or values.is_meta:
        return True
    return torch.equal(weight, values.to(weight.device, weight.dtype))
