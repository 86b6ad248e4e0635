"""How long `init` and the first call take, how soon survivors hear of a death, and `shrink`."""

import argparse
import os
import signal
import statistics
import time
from typing import Any

import numpy as np
from rig import flags, job
from rig.arrays import Arrays
from rig.data import host_data
from rig.report import Reading, show_readings

import clique_client as clique

_VICTIM = "CLIQUE_BENCHMARK_VICTIM"
_CALLS_BEFORE_DEATH = 20
# Long enough for survivors to have stopped spinning and gone to sleep, their slowest state.
_LAST_BREATH = 0.1


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    flags.add_device(parser)
    parser.add_argument("--trials", type=flags.positive, default=3, help="fresh jobs to time")
    return parser.parse_args()


def _driver() -> int:
    options = _options()
    if options.device == "cuda":
        job.require_gpu()
    trials = []
    with job.own_daemon():
        # One more than asked for: the first fills the kernel cache and is left out.
        for trial in range(options.trials + 1):
            os.environ[_VICTIM] = str(trial % options.ranks)
            job.run_ranks(options.ranks)
            trials.append(job.take_notes(options.ranks))

    def reading(name: str, event: str, limit: float | None) -> Reading:
        times = [_milliseconds(notes, event) for notes in trials[1:]]
        detail = f"{min(times):.2f} to {max(times):.2f}"
        return Reading(name, statistics.median(times), "ms", limit, detail)

    readings = [
        reading("a process's first init", "first init", 30),
        reading("a later init", "init", 30),
        reading("first call, to its result", "call", 100 if options.device == "cuda" else None),
        reading("death, to the last survivor's exception", "death", 50),
        reading("shrink", "shrink", 50),
    ]
    title = f"Latency on {options.device}; {options.ranks} ranks; median of {options.trials} jobs"
    show_readings(title, readings, options.json)
    return 0


def _milliseconds(notes: list[dict[str, Any]], event: str) -> float:
    """From the last rank's start to the last rank's end, on the clock that processes share."""
    start, end = (
        max(note[key] for note in notes if key in note)
        for key in (f"{event} start", f"{event} end")
    )
    return float(end - start) * 1e3


def _rank() -> int:
    options = _options()
    rank, victim, count = int(os.environ["RANK"]), int(os.environ[_VICTIM]), 1024
    arrays = Arrays(options.device)
    data = host_data(rank, options.ranks, count)
    x = arrays.new(data.advance(count))  # Makes the CUDA context, which is not Clique's cost.
    note = {"first init start": time.monotonic()}
    with clique.init(timeout=60.0) as first:
        note["first init end"] = time.monotonic()
        first.barrier()

    note["init start"] = time.monotonic()
    with clique.init(timeout=60.0) as comm:
        note["init end"] = time.monotonic()
        comm.barrier()
        note["call start"] = time.monotonic()
        for _ in range(_CALLS_BEFORE_DEATH):
            comm.all_reduce(x)
            arrays.finish(comm)
            note.setdefault("call end", time.monotonic())
            if not np.array_equal(arrays.read(x), data.expected(count)):
                raise SystemExit(f"rank {rank}: wrong sum")
            arrays.write(x, data.advance(count))
        comm.barrier()

        if rank == victim:
            # The note has to be written first, so it names a moment and the rank waits for it.
            note["death start"] = time.monotonic() + _LAST_BREATH
            job.leave_note(rank, note)
            time.sleep(max(note["death start"] - time.monotonic(), 0))
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            comm.all_reduce(x)
            arrays.finish(comm)
        except clique.PeerLostError as error:
            note["death end"] = time.monotonic()
            if list(error.ranks) != [victim]:
                raise
        else:
            raise SystemExit(f"rank {rank}: a call completed without rank {victim}")
        # With few cores, one survivor's next step would delay the exception of the next.
        time.sleep(_LAST_BREATH)
        note["shrink start"] = time.monotonic()
        with comm.shrink() as survivors:
            note["shrink end"] = time.monotonic()
            members = survivors.all_gather(np.array([rank])).tolist()
            if members != [other for other in range(options.ranks) if other != victim]:
                raise SystemExit(f"rank {rank}: the survivors are {members}")
    job.leave_note(rank, note)
    return 0


if __name__ == "__main__":
    job.main(_driver, _rank)
