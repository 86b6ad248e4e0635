"""The small print of the public interface."""

import copy
import pickle
import weakref

import numpy as np
import pytest

import clique_client as clique
import harness
from reference import assert_same_bits, data, expected


@pytest.fixture
def comm():
    with clique.init(rank=0, size=1) as comm:
        yield comm


def test_explain_gives_the_path_and_is_no_call(comm):
    assert "one-shot with the data beside its flag" in comm.explain(data(0, 2))
    assert "one-shot with the data in shared memory" in comm.explain(data(0, 1000))
    large = comm.explain(np.empty(1 << 21, "float32")[::2])
    assert all(part in large for part in ("4194304 B", "two-shot", "because", "packed first"))
    with pytest.raises(ValueError, match="cannot explain"):
        comm.explain(data(0, 2), "nothing")
    assert comm.stats()["calls"] == 0


def test_stats_count_calls_and_bytes(comm):
    comm.all_reduce(data(0, 10))
    comm.all_reduce(data(0, 10)[::2], async_op=True)
    comm.barrier(device="cpu")
    stats = comm.stats()
    assert (stats["calls"], stats["bytes"], stats["gpu_calls"]) == (3, 60, 0)
    assert stats["shared_bytes"] > 0


def test_queued_calls_run_in_order_with_blocking_ones():
    def member(comm):
        x = data(comm.rank, 50_000, "int32")
        works = [comm.all_reduce(x, async_op=True) for _ in range(3)]
        comm.all_reduce(x)
        comm.all_reduce(x, async_op=True)
        comm.synchronize()
        assert all(work.wait() is x for work in works * 2)
        return x

    for got in harness.run(2, member):
        assert_same_bits(got, expected(2, 50_000, "int32") * 16)


def test_finished_call_lets_go_of_its_array(comm):
    x = data(0, 5)
    alive = weakref.ref(x)
    comm.all_reduce(x, async_op=True).wait()
    del x
    assert harness.eventually(lambda: alive() is None)


def test_closed_communicator_keeps_its_attributes_and_refuses_calls(comm):
    comm.timeout = float("inf")
    comm.close()
    assert (comm.rank, comm.size, repr(comm)) == (0, 1, "<Communicator, rank 0 of 1, closed>")
    for call in (comm.barrier, comm.synchronize, comm.stats, lambda: comm.all_reduce(data(0, 1))):
        with pytest.raises(clique.CliqueError, match="closed"):
            call()
    with pytest.raises(TypeError, match="each rank calls init"):
        copy.copy(comm)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (TypeError, {"name": b"bytes"}),
        (TypeError, {"rank": 0.0, "size": 2}),
        (TypeError, {"rank": 0, "size": True}),
        (TypeError, {"timeout": None}),
        (ValueError, {"timeout": 0}),
        (ValueError, {"timeout": float("nan")}),
        (ValueError, {"rank": 2, "size": 2}),
        (ValueError, {"rank": -1, "size": 2}),
        (ValueError, {"rank": 0, "size": 65}),
        (ValueError, {"rank": 1}),
        (ValueError, {"size": 2}),
    ],
    ids=str,
)
def test_bad_arguments_of_init(kind, arguments):
    with pytest.raises(kind, match="|".join(arguments)):
        clique.init(**arguments)


@pytest.mark.parametrize("name", [name for name in clique.__all__ if name.endswith("Error")])
def test_errors_survive_pickling(name):
    kind = getattr(clique, name)
    culprits = [[3, 1]] if kind in (clique.PeerLostError, clique.CollectiveTimeoutError) else []
    error = pickle.loads(pickle.dumps(kind("why", *culprits)))
    assert isinstance(error, clique.CliqueError) and isinstance(error, RuntimeError)
    assert (type(error), str(error)) == (kind, "why")
    assert vars(error) == ({"ranks": [1, 3]} if culprits else {})


def test_host_path_imports_neither_cupy_nor_torch():
    done = harness.script("""
        import sys, numpy, clique_client as clique
        with clique.init(timeout=float("inf")) as comm:
            comm.all_reduce(numpy.ones(9)[::2], async_op=True).wait()
            comm.all_reduce(bytearray(3))
            comm.barrier(), comm.explain(numpy.ones(1)), comm.stats(), comm.synchronize()
        print(comm.size, {"cupy", "torch", "cuda"} & set(sys.modules))
    """)
    assert (done.stdout, done.stderr) == ("1 set()\n", "")
