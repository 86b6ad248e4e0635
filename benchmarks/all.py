"""Run Clique beside every peer present, in every place that this machine has.

Writes results.md, results.json and results.png.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rig import flags, job, summary
from rig.collectives import BFLOAT16

_PLACES = ("host", "shared", "mps", "each", "growth")
_IN_BURSTS = f"all_reduce,{BFLOAT16},all_gather,reduce_scatter,broadcast,all_to_all"
_HOST_SIZES = "8,1K,4K,16K,64K,256K,1M,4M,16M,64M"
_GPU_SIZES = "1K,4K,16K,64K,256K,1M,4M,16M,64M,256M"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--out", type=Path, default="results", help="the directory to write to")
    places = flags.names_from(_PLACES)
    parser.add_argument("--places", type=places, default=",".join(_PLACES), help="what to run")
    parser.add_argument(
        "--mpirun",
        action="append",
        help="an MPI's launcher; may be repeated, or else all are found",
    )
    parser.add_argument(
        "--merge",
        nargs="+",
        type=Path,
        metavar="JSON",
        help="run nothing, and report on these results of earlier runs",
    )
    return parser.parse_args()


def _launchers() -> list[str]:
    """One for each MPI."""
    found = [job.find_mpirun(), *map(shutil.which, ("mpirun.openmpi", "mpiexec.hydra"))]
    return list({job.mpi_name(each): each for each in reversed(found) if each}.values())


def _jobs(options: argparse.Namespace) -> Iterator[tuple[str, str, int, list[str]]]:
    """Each job's place, script, ranks and flags."""
    cores, gpus = len(os.sched_getaffinity(0)), job.count_gpus()
    has_mps = gpus > 0 and shutil.which("nvidia-cuda-mps-control") is not None
    calls = ["--collective", "all"]
    for ranks in (2, 8) if cores >= 16 else (2, 4):
        for mpirun in options.mpirun or _launchers() or [""]:
            if ranks > cores and mpirun and job.mpi_name(mpirun) == "MPICH":
                continue  # its waits keep their core, and a call takes milliseconds to minutes
            peers = ["--peers", "mpi", "--mpirun", mpirun] if mpirun else ["--peers", "gloo"]
            yield "host", "host.py", ranks, [*calls, *peers, "--sizes", _HOST_SIZES]
    sliced = [*calls, "--peers", "gloo,nccl,symm", "--sizes", "4K,1M,16M,64M"]
    for ranks in (2, 4) if gpus else ():
        yield "shared", "gpu_shared.py", ranks, sliced
    bursts = ["--collective", _IN_BURSTS, "--peers", "symm,nccl", "--sizes", _GPU_SIZES]
    for ranks in (2, 4, 8) if has_mps else ():
        yield "mps", "gpu_mps.py", ranks, bursts
    for ranks in sorted({count for count in (2, 4, gpus) if 2 <= count <= gpus}):
        yield "each", "gpu_each.py", ranks, bursts
    growth = ["--peers", "", "--sizes", "64M,256M,1G"]
    yield "growth", "host.py", 2, growth
    if has_mps:
        yield "growth", "gpu_mps.py", 2, [*growth, "--modes", "graph"]


def _run(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for place, script, ranks, arguments in _jobs(options):
        if place not in options.places:
            continue
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory, "results.json")
            command = [sys.executable, str(Path(__file__).with_name(script)), "-n", str(ranks)]
            status = subprocess.run([*command, *arguments, "--json", str(file)]).returncode
            found = json.loads(file.read_text()) if file.exists() else {"tables": [], "not_run": {}}
        yield found | {"failed": [f"{script} -n {ranks}: exit status {status}"] * bool(status)}


def main() -> int:
    options = _options()
    options.out.mkdir(parents=True, exist_ok=True)
    merged = [json.loads(file.read_text()) for file in options.merge or ()]
    results: dict[str, Any] = {"tables": [], "not_run": {}, "failed": []}
    for document in merged or _run(options):
        results["tables"] += document["tables"]
        results["not_run"] |= document["not_run"]
        results["failed"] += document.get("failed", [])
        # After every job, so that a run cut short keeps what it had.
        (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    if not results["tables"]:
        sys.exit("nothing was measured: this machine has none of those places")
    (options.out / "results.md").write_text(summary.markdown(results))
    summary.plot(results, options.out / "results.png")
    print(f"\nWrote results.md, results.json and results.png to {options.out}")
    return 1 if results["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
