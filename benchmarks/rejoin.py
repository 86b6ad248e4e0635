"""Rounds of kill, shrink and grow: how long each takes, and whether anything is left behind."""

import argparse
import multiprocessing
import os
import signal
import statistics
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from rig import flags, job
from rig.arrays import Arrays
from rig.data import host_data
from rig.report import Reading, show_readings

import clique_client as clique
from clique_client._bootstrap.daemon import Daemon
from clique_client._cli.monitor import read_status

_COUNT = 1024
_WARM_UP_ROUNDS = 5  # they fill the kernel cache and the allocators' pools
_SETTLING_SECONDS = 1.0  # closed communicators are freed in the background
_IDLE_CALLS = 2000
_MIB = 1 << 20


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    flags.add_device(parser)
    flags.add_mps(parser)
    parser.add_argument("--rounds", type=flags.positive, default=200, help="ranks to kill")
    parser.set_defaults(ranks=4)
    options = parser.parse_args()
    if options.mps and options.device != "cuda":
        parser.error("--mps needs --device cuda")
    return options


def _driver() -> int:
    options = _options()
    on_gpu = options.device == "cuda"
    if on_gpu:
        job.require_gpu()
    with job.own_daemon():
        if status := job.run_ranks(options.ranks, mps=options.mps):
            return status
        (note,) = job.take_notes(1)

    def timing(name: str, key: str, limit: float | None) -> Reading:
        times = note[key][_WARM_UP_ROUNDS:]
        detail = f"{min(times):.2f} to {max(times):.2f}"
        return Reading(name, statistics.median(times), "ms", limit, detail)

    readings = [
        Reading("barrier", note["barrier"], "us", None),
        Reading("grow, with nobody waiting", note["idle grow"], "us", None),
        timing("shrink", "shrink", 50),
        timing("grow, with a newcomer waiting", "grow", None),
        timing("grow and the first call, to its result", "call", 100 if on_gpu else 20),
    ]
    for name, before in note["before"].items():
        unit, limit = ("MiB", 2) if name.endswith("memory") else ("", 0)
        after = note["after"][name]
        detail = f"from {before:g} to {after:g}"
        readings.append(Reading(f"growth of {name}", after - before, unit, limit, detail))
    where = "cuda under MPS" if options.mps else options.device
    title = f"Rejoining on {where}; {options.ranks} ranks; median of {options.rounds} rounds"
    show_readings(title, readings, options.json)
    return 0


def _holdings(arrays: Arrays, daemon_pid: int) -> dict[str, float]:
    time.sleep(_SETTLING_SECONDS)
    found: dict[str, float] = {}
    for whose, pid in (("a survivor's", os.getpid()), ("the daemon's", daemon_pid)):
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        found[f"{whose} descriptors"] = len(os.listdir(f"/proc/{pid}/fd"))
        found[f"{whose} threads"] = len(os.listdir(f"/proc/{pid}/task"))
        found[f"{whose} memory"] = round(pages * os.sysconf("SC_PAGE_SIZE") / _MIB, 2)
    if in_use := arrays.gpu_bytes_in_use():
        found["the GPU's memory"] = in_use / _MIB
    return found


def _span(comm: clique.Communicator, start: float, end: float) -> float:
    """In ms, from the last rank's start to the last rank's end, on the clock that they share."""
    start, end = comm.all_reduce(np.array([start, end]), "max")
    return float(end - start) * 1e3


def _live(options: argparse.Namespace, rejoin: bool) -> None:
    """One life of a rank. The last rank has only one, and takes the notes."""
    place, size = int(os.environ["RANK"]), options.ranks
    last_round, takes_notes = _WARM_UP_ROUNDS + options.rounds, place == size - 1
    arrays, data = Arrays(options.device), host_data(place, size, _COUNT)
    values = data.advance(_COUNT)
    x = arrays.new(values)  # Makes the CUDA context, which is not Clique's cost.
    daemon_pid = read_status(Daemon.find(), daemon_only=True).daemon.pid if takes_notes else 0
    note: dict[str, Any] = {"shrink": [], "grow": [], "call": []}
    comm, start, round_ = clique.init(timeout=60.0, rejoin=rejoin), 0.0, 0
    while True:
        grown = time.monotonic()
        comm.all_reduce(x)
        arrays.finish(comm)
        called = time.monotonic()
        spans = {"grow": _span(comm, start, grown), "call": _span(comm, start, called)}
        if not np.array_equal(arrays.read(x), data.expected(_COUNT)):
            raise SystemExit(f"rank {place}: wrong sum in round {round_}")
        arrays.write(x, values)
        for name in spans if round_ else ():
            note[name].append(spans[name])
        round_ = int(comm.all_reduce(np.array([round_]), "max")[0])
        if takes_notes and round_ in (_WARM_UP_ROUNDS, last_round):
            note["after" if round_ == last_round else "before"] = _holdings(arrays, daemon_pid)
        comm.barrier()
        if round_ == last_round:
            break
        victim, round_ = round_ % (size - 1), round_ + 1
        if place == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            comm.barrier()
        except clique.PeerLostError:
            start = time.monotonic()
            comm = comm.shrink()
            note["shrink"].append(_span(comm, start, time.monotonic()))
        # As in a job, the smaller clique is used, and so has something to give back.
        comm.all_reduce(x)
        arrays.finish(comm)
        arrays.write(x, values)
        while comm.size < size:
            time.sleep(0.005)
            comm.barrier()
            start = time.monotonic()
            comm = comm.grow()
        if comm.joined != [victim]:
            raise SystemExit(f"rank {place}: {comm.joined} came back for rank {victim}")
    with comm:
        for name, call in (("barrier", comm.barrier), ("idle grow", comm.grow)):
            note[name] = min(timeit.repeat(call, number=_IDLE_CALLS)) / _IDLE_CALLS * 1e6
    if takes_notes:
        job.leave_note(0, note)


def _rank() -> int:
    """Forks each life, which saves the imports of `clique run --respawn`."""
    options, rejoin = _options(), False
    Arrays(options.device)
    while True:
        life = multiprocessing.get_context("fork").Process(target=_live, args=(options, rejoin))
        life.start()
        life.join()
        if life.exitcode != -signal.SIGKILL:
            return int(bool(life.exitcode))
        rejoin = True


if __name__ == "__main__":
    job.main(_driver, _rank)
