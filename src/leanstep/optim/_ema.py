"""An exponential moving average of an optimizer's parameters."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep import _options, _registry, _shards
from leanstep._dtensors import local
from leanstep._interrupts import Uninterrupted
from leanstep._rules.average import AVERAGE
from leanstep._tables.averages import Averaging, show
from leanstep._tables.lock import LOCK
from leanstep._tables.weight import Weight, copy_all, index_of
from leanstep._torch import eager
from leanstep.optim import _keyed_state
from leanstep.optim._optimizer import Optimizer

_FORMAT, _NAME = 1, AVERAGE.name


class EMA:
    """An exponential moving average of the parameters, which each step of the optimizer updates.

    It starts as a copy of them, and after every step `e = decay * e + (1 - decay) * p`. That holds
    for every row of a table, but costs only the rows that the step lists. A dynamic table's row
    starts with an average equal to itself. Half-precision weights have a float32 average.

    The average takes 4 bytes a weight (8 in float64), whatever `state_bits` is. Buffers are not
    averaged, nor is a parameter that has always been frozen. Averages move under a lazy optimizer
    too, so a table whose memory is shared then costs every row on every step. On a GPU, an averaged
    table is stepped by torch's operations instead of the fused kernels.

    Args:
        optimizer: One of leanstep's. It can have one average at a time.
        decay: From 0 to 1. The attribute of this name may be set between steps.

    Examples:
        >>> import torch, leanstep
        >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(9, 1), freeze=False, sparse=True)
        >>> opt = leanstep.optim.SGD(table.parameters(), lr=1.0)
        >>> ema = leanstep.optim.EMA(opt, decay=0.75)
        >>> table(torch.tensor(3)).sum().backward()
        >>> opt.step()
        >>> with ema.applied():
        ...     table(torch.tensor(3)).item()
        -0.25
        >>> table(torch.tensor(3)).item()
        -1.0
    """

    @eager
    def __init__(self, optimizer: torch.optim.Optimizer, decay: float = 0.999) -> None:
        inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it.
        if not isinstance(inner, Optimizer):
            raise TypeError(
                f"EMA: got a {type(optimizer).__module__}.{type(optimizer).__name__}, whose steps "
                "can't keep an average. Pass an optimizer from leanstep.optim."
            )
        if inner._averaging is not None:
            raise ValueError("EMA: this optimizer has an average already. Use it, or remove() it.")
        if any(slot.name == _NAME for slot in inner._rule.slots):
            raise ValueError(f"EMA: the rule has state named {_NAME!r}. Give that another name.")
        self._optimizer, self._averaging = inner, Averaging(_checked("EMA", decay))
        inner._restart_averages(self._averaging)
        _registry.AVERAGES.add(self)

    def _start_again(self, model: torch.nn.Module) -> None:
        """Copy a model's weights again, now that they are rank 0's, unless training has begun."""
        if self._optimizer._averaging is not self._averaging or not self._averaging.is_new:
            return
        params = set(model.parameters())
        with Uninterrupted(LOCK), torch.no_grad():
            for param, average in self._averages("EMA").values():
                if param in params:
                    _copy_weights(param, average)

    @property
    def decay(self) -> float:
        """The share of the average that each of the steps to come keeps."""
        return self._averaging.decay

    @decay.setter
    def decay(self, decay: float) -> None:
        self._averaging.decay = _checked("EMA", decay)

    def _averages(self, caller: str) -> dict[int, tuple[Tensor, Tensor]]:
        """Return `(parameter, average)` by position, for each parameter that has an average."""
        if (optimizer := self._optimizer)._averaging is not self._averaging:
            raise RuntimeError(f"{caller}: this average has been removed. Make a new EMA.")
        held = optimizer._averages()
        return {i: (param, held[param]) for i, param, _ in optimizer._parameters() if param in held}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Have the parameters hold their averages, to evaluate or export the model.

        A step inside is an error. On leaving, the trained weights come back from a copy, and
        whatever was written to the parameters meanwhile is lost. A state dict that was made
        inside shows the trained weights again afterwards, unless it was copied.
        """
        with contextlib.ExitStack() as stack:
            try:
                self._apply(stack)
                yield
            finally:
                with Uninterrupted(LOCK):
                    stack.close()

    @eager
    def _apply(self, stack: contextlib.ExitStack) -> None:
        with Uninterrupted(LOCK):
            averages = self._averages("EMA.applied")
            if not self._averaging.is_applied:
                self._averaging.is_applied = True
                stack.callback(setattr, self._averaging, "is_applied", False)
                for param, average in averages.values():
                    stack.callback(show(param, average))

    @eager
    def remove(self) -> None:
        """Stop averaging, and free the averages."""
        if self._optimizer._averaging is self._averaging:
            self._averaging.refuse_if_applied("EMA.remove")
            self._optimizer._restart_averages(None)

    @eager
    def state_dict(self) -> dict[str, Any]:
        """Return `decay`, and under `state` each average, by its parameter's position.

        As in an optimizer's, the tensors are not copies. A dynamic table's come with their `ids`.
        """
        state = {}
        with LOCK:
            for position, (param, average) in self._averages("EMA.state_dict").items():
                state[position] = {_NAME: average.detach()}
                if (index := index_of(param)) is not None:
                    state[position] = _keyed_state.export(index, len(param), state[position])
        return {"leanstep_format": _FORMAT, "decay": self.decay, "state": state} | (
            _shards.owner_of(self._as_group())
        )

    def _as_group(self) -> dict[str, list[Tensor]]:
        return {"params": [p for group in self._optimizer.param_groups for p in group["params"]]}

    @eager
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a copy of a state dict. One that doesn't fit changes nothing."""
        caller = "EMA.load_state_dict"
        self._averaging.refuse_if_applied(caller)
        if state_dict.get("leanstep_format") != _FORMAT or "decay" not in state_dict:
            raise ValueError(
                f"{caller}: expected what EMA.state_dict() returns in format {_FORMAT}, but this "
                f"has the keys {list(state_dict)[:5]} and the format "
                f"{state_dict.get('leanstep_format')}. Nothing was changed."
            )
        decay, saved = _checked(caller, state_dict["decay"]), state_dict["state"]
        _shards.check_owner(caller, state_dict.get(_shards.OWNER), self._as_group())
        with Uninterrupted(LOCK), torch.no_grad():
            averages = self._averages(caller)
            if differing := sorted(averages.keys() ^ saved.keys(), key=str):
                raise ValueError(
                    f"{caller}: only one side has an average for the parameters {differing[:5]}. "
                    "Build the optimizer with the same parameters, and freeze them afterwards. "
                    "Nothing was changed."
                )
            for position, (param, _) in averages.items():
                _check_entry(f"{caller} (parameter {position})", param, saved[position])
            for position, (param, average) in averages.items():
                _load_entry(param, average, saved[position])
            self.decay, self._averaging.is_new = decay, False


