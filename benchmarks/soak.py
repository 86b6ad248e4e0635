"""Runs jobs through one daemon's directory while killing their ranks and the daemon at random.

Exits with 1 at the first hang, wrong result, wrong error or leak, and prints the job that had it.
"""

import argparse
import mmap
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import clique_client as clique

PATIENCE = 60  # seconds; whatever takes longer is a hang
COUNTS = (1, 400, 5_000, 120_000)  # on both sides of the host's thresholds
GROWTH_BYTES = 16 << 20  # what the daemon's allocators may keep; more is a leak


class SoakError(Exception):
    pass


@dataclass(frozen=True)
class Job:
    number: int
    size: int
    victim: int | None
    victim_delay: float
    in_set_up: bool  # the victim's delay starts before `init` and not after it
    daemon_signal: signal.Signals | None
    daemon_delay: float

    @classmethod
    def draw(cls, number: int, chance: random.Random, daemon_kills: float) -> "Job":
        size = chance.randint(2, 4)
        victim = chance.randrange(size) if chance.random() < 0.5 else None
        how = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        return cls(
            number,
            size,
            victim,
            victim_delay=chance.uniform(0, 0.03),
            in_set_up=victim is not None and chance.random() < 0.1,
            daemon_signal=how if chance.random() < daemon_kills else None,
            daemon_delay=chance.uniform(0, 0.1),
        )


