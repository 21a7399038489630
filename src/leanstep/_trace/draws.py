"""Random numbers in a rehearsal, which must use none up, and must notice seeding."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from leanstep._trace.refusal import refusal

_FIRST_MARK = 0x5EED_0F_7A9E


class Draws:
    """Keeps torch's default generators, on the CPU and on each GPU, for the operators alone.

    Nothing can intercept seeding. So between operators each generator is seeded with a mark, a
    count of the draws, which the body would disturb.
    """

    def __init__(self) -> None:
        self._generators = (torch.default_generator, *torch.cuda.default_generators)
        self._at_start = self._states = [g.get_state() for g in self._generators]
        self._python = _python_state()
        self._mark = _FIRST_MARK

    @contextlib.contextmanager
    def marked(self) -> Iterator[None]:
        """Span a rehearsal. Afterwards, torch's generators are as they were before."""
        try:
            self._set_mark()
            yield
            self._check_mark()
        finally:
            self._restore(self._at_start)
        if _python_state() != self._python:
            raise refusal(
                "the function draws from Python's or NumPy's random generator, and a graph would "
                "keep this call's numbers for ever",
                "Draw with torch, or draw outside the function and pass a tensor",
            )

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Give an operator the numbers that it would get in eager."""
        self._check_mark()
        self._restore(self._states)
        try:
            yield
        finally:
            self._states = [g.get_state() for g in self._generators]
            self._set_mark()

    def _restore(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def _set_mark(self) -> None:
        self._mark += 1
        for generator in self._generators:
            generator.manual_seed(self._mark)

    def _check_mark(self) -> None:
        if any(generator.initial_seed() != self._mark for generator in self._generators):
            raise refusal(
                "the function seeds or rewinds torch's random generator (manual_seed, fork_rng, "
                "or a checkpoint around dropout), which a graph would not repeat",
                "Seed outside the function, and keep random layers out of checkpoints",
            )


def _python_state() -> object:
    _, keys, *rest = np.random.get_state()  # noqa: NPY002
    return random.getstate(), np.asarray(keys).tobytes(), rest
