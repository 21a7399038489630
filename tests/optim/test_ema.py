"""The moving average, against one that is taken of every weight after every step."""

import copy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import leanstep
from leanstep import optim
from tests.optimizers import LAZY, VARIANTS, Config

ROWS = 2100  # enough for missed steps to be replayed


def make_model(dtype=torch.float64, rows=ROWS, sparse=True):
    torch.manual_seed(0)
    tables = {name: nn.Embedding(rows, 8, sparse=sparse) for name in ("often", "seldom")}
    return nn.ModuleDict({**tables, "head": nn.Linear(8, 1)}).double().to(dtype)


def train(model, optimizer, step, ema=None):
    """Take a step of a changing schedule. Some parameters get no gradient in some steps."""
    ids = torch.randint(40, (4,), generator=torch.Generator().manual_seed(step))
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("peak", group["lr"]) * min(1, step / 5) * (1 + step % 3) / 3
    optimizer.zero_grad()
    rows = model["often"](ids) + (model["seldom"](ids // 2) if step % 5 in (1, 2) else 0)
    (model["head"](rows) if step % 7 else rows).sub(1).square().mean().backward()
    decay = {9: 0.0, 10: 1.0}.get(step, min(0.99, (1 + step) / (10 + step)))
    if ema is not None:
        ema.decay = decay
    optimizer.step()
    return decay


def weights(model):
    return [param.detach().clone() for param in model.parameters()]


def averages(ema):
    return [entry["ema"].clone() for entry in ema.state_dict()["state"].values()]


def dense_average(model, optimizer, steps):
    found = [w.to(torch.promote_types(w.dtype, torch.float32)) for w in weights(model)]
    for step in range(steps):
        decay = train(model, optimizer, step)
        found = [decay * e + (1 - decay) * p for e, p in zip(found, weights(model), strict=True)]
    return found


def sparse_average(config, steps, dtype=torch.float64, rows=ROWS):
    model = make_model(dtype, rows)
    optimizer = config(model.parameters())
    ema = optim.EMA(optimizer)
    for step in range(steps):
        train(model, optimizer, step, ema)
    assert not any(model[name].weight._table.sweeps for name in ("often", "seldom"))
    return model, optimizer, ema


def error(found, expected):
    return max(float((a - b).abs().max()) for a, b in zip(found, expected, strict=True))


def error_from_torch(config, steps, rows=ROWS):
    twin = make_model(rows=rows, sparse=False)
    expected = dense_average(twin, config.twin(twin.parameters()), steps)
    return error(averages(sparse_average(config, steps, rows=rows)[2]), expected)


ADAMW = Config(optim.AdamW, {"lr": 0.01, "weight_decay": 0.1})
REPLAYED = Config(optim.Adam, {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3})


@pytest.mark.parametrize("config", VARIANTS, ids=str)
def test_it_is_the_average_of_torchs_dense_run(config):
    assert error_from_torch(config, 70) < 1e-8


@pytest.mark.parametrize("config", [*LAZY, Config(optim.AdamW, {"lazy": True})], ids=str)
def test_it_is_the_average_of_a_lazy_run(config):
    twin = make_model(rows=50)
    expected = dense_average(twin, config(twin.parameters()), 30)
    model, _, ema = sparse_average(config, 30, rows=50)
    assert error(averages(ema), expected) < 1e-12
    assert error(weights(model), weights(twin)) == 0


@settings(max_examples=8)
@given(
    beta1=st.floats(0.0, 0.99),
    beta2=st.sampled_from([0.5, 0.95, 0.999]),
    weight_decay=st.sampled_from([0.0, 0.1, 20.0]),
    decay=st.sampled_from([0.0, 0.5, 0.99, 0.9999]),
)
def test_any_schedule_on_fixed_gradients(beta1, beta2, weight_decay, decay):
    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(150, 5, dtype=torch.float64))
    theirs, e = copy.deepcopy(ours), ours.detach().clone()
    optimizers = optim.AdamW([ours], eps=1e-4), torch.optim.AdamW([theirs], eps=1e-4)
    ema = optim.EMA(optimizers[0], decay)
    for step in range(150):
        theirs.grad = torch.zeros_like(e)
        theirs.grad[step] = 10.0 ** -torch.arange(0, 10, 2)
        ours.grad = theirs.grad.to_sparse(1)
        for optimizer in optimizers:
            options = {"lr": 0.002 * (step % 11), "betas": (beta1 * (1 - step % 3 / 50), beta2)}
            optimizer.param_groups[0].update(options, weight_decay=weight_decay)
            optimizer.step()
        e.lerp_(theirs.detach(), 1 - decay)
    assert error(averages(ema), [e]) < 1e-8


def test_gaps_longer_than_the_history_in_both_precisions():
    def run(make, dtype):
        torch.manual_seed(0)
        table = nn.Embedding(64, 4, sparse=make is optim.AdamW).to(dtype)
        optimizer, e = make(table.parameters(), lr=0.01), table.weight.detach().clone()
        ema = optim.EMA(optimizer, 0.998) if make is optim.AdamW else None
        for step in range(1100):
            optimizer.zero_grad()
            row = torch.tensor(step if step < 60 else step**2 % 7)
            (table(row).square().sum() * 10.0 ** -(row % 10)).backward()
            optimizer.step()
            e = e if ema else e.lerp(table.weight.detach(), 0.002)
        return averages(ema) if ema else [e]

    expected = run(torch.optim.AdamW, torch.float64)
    assert error(run(optim.AdamW, torch.float64), expected) < 1e-8
    allowed = 1e-6 + 4 * error(run(torch.optim.AdamW, torch.float32), expected)
    assert error(run(optim.AdamW, torch.float32), expected) < allowed


@pytest.mark.parametrize("config", [ADAMW, REPLAYED], ids=str)
def test_the_portable_back_end(config, monkeypatch):
    monkeypatch.setenv("LEANSTEP_BACKEND", "portable")
    assert error_from_torch(config, 20) < 1e-8


@pytest.mark.parametrize("config", [ADAMW, LAZY[3]], ids=str)
def test_the_triton_back_end(config, kernels, monkeypatch):
    found = averages(sparse_average(config, 5, rows=50)[2])
    monkeypatch.setenv("LEANSTEP_BACKEND", "portable")
    twin = make_model(rows=50, sparse=config is not ADAMW)
    assert error(found, dense_average(twin, config(twin.parameters()), 5)) < 1e-12


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 32), (torch.float32, 8)])
def test_narrow_weights_and_state_have_a_float32_average(dtype, bits):
    config, twin = (
        Config(optim.AdamW, {"lr": 0.01, "state_bits": bits}),
        make_model(dtype, sparse=False),
    )
    exact = make_model(dtype, sparse=False).double()
    expected = dense_average(exact, torch.optim.AdamW(exact.parameters(), lr=0.01), 30)
    stepwise = dense_average(twin, config(twin.parameters()), 30)
    model, _, ema = sparse_average(config, 30, dtype)
    before, found = weights(model), averages(ema)
    assert {e.dtype for e in found} == {torch.float32}
    assert (found[0] - expected[0]).abs().mean() < 1.5 * (stepwise[0] - expected[0]).abs().mean()
    with ema.applied():
        assert error(weights(model), [e.to(dtype) for e in found]) == 0
    assert error(weights(model), before) == error(averages(ema), found) == 0


