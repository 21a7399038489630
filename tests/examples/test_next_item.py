import next_item
import pytest
import torch


@pytest.mark.parametrize("kind", [next_item.TwoTowers, next_item.Attention])
def test_the_average_is_dense_trainings(kind):
    data, results = next_item.load(items=5000, limit=8000), []
    for contender in (next_item.DENSE, next_item.OURS):
        run = next_item.Run(kind, data, contender)
        for ids in data.batches(25):
            run.step(ids)
        with run.applied(), torch.no_grad():
            scores = run.model(ids)
        results.append((scores, run.hit_rate(data)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)
