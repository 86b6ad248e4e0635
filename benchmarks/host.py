"""Collectives on the host: Clique beside Open MPI (through mpi4py) and Gloo."""

import argparse
import os

from rig import flags, job
from rig.collectives import COLLECTIVES
from rig.compare import comparison
from rig.data import host_data
from rig.timing import HostCalls

import clique_client as clique

_TARGETS = dict.fromkeys(COLLECTIVES, 1.0)


def _options() -> argparse.Namespace:
    sizes = "8,128,1K,4K,16K,64K,256K,1M,4M,16M,64M"
    parser = flags.comparison_parser(__doc__, sizes=sizes, peers=["mpi", "gloo"], seconds=0.3)
    return flags.parse_with_collectives(parser)


def _driver() -> int:
    options = _options()
    mpirun = job.find_mpirun() if "mpi" in options.peers else None
    with job.own_daemon():
        return job.run_mpi_ranks(options.ranks, mpirun) if mpirun else job.run_ranks(options.ranks)


def _rank() -> int:
    options = _options()
    cores = sorted(os.sched_getaffinity(0))
    with (
        clique.init() as comm,
        comparison(
            comm, "cpu", options.sizes, options.peers, options.json, options.collective
        ) as contest,
    ):
        if comm.size <= len(cores):
            # Spread out, since neighbouring numbers are often two threads of one core.
            os.sched_setaffinity(0, {cores[comm.rank * len(cores) // comm.size]})
        method = HostCalls(comm, host_data(comm.rank, comm.size, max(options.sizes) // 4))
        contest.table(f"Host, {len(cores)} cores", method, options.sizes, options.seconds, _TARGETS)
        return 1 if contest.wrong else 0


if __name__ == "__main__":
    job.main(_driver, _rank)
