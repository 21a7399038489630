"""What quantization adds to a state dict, and the version of that format."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

FORMAT_VERSION = 1
_FLOAT_BITS = 32


class AddedState(nn.Module):
    """A module that a float checkpoint knows nothing of, so that its keys may all be absent.

    Its switches are Python booleans, which cost an accelerator no round trip. They are saved in
    one integer tensor: the format's version, then `_settings`, which must match on loading, then
    `_switches`, which are restored.
    """

    _settings: ClassVar[tuple[str, ...]] = ()
    _switches: ClassVar[tuple[str, ...]] = ()

    def get_extra_state(self) -> Tensor:
        values = (int(getattr(self, name)) for name in self._settings + self._switches)
        return torch.tensor([FORMAT_VERSION, *values], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        for name, value in zip(self._switches, state[1 + len(self._settings) :], strict=True):
            setattr(self, name, bool(value))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not any(key.startswith(prefix) for key in state_dict):
            state_dict.update(self.state_dict(prefix=prefix, keep_vars=True))
        elif (saved := state_dict.get(prefix + "_extra_state")) is not None:
            self._check(saved.tolist(), prefix.rstrip(".") or type(self).__name__)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check(self, saved: list[int], name: str) -> None:
        if saved[0] != FORMAT_VERSION:
            raise RuntimeError(
                f"load_state_dict: {name} was saved in format {saved[0]}, and this release reads "
                f"format {FORMAT_VERSION}. Upgrade leanstep."
            )
        for setting, value in zip(self._settings, saved[1:], strict=False):
            if value != getattr(self, setting):
                raise RuntimeError(
                    f"load_state_dict: {name} was saved with {setting}={int(value)} but has "
                    f"{setting}={int(getattr(self, setting))}. Use the qconfig that it was "
                    "saved with, or load the weights into the float model with strict=False."
                )


class Quantizer(AddedState):
    """Rounds tensors to `bits` bits, unless it is switched off or left in float.

    The switch is the user's, and a model can't be exported while it is off. Being left in float
    is a decision of `prepare` or `calibrate`, which the file follows. It depends on data, so the
    quantizer stays in the model, and is saved with a width of 32 bits. A model's state dict thus
    has the same keys whatever was decided. A width that `quantize` narrowed is saved negated.
    """

    _settings: ClassVar[tuple[str, ...]] = ("bits",)
    _switches: ClassVar[tuple[str, ...]] = ("fake_quant_enabled",)

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = self._full_bits = bits
        self.fake_quant_enabled = True
        self._in_float = ""  # Why it is left in float, if it is.

    def _rounds(self) -> bool:
        return self.fake_quant_enabled and not self._in_float

    def get_extra_state(self) -> Tensor:
        state = super().get_extra_state()
        if self._in_float:
            state[1] = _FLOAT_BITS
        elif self.bits < self._full_bits:
            state[1] = -self.bits
        return state

    def set_extra_state(self, state: Tensor) -> None:
        super().set_extra_state(state)
        reason = self._in_float or "the checkpoint has it in float"
        self._in_float = reason if state[1] == _FLOAT_BITS else ""
        self.bits = -int(state[1]) if state[1] < 0 else self._full_bits

    def _check(self, saved: list[int], name: str) -> None:
        version, bits, *rest = saved
        decided = bits == _FLOAT_BITS or -self._full_bits < bits < 0
        with overriding([self], bits=self._full_bits):
            super()._check([version, self.bits if decided else bits, *rest], name)

    def extra_repr(self) -> str:
        return "left in float" if self._in_float else f"bits={self.bits}"


@contextmanager
def overriding(quantizers: Iterable[Quantizer], **values: object) -> Iterator[None]:
    """Give attributes of these quantizers other values for a while."""
    saved = [
        (quantize, {name: getattr(quantize, name) for name in values}) for quantize in quantizers
    ]
    try:
        for quantize, _ in saved:
            vars(quantize).update(values)
        yield
    finally:
        for quantize, own in saved:
            vars(quantize).update(own)


class NormSwitch(AddedState):
    """Whether a batch norm's running statistics are frozen."""

    _switches = ("frozen",)

    def __init__(self, frozen: bool = False, name: str = "") -> None:
        super().__init__()
        self.frozen = frozen
        self.name = name

    def extra_repr(self) -> str:
        return f"frozen={self.frozen}"
