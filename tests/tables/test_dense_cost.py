"""What makes every step cost the whole table is named, and still gives the right weights."""

import gc
import re
import warnings
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from leanstep import optim
from leanstep._tables import costs
from leanstep.testing import assert_close
from tests.insides import is_behind
from tests.tables.test_reads import ids
from tests.twins import ADAMW, Twins


def test_a_sweep_on_every_step_is_named_once():
    twins = Twins()

    def train():
        for _ in range(20):
            twins.step()
            twins.ours.weight.norm()

    with pytest.warns(leanstep.DenseCostWarning, match=r"vector_norm.*\(30, 5\)") as caught:
        train()
    assert [warning.filename for warning in caught] == [__file__]
    twins.check()


def test_replacing_the_data_on_every_step_is_a_sweep_too():
    twins = Twins()

    def train():
        for _ in range(20):
            twins.step()
            twins.ours.weight.data = torch.ones(30, 5).double()

    with pytest.warns(leanstep.DenseCostWarning, match=r"Tensor\.data") as caught:
        train()
    assert len(caught) == 1


def test_occasional_and_deliberate_sweeps_pass_in_silence():
    twins = Twins()
    for _ in range(10):
        twins.train(2).ours.state_dict()
    for _ in range(10):
        twins.train(1).opt.flush()
    twins.check()


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_script_from_before_the_optimizer_keeps_a_table_at_dense_cost_while_it_lives():
    twins = Twins()
    twins.ours = nn.Embedding.from_pretrained(
        twins.dense.weight.detach().clone(), False, sparse=True
    )
    scripted = torch.jit.script(twins.ours)
    twins.opt = ADAMW(twins.ours.parameters())

    def train():
        for _ in range(10):
            twins.step(forward=scripted)

    with pytest.warns(leanstep.DenseCostWarning, match="TorchScript.*sparsify.*lazy=True"):
        train()
    assert twins.rows_behind() == 0
    scripted = None
    gc.collect()
    assert twins.train().rows_behind() > 15
    twins.check()


@pytest.mark.parametrize("second", ["sparse", "dense", "frozen"])
def test_parameters_in_the_same_memory_are_stepped_as_torch_steps_them(second, backend):
    def train(module, sparse):
        torch.manual_seed(0)
        vectors = torch.randn(30, 5, dtype=torch.float64)
        a = nn.Embedding.from_pretrained(vectors, freeze=False, sparse=sparse)
        b = nn.Embedding.from_pretrained(
            vectors, freeze=second == "frozen", sparse=sparse and second == "sparse"
        )
        opt = module.AdamW([a.weight, b.weight], lr=0.1)
        for batch in torch.randint(30, (8, 2, 3)):
            opt.zero_grad()
            (a(batch[0]) * b(batch[1])).sum().backward()
            opt.step()
        return vectors

    with pytest.warns(leanstep.DenseCostWarning, match="shares memory"):
        result = train(optim, sparse=True)
    assert_close(result, train(torch.optim, sparse=False))


def test_neighbours_in_one_buffer_are_not_taken_for_aliases():
    left, right = map(nn.Parameter, torch.ones(30, 10).split(5, dim=1))
    opt = ADAMW([left, right])

    def train():
        for _ in range(2):
            opt.zero_grad()
            leanstep.gather(left, ids(1)).sum().backward()
            opt.step()

    with pytest.warns(leanstep.DenseCostWarning, match="something else holds its memory"):
        train()
    assert (right == 1).all()


def train_big(extra, count=1, steps=6, sparse=True, **options):
    """Train tables big enough to warn of, with `extra(weight, rows, batch, step)` in the loss."""
    tables = [nn.Embedding(2**14 + i, 16, sparse=sparse) for i in range(count)]
    opt = optim.Adam([table.weight for table in tables], **options)
    for step, batch in enumerate(torch.randint(2**14, (steps, 64))):
        opt.zero_grad()
        for table in tables:
            rows = table(batch)
            (rows.sum() + extra(table.weight, rows, batch, step)).backward()
        opt.step()
    return opt


def graph(weight):
    nodes = len(weight)
    edges = torch.randint(nodes, (2, 100))
    return torch.sparse_coo_tensor(edges, torch.ones(100), (nodes, nodes), check_invariants=True)


