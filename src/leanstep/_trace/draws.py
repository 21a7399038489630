"""Random numbers in a dry run, which must use none up, and must notice seeding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tag

from leanstep import _nest, _torch
from leanstep._torch import tracing
from leanstep._torch.tracing import Operator
from leanstep._trace.recording import Recording
from leanstep._trace.refusal import TraceError, refusal, unfollowed
from leanstep._trace.watch import Watch


class Draws(tracing.TorchDispatchMode):
    """Has operators draw from copies of their generators, which other threads may be using."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[torch.Generator, torch.Generator]] = {}
        self._may_restore = False

    def note_draw(self) -> None:
        self._may_restore = False

    def note_call(self, name: str) -> None:
        """Check a call of a function in `torch.random`, before it runs.

        A checkpoint saves the generator's state and puts it back. That is harmless if nothing was
        drawn in between.
        """
        if name == "get_rng_state":
            self._may_restore = True
        elif "seed" in name or (name == "set_rng_state" and not self._may_restore):
            raise _seeding()

    def check(self, watch: Watch, recording: Recording) -> None:
        """Refuse a body that seeds a generator or reads its state.

        Calls of a generator's methods can't be intercepted, so this goes by the names in the body.
        """
        names = watch.names
        named = names.methods | names.attributes | names.variables
        given = _nest.leaves([(call.args, call.kwargs) for call in recording.calls])
        if named & {"Generator", "manual_seed", "set_state"} and any(
            isinstance(value, torch.Generator) for value in given
        ):
            raise refusal(
                "the function makes or seeds a torch.Generator, which a graph would not repeat",
                "Make and seed it outside the function",
            )
        if "manual_seed" in names.methods or {"default_generator", "set_state"} <= named:
            raise _seeding()
        has_generator = any(type(value) is torch.Generator for value in watch.seen())
        peeks = {"initial_seed", "seed", "get_state", "clone_state"} if has_generator else set()
        peeks |= {"get_rng_state"} if "set_rng_state" not in named else set()
        for name in peeks & names.fed & (names.methods | names.variables):
            raise unfollowed(name, "the state of a random generator")

    def states(self) -> dict[int, tuple[torch.Generator, torch.Tensor]]:
        """Return each generator, with the state that the draws so far would have left it in."""
        return {key: (real, copy.get_state()) for key, (real, copy) in self._copies.items()}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.run(func, args, kwargs or {})

    def run(self, func: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func.namespace == "aten" and Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        named = _torch.named_arguments(func, args, kwargs)
        devices = [named.get("device"), *(tensor.device for tensor in _nest.tensors_in(named))]
        on_cpu = all(torch.device(device).type == "cpu" for device in devices if device)
        if tracing.takes_generator(func) and (on_cpu or named.get("generator") is not None):
            generator = named.get("generator") or torch.default_generator
            return func(**named | {"generator": self._copy_of(generator)})
        if on_cpu:  # Its kernel draws by calling an operator that does take a generator.
            with self:
                return tracing.run_cpu_kernel(func, args, kwargs)
        states = [(generator, generator.get_state()) for generator in torch.cuda.default_generators]
        try:  # A GPU's fused kernels accept no generator but the device's own.
            return func(*args, **kwargs)
        finally:
            for generator, state in states:
                generator.set_state(state)

    def _copy_of(self, generator: torch.Generator) -> torch.Generator:
        if id(generator) not in self._copies:
            self._copies[id(generator)] = generator, generator.clone_state()
        return self._copies[id(generator)][1]


def _seeding() -> TraceError:
    return refusal(
        "the function seeds or rewinds torch's random generator (manual_seed, fork_rng, or a "
        "checkpoint around dropout), which a graph would not repeat",
        "Seed outside the function, and keep random layers out of checkpoints",
    )
