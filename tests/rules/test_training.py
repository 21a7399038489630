"""Training with narrow state, beside the same run with float32 state."""

import math

import pytest
import torch
from torch import nn

import leanstep
from leanstep import optim
from leanstep.distributed import ShardedEmbedding, parallelize
from tests.optimizers import Config
from tests.references import as_sparse
from tests.rules.helpers import (
    ADAMW,
    NARROWED,
    REPLAYED,
    SHAPE,
    OwnAdam,
    assert_identical,
    distance,
    gradient,
    state_of,
    table,
    train,
)

each_width = pytest.mark.parametrize("bits", [16, 8])

#: Neighbouring values are at most this far apart, relative to their size.
SPACING = {16: 2**-7, 8: 2**-3}


def error(config, bits, steps=12, shape=SHAPE, **how):
    runs = [train(config([table(shape)], state_bits=b), range(steps), **how) for b in (bits, 32)]
    return distance(*runs, start=table(shape).detach())


@each_width
@pytest.mark.parametrize("config", NARROWED, ids=str)
def test_every_optimizer_stays_near_float32(config, bits):
    assert 0 < error(config, bits) < 2 * SPACING[bits]


@each_width
@pytest.mark.parametrize("dense", [False, True])
def test_on_every_back_end(bits, dense, every_backend):
    assert 0 < error(ADAMW, bits, 4, (100, 43), dense=dense) < SPACING[bits]


@each_width
def test_with_replay(bits, every_backend):
    assert 0 < error(REPLAYED, bits, 3, (256, 64)) < SPACING[bits]


@each_width
def test_a_row_is_rounded_once_however_many_steps_it_missed(bits):
    def second_moment(missed):
        opt, wide = optim.AdamW([table()], state_bits=bits), optim.AdamW([table()])
        train(opt, [0], count=SHAPE[0])
        train(opt, range(missed), count=0)
        wide.load_state_dict(opt.state_dict())
        return state_of(wide)["exp_avg_sq"]

    assert (second_moment(500) / (second_moment(0) * 0.999**500) - 1).abs().max() <= SPACING[bits]


@each_width
@pytest.mark.parametrize("dense", [False, True])
def test_rows_without_gradients_do_not_drift(bits, dense):
    param = table()
    opt = optim.Adam([param], state_bits=bits)
    for _ in range(20):
        grad = as_sparse(torch.tensor([5]), torch.randn(1, SHAPE[1]), SHAPE)
        param.grad = grad.to_dense() if dense else grad
        opt.step()
    assert (param != table()).any(1).nonzero().tolist() == [[5]]


def awkward(step):
    """Return a gradient with four blocks of rows, each of which is hard in its own way."""
    values = torch.randn(SHAPE)
    thirteen_orders, shifting, outlier, zeros = values.chunk(4)
    thirteen_orders *= 10 ** torch.linspace(-9, 4, SHAPE[1])
    shifting *= 10 ** (13 * torch.rand_like(shifting) - 9) * (torch.rand_like(shifting) < 0.1)
    outlier *= 1e-4
    outlier[:, 3] *= 1e12 if step == 2 else 1
    zeros *= 0
    return as_sparse(torch.arange(SHAPE[0]), values, SHAPE)


def largest_updates(config, bits):
    """Return the largest change of any weight in any step, for each block."""
    torch.manual_seed(0)
    param = nn.Parameter(torch.zeros(SHAPE))
    opt, weights = config([param], state_bits=bits), [torch.zeros(SHAPE)]
    for step in range(30):
        param.grad = awkward(step)
        opt.step()
        weights.append(param[torch.arange(SHAPE[0])].detach())
    return torch.stack(weights).diff(dim=0).abs().view(30, 4, -1).amax((0, 2))


@pytest.mark.parametrize("config", NARROWED, ids=str)
def test_awkward_gradients_give_bounded_updates(config):
    allowed = 2 * largest_updates(config, 32)
    assert allowed.isfinite().all()
    for bits in (16, 8):
        assert (largest_updates(config, bits) <= allowed).all()


@each_width
def test_a_gap_of_a_million_steps(bits):
    """Taking that many would be slow, so these betas forget as much in a thousand."""
    config = Config(optim.AdamW, {"lr": 0.01, "betas": (0.1, 0.999**1000), "weight_decay": 0.0})
    runs = []
    for width in (bits, 32):
        opt = config([table()], state_bits=width)
        train(opt, [0], count=SHAPE[0])
        train(opt, range(1000), count=0)
        runs.append(train(opt, [1], count=SHAPE[0]))
    assert (runs[0] - runs[1]).abs().max() < 0.01 * SPACING[bits]


@each_width
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_bad_gradient_spoils_the_weights_that_it_would_in_float32(bits, bad, backend):
    spoiled = []
    for width in (bits, 32):
        param = table()
        opt = ADAMW([param], state_bits=width)
        param.grad = torch.ones(SHAPE)
        param.grad[7, 3] = bad
        opt.step()
        spoiled.append(~train(opt, range(8)).isfinite())
    assert torch.equal(*spoiled)
    assert spoiled[0].sum() <= 1


@each_width
def test_half_precision_tables(bits, backend):
    runs = [
        train(ADAMW([table(dtype=torch.bfloat16)], lr=0.1, state_bits=b), range(12))
        for b in (bits, 32)
    ]
    assert 0 < distance(*runs, start=table().detach()) < SPACING[8]


