"""A table's gradient acts as a dense one, and everyday uses cost only its rows."""

import copy
import io
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import leanstep
from leanstep import optim, testing
from leanstep.testing import assert_close
from tests.insides import is_listed
from tests.twins import Twins

IDS = torch.tensor([3, 7, 3, 11])


def pair(dtype=torch.float64, ids=IDS, sparse=False):
    """Return our table and a dense twin, each after one backward pass."""
    ours, dense = nn.Embedding(20, 4, sparse=sparse, dtype=dtype), nn.Embedding(20, 4, dtype=dtype)
    dense.load_state_dict(leanstep.sparsify(ours).state_dict())
    for table in (ours, dense):
        table(ids).square().sum().backward()
    return ours, dense


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


CHEAP = {
    "norm": lambda g: g.norm(),
    "flat norm": lambda g: g.data.view(-1).norm(1),
    "largest": lambda g: g.abs().max(),
    "sum of squares": lambda g: g.detach().float().pow(2).sum(),
    "mean": lambda g: g.mean(),
    "count": lambda g: ((g != 0).sum(), (g == 0).sum(), g.count_nonzero()),
    "finite": lambda g: (g.isfinite().all(), g.isnan().any(), (~torch.isfinite(g)).any()),
    "a row": lambda g: (g[3].clone(), g[3, 1].item(), g[IDS], g.index_select(0, IDS + 1)),
    "scale": lambda g: g.mul_(0.5).div_(torch.tensor(3.0)).neg_().norm(),
    "scale through data": lambda g: g.data.mul_(0.5).norm(),
    "clamp": lambda g: g.detach().clamp_(-0.5, 0.5).nan_to_num_().norm(),
    "mask": lambda g: g.mul_((torch.arange(20) > 5)[:, None]).norm(),
    "zero": lambda g: g.zero_().norm(),
    "zero a row": lambda g: g[3].zero_().norm(),
    "zero a slice": lambda g: g.data[:5].fill_(0).norm(),
    "set rows": lambda g: g.__setitem__(torch.tensor([2, -1, 3]), 1.0),
    "scale rows": lambda g: g.__setitem__(IDS[:2], g[IDS[:2]] * 2),
    "mask rows": lambda g: g.__setitem__(torch.arange(20) == 7, 0.0),
    "fill rows": lambda g: g.index_fill_(0, IDS[:1], 0).norm(),
    "add to rows": lambda g: g.index_add_(0, IDS + 1, g.new_ones(4, 4)).norm(),
    "changed copies": lambda g: (
        g.index_fill(0, IDS[:1], 0).index_add(0, IDS + 1, g.new_ones(4, 4)).norm(),
        g.index_put((IDS[:1],), g.new_ones(4)).index_copy(0, IDS[:1] + 1, g.new_ones(1, 4)).norm(),
    ),
    "freeze old rows": lambda g: (g[:-10].zero_(), g[5:].mul_(2), g.norm())[2],
    "clear by a mask": lambda g: g.masked_fill_((torch.arange(20) > 5)[:, None], 0).norm(),
    "by row": lambda g: (g.norm(dim=1), g.abs().amax(1, keepdim=True)),
    "elements": lambda g: torch.tensor([g[3, 0], g[4, 1]]),
    "foreach": lambda g: (torch._foreach_mul_([g], 2.0), torch._foreach_norm([g]))[1],
    "replace": lambda g: setattr(g, "data", g.data * 3),
    "a copy is its own": lambda g: (g.clone().mul_(2).norm(), copy.deepcopy(g).zero_().norm()),
}
DEAR = {
    "std": lambda g: g.std(),
    "histogram": lambda g: torch.histc(g, bins=5),
    "by column": lambda g: g.norm(dim=0),
    "column": lambda g: g[:, 0].mul_(2).sum(),
    "numpy": lambda g: g.numpy().__imul__(2).copy(),
    "list": lambda g: g.tolist(),
    "saved": lambda g: (saved(g), pickle.loads(pickle.dumps(g)), repr(g)),
    "noise": lambda g: g.add_(torch.arange(80.0).view(20, 4)).norm(),
    "shift": lambda g: g.add_(1).norm(),
    "new data": lambda g: setattr(g, "data", torch.ones(20, 4).double()),
    "data of another": lambda g: setattr(torch.empty(0).double(), "data", g),
    "padded bags": lambda g: nn.functional.embedding_bag(IDS[None], g, padding_idx=7),
    "negative norm of a NaN": lambda g: g.index_fill(0, IDS[:1], math.nan).norm(-1).isnan(),
    "product": lambda g: g.T @ g,
}


