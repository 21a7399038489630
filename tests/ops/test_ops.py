import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leanstep import ops, testing
from tests import references
from tests.twins import Twins

SHAPES = st.sampled_from([(5,), (4, 1), (3, 19), (4, 2, 3)])
DTYPES = st.sampled_from([torch.float32, torch.float64])
ADAM = st.fixed_dictionaries(
    {},
    optional={
        "beta1": st.sampled_from([0.0, 0.5]),
        "beta2": st.just(0.9),
        "epsilon": st.just(1e-2),
    },
)
STORM = st.fixed_dictionaries({}, optional={"momentum": st.just(2.0), "beta": st.just(1.0)})


@st.composite
def calls(draw, name):
    """Draw the arguments of an operator."""
    shape, dtype = draw(SHAPES), draw(DTYPES)

    def tensor(shape, low=-1.0):
        return draw(testing.tensors(shape, dtype, low=low))

    ids = draw(testing.indices(shape[0], max_size=6))
    if len(ids) % 2 == 0 and draw(st.booleans()):
        ids = ids.view(2, len(ids) // 2)
    grad = tensor((*ids.shape, *shape[1:]) if "sparse" in name else shape)
    listed = [ids] if "sparse" in name else []
    lr, iteration = -draw(st.floats(0, 0.1)), draw(st.integers(0, 3000))
    if "storm" in name:
        return [tensor(shape), tensor(shape), tensor((1,), 0.0), grad, *listed, lr], draw(STORM)
    state = [tensor(shape), tensor(shape[:1] if "row_wise" in name else shape, 0.01)]
    options = draw(ADAM)
    if "smart" in name:
        seen = torch.randint(iteration + 1, draw(st.sampled_from([shape[:1], shape])))
        state.append(seen)
    else:
        options["output_grad"] = draw(st.booleans())
    return [tensor(shape), *state, *listed, grad, lr, iteration], options


@pytest.mark.parametrize("name", ops.__all__)
@given(data=st.data(), numpy=st.booleans())
def test_against_the_formulas(name, backend, data, numpy):
    args, options = data.draw(calls(name))
    if numpy:
        args = [arg.cpu().numpy() if isinstance(arg, torch.Tensor) else arg for arg in args]
    testing.check_operator(getattr(ops, name), getattr(references, name), args, options)


def arguments(**changes):
    p, m, v = np.ones((3, 4, 2), np.float32)
    base = {"param": p, "moment1": m, "moment2": v, "indices": np.array([0, 3])}
    return base | {"grad": np.ones((2, 2), np.float32), "lr": -0.1, "iteration": 0} | changes


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::-1].copy()[::-1],
        np.asfortranarray,
        lambda a: a.astype(">f4"),
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    ],
)
def test_arrays_of_any_layout_are_updated_in_place(view):
    expected = arguments()
    actual = {k: view(v) if np.ndim(v) == 2 else v for k, v in arguments().items()}
    actual |= {"lr": np.array([-0.1]), "iteration": torch.zeros(1, dtype=torch.int64)}
    read_only(actual["indices"])
    update = ops.sparse_adam(**actual, output_grad=True)
    assert isinstance(update, np.ndarray)
    testing.assert_close(update, ops.sparse_adam(**expected, output_grad=True))
    testing.assert_close(actual["param"].astype("f4"), expected["param"])


def test_interleaved_views_of_one_buffer_do_not_alias():
    packed, apart = torch.ones(4, 3), torch.ones(3, 4)
    ops.adam(*packed.unbind(1), torch.ones(4), -0.1, 0)
    ops.adam(*apart, torch.ones(4), -0.1, 0)
    testing.assert_close(packed.T, apart)
    assert (apart[0] < 1).all()


SHARED = np.ones((6, 2), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": np.array([0, 4])}, IndexError, "index 4 is out of range for a table of 4"),
        ({"indices": np.array([-1, 0])}, IndexError, "index -1"),
        ({"indices": np.array([0.0, 1.0])}, TypeError, "indices is float64"),
        ({"indices": [0, 1]}, TypeError, "indices must be a tensor or an ndarray"),
        ({"indices": None}, TypeError, "indices must be a tensor or an ndarray"),
        ({"grad": np.ones((3, 2), np.float32)}, ValueError, r"grad has shape \(3, 2\)"),
        ({"grad": np.ones((2, 2))}, TypeError, "grad is float64, but must be float32"),
        ({"grad": torch.ones(2, 2).to_sparse()}, TypeError, "grad is not dense"),
        ({"moment2": np.ones(4, np.float32)}, ValueError, "moment2 has shape"),
        ({"moment1": read_only(np.ones((4, 2), np.float32))}, ValueError, "read-only"),
        ({"moment1": torch.ones(1, 2).expand(4, 2)}, ValueError, "elements of moment1 share"),
        ({"moment1": torch.ones(4, 2, device="meta")}, ValueError, "moment1 is on meta"),
        ({"param": SHARED[:4], "moment2": SHARED[2:]}, ValueError, "param and moment2 share"),
        ({"param": SHARED[:4], "grad": torch.from_numpy(SHARED[3:5])}, ValueError, "and grad"),
        ({"lr": float("nan")}, ValueError, "lr=nan"),
        ({"lr": np.ones(2)}, ValueError, "lr must be a single number"),
        ({"iteration": -1}, ValueError, "iteration=-1"),
        ({"iteration": 0.5}, ValueError, "whole number"),
        ({"beta1": 1.0}, ValueError, "beta1=1.0"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(changes, error, message, backend):
    given = arguments(**changes)
    with pytest.raises(error, match=f"sparse_adam: .*{message}"):
        ops.sparse_adam(**given)
    assert (given["param"] == 1).all()
    assert (given["moment2"] == 1).all()


def test_smart_decay_refuses_to_go_back_in_time():
    given = arguments(last_seen=np.array([0, 0, 0, 9]))
    with pytest.raises(ValueError, match="last seen at t=9"):
        ops.smart_decay_sparse_adam(**given)
    assert (given["param"] == 1).all()


def test_an_operator_on_a_table_with_rows_behind():
    twins = Twins().train()
    version = twins.ours.weight._version
    for module in (twins.ours, twins.dense):
        ops.adam(module.weight, *torch.ones(3, 30, 5).double(), -0.1, 0)
    assert twins.ours.weight._version > version
    twins.train().check()
