"""What a failed call has touched is never used again in silence."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clique_client as clique
from calls import members
from clique_client import _arrays
from clique_client._calls import torn_inputs
from clique_client._calls.call import Call
from clique_kernels import _host
from clique_proto.layout import Collective
from harness import caught, die, eventually
from reference import BFLOAT16, assert_same_bits, data, expected

COUNT = 6 << 20


@pytest.fixture(scope="module")
def ranks(Ranks):
    with Ranks(3) as ranks:
        yield ranks


def own_part(comm, x):
    return np.split(x, comm.size)[comm.rank]


def tensor(x):
    return pytest.importorskip("torch").from_numpy(x)


IN_PLACE = {
    "all_reduce": ("float32", lambda comm, x: comm.all_reduce(x)),
    "integers": ("int8", lambda comm, x: comm.all_reduce(x, out=x)),
    "queued": ("float64", lambda comm, x: comm.all_reduce(x, async_op=True).wait()),
    "tensor": ("float16", lambda comm, x: comm.all_reduce(tensor(x))),
    "codec": (BFLOAT16, lambda comm, x: comm.all_reduce(x, codec="logfmt10")),
    "reduce": ("float32", lambda comm, x: comm.reduce(x)),
    "reduce_scatter": ("int32", lambda comm, x: comm.reduce_scatter(x, out=own_part(comm, x))),
    "all_to_all": ("int32", lambda comm, x: comm.all_to_all(x, out=x)),
    "broadcast": ("float32", lambda comm, x: comm.broadcast(x, comm.size - 1)),
    "symmetric": ("float32", lambda comm, x: comm.all_reduce(x)),
}


def fail_half_way(comm, x, call):
    """Rank 0 aborts as soon as the call has written the start of any rank's part of its array."""
    starts = x.reshape(comm.size, -1)[:, :16]
    before, over = starts.tobytes(), threading.Event()

    def watch():
        while comm.rank == 0 and starts.tobytes() == before and not over.is_set():
            pass
        with contextlib.suppress(clique.AbortedError):
            comm.rank or comm.abort("half-way")

    (thread := threading.Thread(target=watch)).start()
    error = caught(lambda: (call(comm, x), eventually(comm.synchronize)))
    over.set(), thread.join()
    return error


