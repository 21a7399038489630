"""Real processes on loopback, kept between tests because starting one costs more than a test."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import socket
import traceback
import warnings
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

_PATIENCE = 300  # seconds until a silent rank counts as hung

multiprocessing.set_forkserver_preload(["leanstep._checkpoint", "torch._dynamo", "pytest"])


def meet(name):
    """Wait for every rank, without a collective, which a rank could leave before the others."""
    store, count = dist.group.WORLD.get_group_store(), dist.get_world_size()
    store.set(f"{name}-{dist.get_rank()}", "here")
    store.wait([f"{name}-{rank}" for rank in range(count)], timedelta(seconds=_PATIENCE))


@contextlib.contextmanager
def watching_traffic():
    """Collect how many elements each all-to-all sends and receives."""
    calls, all_to_all = [], dist.all_to_all_single

    def spy(output, input, *splits):
        calls.append((input.numel(), output.numel()))
        all_to_all(output, input, *splits)

    with mock.patch.object(dist, "all_to_all_single", spy):
        yield calls


def _serve(connection):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    os.environ.pop("LEANSTEP_BACKEND", None)
    torch.set_num_threads(1)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "Guards may run slower on Python 3.13.0")
    while True:
        try:
            backend, store, rank, count, timeout, job, arguments = connection.recv()
        except EOFError:
            return
        try:
            dist.init_process_group(
                backend,
                store=dist.FileStore(store, count),
                rank=rank,
                world_size=count,
                timeout=timedelta(seconds=timeout),
            )
            meet("start")
            torch.manual_seed(rank)
            reply = ("returned", job(*arguments))
        except BaseException:
            reply = ("raised", traceback.format_exc())
        connection.send_bytes(pickle.dumps(reply))  # `send` would share tensors' memory.
        if reply[0] == "raised":
            return  # That wakes the other ranks.
        connection.recv()  # A rank that left early would look dead to one that is still at work.
        dist.destroy_process_group()


class Ranks:
    """Runs a module-level function on each of a number of ranks, which are seeded apart."""

    def __init__(self, directory, start_method="forkserver"):
        self._context = multiprocessing.get_context(start_method)
        self._stores = (str(directory / f"store-{i}") for i in itertools.count())
        self._workers = []

    def __call__(self, count, job, *arguments, backend="gloo", timeout=120, dying=()):
        """Return each rank's result. The ranks in `dying` must die, and give None."""
        while len(self._workers) < count:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        store, connections = next(self._stores), [end for _, end in self._workers[:count]]
        for rank, connection in enumerate(connections):
            connection.send((backend, store, rank, count, timeout, job, arguments))
        replies = [_reply(connection) for connection in connections]
        if all(outcome == "returned" for outcome, _ in replies):
            for connection in connections:
                connection.send(None)
        else:
            self.close()
        expected = ["died" if rank in dying else "returned" for rank in range(count)]
        assert [outcome for outcome, _ in replies] == expected, "\n".join(
            f"rank {rank} {outcome}: {value}" for rank, (outcome, value) in enumerate(replies)
        )
        return [value for _, value in replies]

    def close(self):
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers = []


def _reply(connection):
    try:
        return connection.recv() if connection.poll(_PATIENCE) else ("hung", None)
    except (EOFError, ConnectionError):
        return "died", None
