"""Collectives on one GPU without MPS: Clique beside Gloo, NCCL and torch symmetric memory."""

import argparse

from rig import flags, job
from rig.collectives import COLLECTIVES
from rig.compare import comparison
from rig.data import gpu_data
from rig.timing import GpuSteps, use_gpu

import clique_client as clique

_TARGETS = dict.fromkeys(COLLECTIVES, 1.0) | {"all_reduce": 2.0}


def _options() -> argparse.Namespace:
    parser = flags.comparison_parser(
        __doc__, sizes="4K,64K,1M,16M,64M", peers=["gloo", "nccl", "symm"], seconds=0.15
    )
    return flags.parse_with_collectives(parser)


def _driver() -> int:
    options = _options()
    job.require_gpu()
    with job.own_daemon():
        return job.run_ranks(options.ranks)


def _rank() -> int:
    options = _options()
    gpu = use_gpu()
    with (
        clique.init(timeout=60.0) as comm,
        comparison(
            comm, "cuda", options.sizes, options.peers, options.json, options.collective
        ) as contest,
    ):
        method = GpuSteps(comm, gpu_data(comm.rank, comm.size, max(options.sizes) // 4))
        title = f"One {gpu} without MPS, with the kernel that writes each input"
        contest.table(title, method, options.sizes, options.seconds, _TARGETS)
        return 1 if contest.wrong else 0


if __name__ == "__main__":
    job.main(_driver, _rank)
