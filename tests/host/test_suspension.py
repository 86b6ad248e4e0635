"""A job that is suspended as a whole blames nobody when it resumes."""

import os
import signal
import time

import numpy as np
import pytest

import clique_client as clique
from harness import Ranks, eventually

TIMEOUT = 1


def message(comm, **options):
    return (comm.send if comm.rank else comm.recv)(np.ones(3), 1 - comm.rank, **options)


def shrink(comm):
    with comm.shrink() as survivors:
        assert survivors.size == 2


WAITS = {
    "collective": lambda comm: comm.barrier(),
    "recv": message,
    "queued recv": lambda comm: message(comm, async_op=True).wait(),
    "shrink": shrink,
    "init": None,
}


@pytest.mark.parametrize("wait", WAITS)
def test_time_spent_suspended_does_not_count(wait, tmp_path):
    name = clique.unique_id()

    def member(rank):
        comm = WAITS[wait] and clique.init(name, rank=rank, size=2)
        (tmp_path / f"ready{rank}").touch()
        eventually((tmp_path / ("resumed" if rank else "ready1")).exists)
        if not comm:
            return clique.init(name, rank=rank, size=2, timeout=TIMEOUT).close()
        with comm:
            comm.timeout = TIMEOUT
            WAITS[wait](comm)

    with Ranks(2) as ranks:
        ranks.start_raw(member)
        eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        for number, seconds in [(0, 0.15), (signal.SIGSTOP, 1.2 * TIMEOUT), (signal.SIGCONT, 0.1)]:
            for process in ranks.processes:
                os.kill(process.pid, number)
            time.sleep(seconds)
        (tmp_path / "resumed").touch()
        assert ranks.results() == [None, None]
