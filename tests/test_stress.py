"""Everything that a user can do to a table, in any order, beside a dense twin."""

import copy
import io
import os
import signal
import warnings

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import leanstep
from leanstep import optim, testing
from tests.optimizers import Config
from tests.tables.test_aliases import RAW, VIEWS
from tests.tables.test_reads import EDITS, ROW_READS, WHOLE_READS
from tests.tables.test_signals import at_line, handling
from tests.twins import ADAMW, Twins

CONFIGS = st.sampled_from(
    [
        ADAMW,
        Config(optim.AdamW, {"lr": 0.02, "amsgrad": True}),
        Config(optim.Adam, {"lr": 0.02, "eps": 1e-4}),
        Config(optim.SGD, {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}),
        Config(optim.RMSprop, {"lr": 0.002, "momentum": 0.5, "centered": True, "eps": 1e-4}),
        Config(optim.Adadelta),
        Config(optim.Adagrad),
    ]
)


ALIASES = VIEWS | {"NumPy": RAW["NumPy"]}


def assert_close(actual, expected):
    testing.assert_close(actual, expected, atol=1e-8, rtol=0)


class Scaled(torch.nn.Embedding):
    """A table with a dense parameter beside it."""

    def __init__(self, rows, width, **options):
        super().__init__(rows, width, **options)
        self.scale = torch.nn.Parameter(torch.ones(width, dtype=self.weight.dtype))

    def forward(self, ids):
        return super().forward(ids) * self.scale


class Training(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.warnings = warnings.catch_warnings()
        self.warnings.__enter__()
        # Some sequences do sweep on every step. None may be taken for an unseen read.
        warnings.filterwarnings(
            "ignore",
            ".*(sweep|closed form|NumPy)",
            leanstep.DenseCostWarning,
        )

    def teardown(self):
        self.warnings.__exit__()

    @initialize(config=CONFIGS)
    def start(self, config):
        self.config, self.twins = config, Twins(config, module=Scaled)
        self.has_waited, self.aliases = False, []

    @property
    def sides(self):
        return self.twins.sides

    @rule(ids=testing.indices(30, max_size=5), repeats=st.integers(1, 6))
    def step(self, ids, repeats):
        for _ in range(repeats):
            self.twins.step(ids)

    @rule(steps=st.integers(2, 15))
    def train(self, steps):
        self.twins.train(steps)

    @precondition(lambda self: not self.has_waited)
    @rule(steps=st.sampled_from([70, 1100]))
    def wait(self, steps):
        """Leave every row behind, for longer than a block of the history or than all of it."""
        self.has_waited = True
        self.twins.step(torch.zeros(0, dtype=torch.int64))
        for _, opt in self.sides:
            for _ in range(steps):
                opt.step()

    @rule(name=st.sampled_from(["weight", "scale"]))
    def step_without_a_gradient(self, name):
        for module, opt in self.sides:
            opt.zero_grad()
            module(torch.tensor([5, 6])).sin().mean().backward()
            getattr(module, name).grad = None
            opt.step()

    @rule()
    def step_with_tied_weights(self):
        for module, opt in self.sides:
            opt.zero_grad()
            (module(torch.tensor([3, 4])) @ module.weight.T).sin().mean().backward()
            opt.step()

    @rule(line=st.integers(0, 400))
    def step_with_a_signal_that_saves(self, line):
        ours, opt = self.sides[0]
        with (
            handling(signal.SIGTERM, lambda *_: (ours.state_dict(), opt.state_dict())),
            at_line(line, lambda: signal.raise_signal(signal.SIGTERM), [""]),
        ):
            self.twins.step()

    @rule(micro_batches=st.lists(st.lists(st.integers(0, 29), min_size=3, max_size=3), max_size=3))
    def accumulate_through_one_buffer(self, micro_batches):
        buffer = torch.zeros(3, dtype=torch.int64)
        for module, opt in self.sides:
            opt.zero_grad()
            for ids in micro_batches:
                module(buffer.copy_(torch.tensor(ids))).sin().mean().backward()
            buffer.zero_()
            opt.step()

    @precondition(lambda self: len(self.aliases) < 2)
    @rule(name=st.sampled_from(sorted(ALIASES)))
    def keep_an_alias(self, name):
        with torch.no_grad():
            self.aliases.append([ALIASES[name](module) for module, _ in self.sides])

    @precondition(lambda self: self.aliases)
    @rule(write=st.booleans(), drop=st.booleans())
    def use_an_alias(self, write, drop):
        with torch.no_grad():
            for alias in self.aliases[0] if write else ():
                alias *= 0.5
            assert_close(*self.aliases[0])
        del self.aliases[:drop]

    @rule(name=st.sampled_from(sorted(ROW_READS)))
    def read_rows(self, name):
        assert_close(*(ROW_READS[name](module.weight) for module, _ in self.sides))

    @rule(name=st.sampled_from(sorted(set(WHOLE_READS) - {"cast", "copy into"})))
    def read_everything(self, name):
        assert_close(*(WHOLE_READS[name](module) for module, _ in self.sides))

    @rule(name=st.sampled_from(sorted(EDITS)))
    def edit(self, name):
        with torch.no_grad():
            for module, _ in self.sides:
                EDITS[name](module)

    @rule(
        factor=st.sampled_from([0.0, 0.3, 1.0]),
        decay=st.sampled_from([0.0, 0.05]),
        beta=st.sampled_from([0.5, 0.9]),
    )
    def reschedule(self, factor, decay, beta):
        for _, opt in self.sides:
            group = opt.param_groups[0]
            group.update(lr=factor * opt.defaults["lr"], weight_decay=decay)
            group.update({"betas": (beta, 0.999)} if "betas" in group else {})

    @rule(from_torch=st.booleans())
    def save_and_load(self, from_torch):
        file = io.BytesIO()
        torch.save((self.twins.dense_opt if from_torch else self.twins.opt).state_dict(), file)
        file.seek(0)
        self.twins.opt = self.config(self.twins.ours.parameters())
        self.twins.opt.load_state_dict(torch.load(file, weights_only=True))

    @rule()
    def carry_on_with_a_copy(self):
        self.aliases.clear()
        self.twins.ours, self.twins.opt = copy.deepcopy((self.twins.ours, self.twins.opt))

    @rule(config=CONFIGS)
    def swap_optimizers(self, config):
        self.config = config
        self.twins.opt = config(self.twins.ours.parameters())
        self.twins.dense_opt = config.twin(self.twins.dense.parameters())

    @invariant()
    def lookups_agree(self):
        with torch.no_grad():
            assert_close(*(module(torch.arange(30)) for module, _ in self.sides))


TestTraining = Training.TestCase
TestTraining.settings = settings(
    max_examples=int(os.environ.get("LEANSTEP_STRESS_RUNS", 40)), stateful_step_count=30
)
