"""Checks of the daemon, the kernel and the limits."""

import os
import resource
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

from clique_client._bootstrap.daemon import Daemon
from clique_client._cli import monitor
from clique_client._cli.doctor.finding import Finding
from clique_client._cli.doctor.trial import sums_exactly
from clique_client._core.errors import CliqueError, DaemonError
from clique_proto import linux

# A rank holds one for each clique and each peer, and more while it maps the peers' memory.
_RANK_FILES = 1024
# One user at the default limits takes about half of this.
_DAEMON_FILES = 1 << 17
_READ_PARENT = """
import os, sys
from clique_kernels._host import read_process
sys.exit(not read_process(os.getppid(), int(sys.argv[1]), 1))
"""


def findings() -> Iterator[Finding]:
    yield from _daemon(Daemon.find())
    yield _pidfds()
    yield _direct_reads()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if most < _RANK_FILES:
        detail = f"a rank may open {most} files, too few for large cliques"
        yield Finding("limits", "warning", detail, f"run `ulimit -n {_RANK_FILES}` before the job")
    else:
        yield Finding("limits", "ok", f"a rank may open {most} files")


def _daemon(daemon: Daemon) -> Iterator[Finding]:
    try:
        status = monitor.read_status(daemon, daemon_only=True).daemon
    except DaemonError as error:
        detail, remedy = str(error).removesuffix(f": {daemon.remedy}"), daemon.remedy
        if "protocol" in detail:
            remedy = "install the same release of clique-daemon for the job and for the daemon"
        yield Finding("daemon", "failed", detail, remedy)
        return
    if status.problem:
        remedy = "make room in the daemon's /dev/shm, or raise its limit on open files"
        yield Finding("daemon", "failed", status.problem, remedy)
        return
    yield Finding(
        "daemon",
        "ok",
        f"{'a private one' if daemon.private else 'serving'} in {daemon.directory}, "
        f"protocol {status.protocol_version}, layout {status.layout_version}",
    )
    if not daemon.private and status.max_open_files < _DAEMON_FILES:
        detail = f"the daemon may open {status.max_open_files} files, which one user could use up"
        remedy = f"give it a hard limit of {_DAEMON_FILES} or more (systemd: LimitNOFILE=)"
        yield Finding("daemon limits", "warning", detail, remedy)
    try:
        problem = None if sums_exactly(np.asarray, np.asarray) else "the sum was wrong"
    except (CliqueError, OSError) as error:
        problem = str(error)
    if problem:
        yield Finding("host", "failed", problem, "see the daemon's log, and `clique status`")
    else:
        yield Finding("host", "ok", "two ranks formed a clique, and their sum was exact")


def _pidfds() -> Finding:
    try:
        os.close(linux.pidfd_open(os.getpid()))
    except OSError as error:
        detail = f"no pidfds ({error}), so a rank's death may be noticed later"
        remedy = "use Linux 5.3 or later, and a seccomp profile that allows pidfd_open"
        return Finding("kernel", "warning", detail, remedy)
    return Finding("kernel", "ok", f"Linux {os.uname().release}, with pidfds")


def _direct_reads() -> Finding:
    """Yama lets a process read its children only, so here a child reads its parent."""
    byte = np.zeros(1)
    if subprocess.run([sys.executable, "-Pc", _READ_PARENT, str(byte.ctypes.data)]).returncode:
        detail = "ranks may not read each other's memory, so a scatter's root copies every piece"
        return Finding("direct reads", "absent", detail)
    return Finding("direct reads", "ok", "ranks read a long scatter's pieces from the root's array")
