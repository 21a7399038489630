"""Loading a model and its optimizer, at any number of ranks."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from leanstep._checkpoint import index, manifest, tensors, torch_index
from leanstep._checkpoint.contents import ModelContents, OptimizerContents
from leanstep.distributed import _group


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> Any:
    """Load what `save` wrote, at any number of ranks, in place. Every rank must call this.

    A table that was sharded loads into a plain `nn.Embedding`, and the other way round. A
    checkpoint that is damaged or doesn't fit is refused before anything is overwritten. Loading
    runs no code from the files, and is safe while another process saves to the same path.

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
        ...     leanstep.save(path, sharded)
        ...     leanstep.load(path, plain)
        >>> torch.equal(plain.weight, sharded.full_weight())
        True
    """
    path, (rank, ranks) = Path(path), _group.position()
    with contextlib.ExitStack() as stack:
        version, (base,) = _group.from_leader(
            "load", lambda: stack.enter_context(manifest.reading(path))
        )
        contents = _group.together("load", ModelContents, "load", model)
        facts = tensors.describe(contents.entries)
        facts.append("no optimizer" if optimizer is None else "an optimizer")
        _group.require_same("load", facts, "Every rank must load alike. Nothing was changed.")

        def verify() -> index.Part:
            part = (
                torch_index.open_format_1(path, base)
                if version == 1
                else index.open_part(path, base, None)
            )
            part.check_lengths()
            part.verify(part.extents[rank::ranks])
            return part

        part = _group.together("load", verify)
        notes = _group.together("load", part.read_notes)
        _group.together("load", contents.check, part.tensors, notes["model"])
        entries = dict(contents.entries)
        if optimizer is not None:
            state = _group.together("load", OptimizerContents, "load", optimizer, contents)
            zeros = _group.together("load", state.prepare, part.tensors, notes["optimizer"])
            # The optimizer has the last say, and changes nothing if it refuses. Its state is then
            # filled in place, so that there is never a second copy.
            _group.together("load", optimizer.load_state_dict, zeros)
            entries |= state.entries(notes["optimizer"])
        tensors.fill(part, entries)
    contents.finish(notes["model"])
    return notes["extra"]
