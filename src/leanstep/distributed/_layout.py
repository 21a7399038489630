"""Which rank owns which row, and how shards turn into blocks of consecutive rows and back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep.distributed import _group


class Layout(NamedTuple):
    """Rows are dealt round the ranks like cards: a rank's shard is `table[rank::ranks]`.

    So any run of popular ids is spread evenly, and shards differ in length by one row at most.
    """

    rows: int
    rank: int
    ranks: int

    @property
    def own_rows(self) -> int:
        return self.share(range(self.rows), self.rank)

    def share(self, block: range, rank: int) -> int:
        """Count the rows of a block that a rank owns."""
        return len(block[(rank - block.start) % self.ranks :: self.ranks])

    def place_of(self, row: int | None) -> int | None:
        """Return a row's index in this rank's shard, if it is there."""
        return None if row is None or row % self.ranks != self.rank else row // self.ranks

    def check(self, caller: str) -> None:
        """Refuse to go on if this process is no longer the rank that the shard was cut for."""
        rank, ranks = _group.position()
        if (rank, ranks) != (self.rank, self.ranks):
            raise RuntimeError(
                f"{caller}: this table was made as rank {self.rank} of {self.ranks}, but this "
                f"process is rank {rank} of {ranks}. Make it after init_process_group, and move it "
                "between processes with leanstep.distributed.save and load."
            )

    def _own_part(self, shard: Tensor, blocks: Sequence[range]) -> Tensor:
        start, stop = (
            self.share(range(end), self.rank) for end in (blocks[0].start, blocks[-1].stop)
        )
        return shard[start:stop]

    def _hands(self, rows: Tensor, block: range) -> list[Tensor]:
        return [rows[(r - block.start) % self.ranks :: self.ranks] for r in range(self.ranks)]

    def collect(self, caller: str, shard: Tensor, blocks: Sequence[range]) -> Tensor:
        """Give each rank `r` the rows `blocks[r]` of the table. The blocks lie end to end."""
        part, mine = self._own_part(shard, blocks), blocks[self.rank]
        if self.ranks == 1:
            return part
        give = [self.share(block, self.rank) for block in blocks]
        take = [self.share(mine, rank) for rank in range(self.ranks)]
        taken = _group.all_to_all(caller, part, give, take)
        rows = torch.empty_like(taken)
        for hand, values in zip(self._hands(rows, mine), taken.split(take), strict=True):
            hand.copy_(values)
        return rows

    def deal(self, caller: str, shard: Tensor, blocks: Sequence[range], rows: Tensor) -> None:
        """Undo `collect`: write into the shards the rows `blocks[r]` that each rank `r` holds."""
        if self.ranks > 1:
            hands = self._hands(rows, blocks[self.rank])
            take = [self.share(block, self.rank) for block in blocks]
            rows = _group.all_to_all(caller, torch.cat(hands), [len(hand) for hand in hands], take)
        self._own_part(shard, blocks).copy_(rows)

    def in_turns(self, blocks: Sequence[range]) -> list[list[range]]:
        """Group the table's blocks so that each rank has one in each turn, if only an empty one."""
        padded = [*blocks, *[range(self.rows, self.rows)] * (-len(blocks) % self.ranks)]
        return [padded[i : i + self.ranks] for i in range(0, len(padded), self.ranks)]


def over_ranks(value: Tensor) -> Tensor:
    """Stack every shard's 0-d tensor, for clipping and for Storm."""
    return _group.all_gather("summing over a table's shards", value)