DENSE_GRADIENTS = {
    r"L2 penalty.*weight_decay=2e-05 ": lambda w, *_: 1e-5 * w.square().sum(),
    "L1 penalty": lambda w, *_: 1e-5 * w.abs().sum(),
    "tied softmax": lambda w, rows, batch, _: F.cross_entropy(rows @ w.T / 16, batch),
    "such as a slice": lambda w, *_: w[:64].sum(),
    r"just those steps.*weight_decay=0\.2 ": lambda w, *x: 0.1 * (w * w).sum() if x[2] % 2 else 0,
    r"L2 penalty.*Take it.*weight_decay=0\.001 ": lambda w, *_: 1e-3 / 2 * torch.norm(w, 2) ** 2,
    "not squared.*No cheaper": lambda w, *_: 5 * w.norm(),
    "not squared.*no fixed": lambda w, *_: 1e-3 * w.square().sum().sqrt(),
    "schedule or clipping": lambda w, rows, batch, step: 0.1 * (step + 1) * w.square().sum(),
    "norm of each row of the whole table": lambda w, *_: w.norm(dim=1).sum(),
    r"aten\.pow`\) whose coefficient is zero": lambda w, *_: 0 * w.square().sum(),
    r"aten\.mul`\) whose coefficient is zero": lambda w, *_: 0 * (w * w).sum(),
    "sparse matrix.*graph propagation": lambda w, _, batch, step: (graph(w) @ w)[batch].sum(),
    r"aten\.div.*only some rows": lambda w, _, batch, step: F.normalize(w)[batch, 0].sum(),
    r"aten\.cat.*graph propagation": lambda w, *_: torch.cat([w, w]).sin().sum(),
}


@pytest.mark.parametrize("message", DENSE_GRADIENTS)
def test_dense_gradients_of_sparse_tables_are_named_once(message):
    with pytest.warns(leanstep.DenseCostWarning, match=f"2 sparse tables.*{message}") as caught:
        train_big(DENSE_GRADIENTS[message], count=2)
    assert [warning.filename for warning in caught] == [__file__]


def test_the_advised_weight_decay_gives_the_same_weights():
    def train(penalty, **options):
        torch.manual_seed(0)
        return train_big(penalty, **options).param_groups[0]["params"][0].detach()

    with pytest.warns(leanstep.DenseCostWarning) as caught:
        penalised = train(lambda w, *_: 0.012345 * w.square().sum())
    decay = float(re.search(r"weight_decay=(\S+)", str(caught[0].message))[1])
    with warnings.catch_warnings(action="ignore"):  # So small a table is not worth a replay.
        torch.testing.assert_close(train(lambda *_: 0, weight_decay=decay), penalised)


def train_collections(penalty, layout=("ijk",), decays=(0,)):
    """Train three tables, with `penalty(i, j, k)` in the loss, and return their weights."""
    torch.manual_seed(0)
    sizes = {"i": (6000, 16), "j": (11000, 16), "k": (40, 16)}
    starts = {name: torch.randn(size) for name, size in sizes.items()}
    parts = [leanstep.nn.EmbeddingCollection({n: sizes[n] for n in names}) for names in layout]

    def tables():
        return [c.table(n) for c, names in zip(parts, layout, strict=True) for n in names]

    with torch.no_grad():
        for table, start in zip(tables(), starts.values(), strict=True):
            table.copy_(start)
    groups = zip(parts, decays, strict=True)
    opt = optim.SGD([{"params": c.parameters(), "weight_decay": d} for c, d in groups], lr=0.1)
    for batch in torch.randint(40, (3, 4, 1)):
        opt.zero_grad()
        rows = [c(batch.expand(-1, len(names))) for c, names in zip(parts, layout, strict=True)]
        (torch.cat(rows, 1).sum() + penalty(*tables())).backward()
        opt.step()
    return [table.detach().clone() for table in tables()]


ON_SOME_ROWS = {
    r"L2.*rows 17,000 to 17,039 .*'k', of shape \(40, 16\).*own": lambda i, j, k: (k * k).sum(),
    r"L2.*'j'.*own.*weight_decay=4 ": lambda i, j, k: i.square().sum() + 2 * j.square().sum(),
    r"L2 penalty on the whole table in the loss\. Take": lambda *w: sum((t * t).sum() for t in w),
    r"L2 penalty on some of rows.*own": lambda i, j, k: j[::2].square().sum(),
    r"L2 penalty on some of rows 6,100 to 6,999 in the loss,.*own": lambda i, j, k: (j * j)[
        100:1000
    ].sum(),
    r"'i'.*coefficient is zero\. Leave": lambda i, j, k: 0 * i.square().sum(),
    r"L2.*'i'.*own.*weight_decay=0\.02 ": lambda i, j, k: (0.1 * i).square().sum(),
    r"'i'.*not squared.*own": lambda i, j, k: 0.05 * i.norm(),
    r"L1 penalty on rows 10 to 5,999 in.*own": lambda i, j, k: i[10:].abs().sum(),
    r"a penalty on rows 0 to 5,999.*aten\.pow.*own": lambda i, j, k: 0.01 * i.pow(4).sum(),
}


