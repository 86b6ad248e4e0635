"""Ways in which a communicator is used and ends. None may leave the cycle collector anything of
value: training jobs turn it off, and in a large process it seldom reaches old objects."""

import gc
import re
import threading
import weakref
from collections import Counter
from contextlib import contextmanager, suppress

import numpy as np

import clique_client as clique
from harness import eventually, holdings
from nodes import grown


def closed(comm, new):
    team = comm.split(0)
    team.all_reduce(new())
    team.close()


def dropped(comm, new):
    comm.split(0).all_reduce(new())


def queued(comm, new):
    team = comm.split(0)
    team.all_reduce(new(), async_op=True).wait()
    team.all_reduce(new(), async_op=True)
    team.synchronize()


def every_collective(comm, new):
    team, size = comm.split(0), comm.size
    team.all_gather(new(), out=new(size))
    team.reduce_scatter(new(size), out=new())
    team.all_to_all(new(size), out=new(size))
    team.broadcast(new(), root=0)
    team.reduce(new(), root=0)
    team.barrier()
    team.synchronize()


def messages(comm, new):
    team = comm.split(0)
    sent = team.send(new(), (team.rank + 1) % team.size, async_op=True)
    team.recv(new(), (team.rank - 1) % team.size)
    sent.wait()
    team.synchronize()


def symmetric(comm, new):
    team = comm.split(0)
    team.all_reduce(team.empty(1000, "float32"))


def refused(comm, new):
    team = comm.split(0)
    with raising(ValueError):
        team.all_reduce(new(), "median")
    team.all_reduce(new())
    team.synchronize()


def mismatched(comm, new):
    team = comm.split(0)
    with raising(clique.MismatchError):
        team.all_reduce(new(), "max" if team.rank else "sum")
        team.synchronize()


def abandoned(comm, new):
    if (team := comm.split(0)).rank:
        with raising(clique.PeerLostError):
            team.all_reduce(new(), async_op=True).wait()
            team.synchronize()


def aborted_in_a_recv(comm, new):
    team = comm.split(0)
    comm.barrier()
    if team.rank == 0:
        return team.abort()
    with raising(clique.AbortedError):
        team.recv(new(), 0)
        team.synchronize()


def rejoined(comm, new):
    name = name_for(comm)
    team = clique.init(name, rank=comm.rank, size=comm.size, timeout=30)
    team.all_reduce(new())
    team.synchronize()
    comm.barrier()
    if comm.rank == 0:
        team.close()
    else:
        with raising(clique.PeerLostError):
            team.barrier()
        team = team.shrink()
    comm.barrier()
    if comm.rank == 0:
        team = clique.init(name, rank=0, size=comm.size, timeout=30, rejoin=True)
    team = grown(team, comm.size)
    team.all_reduce(new())
    team.synchronize()


def left_out(comm, new):
    team = comm.split(0 if comm.rank < 2 else None)
    if comm.rank == 1:
        team.timeout = 0.1
        with raising(clique.CollectiveTimeoutError):
            team.barrier()
        team.timeout = 30
        team = team.shrink()
    comm.barrier()
    if comm.rank == 0:
        with raising(clique.CollectiveTimeoutError):
            team.shrink()
    comm.barrier()


def never_formed(comm, new):
    name = name_for(comm)
    with raising(clique.CliqueError):
        clique.init(name, rank=comm.rank, size=comm.size + 1, timeout=0.3)


def never_taken_in(comm, new):
    name = name_for(comm)
    with raising(clique.CliqueError):
        clique.init(name, rank=comm.rank, size=comm.size, timeout=0.3, rejoin=True)


@contextmanager
def raising(kind):
    """`pytest.raises` would itself keep the error in a cycle."""
    with suppress(kind):
        yield
        raise AssertionError(f"no {kind.__name__}")


def name_for(comm):
    name = clique.unique_id("127.0.0.1" if comm._spans_nodes else None)
    return comm.broadcast(np.array([name], "S200")).item().decode()


ALL = [
    closed,
    dropped,
    queued,
    every_collective,
    messages,
    symmetric,
    refused,
    mismatched,
    abandoned,
    aborted_in_a_recv,
    rejoined,
    left_out,
    never_formed,
    never_taken_in,
]


def held(arrays=()):
    """Descriptors, mappings, threads, and those of these weak references that still live."""
    found = Counter(re.sub(r"clique-\w+", "clique", each) for each in holdings())
    found.update(thread.name for thread in threading.enumerate())
    return found + Counter(array=sum(each() is not None for each in arrays))


def await_no_more_than(before, arrays=(), after="it"):
    try:
        eventually(lambda: held(arrays) <= before)
    except AssertionError:
        raise AssertionError(f"{after} has left {held(arrays) - before}") from None


def check_nothing_stays(comm, make_array, lives=ALL):
    def new(parts=1):
        arrays.append(weakref.ref(array := make_array(1000 * parts)))
        return array

    arrays = []
    lives[0](comm, new)  # what a process makes once
    gc.disable()
    for life in lives:
        comm.barrier()
        before = held(arrays)
        life(comm, new)
        await_no_more_than(before, arrays, life.__name__)