def test_gradients_that_list_single_elements():
    param, e = nn.Parameter(torch.ones(6, 3, dtype=torch.float64)), 1.0
    twin = copy.deepcopy(param)
    ours, theirs = optim.SparseAdam([param], lr=0.1), torch.optim.SparseAdam([twin], lr=0.1)
    ema = optim.EMA(ours, 0.5)
    for step in range(9):
        param.grad = twin.grad = (torch.arange(18.0) % 7 == step).view(6, 3).double().to_sparse()
        ours.step()
        theirs.step()
        e = 0.5 * e + 0.5 * twin.detach()
    assert error(averages(ema), [e]) < 1e-12


def test_applied_shows_the_averages_and_leaves_no_trace():
    (model, optimizer, ema), twin = sparse_average(ADAMW, 20), sparse_average(ADAMW, 30)
    with ema.applied(), ema.applied():
        assert error(weights(model), averages(ema)) == 0
        assert torch.equal(model["often"](torch.tensor(3)), averages(ema)[0][3])
        with pytest.raises(RuntimeError, match="Leave that block"):
            optimizer.step()
    with pytest.raises(KeyError), torch.inference_mode(), ema.applied():
        raise KeyError
    for step in range(20, 30):
        train(model, optimizer, step, ema)
    assert error(weights(model) + averages(ema), weights(twin[0]) + averages(twin[2])) < 1e-12


