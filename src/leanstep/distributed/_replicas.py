"""Averages the gradients of parameters that every rank holds whole.

NCCL can't all-reduce a sparse tensor. So each rank's distinct ids and their rows are all-gathered
and laid end to end, in the order of the ranks: every replica gets the very same gradient.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep import _backends
from leanstep._backends.base import working_dtype
from leanstep._rows import RowGradient
from leanstep._tables import gradient
from leanstep._tables.wrapper import memory_of
from leanstep._torch import through_comm_hook
from leanstep.distributed import _group, _handshake

_CALLER = "averaging gradients"
_NONE, _DENSE = -1, -2  # row counts that mean no gradient, and a dense one
_ALIGNMENT = 16  # bytes: enough to view any part of a message as any dtype
_ROUNDING = 1e-4  # the share by which two sums of the same squares may differ
_BUCKET_BYTES = 25 * 2**20  # as DDP's


@dataclass
class Progress:
    """What a rank has done since the last average.

    Attributes:
        skipped: The calls of the model through which no backward pass has run.
        has_stepped: Whether an optimizer has stepped the model.
    """

    skipped: int = 0
    has_stepped: bool = False


class _SparseGradient(NamedTuple):
    table: Tensor
    own: RowGradient | int  # this rank's share of the mean, if it has one
    counts: list[int]  # the number of rows on each rank


@torch.no_grad()
def average(
    params: Sequence[Tensor], progress: Progress, flags: Sequence[bool], hooked: nn.Module | None
) -> list[bool]:
    """Replace each parameter's gradient by its mean over the ranks.

    A rank that has no gradient counts as zero. If no rank has one, none is made. `hooked` is a DDP
    whose communication hook is to average the dense gradients. One of the `flags` rides along for
    each parameter, and the result says which of them every rank has set.
    """
    ranks = _group.position()[1]
    own = [_distinct_rows(param.grad, ranks) for param in params]
    header = [len(rows.ids) if isinstance(rows, RowGradient) else rows for rows in own]
    headers = _handshake.announce(
        _CALLER, "average", [progress.skipped, progress.has_stepped, *header, *flags]
    )
    skips, steps, *columns = zip(*headers, strict=True)
    counts, votes = columns[: len(params)], columns[len(params) :]
    _require_one_step(skips, steps)

    dense: dict[int, Tensor] = {}
    sparse: dict[torch.device, list[_SparseGradient]] = defaultdict(list)
    for param, rows, column in zip(params, own, counts, strict=True):
        if _DENSE in column:  # A table's too, if it is tied to a dense layer.
            grad = torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
            grad = memory_of(grad, _CALLER)
            param.grad = dense[id(param)] = grad
        elif max(column) != _NONE:
            sparse[param.device].append(_SparseGradient(param, rows, [max(n, 0) for n in column]))
    if hooked is not None:
        for key, result in through_comm_hook(hooked, dense).items():
            if key in dense:
                dense.pop(key).copy_(result)
    for bucket in _buckets(dense.values()):
        _average_dense(bucket, ranks)
    for gradients in sparse.values():
        _average_sparse(gradients)
    return list(map(all, votes))


def _require_one_step(skips: Sequence[int], steps: Sequence[int]) -> None:
    if min(skips) != max(skips):
        raise RuntimeError(
            f"{_CALLER}: rank {skips.index(max(skips))} has skipped a backward pass that rank "
            f"{skips.index(min(skips))} hasn't, so their gradients belong to different steps. To "
            "skip a batch, all-reduce the decision. Make any call that is not for training under "
            "torch.no_grad()."
        )
    if min(steps) != max(steps):
        raise RuntimeError(
            f"{_CALLER}: rank {steps.index(0)} has skipped an optimizer's step that rank "
            f"{steps.index(1)} took, so their weights differ. Restart from the last checkpoint. To "
            "skip a step, all-reduce the decision."
        )


@torch.no_grad()
def require_equal_gradients(caller: str, params: Mapping[str, Tensor]) -> None:
    """Raise on every rank unless they all have the same gradients."""
    digests = _handshake.announce(caller, "step", [_digest(p.grad) for p in params.values()])
    for name, column in zip(params, zip(*digests, strict=True), strict=True):
        if len(set(column)) > 1:
            raise RuntimeError(
                f"{caller}: the gradient of {name!r} was not averaged, and differs between the "
                "ranks, so its replicas would drift apart. End each step's backward passes with "
                "one outside no_sync(), and all-reduce a gradient that you set by hand. "
                "Nothing was updated."
            )


@torch.no_grad()
def require_equal_scaling(caller: str, params: Mapping[str, Tensor]) -> None:
    """Raise on every rank if they have scaled averaged gradients by different factors.

    Processors of different kinds round a norm differently, so this allows for that.
    """
    grads = {name: param.grad for name, param in params.items() if param.grad is not None}
    norms = [torch.linalg.vector_norm(g, dtype=working_dtype(g.dtype)) for g in grads.values()]
    own = torch.stack([norm.to(norms[0].device, torch.float32) for norm in norms])
    words = _handshake.announce(caller, "scaling", own.view(torch.int32).tolist())
    everyone = torch.tensor(words, dtype=torch.int32, device="cpu").view(torch.float32)
    for (name, grad), column in zip(grads.items(), everyone.T.tolist(), strict=True):
        if max(column) > min(column) * (1 + max(_ROUNDING, 2 * torch.finfo(grad.dtype).eps)):
            raise RuntimeError(
                f"{caller}: the gradient of {name!r} has the norms {column} on the ranks, so its "
                "replicas would drift apart. Was it clipped by a sum over one rank's shard? Use "
                "leanstep.optim.clip_grad_norm_, which covers all shards. Nothing was updated."
            )


def _digest(grad: Tensor | None) -> int:
    if grad is None:
        return _NONE
    rows, digest = gradient.rows_of(grad), 0
    for part in [memory_of(grad, _CALLER).to_dense()] if rows is None else rows.copy().in_order():
        digest = zlib.crc32(_as_bytes(part.detach().contiguous()).cpu().numpy().data, digest)
    return digest >> 1


def _buckets(grads: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Gather small gradients of one dtype and device, so that they share an all-reduce."""
    filling: dict[object, list[Tensor]] = defaultdict(list)
    sizes: Counter[object] = Counter()
    for grad in grads:
        kind = grad.dtype, grad.device
        if filling[kind] and sizes[kind] + grad.nbytes > _BUCKET_BYTES:
            yield filling.pop(kind)
            del sizes[kind]
        filling[kind].append(grad)
        sizes[kind] += grad.nbytes
    yield from filling.values()


