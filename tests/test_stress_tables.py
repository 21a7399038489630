"""A collection and a dynamic table, trained, saved and followed in any order, beside twins."""

import copy
import io
import itertools
import os
import tempfile
import warnings
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import leanstep
from leanstep.nn import EmbeddingCollection
from tests.nn.helpers import IDS, WIDTH, Reference, loss_of, table_of
from tests.test_stress import CONFIGS, assert_close

# One table is large, so that a chain has room for several increments before it is compacted.
SHAPES = {"users": (30, WIDTH), "tags": (7, 2), "items": (1500, WIDTH)}
EVERY_ROW = torch.stack([torch.arange(1500) % rows for rows, _ in SHAPES.values()], 1)

LIMITS = st.fixed_dictionaries(
    {
        "max_rows": st.sampled_from([100, None, 20]),
        "min_count": st.sampled_from([1, 2]),
        "max_idle": st.sampled_from([None, 4, 30]),
    }
)
ON_DISK = st.booleans()
#: Places in `IDS`. Three such batches fit the smallest table.
PLACES = st.lists(st.integers(0, 40) | st.integers(0, len(IDS) - 1), max_size=6).map(
    lambda places: torch.tensor(places, dtype=torch.int64)
)


def samples_of(places):
    """Make a batch of two-id bags for the collection out of one for the dynamic table."""
    return torch.stack([EVERY_ROW[places], EVERY_ROW[5 * places]], 2)


class Twin:
    """Dense tables under torch's optimizers."""

    def __init__(self, model, config, limits):
        weights = [model.fields.table(name).detach().clone() for name in SHAPES]
        self.weights = [nn.Parameter(weight) for weight in weights]
        # A collection's tables all step together, as these do under one optimizer.
        self.optimizer = config.twin(self.weights)
        self.dynamic = Reference(config.twin, **limits)

    def fields(self, samples):
        pairs = zip(self.weights, samples.unbind(1), strict=True)
        return torch.cat([weight[bags].sum(1) for weight, bags in pairs], 1)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.dynamic.weight.grad is not None:
            self.dynamic.step()

    def check(self, model, samples):
        with torch.no_grad():
            assert_close(model.fields(samples), self.fields(samples))
        self.dynamic.check(model.dynamic)


