"""The benchmark of GPU ranks that run at the same time: under MPS, or with a GPU each."""

import argparse
from collections.abc import Mapping

import clique_client as clique
from rig import flags
from rig.compare import comparison
from rig.data import gpu_data
from rig.targets import Targets
from rig.timing import GpuBursts, use_gpu


def options(description: str | None, ranks: int = 2) -> argparse.Namespace:
    sizes = "1K,4K,16K,64K,256K,1M,4M,16M,64M,256M"
    parser = flags.comparison_parser(description, sizes=sizes, peers=["symm", "nccl"], seconds=0.05)
    parser.set_defaults(ranks=ranks)
    modes = flags.names_from(["graph", "eager"])
    parser.add_argument("--modes", type=modes, default="graph,eager", help="tables to run")
    parser.add_argument("--calls", type=flags.positive, default=32, help="calls in a burst")
    return flags.parse_with_collectives(parser)


def rank(
    chosen: argparse.Namespace, place: str, targets: Mapping[str, Targets], *, gpu_each: bool
) -> int:
    with clique.init(timeout=60.0) as comm:
        gpu = use_gpu(comm.rank if gpu_each else 0)
        # One card's copy rate is no floor for ranks that each have a card.
        others = chosen.peers if gpu_each else [*chosen.peers, "floor"]
        with comparison(
            comm, "cuda", chosen.sizes, others, chosen.json, chosen.collective, gpu_each=gpu_each
        ) as contest:
            data = gpu_data(comm.rank, comm.size, max(chosen.sizes) // 4)
            for mode in chosen.modes:
                method = GpuBursts(comm, data, chosen.calls, graph=mode == "graph")
                title = f"{gpu} {place}, {mode}"
                contest.table(title, method, chosen.sizes, chosen.seconds, targets[mode])
            return 1 if contest.wrong else 0
