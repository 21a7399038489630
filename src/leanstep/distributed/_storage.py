"""Streams tensors to and from a torch.distributed.checkpoint directory.

A table is stored as blocks of consecutive rows under their true offsets, so the files say nothing
of the number of ranks, and torch's own loader reads them. Shards are turned into blocks one block
to a rank at a time. That is why this drives torch's writer and reader itself: `dcp.save` wants
all the data up front, which would take a second copy of every shard.
"""

import functools
import io
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_global_save_plan,
)
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    ReadItem,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)

from leanstep.distributed import _group, _manifest
from leanstep.distributed._layout import Layout

# A block is a fortieth of a shard, within these limits in bytes.
_BLOCKS_PER_SHARD, _SMALLEST_BLOCK, _LARGEST_BLOCK = 40, 2**20, 2**26

_NOTES = "leanstep"  # the key of all that isn't a tensor


class Entry(NamedTuple):
    """A tensor to store: this rank's shard if it has a layout, and otherwise a whole replica."""

    tensor: Tensor
    layout: Layout | None = None
    #: Whether replicas may differ, as batch norm's statistics do. Then rank 0's is stored.
    drifts: bool = False

    @property
    def shape(self) -> torch.Size:
        shape = self.tensor.shape
        return shape if self.layout is None else torch.Size((self.layout.rows, *shape[1:]))