def _checked(caller: str, decay: Any) -> float:
    return _options.number(caller, "decay", decay, _options.UP_TO_ONE)


def _check_entry(caller: str, param: Tensor, entry: Mapping[str, Any]) -> None:
    shapes = {_NAME: tuple(param.shape)}
    if index_of(param) is not None:
        ids = entry.get("ids")
        count = len(ids.unique()) if isinstance(ids, Tensor) and ids.dtype is torch.int64 else -1
        shapes = {_NAME: (count, *param.shape[1:]), "ids": (count,)}
    found = {k: tuple(v.shape) if isinstance(v, Tensor) else type(v) for k, v in entry.items()}
    if found != shapes:
        raise ValueError(
            f"{caller}: the state dict has {found}, but the parameter needs {shapes}. It must come "
            "from the same model, with its parameters in the same order. Nothing was changed."
        )


def _copy_weights(param: Tensor, average: Tensor) -> None:
    copy_all(local(average), local(param))
    if isinstance(param, Weight):
        param._table.note_edit(None)


def _load_entry(param: Tensor, average: Tensor, entry: Mapping[str, Tensor]) -> None:
    if (index := index_of(param)) is None:
        average.copy_(entry[_NAME])
        return
    _copy_weights(param, average)  # for ids that the entry lacks
    index.place_state({_NAME: average}, entry["ids"].cpu(), {_NAME: entry[_NAME].cpu()})
