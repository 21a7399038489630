"""A dense table with a row for every id, which is what a dynamic table has to equal."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

from leanstep.nn import DynamicEmbedding

WIDTH = 3
EXTREMES = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, -(2**32), 2**31]
#: Any id that these tests use. They pick ids by their places in this.
IDS = torch.cat(
    [
        torch.tensor(EXTREMES),
        torch.randint(-(2**63), 2**63 - 1, (292,), generator=torch.Generator().manual_seed(0)),
    ]
)


def table_of(cls=DynamicEmbedding, **options):
    return cls(WIDTH, **{"dtype": torch.float64, "seed": 0} | options)


def starts(ids, **options):
    return table_of(**options)(ids).detach()


def read(table, ids):
    with torch.no_grad():
        return table(torch.as_tensor(ids))


def loss_of(rows):
    return (rows - torch.linspace(-1, 1, rows.shape[-1], dtype=rows.dtype)).square().sum() / 8


def step(table, optimizer, ids):
    optimizer.zero_grad()
    loss_of(table(torch.as_tensor(ids))).backward()
    optimizer.step()


def stream(steps, size=6, seed=0, start=0):
    """Places in `IDS`. Some are always popular, and the rest come and go."""
    generator = torch.Generator().manual_seed(seed)
    for i in range(start, start + steps):
        drifting = (torch.randint(24, (size,), generator=generator) + 3 * i) % 150
        yield torch.cat([drifting, torch.randint(8, (2,), generator=generator)])


class Reference:
    """Follows the contract in plain Python. The table may only choose among equally old ids."""

    def __init__(self, make_optimizer, sparse=False, max_rows=None, min_count=1, max_idle=None):
        self.weight = nn.Parameter(torch.zeros(len(IDS), WIDTH, dtype=torch.float64))
        self.optimizer, self.sparse = make_optimizer([self.weight]), sparse
        self.max_rows, self.min_count, self.max_idle = max_rows, min_count, max_idle
        self.counts, self.live, self.lookups, self.steps = Counter(), {}, 0, 0
        self.starts = starts(IDS)

    def look_up(self, places, survivors=None):
        """`survivors` are the ids that the table has after the same lookup."""
        self.lookups += 1
        self.counts.update(place for place in places.flatten().tolist() if place not in self.live)
        for place in set(places.flatten().tolist()):
            if place not in self.live and self.counts[place] >= self.min_count:
                del self.counts[place]
                self._admit(place)
            if place in self.live:
                self.live[place] = (self.lookups, self.steps)
        if self.max_rows is not None:
            kept = torch.isin(IDS, survivors).tolist()
            order = sorted(self.live, key=lambda place: (self.live[place], kept[place]))
            self.remove(order[: -self.max_rows])
        return self.rows(places)

    def _admit(self, place):
        self.live[place] = None
        with torch.no_grad():
            self.weight[place] = self.starts[place]
            for name, value in self.optimizer.state[self.weight].items():
                if isinstance(value, torch.Tensor) and value.dim():
                    first = self.optimizer.defaults.get("initial_accumulator_value", 0)
                    value[place] = first if name in ("sum", "n") else 0

    def rows(self, places):
        known = torch.tensor([place in self.live for place in places.flatten().tolist()]).bool()
        rows = self.weight.new_zeros(len(known), WIDTH)
        rows[known] = F.embedding(places.flatten()[known], self.weight, sparse=self.sparse)
        return rows.view(*places.shape, WIDTH)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        if self.max_idle is not None:
            self.remove([p for p, (_, s) in self.live.items() if self.steps - s > self.max_idle])

    def remove(self, places):
        for place in places:
            self.live.pop(place, None)
            self.counts.pop(place, None)

    def check(self, table):
        assert table.ids().tolist() == sorted(IDS[list(self.live)].tolist())
        assert table.num_embeddings == len(self.live)
        expected = self.rows(torch.arange(len(IDS))).detach()
        torch.testing.assert_close(read(table, IDS), expected, rtol=0, atol=1e-8)


def train_both(table, optimizer, reference, batches):
    for places in batches:
        step_loss = loss_of(table(IDS[places]))
        loss_of(reference.look_up(places, table.ids())).backward()
        optimizer.zero_grad()
        step_loss.backward()
        optimizer.step()
        reference.step()
    reference.check(table)
