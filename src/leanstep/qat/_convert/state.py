"""A converted model's state dict, which is plain tensors that share no memory.

A weight `w` that is stored as integers becomes `w.layout`, and `w.rows` for a table or else
the parts of an `IntegerMatrix`. A parameter with several names is saved under the first. The entry
`integer_format` holds the version. Which weights are integers depends on the calibration data, so
a model that loads the state takes that from the state too.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from leanstep.qat._convert.keyed import KeyedTable
from leanstep.qat._convert.matrix import IntegerMatrix
from leanstep.qat._convert.rows import IntegerRows
from leanstep.qat._convert.weight import IntegerWeight, Layout

FORMAT_VERSION = 1
_MARK = "integer_format"


def add_hooks(model: nn.Module) -> None:
    model.register_state_dict_post_hook(_after_saving)
    model.register_load_state_dict_pre_hook(_before_loading)
    model.register_load_state_dict_post_hook(_after_loading)


def _names(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[weight].append(name)
    return names


def _after_saving(model: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for weight, (name, *others) in _names(model).items():
        for other in others:
            state.pop(prefix + other, None)
        if isinstance(weight, IntegerWeight) and state.pop(prefix + name, None) is not None:
            parts = weight.stored() | {"layout": torch.tensor(weight.layout_, device="cpu")}
            state.update({f"{prefix}{name}.{part}": x for part, x in parts.items()})
    state[prefix + _MARK] = torch.tensor(FORMAT_VERSION, device="cpu")


def _before_loading(model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Give each parameter its saved form, once all have been checked. Torch loads the rest."""
    version, names = state.pop(prefix + _MARK, None), _names(model)
    changes: list[tuple[nn.Parameter, Tensor]] = []
    if version is not None and int(version) != FORMAT_VERSION:
        raise RuntimeError(
            f"load_state_dict: the integers were saved in format {int(version)}, and this release "
            f"reads format {FORMAT_VERSION}. Upgrade leanstep."
        )
    keyed = {
        table.weight: (table, state[key])
        for name, table in model.named_modules(prefix=prefix[:-1])
        if isinstance(table, KeyedTable) and (key := f"{name}.keys".lstrip(".")) in state
    }
    for weight, (name, *_) in names.items():
        key = prefix + name
        if key in state and version is None and isinstance(weight, IntegerWeight):
            raise RuntimeError(
                f"load_state_dict: {key} is in float, so this is not the state of a converted "
                "model. Load it before qat.convert. Nothing was loaded."
            )
        shape = (len(keyed[weight][1]) + 1, weight.shape[1]) if weight in keyed else weight.shape
        like = torch.empty((), dtype=weight.dtype, device=weight.device).expand(shape)
        if f"{key}.layout" in state:
            changes.append((weight, _take_integers(state, key, like)))
        elif key in state and (isinstance(weight, IntegerWeight) or weight in keyed):
            changes.append((weight, like.clone(memory_format=torch.contiguous_format)))
    for table, keys in keyed.values():
        table.set_keys(keys)
    for weight, new in changes:
        parameter = nn.Parameter(new, requires_grad=False)
        for name in names[weight]:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, parameter)
        if isinstance(new, IntegerWeight):
            state[prefix + names[weight][0]] = parameter
    for name, *others in names.values():
        if prefix + name in state:
            state.update({prefix + other: state[prefix + name] for other in others})


def _take_integers(state: dict[str, Any], key: str, like: Tensor) -> IntegerWeight:
    kind = IntegerRows if f"{key}.rows" in state else IntegerMatrix
    weight = kind.empty(like, Layout(*state.pop(f"{key}.layout").tolist()))
    for part, x in weight.stored().items():
        saved = state.pop(f"{key}.{part}", None)
        if saved is None or (saved.shape, saved.dtype) != (x.shape, x.dtype):
            found = "missing" if saved is None else f"{saved.dtype}{list(saved.shape)}"
            raise RuntimeError(
                f"load_state_dict: {key}.{part} is {found}, and this model needs "
                f"{x.dtype}{list(x.shape)}. Load the state as it was saved, into a model of the "
                "same sizes. Nothing was loaded."
            )
        x.copy_(saved)
    return weight


def _after_loading(model: Any, _: object) -> None:
    model._conversion.install()
