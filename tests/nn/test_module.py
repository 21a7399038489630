"""Dynamic tables as modules: arguments, state dicts, devices, tracers and other people's code."""

import io
import pickle
import threading
from pathlib import Path

import pytest
import streaming_flights
import torch
from torch import nn

import leanstep
from leanstep import optim
from leanstep.nn import DynamicEmbedding, DynamicEmbeddingBag
from tests.nn.helpers import IDS, WIDTH, loss_of, read, starts, step, stream, table_of

SAVED = Path(__file__).parent / "format-1.pt"
LIMITS = {"max_rows": 30, "min_count": 2, "max_idle": 12}


def fresh(bits=32, **options):
    table = table_of(**LIMITS | options)
    return table, optim.AdamW(table.parameters(), lr=0.05, state_bits=bits)


def trained(table, optimizer, steps=20, start=0):
    for places in stream(steps, start=start):
        step(table, optimizer, IDS[places])
    return table, optimizer


def stored(table, optimizer):
    file = io.BytesIO()
    torch.save({"table": table.state_dict(), "optimizer": optimizer.state_dict()}, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same(one, other, atol=0.0):
    assert torch.equal(one.ids(), other.ids())
    torch.testing.assert_close(read(one, IDS), read(other, IDS), rtol=0, atol=atol)


@pytest.mark.parametrize("order", [("table", "optimizer"), ("optimizer", "table")])
@pytest.mark.parametrize("used", [False, True])
def test_a_run_resumes_exactly(order, used):
    first = trained(*fresh())
    first[0].remove(IDS[:3])
    saved = stored(*first)
    assert len(saved["table"]["rows"]) == first[0].num_embeddings
    assert len(saved["optimizer"]["state"][0]["exp_avg"]) == first[0].num_embeddings
    second = trained(*fresh(), steps=30 * used, start=10)
    for name in order:
        second[name == "optimizer"].load_state_dict(saved[name])
    assert_same(trained(*first, start=20)[0], trained(*second, start=20)[0])


@pytest.mark.parametrize("bits", [16, 8])
def test_narrow_state_resumes_exactly(bits):
    options = {"max_idle": None, "dtype": torch.bfloat16}
    first, second = trained(*fresh(bits, **options)), fresh(bits, **options)
    saved = stored(*first)
    second[0].load_state_dict(saved["table"])
    second[1].load_state_dict(saved["optimizer"])
    assert_same(trained(*first, start=20)[0], trained(*second, start=20)[0])


def test_the_saved_sample_loads():
    saved, (table, optimizer) = torch.load(SAVED, weights_only=True), fresh(seed=None)
    table.load_state_dict(saved["table"])
    optimizer.load_state_dict(saved["optimizer"])
    expected = trained(*trained(*fresh()), start=20)[0]
    assert_same(trained(table, optimizer, start=20)[0], expected, atol=1e-8)


def test_a_smaller_table_keeps_the_most_recent():
    large, (small, optimizer) = fresh(min_count=1), fresh(max_rows=2)
    for id in range(5):
        step(*large, [id])
    saved = stored(*large)
    small.load_state_dict(saved["table"])
    optimizer.load_state_dict(saved["optimizer"])
    assert small.ids().tolist() == [3, 4]
    step(small, optimizer, [3])
    step(*large, [3])
    assert torch.equal(read(small, [3, 4]), read(large[0], [3, 4]))


def test_a_table_that_admits_at_once_drops_saved_counts():
    patient, table = table_of(min_count=3), table_of()
    patient(IDS[:2])
    table.load_state_dict(patient.state_dict())
    table(IDS[:1])
    patient.load_state_dict(table.state_dict())  # No id is listed as both admitted and waiting.
    assert_same(patient, table)


def test_pretrained_rows():
    table, rows = table_of(), torch.randn(4, WIDTH)
    result = table.load_state_dict({"ids": IDS[:4], "weight": rows}, strict=False)
    assert result.missing_keys == ["last_used", "clock", "waiting"]
    assert torch.equal(table(IDS[:4]), rows.double())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.update(weight=s.pop("rows")), "needs both"),
        (lambda s: s.update(row_ids=s["row_ids"].float()), "int64"),
        (lambda s: s.update(rows=s["rows"][:, :2]), "shape"),
        (lambda s: s.update(last_used=s["last_used"][1:]), "shape"),
        (lambda s: s.update(waiting=s["waiting"].flatten()), "shape"),
        (lambda s: s["row_ids"][:2].fill_(5), "listed twice"),
        (lambda s: s["waiting"][:, 1].fill_(-5), "count of -5"),
        (lambda s: s["last_used"].zero_(), "times of last use"),
        (lambda s: s["start"].fill_(7), "no distribution"),
        (lambda s: s["clock"].fill_(3), "times of last use"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(damage, message):
    table, saved = trained(*fresh(), steps=5)[0], trained(*fresh())[0].state_dict()
    before = table.state_dict()
    damage(saved)
    with pytest.raises(RuntimeError, match=message):
        table.load_state_dict(saved)
    torch.testing.assert_close(table.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.pop("ids"),
        lambda entry: entry.update(ids=entry["ids"][1:]),
        lambda entry: entry["ids"].fill_(1),
    ],
)
def test_damaged_optimizer_state_is_refused(damage):
    table, optimizer = trained(*fresh())
    saved = stored(table, optimizer)["optimizer"]
    damage(saved["state"][0])
    with pytest.raises(ValueError, match="Nothing was changed"):
        optimizer.load_state_dict(saved)


def test_a_pickle_trains_on():
    first = trained(*fresh())
    second = pickle.loads(pickle.dumps(first))
    assert_same(trained(*first, start=20)[0], trained(*second, start=20)[0])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.uint64])
