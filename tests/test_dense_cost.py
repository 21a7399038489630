"""What makes every step cost the whole table is named, and still gives the right weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from leanstep import optim
from leanstep.testing import assert_close
from tests.test_guard import ids
from tests.twins import ADAMW, Twins


def test_a_sweep_on_every_step_is_named_once():
    twins = Twins()

    def train():
        for _ in range(20):
            twins.step()
            twins.ours.weight.norm()

    with pytest.warns(leanstep.DenseCostWarning, match=r"Tensor\.norm.*\(30, 5\)") as caught:
        train()
    assert [warning.filename for warning in caught] == [__file__]
    twins.check()


def test_replacing_the_data_on_every_step_is_a_sweep_too():
    twins = Twins()

    def train():
        for _ in range(20):
            twins.step()
            twins.ours.weight.data = F.normalize(twins.ours.weight.data)

    with pytest.warns(leanstep.DenseCostWarning, match=r"Tensor\.data") as caught:
        train()
    assert len(caught) == 1


def test_occasional_and_deliberate_sweeps_pass_in_silence():
    twins = Twins()
    for _ in range(10):
        twins.train(2).ours.state_dict()
    for _ in range(10):
        twins.train(1).opt.flush()
    twins.check()


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("also_seen", [False, True])
def test_reads_that_pass_the_guard_by_fall_back_to_dense_cost(also_seen):
    twins = Twins()
    scripted = torch.jit.script(twins.ours)

    def forward(x):
        return torch.cat([scripted(x[:1]), twins.ours(x[1:])]) if also_seen else scripted(x)

    def train():
        for step in range(10):
            twins.step(torch.arange(4).view(2, 2) * 7 + step % 3, forward=forward)
            if step == 4:  # This takes the guard off, but not the suspicion.
                twins.ours.state_dict()

    with pytest.warns(leanstep.DenseCostWarning, match="TorchScript.*lazy=True"):
        train()
    assert twins.rows_behind() == 0


@pytest.mark.parametrize("second", ["sparse", "dense", "frozen"])
def test_parameters_in_the_same_memory_are_stepped_as_torch_steps_them(second, backend):
    def train(module, sparse):
        torch.manual_seed(0)
        vectors = torch.randn(30, 5, dtype=torch.float64)
        a = nn.Embedding.from_pretrained(vectors, freeze=False, sparse=sparse)
        b = nn.Embedding.from_pretrained(
            vectors, freeze=second == "frozen", sparse=sparse and second == "sparse"
        )
        opt = module.AdamW([a.weight, b.weight], lr=0.1)
        for batch in torch.randint(30, (8, 2, 3)):
            opt.zero_grad()
            (a(batch[0]) * b(batch[1])).sum().backward()
            opt.step()
        return vectors

    with pytest.warns(leanstep.DenseCostWarning, match="shares memory"):
        result = train(optim, sparse=True)
    assert_close(result, train(torch.optim, sparse=False))


def test_neighbours_in_one_buffer_are_not_taken_for_aliases():
    left, right = map(nn.Parameter, torch.ones(30, 10).split(5, dim=1))
    opt = ADAMW([left, right])
    for _ in range(2):
        opt.zero_grad()
        leanstep.gather(left, ids(1)).sum().backward()
        opt.step()
    assert type(left) is not nn.Parameter
    assert (right == 1).all()
