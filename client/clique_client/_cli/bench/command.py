"""`clique bench`: the command line, and the choice of device."""

import enum
import sys
from typing import Annotated

import typer

from clique_client._cli.bench.plan import (
    COLLECTIVES,
    Plan,
    check_collective,
    plan_series,
    sweep_sizes,
)
from clique_client._cli.gpus import why_no_gpu
from clique_client._cli.launcher import launch
from clique_client._cli.messages import USAGE_STATUS, CommandError, say
from clique_client._cli.options import Mps, Ranks
from clique_client._cli.sizes import parse_size

_DEFAULT_SMALLEST = 8
_DEFAULT_LARGEST = 64 << 20


class _Device(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


def bench(
    collective: Annotated[
        str, typer.Argument(metavar="COLLECTIVE", help=f"One of: {', '.join(COLLECTIVES)}.")
    ] = "all_reduce",
    ranks: Ranks = 2,
    device: Annotated[
        _Device | None, typer.Option(help="Where arrays live. By default, the GPU if there is one.")
    ] = None,
    mps: Mps = False,
    smallest: Annotated[
        str | None,
        typer.Option(
            "-b", "--minbytes", metavar="SIZE", show_default="8", help="First size: 4096, 4K, 4KiB."
        ),
    ] = None,
    largest: Annotated[
        str | None,
        typer.Option(
            "-e", "--maxbytes", metavar="SIZE", show_default="64M", help="Size to end at."
        ),
    ] = None,
    factor: Annotated[
        int, typer.Option("-f", "--stepfactor", min=2, help="Ratio of each size to the one before.")
    ] = 2,
    dtype: Annotated[
        str, typer.Option("-d", "--datatype", metavar="TYPE", help="A NumPy type, bfloat16 or all.")
    ] = "float32",
    op: Annotated[
        str,
        typer.Option(
            "-o", "--op", metavar="OP", help="sum, prod, min, max, avg, and, or, xor, all."
        ),
    ] = "sum",
    iterations: Annotated[int, typer.Option("--iters", min=1, help="Calls in a timing.")] = 20,
    warmup: Annotated[int, typer.Option("-w", "--warmup", min=0, help="Untimed calls first.")] = 5,
    graph: Annotated[
        bool, typer.Option("-G", "--graph", help="Capture the calls in a CUDA graph and replay it.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of rows.")] = False,
) -> None:
    """Check a collective bit for bit and time it, over a range of sizes."""
    try:
        check_collective(collective)
        sizes = sweep_sizes(*_size_range(smallest, largest), factor)
        series = plan_series(collective, ranks, dtype, op, sizes)
    except ValueError as error:
        raise CommandError(str(error), USAGE_STATUS) from None
    chosen = _choose_device(device, gpu_flag="--mps" if mps else "--graph" if graph else None)
    plan = Plan(collective, chosen.value, series, iterations, warmup, graph, as_json)
    # -P keeps a stray numpy.py or the like in the working directory from being imported.
    program = [sys.executable, "-P", "-m", "clique_client._cli.bench.rank", plan.encode()]
    raise typer.Exit(launch(program, ranks, mps=mps))


def _size_range(smallest: str | None, largest: str | None) -> tuple[int, int]:
    """The two ends of the sweep. An end left out gives way to the one that was typed."""
    last = _DEFAULT_LARGEST if largest is None else parse_size(largest)
    first = min(_DEFAULT_SMALLEST, last) if smallest is None else parse_size(smallest)
    return first, max(first, last) if largest is None else last


def _choose_device(asked: _Device | None, gpu_flag: str | None) -> _Device:
    if asked is _Device.CPU:
        if gpu_flag:
            raise CommandError(f"{gpu_flag} needs a GPU, not --device cpu", USAGE_STATUS)
        return asked
    obstacle = why_no_gpu()
    if obstacle and (asked or gpu_flag):
        raise CommandError(f"{gpu_flag or '--device cuda'} needs a GPU, but {obstacle}")
    if asked is None:
        say(f"using the CPU: {obstacle}" if obstacle else "using the GPU (or say --device cpu)")
    return _Device.CPU if obstacle else _Device.CUDA
