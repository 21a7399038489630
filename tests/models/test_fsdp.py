"""Every optimizer steps DTensor parameters as it steps whole ones."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import leanstep
from leanstep import _backends, optim
from tests.optimizers import EVERY_OPTIMIZER, VARIANTS


def models(dtype=torch.float64, mesh=None):
    """A model and its sharded copy. The rows divide unevenly, and a rank has none of the last."""
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(64, 65), nn.Tanh(), nn.Linear(65, 1)).to(dtype)
    return whole, fully_shard(copy.deepcopy(whole), mesh=mesh or init_device_mesh("cpu", (2,)))


def train(model, opt, steps, between=lambda model: None):
    results = []
    for step in steps:
        x = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
        opt.zero_grad()
        (model(x.to(model[0].weight.dtype)) - 1).square().mean().backward()
        results.append(between(model))
        opt.step()
    return results


def weights(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def flat(model):
    return torch.cat([p.detach().flatten() for p in weights(model)]).double()


def every_optimizer():
    for config in EVERY_OPTIMIZER + VARIANTS:
        pair = models()
        for model in pair:
            train(model, opt := config(model.parameters()), range(3))
        torch.testing.assert_close(*map(weights, pair), rtol=0, atol=1e-10, msg=str(config))
        assert {binding.dense for binding in opt._planner.bindings.values()} == {_backends.cpu}


def test_every_optimizer_matches_one_process(ranks):
    ranks(2, every_optimizer)


def every_optimizer_in(dtype):
    """Given the same gradient, a step differs from that in float64 only by its last rounding."""
    for config in EVERY_OPTIMIZER:
        exact, model = models(dtype)
        exact, start = exact.double(), flat(model)
        train(model, config(model.parameters()), range(1))
        for param, sharded in zip(exact.parameters(), model.parameters(), strict=True):
            param.grad = sharded.grad.full_tensor().double()
        config(exact.parameters()).step()
        last_place = torch.finfo(dtype).eps
        torch.testing.assert_close(flat(model), flat(exact), rtol=last_place, atol=1e-7)
        assert not torch.allclose(start, flat(exact), rtol=last_place, atol=1e-7), config


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_optimizer_steps_in_half_precision(dtype, ranks):
    ranks(2, every_optimizer_in, dtype)


def narrow_formats():
    """Rounding is random, so the distance travelled is compared with that in float64."""
    exact = models()[0]
    start = flat(exact)
    train(exact, torch.optim.AdamW(exact.parameters(), lr=0.01, eps=1e-3), range(4))
    end = flat(exact)
    for dtype, bits, key, stored in [
        (torch.bfloat16, 32, "exp_avg", torch.float32),
        (torch.float16, 32, "exp_avg", torch.float32),
        (torch.float32, 16, "exp_avg", torch.bfloat16),
        (torch.float32, 8, "exp_avg_codes", torch.uint8),
    ]:
        model = models(dtype)[1]
        opt = optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, state_bits=bits)
        train(model, opt, range(4))
        found = flat(model)
        assert (found - end).norm() < 0.1 * (start - end).norm(), (dtype, bits)
        state = opt.state[model[0].weight][key]
        assert (type(state), state.dtype, state.shape) == (DTensor, stored, (65, 64))


def test_half_precision_and_narrow_state(ranks):
    ranks(2, narrow_formats)


def resume(directory):
    for number, (make, dtype) in enumerate(
        [
            (lambda params: optim.AdamW(params, state_bits=8), torch.bfloat16),
            (optim.RowWiseAdam, torch.float32),
            (optim.SmartDecayAdam, torch.float32),
            (optim.Storm, torch.float32),
        ]
    ):
        first = models(dtype)[1]
        train(first, opt := make(first.parameters()), range(2))
        path = directory / str(number)
        saved = {"model": first.state_dict(), "opt": get_optimizer_state_dict(first, opt)}
        dcp.save(saved, checkpoint_id=path)
        options = StateDictOptions(full_state_dict=True)
        gathered = copy.deepcopy(get_optimizer_state_dict(first, opt, options=options))
        train(first, opt, range(2, 4))
        for whole in (False, True):
            second = models(dtype)[1]
            opt = make(second.parameters())
            saved = {"model": second.state_dict(), "opt": get_optimizer_state_dict(second, opt)}
            dcp.load(saved, checkpoint_id=path)
            second.load_state_dict(saved["model"])
            state = gathered if whole else saved["opt"]
            set_optimizer_state_dict(second, opt, state, options=options if whole else None)
            train(second, opt, range(2, 4))
            torch.testing.assert_close(weights(second), weights(first), rtol=0, atol=0)


def test_torchs_checkpoints_resume_exactly(ranks, tmp_path):
    ranks(2, resume, tmp_path)


def clipping():
    # On the second mesh each rank has a replica, whose norm must not count twice.
    names = ("replicas", "shards")
    for mesh in (None, init_device_mesh("cpu", (2, 1), mesh_dim_names=names)):
        for order in (2.0, float("inf")):
            runs = []
            for model, module in zip(models(mesh=mesh), (nn.utils, optim), strict=True):

                def clip(model, module=module, order=order):
                    norm = module.clip_grad_norm_(model.parameters(), 0.1, order)
                    module.clip_grad_value_(model.parameters(), 0.002)
                    return norm

                norms = train(model, optim.Storm(model.parameters()), range(3), clip)
                runs.append((norms, weights(model)))
            torch.testing.assert_close(*runs, rtol=0, atol=1e-10)


def test_norms_are_taken_over_all_shards(ranks):
    ranks(2, clipping)


def tensor_parallel():
    mesh = init_device_mesh("cpu", (2,))
    for placement in (Replicate(), Shard(1)):
        for cls in (optim.AdamW, optim.Storm, optim.SmartDecayAdam):
            torch.manual_seed(0)
            whole = nn.Parameter(torch.randn(5, 3, dtype=torch.float64))
            spread = nn.Parameter(distribute_tensor(whole.detach().clone(), mesh, [placement]))
            opts = cls([whole], lr=0.1), cls([spread], lr=0.1)
            for halves in torch.randn(3, 2, 5, 3, dtype=torch.float64):
                whole.grad = halves.sum(0)
                spread.grad = DTensor.from_local(halves[mesh.get_rank()], mesh, [Partial()])
                opts[0].step(), opts[1].step()
                spread._local_tensor = spread._local_tensor.clone()  # FSDP2 does this at times.
            torch.testing.assert_close(spread.full_tensor(), whole, rtol=0, atol=1e-12)
    with pytest.raises(ValueError, match="rows cut between ranks"):
        optim.RowWiseAdagrad([spread])


def test_other_placements_and_gradients_that_are_not_yet_summed(ranks):
    ranks(2, tensor_parallel)


def sharded_after_the_optimizer_was_made():
    """As Accelerate does it. The model's owner has also called `sparsify`."""
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Embedding(25_001, 16), nn.Linear(16, 1)).double()
    model = leanstep.sparsify(copy.deepcopy(whole))
    theirs, ours = torch.optim.AdamW(whole.parameters()), optim.AdamW(model.parameters())
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    ours.param_groups[0]["params"] = list(model.parameters())
    for ids in torch.randint(25_001, (3, 8)):
        theirs.zero_grad(), ours.zero_grad()
        whole(ids).square().sum().backward()
        with pytest.warns(leanstep.DenseCostWarning, match="FSDP2.*ShardedEmbedding"):
            model(ids).square().sum().backward()
        theirs.step(), ours.step()
    torch.testing.assert_close(weights(model), weights(whole), rtol=0, atol=1e-10)
    assert list(ours.state_dict()["state"]) == [0, 1, 2]


def test_a_sparse_table_and_an_optimizer_survive_sharding(ranks):
    ranks(2, sharded_after_the_optimizer_was_made)
