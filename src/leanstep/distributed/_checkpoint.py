"""Saving and loading a model and its optimizer, at any number of ranks."""

import io
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from leanstep.distributed import _group, _manifest, _storage
from leanstep.distributed._contents import ModelContents, OptimizerContents


def _decode(notes: bytes) -> dict[str, Any]:
    return torch.load(io.BytesIO(notes), map_location="cpu", weights_only=True)


def _encode(notes: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(notes, buffer)
        _decode(buffer.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            "save: `extra`, an optimizer's option or a module's extra state holds something that "
            "torch.load(weights_only=True) couldn't read back. Use tensors, numbers, strings, "
            "lists and dicts: a scheduler's state_dict(), not the scheduler. Nothing was written."
        ) from error
    return buffer.getvalue()


def _describe(entries: dict[str, _storage.Entry]) -> list[str]:
    return [
        f"{'a shard of ' * (e.layout is not None)}{key} {tuple(e.shape)} of {e.tensor.dtype}"
        for key, e in entries.items()
    ]


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
) -> None:
    """Write a checkpoint, all ranks at once. Every rank must call this.

    It replaces the checkpoint at `path` atomically: if the save fails or is killed, that one
    stays whole. No rank holds more than a few blocks of other ranks' rows at a time.

    Args:
        path: A directory, on a file system that all ranks share. It is made if need be.
        model: The model, with or without sharded tables, wrapped or not.
        optimizer: Its optimizer, ours or torch's.
        extra: Anything small that should be saved in the same step, such as a scheduler's state
            dict and the position in the data. Rank 0's is kept, and `load` returns it.

    Example:
        >>> import tempfile, torch, leanstep
        >>> table = leanstep.distributed.ShardedEmbedding(10, 4)
        >>> optimizer = leanstep.optim.AdamW(table.parameters())
        >>> with tempfile.TemporaryDirectory() as path:
        ...     leanstep.distributed.save(path, table, optimizer, extra={"epoch": 3})
        ...     leanstep.distributed.load(path, table, optimizer)
        {'epoch': 3}
    """
    path, leader = Path(path), _group.position()[0] == 0

    def collect() -> tuple[dict[str, _storage.Entry], bytes]:
        contents = ModelContents("save", model)
        entries: dict[str, _storage.Entry] = {}
        notes = None
        if optimizer is not None:
            entries, notes = OptimizerContents("save", optimizer, contents).export()
        encoded = _encode({"model": contents.notes, "optimizer": notes, "extra": extra})
        return contents.entries | dict(sorted(entries.items())), encoded

    entries, notes = _group.together("save", collect)
    repair = "Every rank must save the same model and optimizer. Nothing was written."
    _group.require_same("save", _describe(entries), repair)
    name = _group.together("save", lambda: _manifest.begin(path) if leader else "")
    directory = path / _group.gather_objects("save", name)[0]
    try:
        _storage.write(directory, entries, notes)
    except OSError:  # The disk may be full. Every rank has stopped writing.
        if leader:
            _manifest.tidy(path)
        raise


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> Any:
    """Load what `save` wrote, at any number of ranks, in place. Every rank must call this.

    A table that was sharded loads into a plain `nn.Embedding`, and the other way round. A
    checkpoint that is damaged or doesn't fit is refused before anything is overwritten. Its index
    is a pickle, so load only checkpoints that you trust.

    Args:
        path: The directory that was given to `save`.
        model: A model with the same names, shapes and dtypes in its state dict.
        optimizer: An optimizer with the same class name and groups. Its options are loaded too.
            Leave it out to load the model alone.

    Returns:
        The `extra` that was saved.

    Raises:
        FileNotFoundError: No save to `path` has finished.
        ValueError: The checkpoint is damaged, or doesn't fit.

    Example:
        >>> import tempfile, torch, leanstep
        >>> sharded, plain = leanstep.distributed.ShardedEmbedding(10, 4), torch.nn.Embedding(10, 4)
        >>> with tempfile.TemporaryDirectory() as path:
        ...     leanstep.distributed.save(path, sharded)
        ...     leanstep.distributed.load(path, plain)
        >>> torch.equal(plain.weight, sharded.full_weight())
        True
    """
    manifest = _group.together("load", _manifest.read, Path(path))
    contents = _group.together("load", ModelContents, "load", model)
    facts = [f"the checkpoint {manifest.directory.name}", *_describe(contents.entries)]
    facts.append("no optimizer" if optimizer is None else "an optimizer")
    _group.require_same("load", facts, "Every rank must load alike. Nothing was changed.")
    _group.together("load", _manifest.verify, manifest, *_group.position())

    def check() -> tuple[_storage.Reader, dict[str, Any]]:
        reader = _storage.Reader(manifest.directory)
        notes = _decode(reader.notes)
        contents.check(reader.tensors, notes["model"])
        return reader, notes

    reader, notes = _group.together("load", check)
    entries = dict(contents.entries)
    if optimizer is not None:
        state = _group.together("load", OptimizerContents, "load", optimizer, contents)
        zeros = _group.together("load", state.prepare, reader.tensors, notes["optimizer"])
        # The optimizer has the last say, and changes nothing if it refuses. Its state is then
        # filled in place, so that there is never a second copy.
        _group.together("load", optimizer.load_state_dict, zeros)
        entries |= state.entries(notes["optimizer"])
    reader.fill(entries)
    contents.finish(notes["model"])
    return notes["extra"]
