import gc
import weakref

import pytest
import torch
from torch import nn

from leanstep import GradManager, gather, optim


def parameter(*values):
    return nn.Parameter(torch.tensor(values))


def test_only_attached_tensors_get_gradients_and_they_accumulate():
    a, b, c, unused = (parameter(v) for v in (2.0, 3.0, 5.0, 7.0))
    gm = GradManager()
    assert gm.attach(a).attach(iter([b, unused])) is gm
    for _ in range(2):
        with gm:
            gm.backward(a * b * c)
    assert (a.grad.item(), b.grad.item(), c.grad, unused.grad) == (30, 20, None, None)


def test_callbacks_apply_in_order_to_the_new_gradient_alone():
    a, b = parameter(1.0), parameter(1.0)
    gm = GradManager().attach([a, b], [lambda t, g: g + 1, lambda t, g: g * 10])
    gm.attach(a, lambda t, g: g + t)
    for _ in range(2):
        with gm:
            gm.backward(2 * (a + b))
    assert (a.grad.item(), b.grad.item()) == (62, 60)


def test_a_callback_that_returns_a_kept_tensor_does_not_give_it_away():
    a, kept = parameter(1.0), torch.ones(1)
    gm = GradManager().attach(a, lambda t, g: kept)
    for _ in range(3):
        with gm:
            gm.backward(a * 5)
    assert (a.grad.item(), kept.item()) == (3, 1)


@pytest.mark.parametrize("callback", [None, lambda t, g: g * 1, lambda t, g: g.coalesce()])
def test_sparse_gradients_stay_sparse_and_train_as_dense_adamw(callback):
    table = nn.Parameter(torch.randn(20, 3, dtype=torch.float64))
    dense = nn.Parameter(table.detach().clone())
    ours, theirs = optim.AdamW([table], lr=0.1), torch.optim.AdamW([dense], lr=0.1)
    gm = GradManager().attach(table, callback)
    for ids in torch.randint(20, (15, 4)):
        ours.clear_grad()
        with gm:
            gm.backward(gather(table, ids).sin().sum())
        assert table.grad.is_sparse
        ours.step()
        theirs.zero_grad()
        dense[ids].sin().sum().backward()
        theirs.step()
    torch.testing.assert_close(table, dense, rtol=0, atol=1e-9)


def test_several_outputs_with_their_gradients():
    x = torch.tensor([1.0, 2.0])
    gm = GradManager().attach(x)
    gm.record()
    gm.backward([x * x, x.sum()], [torch.tensor([1.0, 10.0]), None])
    assert x.grad.tolist() == [3, 41]


@pytest.mark.parametrize("callback", [None, lambda t, g: g * 1])
def test_an_intermediate_can_be_attached(callback):
    a = parameter(3.0)
    with GradManager().attach(a) as gm:
        gm.attach(middle := a * 2, callback)
        gm.backward(middle * middle)
    assert (middle.grad.item(), a.grad.item()) == (12, 24)


def test_a_frozen_parameter_stays_frozen_until_thawed():
    a, b = parameter(1.0), parameter(1.0).requires_grad_(False)
    gm = GradManager().attach([a, b])
    with gm:
        gm.backward(a * b)
    assert b.grad is None
    b.requires_grad_()
    with gm:
        gm.backward(a * b)
    assert b.grad.item() == 1


def test_tensors_are_held_weakly():
    a, b = parameter(1.0), parameter(1.0)
    gm, reference = GradManager().attach([a, b], lambda t, g: g), weakref.ref(b)
    del b
    gc.collect()
    assert reference() is None
    with gm:
        gm.backward(a * 2)
    assert a.grad.item() == 2


def test_the_life_of_a_recording():
    a = parameter(1.0)
    gm = GradManager().attach(a)
    with pytest.raises(RuntimeError, match="nothing is being recorded"):
        gm.backward(a * a)
    with torch.no_grad():
        gm.record()
        with pytest.raises(RuntimeError, match="recording already"):
            gm.record()
        gm.backward(y := a * a)
        assert not torch.is_grad_enabled()
    with pytest.raises(RuntimeError, match="nothing is being recorded"):
        gm.backward(y)
    with gm, pytest.raises(RuntimeError, match="second time"):
        gm.backward(y)
    with pytest.raises(KeyError), gm:
        raise KeyError
    gm.record()
    gm.release()
    gm.release()
    assert a.grad.item() == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda gm, a: gm.attach(nn.Linear(1, 1)), TypeError, "model.parameters"),
        (lambda gm, a: gm.attach([a, torch.tensor([1])]), TypeError, "int64"),
        (lambda gm, a: gm.attach(None), TypeError, "NoneType"),
        (lambda gm, a: gm.attach(a, [3]), TypeError, "can't be called"),
        (lambda gm, a: gm.backward(a * 2), ValueError, "there is no dy"),
        (lambda gm, a: gm.backward(a * 2, torch.ones(3)), ValueError, r"shape \(3,\)"),
        (lambda gm, a: gm.backward([a, a], [a]), ValueError, "one gradient for each"),
        (lambda gm, a: gm.backward(1.0), TypeError, "float"),
        (lambda gm, a: gm.backward(a.detach().sum()), RuntimeError, "y requires no gradient"),
        (lambda gm, a: gm.attach(a, lambda t, g: None).backward(a.sum()), TypeError, "None"),
        (lambda gm, a: gm.attach(a, lambda t, g: g[:1]).backward(a.sum()), ValueError, r"\(1,\)"),
    ],
)
def test_bad_input_changes_no_gradient(call, error, message):
    a = parameter(1.0, 2.0)
    a.grad = torch.ones(2)
    with GradManager().attach(a) as gm, pytest.raises(error, match=message):
        call(gm, a)
    assert a.grad.tolist() == [1, 1]
