"""What `clique status` and `clique doctor` say about GPUs."""

import json
import os
import subprocess
import sys

import pytest

import gpu_tools as gpu
from clique_client._bootstrap.daemon import Daemon
from clique_client._cli import monitor, status_view
from clique_client._cli.doctor.gpu import reaches
from harness import eventually

pytestmark = pytest.mark.gpu


def own_clique():
    cliques = status_view.as_dict(monitor.read_status(Daemon.find()))["cliques"]
    mine = (c for c in cliques if any(rank["pid"] == os.getpid() for rank in c["ranks"]))
    return min(mine, key=lambda clique: clique["age_seconds"])


@pytest.mark.parametrize(
    ("_pool", "wait"),
    [(("processes", 2), "gpu"), (("mps", 2), "gpu_kernel")],
    ids=["gates", "spins"],
    indirect=["_pool"],
)
def test_status_names_the_rank_that_a_replayed_graph_waits_for(ranks, wait):
    def settled(condition):
        """The status once the condition holds, or else as it is, for the assertions to show."""
        try:
            return eventually(lambda: condition(status := own_clique()) and status)
        except AssertionError:
            return own_clique()

    def rank(comm):
        with gpu.new_stream():
            gpu.check_every_algorithm(comm)
            x = gpu.mine(comm, 250)
            graph = gpu.capture(comm, lambda: comm.all_reduce(x))
            during = comm.rank and settled(lambda s: s["ranks"][0]["waiting_seconds"] > 0.5)
            graph.launch()
            gpu.check(comm, x)
            if comm.rank == 0:
                comm.barrier()
                return None
            after = settled(lambda status: status["ranks"][0]["wait"] == "host")
            comm.barrier()
            return during, after, reaches(gpu.cupy(), 0, 0)

    during, after, reached = ranks.run(rank)[1]
    waiter, late = during["ranks"]
    assert (waiter["wait"], waiter["waiting_for"], during["culprits"]) == (wait, [1], [1]), during
    assert 0.5 < waiter["waiting_seconds"] < 30 and late["wait"] == "none", during
    assert waiter["gpu"] == late["gpu"] and waiter["gpu"].startswith("GPU-"), during
    assert waiter["device_bytes"] and late["export_misses"], during
    assert [rank["wait"] for rank in after["ranks"]] == ["host", "none"], after
    assert reached


def test_doctor_tries_the_gpu():
    command = [sys.executable, "-m", "clique_client", "doctor", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    print(done.stdout, done.stderr)
    outcomes = {finding["check"]: finding["outcome"] for finding in json.loads(done.stdout)}
    assert [outcomes.get(check) for check in ("driver", "CuPy", "cuda:0")] == ["ok"] * 3
    assert {"peer access", "MPS"} <= set(outcomes)
    assert done.returncode == 0
