"""The example survives a kill, and ends where an undisturbed run does."""

import contextlib
import functools
import io
import os
import signal
from unittest import mock

import sharded_wordnet
import wordnet

import leanstep
from tests.distributed.models import assert_identical
from tests.distributed.ranks import meet

LIMIT = 600


def run(corpus, path, fatal_step=None):
    step, taken = leanstep.optim.AdamW.step, []

    def step_or_die(optimizer):
        taken.append(step(optimizer))
        if len(taken) == fatal_step:
            meet("the end")
            os.kill(os.getpid(), signal.SIGKILL)

    arguments = f"--epochs 2 --batch-size 49 --save-every 5 --checkpoint {path}".split()
    with (
        mock.patch.object(wordnet, "load", return_value=corpus),
        mock.patch.object(leanstep.optim.AdamW, "step", functools.wraps(step)(step_or_die)),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        sharded_wordnet.train(sharded_wordnet.parse(arguments))
    return output.getvalue()


def test_it_resumes_after_a_kill(ranks, tmp_path):
    corpus = wordnet.load(LIMIT)  # An epoch's last batch has one gloss, so one rank's is empty.
    assert len(corpus.train.labels) % 49 == 1
    ranks(2, run, corpus, tmp_path / "killed", 17, dying=[0, 1])
    resumed, _ = ranks(2, run, corpus, tmp_path / "killed")
    undisturbed, _ = ranks(2, run, corpus, tmp_path / "undisturbed")
    assert "resumed at step 15 of 24" in resumed
    assert resumed.splitlines()[-1] == undisturbed.splitlines()[-1]

    states = []
    for name in ("killed", "undisturbed"):
        plain = wordnet.Classifier(corpus.rows, corpus.classes)
        leanstep.load(tmp_path / name, plain)
        states.append(plain.state_dict())
    assert_identical(*states)
    assert wordnet.accuracy(plain, corpus.train) > 2 * 100 / corpus.classes
