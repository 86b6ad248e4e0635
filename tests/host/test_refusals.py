"""However a call is refused, its peer never gets the next call's data."""

import numpy as np
import pytest

import calls
import clique_client as clique
from harness import Ranks, caught
from reference import assert_same_bits, data


@pytest.fixture(scope="module")
def pair():
    with Ranks(2) as ranks:
        yield ranks


def x():
    return np.zeros(4, "float32")


def exchange(comm):
    return clique.ExpertExchange(comm, 2, 8, 4, 1)


COLLECTIVES = {
    "misspelt keyword": lambda comm: comm.all_reduce(x(), opp="max"),
    "missing argument": lambda comm: comm.all_gather(),
    "too many": lambda comm: comm.broadcast(x(), 0, None),
    "twice": lambda comm: comm.reduce(x(), x=x()),
    "async_op": lambda comm: comm.all_reduce(x(), async_op=x()),
    "stream": lambda comm: comm.all_reduce(x(), stream="side"),
    "barrier": lambda comm: comm.barrier("cpu"),
    "empty": lambda comm: comm.empty(3),
    "free": lambda comm: comm.free(),
    "split": lambda comm: comm.split(colour=0),
    "split_strided": lambda comm: comm.split_strided(0, 1),
    "dispatch": lambda comm: exchange(comm).dispatch(x(), ids=x()),
    "fp8": lambda comm: exchange(comm).dispatch(x(), x(), fp8=x()),
    "combine": lambda comm: exchange(comm).combine(x()),
}


@pytest.mark.parametrize("case", COLLECTIVES)
def test_refused_collective_takes_one_number(pair, case):
    def member(comm):
        assert isinstance(caught(COLLECTIVES[case], comm), TypeError | ValueError)
        assert comm.stats()["calls"] == 1
        calls.checked(comm, "all_reduce")
        if comm.rank == 0:
            caught(COLLECTIVES[case], comm)
        return caught(comm.all_reduce, x())

    for error in pair.run(member):
        assert type(error) is clique.MismatchError and "refused" in str(error)


MESSAGES = {
    "no array": lambda method, peer: method([1.0], peer, 7),
    "stream": lambda method, peer: method(x(), peer, 7, stream=0),
    "async_op": lambda method, peer: method(x(), peer, 7, async_op=x()),
    "misspelt keyword": lambda method, peer: method(x(), peer, 7, asynch=True),
    "misspelt tag": lambda method, peer: method(x(), peer, tga=7),
    "misspelt peer": lambda method, peer: method(x(), dst=peer, tag=7),
    "peer's type": lambda method, peer: method(x(), float(peer), 7),
}


@pytest.mark.parametrize("refuser", [0, 1], ids=["send", "recv"])
@pytest.mark.parametrize("case", MESSAGES)
def test_refused_message_keeps_its_place(pair, case, refuser):
    def member(comm):
        method, peer = comm.recv if comm.rank else comm.send, 1 - comm.rank
        assert isinstance(caught(MESSAGES[case], method, peer), TypeError | ValueError)
        both = method(data(comm.rank, 4), peer, 7)
        assert_same_bits(both, data(0, 4), "after both refused")
        comm.barrier()

        if comm.rank == refuser:
            caught(MESSAGES[case], method, peer)
        box = data(comm.rank, 4, round=1)
        error = caught(lambda: (method(box, peer, 7), comm.barrier()))
        assert_same_bits(box, data(comm.rank, 4, round=1), "untouched")
        return error

    for error in pair.run(member):
        assert type(error) is clique.MismatchError and "refused" in str(error)


@pytest.mark.parametrize("refuser", [0, 1], ids=["send", "recv"])
def test_peer_that_waits_for_a_refused_message_is_told_at_once(pair, refuser):
    def member(comm):
        method, peer = comm.recv if comm.rank else comm.send, 1 - comm.rank
        if comm.rank != refuser:
            return caught(method, np.zeros(300_000), peer)
        caught(method, None, peer)
        return caught(comm.barrier)

    assert [type(error) for error in pair.run(member)] == [clique.MismatchError] * 2


def test_refused_message_that_nobody_awaits_holds_nothing_up(pair):
    def member(comm):
        if comm.rank == 0:
            for peer, tag in [(2, 0), (1, -1), (1, 5)]:
                caught(comm.send, None, peer, tag), caught(comm.recv, None, peer, tag)
            comm.synchronize()
        calls.check_all(comm)

    pair.run(member)


@pytest.mark.parametrize("async_op", [False, True])
def test_call_that_the_torch_backend_refuses_takes_its_number(async_op):
    pytest.importorskip("torch")
    import torch_ranks

    def body():
        import torch
        import torch.distributed as dist

        rank, group, ones = dist.get_rank(), dist.group.WORLD, torch.ones(4)
        freed = torch.ones(1 << 18)
        parts = freed[:4], freed[4:8], freed[:8:2]
        freed.untyped_storage().resize_(0)
        refusals = [
            lambda: group.allreduce([ones, ones]),
            lambda: group.broadcast([ones], "options"),
            lambda: dist.all_gather([freed, freed], freed.new_ones(freed.shape)),
            lambda: dist.reduce_scatter(ones, [parts[0], parts[1]]),
            lambda: dist.all_gather_into_tensor(ones.repeat(2), parts[2]),
            lambda: dist.scatter(ones.to_sparse(), None if rank else [ones, ones], 0),
        ]
        for refusal in refusals:
            work = dist.all_reduce(ones.clone(), async_op=async_op)
            caught(refusal)
        if rank == 0:
            caught(refusals[0])
        assert not work or work.wait()
        return str(caught(dist.all_reduce, ones))

    for text in torch_ranks.in_group(2, body):
        assert "call 13, which it refused" in text
