"""Finds which tensors of a pretrained checkpoint are a model's table."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence

from leanstep._storage.safetensors import Stored, TensorFiles

#: What Hugging Face's heads, peft, TorchRec and torch's wrappers put into a name.
_WRAPPERS = {
    *("model", "language_model", "base_model", "base_layer", "embedding_bags"),
    *("module", "_orig_mod"),
}
_PIECE = re.compile(r"(.*)\bshard_(\d+)\.(weight)")


def _path(name: str) -> str:
    return "." + ".".join([part for part in name.split(".") if part not in _WRAPPERS])


def _rate(name: str, keys: Mapping[str, str]) -> dict[str, int]:
    """Rate keys, given their paths: 3 if the name, 2 but for wrappers, 1 but for a prefix."""
    own = _path(name)
    return {
        key: 1 + (path == own) + (key == name)
        for key, path in keys.items()
        if path.endswith(own) or own.endswith(path)
    }


class Keys:
    """The tables of a checkpoint. One may be stored as the pieces `table.shard_*.weight`."""

    def __init__(self, files: TensorFiles) -> None:
        self.files = files
        self._pieces: dict[str, dict[int, str]] = {}
        for key in files.places:
            if "shard_" in key and (piece := _PIECE.fullmatch(key)):
                self._pieces.setdefault(piece[1] + piece[3], {})[int(piece[2])] = key
        self._pieces |= {key: {0: key} for key in files.places}
        self._paths = {key: _path(key) for key in self._pieces}

    def find(self, names: Sequence[str], others: Collection[str]) -> list[str]:
        """Return the keys nearest to a table's `names`, but for any that `others` could claim."""
        ratings = [item for name in names for item in _rate(name, self._paths).items()]
        best = max((rating for _, rating in ratings), default=0)
        nearest = {key: self._paths[key] for key, rating in ratings if rating == best}
        rivals = [item for name in others for item in _rate(name, nearest).items()]
        return sorted(nearest.keys() - {key for key, rating in rivals if rating >= best})

    def table(
        self, names: Sequence[str], others: Collection[str], shape: Sequence[int]
    ) -> list[Stored]:
        """Return the pieces of the one table that `find` gives, which must have some shape."""
        found, source = self.find(names, others), f"the source {str(self.files.path)!r}"
        if not found:
            near = difflib.get_close_matches(names[0], self._pieces, cutoff=0)
            raise ValueError(
                f"{source} has no tensor that can only be {names[0]!r}. The nearest keys are "
                f"{near}. Pass this model's checkpoint, or the module whose names it has."
            )
        key, *rest = found
        if rest and not set(found) <= set(names):  # A tied table may be there under each name.
            raise ValueError(
                f"in {source}, {names[0]!r} could be any of {found[:5]}. Pass a model whose names "
                "tell those apart."
            )
        if scales := [k for k in (f"{key}_scale", f"{key}_scale_inv") if k in self._pieces]:
            raise ValueError(
                f"in {source}, {key!r} is quantized, and means nothing without {scales[0]!r}. Use "
                "the model's unquantized checkpoint."
            )
        numbered = self._pieces[key]
        pieces = [self.files[numbered[number]] for number in sorted(numbered)]
        is_as_wide = all(piece.shape and piece.shape[1:] == tuple(shape[1:]) for piece in pieces)
        if not is_as_wide or sum(piece.shape[0] for piece in pieces) != shape[0]:
            shapes = " or ".join(map(str, sorted({piece.shape for piece in pieces})))
            stored = f"is in {len(pieces)} pieces of" if len(pieces) > 1 else "has the shape"
            raise ValueError(
                f"{names[0]!r} has the shape {tuple(shape)}, but in {source} {key!r} {stored} "
                f"{shapes}. Build the model with those sizes, and check that no file is missing."
            )
        return pieces
