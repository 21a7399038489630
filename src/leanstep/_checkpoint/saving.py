"""Saving a model and its optimizer, at any number of ranks."""

import contextlib
import io
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from leanstep._checkpoint import manifest, tensors
from leanstep._checkpoint.contents import ModelContents, OptimizerContents
from leanstep._checkpoint.tensors import Entry
from leanstep._checkpoint.writer import Writer, write_index
from leanstep.distributed import _group


def _check_notes(notes: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    try:
        torch.save(notes, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            "save: `extra`, an optimizer's option or a module's extra state holds something that "
            "torch.load(weights_only=True) couldn't read back. Use tensors, numbers, strings, "
            "lists and dicts: a scheduler's state_dict(), not the scheduler. Nothing was written."
        ) from error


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
        ...     leanstep.save(path, table, optimizer, extra={"epoch": 3})
        ...     leanstep.load(path, table, optimizer)
        {'epoch': 3}
    """
    path, leader = Path(path), _group.position()[0] == 0

    def collect() -> tuple[dict[str, Entry], dict[str, Any]]:
        contents = ModelContents("save", model)
        entries: dict[str, Entry] = {}
        notes = {"model": contents.notes, "optimizer": None, "extra": extra}
        if optimizer is not None:
            entries, notes["optimizer"] = OptimizerContents("save", optimizer, contents).export()
        _check_notes(notes)
        return contents.entries | dict(sorted(entries.items())), notes

    entries, notes = _group.together("save", collect)
    repair = "Every rank must save the same model and optimizer. Nothing was written."
    _group.require_same("save", tensors.describe(entries), repair)
    with contextlib.ExitStack() as stack:
        _group.from_leader("save", lambda: stack.enter_context(manifest.writing(path)))
        directory = path / _group.from_leader("save", manifest.new_part, path, [])
        try:
            with contextlib.ExitStack() as files:
                writer = Writer(directory)
                _group.together("save", files.enter_context, writer.opened())
                tensors.write(writer, entries)
                part = writer.finish(notes, {})
            _group.from_leader("save", lambda: manifest.publish(path, [write_index(part)]))
        except BaseException as error:
            # Other ranks may still be writing if one has died. Then the next save tidies up.
            if leader and not isinstance(error, _group.LostPeerError):
                manifest.tidy(path)
            raise
