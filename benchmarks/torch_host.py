"""torch.distributed's collectives on the host: the clique backend beside Gloo.

With --nodes, the ranks are divided among daemons that stand for nodes, and Gloo stays flat.
"""

import argparse
import os

from rig import flags, job, targets
from rig.collectives import ALL_REDUCES
from rig.compare import comparison
from rig.data import host_data
from rig.timing import HostCalls

import clique_client as clique


def _options() -> argparse.Namespace:
    sizes = "8,1K,16K,256K,1M,4M,16M,64M"
    parser = flags.comparison_parser(__doc__, sizes=sizes, peers=["gloo"], seconds=0.3)
    parser.add_argument("--nodes", type=flags.positive, default=1, help="daemons, on loopback")
    options = flags.parse_with_collectives(parser)
    if options.nodes > options.ranks:
        parser.error("every node needs a rank")
    return options


def across_nodes(collective: str, size: int, ranks: int) -> targets.Target:
    if collective not in ALL_REDUCES:
        return targets.Target()
    return targets.Target(1.4 if size >= 64 * targets.MIB else 1.1 if size >= targets.MIB else 0.9)


def _driver() -> int:
    options = _options()
    with job.own_daemon(options.nodes):
        return job.run_ranks(options.ranks)


def _rank() -> int:
    options = _options()
    title, aims = f"torch.distributed, {len(os.sched_getaffinity(0))} cores", targets.backend
    if options.nodes > 1:
        title, aims = f"{title}, {options.nodes} nodes on loopback", across_nodes
    # The rig's own barriers stay on one daemon, so that they disturb neither contender.
    with clique.init() as comm:
        os.environ["CLIQUE_DIR"] = str(job.node_directory(comm.rank * options.nodes // comm.size))
        chosen = (options.sizes, options.peers, options.json, options.collective)
        with comparison(comm, "cpu", *chosen, through_torch=True) as contest:
            method = HostCalls(comm, host_data(comm.rank, comm.size, max(options.sizes) // 4))
            contest.table(title, method, options.sizes, options.seconds, aims)
            return 1 if contest.wrong else 0


if __name__ == "__main__":
    job.main(_driver, _rank)
