"""The program that each rank of `clique bench` runs: check, time, and on rank 0 print."""

import os
import signal
import sys
from collections.abc import Iterator
from typing import TextIO

import numpy as np

import clique_client as clique
from clique_client._cli.bench import report
from clique_client._cli.bench.cases import Case, Trial
from clique_client._cli.bench.data import numpy_type
from clique_client._cli.bench.devices import Cuda, Device, Host
from clique_client._cli.bench.plan import COLLECTIVES, ROOT, Plan
from clique_client._cli.messages import say

# Two, so that the second meets whatever the first left in buffers and flags.
_CHECKED_ROUNDS = 2


class _Sweep:
    def __init__(self, comm: clique.Communicator, plan: Plan) -> None:
        self._comm = comm
        self._plan = plan
        self._traits = COLLECTIVES[plan.collective]
        self.device: Device = Cuda(comm, graph=plan.graph) if plan.device == "cuda" else Host(comm)
        # Kept apart from the totals, which pass through the very call that is in doubt.
        self.wrong_here = 0

    def rows(self) -> Iterator[report.Row]:
        pieces = self._comm.size if self._traits.in_pieces else 1
        root = ROOT if self._traits.rooted else report.NO_ROOT
        for series in self._plan.series:
            case = Case(self._comm, self.device, self._plan.collective, series)
            for count in series.counts:
                size = count * numpy_type(series.dtype).itemsize
                apart = self._measure(case.trial(count, in_place=False), size)
                trial = case.trial(count, in_place=True)
                in_place = self._measure(trial, size)
                path = trial.explain()
                yield report.Row(
                    size, count // pieces, series.dtype, series.op, root, path, apart, in_place
                )

    def _measure(self, trial: Trial, size: int) -> report.Timing:
        for _ in range(self._plan.warmup):
            trial.refill()
            trial.call()
        time_us = self.device.time(trial.call, trial.refill, self._plan.iterations)
        once = self.device.repeated(trial.call, 1)
        wrong = 0
        for _ in range(_CHECKED_ROUNDS):
            trial.refill()
            once()
            wrong += trial.wrong()
        self.wrong_here += wrong

        slowest = float(self._comm.all_reduce(np.array([time_us]), "max")[0])
        wrong_anywhere = int(self._comm.all_reduce(np.array([wrong]), "sum")[0])
        algbw = size / slowest / 1e3 if slowest else 0.0
        busbw = algbw * self._traits.bus_factor(self._comm.size)
        return report.Timing(slowest, algbw, busbw, wrong_anywhere)


def _run(comm: clique.Communicator, plan: Plan, out: TextIO) -> int:
    sweep = _Sweep(comm, plan)

    def show(text: str, *, is_json: bool = False) -> None:
        if comm.rank == 0 and is_json == plan.as_json:
            print(text, file=out, flush=True)

    ranks = f"{comm.size} rank{'s' if comm.size > 1 else ''}"
    manner = ", in a graph" if plan.graph else ""
    show(report.table_head(f"{plan.collective}, {ranks} on {sweep.device.name}{manner}"))
    rows = []
    for row in sweep.rows():
        rows.append(row)
        show(report.table_row(row))
    show(report.table_foot(rows))
    common = {"collective": plan.collective, "ranks": comm.size, "device": plan.device}
    show(report.json_rows(rows, common | {"graph": plan.graph}), is_json=True)
    if sweep.wrong_here:
        say(f"rank {comm.rank}: {sweep.wrong_here} values differ from the NumPy loop")
    return 1 if sweep.wrong_here else 0


def _main() -> int:
    plan = Plan.decode(sys.argv[1])
    # Whatever a library prints goes to stderr, so that stdout holds the report and nothing else.
    out = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        with clique.init() as comm:
            return _run(comm, plan, out)
    except clique.CliqueError as error:
        say(f"rank {os.environ['RANK']}: {type(error).__name__}: {error}")
    except MemoryError as error:
        say(f"rank {os.environ['RANK']}: out of memory; lower -e ({error})")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())  # Or exit would flush it again.
        return 128 + signal.SIGPIPE
    return 1


if __name__ == "__main__":
    sys.exit(_main())