AT_THE_END = pytest.mark.one_node("across nodes it writes its output in its last step")


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[AT_THE_END] * c.startswith("reduce")) for c in IN_PLACE]
)
def test_torn_input_is_refused_until_it_is_filled_again(ranks, case):
    dtype, call = IN_PLACE[case]
    if case == "tensor":
        pytest.importorskip("torch")

    def member(comm):
        whole = np.tile(np.arange(1, 4) + comm.rank, COUNT // 3).astype(dtype)
        for _ in range(20):
            x = comm.empty(COUNT, dtype) if case == "symmetric" else np.empty(COUNT, dtype)
            x[:] = whole
            said = "begun to overwrite" in str(fail_half_way(comm, x, call))
            comm = comm.shrink()
            if members(comm, said)[0]:
                break
        with comm:
            assert members(comm, said)[0]
            if comm.rank == 0:
                with clique.init(rank=0, size=1) as alone:
                    again = [alone.all_reduce, alone.all_gather, lambda x: alone.send(x, 0)]
                    for use, part in zip(again, [x, x[COUNT // 2 :], x[::2]], strict=True):
                        assert "not been filled again" in str(caught(use, part)), use
                assert x.dtype.kind == "i" or np.isnan(x[::1001].astype("float32")).all()
            for filling in (whole, 0, x[0].copy()):
                x[:] = filling
                call(comm, x)

    ranks.run(member)


@pytest.mark.parametrize("strided", [False, True])
def test_retry_after_a_death_is_right_or_refused(run, strided):
    def member(comm):
        x = np.ones(COUNT * (1 + strided), "float32")[:: 1 + strided]
        if comm.rank == 2:
            threading.Timer(0.1, die).start()
        try:
            while True:
                x[:] = 1
                comm.all_reduce(x)
        except clique.PeerLostError as error:
            torn = "begun to overwrite" in str(error)
        with comm.shrink() as survivors:
            assert (x == 1).all() != torn and not (torn and strided)
            if all(members(survivors, torn)):
                assert type(caught(survivors.all_reduce, x)) is ValueError
            x[:] = 1
            assert (survivors.all_reduce(x) == 2).all()

    run(3, member, deaths=[2])


def test_input_of_a_call_that_a_peer_never_made_is_whole(ranks):
    def member(comm):
        x = data(comm.rank, 300_000)
        error = caught(comm.all_reduce, x if comm.rank else x[1:])
        assert type(error) is clique.MismatchError and "overwrite" not in str(error)
        with comm.shrink() as again:
            assert_same_bits(again.all_reduce(x), expected(3, 300_000))

    ranks.run(member)


@given(st.integers(0, 300), st.integers(4, 150), st.integers(1, 3), st.binary(min_size=1))
def test_any_part_of_a_torn_array_is_refused_and_no_filling_is(start, length, step, filling):
    def check(part):
        torn_inputs.check(Call(Collective.ALL_REDUCE, source=_arrays.view(part)), False)

    whole = np.zeros(1200, np.uint8)
    torn = whole[100:1000]
    mark = _host.add_torn(*_arrays.view(torn).extent())
    torn[:] = np.resize(np.frombuffer(mark, np.uint8), torn.size)
    for part in (whole, torn[start : start + length * step : step], torn[::-1]):
        with pytest.raises(ValueError, match="not been filled again"):
            check(part)
    check(whole[:100]), check(torn.copy()), check(whole.reshape(12, 100)[::10])
    filled = np.resize(np.frombuffer(filling, np.uint8), torn.size)
    torn[:start] = filled[:start]
    check(torn[:start])
    for rest in (torn, torn[start:]):
        with pytest.raises(ValueError, match="not been filled again"):
            check(rest)
    torn[:] = filled
    check(torn)
    assert not _host.find_torn(*_arrays.view(whole).extent())


def test_failed_broadcast_leaves_the_roots_array_whole(ranks):
    def member(comm):
        x = np.full(COUNT, 2.0 - comm.rank)
        x.flags.writeable = comm.rank != 2
        fail_half_way(comm, x, lambda comm, x: comm.broadcast(x, 2))
        return comm.rank != 2 or not x.any()

    assert ranks.run(member) == [True] * 3


@pytest.mark.slow_on_two_nodes
def test_rank_that_wakes_after_shrink_writes_into_no_survivors_array(ranks):
    def member(comm):
        whole = comm.empty(COUNT, "float32")
        x, sleeper = whole[3:-3], psutil.Process(members(comm, os.getpid())[2])
        whole[:] = 5
        x[:] = 1
        comm.all_reduce(x, "max")  # the first call is slow, and more so on some ranks
        name, woken = comm.rank, comm.split(0)

        def lose_patience():
            eventually(lambda: sleeper.status() == psutil.STATUS_STOPPED)
            time.sleep(0.3)  # for the other survivor to catch up
            comm.timeout = 0.01

        if name == 0:
            threading.Thread(target=lose_patience).start()
        if name == 2:
            threading.Timer(0.03, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        with pytest.raises(clique.CollectiveTimeoutError):
            while True:
                comm.all_reduce(x, "max")
        if name < 2:
            comm.timeout = 30
            with comm.shrink() as survivors:
                x[:] = 5
                survivors.barrier()
            eventually(lambda: name or sleeper.status() == psutil.STATUS_STOPPED)
            name or sleeper.resume()
        woken.barrier()
        return name == 2 or bool((whole == 5).all())

    for _ in range(5):
        assert ranks.run(member) == [True] * 3