@pytest.mark.parametrize("sparse", [False, True], ids=["sparsified", "sparse=True"])
@pytest.mark.parametrize("name", [*CHEAP, *DEAR])
def test_any_use_gives_the_dense_result_and_the_dense_step(name, sparse):
    use, results = (CHEAP | DEAR)[name], []
    for table, module in zip(pair(sparse=sparse), (optim, torch.optim), strict=True):
        result = use(table.weight.grad)
        assert module is torch.optim or name in DEAR or is_listed(table.weight.grad)
        table(IDS + 2).sum().backward()
        module.AdamW(table.parameters(), lr=0.1).step()
        results.append([result, table.weight.grad.to_dense().clone(), table.weight])
    assert_close(*results)


@pytest.mark.parametrize("name", [None, *CHEAP, *DEAR])
def test_any_use_of_the_gradient_of_bags(name):
    results, bags = [], torch.tensor([[3, 7, 3], [11, 7, 2]])
    for module, sparse in ((optim, True), (torch.optim, False)):
        torch.manual_seed(0)
        table = nn.EmbeddingBag(20, 4, sparse=sparse, dtype=torch.float64)
        opt = module.AdamW(table.parameters(), lr=0.1)
        for _ in range(3):
            opt.zero_grad()
            table(bags).square().sum().backward()
            result = name and (CHEAP | DEAR)[name](table.weight.grad)
            opt.step()
        results.append([result if name != "saved" else None, table.weight])
    assert_close(*results)


