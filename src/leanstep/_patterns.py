"""Finds the parts of a model that the user named."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn


def matching(
    caller: str, model: nn.Module, patterns: str | Sequence[str]
) -> dict[str, nn.Module | nn.Parameter]:
    """Return the modules and parameters whose names match any of the `fnmatch` patterns.

    A shared one is found by any of its names, and is listed under each name that matched.
    """
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Sequence) or not all(isinstance(p, str) for p in patterns):
        raise TypeError(
            f"{caller}: got {type(patterns).__name__} {patterns!r:.80} as names. Pass a name from "
            "named_modules() or named_parameters(), a pattern such as '*.items', or a list of them."
        )
    named: dict[str, nn.Module | nn.Parameter] = dict(model.named_modules(remove_duplicate=False))
    named.update(model.named_parameters(remove_duplicate=False))
    matched: set[str] = set()
    for pattern in patterns:
        names = [name for name in named if name == pattern or fnmatchcase(name, pattern)]
        if not names:
            near = [name for name in named if name.endswith(f".{pattern}")][:3]
            near = near or difflib.get_close_matches(pattern, named)
            hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
            raise ValueError(
                f"{caller}: {pattern!r} matches no name in the model's named_modules() or "
                f"named_parameters().{hint} Nothing was changed."
            )
        matched.update(names)
    return {name: part for name, part in named.items() if name in matched}