class _Writer(FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # Torch's would record the absolute path.


class _Source(DefaultSavePlanner):
    """Hands the writer the data of each item."""

    def __init__(self, data: Mapping[MetadataIndex, Any]) -> None:
        super().__init__()
        self._data = data

    def resolve_data(self, write_item: WriteItem) -> Any:
        return self._data[write_item.index]


class _Sink(DefaultLoadPlanner):
    """Has the reader put one item into `target`."""

    def __init__(self, target: Any) -> None:
        super().__init__()
        self._target = target

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return self._target

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self._target.write(value.read())


def _blocks(entry: Entry, ranks: int) -> list[range]:
    """Cut a tensor's rows into blocks. There is always one, even for a 0-d or empty tensor."""
    shape = entry.shape
    rows, size = shape[0] if shape else 0, shape.numel() * entry.tensor.itemsize
    limit = min(max(size // (ranks * _BLOCKS_PER_SHARD), _SMALLEST_BLOCK), _LARGEST_BLOCK)
    length = max(1, rows * limit // max(1, size))
    return [range(i, min(i + length, rows)) for i in range(0, max(rows, 1), length)]


def _item(key: str, entry: Entry, block: range) -> WriteItem:
    shape = entry.shape
    offsets = torch.Size((block.start, *[0] * (len(shape) - 1)) if shape else ())
    sizes = torch.Size((len(block), *shape[1:]) if shape else ())
    chunk = ChunkStorageMetadata(offsets, sizes)
    data = TensorWriteData(chunk, TensorProperties(dtype=entry.tensor.dtype), shape)
    return WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data)


def _rows(tensor: Tensor, block: range) -> Tensor:
    return tensor[block.start : block.stop] if tensor.dim() else tensor


def write(directory: Path, entries: Mapping[str, Entry], notes: bytes) -> None:
    """Write and publish the entries, and rank 0's notes. Every rank must call this."""
    rank, ranks = _group.position()
    blocks = {key: _blocks(entry, ranks) for key, entry in entries.items()}

    # The first `ranks` files share out the small replicas. Any other block has a file of its own,
    # because the writer copies all of a file's blocks before it lets go of any.
    files: list[list[WriteItem]] = [[] for _ in range(ranks)]
    files[0].append(WriteItem(MetadataIndex(_NOTES), WriteItemType.BYTE_IO))
    replicas: dict[MetadataIndex, Any] = {MetadataIndex(_NOTES): io.BytesIO(notes)}
    own_files, first_file, turns = [rank], {}, itertools.cycle(range(ranks))
    for key, entry in entries.items():
        first_file[key] = len(files)
        for block in blocks[key]:
            item = _item(key, entry, block)
            if entry.layout is not None:
                files.append([item])
                continue
            replicas[item.index] = _rows(entry.tensor, block)
            owner = 0 if entry.drifts else next(turns)
            if len(blocks[key]) == 1:
                files[owner].append(item)
            else:
                own_files += [len(files)] if owner == rank else []
                files.append([item])

    writer = _Writer(directory, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(rank == 0)
    plans, metadata = create_default_global_save_plan([SavePlan(items) for items in files])
    plans = writer.prepare_global_plan(plans)
    results: list[Any] = []
    digests: dict[str, _manifest.Digest] = {}

    def write_file(plan: SavePlan | None, data: Mapping[MetadataIndex, Any]) -> None:
        if plan is None or not plan.items:
            return
        if not directory.is_dir():
            raise FileNotFoundError(
                f"save: rank {rank} can't see {directory}, which rank 0 has made. Save to a file "
                "system that all ranks share. The previous checkpoint is unchanged."
            )
        results.extend(writer.write_data(plan, _Source(data)).wait())
        name = results[-1].storage_data.relative_path
        digests[name] = _manifest.digest(directory / name)

    def write_replicas() -> None:
        for i in own_files:
            write_file(plans[i], replicas)

    _group.together("save", write_replicas)
    for key, (shard, layout, _) in entries.items():
        if layout is not None:
            own = iter(plans[first_file[key] :][: len(blocks[key])][rank::ranks])
            for rows in layout.collect("save", shard, blocks[key]):
                plan = next(own, None)
                data = {plan.items[0].index: rows} if plan else {}
                _group.together("save", write_file, plan, data)
    written = _group.gather_objects("save", (results, digests))

    def finish() -> None:
        if rank == 0:
            writer.finish(metadata, [results for results, _ in written])
            listed = {name: digest for _, part in written for name, digest in part.items()}
            listed[".metadata"] = _manifest.digest(directory / ".metadata")
            _manifest.publish(_manifest.Manifest(directory, listed))

    _group.together("save", finish)


class Reader:
    """Reads a directory whose files have been verified.

    Attributes:
        tensors: The shape, dtype and blocks of each stored tensor.
        notes: The bytes that `write` was given.
    """

    def __init__(self, directory: Path) -> None:
        self._reader = FileSystemReader(directory)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, False)
        self.tensors = {
            key: stored
            for key, stored in metadata.state_dict_metadata.items()
            if isinstance(stored, TensorStorageMetadata)
        }
        notes = io.BytesIO()
        self._read(LoadItemType.BYTE_IO, MetadataIndex(_NOTES), torch.Size((0,)), notes)
        self.notes = notes.getvalue()

    def _read(self, kind: LoadItemType, index: MetadataIndex, size: torch.Size, into: Any) -> None:
        origin = torch.Size([0] * len(size))
        item = ReadItem(kind, index, origin, index, origin, size)
        self._reader.read_data(LoadPlan([item]), _Sink(into)).wait()

    def _read_block(self, key: str, block: range, into: Tensor) -> None:
        if into.numel():
            offsets = (block.start, *[0] * (into.dim() - 1)) if into.dim() else ()
            self._read(LoadItemType.TENSOR, MetadataIndex(key, offsets), into.shape, into)

    def _blocks(self, key: str) -> list[range]:
        spans = [
            (c.offsets[0], c.sizes[0]) if c.sizes else (0, 0) for c in self.tensors[key].chunks
        ]
        return [range(start, start + length) for start, length in sorted(spans)]

    def fill(self, entries: Mapping[str, Entry]) -> None:
        """Overwrite the entries' tensors in place. Every rank must call this."""

        def read_replicas() -> None:
            for key, entry in entries.items():
                for block in self._blocks(key) if entry.layout is None else ():
                    self._read_block(key, block, _rows(entry.tensor, block))

        _group.together("load", read_replicas)
        for key, (shard, layout, _) in entries.items():
            if layout is not None:
                read = functools.partial(_group.together, "load", self._read_block, key)
                layout.deal("load", shard, self._blocks(key), read)
