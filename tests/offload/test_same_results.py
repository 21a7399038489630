"""Where rows lie never changes a result."""

import pytest
import torch

import leanstep
from leanstep import optim
from tests.offload.tables import ROWS, WIDTH, bytes_in, in_memory, on_disk, train
from tests.optimizers import EVERY_OPTIMIZER, VARIANTS, Config

pytestmark = pytest.mark.filterwarnings("ignore::leanstep.DenseCostWarning")

ADAMW = Config(optim.AdamW, {"lr": 0.02, "weight_decay": 0.1})


def assert_same(ours, theirs, **tolerances):
    (model, optimizer), (twin, twin_optimizer) = ours, theirs
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **tolerances)
    state, twin_state = (o.state_dict()["state"] for o in (optimizer, twin_optimizer))
    torch.testing.assert_close(state, twin_state, **tolerances)


def runs_of(config, folder, dtype=torch.float32, **options):
    models = on_disk(folder, dtype, **options), in_memory(dtype)
    return [(model, config(model.parameters())) for model in models]


@pytest.mark.parametrize("config", EVERY_OPTIMIZER + VARIANTS, ids=str)
def test_every_optimizer(config, tmp_path):
    runs = runs_of(config, tmp_path)
    for run in runs:
        train(*run, 25)
    assert_same(*runs)


def test_it_equals_dense_torch_beyond_the_length_of_a_history(tmp_path):
    model, twin = on_disk(tmp_path, torch.float64), in_memory(torch.float64)
    twin["table"].sparse = False
    for run in (model, ADAMW(model.parameters())), (twin, ADAMW.twin(twin.parameters())):
        schedule = torch.optim.lr_scheduler.OneCycleLR(run[1], 0.02, total_steps=1100)
        for step in range(1100):
            train(*run, 1, start=step, rows=ROWS if step < 10 else 100)
            schedule.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bits", [8, 16, 32])
def test_narrow_rows_round_as_they_do_in_memory(bits, dtype, backend, tmp_path):
    runs = runs_of(Config(optim.AdamW, {"lr": 0.02, "state_bits": bits}), tmp_path, dtype)
    for run in runs:
        train(*run, 25)
    assert_same(*runs, rtol=0, atol=0)


def test_changes_of_course_reach_the_rows_on_disk(tmp_path):
    def wander(model, optimizer):
        train(model, optimizer, 10)
        optimizer.flush()
        model["table"].max_norm, model["table"].padding_idx = 4.0, 0
        train(model, optimizer, 10, start=10)
        optimizer.param_groups[0]["lazy"] = True
        train(model, optimizer, 10, start=20)
        optimizer.param_groups[0]["lazy"] = False
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, 10, start=30)
        other = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
        train(model, other, 10, start=40)
        train(model, optimizer, 10, start=50)

    runs = runs_of(ADAMW, tmp_path)
    for run in runs:
        wander(*run)
    assert_same(*runs)


@pytest.mark.parametrize("is_written", [False, True])
def test_a_moving_average(is_written, tmp_path):
    runs, seen = runs_of(ADAMW, tmp_path), []
    for model, optimizer in runs:
        train(model, optimizer, 10)
        ema = optim.EMA(optimizer, 0.9)
        train(model, optimizer, 20, start=10)
        with ema.applied():
            shown = model["table"](torch.arange(ROWS)).detach()
            if is_written:
                model["table"].weight.detach()[::3] = 1
        train(model, optimizer, 20, start=30)
        seen.append((shown, ema.state_dict()["state"]))
    torch.testing.assert_close(*seen)
    assert_same(*runs)


def test_an_optimizer_that_has_stepped_follows_its_table_to_disk(tmp_path):
    runs = [(model, ADAMW(model.parameters())) for model in (in_memory(), in_memory())]
    for run in runs:
        train(*run, 10)
    leanstep.offload(runs[0][0], "table", directory=tmp_path, memory=20_000)
    for run in runs:
        train(*run, 10, start=10)
    assert_same(*runs)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags(mode, tmp_path):
    runs = runs_of(ADAMW, tmp_path)
    for model, optimizer in runs:
        torch.manual_seed(0)
        for _ in range(20):
            ids, weight = torch.randint(ROWS, (5, 4)), model["table"].weight
            optimizer.zero_grad()
            pooled = torch.nn.functional.embedding_bag(ids, weight, mode=mode, sparse=True)
            pooled.square().sum().backward()
            optimizer.step()
    assert_same(*runs)


def test_prefetching_changes_nothing(tmp_path):
    runs = runs_of(ADAMW, tmp_path)
    for step in range(20):
        for model, optimizer in runs:
            leanstep.prefetch(model["table"], torch.arange(-5, ROWS + 5, 7))
            train(model, optimizer, 1, start=step)
    assert_same(*runs)


def test_the_hit_rate_counts_the_ids_that_were_in_memory(tmp_path):
    table = on_disk(tmp_path)["table"]
    table(torch.arange(10))
    table(torch.arange(5, 15))
    assert leanstep.hit_rate(table) == 0.25
    assert leanstep.hit_rate(in_memory()) == 1


def test_the_log_stays_within_twice_the_rows_that_were_touched(tmp_path):
    model = on_disk(tmp_path)
    optimizer, record = ADAMW(model.parameters()), 3 * 4 * WIDTH
    with torch.no_grad():
        for ids in torch.arange(ROWS).split(20):
            model["table"](ids)
    assert bytes_in(tmp_path / "rows") < record
    train(model, optimizer, 600, rows=400)
    assert 300 * record < bytes_in(tmp_path / "rows") <= 2 * 400 * record


def test_a_table_that_was_made_sparse_still_suits_torch_s_sparse_adam(tmp_path):
    runs = runs_of(Config(torch.optim.SparseAdam, {"lr": 0.02}), tmp_path)
    for run in runs:
        train(*run, 10)
    assert_same(*runs)
