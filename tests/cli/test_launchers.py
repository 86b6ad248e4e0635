"""Where a rank's place comes from. Two jobs never get one name, and an unclear job is refused."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clique_client as clique
import harness
from clique_client._bootstrap import launcher
from clique_client._bootstrap.launcher import find_place
from clique_proto.lease import MAX_NAME
from clique_proto.v1.clique_pb2 import JoinRequest

# The variables of each launcher's rank, size and job.
LAUNCHERS = [
    ("RANK", "WORLD_SIZE", "MASTER_PORT"),
    ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    ("PMI_RANK", "PMI_SIZE", "PMI_JOBID"),
    ("PMI_RANK", "PMI_SIZE", "MASTER_PORT"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_ID"),
]
BATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8"
STEP = "SLURM_JOB_ID=7 SLURM_PROCID=1 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1"
PMI2 = f"{STEP} PMI_RANK=1 PMI_SIZE=8 PMI_JOBID=7.0"
TORCHRUN = "RANK=2 WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 TORCHELASTIC_RUN_ID=none MASTER_PORT=29500"
TWO_NODES = "SLURM_STEP_NUM_NODES=2"


def place(variables, name=None, rank=None, size=None):
    return find_place(name, rank, size, dict(each.split("=") for each in variables.split()))


def job_of(found):
    return found.name.rpartition(b"#")[0]


@given(st.sampled_from(LAUNCHERS), st.integers(2, 64), st.integers(0, 63), st.integers(0, 9999))
def test_launcher_gives_the_place_and_keeps_jobs_and_inits_apart(variables, size, rank, job):
    def found(rank, job):
        return place(" ".join(map("{}={}".format, variables, (rank, size, job))))

    rank %= size
    first, again, peer = found(rank, job), found(rank, job), found((rank + 1) % size, job)
    assert (first.rank, first.size) == (rank, size)
    assert first.name != again.name
    assert job_of(first) == job_of(again) == job_of(peer) != job_of(found(rank, job + 1))


def test_restarted_job_is_another():
    assert len({job_of(place(f"{TORCHRUN} TORCHELASTIC_RESTART_COUNT={n}")) for n in (0, 1)}) == 2


@pytest.mark.parametrize(
    ("variables", "arguments", "rank", "size"),
    [
        ("", {}, 0, 1),
        ("LOCAL_RANK=0", {}, 0, 1),
        ("WORLD_SIZE=1", {}, 0, 1),
        (BATCH, {}, 0, 1),
        (f"{BATCH} SLURM_STEP_ID=4294967290 SLURM_PTY_PORT=5", {}, 0, 1),  # salloc's shell
        (f"{BATCH} SLURM_STEP_ID=4294967294", {}, 0, 1),
        (STEP, {}, 1, 8),
        (f"{STEP} SLURM_STEP_NUM_TASKS=2", {}, 1, 2),  # srun --preserve-env
        (f"{STEP} WORLD_SIZE=8", {}, 1, 8),
        (f"{STEP} RANK=1 WORLD_SIZE=8", {}, 1, 8),
        (PMI2, {}, 1, 8),
        (f"{STEP} PMIX_NAMESPACE=slurm.pmix.7.0 PMIX_RANK=1", {}, 1, 8),
        (f"{STEP} {TWO_NODES} {TORCHRUN}", {}, 2, 3),
        (f"{STEP} RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=a", {}, 0, 1),
        (TORCHRUN, {"name": "", "rank": np.int64(4), "size": 5}, 4, 5),
        (TORCHRUN, {"rank": 2, "size": 3}, 2, 3),
        ("WORLD_SIZE=4 MASTER_PORT=1", {"rank": 3}, 3, 4),
        ("RANK=3 MASTER_PORT=1", {"size": 4}, 3, 4),
        ("RANK=3", {"size": 1}, 0, 1),
    ],
    ids=str,
)
def test_clear_job(variables, arguments, rank, size):
    found = place(variables, **arguments)
    assert (found.rank, found.size, found.store_address) == (rank, size, None)


@pytest.mark.parametrize(
    ("variables", "arguments", "advice"),
    [
        ("", {"rank": 0, "size": 2}, "pass init a name"),
        (TORCHRUN, {"rank": 0, "size": 2}, "pass init a name"),
        (TORCHRUN, {"rank": 0}, "pass init a name"),
        ("RANK=0 WORLD_SIZE=2", {}, "set MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost", {}, "set MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none", {}, "set MASTER_PORT"),
        (f"{BATCH} PMI_RANK=0 PMI_SIZE=2", {}, "set MASTER_PORT"),
        ("WORLD_SIZE=2 RANK=", {}, "WORLD_SIZE is set, but RANK is not"),
        ("RANK=0", {}, "RANK is set, but WORLD_SIZE is not"),
        ("OMPI_COMM_WORLD_RANK=0", {}, "but OMPI_COMM_WORLD_SIZE is not"),
        ("PMI_SIZE=2", {}, "but PMI_RANK is not"),
        ("SLURM_STEP_ID=0 SLURM_PROCID=0", {}, "but SLURM_NTASKS is not"),
        (f"{STEP} WORLD_SIZE=4", {}, "but RANK is not"),
        ("LOCAL_RANK=1", {}, "set RANK and WORLD_SIZE"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", {}, "set RANK and WORLD_SIZE"),
        ("MPI_LOCALNRANKS=2", {}, "set RANK and WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=2", {}, "but WORLD_SIZE only 1"),
        ("PMIX_RANK=1", {}, "set RANK and WORLD_SIZE"),
        (f"{STEP} RANK=0 WORLD_SIZE=1", {}, "unset RANK and WORLD_SIZE"),
        (f"{STEP} SLURM_PTY_PORT=5", {}, "clique run"),
        ("RANK=0 WORLD_SIZE=many", {}, "WORLD_SIZE must be an integer"),
    ],
    ids=str,
)
def test_unclear_job_is_refused_with_what_to_set(variables, arguments, advice):
    with pytest.raises(ValueError, match=advice):
        place(variables, **arguments)


@pytest.mark.parametrize(
    "variables",
    [
        f"{STEP} {TWO_NODES}",
        f"{PMI2} {TWO_NODES}",
        f"{STEP} {TWO_NODES} RANK=1 WORLD_SIZE=8",
        "RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4",
        "PMI_RANK=1 PMI_SIZE=8 MPI_LOCALNRANKS=4",
    ],
)
def test_job_on_two_nodes_is_never_taken_for_one(variables):
    with pytest.raises(clique.UnsupportedError, match=r"several nodes.*set MASTER_ADDR"):
        place(variables)
    assert str(place(f"{variables} MASTER_ADDR=head MASTER_PORT=7").store_address) == "head:7"


def test_hydra_jobs_of_one_batch_script_are_apart_and_ranks_may_be_scripts():
    source = "import os; from clique_client._bootstrap.job import find_job as f; "
    source += "print(f(os.environ, None, None).identity)"
    hydra = f"env {BATCH} PMI_JOBID=7.0 MASTER_PORT=1 PMI_SIZE=2 MPI_LOCALNRANKS=2"
    rank = '"$0" -c "$1"; :'
    proxy = f"""{hydra} PMI_RANK=0 {rank}; {hydra} PMI_RANK=1 sh -c '{rank}' "$0" "$1"; :"""
    command = ["sh", "-c", proxy, sys.executable, source]
    jobs = [set(subprocess.check_output(command).splitlines()) for _ in range(2)]
    assert len(jobs[0]) == len(jobs[1]) == 1 and jobs[0] != jobs[1]


@given(st.text(), st.text(), st.sampled_from([0, MAX_NAME - 2, 5000]))
def test_names_fit_and_stay_distinct(first, second, padding):
    names = [find_place("x" * padding + name, 0, 2, {}).name for name in (first, second)]
    assert (names[0] == names[1]) == (first == second)
    assert len(names[0]) <= MAX_NAME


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


def test_unnamed_init_that_timed_out_can_be_tried_again(tmp_path):
    def member(rank):
        if rank == 0:
            assert harness.caught(clique.init, timeout=0.05).ranks == [1]
            (tmp_path / "timed out").touch()
        harness.eventually((tmp_path / "timed out").exists)
        with clique.init(timeout=20) as comm:
            return comm.size

    job = {"WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": clique.unique_id()}
    with harness.Ranks(2, env=lambda rank: job | {"RANK": str(rank)}) as ranks:
        ranks.start_raw(member)
        assert ranks.results() == [2, 2]


def test_rejoin_with_no_name_means_the_latest_clique_and_a_respawned_rank_rejoins_once(monkeypatch):
    monkeypatch.setattr(launcher, "_unnamed_inits", Counter())
    monkeypatch.setattr(launcher, "_rejoined", set())
    env = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "1"}
    asked = [find_place(None, None, None, env, again) for again in (True, False, True)]
    assert [place.name[-2:] for place in asked] == [b"#1", b"#2", b"#2"]
    env["CLIQUE_RESPAWN_COUNT"] = "1"
    place = find_place("job", None, None, env)
    assert place.mode == JoinRequest.REJOIN_OR_FORM
    launcher.note_joined(place)
    assert find_place("job", None, None, env).mode == JoinRequest.FORM