def test_ids_of_any_shape_and_integer_type(shape, dtype):
    table, optimizer = fresh()
    ids = torch.randint(9, (*shape, 2)).to(dtype)[..., 0]
    for _ in range(2):
        step(table, optimizer, ids)
    assert read(table, ids).shape == (*shape, WIDTH)
    assert table.ids().tolist() == ids.long().unique().tolist()


@pytest.mark.parametrize("bad", [torch.ones(2), torch.tensor([True]), [1], "a", None])
def test_other_ids_are_refused(bad):
    table = table_of()
    for call in (table, table.remove, table.prefetch, table_of(DynamicEmbeddingBag)):
        with pytest.raises(TypeError, match="tensor of integers"):
            call(bad)


@pytest.mark.parametrize("offsets", [None, [1], [0, 5], [0, 2, 1], [0.0]])
def test_bad_bags_admit_nothing(offsets):
    table = table_of(DynamicEmbeddingBag)
    with pytest.raises(ValueError, match="offsets"):
        table(IDS[:3], offsets and torch.tensor(offsets))
    assert table.num_embeddings == 0


@pytest.mark.parametrize(
    "options",
    [
        {"max_rows": 0},
        {"max_rows": 1e6},
        {"min_count": 0},
        {"max_idle": 0},
        {"std": -1},
        {"std": float("nan")},
        {"seed": 0.5},
        {"mode": "median"},
        {"dtype": torch.int8},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match="DynamicEmbeddingBag: "):
        DynamicEmbeddingBag(4, **options)


@pytest.mark.parametrize("device", ["meta", *["cuda"] * torch.cuda.is_available()])
def test_the_table_stays_on_the_host(device):
    with torch.device(device):
        made_there = DynamicEmbedding(WIDTH, seed=0)
        assert made_there(IDS).device.type == device
    table = nn.Sequential(DynamicEmbedding(WIDTH, seed=0)).to(device).half()[0]
    rows = table(IDS)
    assert (rows.device.type, rows.dtype) == (device, torch.float16)
    assert table.weight.is_cpu
    assert made_there.weight.is_cpu
    assert table.to_empty(device="cpu")(IDS).equal(starts(IDS, dtype=torch.float16))


def test_unknown_ids_read_zeros_after_an_initializer():
    table, optimizer = trained(*fresh())
    nn.init.normal_(table.weight)
    assert not read(table, [12345]).any()
    table.weight.data.fill_(1)
    step(table, optimizer, IDS[:9])
    assert not table(torch.tensor([12345])).any()


def test_a_replaced_or_shared_weight_is_refused():
    table = trained(*fresh())[0]
    with pytest.raises(RuntimeError, match="shared between processes"):
        table.share_memory()
    table.weight.data = table.weight.data[:2]
    with pytest.raises(RuntimeError, match="replaced, moved or resized"):
        table(IDS)
    table.weight = nn.Parameter(torch.zeros(1000, WIDTH))
    with pytest.raises(RuntimeError, match="replaced, moved or resized"):
        table(IDS)


def test_torch_s_sgd_trains_it_and_counts_steps():
    table = table_of(max_idle=1)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    for id in (1, 2, 3):
        step(table, optimizer, [id])
    assert table.ids().tolist() == [2, 3]
    start = starts(torch.tensor([3])).requires_grad_()
    loss_of(start).backward()
    torch.testing.assert_close(read(table, [3]), start - 0.1 * start.grad)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "SparseAdam"])
def test_an_optimizer_whose_state_can_t_follow_is_refused(name):
    table, other = table_of(), nn.Parameter(torch.ones(()))
    options = {"momentum": 0.9} if name == "SGD" else {}
    optimizer = getattr(torch.optim, name)([other, table.weight], **options)
    (table(IDS) * other).sum().backward()
    with pytest.raises(RuntimeError, match=r"leanstep\.optim. Nothing was updated"):
        optimizer.step()
    assert other == 1
    assert read(table, IDS).equal(starts(IDS))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, at any graph break
def test_compile_works():
    plain, compiled = fresh(), fresh()
    loss = torch.compile(lambda ids: loss_of(compiled[0](ids + 0)), backend="aot_eager")
    for places in stream(20):
        step(*plain, IDS[places])
        compiled[1].zero_grad()
        loss(IDS[places]).backward()
        compiled[1].step()
    assert_same(plain[0], compiled[0], atol=1e-12)


@pytest.mark.parametrize("symbolic", [False, True])
def test_trace_refuses(symbolic):
    table, optimizer = fresh(min_count=1)
    with pytest.raises(RuntimeError, match="dynamic table can't be traced"):
        leanstep.trace(lambda ids: step(table, optimizer, ids), symbolic=symbolic)(IDS[:4])
    assert table.num_embeddings == 0
    step(table, optimizer, IDS[:4])


def test_a_reader_never_sees_another_id_s_row():
    table, done, seen = table_of(max_rows=40), threading.Event(), []
    optimizer, expected = optim.AdamW(table.parameters(), lr=0), starts(IDS)

    def serve():
        while not done.is_set():
            rows = read(table, IDS)
            seen.append(bool(((rows == expected).all(1) | (rows == 0).all(1)).all()))

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        trained(table, optimizer, steps=60)
    finally:
        done.set()
        thread.join()
    assert seen
    assert all(seen)


def test_the_example_learns(capsys):
    streaming_flights.main(["--flights", "8000", "--rows", "2048"])
    lines = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    (hashed, dynamic, *_) = (float(line[-1].rstrip(" |")) for line in lines)
    assert lines[0][1] == lines[1][1] == "2,048"
    assert dynamic < hashed
