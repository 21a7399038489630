"""PyKEEN trains a model with our two edits as it trains the dense one."""

import pytest
import torch

import leanstep
from tests.models import twins
from tests.models.twins import ROWS, assert_same_training, count_sweeps, weights

pytestmark = twins.ONLY_OUR_WARNINGS


def model_and_triples(name):
    pytest.importorskip("pykeen")
    from pykeen import models, triples

    mapped = twins.ids(64, 3)
    mapped[:, 1] %= 3
    factory = triples.CoreTriplesFactory.create(mapped, num_entities=ROWS, num_relations=3)
    return getattr(models, name)(triples_factory=factory, embedding_dim=16, random_seed=0), factory


def train(name, module, epochs=2, **options):
    model, factory = model_and_triples(name)
    from pykeen.training import SLCWATrainingLoop

    loop = SLCWATrainingLoop(
        model=leanstep.sparsify(model) if module is leanstep.optim else model,
        triples_factory=factory,
        optimizer=module.Adam,
        optimizer_kwargs={"lr": 0.01, "eps": 1e-5},
    )
    loop.train(factory, epochs, 16, use_tqdm=False, **options)
    return loop


def test_it_trains_saves_and_resumes(tmp_path):
    start = weights(model_and_triples("ComplEx")[0])
    dense, ours = train("ComplEx", torch.optim), train("ComplEx", leanstep.optim)
    assert count_sweeps(ours.optimizer, max(ours.model.parameters(), key=len)) == 0
    assert_same_training(start, weights(ours.model), weights(dense.model), 1e-3)

    def in_two_runs(module):
        where = {"checkpoint_directory": tmp_path, "checkpoint_name": module.__name__}
        train("ComplEx", module, 1, **where)
        return weights(train("ComplEx", module, 2, **where).model)

    assert_same_training(start, in_two_runs(leanstep.optim), in_two_runs(torch.optim), 1e-3)


def test_a_constraint_on_every_row_is_named_and_still_right():
    start = weights(model_and_triples("TransE")[0])
    with pytest.warns(leanstep.DenseCostWarning, match="after every step"):
        ours = train("TransE", leanstep.optim)
    dense = train("TransE", torch.optim)
    assert_same_training(start, weights(ours.model), weights(dense.model), 1e-3)


def test_its_registry_of_optimizers_holds_only_torchs():
    """PyKEEN builds this on import. Every one of our classes exists by now, and one more."""
    resolver = pytest.importorskip("class_resolver")

    class Adam(leanstep.optim.Adam):
        pass

    registry = resolver.ClassResolver.from_subclasses(
        torch.optim.Optimizer, default=torch.optim.Adam, base_as_suffix=False
    )
    assert registry.lookup("adam") is torch.optim.Adam
    assert registry.lookup(Adam) is Adam
