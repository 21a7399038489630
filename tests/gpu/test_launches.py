"""How often the host launches work on the device, and how often it waits for it."""

import collections

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile

from leanstep import optim
from leanstep.nn import EmbeddingCollection
from tests.references import as_sparse


class _Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    NAMES = "tolist item numpy cpu __bool__ __int__ __float__ nonzero unique unique_consecutive"
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in self.NAMES.split() and args[0].dim() > 0
        return func(*args, **kwargs or {})


def test_the_host_waits_only_to_check_ids(launches):
    table, bias = nn.Parameter(torch.ones(9, 2)), nn.Parameter(torch.ones(2))
    opt = optim.Adam([table, bias])
    ids = torch.tensor([3] * 40 + [1])

    def waits(action):
        with _Waits() as counter:
            action()
        return counter.count

    bias.grad = torch.ones(2)
    assert waits(opt.step) == 0
    table.grad = as_sparse(ids, torch.ones(len(ids), 2), table.shape)
    assert [waits(opt.step), waits(opt.step)] == [1, 1]
    assert waits(opt.flush) == 0
    assert launches[-1] == "catch_up"


# These operators only describe memory, so a device has nothing to do for them.
_NO_WORK = """
    alias as_strided detach detach_ empty empty_like empty_strided expand flatten lift_fresh narrow
    new_empty permute reshape resolve_conj resolve_neg select set_ slice split split_with_sizes
    squeeze to transpose unbind unflatten unsqueeze view _indices _values _nnz sparse_dim dense_dim
    sparse_coo_tensor _sparse_coo_tensor_unsafe _sparse_coo_tensor_with_dims_and_tensors
    _has_compatible_shallow_copy_type _coalesced_ is_coalesced resize_ to_sparse
"""


def work_of(action, launches):
    """Count our kernels' launches and torch's operators. Every wait is for one of those."""
    launches.clear()
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
        action()

    def is_work(event):
        return event.name.startswith("aten::") and event.name[6:] not in _NO_WORK.split()

    def outermost(event):
        return event is None or (not is_work(event) and outermost(event.cpu_parent))

    events = [e.name for e in profiler.events() if is_work(e) and outermost(e.cpu_parent)]
    return collections.Counter(launches + events)


def ragged(count):
    return {str(i): (torch.tensor([1, 2, 1]), torch.tensor([0, 2])) for i in range(count)}


@pytest.mark.parametrize("make", [optim.AdamW, optim.RowWiseAdagrad])
@pytest.mark.parametrize("batch", [lambda count: torch.ones(2, count, dtype=torch.int64), ragged])
def test_a_collections_work_does_not_grow_with_its_tables(batch, make, launches):
    def work(count):
        tables = EmbeddingCollection({str(i): (5 + i, 4) for i in range(count)})
        opt, ids = make(tables.parameters()), batch(count)

        def iterate():
            opt.zero_grad()
            tables(ids).square().sum().backward()
            optim.clip_grad_norm_(tables.parameters(), 0.1)
            opt.step()

        iterate(), iterate()
        return work_of(iterate, launches)

    few = work(2)
    assert few["update"] == 1
    assert work(6) == few


@pytest.mark.parametrize("make", [optim.AdamW, optim.RowWiseAdagrad, optim.Storm])
def test_the_work_of_a_step_does_not_grow_with_separate_tables(make, launches):
    def work(count):
        tables = [nn.Parameter(torch.ones(5 + i, 4)) for i in range(count)]
        opt = make(tables)
        for table in tables:
            table.grad = as_sparse(torch.tensor([1, 3, 1]), torch.ones(3, 4), table.shape)

        def iterate():
            optim.clip_grad_norm_(tables, 0.1)
            opt.step()

        iterate(), iterate()
        return work_of(iterate, launches)

    few = work(2)
    assert few["update"] == 1
    assert work(6) == few
