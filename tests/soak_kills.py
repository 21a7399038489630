"""`kill -9` at a random moment of an increment or a compaction, at one to three ranks.

`LEANSTEP_KILLS` sets the number of tries.
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import signal
import threading
import time
from unittest import mock

import torch.distributed as dist

from benchmarks.harness import print_table
from leanstep._checkpoint import compaction
from leanstep.distributed import ShardedDynamicEmbedding, _group
from tests.checkpoint.runs import Run, parts
from tests.checkpoint.test_dynamic import Stream
from tests.distributed.models import assert_close, position

TRIES = int(os.environ.get("LEANSTEP_KILLS", "100"))
SAVES, STEPS = 6, 3  # The last save is the one that is killed.
OLD, NEW = (SAVES - 1) * STEPS, SAVES * STEPS


def start(dynamic):
    return Stream(ShardedDynamicEmbedding, max_idle=7) if dynamic else Run("sharded")


@functools.cache
def uninterrupted(dynamic, steps):
    return (start(dynamic) if dynamic else Run("dense")).train(steps).weights()


def save_and_die(path, dynamic, compacts, victims, fraction):
    """The victims are killed after a fraction of the time that the same kind of save has taken."""
    run = start(dynamic)

    def timed_save(compacts):
        with mock.patch.object(compaction, "has_room", return_value=not compacts):
            began = time.perf_counter()
            run.save(path, steps=0)
            return time.perf_counter() - began

    for compact in (True, False, True, False, False):
        run.train(STEPS)
        seconds = timed_save(compact)
        if compact == compacts:
            delay = fraction * seconds
    run.train(STEPS)
    dist.barrier()
    killer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
    if position()[0] in victims:
        killer.start()
    with contextlib.suppress(_group.LostPeerError):
        timed_save(compacts)
    if position()[0] in victims:
        killer.join()


def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(ranks, tmp_path):
    chance, tally = random.Random(0), collections.defaultdict(collections.Counter)
    cases = itertools.cycle(itertools.product((False, True), (False, True), (1, 2, 3)))
    for number, (dynamic, compacts, count) in enumerate(itertools.islice(cases, TRIES)):
        path = tmp_path / str(number)
        victims = chance.sample(range(count), chance.randint(1, count))
        arguments = path, dynamic, compacts, victims, chance.uniform(0, 1.1)
        ranks(count, save_and_die, *arguments, dying=victims, timeout=20)
        has_debris = len(list(path.iterdir())) > 1 + len(parts(path))

        resumed = start(dynamic).load(path)
        step = resumed.step
        assert step in (OLD, NEW)
        assert_close(resumed.weights(), uninterrupted(dynamic, step))
        resumed.save(path, steps=STEPS)
        assert_close(start(dynamic).load(path).weights(), uninterrupted(dynamic, step + STEPS))
        assert len(list(path.iterdir())) == 1 + len(parts(path))
        tally["compaction" if compacts else "increment", count].update(
            old=step == OLD, new=step == NEW, debris=has_debris
        )
    print_table(
        f"What {TRIES} killed saves left",
        ["killed during", "ranks", "the old checkpoint", "the new one", "with files to tidy up"],
        [[kind, *map(str, (count, *found.values()))] for (kind, count), found in tally.items()],
    )
    assert any(found["debris"] for found in tally.values()), "No kill came during a write."
