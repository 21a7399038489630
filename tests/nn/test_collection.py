"""A collection against separate dense bags under torch's optimizer."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import leanstep
from leanstep import optim
from leanstep.nn import EmbeddingCollection
from leanstep.testing import assert_close
from tests.optimizers import LAZY, LIKE_TORCH
from tests.twins import ADAMW

SHAPES = {"user": (23, 4), "item.id": (7, 6), "city": (1, 4), "tags": (40, 4)}


class Bags(nn.Module):
    """What a collection stands for."""

    def __init__(self, shapes=SHAPES, mode="sum", **options):
        super().__init__()
        self.names = list(shapes)
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(*shape, mode=mode, dtype=torch.float64, **options)
            for shape in shapes.values()
        )

    def forward(self, batch):
        if isinstance(batch, torch.Tensor):
            batch = dict(zip(self.names, batch.unbind(1), strict=True))
        parts = []
        for name, bag in zip(self.names, self.bags, strict=True):
            ids, *rest = batch[name] if isinstance(batch[name], tuple) else (batch[name],)
            parts.append(bag(ids[:, None] if ids.dim() == 1 and not rest else ids, *rest))
        return torch.cat(parts, 1)

    def collect(self):
        return EmbeddingCollection.from_modules(dict(zip(self.names, self.bags, strict=True)))


def columns(size=3, bag=()):
    return torch.stack([torch.randint(rows, (size, *bag)) for rows, _ in SHAPES.values()], 1)


def ragged(rows, size, weighted):
    lengths = torch.randint(4, (size,))
    ids = torch.randint(rows, (int(lengths.sum()),))
    weights = torch.rand(len(ids), dtype=torch.float64)
    return (ids, lengths.cumsum(0) - lengths, weights)[: 2 + weighted]


def mixed(weighted=False, size=3):
    return {
        "tags": ragged(40, size, weighted),
        "user": torch.randint(23, (size,), dtype=torch.int32),
        "item.id": ragged(7, size, False),
        "city": torch.zeros(size, 2, dtype=torch.long),
    }


BATCHES = {
    "columns": columns,
    "bags": lambda: columns(bag=(3,)).int(),
    "named": lambda: dict(zip(SHAPES, columns().unbind(1), strict=True)),
    "ragged": mixed,
    "weighted": lambda: mixed(weighted=True),
}


def train(model, opt, batches, clip=None, forward=None):
    for pair in batches:
        opt.zero_grad()
        for batch in pair:
            ((model if forward is None else forward)(batch) - 1).square().mean().backward()
        if clip:
            clip(model.parameters(), 0.3)
        opt.step()


def check(ours, dense):
    for name, bag in zip(dense.names, dense.bags, strict=True):
        assert_close(ours.table(name), bag.weight)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("form", BATCHES)
def test_every_form_of_batch_with_accumulation_and_clipping(form, mode, backend):
    if (form, mode) == ("weighted", "mean"):
        with pytest.raises(ValueError, match="'tags' has weights, which need mode='sum'"):
            Bags(mode=mode).collect()(BATCHES[form]())
        return
    dense = Bags(mode=mode)
    ours, batches = dense.collect(), [[BATCHES[form]() for _ in range(2)] for _ in range(6)]
    train(ours, ADAMW(ours.parameters()), batches, optim.clip_grad_norm_)
    train(dense, ADAMW.twin(dense.parameters()), batches, nn.utils.clip_grad_norm_)
    assert all(weight.grad.is_sparse for weight in ours.parameters())
    assert_close(ours(batches[0][0]), dense(batches[0][0]))
    check(ours, dense)


@pytest.mark.parametrize("config", LIKE_TORCH + LAZY[:-1], ids=str)
def test_every_optimizer(config):
    """Storm is left out: it has one total for each parameter, which here is several tables."""
    dense = Bags(sparse=config in LAZY)
    ours, batches = dense.collect(), [[mixed(weighted=True)] for _ in range(6)]
    train(ours, config(ours.parameters()), batches)
    train(dense, (config if config in LAZY else config.twin)(dense.parameters()), batches)
    check(ours, dense)


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.sampled_from([1, 3, 70, 200])), min_size=1, max_size=5
    ),
    st.integers(1, 4),
)
def test_any_sizes_and_widths(shapes, size):
    dense = Bags({str(i): shape for i, shape in enumerate(shapes)})
    ours = dense.collect()
    batches = [
        [{str(i): ragged(s[0], size, i % 2) for i, s in enumerate(shapes)}] for _ in range(3)
    ]
    train(ours, ADAMW(ours.parameters()), batches)
    train(dense, ADAMW.twin(dense.parameters()), batches)
    check(ours, dense)


def test_the_weights_of_ids_get_gradients():
    dense, batch = Bags(), mixed(weighted=True)
    ours, weights = dense.collect(), batch["tags"][2].requires_grad_()
    for model, opt in (ours, ADAMW), (dense, ADAMW.twin):
        train(model, opt(model.parameters()), [[batch]] * 2)
    assert_close(*(torch.autograd.grad(m(batch).square().sum(), weights) for m in (ours, dense)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype, backend):
    dense = Bags().to(dtype).double()
    ours, batches = dense.collect().to(dtype), [[mixed(weighted=True)] for _ in range(3)]
    train(ours, optim.SGD(ours.parameters(), lr=0.5, momentum=0.9), batches)
    train(dense, torch.optim.SGD(dense.parameters(), lr=0.5, momentum=0.9), batches)
    found = ours(batches[0][0])
    assert found.dtype == dtype
    assert_close(found.double(), dense(batches[0][0]), atol=30 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("form", ["columns", "bags", "weighted"])
def test_compiled(form):
    dense = Bags()
    ours, batches = dense.collect(), [[BATCHES[form]()] for _ in range(2)] * 2
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    train(ours, ADAMW(ours.parameters()), batches, forward=compiled)
    train(dense, ADAMW.twin(dense.parameters()), batches)
    check(ours, dense)
    if form == "columns":
        with pytest.raises(IndexError, match="table 'user'"):
            compiled(torch.tensor([[23, 0, 0, 0]] * 3))


@pytest.mark.parametrize("form", ["columns", "bags", "ragged"])
def test_traced(form):
    dense = Bags()
    ours, batches = dense.collect(), [BATCHES[form]() for _ in range(2)] * 2
    opt = ADAMW(ours.parameters())

    @leanstep.trace(symbolic=False)
    def step(batch):
        opt.zero_grad()
        (ours(batch) - 1).square().mean().backward()
        opt.step()

    for batch in batches:
        step(batch)
    train(dense, ADAMW.twin(dense.parameters()), [[batch] for batch in batches])
    check(ours, dense)


def ids(*values):
    return torch.tensor(values)


FAULTS = [
    (IndexError, "index 23 .* table 'user', which has 23 rows", {"user": ids(0, 23, 0)}),
    (IndexError, "index -1 .* table 'tags'", {"tags": (ids(-1), ids(0, 0, 1))}),
    (IndexError, "index 7 .* table 'item.id'", {"item.id": ids(7, 0, 0)}),
    (ValueError, r"lacks \['city'\]", {"city": None}),
    (ValueError, r"unknown \['town'\]", {"town": ids(0, 0, 0)}),
    (ValueError, "'tags' has a batch of 2, but 'user' one of 3", {"tags": ids(0, 1)}),
    (ValueError, r"offsets of 'tags' are \[1, 1, 2\]", {"tags": (ids(1, 2), ids(1, 1, 2))}),
    (ValueError, r"offsets of 'tags' are \[0, 2, 1\]", {"tags": (ids(1, 2), ids(0, 2, 1))}),
    (ValueError, r"offsets of 'user' are \[0, 1, 3\]", {"user": (ids(1, 2), ids(0, 1, 3))}),
    (ValueError, "weights of 'tags'", {"tags": (ids(1, 2), ids(0, 1, 2), torch.ones(3))}),
    (ValueError, "ids of 'city' have the shape", {"city": torch.zeros(3, 1, 1, dtype=torch.long)}),
    (TypeError, "ids of 'user' must be an int32", {"user": torch.zeros(3)}),
]


@pytest.mark.parametrize(("error", "message", "change"), FAULTS)
def test_a_bad_batch_is_refused_by_name(error, message, change):
    ours = Bags().collect()
    with pytest.raises(error, match=message):
        ours({name: value for name, value in (mixed() | change).items() if value is not None})


def test_a_bad_tensor_is_refused():
    ours = Bags().collect()
    with pytest.raises(IndexError, match=r"index 1 .* table 'city'"):
        ours(ids(0, 0, 1, 0)[None])
    with pytest.raises(ValueError, match=r"must be \(batch, 4\)"):
        ours(ids(0, 0, 0)[None])


@pytest.mark.parametrize("shape", [(0, 4), (0, 4, 2), (3, 4, 0)])
def test_empty_batches_and_bags(shape):
    ours = Bags().collect()
    opt = ADAMW(ours.parameters())
    for _ in range(2):
        out = ours(torch.zeros(shape, dtype=torch.long))
        assert torch.equal(out, torch.zeros(shape[0], 18).double())
        out.sum().backward()
        opt.step()


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("mode='max'", lambda: EmbeddingCollection(SHAPES, mode="max")),
        ("at least one", lambda: EmbeddingCollection({})),
        (r"'a' has the size \(0, 4\)", lambda: EmbeddingCollection({"a": (0, 4)})),
        ("max_norm=1", lambda: Bags(max_norm=1).collect()),
        ("no table is named 'town'", lambda: Bags().collect().table("town")),
    ],
)
def test_bad_arguments(message, make):
    with pytest.raises(ValueError, match=message):
        make()


def test_it_starts_as_separate_tables_do_and_a_table_can_be_written():
    torch.manual_seed(1)
    ours = EmbeddingCollection(SHAPES, dtype=torch.float64)
    torch.manual_seed(1)
    dense, batches = Bags(), [[columns()] for _ in range(3)]
    runs = (ours, ADAMW(ours.parameters())), (dense, ADAMW.twin(dense.parameters()))
    for _ in range(2):
        for run in runs:
            train(*run, batches)
        nn.init.ones_(ours.table("tags")), nn.init.ones_(dense.bags[3].weight)
    check(ours, dense)


def test_a_resumed_run_is_identical_and_another_layout_is_refused():
    ours, batches = Bags().collect().float(), [[mixed(weighted=True)] for _ in range(4)]
    opt, file = optim.RowWiseAdagrad(ours.parameters(), lr=0.1), io.BytesIO()
    train(ours, opt, batches)
    torch.save((ours.state_dict(), opt.state_dict()), file)
    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    resumed = EmbeddingCollection(SHAPES)
    resumed.load_state_dict(weights)
    (resumed_opt := optim.RowWiseAdagrad(resumed.parameters())).load_state_dict(state)
    train(ours, opt, batches), train(resumed, resumed_opt, batches)
    assert_close(copy.deepcopy(resumed).state_dict(), ours.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="other names, sizes or order"):
        EmbeddingCollection(dict(reversed(SHAPES.items()))).load_state_dict(weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_average_of_state_dicts_loads_and_keeps_its_layout(dtype):
    ours = EmbeddingCollection(SHAPES)
    average = {key: value.to(dtype, copy=True) for key, value in ours.state_dict().items()}
    for key, value in ours.state_dict().items():
        average[key].copy_(0.999 * average[key] + 0.001 * value)
    ours.load_state_dict(average)
    with pytest.raises(ValueError, match="other names, sizes or order"):
        EmbeddingCollection(dict(reversed(SHAPES.items()))).load_state_dict(average)
