"""Describes a collection's tables, and the features that read them."""

import dataclasses
import inspect
import operator
from collections.abc import Mapping
from types import EllipsisType
from typing import Any, Literal, NoReturn

from leanstep.nn._dynamic import DynamicEmbedding

_RAW_OPTIONS = [
    name
    for name in inspect.signature(DynamicEmbedding).parameters
    if name not in ("embedding_dim", "padding_idx", "device", "dtype")
]


@dataclasses.dataclass(init=False)
class TableConfig:
    """One table of an `EmbeddingCollection`.

    Args:
        rows: Its ids lie in `[0, rows)`. With `None`, any int64 is an id, and gets its row when it
            arrives, as in `DynamicEmbedding`.
        width: The length of a row.
        padding_idx: An id that is left out of bags, gets no gradient, and whose row starts as
            zeros. A negative one counts from the end, unless `rows` is `None`.
        **dynamic_options: With `rows=None`, those of `DynamicEmbedding`, such as `max_rows`.

    Examples:
        >>> from leanstep.nn import EmbeddingCollection, TableConfig
        >>> users, words = TableConfig(None, 8, min_count=2), TableConfig(500, 8, padding_idx=0)
        >>> EmbeddingCollection({"user": users, "word": words}).table("word")[0].any().item()
        False
    """

    rows: int | None
    width: int
    padding_idx: int | None
    dynamic_options: dict[str, Any]

    def __init__(
        self, rows: int | None, width: int, padding_idx: int | None = None, **dynamic_options: Any
    ) -> None:
        self.rows, self.width, self.padding_idx = rows, width, padding_idx
        self.dynamic_options = dynamic_options


@dataclasses.dataclass(frozen=True)
class FeatureConfig:
    """One input of an `EmbeddingCollection`.

    Args:
        table: The name of the table that it reads. Other features may read it too.
        mode: How a bag's rows are pooled: "sum" or "mean". `None` makes it a sequence, which gets a
            row for each id. By default it is the collection's `mode`.

    Examples:
        >>> import torch
        >>> from leanstep.nn import EmbeddingCollection, FeatureConfig
        >>> features = {"item": "items", "history": FeatureConfig("items", mode=None)}
        >>> tables = EmbeddingCollection({"items": (100, 8)}, features=features)
        >>> batch = {"item": torch.tensor([7]), "history": torch.tensor([[3, 4, 5]])}
        >>> tables(batch, as_dict=True)["history"].shape
        torch.Size([1, 3, 8])
    """

    table: str
    mode: Literal["sum", "mean"] | EllipsisType | None = ...


def refuse(message: str, error: type[Exception] = ValueError) -> NoReturn:
    raise error(f"EmbeddingCollection: {message}.") from None


def checked_tables(tables: Any) -> dict[str, TableConfig]:
    """Return new configurations, in which a `padding_idx` is the id itself."""
    if not isinstance(tables, Mapping) or not tables:
        refuse(f"tables is {tables!r}. Pass {{name: (rows, width)}} with at least one table")
    return {name: _table(name, given) for name, given in tables.items()}


def _table(name: Any, given: Any) -> TableConfig:
    is_config = isinstance(given, TableConfig)
    shape = (given.rows, given.width) if is_config else given
    padding, options = (given.padding_idx, given.dynamic_options) if is_config else (None, {})
    try:
        rows, width = shape
        rows, width = None if rows is None else operator.index(rows), operator.index(width)
    except (TypeError, ValueError):
        rows = width = 0
    if not isinstance(name, str) or (rows is not None and rows < 1) or width < 1:
        refuse(
            f"the table {name!r} has the size {shape!r}. A name must be a string, and a size two "
            "whole numbers, (rows, width), of at least 1. For raw ids, rows is None"
        )
    for option in options:
        if option not in _RAW_OPTIONS:
            refuse(
                f"the table {name!r} has the unknown option {option!r}. With rows=None there are "
                f"{_RAW_OPTIONS}",
                TypeError,
            )
        if rows is not None:
            refuse(f"the table {name!r} has {rows} rows and {option}, which needs rows=None")
    if padding is not None and rows is not None:
        if not hasattr(padding, "__index__") or not -rows <= padding < rows:
            refuse(
                f"the table {name!r} has padding_idx={padding!r}. It must be a whole number in "
                f"[{-rows}, {rows})"
            )
        padding = operator.index(padding) % rows
    return TableConfig(rows, width, padding, **options)


def checked_features(
    features: Any, tables: Mapping[str, TableConfig], mode: Any
) -> dict[str, FeatureConfig]:
    """Return a configuration for each feature, with its mode filled in."""
    if mode not in ("sum", "mean"):
        refuse(f"mode={mode!r} is invalid. Use 'sum' or 'mean'")
    if features is None:
        return {name: FeatureConfig(name, mode) for name in tables}
    if not isinstance(features, Mapping) or not features:
        refuse(f"features is {features!r}. Pass {{name: table's name}} with at least one feature")
    checked = {name: _feature(name, given, tables, mode) for name, given in features.items()}
    read = {feature.table for feature in checked.values()}
    if unread := [name for name in tables if name not in read]:
        refuse(f"no feature reads the tables {unread}. List every feature, or drop those tables")
    return checked


def _feature(name: Any, given: Any, tables: Mapping[str, TableConfig], mode: Any) -> FeatureConfig:
    feature = FeatureConfig(given) if isinstance(given, str) else given
    if not isinstance(name, str) or not isinstance(feature, FeatureConfig):
        refuse(
            f"the feature {name!r} is {given!r}. Its name must be a string, and it must be a "
            "table's name or a FeatureConfig",
            TypeError,
        )
    if not isinstance(feature.table, str) or feature.table not in tables:
        refuse(
            f"the feature {name!r} reads the table {feature.table!r}, but there are only "
            f"{list(tables)}"
        )
    if feature.mode not in ("sum", "mean", None, ...):
        refuse(
            f"the feature {name!r} has mode={feature.mode!r}. Use 'sum' or 'mean', or None for a "
            "sequence that you pool yourself"
        )
    return FeatureConfig(feature.table, mode if feature.mode is ... else feature.mode)
