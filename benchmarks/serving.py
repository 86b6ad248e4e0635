"""What tensor-parallel decoding sends, beside vLLM's and FlashInfer's kernels, under MPS."""

import argparse

from rig import flags, job, report
from rig.timing import use_gpu

import clique_client as clique

_TABLES = {
    "graph": ("all-reduce in a graph", ["clique", "vllm", "flashinfer"]),
    "queued": ("eager all-reduce, queued behind other work", ["clique", "vllm"]),
    "fused": ("all-reduce, residual and RMSNorm in a graph", ["clique", "unfused", "flashinfer"]),
    "block": ("two matmuls and the fused call in a graph", ["clique", "unfused", "flashinfer"]),
}


def _options() -> argparse.Namespace:
    def counts(text: str) -> list[int]:
        return [flags.positive(part) for part in text.split(",")]

    parser = flags.base_parser(__doc__)
    tables = flags.names_from(list(_TABLES))
    parser.add_argument("--rows", type=tables, default=",".join(_TABLES), help="what to measure")
    parser.add_argument("--tokens", type=counts, default="1,4,16,32,64,256", help="with commas")
    parser.add_argument("--hidden", type=counts, default="4096,8192", help="with commas")
    flags.add_sizes(parser, "4K,64K,256K,1M,4M,16M")
    parser.add_argument("--turns", type=flags.positive, default=9, help="samples of each figure")
    options = parser.parse_args()
    if any(hidden % 64 or hidden > 8192 for hidden in options.hidden):
        parser.error("the peers need hidden sizes that are multiples of 64, up to 8192")
    if any(size % 16 for size in options.sizes):
        parser.error("the peers need sizes that are multiples of 16 bytes")
    return options


def _driver() -> int:
    options = _options()
    job.require_gpu()
    with job.own_daemon():
        return job.run_ranks(options.ranks, mps=True)


def _rank() -> int:
    from rig.serving_cells import Cells, measure  # the driver is spared importing torch

    options = _options()
    gpu = use_gpu()
    tables, wrong = [], False
    with clique.init(timeout=120.0) as comm:
        cells = Cells(comm, options)
        for table in options.rows:
            what, columns = _TABLES[table]
            title = f"{gpu} under MPS, {comm.size} ranks, bfloat16: {what}"
            tables.append({"title": title, "rows": []})
            if comm.rank == 0:
                print(report.comparison_head(title, columns))
            for cell in getattr(cells, table)():
                row = measure(comm, table, cell, options.turns)
                wrong |= any(figure.wrong for figure in row.figures)
                tables[-1]["rows"].append(row.record())
                if comm.rank == 0:
                    absent = ", ".join(name for name in columns if not row.best(name))
                    line = report.comparison_row(row, columns)
                    print(line + f"  NOT RUN: {absent}" * bool(absent), flush=True)
                    report.write_json(options.json, {"tables": tables})
        comm.barrier()
    return int(wrong)


if __name__ == "__main__":
    job.main(_driver, _rank)