@pytest.mark.parametrize("module", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("way", ["torch", "NumPy", "shared"])
def test_a_big_upstream_gradient_may_be_filled_again(module, way):
    table = leanstep.sparsify(module(5000, 64))
    ids = torch.arange(1024).view(-1, 2) if module is nn.EmbeddingBag else torch.arange(1024)
    upstream = torch.ones(len(ids), 64)
    buffer = upstream.numpy() if way == "NumPy" else upstream
    rows = table(ids)
    rows.backward(upstream.share_memory_() if way == "shared" else upstream)
    buffer[:] = 7
    assert table.weight.grad.sum() == (len(ids) * 64)
    assert (upstream == 7).all()
    table.weight.grad.mul_(2)
    assert (upstream == 7).all()


@pytest.mark.parametrize("sparse", [False, True], ids=["sparsified", "sparse=True"])
@pytest.mark.parametrize(
    "name", sorted(CHEAP.keys() - {"mask", "mask rows", "clear by a mask", "by row"})
)
def test_everyday_uses_need_no_memory_for_the_whole_table(name, sparse):
    table = leanstep.sparsify(nn.Embedding(1, 4, sparse=sparse))
    table.weight.data = torch.ones(1, 4).double().expand(2**40, 4)
    table(IDS).sum().backward()
    CHEAP[name](table.weight.grad)
    assert is_listed(table.weight.grad)


@pytest.mark.parametrize("name", ["std", "numpy", "saved"])
def test_a_look_at_the_gradient_changes_no_lazy_step(name):
    results = []
    for looks in (False, True):
        torch.manual_seed(0)
        table, _ = pair()
        opt = optim.AdamW(table.parameters(), lr=0.1, lazy=True)
        if looks:
            table.weight.grad.numpy() if name == "numpy" else DEAR[name](table.weight.grad)
        opt.step()
        results.append(table.weight)
    assert torch.equal(*results)


@given(
    testing.indices(20),
    st.sampled_from([0.1, math.inf]),
    st.sampled_from([2.0, 1, 0.5, 0, -1.0, math.inf, -math.inf]),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([None, False]),
)
def test_torchs_clipping(ids, bound, order, dtype, foreach):
    ours, dense = pair(dtype, ids)
    norms = [
        nn.utils.clip_grad_norm_(t.weight, bound, order, foreach=foreach) for t in (ours, dense)
    ]
    assert_close(*norms)
    for table in (ours, dense):
        nn.utils.clip_grad_value_(table.weight, 0.01, foreach)
    assert is_listed(ours.weight.grad) or not norms[0].isfinite() or math.isinf(bound)
    assert_close(ours.weight.grad, dense.weight.grad)


def test_a_norm_that_is_not_a_number_spoils_every_row_as_in_torch():
    for table, module in zip(pair(), (optim, torch.optim), strict=True):
        table.weight.grad[3, 0] = math.nan
        nn.utils.clip_grad_norm_(table.weight, 1.0)
        module.SGD(table.parameters()).step()
        assert table.weight.isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_duplicates_are_summed_before_they_are_rounded(dtype):
    table = leanstep.sparsify(nn.Embedding(5000, 1, dtype=dtype))
    ids = torch.full((2048,), 2)
    torch.cat([table(ids), table(ids)]).sum().backward()
    norm = nn.utils.get_total_norm([table.weight.grad])
    assert (norm.dtype, norm.item()) == (dtype, 4096)


def test_tables_that_are_given_one_upstream_gradient_are_each_clipped_once():
    results = []
    for prepare in (leanstep.sparsify, lambda tables: tables):
        tables = prepare(nn.ModuleList(nn.Embedding(20, 2) for _ in range(2)))
        upstream = torch.arange(8.0).view(4, 2)
        (tables[0](IDS) + tables[1](IDS)).backward(upstream)
        upstream.zero_()
        nn.utils.clip_grad_norm_(tables.parameters(), 3.0)
        results.append([table.weight.grad for table in tables])
    assert_close(*results)


@pytest.mark.parametrize("steps_before", [0, 3])
def test_the_gradient_of_a_table_that_was_made_sparse_answers_as_a_sparse_one(steps_before):
    twins = Twins().train(steps_before)
    twins.step(IDS)
    grad, wanted = twins.ours.weight.grad, twins.dense.weight.grad
    assert grad.is_sparse
    assert grad.layout is grad.coalesce().layout is torch.sparse_coo
    assert grad.indices().tolist() == grad.coalesce().indices().tolist() == [[3, 7, 11]]
    assert_close(grad.values(), wanted[[3, 7, 11]])
    assert_close(grad.to_dense(), wanted)


@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.AdamW(params, lr=0.1),
        lambda params: torch.optim.AdamW(params, lr=0.1, foreach=True),
        lambda params: torch.optim.AdamW(params, lr=0.1, fused=True),
        lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.1),
        lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9, nesterov=True),
        lambda params: torch.optim.Adagrad(params, lr=0.1),
        lambda params: torch.optim.Adafactor(params, lr=0.1),
    ],
)
@pytest.mark.parametrize("then", [lambda m: m, copy.deepcopy, lambda m: leanstep.flush(m) or m])
def test_a_sparsified_model_trains_as_before_under_torchs_optimizers(make, then):
    results = []
    for table in pair():
        opt = make((table := then(table)).parameters())
        for step in range(4):
            opt.zero_grad(set_to_none=step % 2)
            table(IDS + step).square().sum().backward()
            opt.step()
        results.append([table.weight, saved(opt.state_dict()["state"])])
    assert_close(*results)


@pytest.mark.parametrize("cls", [torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD])
def test_a_sparse_table_trains_as_before_under_torchs_sparse_optimizers(cls):
    tables = [nn.Embedding(20, 4, sparse=True) for _ in range(2)]
    leanstep.sparsify(tables[0]).load_state_dict(tables[1].state_dict())
    with torch.sparse.check_sparse_tensor_invariants():
        for table in tables:
            opt = cls(table.parameters(), lr=0.1)
            for step in range(3):
                opt.zero_grad()
                table(IDS + step).square().sum().backward()
                opt.step()
    assert_close(tables[0].weight, tables[1].weight)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("compiled", [False, True])
def test_hooks_see_and_replace_the_dense_values(compiled):
    results = []
    for table in pair():
        seen = []
        table.zero_grad()
        table.weight.register_hook(lambda grad, seen=seen: seen.append(grad.view(-1).std()))
        table.weight.register_hook(lambda grad: grad.clamp(-1, 1) * 2)
        table.weight.register_post_accumulate_grad_hook(lambda p: p.grad.mul_(3).is_cuda or None)
        model = torch.compile(table, backend="aot_eager") if compiled else table
        model(IDS).square().sum().backward()
        results.append([seen, table.weight.grad])
    assert is_listed(results[0][1])
    assert_close(*results)