@pytest.mark.parametrize("change", ["assign", "load", "another step", "shard"])
def test_a_change_that_leaving_would_undo_is_refused_while_applied(change):
    table, ids = leanstep.nn.DynamicEmbedding(2), torch.tensor([1, 5])
    optimizer, other = optim.AdamW(table.parameters()), optim.SGD(table.parameters(), lr=1)
    ema = optim.EMA(optimizer)
    table(ids).sum().backward()
    optimizer.step()
    trained = table(ids).detach()
    changes = {
        "assign": lambda: table.assign(ids + 4, torch.ones(2, 2)),
        "load": lambda: table.load_state_dict(leanstep.nn.DynamicEmbedding(2).state_dict()),
        "another step": other.step,
        "shard": lambda: leanstep.distributed.parallelize(table, shard="weight"),
    }
    with ema.applied(), pytest.raises(RuntimeError, match="Leave that block"):
        changes[change]()
    assert table.ids().tolist() == [1, 5]
    assert torch.equal(table(ids), trained)


@pytest.mark.parametrize("order", [1, -1])
def test_state_dicts_resume_a_run_in_any_order(order):
    saved, twin = sparse_average(ADAMW, 12), sparse_average(ADAMW, 20)
    model, optimizer, ema = resumed = sparse_average(ADAMW, 3)
    assert "ema" not in saved[1].state_dict()["state"][0]
    for target, source in list(zip(resumed, saved, strict=True))[::order]:
        target.load_state_dict(source.state_dict())
    assert ema.decay == saved[2].decay
    model, optimizer, ema = copy.deepcopy((model, optimizer, ema))
    for step in range(12, 20):
        train(model, optimizer, step, ema)
    assert error(averages(ema), averages(twin[2])) < 1e-12


def test_mistakes_are_refused():
    model, optimizer, ema = sparse_average(ADAMW, 2, rows=50)
    with pytest.raises(TypeError, match=r"leanstep\.optim"):
        optim.EMA(torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="already"):
        optim.EMA(optimizer)
    with pytest.raises(ValueError, match=r"decay=1\.5"):
        ema.decay = 1.5
    for other in (optimizer, sparse_average(ADAMW, 0, rows=60)[2]):
        with pytest.raises(ValueError, match="Nothing was changed"):
            ema.load_state_dict(other.state_dict())
    ema.remove()
    train(model, optimizer, 2)
    assert error(averages(optim.EMA(optimizer)), weights(model)) == 0


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


@pytest.mark.parametrize("config", [ADAMW, REPLAYED, LAZY[3]], ids=str)
def test_saves_stay_incremental(config, tmp_path):
    (model, optimizer, ema), path, sizes = sparse_average(config, 0, rows=9000), tmp_path / "a", []
    for step in range(12):
        train(model, optimizer, step, ema)
        if step % 4 == 3:
            with ema.applied():
                leanstep.save(tmp_path / "served", model, incremental=True)
                with pytest.raises(RuntimeError, match="Leave that block"):
                    leanstep.save(path, model, [optimizer, ema])
            leanstep.save(path, model, [optimizer, ema], incremental=True)
            sizes.append(size_of(path))
    assert sizes[0] < sizes[-1] < 1.1 * sizes[0]
    other, its_optimizer, its_ema = sparse_average(config, 2, rows=9000)
    leanstep.load(tmp_path / "served", other)
    assert error(weights(other), averages(ema)) == 0
    leanstep.load(path, other, [its_optimizer, its_ema])
    assert its_ema.decay == ema.decay
    for run in (model, optimizer, 12, ema), (other, its_optimizer, 12, its_ema):
        train(*run)
    assert error(weights(other) + averages(its_ema), weights(model) + averages(ema)) < 1e-12


