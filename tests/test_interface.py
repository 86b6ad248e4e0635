"""The small print of the public interface, and where a rank's place comes from."""

import copy
import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clique_client as clique
import harness
from clique_client._setup.launcher import find_place
from clique_proto.lease import MAX_NAME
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
    assert isinstance(error, clique.CliqueError)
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


# The variables of each launcher's rank, size and job.
LAUNCHERS = [
    ("RANK", "WORLD_SIZE", "MASTER_PORT"),
    ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    ("PMI_RANK", "PMI_SIZE", "PMI_JOBID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_ID"),
]


@given(st.sampled_from(LAUNCHERS), st.integers(2, 64), st.integers(0, 63), st.integers(0, 9999))
def test_launcher_gives_the_place_and_keeps_jobs_and_inits_apart(variables, size, rank, job):
    def place(job):
        values = map(str, (rank % size, size, job))
        return find_place(None, None, None, dict(zip(variables, values, strict=True)))

    first, again, other = place(job), place(job), place(job + 1)
    assert (first.rank, first.size) == (rank % size, size)
    assert first.name != again.name
    jobs = [found.name.rpartition(b"#")[0] for found in (first, again, other)]
    assert jobs[0] == jobs[1] != jobs[2]


@given(st.text(), st.text(), st.sampled_from([0, MAX_NAME - 2, 5000]))
def test_names_fit_and_stay_distinct(first, second, padding):
    names = [find_place("x" * padding + name, 0, 2, {}).name for name in (first, second)]
    assert (names[0] == names[1]) == (first == second)
    assert len(names[0]) <= MAX_NAME


def test_innermost_launcher_wins_and_arguments_beat_it():
    batch = {"SLURM_PROCID": "1", "SLURM_NTASKS": "8"}
    step = {**batch, "SLURM_STEP_ID": "0"}
    torchrun = {**step, "RANK": "2", "WORLD_SIZE": "3"}
    places = [find_place("", None, None, env) for env in ({}, batch, step, torchrun)]
    places.append(find_place("", np.int64(4), 5, torchrun))
    assert [(p.rank, p.size) for p in places] == [(0, 1), (0, 1), (1, 8), (2, 3), (4, 5)]


def test_launcher_that_makes_no_sense_is_refused():
    with pytest.raises(clique.UnsupportedError, match="several nodes"):
        find_place(None, None, None, {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"})
    with pytest.raises(ValueError, match="WORLD_SIZE must be an integer"):
        find_place(None, None, None, {"RANK": "0", "WORLD_SIZE": "many"})


JOB = """
import sys, numpy, clique_client as clique
with clique.init(size=1) as alone, clique.init(timeout=30) as a, clique.init(timeout=30) as b:
    x = b.all_reduce(a.all_reduce(numpy.array([a.rank + 1])))
    with open(f"{sys.argv[1]}/rank{a.rank}", "w") as file:
        print(alone.size, a.size, x[0], file=file)
"""


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_real_launcher(tmp_path, launcher):
    job = [sys.executable, "-c", JOB, tmp_path]
    if launcher == "torchrun":
        if not importlib.util.find_spec("torch"):
            pytest.skip("needs torch")
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["--no-python"]
    else:
        if not (mpirun := shutil.which("mpirun", path=sysconfig.get_path("scripts"))):
            pytest.skip("needs the openmpi package")
        command = [mpirun, "-n", "2", "--oversubscribe"]
        command += ["--allow-run-as-root"] * (os.geteuid() == 0)
    done = subprocess.run([*command, *job], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["1 2 6\n"] * 2