class Streaming(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.folder, self.numbers = tempfile.TemporaryDirectory(), itertools.count()
        self.path = Path(self.folder.name, "checkpoint")
        self.warnings = warnings.catch_warnings()
        self.warnings.__enter__()
        warnings.filterwarnings("ignore", ".*(sweep|closed form)", leanstep.DenseCostWarning)

    def teardown(self):
        self.warnings.__exit__()
        self.folder.cleanup()

    def build(self, on_disk):
        directory = Path(self.folder.name, str(next(self.numbers))) if on_disk else None
        fields = EmbeddingCollection(SHAPES, dtype=torch.float64)
        return nn.ModuleDict(
            {"fields": fields, "dynamic": table_of(**self.limits, directory=directory)}
        )

    def restart(self, on_disk):
        self.model = self.build(on_disk)
        self.optimizer = self.config(self.model.parameters())

    @initialize(config=CONFIGS, limits=LIMITS, on_disk=ON_DISK, follower_on_disk=ON_DISK)
    def start(self, config, limits, on_disk, follower_on_disk):
        self.config, self.limits = config, limits
        self.restart(on_disk)
        self.twin = Twin(self.model, config, limits)
        self.follower = self.build(follower_on_disk).eval()
        self.saved = self.followed = None  # the twin as it was then
        self.has_waited = False

    def losses(self, places, parts=("fields", "dynamic")):
        """Look a batch up on both sides, and return the sum of their losses."""
        outputs = []
        if "fields" in parts:
            outputs += [side.fields(samples_of(places)) for side in (self.model, self.twin)]
        if "dynamic" in parts:
            table = self.model.dynamic
            outputs += [table(IDS[places]), self.twin.dynamic.look_up(places, table.ids())]
        # The twin's gradient is zeros, and not None, even if no id has a row.
        idle = 0 * self.twin.dynamic.weight.sum() if "dynamic" in parts else 0
        return sum(map(loss_of, outputs)) + idle

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.twin.step()

    # Training

    @rule(steps=st.integers(1, 8), first=st.integers(0, len(IDS) - 1))
    def train(self, steps, first):
        """New ids keep coming, so the table grows, and then evicts."""
        for i in range(steps):
            places = (first + 9 * i + torch.randint(24, (18,))) % len(IDS)
            self.losses(places).backward()
            self.step()

    @rule(batches=st.lists(PLACES, min_size=1, max_size=3), together=st.booleans())
    def accumulate(self, batches, together):
        losses = map(self.losses, batches)
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        self.step()

    @rule(places=PLACES, part=st.sampled_from(["fields", "dynamic"]))
    def train_one_part(self, places, part):
        self.losses(places, [part]).backward()
        self.step()

    @precondition(lambda self: not self.has_waited)
    @rule()
    def wait(self):
        """Leave every row behind, for longer than a block of the history."""
        self.has_waited = True
        for _ in range(70):
            self.losses(torch.tensor([0])).backward()
            self.step()

    @rule(places=PLACES)
    def remove(self, places):
        self.model.dynamic.remove(IDS[places])
        self.twin.dynamic.remove(places.tolist())

    @rule(first=PLACES, second=PLACES)
    def remove_with_a_gradient_pending(self, first, second):
        self.losses(first).backward()
        self.remove(first[::2])
        self.twin.dynamic.weight.grad[first[::2]] = 0
        self.losses(second).backward()
        self.step()

    @rule(places=PLACES)
    def evaluate(self, places):
        self.model.dynamic.prefetch(IDS[places])
        assert_close(self.model.eval().dynamic(IDS[places]), self.twin.dynamic.rows(places))
        self.model.train()

    @rule(places=PLACES)
    def train_with_the_ids_fixed(self, places):
        reference = self.twin.dynamic
        sides = self.model.eval().dynamic(IDS[places]), reference.rows(places)
        (sum(map(loss_of, sides)) + 0 * reference.weight.sum()).backward()
        self.optimizer.step()
        reference.optimizer.step()  # It makes no id idle.
        self.model.train().zero_grad()
        reference.optimizer.zero_grad()

    @rule(rows=st.sampled_from([slice(None), slice(2, 5)]))
    def edit(self, rows):
        with torch.no_grad():
            self.model.fields.table("users")[rows] *= 0.5
            self.twin.weights[0][rows] *= 0.5

    @rule(factor=st.sampled_from([0.0, 0.3, 1.0]), decay=st.sampled_from([0.0, 0.05]))
    def reschedule(self, factor, decay):
        for optimizer in (self.optimizer, self.twin.optimizer, self.twin.dynamic.optimizer):
            lr = factor * optimizer.defaults["lr"]
            optimizer.param_groups[0].update(lr=lr, weight_decay=decay)

    # Saving and loading

    @rule(kind=st.sampled_from(["increment", "increment", "whole", "whole, elsewhere"]))
    def save(self, kind):
        path = self.path.with_name("copy") if "elsewhere" in kind else self.path
        leanstep.save(path, self.model, self.optimizer, incremental=kind == "increment")
        if path == self.path:
            self.saved = copy.deepcopy(self.twin)

    @rule(
        first=st.integers(0, len(IDS) - 1),
        turns=st.lists(st.sampled_from(["go on", "follow", "resume"]), min_size=2, max_size=4),
        on_disk=ON_DISK,
    )
    def save_as_training_goes(self, first, turns, on_disk):
        """The other rules alone would seldom make a long chain."""
        for number, turn in enumerate(turns):
            self.train(2, first + 30 * number)
            self.save("increment")
            if turn == "follow":
                self.follow()
            elif turn == "resume":
                self.resume(in_place=False, on_disk=on_disk)

    @precondition(lambda self: self.saved)
    @rule(in_place=st.booleans(), on_disk=ON_DISK)
    def resume(self, in_place, on_disk):
        if not in_place:
            self.restart(on_disk)
        leanstep.load(self.path, self.model, self.optimizer)
        self.twin = copy.deepcopy(self.saved)
        self.twin.check(self.model, EVERY_ROW[:, :, None])

    @precondition(lambda self: self.saved)
    @rule()
    def follow(self):
        leanstep.load(self.path, self.follower)
        self.followed = self.saved
        # The rows that aren't read here stay behind until a later load.
        self.followed.check(self.follower, samples_of(torch.arange(5)))

    @precondition(lambda self: self.followed)
    @rule(change=st.sampled_from(["none", "flush", "remove"]))
    def use_the_follower(self, change):
        if change == "flush":
            leanstep.flush(self.follower)
        self.followed.check(self.follower, EVERY_ROW[:, :, None])
        if change == "remove":  # The next load has to undo this.
            self.follower.dynamic.remove(self.follower.dynamic.ids()[::2])
            self.followed = None

    @rule(in_place=st.booleans(), on_disk=ON_DISK, optimizer_first=st.booleans())
    def go_through_state_dicts(self, in_place, on_disk, optimizer_first):
        file = io.BytesIO()
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file)
        file.seek(0)
        if not in_place:
            self.restart(on_disk)
        loads = zip((self.model, self.optimizer), torch.load(file, weights_only=True), strict=True)
        for target, state in list(loads)[:: -1 if optimizer_first else 1]:
            target.load_state_dict(state)

    @rule()
    def carry_on_with_a_copy(self):
        self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))

    @invariant()
    def lookups_agree(self):
        self.twin.check(self.model, samples_of(torch.arange(10)))


TestStreaming = Streaming.TestCase
TestStreaming.settings = settings(
    max_examples=int(os.environ.get("LEANSTEP_STRESS_RUNS", 25)), stateful_step_count=25
)
