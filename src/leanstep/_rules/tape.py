"""A rule as a list of operations, which any back end can play.

Numbers that depend on the options are a tape's arguments, its *scalars*, and no part of it. So a
new learning rate gives the same tape, and needs no new kernel.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from leanstep._rules.rule import Kind

#: A name and its operands. A leaf has one operand, a number. The operands of any other operation
#: are the positions of earlier ones.
Op: TypeAlias = tuple[Any, ...]

#: Leaves that are the same all along a row: one of the `scalar`s, a field of the missed steps'
#: `span` or of their `average_span`, a `constant`, and the `weight` of an id in its bag.
_ROW_LEAVES = frozenset({"scalar", "span", "average_span", "constant", "weight"})

#: The other leaves are one of the table's `tensor`s, the `grad` or a `zero` in its place, a plane
#: of a `buffer` outside the table, and three words: a constant `word`, the element's `index`, and
#: the rounding `key`.
LEAVES = _ROW_LEAVES | {"tensor", "grad", "zero", "buffer", "word", "index", "key"}

#: Besides the operations below there are `where` and `ftz`, which changes nothing but lets the
#: tape's kernels flush denormal numbers to zero. For the drifts, see rule.py and average.py.
DRIFTS = frozenset({"drift", "average_drift"})
UNARY = frozenset({"neg", "abs", "sqrt", "sign", "exp", "log"})
BINARY = frozenset(
    {"add", "sub", "mul", "div", "pow", "maximum", "minimum", "lt", "le", "gt", "ge"}
)
REDUCTIONS = frozenset({"row_mean", "row_max"})

#: These take the bits of float32 values as unsigned 32-bit *words*.
ON_WORDS = frozenset({"iadd", "imul", "and", "or", "xor", "shl", "shr"})


@dataclass(frozen=True, eq=False)
class Tape:
    """A straight-line program. Equal tapes are one object (see `intern`), and hash by identity.

    Attributes:
        ops: The operations, each after its operands.
        outputs: For each tensor, the position of its new value.
        kinds: For each tensor, its kind.
        exports: For each plane of a buffer outside the table, the position of its new value.
    """

    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    kinds: tuple[Kind, ...]
    exports: tuple[int, ...]

    @functools.cached_property
    def per_row(self) -> tuple[bool, ...]:
        """For each operation, whether its value is the same for all of a row's elements."""
        flags: list[bool] = []
        for name, *operands in self.ops:
            if name == "tensor":
                flags.append(self.kinds[operands[0]] is not Kind.ELEMENT)
            elif name in LEAVES or name in REDUCTIONS:
                flags.append(name in _ROW_LEAVES or name in REDUCTIONS)
            else:
                flags.append(name not in DRIFTS and all(flags[i] for i in operands))
        return tuple(flags)

    @functools.cached_property
    def writes(self) -> dict[int, int]:
        """The tensors that change, each with the position of its new value."""
        return {i: at for i, at in enumerate(self.outputs) if self.ops[at] != ("tensor", i)}

    @functools.cached_property
    def needed(self) -> list[int]:
        """The operations on which the writes and exports depend, in order."""
        return self.needed_for([*self.writes.values(), *self.exports])

    @functools.cached_property
    def touches(self) -> list[int]:
        """The tensors that are read or written."""
        ops = (self.ops[at] for at in self.needed)
        return sorted({*self.writes, *(op[1] for op in ops if op[0] == "tensor")})

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether the tape may be played over flat memory, with no notion of rows."""
        return all(kind is Kind.ELEMENT for kind in self.kinds) and not any(
            op[0] in REDUCTIONS for op in self.ops
        )

    def uses(self, name: str) -> bool:
        return any(self.ops[at][0] == name for at in self.needed)

    def needed_for(self, positions: Iterable[int]) -> list[int]:
        """List, in order, the operations that the given ones depend on, themselves included."""
        needed = set(positions)
        for at in reversed(range(len(self.ops))):
            if at in needed and self.ops[at][0] not in LEAVES:
                needed.update(self.ops[at][1:])
        return sorted(needed)


intern = functools.cache(Tape)


class Update(NamedTuple):
    """A tape and its scalars, ready to play.

    Where several tables play it with scalars of their own, each has `stride` of them, end to end.
    """

    tape: Tape
    scalars: Sequence[float]
    stride: int = 0

    def of_table(self, number: int) -> "Update":
        start = number * self.stride
        return Update(self.tape, self.scalars[start : start + self.stride]) if self.stride else self