def _average_dense(grads: list[Tensor], ranks: int) -> None:
    if len(grads) == 1:
        return _group.all_reduce(_CALLER, grads[0].div_(ranks))
    flat = torch.cat([grad.reshape(-1) for grad in grads]).div_(ranks)
    _group.all_reduce(_CALLER, flat)
    for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
        grad.copy_(mean.view(grad.shape))


def _average_sparse(sparse: list[_SparseGradient]) -> None:
    """Average gradients that are on one device, in one all-gather."""
    rank, ranks = _group.position()
    parts = [part for _, rows, _ in sparse if isinstance(rows, RowGradient) for part in rows]
    sizes = [[size for t, _, n in sparse for size in _sizes(t, n[r])] for r in range(ranks)]
    message = torch.cat([sparse[0].table.new_empty(0, dtype=torch.uint8), *map(_as_bytes, parts)])
    longest = max(_ALIGNMENT, *map(sum, sizes))
    messages = _group.all_gather(_CALLER, F.pad(message, (0, longest - sum(sizes[rank]))))
    pieces = [m[: sum(cuts)].split(cuts) for m, cuts in zip(messages, sizes, strict=True)]
    for i, (table, _, column) in enumerate(sparse):
        width = math.prod(table.shape[1:])
        senders = list(zip(pieces, column, strict=True))
        ids = torch.cat([piece[2 * i].view(torch.int64)[:n] for piece, n in senders])
        values = [piece[2 * i + 1].view(table.dtype)[: n * width] for piece, n in senders]
        gradient.set_rows(table, ids, torch.cat(values).view(len(ids), *table.shape[1:]))


def _distinct_rows(grad: Tensor | None, ranks: int) -> RowGradient | int:
    if grad is None or (rows := gradient.rows_of(grad)) is None:
        return _NONE if grad is None else _DENSE
    ((ids, sums),) = _backends.coalesce(_CALLER, [rows.joined()], [len(grad)])
    return RowGradient(ids, sums.div_(ranks).to(grad.dtype))


def _sizes(table: Tensor, count: int) -> tuple[int, int]:
    """Return the bytes that `count` ids, and their rows, take up in a message."""
    ids, rows = 8 * count, count * math.prod(table.shape[1:]) * table.itemsize
    return ids + -ids % _ALIGNMENT, rows + -rows % _ALIGNMENT


def _as_bytes(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    return F.pad(tensor.reshape(-1).view(torch.uint8), (0, -tensor.nbytes % _ALIGNMENT))
