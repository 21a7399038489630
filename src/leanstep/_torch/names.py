"""Finds a private name, or says which torch lacks it."""

import pkgutil
from typing import Any

import torch


def private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"leanstep needs {name}, which torch {torch.__version__} doesn't have. Upgrade "
            "leanstep, or install a version of torch that its README lists."
        ) from error
