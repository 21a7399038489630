"""What quantization adds to a state dict, and the version of that format."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

FORMAT_VERSION = 1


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


class NormSwitch(AddedState):
    """Whether a batch norm's running statistics are frozen."""

    _switches = ("frozen",)

    def __init__(self, frozen: bool = False, name: str = "") -> None:
        super().__init__()
        self.frozen = frozen
        self.name = name

    def extra_repr(self) -> str:
        return f"frozen={self.frozen}"
