"""Seeds, initializers and averages."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import leanstep
from leanstep import optim
from tests.nn.helpers import IDS, WIDTH, read, starts, step, stream, table_of

MANY = torch.arange(4000)


def test_default_seeds_differ_and_follow_torch_s():
    torch.manual_seed(0)
    one, other = starts(IDS, seed=None), starts(IDS, seed=None)
    torch.manual_seed(0)
    assert starts(IDS, seed=None).equal(one)
    assert (one != other).all()


@pytest.mark.parametrize("way", ["state dict", "checkpoint", "increment"])
def test_new_ids_start_after_a_load_as_they_would_have(way, tmp_path):
    table, loaded, seeded = table_of(seed=None), table_of(seed=None), table_of(seed=5)
    optimizer = optim.SGD(table.parameters(), lr=0.1)
    step(table, optimizer, IDS[:200])
    leanstep.save(tmp_path, table, incremental=True)
    nn.init.uniform_(table.weight, 1, 2)
    step(table, optimizer, IDS[:2])
    leanstep.save(tmp_path, table, incremental=way == "increment")
    for target in (loaded, seeded):
        if way == "state dict":
            target.load_state_dict(table.state_dict())
        else:
            leanstep.load(tmp_path, target)
    assert loaded(IDS).equal(table(IDS))
    nn.init.uniform_((wanted := table_of(seed=5)).weight, 1, 2)
    assert seeded(IDS[200:]).equal(wanted(IDS[200:]))


@pytest.mark.parametrize(
    "init",
    [
        lambda w: nn.init.normal_(w, 0.5, 0.01),
        lambda w: nn.init.trunc_normal_(w, std=0.02),
        lambda w: nn.init.uniform_(w, -0.1, 0.3),
        lambda w: nn.init.constant_(w, 3),
        lambda w: w.data.normal_().mul_(0.1).add_(2),
        lambda w: (w.data.normal_(std=0.02), w.data[0].zero_()),
        nn.init.kaiming_uniform_,
        nn.init.zeros_,
    ],
)
def test_an_initializer_reaches_the_ids_to_come(init):
    table, dense = table_of(), torch.empty(len(MANY), WIDTH, dtype=torch.float64)
    init(table.weight)
    init(dense)
    levels = torch.tensor([0.02, 0.25, 0.5, 0.75, 0.98], dtype=torch.float64)
    found, wanted = table(MANY).quantile(levels), dense.quantile(levels)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.2 * dense.std().item())
    assert not read(table, [-1]).any()


def test_an_initializer_restarts_the_rows_that_there_are():
    table = table_of()
    optimizer = optim.AdamW(table.parameters(), lr=0.1)
    for places in stream(5):
        step(table, optimizer, IDS[places])
    nn.init.normal_(table.weight, std=0.01)
    assert table(IDS).equal(starts(IDS, std=0.01))


@pytest.mark.parametrize(
    "init",
    [
        nn.init.orthogonal_,
        nn.init.trunc_normal_,
        lambda w: w.data[:, :2].normal_(),
        lambda w: w.data.copy_(torch.randn(w.shape)),
        lambda w: setattr(w, "data", torch.randn_like(w)),
    ],
)
def test_an_initializer_that_can_t_reach_them_is_refused(init):
    table = table_of()
    with pytest.raises(RuntimeError, match="std="):
        (init(table.weight), table(IDS))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.8)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.8)},
    ],
    ids=["swa", "ema", "foreach"],
)
@pytest.mark.parametrize("limits", [{}, {"max_rows": 20, "max_idle": 4}], ids=str)
def test_an_average_is_that_of_a_dense_table(options, limits):
    table, dense = table_of(**limits), nn.Embedding.from_pretrained(starts(IDS))
    optimizer = optim.AdamW(table.parameters(), lr=0.1)
    ours, theirs = (swa_utils.AveragedModel(m, **options) for m in (table, dense))
    for number, places in enumerate(stream(40)):
        new = places[~torch.isin(IDS[places], table.ids())]
        theirs.module.weight[new] = starts(IDS[new])
        step(table, optimizer, IDS[places])
        dense.weight.copy_(read(table, IDS))
        if number % 3 == 2:
            ours.update_parameters(table)
            theirs.update_parameters(dense)
    wanted = theirs.module.weight * torch.isin(IDS, table.ids())[:, None]
    torch.testing.assert_close(ours(IDS), wanted, rtol=0, atol=1e-12)

    kept = copy.deepcopy(ours)
    table.load_state_dict(table_of().state_dict())
    for average in (ours, kept):
        torch.testing.assert_close(read(average, IDS), wanted, rtol=0, atol=1e-12)


def test_tables_with_their_ids_in_other_rows_are_combined_by_id_or_refused():
    one, other = table_of(seed=1), table_of(seed=2)
    first = one(IDS[:9]).detach()
    second = torch.cat([other(IDS[5:200]), other(IDS[:5])]).detach().roll(5, 0)
    optimizer = optim.SGD(other.parameters())
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="mix the rows"):
            other.weight.lerp_(one.weight, 0.25)
        average = copy.deepcopy(one).weight
        with pytest.raises(RuntimeError, match="multi_avg_fn"):
            average.copy_(0.9 * average + 0.2 * one.weight)
        with pytest.raises(RuntimeError, match="multi_avg_fn"):
            average.data = 0.9 * average.data + 0.2 * one.weight.data
        average.copy_(average.clamp(max=1))
        one.weight.lerp_(other.weight, 0.25)
    wanted = torch.cat([first.lerp(second[:9], 0.25), second[9:]])
    torch.testing.assert_close(read(one, IDS[:200]), wanted)
    step(one, optim.SGD(one.parameters()), IDS)  # It is its own again.
    assert (one.num_embeddings, other.num_embeddings) == (len(IDS), 200)
    del optimizer


def test_row_numbers_are_never_taken_for_ids():
    table, head, tied = table_of(), nn.Linear(WIDTH, 1, bias=False), nn.Embedding(1, WIDTH)
    optimizer = optim.AdamW(table.parameters())
    step(table, optimizer, IDS[:5])
    head.weight = tied.weight = table.weight
    for layer, given in ((head, starts(IDS)), (tied, torch.tensor([1]))):
        with pytest.raises(RuntimeError, match="can't be tied"):
            layer(given)
    state = optimizer.auxiliary_parameters().local
    with pytest.raises(RuntimeError, match="load_state_dict"):
        [tensor.copy_(tensor.clone()) for tensor in state]
