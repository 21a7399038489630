"""Reads under torch.compile are current too."""

import pytest
import torch
import torch.nn.functional as F

import leanstep
from leanstep.testing import assert_close
from tests.tables.test_reads import ids
from tests.twins import Twins


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("module", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_a_compiled_model_reads_current_rows_in_one_graph(module, compiler):
    torch.compiler.reset()
    twins = Twins(module=module)
    model = torch.compile(twins.ours, fullgraph=True, backend=compiler)
    for _ in range(10):
        twins.step(forward=model)
    assert twins.rows_behind() > 15
    twins.check()


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_transforms_and_aliases_compile():
    torch.compiler.reset()
    twins = Twins().train()
    slopes = torch.func.vmap(torch.func.grad(torch.sin))
    whole = torch.compile(lambda x: slopes(x), fullgraph=True, backend="eager")
    assert_close(whole(torch.zeros(3)), torch.ones(3))
    read = torch.compile(lambda weight: weight.data + 0, backend="eager")
    assert_close(read(twins.ours.weight), twins.dense.weight.data)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_a_lookup_can_be_compiled_while_rows_are_behind():
    torch.compiler.reset()
    twins = Twins()
    read = torch.compile(lambda rows: twins.ours(rows) + 1, fullgraph=True)
    for _ in range(2):  # A graph's first run is watched by torch, and may cost a sweep.
        twins.train(3)
        with torch.no_grad():
            assert_close(read(ids(1, 9, 20)), twins.dense(ids(1, 9, 20)) + 1)
    assert twins.rows_behind() > 15


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_code_compiled_before_rows_fell_behind_reads_current_rows():
    """A dense lookup becomes C++ that reads the table's memory."""
    torch.compiler.reset()
    twins = Twins()
    read = torch.compile(lambda: F.embedding(ids(1, 9, 20), twins.ours.weight) + 1)
    for steps in (0, 0, 0, 5, 5):
        twins.train(steps)
        with torch.no_grad():
            assert_close(read(), twins.dense(ids(1, 9, 20)) + 1)


COMPILED_READS = {
    "transpose": lambda w: w.T * 2,
    "data": lambda w: w.data * 2,
    "detach": lambda w: w.detach() * 2,
    "operator": lambda w: 2 * w,
    "list": lambda w: torch.stack([w, w]),
    "index": lambda w: w[ids(1, 9, 20)],
    "gather": lambda w: leanstep.gather(w, ids(1, 9, 20)),
    "bag": lambda w: F.embedding_bag(ids(1, 9, 20)[None], w),
    "by name": lambda w: F.embedding(input=ids(1, 9, 20), weight=w),
    "max_norm": lambda w: F.embedding(ids(1, 9, 20), w, max_norm=1.0),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("name", COMPILED_READS)
def test_any_compiled_read_is_current_beside_a_compiled_step(name):
    torch.compiler.reset()
    twins = Twins()
    read = torch.compile(lambda: COMPILED_READS[name](twins.ours.weight), backend="aot_eager")
    twins.opt.step = torch.compile(twins.opt.step, backend="aot_eager")
    for _ in range(3):
        with torch.no_grad():
            assert_close(read(), COMPILED_READS[name](twins.dense.weight))
        twins.train(3)
