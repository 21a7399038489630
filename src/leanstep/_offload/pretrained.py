"""Writes a model as plain safetensors files, a block of rows at a time."""

import contextlib
import copy
import itertools
import json
import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanstep._storage.safetensors import DTYPES, IN_USE, INDEX, SINGLE, read_index
from leanstep._tables.weight import table_of
from leanstep._torch import is_ordinary
from leanstep.distributed import _group
from leanstep.distributed._layout import RowSharding
from leanstep.distributed._parallelize import unwrap
from leanstep.distributed._sharded import OWNER_KEY, OWNER_SUFFIX, find_shards, sharded_tables

_CALLER = "save_pretrained"
_STAGING = ".leanstep-saving-"
_BLOCK_BYTES = 2**22
_FILE_BYTES = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class _Entry(NamedTuple):
    """A tensor to write. With a `layout` of several ranks, this process has only its shard."""

    key: str
    tensor: Tensor
    layout: RowSharding

    @property
    def shape(self) -> list[int]:
        return [self.layout.rows, *self.tensor.shape[1:]] if self.tensor.dim() else []

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.tensor.itemsize


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a model's weights as safetensors, in a few megabytes of memory whatever its size.

    A `transformers` model gets its configuration too, and its `from_pretrained` opens the folder
    without leanstep. Over 5 GB, the weights are split into files with an index. Weights that were
    saved there before stay whole until the new ones are, and other files are left alone.

    With several ranks, rank 0 writes. If any table is sharded, all of them must call this.

    Args:
        model: Any module. Merge peft's adapters into it first, with `merge_and_unload`.
        folder: Where to write. It can't be one that holds a table's `source`.

    Examples:
        >>> import os, tempfile, torch, leanstep
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     leanstep.save_pretrained(torch.nn.Embedding(1000, 8), folder)
        ...     os.listdir(folder)
        ['model.safetensors']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{_CALLER}: got a {type(model).__name__}. Pass a torch.nn.Module.")
    model, folder = unwrap(model), Path(folder).expanduser()
    files = _split(_entries(model))
    entries = list(itertools.chain.from_iterable(files))
    is_writer = _group.position()[0] == 0
    if all(entry.layout.ranks == 1 for entry in entries):
        if is_writer:
            _write(model, folder, files, itertools.chain.from_iterable(map(_blocks, entries)))
        return
    # Ranks hear of each other's errors only before a block is gathered, and at the end.
    blocks = _Gathering(entries)
    try:
        if is_writer:
            _write(model, folder, files, blocks)
        for _ in blocks:
            pass
    except Exception as error:
        if not blocks.has_failed:
            _group.raise_together(_CALLER, error)
        raise
    _group.raise_together(_CALLER, None)


def _entries(model: nn.Module) -> list[_Entry]:
    """Return what a model with no offloaded or sharded table would have in its file."""
    if getattr(model, "peft_config", None):
        raise ValueError(
            f"{_CALLER}: the model has peft's adapters, whose names a plain model doesn't know. "
            "Pass model.merge_and_unload(), or keep them apart with leanstep.save."
        )
    state, sharded = model.state_dict(keep_vars=True), sharded_tables(model)
    if dynamic := sorted(find_shards(model).keys() - sharded.keys()):
        raise ValueError(
            f"{_CALLER}: {dynamic[0][:-1]!r} is a sharded dynamic table, which no plain model can "
            "load. Use leanstep.save."
        )
    for prefix in sharded:
        for key in (OWNER_KEY, f"weight{OWNER_SUFFIX}"):
            state.pop(prefix + key, None)
        state.pop(prefix[:-1] + OWNER_SUFFIX, None)
    for key, origin in getattr(model, "all_tied_weights_keys", {}).items():
        if key != origin and state.get(key) is state.get(origin):  # `from_pretrained` ties it.
            state.pop(key, None)
    layouts = {id(table.weight): table._layout for table in sharded.values()}
    for key, value in state.items():
        is_plain = isinstance(value, Tensor) and (table_of(value) or is_ordinary(value))
        if not is_plain or value.is_meta or value.dtype not in _DTYPE_NAMES:
            found = type(value).__name__
            if isinstance(value, Tensor):
                found += f" of {value.dtype} on {value.device}"
            raise ValueError(
                f"{_CALLER}: {key!r} is a {found}, which a safetensors file can't hold. Make it an "
                "ordinary tensor with values, or use leanstep.save. Nothing was written."
            )
    return [
        _Entry(
            key, value, layouts.get(id(value), RowSharding(len(value) if value.dim() else 1, 0, 1))
        )
        for key, value in state.items()
    ]


def _split(entries: list[_Entry]) -> list[list[_Entry]]:
    """Group entries into files. Wide elements come first in each, so that all are aligned."""
    files: list[list[_Entry]] = [[]]
    size = 0
    for entry in entries:
        if size and size + entry.nbytes > _FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(entry)
        size += entry.nbytes
    return [sorted(file, key=lambda entry: -entry.tensor.itemsize) for file in files]