@each_width
@pytest.mark.parametrize("config", [ADAMW, Config(OwnAdam, {"lazy": False})], ids=str)
def test_a_collection_with_bags(config, bits):
    def fit(width):
        torch.manual_seed(0)
        tables = leanstep.nn.EmbeddingCollection({"a": (400, 32), "b": (9, 32), "c": (2100, 8)})
        start = torch.cat([p.detach().flatten() for p in tables.parameters()])
        opt = config(tables.parameters(), state_bits=width)
        for _ in range(10):
            opt.zero_grad()
            tables(torch.randint(9, (4, 3, 2))).square().sum().backward()
            opt.step()
        return torch.cat([p.detach().flatten() for p in tables.parameters()]) - start

    assert 0 < distance(fit(bits), fit(32)) < 2 * SPACING[bits]


@each_width
def test_the_number_of_threads_changes_no_bit(bits):
    runs, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            opt = ADAMW([table((8192, 32))], state_bits=bits)
            runs.append((train(opt, range(3), count=4096), train(opt, [3], dense=True)))
    finally:
        torch.set_num_threads(usual)
    assert_identical(*runs)


def test_a_traced_step_rounds_as_an_eager_one_does():
    def fit(wrap):
        model = nn.Embedding.from_pretrained(table().detach(), freeze=False, sparse=True)
        opt = ADAMW(model.parameters(), state_bits=8)

        @wrap
        def step(ids):
            opt.zero_grad()
            model(ids).square().sum().backward()
            opt.step()

        for first in range(5):
            step(torch.arange(first, 40, 5))
        return model.weight.detach(), state_of(opt)

    assert_identical(fit(leanstep.trace), fit(lambda step: step))


def fit_in_parallel(bits, directory):
    """Return the sharded table and a replicated layer: after 6 steps, and resumed from step 3."""

    def start():
        sharded = ShardedEmbedding.from_pretrained(table((9, 64)).detach(), freeze=False)
        model = nn.Sequential(sharded, nn.Linear(64, 64, bias=False))
        model[1].weight = table((64, 64))
        return model, parallelize(model), ADAMW(model.parameters(), state_bits=bits)

    def fit(model, parallel, opt, steps):
        for step in steps:
            opt.zero_grad()
            ids = torch.tensor([step, 8 - step, torch.distributed.get_rank()])
            parallel(ids).square().sum().backward()
            opt.step()
        moved = model[0].full_weight() - table((9, 64)), model[1].weight - table((64, 64))
        return torch.cat(moved).detach()

    first, second = start(), start()
    fit(*first, range(3))
    leanstep.save(directory, *first[1:])
    leanstep.load(directory, *second[1:])
    return fit(*first, range(3, 6)), fit(*second, range(3, 6)), sorted(state_of(second[2]))


def test_sharded_tables_and_replicas(ranks, tmp_path):
    (exact, *_), _ = ranks(2, fit_in_parallel, 32, tmp_path / "32")
    for bits in (16, 8):
        (moved, resumed, names), (other, *_) = ranks(2, fit_in_parallel, bits, tmp_path / str(bits))
        assert ("exp_avg_codes" in names) == (bits == 8)
        assert 0 < distance(moved, exact) < SPACING[bits]
        assert_identical([resumed, other], [moved, moved])


def bytes_an_element(param, config=ADAMW, **options):
    state = state_of(config([param], **options))
    return sum(t.nbytes for t in state.values() if torch.is_tensor(t) and t.dim()) / param.numel()


@pytest.mark.parametrize(
    ("shape", "dtype", "at_16", "at_8"),
    [
        ((64, 64), torch.float32, 4, 2.125),
        ((64, 64), torch.float16, 4, 2.125),
        ((512, 2, 4), torch.float32, 4, 3),
        ((63, 65), torch.float32, 8, 8),
        ((1024, 7), torch.float32, 4, 4),
        ((4096,), torch.float32, 4, 4),
        ((64, 64), torch.float64, 16, 16),
    ],
)
def test_which_parameters_keep_more_bits(shape, dtype, at_16, at_8):
    sizes = [bytes_an_element(table(shape, dtype), state_bits=bits) for bits in (16, 8)]
    assert sizes == [at_16, at_8]


@each_width
@pytest.mark.parametrize("kind", ["transposed", "channels last", "complex", "1-d"])
def test_unusual_parameters(kind, bits):
    def make():
        if kind == "transposed":
            return nn.Parameter(table().detach().T)
        if kind == "channels last":
            return nn.Parameter(table((32, 8, 4, 4)).detach().to(memory_format=torch.channels_last))
        return table(dtype=torch.complex64) if kind == "complex" else table((4096,))

    runs = [train(ADAMW([make()], state_bits=b), range(6), count=8) for b in (bits, 32)]
    start = make().detach()
    assert (runs[0] - runs[1]).norm() < SPACING[bits] * (runs[1] - start).norm()


def test_each_group_has_its_own_width():
    params = [table(), table()]
    opt = ADAMW([{"params": params[:1], "state_bits": 8}, {"params": params[1:]}])
    for step in range(3):
        params[0].grad = params[1].grad = gradient(params[0], step)
        opt.step()
    assert opt.state[params[0]]["exp_avg_codes"].dtype == torch.uint8
    assert_identical(params[1].detach(), train(ADAMW([table()]), range(3)))


@pytest.mark.parametrize("bits", [4, 0, 64, 8.5, "8", None, True])
def test_another_width_is_refused(bits):
    with pytest.raises(ValueError, match="state_bits"):
        OwnAdam([table()], state_bits=bits)
    opt = ADAMW([table()])
    opt.param_groups[0]["state_bits"] = bits
    with pytest.raises(ValueError, match="state_bits"):
        train(opt, [0])
    assert_identical(opt.param_groups[0]["params"], [table()])
