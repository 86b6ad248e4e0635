"""Collectives with async_op=True on the host, which a thread of the communicator's makes."""

import os
import time
import weakref

import numpy as np
import pytest

import calls
import clique_client as clique
import harness
from harness import caught, eventually
from reference import assert_same_bits, data, expected


@pytest.mark.parametrize("kind", calls.COLLECTIVES)
def test_call_ends_without_a_wait_though_the_program_has_dropped_its_input(kind):
    def member(comm):
        if comm.rank == 1:
            time.sleep(0.1)
            calls.checked(comm, kind, 5000)
            return comm.send(np.ones(1), 0)
        x = calls.source(kind, 0, 2, 5000)
        work = calls.make(comm, kind, x, async_op=True)
        del x
        others = [np.full(10_000, np.nan, "float32") for _ in range(20)]  # in its place, if freed
        comm.recv(np.ones(1), 1)
        calls.verify(comm, kind, work.wait(), 5000)
        return len(others)

    assert harness.run(2, member)[0] == 20


def test_input_is_let_go_of_when_wait_returns():
    with clique.init(rank=0, size=1) as comm:
        for _ in range(1000):
            alive = weakref.ref(x := data(0, 5))
            work = comm.all_gather(x, async_op=True)
            del x
            work.wait()
            assert alive() is None


def test_failure_spares_the_calls_that_had_finished():
    def member(comm):
        if comm.rank == 1:
            comm.recv(np.ones(1), 0)
            comm.all_reduce(data(1, 5))
            return caught(comm.all_reduce, data(1, 6))
        first, *rest = [comm.all_reduce(data(0, 5), async_op=True) for _ in range(3)]
        comm.send(np.ones(1), 1)
        errors = [caught(work.wait) for work in reversed(rest)]
        assert_same_bits(first.wait(), expected(2, 5))
        return errors

    errors, error = harness.run(2, member)
    assert calls.blamed([*errors, error]) == (clique.MismatchError,)


def test_waits_and_the_idle_worker_sleep():
    def member(comm):
        comm.all_reduce(data(comm.rank, 5), async_op=True).wait()
        start = time.process_time()
        time.sleep(comm.rank)
        comm.all_reduce(data(comm.rank, 5), async_op=True).wait()
        return time.process_time() - start

    assert max(harness.run(2, member)) < 0.05


def test_forked_child_cannot_wait_for_its_parents_call(tmp_path):
    def member(comm):
        if comm.rank == 1:
            eventually((tmp_path / "child").exists)
        work = comm.all_reduce(data(comm.rank, 5), async_op=True)
        if comm.rank == 0:
            if (child := os.fork()) == 0:
                try:
                    (tmp_path / "child").write_text(str(caught(work.wait)))
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
        return work.wait()

    for got in harness.run(2, member):
        assert_same_bits(got, expected(2, 5))
    assert "forked" in (tmp_path / "child").read_text()
