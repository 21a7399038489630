"""The kernels work on raw addresses, and must never go outside a tensor's memory."""

import ctypes
import itertools
import mmap
import sys
import warnings

import pytest
import torch
from torch import nn

import leanstep
from leanstep import optim
from tests.optimizers import EVERY_OPTIMIZER, Config
from tests.references import as_sparse
from tests.tables.test_processes import python
from tests.twins import Twins

VICTIMS = {
    "gradient": lambda p, state: p.grad._values() if p.grad.is_sparse else p.grad,
    "ids": lambda p, state: p.grad._indices() if p.grad.is_sparse else p.grad,
    "weights": lambda p, state: p,
    "moment": lambda p, state: state["exp_avg_sq"],
    "step count": lambda p, state: state["step"],
}


@pytest.mark.parametrize("bytes_left", [0, 4])
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("victim", VICTIMS)
def test_freed_or_shrunk_memory_is_refused_until_it_is_back(victim, sparse, bytes_left, backend):
    twins = Twins()
    twins.ours.sparse = sparse
    twins.train(4)  # By now a dense step goes by its bucket.
    weight = twins.ours.weight
    if sparse:  # One of torch's own sparse tensors has parts that can be reached.
        weight.grad = weight.grad.coalesce()
    storage = VICTIMS[victim](weight, twins.opt.state[weight]).untyped_storage()
    contents = storage.clone()
    storage.resize_(bytes_left)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        twins.opt.step()
    storage.resize_(contents.nbytes()).copy_(contents)
    del storage
    twins.opt.step(), twins.dense_opt.step()
    twins.check()


@pytest.mark.parametrize(
    "use",
    [
        lambda twins: twins.ours(torch.tensor([3])),
        lambda twins: twins.ours.weight[torch.tensor([[3]]), 0],
    ],
)
def test_a_table_whose_moments_were_freed_is_not_read(use, backend):
    twins = Twins().train()
    twins.opt.state[twins.ours.weight]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        use(twins)


def test_ids_whose_memory_was_freed_are_refused(backend):
    for module in (nn.Embedding, nn.EmbeddingBag):
        twins, ids = Twins(module=module).train(), torch.zeros(3, 2, dtype=torch.int64)
        ids.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError):
            twins.ours(ids)


def test_clipping_refuses_a_freed_gradient(backend):
    twins = Twins().train()
    twins.ours.weight.grad = twins.ours.weight.grad.coalesce()
    twins.ours.weight.grad._values().untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        optim.clip_grad_norm_(twins.ours.parameters(), 1.0)


def fenced(tensor, at_end):
    """Copy a tensor to just before or just after a page whose every use kills the process."""
    page = mmap.PAGESIZE
    inner = -(-tensor.nbytes // page) * page
    memory = mmap.mmap(-1, inner + 2 * page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
    offset = page + (inner - tensor.nbytes) * at_end
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    return copy.view(tensor.shape).copy_(tensor)


def run_between_fences():
    """Every optimizer's lookups, steps and sweeps, with every tensor that they are given fenced."""
    warnings.simplefilter("ignore", leanstep.DenseCostWarning)  # The memory isn't torch's.
    widths = itertools.cycle([1, 3, 17, 67, 130])
    forms = itertools.cycle([(torch.float32, 32), (torch.bfloat16, 16), (torch.float32, 8)])
    for config in [*EVERY_OPTIMIZER, Config(optim.Adam, {"weight_decay": 0.1})]:
        width, (dtype, bits) = next(widths), next(forms)
        rows = 2**14 // width + 1
        for at_end in (True, False):
            table = nn.Parameter(fenced(torch.randn(rows, width).to(dtype), at_end))
            opt = config([table])
            if "state_bits" in opt.defaults:
                opt = config([table], state_bits=bits)
            state = opt.state[table]
            state |= {k: fenced(v, at_end) for k, v in state.items() if v.dim()}
            ids = fenced(torch.tensor([0, rows - 1, 5, rows - 1, 0]), at_end)
            for count in (5, 1, 3, 5):
                values = fenced(torch.randn(count, width).to(dtype), at_end)
                table.grad = as_sparse(ids[-count:], values, table.shape)
                optim.clip_grad_norm_([table], 1e9)
                table.grad = as_sparse(ids[-count:], values, table.shape)
                opt.step()
                nn.functional.embedding(ids, table, sparse=True)
                offsets = fenced(torch.tensor([0, 2, 5]), at_end)
                nn.functional.embedding_bag(ids, table, offsets, sparse=True)
            table.grad = fenced(torch.randn(rows, width).to(dtype), at_end)
            opt.step()
            assert table.isfinite().all()
    print("survived")


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect, and private mappings")
def test_no_kernel_touches_the_bytes_beside_a_tensor():
    code = "from tests.backends.test_memory import run_between_fences; run_between_fences()"
    assert python(code) == "survived"
