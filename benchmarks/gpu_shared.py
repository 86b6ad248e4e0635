"""Collectives on one GPU without MPS: Clique beside Gloo, NCCL and torch symmetric memory."""

import argparse

from rig import flags, job, targets
from rig.compare import comparison
from rig.data import gpu_data
from rig.timing import GpuSteps, use_gpu

import clique_client as clique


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
    gpu, others = use_gpu(), [*options.peers, "floor"]
    with (
        clique.init(timeout=60.0) as comm,
        comparison(
            comm, "cuda", options.sizes, others, options.json, options.collective
        ) as contest,
    ):
        method = GpuSteps(comm, gpu_data(comm.rank, comm.size, max(options.sizes) // 4))
        title = f"{gpu} without MPS"
        contest.table(title, method, options.sizes, options.seconds, targets.time_sliced)
        return 1 if contest.wrong else 0


if __name__ == "__main__":
    job.main(_driver, _rank)
