"""Describes torch's tables as a collection's, or says why they can't be."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn

from leanstep.nn._config import FeatureConfig, TableConfig


def _refuse(message: str, error: type[Exception] = ValueError) -> NoReturn:
    raise error(f"EmbeddingCollection.from_modules: {message}.")


def describe(
    modules: Mapping[str, Any],
) -> tuple[dict[str, TableConfig], dict[str, FeatureConfig], Any]:
    """Return the tables, the features and the mode."""
    if not modules:
        _refuse("there are no modules. Pass {name: module} with at least one")
    for name, module in modules.items():
        _check(name, module)
    weights = {name: module.weight for name, module in modules.items()}
    for option in ("dtype", "device", "requires_grad"):
        if len(values := {str(getattr(weight, option)) for weight in weights.values()}) > 1:
            _refuse(
                f"the modules differ in {option} ({', '.join(sorted(values))}). Make a collection "
                "for each"
            )
    owners: dict[int, str] = {}
    tables, features = dict[str, TableConfig](), dict[str, FeatureConfig]()
    for name, module in modules.items():
        table = TableConfig(len(weights[name]), weights[name].shape[1], module.padding_idx)
        owner = owners.setdefault(id(weights[name]), name)
        if tables.setdefault(owner, table) != table:
            _refuse(f"{name!r} shares the weights of {owner!r}, but not its padding_idx. Use one")
        features[name] = FeatureConfig(owner, getattr(module, "mode", ...))
    modes = {feature.mode for feature in features.values()} - {...}
    return tables, features, "mean" if modes == {"mean"} else "sum"


def _check(name: str, module: Any) -> None:
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        kind = type(module).__name__
        _refuse(f"{name!r} is a {kind}. Pass nn.Embedding and nn.EmbeddingBag modules", TypeError)
    for option in ("max_norm", "scale_grad_by_freq", "include_last_offset"):
        value = getattr(module, option, None)
        if value is not None and value is not False:
            _refuse(
                f"{name!r} has {option}={value}, which a collection can't follow. Leave that table "
                "outside it"
            )
    if isinstance(module, nn.Embedding) and module.padding_idx is not None:
        row = module.weight[module.padding_idx]
        if not row.is_meta and row.any():
            _refuse(
                f"{name!r} has padding_idx={module.padding_idx}, whose row is not zeros, and a "
                "collection leaves it out of a bag. Clear that row first"
            )
