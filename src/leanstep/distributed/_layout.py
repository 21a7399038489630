"""Which rank owns which row, and how shards turn into blocks of consecutive rows and back."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._backends import memory
from leanstep.distributed import _group, _handshake


class RowSharding(NamedTuple):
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
                "between processes with leanstep.save and load."
            )

    def own_part(self, shard: Tensor, blocks: Sequence[range]) -> Tensor:
        """Return the rows of a shard that lie in some consecutive blocks."""
        start, stop = (
            self.share(range(end), self.rank) for end in (blocks[0].start, blocks[-1].stop)
        )
        return shard[start:stop]

    def split_by_owner(self, rows: Tensor, block: range) -> list[Tensor]:
        """Split a block's rows by owner."""
        return [rows[(r - block.start) % self.ranks :: self.ranks] for r in range(self.ranks)]

    def _turns(
        self, shard: Tensor, blocks: Sequence[range]
    ) -> Iterator[tuple[list[range], Tensor, Tensor]]:
        """Give each rank one block a turn, if only an empty one, and two buffers for its own.

        The buffers are reused. New ones at each turn would fragment the C library's heap, which
        then grows by ten blocks or so.
        """
        padded = [*blocks, *[range(self.rows, self.rows)] * (-len(blocks) % self.ranks)]
        shape = (max(map(len, padded[self.rank :: self.ranks])), *shard.shape[1:])
        in_order, by_owner = (memory.zeros(shape, shard.dtype, shard.device) for _ in range(2))
        for start in range(0, len(padded), self.ranks):
            turn = padded[start : start + self.ranks]
            yield turn, in_order[: len(turn[self.rank])], by_owner[: len(turn[self.rank])]

    def gather_blocks(
        self, caller: str, shard: Tensor, blocks: Sequence[range]
    ) -> Iterator[Tensor]:
        """Yield the table's rows `blocks[rank::ranks]`, each valid until the next is asked for.

        The blocks lie end to end. Every rank gets as many, so its last may be an empty one.
        """
        for turn, rows, taken in self._turns(shard, blocks):
            shares = self.split_by_owner(rows, turn[self.rank])
            give, take = [self.share(block, self.rank) for block in turn], [*map(len, shares)]
            _group.all_to_all(caller, self.own_part(shard, turn), give, take, out=taken)
            for share, values in zip(shares, taken.split(take), strict=True):
                share.copy_(values)
            yield rows

    def scatter_blocks(
        self,
        caller: str,
        shard: Tensor,
        blocks: Sequence[range],
        read: Callable[[range, Tensor], None],
    ) -> None:
        """Undo `gather_blocks`: have `read` fill this rank's blocks, and send their rows on."""
        for turn, rows, given in self._turns(shard, blocks):
            read(turn[self.rank], rows)
            shares, part = self.split_by_owner(rows, turn[self.rank]), self.own_part(shard, turn)
            give, take = [*map(len, shares)], [self.share(block, self.rank) for block in turn]
            torch.cat(shares, out=given)
            part.copy_(_group.all_to_all(caller, given, give, take, out=part.contiguous()))


def over_ranks(value: Tensor) -> Tensor:
    """Stack every shard's real 0-d tensor, for clipping, `GradScaler` and Storm."""
    words = value.detach().to("cpu", torch.float64).reshape(1).view(torch.int32).tolist()
    received = _handshake.announce("measuring a sharded table's gradient", "measure", words)
    return (
        torch.tensor(received, dtype=torch.int32, device="cpu").view(torch.float64)[:, 0].to(value)
    )
