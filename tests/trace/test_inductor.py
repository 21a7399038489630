"""The real compiler, and doing without it."""

import inspect
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from leanstep import optim
from leanstep._torch import compiler
from leanstep._trace import inductor
from tests.trace import test_steps
from tests.trace.helpers import Recommender, batch, same_as_undecorated, snapshot, training_step

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")


@needs_compiler
def test_a_compiled_step_is_the_undecorated_one():
    def scenario(decorate):
        model = Recommender()
        model.twins = nn.ParameterList([torch.randn(6, 3), torch.randn(6, 3)])
        opt = optim.AdamW(model.parameters(), lr=0.05)

        @decorate
        def step(inputs, labels):
            opt.zero_grad()
            # The twins have one gradient, and clipping would scale it twice if they shared it.
            loss = F.cross_entropy(model(*inputs) + model.twins[0] + model.twins[1], labels)
            loss.backward()
            optim.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
            return loss

        return [step(*batch()) for _ in range(10)], snapshot(model)

    step = same_as_undecorated(scenario, True, captures=1, tolerance=1e-9)
    assert step.graph.count("def compiled") == 1


# Elsewhere FX stands in for Inductor, which takes seconds for each stretch.
SAMPLE = {
    "tied weights": lambda: test_steps.test_lookups("tied", True),
    "buffers": lambda: test_steps.test_torchs_layers(test_steps.spectral_norm, True),
    "memory": lambda: test_steps.test_gradients_accumulate_over_calls_and_share_no_memory(True),
}


@needs_compiler
@pytest.mark.filterwarnings("ignore::leanstep.DenseCostWarning")
@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_other_tests(name):
    SAMPLE[name]()


@needs_compiler
def test_a_bad_id_in_compiled_code_on_two_threads():
    table, threads = nn.Embedding(10, 64), torch.get_num_threads()
    step = leanstep.trace(symbolic=True)(
        lambda ids: table.weight.index_select(0, ids).sin().sum().backward()
    )
    torch.set_num_threads(2)
    try:
        for bad in (10, -1, 2**40):
            with pytest.raises(IndexError, match=f"index {bad} is out of range"):
                step(torch.full((4096,), bad))
    finally:
        torch.set_num_threads(threads)
    assert table.weight.grad is None
    step(torch.full((4096,), 3))
    expected = torch.zeros(10, 64).index_copy(0, torch.tensor([3]), 4096 * table.weight[3:4].cos())
    torch.testing.assert_close(table.weight.grad, expected, rtol=4096 * 2**-24, atol=0)
    replay = step._cache.entries[0].graph.program.run
    inner = inspect.getclosurevars(replay.__globals__["compiled"]).nonlocals["compiled"]
    assert inner.__module__ == compiler.__name__, "The generated code is no longer called bare."


@needs_compiler
def test_compiled_code_checks_the_strides_that_it_assumes(monkeypatch):
    attempts = []
    compile_graph = compiler.compile_graph
    monkeypatch.setattr(
        compiler, "compile_graph", lambda *args: attempts.append(args) or compile_graph(*args)
    )
    function, x = leanstep.trace(symbolic=True)(lambda x: x.sin().cos().exp() * 2), torch.ones(2, 2)
    torch.testing.assert_close(function(x), x.sin().cos().exp() * 2)
    assert len(attempts) == 1, "Inductor's C++ wrapper no longer builds."
    with pytest.raises((AssertionError, RuntimeError), match="stride"):
        function._cache.entries[0].graph.program.run(x.T)


@pytest.mark.parametrize("symbolic", [True], indirect=True)
def test_kernels_are_called_from_python_where_cpp_fails(symbolic, monkeypatch):
    def compile_graph(module, examples, options, bare):
        return 1 / 0 if options.get("cpp_wrapper") else module.forward

    monkeypatch.setattr(compiler, "compile_graph", compile_graph)
    function = leanstep.trace(symbolic=symbolic)(lambda x: x.abs().neg().add(1).sum())
    assert function(torch.ones(2)) == 0
    assert "def compiled" in function.graph


@needs_compiler
def test_an_operators_error_in_compiled_code_is_shown_or_can_be_found():
    function = leanstep.trace(symbolic=True)(lambda x: torch.histc(x.log() * 2 + 1, 4))
    with pytest.raises(RuntimeError, match=r"not finite|`enabled` set to False.*histc"):
        function(-torch.ones(8))
    function.enabled = False
    with pytest.raises(RuntimeError, match="not finite"):
        function(-torch.ones(8))


INDEXING = {
    "index": lambda x, ids: x[:, ids],
    "index_select": lambda x, ids: x.index_select(1, ids),
    "gather": lambda x, ids: x.gather(1, ids[None]),
    "scatter": lambda x, ids: x.scatter(1, ids[None], 1.0),
    "index_add": lambda x, ids: x.index_add(1, ids, x[:, :2]),
    "index_put": lambda x, ids: x.T.index_put([ids], x.sum()),
    "take": lambda x, ids: x[0].take(ids),
    "nll_loss": lambda x, ids: F.nll_loss(x, ids),
}


@pytest.mark.parametrize("symbolic", [True], indirect=True)
@pytest.mark.parametrize("name", INDEXING)
def test_compiled_code_takes_the_ids_that_eager_takes(name, symbolic):
    def function(x, ids):
        return INDEXING[name](x.sin().cos().exp(), ids)

    traced, x = leanstep.trace(symbolic=symbolic)(function), torch.randn(2, 5)
    for index in (-100, -6, -5, -1, 0, 4, 5):
        ids = torch.tensor([1, index])
        try:
            expected = function(x, ids)
        except (IndexError, RuntimeError):
            with pytest.raises(IndexError, match=f"trace: index {index} is out of range"):
                traced(x, ids)
        else:
            torch.testing.assert_close(traced(x, ids), expected)


@needs_compiler
def test_every_kind_of_indexing_in_kernels_that_python_calls(monkeypatch):
    def function(x, ids):
        return [index(x, each) for index, each in zip(INDEXING.values(), ids, strict=True)]

    monkeypatch.setattr(inductor, "_MOST_NODES_IN_CPP", 0)
    traced, x = leanstep.trace(symbolic=True)(function), torch.randn(2, 5)
    ids = [torch.tensor([1, 4]) for _ in INDEXING]
    torch.testing.assert_close(traced(x, ids), function(x, ids))
    for each in ids:
        each[1] = 2**40
        with pytest.raises(IndexError, match=f"index {2**40} is out of range"):
            traced(x, ids)
        each[1] = 4
    assert traced.graph.count("def compiled") == 1


def steps(decorate):
    model = Recommender()
    step = decorate(training_step(model, optim.AdamW(model.parameters())))
    return [step(*batch(size)) for size in (4, 5, 4)], snapshot(model)


def test_without_a_compiler_it_replays_and_says_so_once(monkeypatch):
    from torch._inductor import config

    monkeypatch.setattr(inductor._Told, "of_no_compiler", False)
    with config.patch({"cpp.cxx": ("no-such-compiler",)}):
        same_as_undecorated(steps, False)
        with pytest.warns(RuntimeWarning, match=r"needs a C\+\+ compiler") as caught:
            same_as_undecorated(steps, True)
    assert len(caught) == 1


def test_a_failure_of_the_compiler_is_a_warning(monkeypatch):
    monkeypatch.setattr(compiler, "has_cpp_compiler", lambda: True)
    monkeypatch.setattr(compiler, "compile_graph", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="could not compile.*ZeroDivisionError"):
        same_as_undecorated(steps, True)
