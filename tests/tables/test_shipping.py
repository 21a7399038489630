"""TorchScript, other tensor classes, and buffers that are filled again."""

import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from leanstep import optim
from leanstep.testing import assert_close
from tests.twins import ADAMW, Twins

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit.:DeprecationWarning", "ignore:`torch.jit.:FutureWarning"
)

EVERY_ID = torch.arange(30)


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    file.seek(0)
    return torch.jit.load(file)


SCRIPTS = {
    "script": lambda m: torch.jit.script(m),
    "script of a parent": lambda m: torch.jit.script(nn.Sequential(nn.Sequential(m))),
    "trace": lambda m: torch.jit.trace(m, EVERY_ID[:2]),
    "frozen": lambda m: torch.jit.freeze(torch.jit.script(m.eval())),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_scripted_model_ships_current_rows(name):
    twins = Twins().train()
    assert_close(reloaded(SCRIPTS[name](twins.ours))(EVERY_ID), twins.dense(EVERY_ID))


def assigned(weight):
    other = nn.Parameter(torch.zeros(()).double())
    other.data = weight
    return other


class Holder(nn.Module):
    def __init__(self, tensor):
        super().__init__()
        self.tensor = tensor

    def forward(self):
        return self.tensor + 0


UNANNOUNCED = {
    "data": assigned,
    "vmap": torch.func.vmap(torch.sin),
    "grad": torch.func.grad(lambda weight: weight.square().sum()),
    "functionalize": torch.func.functionalize(torch.sin),
    "scripted function": torch.jit.CompilationUnit("def f(weight): return weight + 0\n").f,
    "scripted attribute": lambda weight: torch.jit.script(Holder(weight))(),
}


@pytest.mark.parametrize("kept", [False, True], ids=["parameter", "alias"])
@pytest.mark.parametrize("name", UNANNOUNCED)
def test_a_reader_that_asks_no_class_gets_current_rows(name, kept):
    twins = Twins()
    ours, dense = (m.weight.data if kept else m.weight for m, _ in twins.sides)
    assert twins.train().rows_behind() > 15
    assert_close(UNANNOUNCED[name](ours), UNANNOUNCED[name](dense))


def test_ids_of_a_bare_subclass_keep_their_class_and_sparse_cost():
    class Ids(torch.Tensor):
        pass

    twins = Twins().train()
    ours = twins.ours(EVERY_ID.as_subclass(Ids))
    assert type(ours) is Ids
    assert_close(ours.as_subclass(torch.Tensor), twins.dense(EVERY_ID))
    assert twins.rows_behind() > 15


def test_an_exported_program_has_current_rows():
    twins = Twins().train()
    program = torch.export.export(twins.ours, (EVERY_ID,))
    assert_close(program.module()(EVERY_ID), twins.dense(EVERY_ID))


@pytest.mark.parametrize("steps_before", [0, 5])
def test_a_script_that_is_kept_through_training_stays_current(steps_before):
    twins = Twins().train(steps_before)
    script = torch.jit.script(twins.ours)
    with pytest.warns(leanstep.DenseCostWarning, match="a TorchScript module"):
        twins.train()
    assert_close(reloaded(script).weight, twins.dense.weight)
    del script
    gc.collect()
    assert twins.train().rows_behind() > 15


def test_flush_needs_no_optimizer_and_frees_the_moments():
    twins = Twins().train()
    moment = weakref.ref(twins.opt.state[twins.ours.weight]["exp_avg"].untyped_storage())
    twins.train(3)
    del twins.opt
    gc.collect()
    assert twins.rows_behind() > 15
    assert moment() is not None
    leanstep.flush(twins.ours)
    assert not twins.rows_behind()
    assert moment() is None
    assert type(twins.ours.weight) is nn.Parameter


@pytest.mark.parametrize("target", [lambda t: t.opt, lambda t: t.ours.weight])
def test_flush_takes_an_optimizer_or_a_tensor(target):
    twins = Twins().train()
    leanstep.flush(target(twins))
    assert not twins.rows_behind()
    with pytest.raises(TypeError, match="got a generator"):
        leanstep.flush(twins.ours.parameters())


@pytest.mark.parametrize("module", [nn.Embedding, nn.EmbeddingBag])
def test_jagged_ids_get_current_rows_at_sparse_cost(module):
    twins = Twins(module=module).train()
    ids = torch.nested.nested_tensor([EVERY_ID[:2], EVERY_ID[2:5]], layout=torch.jagged)
    with torch.no_grad():
        ours, dense = twins.ours(ids), twins.dense(ids)
    assert_close(*(out.values() if out.is_nested else out for out in (ours, dense)))
    assert twins.rows_behind() > 15


def test_a_class_that_switches_every_other_off_gets_current_rows():
    twins = Twins().train()

    class Blinkered(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})

    class Plain(torch.Tensor):
        pass

    ones = torch.ones(1, 5).double()
    for cls in (Blinkered, Plain):
        for read, first in ((F.embedding, EVERY_ID), (F.linear, ones)):
            twins.train(4)
            with torch.no_grad():
                ours = read(first.as_subclass(cls), twins.ours.weight).as_subclass(torch.Tensor)
                assert_close(ours, read(first, twins.dense.weight))


@pytest.mark.parametrize("options", [{}, {"lazy": True}], ids=str)
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("module", [nn.Embedding, nn.EmbeddingBag])
def test_a_buffer_of_ids_may_be_filled_again(module, checkpoints, options):
    """The twin is given new ids each time, and takes no checkpoints."""
    tables = [module(30, 5, sparse=True, dtype=torch.float64) for _ in range(2)]
    tables[0].load_state_dict(tables[1].state_dict())
    opts, buffer = [ADAMW(t.parameters(), **options) for t in tables], torch.zeros(4, 1).long()
    for step in range(6):
        for _ in range(2):
            tables[0](buffer.random_(30)).square().sum().backward()
            tables[1](buffer.clone()).square().sum().backward()
        buffer.zero_()
        for opt in opts:
            opt.step()
            opt.zero_grad()
        if checkpoints and step % 2:
            tables[0].state_dict()
    assert_close(tables[0].weight, tables[1].weight)


def test_a_buffer_may_be_filled_again_after_dense_gradients():
    twins, buffer = Twins(), torch.tensor([1, 2])
    for module, opt in twins.sides:
        module.weight.square().sum().backward()
        opt.step(), opt.zero_grad()
        module(buffer.fill_(3)).sum().backward()
        buffer.zero_()
        opt.step()
    twins.check()


def test_tables_that_are_added_get_gradients_of_their_own():
    """Autograd hands both the same upstream tensor, and clipping scales each in place."""
    pair = [Twins(), Twins()]
    for side, clip in (("ours", optim.clip_grad_norm_), ("dense", nn.utils.clip_grad_norm_)):
        first, second = (getattr(twins, side) for twins in pair)
        (first(EVERY_ID[:3]) + second(EVERY_ID[3:6])).square().sum().backward()
        clip([first.weight, second.weight], 0.1)
    for twins in pair:
        assert_close(twins.ours.weight.grad.to_dense(), twins.dense.weight.grad)