@pytest.mark.parametrize("module", [nn.Embedding, nn.EmbeddingBag])
def test_a_gradient_can_be_differentiated(module):
    ours, dense = leanstep.sparsify(module(20, 4).double()), nn.Embedding(20, 4).double()
    dense.load_state_dict(ours.state_dict())
    results = []
    for table in (ours, dense):
        rows = table(IDS.view(2, 2))
        loss = (rows if rows.dim() == 2 else rows.mean(1)).pow(3).sum()
        (grad,) = torch.autograd.grad(loss, table.weight, create_graph=True)
        grad.square().sum().backward()
        results.append([grad, table.weight.grad])
    assert_close(*results)


def test_a_gradient_that_a_hook_keeps_is_stored_as_a_copy_of_its_rows():
    table, kept = leanstep.sparsify(nn.Embedding(20, 4)), []
    table.weight.register_hook(kept.append)
    table(IDS).sum().backward()
    assert is_listed(table.weight.grad.mul_(2))
    assert (kept[0].sum(), table.weight.grad.sum()) == (16, 32)


def test_a_dense_use_on_every_step_is_reported_and_a_single_one_leaves_no_cost():
    table = leanstep.sparsify(nn.Embedding(2**16, 4))
    opt = optim.AdamW(table.parameters())

    def train(steps, use):
        for _ in range(steps):
            opt.zero_grad(set_to_none=False)
            table(IDS).sum().backward()
            use(table.weight.grad)
            opt.step()

    train(1, lambda grad: grad.numpy().max())
    train(8, id)
    assert is_listed(table.weight.grad)
    with pytest.warns(leanstep.DenseCostWarning, match="std.* of .grad"):
        train(6, torch.std)


def tanh_of_weight(table):
    return nn.utils.parametrize.register_parametrization(table, "weight", nn.Tanh())(IDS)


def after_an_inner_step(table):
    (grad,) = torch.autograd.grad(table(IDS).square().sum(), table.weight, create_graph=True)
    return torch.func.functional_call(table, {"weight": table.weight - 0.1 * grad}, IDS)


def normalised(table):
    return nn.utils.parametrizations.weight_norm(table)(IDS)


@pytest.mark.parametrize("rows", [tanh_of_weight, after_an_inner_step, normalised])
def test_a_weight_may_be_computed_after_sparsify(rows):
    results = []
    for table in pair():
        table.zero_grad()
        rows(table).sin().sum().backward()
        results.append([param.grad.to_dense().clone() for param in table.parameters()])
    assert_close(*results)


def test_gradients_can_be_batched():
    results = []
    for table in pair():
        seeds = torch.arange(32.0).double().view(2, 4, 4)
        results.append(torch.autograd.grad(table(IDS), table.weight, seeds, is_grads_batched=True))
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_long_accumulation_stays_no_bigger_than_a_few_tables(dtype):
    table, total = leanstep.sparsify(nn.Embedding(3000, 128, dtype=dtype)), torch.zeros(3000)
    for ids in torch.randint(2000, (60, 1000)):
        table(ids).sum().backward()
        total += ids.bincount(minlength=3000)
        assert sum(len(part.ids) for part in table.weight.grad._rows.parts) < 5 * 3000
    assert is_listed(table.weight.grad)
    assert torch.equal(table.weight.grad[:, 5].float(), total)


def test_a_grad_scaler_skips_a_step_whose_table_overflowed():
    table, scaler = leanstep.sparsify(nn.Embedding(20, 4)), torch.amp.GradScaler("cpu")
    opt, start = optim.SGD(table.parameters(), lr=0.5), table.weight.detach().clone()
    for factor in (1e38, 1.0):
        opt.zero_grad()
        scaler.scale(table(IDS[:2]).sum() * factor).backward()
        scaler.step(opt), scaler.update()
        assert is_listed(table.weight.grad)
    assert_close(table.weight.detach(), start.index_add(0, IDS[:2], torch.full((2, 4), -0.5)))
