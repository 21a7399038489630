"""Once dense steps are checked in a bucket, every kind of change must still be noticed."""

import pytest
import torch
from torch import nn

import leanstep
from leanstep import optim
from leanstep.testing import assert_close


def replace_data(params, opt):
    params[1].data = params[1].data * 2


def replace_parameter(params, opt):
    params[1] = opt.param_groups[0]["params"][1] = nn.Parameter(torch.ones(3, 3).double())


def move_state(params, opt):
    opt.state[params[1]]["exp_avg"].share_memory_().mul_(3)


def step_by_another_optimizer(params, opt):
    ours = isinstance(opt, optim.Optimizer)
    other = (optim if ours else torch.optim).SGD([params[1]], lr=0.1, weight_decay=0.5)
    for _ in range(3):
        grad = torch.eye(3).double()[:1].repeat(3, 1) * torch.tensor([[1.0], [0], [0]])
        params[1].grad = grad.to_sparse(1) if ours else grad
        other.step()


BETWEEN_STEPS = {
    "data": replace_data,
    "transposed": lambda params, opt: setattr(params[1], "data", params[1].data.t()),
    "parameter": replace_parameter,
    "moment": lambda params, opt: opt.state[params[1]].update(exp_avg=torch.ones(3, 3).double()),
    "moved state": move_state,
    "no state": lambda params, opt: opt.state.pop(params[1]),
    "count": lambda params, opt: opt.state[params[1]]["step"].fill_(50),
    "option": lambda params, opt: opt.param_groups[0].update(maximize=True, lr=0.3),
    "all state": lambda params, opt: setattr(opt, "state", type(opt.state)(dict)),
    "another optimizer": step_by_another_optimizer,
}
GRADIENTS = {
    "none": lambda grad: None,
    "strided": lambda grad: grad.t().contiguous().t(),
    "negated": lambda grad: torch.complex(grad, -grad).conj().imag,
    "unaligned": lambda grad: torch.cat([grad[0], grad.flatten()])[3:].view(3, 3),
    "sparse": lambda grad: grad.to_sparse(1),
}


@pytest.mark.parametrize("name", [*BETWEEN_STEPS, *GRADIENTS])
@pytest.mark.parametrize("fused", ["cpu", "triton"])
def test_a_change_is_noticed(name, fused, request):
    if fused == "triton":
        request.getfixturevalue("kernels")
    results = []
    for module in (optim, torch.optim):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(3, 3).double()) for _ in range(3)]
        opt = module.AdamW(params, lr=0.1)
        for step in range(22):
            if step == 4 and module is optim:
                assert opt._planner._buckets[0].others == []
            if step == 4 and name in BETWEEN_STEPS:
                BETWEEN_STEPS[name](params, opt)
            for param in params:
                param.grad = torch.randn(3, 3).double()
            if step == 4 and name in GRADIENTS and (module is optim or name == "none"):
                params[1].grad = GRADIENTS[name](params[1].grad)
            opt.step()
        results.append([params, [opt.state[param] for param in params]])
    assert_close(results[0][0], results[1][0])
    assert_close(results[0][1], results[1][1])


def test_a_bucket_leaves_bad_input_and_tables_to_the_ordinary_path():
    table, dense = nn.Parameter(torch.ones(5, 2)), nn.Parameter(torch.ones(4))
    opt = optim.SGD([table, dense], lr=1.0)
    for _ in range(4):
        opt.zero_grad()
        (leanstep.gather(table, torch.tensor([1])).sum() + dense.sum()).backward()
        version = dense._version
        opt.step()
        assert dense._version > version
    assert opt._planner._buckets[0].others == [(0, table)]
    dense.grad.data = torch.ones(2)
    with pytest.raises(ValueError, match="gradient of shape"):
        opt.step()
    assert dense.tolist() == [-3.0] * 4
    assert table[:, 0].tolist() == [1, -3, 1, 1, 1]


@pytest.mark.parametrize("container", [torch.tensor, list])
def test_an_option_that_changes_in_place_is_noticed(container):
    results = []
    for module in (optim, torch.optim):
        param = nn.Parameter(torch.ones(3).double())
        opt, betas = module.Adam([param], lr=0.1), container([0.5, 0.75])
        opt.param_groups[0]["betas"] = tuple(betas) if container is torch.tensor else betas
        for step in range(6):
            betas[0] = step / 8
            param.grad = param.detach() * step
            opt.step()
        results.append(param)
    assert_close(*results, atol=1e-7, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_bucket_rounds_as_the_ordinary_path_does(dtype):
    results = []
    for bucket in (True, False):
        params = [nn.Parameter(torch.ones(1, 100, dtype=dtype)) for _ in range(2)]
        opt = optim.SGD(params, lr=1e-3)
        for _ in range(6):
            for param in params:
                param.grad = torch.ones_like(param)
            if not bucket:
                opt._planner._buckets.clear()
            opt.step()
        assert bool(opt._planner._buckets) == bucket
        results.append(torch.cat(params))
    assert torch.equal(*results)


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_that_straddle_chunks_of_work_are_stepped_once(threads):
    shapes = [(7, 9001), (3,), (0, 4), (4, 0), (700, 33), (2, 70_000)]
    params = [nn.Parameter(torch.randn(shape).double()) for shape in shapes]
    expected = [param.detach().clone() for param in params]
    opt, before = optim.RowWiseAdagrad(params, lr=1.0, eps=0.0), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for step in range(1, 5):
            for param, twin in zip(params, expected, strict=True):
                param.grad = torch.randn_like(param).sign()  # Each row's mean square is 1.
                twin -= param.grad / step**0.5
            opt.step()
    finally:
        torch.set_num_threads(before)
    assert_close(params, expected)
