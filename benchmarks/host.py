"""Collectives on the host: Clique beside Intel MPI, Open MPI or MPICH (through mpi4py) and Gloo."""

import argparse
import functools
import os

from rig import flags, job, targets
from rig.compare import comparison
from rig.data import host_data
from rig.timing import HostCalls

import clique_client as clique


def _options() -> argparse.Namespace:
    sizes = "8,128,1K,4K,16K,64K,256K,1M,4M,16M,64M"
    parser = flags.comparison_parser(__doc__, sizes=sizes, peers=["mpi", "gloo"], seconds=0.3)
    parser.add_argument(
        "--mpirun", default=job.find_mpirun(), help="the launcher of the MPI to use"
    )
    return flags.parse_with_collectives(parser)


def _driver() -> int:
    options = _options()
    mpirun = options.mpirun if "mpi" in options.peers else None
    with job.own_daemon():
        return job.run_mpi_ranks(options.ranks, mpirun) if mpirun else job.run_ranks(options.ranks)


def _rank() -> int:
    options = _options()
    cores = sorted(os.sched_getaffinity(0))
    others = ["symmetric", *options.peers, "floor"]
    title = f"Host, {len(cores)} cores"
    if "mpi" in options.peers and options.mpirun:
        title += f", beside {job.mpi_name(options.mpirun)}"
    with (
        clique.init() as comm,
        comparison(comm, "cpu", options.sizes, others, options.json, options.collective) as contest,
    ):
        job.pin(comm.rank, comm.size)
        method = HostCalls(comm, host_data(comm.rank, comm.size, max(options.sizes) // 4))
        aims = functools.partial(targets.host, cores=len(cores))
        contest.table(title, method, options.sizes, options.seconds, aims)
        return 1 if contest.wrong else 0


if __name__ == "__main__":
    job.main(_driver, _rank)