def _spans(entry: _Entry) -> Iterator[range]:
    """Cut the whole tensor's rows into blocks, each starting at one of rank 0's."""
    rows, _, ranks = entry.layout
    length = ranks * max(1, _BLOCK_BYTES * rows // max(1, entry.nbytes * ranks))
    return (range(rows)[start : start + length] for start in range(0, rows, length))


def _own_rows(entry: _Entry, span: range) -> Tensor:
    """Return this rank's rows of a block, as they are now, without writing to their table."""
    start = span.start // entry.layout.ranks
    stop = start + entry.layout.share(span, entry.layout.rank)
    if entry.tensor.dim() > 1 and (table := table_of(entry.tensor)) and table.has_rows:
        return table.read(torch.arange(start, stop, device=table.device))
    rows = torch.atleast_1d(entry.tensor.detach())[start:stop]
    return torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)


def _blocks(entry: _Entry) -> Iterator[Tensor]:
    return (_own_rows(entry, span) for span in _spans(entry))


class _Gathering:
    """The blocks of some entries on rank 0. Every rank must go through them.

    Attributes:
        has_failed: Whether all ranks have raised an error together.
    """

    def __init__(self, entries: list[_Entry]) -> None:
        self._work = ((entry, span) for entry in entries for span in _spans(entry))
        self.has_failed = False

    def __iter__(self) -> Iterator[Tensor]:
        for entry, span in self._work:
            if entry.layout.ranks > 1:
                yield self._gather(entry, span)
            elif _group.position()[0] == 0:
                yield _own_rows(entry, span)

    def _gather(self, entry: _Entry, span: range) -> Tensor:
        self.has_failed = True
        own, (_, rank, ranks) = _group.together(_CALLER, _own_rows, entry, span), entry.layout
        take = [entry.layout.share(span, other) * (rank == 0) for other in range(ranks)]
        hands = _group.all_to_all(_CALLER, own, [len(own)] + [0] * (ranks - 1), take)
        self.has_failed = False
        block = torch.empty_like(hands)
        for other, hand in enumerate(hands.split(take)):
            block[other::ranks] = hand
        return block


def _write(model: Any, folder: Path, files: list[list[_Entry]], blocks: Iterable[Tensor]) -> None:
    """Write all to a folder inside `folder`, then move it in, the file that is read first last."""
    old = {folder / INDEX, folder / SINGLE}
    with contextlib.suppress(OSError, ValueError):  # There may be no index, or a damaged one.
        old |= {path for path in read_index(folder / INDEX).values() if path.parent == folder}
    for source in [file.path for file in IN_USE if file.path.exists()]:
        if any(path.exists() and path.samefile(source) for path in old):
            raise ValueError(
                f"{_CALLER}: {str(folder)!r} holds {source.name!r}, the source of an offloaded "
                "table, which its checkpoints need. Save to another folder. Nothing was written."
            )
    names = [f"model-{i + 1:05}-of-{len(files):05}.safetensors" for i in range(len(files))]
    if any(folder / name in old for name in names):  # The old index must not lead to a new shard.
        names = [name.replace("model", f"model-{secrets.token_hex(4)}") for name in names]
    names, entrance = ([SINGLE], SINGLE) if len(files) == 1 else (names, INDEX)
    folder.mkdir(parents=True, exist_ok=True)
    for left in folder.glob(f"{_STAGING}*"):  # by a save that was killed
        shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as temporary:
        staging, blocks = Path(temporary), iter(blocks)
        for name, entries in zip(names, files, strict=True):
            _write_file(staging / name, entries, blocks)
        if entrance == INDEX:
            shards = {e.key: name for name, file in zip(names, files, strict=True) for e in file}
            metadata = {"total_size": sum(entry.nbytes for file in files for entry in file)}
            (staging / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": shards}))
        _write_configuration(model, staging)
        written = sorted(staging.iterdir(), key=lambda path: path.name == entrance)
        for path in written:
            with path.open("rb+") as stream:
                os.fsync(stream.fileno())
        for path in written:
            path.replace(folder / path.name)
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # Not all systems can.
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)
    for path in old - {folder / path.name for path in written}:
        path.unlink(missing_ok=True)


def _write_file(path: Path, entries: list[_Entry], blocks: Iterator[Tensor]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for entry in entries:
        dtype, offsets = _DTYPE_NAMES[entry.tensor.dtype], [size, size := size + entry.nbytes]
        header[entry.key] = {"dtype": dtype, "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for entry in entries:
            for _ in _spans(entry):
                stream.write(next(blocks).cpu().reshape(-1).view(torch.uint8).numpy().data)


def _write_configuration(model: Any, folder: Path) -> None:
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    config = copy.deepcopy(model.config)
    if hasattr(model, "base_model_prefix"):  # It is the `transformers` model, and no wrapper.
        config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.save_pretrained(folder)
