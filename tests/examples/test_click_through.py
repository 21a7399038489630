import click_through
import pytest
import torch


def test_our_tables_land_on_the_dense_auc(capsys):
    click_through.main(["--flights", "8000"])
    out = capsys.readouterr().out
    scores = [float(line.split("|")[2]) for line in out.splitlines() if line.endswith("x |")]
    dense, _, separate, collection = scores
    assert out.startswith("26 tables")
    assert dense > 0.6
    assert [separate, collection] == pytest.approx([dense, dense], abs=2e-4)


def test_auc_counts_every_pair():
    scores, labels = torch.randint(5, (60,)).float(), torch.randint(2, (60,))
    pairs = scores[labels == 1, None] - scores[labels == 0]
    expected = float((pairs.sign().mean() + 1) / 2)
    assert click_through.auc(torch.clone, click_through.Split(scores, labels)) == pytest.approx(
        expected
    )
