"""Whatever is done to an offloaded table's weight gets what it would in memory, or an error."""

import copy
import io
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load, save

import leanstep
from leanstep import optim
from tests.offload.tables import ROWS, WIDTH, bytes_in, in_memory, on_disk, train

pytestmark = pytest.mark.filterwarnings("ignore::leanstep.DenseCostWarning")

IDS = torch.tensor([3, 590, 3, 41])


@pytest.fixture
def runs(tmp_path):
    runs = [(m, optim.AdamW(m.parameters(), lr=0.02)) for m in (on_disk(tmp_path), in_memory())]
    for run in runs:
        train(*run, 15)
    return runs


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


USES = {
    "sum": lambda w: w.sum(0),
    "slice": lambda w: w[100:300:7, 2:5] + 0,
    "row": lambda w: w[-1].clone(),
    "column": lambda w: w.t()[3] * 2,
    "ids": lambda w: w[IDS - 5],
    "mask": lambda w: w[torch.arange(ROWS) % 50 == 0],
    "gather": lambda w: w.gather(0, IDS[:, None].expand(-1, WIDTH)),
    "every id": lambda w: w[torch.arange(ROWS).flip(0)],
    "list": lambda w: torch.tensor(w[5:7].tolist()),
    "numpy": lambda w: torch.tensor(w.detach()[20:30].numpy()),
    "bits": lambda w: w.detach().view(torch.int16)[7].view(torch.float32) + 0,
    "strided": lambda w: torch.as_strided_copy(w.detach()[5], (2, 2), (WIDTH, 1), 0),
    "torch.save": lambda w: through_a_file(w.detach()),
    "safetensors": lambda w: load(save({"w": w.detach()}))["w"],
    "deepcopy": lambda w: copy.deepcopy(w) + 0,
    "scale": lambda w: w.mul_(0.5).sum(),
    "set rows": lambda w: w.index_fill_(0, IDS, 2.0)[3],
    "set a slice": lambda w: w[10:20].copy_(w[400:410])[0],
    "add to rows": lambda w: w.index_add_(0, IDS, torch.ones(4, WIDTH))[3],
    "assign": lambda w: setattr(w, "data", w * 2) or w[0],
    "write through numpy": lambda w: w.detach().numpy()[500].fill(3.0) or w[500],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_use_and_the_steps_after_it(use, runs):
    results = []
    for model, optimizer in runs:
        with torch.no_grad():
            result = use(model["table"].weight).clone()
        train(model, optimizer, 10, start=15)
        results.append((result, model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_an_array_that_is_kept_follows_the_table(runs):
    arrays = [model["table"].weight.detach().numpy() for model, _ in runs]
    for array, run in zip(arrays, runs, strict=True):
        train(*run, 3, start=15)
        array[::100] = 1
        train(*run, 3, start=18)
    torch.testing.assert_close(*arrays)


def test_overlapping_views_never_undo_each_other(runs):
    for model, _ in runs:
        weight = model["table"].weight.detach()
        torch._foreach_add_([weight[:10], weight[10:20], weight[30, :3], weight[30, 3:]], 1)
    weight = runs[0][0]["table"].weight.detach()
    with pytest.raises(RuntimeError, match="overlapping views"):
        torch._foreach_add_([weight[:10], weight[5:20]], 1)
    torch.testing.assert_close(*(model.state_dict() for model, _ in runs))


def test_state_dicts_load_in_both_directions(runs, tmp_path):
    fresh = [in_memory(), on_disk(tmp_path, name="other")]
    for (model, optimizer), other in zip(runs, fresh, strict=True):
        other.load_state_dict(through_a_file(model.state_dict()))
        (resumed := optim.AdamW(other.parameters())).load_state_dict(optimizer.state_dict())
        train(model, optimizer, 10, start=15)
        train(other, resumed, 10, start=15)
        torch.testing.assert_close(other.state_dict(), model.state_dict())


def test_loading_its_own_state_dicts_touches_no_row(runs, tmp_path):
    model, optimizer = runs[0]
    model.load_state_dict(model.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, 1)
    assert bytes_in(tmp_path / "rows") < ROWS // 2 * 3 * 4 * WIDTH


def test_a_cast_stays_on_disk(runs):
    for model, optimizer in runs:
        optimizer.zero_grad()
        model["table"].weight.data = model["table"].weight.double()
        train(model, optimizer, 10, start=15)
    torch.testing.assert_close(*(m.state_dict() for m, _ in runs), rtol=1e-5, atol=1e-5)
    assert leanstep.hit_rate(runs[0][0]) < 1


def test_compiled_and_traced_steps(runs):
    for model, optimizer in runs:

        def step(ids, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            model["table"](ids).square().sum().backward()
            optimizer.step()

        traced = leanstep.trace(step, symbolic=False)
        compiled = torch.compile(model["table"], backend="aot_eager", fullgraph=True)
        for shift in range(5):
            traced(IDS + shift)
            optimizer.zero_grad()
            compiled(IDS - shift // 2).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model, _ in runs))


def test_what_does_not_fit_is_refused_and_names_the_way(tmp_path):
    table = leanstep.nn.DynamicEmbedding(2**12, directory=tmp_path, memory=2**20)
    with torch.no_grad():
        table.assign(torch.arange(1100), torch.ones(1100, 2**12))
    little = psutil.virtual_memory()._replace(available=2**24)
    with mock.patch.object(psutil, "virtual_memory", return_value=little):
        for use in table.state_dict, table.weight.sum, lambda: copy.deepcopy(table):
            with pytest.raises(MemoryError, match=r"leanstep\.save.*slice"):
                use()
        assert "offloaded" in repr(table.weight)
        assert table.weight[5:10].sum() == 5 * 2**12
