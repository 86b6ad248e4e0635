"""The data methods are the extension's, and still behave as Python functions."""

import inspect
import pickle
import sys
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

import clique_client as clique
import harness
from reference import data

NAMES = [
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
]


@pytest.fixture
def comm():
    with clique.init(rank=0, size=1) as comm:
        yield comm


def python_calls(call):
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return entered[1:]


@pytest.mark.parametrize("name", NAMES)
def test_a_plain_call_runs_no_python(comm, name):
    method, x = getattr(comm, name), data(0, 4)
    assert python_calls(lambda: method(x)) == []
    assert python_calls(lambda: method(x=x, stream=None, async_op=False)) == []


@pytest.mark.parametrize("name", NAMES)
def test_nor_does_one_on_a_tensor_of_a_new_length(comm, name):
    torch = pytest.importorskip("torch")
    method = getattr(comm, name)
    method(torch.ones(3))
    x = torch.ones(5, 2)
    assert python_calls(lambda: method(x)) in ([], ["empty"])


def test_nor_does_one_with_counts(comm):
    x = data(0, 4)
    assert python_calls(lambda: comm.all_to_all(x, send_counts=[4], recv_counts=(4,))) == []


@pytest.mark.parametrize("name", [*NAMES, "send", "recv", "barrier"])
def test_they_pass_for_functions(comm, name):
    method = getattr(clique.Communicator, name)
    assert inspect.isfunction(method) and inspect.ismethod(getattr(comm, name))
    assert method.__name__ == name and method.__doc__
    assert "self" not in inspect.signature(getattr(comm, name)).parameters
    assert f"def {name}(" in inspect.getsource(method)
    assert pickle.loads(pickle.dumps(method)) is method
    assert weakref.WeakMethod(getattr(comm, name))() == getattr(comm, name)
    with mock.patch.object(method, "label", "mine", create=True):
        assert getattr(comm, name).label == "mine"


def test_a_program_can_mock_and_patch_them(comm):
    x = data(0, 4)
    stand_in = mock.create_autospec(clique.Communicator, instance=True)
    stand_in.all_reduce(x, "avg")
    with pytest.raises(TypeError):
        stand_in.all_reduce()
    original = clique.Communicator.all_reduce
    with mock.patch.object(clique.Communicator, "all_reduce", autospec=True) as spy:
        spy.side_effect = original
        assert comm.all_reduce(x) is x
    spy.assert_called_once_with(comm, x)


def test_arguments_bind_as_in_python(comm):
    x, out = data(0, 4), np.zeros(4, "float32")
    for call, complaint in [
        (lambda: comm.all_reduce(), "missing 1 required"),
        (lambda: comm.all_reduce(op="sum"), "missing 1 required"),
        (lambda: comm.send(x), "missing 1 required"),
        (lambda: comm.all_reduce(x, "sum", out), "positional arguments"),
        (lambda: comm.all_reduce(x, x=x), "multiple values"),
        (lambda: comm.all_reduce(x, root=0), "unexpected keyword"),
        (lambda: comm.barrier(None), "positional argument"),
        (lambda: clique.Communicator.barrier(), "missing 1 required"),
    ]:
        with pytest.raises(TypeError, match=complaint):
            call()
    assert comm.stats()["calls"] == 6  # the refused collectives' numbers
    assert comm.all_reduce(x, **{"".join(["o", "ut"]): out}) is out
    assert clique.Communicator.all_reduce(self=comm, x=x) is x
    np.testing.assert_array_equal(out, x)


def test_records_with_padding_gather_in_place_and_into_an_equal_type():
    padded = np.dtype([("a", "u1"), ("b", "f8")], align=True)

    def rank(comm):
        out = np.zeros(4, padded)
        own = out[2 * comm.rank :][:2]
        own["b"] = comm.rank + 1
        comm.all_gather(own, out=out)
        records = comm.all_gather(own, out=np.zeros(4, padded).view(np.recarray))
        return out["b"].tolist(), records.b.tolist()

    assert harness.run(2, rank) == [([1, 1, 2, 2],) * 2] * 2


def test_a_waiting_call_learns_why_another_thread_aborted_though_that_closed_too():
    def rank(comm):
        if comm.rank == 1:
            harness.eventually(comm._dispatcher.session.member.halted)
            return None

        def abort_and_close():
            harness.eventually(lambda: comm.stats()["calls"])
            comm.abort("stuck")
            comm.close()

        threading.Thread(target=abort_and_close).start()
        return repr(harness.caught(comm.all_reduce, data(0, 4)))

    assert harness.run(2, rank)[0] == "AbortedError('rank 0 aborted the clique: stuck')"


def test_a_daemon_thread_in_python_inside_a_call_sleeps_when_the_process_exits():
    """If it were unwound, the extension would let go of objects without the GIL."""
    done = harness.script("""
        import os, sys, threading, time
        import clique_client as clique

        class Slow:
            @property
            def __cuda_array_interface__(self):
                inside.set()
                while True:
                    time.sleep(0.001)

        class Last:
            def __del__(self, sleep=time.sleep, access=os.access, write=os.write):
                sleep(0.1)
                write(1, b"asleep" if access(self.task, 0) else b"unwound")

        inside, comm = threading.Event(), clique.init()
        thread = threading.Thread(target=comm.all_gather, args=(Slow(),), daemon=True)
        thread.start(), inside.wait()
        sys.last = Last()
        sys.last.task = f"/proc/self/task/{thread.native_id}"
        """)
    assert (done.returncode, done.stdout) == (0, "asleep"), done.stderr