def checked_round(comm: clique.Communicator, number: int) -> None:
    ramp = np.arange(COUNTS[number % len(COUNTS)], dtype=np.int64) + number
    got = comm.all_reduce(ramp * (comm.rank + 1))
    if not np.array_equal(got, ramp * (comm.size * (comm.size + 1) // 2)):
        raise SoakError(f"a wrong sum in round {number}")


def work(comm: clique.Communicator, hold: mmap.mmap | None) -> None:
    """At least one round of each size, and more for as long as `hold` is set, or None."""
    for number in range(sys.maxsize):
        checked_round(comm, number)
        go_on = hold is None or hold[0] or number < len(COUNTS)
        if not comm.all_reduce(np.array([go_on], np.int8), "max")[0]:
            return
        if number > 20:
            time.sleep(0.005)  # leaves the cores to a daemon that is starting


def join(job: Job, rank: int) -> clique.Communicator:
    while True:
        try:
            timeout = 1 if job.in_set_up else PATIENCE
            return clique.init(f"job-{job.number}", rank=rank, size=job.size, timeout=timeout)
        except clique.DaemonError as error:
            # With CLIQUE_DIR set, a rank that has not met a daemon yet waits only 2 s for one.
            if not (job.daemon_signal and "no daemon answers" in str(error)):
                raise


def be_rank(job: Job, rank: int, hold: mmap.mmap) -> None:
    doom = threading.Timer(job.victim_delay, os.kill, [os.getpid(), signal.SIGKILL])
    if rank == job.victim and job.in_set_up:
        doom.start()
    try:
        comm = join(job, rank)
    except (clique.PeerLostError, clique.CollectiveTimeoutError):
        if not job.in_set_up:
            raise
        if rank == job.victim:
            doom.join()
        return
    with comm:
        comm.timeout = PATIENCE
        if rank == job.victim and not job.in_set_up:
            doom.start()
        if job.victim is None:
            work(comm, hold)
            return
        try:
            work(comm, None)
        except (clique.PeerLostError, clique.CollectiveTimeoutError) as error:
            if job.in_set_up:  # so a peer may have given up in `init`, and is as lost as the victim
                return
            if (type(error), error.ranks) != (clique.PeerLostError, [job.victim]):
                raise
        with comm.shrink() as rest:
            if (rest.rank, rest.size) != (rank - (rank > job.victim), job.size - 1):
                raise SoakError(f"rank {rank} regrouped as {rest}")
            work(rest, hold)


def fork_rank(job: Job, rank: int, hold: mmap.mmap) -> int:
    """This process never uses gRPC itself, so it may fork, and ranks skip their imports."""
    if pid := os.fork():
        return pid
    try:
        be_rank(job, rank, hold)
        if rank == job.victim:
            signal.pause()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Daemon:
    def __init__(self, directory: Path) -> None:
        self.log = directory / "log"
        with self.log.open("wb") as log:
            command = [sys.executable, "-m", "clique_daemon", "--dir", directory]
            self.process = psutil.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        wait_for(lambda: "serving" in self.log.read_text(), "the daemon did not start")

    def stop(self, how: signal.Signals) -> None:
        self.process.send_signal(how)
        status, log = self.process.wait(PATIENCE), self.log.read_text()
        if status != (0 if how == signal.SIGTERM else -how) or "Traceback" in log:
            raise SoakError(f"the daemon ended with status {status}:\n{log}")

    def check_for_leaks(self, idle_files: int) -> None:
        wait_for(lambda: self.process.num_fds() <= idle_files, "the daemon leaks descriptors")


def wait_for(condition, complaint: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise SoakError(complaint)
        time.sleep(0.005)


def reap(job: Job, pids: dict[int, int]) -> None:
    for rank, pid in list(pids.items()):
        pidfd = os.pidfd_open(pid)
        ended = select.select([pidfd], [], [], PATIENCE)[0]
        os.close(pidfd)
        if not ended:
            raise SoakError(f"rank {rank} hangs")
        status = os.waitstatus_to_exitcode(os.waitpid(pids.pop(rank), 0)[1])
        if status != (-signal.SIGKILL if rank == job.victim else 0):
            raise SoakError(f"rank {rank} ended with status {status}")


def soak(directory: Path, jobs: list[Job]) -> None:
    def segments() -> set[Path]:
        return set(Path("/dev/shm").glob("clique*"))

    hold, before, pids = mmap.mmap(-1, 1), segments(), {}
    daemon = Daemon(directory)
    try:
        idle_files, memory = daemon.process.num_fds(), [daemon.process.memory_info().rss]
        for job in jobs:
            hold[0] = job.daemon_signal is not None
            pids = {rank: fork_rank(job, rank, hold) for rank in range(job.size)}
            try:
                if job.daemon_signal:
                    time.sleep(job.daemon_delay)
                    daemon.stop(job.daemon_signal)
                    daemon = Daemon(directory)
                    hold[0] = False
                reap(job, pids)
                daemon.check_for_leaks(idle_files)
            except SoakError as error:
                raise SoakError(f"{error}, in {job}") from None
            memory.append(daemon.process.memory_info().rss)
        daemon.stop(signal.SIGTERM)
        wait_for(lambda: segments() <= before, "shared memory was left in /dev/shm")
        first, most = memory[0] / 1e6, max(memory) / 1e6
        if max(memory) - memory[0] > GROWTH_BYTES:
            raise SoakError(f"the daemon grew from {first:.0f} MB to {most:.0f} MB")
        print(f"the daemon's resident memory: {first:.0f} MB at first, {most:.0f} MB at most")
    finally:
        for pid in pids.values():
            os.kill(pid, signal.SIGKILL)
        if daemon.process.poll() is None:
            daemon.process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--daemon-kills", type=float, default=0.1, help="the share of jobs that lose the daemon"
    )
    flags = parser.parse_args()
    chance, start = random.Random(flags.seed), time.monotonic()
    jobs = [Job.draw(number, chance, flags.daemon_kills) for number in range(flags.jobs)]
    with tempfile.TemporaryDirectory(prefix="clique-soak-") as directory:
        os.environ["CLIQUE_DIR"] = directory
        try:
            soak(Path(directory), jobs)
        except SoakError as error:
            sys.exit(f"FAILED with seed {flags.seed}: {error}")
    stops = Counter(job.daemon_signal for job in jobs)
    print(
        f"{len(jobs)} jobs in {time.monotonic() - start:.0f} s with no hang, wrong result or leak: "
        f"{sum(job.victim is not None for job in jobs)} ranks killed "
        f"({sum(job.in_set_up for job in jobs)} in set-up), "
        f"the daemon killed {stops[signal.SIGKILL]} times and stopped {stops[signal.SIGTERM]} times"
    )


if __name__ == "__main__":
    main()
