"""torch.distributed's collectives on the host: the clique backend beside Gloo."""

import argparse

from rig import contenders, flags, job
from rig.compare import comparison
from rig.data import host_data
from rig.timing import HostCalls

import clique_client as clique

_TARGETS = {"all_reduce": 4.0}


def _options() -> argparse.Namespace:
    sizes = "8,1K,16K,256K,1M,4M,16M,64M"
    parser = flags.comparison_parser(__doc__, sizes=sizes, peers=["gloo"], seconds=0.3)
    return flags.parse_with_collectives(parser)


def _backend(setting: contenders.Setting) -> contenders.Ways:
    import torch.distributed as dist

    contenders._world_group(setting)
    return contenders._through_group(setting, dist.new_group(backend="clique"))


def _driver() -> int:
    options = _options()
    with job.own_daemon():
        return job.run_ranks(options.ranks)


def _rank() -> int:
    options = _options()
    contenders.CONTENDERS["clique"] = _backend
    with (
        clique.init() as comm,
        comparison(
            comm, "cpu", options.sizes, options.peers, options.json, options.collective
        ) as contest,
    ):
        method = HostCalls(comm, host_data(comm.rank, comm.size, max(options.sizes) // 4))
        title = "torch.distributed on the host"
        contest.table(title, method, options.sizes, options.seconds, _TARGETS)
        return 1 if contest.wrong else 0


if __name__ == "__main__":
    job.main(_driver, _rank)