def test_checkpoints_with_and_without_an_average(tmp_path):
    model, optimizer, ema = sparse_average(ADAMW, 6)
    for step in (6, 7):
        train(model, optimizer, step, ema)
        leanstep.save(tmp_path / "with", model, [optimizer, ema], incremental=True)
    other = make_model()
    plain = ADAMW(other.parameters())
    leanstep.load(tmp_path / "with", other, plain)
    assert error(weights(other), weights(model)) < 1e-12
    assert "ema" not in plain.state_dict()["state"][0]
    train(other, plain, 8)
    leanstep.save(tmp_path / "without", other, plain)
    with pytest.raises(ValueError, match="without an EMA"):
        leanstep.load(tmp_path / "without", model, [optimizer, ema])
    leanstep.load(tmp_path / "without", model, optimizer)
    assert error(averages(ema), weights(other)) == 0


#: Two parts, which hold `sparse_average(ADAMW, steps, rows=50)` after 3 steps and after 6.
SAVED = Path(__file__).parents[1] / "checkpoint" / "data" / "format-2-ema"


def test_what_was_saved_with_an_average_still_loads():
    expected = averages(sparse_average(ADAMW, 6, rows=50)[2])
    model, optimizer, ema = sparse_average(ADAMW, 0, rows=50)
    leanstep.load(SAVED, model, [optimizer, ema])
    assert error(averages(ema), expected) < 1e-12
    ema = sparse_average(ADAMW, 0, rows=50)[2]
    ema.load_state_dict(torch.load(Path(__file__).parents[1] / "data" / "ema-format-1.pt"))
    assert error(averages(ema), expected) < 1e-12


def dynamic_run(**options):
    table = leanstep.nn.DynamicEmbedding(4, max_rows=90, seed=0, dtype=torch.float64, **options)
    optimizer = ADAMW(table.parameters())
    return table, optimizer, optim.EMA(optimizer, 0.9)


def by_id(table):
    with torch.no_grad():
        return dict(zip(table.ids().tolist(), table(table.ids()), strict=True))


def averages_by_id(table, _, ema):
    with ema.applied():
        return torch.stack([*by_id(table).values()])


@pytest.mark.parametrize("on_disk", [False, True])
def test_dynamic_rows_start_as_themselves_through_growth_and_eviction(on_disk, tmp_path):
    table, optimizer, ema = run = dynamic_run(directory=tmp_path / "rows" if on_disk else None)
    expected = {}
    for step in range(40):
        ids = torch.randint(300, (8,), generator=torch.Generator().manual_seed(step)) * 10**12
        if step == 7:
            with ema.applied():
                table(torch.arange(1, 30))
            expected = by_id(table) | expected
        optimizer.zero_grad()
        table(ids).square().sum().backward()
        expected = {i: expected.get(i, row) for i, row in by_id(table).items()}
        optimizer.step()
        expected = {i: 0.9 * expected[i] + 0.1 * row for i, row in by_id(table).items()}
        if step % 13 == 0:
            leanstep.save(tmp_path / "saved", table, [optimizer, ema], incremental=True)
    expected = torch.stack([*expected.values()])
    assert error(averages_by_id(*run), expected) < 1e-12

    loaded = dynamic_run()
    leanstep.load(tmp_path / "saved", loaded[0], loaded[1:])
    assert error(averages_by_id(*loaded), expected) < 1e-12
    for order in (1, -1):
        loaded = dynamic_run()
        for target, source in list(zip(loaded, run, strict=True))[::order]:
            target.load_state_dict(source.state_dict())
        assert error(averages_by_id(*loaded), expected) < 1e-12
    loaded = dynamic_run()
    loaded[0].load_state_dict(table.state_dict())
    assert error(averages_by_id(*loaded), by_id(table).values()) == 0
