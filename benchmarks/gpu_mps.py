"""All-reduce on one GPU under MPS, back to back: Clique beside torch symmetric memory."""

import argparse

from rig import flags, job
from rig.compare import comparison
from rig.data import gpu_data
from rig.timing import GpuBursts, use_gpu

import clique_client as clique

# In a graph, Clique may take 1.2 times as long as its peer.
_TARGETS: dict[str, dict[str, float]] = {"graph": {"all_reduce": 1 / 1.2}, "eager": {}}


def _options() -> argparse.Namespace:
    parser = flags.comparison_parser(
        __doc__, sizes="4K,16K,64K,256K,1M,4M,16M,64M", peers=["symm"], seconds=0.08
    )
    parser.add_argument(
        "--modes",
        type=flags.names_from(list(_TARGETS)),
        default="graph,eager",
        help="tables to run",
    )
    parser.add_argument("--calls", type=flags.positive, default=32, help="calls in a burst")
    return parser.parse_args()


def _driver() -> int:
    options = _options()
    job.require_gpu()
    with job.own_daemon():
        return job.run_ranks(options.ranks, mps=True)


def _rank() -> int:
    options = _options()
    gpu = use_gpu()
    with (
        clique.init(timeout=60.0) as comm,
        comparison(comm, "cuda", options.sizes, options.peers, options.json) as contest,
    ):
        data = gpu_data(comm.rank, comm.size, max(options.sizes) // 4)
        for mode in options.modes:
            method = GpuBursts(comm, data, options.calls, graph=mode == "graph")
            title = f"One {gpu} under MPS, {mode}, {options.calls} calls back to back"
            contest.table(title, method, options.sizes, options.seconds, _TARGETS[mode])
        return 1 if contest.wrong else 0


if __name__ == "__main__":
    job.main(_driver, _rank)
