"""Whole tensors, sharded or not, to and from blocks of consecutive rows.

The blocks say nothing of the number of ranks. Shards are turned into blocks one block to a rank at
a time, so no rank ever holds much of another's rows.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._checkpoint.index import Block, Part, Stored
from leanstep._checkpoint.reader import in_threads
from leanstep._checkpoint.writer import Writer
from leanstep._tables.weight import Weight, current_memory
from leanstep._torch import is_ordinary
from leanstep.distributed import _group
from leanstep.distributed._layout import RowSharding

# A block is a fortieth of a shard, within these limits in bytes. Only shards are staged in memory,
# so a replica's blocks can be larger, and load faster.
_BLOCKS_PER_SHARD, _SMALLEST_BLOCK, _LARGEST_BLOCK = 40, 2**20, 2**26
_SMALLEST_REPLICA_BLOCK, _LISTED_BLOCK = 2**22, 2**23


class Entry(NamedTuple):
    """A tensor to store: this rank's shard if it has a layout, and otherwise a whole replica."""

    tensor: Tensor
    layout: RowSharding | None = None
    #: Whether replicas may differ, as batch norm's statistics do. Then rank 0's is stored.
    drifts: bool = False

    @property
    def shape(self) -> torch.Size:
        shape = self.tensor.shape
        return shape if self.layout is None else torch.Size((self.layout.rows, *shape[1:]))

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return self.shape.numel() * self.tensor.itemsize


def describe(entries: Mapping[str, Entry]) -> list[str]:
    """List what all ranks must agree on."""
    return [
        f"{'a shard of ' * (e.layout is not None)}{key} {tuple(e.shape)} of {e.tensor.dtype}"
        for key, e in entries.items()
    ]


def _cut(rows: int, nbytes: int, limit: int) -> list[range]:
    """Cut rows that take `nbytes` in all into blocks. There is always one, if only an empty one."""
    length = max(1, rows * min(limit, _LARGEST_BLOCK) // max(1, nbytes))
    return [range(i, min(i + length, rows)) for i in range(0, max(rows, 1), length)]


def blocks_of(entry: Entry) -> list[range]:
    share = entry.nbytes // (_group.position()[1] * _BLOCKS_PER_SHARD)
    least = _SMALLEST_REPLICA_BLOCK if entry.layout is None else _SMALLEST_BLOCK
    return _cut(entry.shape[0] if entry.shape else 0, entry.nbytes, max(share, least))


def cut_list(rows: int, nbytes: int) -> list[range]:
    """Cut a list of rows, which take `nbytes` in all their columns together."""
    return _cut(rows, nbytes, _LISTED_BLOCK)


def _rows(tensor: Tensor, block: range) -> Tensor:
    return tensor[block.start : block.stop] if tensor.dim() else tensor


def write(writer: Writer, entries: Mapping[str, Entry]) -> None:
    """Write the entries. Every rank must call this."""
    rank, ranks = _group.position()

    def write_replicas() -> None:
        turns = itertools.cycle(range(ranks))
        for key, entry in entries.items():
            for block in blocks_of(entry) if entry.layout is None else ():
                if rank == (0 if entry.drifts else next(turns)):
                    writer.add(key, _rows(entry.tensor.detach(), block), block.start)

    def write_block(key: str, rows: Tensor, block: range | None) -> None:
        if block is not None:
            writer.add(key, rows, block.start)

    _group.together("save", write_replicas)
    for key, entry in entries.items():
        if entry.layout is not None:
            blocks = blocks_of(entry)
            own = iter(blocks[rank::ranks])
            for rows in entry.layout.gather_blocks("save", entry.tensor.detach(), blocks):
                _group.together("save", write_block, key, rows, next(own, None))


def fill(part: Part, entries: Mapping[str, Entry]) -> None:
    """Overwrite the entries' tensors in place. Every rank must call this."""

    def read_in_place(share: list[tuple[str, Block, Tensor]]) -> None:
        for job in share:
            part.read(*job)

    def read_replicas() -> None:
        jobs = []
        for key, (tensor, layout, _) in entries.items():
            if layout is not None:
                continue
            blocks = (stored := part.tensors[key]).blocks
            if part.format >= 3 and (memory := _host_memory(tensor, stored)) is not None:
                jobs += [(key, block, _rows(memory, block.rows)) for block in blocks]
                torch.autograd.graph.increment_version(tensor)
            else:
                for piece in part.pieces(key, blocks):
                    _rows(tensor.detach(), piece.rows).copy_(part.read(key, piece))
        in_threads(read_in_place, jobs, sum(rows.nbytes for _, _, rows in jobs))

    _group.together("load", read_replicas)
    for key, (shard, layout, _) in entries.items():
        if layout is not None:
            _fill_shard(part, key, shard.detach(), layout)


def _host_memory(tensor: Tensor, stored: Stored) -> Tensor | None:
    """Return the memory of a tensor that is to be overwritten, if it is laid out as a file is."""
    if (tensor.shape, tensor.dtype) != stored[:2] or not (tensor.is_cpu and tensor.is_contiguous()):
        return None
    if isinstance(tensor, Weight) and not tensor._table.storage.on_disk:
        tensor._table.note_edit(None)
        return current_memory(tensor)
    is_plain = is_ordinary(tensor) and not (tensor.is_conj() or tensor.is_neg())
    return tensor.data if is_plain else None


def _fill_shard(part: Part, key: str, shard: Tensor, layout: RowSharding) -> None:
    blocks = {block.rows: block for block in part.tensors[key].blocks}

    def read(rows: range, into: Tensor) -> None:
        if rows:
            into.copy_(part.read(key, blocks[rows]))

    layout.scatter_blocks(
        "load", shard, list(blocks), lambda *block: _group.together("load", read, *block)
    )