@pytest.mark.parametrize("message", ON_SOME_ROWS)
def test_a_penalty_is_named_with_the_rows_that_have_it(message):
    with pytest.warns(leanstep.DenseCostWarning, match=message) as caught:
        train_collections(ON_SOME_ROWS[message])
    assert len(caught) == 1


def test_the_advice_for_one_table_of_a_collection_gives_the_same_weights():
    with pytest.warns(leanstep.DenseCostWarning, match="'i'.*collection of their own") as caught:
        penalised = train_collections(lambda i, j, k: 0.0123 * i.square().sum())
    decay = float(re.search(r"weight_decay=(\S+)", str(caught[0].message))[1])
    repaired = train_collections(lambda *_: 0, ("i", "jk"), (decay, 0))
    torch.testing.assert_close(repaired, penalised)


@pytest.mark.parametrize("cause", ["set_to_none", "such as a hook"])
def test_a_dense_gradient_from_outside_the_loss_is_named(cause):
    table = leanstep.sparsify(nn.Embedding(2**14, 16))
    opt = optim.AdamW(table.parameters())

    def train():
        table.weight.grad = torch.zeros(2**14, 16)
        for _ in range(4):
            opt.zero_grad(set_to_none=cause != "set_to_none")
            table(ids(1)).sum().backward()
            if cause != "set_to_none":
                table.weight.grad += torch.randn(2**14, 16)
            opt.step()

    with pytest.warns(leanstep.DenseCostWarning, match=cause):
        train()


@pytest.mark.parametrize("checkpoint_at", range(7))
def test_a_single_read_is_not_blamed_for_the_sweeps_of_another(checkpoint_at):
    twins = Twins()

    def train():
        for step in range(12):
            twins.step()
            if step == checkpoint_at:
                twins.ours.weight.detach().clone()
            twins.ours.weight.norm()

    with pytest.warns(leanstep.DenseCostWarning, match="^`aten.linalg_vector_norm`") as caught:
        train()
    assert len(caught) == 1


def test_a_rare_dense_gradient_passes_in_silence():
    train_big(lambda w, rows, batch, step: 0 if step % 20 else w.square().sum(), steps=45)


def test_dense_tables_pass_in_silence():
    train_big(lambda *_: 0, count=2, steps=20, sparse=False)


def test_indexing_a_table_costs_its_rows():
    opt = train_big(lambda w, _, batch, step: w[batch].sum() + w.index_select(0, batch).sum())
    assert is_behind(opt.param_groups[0]["params"][0])


def test_tables_with_one_fallback_share_a_warning():
    tables = [nn.Embedding(30 + i, 4, sparse=True).share_memory() for i in range(3)]
    opt = ADAMW([table.weight for table in tables])

    def train():
        for _ in range(3):
            sum(table(ids(1)).sum() for table in tables).backward()
            opt.step()

    message = r"3 parameters, the largest of shape \(32, 4\).*DataLoader workers"
    with pytest.warns(leanstep.DenseCostWarning, match=message) as caught:
        train()
    assert len(caught) == 1


def test_a_table_that_was_sent_to_a_spawned_worker_is_named_and_can_be_repaired():
    twins = Twins().train()
    twins.opt.zero_grad()
    ForkingPickler.loads(ForkingPickler.dumps(twins.ours))  # That is how a worker gets its dataset.
    with pytest.warns(leanstep.DenseCostWarning, match=r"workers.*weight\.data\.clone"):
        twins.train()
    assert twins.rows_behind() == 0
    twins.ours.weight.data = twins.ours.weight.data.clone()
    assert twins.train().rows_behind() > 0
    twins.check()


@pytest.mark.parametrize(("step_time", "warns"), [(0.1, True), (1.0, False)])
def test_sweeps_are_named_when_they_take_most_of_the_time(step_time, warns, monkeypatch):
    clock, account = [0.0], costs.Costs("Adam")
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(20):  # Three steps, and then a sweep that takes one second.
            account.steps += 3
            clock[0] += 3 * step_time + 1
            account.note_sweep("Tensor.norm", (2**20, 4), clock[0] - 1)
    assert [str(w.message).count("takes 77% of the time") for w in caught] == [1] * warns
