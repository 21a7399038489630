"""Lookups in a traced body.

A table never enters the compiled graph, which could read stale rows, copy the table, or abort on
a bad id. Python fetches the rows before the graph, and makes their gradient sparse after it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep._rows import ID_DTYPES, check_ids
from leanstep._tables.gradient import is_sparsified
from leanstep._tables.lookup import gather, needs_grad
from leanstep._torch import untraced
from leanstep._trace import runtime
from leanstep._trace.backward import Gradients
from leanstep._trace.recorder import OperatorRecorder
from leanstep._trace.recording import Kind, Variable
from leanstep._trace.refusal import refusal

_Pullback = Callable[[Tensor], tuple[Tensor | None, Tensor | None]]


class _Recorded(torch.autograd.Function):
    """Ties a lookup's result to its table and its per-sample weights."""

    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        weights: Tensor | None,
        ids: Tensor,
        result: list[Tensor],
        pullback: list[_Pullback],
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.pullback = pullback
        return result[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Autograd checks here that the ids have not been written to.
        return *ctx.pullback[0](grad), None, None, None


def _are_ids(ids: Any) -> bool:
    return isinstance(ids, Tensor) and ids.dtype in ID_DTYPES


def _blank_rows(table: Tensor, ids: Tensor) -> Tensor:
    return table.new_empty(ids.shape + table.shape[1:])


def _embed(ids: Tensor, table: Tensor, _offsets: None, _weights: None, **options: Any) -> Tensor:
    return F.embedding(ids, table, **options)


def _pool(ids: Tensor, table: Tensor, offsets: Any, weights: Any, **options: Any) -> Tensor:
    return F.embedding_bag(ids, table, offsets, per_sample_weights=weights, **options)


class Lookups:
    """Records lookups. Each handler returns None for a call that operators can serve.

    `F.embedding` and `F.embedding_bag` hand on all their options, by name.
    """

    def __init__(
        self, recorder: OperatorRecorder, gradients: Gradients, fix: Callable[[Any], None]
    ) -> None:
        """`fix` is given the tensors on whose shapes the graph comes to depend."""
        self._recorder, self._gradients, self._fix = recorder, gradients, fix
        self.handlers: dict[Any, Callable[..., Tensor | None]] = {
            F.embedding: self._embedding,
            F.embedding_bag: self._embedding_bag,
            F.one_hot: self._one_hot,
            gather: self._gather,
            Tensor.__getitem__: self._index,
            Tensor.index_select: self._index_select,
            torch.index_select: self._index_select,
        }

    def _is_state(self, table: Tensor) -> bool:
        return self._recorder.variable(table).state is not None

    def _check_sparse(self, table: Tensor) -> None:
        if not table.is_leaf or not self._is_state(table):
            raise refusal(
                "a sparse lookup reads a table that the function has computed",
                "Look the rows up in the parameter itself, and transform those",
            )

    def _embedding(self, ids: Tensor, table: Tensor, **options: Any) -> Tensor | None:
        padding = options["padding_idx"]
        self._fix((ids, table))
        if not _are_ids(ids) or table.dim() != 2:
            return None
        if options["max_norm"] is not None or options["scale_grad_by_freq"]:
            return self._eager(_embed, (ids, table, None, None), options)
        if padding is not None and not -len(table) <= padding < len(table):
            return None  # Torch has the message for that.
        is_sparse = options["sparse"] or is_sparsified(table)
        if is_sparse if needs_grad(table) else self._is_state(table):
            return self._rows(table, ids, None if padding is None else padding % len(table))
        self._check_ids(ids, len(table))
        return None

    def _check_ids(self, ids: Tensor, size: int) -> None:
        """Check ids ahead of one of torch's own lookups.

        A bad one would poison a GPU, and compiled code reports it only after updating buffers.
        """
        self._recorder.call(Kind.LOOKUP, check_ids, "lookup", ids, size)
        self._check_now(ids, size)

    def _check_now(self, ids: Tensor, size: int) -> None:
        if self._recorder.fake is None:
            with self._recorder.aside():
                check_ids("lookup", ids, size)

    def _gather(self, table: Tensor, ids: Tensor) -> Tensor | None:
        self._fix((ids, table))
        return self._rows(table, ids.to(table.device), None) if table.dim() else None

    def _index(self, table: Tensor, ids: Any) -> Tensor | None:
        """Serve `parameter[ids]` where eager needs no sweep and no dense gradient either."""
        self._fix((table, ids))
        if not self._costs_its_rows(table, ids):
            return None
        return self._rows(table, ids.where(ids >= 0, ids + len(table)).to(table.device), None)

    def _index_select(self, *args: Any, **kwargs: Any) -> Tensor | None:
        self._fix((args, kwargs))
        match args:
            case (table, 0, ids) if (
                not kwargs and self._costs_its_rows(table, ids) and ids.dim() == 1
            ):
                return self._rows(table, ids, None)
        return None

    def _costs_its_rows(self, table: Tensor, ids: Any) -> bool:
        """Tell whether ids pick rows of a parameter that is to get no dense gradient from them."""
        picks_rows = table.requires_grad and _are_ids(ids) and ids.dim() > 0 and table.dim() > 0
        return (
            picks_rows and (is_sparsified(table) or not needs_grad(table)) and self._is_state(table)
        )

    def _one_hot(self, tensor: Tensor, num_classes: int = -1) -> Tensor | None:
        """Torch's own checks read values, so they have to run on every call."""
        self._fix(tensor)
        if num_classes < 0:
            return None
        self._check_ids(tensor, num_classes)
        result = self._example(F.one_hot, tensor, num_classes)
        return self._recorder.call(Kind.LOOKUP, F.one_hot, tensor, num_classes, gives=result)

    def _example(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        recorder = self._recorder
        recorder.to_variables(args)
        with untraced() if recorder.fake is None else recorder.aside(), torch.no_grad():
            result = function(*map(recorder.example, args))
            return result.clone(memory_format=torch.contiguous_format)  # never a view

    def _tie(
        self, table: Tensor, weights: Any, ids: Tensor, result: Tensor, pullback: _Pullback
    ) -> Tensor:
        # The pullback refers to the result, whose autograd node holds it. Python can't see through
        # that node, so it would never free the cycle, nor the model that the cycle holds.
        held = [pullback]
        self._recorder.afterwards(held.clear)
        return _Recorded.apply(table, weights, ids, [result], held)

    def _rows(self, table: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        recorder = self._recorder
        if needs_grad(table):
            self._check_sparse(table)
        result = self._example(runtime.rows if recorder.fake is None else _blank_rows, table, ids)
        recorder.keep_from_compiler(table)
        recorder.call(Kind.LOOKUP, runtime.rows, table, ids, gives=result)

        def pullback(grad: Tensor) -> tuple[None, None]:
            values = self._gradients.claim(grad, result)
            args = (runtime.row_gradient, table, ids, values, padding)
            self._gradients.defer(
                table, lambda: recorder.call(Kind.EFFECT, *args, gives=recorder.opaque())
            )
            return None, None

        return self._tie(table, None, ids, result, pullback)

    def _embedding_bag(self, ids: Tensor, table: Tensor, **options: Any) -> Tensor | None:
        offsets, weights = options.pop("offsets"), options.pop("per_sample_weights")
        inputs = ids, table, offsets, weights
        # With offsets, the number of ids is no concern of the graph's.
        self._fix(inputs if offsets is None or needs_grad(weights) else (table, offsets))
        return self._eager(_pool, inputs, options) if _are_ids(ids) else None

    def _eager(
        self, function: Callable[..., Tensor], inputs: tuple[Any, ...], options: dict[str, Any]
    ) -> Tensor:
        recorder = self._recorder
        ids, table, _, weights = inputs
        wanted = [i for i in (1, 3) if needs_grad(inputs[i])]
        sparse = options["sparse"] and 1 in wanted
        if sparse:
            self._check_sparse(table)
        # Renormalising writes to the table, which a dry run must not.
        harmless = functools.partial(function, **options | {"max_norm": None})
        self._check_now(ids, len(table))
        result, saved = self._example(harmless, *inputs), recorder.opaque()
        eager = runtime.Eager(functools.partial(function, **options), len(table), wanted, sparse)
        recorder.keep_from_compiler(table)
        kind = Kind.LOOKUP if options["max_norm"] is None else Kind.EFFECT
        recorder.call(kind, eager.look_up, *inputs, gives=(result, saved))

        def pull(grad: Tensor) -> dict[int, Any]:
            with recorder.aside():
                grads: list[Tensor | Variable] = [
                    recorder.opaque()
                    if sparse and i == 1
                    else recorder.example(inputs[i]).new_zeros(inputs[i].shape)
                    for i in wanted
                ]
            recorder.call(Kind.EFFECT, eager.pull_back, saved, grad, gives=grads)
            return dict(zip(wanted, grads, strict=True))

        def pullback(grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
            if sparse and len(wanted) == 1:  # Nothing waits for it, so the graph needn't break.
                self._gradients.defer(table, lambda: pull(grad)[1])
                return None, None
            grads = pull(grad)
            if sparse:
                part = grads.pop(1)
                self._gradients.defer(table, lambda: part)
            return grads.get(1), grads.get(3)

        return self._tie(table, weights, ids, result, pullback)
