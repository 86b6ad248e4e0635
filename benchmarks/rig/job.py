"""A benchmark is one script with two roles: the driver, and the ranks that it starts."""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from clique_client._cli.gpus import find_driver, why_no_gpu
from clique_client._cli.launcher import DEFAULT_GRACE, launch
from clique_client._cli.messages import CommandError
from clique_client._cli.sessions import Sessions

_SCRATCH = "CLIQUE_BENCHMARK_SCRATCH"
_DAEMON_WAIT = 30.0
_LOOPBACK_ONLY = Path(__file__).with_name("loopback_only.py")
_ISOLATED = ["unshare", "--net", "--map-root-user", sys.executable, "-P", str(_LOOPBACK_ONLY)]


def main(driver: Callable[[], int], rank: Callable[[], int]) -> None:
    """Play this process's role, and exit with its status."""
    try:
        sys.exit(rank() if _SCRATCH in os.environ else driver())
    except CommandError as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")


def require_gpu() -> None:
    """Stop with the reason unless there is a GPU."""
    if obstacle := why_no_gpu():
        raise CommandError(f"this needs a GPU, but {obstacle}")


def count_gpus() -> int:
    driver = None if why_no_gpu() else find_driver()
    return driver.gpus if driver else 0


def scratch() -> Path:
    """A directory that the driver and its ranks share."""
    return Path(os.environ[_SCRATCH])


@contextlib.contextmanager
def own_daemon(nodes: int = 1) -> Iterator[None]:
    """Give the jobs started inside the block a scratch directory and a daemon for each node."""
    with tempfile.TemporaryDirectory(prefix="clique-") as directory, Sessions() as sessions:
        os.environ[_SCRATCH] = directory
        for node in range(nodes):
            _start_daemon(sessions, node_directory(node))
        os.environ["CLIQUE_DIR"] = str(node_directory(0))
        yield


def node_directory(node: int) -> Path:
    return scratch() / f"daemon-{node}"


def _start_daemon(sessions: Sessions, sockets: Path) -> None:
    sockets.mkdir(mode=0o700)
    pid = sessions.start([sys.executable, "-m", "clique_daemon", "--dir", str(sockets)], os.environ)
    deadline = time.monotonic() + _DAEMON_WAIT
    while not all((sockets / name).exists() for name in ("grpc.sock", "lease.sock")):
        if sessions.returncode(pid) is not None or time.monotonic() > deadline:
            raise CommandError("the daemon did not start")
        time.sleep(0.01)


def run_ranks(size: int, *, mps: bool = False) -> int:
    """Run this script, with the same flags, as the ranks of a job."""
    # Killing an MPS client with work in flight can wedge the server and its other clients.
    return launch(_this_script(), size, mps=mps, grace=math.inf if mps else DEFAULT_GRACE)


def run_mpi_ranks(size: int, mpirun: str) -> int:
    """Like `run_ranks`, under an MPI's launcher and with its best settings for one machine."""
    crowded = size > len(os.sched_getaffinity(0))
    os.environ.update(
        # Both MPIs allocate a temporary for each large call. Kept in the heap, it is not faulted
        # in afresh every time.
        MALLOC_MMAP_MAX_="0",
        MALLOC_TRIM_THRESHOLD_=str(1 << 32),
        OMPI_MCA_pml="ob1",
        OMPI_MCA_btl="self,vader",
        OMPI_MCA_mpi_yield_when_idle=str(int(crowded)),
        OMP_NUM_THREADS="1",
    )
    if re.search(r"AuthenticAMD\ncpu family\s*: 25\n", Path("/proc/cpuinfo").read_text()):
        # On Zen 3, memcpy's `rep movsb` crawls between arrays of some alignments.
        os.environ.setdefault("GLIBC_TUNABLES", f"glibc.cpu.x86_rep_movsb_threshold={1 << 30}")
    # Ranks pin only their main thread, since Gloo's helper threads need cores of their own.
    flags = ["-n", str(size), "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
    if (name := mpi_name(mpirun)) != "Open MPI":
        flags = ["-n", str(size), "-launcher", "fork", "-localhost", "127.0.0.1"]
        os.environ.update(MPIR_CVAR_ENABLE_HEAVY_YIELD=str(int(crowded)), UCX_TLS="self,sm")
        # mpi4py must load the library that belongs to this launcher.
        programs = Path(shutil.which(mpirun) or mpirun).resolve().parent
        library = programs.parent / "lib" / "libmpi.so.12"
        os.environ["MPI4PY_LIBMPI"] = str(library) if library.exists() else "libmpich.so.12"
        if name == "Intel MPI":
            os.environ.update(I_MPI_FABRICS="shm", I_MPI_PIN="0", I_MPI_WAIT_MODE=str(int(crowded)))
            os.environ["PATH"] += f"{os.pathsep}{programs}"  # for its proxies
    with Sessions() as sessions:
        pid = sessions.start([*_ISOLATED, mpirun, *flags, *_this_script()], os.environ)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        return 0 if sessions.returncode(pid) == 0 else 1


def pin(rank: int, size: int) -> None:
    """Give this thread a core of its own, if there is one for each rank."""
    if size <= len(cores := sorted(os.sched_getaffinity(0))):
        # Spread out, since neighbouring numbers are often two threads of one core.
        os.sched_setaffinity(0, {cores[rank * len(cores) // size]})


def find_mpirun() -> str | None:
    """The mpirun beside this Python, which belongs to its `openmpi` package, else that on PATH."""
    return shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")


def mpi_name(mpirun: str) -> str:
    try:
        version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        raise CommandError(f"cannot run {mpirun}: {error.strerror}") from None
    if "Intel" in version:
        return "Intel MPI"
    return "MPICH" if "HYDRA" in version else "Open MPI"


def leave_note(rank: int, note: dict[str, Any]) -> None:
    """Hand a rank's findings to the driver."""
    (scratch() / f"note-{rank}.json").write_text(json.dumps(note))


def take_notes(size: int) -> list[dict[str, Any]]:
    """What each rank of the last job left, in rank order."""
    notes = []
    for rank in range(size):
        path = scratch() / f"note-{rank}.json"
        if not path.exists():
            raise CommandError(f"rank {rank} ended before it had measured everything")
        notes.append(json.loads(path.read_text()))
        path.unlink()
    return notes


def _this_script() -> list[str]:
    return [sys.executable, *sys.argv]
