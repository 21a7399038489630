"""What `prepare` decided: the quantizers that apply at each place in a forward pass."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ._fake_quant import FakeQuantize
from ._ops import Kind
from ._tables import RowFakeQuantize
from ._torch import BatchNorm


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


@dataclass
class Site:
    """What happens at one place.

    Attributes:
        operands: By position, the quantizers of operands that arrive in float.
        weight: The quantizer of a layer's weight or a table's rows.
        source: The quantizer whose grid a layer's input is on.
        norm: The name of the batch norm that folds into a layer.
        output: The quantizer of the result.
    """

    operands: dict[int, FakeQuantize] = field(default_factory=dict)
    weight: FakeQuantize | RowFakeQuantize | None = None
    source: FakeQuantize | None = None
    norm: str | None = None
    output: FakeQuantize | None = None


class Note(NamedTuple):
    """One line of the summary."""

    section: str
    name: str
    text: str


@dataclass(repr=False, eq=False)
class Plan:
    """Shared by the modules of a prepared model, and copied and pickled with them.

    Attributes:
        sites: What happens at each place where anything does.
        path: Every place that the example passed, in order.
        calls: How often the example called each module.
        norms: The batch norms, by name.
        norm_keys: The place of the folded norm in each (module, call).
        quantizers: The quantizers, by their names in the model.
        notes: The lines of the summary.
    """

    sites: dict[Key, Site] = field(default_factory=dict)
    path: list[Key] = field(default_factory=list)
    calls: dict[str, int] = field(default_factory=dict)
    norms: dict[str, BatchNorm] = field(default_factory=dict)
    norm_keys: dict[tuple[str, int], Key] = field(default_factory=dict)
    quantizers: dict[str, nn.Module] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    def norm_of(self, site: Site) -> BatchNorm | None:
        return None if site.norm is None else self.norms[site.norm]
