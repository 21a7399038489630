"""Reads that catch rows up, on other streams and under capture."""

import pytest
import torch
from torch import nn

from leanstep import optim


def trained():
    """Return a table with rows behind, its optimizer, and what dense AdamW makes of its weights."""
    table = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=True)
    dense = nn.Parameter(torch.ones(5, 2))
    opt, theirs = optim.AdamW(table.parameters(), lr=0.1), torch.optim.AdamW([dense], lr=0.1)
    for row in range(3):
        opt.zero_grad()
        table(torch.tensor([row])).sum().backward()
        dense.grad = table.weight.grad.to_dense()
        opt.step()
        theirs.step()
    return table, opt, dense.detach()


class Stream:
    """Stands in for a CUDA stream, and logs its waits."""

    def __init__(self, name, log):
        self.name, self.log = name, log

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")


def test_a_catch_up_is_ordered_against_the_tables_other_streams(launches, monkeypatch):
    from leanstep._backends.gpu import transfer

    main, reader, saver = (Stream(name, launches) for name in ("main", "reader", "saver"))
    monkeypatch.setattr(transfer, "stream_of", lambda device: current)
    current = main
    table, _, expected = trained()
    assert not any("waits" in entry for entry in launches)

    launches.clear()
    current = reader
    table(torch.tensor([0]))
    current = saver
    torch.testing.assert_close(table.weight.clone().detach(), expected)
    assert launches[0] == "read"
    assert sorted(launches[1:3]) == ["saver waits for main", "saver waits for reader"]
    assert launches[3] == "catch_up"
    assert sorted(launches[4:]) == ["main waits for saver", "reader waits for saver"]


@pytest.mark.parametrize(
    "read",
    [
        lambda table, opt: table(torch.tensor([0])),
        lambda table, opt: table.weight.sum(),
        lambda table, opt: opt.flush(),
    ],
    ids=["lookup", "whole table", "flush"],
)
def test_a_catch_up_is_not_captured(read, launches, monkeypatch):
    """A captured kernel doesn't run, yet its rows would count as current."""
    table, opt, expected = trained()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(RuntimeError, match="CUDA graph"):
            read(table, opt)
    torch.testing.assert_close(table.weight.detach(), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_copy_on_a_slow_stream_leaves_no_old_rows_for_the_next_read(kernels):
    trained()[1].flush()  # The self-check waits for the device, which would hide a race.
    table, _, expected = trained()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        table.weight.clone()
    torch.testing.assert_close(table.weight.clone().detach(), expected)
